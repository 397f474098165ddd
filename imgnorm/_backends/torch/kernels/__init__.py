"""The Triton kernels. Each file has a kernel, and then the function that launches it.

Arrays are ``(N, C, rows, width)`` with any strides. An argument that is None removes its step
from the compiled kernel.
"""

import triton

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"Triton {triton.__version__} is older than 3.6")

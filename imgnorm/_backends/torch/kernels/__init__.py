"""The Triton kernels. Each file has a kernel, and then the function that launches it.

Arrays are ``(N, C, rows, width)`` with any strides. An argument that is None removes its step
from the compiled kernel. Arguments in capitals are constants, which a kernel is compiled for.

A *program* is one instance of a kernel, and a *lane* is one element of the vectors that it works
on. A *run* is a stretch of memory without gaps: one plane, or a whole image with its channels last.
"""

import triton

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"Triton {triton.__version__} is older than 3.6")

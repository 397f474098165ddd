"""The CPU back end: Numba kernels that run on threads.

A kernel takes arrays of shape ``(N, C, rows, width)`` with any strides. It is compiled once for
each *variant*, a tuple of choices such as the input's type. The kernel reads those choices as
constants, so Numba removes the branches that a variant does not take. An argument that a variant
does not need is None.

A *step* is the distance between neighbouring pixels of a row, in elements. It is 1 in planar
images and 3 in interleaved RGB. In a variant, a step of 0 means that it is not known until the
kernel runs.
"""

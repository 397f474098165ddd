"""The CPU back end: Numba kernels on threads."""

# mypy: disable-error-code="no-untyped-def"
"""Kernels that combine the channels of each pixel, for images with only a few of them.

The BLAS is slow on a matrix of three rows, and needs its input in floats first. These kernels read
the pixels as they are. They make whitening bytes 4 times as fast, and its fit 8 times.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from imgnorm._backends.cpu.blocks import is_direct, literal_step
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import STORAGE_TYPES, pointer
from imgnorm._core.arrays import type_name
from imgnorm._core.pixels import as_rows

# Grey, RGB and RGBA. Each number of channels gets a kernel of its own.
MAX_CHANNELS = 4

# Pixels of a row that are taken at a time. They stay in the first-level cache while they are read
# once for each channel, and their products of bytes add up to less than 2**32.
_CHUNK = 4096


def can_mix(values: np.ndarray, out: np.ndarray) -> bool:
    """Tell whether ``mix`` can read these values, and write floats to ``out``."""
    is_readable = is_direct(values) and type_name(values) not in STORAGE_TYPES
    is_writable = is_direct(out) and type_name(out) in ("float32", "float64")
    return is_readable and is_writable and values.shape[1] <= MAX_CHANNELS


def mix(values: np.ndarray, centre: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Write ``matrix @ (x - centre)`` for each pixel, in the arithmetic of the matrix's type."""
    for target, source in as_rows((out, values)):
        types = (type_name(values), type_name(matrix), type_name(out))
        kernel = _mix_kernel(*types, len(matrix), literal_step(source), literal_step(target))
        kernel(source, centre, matrix, target)


@cache
def _mix_kernel(
    source: str, real: str, target: str, n_channels: int, source_step: int, target_step: int
) -> Callable[..., None]:
    """Compile the kernel. With a constant number of channels, its innermost loop disappears."""
    as_real = np.dtype(real).type

    def mix_rows(x, centre, matrix, out):
        n_images, _, n_rows, width = x.shape
        step = source_step or x.strides[3] // x.itemsize
        out_step = target_step or out.strides[3] // out.itemsize
        channel_step = x.strides[1] // x.itemsize
        centres = pointer(centre, (0,))
        for n in range(n_images):
            for row in range(n_rows):
                for start in range(0, width, _CHUNK):
                    pixels = pointer(x, (n, 0, row, start))
                    for c in range(n_channels):
                        weights = pointer(matrix, (c, 0))
                        results = pointer(out, (n, c, row, start))
                        for i in range(min(_CHUNK, width - start)):
                            total = as_real(0)
                            for k in range(n_channels):
                                value = as_real(pixels[k * channel_step + i * step])
                                total += weights[k] * (value - centres[k])
                            results[i * out_step] = total

    signature = (
        array_type(source, 4),
        array_type(real, 1),
        array_type(real, 2),
        array_type(target, 4, writable=True),
    )
    variant = (source, real, target, n_channels, source_step, target_step)
    return compile_kernel(mix_rows, variant, signature)


def sums_of_bytes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the exact sum of each channel of uint8 pixels, and that of each product of two."""
    n_channels = values.shape[1]
    sums = np.zeros(n_channels, np.int64)
    products = np.zeros((n_channels, n_channels), np.int64)
    for (rows,) in as_rows((values,)):
        _sums_kernel(literal_step(rows))(rows, sums, products)
    return sums, products + np.tril(products, -1).T


@cache
def _sums_kernel(source_step: int) -> Callable[..., None]:
    """Compile the kernel that adds to the sums, and to the lower triangle of the products."""

    def add_products(x, sums, products):
        n_images, n_channels, n_rows, width = x.shape
        step = source_step or x.strides[3] // x.itemsize
        for n in range(n_images):
            for row in range(n_rows):
                for start in range(0, width, _CHUNK):
                    length = min(_CHUNK, width - start)
                    for a in range(n_channels):
                        first = pointer(x, (n, a, row, start))
                        # Numba would widen these to 64 bits, which halves the speed.
                        total = np.uint32(0)
                        for i in range(length):
                            total = np.uint32(total + first[i * step])
                        sums[a] += total
                        for b in range(a + 1):
                            second = pointer(x, (n, b, row, start))
                            total = np.uint32(0)
                            for i in range(length):
                                total = np.uint32(total + first[i * step] * second[i * step])
                            products[a, b] += total

    signature = (
        array_type("uint8", 4),
        array_type("int64", 1, writable=True),
        array_type("int64", 2, writable=True),
    )
    return compile_kernel(add_products, (source_step,), signature)

# mypy: ignore-errors
"""The kernel behind every mean and variance.

It goes through memory once, a tile at a time. While a tile is in the first-level cache, each
statistic has a loop of its own, because each then vectorises at its own width.

Sums are of deviations from a *pivot*, a value within the tile's range. The pivot also stands in
for missing pixels, where it changes no sum and no extreme.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit

from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.elements import accumulate, decode, greater, is_valid, lesser, pointer
from imgnorm._backends.cpu.reduce_kernels import Variant

_helper = njit(error_model="numpy", fastmath={"contract"}, forceinline=True)


@cache
def moments_kernel(variant: Variant) -> Callable[..., None]:
    """Adds to ``table``, which has the fields of ``Moments`` as ``(6, N, C)``."""
    source, source_step, mask_step, _ = variant
    masked = mask_step is not None
    value_type = np.dtype(variant.value_type).type
    is_bytes = source == "uint8"
    tile = 8192 if is_bytes else 2048
    # Such a tile is summed where it lies, and gathered only if it turns out to hold NaN.
    plain = source_step == 1 and source == variant.value_type and not (masked or variant.nodata)

    def moments(x, masks, keep, nodata, table):
        n_images, n_channels, n_rows, width = x.shape
        step = source_step if source_step else x.strides[3] // x.itemsize
        valid_step = 0
        if masked:
            valid_step = mask_step if mask_step else masks.strides[3]
        tile_rows = min(max(tile // width, 1), n_rows)
        scratch = np.empty(tile, value_type)

        def gather(corner, length, pivot, has_pivot):
            """Copy a tile to the scratch. By default the pivot is its first valid pixel."""
            n, c, top, start = corner
            size, n_valid = 0, np.int32(0)
            for row in range(top, min(top + tile_rows, n_rows)):
                pixels, mask = pointer(x, (n, c, row, start)), pointer(masks, (n, c, row, start))
                i = 0
                while not has_pivot and i < length:
                    pivot = decode(pixels[i * step], source)
                    has_pivot = is_valid(pivot, nodata, mask, i * valid_step, keep)
                    i += 1
                if has_pivot:
                    gathered = pointer(scratch, (size,))
                    for i in range(length):
                        value = decode(pixels[i * step], source)
                        valid = is_valid(value, nodata, mask, i * valid_step, keep)
                        gathered[i] = value if valid else pivot
                        n_valid = accumulate(n_valid, valid)
                    size += length
            return size, np.intp(n_valid), pivot

        gathers = not plain or tile_rows > 1
        for n in range(n_images):
            for top in range(0, n_rows, tile_rows):
                for start in range(0, width, tile):
                    length = min(tile, width - start)
                    for c in range(n_channels):
                        values, size, count = pointer(scratch, (0,)), length, length
                        corner, pivot, centred = (n, c, top, start), value_type(0), False
                        while True:
                            if gathers:
                                values = pointer(scratch, (0,))
                                size, count, pivot = gather(corner, length, pivot, centred)
                            elif plain:
                                values = pointer(x, corner)
                                pivot = pivot if centred else values[0]
                            if is_bytes:
                                total, squares = _sum_byte_deviations(values, size, pivot)
                                break
                            total, squares = _sum_deviations(values, size, pivot)
                            if squares != squares and not gathers:
                                gathers = True
                            elif not centred and 32 * total * total > 31 * count * squares:
                                # An outlying pivot cancels digits, so sum again around the mean.
                                pivot, centred = value_type(pivot + total / count), True
                            else:
                                break
                        if count:
                            low, high = _extremes(values, size)
                            _merge(table, n, c, count, pivot, total, squares, low, high)
            for c in range(n_channels):
                _settle(table, n, c)

    signature = variant.signature(array_type("float64", 3, writable=True))
    return compile_kernel(moments, variant, signature)


@_helper
def _sum_deviations(values, size, pivot):
    total = squares = 0.0
    for i in range(size):
        deviation = np.float64(values[i]) - np.float64(pivot)
        total, squares = accumulate(total, deviation), accumulate(squares, deviation * deviation)
    return total, squares


@_helper
def _sum_byte_deviations(values, size, pivot):
    """Exact: for up to 32,768 bytes, both sums fit in 32 bits."""
    total = squares = np.int32(0)
    for i in range(size):
        value = np.int32(values[i])
        total, squares = accumulate(total, value), accumulate(squares, value * value)
    origin = np.float64(pivot)
    return total - size * origin, squares - 2 * origin * total + size * origin * origin


@_helper
def _extremes(values, size):
    low = high = values[0]
    for i in range(size):
        low, high = lesser(low, values[i]), greater(high, values[i])
    return np.float64(low), np.float64(high)


@_helper
def _merge(table, n, c, count, pivot, total, squares, low, high):
    """The pairwise merge. The mean is held as the first pivot and an offset, to lose no digit."""
    earlier = table[0, n, c]
    if earlier == 0:
        table[1, n, c] = pivot
    gap = (pivot - table[1, n, c]) + (total / count - table[2, n, c])
    share = count / (earlier + count)
    table[0, n, c] += count
    table[2, n, c] += gap * share
    table[3, n, c] += (count * squares - total * total) / count + gap * gap * earlier * share
    table[4, n, c], table[5, n, c] = min(table[4, n, c], low), max(table[5, n, c], high)


@_helper
def _settle(table, n, c):
    """From a pivot and an offset to the mean and its residual."""
    pivot, offset = table[1, n, c], table[2, n, c]
    table[1, n, c] = pivot + offset
    table[2, n, c] = offset - (table[1, n, c] - pivot)

# mypy: ignore-errors
"""The kernel behind every mean and variance.

It goes through memory once, a tile at a time. Sums are of deviations from a *pivot*, a value within
the tile's range. The pivot also stands in for missing pixels, where it changes nothing.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit

from imgnorm._backends.cpu.blocks import FitVariant
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import decode, greater, is_valid, lesser, pointer
from imgnorm._backends.cpu.scan import lane_count, scan

_TABLE = array_type("float64", 3, writable=True)
_PREFETCH_BYTES = 2048


@cache
def moments_kernel(variant: FitVariant, skips_nan: bool) -> Callable[..., bool]:
    """Fills ``table`` with the fields of ``Moments`` as ``(6, N, C)``.

    Looking for NaN takes a third longer. A kernel that does not gives up at one, and returns False.
    Rows shorter than ``lane_count`` need the variant for any step.
    """
    source, source_step, mask_step, has_nodata = variant
    value_type = np.dtype(variant.value_type).type
    is_bytes, is_float, masked = source == "uint8", "float" in source, mask_step is not None
    skips_nan = is_float and (skips_nan or masked or has_nodata)
    lowest = value_type(-np.inf if is_float else np.iinfo(source).min)
    n_lanes = lane_count(source)
    tile = 16384 if is_bytes else 2048  # the sums of bytes have 32 bits, enough for 33,025
    # Pixels that cannot be loaded as vectors are first gathered into a row that can.
    gathers = 0 in (source_step, mask_step) or source != variant.value_type
    step, flag_step = (1, 1) if gathers else (source_step, mask_step or 1)

    def moments(x, masks, valid_flag, nodata, table):
        n_images, n_channels, n_rows, width = x.shape
        tile_rows = greater(tile // (width + -width % n_lanes), 1)
        n_across = (width + tile - 1) // tile
        n_tiles = n_across * ((n_rows + tile_rows - 1) // tile_rows)
        strides = x.strides[2], masks.strides[2] if masked else 0
        # Interleaved channels are scanned one by one, so only the next tile is not yet cached.
        ahead = _PREFETCH_BYTES if step == 1 else tile * step * x.itemsize
        if n_rows > 1:
            ahead = (ahead // (width * step * x.itemsize) + 1) * strides[0]
        if gathers:  # with room in front, where the one vector of a short row begins
            scratch = np.empty(n_lanes + tile, value_type)
            flags = np.empty(n_lanes + tile, np.uint8) if masked else None

        for n in range(n_images):
            for c in range(n_channels):
                table[0, n, c] = table[1, n, c] = table[2, n, c] = table[3, n, c] = 0
                table[4, n, c], table[5, n, c] = np.inf, -np.inf
            for turn in range(n_channels * n_tiles):
                if source_step == 1:
                    c, place = turn // n_tiles, turn % n_tiles
                else:  # channels that share memory take turns at each tile
                    c, place = turn % n_channels, turn // n_channels
                top, start = place // n_across * tile_rows, place % n_across * tile
                corner = n, c, top, start
                shape = lesser(tile_rows, n_rows - top), lesser(tile, width - start)
                pixels, mask = pointer(x, corner), pointer(masks, corner)
                if gathers:
                    pixels, mask = pointer(scratch, (n_lanes,)), pointer(flags, (n_lanes,))
                    _gather(x, corner, shape, source_step, source, pixels)
                    if masked:
                        _gather(masks, corner, shape, mask_step, "uint8", mask)
                    shape = 1, shape[0] * shape[1]
                # Each interleaved channel prefetches its own share of the next tile.
                walk = shape, strides, ahead + c % step * shape[1] * x.itemsize

                # If the first pixel is missing, a first scan only finds one that is not.
                found, centred = is_valid(pixels[0], nodata, mask, 0, valid_flag), is_bytes
                pivot = pixels[0] if found else lowest
                while True:
                    count, total, squares, low, high = scan(
                        pixels, mask, valid_flag, nodata, pivot, walk, step, flag_step, skips_nan
                    )
                    if not skips_nan and squares != squares:
                        return False
                    if count and not found:
                        pivot, found = high, True
                    elif count and not centred and 32 * total * total > 31 * count * squares:
                        # An outlying pivot cancels digits, so sum again around the mean.
                        pivot, centred = value_type(pivot + total / count), True
                    else:
                        break
                if count:
                    squares = (count * squares - total * total) / count
                    _merge(
                        table,
                        n,
                        c,
                        float(count),
                        np.float64(pivot),
                        total / count,
                        squares,
                        np.float64(low),
                        np.float64(high),
                    )
        return True

    return compile_kernel(moments, (variant, skips_nan), variant.signature(_TABLE))


@njit(inline="always")
def _gather(array, corner, shape, literal_step, name, gathered):
    n, c, top, start = corner
    step = literal_step if literal_step else array.strides[3] // array.itemsize
    for row in range(shape[0]):
        stored = pointer(array, (n, c, top + row, start))
        for i in range(shape[1]):
            gathered[row * shape[1] + i] = decode(stored[i * step], name)


@cache
def pool_kernel() -> Callable[[np.ndarray], None]:
    """Merges the rows of such a table into its first, in pairs, so that no error builds up.

    ``Moments.pool`` would take as long as measuring about ten images of bytes does.
    """

    def pool(table):
        distance = 1
        while distance < table.shape[1]:
            for n in range(0, table.shape[1] - distance, 2 * distance):
                for c in range(table.shape[2]):
                    k = n + distance
                    count, mean, residual = table[0, k, c], table[1, k, c], table[2, k, c]
                    squares, low, high = table[3, k, c], table[4, k, c], table[5, k, c]
                    if count:
                        _merge(table, n, c, count, mean, residual, squares, low, high)
            distance *= 2

    return compile_kernel(pool, (), (_TABLE,))


@njit(error_model="numpy", forceinline=True)
def _merge(table, n, c, count, pivot, offset, squares, low, high):
    """The pairwise merge, of pixels whose mean is ``pivot + offset``: apart, to lose no digit."""
    earlier, mean, residual = table[0, n, c], table[1, n, c], table[2, n, c]
    gap, share = (pivot - mean) + (offset - residual), 1 / (earlier + count)
    if earlier < count:  # move from the heavier side, which is the shorter way
        mean, residual = pivot, offset - gap * (earlier * share)
    else:
        residual += gap * (count * share)
    table[0, n, c] += count
    table[1, n, c] = mean + residual
    table[2, n, c] = residual - (table[1, n, c] - mean)
    table[3, n, c] += squares + gap * (earlier * share) * gap * count
    table[4, n, c], table[5, n, c] = lesser(table[4, n, c], low), greater(table[5, n, c], high)

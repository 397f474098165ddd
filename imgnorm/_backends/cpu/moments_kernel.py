# mypy: ignore-errors
"""The kernel behind every mean and variance.

It goes through memory once, a *tile* at a time. A tile is a few rows of one channel, or a piece of
one long row, and is small enough to stay in the cache. ``scan`` sums a tile, and ``_merge`` adds
those sums to the moments of the image.

Summing the squares of the values themselves would lose the variance of data that lies far from 0.
So the sums are of deviations from a *pivot*, which is a value within the tile's range. The pivot
also stands in for missing pixels, where it changes neither the sums nor the extremes.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit

from imgnorm._backends.cpu.blocks import FitVariant
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import decode, greater, is_valid, lesser, pointer
from imgnorm._backends.cpu.scan import lane_count, scan

# A table has shape (6, N, C), with the fields of ``Moments`` along its first axis.
_TABLE_TYPE = array_type("float64", 3, writable=True)
_COUNT, _MEAN, _RESIDUAL, _SQUARES, _MINIMUM, _MAXIMUM = range(6)

# The pixels in a tile. Bytes are summed in 32 bits, which hold the squares of 33,025 of them.
_TILE_SIZE = 2048
_BYTE_TILE_SIZE = 16384

# How far ahead the kernel asks for memory, so that it has arrived by the time it is needed.
_PREFETCH_BYTES = 2048

# If the squares about the pivot are more than this many times those about the mean, subtracting
# cancels more than 5 bits. The tile is then summed again, about its mean.
_MAX_CANCELLATION = 32


@cache
def moments_kernel(variant: FitVariant, skips_nan: bool) -> Callable[..., bool]:
    """Compile the kernel that fills a table with the moments of each channel of each image.

    Leaving out NaN takes a third longer, so it is optional. A kernel without ``skips_nan`` gives
    up when it meets a NaN, and returns False. Rows that are shorter than ``lane_count`` need the
    variant for any step.
    """
    source, source_step, mask_step, has_nodata = variant
    value_type = np.dtype(variant.value_type).type
    is_bytes = source == "uint8"
    is_float = "float" in source
    has_mask = mask_step is not None
    # A kernel that tests each pixel anyway may as well test for NaN.
    skips_nan = is_float and (skips_nan or has_mask or has_nodata)
    lowest = value_type(-np.inf if is_float else np.iinfo(source).min)
    n_lanes = lane_count(source)
    tile_size = _BYTE_TILE_SIZE if is_bytes else _TILE_SIZE

    # Pixels that cannot be loaded as vectors are first gathered into a row that can.
    gathers = source_step == 0 or mask_step == 0 or source != variant.value_type
    if gathers:
        step = 1
        flag_step = 1
    else:
        step = source_step
        flag_step = mask_step or 1

    def moments(x, masks, valid_flag, nodata, table):
        n_images, n_channels, n_rows, width = x.shape
        padded_width = width + -width % n_lanes  # rounded up to whole vectors
        rows_per_tile = greater(tile_size // padded_width, 1)
        tiles_across = (width + tile_size - 1) // tile_size
        tiles_down = (n_rows + rows_per_tile - 1) // rows_per_tile
        n_tiles = tiles_across * tiles_down
        mask_stride = masks.strides[2] if has_mask else 0
        row_strides = (x.strides[2], mask_stride)

        # Interleaved channels are scanned one after another, so by the second the whole tile is
        # cached. They prefetch the next tile instead.
        ahead = _PREFETCH_BYTES if step == 1 else tile_size * step * x.itemsize
        if n_rows > 1:  # there may be gaps between rows, so go ahead by whole rows
            rows_ahead = ahead // (width * step * x.itemsize) + 1
            ahead = rows_ahead * x.strides[2]

        if gathers:
            # The last vector of a row reaches back, so the buffers have a vector's room in front.
            gathered_pixels = np.empty(n_lanes + tile_size, value_type)
            gathered_flags = np.empty(n_lanes + tile_size, np.uint8) if has_mask else None

        for n in range(n_images):
            for c in range(n_channels):
                table[_COUNT, n, c] = 0
                table[_MEAN, n, c] = 0
                table[_RESIDUAL, n, c] = 0
                table[_SQUARES, n, c] = 0
                table[_MINIMUM, n, c] = np.inf
                table[_MAXIMUM, n, c] = -np.inf

            for turn in range(n_channels * n_tiles):
                # Follow the order of memory: planes one by one, or else all channels of a tile.
                if source_step == 1:
                    c = turn // n_tiles
                    tile = turn % n_tiles
                else:
                    c = turn % n_channels
                    tile = turn // n_channels
                top = tile // tiles_across * rows_per_tile
                left = tile % tiles_across * tile_size
                corner = (n, c, top, left)
                shape = (lesser(rows_per_tile, n_rows - top), lesser(tile_size, width - left))

                pixels = pointer(x, corner)
                mask = pointer(masks, corner)
                if gathers:
                    pixels = pointer(gathered_pixels, (n_lanes,))
                    mask = pointer(gathered_flags, (n_lanes,))
                    _gather(x, corner, shape, source_step, source, pixels)
                    if has_mask:
                        _gather(masks, corner, shape, mask_step, "uint8", mask)
                    shape = (1, shape[0] * shape[1])
                # Each interleaved channel prefetches a different share of the next tile.
                layout = (shape, row_strides, ahead + c % step * shape[1] * x.itemsize)

                # The first pixel is the pivot. If it is missing, the lowest value stands in, and
                # the maximum of the first scan is then a valid pixel that can take over.
                has_pivot = is_valid(pixels[0], nodata, mask, 0, valid_flag)
                pivot = pixels[0] if has_pivot else lowest
                is_accurate = is_bytes  # whose sums are exact about any pivot
                while True:
                    count, total, squares, low, high = scan(
                        pixels, mask, valid_flag, nodata, pivot, layout, step, flag_step, skips_nan
                    )
                    if not skips_nan and squares != squares:
                        return False
                    if count and not has_pivot:
                        pivot = high
                        has_pivot = True
                    elif count and not is_accurate and _cancels(count, total, squares):
                        pivot = value_type(pivot + total / count)
                        is_accurate = True
                    else:
                        break

                if count:
                    offset = total / count
                    squares = (count * squares - total * total) / count  # now about the mean
                    _merge(
                        table,
                        n,
                        c,
                        float(count),
                        np.float64(pivot),
                        offset,
                        squares,
                        np.float64(low),
                        np.float64(high),
                    )
        return True

    return compile_kernel(moments, (variant, skips_nan), variant.signature(_TABLE_TYPE))


@njit(inline="always")
def _cancels(count, total, squares):
    """Return whether the pivot lies so far from the mean that the variance would lose digits.

    The squares about the mean are ``squares - total ** 2 / count``. This tests, without dividing,
    whether ``squares`` is more than ``_MAX_CANCELLATION`` times that.
    """
    return _MAX_CANCELLATION * total * total > (_MAX_CANCELLATION - 1) * count * squares


@njit(inline="always")
def _gather(array, corner, shape, literal_step, type_name, gathered):
    """Decode the tile of ``array`` that starts at ``corner`` into one dense row, ``gathered``."""
    n, c, top, left = corner
    height, length = shape
    step = literal_step or array.strides[3] // array.itemsize
    for row in range(height):
        stored = pointer(array, (n, c, top + row, left))
        for i in range(length):
            gathered[row * length + i] = decode(stored[i * step], type_name)


@cache
def pool_kernel() -> Callable[[np.ndarray], None]:
    """Compile the kernel that merges all rows of a table into its first row.

    It merges neighbours, then neighbouring pairs, and so on, so that rounding errors do not build
    up. ``Moments.pool`` would take as long as measuring about ten images of bytes does.
    """

    def pool(table):
        _, n_rows, n_channels = table.shape
        distance = 1
        while distance < n_rows:
            for n in range(0, n_rows - distance, 2 * distance):
                other = n + distance
                for c in range(n_channels):
                    count = table[_COUNT, other, c]
                    mean = table[_MEAN, other, c]
                    residual = table[_RESIDUAL, other, c]
                    squares = table[_SQUARES, other, c]
                    low = table[_MINIMUM, other, c]
                    high = table[_MAXIMUM, other, c]
                    if count:
                        _merge(table, n, c, count, mean, residual, squares, low, high)
            distance *= 2

    return compile_kernel(pool, (), (_TABLE_TYPE,))


@njit(error_model="numpy", forceinline=True)
def _merge(table, n, c, count, pivot, offset, squares, low, high):
    """Add the moments of ``count`` more pixels to ``table[:, n, c]``, by Chan's pairwise formula.

    Their mean is ``pivot + offset``, and ``squares`` is about that mean. The two parts of each mean
    are subtracted separately, because adding them first would round the small part away.
    """
    earlier_count = table[_COUNT, n, c]
    mean = table[_MEAN, n, c]
    residual = table[_RESIDUAL, n, c]
    gap = (pivot - mean) + (offset - residual)
    one_share = 1 / (earlier_count + count)

    # Start from the mean of the larger group. It has less far to move, so less is rounded.
    if earlier_count < count:
        mean = pivot
        residual = offset - gap * (earlier_count * one_share)
    else:
        residual += gap * (count * one_share)

    table[_COUNT, n, c] += count
    table[_MEAN, n, c] = mean + residual
    table[_RESIDUAL, n, c] = residual - (table[_MEAN, n, c] - mean)  # what that sum rounded away
    table[_SQUARES, n, c] += squares + gap * (earlier_count * one_share) * gap * count
    table[_MINIMUM, n, c] = lesser(table[_MINIMUM, n, c], low)
    table[_MAXIMUM, n, c] = greater(table[_MAXIMUM, n, c], high)

# mypy: disable-error-code="no-untyped-def, assignment"
"""The kernels behind every fit: moments, value counts and per-pixel sums."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.elements import (
    STORAGE_TYPES,
    accumulate,
    decode,
    is_valid,
    pointer,
    sortable,
    unsortable,
)


class Variant(NamedTuple):
    """What a kernel is compiled for. A step is in elements along a row; 0 means any."""

    source: str
    source_step: int
    mask_step: int | None
    nodata: bool

    def signature(self, *others: object) -> tuple:
        """Pixels, their mask, the mask's value on valid pixels and nodata, then ``others``."""
        value_type = "float32" if self.source in STORAGE_TYPES else self.source
        return (
            array_type(STORAGE_TYPES.get(self.source, self.source), 4),
            types.none if self.mask_step is None else array_type("uint8", 4),
            types.intp,
            getattr(types, value_type) if self.nodata else types.none,
            *others,
        )


@cache
def moments_kernel(variant: Variant) -> Callable[..., None]:
    """Adds to ``table``, which has the fields of ``Moments`` as ``(6, N, C)``."""
    source, source_step, mask_step, _ = variant
    masked = mask_step is not None
    # Sums of bytes are exact in 32 bits, for tiles of up to 32,768.
    exact = source == "uint8"
    total_type = np.int32 if exact else np.float64
    tile = 8192 if exact else 2048

    def moments(x, masks, keep, nodata, table):
        n_images, n_channels, n_rows, width = x.shape
        step = source_step if source_step else x.strides[3] // x.itemsize
        valid_step = 0
        if masked:
            valid_step = mask_step if mask_step else masks.strides[3]

        for n in range(n_images):
            for row in range(n_rows):
                for start in range(0, width, tile):
                    length = min(tile, width - start)
                    for c in range(n_channels):
                        pixels = pointer(x, (n, c, row, start))
                        mask = pointer(masks, (n, c, row, start))

                        # Sums are of deviations from the tile's first valid pixel. It also stands
                        # in for the missing ones, where it changes no sum and no extreme.
                        for i in range(length):
                            pivot = decode(pixels[i * step], source)
                            if is_valid(pivot, nodata, mask, i * valid_step, keep):
                                break
                        else:
                            continue
                        n_valid, total, squares = np.int32(0), total_type(0), total_type(0)
                        low = high = sortable(pivot)
                        for i in range(length):
                            value = decode(pixels[i * step], source)
                            valid = is_valid(value, nodata, mask, i * valid_step, keep)
                            value = value if valid else pivot
                            deviation = total_type(total_type(value) - total_type(pivot))
                            n_valid = accumulate(n_valid, valid)
                            total = accumulate(total, deviation)
                            squares = accumulate(squares, deviation * deviation)
                            low, high = min(low, sortable(value)), max(high, sortable(value))
                        count, origin = np.float64(n_valid), np.float64(pivot)
                        offset = total / count
                        spread = (count * squares - np.float64(total) * total) / count

                        # An outlying pivot cancels digits. Sum again, around the mean.
                        if not exact and 32 * spread < squares:
                            origin += offset
                            offset = spread = 0.0
                            for i in range(length):
                                value = decode(pixels[i * step], source)
                                valid = is_valid(value, nodata, mask, i * valid_step, keep)
                                centred = value - origin if valid else 0.0
                                offset = accumulate(offset, centred)
                                spread = accumulate(spread, centred * centred)
                            offset /= count
                            spread = max(spread - count * offset * offset, 0.0)

                        # The pairwise merge, on means held as an origin and a small offset.
                        earlier = table[0, n, c]
                        if earlier == 0:
                            table[1, n, c] = origin
                        gap = (origin - table[1, n, c]) + (offset - table[2, n, c])
                        share = count / (earlier + count)
                        table[0, n, c] += count
                        table[2, n, c] += gap * share
                        table[3, n, c] += spread + gap * gap * earlier * share
                        table[4, n, c] = min(table[4, n, c], unsortable(low, pivot))
                        table[5, n, c] = max(table[5, n, c], unsortable(high, pivot))

            for c in range(n_channels):
                origin, offset = table[1, n, c], table[2, n, c]
                table[1, n, c] = origin + offset
                table[2, n, c] = offset - (table[1, n, c] - origin)

    signature = variant.signature(array_type("float64", 3, writable=True))
    return compile_kernel(moments, variant, signature)


@cache
def counts_kernel(variant: Variant) -> Callable[..., None]:
    """Adds each valid pixel's weight to ``table[channel, value - lowest]``, for small integers."""
    lowest = int(np.iinfo(variant.source).min)
    masked = variant.mask_step is not None

    def counts(x, masks, keep, nodata, weights, table):
        n_images, n_channels, n_rows, width = x.shape
        step, valid_step = x.strides[3] // x.itemsize, 0
        if masked:
            valid_step = masks.strides[3]
        for n in range(n_images):
            weight = weights[n]
            for c in range(n_channels):
                bins = pointer(table, (c, 0))
                for row in range(n_rows):
                    pixels, mask = pointer(x, (n, c, row, 0)), pointer(masks, (n, c, row, 0))
                    for i in range(width):
                        if is_valid(pixels[i * step], nodata, mask, i * valid_step, keep):
                            bins[np.intp(pixels[i * step]) - lowest] += weight

    others = array_type("float64", 1), array_type("float64", 2, writable=True)
    return compile_kernel(counts, variant, variant.signature(*others))


@cache
def pixel_sums_kernel(variant: Variant) -> Callable[..., None]:
    """Adds to ``sums``, which has the fields of ``PixelSums`` as ``(2, C, rows, width)``."""
    source, source_step, mask_step, _ = variant
    masked = mask_step is not None
    tile = 1024

    def pixel_sums(x, masks, keep, nodata, weights, sums):
        n_images, n_channels, n_rows, width = x.shape
        step, valid_step = source_step if source_step else x.strides[3] // x.itemsize, 0
        if masked:
            valid_step = masks.strides[3]
        for row in range(n_rows):
            for start in range(0, width, tile):
                for n in range(n_images):
                    weight = weights[n]
                    for c in range(n_channels if weight > 0 else 0):
                        pixels = pointer(x, (n, c, row, start))
                        mask = pointer(masks, (n, c, row, start))
                        counts = pointer(sums, (0, c, row, start))
                        totals = pointer(sums, (1, c, row, start))
                        for i in range(min(tile, width - start)):
                            value = decode(pixels[i * step], source)
                            valid = is_valid(value, nodata, mask, i * valid_step, keep)
                            counts[i] += weight if valid else 0.0
                            totals[i] += weight * value if valid else 0.0

    others = array_type("float64", 1), array_type("float64", 4, writable=True)
    return compile_kernel(pixel_sums, variant, variant.signature(*others))

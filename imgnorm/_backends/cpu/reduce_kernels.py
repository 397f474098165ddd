# mypy: disable-error-code="no-untyped-def"
"""What the fitting kernels share, and the two small ones: value counts and per-pixel sums."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.elements import STORAGE_TYPES, decode, is_valid, pointer
from imgnorm._core.dtypes import type_name
from imgnorm._core.pixels import Pixels


class Variant(NamedTuple):
    """What a kernel is compiled for. A step is in elements along a row; 0 means any."""

    source: str
    source_step: int
    mask_step: int | None
    nodata: bool

    @property
    def value_type(self) -> str:
        return "float32" if self.source in STORAGE_TYPES else self.source

    def signature(self, *others: object) -> tuple:
        """Pixels, their mask, the mask's value on valid pixels and nodata, then ``others``."""
        return (
            array_type(STORAGE_TYPES.get(self.source, self.source), 4),
            types.none if self.mask_step is None else array_type("uint8", 4),
            types.intp,
            getattr(types, self.value_type) if self.nodata else types.none,
            *others,
        )


def kernel_call(
    block: Pixels, nodata: float | None, any_step: bool = False
) -> tuple[Variant, tuple[Any, ...]]:
    """The variant for a block of rows, and the arguments with which every kernel begins."""
    if not blocks.is_readable(block):
        block, nodata = Pixels(blocks.as_floats(block, nodata)), None
    values, missing, valid = block
    mask = missing if valid is None else valid
    name = type_name(values)
    variant = Variant(
        name,
        0 if any_step else blocks.literal_step(values),
        None if mask is None else 0 if any_step else blocks.literal_step(mask),
        nodata is not None,
    )
    return variant, (
        values.view(np.uint16) if name in STORAGE_TYPES else values,
        None if mask is None else mask.view(np.uint8),
        int(valid is not None),
        nodata,
    )


@cache
def counts_kernel(variant: Variant) -> Callable[..., None]:
    """Adds each valid pixel's weight to ``table[channel, value - lowest]``, for small integers."""
    lowest = int(np.iinfo(variant.source).min)
    masked = variant.mask_step is not None

    def counts(x, masks, valid_flag, nodata, weights, table):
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
                        if is_valid(pixels[i * step], nodata, mask, i * valid_step, valid_flag):
                            bins[np.intp(pixels[i * step]) - lowest] += weight

    others = array_type("float64", 1), array_type("float64", 2, writable=True)
    return compile_kernel(counts, variant, variant.signature(*others))


@cache
def pixel_sums_kernel(variant: Variant) -> Callable[..., None]:
    """Adds to ``sums``, which has the fields of ``PixelSums`` as ``(2, C, rows, width)``."""
    source, source_step, mask_step, _ = variant
    masked = mask_step is not None
    tile = 1024

    def pixel_sums(x, masks, valid_flag, nodata, weights, sums):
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
                            valid = is_valid(value, nodata, mask, i * valid_step, valid_flag)
                            counts[i] += weight if valid else 0.0
                            totals[i] += weight * value if valid else 0.0

    others = array_type("float64", 1), array_type("float64", 4, writable=True)
    return compile_kernel(pixel_sums, variant, variant.signature(*others))

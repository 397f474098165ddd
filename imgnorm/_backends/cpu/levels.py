# mypy: disable-error-code="no-untyped-def"
"""Kernels for integers of up to 16 bits, which have so few levels that a curve can be a table."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from imgnorm._backends.cpu.blocks import FitVariant, is_direct, kernel_call
from imgnorm._backends.cpu.compiler import array_type, compile_kernel, is_kernel_safe
from imgnorm._backends.cpu.intrinsics import READ_AHEAD, is_valid, pointer, read_ahead
from imgnorm._core.arrays import INTEGER_RANGES, type_name
from imgnorm._core.pixels import Pixels, as_rows


def is_small_integer(values: np.ndarray) -> bool:
    """Tell whether the kernels here can read these values."""
    return type_name(values) in INTEGER_RANGES and is_direct(values)


def can_look_up(values: np.ndarray, out: np.ndarray) -> bool:
    """Tell whether these values can index a table whose entries are then copied to ``out``."""
    return is_small_integer(values) and is_kernel_safe(out) and out.itemsize <= 8


def look_up(
    values: np.ndarray,
    tables: np.ndarray,
    lowest: int,
    order: tuple[int, ...] | None,
    out: np.ndarray,
) -> None:
    """Write each value's entry in its table to ``out``, which must not overlap the values.

    ``tables`` is ``(N or 1, C, L)``, in the type and the channel order of ``out``, and starts at
    the level ``lowest``. ``order`` gives the input channel of each output channel.
    """
    # Entries are only copied, so one kernel serves every type of the same size.
    bits = f"uint{8 * out.itemsize}"
    channels = np.array(order or range(out.shape[1]), np.intp)
    for target, source in as_rows((out.view(bits), values)):
        is_contiguous = source.strides[3] == source.itemsize and target.strides[3] == out.itemsize
        kernel = _look_up_kernel(type_name(values), bits, is_contiguous)
        kernel(source, tables.view(bits), lowest, channels, target)


@cache
def _look_up_kernel(source: str, bits: str, is_contiguous: bool) -> Callable[..., None]:
    """Compile the kernel that copies each pixel's entry from its channel's table."""

    def look_up_rows(x, tables, lowest, order, out):
        n_images, n_channels, n_rows, width = out.shape
        step = 1 if is_contiguous else x.strides[3] // x.itemsize
        out_step = 1 if is_contiguous else out.strides[3] // out.itemsize
        for n in range(n_images):
            for row in range(n_rows):
                for c in range(n_channels):
                    # Pointing before the table's start saves subtracting from every value.
                    table = pointer(tables, (min(n, len(tables) - 1), c, -lowest))
                    pixels = pointer(x, (n, order[c], row, 0))
                    results = pointer(out, (n, c, row, 0))
                    for i in range(width):
                        results[i * out_step] = table[np.intp(pixels[i * step])]

    signature = (
        array_type(source, 4),
        array_type(bits, 3),
        types.intp,
        array_type("intp", 1),
        array_type(bits, 4, writable=True),
    )
    return compile_kernel(look_up_rows, (source, bits, is_contiguous), signature)


def count_levels(
    pixels: Pixels, nodata: float | None, lowest: int, n_levels: int, *, each_image: bool = True
) -> np.ndarray:
    """Count the valid pixels at each level from ``lowest`` on, as ``(N or 1, C, n_levels)``.

    No value may be outside those levels, and the pixels may have one mask at most.
    """
    n_images, n_channels = pixels.values.shape[:2]
    counts = np.zeros((n_images if each_image else 1, n_channels, n_levels), np.int64)
    for plane in as_rows(pixels):
        variant, arguments = kernel_call(Pixels(*plane), nodata)
        _count_kernel(variant)(*arguments, lowest, counts)
    return counts


@cache
def _count_kernel(variant: FitVariant) -> Callable[..., None]:
    """Compile the kernel that adds 1 to the count of each valid pixel's level."""
    source_step = variant.source_step
    has_mask = variant.mask_step is not None

    def count_rows(x, masks, valid_flag, nodata, lowest, counts):
        n_images, n_channels, n_rows, width = x.shape
        step = source_step or x.strides[3] // x.itemsize
        mask_step = masks.strides[3] if has_mask else 0
        n_grouped = width - width % READ_AHEAD
        for c in range(n_channels):
            for n in range(n_images):
                tally = pointer(counts, (min(n, len(counts) - 1), c, -lowest))
                for row in range(n_rows):
                    pixels = pointer(x, (n, c, row, 0))
                    mask = pointer(masks, (n, c, row, 0))
                    # Whole groups go first, since they need no test for the row's end.
                    for start in range(0, n_grouped, READ_AHEAD):
                        group = read_ahead(pixels, start, start + READ_AHEAD, step)
                        for i, value in enumerate(group, start):
                            if is_valid(value, nodata, mask, i * mask_step, valid_flag):
                                tally[np.intp(value)] += 1
                    for i in range(n_grouped, width):
                        value = pixels[i * step]
                        if is_valid(value, nodata, mask, i * mask_step, valid_flag):
                            tally[np.intp(value)] += 1

    signature = variant.signature(types.intp, array_type("int64", 3, writable=True))
    return compile_kernel(count_rows, variant, signature)

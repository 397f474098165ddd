# mypy: disable-error-code="no-untyped-def"
"""The moments of any pixels, summed in float64."""

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.kernels import byte_moments
from imgnorm._backends.torch.kernels.addresses import (
    FEW_CHANNELS,
    address,
    has_channels_last,
    is_huge,
    position,
    steps_of,
    woven_channels,
)
from imgnorm._backends.torch.kernels.launch import keep_launch
from imgnorm._backends.torch.kernels.pool import cut_into_parts, store_moments

_BLOCK = 512
_MAX_LOADS = 64


@triton.jit(do_not_specialize=["n_parts", "n_steps"])
def moments_kernel(
    x,
    mask,
    table,
    x_strides,
    mask_strides,
    nodata,
    n_channels,
    n_pixels,
    width,
    n_parts,
    n_steps,
    VALID_FLAG: tl.constexpr,  # the mask's value on valid pixels
    MANY_ROWS: tl.constexpr,
    HUGE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    LOADS: tl.constexpr,  # in a step, so that enough bytes are on their way at once
):
    """Each program measures one part of an image, in one channel or, if they come last, several.

    A lane sums deviations from its own first valid pixel. It sees a few dozen, so little cancels.
    """
    n_groups = (n_channels + CHANNELS - 1) // CHANNELS
    channels = tl.program_id(0) % n_groups * CHANNELS + tl.arange(0, CHANNELS)
    part = tl.program_id(0) // n_groups % n_parts
    n = (tl.program_id(0) // n_groups // n_parts).to(tl.int64)
    c = channels.to(tl.int64)[:, None]
    if HUGE:
        part = part.to(tl.int64)

    count = tl.zeros((CHANNELS, PIXELS), tl.int32)
    pivot = tl.zeros((CHANNELS, PIXELS), tl.float64)
    total, squares = pivot, pivot
    low = tl.full((CHANNELS, PIXELS), float("inf"), tl.float32)
    high = -low
    step = 0
    while step < n_steps:
        for load in tl.static_range(LOADS):
            pixel = ((part * n_steps + step) * LOADS + load) * PIXELS + tl.arange(0, PIXELS)[
                None, :
            ]
            inside = (c < n_channels) & (pixel < n_pixels)
            row, column = position(pixel, width, MANY_ROWS)
            value = tl.load(address(x, x_strides, n, c, row, column), inside, 0).to(tl.float32)
            valid = inside & (value == value)
            if nodata is not None:
                valid &= value != nodata
            if mask is not None:
                flag = tl.load(address(mask, mask_strides, n, c, row, column), inside)
                valid &= flag != 0 if VALID_FLAG else flag == 0  # Pillow's True is 255
            wide = value.to(tl.float64)
            pivot = tl.where(valid & (count == 0), wide, pivot)
            deviation = tl.where(valid, wide - pivot, 0)
            count += valid.to(tl.int32)
            total += deviation
            squares += deviation * deviation
            low = tl.minimum(low, tl.where(valid, value, float("inf")))
            high = tl.maximum(high, tl.where(valid, value, float("-inf")))
        step += 1

    # Pool the lanes, as Moments.pool does.
    weights = count.to(tl.float64)
    weight = tl.sum(weights, 1)
    divisor = tl.maximum(weight, 1.0)
    mean = tl.sum(weights * pivot + total, 1) / divisor
    offsets = total / tl.maximum(weights, 1.0)
    spreads = squares - total * offsets
    offsets += pivot - mean[:, None]
    residual = tl.sum(weights * offsets, 1) / divisor
    offsets -= residual[:, None]
    spread = tl.sum(spreads + weights * offsets * offsets, 1)
    entry = table + ((n * n_parts + part) * n_channels + channels) * 6
    store_moments(
        entry,
        channels < n_channels,
        weight,
        mean,
        residual,
        spread,
        tl.min(low, 1),
        tl.max(high, 1),
    )


def measure(
    x: torch.Tensor, mask: torch.Tensor | None, valid_flag: bool, nodata: float | None
) -> torch.Tensor:
    """A table of ``(N, parts, C, 6)``."""
    if x.dtype == torch.uint8 and mask is None:
        woven = woven_channels(x)
        if woven is not None and woven <= FEW_CHANNELS.value:
            return byte_moments.measure(x, woven, nodata)
    n_images, n_channels, n_rows, width = x.shape
    channels = min(triton.next_power_of_2(n_channels), 32) if has_channels_last(x) else 1
    n_runs = n_images * triton.cdiv(n_channels, channels)
    pixels = _BLOCK // channels
    loads = 4 if n_rows * width > 2 * pixels else 1
    n_steps = triton.cdiv(n_rows * width, pixels * loads)
    n_parts, n_steps = cut_into_parts(n_steps, n_runs, _MAX_LOADS // loads)
    table = x.new_empty((n_images, n_parts, n_channels, 6), dtype=torch.float64)
    keep_launch(
        moments_kernel,
        n_runs * n_parts,
        4,
        x_strides=steps_of(x),
        mask_strides=steps_of(mask),
        nodata=None if nodata is None else float(nodata),
        n_channels=n_channels,
        n_pixels=n_rows * width,
        width=width,
        n_parts=n_parts,
        n_steps=n_steps,
        VALID_FLAG=valid_flag,
        MANY_ROWS=n_rows > 1,
        HUGE=is_huge(x, mask),
        CHANNELS=channels,
        PIXELS=pixels,
        LOADS=loads,
    )(x, mask, table)
    return table

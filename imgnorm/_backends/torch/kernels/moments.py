# mypy: disable-error-code="no-untyped-def"
"""The moments of pixels: exact integer sums for dense bytes, and float64 sums for the rest.

A table of moments is ``(groups, parts, C, 6)``, with the fields of ``Moments``.
"""

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.kernels.launch import (
    FEW_CHANNELS,
    address,
    has_channels_last,
    is_huge,
    keep_launch,
    position,
    steps_of,
    woven_channels,
)

_BLOCK = 512
_MAX_LOADS = 64

# With so few steps, a lane's sums fit 32 bits, and count * squares fits 64.
_MAX_STEPS = 256

ENOUGH_PROGRAMS = 4096  # to fill a large GPU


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
            return _measure_bytes(x, woven, nodata)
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


@triton.jit
def _add(sums, value, belongs, nodata):
    """Take in 16 bytes for each lane, each for the channel that it belongs to. 256 is no byte."""
    count, total, squares, low, high = sums
    counted = belongs & (value < 256)
    if nodata is not None:
        counted &= value != nodata
    own = tl.where(counted, value, 0)
    return (
        count + tl.sum(counted.to(tl.int32), 2),
        total + tl.sum(own, 2),
        squares + tl.sum(own * own, 2),
        tl.minimum(low, tl.min(tl.where(counted, value, 255), 2)),
        tl.maximum(high, tl.max(own, 2)),
    )


@triton.jit(do_not_specialize=["n_parts", "n_steps"])
def byte_moments_kernel(
    x,
    table,
    x_strides,
    nodata,
    length,  # of a run: a plane, or an image with its channels last
    n_parts,
    n_steps,
    C: tl.constexpr,
    WOVEN: tl.constexpr,  # channels in a run
    SLOTS: tl.constexpr,  # WOVEN, rounded up to a power of 2
    ODD: tl.constexpr,  # runs start off a multiple of 16
    LANES: tl.constexpr,
):
    """Each program measures one part of a run.

    A lane reads ``16 * WOVEN`` bytes a step, so the compiler knows the channel of each.
    """
    part, run = tl.program_id(0) % n_parts, (tl.program_id(0) // n_parts).to(tl.int64)
    n, plane = run // (C // WOVEN), run % (C // WOVEN)
    start = n * x_strides[0] + plane * x_strides[1]
    lead = (start % 16).to(tl.int32) if ODD else 0  # bytes between the first step and the run
    slots, byte = tl.arange(0, SLOTS)[:, None, None], tl.arange(0, 16)[None, None, :]
    lane_start = tl.arange(0, LANES)[None, :, None] * (16 * WOVEN)
    STEP: tl.constexpr = LANES * 16 * WOVEN

    zeros = tl.zeros((SLOTS, LANES), tl.int32)
    sums = (zeros, zeros, zeros, zeros + 255, zeros)
    first = part.to(tl.int64) * n_steps * STEP
    end = tl.minimum(first + n_steps * STEP, tl.cast(length, tl.int64) + lead)
    while first < end:
        source = x + (start // 16 + first // 16) * 16 + lane_start + byte
        if (first >= lead) & (first + STEP <= end):
            for piece in tl.static_range(0, 16 * WOVEN, 16):
                value = tl.load(source + piece).to(tl.int32)
                sums = _add(sums, value, (piece + byte) % WOVEN == slots, nodata)
        else:
            head = tl.maximum(lead - first, 0).to(tl.int32) - lane_start
            tail = tl.minimum(end - first, STEP).to(tl.int32) - lane_start
            for piece in tl.static_range(0, 16 * WOVEN, 16):
                inside = (piece + byte >= head) & (piece + byte < tail)
                value = tl.where(inside, tl.load(source + piece, inside).to(tl.int32), 256)
                sums = _add(sums, value, (piece + byte) % WOVEN == slots, nodata)
        first += STEP

    count, total = tl.sum(sums[0], 1).to(tl.int64), tl.sum(sums[1], 1).to(tl.int64)
    squares = tl.sum(sums[2].to(tl.int64), 1)
    divisor = tl.maximum(count, 1).to(tl.float64)
    mean = (total.to(tl.float64) / divisor + 0.5).to(tl.int64)  # whole, so the residual is exact
    slot = tl.arange(0, SLOTS)
    c = plane + (slot + 16 * WOVEN - lead) % WOVEN
    store_moments(
        table + ((n * n_parts + part) * C + c) * 6,
        slot < WOVEN,
        count,
        mean,
        (total - mean * count).to(tl.float64) / divisor,
        (count * squares - total * total).to(tl.float64) / divisor,
        tl.where(count > 0, tl.min(sums[3], 1).to(tl.float32), float("inf")),
        tl.where(count > 0, tl.max(sums[4], 1).to(tl.float32), float("-inf")),
    )


def _measure_bytes(x: torch.Tensor, woven: int, nodata: float | None) -> torch.Tensor:
    """A table of ``(N, parts, C, 6)``."""
    n_images, n_channels, n_rows, width = x.shape
    length, n_runs = n_rows * width * woven, n_images * n_channels // woven
    lanes = 64 if woven == 1 else 32  # of one warp, which needs no barrier to add them up
    odd = bool(x.stride(0) % 16 or (woven < n_channels and x.stride(1) % 16))
    n_steps = triton.cdiv(length + 15 * odd, lanes * 16 * woven)
    n_parts, n_steps = cut_into_parts(n_steps, n_runs, _MAX_STEPS)
    table = x.new_empty((n_images, n_parts, n_channels, 6), dtype=torch.float64)
    keep_launch(
        byte_moments_kernel,
        n_runs * n_parts,
        1,
        x_strides=steps_of(x),
        nodata=None if nodata is None else int(nodata),
        length=length,
        n_parts=n_parts,
        n_steps=n_steps,
        C=n_channels,
        WOVEN=woven,
        SLOTS=triton.next_power_of_2(woven),
        ODD=odd,
        LANES=lanes,
    )(x, table)
    return table


@triton.jit
def store_moments(entry, inside, weight, mean, residual, squares, low, high):
    fields = (weight, mean, residual, squares, low, high)
    for field in tl.static_range(6):
        tl.store(entry + field, fields[field].to(tl.float64), inside)


@triton.jit(do_not_specialize=["n_parts", "n_channels"])
def pool_kernel(table, pooled, n_parts, n_channels, BLOCK: tl.constexpr):
    """As ``Moments.pool``. Each program pools the parts of one channel of one group."""
    program = tl.program_id(0).to(tl.int64)
    own = table + (program // n_channels * n_parts * n_channels + program % n_channels) * 6
    zeros = tl.zeros((BLOCK,), tl.float64)

    weights, totals, low, high = zeros, zeros, zeros + float("inf"), zeros - float("inf")
    done = 0
    while done < n_parts:
        part = done + tl.arange(0, BLOCK)
        entry, inside = own + part.to(tl.int64) * n_channels * 6, part < n_parts
        weight = tl.load(entry, inside, 0)
        weights += weight
        totals += weight * (tl.load(entry + 1, inside, 0) + tl.load(entry + 2, inside, 0))
        low = tl.minimum(low, tl.load(entry + 4, inside, float("inf")))
        high = tl.maximum(high, tl.load(entry + 5, inside, float("-inf")))
        done += BLOCK
    count = tl.sum(weights)
    mean = tl.sum(totals) / tl.maximum(count, 1.0)

    totals, squares = zeros, zeros
    done = 0
    while done < n_parts:
        part = done + tl.arange(0, BLOCK)
        entry, inside = own + part.to(tl.int64) * n_channels * 6, part < n_parts
        weight = tl.load(entry, inside, 0)
        offset = (tl.load(entry + 1, inside, 0) - mean) + tl.load(entry + 2, inside, 0)
        totals += weight * offset
        squares += tl.load(entry + 3, inside, 0) + weight * offset * offset
        done += BLOCK
    residual = tl.sum(totals) / tl.maximum(count, 1.0)
    spread = tl.sum(squares) - count * residual * residual
    spread = tl.where(spread < 0, 0.0, spread)
    store_moments(
        pooled + program * 6, None, count, mean, residual, spread, tl.min(low), tl.max(high)
    )


def pool(table: torch.Tensor) -> torch.Tensor:
    """From a contiguous table to ``(groups, C, 6)``."""
    n_groups, n_parts, n_channels, _ = table.shape
    pooled = table.new_empty((n_groups, n_channels, 6))
    num_warps, block = (1, 32) if n_parts <= 128 else (8, 256)
    keep_launch(
        pool_kernel,
        n_groups * n_channels,
        num_warps,
        n_parts=n_parts,
        n_channels=n_channels,
        BLOCK=block,
    )(table, pooled)
    return pooled


def cut_into_parts(n_steps: int, n_runs: int, longest: int) -> tuple[int, int]:
    """How many parts a run has, and how many steps each."""
    wanted = max(triton.cdiv(ENOUGH_PROGRAMS, n_runs), triton.cdiv(n_steps, longest))
    each = triton.cdiv(n_steps, wanted)
    return triton.cdiv(n_steps, each), each

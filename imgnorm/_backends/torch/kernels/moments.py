# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels that measure pixels: in integers for dense bytes, and else in float64.

Each image is cut into *parts*, and one program measures one part, in a loop of *steps*. That gives
a table of shape ``(N, parts, C, 6)``, with the fields of ``Moments``. ``pool`` merges the parts.
"""

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.kernels.launch import (
    FEW_CHANNELS,
    address,
    cached_launch,
    channels_per_run,
    has_channels_last,
    is_huge,
    kernel_strides,
    position,
)

# The lanes of a program that sums in float64: four for each thread.
_LANES = 512
_WARPS = 4

# Such a lane loads this many pixels in a step, so that enough bytes are on their way at once.
_LOADS_PER_STEP = 4
# It sees no more pixels than this in all, so that its sums lose few digits to cancellation.
_MAX_LOADS = 64

# The most channels that one program takes together, if a pixel's channels are adjacent.
_MAX_CHANNELS = 32

# With so few steps over bytes, a lane's sums fit 32 bits, and count * squares fits 64.
_MAX_BYTE_STEPS = 256

# This many programs fill a large GPU. Beyond that, it is better to make parts longer.
ENOUGH_PROGRAMS = 4096

# Up to this many parts, one warp pools them, which needs no barrier.
_MAX_PARTS_FOR_ONE_WARP = 128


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
    LOADS: tl.constexpr,  # in each step
):
    """Measure one part of an image, in one channel or, if the channels come last, in several.

    Each lane sums deviations from a *pivot*, its own first valid pixel. Summing the squares of the
    values themselves would lose the variance of data that lies far from 0.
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
    total = tl.zeros((CHANNELS, PIXELS), tl.float64)
    squares = tl.zeros((CHANNELS, PIXELS), tl.float64)
    low = tl.full((CHANNELS, PIXELS), float("inf"), tl.float32)
    high = -low
    step = 0
    while step < n_steps:
        for load in tl.static_range(LOADS):
            first = ((part * n_steps + step) * LOADS + load) * PIXELS
            pixel = first + tl.arange(0, PIXELS)[None, :]
            inside = (c < n_channels) & (pixel < n_pixels)
            row, column = position(pixel, width, MANY_ROWS)
            value = tl.load(address(x, x_strides, n, c, row, column), inside, 0).to(tl.float32)
            valid = inside & (value == value)
            if nodata is not None:
                valid &= value != nodata
            if mask is not None:
                flag = tl.load(address(mask, mask_strides, n, c, row, column), inside)
                if VALID_FLAG:
                    valid &= flag != 0  # any byte but 0 is true: Pillow stores True as 255
                else:
                    valid &= flag == 0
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
    offsets = total / tl.maximum(weights, 1.0)  # from each lane's pivot to its mean
    spreads = squares - total * offsets  # each lane's squares about its own mean
    offsets += pivot - mean[:, None]  # now from the pooled mean to each lane's mean
    residual = tl.sum(weights * offsets, 1) / divisor  # what rounding took from the pooled mean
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
    """Return the ``(N, parts, C, 6)`` table of the images.

    ``valid_flag`` is true if the mask marks the valid pixels, and false if it marks the missing.
    """
    if x.dtype == torch.uint8 and mask is None:
        run_channels = channels_per_run(x)
        if run_channels is not None and run_channels <= FEW_CHANNELS.value:
            return _measure_bytes(x, run_channels, nodata)
    n_images, n_channels, n_rows, width = x.shape
    channels = 1
    if has_channels_last(x):
        channels = min(triton.next_power_of_2(n_channels), _MAX_CHANNELS)
    n_runs = n_images * triton.cdiv(n_channels, channels)
    pixels = _LANES // channels
    loads = _LOADS_PER_STEP
    if n_rows * width <= 2 * pixels:  # half of the loads would fall outside so small an image
        loads = 1
    n_steps = triton.cdiv(n_rows * width, pixels * loads)
    n_parts, n_steps = cut_into_parts(n_steps, n_runs, _MAX_LOADS // loads)
    table = x.new_empty((n_images, n_parts, n_channels, 6), dtype=torch.float64)
    cached_launch(
        moments_kernel,
        n_runs * n_parts,
        _WARPS,
        x_strides=kernel_strides(x),
        mask_strides=kernel_strides(mask),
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
def _add_bytes(sums, value, belongs, nodata):
    """Add 16 bytes for each lane to the sums of the channels that they belong to.

    A value of 256 marks a place outside the run.
    """
    count, total, squares, low, high = sums
    counted = belongs & (value < 256)
    if nodata is not None:
        counted &= value != nodata
    kept = tl.where(counted, value, 0)
    return (
        count + tl.sum(counted.to(tl.int32), 2),
        total + tl.sum(kept, 2),
        squares + tl.sum(kept * kept, 2),
        tl.minimum(low, tl.min(tl.where(counted, value, 255), 2)),
        tl.maximum(high, tl.max(kept, 2)),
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
    RUN_CHANNELS: tl.constexpr,  # channels in a run
    SLOTS: tl.constexpr,  # RUN_CHANNELS, rounded up to a power of 2
    UNALIGNED: tl.constexpr,  # runs start off a multiple of 16
    LANES: tl.constexpr,
):
    """Measure one part of a run of bytes, in exact integers.

    A lane reads ``16 * RUN_CHANNELS`` bytes in a step, so the compiler knows the channel of each.
    The sums have a *slot* for each channel of the run.
    """
    part = tl.program_id(0) % n_parts
    run = (tl.program_id(0) // n_parts).to(tl.int64)
    n = run // (C // RUN_CHANNELS)
    plane = run % (C // RUN_CHANNELS)
    start = n * x_strides[0] + plane * x_strides[1]
    # Steps count from a multiple of 16, which may lie ``lead`` bytes before the run.
    lead = (start % 16).to(tl.int32) if UNALIGNED else 0
    slots = tl.arange(0, SLOTS)[:, None, None]
    byte = tl.arange(0, 16)[None, None, :]
    lane_start = tl.arange(0, LANES)[None, :, None] * (16 * RUN_CHANNELS)
    STEP: tl.constexpr = LANES * 16 * RUN_CHANNELS

    zeros = tl.zeros((SLOTS, LANES), tl.int32)
    sums = (zeros, zeros, zeros, zeros + 255, zeros)  # count, total, squares, low and high
    first = part.to(tl.int64) * n_steps * STEP
    end = tl.minimum(first + n_steps * STEP, tl.cast(length, tl.int64) + lead)
    while first < end:
        source = x + (start // 16 + first // 16) * 16 + lane_start + byte
        if (first >= lead) & (first + STEP <= end):  # a whole step needs no mask
            for piece in tl.static_range(0, 16 * RUN_CHANNELS, 16):
                value = tl.load(source + piece).to(tl.int32)
                sums = _add_bytes(sums, value, (piece + byte) % RUN_CHANNELS == slots, nodata)
        else:
            head = tl.maximum(lead - first, 0).to(tl.int32) - lane_start
            tail = tl.minimum(end - first, STEP).to(tl.int32) - lane_start
            for piece in tl.static_range(0, 16 * RUN_CHANNELS, 16):
                inside = (piece + byte >= head) & (piece + byte < tail)
                value = tl.where(inside, tl.load(source + piece, inside).to(tl.int32), 256)
                sums = _add_bytes(sums, value, (piece + byte) % RUN_CHANNELS == slots, nodata)
        first += STEP

    count = tl.sum(sums[0], 1).to(tl.int64)
    total = tl.sum(sums[1], 1).to(tl.int64)
    squares = tl.sum(sums[2].to(tl.int64), 1)
    divisor = tl.maximum(count, 1).to(tl.float64)
    mean = (total.to(tl.float64) / divisor + 0.5).to(tl.int64)  # whole, so the residual is exact
    slot = tl.arange(0, SLOTS)
    # The slots count from before the run, so the lead has rotated the channels among them.
    c = plane + (slot + 16 * RUN_CHANNELS - lead) % RUN_CHANNELS
    store_moments(
        table + ((n * n_parts + part) * C + c) * 6,
        slot < RUN_CHANNELS,
        count,
        mean,
        (total - mean * count).to(tl.float64) / divisor,
        (count * squares - total * total).to(tl.float64) / divisor,
        tl.where(count > 0, tl.min(sums[3], 1).to(tl.float32), float("inf")),
        tl.where(count > 0, tl.max(sums[4], 1).to(tl.float32), float("-inf")),
    )


def _measure_bytes(x: torch.Tensor, run_channels: int, nodata: float | None) -> torch.Tensor:
    """Launch the kernel that measures dense bytes without a mask, and return its table.

    That is ``(N, parts, C, 6)``: the fields of ``Moments`` for each part of an image. A run is a
    contiguous piece of memory with ``run_channels`` interleaved channels. Loads take 16 aligned
    bytes, so they may start up to 15 before a run does.
    """
    n_images, n_channels, n_rows, width = x.shape
    length = n_rows * width * run_channels
    n_runs = n_images * n_channels // run_channels
    # A program is one warp, which needs no barrier to add up its lanes. In a plane a lane reads
    # only 16 bytes in a step, so each thread takes two.
    n_warps = 1
    lanes = 64 if run_channels == 1 else 32
    run_stride = x.stride(1) if run_channels < n_channels else 0
    unaligned = x.stride(0) % 16 != 0 or run_stride % 16 != 0
    longest_lead = 15 if unaligned else 0
    n_steps = triton.cdiv(length + longest_lead, lanes * 16 * run_channels)
    n_parts, n_steps = cut_into_parts(n_steps, n_runs, _MAX_BYTE_STEPS)
    table = x.new_empty((n_images, n_parts, n_channels, 6), dtype=torch.float64)
    cached_launch(
        byte_moments_kernel,
        n_runs * n_parts,
        n_warps,
        x_strides=kernel_strides(x),
        nodata=None if nodata is None else int(nodata),
        length=length,
        n_parts=n_parts,
        n_steps=n_steps,
        C=n_channels,
        RUN_CHANNELS=run_channels,
        SLOTS=triton.next_power_of_2(run_channels),
        UNALIGNED=unaligned,
        LANES=lanes,
    )(x, table)
    return table


@triton.jit
def store_moments(entry, inside, weight, mean, residual, squares, low, high):
    """Store the six fields of ``Moments`` side by side, starting at ``entry``."""
    fields = (weight, mean, residual, squares, low, high)
    for field in tl.static_range(6):
        tl.store(entry + field, fields[field].to(tl.float64), inside)


@triton.jit(do_not_specialize=["n_parts", "n_channels"])
def pool_kernel(table, pooled, n_parts, n_channels, BLOCK: tl.constexpr):
    """Pool the parts of one channel of one group, as ``Moments.pool`` does."""
    program = tl.program_id(0).to(tl.int64)
    first_entry = table + (program // n_channels * n_parts * n_channels + program % n_channels) * 6
    zeros = tl.zeros((BLOCK,), tl.float64)

    # The first pass finds the count, the mean and the extremes.
    weights = zeros
    totals = zeros
    low = zeros + float("inf")
    high = zeros - float("inf")
    done = 0
    while done < n_parts:
        part = done + tl.arange(0, BLOCK)
        entry = first_entry + part.to(tl.int64) * n_channels * 6
        inside = part < n_parts
        weight = tl.load(entry, inside, 0)
        weights += weight
        totals += weight * (tl.load(entry + 1, inside, 0) + tl.load(entry + 2, inside, 0))
        low = tl.minimum(low, tl.load(entry + 4, inside, float("inf")))
        high = tl.maximum(high, tl.load(entry + 5, inside, float("-inf")))
        done += BLOCK
    count = tl.sum(weights)
    mean = tl.sum(totals) / tl.maximum(count, 1.0)

    # The second sums the squares about that mean, and finds what rounding took from it.
    totals = zeros
    squares = zeros
    done = 0
    while done < n_parts:
        part = done + tl.arange(0, BLOCK)
        entry = first_entry + part.to(tl.int64) * n_channels * 6
        inside = part < n_parts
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
    """Merge the parts of a contiguous ``(groups, parts, C, 6)`` table, to ``(groups, C, 6)``."""
    n_groups, n_parts, n_channels, _ = table.shape
    pooled = table.new_empty((n_groups, n_channels, 6))
    num_warps = 1 if n_parts <= _MAX_PARTS_FOR_ONE_WARP else 8
    cached_launch(
        pool_kernel,
        n_groups * n_channels,
        num_warps,
        n_parts=n_parts,
        n_channels=n_channels,
        BLOCK=32 * num_warps,  # one part for each thread
    )(table, pooled)
    return pooled


def cut_into_parts(n_steps: int, n_runs: int, longest: int) -> tuple[int, int]:
    """Share a run's steps among parts, and return how many parts there are and the steps of each.

    There are enough parts to fill the GPU, and none has more than ``longest`` steps.
    """
    wanted = max(triton.cdiv(ENOUGH_PROGRAMS, n_runs), triton.cdiv(n_steps, longest))
    steps_per_part = triton.cdiv(n_steps, wanted)
    return triton.cdiv(n_steps, steps_per_part), steps_per_part

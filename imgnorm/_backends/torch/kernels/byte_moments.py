# mypy: disable-error-code="no-untyped-def"
"""The moments of dense bytes, from exact integer sums of x and of its square."""

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.kernels.addresses import steps_of
from imgnorm._backends.torch.kernels.launch import keep_launch
from imgnorm._backends.torch.kernels.pool import cut_into_parts, store_moments

# With so few steps, a lane's sums fit 32 bits, and count * squares fits 64.
_MAX_STEPS = 256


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


def measure(x: torch.Tensor, woven: int, nodata: float | None) -> torch.Tensor:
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

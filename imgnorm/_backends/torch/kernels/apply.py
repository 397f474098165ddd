# mypy: disable-error-code="no-untyped-def"
"""The Triton kernel that applies an ``Affine``.

A program writes a tile of ``ROWS`` by ``LANES`` elements, in one of two ways.

If the output is dense, the tile's rows are pieces of one run. They lie a multiple of C apart, so a
lane stays in one channel and loads its terms once.

Otherwise, and to turn channels last into planes, the tile's rows are channels and its lanes are
pixels.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.kernels.launch import (
    FEW_CHANNELS,
    Launch,
    address,
    cached_launch,
    channels_per_run,
    has_channels_last,
    is_huge,
    kernel_strides,
    position,
)
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import INTEGER_RANGES, type_name

_WARPS = 4
_THREADS = 32 * _WARPS

# Each thread stores this many vectors, so that enough loads are on their way at once.
_VECTORS_PER_THREAD = 4

# The most channels in a tile whose rows are channels. More would leave too few pixels in a row.
_MAX_TILE_CHANNELS = 32

# The rows of a tile must lie closer than this many elements, or their offsets could overflow.
_MAX_ROW_DISTANCE = 2**20

# Near this number, float32 values lie exactly 1 apart. So adding it and subtracting it again
# rounds to a whole number, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def _load_term(terms, strides, which, n, c, C: tl.constexpr, RUN_CHANNELS: tl.constexpr):
    """Load ``terms[which, n, c]``. The five terms are centre, gain, bias, low and high."""
    first_channel = terms + which * strides[0] + n * strides[1]
    if RUN_CHANNELS == 1 or C > FEW_CHANNELS:
        term = tl.load(first_channel + c % C * strides[2])
    else:
        # A load for each lane would go through shared memory, so load each channel and choose.
        term = tl.load(first_channel)
        for other in tl.static_range(1, C):
            term = tl.where(c == other, tl.load(first_channel + other * strides[2]), term)
    return term


@triton.jit(do_not_specialize=["n_blocks"])
def apply_kernel(
    x,
    missing,
    out,
    terms,
    image,
    mirror,
    x_strides,
    missing_strides,
    out_strides,
    term_strides,
    image_strides,
    mirror_stride,
    nodata,
    fill,
    n_pixels,
    width,
    n_blocks,
    C: tl.constexpr,
    ORDER: tl.constexpr,  # four bits for each output channel: the input channel that it comes from
    CLIPS: tl.constexpr,
    IMAGE_IS_CENTRE: tl.constexpr,
    LIMITS: tl.constexpr,  # the lowest and highest value of an integer output, and that for NaN
    MANY_ROWS: tl.constexpr,
    HUGE: tl.constexpr,
    RUN_CHANNELS: tl.constexpr,  # channels in a run, or 0 if rows are channels
    PERIOD: tl.constexpr,  # the distance between the rows of a tile, in units of LANES
    UNALIGNED: tl.constexpr,  # runs start or end off a multiple of 16
    SOURCE: tl.constexpr,  # x has the "same" strides as out, dense "rows", or is "anywhere"
    VECTOR: tl.constexpr,  # elements that a thread stores at once
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Write one tile of ``(x - centre) * gain + bias``. ``Affine`` lists the steps in order."""
    block = tl.program_id(0) % n_blocks
    run = tl.program_id(0) // n_blocks
    if HUGE:
        block = block.to(tl.int64)

    # Find the image, the channel, the row and the column of each element of the tile.
    if RUN_CHANNELS:
        # The tile is kept flat. Given two axes, Triton 3.6 would lay threads across the rows.
        place = tl.arange(0, ROWS * LANES)
        rows = place // LANES
        lanes = place % LANES
        n = (run // (C // RUN_CHANNELS)).to(tl.int64)
        plane = run % (C // RUN_CHANNELS)
        start = n * out_strides[0] + plane.to(tl.int64) * out_strides[1]
        # Offsets count from a multiple of 16, which may lie ``lead`` elements before the run.
        lead = (start % 16).to(tl.int32) if UNALIGNED else 0
        # PERIOD neighbouring programs interlock their rows, and so cover a stretch without gaps.
        first = (block // PERIOD * PERIOD * ROWS + block % PERIOD) * LANES
        offset = first + rows * (PERIOD * LANES) + lanes
        end = n_pixels * tl.full((), RUN_CHANNELS, block.dtype) + lead
        inside = (offset >= lead) & (offset < end)
        all_inside = (first >= lead) & (first + (ROWS - 1) * PERIOD * LANES + LANES <= end)
        if RUN_CHANNELS == 1:
            c = plane
            pixel = offset - lead
        else:
            # Adding 16 whole pixels keeps this positive, so that the division rounds down.
            element = first + lanes - lead + 16 * C
            c = (element % C).to(tl.int32)
            pixel = element // C - 16 + rows * (PERIOD * LANES // C)
        if SOURCE == "rows":  # no vector crosses the end of a row, so divide once for each
            row, vector = position(first // VECTOR + place // VECTOR, width // VECTOR, MANY_ROWS)
            column = vector * VECTOR + place % VECTOR
        else:
            row, column = position(pixel, width, MANY_ROWS)
        target = tl.max_contiguous(out + start // 16 * 16 + offset, VECTOR)
    else:
        n_groups: tl.constexpr = (C + ROWS - 1) // ROWS
        n = (run // n_groups).to(tl.int64)
        c = run % n_groups * ROWS + tl.arange(0, ROWS)[:, None]
        pixel = block * LANES + tl.arange(0, LANES)[None, :]
        inside = (c < C) & (pixel < n_pixels)
        row, column = position(pixel, width, MANY_ROWS)
        target = address(out, out_strides, n, c.to(tl.int64), row, column)

    # Load the input, which may lie in another channel, and at the other end of the row.
    source_c = c.to(tl.int64)
    if ORDER is not None:
        source_c = (tl.full((), ORDER, tl.int64) >> (source_c % 16 * 4)) & 15
    if mirror is not None:
        flips = tl.load(mirror + n * mirror_stride) != 0
        column = tl.where(flips, width - 1 - column, column)
        if SOURCE == "rows":
            vector = tl.where(flips, width // VECTOR - 1 - vector, vector)
    # Loads are kept as narrow as stores, since wider ones would meet them in shared memory.
    if SOURCE == "same":
        source = tl.max_contiguous(x + start // 16 * 16 + offset, VECTOR)
    elif SOURCE == "rows":  # a mirrored vector is read forwards, and reversed afterwards
        source = address(x, x_strides, n, source_c, row, vector * VECTOR + place % VECTOR)
    else:
        source = address(x, x_strides, n, source_c, row, column)
    # A mask with unaligned ends makes every access a scalar one, so whole tiles do without it.
    if UNALIGNED and all_inside:  # noqa: SIM108
        stored = tl.load(source)
    else:
        stored = tl.load(source, inside)
    value = stored.to(tl.float32)
    if mirror is not None and SOURCE == "rows":
        flipped = tl.flip(value.reshape(ROWS * LANES // VECTOR, VECTOR), 1)
        value = tl.where(flips, flipped.reshape(ROWS * LANES), value)

    y = value - _load_term(terms, term_strides, 0, n, c, C, RUN_CHANNELS)
    if image is not None:
        under = address(image, image_strides, 0, c.to(tl.int64), row, column)
        image_rounded = tl.load(under, inside)
        image_remainder = tl.load(under + image_strides[0], inside)
        if IMAGE_IS_CENTRE:
            y = (y - image_rounded) - image_remainder
    y *= _load_term(terms, term_strides, 1, n, c, C, RUN_CHANNELS)
    y += _load_term(terms, term_strides, 2, n, c, C, RUN_CHANNELS)
    if image is not None and not IMAGE_IS_CENTRE:
        y = (y + image_remainder) + image_rounded
    if CLIPS:
        low = _load_term(terms, term_strides, 3, n, c, C, RUN_CHANNELS)
        high = _load_term(terms, term_strides, 4, n, c, C, RUN_CHANNELS)
        y = tl.where(y < low, low, tl.where(y > high, high, y))
    if fill is not None:
        valid = value == value
        if nodata is not None:
            valid &= value != nodata
        if missing is not None:
            flag = tl.load(address(missing, missing_strides, n, source_c, row, column), inside)
            valid &= flag == 0
        y = tl.where(valid, y, fill)
    if LIMITS is not None:
        y = tl.where(y == y, y, LIMITS[2])  # an integer has no NaN
        y = tl.minimum(tl.maximum(y, LIMITS[0]), LIMITS[1])
        y = ((y + _ROUNDER) - _ROUNDER).to(tl.int32)

    y = y.to(out.dtype.element_ty)
    if UNALIGNED and all_inside:
        tl.store(target, y)
    else:
        tl.store(target, y, inside)


def bind(
    x: torch.Tensor,
    missing: torch.Tensor | None,
    out: torch.Tensor,
    table: torch.Tensor,
    image: torch.Tensor | None,
    mirror: torch.Tensor | None,
    affine: Affine,
) -> Launch:
    """Return the launch for any six tensors that have the shapes and strides of these."""
    _, n_channels, n_rows, width = out.shape
    packed_order = None
    if affine.order is not None:
        packed_order = sum(old << (4 * new) for new, old in enumerate(affine.order))
    limits = None
    if type_name(out) in INTEGER_RANGES:
        low, high = INTEGER_RANGES[type_name(out)]
        limits = (float(low), float(high), affine.integer_for_nan)
    fills = affine.fills or missing is not None

    n_programs, tiling = _tiling(x, out, affine)
    return cached_launch(
        apply_kernel,
        n_programs,
        _WARPS,
        x_strides=kernel_strides(x),
        missing_strides=kernel_strides(missing),
        out_strides=kernel_strides(out),
        term_strides=kernel_strides(table),
        image_strides=kernel_strides(image),
        mirror_stride=int(mirror is not None and len(mirror) > 1),
        nodata=None if affine.nodata is None else float(affine.nodata),
        fill=float(affine.fill) if fills else None,
        n_pixels=n_rows * width,
        width=width,
        C=n_channels,
        ORDER=packed_order,
        CLIPS=affine.clip is not None,
        IMAGE_IS_CENTRE=affine.centre_image is not None,
        LIMITS=limits,
        MANY_ROWS=n_rows > 1,
        HUGE=is_huge(x, missing, out, image),
        **tiling,
    )


def _tiling(x: torch.Tensor, out: torch.Tensor, affine: Affine) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the arguments that say how they share the work."""
    vector = min(16 // out.itemsize, 8)  # one store takes 16 bytes at most
    run_channels = channels_per_run(out)
    if run_channels is None:
        return _tiling_by_channels(out, vector)
    changes_layout = has_channels_last(x) != has_channels_last(out)
    # Following the output's runs would read the input in scattered elements. That is bearable only
    # for interleaving a few planes.
    if changes_layout and (run_channels == 1 or out.shape[1] > FEW_CHANNELS.value):
        return _tiling_by_channels(out, vector)
    return _tiling_by_runs(x, out, affine, run_channels, vector)


def _tiling_by_channels(out: torch.Tensor, vector: int) -> tuple[int, dict[str, Any]]:
    """Cut the output into tiles whose rows are channels and whose lanes are pixels."""
    n_images, n_channels, n_rows, width = out.shape
    rows = min(triton.next_power_of_2(n_channels), _MAX_TILE_CHANNELS)
    lanes = _THREADS * _VECTORS_PER_THREAD * vector // rows
    n_groups = math.ceil(n_channels / rows)
    n_blocks = math.ceil(n_rows * width / lanes)
    return n_images * n_groups * n_blocks, {
        "n_blocks": n_blocks,
        "RUN_CHANNELS": 0,
        "PERIOD": 1,
        "UNALIGNED": False,
        "SOURCE": "anywhere",
        "VECTOR": vector,
        "ROWS": rows,
        "LANES": lanes,
    }


def _tiling_by_runs(
    x: torch.Tensor, out: torch.Tensor, affine: Affine, run_channels: int, vector: int
) -> tuple[int, dict[str, Any]]:
    """Share a dense output among programs, and return their number and the kernel's arguments.

    A run is a contiguous piece of the output with ``run_channels`` interleaved channels. Each
    program writes a few rows of one run, spaced so that each lane stays in one channel.
    """
    n_images, n_channels, n_rows, width = out.shape
    n_runs = n_channels // run_channels
    length = n_rows * width * run_channels
    run_stride = out.stride(1) if n_runs > 1 else 0
    unaligned = any(size % 16 for size in (length, out.stride(0), run_stride))

    lanes = _THREADS * vector
    rows = _VECTORS_PER_THREAD
    # After this many rows of lanes, the first lane is back in the first channel.
    period = run_channels // math.gcd(run_channels, lanes)
    if period * lanes >= min(length, _MAX_ROW_DISTANCE):  # more rows would be idle, or overflow
        rows = 1
        period = 1

    longest_lead = 15 if unaligned else 0
    n_periods, left_over = divmod(length + longest_lead, rows * period * lanes)
    n_blocks = n_periods * period + min(math.ceil(left_over / lanes), period)

    keeps_places = affine.order is None and affine.mirror is None
    if keeps_places and kernel_strides(x) == kernel_strides(out):
        source = "same"
    elif run_channels == 1 and x.stride(3) == 1 and width % 16 == 0 and not unaligned:
        source = "rows"
    else:
        source = "anywhere"
    return n_images * n_runs * n_blocks, {
        "n_blocks": n_blocks,
        "RUN_CHANNELS": run_channels,
        "PERIOD": period,
        "UNALIGNED": unaligned,
        "SOURCE": source,
        "VECTOR": vector,
        "ROWS": rows,
        "LANES": lanes,
    }

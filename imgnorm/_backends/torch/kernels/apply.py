# mypy: disable-error-code="no-untyped-def"
"""Applying an ``Affine``. A program writes a tile of ``ROWS`` by ``LANES``, in one of two ways.

If the output is dense, the rows are pieces of one *run*: a plane, or an image with its channels
last. They lie a multiple of C apart, so a lane keeps its channel and loads its terms once.
Otherwise, and to turn channels last into planes, rows are channels and lanes are pixels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.devices import Terms
from imgnorm._backends.torch.kernels.launch import (
    FEW_CHANNELS,
    Launch,
    address,
    has_channels_last,
    is_huge,
    keep_launch,
    position,
    steps_of,
    woven_channels,
)
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import INTEGER_RANGES, type_name

_WARPS = 4

_BLOCK = 256


@triton.jit
def _term(terms, strides, which, n, c, C: tl.constexpr, WOVEN: tl.constexpr):
    own = terms + which * strides[0] + n * strides[1]
    if WOVEN == 1 or C > FEW_CHANNELS:
        term = tl.load(own + c % C * strides[2])
    else:  # a load for each lane would go through shared memory
        term = tl.load(own)
        for other in tl.static_range(1, C):
            term = tl.where(c == other, tl.load(own + other * strides[2]), term)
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
    LIMITS: tl.constexpr,  # of an integer output
    MANY_ROWS: tl.constexpr,
    HUGE: tl.constexpr,
    WOVEN: tl.constexpr,  # channels in a run, or 0 if rows are channels
    PERIOD: tl.constexpr,  # from row to row, in units of LANES
    ODD: tl.constexpr,  # runs start or end off a multiple of 16
    SOURCE: tl.constexpr,  # "alike" the output, dense in "rows", or "anywhere"
    VECTOR: tl.constexpr,  # elements that a thread stores at once
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    block, run = tl.program_id(0) % n_blocks, tl.program_id(0) // n_blocks
    if HUGE:
        block = block.to(tl.int64)
    if WOVEN:
        # Flat, because Triton 3.6 would lay threads across the rows to read scattered pixels.
        place = tl.arange(0, ROWS * LANES)
        rows, lanes = place // LANES, place % LANES
        n, plane = (run // (C // WOVEN)).to(tl.int64), run % (C // WOVEN)
        start = n * out_strides[0] + plane.to(tl.int64) * out_strides[1]
        # Tiles start on a multiple of 16, which may be a little before the run does.
        lead = (start % 16).to(tl.int32) if ODD else 0
        first = (block // PERIOD * PERIOD * ROWS + block % PERIOD) * LANES
        offset = first + rows * (PERIOD * LANES) + lanes
        end = n_pixels * tl.full((), WOVEN, block.dtype) + lead
        inside = (offset >= lead) & (offset < end)
        whole = (first >= lead) & (first + (ROWS - 1) * PERIOD * LANES + LANES <= end)
        if WOVEN == 1:
            c, pixel = plane, offset - lead
        else:
            ahead = first + lanes - lead + 16 * C  # never negative
            c, pixel = (ahead % C).to(tl.int32), ahead // C - 16 + rows * (PERIOD * LANES // C)
        if SOURCE == "rows":  # one division for each vector
            row, vector = position(first // VECTOR + place // VECTOR, width // VECTOR, MANY_ROWS)
            column = vector * VECTOR + place % VECTOR
        else:
            row, column = position(pixel, width, MANY_ROWS)
        target = tl.max_contiguous(out + start // 16 * 16 + offset, VECTOR)
    else:
        n_groups: tl.constexpr = (C + ROWS - 1) // ROWS
        n, c = (run // n_groups).to(tl.int64), run % n_groups * ROWS + tl.arange(0, ROWS)[:, None]
        pixel = block * LANES + tl.arange(0, LANES)[None, :]
        inside = (c < C) & (pixel < n_pixels)
        row, column = position(pixel, width, MANY_ROWS)
        target = address(out, out_strides, n, c.to(tl.int64), row, column)

    source_c = c.to(tl.int64)
    if ORDER is not None:
        source_c = (tl.full((), ORDER, tl.int64) >> (source_c % 16 * 4)) & 15
    if mirror is not None:
        flips = tl.load(mirror + n * mirror_stride) != 0
        column = tl.where(flips, width - 1 - column, column)
        if SOURCE == "rows":
            vector = tl.where(flips, width // VECTOR - 1 - vector, vector)
    # Loads are kept as narrow as stores, since wider ones would meet them in shared memory.
    if SOURCE == "alike":
        source = tl.max_contiguous(x + start // 16 * 16 + offset, VECTOR)
    elif SOURCE == "rows":  # a mirrored vector is read forwards, and turned round afterwards
        source = address(x, x_strides, n, source_c, row, vector * VECTOR + place % VECTOR)
    else:
        source = address(x, x_strides, n, source_c, row, column)
    if ODD and whole:  # noqa: SIM108  an odd mask would make every access a scalar one
        stored = tl.load(source)
    else:
        stored = tl.load(source, inside)
    value = stored.to(tl.float32)
    if mirror is not None and SOURCE == "rows":
        turned = tl.flip(value.reshape(ROWS * LANES // VECTOR, VECTOR), 1)
        value = tl.where(flips, turned.reshape(ROWS * LANES), value)

    y = value - _term(terms, term_strides, 0, n, c, C, WOVEN)
    if image is not None:
        own = address(image, image_strides, 0, c.to(tl.int64), row, column)
        upper, lower = tl.load(own, inside), tl.load(own + image_strides[0], inside)
        if IMAGE_IS_CENTRE:
            y = (y - upper) - lower
    y *= _term(terms, term_strides, 1, n, c, C, WOVEN)
    y += _term(terms, term_strides, 2, n, c, C, WOVEN)
    if image is not None and not IMAGE_IS_CENTRE:
        y = (y + lower) + upper
    if CLIPS:
        low = _term(terms, term_strides, 3, n, c, C, WOVEN)
        high = _term(terms, term_strides, 4, n, c, C, WOVEN)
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
        y = tl.minimum(tl.maximum(tl.where(y == y, y, 0.0), LIMITS[0]), LIMITS[1])
        y = ((y + 12582912.0) - 12582912.0).to(tl.int32)  # 1.5 * 2 ** 23 rounds half to even

    y = y.to(out.dtype.element_ty)
    if ODD and whole:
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
    """The launch for six tensors that lie in memory as these do."""
    _, n_channels, n_rows, width = out.shape
    order, limits = affine.order, INTEGER_RANGES.get(type_name(out))
    n_programs, tiling = _tiling(x, out, affine)
    return keep_launch(
        apply_kernel,
        n_programs,
        _WARPS,
        x_strides=steps_of(x),
        missing_strides=steps_of(missing),
        out_strides=steps_of(out),
        term_strides=steps_of(table),
        image_strides=steps_of(image),
        mirror_stride=int(mirror is not None and len(mirror) > 1),
        nodata=None if affine.nodata is None else float(affine.nodata),
        fill=float(affine.fill) if affine.fills or missing is not None else None,
        n_pixels=n_rows * width,
        width=width,
        C=n_channels,
        ORDER=None if order is None else sum(old << (4 * new) for new, old in enumerate(order)),
        CLIPS=affine.clip is not None,
        IMAGE_IS_CENTRE=affine.centre_image is not None,
        LIMITS=None if limits is None else (float(limits[0]), float(limits[1])),
        MANY_ROWS=n_rows > 1,
        HUGE=is_huge(x, missing, out, image),
        **tiling,
    )


def _tiling(x: torch.Tensor, out: torch.Tensor, affine: Affine) -> tuple[int, dict[str, Any]]:
    """How many programs share the output, and how."""
    n_images, n_channels, n_rows, width = out.shape
    vector = min(16 // out.itemsize, 8)
    lanes, rows, period, odd, source = 32 * _WARPS * vector, 4, 1, False, "anywhere"
    woven = woven_channels(out)
    turns = has_channels_last(x) != has_channels_last(out)
    if woven is None or (turns and (woven == 1 or n_channels > FEW_CHANNELS.value)):
        woven, rows = 0, min(triton.next_power_of_2(n_channels), 32)
        lanes = 4 * lanes // rows
        n_runs, n_blocks = math.ceil(n_channels / rows), math.ceil(n_rows * width / lanes)
    else:
        n_runs, length = n_channels // woven, n_rows * width * woven
        odd = any(n % 16 for n in (length, out.stride(0), out.stride(1) * (n_runs > 1)))
        period = woven // math.gcd(woven, lanes)
        if period * lanes >= min(length, 2**20):  # more rows would be idle, or overflow
            rows = period = 1
        n_groups, rest = divmod(length + 15 * odd, rows * period * lanes)
        n_blocks = n_groups * period + min(math.ceil(rest / lanes), period)
        if steps_of(x) == steps_of(out) and affine.order is None and affine.mirror is None:
            source = "alike"
        elif woven == 1 and x.stride(3) == 1 and width % 16 == 0 and not odd:
            source = "rows"
    return n_images * n_runs * n_blocks, {
        "n_blocks": n_blocks,
        "WOVEN": woven,
        "PERIOD": period,
        "ODD": odd,
        "SOURCE": source,
        "VECTOR": vector,
        "ROWS": rows,
        "LANES": lanes,
    }


@triton.jit
def terms_kernel(
    table,
    parts,
    mean,
    std,
    low,
    high,
    image,
    steps,  # from channel to channel, in mean, std, low and high
    n_channels,
    image_size,
    DIVISOR: tl.constexpr,  # an argument would be rounded to float32
    UNIT_GAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """As ``Formula.affine`` and then ``Affine.rounded``."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index = first + tl.arange(0, BLOCK)
    if first < n_channels:
        inside, divisor = index < n_channels, tl.full((), DIVISOR, tl.float64)
        middle = tl.load(mean + index * steps[0], inside, 0).to(tl.float64)
        spread = tl.load(std + index * steps[1], inside, 1).to(tl.float64)
        centre, gain = middle * divisor, tl.full((), UNIT_GAIN, tl.float64) / spread
        rounded = centre.to(table.dtype.element_ty)
        tl.store(table + index, rounded, inside)
        tl.store(table + index + n_channels, gain, inside)
        tl.store(table + index + 2 * n_channels, (rounded - centre) * gain, inside)
        if low is not None:
            lowest = tl.load(low + index * steps[2], inside, 0) - middle
            highest = tl.load(high + index * steps[3], inside, 0) - middle
            tl.store(table + index + 3 * n_channels, lowest * divisor * gain, inside)
            tl.store(table + index + 4 * n_channels, highest * divisor * gain, inside)
    if image is not None:
        value = tl.load(image + index, index < image_size, 0).to(tl.float64)
        upper = value.to(parts.dtype.element_ty)
        tl.store(parts + index, upper, index < image_size)
        tl.store(parts + index + image_size, value - upper, index < image_size)


def bind_terms(
    buffers: Sequence[torch.Tensor | None], divisor: float, unit_gain: float, real: torch.dtype
) -> Callable[[], Terms]:
    """``buffers`` are mean, std, low, high and mean image. ``unit_gain`` is that for a std of 1."""
    *per_channel, image = buffers
    sizes = [1 if buffer is None else buffer.numel() for buffer in per_channel]
    n_channels, image_size = max(sizes), 0 if image is None else image.numel()
    device = next(buffer.device for buffer in buffers if buffer is not None)
    launch = keep_launch(
        terms_kernel,
        triton.cdiv(max(n_channels, image_size), _BLOCK),
        4,
        steps=tuple([0 if b is None or b.numel() == 1 else b.stride(0) for b in per_channel]),
        n_channels=n_channels,
        image_size=image_size,
        DIVISOR=divisor,
        UNIT_GAIN=unit_gain,
        BLOCK=_BLOCK,
    )

    def read() -> Terms:
        table = torch.empty((5, 1, n_channels), dtype=real, device=device)
        if image is None:
            launch(table, None, *per_channel, None)
            return Terms(table, None, None)
        parts = table.new_empty((2, *image.shape))
        launch(table, parts, *per_channel, image.contiguous())
        return Terms(table, parts, None)

    return read

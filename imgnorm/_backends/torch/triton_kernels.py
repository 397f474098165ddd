# mypy: ignore-errors
"""The CUDA kernels. Arrays are ``(N, C, rows, width)`` with any strides; offsets are 64-bit.

An argument that is None removes its step from the compiled kernel.
"""

import triton
import triton.language as tl


@triton.jit
def _position(pixel, width, MANY_ROWS: tl.constexpr):
    if MANY_ROWS:
        row, column = (pixel // width).to(tl.int64), pixel % width
    else:
        row, column = 0, pixel
    return row, column.to(tl.int64)


@triton.jit
def _offsets(strides, n, c, row, column):
    return n * strides[0] + c * strides[1] + row * strides[2] + column * strides[3]


@triton.jit
def apply_kernel(
    x,
    x_strides,
    missing,
    missing_strides,
    out,
    out_strides,
    terms,
    term_strides,
    image,
    image_strides,
    order,  # four bits for each output channel: the input channel that it comes from
    mirror,
    mirror_stride,
    nodata,
    fill,
    n_channels,
    n_pixels,
    width,
    n_blocks,
    CLIPS: tl.constexpr,
    IMAGE_IS_CENTRE: tl.constexpr,
    LOWEST: tl.constexpr,  # of an integer output, or None
    HIGHEST: tl.constexpr,
    INTERLEAVED: tl.constexpr,  # the channel count if the output is dense with channels last, or 0
    SAME_OFFSETS: tl.constexpr,  # the input is interleaved in just the same way
    MANY_ROWS: tl.constexpr,
    HUGE: tl.constexpr,  # one image has too many pixels to count in 32 bits
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program writes one run of the output, so that stores are always coalesced."""
    program = tl.program_id(0)
    if HUGE:
        program = program.to(tl.int64)
    lane = tl.arange(0, BLOCK)
    if INTERLEAVED:
        n = (program // n_blocks).to(tl.int64)
        first = (program % n_blocks) * PIXELS
        pixel, c = first + lane // INTERLEAVED, (lane % INTERLEAVED).to(tl.int64)
        run = first.to(tl.int64) * INTERLEAVED + lane
        inside = (lane < PIXELS * INTERLEAVED) & (run < tl.cast(n_pixels, tl.int64) * INTERLEAVED)
    else:
        # Neighbouring programs take the same pixels' channels, and so share interleaved input.
        c = (program % n_channels).to(tl.int64)
        n = (program // n_channels // n_blocks).to(tl.int64)
        pixel = (program // n_channels % n_blocks) * PIXELS + lane
        inside = pixel < n_pixels
    row, column = _position(pixel, width, MANY_ROWS)
    if INTERLEAVED:
        target = out + n * out_strides[0] + run
    else:
        target = out + _offsets(out_strides, n, c, row, column)

    source_c = c
    if order is not None:
        source_c = (tl.cast(order, tl.int64) >> (4 * c)) & 15
    if mirror is not None:
        column = tl.where(tl.load(mirror + n * mirror_stride) != 0, width - 1 - column, column)
    if SAME_OFFSETS:
        source = x + n * x_strides[0] + run
    else:
        source = x + _offsets(x_strides, n, source_c, row, column)
    value = tl.load(source, mask=inside, other=0).to(tl.float32)
    valid = value == value
    if nodata is not None:
        valid &= value != nodata
    if missing is not None:
        valid &= tl.load(missing + _offsets(missing_strides, n, source_c, row, column), inside) == 0

    own = terms + n * term_strides[1] + c * term_strides[2]
    y = value - tl.load(own)
    if image is not None:
        upper = tl.load(image + _offsets(image_strides, 0, c, row, column), inside, 0)
        lower = tl.load(image + _offsets(image_strides, 1, c, row, column), inside, 0)
        if IMAGE_IS_CENTRE:
            y = (y - upper) - lower
    y = y * tl.load(own + term_strides[0]) + tl.load(own + 2 * term_strides[0])
    if image is not None:  # noqa: SIM102
        if not IMAGE_IS_CENTRE:
            y = (y + lower) + upper
    if CLIPS:
        low, high = tl.load(own + 3 * term_strides[0]), tl.load(own + 4 * term_strides[0])
        y = tl.where(y < low, low, tl.where(y > high, high, y))
    if fill is not None:
        y = tl.where(valid, y, fill)

    if LOWEST is not None:
        y = tl.minimum(tl.maximum(tl.where(y == y, y, 0.0), LOWEST), HIGHEST)
        y = ((y + 12582912.0) - 12582912.0).to(tl.int32)  # 1.5 * 2 ** 23 rounds half to even
    tl.store(target, y.to(out.dtype.element_ty), mask=inside)


@triton.jit
def moments_kernel(
    x,
    x_strides,
    mask,
    mask_strides,
    table,  # the fields of Moments, as (6, parts, N, C) in float64
    nodata,
    n_images,
    n_channels,
    n_pixels,
    width,
    n_parts,
    part_size,
    VALID_FLAG: tl.constexpr,  # the mask's value on valid pixels
    BYTES: tl.constexpr,  # their sums are exact in int32
    MANY_ROWS: tl.constexpr,
    HUGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program measures one part of one channel of one image.

    A lane sums deviations from its own first valid pixel. It sees a few dozen, so little cancels.
    """
    program = tl.program_id(0)
    if HUGE:
        program = program.to(tl.int64)
    c = (program % n_channels).to(tl.int64)
    part = program // n_channels % n_parts
    n = (program // n_channels // n_parts).to(tl.int64)

    TOTAL: tl.constexpr = tl.int32 if BYTES else tl.float64
    count = tl.zeros((BLOCK,), tl.int32)
    pivot = tl.zeros((BLOCK,), TOTAL)
    total = tl.zeros((BLOCK,), TOTAL)
    squares = tl.zeros((BLOCK,), TOTAL)
    low = tl.full((BLOCK,), float("inf"), tl.float32)
    high = -low
    done = 0
    while done < part_size:
        pixel = part * part_size + tl.multiple_of(done, BLOCK) + tl.arange(0, BLOCK)
        inside = pixel < n_pixels
        row, column = _position(pixel, width, MANY_ROWS)
        stored = tl.load(x + _offsets(x_strides, n, c, row, column), mask=inside, other=0)
        value = stored.to(tl.float32)
        valid = inside & (value == value)
        if nodata is not None:
            valid &= value != nodata
        if mask is not None:
            flag = tl.load(mask + _offsets(mask_strides, n, c, row, column), inside)
            valid &= flag != 0 if VALID_FLAG else flag == 0  # Pillow's True is 255
        wide = stored.to(TOTAL) if BYTES else value.to(TOTAL)
        pivot = tl.where(valid & (count == 0), wide, pivot)
        deviation = tl.where(valid, wide - pivot, 0)
        count += valid.to(tl.int32)
        total += deviation
        squares += deviation * deviation
        low = tl.where(valid & (value < low), value, low)
        high = tl.where(valid & (value > high), value, high)
        done += BLOCK

    # Pool the lanes, as Moments.pool does.
    weights, sums = count.to(tl.float64), total.to(tl.float64)
    weight = tl.sum(weights)
    divisor = tl.maximum(weight, 1.0)
    rough = tl.sum(weights * pivot.to(tl.float64) + sums) / divisor
    offsets = sums / tl.maximum(weights, 1.0)
    spreads = squares.to(tl.float64) - sums * offsets
    offsets += pivot.to(tl.float64) - rough
    residual = tl.sum(weights * offsets) / divisor
    offsets -= residual

    field = tl.cast(n_parts, tl.int64) * n_images * n_channels
    result = table + (part.to(tl.int64) * n_images + n) * n_channels + c
    tl.store(result, weight)
    tl.store(result + field, rough)
    tl.store(result + 2 * field, residual)
    tl.store(result + 3 * field, tl.sum(spreads + weights * offsets * offsets))
    tl.store(result + 4 * field, tl.min(low).to(tl.float64))
    tl.store(result + 5 * field, tl.max(high).to(tl.float64))

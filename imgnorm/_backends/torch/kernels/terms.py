# mypy: disable-error-code="no-untyped-def"
"""Making an ``Affine``'s terms straight from a module's buffers, in one small launch."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.devices import Terms
from imgnorm._backends.torch.kernels.launch import keep_launch

_BLOCK = 256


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


def bind(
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

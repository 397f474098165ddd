# mypy: disable-error-code="no-untyped-def"
"""The Triton kernel that turns a module's buffers into the terms that ``apply_kernel`` reads.

It repeats the arithmetic of ``Formula.affine`` and ``Affine.rounded``, so change it with them.
A module on a GPU has to read its buffers at every call, because finding out whether they have
changed would mean waiting for the device. Those two functions would then launch 21 torch
operations for each batch, where this launches one kernel.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.devices import Terms
from imgnorm._backends.torch.kernels.launch import cached_launch

# The channels, and the elements of a mean image, that one program takes: two for each thread.
_BLOCK = 256
_WARPS = 4


@triton.jit
def terms_kernel(
    table,
    image_parts,
    mean,
    std,
    low,
    high,
    image,
    strides,  # from channel to channel, in mean, std, low and high
    n_channels,
    image_size,
    DIVISOR: tl.constexpr,  # a constant, because an argument would be rounded to float32
    UNIT_GAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill ``table`` and ``image_parts`` with the two results of ``Affine.rounded``."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index = first + tl.arange(0, BLOCK)
    if first < n_channels:
        inside = index < n_channels
        divisor = tl.full((), DIVISOR, tl.float64)
        means = tl.load(mean + index * strides[0], inside, 0).to(tl.float64)
        stds = tl.load(std + index * strides[1], inside, 1).to(tl.float64)
        centre = means * divisor
        gain = tl.full((), UNIT_GAIN, tl.float64) / stds
        rounded = centre.to(table.dtype.element_ty)
        tl.store(table + index, rounded, inside)
        tl.store(table + index + n_channels, gain, inside)
        # The bias makes up for what rounding took from the centre.
        tl.store(table + index + 2 * n_channels, (rounded - centre) * gain, inside)
        if low is not None:
            lowest = tl.load(low + index * strides[2], inside, 0) - means
            highest = tl.load(high + index * strides[3], inside, 0) - means
            tl.store(table + index + 3 * n_channels, lowest * divisor * gain, inside)
            tl.store(table + index + 4 * n_channels, highest * divisor * gain, inside)
    if image is not None:
        value = tl.load(image + index, index < image_size, 0).to(tl.float64)
        image_rounded = value.to(image_parts.dtype.element_ty)
        tl.store(image_parts + index, image_rounded, index < image_size)
        tl.store(image_parts + index + image_size, value - image_rounded, index < image_size)


def bind_terms(
    buffers: Sequence[torch.Tensor | None], divisor: float, unit_gain: float, real: torch.dtype
) -> Callable[[], Terms]:
    """Return a function that makes the terms from what the buffers hold when it is called.

    ``buffers`` are the mean, the std, the two bounds and the mean image. ``unit_gain`` is the gain
    for a std of 1, and ``real`` is the type of the arithmetic.
    """
    *per_channel, image = buffers
    n_channels = 1
    strides = []
    for buffer in per_channel:
        if buffer is None or buffer.numel() == 1:  # one value serves every channel
            strides.append(0)
        else:
            strides.append(buffer.stride(0))
            n_channels = max(n_channels, buffer.numel())
    image_size = 0 if image is None else image.numel()
    device = next(buffer.device for buffer in buffers if buffer is not None)
    launch = cached_launch(
        terms_kernel,
        triton.cdiv(max(n_channels, image_size), _BLOCK),
        _WARPS,
        strides=tuple(strides),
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
        image_parts = table.new_empty((2, *image.shape))
        launch(table, image_parts, *per_channel, image.contiguous())
        return Terms(table, image_parts, None)

    return read

"""Running on a torch device: by a kernel where one applies, and else by plain operations."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from imgnorm._backends.host import is_tracked, view_as_array
from imgnorm._backends.torch import devices, fused, plain
from imgnorm._backends.torch.devices import Terms, cached_terms, make_terms, send_block
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array, type_name
from imgnorm._core.formula import PerImageMethod, PerImageScaling
from imgnorm._core.moments import Moments, PixelSums, infinity_error
from imgnorm._core.pixels import Pixels, split

Write = Callable[[Pixels, Affine, Array], None]


def bind(pixels: Pixels, affine: Affine, out: Array, device: torch.device, in_place: bool) -> Write:
    """Return a function that applies an affine to arguments of these shapes, strides and types."""
    if 0 in out.shape:
        return lambda *_: None
    if isinstance(out, np.ndarray):
        return partial(devices.apply_to_host_array, device=device, write=_write_once)
    # Reordering in place would overwrite a channel before it has been read.
    if out.device != device or (in_place and affine.order is not None):
        return partial(_write_through_copy, device=device)
    return _bind_on_device(pixels, out)


def _bind_on_device(pixels: Pixels, out: torch.Tensor) -> Write:
    """Return the function for tensors on one device. Its first call looks for a Triton kernel."""
    source = type_name(pixels.values)
    target = type_name(out)
    device = out.device
    writers: dict[tuple[Any, ...], fused.Write] = {}

    def write(pixels: Pixels, affine: Affine, out: torch.Tensor) -> None:
        terms = cached_terms(affine, source, target, device)
        # The choice depends on the terms too. For example, huge ones need float64.
        key = (terms.table.dtype, terms.table.shape)
        if key not in writers:
            writers[key] = fused.bind(pixels, affine, terms, out) or _write_plainly
        writers[key](pixels, affine, terms, out)

    return write


def _write_plainly(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> None:
    """Write the result by plain torch operations, where no Triton kernel applies."""
    out.copy_(plain.apply(pixels, affine, terms, type_name(out)))


def _write_once(pixels: Pixels, affine: Affine, out: torch.Tensor) -> None:
    """Write the result for tensors on one device, without remembering the choice of kernel."""
    _bind_on_device(pixels, out)(pixels, affine, out)


def _write_through_copy(
    pixels: Pixels, affine: Affine, out: torch.Tensor, device: torch.device
) -> None:
    """Compute the result in a new tensor on ``device``, and then copy it to ``out``."""
    result = torch.empty_like(out, device=device)
    on_device, _ = send_block(pixels, None, device)
    _write_once(on_device, affine, result)
    out.copy_(result)


def apply_tracked(pixels: Pixels, affine: Affine, source: str, target: str) -> torch.Tensor:
    """Return the result as a new tensor, by operations that autograd and tracers can follow."""
    values = pixels.values
    # Caching saves a transfer to the GPU. But constants that are made under a tracer or a function
    # transform belong to it, and must not be cached.
    can_cache = (
        type(values) is torch.Tensor
        and not torch.compiler.is_compiling()
        and values.is_cuda
        and not torch._C._are_functorch_transforms_active()
    )
    if can_cache:
        terms = cached_terms(affine, source, target, values.device)
    else:
        terms = make_terms(affine, source, target, values.device)
    return plain.apply(pixels, affine, terms, target)


def _sent_blocks(
    pixels: Pixels, nodata: float | None, device: torch.device, uncut_axes: Sequence[int]
) -> Iterator[tuple[slice, Pixels, float | None]]:
    """Send the pixels to the device in blocks. Yield each one's images, pixels and nodata."""
    for index in split(pixels.values.shape, devices.block_size(device), uncut_axes):
        block, block_nodata = send_block(pixels.select(index), nodata, device)
        yield index[0], block, block_nodata


@torch.no_grad()
def moments(
    pixels: Pixels, nodata: float | None, device: torch.device, each_image: bool
) -> Moments:
    """Return the ``(N, C)`` moments. Unless ``each_image``, they may be pooled to ``(1, C)``."""
    n_images, n_channels = pixels.values.shape[:2]
    if 0 in pixels.values.shape:
        return Moments.empty((n_images, n_channels))
    if isinstance(pixels.values, torch.Tensor) and pixels.values.device == device:
        table = fused.moments(pixels, nodata, each_image)
        if table is not None:
            return Moments(*view_as_array(table))

    # A large image is cut into parts. Each group of images gets a ``(6, parts, n, C)`` table.
    tables = []
    every_block = _sent_blocks(pixels, nodata, device, uncut_axes=(1,))
    for _, group in itertools.groupby(every_block, key=lambda sent: sent[0]):
        parts = [_block_moments(block, block_nodata) for _, block, block_nodata in group]
        tables.append(torch.stack(parts, 1))
    return Moments.concatenate([Moments(*table).pool() for table in _fetch_together(tables)])


def _block_moments(block: Pixels, nodata: float | None) -> torch.Tensor:
    """Return the fields of ``Moments`` for each image and channel, by a kernel if one applies."""
    table = fused.moments(block, nodata, each_image=True)
    if table is None:
        return plain.moments(block, nodata)
    return table


def _fetch_together(tensors: list[torch.Tensor]) -> list[np.ndarray]:
    """Return the tensors as float64 arrays, in one transfer, since each waits for the device."""
    joined = torch.cat([tensor.flatten() for tensor in tensors])
    ends = np.cumsum([tensor.numel() for tensor in tensors])
    pieces = np.split(view_as_array(joined).astype(np.float64), ends[:-1])
    return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def per_image_scaling(
    pixels: Pixels, nodata: float | None, method: PerImageMethod
) -> PerImageScaling:
    """Measure what the method needs of each image, and leave the results on the pixels' device."""
    x = pixels.values
    if is_tracked(x):
        return _with_nan_for_infinity(plain.per_image_scaling(pixels, nodata, method), method)
    table = None
    if not (method.needs_percentiles or method.method == "robust"):
        table = fused.moments(pixels, nodata, each_image=True, per_channel=method.per_channel)
    if table is not None:
        scaling = plain.scaling_from_moments(*table)
    else:
        # Plain operations widen the pixels to float64, so they take a few images at a time.
        indices = split(x.shape, devices.block_size(x.device), range(1, x.ndim))
        parts = [plain.per_image_scaling(pixels.select(index), nodata, method) for index in indices]
        scaling = PerImageScaling(*map(torch.cat, zip(*parts, strict=True)))
    if x.is_cpu and not scaling.mean.isfinite().all():  # on a device, checking would mean waiting
        raise infinity_error("X")
    return _with_nan_for_infinity(scaling, method)


def _with_nan_for_infinity(scaling: PerImageScaling, method: PerImageMethod) -> PerImageScaling:
    """Make the result NaN where an infinite pixel was measured, since no error can be raised.

    The other methods subtract the mean, which is not finite there. "minmax" would give zeros.
    """
    if method.method != "minmax":
        return scaling
    return scaling._replace(low=torch.where(scaling.mean.isfinite(), scaling.low, math.nan))


@torch.no_grad()
def pixel_sums(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, device: torch.device
) -> PixelSums:
    """Sum the valid pixels at each position over the images, for a mean image."""
    shape = pixels.values.shape
    real = devices.widest_float(device)
    sums = torch.zeros((2, *shape[1:]), dtype=real, device=device)
    if weights is None:
        factors = sums.new_ones(shape[0])
    else:
        factors = torch.tensor(weights, dtype=real, device=device)
    for images, block, block_nodata in _sent_blocks(pixels, nodata, device, range(1, len(shape))):
        sums += plain.pixel_sums(block, block_nodata, factors[images])
    return PixelSums(*view_as_array(sums).astype(np.float64))

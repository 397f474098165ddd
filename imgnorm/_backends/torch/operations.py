"""Running on a torch device: by a kernel where one applies, and else by plain operations."""

import itertools
from collections.abc import Callable, Iterator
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
    """A function that writes the result for arguments of the same form as these."""
    if 0 in out.shape:
        return lambda *_: None
    if isinstance(out, np.ndarray):
        return partial(devices.apply_to_host_array, device=device, write=_write_once)
    if out.device != device or (in_place and affine.order is not None):
        return partial(_write_through_copy, device=device)
    return _bind_on_device(pixels, out)


def _bind_on_device(pixels: Pixels, out: torch.Tensor) -> Write:
    source, target, device = type_name(pixels.values), type_name(out), out.device
    writers: dict[tuple[Any, ...], fused.Write] = {}

    def write(pixels: Pixels, affine: Affine, out: torch.Tensor) -> None:
        terms = cached_terms(affine, source, target, device)
        key = terms.table.dtype, terms.table.shape  # huge terms need float64, for example
        if key not in writers:
            writers[key] = fused.bind(pixels, affine, terms, out) or _write_plainly
        writers[key](pixels, affine, terms, out)

    return write


def _write_plainly(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> None:
    out.copy_(plain.apply(pixels, affine, terms, type_name(out)))


def _write_once(pixels: Pixels, affine: Affine, out: torch.Tensor) -> None:
    _bind_on_device(pixels, out)(pixels, affine, out)


def _write_through_copy(
    pixels: Pixels, affine: Affine, out: torch.Tensor, device: torch.device
) -> None:
    result = torch.empty_like(out, device=device)
    _write_once(send_block(pixels, None, device)[0], affine, result)
    out.copy_(result)


def apply_tracked(pixels: Pixels, affine: Affine, source: str, target: str) -> torch.Tensor:
    """A new tensor, by operations that autograd and tracers can follow."""
    values = pixels.values
    real = type(values) is torch.Tensor and not torch.compiler.is_compiling()
    # Constants made under a tracer or a transform belong to it, and must not be kept.
    keep = real and values.is_cuda and not torch._C._are_functorch_transforms_active()
    terms = (cached_terms if keep else make_terms)(affine, source, target, values.device)
    return plain.apply(pixels, affine, terms, target)


def _blocks(
    pixels: Pixels, nodata: float | None, device: torch.device, whole: range
) -> Iterator[tuple[slice, Pixels, float | None]]:
    for index in split(pixels.values.shape, devices.block_size(device), whole):
        yield index[0], *send_block(pixels.select(index), nodata, device)


@torch.no_grad()
def moments(
    pixels: Pixels, nodata: float | None, device: torch.device, each_image: bool
) -> Moments:
    """The ``(N, C)`` moments, read back in one copy. Unless ``each_image``, maybe in one row."""
    n_images, n_channels = pixels.values.shape[:2]
    if 0 in pixels.values.shape:
        return Moments.empty((n_images, n_channels))
    if isinstance(pixels.values, torch.Tensor) and pixels.values.device == device:
        table = fused.moments(pixels, nodata, each_image)
        if table is not None:
            return Moments(*view_as_array(table))

    tables = []  # (6, parts, n, C) for each group of images
    every_block = _blocks(pixels, nodata, device, range(1, 2))
    for _, group in itertools.groupby(every_block, key=lambda block: block[0]):
        tables.append(torch.stack([_block_moments(*block[1:]) for block in group], 1))
    flat = view_as_array(torch.cat([table.flatten() for table in tables])).astype(np.float64)
    pieces = np.split(flat, np.cumsum([table.numel() for table in tables])[:-1])
    return Moments.concatenate(
        [Moments(*piece.reshape(t.shape)).pool() for piece, t in zip(pieces, tables, strict=True)]
    )


def _block_moments(block: Pixels, nodata: float | None) -> torch.Tensor:
    table = fused.moments(block, nodata, each_image=True)
    return plain.moments(block, nodata) if table is None else table


def per_image_scaling(
    pixels: Pixels, nodata: float | None, method: PerImageMethod
) -> PerImageScaling:
    x = pixels.values
    if is_tracked(x):
        return plain.per_image_scaling(pixels, nodata, method)
    table = None
    if not (method.needs_percentiles or method.method == "robust"):
        table = fused.moments(pixels, nodata, each_image=True, per_channel=method.per_channel)
    if table is not None:
        own = plain.measured(*table)
    else:
        indices = split(x.shape, devices.block_size(x.device), range(1, x.ndim))
        parts = [plain.per_image_scaling(pixels.select(index), nodata, method) for index in indices]
        own = PerImageScaling(*map(torch.cat, zip(*parts, strict=True)))
    if x.is_cpu and not own.mean.isfinite().all():  # on a device, looking would mean waiting
        raise infinity_error("X")
    return own


@torch.no_grad()
def pixel_sums(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, device: torch.device
) -> PixelSums:
    shape, real = pixels.values.shape, devices.widest_float(device)
    sums = torch.zeros((2, *shape[1:]), dtype=real, device=device)
    if weights is None:
        factors = sums.new_ones(shape[0])
    else:
        factors = torch.tensor(weights, dtype=real, device=device)
    for images, block, left in _blocks(pixels, nodata, device, range(1, len(shape))):
        sums += plain.pixel_sums(block, left, factors[images])
    return PixelSums(*view_as_array(sums).astype(np.float64))

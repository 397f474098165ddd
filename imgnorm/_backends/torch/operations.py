"""Running on a torch device: by a kernel where one applies, and for host arrays block by block."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from imgnorm._backends.cpu import blocks
from imgnorm._backends.host import is_tracked, view_as_array
from imgnorm._backends.torch import fused, plain
from imgnorm._backends.torch.devices import (
    cached_terms,
    find_device,
    has_float64,
    make_terms,
    send_block,
    widest_float,
)
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array
from imgnorm._core.dtypes import type_name
from imgnorm._core.formula import Measured, OwnStatistics
from imgnorm._core.moments import Moments, infinity_error
from imgnorm._core.pixel_sums import PixelSums
from imgnorm._core.pixels import Pixels, are_single_pixels, as_one_image, split

__all__ = [
    "apply",
    "apply_tracked",
    "bind",
    "find_device",
    "moments",
    "own_statistics",
    "pixel_sums",
]


def block_size(device: torch.device) -> int:
    """Elements sent, or widened to float64, at a time."""
    return 1 << 19 if device.type == "cpu" else 1 << 24


def bind(
    pixels: Pixels, affine: Affine, out: Array, device: torch.device, in_place: bool
) -> Callable[[Pixels, Affine, Array], None]:
    """A function that writes the result for arguments of the same form as these."""
    return partial(apply, device=device, in_place=in_place)


def apply(pixels: Pixels, affine: Affine, out: Array, device: torch.device, in_place: bool) -> None:
    if 0 in out.shape:
        return
    if isinstance(out, np.ndarray):
        _apply_to_host_array(pixels, affine, out, device)
    elif out.device != device or (in_place and affine.order is not None):
        result = torch.empty_like(out, device=device)
        _apply(send_block(pixels, None, device)[0], affine, result)
        out.copy_(result)
    else:
        _apply(pixels, affine, out)


def apply_tracked(pixels: Pixels, affine: Affine, source: str, target: str) -> torch.Tensor:
    """A new tensor, by operations that autograd and tracers can follow."""
    values = pixels.values
    real = type(values) is torch.Tensor and not torch.compiler.is_compiling()
    # Constants made under a tracer or a transform belong to it, and must not be kept.
    keep = real and values.is_cuda and not torch._C._are_functorch_transforms_active()
    terms = (cached_terms if keep else make_terms)(affine, source, target, values.device)
    return plain.apply(pixels, affine, terms, target)


def _apply(pixels: Pixels, affine: Affine, out: torch.Tensor) -> None:
    if are_single_pixels(out) and affine.per_channel:
        pixels, out = pixels.map(as_one_image), as_one_image(out)
    terms = cached_terms(affine, type_name(pixels.values), type_name(out), out.device)
    if not fused.apply(pixels, affine, terms, out):
        out.copy_(plain.apply(pixels, affine, terms, type_name(out)))


def _apply_to_host_array(
    pixels: Pixels, affine: Affine, out: np.ndarray, device: torch.device
) -> None:
    target = type_name(out)
    as_floats = target not in blocks.KERNEL_TYPES or (
        target == "float64" and not has_float64(device)
    )
    dtype = widest_float(device) if as_floats else getattr(torch, target)
    pointwise = affine.image is None and affine.mirror is None
    for index in split(out.shape, block_size(device), (1,) if pointwise else range(1, out.ndim)):
        block, nodata = send_block(pixels.select(index), affine.nodata, device)
        own = affine.select(index[0])
        if nodata != affine.nodata or (as_floats and not math.isnan(affine.fill)):
            own = replace(own, nodata=nodata, fill=math.nan if as_floats else affine.fill)
        result = torch.empty_like(block.values, dtype=dtype)
        _apply(block, own, result)
        if as_floats:
            blocks.store(view_as_array(result).astype(np.float64), out[index], affine.fill)
        else:
            out[index] = view_as_array(result)


def _blocks(
    pixels: Pixels, nodata: float | None, device: torch.device, whole: range
) -> Iterator[tuple[slice, Pixels, float | None]]:
    for index in split(pixels.values.shape, block_size(device), whole):
        yield index[0], *send_block(pixels.select(index), nodata, device)


@torch.no_grad()
def moments(pixels: Pixels, nodata: float | None, device: torch.device) -> Moments:
    """The ``(N, C)`` moments, read back from the device in one copy."""
    n_images, n_channels = pixels.values.shape[:2]
    if 0 in pixels.values.shape:
        return Moments.empty((n_images, n_channels))
    if isinstance(pixels.values, torch.Tensor) and pixels.values.device == device:
        table = fused.moments(pixels, nodata)
        if table is not None:
            return Moments(*view_as_array(table)).pool()

    tables = []  # (6, parts, n, C) for each group of images
    every_block = _blocks(pixels, nodata, device, range(1, 2))
    for _, group in itertools.groupby(every_block, key=lambda block: block[0]):
        tables.append(torch.cat([_block_moments(*block[1:]) for block in group], 1))
    flat = view_as_array(torch.cat([table.flatten() for table in tables])).astype(np.float64)
    pieces = np.split(flat, np.cumsum([table.numel() for table in tables])[:-1])
    return Moments.concatenate(
        [Moments(*piece.reshape(t.shape)).pool() for piece, t in zip(pieces, tables, strict=True)]
    )


def _block_moments(block: Pixels, nodata: float | None) -> torch.Tensor:
    table = fused.moments(block, nodata)
    return plain.moments(block, nodata)[:, None] if table is None else table


def own_statistics(pixels: Pixels, nodata: float | None, wanted: OwnStatistics) -> Measured:
    x = pixels.values
    if is_tracked(x):
        return plain.own_statistics(pixels, nodata, wanted)
    indices = split(x.shape, block_size(x.device), range(1, x.ndim))
    parts = [plain.own_statistics(pixels.select(index), nodata, wanted) for index in indices]
    own = Measured(*map(torch.cat, zip(*parts, strict=True)))
    if x.is_cpu and not own.mean.isfinite().all():  # on a device, looking would mean waiting
        raise infinity_error("X")
    return own


@torch.no_grad()
def pixel_sums(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, device: torch.device
) -> PixelSums:
    shape, real = pixels.values.shape, widest_float(device)
    sums = torch.zeros((2, *shape[1:]), dtype=real, device=device)
    if weights is None:
        factors = sums.new_ones(shape[0])
    else:
        factors = torch.tensor(weights, dtype=real, device=device)
    for images, block, left in _blocks(pixels, nodata, device, range(1, len(shape))):
        sums += plain.pixel_sums(block, left, factors[images])
    return PixelSums(*view_as_array(sums).astype(np.float64))

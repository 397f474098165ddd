"""Launching the Triton kernels, or saying that they cannot do a job."""

import contextlib
import math
from typing import Any

import torch

from imgnorm._backends.host import is_capturing
from imgnorm._backends.torch.devices import Terms
from imgnorm._core.affine import Affine
from imgnorm._core.dtypes import INTEGER_RANGES, type_name
from imgnorm._core.pixels import Pixels, as_rows
from imgnorm._core.warnings import warn

DEVICE_TYPES = ("cuda",)
_TYPES = ("uint8", "uint16", "int16", "float16", "bfloat16", "float32")
_BLOCK = 2048
_MOMENTS_BLOCK = 1024
_MAX_STEPS = 64  # blocks in one part of an image
_ENOUGH_PROGRAMS = 1024  # to fill a large GPU

_broken = False


def _takes(*tensors: torch.Tensor) -> bool:
    return (
        not _broken
        and tensors[0].device.type in DEVICE_TYPES
        and all(type_name(tensor) in _TYPES and not tensor.is_neg() for tensor in tensors)
    )


def apply(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> bool:
    """Write the mapped pixels to ``out`` and return True, or return False."""
    if not _takes(pixels.values, out) or terms.table.dtype != torch.float32:
        return False
    order = None
    if affine.order is not None:
        if len(affine.order) > 15:
            return False
        order = sum(source << (4 * c) for c, source in enumerate(affine.order))
    mirror = _as_bytes(terms.mirror)
    table = terms.table.expand(5, *out.shape[:2])
    lowest, highest = INTEGER_RANGES.get(type_name(out), (None, None))
    fills = affine.fills or pixels.missing is not None
    image = affine.cropped(terms.image, out.shape[2:])
    arrays = (out, pixels.values, _as_bytes(pixels.missing), image)
    for views in as_rows(arrays, keep_last=mirror is not None):
        target, x, missing, image = views
        n_images, n_channels, n_rows, width = target.shape
        interleaved = 1 < n_channels <= 16 and _is_interleaved(target)
        block_pixels = _BLOCK // n_channels // 16 * 16 if interleaved else _BLOCK
        n_blocks = math.ceil(n_rows * width / block_pixels)
        launched = _launch(
            "apply_kernel",
            n_images * n_blocks * (1 if interleaved else n_channels),
            n_rows * width,
            *_with_strides(x, missing, target, table, image),
            order,
            mirror,
            int(mirror is not None and len(mirror) > 1),
            None if affine.nodata is None else float(affine.nodata),
            float(affine.fill) if fills else None,
            n_channels,
            n_rows * width,
            width,
            n_blocks,
            CLIPS=affine.clip is not None,
            IMAGE_IS_CENTRE=affine.centre_image is not None,
            LOWEST=None if lowest is None else float(lowest),
            HIGHEST=None if highest is None else float(highest),
            INTERLEAVED=n_channels if interleaved else 0,
            SAME_OFFSETS=(interleaved and _is_interleaved(x) and order is None and mirror is None),
            MANY_ROWS=n_rows > 1,
            PIXELS=block_pixels,
            BLOCK=_BLOCK,
        )
        if not launched:
            return False
    return True


def moments(pixels: Pixels, nodata: float | None) -> torch.Tensor | None:
    """The fields of ``Moments`` as ``(6, parts, N, C)``, or None."""
    # An image of a few pixels would leave most of a program idle.
    if not _takes(pixels.values) or (
        len(pixels.values) > 1024 and pixels.values[0, 0].numel() < 16
    ):
        return None
    mask, valid_flag = (pixels.missing, 0) if pixels.valid is None else (pixels.valid, 1)
    if pixels.missing is not None and pixels.valid is not None:
        mask = pixels.valid & ~pixels.missing
    tables = []
    for views in as_rows((pixels.values, _as_bytes(mask))):
        x = views[0]
        n_images, n_channels, n_rows, width = x.shape
        n_blocks = math.ceil(n_rows * width / _MOMENTS_BLOCK)
        wanted_parts = math.ceil(_ENOUGH_PROGRAMS / (n_images * n_channels))
        n_steps = math.ceil(n_blocks / max(wanted_parts, math.ceil(n_blocks / _MAX_STEPS)))
        n_parts = math.ceil(n_blocks / n_steps)
        tables.append(x.new_empty((6, n_parts, n_images, n_channels), dtype=torch.float64))
        launched = _launch(
            "moments_kernel",
            n_images * n_parts * n_channels,
            n_rows * width,
            *_with_strides(*views),
            tables[-1],
            None if nodata is None else float(nodata),
            n_images,
            n_channels,
            n_rows * width,
            width,
            n_parts,
            n_steps * _MOMENTS_BLOCK,
            VALID_FLAG=valid_flag,
            BYTES=x.dtype == torch.uint8,
            MANY_ROWS=n_rows > 1,
            BLOCK=_MOMENTS_BLOCK,
        )
        if not launched:
            return None
    return tables[0] if len(tables) == 1 else torch.cat(tables, 1)


def _is_interleaved(view: torch.Tensor) -> bool:
    return view[0].permute(1, 2, 0).is_contiguous()


def _as_bytes(mask: torch.Tensor | None) -> torch.Tensor | None:
    return None if mask is None else mask.view(torch.uint8)


def _with_strides(*tensors: torch.Tensor | None) -> list[Any]:
    """Each tensor, then its strides. An unused stride is 0, which spoils no alignment."""
    arguments: list[Any] = []
    for tensor in tensors:
        if tensor is None:
            arguments += [None, None]
        else:
            strides = zip(tensor.shape, tensor.stride(), strict=True)
            arguments += [tensor, tuple([step if length > 1 else 0 for length, step in strides])]
    return arguments


def _launch(name: str, n_programs: int, n_pixels: int, *arguments: Any, **constants: Any) -> bool:
    global _broken
    x = arguments[0]
    try:
        from imgnorm._backends.torch import triton_kernels

        kernel = getattr(triton_kernels, name)
        with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
            kernel[(n_programs,)](*arguments, HUGE=n_pixels >= 2**30, **constants)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler, or a GPU that Triton does not know
        if is_capturing():
            raise
        _broken = True
        warn(
            f"The fused CUDA kernels are not available ({type(error).__name__}: {error}), so "
            "plain torch operations run instead: the same results, more slowly. "
            "The kernels need a C compiler and a recent Triton, such as that of torch 2.11."
        )
        return False
    return True

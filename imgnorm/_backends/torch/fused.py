"""Running the Triton kernels, or saying that they cannot do a job."""

from collections.abc import Callable
from functools import cache

import torch

from imgnorm._backends.torch.devices import Terms
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import type_name
from imgnorm._core.messages import warn
from imgnorm._core.pixels import Pixels, are_single_pixels, as_one_image, as_rows

DEVICE_TYPES = ("cuda",)
_TYPES = ("uint8", "uint16", "int16", "float16", "bfloat16", "float32")

Write = Callable[[Pixels, Affine, Terms, torch.Tensor], None]


@cache
def has_kernels(device: torch.device) -> bool:
    """False without Triton or a compiler. Any other error is raised, and so is not remembered."""
    try:
        from imgnorm._backends.torch.kernels.launch import check_compilers

        check_compilers(device)
    except ImportError as error:
        warn(
            f"The fused CUDA kernels are not available ({error}), so plain torch operations run "
            "instead: the same results, more slowly. The kernels need a C compiler, Python's "
            "headers and Triton 3.6 or later, which torch 2.11 brings."
        )
        return False
    return True


def runs_on(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES and has_kernels(device)


def _takes(*tensors: torch.Tensor) -> bool:
    readable = all(type_name(tensor) in _TYPES and not tensor.is_neg() for tensor in tensors)
    return readable and runs_on(tensors[0].device)


def bind(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> Write | None:
    """A function that writes the mapped pixels for arguments of this form, or None."""
    fits = terms.table.dtype == torch.float32 and len(affine.order or ()) <= 15
    if not (fits and _takes(pixels.values, out)):
        return None
    from imgnorm._backends.torch.kernels import apply

    size, keep_last = out.shape[2:], terms.mirror is not None
    if are_single_pixels(out) and affine.per_channel:
        pixels, out = pixels.map(as_one_image), as_one_image(out)
    arrays = (out, pixels.values, pixels.missing, affine.cropped(terms.image, size))
    (target, x, missing, image), *more = as_rows(arrays, keep_last=keep_last)
    launch = apply.bind(x, missing, target, terms.table, image, terms.mirror, affine)

    def write(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> None:
        table, image, mirror = terms
        if image is not None:
            image = affine.cropped(image, size)
        arrays = (out, pixels.values, pixels.missing, image)
        # A launch takes only addresses, and a lone set of views starts where its arrays do.
        for target, x, missing, part in as_rows(arrays, keep_last=keep_last) if more else [arrays]:
            launch(x, missing, target, table, part, mirror)

    return write


def moments(
    pixels: Pixels, nodata: float | None, each_image: bool, per_channel: bool = True
) -> torch.Tensor | None:
    """The fields of ``Moments`` as ``(6, N or 1, C or 1)``, or None."""
    n_images, n_channels = pixels.values.shape[:2]
    # An image of a few pixels would leave most of a program idle.
    tiny = n_images > 1024 and pixels.values.numel() < 16 * n_images * n_channels
    if tiny or not _takes(pixels.values):
        return None
    from imgnorm._backends.torch.kernels.moments import measure, pool

    mask = pixels.missing if pixels.valid is None else pixels.valid
    if pixels.missing is not None and pixels.valid is not None:
        mask = pixels.valid & ~pixels.missing
    tables = [
        measure(x, flags, pixels.valid is not None, nodata)
        for x, flags in as_rows((pixels.values, mask))
    ]
    table = tables[0] if len(tables) == 1 else torch.cat(tables, 1)
    groups = table.view(n_images if each_image else 1, -1, n_channels if per_channel else 1, 6)
    return pool(groups).permute(2, 0, 1)

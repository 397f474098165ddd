"""Running the Triton kernels. A function here returns None if no kernel can do the job.

The kernels are imported only when they are needed, because Triton may not be installed.
"""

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

# The kernel takes the order of the channels as one signed 64-bit number, with 4 bits for each.
_MAX_REORDERED_CHANNELS = 15

# Each image gets programs of its own. With more images than this, of fewer pixels than this, most
# lanes would be idle and the table would be larger than the images.
_MANY_IMAGES = 1024
_FEW_PIXELS = 16

Write = Callable[[Pixels, Affine, Terms, torch.Tensor], None]


@cache
def has_kernels(device: torch.device) -> bool:
    """Return whether Triton can build kernels for the device, and warn once if it cannot.

    An error that may pass is raised instead, so that the next call tries again.
    """
    try:
        from imgnorm._backends.torch.kernels.launch import find_obstacle

        obstacle = find_obstacle(device)
    except ImportError as error:
        obstacle = f"They need Triton 3.6 or later, which comes with torch 2.11 ({error})."
    if obstacle is None:
        return True
    warn(
        "The fused CUDA kernels are not available, so plain torch operations run instead. "
        f"The results are the same, but slower. {obstacle}"
    )
    return False


def runs_on(device: torch.device) -> bool:
    """Return whether the kernels can run on this device."""
    return device.type in DEVICE_TYPES and has_kernels(device)


def _kernels_accept(*tensors: torch.Tensor) -> bool:
    """Return whether the kernels can use these tensors, given their types and their device."""
    for tensor in tensors:
        # A lazily negated tensor holds the opposite of its values in memory.
        if type_name(tensor) not in _TYPES or tensor.is_neg():
            return False
    return runs_on(tensors[0].device)


def bind(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> Write | None:
    """Return a function that applies an affine to tensors of these shapes, strides and types."""
    if terms.table.dtype != torch.float32:
        return None
    if affine.order is not None and len(affine.order) > _MAX_REORDERED_CHANNELS:
        return None
    if not _kernels_accept(pixels.values, out):
        return None
    from imgnorm._backends.torch.kernels import apply

    size = out.shape[2:]
    mirrors = terms.mirror is not None
    if are_single_pixels(out) and affine.per_channel:
        pixels = pixels.map(as_one_image)
        out = as_one_image(out)
    arrays = (out, pixels.values, pixels.missing, affine.cropped(terms.image, size))
    planes = as_rows(arrays, keep_last=mirrors)
    is_one_plane = len(planes) == 1
    target, x, missing, image = planes[0]
    launch = apply.bind(x, missing, target, terms.table, image, terms.mirror, affine)

    def write(pixels: Pixels, affine: Affine, terms: Terms, out: torch.Tensor) -> None:
        table, image, mirror = terms
        if image is not None:
            image = affine.cropped(image, size)
        if is_one_plane:
            # A launch reads only addresses, and the views would start where the tensors do.
            launch(pixels.values, pixels.missing, out, table, image, mirror)
            return
        arrays = (out, pixels.values, pixels.missing, image)
        for target, x, missing, image_plane in as_rows(arrays, keep_last=mirrors):
            launch(x, missing, target, table, image_plane, mirror)

    return write


def moments(
    pixels: Pixels, nodata: float | None, each_image: bool, per_channel: bool = True
) -> torch.Tensor | None:
    """Return the fields of ``Moments`` as ``(6, N, C)``, with a length of 1 for a pooled axis."""
    n_images, n_channels = pixels.values.shape[:2]
    if n_images > _MANY_IMAGES and pixels.values.numel() < _FEW_PIXELS * n_images * n_channels:
        return None
    if not _kernels_accept(pixels.values):
        return None
    from imgnorm._backends.torch.kernels.moments import measure, pool

    # The kernels take one mask.
    if pixels.valid is None:
        mask = pixels.missing
    elif pixels.missing is None:
        mask = pixels.valid
    else:
        mask = pixels.valid & ~pixels.missing
    marks_valid = pixels.valid is not None

    planes = as_rows((pixels.values, mask))
    tables = [measure(x, flags, marks_valid, nodata) for x, flags in planes]
    table = tables[0] if len(tables) == 1 else torch.cat(tables, 1)
    # To pool images or channels, treat them as further parts of one group.
    n_groups = n_images if each_image else 1
    n_columns = n_channels if per_channel else 1
    return pool(table.view(n_groups, -1, n_columns, 6)).permute(2, 0, 1)

"""Finding devices, and sending constants and host arrays to them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from imgnorm._backends.cpu import blocks
from imgnorm._backends.host import is_capturing, view_as_array
from imgnorm._core.affine import Affine
from imgnorm._core.dtypes import type_name
from imgnorm._core.pixels import Pixels


def find_device(name: str | int | None) -> torch.device:
    """The named device, which must be there. None is CUDA if there is one, and else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
    except Exception as error:  # torch has another kind of error for each kind of device
        raise ValueError(
            f"device={name!r} is not available on this machine: {str(error).splitlines()[0]} "
            "Pass device=None to compute where the data is."
        ) from error
    if device.type == "meta":
        raise ValueError("device='meta' holds no values. Name a real device, or pass None.")
    return device


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def block_size(device: torch.device) -> int:
    """Elements sent, or widened to float64, at a time."""
    return 1 << 19 if device.type == "cpu" else 1 << 24


class Terms(NamedTuple):
    """An ``Affine``'s arrays on a device: see ``Affine.rounded``."""

    table: torch.Tensor
    image: torch.Tensor | None
    mirror: torch.Tensor | None


def make_terms(affine: Affine, source: str, target: str, device: torch.device) -> Terms:
    real = affine.arithmetic_type(source, target) if has_float64(device) else "float32"
    on_host = isinstance(affine.gain, np.ndarray)
    table, image = affine.rounded(np.dtype(real) if on_host else getattr(torch, real))
    return Terms(_send(table, device), _send(image, device), _send(affine.mirror, device))


READ_TERMS = "read terms"  # in ``Affine.prepared``: a function that makes them anew for each call

# A CUDA graph reads these at every replay, and may outlive the normaliser that they came from.
_captured: dict[int, Terms] = {}


def cached_terms(affine: Affine, source: str, target: str, device: torch.device) -> Terms:
    """Each stream gets a copy of its own, once, so that none has to wait for another's."""
    if READ_TERMS in affine.prepared:
        return affine.prepared[READ_TERMS]()
    copies = affine.prepared.setdefault((device, source, target), {})
    # As Triton does: torch.cuda.current_stream builds an object, which is slow.
    stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
    if stream and is_capturing():  # the default stream, 0, cannot be captured
        if copies:
            terms = next(iter(copies.values()))
            return _captured.setdefault(id(terms), terms)
        if getattr(affine.gain, "device", None) == device:  # computed within the graph
            return make_terms(affine, source, target, device)
        raise RuntimeError(
            "A CUDA graph cannot send constants from the host. Transform one batch of this "
            "type before capturing, and to jitter, use to_torch().cuda()."
        )
    if stream not in copies:
        with torch.inference_mode(False):  # a later call may have to save them for backward
            copies[stream] = make_terms(affine, source, target, device)
    return copies[stream]


def _send(array: Any, device: torch.device) -> Any:
    if array is None:
        return None
    tensor = torch.tensor(array, device="cpu") if isinstance(array, np.ndarray) else array
    return tensor.to(device, non_blocking=device.type == "cuda")


def send_block(
    block: Pixels, nodata: float | None, device: torch.device
) -> tuple[Pixels, float | None]:
    """A block of pixels on the device, in its own type if it can be, and the nodata left in it."""
    if not isinstance(block.values, np.ndarray):
        return block.map(lambda tensor: tensor.to(device)), nodata
    name = type_name(block.values)
    if name not in blocks.KERNEL_TYPES or (name == "float64" and not has_float64(device)):
        floats = blocks.as_floats(block, nodata)
        block, nodata = Pixels(floats if has_float64(device) else floats.astype(np.float32)), None
    return block.map(lambda array: _send_pinned(array, device)), nodata


def _send_pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    # The staging copy keeps the array's memory order, so that it is a plain copy.
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    ordered = array.transpose(order)
    pinned = device.type == "cuda"
    dtype = getattr(torch, type_name(array))
    staging = torch.empty(ordered.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    view_as_array(staging)[...] = ordered
    return staging.to(device, non_blocking=pinned).permute(*np.argsort(order).tolist())

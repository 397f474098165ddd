"""Finding devices, and sending constants and host arrays to them and back."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from imgnorm._backends.cpu import blocks
from imgnorm._backends.host import is_capturing, view_as_array
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import type_name
from imgnorm._core.pixels import Pixels, split

READ_TERMS = "read terms"  # in ``Affine.prepared``: a function that makes them anew for each call

_BLOCK_SIZE = 1 << 22  # elements: an ordinary batch must make several blocks, or none overlap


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
            copies[stream] = _terms_sharing_image(affine, source, target, device, stream)
    return copies[stream]


# By the id of each mean image on the host, for as long as it lives.
_sent_images: dict[int, dict[object, torch.Tensor | None]] = {}


def _terms_sharing_image(
    affine: Affine, source: str, target: str, device: torch.device, stream: int
) -> Terms:
    """Jitter makes a new affine for each call, but all have their formula's one mean image."""
    image = affine.image
    if not isinstance(image, np.ndarray):  # a tensor may be written to
        return make_terms(affine, source, target, device)
    if id(image) not in _sent_images:
        weakref.finalize(image, _sent_images.pop, id(image), None)
    terms = make_terms(replace(affine, centre_image=None, bias_image=None), source, target, device)
    sent, key = _sent_images.setdefault(id(image), {}), (device, stream, terms.table.dtype)
    if key not in sent:
        sent[key] = make_terms(affine, source, target, device).image
    return terms._replace(image=sent[key])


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


def _runtime(device: torch.device) -> Any:
    """The streams and events of ``torch.cpu`` do nothing, which suits blocking copies."""
    return torch.cuda if device.type == "cuda" else torch.cpu


@cache
def _streams(device: torch.device) -> list[Any]:
    """Kept, because torch's allocator holds memory for each stream that it has seen."""
    return [_runtime(device).Stream(device) for _ in range(3)]


def apply_to_host_array(
    pixels: Pixels,
    affine: Affine,
    out: np.ndarray,
    device: torch.device,
    write: Callable[[Pixels, Affine, torch.Tensor], None],
) -> None:
    """A block is sent, written and fetched on one stream, so streams share no device memory."""
    target = type_name(out)
    as_floats = target not in blocks.KERNEL_TYPES or (
        target == "float64" and not has_float64(device)
    )
    dtype = widest_float(device) if as_floats else getattr(torch, target)
    runtime, streams = _runtime(device), _streams(device)
    under_way: deque[tuple[Any, torch.Tensor, np.ndarray]] = deque()

    def start(index: tuple[slice, ...]) -> torch.Tensor:
        block, nodata = send_block(pixels.select(index), affine.nodata, device)
        own = affine.select(index[0])
        if nodata != affine.nodata or (as_floats and not math.isnan(affine.fill)):
            own = replace(own, nodata=nodata, fill=math.nan if as_floats else affine.fill)
        result = torch.empty_like(block.values, dtype=dtype)
        write(block, own, result)
        return result.to("cpu", non_blocking=device.type == "cuda")  # into pinned memory

    def finish_oldest() -> None:
        arrived, result, place = under_way.popleft()
        arrived.synchronize()
        if as_floats:
            blocks.store(view_as_array(result).astype(np.float64), place, affine.fill)
        else:
            place[...] = view_as_array(result)

    pointwise = affine.image is None and affine.mirror is None
    whole = (1,) if pointwise else range(1, out.ndim)
    limit = min(block_size(device), _BLOCK_SIZE)
    for number, index in enumerate(split(out.shape, limit, whole)):
        stream, arrived = streams[number % len(streams)], runtime.Event()
        with runtime.stream(stream):
            under_way.append((arrived, start(index), out[index]))
        arrived.record(stream)
        if len(under_way) == len(streams):
            finish_oldest()
    while under_way:
        finish_oldest()

"""Finding devices, and sending constants and host arrays to them and back."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from imgnorm._backends.cpu import blocks
from imgnorm._backends.host import is_capturing, view_as_array
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import type_name
from imgnorm._core.pixels import Pixels, split

# A key in ``Affine.prepared``. A module on a device stores a function there that makes the terms
# from its buffers. They are then made for each call, and never cached.
READ_TERMS = "read terms"

# The elements that are sent, or widened to float64, at a time. On the CPU a block should stay in
# the cache. On a device it should be worth its launches, and still take little memory.
_CPU_BLOCK_SIZE = 1 << 19
_DEVICE_BLOCK_SIZE = 1 << 24

# Blocks that go to a device and back are smaller. Unless an ordinary batch makes several of them,
# no transfer overlaps with another.
_ROUND_TRIP_BLOCK_SIZE = 1 << 22

# One block can be on its way there, one be computed, and one be on its way back.
_N_STREAMS = 3

Constant = TypeVar("Constant")


def find_device(name: str | int | None) -> torch.device:
    """Return the named device, which must exist. None means CUDA if possible, and else the CPU."""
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
    """Return whether the device computes in float64. Apple's GPUs do not."""
    return device.type != "mps"


def widest_float(device: torch.device) -> torch.dtype:
    """Return the most precise type of float that the device has."""
    return torch.float64 if has_float64(device) else torch.float32


def block_size(device: torch.device) -> int:
    """Return how many elements to send to the device, or widen to float64, at a time."""
    return _CPU_BLOCK_SIZE if device.type == "cpu" else _DEVICE_BLOCK_SIZE


class Terms(NamedTuple):
    """An ``Affine``'s arrays on a device: see ``Affine.rounded``."""

    table: torch.Tensor
    image: torch.Tensor | None
    mirror: torch.Tensor | None


# The constants that CUDA graphs have captured, by their id. They are never freed, because a graph
# reads them at every replay, and may outlive the normaliser that they came from.
_captured: dict[int, object] = {}

# The copies on devices of each mean image, by the id of its array, for as long as that array lives.
_sent_images: dict[int, dict[object, torch.Tensor | None]] = {}


def make_terms(affine: Affine, source: str, target: str, device: torch.device) -> Terms:
    """Round the affine's terms for these input and output types, and send them to the device."""
    real = affine.arithmetic_type(source, target) if has_float64(device) else "float32"
    if isinstance(affine.gain, np.ndarray):
        table, image = affine.rounded(np.dtype(real))
    else:
        table, image = affine.rounded(getattr(torch, real))
    return Terms(
        send_constant(table, device),
        send_constant(image, device),
        send_constant(affine.mirror, device),
    )


def cached_terms(affine: Affine, source: str, target: str, device: torch.device) -> Terms:
    """Return the affine's terms on the device, sending them only once for each stream."""
    if READ_TERMS in affine.prepared:
        return affine.prepared[READ_TERMS]()
    by_stream = affine.prepared.setdefault((device, source, target), {})
    stream = _current_stream(device)
    if _is_being_captured(stream):
        if not by_stream and getattr(affine.gain, "device", None) == device:
            return make_terms(affine, source, target, device)  # computed within the graph
        return _copy_for_graph(by_stream)

    if stream not in by_stream:
        with torch.inference_mode(False):  # a later call may have to save them for backward
            by_stream[stream] = _terms_sharing_image(affine, source, target, device, stream)
    return by_stream[stream]


def cached_array(
    array: np.ndarray, by_stream: dict[int, torch.Tensor], device: torch.device
) -> torch.Tensor:
    """Return an array on the device, in its widest float. ``by_stream`` keeps the copies."""
    stream = _current_stream(device)
    if _is_being_captured(stream):
        return _copy_for_graph(by_stream)
    if stream not in by_stream:
        with torch.inference_mode(False):  # a later call may have to save it for backward
            on_host = torch.tensor(array, dtype=widest_float(device), device="cpu")
            by_stream[stream] = send_constant(on_host, device)
    return by_stream[stream]


def _current_stream(device: torch.device) -> int:
    """Return a number that identifies the device's current stream. The default one is 0.

    Each stream gets its own copy of a constant, so that none has to wait for another's transfer.
    """
    if device.type != "cuda":
        return 0
    # Triton does the same, because torch.cuda.current_stream builds an object, which is slow.
    return torch._C._cuda_getCurrentRawStream(device.index)


def _is_being_captured(stream: int) -> bool:
    """Tell whether a CUDA graph is recording the current stream. The default one cannot be."""
    return stream != 0 and is_capturing()


def _copy_for_graph(by_stream: dict[int, Constant]) -> Constant:
    """Return any stream's copy of a constant, and keep it alive for the graph being captured."""
    if not by_stream:
        raise RuntimeError(
            "A CUDA graph cannot send constants from the host. Transform one batch of this "
            "type before capturing. To capture jitter or groups, use to_torch().cuda()."
        )
    constant = next(iter(by_stream.values()))
    _captured[id(constant)] = constant
    return constant


def _terms_sharing_image(
    affine: Affine, source: str, target: str, device: torch.device, stream: int
) -> Terms:
    """Make the affine's terms, but use the device's copy of the mean image if it has one already.

    Jitter makes a new affine for each call, and all of those have the same mean image.
    """
    image = affine.image
    if not isinstance(image, np.ndarray):  # a tensor may have been written to since the last call
        return make_terms(affine, source, target, device)
    if id(image) not in _sent_images:
        weakref.finalize(image, _sent_images.pop, id(image), None)
    copies = _sent_images.setdefault(id(image), {})

    without_image = replace(affine, centre_image=None, bias_image=None)
    terms = make_terms(without_image, source, target, device)
    key = (device, stream, terms.table.dtype)
    if key not in copies:
        copies[key] = make_terms(affine, source, target, device).image
    return terms._replace(image=copies[key])


def send_constant(array: Any, device: torch.device) -> Any:
    """Put an array or a tensor on the device, without waiting for CUDA. None stays None."""
    if array is None:
        return None
    if isinstance(array, np.ndarray):
        array = torch.tensor(array, device="cpu")
    return array.to(device, non_blocking=device.type == "cuda")


def _can_travel(name: str, device: torch.device) -> bool:
    """Return whether pixels of this type go to the device, or come back, without a conversion."""
    if name == "float64":
        return has_float64(device)
    return name in blocks.KERNEL_TYPES


def send_block(
    block: Pixels, nodata: float | None, device: torch.device
) -> tuple[Pixels, float | None]:
    """Put a block of pixels on the device, and return it with the nodata that it still holds.

    An array of an unusual type goes as floats, in which NaN has replaced nodata.
    """
    if not isinstance(block.values, np.ndarray):
        return block.map(lambda tensor: tensor.to(device)), nodata
    if not _can_travel(type_name(block.values), device):
        floats = blocks.as_floats(block, nodata)
        if not has_float64(device):
            floats = floats.astype(np.float32)
        block = Pixels(floats)
        nodata = None
    return block.map(lambda array: _send_pinned(array, device)), nodata


def _send_pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Send an array to the device through pinned memory, from which CUDA copies unattended."""
    # The staging copy keeps the array's memory order, so that it is a plain copy.
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    ordered = array.transpose(order)
    pinned = device.type == "cuda"
    dtype = getattr(torch, type_name(array))
    staging = torch.empty(ordered.shape, dtype=dtype, device="cpu", pin_memory=pinned)
    view_as_array(staging)[...] = ordered
    return staging.to(device, non_blocking=pinned).permute(*np.argsort(order).tolist())


def _runtime(device: torch.device) -> Any:
    """Return the module with the device's streams and events.

    Those of ``torch.cpu`` do nothing, which suits any device whose copies block.
    """
    return torch.cuda if device.type == "cuda" else torch.cpu


@cache
def _streams(device: torch.device) -> list[Any]:
    """Return the streams on which host arrays travel to this device and back.

    They are made only once, because torch's allocator holds memory for each stream that it sees.
    """
    return [_runtime(device).Stream(device) for _ in range(_N_STREAMS)]


def apply_to_host_array(
    pixels: Pixels,
    affine: Affine,
    out: np.ndarray,
    device: torch.device,
    write: Callable[[Pixels, Affine, torch.Tensor], None],
) -> None:
    """Transform an array on a device, block by block, with several blocks under way at once.

    Each block is sent, written and fetched on one stream, so streams share no device memory.
    """
    # A result that cannot travel in its own type comes back as floats, with NaN where it is
    # missing. It is then rounded and filled on the host.
    as_floats = not _can_travel(type_name(out), device)
    dtype = widest_float(device) if as_floats else getattr(torch, type_name(out))
    runtime = _runtime(device)
    streams = _streams(device)
    # For each block: the event that marks its arrival, its result, and its place in ``out``.
    under_way: deque[tuple[Any, torch.Tensor, np.ndarray]] = deque()

    def start(index: tuple[slice, ...]) -> torch.Tensor:
        block, nodata = send_block(pixels.select(index), affine.nodata, device)
        # A replaced affine has to send its terms again, so replace it only where that is needed.
        block_affine = affine.select(index[0])
        if nodata != affine.nodata:
            block_affine = replace(block_affine, nodata=nodata)
        if as_floats and not math.isnan(affine.fill):
            block_affine = replace(block_affine, fill=math.nan)
        result = torch.empty_like(block.values, dtype=dtype)
        write(block, block_affine, result)
        return result.to("cpu", non_blocking=device.type == "cuda")  # into pinned memory

    def finish_oldest() -> None:
        arrived, result, place = under_way.popleft()
        arrived.synchronize()
        if as_floats:
            blocks.store(view_as_array(result).astype(np.float64), place, affine.fill)
        else:
            place[...] = view_as_array(result)

    # A block needs all channels in order to reorder them. A mean image or a mirror needs it to
    # hold whole images.
    needs_whole_images = affine.image is not None or affine.mirror is not None
    uncut_axes = range(1, out.ndim) if needs_whole_images else (1,)
    limit = min(block_size(device), _ROUND_TRIP_BLOCK_SIZE)
    for number, index in enumerate(split(out.shape, limit, uncut_axes)):
        stream = streams[number % len(streams)]
        arrived = runtime.Event()
        with runtime.stream(stream):
            under_way.append((arrived, start(index), out[index]))
        arrived.record(stream)
        if len(under_way) == len(streams):
            finish_oldest()
    while under_way:
        finish_oldest()

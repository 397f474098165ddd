"""Transforming a host array on a device: one block travels while another is being worked on."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from imgnorm._backends.cpu import blocks
from imgnorm._backends.host import view_as_array
from imgnorm._backends.torch import devices
from imgnorm._core.affine import Affine
from imgnorm._core.dtypes import type_name
from imgnorm._core.pixels import Pixels, split

_BLOCK_SIZE = 1 << 22  # elements: an ordinary batch must make several blocks, or none overlap


def _runtime(device: torch.device) -> Any:
    """The streams and events of ``torch.cpu`` do nothing, which suits blocking copies."""
    return torch.cuda if device.type == "cuda" else torch.cpu


@cache
def _streams(device: torch.device) -> list[Any]:
    """Kept, because torch's allocator holds memory for each stream that it has seen."""
    return [_runtime(device).Stream(device) for _ in range(3)]


def apply(
    pixels: Pixels,
    affine: Affine,
    out: np.ndarray,
    device: torch.device,
    write: Callable[[Pixels, Affine, torch.Tensor], None],
) -> None:
    """A block is sent, written and fetched on one stream, so streams share no device memory."""
    target = type_name(out)
    as_floats = target not in blocks.KERNEL_TYPES or (
        target == "float64" and not devices.has_float64(device)
    )
    dtype = devices.widest_float(device) if as_floats else getattr(torch, target)
    runtime, streams = _runtime(device), _streams(device)
    under_way: deque[tuple[Any, torch.Tensor, np.ndarray]] = deque()

    def start(index: tuple[slice, ...]) -> torch.Tensor:
        block, nodata = devices.send_block(pixels.select(index), affine.nodata, device)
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
    limit = min(devices.block_size(device), _BLOCK_SIZE)
    for number, index in enumerate(split(out.shape, limit, whole)):
        stream, arrived = streams[number % len(streams)], runtime.Event()
        with runtime.stream(stream):
            under_way.append((arrived, start(index), out[index]))
        arrived.record(stream)
        if len(under_way) == len(streams):
            finish_oldest()
    while under_way:
        finish_oldest()

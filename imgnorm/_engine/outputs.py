"""Where results go: new arrays, the input itself, or an ``out`` that has been checked."""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from imgnorm._backends.host import view_as_array
from imgnorm._core.arrays import Array, is_store, is_tensor, memory_map_under, numpy_type, type_name

# The system zeroes new memory page by page, which takes longer than normalising does, so that of
# a large result is used again once nothing refers to it. The C allocator sees to smaller blocks.
_SMALLEST_REUSED = 32 << 20  # bytes
_MAX_IDLE_BYTES = 1 << 30
_HUGE_PAGE = 2 << 20

# No lock: a result can die, and so come here, on any thread and in the middle of any function.
_idle: deque[mmap.mmap] = deque(maxlen=4)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def allocate(like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
    """Contiguous in ``shape``, or else with the shape and memory order of ``like``.

    Results for CPU tensors come from here as arrays too: NumPy asks for huge pages, and torch
    would spend half its time on page faults.
    """
    if isinstance(like, np.ndarray):
        kind = numpy_type(dtype)
        if shape is None and 0 in like.strides:
            shape = like.shape
        if (like.size if shape is None else math.prod(shape)) * kind.itemsize >= _SMALLEST_REUSED:
            return _large(like, kind, shape)
        return np.empty_like(like, kind) if shape is None else np.empty(shape, kind)
    torch = sys.modules["torch"]
    if shape is None:
        return torch.empty_like(like, dtype=getattr(torch, dtype))
    return like.new_empty(shape, dtype=getattr(torch, dtype))


def is_large(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes >= _SMALLEST_REUSED


def allocator(result: Array) -> Callable[[Array], Array]:
    """A quick function that gives another of a result that is not large, given its input."""
    shape, dtype = result.shape, result.dtype
    if not isinstance(result, np.ndarray):
        strides = result.stride()
        return lambda like: like.new_empty_strided(shape, strides, dtype=dtype)
    if result.flags.c_contiguous:
        return lambda like: np.empty(shape, dtype)
    return lambda like: np.empty_like(like, dtype)


def _large(like: np.ndarray, dtype: np.dtype, shape: tuple[int, ...] | None) -> np.ndarray:
    order = list(range(like.ndim if shape is None else len(shape)))
    if shape is None and not like.flags.c_contiguous:
        order.sort(key=lambda axis: -abs(like.strides[axis]))
    lengths = [(like.shape if shape is None else shape)[axis] for axis in order]
    flat = _large_bytes(math.prod(lengths) * dtype.itemsize).view(dtype)
    return flat.reshape(lengths).transpose(np.argsort(order))


def _large_bytes(nbytes: int) -> np.ndarray:
    """Bytes of any content. Every view of them, however it was made, keeps this array alive."""
    if os.environ.get("IMGNORM_REUSE_MEMORY") == "0" or nbytes > _MAX_IDLE_BYTES:
        _idle.clear()
        return np.empty(nbytes, np.uint8)
    block = _take_idle(nbytes)
    if block is None:
        try:
            block = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, access=mmap.ACCESS_COPY)
        except OSError as error:
            if _idle:  # which may be all that stands in the way
                _idle.clear()
                return _large_bytes(nbytes)
            raise MemoryError(f"There is not enough memory for {nbytes:,} bytes.") from error
        _advise(block, "MADV_HUGEPAGE")
    array = np.frombuffer(block, np.uint8, nbytes)
    weakref.finalize(array, _retire, block).atexit = False
    return array


def _take_idle(nbytes: int) -> mmap.mmap | None:
    """If none fits, all but the newest are freed, so that ever new sizes do not pile up."""
    others: list[mmap.mmap] = []
    with contextlib.suppress(IndexError):
        while True:
            block = _idle.pop()
            if nbytes <= len(block) <= nbytes * 1.25:
                _idle.extend(others)
                return block
            others.append(block)
    _idle.extend(others[:1])
    return None


def _retire(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")  # the system may take the pages if it runs short
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MAX_IDLE_BYTES:
            _idle.popleft()


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system takes it
        block.madvise(getattr(mmap, advice))


def is_writable(array: Array) -> bool:
    """Whether every element can be written, and has memory of its own."""
    if isinstance(array, np.ndarray):
        if not array.flags.writeable or array.flags.forc:  # contiguous, in either order
            return array.flags.writeable
    else:
        frozen = array.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()
        if frozen or array.requires_grad or array.is_neg():
            return False
    layout = _memory_of(array)
    covered = layout.itemsize
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if length > 1 and stride < covered:
            return layout.size == 0
        covered += stride * (length - 1)
    return True


def check_out_kind(out: object) -> None:
    is_plain = isinstance(out, np.ndarray) and not isinstance(out, np.ma.MaskedArray)
    if not (is_plain or is_tensor(out) or is_store(out)):
        raise TypeError(
            "out must be a plain array, a tensor, or an h5py or zarr array; "
            f"got {type(out).__name__}."
        )


def check_out_form(out: Array, x: Array, shape: tuple[int, ...], dtype: str | None) -> str:
    """The type of the result: a float ``out`` chooses it, unless ``dtype`` has."""
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}.")
    if _device_of(out) != _device_of(x):
        raise ValueError(
            f"out is on {_device_of(out)}, but X is on {_device_of(x)}. Put both on one device."
        )
    found = type_name(out)
    if found != dtype and (dtype is not None or "float" not in found):
        raise ValueError(
            f"out has type {found}, but the result is {dtype or 'floats'}. "
            "Pass an out of that type, or set dtype."
        )
    return found


def check_out_memory(out: Array, x: Array) -> None:
    """Either may be a store."""
    out_in_memory = isinstance(out, np.ndarray) or is_tensor(out)
    if out_in_memory and not is_writable(out):
        raise ValueError(
            "out cannot be written: it is read-only, requires gradients, or is a broadcast view. "
            "Pass a writable array with memory of its own."
        )
    in_memory = out_in_memory and (isinstance(x, np.ndarray) or is_tensor(x))
    if _overlap(out, x) if in_memory else _is_same_store(out, x):
        raise ValueError(
            "out overlaps X. Pass a separate array, or use copy=False to work in place."
        )


def any_overlap(arrays: list[Array]) -> bool:
    """Whether some of the arrays share memory, by their bounds alone."""
    bounds = sorted(_bounds(_memory_of(array)) for array in arrays if 0 not in array.shape)
    return any(start < end for (_, end), (start, _) in pairwise(bounds))


def _bounds(array: np.ndarray) -> tuple[int, int]:
    spans = [step * (length - 1) for step, length in zip(array.strides, array.shape, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return start, start + sum(map(abs, spans)) + array.itemsize


def _is_same_store(a: object, b: object) -> bool:
    if hasattr(a, "store_path") and hasattr(b, "store_path"):  # zarr
        return str(a.store_path) == str(b.store_path)
    return a is b or (hasattr(a, "id") and hasattr(b, "id") and a.id == b.id)


def _overlap(a: Array, b: Array) -> bool:
    if 0 in a.shape:
        return False
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        a, b = _memory_of(a), _memory_of(b)
    elif a.base is not None and _overlap_in_file(a, b):
        return True
    try:
        return np.shares_memory(a, b, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlap_in_file(out: Array, x: Array) -> bool:
    """Two maps of one file have different addresses, so compare their places in the file."""
    maps = memory_map_under(out), memory_map_under(x)
    if maps[0] is None or maps[1] is None or maps[0] is maps[1] or maps[0].mode == "c":
        return False
    try:
        if not Path(maps[0].filename).samefile(maps[1].filename):
            return False
    except (OSError, TypeError):  # deleted, or never named
        return False
    (start, end), (other_start, other_end) = (
        [address - whole.ctypes.data + whole.offset for address in _bounds(array)]
        for array, whole in zip((out, x), maps, strict=True)
    )
    return start < other_end and other_start < end


def _memory_of(array: Array) -> np.ndarray:
    """An array at the same addresses. For a device tensor, only those may be looked at."""
    if isinstance(array, np.ndarray):
        return array
    if array.is_cpu:
        return view_as_array(array)
    interface = {
        "data": (array.data_ptr() or 1, True),
        "shape": tuple(array.shape),
        "strides": tuple(step * array.itemsize for step in array.stride()),
        "typestr": f"|V{array.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _device_of(array: Array) -> str:
    return str(array.device) if is_tensor(array) else "cpu"

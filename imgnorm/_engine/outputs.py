"""Where results go: new arrays, the input itself, or an ``out`` that has been checked."""

import math
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from imgnorm._backends.host import view_as_array
from imgnorm._core.arrays import Array, is_store, is_tensor, memory_map_under, numpy_type, type_name
from imgnorm._engine import recycling

# Deciding exactly whether two strided arrays overlap can take exponential time. After this many
# steps they are assumed to.
_MAX_OVERLAP_WORK = 100_000


def allocate(like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
    """Return an empty result: contiguous in ``shape``, or with the shape and order of ``like``.

    Results for CPU tensors come from here as arrays too. NumPy asks for huge pages, whereas torch
    would spend half its time on page faults.
    """
    if not isinstance(like, np.ndarray):
        torch = sys.modules["torch"]
        if shape is None:
            return torch.empty_like(like, dtype=getattr(torch, dtype))
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    element = numpy_type(dtype)
    if shape is None and 0 in like.strides:  # a broadcast view has no memory order to follow
        shape = like.shape
    size = like.size if shape is None else math.prod(shape)
    if size * element.itemsize >= recycling.SMALLEST_RECYCLED:
        flat = recycling.empty_bytes(size * element.itemsize).view(element)
        return _arranged_like(flat, like) if shape is None else flat.reshape(shape)
    if shape is None:
        return np.empty_like(like, element)
    return np.empty(shape, element)


def _arranged_like(flat: np.ndarray, like: np.ndarray) -> np.ndarray:
    """View a flat array with the shape and the memory order of ``like``."""
    if like.flags.c_contiguous:
        return flat.reshape(like.shape)
    outermost_first = sorted(range(like.ndim), key=lambda axis: -abs(like.strides[axis]))
    in_memory_order = flat.reshape([like.shape[axis] for axis in outermost_first])
    return in_memory_order.transpose(np.argsort(outermost_first))


def is_large(array: Array) -> bool:
    """Return whether ``allocate`` gives a result of this size recycled memory."""
    return isinstance(array, np.ndarray) and array.nbytes >= recycling.SMALLEST_RECYCLED


def allocator(result: Array) -> Callable[[Array], Array]:
    """Return a fast function that, given an input, allocates another result like this one.

    The result must not be large, since the function recycles no memory.
    """
    shape = result.shape
    dtype = result.dtype
    if not isinstance(result, np.ndarray):
        strides = result.stride()
        return lambda like: like.new_empty_strided(shape, strides, dtype=dtype)
    if result.flags.c_contiguous:
        return lambda like: np.empty(shape, dtype)
    return lambda like: np.empty_like(like, dtype)


def is_writable(array: Array) -> bool:
    """Return whether every element can be written, and has memory of its own."""
    if isinstance(array, np.ndarray):
        if not array.flags.writeable:
            return False
        if array.flags.forc:  # contiguous, in either order
            return True
    else:
        frozen = array.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()
        if frozen or array.requires_grad or array.is_neg():
            return False
    return not _overlaps_itself(_memory_of(array))


def _overlaps_itself(array: np.ndarray) -> bool:
    """Return whether two elements may share memory, as those of a broadcast view do."""
    # From the innermost axis outwards, each must step over all that the earlier ones cover.
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return array.size > 0
        covered += stride * (length - 1)
    return False


def check_out_kind(out: object) -> None:
    """Raise unless ``out`` is a kind of array that results can be written to."""
    is_plain = isinstance(out, np.ndarray) and not isinstance(out, np.ma.MaskedArray)
    if not (is_plain or is_tensor(out) or is_store(out)):
        raise TypeError(
            "out must be a plain array, a tensor, or an h5py or zarr array; "
            f"got {type(out).__name__}."
        )


def check_out_form(out: Array, x: Array, shape: tuple[int, ...], dtype: str | None) -> str:
    """Check the shape, the device and the type of ``out``, and return the type of the result.

    If ``dtype`` is None, ``out`` may have any type of float.
    """
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}.")
    if _device_of(out) != _device_of(x):
        raise ValueError(
            f"out is on {_device_of(out)}, but X is on {_device_of(x)}. Put both on one device."
        )
    found = type_name(out)
    type_fits = "float" in found if dtype is None else found == dtype
    if not type_fits:
        raise ValueError(
            f"out has type {found}, but the result is {dtype or 'floats'}. "
            "Pass an out of that type, or set dtype."
        )
    return found


def check_out_memory(out: Array, x: Array) -> None:
    """Raise if ``out`` cannot be written or overlaps X. Either may be an h5py or zarr array."""
    out_in_memory = isinstance(out, np.ndarray) or is_tensor(out)
    if out_in_memory and not is_writable(out):
        raise ValueError(
            "out cannot be written: it is read-only, requires gradients, or is a broadcast view. "
            "Pass a writable array with memory of its own."
        )
    if out_in_memory and (isinstance(x, np.ndarray) or is_tensor(x)):
        overlaps = _overlap(out, x)
    else:
        overlaps = _is_same_store(out, x)
    if overlaps:
        raise ValueError(
            "out overlaps X. Pass a separate array, or use copy=False to work in place."
        )


def any_overlap(arrays: list[Array]) -> bool:
    """Return whether some of the arrays may share memory, judging by their bounds alone."""
    bounds = sorted(_bounds(_memory_of(array)) for array in arrays if 0 not in array.shape)
    return any(start < end for (_, end), (start, _) in pairwise(bounds))


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """Return the lowest address that an array uses, and the one just past its highest."""
    spans = [step * (length - 1) for step, length in zip(array.strides, array.shape, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return start, start + sum(map(abs, spans)) + array.itemsize


def _is_same_store(a: object, b: object) -> bool:
    """Return whether two objects are handles to one zarr array or one HDF5 dataset."""
    if hasattr(a, "store_path") and hasattr(b, "store_path"):  # zarr
        return str(a.store_path) == str(b.store_path)
    if hasattr(a, "id") and hasattr(b, "id"):  # h5py
        return a.id == b.id
    return a is b


def _overlap(out: Array, x: Array) -> bool:
    """Return whether writing to ``out`` could change ``x``. Each is an array or a tensor."""
    if 0 in out.shape:
        return False
    if isinstance(out, np.ndarray) and isinstance(x, np.ndarray):
        if out.base is not None and _overlap_in_file(out, x):
            return True
    else:
        out = _memory_of(out)
        x = _memory_of(x)
    try:
        return np.shares_memory(out, x, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlap_in_file(out: Array, x: Array) -> bool:
    """Return whether two memory maps cover the same part of one file, at different addresses."""
    out_map = memory_map_under(out)
    x_map = memory_map_under(x)
    if out_map is None or x_map is None or out_map is x_map:
        return False
    if out_map.mode == "c":  # copy on write, which never changes the file
        return False
    try:
        if not Path(out_map.filename).samefile(x_map.filename):
            return False
    except (OSError, TypeError):  # a file has been deleted, or never had a name
        return False
    out_start, out_end = _bounds_in_file(out, out_map)
    x_start, x_end = _bounds_in_file(x, x_map)
    return out_start < x_end and x_start < out_end


def _bounds_in_file(view: np.ndarray, memory_map: np.memmap) -> tuple[int, int]:
    """Return the offsets in the file at which a view of a memory map starts and ends."""
    start, end = _bounds(view)
    address_of_file = memory_map.ctypes.data - memory_map.offset
    return start - address_of_file, end - address_of_file


def _memory_of(array: Array) -> np.ndarray:
    """Return a NumPy array with the same addresses, so that NumPy can compare them.

    For a tensor on a device, the values of that array must never be read.
    """
    if isinstance(array, np.ndarray):
        return array
    if array.is_cpu:
        return view_as_array(array)
    interface = {
        "data": (array.data_ptr() or 1, True),  # NumPy takes no null pointer; True is read-only
        "shape": tuple(array.shape),
        "strides": tuple(step * array.itemsize for step in array.stride()),
        "typestr": f"|V{array.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _device_of(array: Array) -> str:
    """Return the name of a tensor's device, or "cpu" for any other array."""
    return str(array.device) if is_tensor(array) else "cpu"

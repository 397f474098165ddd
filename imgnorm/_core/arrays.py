"""What NumPy arrays and torch tensors have in common, without importing torch."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

# A NumPy array or a torch tensor. A union would need torch, and a cast at every use.
Array: TypeAlias = Any


def is_instance(value: object, module: str, name: str) -> bool:
    """``isinstance`` that imports nothing: no value has a class from a module not yet loaded."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_store(value: object) -> bool:
    return is_instance(value, "h5py", "Dataset") or is_instance(value, "zarr", "Array")


def memory_map_under(array: Any) -> Any:
    """The memory map that an array is a view of, or None."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def namespace(array: Array) -> Any:
    """``numpy`` or ``torch``, for code that is spelled the same in both."""
    if isinstance(array, (np.ndarray, np.generic)):  # torch.compile cannot trace a union
        return np
    import torch

    return torch


def permute(array: Array, axes: Sequence[int]) -> Array:
    return array.permute(axes) if is_tensor(array) else array.transpose(axes)


def strides_of(array: Array) -> tuple[int, ...]:
    """In bytes for an array and in elements for a tensor, so compare them only within one."""
    return array.strides if isinstance(array, np.ndarray) else array.stride()


def form_of(array: Array) -> tuple[Any, ...]:
    """All that decides how a kernel reads or writes an array."""
    if isinstance(array, np.ndarray):
        return array.shape, array.strides, array.dtype, array.flags.aligned
    return array.shape, array.stride(), array.dtype, array.device, array.is_neg()


def to_numpy(value: Any) -> np.ndarray:
    """A small array-like, such as a parameter or weights, on the host."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)

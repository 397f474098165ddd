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
    return is_instance(value, "torch", "Tensor")


def namespace(array: Array) -> Any:
    """``numpy`` or ``torch``, for code that is spelled the same in both."""
    if isinstance(array, (np.ndarray, np.generic)):  # torch.compile cannot trace a union
        return np
    import torch

    return torch


def permute(array: Array, axes: Sequence[int]) -> Array:
    return array.permute(*axes) if is_tensor(array) else array.transpose(*axes)


def strides_of(array: Array) -> tuple[int, ...]:
    """In bytes for an array and in elements for a tensor, so compare them only within one."""
    return array.strides if isinstance(array, np.ndarray) else array.stride()


def to_numpy(value: Any) -> np.ndarray:
    """A small array-like, such as a parameter or weights, on the host."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)

"""Importing the arrays of other libraries, such as JAX and CuPy, through DLPack."""

import contextlib
import sys
from typing import Any

import numpy as np

_DEVICE_CPU = 1  # DLPack's kDLCPU


def is_foreign(value: object) -> bool:
    """Tell whether a value offers DLPack, but is neither a NumPy array nor a tensor."""
    if not hasattr(value, "__dlpack__") or isinstance(value, np.ndarray):
        return False
    return not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def convert_if_foreign(value: Any) -> Any:
    """Return a foreign array as a NumPy array or a tensor, and anything else as it is.

    This is for masks, weights and labels. NumPy's conversion comes first, because it takes what
    DLPack cannot: Arrow's strings, and a JAX array that is spread over several devices.
    """
    if not is_foreign(value):
        return value
    if hasattr(value, "__array__"):
        with contextlib.suppress(TypeError):  # CuPy refuses to leave its device implicitly
            return np.asarray(value)
    return from_dlpack(value)


def from_dlpack(array: Any) -> Any:
    """Return a foreign array as a NumPy array if NumPy can hold it, and otherwise as a tensor."""
    device_type, _ = array.__dlpack_device__()
    is_bfloat16 = "bfloat16" in str(getattr(array, "dtype", ""))
    if device_type == _DEVICE_CPU and not is_bfloat16:
        return np.from_dlpack(array)
    return _as_tensor(array)


def _as_tensor(array: Any) -> Any:
    """Share an array's memory with a tensor, or copy it if some of its axes run backwards.

    torch has no negative strides, and some versions abort the process when they are given one.
    So the array's own library reverses those axes, and torch reverses them back.
    """
    import torch

    strides = getattr(array, "strides", None) or ()
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    if not backwards:
        return torch.from_dlpack(array)

    index = [slice(None)] * len(strides)
    for axis in backwards:
        index[axis] = slice(None, None, -1)
    tensor = torch.from_dlpack(array[tuple(index)])
    # torch cannot flip its wider unsigned types, so the same bits are flipped as signed integers.
    signed = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    if tensor.element_size() not in signed:
        return tensor.flip(backwards)
    return tensor.view(signed[tensor.element_size()]).flip(backwards).view(tensor.dtype)

"""Arrays, tensors and their pixel types, under one set of rules and without importing torch."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from imgnorm._core.messages import Cure, Message

# A NumPy array or a torch tensor. A union would need torch, and a cast at every use.
Array: TypeAlias = Any

# NumPy has no bfloat16. Host views of such tensors carry their bits under this label.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_RANGES = {
    "bool": (0, 1),
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
INVERSE_TYPES = (*FLOAT_TYPES, *INTEGER_RANGES)
REAL_TYPES = (*INVERSE_TYPES, "longdouble")
IMAGE_TYPES = ("uint8", "uint16")
OUTPUT_TYPES = (*FLOAT_TYPES, *IMAGE_TYPES)
# Every value of these is a float32.
NARROW_TYPES = ("bool", "uint8", "int8", "uint16", "int16", "float16", "bfloat16", "float32")

_FULL_BRIGHTNESS = {"bool": 1, "uint8": 255, "int32": 255, "int64": 255, "uint16": 65535}

# Significant bits, the exponent of the smallest step, and the largest value.
_FLOAT_FORMATS = {
    "float16": (11, -24, 65504.0),
    "bfloat16": (8, -133, 2.0**128 - 2.0**120),
    "float32": (24, -149, 2.0**128 - 2.0**104),
}

Value = TypeVar("Value")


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


@cache
def _numpy_name(dtype: np.dtype) -> str:
    if dtype == BFLOAT16:
        return "bfloat16"
    return "longdouble" if dtype.kind == "f" and dtype.itemsize > 8 else dtype.name


def type_name(array: Array) -> str:
    dtype = array.dtype
    return _numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


@cache
def numpy_type(name: str) -> np.dtype:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def parse_dtype(dtype: Any, allowed: tuple[str, ...]) -> str | None:
    """The name of a type given as a string, or as a NumPy or torch dtype."""
    if dtype is None or (isinstance(dtype, str) and dtype in allowed):
        return dtype
    from_torch = is_instance(dtype, "torch", "dtype")
    try:
        name = str(dtype).removeprefix("torch.") if from_torch else _numpy_name(np.dtype(dtype))
    except TypeError:
        name = None
    if name not in allowed:
        raise ValueError(f"dtype must be None or one of {', '.join(allowed)}; got {dtype!r}.")
    return name


def default_output_type(source: str) -> str:
    return "float32" if source in INTEGER_RANGES else source


def arithmetic_type(source: str, target: str) -> str:
    return "float32" if source in NARROW_TYPES and target in NARROW_TYPES else "float64"


def full_brightness(source: str) -> int:
    """What ``max_value="auto"`` means for an integer type."""
    if source not in _FULL_BRIGHTNESS:
        raise ValueError(
            Message(
                f"max_value='auto' cannot tell what full brightness is in {source} images. "
                "Give it as a number: for 8 bits, ",
                Cure("max_value", 255),
                ".",
            )
        )
    return _FULL_BRIGHTNESS[source]


def saturation_limits(target: str) -> tuple[float, float]:
    """The outermost floats that convert to the integer type ``target``."""
    low, high = INTEGER_RANGES[target]
    return float(low), float(high - (high >> 53))


def as_held_by(name: str, value: float | None) -> float | None:
    """``value`` as the type stores it, or None if it cannot.

    Floats round, as they do when a file stores -3.4e38, but neither to zero nor to infinity.
    """
    if value is None:
        return None
    if name in INTEGER_RANGES:
        low, high = INTEGER_RANGES[name]
        return int(value) if low <= value <= high and value == int(value) else None
    if name not in _FLOAT_FORMATS or value == 0 or not math.isfinite(value):
        return float(value)
    bits, finest, largest = _FLOAT_FORMATS[name]
    step = 2.0 ** max(math.frexp(value)[1] - bits, finest)
    rounded = round(value / step) * step
    return rounded if 0 < abs(rounded) <= largest else None


def bfloat16_as_floats(array: np.ndarray) -> np.ndarray:
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def cache_put(cache: dict[Any, Value], key: object, value: Value, limit: int = 256) -> Value:
    """Add to a cache whose keys may never repeat, as the sizes of images do not."""
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value

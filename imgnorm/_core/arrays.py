"""Arrays, tensors and their pixel types, under one set of rules and without importing torch."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from imgnorm._core.dlpack import convert_if_foreign
from imgnorm._core.messages import Cure, Message

# A NumPy array or a torch tensor. A union would need torch, and a cast at every use.
Array: TypeAlias = Any

# NumPy has no bfloat16. Host views of such tensors carry their bits under this label.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_RANGES = {
    "bool": (0, 1),
    "uint8": (0, 2**8 - 1),
    "uint16": (0, 2**16 - 1),
    "uint32": (0, 2**32 - 1),
    "uint64": (0, 2**64 - 1),
    "int8": (-(2**7), 2**7 - 1),
    "int16": (-(2**15), 2**15 - 1),
    "int32": (-(2**31), 2**31 - 1),
    "int64": (-(2**63), 2**63 - 1),
}
# The types that the inverse can give, and those that input may have.
INVERSE_TYPES = (*FLOAT_TYPES, *INTEGER_RANGES)
REAL_TYPES = (*INVERSE_TYPES, "longdouble")
# The integer types that image files use, and the types that ``dtype`` may ask for.
IMAGE_TYPES = ("uint8", "uint16")
OUTPUT_TYPES = (*FLOAT_TYPES, *IMAGE_TYPES)
# The types whose every value a float32 holds exactly.
NARROW_TYPES = ("bool", "uint8", "int8", "uint16", "int16", "float16", "bfloat16", "float32")

# int32 and int64 are what 8-bit pixels become in lists, tables and integer arithmetic.
_FULL_BRIGHTNESS = {"bool": 1, "uint8": 255, "int32": 255, "int64": 255, "uint16": 65535}

_FLOAT64_BITS = 53  # significant ones

# Significant bits, the exponent of the smallest step, and the largest value.
_FLOAT_FORMATS = {
    "float16": (11, -24, 65504.0),
    "bfloat16": (8, -133, 2.0**128 - 2.0**120),
    "float32": (24, -149, 2.0**128 - 2.0**104),
}

Value = TypeVar("Value")


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class without importing its module. If that is not loaded, nothing is one."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_store(value: object) -> bool:
    """Tell whether a value is an h5py dataset or a zarr array."""
    return is_instance(value, "h5py", "Dataset") or is_instance(value, "zarr", "Array")


def memory_map_under(array: Any) -> Any:
    """Return the memory map that an array is a view of, or None."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def namespace(array: Array) -> Any:
    """Return ``numpy`` or ``torch``, for code that is spelled the same in both."""
    if isinstance(array, (np.ndarray, np.generic)):  # torch.compile cannot trace a union
        return np
    import torch

    return torch


def permute(array: Array, axes: Sequence[int]) -> Array:
    """Return a view of an array or a tensor with its axes in this order."""
    return array.permute(axes) if is_tensor(array) else array.transpose(axes)


def form_of(array: Array) -> tuple[Any, ...]:
    """Return all that decides how a kernel reads or writes an array, as a key for caches."""
    if isinstance(array, np.ndarray):
        return array.shape, array.strides, array.dtype, array.flags.aligned
    return array.shape, array.stride(), array.dtype, array.device, array.is_neg()


def to_numpy(value: Any) -> np.ndarray:
    """Bring a small array-like, such as a parameter or weights, to the host as an array."""
    value = convert_if_foreign(value)
    if is_tensor(value):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.double()  # NumPy has no bfloat16
    return np.asarray(value)


@cache
def _numpy_name(dtype: np.dtype) -> str:
    """Return the name of a NumPy type. It is cached because ``dtype.name`` is slow."""
    if dtype == BFLOAT16:
        return "bfloat16"
    if dtype.kind == "f" and dtype.itemsize > 8:  # float96 or float128, by the platform
        return "longdouble"
    return dtype.name


def type_name(array: Array) -> str:
    """Return the name of an array's or a tensor's type, such as "uint8"."""
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    return str(dtype).removeprefix("torch.")


@cache
def numpy_type(name: str) -> np.dtype:
    """Return the NumPy type of this name."""
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def parse_dtype(dtype: Any, allowed: tuple[str, ...]) -> str | None:
    """Check a type that is given as a string, or as a NumPy or torch dtype, and return its name."""
    if dtype is None or (isinstance(dtype, str) and dtype in allowed):
        return dtype
    name: str | None
    if is_instance(dtype, "torch", "dtype"):
        name = str(dtype).removeprefix("torch.")
    else:
        try:
            name = _numpy_name(np.dtype(dtype))
        except TypeError:
            name = None
    if name not in allowed:
        raise ValueError(f"dtype must be None or one of {', '.join(allowed)}; got {dtype!r}.")
    return name


def default_output_type(source: str) -> str:
    """Return the type of the result if none is asked for. Floats keep their own."""
    return "float32" if source in INTEGER_RANGES else source


def arithmetic_type(source: str, target: str) -> str:
    """Return the float type to compute in, so that neither input nor output loses digits."""
    if source in NARROW_TYPES and target in NARROW_TYPES:
        return "float32"
    return "float64"


def full_brightness(source: str) -> int:
    """Return what ``max_value="auto"`` means for an integer type."""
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
    """Return the outermost floats that convert to the integer type ``target``."""
    low, high = INTEGER_RANGES[target]
    # The largest 64-bit integers round up as floats, and so out of range. Their low bits go first.
    return float(low), float(high - (high >> _FLOAT64_BITS))


def as_held_by(name: str, value: float | None) -> float | None:
    """Return ``value`` as the type of this name stores it, or None if it cannot.

    Floats round, as they do when a file stores -3.4e38, but neither to zero nor to infinity.
    """
    if value is None:
        return None
    if name in INTEGER_RANGES:
        low, high = INTEGER_RANGES[name]
        if low <= value <= high and value == int(value):
            return int(value)
        return None
    if name not in _FLOAT_FORMATS or value == 0 or not math.isfinite(value):
        return float(value)
    n_bits, smallest_exponent, largest = _FLOAT_FORMATS[name]
    _, exponent = math.frexp(value)
    step = 2.0 ** max(exponent - n_bits, smallest_exponent)
    rounded = round(value / step) * step
    if rounded == 0 or abs(rounded) > largest:
        return None
    return rounded


def bfloat16_as_floats(array: np.ndarray) -> np.ndarray:
    """Widen bfloat16 to float32, of which it is the upper 16 bits."""
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def cache_put(cache: dict[Any, Value], key: object, value: Value, limit: int = 256) -> Value:
    """Store a value in a cache, and return it.

    A full cache is emptied first. Its keys may never repeat, as the sizes of images need not.
    """
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value

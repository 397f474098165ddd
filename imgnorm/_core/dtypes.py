"""Pixel types, known by name so that NumPy and torch share one set of rules."""

import math
from functools import cache
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_instance
from imgnorm._core.messages import Cure, Message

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


# Significant bits, the exponent of the smallest step, and the largest value.
_FLOAT_FORMATS = {
    "float16": (11, -24, 65504.0),
    "bfloat16": (8, -133, 2.0**128 - 2.0**120),
    "float32": (24, -149, 2.0**128 - 2.0**104),
}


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

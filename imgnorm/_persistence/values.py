"""Between Python's values and strict JSON's."""

import json
import math
import os
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance, is_tensor, to_numpy

# Strict JSON has no such numbers, so they are written as these strings.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def encode(value: Any, name: str) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [encode(item, name) for item in value]
    if isinstance(value, dict):
        return {key: encode(item, key) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_instance(value, "torch", "device"):
        return str(value)
    if is_tensor(value) or hasattr(value, "__array__"):
        array = to_numpy(value)
        if array.dtype.kind != "f":
            return array.tolist()
        array = array.astype(np.float64)
        return array.tolist() if np.isfinite(array).all() else encode(array.tolist(), name)
    raise TypeError(
        f"JSON cannot hold {name}={value!r:.80}. Pass plain values, or use joblib.dump."
    )


def decode(value: Any) -> Any:
    """Lists become tuples, as the parameters' defaults are."""
    if isinstance(value, list):
        return tuple(map(decode, value))
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def to_text(value: Any, indent: str = "") -> str:
    """With a line for each key and each row of an array, but not for each number."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {to_text(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return "[\n" + ",\n".join(inner + to_text(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)

"""Reading and writing strict JSON: no repeated keys, and only finite numbers."""

import json
import math
import os
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance, is_tensor, to_numpy
from imgnorm._formats.atomic import local_path

MAX_BYTES = 1 << 30  # A saved mean image can take hundreds of MB.

# Strict JSON has no such numbers, so they are written as these strings.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> object:
    """Parse a file in UTF-8, UTF-16 or UTF-32, or raise a ``ValueError`` that names it."""
    try:
        if local_path(path).stat().st_size > max_bytes:
            raise ValueError(f"it is over the limit of {max_bytes:,} bytes. Is it the right file?")
        return json.loads(
            local_path(path).read_bytes(),
            object_pairs_hook=_without_repeats,
            parse_constant=_finite,
            parse_float=_finite,
            parse_int=lambda text: _finite(text, int),
        )
    except json.JSONDecodeError as error:
        problem = f"at line {error.lineno}, column {error.colno}, {_describe(error)}"
    except UnicodeDecodeError:
        problem = "it is not Unicode text. Check that it is a JSON file, and save it as UTF-8."
    except RecursionError:
        problem = "it nests too many levels deep. Is it the right file?"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"Cannot read {path} as JSON: {problem}")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice. Delete one of the two.")
        members[key] = value
    return members


def _finite(text: str, number_type: type[float] = float) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text[:24]} is not a finite number. Replace it with one.")
    return number_type(text)


def _describe(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the file is empty. Save or download it again."
    if error.pos == len(error.doc):
        return "the file ends too early. Close its brackets, or download it again."
    return (
        f"{error.msg}: {error.doc[error.pos : error.pos + 20]!r}. "
        "Correct it: JSON has double quotes, no comments and no trailing commas."
    )


def encode(value: object, name: str) -> Any:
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


def decode(value: object) -> Any:
    """Lists become tuples, as the parameters' defaults are."""
    if isinstance(value, list):
        return tuple(map(decode, value))
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def to_text(value: object, indent: str = "") -> str:
    """With a line for each key and each row of an array, but not for each number."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {to_text(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return "[\n" + ",\n".join(inner + to_text(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)

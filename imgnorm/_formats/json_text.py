"""Reading and writing strict JSON, which has no repeated keys and only finite numbers.

People edit these files by hand, so an error says where the fault is, and how to mend it.
"""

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

# A message quotes at most this much of a file.
_QUOTED_CHARACTERS = 20

# With any option, ``json.dumps`` would make a new encoder for each of a file's many rows.
_ENCODER = json.JSONEncoder(allow_nan=False)


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> object:
    """Parse a file in UTF-8, UTF-16 or UTF-32, or raise a ``ValueError`` that names it."""
    try:
        file = local_path(path)
        if file.stat().st_size > max_bytes:
            raise ValueError(f"it is over the limit of {max_bytes:,} bytes. Is it the right file?")
        return json.loads(
            file.read_bytes(),
            object_pairs_hook=_dict_without_repeats,
            parse_constant=_parse_finite_float,
            parse_float=_parse_finite_float,
            parse_int=_parse_finite_int,
        )
    except json.JSONDecodeError as error:
        problem = f"at line {error.lineno}, column {error.colno}, {_describe_syntax_error(error)}"
    except UnicodeDecodeError:
        problem = "it is not Unicode text. Check that it is a JSON file, and save it as UTF-8."
    except RecursionError:
        problem = "it nests too many levels deep. Is it the right file?"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"Cannot read {path} as JSON: {problem}")


def _dict_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build an object's dict, and refuse a repeated key, of which ``json`` would take the last."""
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice. Delete one of the two.")
        members[key] = value
    return members


def _parse_finite_float(text: str) -> float:
    """Parse a number. Refuse NaN, Infinity and such as 1e999, all of which ``json`` accepts."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(
            f"{text[:_QUOTED_CHARACTERS]} is not a finite number. Replace it with one."
        )
    return number


def _parse_finite_int(text: str) -> int:
    """Parse an integer. Refuse one that no float can hold, as it would overflow in later use."""
    _parse_finite_float(text)
    return int(text)


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Say what is wrong at the place where the parser stopped, and what the user can do."""
    if not error.doc.strip():
        return "the file is empty. Save or download it again."
    if error.pos == len(error.doc):
        return "the file ends too early. Close its brackets, or download it again."
    found = error.doc[error.pos : error.pos + _QUOTED_CHARACTERS]
    return (
        f"{error.msg}: {found!r}. "
        "Correct it: JSON has double quotes, no comments and no trailing commas."
    )


def encode(value: object, name: str) -> Any:
    """Convert a value to the types that JSON holds. An error calls the value ``name``."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)  # It may have been NumPy's subclass.
        return json.dumps(value)  # This gives one of the strings in _NOT_FINITE.
    if isinstance(value, list | tuple):
        return [encode(item, name) for item in value]
    if isinstance(value, dict):
        return {key: encode(item, key) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return _encode_array(to_numpy(value), name)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_instance(value, "torch", "device"):
        return str(value)
    if is_tensor(value) or hasattr(value, "__array__"):
        return _encode_array(to_numpy(value), name)
    raise TypeError(
        f"JSON cannot hold {name}={value!r:.80}. Pass plain values, or use joblib.dump."
    )


def _encode_array(array: np.ndarray, name: str) -> Any:
    """Convert an array to nested lists, with a string for each number that is not finite."""
    if array.dtype.kind != "f":
        return array.tolist()
    array = array.astype(np.float64)
    if np.isfinite(array).all():
        return array.tolist()  # This is far quicker than looking at each number in Python.
    return encode(array.tolist(), name)


def decode(value: object) -> Any:
    """Undo ``encode`` for a parameter. Lists become tuples, as the parameters' defaults are."""
    if isinstance(value, list):
        return tuple(decode(item) for item in value)
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    if isinstance(value, str) and value in _NOT_FINITE:
        return _NOT_FINITE[value]
    return value


def to_text(value: object, indent: str = "") -> str:
    """Format JSON with a line for each key, and for each row of an array.

    ``json.dumps(indent=2)`` would give every number a line of its own.
    """
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [
            f"{inner}{_ENCODER.encode(key)}: {to_text(item, inner)}" for key, item in value.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        lines = [inner + to_text(item, inner) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return _ENCODER.encode(value)

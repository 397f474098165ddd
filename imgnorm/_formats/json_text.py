"""Strict JSON: no repeated keys, and only finite numbers."""

import json
import math
import os
from pathlib import Path
from typing import Any

_START_BYTES = 1 << 16


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a file in UTF-8, UTF-16 or UTF-32, or raise a ``ValueError`` that names it."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(_START_BYTES)
            if len(start) == _START_BYTES:
                _check_start(start)
            return json.loads(
                start + file.read(),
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


def _check_start(start: bytes) -> None:
    """Refuse a large file of another kind unread. An error near the cut may be the cut's doing."""
    try:
        json.loads(start)
    except UnicodeDecodeError as error:
        if error.start < len(start) / 2:
            raise
        _check_start(error.object[: error.start])
    except json.JSONDecodeError as error:
        if error.pos < len(error.doc) / 2 and not error.msg.startswith("Unterminated string"):
            raise


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice. Delete one of the two.")
        members[key] = value
    return members


def _finite(text: str, number_type: type = float) -> Any:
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

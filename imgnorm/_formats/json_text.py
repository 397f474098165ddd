"""Strict JSON, in whichever Unicode encoding an editor saved it."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""
    (?P<string> " [^"\\\n]* (?: \\. [^"\\\n]* )* "? ) (?P<key> \s* : )?
    | (?P<open> [\[{] )
    | (?P<close> [\]}] )
    | (?P<number> NaN | -?Infinity | -?[0-9]+ (?: \.[0-9]+ )? (?: [eE][-+]?[0-9]+ )? )
    """,
    re.VERBOSE,
)


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    A repeated key, a number that is not finite, and more than ``MAX_DEPTH`` levels of
    nesting are refused like a syntax error: with a ``ValueError`` that names the file,
    the line and the cure.
    """
    text = _read_text(path)
    try:
        _check_tokens(text)
        return _parse(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Cannot read {path} as JSON, at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None


def _read_text(path: str | os.PathLike[str]) -> str:
    content = Path(path).read_bytes()
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"Cannot read {path} as JSON, at line {line}: it is not {encoding.upper()} text. "
            "Check that it is a JSON file, and save it as UTF-8."
        ) from None
    # One kind of line ending, so that errors count lines as an editor does.
    return re.sub(r"\r\n?", "\n", text)


def _check_tokens(text: str) -> None:
    """Refuse what `json` would accept or crash on. Its own hooks are not told the line."""
    keys_by_level: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        problem = None
        if token.lastgroup == "open":
            keys_by_level.append(set())
            if len(keys_by_level) > MAX_DEPTH:
                problem = f"it nests more than {MAX_DEPTH} levels deep. Is it the right file?"
        elif token.lastgroup == "close" and keys_by_level:
            keys_by_level.pop()
        elif token.lastgroup == "key" and keys_by_level:
            key = _unescape(token["string"])
            if key in keys_by_level[-1]:
                problem = f"the key {key!r} appears twice. Delete one of the two."
            keys_by_level[-1].add(key)
        elif token.lastgroup == "number" and not math.isfinite(float(token[0])):
            problem = f"{token[0][:24]} is not a finite number. Replace it with one."
        if problem:
            raise json.JSONDecodeError(problem, text, token.start())


def _unescape(string: str) -> str:
    try:
        return json.loads(string)
    except json.JSONDecodeError:
        return string  # The full parse reports it, with its position.


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            problem = "the file is empty. Save or download it again."
        elif not text[error.pos :].strip():
            problem = "the file ends too early. Close its brackets, or download it again."
        else:
            problem = (
                f"{error.msg.removesuffix(' at')} at {text[error.pos : error.pos + 20]!r}. "
                "Correct it: JSON has double quotes, no comments and no trailing commas."
            )
        raise json.JSONDecodeError(problem, text, error.pos) from None

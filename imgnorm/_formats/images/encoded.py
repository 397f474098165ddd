"""Images that are given as their content: bytes, an open file, or Hugging Face's dict."""

import io
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

from imgnorm._formats.images.decoders import identify

File = str | os.PathLike[str] | bytes | BinaryIO | Mapping[str, Any]


def is_file(value: object) -> bool:
    """Whether it is a path or an encoded image."""
    if isinstance(value, str | bytes | os.PathLike):
        return True
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return hasattr(value, "read") and hasattr(value, "seek") and not hasattr(value, "encoding")


def path_or_content(file: Any) -> str | bytes:
    """A path as a string, or else the encoded image."""
    if isinstance(file, Mapping) and is_file(file):
        return path_or_content(file["path"]) if file["bytes"] is None else bytes(file["bytes"])
    if isinstance(file, bytes) and not _can_be_path(file):
        return file
    if isinstance(file, str | bytes | os.PathLike):
        return os.path.expanduser(str(os.fsdecode(file)))  # noqa: PTH111 (Path would respell it)
    if not is_file(file):
        raise TypeError(
            "Expected a folder, a glob, a path, an encoded image or an iterable of those; "
            f"got {type(file).__name__}."
        )
    try:
        position = file.tell()
        file.seek(0)  # It may have just been written, or been read by an earlier call.
    except io.UnsupportedOperation:
        return file.read()
    content = file.read()
    file.seek(position)
    return content


def _can_be_path(value: bytes) -> bool:
    # Only the formats that are written as text have no zero byte.
    return bool(value) and b"\0" not in value and (not identify(value) or os.path.lexists(value))

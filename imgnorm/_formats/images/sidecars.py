"""The files beside an image that say more about it."""

from contextlib import suppress
from io import FileIO
from typing import BinaryIO


def read_sidecar(file: BinaryIO, suffix: str) -> bytes | None:
    """Return the content of the file whose name is that of ``file`` and then ``suffix``."""
    if isinstance(file, FileIO):
        with suppress(FileNotFoundError), FileIO(f"{file.name}{suffix}") as sidecar:
            return sidecar.read()
    return None

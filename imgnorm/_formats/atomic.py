"""Write a file completely or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that becomes ``path`` when the block ends without an error.

    Until then, and after any error or Ctrl-C, ``path`` is as it was. As with ``open``, a
    symbolic link is written through, a replaced file keeps its permissions, and a new
    one gets them from the umask.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file inside it.")
    if path.exists() and not path.is_file():
        # A pipe or a device has no contents to protect, and must not become a plain file.
        with path.open("wb") as stream:
            yield stream
        return

    target = Path(os.path.realpath(path))
    _check_writable(path, target)
    # Beside the target, since a rename is atomic only within one file system.
    temporary = target.with_name(f".imgnorm-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
        _flush_to_disk(temporary)
        temporary.replace(target)
    except OSError as error:  # A full disk names no file, and the temporary one means nothing.
        if error.errno is None:
            raise OSError(f"Cannot write {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _check_writable(path: Path, target: Path) -> None:
    """Fail with the caller's name for the file, not that of the temporary one."""
    folder = target.parent
    if not folder.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the folder {folder} does not exist. Create it first."
        )
    for place in (folder, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise PermissionError(
                f"Cannot write {path}: {place} is read-only. "
                "Change its permissions or choose another path."
            )


def _flush_to_disk(path: Path) -> None:
    """Keep a power cut from leaving the new name on an empty file."""
    # Opened afresh, because some writers close the file that they are given.
    with path.open("ab") as file:
        os.fsync(file.fileno())

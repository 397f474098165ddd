"""Files on disk, which are written completely or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from imgnorm._core.messages import Message


def local_path(path: str | os.PathLike[str]) -> Path:
    """``Path`` would garble a URL, and errors would then show its secrets."""
    if "://" in os.fspath(path):
        raise FileNotFoundError(Message(f"{path} is a URL. Use a copy on disk, by its path."))
    return Path(path)


def check_writable(path: Path) -> None:
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file inside it.")
    if not (path.exists() or folder.is_dir()):
        raise FileNotFoundError(f"Cannot write {path}: {folder} does not exist. Create it first.")
    # A rename would replace a read-only file.
    if not os.access(place := path if path.exists() else folder, os.W_OK):
        raise PermissionError(f"{place} is read-only. Make it writable, or choose another path.")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that becomes ``path`` when the block ends without an error.

    Until then, and after any error or Ctrl-C, ``path`` is as it was. As with ``open``, a
    symbolic link is written through, a replaced file keeps its permissions, and a new
    one gets them from the umask.
    """
    path = local_path(path)
    check_writable(path)
    if path.exists() and not path.is_file():
        # A pipe or a device has no contents to protect, and must not become a plain file.
        with path.open("wb") as stream:
            yield stream
        return

    target = Path(os.path.realpath(path))
    # Beside the target, since a rename is atomic only within one file system.
    temporary = target.with_name(f".imgnorm-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
        with temporary.open("ab") as file:  # Afresh, as some writers close what they are given.
            os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
        temporary.replace(target)
    except OSError as error:  # A full disk names no file, and the temporary one means nothing.
        if error.errno is None:
            raise OSError(f"Cannot write {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)

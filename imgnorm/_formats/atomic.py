"""Writing a file on disk completely or not at all."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from imgnorm._core.messages import Message

# A scheme has at least two characters. "C://data" is a path on a Windows drive.
_URL_SCHEME = re.compile(r"[\w+.-]{2}://")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return a ``Path``. Refuse a URL, which it would garble so that errors showed its secrets."""
    if _URL_SCHEME.search(os.fspath(path)):
        raise FileNotFoundError(Message(f"{path} is a URL. Use a copy on disk, by its path."))
    return Path(path)


def check_writable(path: Path) -> None:
    """Raise an error that names the cause if a file cannot be written at ``path``."""
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file inside it.")
    if not (path.exists() or folder.is_dir()):
        raise FileNotFoundError(f"Cannot write {path}: {folder} does not exist. Create it first.")

    # An existing file is asked itself, because a rename would replace even a read-only one.
    target = path if path.exists() else folder
    if not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only. Make it writable, or choose another path.")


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
    # The temporary file is beside the target, since a rename cannot cross file systems.
    temporary = target.with_name(f".imgnorm-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
        # Without this, a power cut could leave the new name on an empty file. The file is opened
        # again because some writers close what they are given.
        with temporary.open("ab") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        # The error names the temporary file, or for a full disk no file. Name the user's.
        if error.errno is None:
            raise OSError(f"Cannot write {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)

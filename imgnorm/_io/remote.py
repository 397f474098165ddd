"""Files at URLs, through fsspec."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from imgnorm._io.names import WILDCARD, is_hidden, without_query

# Up to this, one request beats many, and works with a server that cannot give parts of a file.
_WHOLE_BYTES = 32 << 20


def open_url(url: str) -> BinaryIO:
    with _file_system(url) as (system, path):
        file = system.open(path, "rb")
        if isinstance(file, io.BytesIO):  # The memory file system gives everyone the same one.
            return io.BytesIO(file.getvalue())
        if (getattr(file, "size", None) or 0) > _WHOLE_BYTES:
            return file
        with file:
            return io.BytesIO(file.read())


def is_file_at(url: str) -> bool:
    with _file_system(url) as (system, path):
        return system.isfile(path)


def list_url(url: str) -> list[str]:
    """Return the files that are not hidden, in a folder or a glob. A file gives itself."""
    with _file_system(url) as (system, path):
        if wildcard := WILDCARD.search(without_query(path)):
            root = path[: path.rfind("/", 0, wildcard.start()) + 1]
            found: list[str] = []
            for match, details in system.glob(path, detail=True).items():
                found += system.find(match) if details["type"] == "directory" else [match]
        else:
            root, found = path, system.find(path)
            if not found and not system.exists(path):
                raise FileNotFoundError(path)
        # A file system leaves the host and the credentials out of its paths.
        start, has_path, _ = url.rpartition(path)
        return [
            start + file if has_path else system.unstrip_protocol(file)
            for file in dict.fromkeys(found)
            if not is_hidden(file.removeprefix(root))
        ]


@contextmanager
def _file_system(url: str) -> Iterator[tuple[Any, str]]:
    """Each file system has errors of its own, which seldom name the file."""
    from fsspec.core import url_to_fs

    try:
        yield url_to_fs(url)
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such file, or no answer", url) from error
    except ImportError as error:
        raise ImportError(f"Cannot read {url}: {error}") from error
    except (MemoryError, Warning):
        raise
    except Exception as error:
        raise OSError(f"Cannot read {url}: {type(error).__name__}: {error}") from error

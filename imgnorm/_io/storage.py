# ruff: noqa: PTH116 (Path would respell the caller's names, and is slow by the million)
"""Opening a file by its name: on disk, at a URL, in an archive, or in memory."""

import errno
import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from imgnorm._core.messages import Cure, Message
from imgnorm._io import remote
from imgnorm._io.archives import Index, Tar, Zip
from imgnorm._io.decoders import SIGNATURE_BYTES, identify
from imgnorm._io.errors import Damaged, Refusal, naming_errors, read_error, read_whole
from imgnorm._io.names import MEMBER, extension_of, is_url, shown, with_query_closed, without_query

_MAX_OPEN_ARCHIVES = 8
_START_BYTES = 1 << 20
_DICOM_BYTES = 64 << 20  # Only its end shows that a file has no pixels.

File = str | os.PathLike[str] | bytes | BinaryIO | Mapping[str, object]


class Storage:
    """Keeps the last few archives open, for this process alone, and the index of every tar."""

    def __init__(self, encoded: dict[str, bytes] | None = None, max_bytes: float = 2**32) -> None:
        self.encoded = encoded or {}
        self.max_bytes = max_bytes  # For what is read in order to list it.
        self.has_stream = False  # Whether it has met a compressed tar.
        self._is_file: dict[str, bool] = {}  # A folder may be named like an archive.
        self._indexes: dict[tuple[str, object], Index] = {}
        self._start_afresh()

    def name_of(self, file: object, label: str) -> str:
        """The path of a file. An encoded image is kept, and goes by ``label``."""
        found = path_or_content(file)
        if isinstance(found, bytes):
            self.encoded[label] = found
            return label
        if found.startswith(("file://", "local://")):  # As a path, its links are followed.
            return remote.file_system(found)[1]
        return with_query_closed(found)

    @contextmanager
    def open(self, path: str, max_bytes: float) -> Iterator[BinaryIO]:
        """Open a file, and raise whatever goes wrong with it as an ``OSError`` that names it."""
        with self._open(path, max_bytes) as file, naming_errors(path):
            yield file

    def read_sidecar(self, path: str, max_bytes: float, suffix: str) -> bytes | None:
        """The content of the file that is named ``path`` and then ``suffix``, if there is one."""
        sidecar = path + suffix
        if path in self.encoded or not without_query(sidecar).endswith(suffix):
            return None  # A signature is for one file.
        try:
            with self.open(sidecar, max_bytes) as file:
                return read_whole(file, max_bytes).getvalue()
        except OSError as error:
            is_absent = error.errno in (errno.ENOENT, errno.ENAMETOOLONG)
            if is_absent and not os.path.islink(sidecar):  # noqa: PTH114
                return None
            cause = getattr(error, "reason", f"{error.strerror}.")
            is_denied = is_url(path) and isinstance(error, PermissionError)
            advice = " If there is none, end the URL with '?'." if is_denied else ""
            reason = Message(f"the {suffix} file beside it is unreadable: ", cause)
            raise read_error(path, reason, advice) from error

    def open_start(self, path: str) -> BinaryIO:
        """Open enough of a file to tell what it is."""
        if not (member := self.split(path)):
            return self._open(path, self.max_bytes)
        archive, name, size = self._find(*member)
        with naming_errors(path):
            start = archive.read(name, min(size, _START_BYTES))
            row = identify(start.getvalue()[:SIGNATURE_BYTES])
            if size <= _START_BYTES or row is None or row.name != "DICOM":
                return start
            _check_unpacked_size(size, self.max_bytes)
            return archive.read(name, min(size, _DICOM_BYTES))

    def split(self, path: str) -> tuple[str, str] | None:
        """The archive that a path leads into, and the rest of the path."""
        for match in MEMBER.finditer(path):
            start = path[: match.end()]
            if start not in self._is_file:
                is_file = remote.is_file_at if is_url(start) else os.path.isfile
                self._is_file[start] = is_file(start)
            if self._is_file[start]:
                return start, path[match.end() + 1 :].replace(os.sep, "/")
        return None

    def archive(self, path: str) -> Zip | Tar:
        if self._process != os.getpid():  # After a fork, open files share their positions.
            self._start_afresh()
        with self._lock:
            archive = self._open_archives.pop(path, None) or self._open_archive(path)
            self._open_archives[path] = archive
            if len(self._open_archives) > _MAX_OPEN_ARCHIVES:
                del self._open_archives[next(iter(self._open_archives))]
        return archive

    def place_in_stream(self, path: str) -> tuple[str, int] | None:
        """The archive and the offset of a file in a compressed tar."""
        with suppress(OSError):  # Reading the file will report it.
            if (member := self.split(path)) and extension_of(member[0]) != "zip":
                archive = self.archive(member[0])
                if archive.is_stream and (place := archive.index.get(member[1])):
                    return member[0], place[0]
        return None

    def fetch(self, paths: list[str], max_bytes: float) -> None:
        """Read now those files that are in a compressed tar, for ``open`` to give out."""
        with suppress(Exception):  # Opening the file will report it.
            places = {path: place for path in paths if (place := self.place_in_stream(path))}
            for path in sorted(places, key=places.__getitem__):
                self._fetched[path] = self._open(path, max_bytes)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._open_archives: dict[str, Zip | Tar] = {}
        self._fetched: dict[str, BinaryIO] = {}
        self._process = os.getpid()

    def _open(self, path: str, max_bytes: float) -> BinaryIO:
        if path in self.encoded:
            return io.BytesIO(self.encoded[path])
        if member := self.split(path):
            return self._fetched.pop(path, None) or self._unpack(path, member, max_bytes)
        # Unbuffered, which saves system calls.
        return remote.open_url(path, max_bytes) if is_url(path) else io.FileIO(path)

    def _unpack(self, path: str, member: tuple[str, str], max_bytes: float) -> BinaryIO:
        archive, name, size = self._find(*member)
        with naming_errors(path):
            _check_unpacked_size(size, max_bytes)
            content = archive.read(name, size)
            if len(content.getvalue()) < size:
                raise Damaged("the archive ends before it does")
        return content

    def _find(self, archive_path: str, name: str) -> tuple[Zip | Tar, str, int]:
        archive = self.archive(archive_path)
        if (place := archive.index.get(name)) is None:
            path = shown(f"{archive_path}/{name}")
            raise FileNotFoundError(errno.ENOENT, "No such file in the archive", path)
        return archive, name, place[1]

    def _open_archive(self, path: str) -> Zip | Tar:
        if is_url(path):
            file, version = remote.open_url(path, self.max_bytes), None
        else:
            file, status = io.BufferedReader(io.FileIO(path)), os.stat(path)
            version = (status.st_size, status.st_mtime_ns)
        with naming_errors(path):
            if extension_of(path) == "zip":
                return Zip(file)
            archive = Tar(file, self._indexes.setdefault((path, version), {}))
        self.has_stream |= archive.is_stream
        return archive


def _check_unpacked_size(size: int, max_bytes: float) -> None:
    if size > max_bytes:
        cause = f"it unpacks to {size:,} bytes, over the limit of {int(max_bytes):,}. "
        raise Refusal(Message(cause, "If you trust it, ", Cure("max_bytes", size), "."))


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

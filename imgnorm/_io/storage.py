"""Opening a file by its name, whether it is on disk, at a URL, in an archive or in memory."""

# Path would respell the caller's names, and is slow for millions of files.
# ruff: noqa: PTH111, PTH113, PTH114, PTH116

import errno
import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from imgnorm._core.messages import Cure, Message
from imgnorm._io import names, remote
from imgnorm._io.archives import Archive, Extent, Index, Tar, Zip
from imgnorm._io.decoders import SIGNATURE_BYTES, identify
from imgnorm._io.errors import (
    Damaged,
    ImageReadError,
    Refusal,
    naming_errors,
    read_error,
    read_whole,
)

# A dataset may have thousands of shards, and a process may open only so many files.
_MAX_OPEN_ARCHIVES = 8
# This much of an archive's member is unpacked to tell what it is. It holds any ordinary header.
_START_BYTES = 1 << 20
# A DICOM file needs more, because only its end shows that it has no pixels.
_DICOM_START_BYTES = 64 << 20

File = str | os.PathLike[str] | bytes | BinaryIO | Mapping[str, object]


class Storage:
    """Opens files by name, on any thread.

    It keeps the last few archives open, and remembers the index of every tar.

    Parameters
    ----------
    encoded : dict, default=None
        The content of the files that exist only in memory, by name.
    max_bytes : float, default=2**32
        The limit on what is read in order to list files.
    """

    def __init__(self, encoded: dict[str, bytes] | None = None, max_bytes: float = 2**32) -> None:
        self.encoded = encoded or {}
        self.max_bytes = max_bytes
        self.servers = remote.Servers()
        self.has_stream = False  # Whether it has opened a compressed tar.
        self.is_for_one_call = False  # If so, the user has no object with which to close it.
        self._is_archive_file: dict[str, bool] = {}
        self._tar_indexes: dict[tuple[str, object], Index] = {}
        self._reset_for_this_process()

    def name_of(self, file: object, label: str) -> str:
        """Return the name that opens ``file``. An encoded image is kept under ``label``."""
        found = path_or_content(file)
        if isinstance(found, bytes):
            self.encoded[label] = found
            return label
        if found.startswith(("file://", "local://")):
            # fsspec would not follow the links to folders, so this is read as an ordinary path.
            _, path = remote.file_system(found)
            return path
        return names.with_query_closed(found)

    @contextmanager
    def open(self, path: str, max_bytes: float) -> Iterator[BinaryIO]:
        """Open a file, and raise whatever goes wrong with it as an ``OSError`` that names it."""
        with self._open(path, max_bytes) as file, naming_errors(path):
            yield file

    def open_start(self, path: str) -> BinaryIO:
        """Open enough of a file to tell what it is, without unpacking all of a large member."""
        member = self.split(path)
        if member is None:
            return self._open(path, self.max_bytes)
        archive_path, name = member
        archive, extent = self._find_member(archive_path, name)
        with naming_errors(path):
            start = archive.read(name, min(extent.size, _START_BYTES))
            if extent.size <= _START_BYTES:
                return start
            image_format = identify(start.getvalue()[:SIGNATURE_BYTES])
            if image_format is None or image_format.name != "DICOM":
                return start
            _check_unpacked_size(extent.size, self.max_bytes)
            return archive.read(name, min(extent.size, _DICOM_START_BYTES))

    def read_sidecar(self, path: str, max_bytes: float, suffix: str) -> bytes | None:
        """Return the content of the file named ``path`` plus ``suffix``, or None if there is none.

        A sidecar can say which pixels are missing, so a failure to read it is an error. It is
        asked for with the URL's query. A URL that ends in "?" is declared to have no sidecars.
        """
        start, query = names.split_query(path)
        if path in self.encoded or query.endswith("?"):
            return None
        sidecar = start + suffix + query
        try:
            with self.open(sidecar, max_bytes) as file:
                return read_whole(file, max_bytes).getvalue()
        except OSError as error:
            is_absent = error.errno in (errno.ENOENT, errno.ENAMETOOLONG)
            # A dangling link shows that there should be a sidecar.
            if is_absent and not os.path.islink(sidecar):
                return None
            raise _sidecar_error(path, suffix, error) from error

    def split(self, path: str) -> tuple[str, str] | None:
        """Split the name of an archive's member into the archive and the rest, or return None."""
        for match in names.MEMBER.finditer(path):
            archive_path = path[: match.end()]
            if self._is_file(archive_path):
                name = path[match.end() + 1 :]
                return archive_path, name.replace(os.sep, "/")
        return None

    def archive(self, path: str) -> Archive:
        """Return the archive at ``path``, opening it unless it was used lately."""
        self._check_for_fork()
        with self._lock:
            # The dictionary is ordered from the least to the most recently used.
            archive = self._open_archives.pop(path, None)
            if archive is None:
                archive = self._open_archive(path)
            self._open_archives[path] = archive
            if len(self._open_archives) > _MAX_OPEN_ARCHIVES:
                # Another thread may be reading it. It closes itself once none refers to it.
                oldest = next(iter(self._open_archives))
                del self._open_archives[oldest]
        return archive

    def place_in_stream(self, path: str) -> tuple[str, int] | None:
        """Return the archive and the offset of a file in a compressed tar, or else None."""
        try:
            member = self.split(path)
            if member is None:
                return None
            archive_path, name = member
            if names.extension_of(archive_path) == "zip":
                return None
            archive = self.archive(archive_path)
        except OSError:  # Reading the file will report it.
            return None
        extent = archive.index.get(name)
        if extent is None or not archive.is_stream:
            return None
        return archive_path, extent.offset

    def fetch(self, paths: list[str], max_bytes: float) -> None:
        """Unpack the files that are in a compressed tar, in their stored order, for ``open``."""
        with suppress(Exception):  # Opening the file will report it.
            places = {}
            for path in paths:
                place = self.place_in_stream(path)
                if place is not None:
                    places[path] = place
            for path in sorted(places, key=places.__getitem__):
                self._fetched[path] = self._open(path, max_bytes)

    def close(self) -> None:
        """Close the open archives. A later read opens them again."""
        self._check_for_fork()
        with self._lock:
            for archive in self._open_archives.values():
                archive.close()
            self._open_archives.clear()
            self._fetched.clear()

    def __enter__(self) -> "Storage":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reset_for_this_process(self) -> None:
        """Start with no open archives, no fetched members and a lock that nobody holds."""
        self._lock = threading.Lock()
        self._open_archives: dict[str, Archive] = {}
        self._fetched: dict[str, BinaryIO] = {}
        self._process_id = os.getpid()

    def _check_for_fork(self) -> None:
        """Drop the archives that a parent process opened, as it shares their file positions."""
        if self._process_id != os.getpid():
            self._reset_for_this_process()

    def _is_file(self, archive_path: str) -> bool:
        """Return whether what is named like an archive is a file, and not a folder. Ask once."""
        if archive_path not in self._is_archive_file:
            if names.is_url(archive_path):
                self._is_archive_file[archive_path] = self.servers.is_file(archive_path)
            else:
                self._is_archive_file[archive_path] = os.path.isfile(archive_path)
        return self._is_archive_file[archive_path]

    def _open(self, path: str, max_bytes: float) -> BinaryIO:
        """Open a file wherever it is. Unlike ``open``, leave later errors to the caller."""
        if path in self.encoded:
            return io.BytesIO(self.encoded[path])
        member = self.split(path)
        if member is not None:
            return self._fetched.pop(path, None) or self._unpack(path, *member, max_bytes)
        if names.is_url(path):
            return self.servers.open(path, max_bytes)
        return io.FileIO(path)  # Decoders read in large pieces, so a buffer only adds system calls.

    def _unpack(self, path: str, archive_path: str, name: str, max_bytes: float) -> BinaryIO:
        """Unpack the member ``name`` of an archive into memory. Errors call it ``path``."""
        archive, extent = self._find_member(archive_path, name)
        with naming_errors(path):
            _check_unpacked_size(extent.size, max_bytes)
            content = archive.read(name, extent.size)
            if len(content.getvalue()) < extent.size:
                raise Damaged("the archive ends before this file does")
        return content

    def _find_member(self, archive_path: str, name: str) -> tuple[Archive, Extent]:
        """Return an open archive and where ``name`` is in it, or raise ``FileNotFoundError``."""
        archive = self.archive(archive_path)
        extent = archive.index.get(name)
        if extent is None:
            path = names.shown(f"{archive_path}/{name}")
            raise FileNotFoundError(errno.ENOENT, "No such file in the archive", path)
        return archive, extent

    def _open_archive(self, path: str) -> Archive:
        """Open a zip or a tar. A tar's index is reused unless the file has changed on disk."""
        if names.is_url(path):
            version = None
            file = self.servers.open(path, self.max_bytes)
        else:
            status = os.stat(path)
            version = (status.st_size, status.st_mtime_ns)
            file = io.BufferedReader(io.FileIO(path))

        try:
            with naming_errors(path):
                if names.extension_of(path) == "zip":
                    return Zip(file)
                tar = Tar(file, self._tar_indexes.get((path, version)))
        except BaseException:
            file.close()  # The traceback would keep it open.
            raise
        self._tar_indexes[path, version] = tar.index
        self.has_stream |= tar.is_stream
        return tar


def _sidecar_error(path: str, suffix: str, error: OSError) -> ImageReadError:
    """Return the error for an image whose sidecar may exist, but cannot be read."""
    cause = getattr(error, "reason", f"{error.strerror}.")
    reason = Message(f"the {suffix} file beside it is unreadable: ", cause)

    # Some servers deny access to files that do not exist, and a signature may be for one file only.
    _, query = names.split_query(path)
    is_denied = names.is_web_url(path) and isinstance(error, PermissionError)
    advice = ""
    if query or is_denied:
        advice = (
            " Such a file can hold a scene's position or mark its missing pixels. If there is one,"
            " download it with the image. If there is none, end the URL with '?', after any query."
        )
    return read_error(path, reason, advice)


def _check_unpacked_size(size: int, max_bytes: float) -> None:
    """Refuse a member of an archive that would unpack to more than ``max_bytes``."""
    if size > max_bytes:
        cause = f"it unpacks to {size:,} bytes, over the limit of {int(max_bytes):,}. "
        raise Refusal(Message(cause, "If you trust it, ", Cure("max_bytes", size), "."))


def is_file(value: object) -> bool:
    """Return whether a value is a path or an encoded image."""
    if isinstance(value, str | bytes | os.PathLike):
        return True
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}  # An image of Hugging Face's datasets.
    is_file_object = hasattr(value, "read") and hasattr(value, "seek")
    return is_file_object and not hasattr(value, "encoding")  # A text file has an encoding.


def path_or_content(file: Any) -> str | bytes:
    """Return a path as a string, or an encoded image as bytes."""
    if isinstance(file, Mapping) and is_file(file):
        if file["bytes"] is None:
            return path_or_content(file["path"])
        return bytes(file["bytes"])
    if isinstance(file, bytes) and not _can_be_path(file):
        return file
    if isinstance(file, str | bytes | os.PathLike):
        path = str(os.fsdecode(file))  # NumPy's strings are a subclass of str.
        return os.path.expanduser(path)
    if not is_file(file):
        raise TypeError(
            "Expected a folder, a glob, a path, an encoded image or an iterable of those; "
            f"got {type(file).__name__}."
        )
    return _read_from_start(file)


def _read_from_start(file: BinaryIO) -> bytes:
    """Return all of an open file, and leave its position as it was.

    The caller may have just written it, or an earlier call may have read it.
    """
    try:
        position = file.tell()
        file.seek(0)
    except io.UnsupportedOperation:  # A pipe or a response can only be read from where it is.
        return file.read()
    content = file.read()
    file.seek(position)
    return content


def _can_be_path(value: bytes) -> bool:
    """Return whether bytes are a path, such as ``os.fsencode`` gives, and not an encoded image."""
    if not value or b"\0" in value:
        return False
    # The formats that are written as text have no zero byte either.
    return identify(value) is None or os.path.lexists(value)

"""The members of zip and tar archives, read in place."""

import posixpath
import tarfile
import threading
import weakref
import zipfile
from typing import BinaryIO

from imgnorm._io.errors import BadFile, Damaged, Refusal

# Each file's offset and size in a tar, once decompressed. A link to nothing has None.
TarIndex = dict[str, tuple[int, int] | None]


class Archive:
    """An open archive, which any thread may read. It closes its file when it is collected."""

    is_stream = False  # Whether going back means decompressing again from the start.

    def __init__(self, file: BinaryIO) -> None:
        weakref.finalize(self, file.close)

    def names(self) -> list[str]:
        """Those of the files, in their stored order."""
        raise NotImplementedError

    def place(self, name: str) -> tuple[int, int] | None:
        """The offset and the unpacked size of a file, if there is one of that name."""
        raise NotImplementedError

    def read(self, name: str, nbytes: int) -> bytes:
        """The first bytes of a file, which has at least so many."""
        raise NotImplementedError


class Zip(Archive):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._zip = zipfile.ZipFile(file)
        self._members = {
            _plain(member.filename): member
            for member in self._zip.infolist()
            if not member.filename.endswith(("/", "\\"))
        }

    def names(self) -> list[str]:
        return list(self._members)

    def place(self, name: str) -> tuple[int, int] | None:
        member = self._members.get(name)
        return None if member is None else (member.header_offset, member.file_size)

    def read(self, name: str, nbytes: int) -> bytes:
        try:
            file = self._zip.open(self._members[name])
        except RuntimeError as error:  # It has a password, or a rare kind of compression.
            reason = "it is encrypted" if "password" in str(error) else str(error).lower()
            raise Refusal(f"{reason}. Unpack the archive first.") from None
        with file:
            return file.read(nbytes)


class Tar(Archive):
    """``index`` is filled if it is empty, which takes a pass over the whole archive."""

    def __init__(self, file: BinaryIO, index: TarIndex) -> None:
        super().__init__(file)
        try:
            self._tar = tarfile.open(fileobj=file)  # noqa: SIM115 (the finaliser closes the file)
        except tarfile.ReadError:
            raise BadFile("it does not start as a zip or tar archive does.") from None
        self._content, self._lock = self._tar.fileobj, threading.Lock()
        self.is_stream = self._content is not file
        self._index = index
        if not index:
            index.update(self._scan())

    def names(self) -> list[str]:
        return list(self._index)

    def place(self, name: str) -> tuple[int, int] | None:
        return self._index.get(name)

    def read(self, name: str, nbytes: int) -> bytes:
        place = self._index[name]
        assert place is not None
        with self._lock:
            self._content.seek(place[0])
            return self._content.read(nbytes)

    def _scan(self) -> TarIndex:
        index: TarIndex = {}
        links = {}
        while (member := self._tar.next()) is not None:
            vars(self._tar)["members"].clear()  # Or it would keep every header.
            name = _plain(member.name)
            if member.issparse():
                raise Refusal(f"{name} is stored as a sparse file. Unpack the archive first.")
            if member.isfile():
                index[name] = (member.offset_data, member.size)
            elif member.islnk():
                index[name] = index.get(_plain(member.linkname))
            elif member.issym():
                target = posixpath.join(posixpath.dirname(name), member.linkname)
                links[name] = posixpath.normpath(target)
        # tarfile takes a header that is cut short or garbled for the end.
        self._content.seek(self._tar.offset)
        if self._content.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise Damaged("the tar has no end marker")
        while self.is_stream and self._content.read(1 << 20):  # The checksum comes last.
            pass
        return index | {name: index.get(target) for name, target in links.items()}


def _plain(name: str) -> str:
    """The name that a member would have once unpacked."""
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))

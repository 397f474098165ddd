"""The members of zip and tar archives, read in place, by any thread."""

import copy
import io
import posixpath
import struct
import tarfile
import threading
import weakref
import zipfile
import zlib
from typing import IO, BinaryIO, cast

from imgnorm._io.errors import BadFile, Damaged, Refusal, read_at_most

# Each file's offset and unpacked size, in their stored order. A link to nothing has None.
Index = dict[str, tuple[int, int] | None]

_MAX_NAME_LENGTH = 4096  # That of a path on Linux.
_MAX_HEADER_BYTES = 1 << 20


class Zip:
    is_stream = False  # Whether going back means decompressing again from the start.

    def __init__(self, file: BinaryIO) -> None:
        weakref.finalize(self, file.close)
        self._zip = zipfile.ZipFile(file)
        files = (each for each in self._zip.infolist() if not each.filename.endswith(("/", "\\")))
        self._members = {_plain(member.filename): member for member in files}
        self.index: Index = {
            name: (member.header_offset, member.file_size) for name, member in self._members.items()
        }

    def read(self, name: str, nbytes: int) -> io.BytesIO:
        """The first bytes of a file. If that is all of it, its checksum is checked."""
        member = self._members[name]
        try:
            file = self._open(member)
        except RuntimeError as error:  # It has a password, or a rare kind of compression.
            reason = "it is encrypted" if "password" in str(error) else str(error).lower()
            raise Refusal(f"{reason}. Unpack the archive first.") from None
        with file:
            content = read_at_most(file, nbytes)
        is_unchecked = nbytes == member.file_size and not isinstance(file, zipfile.ZipExtFile)
        if is_unchecked and zlib.crc32(content.getvalue()) != member.CRC:
            raise Damaged("its checksum is wrong")
        return content

    def _open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        """zipfile unpacks bzip2 and LZMA without a limit, however little is asked for."""
        if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            return self._zip.open(member)
        import bz2
        import lzma

        stored = copy.copy(member)
        stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
        del stored.CRC
        packed = self._zip.open(stored)
        if member.compress_type == zipfile.ZIP_BZIP2:
            return bz2.BZ2File(packed)
        bits, window = struct.unpack("<4xBI", packed.read(9))  # See the zip specification, 5.8.8.
        settings = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": window}
        filters = [{"id": lzma.FILTER_LZMA1, **settings}]
        return lzma.LZMAFile(packed, format=lzma.FORMAT_RAW, filters=filters)


class _TarMember(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. Left alone, it reads a name of any length."""
        is_header = self.type in (b"L", b"K", b"x", b"g", b"X")  # GNU's long names, and pax.
        if is_header and self.offset + self.size - tar.offset > _MAX_HEADER_BYTES:
            raise Damaged(f"a member's name or header takes {self.size:,} bytes")
        member = super()._proc_member(tar)  # type: ignore[misc]
        if max(len(member.name), len(member.linkname)) > _MAX_NAME_LENGTH:
            raise Damaged(f"a member's name has over {_MAX_NAME_LENGTH:,} characters")
        return member


class Tar:
    """``index`` is filled if it is empty, which takes a pass over the whole archive."""

    def __init__(self, file: BinaryIO, index: Index) -> None:
        weakref.finalize(self, file.close)
        try:
            self._tar = tarfile.open(fileobj=file, tarinfo=_TarMember)  # noqa: SIM115
        except tarfile.ReadError:
            raise BadFile("it does not start as a zip or tar archive does.") from None
        self._content, self._lock = self._tar.fileobj, threading.Lock()
        self.is_stream = self._content is not file
        self.index = index
        if not index:
            index.update(self._scan())

    def read(self, name: str, nbytes: int) -> io.BytesIO:
        place = self.index[name]
        assert place is not None
        with self._lock:
            self._content.seek(place[0])
            return read_at_most(cast("BinaryIO", self._content), nbytes)

    def _scan(self) -> Index:
        index: Index = {}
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

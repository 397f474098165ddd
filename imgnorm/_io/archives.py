"""Reading the members of zip and tar archives in place, from any thread.

Bounding the memory that an archive can take needs a few undocumented parts of ``zipfile`` and
``tarfile``. ``tests/io/test_archive_libraries.py`` fails if any of them changes.
"""

import copy
import io
import posixpath
import struct
import tarfile
import threading
import weakref
import zipfile
import zlib
from typing import IO, BinaryIO, NamedTuple, cast

from imgnorm._io.errors import READ_STEP_BYTES, BadFile, Damaged, Refusal, read_at_most

# The longest path on Linux. No archive of real files has a longer name.
_MAX_NAME_LENGTH = 4096
# Far more than a name and its attributes need, and little enough to hold in memory.
_MAX_HEADER_BYTES = 1 << 20

# These entries of a tar are not files. They hold the long name or the attributes of the next one.
_EXTENDED_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


class Extent(NamedTuple):
    """Where a member starts in its archive, and its size once it is unpacked."""

    offset: int
    size: int


# An archive's files by name, in their stored order. A link to a missing file has None.
Index = dict[str, Extent | None]


class Archive:
    """An open archive. It closes its file when it is told to, or is no longer referenced."""

    index: Index
    # Whether it is compressed as a whole, so that going back means decompressing from the start.
    is_stream = False

    def __init__(self, file: BinaryIO) -> None:
        self.close = weakref.finalize(self, file.close)

    def read(self, name: str, nbytes: int) -> io.BytesIO:
        """Return the first ``nbytes`` of a member."""
        raise NotImplementedError


class Zip(Archive):
    """A zip archive. The checksum of a member is checked whenever all of it is read."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._zip = zipfile.ZipFile(file)
        self._members: dict[str, zipfile.ZipInfo] = {}
        self.index = {}
        for member in self._zip.infolist():
            is_folder = member.filename.endswith(("/", "\\"))
            if not is_folder:
                name = _unpacked_name(member.filename)
                self._members[name] = member
                self.index[name] = Extent(member.header_offset, member.file_size)

    def read(self, name: str, nbytes: int) -> io.BytesIO:
        member = self._members[name]
        try:
            file = self._open_member(member)
        except RuntimeError as error:  # It has a password, or a rare kind of compression.
            reason = str(error).lower()
            if "password" in reason:
                reason = "it is encrypted"
            raise Refusal(f"{reason}. Unpack the archive first.") from None
        with file:
            content = read_at_most(file, nbytes)

        # zipfile checks only the members that it decompresses itself.
        needs_check = nbytes == member.file_size and not isinstance(file, zipfile.ZipExtFile)
        if needs_check and zlib.crc32(content.getvalue()) != member.CRC:
            raise Damaged("its checksum is wrong")
        return content

    def _open_member(self, member: zipfile.ZipInfo) -> IO[bytes]:
        """Open a member so that it is decompressed only as far as it is read.

        zipfile does that for Deflate. With bzip2 and LZMA it can unpack gigabytes to return one
        byte, so those are decompressed by their own modules.
        """
        if member.compress_type == zipfile.ZIP_BZIP2:
            import bz2  # Python can be built without bz2 and lzma.

            return bz2.BZ2File(self._open_compressed_bytes(member))
        if member.compress_type == zipfile.ZIP_LZMA:
            return _open_lzma(self._open_compressed_bytes(member))
        return self._zip.open(member)

    def _open_compressed_bytes(self, member: zipfile.ZipInfo) -> IO[bytes]:
        """Open a member without decompressing it, by telling zipfile that it is not compressed."""
        stored = copy.copy(member)
        stored.compress_type = zipfile.ZIP_STORED
        stored.file_size = member.compress_size
        del stored.CRC  # It is that of the unpacked bytes. Without one, zipfile checks nothing.
        return self._zip.open(stored)


def _open_lzma(compressed: IO[bytes]) -> IO[bytes]:
    """Return a file that decompresses the bytes of a zip's LZMA member.

    They start with a header that section 5.8.8 of the zip specification describes: four bytes of
    version and length, one that packs three settings, and the size of the dictionary.
    """
    import lzma

    settings, dictionary_size = struct.unpack("<4xBI", compressed.read(9))
    lzma_filter = {
        "id": lzma.FILTER_LZMA1,
        "dict_size": dictionary_size,
        # settings = (pb * 5 + lp) * 9 + lc
        "lc": settings % 9,
        "lp": settings // 9 % 5,
        "pb": settings // 45,
    }
    return lzma.LZMAFile(compressed, format=lzma.FORMAT_RAW, filters=[lzma_filter])


class _BoundedTarInfo(tarfile.TarInfo):
    """A tar header that refuses huge names, which tarfile would read into memory whole."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """Check sizes around tarfile's hook for subclasses, which reads what follows a header."""
        if self.type in _EXTENDED_HEADERS:
            # Several headers may describe one member. tar.offset is where the first one starts.
            header_bytes = self.offset + self.size - tar.offset
            if header_bytes > _MAX_HEADER_BYTES:
                raise Damaged(f"a member's name or header takes {self.size:,} bytes")
        member = super()._proc_member(tar)  # type: ignore[misc]
        if max(len(member.name), len(member.linkname)) > _MAX_NAME_LENGTH:
            raise Damaged(f"a member's name has over {_MAX_NAME_LENGTH:,} characters")
        return member


class Tar(Archive):
    """A tar archive, which may be compressed.

    Building its index takes a pass over the whole archive, so pass ``index`` if it is known.
    """

    def __init__(self, file: BinaryIO, index: Index | None = None) -> None:
        super().__init__(file)
        try:
            self._tar = tarfile.open(fileobj=file, tarinfo=_BoundedTarInfo)  # noqa: SIM115
        except tarfile.ReadError:
            raise BadFile("it does not start as a zip or tar archive does.") from None
        # This is the file itself, or a wrapper that decompresses it.
        self._content = cast("BinaryIO", self._tar.fileobj)
        self._lock = threading.Lock()
        self.is_stream = self._content is not file
        if index is None:
            index = self._build_index()
            self._check_end()
        self.index = index

    def read(self, name: str, nbytes: int) -> io.BytesIO:
        extent = self.index[name]
        assert extent is not None
        with self._lock:
            self._content.seek(extent.offset)
            return read_at_most(self._content, nbytes)

    def _build_index(self) -> Index:
        """Read every header, and return where each file is. A link gets its target's extent."""
        index: Index = {}
        symbolic_links = {}
        for member in iter(self._tar.next, None):
            # tarfile would keep every header, and there can be millions.
            self._tar.members.clear()  # type: ignore[attr-defined]
            name = _unpacked_name(member.name)
            if member.issparse():
                raise Refusal(f"{name} is stored as a sparse file. Unpack the archive first.")
            if member.isfile():
                index[name] = Extent(member.offset_data, member.size)
            elif member.islnk():
                index[name] = index.get(_unpacked_name(member.linkname))
            elif member.issym():
                target = posixpath.join(posixpath.dirname(name), member.linkname)
                symbolic_links[name] = posixpath.normpath(target)

        # Unlike a hard link, a symbolic link may come before its target.
        linked = {name: index.get(target) for name, target in symbolic_links.items()}
        return index | linked

    def _check_end(self) -> None:
        """Raise unless the last member is followed by the end marker, and any checksum is right."""
        # tarfile takes a header that is cut short or garbled for the end of the archive.
        self._content.seek(self._tar.offset)
        if self._content.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise Damaged("the tar has no end marker")
        # A decompressor checks the checksum only when it reaches the end.
        if self.is_stream:
            while self._content.read(READ_STEP_BYTES):
                pass


def _unpacked_name(stored_name: str) -> str:
    """Return the relative path that a member would have once unpacked, with forward slashes."""
    parts = stored_name.replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))

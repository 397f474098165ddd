"""The undocumented behaviour of zipfile and tarfile that ``_io/archives.py`` relies on.

If one of these fails on a new Python, change ``archives.py`` to suit.
"""

import bz2
import copy
import gzip
import io
import tarfile
import zipfile

import pytest

LONG_NAME = "long" * 50


def tar_bytes(tar_format=tarfile.GNU_FORMAT):
    """Return a tar of two files. The second has a name that needs an extended header."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as tar:
        for name in ("short", LONG_NAME):
            member = tarfile.TarInfo(name)
            member.size = 4
            tar.addfile(member, io.BytesIO(b"data"))
    return file.getvalue()


def test_zipfile_gives_the_compressed_bytes_of_a_member_that_is_said_to_be_stored():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", b"data" * 100)
    with zipfile.ZipFile(file) as archive:
        member = copy.copy(archive.getinfo("a"))
        member.compress_type = zipfile.ZIP_STORED
        member.file_size = member.compress_size
        del member.CRC
        with archive.open(member) as compressed:
            assert isinstance(compressed, zipfile.ZipExtFile)
            assert bz2.decompress(compressed.read()) == b"data" * 100


@pytest.mark.parametrize(
    ("tar_format", "header_type"),
    [(tarfile.GNU_FORMAT, tarfile.GNUTYPE_LONGNAME), (tarfile.PAX_FORMAT, tarfile.XHDTYPE)],
)
def test_tarfile_calls_its_hook_before_it_reads_a_long_name(tar_format, header_type):
    calls = []

    class Header(tarfile.TarInfo):
        def _proc_member(self, tar):
            calls.append((self.type, self.offset, tar.offset, tar.fileobj.tell()))
            return super()._proc_member(tar)

    with tarfile.open(fileobj=io.BytesIO(tar_bytes(tar_format)), tarinfo=Header) as tar:
        assert tar.getnames() == ["short", LONG_NAME]
    # Each header and each content takes one block of 512 bytes.
    assert calls == [
        (tarfile.REGTYPE, 0, 0, 512),
        (header_type, 1024, 1024, 1536),
        (tarfile.REGTYPE, 2048, 1024, 2560),
    ]


def test_a_tarfile_exposes_its_decompressed_content():
    plain = io.BytesIO(tar_bytes())
    with tarfile.open(fileobj=plain) as tar:
        assert tar.fileobj is plain
    with tarfile.open(fileobj=io.BytesIO(gzip.compress(plain.getvalue()))) as tar:
        tar.fileobj.seek(tar.getmember(LONG_NAME).offset_data)
        assert tar.fileobj.read(4) == b"data"


def test_a_tarfile_can_forget_its_members_and_ends_at_the_end_marker():
    names = []
    with tarfile.open(fileobj=io.BytesIO(tar_bytes())) as tar:
        for member in iter(tar.next, None):
            assert tar.members == [member]
            tar.members.clear()
            names.append(member.name)
        assert names == ["short", LONG_NAME]
        assert tar.offset == 6 * tarfile.BLOCKSIZE

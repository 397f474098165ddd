import os
import stat

import pytest

from imgnorm._formats.atomic import atomic_write, local_path

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def existing(tmp_path):
    path = tmp_path / "norm.json"
    path.write_bytes(b"old")
    return path


def test_readers_never_see_half_a_file(existing):
    with atomic_write(str(existing)) as file:
        file.write(b"new")
        file.flush()
        assert existing.read_bytes() == b"old"
    assert existing.read_bytes() == b"new"
    assert list(existing.parent.iterdir()) == [existing]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["norm.json", "other.json"])
def test_failure_leaves_the_folder_as_it_was(existing, name, error):
    with pytest.raises(error), atomic_write(existing.with_name(name)) as file:
        file.write(b"new")
        raise error
    assert existing.read_bytes() == b"old"
    assert list(existing.parent.iterdir()) == [existing]


def test_writer_may_close_the_file(existing):
    with atomic_write(existing) as file, file:
        file.write(b"new")
    assert existing.read_bytes() == b"new"


@posix_only
def test_longest_name_leaves_room_for_the_temporary_one(tmp_path):
    with atomic_write(tmp_path / ("x" * 255)) as file:
        file.write(b"new")
    assert (tmp_path / ("x" * 255)).read_bytes() == b"new"


@posix_only
def test_new_file_is_as_readable_as_any_other(existing):
    with atomic_write(existing.with_name("new")):
        pass
    assert existing.with_name("new").stat().st_mode == existing.stat().st_mode


@posix_only
def test_replaced_file_keeps_its_permissions(existing):
    existing.chmod(0o640)
    with atomic_write(existing):
        pass
    assert stat.S_IMODE(existing.stat().st_mode) == 0o640


def test_read_only_file_is_not_replaced(existing):
    existing.chmod(0o444)
    if os.access(existing, os.W_OK):
        pytest.skip("this user may write to any file")
    with pytest.raises(PermissionError, match="norm.json is read-only"), atomic_write(existing):
        pass


@posix_only
def test_symbolic_link_is_written_through(existing):
    link = existing.with_name("link")
    link.symlink_to(existing)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert existing.read_bytes() == b"new"


@posix_only
def test_pipe_stays_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with atomic_write(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_missing_folder_is_named(tmp_path):
    path = tmp_path / "results" / "norm.json"
    with pytest.raises(FileNotFoundError, match="results does not exist"), atomic_write(path):
        pass


def test_folder_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="it is a folder"), atomic_write(tmp_path):
        pass


def test_a_drive_with_two_slashes_is_no_url():
    assert local_path("C://dir//n.json").name == "n.json"
    with pytest.raises(FileNotFoundError, match="s3://bucket/n.json is a URL"):
        local_path("s3://key:secret@bucket/n.json")


def test_doubled_slashes_are_written_through(existing):
    with atomic_write(existing.as_posix().replace("/", "//").removeprefix("/")) as file:
        file.write(b"new")
    assert existing.read_bytes() == b"new"

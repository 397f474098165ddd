"""Archives are closed without waiting for a garbage collection."""

import gc
import io
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from imgnorm import GroupedNormalizer, ImageFiles, ZNormalizer, read_image
from imgnorm._io import storage
from tests.io.datasets import blob, photo, write_archive


@pytest.fixture
def X(rng):
    return np.stack([photo(rng) for _ in range(3)])


@pytest.fixture(params=["zip", "tar"])
def archive(request, tmp_path, X):
    contents = {f"site{number % 2}/{number}.png": X[number] for number in range(3)}
    return write_archive(tmp_path / f"a.{request.param}", contents)


@pytest.fixture(autouse=True)
def open_files(monkeypatch):
    """Return a function that counts the open archives, with the garbage collector turned off."""
    opened = []
    buffered_reader = io.BufferedReader

    def recording_reader(raw, *args):
        opened.append(raw)
        return buffered_reader(raw, *args)

    def count():
        assert opened, "Archives are no longer opened through io.BufferedReader."
        return sum(not raw.closed for raw in opened)

    monkeypatch.setattr(storage, "io", SimpleNamespace(**vars(io)))
    monkeypatch.setattr(storage.io, "BufferedReader", recording_reader)
    gc.disable()
    yield count
    gc.enable()


CALLS = {
    "fit": lambda source: ZNormalizer().fit(source),
    "partial_fit": lambda source: ZNormalizer().partial_fit(source),
    "fit_transform": lambda source: ZNormalizer().fit_transform(source),
    "groups": lambda source: GroupedNormalizer(ZNormalizer(), by="folder").fit_transform(source),
    "list": lambda source: ZNormalizer().fit([source / "site0/0.png", source / "site1/1.png"]),
    "generator": lambda source: ZNormalizer().fit(iter([source / "site1/1.png"])),
    "read_image": lambda source: read_image(source / "site1/1.png"),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_closes_the_archive_that_it_opens(archive, open_files, call):
    result = CALLS[call](archive)
    assert result is not None and open_files() == 0
    archive.unlink()


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_fails_closes_its_archive(archive, X, open_files, call):
    write_archive(archive, {"site0/0.png": X[0], "site1/1.png": b"damaged"})
    with pytest.raises(OSError, match="1.png") as caught:
        CALLS[call](archive)
    assert caught.traceback and open_files() == 0  # The traceback still holds every frame.


def test_a_fit_closes_an_archive_of_masks(archive, rng, open_files):
    names = ["site0/0.png", "site1/1.png", "site0/2.png"]
    masks = write_archive(archive.with_stem("masks"), dict.fromkeys(names, blob(rng)))
    paths = [archive / name for name in names]
    for source in (archive, paths, iter(paths)):
        ZNormalizer().fit(source, mask=masks)
        assert open_files() == 0


def test_a_fit_leaves_open_what_the_user_opened(archive, open_files):
    with ImageFiles(archive) as files:
        ZNormalizer().fit(files)
        assert open_files() == 1


def test_a_with_block_closes_the_archive(archive, X, open_files):
    with ImageFiles(archive) as files:
        assert_array_equal(files[0], X[0])
        assert open_files() == 1
    assert open_files() == 0
    archive.unlink()


def test_a_closed_sequence_opens_its_archive_again(archive, X, open_files):
    files = ImageFiles(archive)
    part = files[1:]
    files.close()
    files.close()
    assert open_files() == 0
    assert_array_equal(list(part), X[[2, 1]])
    files.close()
    assert open_files() == 0


def test_a_sequence_that_is_dropped_closes_its_archive(archive, X, open_files):
    assert_array_equal(ImageFiles(archive)[0], X[0])
    assert_array_equal(read_image(archive / "site0/0.png"), X[0])
    assert open_files() == 0


def test_a_search_that_fails_closes_its_archive(archive, open_files):
    with pytest.raises(FileNotFoundError) as caught:
        ImageFiles(archive / "typo")
    assert caught.traceback and open_files() == 0  # The traceback still holds every frame.


def test_a_damaged_archive_is_closed(archive, open_files):
    archive.write_bytes(archive.read_bytes()[:700])
    with pytest.raises(OSError, match="damaged") as caught:
        read_image(archive / "site0/0.png")
    assert caught.traceback and open_files() == 0

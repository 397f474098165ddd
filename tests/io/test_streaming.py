"""Decoding on threads and in pieces: order, bounds, and failure part of the way through."""

import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from imgnorm._io import (
    ImageFiles,
    ImagePieces,
    ImageReadError,
    SkippedFile,
    decode_files,
    read_image,
    streaming,
)
from imgnorm._io.ordered_map import ordered_map
from tests.io.samples import assert_same, nodata_tag, noise, write_flat

PIECE_BYTES = 6000


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(streaming, "LARGE_BYTES", 4 * PIECE_BYTES)
    monkeypatch.setattr(streaming, "PIECE_BYTES", PIECE_BYTES)


def open_pieces(files, n_threads=2):
    [(_, image, _)] = decode_files(files, n_threads, piecewise=True)
    assert isinstance(image, ImagePieces)
    return image


def pixels_of(image):
    return (piece.pixels for piece in image.decoded(lambda action: action()))


def sorted_pixels(images):
    """Return the pixels as rows, with -1 where masked, in an order that ignores position."""
    rows = [np.ma.filled(image.astype(float), -1).reshape(len(image), -1).T for image in images]
    rows = np.concatenate(rows)
    return rows[np.lexsort(rows.T)]


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "imgnorm-decode"]


@pytest.mark.parametrize("n_threads", [1, 3])
def test_every_path_gets_one_entry_in_order(tmp_path, n_threads):
    paths = [str(write_flat(tmp_path / f"{value:02}.png", value)) for value in range(60)]
    Path(paths[7]).write_bytes(b"")
    files = ImageFiles(tmp_path, on_error="skip")
    with pytest.warns(UserWarning, match="07.png") as caught:
        entries = list(decode_files(files, n_threads, piecewise=True))
    assert caught[0].filename == __file__
    assert [path for path, *_ in entries] == paths
    assert [None if image is None else image.item(0) for _, image, _ in entries] == [
        None if value == 7 else value for value in range(60)
    ]
    assert files.skipped == [paths[7]]


def test_first_bad_file_is_reported_and_the_threads_end(tmp_path):
    for index in range(30):
        (tmp_path / f"{index:02}.png").touch()
    with pytest.raises(ImageReadError, match="00.png"):
        list(decode_files(ImageFiles(tmp_path), 3, piecewise=False))
    assert not workers()


def test_many_files_with_one_fault_give_one_warning(tmp_path):
    for name in "abc":
        frames = [Image.fromarray(frame) for frame in noise(2, 5, 7)]
        frames[0].save(tmp_path / f"{name}.gif", save_all=True, append_images=frames[1:])
    with pytest.warns(UserWarning, match="a.gif is animated") as caught:
        list(decode_files(ImageFiles(tmp_path), 2, piecewise=True))
    assert len(caught) == 1


@pytest.mark.parametrize(("nbytes", "most_ahead"), [(0, 32), (40, 4), (1000, 2)])
def test_work_ahead_is_bounded_and_stops_on_close(nbytes, most_ahead):
    allocated = []

    def allocate(item, reserve):
        reserve(nbytes)
        allocated.append(item)
        return item

    results = ordered_map(allocate, range(10**6), n_threads=4, budget=100)
    for index in range(200):
        assert next(results) == index
        assert len(allocated) <= index + 1 + most_ahead
    results.close()
    assert len(allocated) <= 200 + most_ahead
    assert not workers()


def test_an_abandoned_map_does_not_keep_python_from_exiting():
    code = (
        "from imgnorm._io.ordered_map import ordered_map;"
        "results = ordered_map(lambda item, reserve: reserve(9), range(99), 2, budget=1);"
        "next(results)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60, check=False).returncode == 0


@pytest.mark.parametrize(
    "storage",
    [
        {"rowsperstrip": 1000, "byteorder": ">"},
        {"rowsperstrip": 3, "compression": "zlib"},
        {"rowsperstrip": 1000, "compression": "zlib"},
        {"tile": (16, 16), "compression": "lzw"},
    ],
)
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("options", [{"alpha": "keep"}, {"alpha": "mask", "mode": "L"}])
def test_tiff_pieces_cover_each_pixel_once(tmp_path, small_pieces, options, planar, storage):
    path, bands = tmp_path / "a.tif", noise(4, 70, 90, dtype=np.uint16) % 50
    stored = bands if planar == "separate" else bands.transpose(1, 2, 0)
    tags = nodata_tag("7")
    tifffile.imwrite(
        path, stored, photometric="rgb", planarconfig=planar, extratags=tags, **storage
    )
    whole, image = read_image(path, **options), open_pieces(ImageFiles(path, **options))
    assert (image.shape, image.dtype) == (whole.shape, whole.dtype)
    assert max(piece.nbytes for piece in pixels_of(image)) < 2 * PIECE_BYTES
    assert_same(sorted_pixels(pixels_of(image)), sorted_pixels([whole]))


@pytest.mark.parametrize("order", "CF")
def test_npy_pieces_cover_each_pixel_once(tmp_path, small_pieces, order):
    bands = noise(3, 70, 90, dtype=np.uint16)
    np.save(tmp_path / "a.npy", bands.astype(">u2", order=order))
    image = open_pieces(ImageFiles(tmp_path))
    assert all(piece.dtype.isnative and piece.nbytes <= PIECE_BYTES for piece in pixels_of(image))
    assert_same(sorted_pixels(pixels_of(image)), sorted_pixels([bands]))


def test_max_bytes_bounds_only_what_must_be_decoded_whole(tmp_path):
    path, grey = tmp_path / "a.tif", noise(64, 64)
    tifffile.imwrite(path, grey, tile=(16, 16))
    files = ImageFiles(path, max_bytes=1000)
    assert sum(piece.sum() for piece in pixels_of(open_pieces(files))) == grey.sum()
    with pytest.raises(ImageReadError, match="max_bytes"):
        list(decode_files(files, 1, piecewise=False))
    tifffile.imwrite(path, grey, rowsperstrip=64, compression="zlib")
    with pytest.raises(ImageReadError, match="max_bytes"):
        open_pieces(files)


def test_pieces_never_hold_the_whole_image(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_BYTES", 1 << 20)
    tifffile.imwrite(tmp_path / "a.tif", shape=(10_000, 10_000), dtype="u1")
    tracemalloc.start()
    try:
        assert sum(piece.size for piece in pixels_of(open_pieces(ImageFiles(tmp_path)))) == 10**8
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20


def test_damage_found_part_of_the_way_through(tmp_path, small_pieces):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, noise(200, 200), tile=(16, 16), compression="zlib")
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ImageReadError, match="a.tif.*truncated"):
        list(pixels_of(open_pieces(ImageFiles(path))))

    files = ImageFiles(path, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped .*a.tif"), pytest.raises(SkippedFile):
        list(pixels_of(open_pieces(files)))
    assert files.skipped == [str(path)]
    assert not workers()

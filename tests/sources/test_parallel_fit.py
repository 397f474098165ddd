"""Fitting files on several threads, each of which measures consecutive files."""

import _thread
import shutil
import threading
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from imgnorm import DataWarning, ImageFiles, ZNormalizer, read_image
from tests.io.samples import write_png
from tests.oracle import assert_exact_statistics
from tests.sources.cases import LEARNERS, assert_learned, unlike_images

N_FILES = 150  # Enough for several in each run.


@pytest.fixture
def X(rng):
    return unlike_images(rng, (N_FILES, 3, 10, 12))


@pytest.fixture
def paths(tmp_path, X):
    images = X.transpose(0, 2, 3, 1).copy()
    return [write_png(tmp_path / f"in/{n:03}.png", image) for n, image in enumerate(images)]


def test_every_learner_gets_the_same_from_runs(paths, X, name):
    assert_learned(LEARNERS[name]().fit(paths), name, X)


@pytest.mark.parametrize("masks", ["files", "arrays", "generator"])
@pytest.mark.parametrize("source", ["folder", "zip", "gztar", "encoded"])
@pytest.mark.filterwarnings("ignore:.*unpacking")
def test_threads_change_no_bit_with_masks_and_weights(tmp_path, paths, X, rng, source, masks):
    valid, weights = rng.random((N_FILES, 10, 12)) < 0.7, rng.integers(0, 3, N_FILES)
    if masks == "files":
        named = zip(paths, valid.astype("uint8"), strict=True)
        files = [write_png(tmp_path / "masks" / path.name, mask) for path, mask in named]
    images = paths[0].parent
    if source == "encoded":
        images = [path.read_bytes() for path in paths]
    elif source != "folder":
        images = shutil.make_archive(str(tmp_path / "all"), source, images)

    def fit(n_threads):
        mask = files if masks == "files" else valid if masks == "arrays" else iter(valid)
        return ZNormalizer(n_threads=n_threads).fit(images, sample_weight=weights, mask=mask)

    one, five = fit(1), fit(5)
    assert_exact_statistics(five, np.where(valid[:, None], X, np.nan).repeat(weights, 0))
    assert_array_equal([one.mean_, one.var_], [five.mean_, five.var_])


def test_damaged_files_are_reported_in_order_and_teach_nothing(paths, X):
    damaged = [9, 10, 12, 140]
    for index in damaged:
        paths[index].write_bytes(paths[index].read_bytes()[:99])
    norm = ZNormalizer(n_threads=4).fit(X[:5])
    with pytest.raises(ValueError, match="009.png"):
        norm.partial_fit(paths)
    assert_exact_statistics(norm, X[:5])

    files = ImageFiles(paths, on_error="skip")
    with pytest.warns(DataWarning, match="Skipped") as caught:
        norm.fit(files)
    assert [warning.filename for warning in caught] == [__file__] * 4
    assert files.skipped == [str(paths[index]) for index in damaged]
    assert_exact_statistics(norm, np.delete(X, damaged, 0))


def test_every_image_is_told_of_and_moves_the_progress_bar(paths, capsys):
    files, told = ImageFiles(paths), []
    files.on_read = lambda *what: told.append(what)
    ZNormalizer(n_threads=3, verbose=True).fit(files)
    assert sorted(told) == [(str(path), (3, 10, 12), "uint8") for path in paths]
    assert f"{N_FILES}/{N_FILES}" in capsys.readouterr().err


def test_ctrl_c_ends_the_runs_that_are_under_way(paths, monkeypatch, ctrl_c_is_heard):
    read, resume, decode = [], threading.Event(), imagecodecs.png_decode

    def stalling(data):
        read.append(data)
        if len(read) == 1:
            _thread.interrupt_main()
        resume.wait(30)
        return decode(data)

    monkeypatch.setattr(imagecodecs, "png_decode", stalling)
    files, norm = ImageFiles(paths * 20), ZNormalizer(n_threads=2, on_mismatch="ignore")
    with pytest.raises(KeyboardInterrupt):
        norm.fit(files)
    resume.set()
    for thread in threading.enumerate():
        if thread.name == "imgnorm-decode":
            thread.join()
    assert len(read) <= 2
    assert not hasattr(norm, "mean_")


def test_a_reader_may_reuse_its_array(paths, X):
    buffer = np.empty_like(X[0])

    def reader(path):
        buffer[...] = read_image(path)
        return buffer

    assert_exact_statistics(ZNormalizer(n_threads=1).fit(ImageFiles(paths, reader=reader)), X)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_files(paths):
    peaks, norm = [], ZNormalizer(n_threads=2, on_mismatch="ignore").fit(paths)
    for repeats in (10, 100):
        files = ImageFiles(paths * repeats)
        tracemalloc.start()
        norm.fit(files)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (1 << 20)

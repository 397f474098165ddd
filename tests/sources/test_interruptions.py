"""Fits that are cut short or resumed, and threads that share a normaliser."""

import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import h5py
import numpy as np
import pytest

import imgnorm
from imgnorm import ZNormalizer
from tests.oracle import assert_close, standardised
from tests.sources.cases import LEARNERS, assert_learned, expected_result, unlike_images


@pytest.fixture(params=["stream", "store", "dask"])
def failing(request, put, small_tiles, monkeypatch):
    """Makes an input whose fourth read raises."""

    def failing(X, error):
        reads = itertools.count(1)

        def read(part):
            if next(reads) == 4:
                raise error("cut short")
            return part

        if request.param == "stream":
            return map(read, X)
        if request.param == "dask":
            return da.from_array(X, (1, 3, 10, 12)).map_blocks(read, meta=X[:0])
        original = h5py.Dataset.__getitem__
        monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *args: read(original(*args)))
        return put("h5py", X, (1, 3, 5, 12))

    with dask.config.set(scheduler="synchronous"):
        yield failing


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_fit_that_is_cut_short_leaves_no_trace(X, failing, name, method, error):
    norm = LEARNERS[name]().fit(X[:3])
    with pytest.raises(error, match="cut short"):
        getattr(norm, method)(failing(255 - X, error))
    assert_learned(norm, name, X[:3])
    assert_learned(norm.partial_fit(X[3:]), name, X)


def test_a_first_fit_that_is_cut_short_leaves_it_unfitted(X, failing):
    norm = ZNormalizer()
    with pytest.raises(KeyboardInterrupt):
        norm.partial_fit(failing(X, KeyboardInterrupt))
    assert vars(norm) == vars(ZNormalizer())


def test_a_checkpoint_keeps_all_that_the_rest_of_the_fit_needs(X, name, tmp_path):
    imgnorm.save(LEARNERS[name]().partial_fit(X[:2]), tmp_path / "checkpoint.json")
    norm = imgnorm.load(tmp_path / "checkpoint.json").partial_fit(X[2:5])
    assert_learned(pickle.loads(pickle.dumps(norm)).partial_fit(X[5:]), name, X)


@pytest.mark.parametrize("name", ["pooled", "percentiles", "mean image", "jitter"])
def test_threads_that_share_a_normaliser_get_their_own_results(rng, name):
    X = unlike_images(rng, (8, 3, 16, 16))
    norm, expected = LEARNERS[name]().fit(X), expected_result(name, X)
    start = threading.Barrier(len(X))

    def work(number):
        image = X[number].astype(["uint8", "float32"][number % 2])
        start.wait()  # so that they all find the caches empty
        return np.stack([norm.transform(image) for _ in range(50)])

    with ThreadPoolExecutor(len(X)) as pool:
        assert_close(np.stack(list(pool.map(work, range(len(X)))), 1), [expected] * 50, 2e-5)


def test_threads_whose_kernels_share_the_pool_do_not_wait_for_each_other(rng):
    X = unlike_images(rng, (4, 3, 512, 512))
    norm, expected = ZNormalizer(n_threads=3).fit(X), standardised(X)
    with ThreadPoolExecutor(8) as pool:
        for Y in pool.map(norm.transform, [X] * 8):
            assert np.abs(Y - expected).max() < 4e-6


def test_a_transform_during_a_refit_uses_the_old_statistics_or_the_new(X):
    other = X // 3 + 100
    results = [
        (X - data.mean((0, 2, 3), keepdims=True)) / data.std((0, 2, 3), keepdims=True)
        for data in (X, other)
    ]
    norm = ZNormalizer().fit(X)
    with ThreadPoolExecutor(1) as pool:
        refitting = pool.submit(lambda: [norm.fit(data) for data in [X, other] * 100])
        while not refitting.done():
            Y = norm.transform(X)
            assert min(np.abs(Y - result).max() for result in results) < 1e-5
        refitting.result()
    assert_close(norm.transform(X), results[1])

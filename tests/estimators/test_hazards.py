"""Data and uses that would give a wrong number, or an obscure error, in silence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import imgnorm
from imgnorm import (
    JitterNormalizer,
    MinMaxNormalizer,
    PerImageNormalizer,
    ZNormalizer,
)
from tests import processes
from tests.oracle import assert_close, assert_exact_statistics, standardised


@pytest.mark.parametrize("make", [ZNormalizer, lambda: JitterNormalizer(ZNormalizer())])
def test_partial_fit_from_several_threads_loses_nothing(rng, make):
    X, norm = rng.integers(0, 256, (200, 8, 3, 32, 32), dtype=np.uint8), make()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(norm.partial_fit, X))
    norm = getattr(norm, "normalizer_", norm)
    assert norm.n_samples_seen_ == 1600
    assert_exact_statistics(norm, np.concatenate(X))


def test_merging_bytes_with_unit_floats_stops(rng):
    X = rng.integers(0, 256, (4, 3, 8, 8), dtype=np.uint8)
    with pytest.raises(ValueError, match="units differ"):
        ZNormalizer().fit(X).merge(ZNormalizer().fit(X / 255))
    merged = ZNormalizer(max_value="auto").fit(X).merge(ZNormalizer(max_value="auto").fit(X / 255))
    assert_close(merged.mean_, X.mean((0, 2, 3)) / 255, 1e-12)


@pytest.mark.parametrize(
    "make",
    [ZNormalizer, MinMaxNormalizer, PerImageNormalizer, lambda: PerImageNormalizer("minmax")],
)
def test_rounding_noise_is_constant_but_a_tiny_real_spread_is_not(backend, make):
    X = np.array([[0.1, 0.3 - 0.2], [0, 2e-30]]).reshape(1, 2, 1, 2)
    Y = backend.get(make().set_params(**backend.params).fit_transform(backend.put(X)))
    assert abs(Y[0, 0]).max() < 1e-15
    assert Y[0, 1, 0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    "norm", [MinMaxNormalizer(percentiles=(1, 99)), ZNormalizer(clip_percentiles=(1, 99))], ids=repr
)
def test_percentiles_that_tie_stop_transform_but_not_partial_fit(norm):
    sparse, later = (np.arange(1000.0) < 5).reshape(1, 1, 1, -1), np.linspace(0, 1, 1000)
    norm = clone(norm).partial_fit(sparse)
    with pytest.raises(ValueError, match=r"\[0\] vary, but both their percentiles"):
        norm.transform(sparse)
    norm.partial_fit(later.reshape(sparse.shape)).transform(sparse)
    assert_close(norm.high_, [np.percentile(np.append(sparse, later), 99)])


@pytest.mark.parametrize("method", ["minmax", "z"])
def test_an_images_own_percentiles_that_tie_give_way_to_its_extremes(backend, method):
    X = 7 * (np.arange(1000) < 5).reshape(1, 1, 10, -1).astype("uint8")
    norm = PerImageNormalizer(method, percentiles=(1, 99), clip=True, **backend.params)
    assert_close(
        backend.get(norm.transform(backend.put(X))), standardised(X) if method == "z" else X / 7
    )


@pytest.mark.parametrize("size", [1000, 300_000])
def test_percentiles_far_from_zero_keep_their_precision(backend, rng, size):
    X = rng.uniform(1e8 - 10, 1e8 + 10, (2, 1, 10, size // 10))
    norm, (low, high) = (
        MinMaxNormalizer(percentiles=(2, 98), **backend.params),
        np.percentile(X, [2, 98]),
    )
    norm.partial_fit(backend.put(X[:1])).partial_fit(backend.put(X[1:]))
    assert max(abs(norm.low_ - low), abs(norm.high_ - high)) < 1e-4 * (high - low)


@pytest.mark.parametrize("nodata", [np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_infinite_nodata_matches_both_infinities(backend, rng, nodata, dtype):
    X = rng.normal(0, 1, (2, 2, 5, 5)).astype(dtype)
    X[0, 0, 0, :2] = np.inf, -np.inf
    finite = np.where(np.isinf(X), np.nan, X)
    norm = ZNormalizer(nodata=nodata, dtype="float32", **backend.params)
    assert_close(backend.get(norm.fit_transform(backend.put(X))), standardised(finite))
    tracked = norm.to_torch()(torch.from_numpy(X).requires_grad_())
    assert_close(tracked.detach().numpy(), standardised(finite))
    own = PerImageNormalizer(nodata=nodata, dtype="float32", **backend.params)
    assert_close(backend.get(own.transform(backend.put(X[:1]))), standardised(finite[:1]))


@pytest.mark.parametrize("weighted", [False, True])
def test_means_and_percentiles_of_more_images_than_are_measured_at_once(rng, weighted):
    X = rng.integers(0, 256, (12_000, 3, 2, 2), dtype=np.uint8)
    weights = rng.integers(1, 3, len(X)) if weighted else None
    counted = X.repeat(weights if weighted else 1, 0)
    norm = imgnorm.MeanImageSubtractor().fit(X, sample_weight=weights)
    assert_close(norm.mean_image_, counted.mean(0), 1e-10)
    norm = MinMaxNormalizer(percentiles=(2, 98)).fit(X, sample_weight=weights)
    assert_close(norm.high_, np.percentile(counted, 98, (0, 2, 3)), 1e-10)


def test_a_subclass_may_compute_a_parameter_and_hold_anything():
    class WithoutBackground(ZNormalizer):
        def __init__(self, background=0):
            self.background, self.graph = background, scipy.sparse.eye(3)

        nodata = property(lambda self: self.background)

    X = np.arange(4.0).reshape(1, 1, 2, 2)
    for background in (0, 3):
        norm = WithoutBackground(background).fit(X)
        for _ in range(2):
            assert_close(norm.transform(X), standardised(np.where(background == X, np.nan, X)))


def test_flatten_takes_plain_rows_with_gaps():
    rows = imgnorm.Flatten().fit_transform([[None, 1.0], range(2, 4)])
    assert_close(rows, [[np.nan, 1], [2, 3]])


def test_a_pipeline_names_its_features():
    steps = imgnorm.Unflatten((2, 1, 2)), ZNormalizer(), imgnorm.Flatten()
    names = make_pipeline(*steps).fit(np.eye(4)).get_feature_names_out()
    assert names.tolist() == ["pixel_0_0_0", "pixel_0_0_1", "pixel_1_0_0", "pixel_1_0_1"]


SCRIPT = """
    import numpy as np, imgnorm
    try:
        print(imgnorm.FixedNormalizer(1, 2).transform(np.full((1, 1, 2, 2), 5, "uint8")).max())
    except RuntimeError as error:
        print(error)
"""


def test_a_disabled_jit_is_named():
    assert "NUMBA_DISABLE_JIT is set" in processes.run(SCRIPT, NUMBA_DISABLE_JIT=1)


@pytest.mark.slow
def test_a_zeroed_sector_in_the_kernel_cache_compiles_again(tmp_path):
    processes.run(SCRIPT, NUMBA_CACHE_DIR=tmp_path)
    (path,) = tmp_path.rglob("*.nbc")
    damaged = bytearray(path.read_bytes())
    damaged[512:1024] = bytes(512)
    path.write_bytes(damaged)
    assert processes.run(SCRIPT, NUMBA_CACHE_DIR=tmp_path) == "2.0"
    assert path.read_bytes()[512:1024] != bytes(512)


def test_long_tables_are_packed_in_json_and_come_back_whole(rng, tmp_path):
    X, path = rng.normal(0, 9, (3, 2, 200, 200)).astype("float32"), tmp_path / "norm.json"
    for weights in (None, [0.3, 1, 2.5]):
        norm = MinMaxNormalizer(percentiles=(2, 98)).fit(X, sample_weight=weights)
        imgnorm.save(norm, path)
        assert path.stat().st_size < 6 * norm._statistics.histogram.n_keys  # as text, over 12
        tables = imgnorm.load(path)._statistics.histogram.channels
        np.testing.assert_equal(tables, norm._statistics.histogram.channels)
    path.write_text(path.read_text().replace('"packed": "eA', '"packed": "AA'))
    with pytest.raises(ValueError, match="norm.json.*packed table is damaged"):
        imgnorm.load(path)


def test_partial_fit_checks_unchanged_plain_parameters_once(monkeypatch):
    X = np.arange(48, dtype="uint8").reshape(1, 3, 4, 4)
    norm = ZNormalizer().partial_fit(X)
    monkeypatch.setattr(ZNormalizer, "_backend", lambda self: pytest.fail("checked again"))
    assert norm.partial_fit(X).n_samples_seen_ == 2

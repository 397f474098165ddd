"""MinMaxNormalizer, PerImageNormalizer and clipping to percentiles."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import imgnorm
from imgnorm import MinMaxNormalizer, PerImageNormalizer, ZNormalizer
from tests.oracle import assert_close, standardised

AXES = (0, 2, 3)


@pytest.mark.filterwarnings("ignore::imgnorm.RangeWarning")
@settings(max_examples=40)
@given(
    dtype=st.sampled_from(["uint8", "int8", "uint16", "int16", ">u2", "float16", "float32"]),
    low=st.floats(0, 49),
    high=st.floats(50, 100),
    cuts=st.lists(st.integers(0, 6), max_size=3).map(sorted),
    seed=st.integers(0, 99),
)
def test_percentiles_equal_numpys_in_any_chunking(dtype, low, high, cuts, seed):
    X = np.random.default_rng(seed).integers(-(2**15), 2**15, (6, 2, 9, 7)).astype(dtype)
    norm = MinMaxNormalizer(percentiles=(low, high))
    for chunk in np.split(X, cuts)[::-1]:
        norm.partial_fit(chunk)
    expected = np.percentile(X.astype(float), (low, high), axis=AXES)
    assert_array_equal([norm.low_, norm.high_], expected)


def test_all_65536_levels_are_exact(rng):
    X = np.concatenate([np.arange(65536), rng.integers(0, 65536, 999)]).reshape(1, 1, 1, -1)
    for dtype in ("uint16", "float32"):
        norm = MinMaxNormalizer(percentiles=(0.3, 77.7)).fit(X.astype(dtype))
        assert_array_equal([*norm.low_, *norm.high_], np.percentile(X, (0.3, 77.7)))


@pytest.mark.parametrize("draw", ["normal", "lognormal", "standard_cauchy"])
def test_beyond_65536_values_the_error_is_bounded_and_the_order_irrelevant(rng, draw):
    X = getattr(rng, draw)(size=(8, 1, 300, 300))
    whole = MinMaxNormalizer(percentiles=(2, 100)).fit(X)
    parts = [MinMaxNormalizer(percentiles=(2, 100)).fit(x[None]) for x in X[::-1]]
    assert_allclose(whole.low_, np.percentile(X, 2), rtol=2**-8)
    assert whole.high_ == X.max()
    assert parts[0].merge(*parts[1:]).low_ == whole.low_


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_weights_masks_and_nodata(backend, rng, dtype):
    X = rng.integers(0, 50, (4, 2, 8, 8)).astype(dtype) ** 2
    mask, weights = rng.random((4, 8, 8)) < 0.7, [1, 0, 3, 2]
    norm = MinMaxNormalizer(percentiles=(5, 90), nodata=0, **backend.params)
    norm.fit(backend.put(X), sample_weight=weights, mask=mask)
    known = np.where(mask[:, None] & (X != 0), X, np.nan).astype(float).repeat(weights, axis=0)
    assert_allclose(
        [norm.low_, norm.high_], np.nanpercentile(known, (5, 90), axis=AXES), rtol=1e-14
    )


def test_small_equal_weights_change_no_percentile():
    X = np.arange(11.0).reshape(11, 1)
    norm = MinMaxNormalizer(percentiles=(20, 80)).fit(X, sample_weight=np.full(11, 1 / 64))
    assert (norm.low_, norm.high_) == (2, 8)


@pytest.mark.parametrize("clip", [False, True])
def test_min_max(backend, rng, clip):
    X = rng.integers(0, 4000, (3, 2, 8, 8)).astype("uint16")
    low, high = np.percentile(X, (10, 80), axis=AXES, keepdims=True)
    expected = (X - low) / (high - low) * 4 - 1
    norm = MinMaxNormalizer((-1, 3), percentiles=(10, 80), clip=clip, **backend.params)
    Y = norm.fit_transform(backend.put(X))
    assert_close(backend.get(Y), expected.clip(-1, 3) if clip else expected)
    assert_close(backend.get(norm.inverse_transform(Y)), X.clip(low, high) if clip else X, 1e-3)


def test_a_constant_channel_maps_to_the_lower_end():
    assert_array_equal(MinMaxNormalizer((2, 5)).fit_transform(np.full((2, 1, 2, 2), 7)), 2)


@pytest.mark.parametrize("max_value", [None, "auto"])
def test_nnunets_statistics_are_of_the_unclipped_pixels(backend, rng, max_value):
    X = rng.integers(0, 256, (3, 2, 8, 8), "uint8")
    norm = ZNormalizer(clip_percentiles=(5, 95), max_value=max_value, **backend.params)
    Y = norm.fit_transform(backend.put(X))
    low, high = np.percentile(X, (5, 95), axis=AXES, keepdims=True)
    assert_array_equal(norm.low_, low.ravel() / (255 if max_value else 1))
    mean, std = X.mean(AXES, keepdims=True), X.std(AXES, keepdims=True)
    assert_close(backend.get(Y), (X.clip(low, high) - mean) / std)


def test_percentiles_of_mixed_depths(rng):
    X = rng.integers(0, 256, (4, 1, 8, 8), "uint8")
    norm = ZNormalizer(clip_percentiles=(5, 95), max_value="auto")
    norm.fit([X[:2], X[2:].astype("uint16") * 257])
    assert_allclose([*norm.low_, *norm.high_], np.percentile(X, (5, 95)) / 255, rtol=1e-7)


@pytest.mark.parametrize("method", ["z", "minmax"])
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize(("percentiles", "clip"), [((0, 100), False), ((10, 80), True)])
def test_per_image(backend, rng, method, per_channel, percentiles, clip):
    X = (rng.integers(0, 20, (3, 2, 6, 7)) * np.arange(1, 7).reshape(3, 2, 1, 1)).astype("uint8")
    known = np.where(X == 0, np.nan, X.astype(float))
    over = {"axis": (2, 3) if per_channel else (1, 2, 3), "keepdims": True}
    low, high = np.nanpercentile(known, percentiles, **over)
    centre, scale = np.nanmean(known, **over), np.nanstd(known, **over)
    if method == "minmax":
        centre, scale = low, high - low
    norm = PerImageNormalizer(method, percentiles=percentiles, per_channel=per_channel, clip=clip)
    Y = norm.set_params(nodata=0, **backend.params).transform(backend.put(X))
    assert_close(backend.get(Y), (known.clip(low, high) - centre) / scale)


@pytest.mark.parametrize("method", ["z", "minmax"])
def test_a_flat_or_missing_image_divides_by_no_zero(backend, method):
    X = np.stack([np.full((1, 3, 3), 14.62), np.full((1, 3, 3), np.nan)]).astype("float32")
    norm = PerImageNormalizer(
        method, percentiles=(1, 99), clip=True, fill_value=5, **backend.params
    )
    assert_array_equal(backend.get(norm.transform(backend.put(X))).reshape(2, 9).T, [[0, 5]] * 9)


def test_per_image_terms_follow_their_images_across_threads(rng):
    X = (rng.random((6, 2, 400, 400)) + np.arange(6).reshape(6, 1, 1, 1)).astype("float32")
    expected = np.concatenate([standardised(image[None]) for image in X])
    assert_close(PerImageNormalizer(n_threads=3).transform(X), expected)


@pytest.mark.parametrize("params", [{}, {"backend": "torch"}])
def test_infinity_does_not_spoil_an_image_in_silence(params):
    with pytest.raises(ValueError, match="infinity"):
        PerImageNormalizer(**params).transform(torch.tensor([[[[1, np.inf, 3]]]]))


def test_per_image_has_no_inverse():
    assert not hasattr(PerImageNormalizer(), "inverse_transform")
    with pytest.raises(ValueError, match="no inverse"):
        PerImageNormalizer().to_torch().inverse(np.zeros((1, 1, 1, 1)))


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


@pytest.mark.parametrize("weighted", [False, True])
def test_means_and_percentiles_of_more_images_than_are_measured_at_once(rng, weighted):
    X = rng.integers(0, 256, (12_000, 3, 2, 2), dtype=np.uint8)
    weights = rng.integers(1, 3, len(X)) if weighted else None
    counted = X.repeat(weights if weighted else 1, 0)
    norm = imgnorm.MeanImageSubtractor().fit(X, sample_weight=weights)
    assert_close(norm.mean_image_, counted.mean(0), 1e-10)
    norm = MinMaxNormalizer(percentiles=(2, 98)).fit(X, sample_weight=weights)
    assert_close(norm.high_, np.percentile(counted, 98, (0, 2, 3)), 1e-10)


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

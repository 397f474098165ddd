"""Weights, the three std methods, units, merging, and fits that fail."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from imgnorm import FixedNormalizer, ImageNetNormalizer, MinMaxNormalizer, ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics

AXES = (0, 2, 3)
METHODS = ["pooled", "mean_of_variances", "mean_of_stds"]


@pytest.fixture
def X(rng):
    return (rng.integers(0, 100, (6, 3, 5, 7)) + np.arange(6).reshape(6, 1, 1, 1) * 30).astype(
        "uint8"
    )


def expected_std(X, method, ddof):
    if method == "pooled":
        return X.std(AXES, ddof=ddof)
    each = X.var((2, 3), ddof=ddof)
    return np.sqrt(each.mean(0)) if method == "mean_of_variances" else np.sqrt(each).mean(0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("ddof", "max_value"), [(0, None), (1, "auto")])
def test_weights_are_repeats(backend, X, method, ddof, max_value):
    weights = [2, 0, 1, 3, 1, 0]
    repeated = X.repeat(weights, axis=0) / (255 if max_value else 1)
    norm = ZNormalizer(std_method=method, ddof=ddof, max_value=max_value, **backend.params)
    norm.partial_fit(backend.put(X[:5]), sample_weight=weights[:5])
    norm.partial_fit(backend.put(X[5:]), sample_weight=weights[5:])
    assert_allclose(norm.mean_, repeated.mean(AXES), rtol=1e-13)
    assert_allclose(norm.std_, expected_std(repeated, method, ddof), rtol=1e-13)
    assert_allclose(norm.var_, expected_std(repeated, method, ddof) ** 2, rtol=1e-13)
    assert_allclose(norm.data_max_, repeated.max(AXES), rtol=1e-15)
    assert_array_equal(norm.n_pixels_seen_, [7 * 35] * 3, strict=True)
    assert (norm.n_samples_seen_, norm.n_features_in_) == (6, 3)


def test_weights_follow_the_images_of_a_stream(X):
    weights = np.array([0.5, 0, 1.5, 3, 1, 0.25])
    norm = ZNormalizer().fit(iter([X[:2], X[2], X[3:]]), sample_weight=weights)
    assert_allclose(norm.mean_, np.average(X.mean((2, 3)), axis=0, weights=weights))


def test_older_recipes_weigh_images_equally_whatever_their_size(rng):
    images = [rng.random((2, 3, 3)), rng.random((2, 20, 20)) + 1]
    norm = ZNormalizer(std_method="mean_of_stds").fit(images)
    assert_allclose(norm.mean_, np.mean([image.mean((1, 2)) for image in images], axis=0))
    assert_allclose(norm.std_, np.mean([image.std((1, 2)) for image in images], axis=0))


@pytest.mark.parametrize(("with_mean", "with_std"), [(True, False), (False, True), (False, False)])
def test_without_mean_or_std(X, with_mean, with_std):
    mean, std = X.mean(AXES, keepdims=True), X.std(AXES, keepdims=True)
    Y = ZNormalizer(with_mean=with_mean, with_std=with_std).fit_transform(X)
    assert_close(Y, (X - mean * with_mean) / (std if with_std else 1))


def test_auto_takes_every_depth_alike(X):
    depths = [X[:2], X[2:4].astype("uint16") * 257, X[4:] / 255]
    norm = ZNormalizer(max_value="auto").fit(depths)
    assert_exact_statistics(norm, X / 255)
    expected = (X - X.mean(AXES, keepdims=True)) / X.std(AXES, keepdims=True)
    assert_close(np.concatenate(norm.transform(depths)), expected)


@pytest.mark.filterwarnings("ignore::imgnorm.RangeWarning")
def test_depths_do_not_mix_without_auto(X):
    wide = X.astype("uint16")
    with pytest.raises(ValueError, match=r"X\[0\] is 8-bit.*max_value='auto'"):
        ZNormalizer().fit([X, wide])
    with pytest.raises(ValueError, match="depths differ"):
        ZNormalizer().fit(X).merge(ZNormalizer().fit(wide))


def test_auto_does_not_guess_for_other_integers(X):
    with pytest.raises(ValueError, match=r"X\[1\].*int16.*max_value=255"):
        ZNormalizer(max_value="auto").fit([X, X.astype("int16")])


def test_fit_forgets(X):
    assert_exact_statistics(ZNormalizer().fit(X[:, :2]).fit(X[:2]), X[:2])


@pytest.mark.parametrize("method", METHODS)
def test_merge_is_a_fit_on_all_the_data(X, method):
    parts = [
        ZNormalizer(std_method=method, n_threads=n).fit(x) for n, x in [(1, X[:1]), (2, X[1:])]
    ]
    before = pickle.dumps(parts)
    merged = ZNormalizer(std_method=method).merge(*parts)
    assert_allclose(merged.std_, expected_std(X, method, 0), rtol=1e-13)
    assert merged.n_samples_seen_ == 6
    assert pickle.dumps(parts) == before


def test_merging_those_that_learn_nothing(X):
    merged = FixedNormalizer([1, 2, 3]).merge(FixedNormalizer(np.array([1.0, 2, 3])).fit(X))
    assert merged.n_features_in_ == 3
    assert_close(merged.transform(X), X - np.array([1.0, 2, 3]).reshape(3, 1, 1))


@pytest.mark.parametrize(
    ("other", "channels", "error", "message"),
    [
        (ZNormalizer(ddof=1), 3, ValueError, "ddof is 0 in one and 1 in another"),
        (ZNormalizer(max_value="auto"), 3, ValueError, "max_value is None in one and 'auto'"),
        (ZNormalizer(), 2, ValueError, "has 2, but .* has 3"),
        (MinMaxNormalizer(), 3, TypeError, "MinMaxNormalizer into a ZNormalizer"),
    ],
)
def test_unlike_normalisers_do_not_merge(X, other, channels, error, message):
    with pytest.raises(error, match=message):
        ZNormalizer().fit(X).merge(other.fit(X[:, :channels]))


def test_merging_nothing_is_not_fitted():
    with pytest.raises(NotFittedError):
        ZNormalizer().merge(ZNormalizer())


def test_statistics_of_another_method_are_not_resumed(X):
    norm = ZNormalizer().fit(X).set_params(std_method="mean_of_stds")
    with pytest.raises(ValueError, match="learned with 'pooled'.*fit again"):
        norm.partial_fit(X)


@pytest.mark.parametrize("empty", [[], np.empty((0, 3, 4, 4)), np.empty((2, 3, 0, 4)), [None]])
@pytest.mark.parametrize("params", [{}, {"backend": "torch"}])
def test_an_empty_chunk_changes_no_statistic(X, empty, params):
    norm = ZNormalizer(**params).partial_fit(empty).partial_fit(X).partial_fit(empty)
    assert_exact_statistics(norm, X)
    with pytest.raises(ValueError, match="0 sample|no valid pixel"):
        ZNormalizer(**params).fit(empty)


def failing_stream(X):
    yield X
    raise KeyboardInterrupt


BAD_CALLS = {
    "infinity": (lambda X: [X, np.where(X.max() <= X, np.inf, X)], {}, r"X\[1\] contains infinity"),
    "minus infinity": (lambda X: np.full(X.shape, -np.inf, "float16"), {}, "infinity"),
    "overflow": (lambda X: X * 1e200, {}, "overflows"),
    "channels": (lambda X: [X, X[:, :2]], {}, "has 2"),
    "rank": (lambda X: X[None], {}, "Expected 4 axes.*got 5"),
    "complex": (lambda X: X + 0j, {}, "real numbers.*complex128"),
    "object": (lambda X: X.astype(object), {}, "real numbers.*object"),
    "text": (lambda X: X.astype(str), {}, "real numbers"),
    "few weights": (lambda X: X, {"sample_weight": [1] * 5}, "5 values.*6 images"),
    "many weights": (lambda X: iter([X]), {"sample_weight": [1] * 7}, "7 values.*6 images"),
    "negative weight": (lambda X: X, {"sample_weight": [-1] * 6}, "not negative"),
    "nan weight": (lambda X: X, {"sample_weight": [np.nan] * 6}, "finite"),
    "2-D weights": (lambda X: X, {"sample_weight": np.ones((6, 1))}, "one number for each"),
    "mask type": (lambda X: X, {"mask": np.ones((6, 5, 7))}, "must be bool"),
    "mask shape": (lambda X: X, {"mask": np.ones((7, 5), bool)}, r"expected \(6, 3, 5, 7\)"),
    "mask count": (lambda X: list(X), {"mask": [None]}, "fewer entries"),
    "interrupt": (failing_stream, {}, None),
}


@pytest.mark.filterwarnings("ignore::imgnorm.RangeWarning")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("params", [{}, {"backend": "torch"}])
@pytest.mark.parametrize(("make", "arguments", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_call_that_raises_changes_nothing(X, method, params, make, arguments, message):
    norm = ZNormalizer(**params).fit(X)
    before = pickle.dumps(norm)
    with pytest.raises((ValueError, KeyboardInterrupt), match=message):
        getattr(norm, method)(make(X), **arguments)
    assert pickle.dumps(norm) == before


def test_infinity_is_found_on_every_back_end(backend):
    X = np.array([1, np.inf, 3], "float32").reshape(1, 1, 1, 3)
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="infinity"):
        ZNormalizer(**backend.params).fit(backend.put(X))


def test_a_variance_that_underflows_is_not_called_constant(X):
    with pytest.raises(ValueError, match="underflows"):
        ZNormalizer().fit(X * 1e-200)


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        (ZNormalizer(std_method="mean"), "std_method must be one of 'pooled'"),
        (ZNormalizer(ddof=-1), "ddof"),
        (ZNormalizer(max_value=0), "max_value must be None, 'auto' or a positive"),
        (ZNormalizer(with_mean="no"), "with_mean"),
        (ZNormalizer(layout="NCHH"), "layout must"),
        (ZNormalizer(layout="nchw"), "capital"),
        (ZNormalizer(output_layout="NHW"), "output_layout must"),
        (ZNormalizer(dtype="int8"), "dtype must"),
        (ZNormalizer(n_threads=0), "n_threads"),
        (ZNormalizer(backend="cuda"), "backend"),
        (ZNormalizer(backend="numpy", device="cpu"), "Drop one"),
        (ZNormalizer(nodata="0"), "nodata"),
        (ZNormalizer(clip_percentiles=(99, 1)), "low < high"),
        (MinMaxNormalizer(percentiles=(0, 101)), "from 0 to 100"),
        (MinMaxNormalizer((1, 1)), "feature_range"),
        (FixedNormalizer(std=[1, 0, 1]), "std must be positive"),
        (FixedNormalizer(std=-1), "std must be positive"),
        (FixedNormalizer(np.nan), "mean must be finite"),
        (FixedNormalizer([1, 2], [1, 2, 3]), "mean has 2 values but std has 3"),
        (FixedNormalizer(np.ones((3, 2, 1))), "flat list"),
        (ImageNetNormalizer(input_order="BGX"), "input_order"),
    ],
)
def test_bad_parameters_are_named(X, norm, message):
    with pytest.raises(ValueError, match=message):
        norm.fit(X)
    assert not hasattr(norm, "n_features_in_")


def test_the_progress_bar_counts_images(X, capsys):
    ZNormalizer(verbose=True).fit(list(X))
    captured = capsys.readouterr()
    assert "6/6" in captured.err
    assert not captured.out

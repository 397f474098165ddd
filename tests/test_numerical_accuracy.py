"""Exact statistics and results, on the inputs where users have seen other libraries go wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)


def row(*values, dtype="float32"):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def fitted(backend, *chunks, **params):
    norm = ZNormalizer(**params, **backend.params)
    for chunk in chunks:
        norm.partial_fit(backend.put(chunk))
    return norm


@pytest.mark.parametrize("n_batches", [1, 2])
def test_the_spread_between_images_counts(backend, n_batches):
    X = np.stack([np.zeros((1, 4, 4)), np.ones((1, 4, 4))]).astype("float32")
    norm = fitted(backend, *np.split(X, n_batches))
    assert (norm.mean_, norm.std_) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("params", "std"), [({}, 5.1235), ({"std_method": "mean_of_variances", "ddof": 1}, 1.2910)]
)
def test_the_pooled_std_is_not_the_mean_of_variances(backend, params, std):
    X = np.array([0, 1, 2, 3, 10, 11, 12, 13], "float32").reshape(2, 1, 2, 2)
    norm = fitted(backend, X, **params)
    assert_allclose([norm.mean_, norm.std_], [[6.5], [std]], atol=1e-4)


@pytest.mark.parametrize("size", [1, 3, 4, 6])
def test_a_short_last_chunk_is_not_overweighted(backend, size):
    X = np.arange(1, 7, dtype="float32").reshape(6, 1, 1, 1)
    norm = fitted(backend, *[X[i : i + size] for i in range(0, 6, size)])
    assert_allclose([norm.mean_, norm.std_], [[3.5], [1.70783]], atol=1e-5)


def test_float32_sums_do_not_drift(backend):
    side = 128 if backend.name == "interpreter" else 1024  # it takes a minute a megapixel
    norm = fitted(backend, np.full((1, side, side, 3), 255, "float32"), layout="NHWC")
    assert_array_equal(norm.mean_, 255)


def test_bytes_do_not_wrap(backend):
    norm = fitted(backend, row(0, 255, dtype="uint8"))
    assert (norm.mean_, norm.std_) == (127.5, 127.5)


def test_a_large_mean_does_not_cancel_the_variance(backend):
    assert_allclose(fitted(backend, row(10000, 10001, 10002)).std_, 0.8165, atol=1e-4)


def test_rounding_noise_in_a_constant_channel_is_not_amplified(backend):
    X = np.full((10, 1, 10, 10), 14.62)
    norm = fitted(backend, X[:3], X[3:])
    assert norm.scale_ == 1
    assert_array_equal(backend.get(norm.transform(backend.put(X))), 0)


def test_merging_billions_of_pixels_overflows_no_count():
    zeros, ones = (ZNormalizer().fit(row(value), sample_weight=[5e9]) for value in (0, 1))
    merged = zeros.merge(ones)
    assert (merged.mean_, merged.var_, merged.n_pixels_seen_) == (0.5, 0.25, 10**10)


@pytest.mark.parametrize("step", [1, -1])
def test_an_all_nan_chunk_poisons_nothing(backend, step):
    norm = fitted(backend, *[row(1, 3, np.nan), row(np.nan, np.nan)][::step])
    assert (norm.mean_, norm.std_) == (2, 1)


@pytest.mark.parametrize("dtype", ["int16", "int32", "float32", "float64"])
def test_nodata_is_left_out(backend, dtype):
    norm = fitted(backend, row(1, 3, -9999, dtype=dtype), nodata=-9999)
    assert (norm.mean_, norm.std_) == (2, 1)


@pytest.mark.parametrize("method", ["transform", "inverse_transform"])
def test_an_unfitted_normaliser_does_not_pass_images_through(method):
    with pytest.raises(NotFittedError):
        getattr(ZNormalizer(), method)(row(1, 2))


@pytest.mark.parametrize(
    ("white", "dtype"),
    [(255, "uint8"), (65535, "uint16"), (1, "float32"), (255, "int64"), (True, "bool")],
)
def test_white_is_white_in_every_type(backend, white, dtype):
    Y = ImageNetNormalizer(**backend.params).transform(
        backend.put(np.full((1, 3, 1, 1), white, dtype))
    )
    assert_allclose(backend.get(Y).ravel(), [2.2489, 2.4286, 2.6400], atol=1e-4)


def test_float_255_is_not_taken_for_white_in_silence():
    with pytest.raises(ValueError, match="max_value=255"):
        ImageNetNormalizer().transform(np.full((1, 3, 2, 2), 255.0))


def test_integers_are_not_truncated(backend):
    Y = ZNormalizer(**backend.params).fit_transform(backend.put(np.arange(24).reshape(1, 2, 3, 4)))
    assert_allclose(
        backend.get(Y).reshape(2, 12), [np.linspace(-1.5933, 1.5933, 12)] * 2, atol=1e-4
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_keep_their_type(backend, dtype):
    Y = ZNormalizer(**backend.params).fit_transform(backend.put(row(1, 3, dtype=dtype)))
    assert_array_equal(backend.get(Y), row(-1, 1, dtype=dtype), strict=True)


def test_the_inverse_undoes_the_channel_swap(backend):
    red = np.array([255, 0, 0], "uint8").reshape(1, 3, 1, 1)
    norm = VGG16MeanSubtractor(input_order="RGB", **backend.params)
    Y = norm.transform(backend.put(red))
    assert_allclose(backend.get(Y).ravel(), [-103.939, -116.779, 131.32], atol=1e-4)
    assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), red)


@pytest.mark.parametrize("n_channels", [1, 4])
def test_channels_are_not_broadcast(backend, n_channels):
    X = backend.put(np.zeros((2, n_channels, 5, 5), "uint8"))
    with pytest.raises(ValueError, match=f"has {n_channels} channel.* expects 3"):
        ImageNetNormalizer(**backend.params).transform(X)


@pytest.mark.parametrize("cls", [ImageNetNormalizer, VGG16MeanSubtractor, ZNormalizer])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_every_level_comes_back(backend, cls, dtype):
    X = np.tile(
        np.arange(np.iinfo(dtype).max + 1).astype(dtype).reshape(1, 1, -1, 16), (1, 3, 1, 1)
    )
    norm = cls(**backend.params).fit(backend.put(X))
    restored = norm.inverse_transform(norm.transform(backend.put(X)), dtype=dtype)
    assert_array_equal(backend.get(restored), X, strict=True)


def test_byte_output_rounds_and_does_not_wrap(backend):
    norm = FixedNormalizer(dtype="uint8", fill_value=0, **backend.params)
    Y = norm.transform(backend.put(row(0.9999, 1.01, -0.01, np.nan, np.inf, -np.inf)))
    assert_array_equal(backend.get(Y), row(255, 255, 0, 0, 255, 0, dtype="uint8"), strict=True)


def test_the_inverse_is_in_units_that_transform_takes(backend, rng):
    X = rng.integers(0, 256, (2, 3, 8, 8), "uint8")
    norm = fitted(backend, X, max_value="auto")
    Y = rng.normal(size=X.shape).astype("float32")
    again = norm.transform(norm.inverse_transform(backend.put(Y), dtype="float32"))
    assert_allclose(backend.get(again), Y, atol=2e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("params", [{}, {"backend": "torch"}, {"copy": False}])
def test_a_read_only_array_is_left_alone(params):
    X = row(1, 3)
    X.flags.writeable = False
    norm = ZNormalizer(**params).fit(X)
    for _ in range(2):
        assert_array_equal(norm.transform(X), row(-1, 1))
    assert_array_equal(X, row(1, 3))

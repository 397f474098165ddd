"""WhiteningNormalizer, against np.cov and scikit-learn's PCA."""

import pickle

import numpy as np
import pytest
from sklearn.decomposition import PCA

from imgnorm import GroupedNormalizer, WhiteningNormalizer
from tests import map_oracle
from tests.map_oracle import as_table
from tests.oracle import assert_close
from tests.photographs import photographs

METHODS = ["zca", "pca"]


def correlated(rng, n_channels=4, size=(6, 9, 11)):
    n_images, height, width = size
    mixing = np.eye(n_channels) + rng.random((n_channels, n_channels))
    return np.einsum(
        "dc,nchw->ndhw", mixing, rng.normal(size=(n_images, n_channels, height, width))
    )


def assert_covariance(norm, table, weights=None):
    expected = np.atleast_2d(np.cov(table.T, ddof=0, aweights=weights))
    np.testing.assert_allclose(norm.covariance_, expected, rtol=0, atol=1e-10 * expected.max())
    np.testing.assert_allclose(norm.mean_, np.average(table, 0, weights), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint16"])
def test_the_covariance_equals_numpys_on_a_mean_of_10000_stds(backend, rng, dtype):
    X = (correlated(rng) + 25_000).astype(dtype)

    def fit(part):
        return WhiteningNormalizer(**backend.params).fit(backend.put(part))

    assert_covariance(fit(X), as_table(X))
    assert_covariance(fit(X[:1]).partial_fit(backend.put(X[1:])), as_table(X))
    assert_covariance(fit(X[..., :3]).merge(fit(X[..., 3:7]), fit(X[..., 7:])), as_table(X))


def test_the_covariance_takes_masks_weights_and_missing_pixels(backend, rng):
    X = correlated(rng) + 25_000
    X[rng.random(X.shape) < 0.05] = np.nan
    weights = np.array([0.5, 0, 2, 1.25, 3, 1])
    mask = rng.random(X.shape) < 0.9
    norm = WhiteningNormalizer(**backend.params)
    norm.fit(backend.put(X), sample_weight=weights, mask=backend.put(mask))
    table = as_table(np.where(mask, X, np.nan))
    is_whole = ~np.isnan(table).any(1)
    assert_covariance(norm, table[is_whole], weights.repeat(99)[is_whole])


@pytest.mark.parametrize("n_channels", [1, 2, 200])
def test_any_number_of_channels_is_whitened(rng, n_channels):
    X = correlated(rng, n_channels, (2, 40, 40))
    norm = WhiteningNormalizer(on_mismatch="ignore").fit(X)
    assert_covariance(norm, as_table(X))
    assert_close(norm.transform(X), map_oracle.whitened(X, X))


def test_pca_equals_scikit_learns_up_to_signs_and_ddof(backend, rng):
    X = correlated(rng).astype(np.float32)
    table = as_table(X)
    expected = PCA(whiten=True).fit_transform(table) * np.sqrt(len(table) / (len(table) - 1))
    Y = WhiteningNormalizer("pca", **backend.params).fit_transform(backend.put(X))
    found = as_table(backend.get(Y))
    assert_close(found * np.sign((found * expected).sum(0)), expected, 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_channels_of_very_different_sizes_are_all_whitened(rng, method):
    X = correlated(rng) * np.reshape([1e5, 1, 1e-3, 20], (4, 1, 1))
    table = as_table(WhiteningNormalizer(method).fit_transform(X))
    np.testing.assert_allclose(np.cov(table.T, ddof=0), np.eye(4), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_bytes_come_back_exactly(backend, rng, method):
    X = photographs(rng, 4, 32)
    norm = WhiteningNormalizer(method, **backend.params).fit(X[:2])
    back = norm.inverse_transform(norm.transform(backend.put(X)), dtype="uint8")
    np.testing.assert_array_equal(backend.get(back), X)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_grey_saved_as_rgb_gives_small_results(backend, rng, dtype):
    grey = photographs(rng, 3, 32)[:, :1]
    X = backend.put(grey.repeat(3, 1).astype(dtype))
    z = (grey - grey.mean()) / grey.std()
    zca = WhiteningNormalizer(**backend.params).fit_transform(X)
    assert_close(backend.get(zca), z.repeat(3, 1) / np.sqrt(3), 1e-5)
    pca = WhiteningNormalizer("pca", **backend.params).fit_transform(X)
    assert_close(backend.get(pca), np.hstack([z, 0 * z, 0 * z]), 1e-5)


def test_a_constant_channel_is_only_centred(rng):
    X = correlated(rng)
    X[:, 3] = 0.1
    norm = WhiteningNormalizer().fit(X)
    X[:, 3] = 2.1
    assert_close(norm.transform(X)[:, :3], map_oracle.whitened(X[:, :3], X[:, :3]))
    assert_close(norm.transform(X)[:, 3], np.full((6, 9, 11), 2.0))


def test_a_pixel_that_is_missing_in_one_channel_is_missing_in_all(backend, rng):
    X = correlated(rng)
    X[:, 3] = 0.1  # so that the matrix has zeros, which must not hide a missing pixel
    X[2, 3, 4, 5] = -99
    norm = WhiteningNormalizer(nodata=-99, **backend.params)
    Y = norm.fit_transform(backend.put(X))
    assert np.argwhere(np.isnan(backend.get(Y))).tolist() == [[2, c, 4, 5] for c in range(4)]
    X[2, :, 4, 5] = -99
    assert_close(backend.get(norm.inverse_transform(Y)), X)


@pytest.mark.parametrize("cause", ["small", "table", "mask", "disjoint channels"])
def test_too_few_pixels_are_refused_and_change_nothing(rng, cause):
    X = correlated(rng)
    norm = WhiteningNormalizer().fit(X)
    before = pickle.dumps(norm)
    mask = None
    if cause == "small":
        X = X[:1, :, :2, :2]
    elif cause == "table":
        X = X[:3, :, 0, 0]
    elif cause == "mask":
        mask = np.arange(6 * 99).reshape(6, 9, 11) < 4
    else:
        X[:3, 0] = np.nan
        X[3:, 1] = np.nan
    with pytest.raises(ValueError, match="too few for the covariance of 4.*at least 5"):
        norm.fit(X, mask=mask)
    assert pickle.dumps(norm) == before


def test_partial_fit_may_start_with_too_few_pixels(rng):
    X = correlated(rng)
    norm = WhiteningNormalizer().partial_fit(X[:, :, :1, :1][:2])
    with pytest.raises(ValueError, match="too few"):
        norm.transform(X)
    assert_covariance(norm.partial_fit(X), np.vstack([X[:2, :, 0, 0], as_table(X)]))


def test_a_group_with_too_few_pixels_is_named(rng):
    X = correlated(rng, size=(6, 2, 2))
    with pytest.raises(ValueError, match="Group 'b'.*too few"):
        GroupedNormalizer(WhiteningNormalizer()).fit(X, groups=list("aaaaab"))


def test_an_unknown_method_is_refused(rng):
    with pytest.raises(ValueError, match="method.*zca.*pca"):
        WhiteningNormalizer("cholesky").fit(correlated(rng))

"""Medians and their spreads, against scikit-learn and SciPy.

.ci/gpu collects this file without Dask or pandas, so the tests that need them import them.
"""

import numpy as np
import pytest
from scipy.stats import median_abs_deviation
from sklearn.preprocessing import RobustScaler

from imgnorm import PerImageNormalizer, RobustNormalizer, ZNormalizer
from tests.oracle import assert_close, standardised


def table(X):
    return X.transpose(0, 2, 3, 1).reshape(-1, X.shape[1]).astype(np.float64)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("params", [{}, {"quantile_range": (10, 95), "unit_variance": True}])
def test_integers_equal_robust_scaler(backend, rng, dtype, params):
    X = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (4, 3, 9, 10), dtype)
    X[:, 2, 1:] = 5  # a spread of 0
    norm, theirs = (
        RobustNormalizer(**params, **backend.params),
        RobustScaler(**params).fit(table(X)),
    )
    norm.partial_fit(backend.put(X[:1])).partial_fit(backend.put(X[1:]))
    np.testing.assert_array_equal(norm.center_, theirs.center_)
    np.testing.assert_allclose(norm.scale_, theirs.scale_, rtol=1e-14)
    assert_close(table(backend.get(norm.transform(backend.put(X)))), theirs.transform(table(X)))


@pytest.mark.parametrize("scale", [1, "normal"])
@pytest.mark.parametrize("n_images", [3, 4])
def test_the_median_absolute_deviation_equals_scipys(rng, scale, n_images):
    import dask.array

    X = rng.integers(0, 60000, (n_images, 2, 7, 9), "uint16")
    norm = RobustNormalizer(spread="mad", unit_variance=scale != 1).fit(dask.array.from_array(X, 2))
    np.testing.assert_allclose(norm.scale_, median_abs_deviation(table(X), scale=scale), rtol=1e-14)


def test_floats_are_within_the_documented_bound(rng):
    X = rng.lognormal(0, 2, (8, 1, 200, 200)).astype("float32")
    low, median, high = np.percentile(table(X), [25, 50, 75])
    assert abs(RobustNormalizer().fit(X).scale_ - (high - low)) <= 2**-8 * (low + high)
    norm, spread = RobustNormalizer(spread="mad").fit(X), median_abs_deviation(table(X))
    assert abs(norm.center_ - median) <= 2**-8 * median
    assert abs(norm.scale_ - spread) <= 2**-8 * (2 * median + spread)


def test_each_image_by_its_own_median_inside_a_mask(rng):
    X, mask = rng.integers(0, 4000, (3, 2, 8, 8), "uint16"), rng.random((8, 8)) < 0.6
    low, median, high = np.percentile(X[..., mask], [25, 50, 75], -1)[..., None, None]
    assert_close(PerImageNormalizer("robust").transform(X, mask=mask), (X - median) / (high - low))


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_several_nodata_values_are_left_out_and_the_first_comes_back(backend, rng, dtype):
    X = rng.integers(0, 9, (3, 2, 8, 8)).astype(dtype)
    is_missing = np.isin(X, [7, 0])
    norm = ZNormalizer(nodata=[7, 0, -1e9], **backend.params)
    for _ in range(2):
        Y = norm.fit_transform(backend.put(X))
        assert_close(backend.get(Y), standardised(np.where(is_missing, np.nan, X)))
    restored = backend.get(norm.inverse_transform(Y, dtype="int16"))
    assert np.array_equal(restored, np.where(is_missing, 7, X))
    own = PerImageNormalizer(nodata=(7, 0), **backend.params).transform(backend.put(X[:1]))
    assert_close(backend.get(own), standardised(np.where(is_missing, np.nan, X)[:1]))

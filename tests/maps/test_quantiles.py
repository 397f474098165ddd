"""QuantileNormalizer, against scikit-learn's QuantileTransformer."""

import pickle

import numpy as np
import pytest
from sklearn.preprocessing import QuantileTransformer

from imgnorm import QuantileNormalizer
from tests.map_oracle import as_images, as_table
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:n_quantiles")
DISTRIBUTIONS = ["uniform", "normal"]


def skewed(rng, dtype, shape=(5, 2, 20, 30)):
    """Return images with a long tail, a black background and a level that many pixels share."""
    X = rng.lognormal(3 if dtype == "uint8" else 6, 1, shape)
    X[:, :, :2] = 0
    X[:, :, 2:5] = 30
    return X.clip(0, 255 if dtype == "uint8" else 30000).astype(dtype)


def transformer_for(X, distribution="uniform", n_quantiles=1000):
    transformer = QuantileTransformer(
        output_distribution=distribution, n_quantiles=n_quantiles, subsample=None
    )
    return transformer.fit(as_table(X))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_it_equals_the_quantile_transformer(backend, rng, distribution, dtype):
    X = skewed(rng, dtype)
    later = skewed(rng, dtype)
    theirs = transformer_for(X, distribution)
    norm = QuantileNormalizer(distribution, **backend.params)
    norm.partial_fit(backend.put(X[:2])).partial_fit(backend.put(X[2:]))
    np.testing.assert_allclose(norm.quantiles_, theirs.quantiles_, rtol=1e-12)
    np.testing.assert_array_equal(norm.references_, theirs.references_)
    assert norm.n_quantiles_ == theirs.n_quantiles_

    for images in (X, later):
        expected = as_images(theirs.transform(as_table(images)), images)
        assert_close(backend.get(norm.transform(backend.put(images))), expected)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_inverse_equals_the_quantile_transformers(backend, rng, distribution):
    X = skewed(rng, "uint16")
    Y = rng.normal(0.5, 1.5, X.shape)
    expected = as_images(transformer_for(X, distribution).inverse_transform(as_table(Y)), Y)
    norm = QuantileNormalizer(distribution, **backend.params).fit(X)
    assert_close(backend.get(norm.inverse_transform(backend.put(Y))), expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_fitted_integers_come_back_exactly(rng, distribution, dtype):
    X = skewed(rng, dtype)
    norm = QuantileNormalizer(distribution).fit(X)
    np.testing.assert_array_equal(norm.inverse_transform(norm.transform(X), dtype=dtype), X)


def test_there_are_no_more_quantiles_than_pixels(rng):
    X = rng.random((1, 2, 3, 4))
    norm = QuantileNormalizer().fit(X)
    assert norm.quantiles_.shape == (12, 2)
    assert_close(norm.transform(X), as_images(transformer_for(X).transform(as_table(X)), X))


def test_weights_count_as_repeats_and_a_mask_leaves_pixels_out(rng):
    X = skewed(rng, "uint16")
    weights = [2, 0, 1, 3, 1]
    mask = rng.random((5, 20, 30)) < 0.6
    seen = np.where(mask[:, None], X, np.nan).repeat(weights, 0)
    norm = QuantileNormalizer().fit(X, sample_weight=weights, mask=mask)
    np.testing.assert_allclose(norm.quantiles_, transformer_for(seen).quantiles_, rtol=1e-12)


DRAWS = {
    "uniform": lambda rng, size: rng.random(size),
    "normal": lambda rng, size: rng.normal(0, 1, size),
    "lognormal": lambda rng, size: rng.lognormal(0, 3, size),
    "offset": lambda rng, size: rng.normal(290, 5, size),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_floats_with_too_many_values_stay_within_the_documented_bound(rng, draw):
    X = draw(rng, (2, 1, 400, 400)).astype(np.float32)
    theirs = transformer_for(X)
    norm = QuantileNormalizer().fit(X)
    np.testing.assert_allclose(norm.quantiles_, theirs.quantiles_, rtol=2.5e-4)
    some = X[:1, :, :100]
    expected = as_images(theirs.transform(as_table(some)), some)
    np.testing.assert_allclose(norm.transform(some), expected, rtol=0, atol=1e-4)


def test_a_shared_value_among_too_many_others_stays_within_its_own_shares(rng):
    X = rng.random((1, 1, 400, 400), np.float32)
    X[:, :, :100] = 0.3
    share = QuantileNormalizer().fit_transform(X)[0, 0, 0, 0]
    assert (X[0, 0, 0, 0] > X).mean() - 1e-3 < share < (X[0, 0, 0, 0] >= X).mean() + 1e-3


@pytest.mark.parametrize(("distribution", "lowest"), [("uniform", 0), ("normal", -5.199338)])
def test_a_constant_channel_gives_the_lowest_result(backend, rng, distribution, lowest):
    X = skewed(rng, "uint8")
    X[:, 1] = 9
    norm = QuantileNormalizer(distribution, **backend.params)
    Y = norm.fit_transform(backend.put(X))
    assert_close(backend.get(Y)[:, 1], np.full((5, 20, 30), lowest))
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint8")), X)


def test_the_distribution_may_change_after_fit_but_not_the_number_of_quantiles(rng):
    X = skewed(rng, "uint8")
    norm = QuantileNormalizer().fit(X).set_params(output_distribution="normal")
    expected = transformer_for(X, "normal").transform(as_table(X))
    assert_close(norm.transform(X), as_images(expected, X))
    with pytest.raises(ValueError, match="n_quantiles is 5.*fit again"):
        norm.set_params(n_quantiles=5).transform(X)


@pytest.mark.parametrize(
    "params", [{"output_distribution": "gauss"}, {"n_quantiles": 1}, {"n_quantiles": 2.5}]
)
def test_a_bad_parameter_is_refused(rng, params):
    with pytest.raises((ValueError, TypeError), match=next(iter(params))):
        QuantileNormalizer(**params).fit(skewed(rng, "uint8"))


def test_an_empty_mask_is_refused_and_changes_nothing(rng):
    X = skewed(rng, "uint8")
    norm = QuantileNormalizer().fit(X)
    before = pickle.dumps(norm)
    with pytest.raises(ValueError, match="no valid pixel"):
        norm.fit(X, mask=np.zeros((5, 20, 30), bool))
    assert pickle.dumps(norm) == before


def test_bytes_hold_a_uniform_result_but_not_a_normal_one(rng):
    X = skewed(rng, "uint16")
    expected = 255 * as_images(transformer_for(X).transform(as_table(X)), X)
    Y = QuantileNormalizer(dtype="uint8").fit_transform(X)
    np.testing.assert_allclose(Y, expected, rtol=0, atol=0.501)
    with pytest.raises(ValueError, match="uint8"):
        QuantileNormalizer("normal", dtype="uint8").fit_transform(X)

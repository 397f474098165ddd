"""HistogramMatcher, against scikit-image and float64 NumPy. tests/integrations has TorchIO."""

import pickle

import numpy as np
import pytest
from PIL import Image

from imgnorm import GroupedNormalizer, HistogramMatcher
from tests import map_oracle
from tests.oracle import assert_close
from tests.photographs import photographs

ORACLES = {"exact": map_oracle.matched, "nyul": map_oracle.matched_by_landmarks}


def by_scikit_image(X, reference):
    """Match plane by plane, since with a channel axis it would round to X's type."""
    match_histograms = pytest.importorskip("skimage.exposure").match_histograms
    return np.array([list(map(match_histograms, image, reference)) for image in X])


def as_type(X, dtype, rng):
    if dtype == "uint8":
        return X
    levels = 120 * (X + rng.random(X.shape))
    if dtype == "int16":
        levels -= 9000
    return levels.astype(dtype)


@pytest.fixture
def X(rng):
    """Images with gammas of their own, whose landmarks do not tie."""
    gammas = rng.uniform(0.5, 1.5, (4, 3, 1, 1))
    return (250 * rng.random((4, 3, 14, 15)) ** gammas).astype(np.uint8)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32", "float64"])
def test_one_reference_image_gives_what_scikit_image_does(backend, rng, dtype):
    X = as_type(photographs(rng, 3, 32), dtype, rng)
    reference = as_type(photographs(rng, 1, 40)[0], dtype, rng)
    norm = HistogramMatcher(**backend.params).fit(backend.put(reference))
    assert_close(backend.get(norm.transform(backend.put(X))), by_scikit_image(X, reference))


def test_a_dataset_is_one_large_reference(X):
    norm = HistogramMatcher().fit([X[0], X[1, :, :5]]).partial_fit(X[2:3])
    reference = np.hstack([X[0], X[1, :, :5], X[2]])
    assert_close(norm.transform(X), by_scikit_image(X, reference))


@pytest.mark.parametrize("kind", ["channels last", "grey", "picture", "file"])
def test_the_reference_may_be_any_single_image(X, kind, tmp_path):
    picture = Image.fromarray(X[0].transpose(1, 2, 0))
    picture.save(tmp_path / "reference.png")
    expected = by_scikit_image(X, X[0])
    if kind == "channels last":
        norm = HistogramMatcher(layout="NHWC", output_layout="NCHW").fit(np.asarray(picture))
        assert_close(norm.transform(X.transpose(0, 2, 3, 1)), expected)
    elif kind == "grey":
        assert_close(HistogramMatcher(layout="NHW").fit(X[0, 1]).transform(X[:, 1]), expected[:, 1])
    else:
        reference = picture if kind == "picture" else tmp_path / "reference.png"
        assert_close(HistogramMatcher().fit(reference).transform(X), expected)


def test_a_float_reference_with_too_many_values_stays_within_the_documented_bound(rng):
    reference = rng.lognormal(0, 3, (1, 500, 600)).astype(np.float32)
    X = rng.random((1, 1, 100, 100), np.float32)
    Y = HistogramMatcher().fit(reference).transform(X)
    expected = by_scikit_image(X, reference)
    np.testing.assert_allclose(Y, expected, rtol=2e-3)


@pytest.mark.parametrize("source", ["uint8", "float32"])
def test_an_integer_result_holds_the_references_levels(backend, X, source):
    reference = X[0].astype(np.uint16) * 16
    norm = HistogramMatcher(dtype="uint16", **backend.params).fit(reference)
    Y = backend.get(norm.transform(backend.put(X.astype(source))))
    assert Y.dtype == np.uint16
    np.testing.assert_allclose(Y, by_scikit_image(X, reference), rtol=0, atol=0.501)


@pytest.mark.parametrize("factor", [16.0, 1 / 255])
def test_a_type_that_cannot_hold_those_levels_is_refused(X, factor):
    with pytest.raises(ValueError, match="uint8 cannot hold its levels"):
        HistogramMatcher(dtype="uint8").fit(X * factor).transform(X)


@pytest.mark.parametrize("method", ORACLES)
def test_input_in_any_range_is_matched(X, method):
    norm = HistogramMatcher(method).fit(X)
    expected = ORACLES[method](X / 1, X / 1)
    for other in (X / 256, X.astype(np.uint16) * 4, X * 100.0 - 1000):
        assert_close(norm.transform(other), expected, 2e-5)


def test_landmarks_are_learned_from_scans_in_different_units(X):
    norm = HistogramMatcher("nyul").fit([X[0], X[1] / 255, X[2].astype(np.uint16) * 200])
    np.testing.assert_allclose(norm.landmarks_, map_oracle.landmarks_of(X[:3] / 1), atol=1e-9)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("method", ORACLES)
def test_a_mask_gives_the_distribution_and_every_pixel_is_mapped(backend, X, rng, method, dtype):
    X = X.astype(dtype)
    mask = rng.random((4, 14, 15)) < 0.6
    inside = np.where(mask[:, None], X / np.float64(1), np.nan)
    norm = HistogramMatcher(method, **backend.params).fit(backend.put(X), mask=backend.put(mask))
    Y = norm.transform(backend.put(X), mask=backend.put(mask))
    assert_close(backend.get(Y), ORACLES[method](X / np.float64(1), inside, inside), 2e-5)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("method", ORACLES)
def test_each_channels_mask_follows_bgr_input_beside_nodata(backend, X, rng, method, dtype):
    mask = rng.random(X.shape) < 0.7
    X[:, :, 3] = 255
    x = np.where(X == 255, np.nan, X)
    inside = np.where(mask, x, np.nan)
    norm = HistogramMatcher(method, input_order="BGR", nodata=255, **backend.params)
    bgr = backend.put(X.astype(dtype)[:, ::-1])
    Y = norm.fit_transform(bgr, mask=backend.put(mask[:, ::-1]))
    assert_close(backend.get(Y), ORACLES[method](x, inside, inside), 2e-5)


def test_masks_follow_a_list_and_a_dask_array(X, rng):
    import dask.array

    mask = rng.random((4, 14, 15)) < 0.6
    expected = map_oracle.matched(X / 1, X / 1, np.where(mask[:, None], X, np.nan))
    norm = HistogramMatcher().fit(X)
    assert_close(np.stack(norm.transform(list(X), mask=list(mask))), expected)
    lazy = norm.transform(dask.array.from_array(X, (3, 1, 5, 15)), mask=mask)
    assert_close(lazy.compute(), expected)


@pytest.mark.parametrize("method", ORACLES)
def test_an_empty_or_forgotten_mask_is_refused_and_changes_nothing(X, method):
    mask = np.ones((4, 14, 15), bool)
    norm = HistogramMatcher(method).fit(X, mask=mask)
    before = pickle.dumps(norm)
    out = np.zeros(X.shape, np.float32)
    with pytest.raises(ValueError, match="mask"):
        norm.transform(X, out=out)
    with pytest.raises(ValueError, match="no valid pixel"):
        norm.fit(X, mask=~mask)
    mask[2] = False
    with pytest.raises(ValueError, match="selects no pixel of image 2"):
        norm.transform(X, out=out, mask=mask)
    assert pickle.dumps(norm) == before
    assert not out.any()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_constant_image_gives_the_documented_level(backend, X, dtype):
    flat = backend.put(np.full((1, 3, 4, 5), 40, dtype))
    exact = HistogramMatcher(**backend.params).fit(X).transform(flat)
    assert_close(backend.get(exact)[0, :, 1, 1], X.max((0, 2, 3)))
    nyul = HistogramMatcher("nyul", **backend.params).fit(X).transform(flat)
    assert_close(backend.get(nyul)[0, :, 1, 1], map_oracle.landmarks_of(X / 1)[:, -2])


def test_constant_images_are_left_out_of_the_landmarks(X):
    flat = np.full_like(X[:1], 40)
    norm = HistogramMatcher("nyul").fit(np.concatenate([X, flat]))
    np.testing.assert_allclose(norm.landmarks_, map_oracle.landmarks_of(X / 1))
    uniform = (np.array(map_oracle.LANDMARKS) - 1) * 100 / 98
    np.testing.assert_allclose(norm.fit(flat).landmarks_, [uniform] * 3)


def test_an_infinity_is_refused(X):
    floats = X.astype(np.float32)
    floats[1, 1, 1, 1] = np.inf
    with pytest.raises(ValueError, match="inf"):
        HistogramMatcher().fit(X).transform(floats)


def test_it_says_why_it_has_no_inverse_and_no_groups(X):
    norm = HistogramMatcher().fit(X)
    with pytest.raises(AttributeError, match="discards.*no inverse"):
        norm.inverse_transform(X)
    with pytest.raises(TypeError, match="use QuantileNormalizer"):
        GroupedNormalizer(norm).fit(X, groups="a")


def test_an_unknown_or_changed_method_is_refused(X):
    with pytest.raises(ValueError, match="method.*exact.*nyul"):
        HistogramMatcher("fast").fit(X)
    with pytest.raises(ValueError, match="method is 'nyul'.*fit again"):
        HistogramMatcher().fit(X).set_params(method="nyul").transform(X)

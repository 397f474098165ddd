"""NaN, nodata, masks and masked arrays."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from imgnorm import FixedNormalizer, MeanImageSubtractor, MinMaxNormalizer, ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics, from_nchw, standardised, to_nchw


@pytest.fixture
def X(rng):
    return rng.integers(1, 200, (3, 3, 9, 11))


@pytest.fixture
def gaps(rng, X):
    gaps = rng.random(X.shape) < 0.3
    gaps[0, 1] = True
    return gaps


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("uint8", 0), ("uint16", 65535), ("int64", -1), ("float16", np.nan), ("float32", -3.4e38)],
)
@pytest.mark.parametrize(("layout", "fill_value"), [("NCHW", None), ("NHWC", -7)])
def test_nodata_is_left_out_filled_and_restored(
    backend, X, gaps, dtype, nodata, layout, fill_value
):
    stored = from_nchw(np.where(gaps, nodata, X), layout).astype(dtype, order="C")
    known = np.where(gaps, np.nan, X)
    norm = ZNormalizer(nodata=nodata, fill_value=fill_value, layout=layout, dtype="float32")
    Y = norm.set_params(**backend.params).fit_transform(backend.put(stored))
    assert_exact_statistics(norm, known)
    assert_array_equal(norm.n_pixels_seen_, (~gaps).sum((0, 2, 3)))
    expected = np.where(gaps, fill_value or np.nan, standardised(known))
    assert_close(to_nchw(backend.get(Y), layout), expected)
    if fill_value is None:
        restored = backend.get(norm.inverse_transform(Y, dtype=dtype))
        assert_array_equal(restored[from_nchw(gaps, layout)], stored[from_nchw(gaps, layout)])
        assert_allclose(restored, stored, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "nodata", "value"),
    [("uint8", -9999, 241), ("uint8", 1.5, 1), ("int16", 65535, -1), ("float32", 1e-60, 0)],
)
def test_nodata_that_the_type_cannot_hold_matches_nothing(backend, dtype, nodata, value):
    X = backend.put(np.full((1, 1, 2, 2), value, dtype))
    assert ZNormalizer(nodata=nodata, **backend.params).fit(X).n_pixels_seen_ == 4
    assert_array_equal(
        backend.get(FixedNormalizer(nodata=nodata, **backend.params).transform(X)), value
    )


def test_nodata_is_compared_before_large_integers_are_rounded(backend):
    X = np.array([[[[2**62, 2**62 + 1]]]])
    assert ZNormalizer(nodata=2**62, **backend.params).fit(backend.put(X)).n_pixels_seen_ == 1


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_mask(backend, X, gaps, layout, per_channel, dtype):
    gaps = gaps if per_channel else gaps[:, :1].repeat(3, axis=1)
    mask = from_nchw(~gaps, layout).copy() if per_channel else ~gaps[:, 0]
    stored = from_nchw(np.where(gaps, 255 if dtype == "uint8" else np.inf, X), layout)
    for given in (mask, backend.put(mask)):
        norm = ZNormalizer(layout=layout, **backend.params)
        with np.errstate(invalid="ignore"):  # the interpreter computes on hidden pixels too
            norm.fit(backend.put(stored.astype(dtype, order="C")), mask=given)
        assert_exact_statistics(norm, np.where(gaps, np.nan, X))


def test_a_list_of_masks(X, gaps):
    gaps[2] = False
    norm = ZNormalizer().fit(list(X), mask=[~gaps[0], torch.from_numpy(~gaps[1]), None])
    assert_exact_statistics(norm, np.where(gaps, np.nan, X))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int32"])
def test_a_masked_array_keeps_its_mask(backend, rng, X, gaps, dtype):
    masked = np.ma.MaskedArray(X.astype(dtype), gaps)
    params = {"device": "cuda"} if backend.name == "cuda" else backend.params
    norm = ZNormalizer(fill_value=0, **params)
    Y = norm.fit_transform(masked)
    assert type(Y) is np.ndarray
    assert_close(Y, np.nan_to_num(standardised(np.where(gaps, np.nan, X))))

    mask = rng.random(X.shape) < 0.8
    norm.set_params(nodata=5).fit(masked, mask=mask)
    assert_exact_statistics(norm, np.where(gaps | ~mask | (X == 5), np.nan, X))


def test_an_image_with_no_valid_pixel_has_no_spread_to_average(X, gaps):
    known = np.ma.MaskedArray(X, gaps)
    norm = ZNormalizer(std_method="mean_of_stds").fit(known)
    assert_allclose(norm.std_, known.std((2, 3)).mean(0))


def test_a_channel_with_no_valid_pixel_is_reported_when_used(X):
    holed = X.astype(float)
    holed[:, 1] = np.nan
    norm = ZNormalizer().fit(holed)
    with pytest.raises(ValueError, match=r"Channel\(s\) \[1\] had no valid pixel"):
        norm.transform(X)
    assert_exact_statistics(norm.partial_fit(X), np.concatenate([holed, X]))


def test_integer_output_needs_a_fill_value_that_it_can_hold(backend):
    X = np.array([[[[0.2, -1]]]], "float32")
    norm = FixedNormalizer(dtype="uint8", nodata=-1, **backend.params)
    with pytest.raises(ValueError, match="Pass a fill_value"):
        norm.transform(backend.put(X))
    with pytest.raises(ValueError, match="Pass a fill_value"):
        FixedNormalizer(dtype="uint8").transform(np.ma.MaskedArray(X))
    with pytest.raises(ValueError, match="cannot hold fill_value=-1"):
        norm.set_params(fill_value=-1).transform(backend.put(X))
    Y = norm.set_params(fill_value=9).transform(backend.put(X))
    assert_array_equal(backend.get(Y).ravel(), [51, 9])


def with_true_as(byte, flags):
    """Pillow's 1-bit images store True as 255, and a view of bytes may hold anything."""
    return (flags * np.uint8(byte)).view(bool)


@pytest.mark.parametrize("byte", [255, 2])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("given_as", ["mask", "masked array", "both"])
def test_any_byte_but_zero_is_true(backend, X, gaps, byte, dtype, given_as):
    known, X = np.where(gaps, np.nan, X), X.astype(dtype)
    mask = None if given_as == "masked array" else with_true_as(byte, ~gaps)
    X = backend.put(X) if given_as == "mask" else np.ma.array(X, mask=with_true_as(byte, gaps))
    norm = ZNormalizer(**backend.params).fit(X, mask=mask)
    assert_exact_statistics(norm, known)
    if given_as != "mask":
        assert_close(np.ma.filled(norm.transform(X), np.nan), standardised(known))
    ranges = MinMaxNormalizer(percentiles=(10, 90), **backend.params).fit(X, mask=mask)
    assert_allclose(ranges.high_, np.nanpercentile(known, 90, (0, 2, 3)), 1e-6)
    mean_image = MeanImageSubtractor(**backend.params).fit(X, mask=mask).mean_image_
    seen = ~gaps.all(0)
    assert_allclose(mean_image[seen], np.nanmean(known[:, seen], 0), 1e-6)


@pytest.mark.parametrize("byte", [255, 2])
def test_any_byte_but_zero_is_a_white_pixel(backend, gaps, byte):
    X = backend.put(with_true_as(byte, gaps))
    norm = ZNormalizer(**backend.params).fit(X)
    assert_exact_statistics(norm, gaps.astype(int))
    assert_close(backend.get(norm.transform(X)), standardised(gaps))

"""DataArrays, plain and backed by Dask."""

import numpy as np
import pytest
import xarray as xr

import imgnorm
from imgnorm import JitterNormalizer, VGG16MeanSubtractor, ZNormalizer
from tests.oracle import VGG16_MEAN, assert_close, assert_exact_statistics, from_nchw, standardised
from tests.sources.cases import LEARNERS, assert_learned, expected_jitter, random_jitter


@pytest.fixture(params=["plain", "dask"])
def labelled(request, X):
    array = xr.DataArray(
        X,
        dims=("time", "band", "y", "x"),
        coords={"band": ["R", "G", "B"], "y": np.arange(10), "x": np.arange(12) * 30},
        name="radiance",
        attrs={"units": "counts"},
    )
    return array.chunk(time=3, band=2, x=7) if request.param == "dask" else array


@pytest.mark.parametrize("name", ["pooled", "stds", "percentiles", "mean image"])
def test_a_labelled_mask_is_used(X, labelled, name):
    norm = LEARNERS[name]().fit(labelled, mask=labelled.sel(band="R") > 20)
    assert_learned(norm, name, X, valid=X[:, :1] > 20)


def test_dimensions_follow_the_layout_and_stale_units_go(X, labelled):
    norm = ZNormalizer(output_layout="NHWC")
    Y = norm.fit_transform(labelled)
    assert (Y.dims, Y.name, Y.attrs) == (("time", "y", "x", "band"), "radiance", {})
    assert (Y.chunks is None) == (labelled.chunks is None)
    assert_close(Y.values, from_nchw(standardised(X), "NHWC"))
    xr.testing.assert_equal(norm.inverse_transform(Y, dtype="uint8"), labelled)


def test_band_names_follow_reordered_channels(X, labelled):
    norm = VGG16MeanSubtractor(input_order="GRB")
    Y = norm.transform(labelled.sel(band=["G", "R", "B"]))
    assert Y.band.values.tolist() == ["B", "G", "R"]
    assert_close(Y.values, X[:, ::-1] - VGG16_MEAN, 2e-5)
    back = norm.inverse_transform(Y, dtype="uint8")
    xr.testing.assert_equal(back, labelled.sel(band=["G", "R", "B"]))


def test_coordinates_follow_the_mirror(X, labelled):
    Y = JitterNormalizer(ZNormalizer(), mirror=True).fit_transform(labelled)
    assert Y.x[0] == 330
    assert_close(Y.sortby("x").values, standardised(X))


def test_a_random_mirror_leaves_no_false_coordinates(X, labelled):
    Y, drawn = random_jitter().fit(X).augment(labelled, return_params=True)
    assert set(Y.coords) == {"band", "y"}
    assert_close(Y.values, expected_jitter(X, drawn))


@pytest.mark.parametrize("dimension", ["band", "channel"])
def test_a_selected_band_gets_a_channel_axis_and_loses_it_again(X, labelled, dimension):
    red = labelled.rename(band=dimension).sel({dimension: "R"})
    norm = ZNormalizer(layout="NHW", output_layout="NCHW")
    Y = norm.fit_transform(red)
    assert Y.dims == ("time", "channel", "y", "x")
    assert_close(Y.values, standardised(X[:, :1]))
    xr.testing.assert_equal(norm.inverse_transform(Y, dtype="uint8"), red)


def test_a_store_given_as_out_is_not_read_back(X, put):
    out = put("h5py", np.zeros(X.shape, np.float32))
    assert ZNormalizer().fit(X).transform(xr.DataArray(X), out=out) is out
    assert_close(out[...], standardised(X))


def levels(values, **attrs):
    coords = {"level": [500, 850], "y": np.arange(4), "x": np.arange(4)}
    return xr.DataArray(values, coords, ("time", "level", "y", "x"), attrs=attrs)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "attrs", [{"_FillValue": -99, "missing_value": -9}, {"missing_value": np.array([-9.0, -99.0])}]
)
def test_declared_fill_values_are_missing(rng, attrs, lazy):
    values = rng.integers(100, 200, (3, 2, 4, 4)).astype("int16")
    values[0, :, 0], values[1, :, 1] = -99, -9
    expected, given = np.where(values < 0, np.nan, values), levels(values, **attrs)
    given = given.chunk(time=2) if lazy else given
    assert_close(ZNormalizer().fit_transform(given).values, standardised(expected))
    assert_exact_statistics(ZNormalizer().fit(list(given)), expected)


def test_a_mask_goes_by_names_and_labels_or_else_by_position(rng):
    values, mask = rng.random((3, 2, 4, 4)), np.triu(np.ones((4, 4), bool))
    named = xr.DataArray(mask, {"y": np.arange(4), "x": np.arange(4)}, ("y", "x"))
    for given in (named.T, named[::-1], xr.DataArray(mask, dims=("b", "a"))):
        norm = ZNormalizer().fit(levels(values), mask=given)
        assert_exact_statistics(norm, np.where(mask, values, np.nan))


def test_a_plain_mask_is_reordered_with_its_dataarray(rng):
    values = rng.random((3, 2, 4, 4))
    given = levels(values)
    other = given.isel(level=[1, 0]).transpose(..., "x", "y")
    mask, kept = other.values > 0.3, np.where(values > 0.3, values, np.nan)
    norm = ZNormalizer().fit(given, mask=values > 0.3).partial_fit(other, mask=mask)
    assert_close(norm.mean_, np.nanmean(kept, (0, 2, 3)))
    offset, _ = imgnorm.PerImageNormalizer().fit(given).statistics(other, mask=mask)
    assert_close(offset, np.nanmean(kept, (2, 3)))


def test_channel_labels_are_learned_saved_and_compared(rng, tmp_path):
    given = levels(rng.random((3, 2, 4, 4)))
    imgnorm.save(ZNormalizer().fit(given), tmp_path / "norm.json")
    norm = imgnorm.load(tmp_path / "norm.json").partial_fit(given.values)
    norm.transform(given.assign_coords(level=[500.0, 850.0]))
    assert_close(norm.transform(given.isel(level=[1, 0])), standardised(given.values))
    dated = given.assign_coords(level=[20240101.0, 20240102.0])
    for use in (norm.transform, norm.partial_fit, lambda X: norm.merge(ZNormalizer().fit(X))):
        with pytest.raises(ValueError, match=r"labelled \['20240101', '20240102'\].*'500'"):
            use(dated)


def scene(rng):
    values = rng.random((4, 3, 3, 3)) * np.reshape([1, 2, 3], (3, 1, 1))
    return xr.DataArray(values, {"band": ["r", "g", "b"]}, ("time", "band", "y", "x"))


@pytest.mark.parametrize("wrap", [lambda norm: norm, imgnorm.JitterNormalizer])
def test_bands_and_axes_go_by_their_names_after_the_fit(rng, wrap):
    X = scene(rng)
    muddled = X.sel(band=["g", "b", "r"]).transpose("x", "y", "time", "band")
    norm, expected = (
        wrap(ZNormalizer()).fit(X[:2]).partial_fit(muddled[:, :, 2:]),
        standardised(X.values),
    )
    Y = norm.transform(muddled)
    assert (Y.dims, Y.band.values.tolist()) == (X.dims, ["r", "g", "b"])
    assert_close(Y, expected)
    assert_close(norm.transform([muddled.isel(time=0)])[0], expected[0])
    assert_close(norm.inverse_transform(Y.sel(band=["b", "r", "g"]).T), X)


def test_a_stream_follows_its_first_item_and_labels_outlast_a_new_input_order(rng):
    X = scene(rng)
    norm = ZNormalizer().fit(iter([X[:2], X[2:].sel(band=["b", "g", "r"]).T]))
    assert_exact_statistics(norm, X.values)
    assert_close(norm.set_params(input_order="BGR").transform(X), standardised(X.values))


def test_dates_are_not_taken_for_bands(rng):
    X = scene(rng)
    stacked = X.to_dataset("band").to_dataarray("band")
    with pytest.raises(ValueError, match="takes 'band' for N.*layout"):
        ZNormalizer().fit(stacked)
    assert_exact_statistics(ZNormalizer(layout="CNHW").fit(stacked), X.values)


@pytest.mark.parametrize("attribute", ["_FillValue", "nodata"])
@pytest.mark.parametrize("chunks", [None, 2])
def test_fill_values_do_not_become_zero_in_integers(chunks, attribute):
    X = xr.DataArray(np.int16([[[[-9, 50, 100]]]]), attrs={attribute: -9})
    X, norm = (
        X if chunks is None else X.chunk(chunks),
        imgnorm.FixedNormalizer(0, 255, dtype="uint8"),
    )
    with pytest.raises(ValueError, match="no NaN.*fill_value"):
        norm.transform(X).compute()
    assert norm.set_params(fill_value=7).transform(X).values.ravel().tolist() == [7, 50, 100]


def test_an_inverse_to_integers_does_not_lose_the_fill_value():
    X = xr.DataArray(np.int16([[[[-9, 50, 100]]]]), attrs={"_FillValue": -9})
    norm = ZNormalizer().fit(X)
    with pytest.raises(ValueError, match="int16 has no NaN.*nodata"):
        norm.inverse_transform(norm.transform(X), dtype="int16")
    norm = ZNormalizer(nodata=-9).fit(X)
    assert np.array_equal(norm.inverse_transform(norm.transform(X), dtype="int16"), X)


def test_nan_in_a_lazy_array_does_not_become_zero():
    X = xr.DataArray(np.array([[[[np.nan, 0.2]]]])).chunk(1)
    with pytest.raises(ValueError, match="uint8 has no NaN.*fill_value"):
        imgnorm.FixedNormalizer(dtype="uint8").transform(X).compute()


@pytest.mark.parametrize(
    ("key", "holder"),
    [
        (None, lambda X: [{"image": X}]),
        (None, lambda X: [(X, 7)]),
        (None, lambda X: [None, X]),
        ("scene", lambda X: [{"scene": X}]),
    ],
)
def test_bands_go_by_their_names_among_other_things(rng, key, holder):
    X = scene(rng)
    muddled = X.sel(band=["g", "b", "r"]).transpose("x", "y", "time", "band")
    norm = ZNormalizer(key=key).fit(holder(X))
    assert_close(norm.transform(holder(muddled))[-1], standardised(X.values))


@pytest.mark.parametrize("wrap", [lambda norm: norm, imgnorm.JitterNormalizer])
def test_padding_goes_by_the_fitted_bands_too(rng, wrap):
    X = scene(rng)
    muddled = [image.sel(band=["b", "r", "g"]) for image in X]
    padded = imgnorm.pad_images(muddled, normalizer=wrap(ZNormalizer()).fit(X))
    assert_close(padded.images, standardised(X.values))


def test_a_mask_that_cannot_follow_a_transposed_array_stops(rng):
    X, mask = scene(rng), np.tri(3, dtype=bool)
    norm, turned = ZNormalizer().fit(X, mask=mask), X.transpose("time", "band", "x", "y")
    with pytest.raises(ValueError, match="mask has no names.*DataArray"):
        norm.partial_fit(turned, mask=mask.T)
    norm.partial_fit(turned, mask=xr.DataArray(mask.T, dims=("x", "y")))
    assert_exact_statistics(norm, np.where(mask, X.values, np.nan))

"""GroupedNormalizer.harmonize, against float64 NumPy. tests/sources runs it on each kind of X."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from imgnorm import (
    GroupedNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    QuantileNormalizer,
    WhiteningNormalizer,
    ZNormalizer,
)
from tests import map_oracle
from tests.oracle import assert_close, standardised

SITES = np.array(["north", "south", "south", "north", "south", "east"])
NORTH = SITES == "north"


def make_images():
    """Return bytes that never reach 0 or 255, with a mix of channels for each site."""
    rng = np.random.default_rng(0)
    images = rng.uniform(30, 120, (6, 3, 9, 11))
    for site in sorted(set(SITES)):
        mixing = 0.9 * np.eye(3) + rng.uniform(0, 0.35, (3, 3))
        images[site == SITES] = np.einsum("dc,nchw->ndhw", mixing, images[site == SITES])
    return images.astype(np.uint8)


X = make_images()


def each_channel(function, x):
    return function(x, (0, 2, 3), keepdims=True)


def by_moments(own, target):
    return standardised(own) * each_channel(np.nanstd, target) + each_channel(np.nanmean, target)


def by_log_moments(own, target):
    return np.exp(by_moments(np.log(own), np.log(target)))


def by_quantiles(own, target):
    return map_oracle.from_uniform(map_oracle.to_uniform(own, own, 33), target, 33)


def by_covariance(own, target):
    return map_oracle.coloured(map_oracle.whitened(own, own), target)


def by_extremes(own, target):
    shares = (own - each_channel(np.min, own)) / each_channel(np.ptp, own)
    return shares * each_channel(np.ptp, target) + each_channel(np.min, target)


METHODS = {
    "z": (ZNormalizer, {}, by_moments),
    "auto": (ZNormalizer, {"max_value": "auto"}, by_moments),
    "log": (ZNormalizer, {"stretch": "log"}, by_log_moments),
    "uniform": (QuantileNormalizer, {"n_quantiles": 33}, by_quantiles),
    "normal": (
        QuantileNormalizer,
        {"n_quantiles": 33, "output_distribution": "normal"},
        by_quantiles,
    ),
    "zca": (WhiteningNormalizer, {}, by_covariance),
    "pca": (WhiteningNormalizer, {"method": "pca"}, by_covariance),
    "min max": (MinMaxNormalizer, {"dtype": "uint8"}, by_extremes),
    "mean image": (MeanImageSubtractor, {}, lambda own, target: own - own.mean(0) + target.mean(0)),
}
MAIN_METHODS = ["z", "uniform", "zca"]


def grouped(method, **params):
    make, own_params, _ = METHODS[method]
    return GroupedNormalizer(make(**own_params, **params))


def like_north(method, images=X):
    images = images.astype(np.float64)
    expected = np.empty(images.shape)
    for site in set(SITES):
        expected[site == SITES] = METHODS[method][2](images[site == SITES], images[NORTH])
    return expected


def assert_rounded(found, expected, dtype="uint8"):
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected.clip(0, np.iinfo(dtype).max), rtol=0, atol=0.501)


@pytest.mark.parametrize("method", METHODS)
def test_every_site_takes_the_targets_look(backend, method):
    norm = grouped(method, **backend.params).fit(backend.put(X), groups=SITES)
    Y = backend.get(norm.harmonize(backend.put(X), to="north", groups=SITES))
    assert_rounded(Y, like_north(method))
    np.testing.assert_array_equal(Y[NORTH], X[NORTH])
    one = norm.harmonize(backend.put(X[1]), to="north", groups="south")
    assert_rounded(backend.get(one), like_north(method)[1])


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("method", MAIN_METHODS)
def test_the_result_has_the_inputs_type_whatever_dtype_says(backend, method, dtype):
    images = X.astype(dtype) * 100
    norm = grouped(method, dtype="float16", copy=False, **backend.params)
    given = backend.put(images.copy())
    Y = backend.get(norm.fit(given, groups=SITES).harmonize(given, to="north", groups=SITES))
    np.testing.assert_array_equal(backend.get(given), images)
    assert Y.dtype == dtype
    if "int" in dtype:
        assert_rounded(Y, like_north(method, images), dtype)
    else:
        tolerance = max(np.finfo(dtype).eps, 1e-10)
        np.testing.assert_allclose(Y, like_north(method, images), rtol=tolerance)


@pytest.mark.parametrize("method", MAIN_METHODS)
def test_the_result_has_the_inputs_layout_and_channel_order(backend, method):
    def as_frames(images):
        return np.ascontiguousarray(images[:, ::-1].transpose(0, 2, 3, 1))

    norm = grouped(method, layout="NHWC", output_layout="NCHW", input_order="BGR", **backend.params)
    frames = backend.put(as_frames(X))
    Y = norm.fit(frames, groups=SITES).harmonize(frames, to="north", groups=SITES)
    assert_rounded(backend.get(Y), as_frames(like_north(method)))


@pytest.mark.parametrize("method", MAIN_METHODS)
def test_files_stay_rgb_and_bring_their_groups(method, tmp_path):
    for number, (image, site) in enumerate(zip(X, SITES, strict=True)):
        (tmp_path / site).mkdir(exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / site / f"{number}.png")
    norm = grouped(method, input_order="BGR").set_params(by="folder").fit(tmp_path)
    Y = norm.harmonize(tmp_path / "south", to="north")
    assert_rounded(np.stack(Y), like_north(method)[SITES == "south"])


def test_under_auto_each_type_keeps_its_own_range():
    norm = grouped("auto").fit(X[NORTH], groups="north")
    for site in ("south", "east"):
        norm.partial_fit(X[site == SITES].astype(np.uint16) * 257, groups=site)
    south = X[SITES == "south"]
    expected = like_north("z")[SITES == "south"]
    Y = norm.harmonize(south.astype(np.uint16) * 257, to="north", groups="south")
    assert_rounded(Y, expected * 257, "uint16")
    assert_close(norm.harmonize(south / 255, to="north", groups="south"), expected / 255)


@pytest.mark.parametrize("convert", [lambda x: x * 200.0, lambda x: x / 255, lambda x: x - 900.0])
@pytest.mark.parametrize("method", MAIN_METHODS)
def test_integers_that_cannot_hold_the_targets_values_are_refused(method, convert):
    south = X[SITES == "south"]
    north = convert(X[NORTH])
    norm = grouped(method).fit(south, groups="south").partial_fit(north, groups="north")
    with pytest.raises(ValueError, match="uint8 cannot hold.*Convert X to floats"):
        norm.harmonize(south, to="north", groups="south")
    Y = norm.harmonize(south / 1, to="north", groups="south")
    assert_close(Y, METHODS[method][2](south / 1, north))


@pytest.mark.parametrize("marker", ["nodata", "nan", "masked array"])
@pytest.mark.parametrize("method", MAIN_METHODS)
def test_missing_pixels_keep_their_values(rng, method, marker):
    holes = np.broadcast_to(rng.random((6, 1, 9, 11)) < 0.2, X.shape)
    with_nan = np.where(holes, np.nan, X)
    expected = like_north(method, with_nan)
    marked = np.where(holes, np.uint8(255), X)
    given = {"nodata": marked, "nan": with_nan, "masked array": np.ma.masked_array(marked, holes)}
    norm = grouped(method, nodata=255 if marker == "nodata" else None, fill_value=7)
    Y = norm.fit(given[marker], groups=SITES).harmonize(given[marker], to="north", groups=SITES)
    if marker == "nan":
        assert_close(Y, expected)
        return
    assert_rounded(np.ma.getdata(Y), np.where(holes, 255, expected))
    if marker == "masked array":
        np.testing.assert_array_equal(Y.mask, holes)


@pytest.mark.parametrize(
    ("nodata", "ends"), [(None, [0, 255]), (0, [1, 255]), ([255, 0, 1, 254], [2, 253])]
)
def test_integers_are_clipped_and_never_become_nodata(backend, nodata, ends):
    images = np.uint8([[[[10, 245]]], [[[120, 130]]]])
    norm = grouped("z", nodata=nodata, **backend.params).fit(images, groups=["wide", "narrow"])
    Y = norm.harmonize(backend.put(np.uint8([[[100, 150]]])), to="wide", groups="narrow")
    assert backend.get(Y).ravel().tolist() == ends


@pytest.mark.parametrize("method", MAIN_METHODS)
def test_gradients_flow(method):
    norm = grouped(method).fit(X, groups=SITES)
    x = torch.tensor(X[:2, :, :1, :2] + 0.3, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: norm.harmonize(x, to="east", groups=SITES[:2]), x)


def test_colour_turns_grey_for_a_grey_site(backend):
    images = X / 255
    images[NORTH] = images[NORTH, :1]
    given = backend.put(np.ascontiguousarray(images.transpose(0, 2, 3, 1)))
    norm = grouped("zca", layout="NHWC", **backend.params).fit(given, groups=SITES)
    Y = backend.get(norm.harmonize(given, to="north", groups=SITES)).transpose(0, 3, 1, 2)
    assert_close(Y[NORTH], images[NORTH])
    south = images[SITES == "south"]
    grey = map_oracle.whitened(south, south).sum(1, keepdims=True) / np.sqrt(3)
    expected = grey * images[NORTH].std() + images[NORTH].mean()
    assert_close(Y[SITES == "south"], expected.repeat(3, 1))


@pytest.mark.parametrize("params", [{}, {"max_value": "auto"}, {"input_order": "BGR"}])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_channel_that_is_constant_in_the_target_becomes_that_constant(backend, params, dtype):
    images = X.copy()
    images[NORTH, 2] = 7
    if dtype == "float32":
        images = (images / 255).astype(dtype)
    norm = GroupedNormalizer(ZNormalizer(**params, **backend.params)).fit(images, groups=SITES)
    south = images[SITES == "south"]
    Y = backend.get(norm.harmonize(backend.put(south), to="north", groups="south"))
    expected = by_moments(south.astype(float), images[NORTH].astype(float))
    np.testing.assert_allclose(Y, expected, atol=0.501 if dtype == "uint8" else 1e-5)


@pytest.mark.parametrize("normalizer", [MinMaxNormalizer(), ZNormalizer(stretch="log1p")])
def test_a_missing_pixel_stays_missing_where_the_target_is_constant(normalizer):
    images = X / 255
    images[NORTH, 2] = 0.25
    images[1, 2, 0, 0] = np.nan
    norm = GroupedNormalizer(normalizer).fit(images, groups=SITES)
    Y = norm.harmonize(images, to="north", groups=SITES)
    np.testing.assert_allclose(Y[:, 2], np.where(np.isnan(images[:, 2]), np.nan, 0.25))


@pytest.mark.parametrize("method", MAIN_METHODS)
def test_a_tensor_keeps_its_memory_format(backend, method):
    x = torch.from_numpy(X).contiguous(memory_format=torch.channels_last)
    norm = grouped(method, **backend.params).fit(X, groups=SITES)
    assert norm.transform(x, groups=SITES).stride() == x.stride()
    assert norm.harmonize(x, to="north", groups=SITES).stride() == x.stride()


def test_a_labelled_array_keeps_its_labels_and_attributes():
    import xarray

    labelled = xarray.DataArray(
        X, {"band": ["r", "g", "b"]}, ("time", "band", "y", "x"), attrs={"units": "counts"}
    )
    Y = grouped("zca").fit(labelled, groups=SITES).harmonize(labelled, to="north", groups=SITES)
    assert Y.attrs == labelled.attrs
    assert_rounded(Y.sel(band="g").to_numpy(), like_north("zca")[:, 1])


def test_an_unseen_site_is_taken_for_all_the_sites_together():
    norm = grouped("pca").set_params(unknown="pooled").fit(X, groups=SITES)
    Y = norm.harmonize(X, to="north", groups="west")
    assert_rounded(Y, by_covariance(X / 1, X[NORTH] / 1))


def test_images_in_the_wrong_range_are_stopped():
    with pytest.raises(ValueError, match=r"0\.\.1"):
        grouped("zca").fit(X, groups=SITES).harmonize(X / 255, to="north", groups=SITES)


@pytest.mark.parametrize("to", ["west", 0, None, ["north"], 1.5])
def test_an_unknown_target_is_refused_and_changes_nothing(to):
    norm = grouped("z").set_params(unknown="pooled").fit(X, groups=SITES)
    before = pickle.dumps(norm)
    with pytest.raises(ValueError, match=r"to must be one of the groups, \['east', 'north'"):
        norm.harmonize(X, to=to, groups=SITES)
    assert pickle.dumps(norm) == before

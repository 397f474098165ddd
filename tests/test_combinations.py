"""Features must combine: each combination gives the formula's result, or is refused clearly.

Every normaliser meets every setting by every route on the CPU kernels, and every second setting
on each back end. The settings share out the layouts, types and kinds of missing pixel, since each
mixture compiles its own kernels.
"""

import copy
import io
from typing import NamedTuple

import joblib
import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator

import imgnorm
from imgnorm import FixedNormalizer, JitterNormalizer, ZNormalizer
from tests.every_backend import Backend
from tests.oracle import assert_exact_statistics
from tests.recipes import RECIPES

LENGTHS = {"N": 4, "C": 3, "D": 2, "H": 5, "W": 7}
FULL = {"uint8": 255, "uint16": 65535}


class Setting(NamedTuple):
    layout: str
    source: str
    missing: str | None = None
    output_layout: str | None = None
    dtype: str | None = None
    fill_value: float | None = None

    @property
    def params(self):
        names = ("layout", "output_layout", "dtype", "fill_value")
        nodata = 0 if self.missing == "nodata" else None
        params = {name: getattr(self, name) for name in names} | {"nodata": nodata}
        if self.dtype == "uint8":  # which is refused for a centred result, unless it is intended
            params["on_mismatch"] = "ignore"
        return params


SETTINGS = {
    "bytes": Setting("NCHW", "uint8"),
    "scene": Setting("NHWC", "uint16", "nodata", "NCHW", "float16", fill_value=-3),
    "volume": Setting("NCDHW", "float32", "nan and mask"),
    "picture": Setting("NCHW", "uint8", "masked", "NHWC", "uint8", fill_value=9),
    "grey": Setting("NHW", "uint8", output_layout="NCHW"),
}


class Sample:
    """Images in a setting, and the same as ``(N, C, ...)`` in float64 with NaN where missing."""

    def __init__(self, recipe, setting):
        self.recipe, self.setting = recipe, setting
        self.axes = "NCDHW" if "D" in setting.layout else "NCHW"
        shape = [LENGTHS[axis] if axis in setting.layout else 1 for axis in self.axes]
        rng = np.random.default_rng(0)
        # Images and channels differ in brightness, or a bad merge or a swap would pass.
        n, c, *others = np.indices(shape)
        values = 0.05 + 0.5 * rng.random(shape) + 0.1 * n + 0.05 * c
        top = FULL.get(setting.source, recipe.brightest_float)
        values = (values * top).astype(setting.source)
        # Each channel has holes of its own, and each position keeps a valid pixel in some image.
        holes = ((n + 2 * c + sum(others)) % 5 == 0) & (setting.missing is not None)
        self.pixels = np.where(holes, np.nan, values.astype(np.float64))
        self.seen, self.mask = self.pixels, None
        # A matcher that is fitted with a mask needs one to transform, which a module cannot take.
        if setting.missing == "nan and mask" and not recipe.matches:
            mask = (n + others[-1]) % 4 != 0
            self.seen, self.mask = np.where(mask, self.pixels, np.nan), mask[:, 0]
        if setting.missing in ("nodata", "nan and mask"):
            values[holes] = 0 if setting.missing == "nodata" else np.nan
        self.X = self.arranged(values, setting.layout)
        if setting.missing == "masked":
            self.X = np.ma.masked_array(self.X, self.arranged(holes, setting.layout))

    def arranged(self, array, layout):
        return np.ascontiguousarray(np.einsum(f"{self.axes}->{layout}", array))

    def on(self, backend, images=slice(None)):
        return self.X[images] if np.ma.isMA(self.X) else backend.put(self.X[images])

    def fit(self, backend, images=slice(None), norm=None):
        options = {}
        if self.mask is not None and self.recipe.learns:
            options["mask"] = backend.put(self.mask[images])
        if norm is not None:
            return norm.partial_fit(self.on(backend, images), **options)
        norm = self.recipe.make(**self.setting.params, **backend.params)
        return norm.fit(self.on(backend, images), **options)

    def check(self, Y):
        setting = self.setting
        expected = self.recipe.formula(self.pixels, self.seen, FULL.get(setting.source))
        rtol, atol = 1e-6, 2e-6 * np.nanmax(abs(expected))
        if setting.dtype == "float16":
            rtol = 2**-11 + 1e-6
        if setting.dtype == "uint8":  # the nearest integer, or either one at a tie
            levels = expected if self.recipe.matches else expected * 255
            expected, rtol, atol = levels.clip(0, 255), 0, 0.501
        if setting.fill_value is not None:
            expected = np.where(np.isnan(expected), setting.fill_value, expected)
        expected = self.arranged(expected, setting.output_layout or setting.layout)
        assert (Y.dtype, Y.shape) == (setting.dtype or "float32", expected.shape)
        assert Y.flags.c_contiguous
        np.testing.assert_allclose(np.asarray(Y, np.float64), expected, rtol=rtol, atol=atol)


FIRST, REST = slice(1), slice(1, None)


def by_fit(sample, backend, folder):
    return sample.fit(backend).transform


def by_merge(sample, backend, folder):
    return sample.fit(backend, FIRST).merge(sample.fit(backend, REST)).transform


def by_joblib(sample, backend, folder):
    joblib.dump(sample.fit(backend, FIRST), folder / "norm.joblib")
    return sample.fit(backend, REST, joblib.load(folder / "norm.joblib")).transform


def by_json(sample, backend, folder):
    imgnorm.save(sample.fit(backend, FIRST), folder / "norm.json")
    return sample.fit(backend, REST, imgnorm.load(folder / "norm.json")).transform


def by_module(sample, backend, folder):
    return sample.fit(backend).to_torch().eval()


def by_everything(sample, backend, folder):
    imgnorm.save(sample.fit(backend, FIRST), folder / "norm.json")
    joblib.dump(sample.fit(backend, REST), folder / "norm.joblib")
    merged = imgnorm.load(folder / "norm.json").merge(joblib.load(folder / "norm.joblib"))
    file = io.BytesIO()
    torch.save(merged.to_torch().state_dict(), file)
    file.seek(0)
    module = sample.fit(backend, REST).to_torch().eval()
    module.load_state_dict(torch.load(file, weights_only=True))
    return copy.deepcopy(module)


def by_blank_module(sample, backend, folder):
    blank = imgnorm.nn.Normalize().eval()
    blank.load_state_dict(sample.fit(backend).to_torch().state_dict())
    return blank


def by_records(sample, backend, folder):
    norm = sample.recipe.make(**sample.setting.params, key="scan")
    halves = [{"id": 7, "scan": sample.X[part], "label": None} for part in (FIRST, REST)]
    if sample.mask is not None:
        halves[0]["label"], halves[1]["label"] = sample.mask[FIRST] * 2, sample.mask[REST] * 5
    takes_mask = sample.recipe.learns and not sample.recipe.matches
    norm.fit(halves, **({"mask": "label"} if takes_mask else {}))
    return lambda X: norm.transform({"id": 7, "scan": X})


ROUTES = [by_fit, by_merge, by_joblib, by_json, by_module, by_everything]
ROUTES += [by_blank_module, by_records]


CASES = [
    (name, setting)
    for name in RECIPES
    for setting in SETTINGS
    if not (RECIPES[name].needs_colour and setting == "grey")
]


def turn(name, setting):
    return [*RECIPES].index(name) + [*SETTINGS].index(setting)


def run(name, setting, route, backend, folder):
    sample = Sample(RECIPES[name], SETTINGS[setting])
    before = sample.X.copy()
    function = route(sample, backend, folder)
    if np.ma.isMA(sample.X):  # no tensor has a mask, so every back end is given the array
        Y = function(sample.X)
    elif isinstance(function, torch.nn.Module) and backend.name == "kernels":
        Y = function(torch.from_numpy(sample.X)).numpy()
    else:
        Y = backend.get(function(sample.on(backend)))
    sample.check(Y)
    assert np.asarray(sample.X).tobytes() == np.asarray(before).tobytes()


def test_no_normaliser_is_left_out():
    public = [getattr(imgnorm, name) for name in imgnorm.__all__]
    estimators = [c for c in public if isinstance(c, type) and issubclass(c, BaseEstimator)]
    normalisers = {cls for cls in estimators if hasattr(cls, "to_torch")}
    assert {type(recipe.make()) for recipe in RECIPES.values()} == normalisers - {
        imgnorm.GroupedNormalizer
    }  # tests/estimators/test_grouped.py


@pytest.mark.parametrize(("name", "setting"), [case for case in CASES if turn(*case) % 2])
def test_no_back_end_departs_from_the_formula(name, setting, backend, tmp_path):
    # Not by a module, which would compute where its input is whatever the back end.
    run(name, setting, ROUTES[turn(name, setting) // 2 % 4], backend, tmp_path)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("name", "setting"), CASES)
def test_nothing_is_lost_by_merging_saving_or_making_a_module(name, setting, route, tmp_path):
    run(name, setting, route, Backend("kernels"), tmp_path)


@pytest.mark.parametrize(("name", "setting"), [c for c in CASES if c[1] != "picture"])
def test_a_module_under_autograd_does_not_depart_from_the_formula(name, setting):
    sample = Sample(RECIPES[name], SETTINGS[setting])
    module = by_module(sample, Backend("kernels"), None)
    module.std.requires_grad_()
    sample.check(module(torch.from_numpy(sample.X)).detach().numpy())


@pytest.mark.parametrize("name", [name for name in RECIPES if RECIPES[name].needs_colour])
def test_grey_input_is_refused_by_colour_constants(name, backend, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)\b1 (channel|feature).*\b3\b"):
        run(name, "grey", by_fit, backend, tmp_path)


@pytest.mark.parametrize("name", [name for name in RECIPES if RECIPES[name].auto])
def test_signed_input_is_refused_where_its_range_would_be_a_guess(name, backend):
    X = backend.put(np.ones((1, 3, 2, 2), np.int16))
    with pytest.raises(ValueError, match="max_value"):
        RECIPES[name].make(**backend.params).fit_transform(X)


INVERTIBLE = ["z", "imagenet", "vgg16", "mean_image", "min_max", "jitter"]
INVERTIBLE += ["z_log1p", "robust_stretches", "quantiles", "whitened"]


@pytest.mark.parametrize("name", INVERTIBLE)
def test_bytes_come_back_bit_for_bit(name, backend):
    sample = Sample(RECIPES[name], SETTINGS["bytes"])
    norm = sample.fit(backend)
    back = backend.get(norm.inverse_transform(norm.transform(sample.on(backend)), dtype="uint8"))
    assert back.dtype == np.uint8
    np.testing.assert_array_equal(back, sample.X)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("setting", ["scene", "picture"])
def test_missing_pixels_are_refused_in_integer_output_without_a_fill(name, setting):
    sample = Sample(RECIPES[name], SETTINGS[setting]._replace(dtype="uint8", fill_value=None))
    with pytest.raises(ValueError, match="fill_value"):
        sample.fit(Backend("kernels")).transform(sample.X)


@pytest.mark.parametrize("name", RECIPES)
def test_bfloat16_is_refused_for_arrays(name):
    sample = Sample(RECIPES[name], SETTINGS["bytes"]._replace(dtype="bfloat16"))
    with pytest.raises((TypeError, ValueError), match="bfloat16.*tensor"):
        sample.fit(Backend("kernels")).transform(sample.X)


@pytest.mark.parametrize("name", RECIPES)
def test_merging_across_layouts_is_refused(name):
    make = RECIPES[name].make
    with pytest.raises(ValueError, match="layout"):
        make().merge(make(layout="NHWC"))


@pytest.mark.parametrize("name", ["per_image_z", "per_image_percentiles", "matched"])
def test_an_inverse_is_refused_where_statistics_are_not_kept(name):
    norm = Sample(RECIPES[name], SETTINGS["bytes"]).fit(Backend("kernels"))
    assert not hasattr(norm, "inverse_transform")
    with pytest.raises(ValueError, match="no inverse"):
        norm.to_torch().inverse(torch.zeros(1, 3, 2, 2))


@pytest.mark.parametrize("name", ["min_max", "per_image_z", "jitter", "quantiles", "whitened"])
def test_jitter_is_refused_around_what_has_no_mean_and_std(name):
    with pytest.raises(TypeError, match="must be one of .*ZNormalizer"):
        JitterNormalizer(RECIPES[name].make()).fit(np.zeros((1, 3, 2, 2), np.uint8))


def test_the_spread_between_the_tiles_of_one_image_is_not_lost(backend):
    X = np.linspace(0, 255, 130 * 130).astype(np.uint8).reshape(1, 1, 130, 130)
    assert_exact_statistics(ZNormalizer(**backend.params).fit(backend.put(X)), X)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_an_integer_inverse_rounds_to_the_nearest(dtype, backend):
    Y = np.arange(0.25, 40, 0.5, dtype=np.float32).reshape(1, 1, 8, 10)
    back = FixedNormalizer(**backend.params).inverse_transform(backend.put(Y), dtype=dtype)
    np.testing.assert_array_equal(backend.get(back), np.rint(Y))

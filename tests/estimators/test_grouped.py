"""Each group is as if it had been fitted alone.

.ci/gpu collects this file without Dask or pandas, so the tests that need them import them.
"""

import enum
import json
import pickle
from functools import partial

import numpy as np
import pytest
import sklearn
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader

import imgnorm
from imgnorm import Flatten, GroupedNormalizer, ImageFiles, ImageNetNormalizer, ZNormalizer
from tests.oracle import assert_close, standardised
from tests.recipes import RECIPES

LEARNERS = {
    name: each
    for name, each in RECIPES.items()
    if each.learns and not each.matches and name != "jitter"
}
SITES = np.array(list("baabbabacccc"))
X = np.random.default_rng(0).integers(0, 100, (12, 3, 6, 7), dtype=np.uint8)
X += np.uint8([0, 60, 120])[np.unique(SITES, return_inverse=True)[1], None, None, None]


def by_group(formula=lambda x, seen, full: standardised(x), x=X, sites=SITES):
    expected = np.empty(x.shape)
    for site in set(sites):
        own = x[sites == site].astype(np.float64)
        expected[sites == site] = formula(own, own, 255)
    return expected


@pytest.mark.parametrize("recipe", LEARNERS.values(), ids=LEARNERS)
def test_each_group_follows_its_own_formula(backend, recipe):
    norm = GroupedNormalizer(recipe.make(**backend.params))
    Y = norm.fit_transform(backend.put(X), groups=SITES)
    assert norm.groups_ == ["a", "b", "c"]
    assert_close(backend.get(Y), by_group(recipe.formula), 1e-5)


@pytest.mark.parametrize("recipe", LEARNERS.values(), ids=LEARNERS)
def test_chunks_merges_and_saved_files_lose_nothing(recipe, tmp_path):
    import dask.array

    first = GroupedNormalizer(recipe.make()).fit(X[:5], groups=SITES[:5])
    imgnorm.save(first, tmp_path / "norm.json")
    for norm in (
        imgnorm.load(tmp_path / "norm.json").partial_fit(X[5:], groups=SITES[5:]),
        pickle.loads(pickle.dumps(first))
        .partial_fit(X[5:8], groups=SITES[5:8])
        .partial_fit(X[8:], groups="c"),
        clone(first).fit(X[:4:-1], groups=SITES[:4:-1]).merge(clone(first), first),
        clone(first).fit(dask.array.from_array(X, (5, 1, 3, 7)), groups=SITES),
    ):
        assert_close(norm.transform(X, groups=SITES), by_group(recipe.formula), 1e-5)
        assert_close(norm.pooled_.transform(X), recipe.formula(X / 1, X / 1, 255), 1e-5)
    assert first.groups_ == ["a", "b"]


@pytest.mark.parametrize("name", ["z", "min_max", "mean_image", "robust", "quantiles", "whitened"])
def test_the_inverse_an_out_and_a_lazy_array_go_by_group(name):
    import dask.array

    norm, out = (
        GroupedNormalizer(RECIPES[name].make()).fit(X, groups=SITES),
        np.empty(X.shape, "f4"),
    )
    assert norm.transform(X, groups=SITES, out=out) is out
    assert np.array_equal(norm.inverse_transform(out, groups=SITES, dtype="uint8"), X)
    lazy = norm.transform(dask.array.from_array(X, (5, 1, 3, 7)), groups=SITES)
    assert_close(lazy.compute(), by_group(RECIPES[name].formula), 1e-5)


@pytest.mark.parametrize("name", ["z", "robust", "z_log1p", "quantiles", "whitened"])
def test_masks_and_weights_stay_with_their_images(rng, name):
    mask, weights = rng.random((12, 6, 7)) < 0.7, np.arange(12) % 3
    norm = GroupedNormalizer(RECIPES[name].make())
    for given, own in ((X, mask), (list(X), list(mask))):
        norm.fit(given, sample_weight=weights, mask=own, groups=SITES)
        seen = np.where(mask[:, None], X, np.nan).repeat(weights * (SITES == "a"), 0)
        assert_close(norm.transform(X[1], groups="a"), RECIPES[name].formula(X[1:2], seen, 255)[0])


def test_groups_are_found_in_records():
    import pandas as pd

    records = [{"image": x, "site": site} for x, site in zip(X, SITES, strict=True)]
    for by, key, given in [
        ("site", None, records),
        ("site", None, DataLoader(records, batch_size=5)),
        (1, None, list(zip(X, SITES, strict=True))),
        ("site", "image", {"image": X, "site": SITES}),
        ("site", "image", pd.DataFrame(records)),
        ("site", None, [None, *[{"image": X[s == SITES], "site": s} for s in "cab"]]),
    ]:
        norm = GroupedNormalizer(ZNormalizer(key=key), by=by).fit(given)
        assert_close(norm.transform(X, groups=SITES), by_group())
    Y = norm.transform([None, *records])
    assert_close(np.stack(Y[1:]), by_group())


@pytest.fixture
def folder(tmp_path):
    for number, (image, site) in enumerate(zip(X, SITES, strict=True)):
        (tmp_path / site).mkdir(exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(
            tmp_path / site / f"{number:02}_site{site}.png"
        )
    return tmp_path


@pytest.mark.parametrize("by", ["folder", r"_site(\w)\.png"])
def test_groups_are_found_in_paths_and_each_file_is_read_once(folder, by):
    read = []
    files = ImageFiles(folder, reader=lambda path: read.append(path) or imgnorm.read_image(path))
    norm = GroupedNormalizer(ZNormalizer(), by=by).fit(files)
    assert sorted(read) == files.paths
    assert_close(np.stack(norm.transform(folder)), by_group()[np.argsort(SITES, kind="stable")])


def test_paths_that_give_no_clear_group_stop(folder):
    with pytest.raises(ValueError, match=r"finds no group in .*siteb\.png"):
        GroupedNormalizer(ZNormalizer(), by="site(a)").fit(folder)
    with pytest.raises(ValueError, match="group in brackets"):
        GroupedNormalizer(ZNormalizer(), by="site").fit(folder)
    (folder / "c").rename(folder / "b" / "a")
    with pytest.raises(ValueError, match="would become one group, 'a'"):
        GroupedNormalizer(ZNormalizer(), by="folder").fit(folder)
    apart = GroupedNormalizer(ZNormalizer(), by="([^/]+/[^/]+)/[^/]+$").fit(folder)
    assert_close(apart.normalizers_["b/a"].mean_, X[8:].mean((0, 2, 3)))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (None, "groups are missing"),
        (SITES[1:], "11 values.*12 images"),
        ([*SITES, "a"], "13 values.*12 images"),
        (["a"] * 11 + [np.nan], "image 11 is nan"),
        (["a"] * 11 + [None], "image 11 is None"),
        (np.ma.masked_equal(np.arange(12), 11), "image 11 is None"),
        (["a"] * 11 + [1], "mix strings and integers"),
        (SITES.reshape(2, 6), "flat list"),
    ],
)
def test_bad_groups_change_nothing(groups, message):
    norm, given = GroupedNormalizer(ZNormalizer(copy=False)).fit(X, groups=SITES), X.astype("f4")
    for use in (norm.fit, norm.partial_fit, norm.transform):
        with pytest.raises(ValueError, match=message):
            use(given, groups=groups)
    assert_close(norm.transform(given, groups=SITES), by_group())


def test_an_unseen_group_stops_or_takes_the_pooled_statistics():
    norm = GroupedNormalizer(ZNormalizer()).fit(X[:8], groups=SITES[:8])
    with pytest.raises(ValueError, match="'c' was not fitted.*unknown='pooled'"):
        norm.transform(X, groups=SITES)
    Y = norm.set_params(unknown="pooled").transform(X, groups=SITES)
    assert_close(Y[:8], by_group()[:8])
    assert_close(Y[8:], RECIPES["z"].formula(X[8:], X[:8], 255))


def test_a_group_without_a_valid_pixel_is_named():
    norm = GroupedNormalizer(ZNormalizer())
    with pytest.raises(ValueError, match="Group 'c' has no valid pixel"):
        norm.fit(X, sample_weight=SITES != "c", groups=SITES)
    with pytest.raises(NotFittedError):
        norm.transform(X, groups=SITES)
    with pytest.raises(ValueError, match="Group 'c'.*no valid pixel"):
        norm.partial_fit(X, sample_weight=SITES != "c", groups=SITES).transform(X, groups=SITES)
    with pytest.raises(TypeError, match="one that learns"):
        GroupedNormalizer(ImageNetNormalizer()).fit(X, groups=SITES)


def test_sites_may_differ_in_depth_but_one_site_may_not():
    norm, wide = GroupedNormalizer(ZNormalizer()), X[8:] * np.uint16(257)
    Y = norm.fit_transform([X[:8], wide], groups=SITES)
    assert_close(np.concatenate(Y), by_group())
    for use in (norm.partial_fit, norm.transform):
        with pytest.raises(ValueError, match="on_mismatch"):
            use(wide, groups="a")


def test_parameters_and_edits_reach_every_group():
    norm = GroupedNormalizer(ZNormalizer()).fit(X, groups=SITES)
    norm.transform(X, groups=SITES)
    norm.normalizers_["c"].scale_ *= 2
    Y = norm.set_params(normalizer__input_order="BGR").transform(X[:, ::-1], groups=SITES)
    assert_close(Y, by_group() / np.where(SITES == "c", 2, 1).reshape(-1, 1, 1, 1))


@pytest.mark.parametrize("labels", [["007", "1e3", "NaN"], [3, 7, 2**60]])
def test_labels_keep_their_type_in_json(labels, tmp_path):
    groups = [labels["abc".index(site)] for site in SITES]
    imgnorm.save(GroupedNormalizer(ZNormalizer()).fit(X, groups=groups), tmp_path / "norm.json")
    assert json.loads((tmp_path / "norm.json").read_text())["fitted"]["groups_"] == labels
    assert_close(imgnorm.load(tmp_path / "norm.json").transform(X, groups=groups), by_group())


def test_a_pipeline_routes_the_groups():
    pipeline, groups = (
        make_pipeline(GroupedNormalizer(ZNormalizer()), Flatten()),
        torch.arange(12) // 6,
    )
    expected = by_group(sites=groups.numpy()).reshape(12, -1)
    with sklearn.config_context(enable_metadata_routing=True):
        assert_close(pipeline.fit_transform(X, groups=groups), expected)
        assert_close(pipeline.transform(X, groups=groups), expected)


def test_groups_for_a_splitter_do_not_overrule_by():
    records = [{"image": x, "site": site} for x, site in zip(X, SITES, strict=True)]
    norm, patients = GroupedNormalizer(ZNormalizer(), by="site"), np.arange(12)
    with sklearn.config_context(enable_metadata_routing=True):
        search = partial(
            cross_validate,
            X=records,
            y=patients % 2,
            cv=GroupKFold(3),
            params={"groups": patients},
            error_score="raise",
        )
        pipeline = make_pipeline(norm, Flatten(), DummyClassifier())
        with pytest.raises(ValueError, match=r"Both by='site'.*set_fit_request\(groups=False\)"):
            search(pipeline)
        norm.set_fit_request(groups=False).set_transform_request(groups=False)
        for fitted in search(pipeline, return_estimator=True)["estimator"]:
            assert fitted[0].groups_ == ["a", "b", "c"]


def test_a_group_of_grey_files_counts_as_rgb_beside_colour(folder):
    for path in (folder / "c").iterdir():
        Image.open(path).getchannel(0).save(path)
    norm = GroupedNormalizer(ZNormalizer(), by="folder").fit(folder)
    assert_close(norm.normalizers_["c"].std_, [X[8:, 0].std()] * 3)
    assert_close(np.stack(norm.transform(folder)[8:]), standardised(X[8:, [0, 0, 0]]))


def test_groups_that_cannot_be_pooled_can_still_be_inspected():
    norm = GroupedNormalizer(ZNormalizer()).fit([X[:8], X[8:] * np.uint16(257)], groups=SITES)
    assert "normalizers_" in dir(norm)
    assert "GroupedNormalizer" in norm._repr_html_()
    with pytest.raises(ValueError, match="cannot be pooled. Bit depths differ"):
        norm.set_params(unknown="pooled").transform(X, groups="d")


def test_a_wrong_range_stops_though_one_site_is_less_clear_about_its_own():
    F = np.concatenate([X / 255, X / 255 * 0.777])
    sites = np.repeat(["whole", "resized"], 12)
    norm = GroupedNormalizer(ZNormalizer()).fit(F, groups=sites)
    with pytest.raises(ValueError, match="on_mismatch"):
        norm.transform(np.concatenate([X, X]).astype("f4"), groups=sites)
    assert_close(norm.transform(F, groups=sites), by_group(x=F, sites=sites))


def test_parameters_that_do_not_suit_the_channels_stop_the_fit():
    norm = GroupedNormalizer(imgnorm.MinMaxNormalizer(percentiles=[(1, 99), (2, 98)]))
    with pytest.raises(ValueError, match="2 pairs, but there are 3"):
        norm.fit(X, groups=SITES)
    assert not hasattr(norm, "groups_")


def test_bytes_for_a_deep_site_stop_also_beside_another_site():
    norm = GroupedNormalizer(ZNormalizer()).fit([X[:8], X[8:] * np.uint16(257)], groups=SITES)
    with pytest.raises(ValueError, match="X is uint8"):
        norm.transform(X, groups=SITES)


def test_the_depth_that_a_file_declares_holds_for_every_group(tmp_path):
    deep = X.astype("u2") * 16
    for number, (image, site) in enumerate(zip(deep, SITES, strict=True)):
        pixels = image.transpose(1, 2, 0).astype(">u2").tobytes()
        (tmp_path / f"{number:02}_{site}.ppm").write_bytes(b"P6 7 6 4095\n" + pixels)
    norm = GroupedNormalizer(ZNormalizer(max_value="auto"), by=r"_(\w)\.ppm")
    assert_close(np.stack(norm.fit_transform(tmp_path)), by_group(), 1e-5)


@pytest.mark.parametrize("name", ["z", "mean_image"])
def test_the_nodata_of_a_lazy_data_array_holds_for_every_group(name):
    import dask.array
    import xarray as xr

    norm, marked = GroupedNormalizer(RECIPES[name].make()).fit(X, groups=SITES), X.copy()
    marked[..., 0] = 255
    lazy = xr.DataArray(dask.array.from_array(marked, (1, 3, 6, 7)), attrs={"nodata": 255})
    Y = norm.transform(lazy, groups=SITES).to_numpy()
    assert np.isnan(Y[..., 0]).all()
    assert_close(Y[..., 1:], by_group(RECIPES[name].formula)[..., 1:], 1e-5)


def test_each_group_has_a_mean_image_of_its_own_size():
    images, sites = [X[0], X[1, :, :4], X[2], X[3, :, :4]], list("abab")
    norm = GroupedNormalizer(imgnorm.MeanImageSubtractor())
    Y = norm.fit_transform(images, groups=sites)
    assert_close(Y[0], (X[0] / 1 - X[2]) / 2)
    assert_close(Y[1], (X[1] / 1 - X[3])[:, :4] / 2)
    with pytest.raises(ValueError, match=r"size \(6, 7\), but the mean image has \(4, 7\)"):
        norm.transform(X[:4], groups=sites)


def test_groups_whose_bands_are_in_another_order_do_not_merge():
    import xarray as xr

    bands = xr.DataArray(X, dims=("time", "band", "y", "x"), coords={"band": list("rgb")})
    first = GroupedNormalizer(ZNormalizer()).fit(bands, groups="a")
    with pytest.raises(ValueError, match="on_mismatch"):
        first.merge(clone(first).fit(bands[:, ::-1], groups="b"))


def test_a_merge_has_parameters_of_its_own():
    grouped = GroupedNormalizer(ZNormalizer()).fit(X, groups=SITES)
    for norm in (grouped, imgnorm.JitterNormalizer(ZNormalizer()).fit(X)):
        assert norm.merge().set_params(normalizer__dtype="float64").normalizer.dtype == "float64"
        assert norm.normalizer.dtype is None


def test_a_gap_in_a_column_of_groups_is_named():
    import pandas as pd

    with pytest.raises(ValueError, match="image 11 is <NA>"):
        GroupedNormalizer(ZNormalizer()).fit(X, groups=pd.Series([1] * 11 + [None], dtype="Int64"))


def test_a_label_of_another_type_is_not_taken_for_an_unknown_group(rng):
    X = rng.random((2, 1, 4, 4))
    norm = GroupedNormalizer(ZNormalizer(), unknown="pooled").fit(X, groups=[1, 2])
    with pytest.raises(ValueError, match="Convert the labels to int"):
        norm.transform(X, groups=["1", "2"])


def test_a_member_of_an_enum_stands_for_its_value(rng):
    class Site(str, enum.Enum):
        A = "a"

    norm = GroupedNormalizer(ZNormalizer()).fit(rng.random((2, 1, 4, 4)), groups=[Site.A, "b"])
    assert norm.groups_ == ["a", "b"]

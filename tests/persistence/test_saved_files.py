"""Files that any released version saved must open, and mean what they meant then."""

import re
import zipfile
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch

import imgnorm
from imgnorm._core.serialization import FORMAT_VERSION
from tests.fixtures import make
from tests.fixtures.make import FITTED, LATER, QUERY, RAGGED, SITES
from tests.oracle import standardised
from tests.recipes import RECIPES, Recipe

FOLDERS = sorted(make.HERE.glob("v[0-9]*"))
FILES = [path for folder in FOLDERS for path in sorted(folder.iterdir())]
OTHERS = {"flatten", "unflatten", "image_padder", "pad_collate", "padded", "image_files"}


def z_without_60(x, seen, full):
    y = RECIPES["z"].formula(x, np.where(seen == 60, np.nan, seen), full)
    return np.where(x == 60, -3, y)


GIVEN = Recipe(
    partial(imgnorm.MeanImageSubtractor, LATER[0]), lambda x, seen, full: x - FITTED[0], False
)
OPTIONS = {"output_layout": "NCHW", "dtype": "float64", "nodata": 60, "fill_value": -3}
KINDS = RECIPES | {
    "given_mean_image": GIVEN,
    "mean_image_from_file": GIVEN,
    "z_with_options": Recipe(partial(imgnorm.ZNormalizer, layout="NHWC", **OPTIONS), z_without_60),
}


def kind(path):
    return path.name.partition(".")[0]


def each_file(*patterns, kinds=KINDS):
    paths = [p for p in FILES if kind(p) in kinds and any(map(p.match, patterns))]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def load(path):
    return imgnorm.load(path) if path.suffix == ".json" else joblib.load(path)


def laid_out(path, X):
    return np.ascontiguousarray(X.transpose(0, 2, 3, 1)) if kind(path) == "z_with_options" else X


def check(path, Y, *seen):
    seen = np.concatenate(seen).astype(np.float64)
    expected = KINDS[kind(path)].formula(QUERY.astype(np.float64), seen, 255)
    assert Y.dtype == ("float64" if kind(path) == "z_with_options" else "float32")
    assert_close(Y, expected)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * abs(expected).max())


def test_no_format_version_lacks_its_folder():
    expected = {f"v{version}" for version in range(1, FORMAT_VERSION + 1)}
    assert {folder.name for folder in FOLDERS} == expected, "Run python -m tests.fixtures.make"


def test_the_current_folder_lacks_no_file_and_is_never_overwritten(tmp_path):
    folder = make.write(tmp_path)
    names = {path.name for path in folder.iterdir()}
    assert names == {path.name for path in FILES if path.parent.name == folder.name}
    with pytest.raises(FileExistsError, match="FORMAT_VERSION"):
        make.write(tmp_path)


def test_no_file_goes_unopened():
    endings = (".joblib", ".json", ".state_dict.pt", ".module.pt")
    opened = {name + ending for name in (*KINDS, "grouped", "plain") for ending in endings}
    assert {path.name for path in FILES} <= opened | {f"{name}.joblib" for name in OTHERS}


@each_file("*", kinds={*KINDS, *OTHERS, "grouped", "plain"})
def test_no_file_names_a_private_module_or_a_path_of_its_maker(path):
    content = path.read_bytes()
    if path.suffix == ".pt":
        with zipfile.ZipFile(path) as archive:
            content = b"\n".join(archive.read(n) for n in archive.namelist() if n.endswith(".pkl"))
    assert content
    assert not re.findall(rb"imgnorm(?:\.\w+)*\._\w+|tests\.\w+", content)
    assert not re.findall(rb"/[\w.-]{3,}/[\w.-]{3,}|[A-Z]:\\+\w{3,}\\", content)


@each_file("*.joblib", "*.json")
def test_a_saved_normaliser_still_transforms_alike(path):
    norm = load(path)
    assert type(norm) is type(KINDS[kind(path)].make())
    assert norm.n_features_in_ == 3
    check(path, norm.transform(laid_out(path, QUERY)), FITTED)


@each_file("*.joblib", "*.json")
def test_a_saved_normaliser_still_goes_on_fitting(path):
    norm = load(path).partial_fit(laid_out(path, LATER))
    check(path, norm.transform(laid_out(path, QUERY)), FITTED, LATER)


@each_file("*.joblib", "*.json", kinds=RECIPES)
def test_a_saved_normaliser_still_merges_with_a_new_one(path):
    merged = load(path).merge(RECIPES[kind(path)].make().fit(LATER))
    check(path, merged.transform(QUERY), FITTED, LATER)


@each_file("*.joblib", "*.json", kinds={"jitter"})
def test_saved_jitter_does_not_repeat_its_draws(path):
    Y, drawn = load(path).augment(QUERY, return_params=True)
    fresh = RECIPES["jitter"].make().fit(FITTED)
    _, second = [fresh.augment(QUERY, return_params=True)[1] for _ in range(2)]
    np.testing.assert_equal(drawn, second)
    contrast, light = (drawn[key].reshape(-1, 1, 1, 1) for key in ("contrast", "illumination"))
    mean, std = FITTED.mean((0, 2, 3), keepdims=True), FITTED.std((0, 2, 3), keepdims=True)
    assert_close(Y, (((QUERY - mean) * contrast + light) * 0.5 / std)[..., ::-1])


@pytest.mark.filterwarnings("error")
def test_a_packed_table_of_coarse_bins_from_version_2_still_goes_on_fitting():
    X = (np.arange(140_000, dtype=np.float32) / -(2**17) - 1).reshape(2, 1, 280, 250)
    norm = imgnorm.load(make.HERE / "coarse_table_v2.json")  # fitted on the first
    np.testing.assert_allclose([*norm.low_, *norm.high_], np.percentile(X[0], (2, 98)), 1e-4)
    norm.partial_fit(X[1:])
    np.testing.assert_allclose([*norm.low_, *norm.high_], np.percentile(X, (2, 98)), 1e-4)


@each_file("*.state_dict.pt")
def test_a_saved_state_dict_still_replaces_other_statistics(path):
    module = KINDS[kind(path)].make().fit(laid_out(path, LATER)).to_torch().eval()
    for buffer in module.buffers():
        buffer += 1
    module.load_state_dict(torch.load(path, weights_only=True))
    check(path, module(torch.from_numpy(laid_out(path, QUERY))).numpy(), FITTED)


@each_file("v[!1]*/*.state_dict.pt")  # version 1 saved no settings
def test_a_saved_state_dict_still_brings_its_settings(path):
    module = imgnorm.nn.Normalize().eval()
    module.load_state_dict(torch.load(path, weights_only=True))
    check(path, module(torch.from_numpy(laid_out(path, QUERY))).numpy(), FITTED)


@each_file("*.module.pt", kinds={"z", "min_max", "mean_image", "vgg16"})
def test_a_pickled_module_still_knows_its_range_and_saves_in_the_present_format(path):
    module, blank = torch.load(path, weights_only=False), imgnorm.nn.Normalize()
    blank.load_state_dict(module.state_dict())
    for each in (module, blank):
        with pytest.raises(ValueError, match=r"seems to be in 0\.\.1"):
            each(torch.from_numpy(QUERY) / 255)
    check(path, blank(torch.from_numpy(QUERY)).numpy(), FITTED)


@each_file("*.module.pt")
def test_a_pickled_module_still_runs_and_needs_no_class_but_its_own(path):
    with torch.serialization.safe_globals([imgnorm.nn.Normalize, set]):
        module = torch.load(path, weights_only=True).eval()
    check(path, module(torch.from_numpy(laid_out(path, QUERY))).numpy(), FITTED)


@each_file("*.module.pt", kinds={"plain"})
def test_a_pickled_plain_module_still_runs(path):
    with torch.serialization.safe_globals([imgnorm.nn.PlainNormalize, set]):
        module = torch.load(path, weights_only=True)
    check(path.with_name("fixed"), module(torch.from_numpy(QUERY)).numpy(), FITTED)


@each_file("*.state_dict.pt", kinds={"plain"})
def test_a_plain_modules_state_dict_still_replaces_other_constants(path):
    module = RECIPES["fixed"].make().set_params(mean=(0, 0, 0)).to_torch(plain=True)
    module.load_state_dict(torch.load(path, weights_only=True))
    check(path.with_name("fixed"), module(torch.from_numpy(QUERY)).numpy(), FITTED)


def check_groups(Y, *seen):
    """QUERY's images are of the groups "a" and "b", and of one that was not fitted."""
    sites, seen = np.array(SITES * len(seen)), np.concatenate(seen).astype(np.float64)
    for y, x, own in zip(Y, QUERY, (seen[sites == "a"], seen[sites == "b"], seen), strict=True):
        assert_close(y, RECIPES["robust"].formula(x[None], own, 255)[0])


@each_file("*.joblib", "*.json", kinds={"grouped"})
def test_saved_groups_still_transform_and_go_on_fitting(path):
    norm, groups = load(path), ["a", "b", "c"]
    check_groups(norm.transform(QUERY, groups=groups), FITTED)
    norm.partial_fit(LATER, groups=SITES)
    check_groups(norm.transform(QUERY, groups=groups), FITTED, LATER)


@each_file("*.module.pt", kinds={"grouped"})
def test_a_saved_module_of_groups_still_runs_and_its_state_dict_loads(path):
    with torch.serialization.safe_globals([imgnorm.nn.PlainNormalize, set]):
        pickled = torch.load(path, weights_only=True)
    other = load(path.with_name("grouped.json")).fit(LATER, groups=SITES).to_torch()
    other.load_state_dict(torch.load(path.with_name("grouped.state_dict.pt"), weights_only=True))
    for module in (pickled, other):
        check_groups(module(torch.from_numpy(QUERY), torch.tensor([0, 1, -1])).numpy(), FITTED)


@each_file("*", kinds={"flatten", "unflatten"})
def test_a_saved_reshaping_step_still_knows_its_shape(path):
    step, rows = load(path), QUERY.reshape(3, 60)
    before, after = (QUERY, rows) if kind(path) == "flatten" else (rows, QUERY)
    np.testing.assert_array_equal(step.transform(before), after)
    np.testing.assert_array_equal(step.inverse_transform(after), before)


def padded(images):
    batch = np.full((2, 3, 4, 6), 9.0)
    for slot, image in zip(batch, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image
    return batch


@each_file("*", kinds={"image_padder"})
def test_a_saved_padder_still_knows_its_size(path):
    small = [image[:, :1, :2] for image in RAGGED]
    np.testing.assert_array_equal(load(path).transform(small), padded(small))


@each_file("*", kinds={"padded"})
def test_a_saved_padded_batch_is_still_one(path):
    batch = load(path)
    assert type(batch) is imgnorm.Padded
    np.testing.assert_array_equal(batch.images, padded(RAGGED))
    assert batch.sizes.tolist() == [[2, 5], [4, 3]]


@each_file("*", kinds={"pad_collate"})
def test_a_saved_collate_function_still_normalises_and_pads(path):
    Y = standardised(FITTED)
    batch, labels = load(path)([(FITTED[0, :, :2], 7), (FITTED[1], 8)])
    assert labels == [7, 8]
    assert_close(batch.images.numpy(), padded([Y[0, :, :2], Y[1]]))


@each_file("*", kinds={"image_files"})
def test_a_saved_list_of_files_still_reads_them(path, tmp_path, monkeypatch):
    files = load(path)
    monkeypatch.chdir(tmp_path)
    make.write_pictures()
    assert [Path(name).name for name in files.paths] == ["0.ppm", "2.ppm"]
    np.testing.assert_array_equal(list(files), QUERY[::2])

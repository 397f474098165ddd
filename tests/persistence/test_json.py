import copy
import json
import os
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
    load,
    save,
    write_mean_image,
)
from tests.oracle import VGG16_MEAN, assert_close, imagenet, standardised

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).integers(0, 256, (6, 3, 4, 5), np.uint8)
MEAN, STD = X.mean((0, 2, 3), keepdims=True), X.std((0, 2, 3), keepdims=True)
LOW, HIGH = np.percentile(X, (5, 95), (0, 2, 3), keepdims=True)
DELETE = object()

# A way to make each normaliser, and what it gives for X once it has seen all of X.
CASES = {
    "z": (lambda: ZNormalizer(max_value="auto", nodata=np.nan), standardised(X)),
    "recipe": (
        lambda: ZNormalizer(std_method="mean_of_stds", ddof=1),
        (X - MEAN) / X.std((2, 3), ddof=1, keepdims=True).mean(0),
    ),
    "clipped": (lambda: ZNormalizer(clip_percentiles=(5, 95)), (X.clip(LOW, HIGH) - MEAN) / STD),
    "min-max": (lambda: MinMaxNormalizer(percentiles=(5, 95)), (X - LOW) / (HIGH - LOW)),
    "mean image": (lambda: MeanImageSubtractor(std=60), (X - X.mean(0)) / 60),
    "jitter": (
        lambda: JitterNormalizer(ZNormalizer(), scale=2, mirror=True, max_contrast=0.2),
        2 * standardised(X)[..., ::-1],
    ),
    "given image": (lambda: MeanImageSubtractor(X[0], std=[60] * 3), (X / 60 - X[0] / 60)),
    "fixed": (
        lambda: FixedNormalizer(torch.full((3,), 120), np.float32(60), clip_range=(50, np.inf)),
        (X.clip(50, 255) - 120.0) / 60,
    ),
    "imagenet": (lambda: ImageNetNormalizer(dtype=torch.float32), imagenet(X)),
    "vgg16": (lambda: VGG16MeanSubtractor(input_order="RGB"), X[:, ::-1] - VGG16_MEAN),
    "per image": (PerImageNormalizer, np.vstack([standardised(x[None]) for x in X])),
    "fixed jitter": (lambda: JitterNormalizer(ImageNetNormalizer(), scale=2), 2 * imagenet(X)),
}
LEARNERS = list(CASES)[:6]

# Written out, so that a change to the layout cannot pass unnoticed. The pixels were 0, 2, 4, 6.
VERSION_1 = """{
  "format": "imgnorm", "version": 1, "class": "ZNormalizer", "params": {"layout": "NC"},
  "fitted": {
    "n_features_in_": 1, "n_samples_seen_": 4, "mean_": [3.0], "var_": [5.0],
    "std_": [2.23606797749979], "scale_": [2.23606797749979],
    "data_min_": [0.0], "data_max_": [6.0], "n_pixels_seen_": [4]
  },
  "internal": {
    "learned_with": {
      "std_method": "pooled", "ddof": 0, "max_value": null, "clip_percentiles": null
    },
    "grey": false, "depths": [],
    "statistics": {
      "pixels": {
        "weight": [4.0], "mean": [3.0], "residual": [0.0], "squares": [20.0],
        "minimum": [0.0], "maximum": [6.0]
      }
    }
  }
}"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "norm.json"


def reloaded(normalizer, path):
    save(normalizer, path)
    return load(path)


def saved(case, path):
    save(CASES[case][0]().fit(X), path)
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def write_edited(path, document, edits):
    """Each key of ``edits`` is a way into the document, such as ``"fitted/mean_/0"``."""
    document = copy.deepcopy(document)
    for way, value in edits.items():
        *steps, last = [int(step) if step.isdigit() else step for step in way.split("/")]
        parent = document
        for step in steps:
            parent = parent[step]
        if value is DELETE:
            del parent[last]
        else:
            parent[last] = value
    path.write_text(json.dumps(document))


def load_edited(case, path, edits):
    write_edited(path, saved(case, path), edits)
    return load(path)


def ways_into(value, way=""):
    children = value if isinstance(value, dict) else {}
    if isinstance(value, list) and value:
        children = {0: value[0]}
    for key, child in children.items():
        yield f"{way}{key}"
        yield from ways_into(child, f"{way}{key}/")


@pytest.mark.parametrize("case", CASES)
def test_fitted_normaliser_comes_back_bit_for_bit(path, case):
    make, expected = CASES[case]
    original = make().fit(X)
    loaded = reloaded(original, path)
    assert type(loaded) is type(original)
    assert_close(loaded.transform(X), expected, 2e-5)
    np.testing.assert_array_equal(loaded.transform(X), original.transform(X))
    for name, value in vars(original).items():
        if name.endswith("_") and name != "normalizer_":
            np.testing.assert_array_equal(getattr(loaded, name), value, strict=True)
    text = path.read_text()
    save(loaded, path)
    assert path.read_text() == text


@pytest.mark.parametrize("case", CASES)
def test_unfitted_normaliser_stays_unfitted(path, case):
    make, expected = CASES[case]
    loaded = reloaded(make(), path)
    assert not hasattr(loaded, "n_features_in_")
    if case in LEARNERS:
        with pytest.raises(NotFittedError):
            loaded.transform(X)
        loaded.fit(X)
    assert_close(loaded.transform(X), expected, 2e-5)


@pytest.mark.parametrize("case", CASES)
def test_partial_fit_and_merge_go_on_after_loading(path, case):
    make, expected = CASES[case]
    loaded = reloaded(make().fit(X[:2]), path)
    assert_close(loaded.merge(make().fit(X[2:])).transform(X), expected, 2e-5)
    assert_close(loaded.partial_fit(X[2:]).transform(X), expected, 2e-5)


def test_file_of_the_first_version_still_loads_and_resumes(path):
    path.write_text(VERSION_1)
    norm = load(path).partial_fit([[8.0]])
    assert_close(np.hstack([norm.mean_, norm.var_]), [4, 8], 1e-12)
    save(ZNormalizer(layout="NC").fit([[0.0], [2.0], [4.0], [6.0]]), path)
    written, frozen = json.loads(path.read_text()), json.loads(VERSION_1)
    assert written | {"params": frozen["params"]} == frozen | {
        "version": 4,
        "internal": frozen["internal"] | {"scales": [], "input_type": None},
    }


@pytest.mark.parametrize("case", ["z", "clipped", "min-max", "mean image"])
def test_channel_without_pixels_is_strict_json_and_can_be_filled_later(path, case):
    holed = (X / 255).astype(np.float32)
    holed[:2, 1] = np.nan
    make = CASES[case][0]
    loaded = reloaded(make().fit(holed[:2], sample_weight=[0.5, 1]), path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    whole = make().fit(holed, sample_weight=[0.5, 1, 1, 1, 1, 1])
    assert_close(loaded.partial_fit(holed[2:]).transform(holed), whole.transform(holed))


def test_constant_channel_keeps_its_scale_of_one(path):
    loaded = reloaded(ZNormalizer().fit(np.full((2, 1, 2, 2), 14.62)), path)
    assert (loaded.mean_, loaded.std_, loaded.scale_) == (14.62, 0, 1)


def test_bit_depth_and_greyness_are_remembered(path):
    loaded = reloaded(ZNormalizer().fit([Image.fromarray(X[0, 0])]), path)
    with pytest.raises(ValueError, match="Bit depths differ"):
        loaded.partial_fit(X[:, :1].astype(np.uint16))
    loaded.partial_fit([Image.fromarray(X[1].transpose(1, 2, 0))])
    assert_close(loaded.mean_, (X[0, 0].mean() + X[1].mean((1, 2))) / 2, 1e-12)


def test_column_names_are_kept_whatever_they_spell(path):
    frame = pytest.importorskip("pandas").DataFrame({"NaN": [1.0, 3.0], "rôt": [2.0, 6.0]})
    loaded = reloaded(ZNormalizer().fit(frame), path)
    assert loaded.feature_names_in_.tolist() == ["NaN", "rôt"]


def test_jitter_does_not_replay_its_draws_after_loading(path):
    norm = JitterNormalizer(ZNormalizer().fit(X), max_contrast=0.2, random_state=0)
    first = norm.augment(X)
    second = reloaded(norm, path).augment(X)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(second, norm.augment(X))


def test_device_that_is_not_there_does_not_stop_loading(path):
    norm = ZNormalizer().fit(X).set_params(device=torch.device("cuda:7"))
    assert_close(reloaded(norm, path).set_params(device=None).transform(X), standardised(X))


def test_copy_of_a_mean_file_stands_in_for_it_until_the_path_is_edited(path):
    file = path.with_name("mean.binaryproto")
    assert reloaded(MeanImageSubtractor(file), path).mean_image == str(file)
    write_mean_image(file, X[0])
    save(MeanImageSubtractor(file).fit(X), path)
    file.unlink()
    assert_close(load(path).partial_fit(X).transform(X), X - X[0].astype(float))
    with pytest.raises(ValueError, match="model_order"):
        load(path).transform(Image.new("RGB", (5, 4)))
    write_edited(path, json.loads(path.read_text()), {"params/mean_image": "other.npy"})
    with pytest.raises(ValueError, match="other.npy.*copy of"):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("case", ["clipped", "jitter"])
def test_file_saved_again_on_windows_loads_the_same(path, case, encoding):
    saved(case, path)
    rounded = json.loads(
        path.read_text(), parse_float=lambda text: json.loads(f"{float(text):.15g}")
    )
    text = json.dumps(rounded, indent="\t", sort_keys=True).replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert_close(load(path).partial_fit(X[:0]).transform(X), CASES[case][1])


@pytest.mark.parametrize(
    ("case", "edits", "expected"),
    [
        ("z", {"params/with_std": False}, (X - MEAN) / 255),
        ("fixed", {"params/mean": [100] * 3, "params/clip_range": None}, (X - 100.0) / 60),
        ("given image", {"params/mean_image": X[1].tolist()}, X / 60 - X[1] / 60),
        ("jitter", {"params/normalizer/params/with_mean": False}, 2 * (X / STD)[..., ::-1]),
    ],
)
def test_edited_parameter_takes_effect(path, case, edits, expected):
    assert_close(load_edited(case, path, edits).transform(X), expected)


@pytest.mark.parametrize(
    ("case", "edits", "expected"),
    [
        ("z", {"fitted/mean_": [0.5] * 3, "fitted/scale_": [0.25] * 3}, X / 255 * 4 - 2),
        ("z", {"fitted/std_": [1] * 3, "fitted/scale_": [1] * 3}, (X - MEAN) / 255),
        ("min-max", {"fitted/low_": [0] * 3}, X / HIGH),
        ("mean image", {"fitted/mean_image_": X[0].tolist()}, X / 60 - X[0] / 60),
        ("jitter", {"params/normalizer/fitted/mean_": [0] * 3}, 2 * (X / STD)[..., ::-1]),
    ],
)
def test_edited_statistic_takes_effect_and_warns_that_it_will_not_last(path, case, edits, expected):
    with pytest.warns(UserWarning, match="partial_fit and merge will discard"):
        norm = load_edited(case, path, edits)
    assert_close(norm.transform(X), expected)


@pytest.mark.parametrize(
    ("case", "way", "value", "message"),
    [
        ("z", "version", 99, "version 99.*Upgrade"),
        ("z", "version", "1", "version '1'"),
        ("z", "version", DELETE, "version None"),
        ("z", "format", DELETE, "not a file from imgnorm.save"),
        ("z", "class", "StandardScaler", "class must be one of"),
        ("z", "class", "MinMaxNormalizer", "params cannot have"),
        ("z", "comment", "mine", "cannot have .'comment'."),
        ("z", "params/with_stds", False, "cannot have .'with_stds'.*with_std"),
        ("z", "params/with_std", "false", "with_std must be True or False"),
        ("z", "params/layout", "nchw", "layout"),
        ("z", "params/dtype", "object", "dtype"),
        ("min-max", "params/percentiles", [1, 2], r"percentiles is \[1, 2\].*learned with"),
        ("z", "params/ddof", 1, "ddof is 1.*learned with 0"),
        ("z", "params/std_method", "mean_of_stds", "std_method.*learned with 'pooled'"),
        ("z", "params/clip_percentiles", [1, 99], "clip_percentiles.*learned with None"),
        ("min-max", "params/percentiles", [1, 99], r"percentiles.*learned with \[5, 95\]"),
        ("mean image", "params/model_order", "BGR", "model_order.*learned with None"),
        ("mean image", "params/layout", "NCDHW", "axes CDHW"),
        ("mean image", "params/std", [1, 2], "2 values.*3 channels"),
        ("mean image", "params/mean_image", X[0].tolist(), "fitted cannot have"),
        ("fixed", "params/mean", [1, 2, 3, 4], "n_features_in_ is 3"),
        ("fixed", "params/mean", [1, True, 3], "mean must hold numbers"),
        ("fixed", "params/std", 0, "std must be positive"),
        ("fixed", "fitted/mean_", [1, 2, 3], "cannot have .'mean_'."),
        ("jitter", "params/max_contrast", 2, "max_contrast"),
        ("jitter", "params/random_state", 0.5, "random_state"),
        ("jitter", "internal/n_draws", -1, "n_draws"),
        ("z", "fitted/var_/0", -1, "var_ cannot be negative"),
        ("z", "fitted/var_/0", 1, "var_.*divides by scale_"),
        ("z", "fitted/std_/0", 1, "std_.*divides by scale_"),
        ("z", "fitted/scale_/0", 0, "scale_ must be positive"),
        ("z", "fitted/data_max_/0", 7, "data_max_ only reports"),
        ("z", "fitted/mean_", [1, 2], r"mean_ must have shape \(3,\)"),
        ("z", "fitted/mean_", 1, r"mean_ must have shape \(3,\)"),
        ("z", "fitted/mean_/0", "0.5", "mean_ must hold numbers"),
        ("z", "fitted/mean_/0", None, "mean_ must hold numbers"),
        ("z", "fitted/mean_/0", "NaN", "mean_ must hold finite"),
        ("z", "fitted/mean_", DELETE, "lacks .'mean_'."),
        ("z", "fitted/low_", [0, 0, 0], "cannot have .'low_'."),
        ("z", "fitted/n_features_in_", 4, "4 channel"),
        ("z", "fitted/n_samples_seen_", 1.5, "n_samples_seen_ must be an integer"),
        ("z", "fitted/feature_names_in_", ["r"], "3 strings"),
        ("z", "fitted", DELETE, "fitted lacks"),
        ("z", "internal", DELETE, "FixedNormalizer"),
        ("min-max", "fitted/low_/0", 999, "low_ cannot be above high_"),
        ("mean image", "fitted/mean_image_/0/0", [1], "rows of one length"),
        ("z", "internal/statistics/pixels/squares/0", -1, "variance is never negative"),
        ("z", "internal/statistics/pixels/weight/0", -1, "pixels is never negative"),
        ("z", "internal/statistics/pixels", DELETE, r"lacks \['pixels'"),
        ("recipe", "internal/statistics/image_spreads/mean/0", -1, "variance is never negative"),
        ("clipped", "internal/statistics/histogram/channels/0/keys/0", 0.5, "whole and in range"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_nonsense_is_refused_by_the_name_of_the_file(path, case, way, value, message):
    with pytest.raises(ValueError, match=message) as error:
        load_edited(case, path, {way: value})
    assert str(path) in str(error.value)


@pytest.mark.parametrize("case", ["clipped", "mean image", "given image", "fixed", "jitter"])
def test_no_value_in_any_place_gets_past_as_another_kind_of_error(path, case):
    document, escaped = saved(case, path), []
    for way in ways_into(document):
        for value in (DELETE, None, True, -1, "text", [], [["text"]], {"a": 1}):
            write_edited(path, document, {way: value})
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)
                    load(path)
            except Exception as error:
                if not (isinstance(error, ValueError) and str(path) in str(error)):
                    escaped.append((way, value, error))
    assert not escaped


@pytest.mark.parametrize("text", ["", "[]", "null", '{"image_mean": [0.5]}', VERSION_1[:200]])
def test_other_files_are_refused_by_name(path, text):
    path.write_text(text)
    with pytest.raises(ValueError, match="norm.json"):
        load(path)


@pytest.mark.parametrize("name", ["pathlib.Path", "Path", "Learner", "Flatten", "load", ["x"]])
def test_only_our_normalisers_are_built(path, name):
    for case, way in [("z", "class"), ("jitter", "params/normalizer/class")]:
        with pytest.raises(ValueError, match="class must be one of"):
            load_edited(case, path, {way: name})


@pytest.mark.parametrize("name", ["__class__", "__dict__", "transform", "layout", "_summary"])
def test_file_cannot_set_attributes_of_its_choosing(path, name):
    for case in ("z", "fixed"):
        with pytest.raises(ValueError, match="cannot have"):
            load_edited(case, path, {f"fitted/{name}": 1})


class Subclass(ZNormalizer):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Subclass, "joblib"),
        (lambda: make_pipeline(ZNormalizer()), "joblib"),
        (lambda: JitterNormalizer(Subclass()), "joblib"),
        (lambda: JitterNormalizer(ZNormalizer(), random_state=np.random.default_rng(0)), "joblib"),
        (lambda: FixedNormalizer(std=-1), "std must be positive"),
        (lambda: ZNormalizer().fit(X).set_params(std_method="mean_of_stds"), "fit again"),
        (lambda: MeanImageSubtractor(np.ma.masked_less(X[0], 99)), "masked"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(path, make, message):
    path.write_text("earlier")
    with pytest.raises((TypeError, ValueError), match=message):
        save(make(), path)
    assert path.read_text() == "earlier"


def test_statistics_that_lag_behind_a_parameter_are_not_saved(path):
    norm = MinMaxNormalizer(percentiles=(5, 95)).fit(X).set_params(percentiles=(1, 99))
    with pytest.raises(ValueError, match="Cannot save.*percentiles.*fit again"):
        save(norm, path)
    assert not path.exists()


def test_interrupted_save_leaves_the_earlier_file_and_no_other(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(ZNormalizer().fit(X), path)
    assert path.read_text() == "earlier"
    assert list(path.parent.iterdir()) == [path]

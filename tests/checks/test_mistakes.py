"""Each common mistake stops, its cure gives the right numbers, and sound data raises no alarm.

.ci/gpu collects this file without Dask or pandas, so the tests that need them import them.
"""

import copy
import json
import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import imgnorm
from imgnorm import (
    FixedNormalizer,
    Flatten,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    RangeWarning,
    RobustNormalizer,
    Unflatten,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from tests.oracle import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    VGG16_MEAN,
    assert_close,
    imagenet,
    standardised,
)
from tests.photographs import SOUND, photographs, resized
from tests.recipes import RECIPES


def floats(X):
    return X.astype(np.float32)


def twice(norm, X):
    return norm.transform(norm.transform(X))


def lazy(X):
    import dask.array

    return dask.array.from_array(X, (1, -1, -1, -1))


# Each is given some images, and others to fit on.
MISTAKES = {
    "0..255 for 0..1": lambda X, seen: ImageNetNormalizer().transform(floats(X)),
    "0..255 resized": lambda X, seen: ImageNetNormalizer().transform(resized(X)),
    "0..255 in one image of four": lambda X, seen: ImageNetNormalizer().transform(
        np.concatenate([seen[:3] / 255, X[:1]])
    ),
    "a marker in transform": lambda X, seen: FixedNormalizer(900, 99).transform(
        np.where(np.tri(X.shape[-1]), -9999, X.astype("i2"))
    ),
    "0..255 in float16": lambda X, seen: ImageNetNormalizer().transform(X.astype("f2")),
    "bytes for constants": lambda X, seen: FixedNormalizer(IMAGENET_MEAN, IMAGENET_STD).transform(
        X
    ),
    "bytes after floats": lambda X, seen: ZNormalizer().fit(seen / 255).transform(X),
    "bytes after resized": lambda X, seen: ZNormalizer().fit(resized(seen / 255)).transform(X),
    "bytes after -1..1": lambda X, seen: ZNormalizer().fit(seen / 127.5 - 1).transform(X),
    "0..1 for 0..255": lambda X, seen: VGG16MeanSubtractor().transform(floats(X) / 255),
    "0..1 resized": lambda X, seen: VGG16MeanSubtractor().transform(resized(X / 255)),
    "floats after bytes": lambda X, seen: ZNormalizer().fit(seen).transform(X / 255),
    "resized after bytes": lambda X, seen: MinMaxNormalizer().fit(seen).transform(resized(X / 255)),
    "floats after 16 bits": lambda X, seen: (
        ZNormalizer().fit(seen * np.uint16(257)).transform(X / 255)
    ),
    "floats under max_value": lambda X, seen: ImageNetNormalizer(max_value=255).transform(X / 255),
    "fit under max_value": lambda X, seen: ZNormalizer(max_value=255).fit(resized(X / 255)),
    "partial_fit": lambda X, seen: ZNormalizer().fit(seen).partial_fit(X / 255),
    "partial_fit of floats": lambda X, seen: ZNormalizer().fit(seen / 255).partial_fit(floats(X)),
    "partial_fit on Dask": lambda X, seen: ZNormalizer().fit(lazy(seen)).partial_fit(lazy(X / 255)),
    "merge": lambda X, seen: ZNormalizer().fit(X / 255).merge(ZNormalizer().fit(seen)),
    "bytes after 16 bits": lambda X, seen: ZNormalizer().fit(seen.astype("u2") * 16).transform(X),
    "16 bits after bytes": lambda X, seen: ZNormalizer().fit(seen).transform(X.astype("u2") * 16),
    "12 bits": lambda X, seen: ImageNetNormalizer().transform(X.astype("u2") * 16),
    "twice": lambda X, seen: twice(ImageNetNormalizer(), X),
    "twice to -1..1": lambda X, seen: twice(FixedNormalizer(0.5, 0.5), floats(X) / 255),
    "twice from bytes to -1..1": lambda X, seen: twice(FixedNormalizer(127.5, 127.5), X),
    "white on black, resized": lambda X, seen: ImageNetNormalizer().transform(
        resized(255 * (np.percentile(X, 85) < X))
    ),
    "twice by VGG16": lambda X, seen: twice(VGG16MeanSubtractor(), X),
    "twice after bytes": lambda X, seen: twice(ZNormalizer().fit(seen), X),
    "twice after floats": lambda X, seen: twice(ZNormalizer().fit(seen / 255), X / 255),
    "twice by a mean image": lambda X, seen: twice(MeanImageSubtractor().fit(seen[:7]), X),
    "channels last": lambda X, seen: ZNormalizer().fit(X.transpose(0, 2, 3, 1)),
    "channels last in a panorama": lambda X, seen: ZNormalizer().fit(
        np.tile(X[:1], (2, 8)).transpose(0, 2, 3, 1)
    ),
    "13 bands last": lambda X, seen: ZNormalizer().fit(np.resize(X, (1, 100, 120, 13))),
    "a huge marker in transform": lambda X, seen: (
        ZNormalizer().fit(seen).transform(np.where(np.tri(X.shape[-1]), -3.4e38, X))
    ),
    "channels first": lambda X, seen: PerImageNormalizer(layout="NHWC").transform(X),
    "one grey image": lambda X, seen: PerImageNormalizer().transform(X[0, 0]),
}


@pytest.fixture(scope="module")
def trials():
    rng, sizes = np.random.default_rng(0), [(1, 32), (4, 32), (1, 64), (8, 48), (1, 224)]
    seen = {side: photographs(rng, 8, side) for _, side in sizes}
    return [(photographs(rng, n, side), seen[side]) for n, side in sizes for _ in range(12)]


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_at_least_95_percent_of_each_mistake_stop(mistake, trials):
    messages = []
    for X, seen in trials:
        try:
            mistake(X, seen)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) >= 0.95 * len(trials)
    assert all(message.endswith("pass on_mismatch='ignore'.") for message in messages)


@pytest.mark.parametrize("make", SOUND.values(), ids=SOUND)
def test_sound_data_raises_no_alarm(make):
    for seed in range(12):
        X = make(np.random.default_rng(seed), (20, 3, 24, 24))
        X = X[:, :1] if seed % 2 else X
        norm = [ZNormalizer(), MinMaxNormalizer(), ZNormalizer(max_value="auto")][seed % 3]
        is_whole_floats = X.dtype.kind != "u" and np.array_equal(X[0], X[0].round())
        if seed % 3 == 2 and is_whole_floats:  # which "auto" would take to be in 0..1
            norm = ZNormalizer()
        clone(norm).fit(X).transform(X)
        clone(norm).fit(list(X))
        held_out = clone(norm).fit(X[:10])
        for frame in X:
            norm.partial_fit(frame[None])
            held_out.transform(frame)
            PerImageNormalizer().transform(frame)
        assert norm.n_samples_seen_ == 20


@pytest.mark.parametrize(
    "name",
    [
        "floats with hot pixels",
        "black, white and dark floats",
        "a fade in bytes",
        "a fade in floats",
        "standardised",
        "noisy floats",
    ],
)
def test_odd_pictures_raise_no_alarm_in_a_preset(name):
    X = np.concatenate(
        [SOUND[name](np.random.default_rng(seed), (20, 3, 24, 24)) for seed in range(5)]
    )
    norm = ImageNetNormalizer()
    assert_close(
        np.stack([norm.transform(x) for x in X]), imagenet(X, 255 if X.dtype == "u1" else 1), 1e-5
    )


@pytest.mark.parametrize("norm", [MinMaxNormalizer((-1, 1)), MinMaxNormalizer(), ZNormalizer()])
def test_pixels_in_minus_one_to_one_are_not_taken_for_results(X, norm):
    X = X / 127.5 - 1
    X[:, :, 0, :2] = -1, 1
    assert_close(norm.inverse_transform(norm.fit_transform(X)), X)


def test_readings_in_tenths_are_not_taken_for_results(rng):
    X = rng.uniform(0, 10, (2, 1, 32, 32)).round(1)
    assert_close(FixedNormalizer(0, 100).transform(X), X / 100)


def test_constants_of_three_dim_stains_take_16_bits(rng):
    X = rng.gamma(4, [[[10]], [[25]], [[50]]], (4, 3, 32, 32)).astype(np.uint16)
    norm = FixedNormalizer(X.mean((0, 2, 3)), X.std((0, 2, 3)))
    assert_close(norm.transform(X), standardised(X))


@pytest.mark.parametrize(
    "shape",
    [
        (8, 200, 3, 3),
        (8, 200, 64, 1),
        (8, 22, 250, 1),
        (8, 256, 8, 4),
        (8, 25, 100, 3),
        (2, 13, 64, 64),
    ],
)
def test_odd_shapes_raise_no_alarm(rng, shape):
    X = rng.random(shape)
    assert_close(ZNormalizer().fit(list(X)).transform(X), standardised(X))
    assert_close(PerImageNormalizer().fit_transform(X[:1]), standardised(X[:1]))


@pytest.fixture
def X(rng):
    return photographs(rng, 4, 32)


@pytest.mark.parametrize(
    ("given", "top"),
    [(floats, 255), (lambda X: X.astype("u2") * 16, 4095), (lambda X: X * 257.0, 65535)],
)
def test_the_named_max_value_is_the_cure(backend, X, given, top):
    norm, X = ImageNetNormalizer(**backend.params), given(X)
    with pytest.raises(ValueError, match=f"pass max_value={top}\\b"):
        norm.transform(backend.put(X))
    assert_close(
        backend.get(norm.set_params(max_value=top).transform(backend.put(X))), imagenet(X, top)
    )


def test_a_dark_16_bit_image_has_a_cure_and_8_bits_in_16_are_found(X):
    dark = X.astype(np.uint16) * 10
    with pytest.raises(ValueError, match="only dark, pass max_value=65535"):
        ImageNetNormalizer().transform(dark)
    assert_close(ImageNetNormalizer(max_value=65535).transform(dark), imagenet(dark, 65535))
    with pytest.raises(ValueError, match="8 bits, pass max_value=255"):
        ImageNetNormalizer().transform(X.astype(np.uint16))


def test_floats_in_the_unit_range_after_a_fit_on_bytes_have_a_cure_that_serves_both(X):
    with pytest.raises(ValueError, match="pass max_value='auto' and fit again"):
        ZNormalizer().fit(X).transform(X / 255)
    assert_close(ZNormalizer(max_value="auto").fit(X).transform(X / 255), standardised(X))


def test_a_grey_file_for_a_colour_module_is_to_be_read_as_rgb(X, tmp_path):
    Image.fromarray(X[0, 0]).save(path := tmp_path / "grey.png")
    module = ImageNetNormalizer().to_torch()
    with pytest.raises(ValueError, match="mode='RGB'"):
        module(torch.tensor(imgnorm.read_image(path)))
    Y = module(torch.tensor(imgnorm.read_image(path, mode="RGB")))
    assert_close(Y.numpy(), imagenet(X[0, [0, 0, 0]]))


def test_a_warm_normaliser_still_checks(backend, X):
    if backend.name == "cuda":
        pytest.skip("on a device, checks end once a call has been in range")
    norm = VGG16MeanSubtractor(**backend.params)
    for _ in range(3):
        assert_close(backend.get(norm.transform(backend.put(floats(X)))), X - VGG16_MEAN, 2e-5)
    with pytest.raises(ValueError, match="pass max_value=1\\b"):
        norm.transform(backend.put(floats(X) / 255))


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_a_refusal_leaves_the_input_and_out_as_they_were(X, wrap):
    given, out = wrap(floats(X)), wrap(np.zeros(X.shape, "f4"))
    good = wrap(floats(X) / 255)
    for call in (
        partial(ImageNetNormalizer(copy=False).transform, given),
        partial(ImageNetNormalizer(copy=False).transform, [good, given]),
        partial(ImageNetNormalizer().transform, given, out=out),
    ):
        with pytest.raises(ValueError, match="0..255"):
            call()
    assert np.array_equal(given, X)
    assert np.array_equal(good, floats(X) / 255)
    assert not out.any()


def test_a_refusal_leaves_the_normaliser_as_it_was(X):
    norm = ZNormalizer().fit(X)
    before = pickle.dumps(norm)
    for wrong in (X / 255, [X, X * np.uint16(257)], np.where(X > 99, -9999, X.astype("f4"))):
        with pytest.raises(ValueError, match="on_mismatch"):
            norm.partial_fit(wrong)
    assert pickle.dumps(norm) == before


@pytest.mark.parametrize("wrap", [lambda norm: norm, JitterNormalizer])
def test_a_mismatch_can_be_a_warning_or_be_ignored(X, wrap):
    norm = wrap(ImageNetNormalizer()).set_params(on_mismatch="warn")
    for _ in range(2):
        with pytest.warns(RangeWarning, match="max_value=255"):
            assert_close(norm.transform(X / 1), imagenet(X, 1))
    assert_close(norm.set_params(on_mismatch="ignore").transform(X / 1), imagenet(X, 1))
    with pytest.raises(ValueError, match="on_mismatch must be one of"):
        norm.set_params(on_mismatch="error").transform(X)


def test_on_mismatch_does_not_stop_a_merge_and_overrules_its_check(X):
    merged = ZNormalizer(on_mismatch="ignore").fit(X).merge(ZNormalizer().fit(X / 255))
    assert_close(merged.mean_, np.concatenate([X, X / 255]).mean((0, 2, 3)))


@pytest.mark.parametrize(
    ("dtype", "marker"),
    [("i2", -9999), ("i2", -32768), ("f4", -9999), ("f4", -3.4e38), ("f8", 9.97e36)],
)
@pytest.mark.parametrize("make", [ZNormalizer, MinMaxNormalizer, PerImageNormalizer])
def test_an_unmarked_nodata_value_stops_and_is_named(X, dtype, marker, make):
    marked, gaps = X.astype(dtype), floats(X)
    marked[:, :, :8], gaps[:, :, :8] = marker, np.nan
    with pytest.raises(ValueError, match="pass nodata=") as caught:
        make().fit_transform(marked)
    named = float(str(caught.value).partition("nodata=")[2].partition(". ")[0])
    assert_close(ZNormalizer(nodata=named).fit_transform(marked), standardised(gaps))
    assert np.array_equal(np.isnan(make(nodata=named).fit_transform(marked)), np.isnan(gaps))


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.learns])
def test_a_normaliser_fitted_on_a_folder_serves_bgr_frames(X, tmp_path, name):
    for number, image in enumerate(X):
        Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / f"{number}.png")
    recipe = RECIPES[name]
    norm = recipe.make().fit(tmp_path).set_params(input_order="BGR")
    expected = recipe.formula(X / 1, X / 1, 255)
    assert_close(norm.transform(X[:, ::-1]), expected, 2e-5)
    assert_close(np.stack(norm.transform(tmp_path)), expected, 2e-5)
    assert_close(norm.to_torch().eval()(torch.from_numpy(X).flip(1)).numpy(), expected, 2e-5)
    imgnorm.save(norm, tmp_path / "norm.json")
    more = imgnorm.load(tmp_path / "norm.json").partial_fit(X[:1, ::-1])
    assert_close(
        more.transform(X[:, ::-1]), recipe.formula(X / 1, X[[0, 0, 1, 2, 3]] / 1, 255), 2e-5
    )


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith("per_image")])
def test_bgr_frames_come_out_rgb_by_their_own_statistics(backend, X, name):
    norm = RECIPES[name].make(input_order="BGR", **backend.params)
    Y = backend.get(norm.transform(backend.put(X[:, ::-1])))
    assert_close(Y, RECIPES[name].formula(X / 1, None, 255), 1e-5)
    if not norm.clip:
        restored = norm.restore(Y, norm.statistics(X[:, ::-1]), dtype="uint8")
        assert np.array_equal(restored, X[:, ::-1])


@pytest.mark.parametrize(
    ("norm", "change"),
    [
        (ZNormalizer(), {"max_value": 255}),
        (ZNormalizer(), {"ddof": 1}),
        (ZNormalizer(), {"std_method": "mean_of_stds"}),
        (ZNormalizer(clip_percentiles=(1, 99)), {"clip_percentiles": (2, 98)}),
        (MinMaxNormalizer(), {"percentiles": (2, 98)}),
        (RobustNormalizer(), {"spread": "mad"}),
        (MeanImageSubtractor(), {"model_order": "BGR"}),
    ],
)
def test_a_new_meaning_needs_a_new_fit(X, norm, change):
    norm = clone(norm).partial_fit(X).partial_fit(X).set_params(**change)
    for use in (
        norm.transform,
        norm.partial_fit,
        lambda X: norm.merge(norm),
        lambda X: norm.to_torch(),
    ):
        with pytest.raises(ValueError, match=f"{next(iter(change))} is.*fit again"):
            use(X)
    assert norm.fit(X).transform(X).shape == X.shape


def test_a_new_description_takes_effect_without_a_word(X, tmp_path):
    imgnorm.save(ZNormalizer(max_value=255).fit(X), path := tmp_path / "norm.json")
    document = json.loads(path.read_text())
    document["params"] |= {
        "max_value": 4080,
        "layout": "NHWC",
        "input_order": "BGR",
        "output_layout": "NCHW",
    }
    path.write_text(json.dumps(document))
    wide = X[:, ::-1].transpose(0, 2, 3, 1).astype("u2") * 16
    assert_close(imgnorm.load(path).transform(wide), standardised(X))
    assert_close(imgnorm.load(path).partial_fit(wide).transform(wide), standardised(X))


def test_attributes_follow_partial_fit_and_outlast_an_edit(X):
    norm = ZNormalizer().partial_fit(X[:2]).partial_fit(X[2:])
    twin = copy.copy(norm)
    assert "std_" in dir(norm)
    twin.mean_ = np.zeros(3)
    assert_close(twin.transform(X), X / X.std((0, 2, 3), keepdims=True))
    assert_close(norm.transform(X), standardised(X))


def test_a_range_beyond_one_is_in_the_results_own_levels(X):
    X = X[:, :1] // 2
    for ends in ((0, 255), (16, 235)):
        expected = (X - X.min()) / np.ptp(X) * np.ptp(ends) + ends[0]
        assert abs(MinMaxNormalizer(ends, dtype="uint8").fit_transform(X) - expected).max() <= 0.501


def test_a_range_that_the_type_cannot_hold_stops(X):
    with pytest.raises(ValueError, match=r"uint8 cannot hold feature_range=\(0, 1000\)"):
        MinMaxNormalizer((0, 1000), dtype="uint8").fit_transform(X)


def test_a_mean_follows_its_file_until_it_is_fitted(tmp_path):
    path, X = tmp_path / "mean.npy", np.zeros((1, 1, 2, 2))
    norm = MeanImageSubtractor(path)
    for value, age in [(1, 0), (2, 0), (3, 100), (4, 50)]:
        np.save(path, np.full((1, 2, 2), value))
        os.utime(path, (path.stat().st_atime, path.stat().st_mtime - age))
        assert norm.transform(X).max() == norm.transform(X).max() == -value
    norm.fit(X)
    np.save(path, np.full((1, 2, 2), 5))
    assert norm.set_params(dtype="float32").transform(X).max() == -4


def test_columns_are_checked_by_name_and_rows_follow_set_output(rng):
    import pandas as pd

    frame = pd.DataFrame(rng.random((5, 4)), columns=list("abcd"))
    for step in (Unflatten((1, 2, 2)), Flatten()):
        with pytest.raises(ValueError, match="feature names"):
            step.fit(frame).transform(frame[list("dcba")])
    pipeline = make_pipeline(Unflatten((1, 2, 2)), ZNormalizer(), Flatten())
    rows = pipeline.set_output(transform="pandas").fit_transform(frame)
    assert rows.columns.tolist() == ["pixel_0_0_0", "pixel_0_0_1", "pixel_0_1_0", "pixel_0_1_1"]
    assert_close(rows.to_numpy(), (frame - frame.values.mean()) / frame.values.std())
    assert_close(pipeline.inverse_transform(rows.iloc[:, ::-1]), frame)


def test_black_bytes_do_not_hide_a_change_of_range(X):
    norm = ZNormalizer().fit(X / 255).partial_fit(0 * X).partial_fit(0 * X)
    with pytest.raises(ValueError, match="units differ"):
        norm.partial_fit(X)
    assert ZNormalizer().fit(X % 2).partial_fit(0 * X).partial_fit(X).n_samples_seen_ == 12

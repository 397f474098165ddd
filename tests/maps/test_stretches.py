"""Stretches, against float64 NumPy."""

import pickle

import numpy as np
import pytest
import torch

import imgnorm
from imgnorm import (
    FixedNormalizer,
    JitterNormalizer,
    MinMaxNormalizer,
    PerImageNormalizer,
    RobustNormalizer,
    Stretch,
    WhiteningNormalizer,
    ZNormalizer,
)
from tests import map_oracle
from tests.map_oracle import CURVES
from tests.oracle import assert_close, standardised

TOLERANCE = 1e-5
# Long tails, in channels of different sizes. Every value is at least 1.
COUNTS = np.random.default_rng(0).lognormal([[[3]], [[5]], [[6]]], 1.2, (6, 3, 9, 11))
COUNTS = COUNTS.clip(1, 65535).astype(np.uint16)
FLOATS = (COUNTS / 7).astype(np.float32)
LEARNERS = [ZNormalizer, MinMaxNormalizer, RobustNormalizer, WhiteningNormalizer]


def with_pixel(X, value):
    changed = X.copy()
    changed[4, 1, 2, 3] = value
    return changed


@pytest.mark.parametrize("X", [COUNTS, FLOATS, COUNTS / 7], ids=lambda X: X.dtype.name)
@pytest.mark.parametrize("name", CURVES)
def test_each_curve_equals_numpy_in_any_chunking(backend, name, X):
    stretch = Stretch(name, scale=3, floor=2.5)
    stretched = CURVES[name](np.maximum(X.astype(np.float64), 2.5) / 3)
    norm = ZNormalizer(stretch=stretch, **backend.params)
    for chunk in (X[:1], X[1:, :, :4], X[1:, :, 4:]):
        norm.partial_fit(backend.put(chunk))
    np.testing.assert_allclose(norm.mean_, stretched.mean((0, 2, 3)), rtol=1e-12)
    np.testing.assert_allclose(norm.std_, stretched.std((0, 2, 3)), rtol=1e-12)
    Y = norm.transform(backend.put(X))
    assert_close(backend.get(Y), standardised(stretched), TOLERANCE)
    assert_close(backend.get(norm.inverse_transform(Y)), np.maximum(X / 1, 2.5), TOLERANCE)


def test_images_that_span_many_tiles_equal_numpy(rng):
    X = rng.lognormal(0, 2, (2, 2, 400, 400)).astype(np.float32)
    Y = ZNormalizer(stretch="log").fit_transform(X)
    assert_close(Y, standardised(np.log(X.astype(np.float64))), TOLERANCE)


def test_a_small_spread_on_a_large_value_survives_the_logarithm(rng):
    X = (1e4 + rng.standard_normal((4, 2, 9, 9))).astype(np.float32)
    Y = ZNormalizer(stretch="log").fit_transform(X)
    assert_close(Y, standardised(np.log(X.astype(np.float64))), TOLERANCE)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("name", CURVES)
def test_every_integer_level_comes_back_exactly(backend, name, dtype):
    limits = np.iinfo(dtype)
    lowest = {"asinh": limits.min, "log": 1, "db": 1}.get(name, 0)
    X = np.arange(lowest, limits.max + 1, dtype=dtype).reshape(1, 1, 1, -1)
    norm = ZNormalizer(stretch=name, on_mismatch="ignore", **backend.params)
    back = norm.inverse_transform(norm.fit_transform(backend.put(X)), dtype=dtype)
    np.testing.assert_array_equal(backend.get(back), X, strict=True)


def test_nodata_and_max_value_come_before_the_stretch(backend):
    X = with_pixel(COUNTS, 0)
    logs = np.log(np.where(X == 0, np.nan, X / 65535))
    norm = ZNormalizer(stretch="log", nodata=0, max_value="auto", **backend.params)
    Y = norm.fit_transform(backend.put(X))
    np.testing.assert_allclose(norm.mean_, np.nanmean(logs, (0, 2, 3)))
    assert_close(backend.get(Y), standardised(logs), TOLERANCE)
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y)), X, strict=True)


def test_percentiles_and_clipping_are_of_the_stretched_values():
    logs = np.log(COUNTS / 1)
    low, high = np.percentile(logs, (5, 90), (0, 2, 3), keepdims=True)
    norm = MinMaxNormalizer(percentiles=(5, 90), clip=True, stretch="log").fit(COUNTS)
    np.testing.assert_allclose(norm.low_, low.ravel())
    assert_close(norm.transform(COUNTS), ((logs - low) / (high - low)).clip(0, 1), TOLERANCE)
    fixed = FixedNormalizer(4, 2, stretch="log", clip_range=(3, 6))
    assert_close(fixed.transform(COUNTS), (logs.clip(3, 6) - 4) / 2, TOLERANCE)


def test_each_images_own_spread_is_of_the_stretched_values():
    norm = ZNormalizer(stretch="sqrt", std_method="mean_of_stds").fit(COUNTS)
    np.testing.assert_allclose(norm.std_, np.sqrt(COUNTS / 1).std((2, 3)).mean(0))


def test_whitening_is_of_the_stretched_values(backend):
    norm = WhiteningNormalizer(stretch="log", **backend.params)
    Y = norm.fit_transform(backend.put(COUNTS))
    logs = np.log(COUNTS / 1)
    assert_close(backend.get(Y), map_oracle.whitened(logs, logs), TOLERANCE)
    np.testing.assert_array_equal(backend.get(norm.inverse_transform(Y, dtype="uint16")), COUNTS)


def test_each_images_own_statistics_restore_it():
    norm = PerImageNormalizer(stretch="log1p")
    statistics = norm.statistics(COUNTS)
    np.testing.assert_allclose(statistics[0], np.log1p(COUNTS / 1).mean((2, 3)))
    restored = norm.restore(norm.transform(COUNTS), statistics, dtype="uint16")
    np.testing.assert_array_equal(restored, COUNTS)


@pytest.mark.parametrize("X", [COUNTS, FLOATS], ids=["integers", "floats"])
def test_jitter_acts_on_the_stretched_values(backend, X):
    jitter = JitterNormalizer(
        ZNormalizer(stretch="log", **backend.params),
        max_contrast=0.3,
        max_illumination=0.5,
        mirror="random",
        random_state=0,
    )
    Y, drawn = jitter.fit(backend.put(X)).augment(backend.put(X), return_params=True)
    each = {name: np.reshape(values.tolist(), (-1, 1, 1, 1)) for name, values in drawn.items()}
    logs = np.log(X.astype(np.float64))
    centred = logs - logs.mean((0, 2, 3), keepdims=True)
    expected = centred * each["contrast"] + each["illumination"]
    expected /= logs.std((0, 2, 3), keepdims=True)
    assert 0 < each["mirror"].sum() < len(X)
    assert_close(backend.get(Y), np.where(each["mirror"], expected[..., ::-1], expected), TOLERANCE)


@pytest.mark.parametrize("make", LEARNERS)
@pytest.mark.parametrize("hidden_by", ["mask", "weight", "masked array"])
def test_fit_does_not_judge_the_pixels_that_it_leaves_out(backend, make, hidden_by):
    X = with_pixel(FLOATS, -5)
    is_kept = np.arange(6) != 4
    valid = np.broadcast_to(is_kept[:, None, None, None], X.shape)
    norm = make(stretch="log", **backend.params)
    if hidden_by == "mask":
        norm.fit(backend.put(X), mask=backend.put(valid))
    elif hidden_by == "weight":
        norm.fit(backend.put(X), sample_weight=is_kept)
    else:
        norm.fit(np.ma.masked_array(X, ~valid))
    logs = np.log(X[is_kept].astype(np.float64))
    expected = make().fit_transform(logs)
    assert_close(backend.get(norm.transform(backend.put(X[is_kept]))), expected, TOLERANCE)


@pytest.mark.parametrize(("name", "value"), [("log", 0), ("db", 0), ("log1p", -1), ("sqrt", -2)])
@pytest.mark.parametrize("method", ["fit", "partial_fit", "transform"])
def test_a_value_outside_the_domain_is_refused_and_changes_nothing(name, value, method):
    norm = ZNormalizer(stretch=name, copy=False).fit(FLOATS)
    before = pickle.dumps(norm)
    X = with_pixel(FLOATS, value)
    with pytest.raises(ValueError, match=f"value {value} in channel 1.*floor.*nodata.*asinh"):
        getattr(norm, method)(X)
    assert pickle.dumps(norm) == before
    np.testing.assert_array_equal(X, with_pixel(FLOATS, value))


@pytest.mark.parametrize(
    "convert",
    [np.array, list, torch.from_numpy, lambda X: torch.from_numpy(X).requires_grad_()],
    ids=["array", "list", "tensor", "gradients"],
)
@pytest.mark.parametrize("make", [ZNormalizer, PerImageNormalizer])
def test_the_domain_is_checked_on_every_call_whatever_on_mismatch_says(make, convert):
    norm = make(stretch="log", on_mismatch="ignore").fit(FLOATS)
    for _ in range(3):  # later calls take a shortcut
        norm.transform(convert(FLOATS))
    with pytest.raises(ValueError, match="value 0 in channel 1"):
        norm.transform(convert(with_pixel(FLOATS, 0)))


@pytest.mark.parametrize(
    "cure", [{"stretch": Stretch("log", floor=1)}, {"nodata": 0}, {"stretch": "asinh"}]
)
def test_each_cure_for_the_domain_works(cure):
    X = with_pixel(COUNTS, 0)
    Y = ZNormalizer(stretch="log").set_params(**cure).fit_transform(X)
    assert np.isfinite(Y[X > 0]).all()


def test_the_domain_follows_each_channel_of_bgr_input():
    X = FLOATS.copy()
    X[:, 0] -= 50  # red, which has no stretch
    norm = ZNormalizer(stretch=[None, "sqrt", "log"], input_order="BGR")
    stretched = np.stack([X[:, 0], np.sqrt(X[:, 1] / 1.0), np.log(X[:, 2].astype(float))], 1)
    assert_close(norm.fit_transform(X[:, ::-1]), standardised(stretched), TOLERANCE)
    with pytest.raises(ValueError, match="in channel 0, but the 'log'"):
        norm.transform(X)


def test_padding_is_not_a_value_outside_the_domain():
    images = [COUNTS[0, :, :4], COUNTS[1]]
    padded = imgnorm.pad_images(images)
    norm = ZNormalizer(stretch="log").fit(padded)
    logs = np.log(np.hstack([image.reshape(3, -1) for image in images]) / 1)
    np.testing.assert_allclose(norm.mean_, logs.mean(1))
    expected = (np.log(images[0] / 1) - logs.mean(1)[:, None, None]) / logs.std(1)[:, None, None]
    assert_close(norm.transform(padded).images[0, :, :4], expected, TOLERANCE)


@pytest.mark.parametrize(
    ("stretch", "reason"),
    [
        ("log10", "'log', 'log1p', 'db', 'sqrt'.*'asinh'.*log10"),
        (np.log, "stretch must be one of"),
        ([], "stretch must be one of"),
        ([["log"]] * 3, "stretch must be one of"),
        (["log", None], "3 channel.*2 entries|3 features.*2|2.*3"),
    ],
)
@pytest.mark.parametrize("make", [*LEARNERS, FixedNormalizer, PerImageNormalizer])
def test_a_bad_stretch_is_refused_and_leaves_it_unfitted(make, stretch, reason):
    norm = make(stretch=stretch)
    with pytest.raises(ValueError, match=reason):
        norm.fit(COUNTS)
    assert not hasattr(norm, "n_features_in_")


@pytest.mark.parametrize(
    ("name", "options"),
    [("log", {"scale": 0}), ("log", {"floor": 0}), ("sqrt", {"floor": np.nan})],
)
def test_a_bad_scale_or_floor_is_refused(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Stretch(name, **options)


@pytest.mark.parametrize(("fitted", "changed"), [("log", "db"), ("log", None), (None, "log")])
def test_another_stretch_needs_a_new_fit(fitted, changed, tmp_path):
    norm = ZNormalizer(stretch=fitted).fit(COUNTS).set_params(stretch=changed)
    for method in (norm.transform, norm.partial_fit):
        with pytest.raises(ValueError, match="stretch is.*fit again"):
            method(COUNTS)
    with pytest.raises(ValueError, match="stretch is.*fit again"):
        imgnorm.save(norm, tmp_path / "norm.json")
    with pytest.raises(ValueError, match="stretch"):
        ZNormalizer(stretch=fitted).fit(COUNTS).merge(ZNormalizer(stretch=changed).fit(COUNTS))


def test_two_spellings_of_a_stretch_merge():
    first = ZNormalizer(stretch="log").fit(COUNTS[:2])
    merged = first.merge(ZNormalizer(stretch=Stretch("log")).fit(COUNTS[2:]))
    np.testing.assert_allclose(merged.std_, np.log(COUNTS / 1).std((0, 2, 3)))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("make", [*LEARNERS, PerImageNormalizer])
def test_a_constant_image_gives_zeros(backend, make, dtype):
    X = backend.put(np.full((2, 3, 5, 7), 77, dtype))
    Y = make(stretch="log", **backend.params).fit_transform(X)
    assert_close(backend.get(Y), np.zeros(X.shape), TOLERANCE)


def test_the_gradient_of_a_root_is_finite_at_zero():
    x = torch.tensor([0.0, 4.0]).reshape(1, 1, 1, 2).requires_grad_()
    FixedNormalizer(stretch="sqrt").transform(x).sum().backward()
    assert x.grad.ravel().tolist() == [0, 0.25]


def test_a_marker_under_a_mask_is_found_although_it_is_stretched(rng):
    X = rng.normal(0, 50, (2, 1, 8, 8))
    X[1, 0, 0] = -9999
    mask = np.ones(X.shape, bool)
    with pytest.raises(ValueError, match="nodata=-9999"):
        PerImageNormalizer(stretch="asinh").transform(X, mask=mask)
    Y = PerImageNormalizer(stretch="asinh", nodata=-9999).transform(X, mask=mask)
    stretched = np.arcsinh(X[1, 0, 1:])
    np.testing.assert_allclose(Y[1, 0, 1:], (stretched - stretched.mean()) / stretched.std())

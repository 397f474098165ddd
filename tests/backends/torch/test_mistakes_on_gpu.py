"""On a GPU, bad input stops a call, or gives NaN where looking at it would mean waiting."""

import numpy as np
import pytest
import torch

from imgnorm import (
    GroupedNormalizer,
    HistogramMatcher,
    ImageNetNormalizer,
    MinMaxNormalizer,
    PerImageNormalizer,
    ZNormalizer,
)
from tests.backends.torch import gpus
from tests.oracle import assert_close, imagenet

MAX_CHECKS = 16

EACH_IMAGE = {
    "z": PerImageNormalizer,
    "minmax": lambda: PerImageNormalizer("minmax"),
    "clipped": lambda: PerImageNormalizer("minmax", clip=True, per_channel=False),
    "robust": lambda: PerImageNormalizer("robust"),
    "exact": HistogramMatcher,
    "nyul": lambda: HistogramMatcher("nyul"),
}
# The words of the error for each way to spoil an image.
FAULTS = {"empty mask": "selects no pixel", "marker": "-9999", "infinity": "infinity"}


@pytest.fixture
def X(rng):
    return rng.uniform(0.05, 1, (2, 3, 12, 12)).astype(np.float32)


def spoiled(gpu, X, fault):
    """Return the images and a mask, on the device, with a fault in the second image."""
    X = X.copy()
    mask = np.ones(X.shape, bool)
    if fault == "empty mask":
        mask[1] = False
    elif fault is not None:
        X[1, :, 3, 4] = -9999 if fault == "marker" else np.inf
    return gpu.put(X), gpu.put(mask)


@pytest.mark.parametrize("warm_up", [torch.zeros_like, torch.randn_like])
@pytest.mark.parametrize("kind", ["constants", "learned", "module", "groups"])
def test_a_warm_up_does_not_use_up_the_checks(gpu, X, kind, warm_up):
    x = gpu.put(X)
    grouped = GroupedNormalizer(ZNormalizer()).fit(X, groups=[1, 2])
    function = {
        "constants": ImageNetNormalizer().transform,
        "learned": ZNormalizer().fit(X).transform,
        "module": ImageNetNormalizer().to_torch().to(gpu.device),
        "groups": lambda x: grouped.transform(x, groups=[1, 2]),
    }[kind]
    torch.manual_seed(0)
    for _ in range(5):
        function(warm_up(x))
    for _ in range(MAX_CHECKS):  # nor do calls that are stopped
        with pytest.raises(ValueError, match="max_value"):
            function(x * 255)


def test_the_checks_end_even_if_no_input_shows_its_range(gpu, X):
    norm = ImageNetNormalizer()
    blank = gpu.put(X * 0)
    for _ in range(MAX_CHECKS):
        norm.transform(blank)
    with gpu.forbidding_waits():
        y = norm.transform(blank)
    assert_close(gpu.get(y), imagenet(X * 0))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", EACH_IMAGE)
def test_a_spoiled_image_becomes_nan_in_a_warm_call(gpu, X, name, fault):
    norm = EACH_IMAGE[name]().fit(X)
    x, mask = spoiled(gpu, X, None)
    sound = gpu.get(norm.transform(x, mask=mask))
    x, mask = spoiled(gpu, X, fault)
    Y = gpu.warm_result(norm.transform, x, mask=mask)
    assert np.isnan(Y[1]).all()
    assert np.isfinite(Y[0]).all()
    assert_close(Y[0], sound[0])


@pytest.mark.parametrize("name", EACH_IMAGE)
def test_an_infinity_gives_nan_without_a_mask_too(gpu, X, name):
    norm = EACH_IMAGE[name]().fit(X)
    x, _ = spoiled(gpu, X, "infinity")
    for function in (norm.transform, norm.to_torch().to(gpu.device)):
        function(gpu.put(X))
        Y = gpu.warm_result(function, x)
        assert np.isnan(Y[1]).all()
        assert np.isfinite(Y[0]).all()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["z", "minmax", "exact"])
def test_the_first_call_with_a_mask_stops(gpu, X, name, fault):
    x, mask = spoiled(gpu, X, fault)
    with pytest.raises(ValueError, match=FAULTS[fault]):
        EACH_IMAGE[name]().fit(X).transform(x, mask=mask)


@pytest.mark.parametrize("fault", FAULTS)
def test_statistics_always_stops(gpu, X, fault):
    norm = PerImageNormalizer("minmax")
    x, mask = spoiled(gpu, X, None)
    norm.transform(x, mask=mask)
    with pytest.raises(ValueError, match=FAULTS[fault]):
        norm.statistics(*spoiled(gpu, X, fault))


def test_a_marker_counts_as_a_value_where_mismatches_are_ignored(gpu, X):
    x, mask = spoiled(gpu, X, "marker")
    norm = PerImageNormalizer("minmax", on_mismatch="ignore")
    Y = gpu.warm_result(norm.transform, x, mask=mask)
    values = gpu.get(x)[1]
    assert_close(Y[1], (values + 9999) / (values.max((1, 2), keepdims=True) + 9999))


def test_a_value_outside_a_stretch_gives_nan_but_stops_what_waits_anyway(gpu, X):
    norm = ZNormalizer(stretch="log").fit(X)
    norm.transform(gpu.put(X))
    X[1, 2, 3, 4] = -0.01
    x = gpu.put(X)
    np.testing.assert_array_equal(np.isnan(gpu.warm_result(norm.transform, x)), X < 0)
    for function in (norm.fit, PerImageNormalizer(stretch="log").statistics):
        with pytest.raises(ValueError, match="floor"):
            function(x)


@pytest.mark.parametrize("gpu", [*gpus.PARAMS, gpus.INTERPRETER], indirect=True)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["minmax", "exact"])
def test_an_integer_result_stops_or_takes_fill_value_in_place_of_nan(gpu, X, name, fault):
    X = X * 255
    x, mask = spoiled(gpu, X, None)
    bad_x, bad_mask = spoiled(gpu, X, fault)
    norm = EACH_IMAGE[name]().set_params(dtype="uint8").fit(X)
    norm.transform(x, mask=mask)
    with pytest.raises(ValueError, match=FAULTS[fault]):
        norm.transform(bad_x, mask=bad_mask)
    if fault == "infinity":
        with pytest.raises(ValueError, match="infinity"):
            norm.transform(bad_x)

    norm.set_params(fill_value=7)
    norm.transform(x, mask=mask)
    assert (gpu.warm_result(norm.transform, bad_x, mask=bad_mask)[1] == 7).all()


@pytest.mark.parametrize(
    ("dtype", "value", "words"), [("float32", np.nan, "fill_value"), ("uint8", 0, "floor")]
)
def test_a_pixel_without_an_integer_result_stops_or_takes_fill_value(gpu, X, dtype, value, words):
    X = (X * 255).astype(dtype)
    norm = MinMaxNormalizer(stretch="log", dtype="uint8").fit(X)
    norm.transform(gpu.put(X))
    spoiled_X = X.copy()
    spoiled_X[1, 2, 3, 4] = value
    x = gpu.put(spoiled_X)
    with pytest.raises(ValueError, match=words):
        norm.transform(x)
    assert gpu.warm_result(norm.set_params(fill_value=7).transform, x)[1, 2, 3, 4] == 7

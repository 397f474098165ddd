"""Every normaliser gives its formula's result on a GPU, and a warm call does not wait for it."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from imgnorm import (
    GroupedNormalizer,
    HistogramMatcher,
    JitterNormalizer,
    PerImageNormalizer,
    ZNormalizer,
)
from imgnorm.nn import PadCollate
from tests import map_oracle
from tests.backends.torch import gpus
from tests.recipes import RECIPES

SHAPE = (4, 3, 5, 7)
GROUPS = np.array(["north", "east", "east", "north"])

# The brightest value in the tests' images of each type. For floats, the recipe says it.
BRIGHTEST = {"int8": 127, "uint16": 65535}
BRIGHTEST |= dict.fromkeys(["uint8", "int16", "int32", "int64", "uint32", "uint64"], 255)
# The relative error of a result, which has the type of float input.
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 0, "float64": 0}
TYPES = [*BRIGHTEST, *ROUNDING]
# max_value="auto" refuses the other integers, since their range would be a guess.
AUTO_TYPES = ["uint8", "uint16", "int32", "int64", *ROUNDING]

INVERTIBLE = ["z", "z_of_stds", "imagenet", "vgg16", "mean_image", "min_max", "robust", "jitter"]
INVERTIBLE += ["z_log1p", "quantiles", "whitened"]
GROUPABLE = ["z", "z_clipped", "mean_image", "min_max_percentiles", "robust"]
GROUPABLE += ["z_log1p", "quantiles", "whitened"]


def cases(names, types):
    """Pair each recipe with each of the types that it takes.

    uint16, which CUDA supports least, is quick for every recipe. The other types take turns.
    """
    pairs = []
    for turn, name in enumerate(names):
        quick_types = ("uint16", types[turn % len(types)])
        for dtype in types:
            if dtype in AUTO_TYPES or not RECIPES[name].auto:
                marks = () if dtype in quick_types else pytest.mark.slow
                pairs.append(pytest.param(name, dtype, marks=marks))
    return pairs


def images(dtype, brightest_float=1):
    """Return images in float64 whose values this type holds exactly."""
    rng = np.random.default_rng(0)
    # Images and channels differ in brightness, or a wrong group or a swap would pass.
    n, c, *_ = np.indices(SHAPE)
    values = 0.05 + 0.5 * rng.random(SHAPE) + 0.1 * n + 0.05 * c
    values *= BRIGHTEST.get(dtype, brightest_float)
    return torch.from_numpy(values).to(getattr(torch, dtype)).double().numpy()


def some_pixels():
    """Return a mask that differs from image to image, as ``(N, 1, H, W)``."""
    n, _, row, column = np.indices(SHAPE)[:, :, :1]
    return (n + row + column) % 3 != 0


def check(actual, expected, dtype="float32"):
    rtol = ROUNDING.get(dtype, 0) + 1e-6
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=4e-6 * np.nanmax(abs(expected)))


@pytest.mark.parametrize(("name", "dtype"), cases(RECIPES, TYPES))
def test_an_estimator_and_its_module(gpu, name, dtype):
    recipe = RECIPES[name]
    X = images(dtype, recipe.brightest_float)
    x = gpu.put(X, dtype)
    expected = recipe.formula(X, X, BRIGHTEST.get(dtype))
    norm = recipe.make().fit(x)
    check(gpu.warm_result(norm.transform, x), expected, dtype)
    check(gpu.warm_result(norm.to_torch().eval().to(gpu.device), x), expected, dtype)


@pytest.mark.parametrize("gpu", [gpus.INTERPRETER], indirect=True)
@pytest.mark.parametrize("name", ["z_clipped", "fixed", "mean_image", "per_image_z", "jitter"])
def test_the_same_through_the_kernels(gpu, name):
    test_an_estimator_and_its_module(gpu, name, "uint16")


@pytest.mark.parametrize("name", ["z", "mean_image", "per_image_z", "quantiles", "matched"])
def test_booleans(gpu, name):
    X = (images("float64") > 0.5).astype(float)
    x = gpu.put(X, "bool")
    norm = RECIPES[name].make().fit(x)
    check(gpu.warm_result(norm.transform, x), RECIPES[name].formula(X, X, 1))


@pytest.mark.parametrize("name", RECIPES)
def test_reordered_channels_last_with_nodata(gpu, name):
    recipe = RECIPES[name]
    X = images("uint16")
    X[1, :, 2, 3] = np.nan
    expected = recipe.formula(X, X, 65535)
    norm = recipe.make(layout="NHWC", output_layout="NCHW", nodata=(0, 1))
    if name not in ("fixed", "vgg16", "mean_image", "jitter"):  # these have an order of their own
        norm.set_params(input_order="BGR")
        X = X[:, ::-1]
    x = gpu.put(np.nan_to_num(X).transpose(0, 2, 3, 1), "uint16")
    norm.fit(x)
    check(gpu.warm_result(norm.transform, x), expected)
    check(gpu.warm_result(norm.to_torch().eval().to(gpu.device), x), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_input_that_needs_gradients_and_a_module_that_was_left_on_the_host(gpu, name):
    recipe = RECIPES[name]
    X = images("float32", recipe.brightest_float)
    x = gpu.put(X, "float32")
    expected = recipe.formula(X, X, None)
    norm = recipe.make().fit(x)
    check(gpu.warm_result(norm.to_torch().eval(), x), expected)
    x.requires_grad_()
    check(gpu.warm_result(norm.transform, x), expected)
    check(gpu.warm_result(norm.to_torch().eval().to(gpu.device), x), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_an_array_that_is_sent_to_the_device(gpu, name):
    X = images("uint16")
    norm = RECIPES[name].make(device=str(gpu.device))
    check(norm.fit_transform(X.astype(np.uint16)), RECIPES[name].formula(X, X, 65535))


@pytest.mark.parametrize(
    ("name", "dtype"), cases([*INVERTIBLE, "fixed"], ["uint8", "uint16", "uint32", "float16"])
)
def test_a_plain_module(gpu, name, dtype):
    recipe = RECIPES[name]
    X = images(dtype, recipe.brightest_float)
    x = gpu.put(X, dtype)
    norm = recipe.make().fit(x)
    if name == "jitter":  # which a plain module cannot do
        norm.set_params(max_contrast=0, max_illumination=0)
    module = norm.to_torch(plain=True).to(gpu.device)
    check(gpu.warm_result(module, x), recipe.formula(X, X, BRIGHTEST.get(dtype)), dtype)


@pytest.mark.parametrize(("name", "dtype"), cases(INVERTIBLE, ["uint8", "uint16", "float32"]))
def test_an_inverse(gpu, name, dtype):
    X = images(dtype, RECIPES[name].brightest_float)
    x = gpu.put(X, dtype)
    norm = RECIPES[name].make().fit(x)
    y = norm.transform(x)
    for inverse in (norm.inverse_transform, norm.to_torch().eval().to(gpu.device).inverse):
        if dtype == "float32":
            check(gpu.warm_result(inverse, y, dtype=dtype), X)
        else:  # this waits, since it looks for NaN
            np.testing.assert_array_equal(gpu.get(inverse(y, dtype=dtype)), X)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("name", GROUPABLE)
def test_a_fit_with_a_mask_and_weights(gpu, name, dtype):
    X = images(dtype)
    mask = some_pixels()
    x = gpu.put(X, dtype)
    weights = np.array([1, 1, 1, 0])
    norm = RECIPES[name].make().fit(x, sample_weight=gpu.put(weights), mask=gpu.put(mask))
    expected = RECIPES[name].formula(X, np.where(mask, X, np.nan)[:3], None)
    check(gpu.warm_result(norm.transform, x), expected)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_each_image_by_the_pixels_under_its_mask(gpu, dtype):
    X = images(dtype)
    x = gpu.put(X[:, ::-1], dtype)
    mask = gpu.put(some_pixels())
    inside = np.where(some_pixels(), X, np.nan)
    mean = np.nanmean(inside, (2, 3), keepdims=True)
    std = np.nanstd(inside, (2, 3), keepdims=True)

    norm = PerImageNormalizer(input_order="BGR")
    check(gpu.warm_result(norm.transform, x, mask=mask), (X - mean) / std)
    statistics = norm.statistics(x, mask)
    check(statistics.scale, std[..., 0, 0])
    restored = gpu.warm_result(norm.restore, norm.transform(x, mask=mask), statistics)
    check(restored, X[:, ::-1])

    oracles = {"exact": map_oracle.matched, "nyul": map_oracle.matched_by_landmarks}
    for method, oracle in oracles.items():
        matcher = HistogramMatcher(method, input_order="BGR").fit(x, mask=mask)
        check(gpu.warm_result(matcher.transform, x, mask=mask), oracle(X, inside, inside))


def by_group(name, X):
    """Return what a recipe gives when each group of images is fitted by itself."""
    expected = np.empty(X.shape)
    for label in set(GROUPS):
        own = X[label == GROUPS]
        expected[label == GROUPS] = RECIPES[name].formula(own, own, None)
    return expected


@pytest.mark.parametrize(("name", "dtype"), cases(GROUPABLE, TYPES))
def test_groups(gpu, name, dtype):
    X = images(dtype)
    x = gpu.put(X, dtype)
    expected = by_group(name, X)
    norm = GroupedNormalizer(RECIPES[name].make()).fit(x, groups=GROUPS)
    check(gpu.warm_result(norm.transform, x, groups=GROUPS), expected, dtype)
    if dtype == "float64":  # the module's buffers are float32
        return
    module = norm.to_torch().to(gpu.device)
    check(gpu.warm_result(module, x, gpu.put(GROUPS == "north", "int64")), expected, dtype)
    check(gpu.warm_result(module, x, GROUPS.tolist()), expected, dtype)
    check(gpu.warm_result(module, x[1:3], "east"), expected[1:3], dtype)


@pytest.mark.parametrize("name", ["z", "mean_image", "z_log1p", "quantiles", "whitened"])
def test_the_inverse_of_groups(gpu, name):
    X = images("float32")
    norm = GroupedNormalizer(RECIPES[name].make()).fit(gpu.put(X, "float32"), groups=GROUPS)
    y = gpu.put(by_group(name, X), "float32")
    check(gpu.warm_result(norm.inverse_transform, y, groups=GROUPS), X)


def like_z(y, seen):
    return y * seen.std((0, 2, 3), keepdims=True) + seen.mean((0, 2, 3), keepdims=True)


UNDOING = {
    "z": like_z,
    "z_log1p": lambda y, seen: np.expm1(like_z(y, np.log1p(seen))),
    "quantiles": lambda y, seen: map_oracle.from_uniform(y, seen, 17),
    "whitened": map_oracle.coloured,
}


@pytest.mark.parametrize(("name", "dtype"), cases(UNDOING, TYPES))
def test_harmonize(gpu, name, dtype):
    X = images(dtype)
    x = gpu.put(X, dtype)
    norm = GroupedNormalizer(RECIPES[name].make()).fit(x, groups=GROUPS)
    actual = gpu.warm_result(norm.harmonize, x, to="east", groups=GROUPS)
    expected = UNDOING[name](by_group(name, X), X[GROUPS == "east"])
    if dtype in ROUNDING:
        check(actual, expected, dtype)
    else:  # the nearest integer, or either one close to a tie
        limits = np.iinfo(dtype)
        np.testing.assert_allclose(actual, expected.clip(limits.min, limits.max), atol=0.52)


def test_groups_in_different_ranges(gpu):
    X = images("float32")
    X[GROUPS == "north"] *= 256
    x = gpu.put(X, "float32")
    norm = GroupedNormalizer(ZNormalizer()).fit(x, groups=GROUPS)
    check(gpu.warm_result(norm.transform, x, groups=GROUPS), by_group("z", X))


def test_random_jitter(gpu):
    X = images("uint8")
    x = gpu.put(X, "uint8")
    norm = JitterNormalizer(ZNormalizer(), max_contrast=0.25, max_illumination=0).fit(x)
    unjittered = RECIPES["z"].formula(X, X, 255)
    for function in (norm.augment, norm.to_torch().to(gpu.device)):
        Y = gpu.warm_result(function, x)
        contrasts = Y.std((1, 2, 3), keepdims=True) / unjittered.std((1, 2, 3), keepdims=True)
        assert len(np.unique(contrasts.round(5))) == len(X)
        check(Y, unjittered * contrasts)


def test_lists_and_padded_batches(gpu):
    X = images("uint16")
    x = gpu.put(X, "uint16")
    expected = RECIPES["z"].formula(X, X, None)
    norm = ZNormalizer().fit(list(x))
    check(gpu.warm_result(lambda: torch.stack(norm.transform(list(x)))), expected)

    collate = PadCollate(normalizer=norm)
    padded = gpu.warm_result(lambda: collate([x[0], x[1, :, :3]]).images)
    expected[1, :, 3:] = 0
    check(padded, expected[:2])


def test_a_sample_of_torchvision(gpu):
    X = images("uint16")
    x = gpu.put(X, "uint16")
    module = ZNormalizer().fit(x).to_torch().to(gpu.device)
    sample = (tv_tensors.Image(x), tv_tensors.Mask(x[:, 0]))
    check(gpu.warm_result(lambda: module(*sample)[0]), RECIPES["z"].formula(X, X, None))

"""The types that results and inverses have, and the constants that a normaliser reports."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import imgnorm
from imgnorm import (
    FixedNormalizer,
    GroupedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    RobustNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from imgnorm.nn import Normalize
from tests.oracle import IMAGENET_MEAN, IMAGENET_STD, VGG16_MEAN, assert_close
from tests.photographs import photographs

AUTO = {
    "imagenet": ImageNetNormalizer,
    "vgg16": VGG16MeanSubtractor,
    "z": lambda: ZNormalizer(max_value="auto"),
    "fixed": lambda: FixedNormalizer(0.5, 0.25, max_value="auto"),
    "jitter": lambda: JitterNormalizer(ImageNetNormalizer()),
}


@pytest.fixture
def X(rng):
    return photographs(rng, 4, 16)


@pytest.mark.parametrize("make", AUTO.values(), ids=AUTO)
@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("uint16", 257), ("int64", 1)])
def test_the_inverse_gives_the_fitted_integers_back(X, tmp_path, make, dtype, factor):
    X = X.astype(dtype) * factor
    norm = make().fit(X)
    imgnorm.save(norm, tmp_path / "norm.json")
    copies = [imgnorm.load(tmp_path / "norm.json"), pickle.loads(pickle.dumps(norm))]
    for each in (norm, norm.merge(norm), make().fit(list(X)), *copies):
        np.testing.assert_array_equal(each.inverse_transform(each.transform(X)), X, strict=True)


def test_a_fit_on_tensors_or_of_groups_gives_bytes_back(X):
    x = torch.from_numpy(X)
    norm = ImageNetNormalizer().fit(x)
    assert torch.equal(norm.inverse_transform(norm.transform(x)), x)
    groups = [0, 1, 0, 1]
    grouped = GroupedNormalizer(ZNormalizer(max_value="auto"))
    restored = grouped.inverse_transform(grouped.fit_transform(X, groups=groups), groups=groups)
    np.testing.assert_array_equal(restored, X, strict=True)


def test_the_inverse_gives_floats_where_no_one_integer_type_was_fitted(X):
    Y = ImageNetNormalizer().transform(X)
    for norm in (
        ImageNetNormalizer(),
        ImageNetNormalizer().fit(X / 255),
        ImageNetNormalizer().fit(X).partial_fit(X / 255),
        ImageNetNormalizer().fit(X).merge(ImageNetNormalizer().fit(X * np.uint16(257))),
    ):
        assert_close(norm.inverse_transform(Y), X / 255)
    fitted = ImageNetNormalizer().fit(X)
    assert_close(fitted.inverse_transform(Y, dtype="float32"), X / 255)
    assert_close(fitted.to_torch().inverse(torch.from_numpy(Y)).numpy(), X / 255)


def test_gradients_through_an_integer_inverse_ask_for_a_type(X):
    norm = ImageNetNormalizer().fit(X)
    y = torch.zeros(1, 3, 2, 2, requires_grad=True)
    with pytest.raises(ValueError, match="dtype='float32'"):
        norm.inverse_transform(y)
    norm.inverse_transform(y, dtype="float32").sum().backward()
    assert_close(y.grad[0].numpy(), np.broadcast_to(IMAGENET_STD, (3, 2, 2)))


def test_a_regressor_of_colours_predicts_bytes(rng):
    colours = rng.integers(0, 256, (200, 3), np.uint8)
    features = colours @ rng.normal(size=(3, 3))
    model = TransformedTargetRegressor(LinearRegression(), transformer=ImageNetNormalizer())
    assert r2_score(colours, model.fit(features, colours).predict(features)) > 0.999


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(
    "norm",
    [
        ZNormalizer(),
        RobustNormalizer(),
        MinMaxNormalizer((-1, 1)),
        ImageNetNormalizer(),
        VGG16MeanSubtractor(),
        MeanImageSubtractor(),
        PerImageNormalizer(),
        PerImageNormalizer("robust"),
    ],
    ids=repr,
)
def test_an_unsigned_type_for_a_centred_result_stops(X, norm, dtype):
    norm.set_params(dtype=dtype)
    with pytest.raises(ValueError, match="below 0"):
        norm.fit_transform(X)
    with pytest.raises(ValueError, match="below 0"):
        norm.fit(X).to_torch()


def test_given_constants_may_ask_for_bytes(X):
    Y = FixedNormalizer(-0.5, 2, max_value=255, dtype="uint8").transform(X)
    assert abs(Y - (X / 255 + 0.5) / 2 * 255).max() <= 0.501


def test_nan_becomes_an_integer_only_with_a_fill_value(backend, X):
    norm = FixedNormalizer(dtype="uint8", **backend.params)
    floats = (X / 255).astype(np.float32)
    for _ in range(2):  # the second call takes the shortcut
        np.testing.assert_array_equal(backend.get(norm.transform(backend.put(floats))), X)
    floats[3, 1, 7, 9] = np.nan
    with pytest.raises(ValueError, match="fill_value"):
        norm.transform(backend.put(floats))
    Y = backend.get(norm.set_params(fill_value=9).transform(backend.put(floats)))
    np.testing.assert_array_equal(Y, np.where(np.isnan(floats), 9, X))


def test_nan_in_an_integer_inverse_needs_nodata(X):
    norm = ImageNetNormalizer().fit(X)
    Y = norm.transform(X)
    Y[0, 0, 0, 0] = np.nan
    with pytest.raises(ValueError, match="pass nodata"):
        norm.inverse_transform(Y)
    assert norm.set_params(nodata=7).inverse_transform(Y)[0, 0, 0, 0] == 7


@pytest.mark.parametrize(
    ("norm", "mean", "std"),
    [
        (ImageNetNormalizer(), IMAGENET_MEAN.ravel(), IMAGENET_STD.ravel()),
        (VGG16MeanSubtractor(), VGG16_MEAN.ravel(), [1, 1, 1]),
        (FixedNormalizer(100, [1, 2, 3]), [100, 100, 100], [1, 2, 3]),
    ],
)
def test_constants_are_attributes_after_fit(X, norm, mean, std):
    with pytest.raises(NotFittedError):
        _ = norm.mean_
    norm.fit(X)
    np.testing.assert_array_equal(norm.mean_, mean)
    np.testing.assert_array_equal(norm.std_, std)


def test_an_estimator_and_its_module_agree_on_full_brightness(X):
    unknown = FixedNormalizer([100] * 3, [5] * 3)
    for each in (unknown, unknown.to_torch(), Normalize([100] * 3, [5] * 3)):
        with pytest.raises(ValueError, match="full brightness"):
            each.mean_std()
    told = FixedNormalizer([100] * 3, [5] * 3, max_value=255, model_max_value=255)
    fitted = ZNormalizer().fit(X)
    for norm, expected in ((told, [100 / 255] * 3), (fitted, X.mean((0, 2, 3)) / 255)):
        blank = Normalize()
        blank.load_state_dict(norm.to_torch().state_dict())
        for each in (norm, norm.to_torch(), blank):
            assert_close(np.array(each.mean_std()[0]), expected)

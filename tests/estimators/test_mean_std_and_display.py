"""``mean_std`` gives other libraries their constants, and ``to_display`` gives pictures back."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from tests.fixtures.make import FITTED, QUERY
from tests.oracle import assert_close, imagenet
from tests.recipes import RECIPES

NHWC = QUERY.transpose(0, 2, 3, 1)


@pytest.mark.parametrize("max_value", [1, 255, 7])
@pytest.mark.parametrize("name", ["z", "z_of_stds", "imagenet", "min_max"])
def test_torchvision_with_mean_std_gives_the_formula(name, max_value):
    mean, std = RECIPES[name].make().fit(FITTED).mean_std(max_value)
    assert {type(mean), type(std), *map(type, mean + std)} == {tuple, float}
    y = v2.Normalize(mean, std)(torch.from_numpy(QUERY / 255 * max_value))
    assert_close(y.numpy(), RECIPES[name].formula(QUERY * 1.0, FITTED * 1.0, 255), 1e-10)


def test_floats_sixteen_bits_and_scales():
    unit = FITTED.mean((0, 2, 3)) / 255, FITTED.std((0, 2, 3)) / 255
    assert_close(np.array(ZNormalizer().fit(FITTED / 255).mean_std()), unit, 1e-12)
    deep = ZNormalizer(max_value=255 * 16).fit(FITTED.astype("u2") * 16)
    assert_close(np.array(deep.mean_std()), unit, 1e-12)
    halved = JitterNormalizer(ZNormalizer(), scale=0.5).fit(FITTED)
    assert_close(np.array(halved.mean_std()), (unit[0], 2 * unit[1]), 1e-12)
    assert FixedNormalizer(0.5, 0.25).mean_std(255) == ((127.5,), (63.75,))


@pytest.mark.parametrize("X", [FITTED.astype("u2") * 16, FITTED.astype("i2") - 1000, FITTED * 1.0])
def test_an_unknown_full_brightness_is_not_guessed(X):
    norm = ZNormalizer().fit(X)
    with pytest.raises(ValueError, match=r"full brightness.*mean_std\(None\)"):
        norm.mean_std()
    assert_close(np.array(norm.mean_std(None)), (X.mean((0, 2, 3)), X.std((0, 2, 3))), 1e-12)


@pytest.mark.parametrize("name", ["z_clipped", "fixed", "mean_image", "per_image_z", "jitter"])
@pytest.mark.parametrize("max_value", [1, None])
def test_what_two_constants_cannot_do_is_refused(name, max_value):
    with pytest.raises(ValueError, match="cannot do.*to_torch"):
        RECIPES[name].make().fit(FITTED).mean_std(max_value)


def test_a_bgr_models_constants_come_only_as_they_are_held():
    with pytest.raises(ValueError, match="BGR"):
        VGG16MeanSubtractor().mean_std(255)
    assert VGG16MeanSubtractor().mean_std(None) == ((103.939, 116.779, 123.68), (1, 1, 1))


@pytest.mark.parametrize("name", ["z", "z_of_stds", "imagenet", "vgg16", "mean_image", "jitter"])
def test_to_display_gives_the_picture_back(backend, name):
    norm = RECIPES[name].make(**backend.params).fit(FITTED)
    shown = norm.to_display(norm.transform(backend.put(QUERY)))
    np.testing.assert_array_equal(shown, NHWC, strict=True)


def test_to_display_of_bgr_input_gradients_lists_and_single_images():
    norm = ImageNetNormalizer(layout="NHWC", output_layout="NCHW", input_order="BGR")
    Y = torch.from_numpy(imagenet(QUERY)).requires_grad_()
    np.testing.assert_array_equal(norm.to_display(Y), NHWC)
    np.testing.assert_array_equal(norm.to_display([Y[0], None])[0], NHWC[0])


def test_to_display_stretches_the_fitted_range_where_brightness_is_unknown():
    ct = np.array([[[-1000, 20, 1550, 9]]], np.int16)
    norm = MinMaxNormalizer(layout="NHW", nodata=9).fit(ct)
    assert norm.to_display(norm.transform(ct)).tolist() == [[[[0], [102], [255], [0]]]]
    with pytest.raises(ValueError, match="1, 3 or 4 channels"):
        ZNormalizer().fit(FITTED[:, :2]).to_display(np.zeros((1, 2, 4, 4)))


def test_no_cure_names_a_parameter_that_the_class_lacks():
    with pytest.raises(ValueError, match=r"in its own units\.$"):
        MinMaxNormalizer().fit(np.int16([[[[-900, 900]]]])).mean_std()
    with pytest.raises(ValueError, match=r"yourself\.$"):
        MeanImageSubtractor(np.full((1, 2, 2), -900.0)).to_display(np.zeros((1, 1, 2, 2)))

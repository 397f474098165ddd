"""The calls that docs/coming-from.md and docs/fields.md give follow the other systems' formulas."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from skimage.exposure import rescale_intensity
from skimage.util import img_as_float32

import imgnorm
from imgnorm import (
    FixedNormalizer,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    PerImageNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)

X = np.random.default_rng(0).integers(0, 256, (8, 3, 16, 20), dtype=np.uint8)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
STANDARD = (X / 255 - MEAN[:, None, None]) / STD[:, None, None]
BGR_MEAN = np.array([103.939, 116.779, 123.68])


def test_torchvision():
    normalize = imgnorm.nn.Normalize(MEAN, STD, max_value="auto")
    assert_allclose(normalize(torch.from_numpy(X)), STANDARD, atol=1e-5)


@pytest.mark.parametrize("mode", ["caffe", "tf", "torch"])
def test_keras(mode):
    rgb = X.transpose(0, 2, 3, 1).astype(np.float32)
    norm, expected = {
        "caffe": (VGG16MeanSubtractor(input_order="RGB"), rgb[..., ::-1] - BGR_MEAN),
        "tf": (FixedNormalizer.from_preset("inception", max_value=255), rgb / 127.5 - 1),
        "torch": (ImageNetNormalizer(max_value=255), (rgb / 255 - MEAN) / STD),
    }[mode]
    assert_allclose(norm.set_params(layout="NHWC").transform(rgb), expected, atol=1e-5)


def test_scikit_image():
    image = X[0].transpose(1, 2, 0) // 2 + 10  # so that its range is not that of its type

    as_floats = FixedNormalizer(max_value="auto", layout="HWC")
    assert_allclose(as_floats.transform(image), img_as_float32(image), atol=1e-6)

    own_range = PerImageNormalizer("minmax", per_channel=False, layout="HWC")
    expected = rescale_intensity(image, out_range=(0, 1))
    assert_allclose(own_range.transform(image), expected, atol=1e-6)

    given_range = FixedNormalizer(20, 100 - 20, clip_range=(20, 100), layout="HWC")
    expected = rescale_intensity(image, in_range=(20, 100), out_range=(0, 1))
    assert_allclose(given_range.transform(image), expected, atol=1e-6)


def test_albumentations():
    image, norm = X[0].transpose(1, 2, 0), FixedNormalizer(MEAN, STD, max_value=255, layout="HWC")
    assert_allclose(norm.transform(image), (image - MEAN * 255) / (STD * 255), atol=1e-5)


def test_mednet():
    images = torch.from_numpy(X / 255)
    normalize = imgnorm.nn.make_z_normalizer([{"image": batch} for batch in images.split(3)])
    assert_allclose(normalize.mean, images.mean((0, 2, 3)))
    assert_allclose(normalize.std, images.flatten(2).var(2).mean(0).sqrt())


def test_gotch():
    norm = FixedNormalizer(MEAN, STD, max_value=255, dtype="uint8")
    assert_allclose(norm.transform(X), (255 * STANDARD).clip(0, 255), atol=0.501)


def test_nd4j_works_in_place():
    bgr = X.astype(np.float32)
    VGG16MeanSubtractor(copy=False).transform(bgr)
    assert_allclose(bgr, X - BGR_MEAN[:, None, None], atol=1e-4)


def test_mxnet():
    settings = {"max_contrast": 0.3, "max_illumination": 20, "scale": 0.5, "mirror": "random"}
    jitter = JitterNormalizer(FixedNormalizer(MEAN * 255, STD * 255), **settings, random_state=0)
    Y, drawn = jitter.augment(X, return_params=True)
    contrast, illumination, mirror = (
        drawn[name][:, None, None, None] for name in ("contrast", "illumination", "mirror")
    )
    centred = X - 255 * MEAN[:, None, None]
    expected = (centred * contrast + illumination) * 0.5 / (255 * STD[:, None, None])
    assert_allclose(Y, np.where(mirror, expected[..., ::-1], expected), atol=1e-5)


def test_caffe(tmp_path):
    orders, path = {"model_order": "BGR", "input_order": "RGB"}, tmp_path / "mean.binaryproto"
    imgnorm.write_mean_image(path, MeanImageSubtractor(**orders).fit(X).mean_image_.astype("f4"))
    subtract = MeanImageSubtractor(path, std=256, crop=True, **orders)
    expected = (X - X.mean(0))[:, ::-1, 2:14, 4:16] / 256
    assert_allclose(subtract.transform(X[:, :, 2:14, 4:16]), expected, atol=1e-5)


def test_nnunet_clips_to_the_foregrounds_percentiles(rng):
    ct = rng.integers(-1000, 1500, (3, 1, 8, 16, 16), dtype=np.int16)
    organ = rng.random((3, 8, 16, 16)) < 0.3
    norm = ZNormalizer(layout="NCDHW", clip_percentiles=(0.5, 99.5)).fit(ct, mask=organ)
    inside = ct[:, 0][organ]
    expected = (ct.clip(*np.percentile(inside, (0.5, 99.5))) - inside.mean()) / inside.std()
    assert_allclose(norm.transform(ct), expected, atol=1e-5)


def test_sentinel_2(rng):
    scenes = rng.integers(0, 6000, (4, 1, 64, 64), dtype=np.uint16)
    scenes[0, :, :8] = 0
    norm = ZNormalizer(max_value=10_000, nodata=0, fill_value=0).fit(scenes)
    assert_allclose(norm.mean_, scenes[scenes > 0].mean() / 10_000)


def test_cellpose(rng):
    cells = rng.integers(100, 4096, (2, 2, 64, 64), dtype=np.uint16)
    low, high = np.percentile(cells, (1, 99), (2, 3), keepdims=True)
    result = PerImageNormalizer("minmax", percentiles=(1, 99)).transform(cells)
    assert_allclose(result, (cells - low) / (high - low), atol=1e-6)

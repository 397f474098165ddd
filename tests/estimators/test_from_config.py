"""``FixedNormalizer.from_config`` on torchvision's weights, and on configurations as dicts."""

import pytest
import torch
from torchvision import models

from imgnorm import (
    FixedNormalizer,
)
from tests.fixtures.make import QUERY
from tests.oracle import assert_close


@pytest.mark.parametrize(
    "weights",
    [
        models.ResNet50_Weights.DEFAULT,
        models.VGG16_Weights.IMAGENET1K_FEATURES,
        models.segmentation.FCN_ResNet50_Weights.DEFAULT,
        models.detection.FCOS_ResNet50_FPN_Weights.DEFAULT,
    ],
    ids=str,
)
def test_from_config_does_what_torchvisions_weights_do(weights):
    flat = torch.tensor([10, 120, 250], dtype=torch.uint8).view(3, 1, 1).repeat(1, 300, 300)
    expected = weights.transforms()(flat)[:, 5, 5].numpy()
    for source in (weights, weights.transforms, weights.transforms()):
        y = FixedNormalizer.from_config(source).transform(flat)
        assert_close(y[:, 5, 5].numpy(), expected, 1e-5)


@pytest.mark.parametrize(
    "config",
    [
        {"size": 224, "mode": "RGB", "mean": (0.5,) * 3, "std": (0.25,) * 3, "resize_mode": "a"},
        {"model_cfg": {}, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}},
        {"sampling_rate": 4, "image_mean": [0.5] * 3, "image_std": [0.25] * 3},
    ],
)
def test_open_clips_and_a_video_models_configuration(config):
    assert_close(FixedNormalizer.from_config(config).transform(QUERY), (QUERY / 255 - 0.5) * 4)

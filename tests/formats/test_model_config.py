import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from imgnorm import FixedNormalizer
from imgnorm._formats.model_config import read_model_config

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
STATISTICS = {"image_mean": MEAN, "image_std": STD}
X = np.array([[0.0, 10, 20], [255, 128, 64]])  # Two RGB pixels of an 8-bit image.
USUAL = (X / 255 - MEAN) / STD


def normalise(mean, std, max_value, model_max_value, model_order, input_order):
    """FixedNormalizer's documented formula."""
    x = X[:, ::-1] if input_order not in (None, model_order) else X
    if max_value is not None:
        x = x / (255 if max_value == "auto" else max_value) * model_max_value
    return (x - mean) / std


def processor(family, **settings):
    return {"image_processor_type": f"{family}ImageProcessor", **STATISTICS, **settings}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (STATISTICS, USUAL),
        ({"image_processor": STATISTICS, "feature_extractor": {"sampling_rate": 1}}, USUAL),
        ({"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}, USUAL),
        ({"architecture": "resnet18", "mean": MEAN, "std": STD}, USUAL),
        ({"input_size": (3, 8, 8), "mean": tuple(MEAN), "std": np.array(STD)}, USUAL),
        ({"image_mean": 0.5, "image_std": 0.5}, X / 127.5 - 1),
        ({"do_normalize": False}, X / 255),
        (processor("ViT", do_normalize=False), X / 255),
        (processor("ViT", do_rescale=False, rescale_factor=0.5), (X - MEAN) / STD),
        (processor("ViT", rescale_factor=1e-4), (X * 1e-4 - MEAN) / STD),
        (processor("Chameleon"), (X * 0.0078 - MEAN) / STD),
        (processor("RTDetr"), X / 255),
        (processor("RTDetr", do_normalize=True), USUAL),
        (processor("EfficientNet"), USUAL / STD),
        (processor("EfficientNet", include_top=False), USUAL),
        (processor("EfficientNet", do_normalize=False), X / 255 / STD),
        (
            processor("EfficientNet", rescale_offset=True, rescale_factor=1 / 127.5),
            (X / 127.5 - 1 - MEAN) / STD / STD,
        ),
        (
            processor("EfficientNet", rescale_offset=True, do_rescale=False, include_top=False),
            (X - MEAN) / STD,
        ),
        (processor("Vivit"), (X / 127.5 - 1 - MEAN) / STD),
        (processor("Vivit", offset=False), (X / 127.5 - MEAN) / STD),
        (processor("Tvp"), USUAL[:, ::-1]),
        (processor("MobileViT", do_normalize=True), X[:, ::-1] / 255),
        (processor("MobileViT", do_flip_channel_order=False), X / 255),
        ({"feature_extractor_type": "MobileViTFeatureExtractor"}, X[:, ::-1] / 255),
        ({"image_processor_type": "Swin2SRImageProcessorFast", "do_normalize": None}, X / 255),
        ({"image_processor_type": "LayoutLMv2ImageProcessor"}, X[:, ::-1]),
    ],
)
def test_every_step_of_the_processor_is_reproduced(config, expected):
    assert_allclose(normalise(**read_model_config(config)), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("factor", "max_value"),
    [(1 / 255, "auto"), (0.003921568859368563, "auto"), (1 / 65535, 65535), (1, None)],
)
def test_only_the_usual_factor_depends_on_the_input_type(factor, max_value):
    arguments = read_model_config({**STATISTICS, "rescale_factor": factor})
    assert arguments["max_value"] == pytest.approx(max_value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([MEAN, STD], "expected a JSON object"),
        ({"image_processor": None}, "expected a JSON object"),
        ({"model_type": "vit"}, "no image_mean.*preprocessor_config.json"),
        ({"image_mean": MEAN}, "no image_std"),
        ({"pretrained_cfg": {"mean": MEAN}}, "no std"),
        ({"pretrained_cfg": {}}, "no mean"),
        ({"mean": [123.7, 116.3, 103.5], "std": [58, 57, 57], "to_rgb": True}, "no image_mean"),
        ({"do_normalize": False, "sampling_rate": 16000}, "audio"),
        (processor("Pix2Struct"), "PerImageNormalizer"),
        (processor("ImageGPT"), "cluster"),
        (processor("PPLCNet"), "reorders channels"),
        (processor("SuperPoint", do_grayscale=True), "grey"),
        (processor("Novel", offset=True), "sets offset.*NovelImageProcessor"),
        ({**STATISTICS, "do_flip_channel_order": True}, "unnamed processor"),
        (processor("ViT", do_normalize="false"), "true or false"),
        (processor("ViT", do_rescale=None), "true or false"),
        (processor("ViT", image_mean=["0.5"] * 3), "without quotes"),
        (processor("ViT", image_mean=[]), "image_mean must be"),
        (processor("ViT", image_mean=[0.5, 0.5]), "2 values and image_std has 3"),
        (processor("ViT", image_std=[1, 0, 1]), "positive"),
        (processor("ViT", rescale_factor=[1, 2]), "one number"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, config, message):
    (tmp_path / "model.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"model.json.*{message}"):
        read_model_config(tmp_path / "model.json")


@pytest.mark.parametrize("is_nested", [False, True])
def test_processor_with_its_own_code_stops_until_it_is_vouched_for(is_nested):
    config = processor("Novel", auto_map={"AutoImageProcessor": "novel.Novel"})
    config = {"image_processor": config} if is_nested else config
    with pytest.raises(ValueError, match="own code.*on_mismatch='ignore'"):
        FixedNormalizer.from_config(config)
    norm = FixedNormalizer.from_config(config, on_mismatch="ignore", dtype="float64")
    assert_allclose(norm.transform(np.uint8(X)[..., None, None])[..., 0, 0], USUAL)


def test_weights_in_place_of_a_configuration_are_refused_unread(tmp_path):
    with (tmp_path / "model.bin").open("wb") as file:
        file.truncate(1 << 27)
    with pytest.raises(ValueError, match="model.bin.*limit of 67,108,864 bytes"):
        read_model_config(tmp_path / "model.bin")


def test_folder_is_searched_in_the_order_of_transformers(tmp_path):
    with pytest.raises(FileNotFoundError, match="no preprocessor_config.json"):
        read_model_config(tmp_path)
    for name, config, mean in [
        ("config.json", {"pretrained_cfg": {"mean": 0.1, "std": 1}}, 0.1),
        ("preprocessor_config.json", {"image_mean": 0.2, "image_std": 1}, 0.2),
        ("processor_config.json", {"processor_class": "LlavaProcessor"}, 0.2),
        ("processor_config.json", {"image_processor": {"image_mean": 0.3, "image_std": 1}}, 0.3),
    ]:
        (tmp_path / name).write_text(json.dumps(config), encoding="utf-16")
        assert read_model_config(str(tmp_path))["mean"] == mean


def test_model_name_or_processor_object_is_told_the_cure():
    with pytest.raises(FileNotFoundError, match="not fetched by name"):
        read_model_config("microsoft/resnet-50")
    with pytest.raises(TypeError, match="Hugging Face processor.*yourself"):
        read_model_config(object())


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [
        ("resnet-50", MEAN, STD),
        ("resnet18.a1_in1k", MEAN, STD),
        ("vit-base-patch16-224", [0.5] * 3, [0.5] * 3),
    ],
)
def test_published_configurations(reference_data, name, mean, std):
    assert read_model_config(reference_data / "model-configs" / f"{name}.json") == {
        "mean": tuple(mean),
        "std": tuple(std),
        "max_value": "auto",
        "model_max_value": 1,
        "model_order": "RGB",
        "input_order": None,
    }


def test_published_audio_configuration_is_refused(reference_data):
    with pytest.raises(ValueError, match="audio"):
        read_model_config(reference_data / "model-configs" / "wav2vec2-base-960h.json")

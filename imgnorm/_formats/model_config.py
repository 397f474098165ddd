"""Finding the normalisation that a pretrained model, or its configuration, describes.

Every source is first turned into a dict of settings, as its library would save them. The settings
then give the arguments of ``FixedNormalizer``. None of the libraries is imported.
"""

import math
import numbers
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance
from imgnorm._core.messages import report
from imgnorm._formats.atomic import local_path
from imgnorm._formats.json_text import read_json

Config = Mapping[str, object]

# This leaves room for a list of labels, and stops at once at a file of weights.
_MAX_BYTES = 64 << 20

# Most Hugging Face processors compute (x * rescale_factor - image_mean) / image_std on RGB. The
# tables below hold the exceptions in transformers 4.57 and 5.27. They are listed by family, which
# is the name of the processor's class without an ending such as "ImageProcessor".
USUAL_DEFAULTS = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}

# Steps that only some processors know. Each of those gives it a value in a table below.
EXTRA_STEPS = ("rescale_offset", "offset", "include_top", "do_flip_channel_order")

# Settings that apply where the file is silent.
DEFAULTS: dict[str, Config] = {
    "Chameleon": {"rescale_factor": 0.0078},
    "EfficientNet": {"rescale_offset": False, "include_top": True},
    "Gemma4": {"do_normalize": False},
    "Gemma4Unified": {"do_normalize": False},
    "MobileViT": {"do_flip_channel_order": True},
    "RTDetr": {"do_normalize": False},
    "Tipsv2": {"do_normalize": False},
    "Tipsv2Dpt": {"do_normalize": False},
    "Tvp": {"do_flip_channel_order": True},
    "Vivit": {"rescale_factor": 1 / 127.5, "offset": True},
}

# Settings that apply whatever the file says.
FIXED: dict[str, Config] = {
    "GLPN": {"do_normalize": False},
    "LayoutLMv2": {"do_rescale": False, "do_normalize": False, "do_flip_channel_order": True},
    "MobileViT": {"do_normalize": False},
    "Swin2SR": {"do_normalize": False},
}

# Processors that are refused, and what they do.
UNSUPPORTED = {
    "ImageGPT": "turns colours into cluster indices",
    **dict.fromkeys(
        ("Kosmos2_5", "Pix2Struct"),
        "scales each image by its own statistics, like PerImageNormalizer(per_channel=False)",
    ),
    **dict.fromkeys(("EfficientLoFTR", "LightGlue", "SuperGlue"), "converts images to grey"),
    **dict.fromkeys(
        ("PPLCNet", "PPOCRV5ServerDet", "PPOCRV6SmallRec", "UVDoc"),
        "reorders channels in a way that its configuration does not record",
    ),
}

_CLASS_NAME_KEYS = ("image_processor_type", "feature_extractor_type", "video_processor_type")
_CLASS_NAME_ENDING = re.compile(r"(ImageProcessor|FeatureExtractor|VideoProcessor)(Fast|Pil)?$")

# timm and open_clip keep their statistics in these sections of a file.
_SECTIONS = ("pretrained_cfg", "preprocess_cfg")
# One of these keys shows that a dict is such a section itself. "mean" and "std" would not, because
# other libraries write them too, in units of their own.
_KEYS_OF_A_SECTION = {"architecture", "input_size", "resize_mode"}

# The mean and std of the torchvision presets that have none to read. A detector normalises inside
# the model.
_TORCHVISION_PRESETS = {"ObjectDetection": (0.0, 1.0), "OpticalFlow": (0.5, 0.5)}

# Some files round the usual factor, 1 / 255, to float32.
_FACTOR_TOLERANCE = 1e-6

_BY_HAND = "give the model's mean and std to FixedNormalizer yourself"


def read_model_config(source: object, on_mismatch: str = "raise") -> dict[str, Any]:
    """Return the arguments with which FixedNormalizer scales pixels as a model expects.

    Resizing, cropping and padding are left out. Any other step that FixedNormalizer cannot
    reproduce is a ``ValueError``.
    """
    content: object
    if isinstance(source, Mapping):
        name = "the configuration"
        content = source
    elif isinstance(source, str | os.PathLike):
        path = _find_file(local_path(source))
        name = str(path)
        content = read_json(path, _MAX_BYTES)
    else:
        name = f"this {type(source).__name__}"
        content = _config_of_object(source)

    try:
        config = _check_is_mapping(content)
        if "image_processor" in config:  # The processor handles text or sound too.
            config = _check_is_mapping(config["image_processor"])
        arguments = _interpret(config)
    except ValueError as error:
        raise ValueError(f"Cannot take a normalisation from {name}: {error}.") from None

    # auto_map names the classes that come with the model, and not with transformers.
    if re.search("AutoImageProcessor|AutoFeatureExtractor", str(config.get("auto_map"))):
        report(
            on_mismatch,
            f"The processor of {name} is the model's own code, and may do more than its "
            "settings say. Use it, or compare the two on one image.",
        )
    return arguments


def _config_of_object(source: Any) -> Config:
    """Return the settings of torchvision weights, a timm model or a processor, as a dict."""
    if is_instance(source, "torchvision.models", "WeightsEnum"):
        source = source.transforms
    # `weights.transforms` is not yet a preset, but its class, often in a `functools.partial`.
    if _is_torchvision_preset(getattr(source, "func", source)):
        source = source()
    # A Hugging Face processor for images and text holds one for images.
    source = getattr(source, "image_processor", source)

    class_name = type(source).__name__
    if _is_torchvision_preset(type(source)):
        if class_name in _TORCHVISION_PRESETS:
            mean, std = _TORCHVISION_PRESETS[class_name]
            return {"pretrained_cfg": {"mean": mean, "std": std}}
        return {"pretrained_cfg": {"mean": source.mean, "std": source.std}}
    if hasattr(source, "pretrained_cfg"):  # timm
        return {"pretrained_cfg": source.pretrained_cfg}
    if is_instance(source, "transformers.utils", "PushToHubMixin") and hasattr(source, "to_dict"):
        return source.to_dict()
    if class_name == "PreprocessCfg":  # open_clip
        return vars(source)
    raise TypeError(
        "Expected a file, a folder, a dict, torchvision weights, a timm model or a Hugging Face "
        f"processor; got {class_name}. Otherwise {_BY_HAND}."
    )


def _is_torchvision_preset(cls: object) -> bool:
    """Tell whether ``cls`` is one of the classes that prepare images for torchvision's weights."""
    return isinstance(cls, type) and cls.__module__ == "torchvision.transforms._presets"


def _find_file(path: Path) -> Path:
    """Return ``path`` if it is a file, or else the one in that folder that transformers reads."""
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {path}. Models are not fetched by name: "
            "download the configuration and pass its path."
        )
    if not path.is_dir():
        return path

    combined = path / "processor_config.json"
    if combined.is_file():
        # Older versions of transformers wrote this file without the settings for images.
        config = read_json(combined, _MAX_BYTES)
        if isinstance(config, Mapping) and "image_processor" in config:
            return combined
    for name in ("preprocessor_config.json", "config.json"):
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(
        f"{path} has no preprocessor_config.json, no config.json and no processor_config.json "
        "with an image_processor. Pass the folder that holds one, or the file itself."
    )


def _check_is_mapping(value: object) -> Config:
    """Return ``value``, or refuse it if it is not a dict of settings."""
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a JSON object of settings, got {reprlib.repr(value)}")
    return value


def _interpret(config: Config) -> dict[str, object]:
    """Tell which library wrote a configuration, and return FixedNormalizer's arguments for it."""
    for name in _SECTIONS:
        if name in config:
            mean, std = _read_statistics(_check_is_mapping(config[name]), "mean", "std")
            return _normalizer_arguments(mean, std)
    if "sampling_rate" in config and "image_mean" not in config:
        raise ValueError("it describes audio, not images. Pass an image model's configuration")
    if "mean" in config and config.keys() & _KEYS_OF_A_SECTION:
        mean, std = _read_statistics(config, "mean", "std")
        return _normalizer_arguments(mean, std)
    return _interpret_hugging_face(_effective_settings(config))


def _effective_settings(config: Config) -> Config:
    """Complete a Hugging Face configuration with the settings that its processor's class implies.

    Refuse a processor that does something that FixedNormalizer cannot, or that is not known.
    """
    class_names = [str(config[key]) for key in _CLASS_NAME_KEYS if config.get(key)]
    class_name = class_names[0] if class_names else ""
    family = _CLASS_NAME_ENDING.sub("", class_name)
    if family in UNSUPPORTED:
        raise ValueError(f"{class_name} {UNSUPPORTED[family]}. Use that processor for this model")
    if config.get("do_grayscale"):
        raise ValueError("do_grayscale converts images to grey. Use the model's own processor")

    defaults = DEFAULTS.get(family, {})
    fixed = FIXED.get(family, {})
    for step in EXTRA_STEPS:
        if config.get(step) and step not in defaults and step not in fixed:
            raise ValueError(
                f"it sets {step}, and what that does in {class_name or 'an unnamed processor'} "
                f"is not known. Check image_processor_type, or {_BY_HAND}"
            )
    return {**USUAL_DEFAULTS, **defaults, **config, **fixed}


def _interpret_hugging_face(settings: Config) -> dict[str, object]:
    """Fold the steps of a Hugging Face processor into the arguments of one FixedNormalizer."""
    mean = np.array(0.0)
    std = np.array(1.0)
    if _read_switch(settings, "do_normalize"):
        mean, std = _read_statistics(settings, "image_mean", "image_std")
    if _read_switch(settings, "include_top"):
        # EfficientNet's processor then divides by the std a second time.
        std = std * _read_numbers(settings, "image_std", positive=True)

    factor = 1.0
    if _read_switch(settings, "do_rescale"):
        factors = _read_numbers(settings, "rescale_factor", positive=True)
        if factors.ndim > 0:
            raise ValueError(f"rescale_factor must be one number, got {factors.tolist()}")
        factor = float(factors)
        if _read_switch(settings, "rescale_offset") or _read_switch(settings, "offset"):
            mean = mean + 1  # Either setting subtracts 1 from the rescaled pixels.

    if _read_switch(settings, "do_flip_channel_order"):
        # The processor flips last, so its statistics are in RGB. Ours are in the model's order.
        return _normalizer_arguments(np.flip(mean), np.flip(std), factor, to_bgr=True)
    return _normalizer_arguments(mean, std, factor)


def _normalizer_arguments(
    mean: np.ndarray, std: np.ndarray, factor: float = 1 / 255, *, to_bgr: bool = False
) -> dict[str, object]:
    """Return the arguments with which FixedNormalizer computes ``(x * factor - mean) / std``."""
    max_value, model_max_value = _ranges_for_factor(factor)
    return {
        "mean": tuple(mean.tolist()) if mean.ndim else float(mean),
        "std": tuple(std.tolist()) if std.ndim else float(std),
        "max_value": max_value,
        "model_max_value": model_max_value,
        "model_order": "BGR" if to_bgr else "RGB",
        "input_order": "RGB" if to_bgr else None,
    }


def _ranges_for_factor(factor: float) -> tuple[str | float | None, float]:
    """Return the ``max_value`` and ``model_max_value`` that multiply pixels by ``factor``.

    The usual factor means "bring the pixels to 0..1", whatever their type. Any other is applied as
    it stands, as transformers does.
    """
    if math.isclose(factor, 1 / 255, rel_tol=_FACTOR_TOLERANCE):
        return "auto", 1
    if factor == 1:
        return None, 1
    if factor > 1 / 255:
        return 255, 255 * factor  # It stretches bytes beyond 0..1.
    return 1 / factor, 1  # It brings deeper pixels into 0..1.


def _read_statistics(config: Config, mean_key: str, std_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the std under these keys. Each is one number, or one for each channel."""
    mean = _read_numbers(config, mean_key)
    std = _read_numbers(config, std_key, positive=True)
    if mean.ndim and std.ndim and len(mean) != len(std):
        raise ValueError(
            f"{mean_key} has {len(mean)} values and {std_key} has {len(std)}. "
            "Give each one value a channel"
        )
    return mean, std


def _read_numbers(config: Config, key: str, *, positive: bool = False) -> np.ndarray:
    """Return a setting that must be a finite number, or a list of them, as an array."""
    value = config.get(key)
    if value is None:
        raise ValueError(
            f"it has no {key}. Pass the model's preprocessor_config.json or timm's config.json, "
            f"or {_BY_HAND}"
        )
    if isinstance(value, np.ndarray):
        value = value.tolist()

    items = value if isinstance(value, list | tuple) else [value]
    if not items or not all(_is_finite_number(item) for item in items):
        raise ValueError(
            f"{key} must be a finite number or a list of them, without quotes, "
            f"got {reprlib.repr(value)}"
        )
    array = np.array(value, np.float64)
    if positive and array.min() <= 0:
        raise ValueError(f"{key} must be positive, got {value}")
    return array


def _is_finite_number(value: object) -> bool:
    """Tell whether ``value`` is a finite number. A bool is not, though Python counts it as one."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _read_switch(config: Config, key: str) -> bool:
    """Return a setting that must be true or false. An absent one is false."""
    value = config.get(key, False)
    # Truthiness would not do: "false" is true, and versions of transformers disagree about null.
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{key} must be true or false, without quotes, got {reprlib.repr(value)}")
    return bool(value)

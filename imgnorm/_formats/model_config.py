"""The normalisation that a pretrained model, or its configuration, describes."""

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

_MAX_BYTES = 64 << 20

# Most Hugging Face processors compute (x * rescale_factor - image_mean) / image_std on RGB. The
# tables have the exceptions in transformers 4.57 and 5.27, by class name less its ImageProcessor.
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

_BY_HAND = "give the model's mean and std to FixedNormalizer yourself"
# These have no mean and std to read. A detector normalises inside the model.
_TORCHVISION_PRESETS = {"ObjectDetection": (0.0, 1.0), "OpticalFlow": (0.5, 0.5)}


def read_model_config(source: object, on_mismatch: str = "raise") -> dict[str, Any]:
    """Return the arguments with which FixedNormalizer scales pixels as a model expects.

    Resizing, cropping and padding are left out. Any other step that FixedNormalizer cannot
    reproduce is a ``ValueError``.
    """
    config: object
    if isinstance(source, Mapping):
        name, config = "the configuration", source
    elif isinstance(source, str | os.PathLike):
        path = _find_file(local_path(source))
        name, config = str(path), read_json(path, _MAX_BYTES)
    else:
        name, config = f"this {type(source).__name__}", _config_of(source)
    try:
        config = _as_settings(config)
        config = _as_settings(config.get("image_processor", config))
        arguments = _interpret(config)
    except ValueError as error:
        raise ValueError(f"Cannot take a normalisation from {name}: {error}.") from None
    if re.search("AutoImageProcessor|AutoFeatureExtractor", str(config.get("auto_map"))):
        cause = f"The processor of {name} is the model's own code, and may do more than its "
        report(on_mismatch, cause + "settings say. Use it, or compare the two on one image.")
    return arguments


def _config_of(source: Any) -> Config:
    """What a live object would save. None of their libraries is imported."""
    if is_instance(source, "torchvision.models", "WeightsEnum"):
        source = source.transforms
    source = source() if _is_torchvision_preset(getattr(source, "func", source)) else source
    source = getattr(source, "image_processor", source)
    if _is_torchvision_preset(type(source)):
        mean, std = _TORCHVISION_PRESETS.get(type(source).__name__) or (source.mean, source.std)
        return {"pretrained_cfg": {"mean": mean, "std": std}}
    if hasattr(source, "pretrained_cfg"):
        return {"pretrained_cfg": source.pretrained_cfg}
    if is_instance(source, "transformers.utils", "PushToHubMixin") and hasattr(source, "to_dict"):
        return source.to_dict()
    if type(source).__name__ == "PreprocessCfg":
        return vars(source)
    raise TypeError(
        "Expected a file, a folder, a dict, torchvision weights, a timm model or a Hugging Face "
        f"processor; got {type(source).__name__}. Otherwise {_BY_HAND}."
    )


def _is_torchvision_preset(cls: object) -> bool:
    return isinstance(cls, type) and cls.__module__ == "torchvision.transforms._presets"


def _find_file(path: Path) -> Path:
    """Choose among a folder's files in the order that transformers does."""
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {path}. Models are not fetched by name: "
            "download the configuration and pass its path."
        )
    if not path.is_dir():
        return path
    combined = path / "processor_config.json"
    config = read_json(combined, _MAX_BYTES) if combined.is_file() else None
    if isinstance(config, Mapping) and "image_processor" in config:  # Older saves have none in it.
        return combined
    for name in ("preprocessor_config.json", "config.json"):
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(
        f"{path} has no preprocessor_config.json, no config.json and no processor_config.json "
        "with an image_processor. Pass the folder that holds one, or the file itself."
    )


def _as_settings(value: object) -> Config:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a JSON object of settings, got {reprlib.repr(value)}")
    return value


def _interpret(config: Config) -> dict[str, object]:
    for section in ("pretrained_cfg", "preprocess_cfg"):  # timm's and open_clip's
        if section in config:
            return _arguments(*_statistics(_as_settings(config[section]), "mean", "std"))
    if "sampling_rate" in config and "image_mean" not in config:
        raise ValueError("it describes audio, not images. Pass an image model's configuration")
    # Other libraries also write "mean" and "std", in units of their own.
    if "mean" in config and config.keys() & {"architecture", "input_size", "resize_mode"}:
        return _arguments(*_statistics(config, "mean", "std"))
    return _from_hugging_face(_effective_settings(config))


def _from_hugging_face(settings: Config) -> dict[str, object]:
    mean, std = np.array(0.0), np.array(1.0)
    if _switch(settings, "do_normalize"):
        mean, std = _statistics(settings, "image_mean", "image_std")
    if _switch(settings, "include_top"):  # Divides by the std once more.
        std = std * _numbers(settings, "image_std", positive=True)

    factor = 1.0
    if _switch(settings, "do_rescale"):
        factors = _numbers(settings, "rescale_factor", positive=True)
        if factors.ndim:
            raise ValueError(f"rescale_factor must be one number, got {factors.tolist()}")
        factor = float(factors)
        if _switch(settings, "rescale_offset") or _switch(settings, "offset"):
            mean = mean + 1  # Both subtract 1 from the rescaled pixels.

    # The flip comes last, so the file lists its statistics as RGB.
    if _switch(settings, "do_flip_channel_order"):
        return _arguments(np.flip(mean), np.flip(std), factor, to_bgr=True)
    return _arguments(mean, std, factor)


def _effective_settings(config: Config) -> Config:
    """Add what the processor's class does to what the file says."""
    keys = ("image_processor_type", "feature_extractor_type", "video_processor_type")
    class_name = next((str(config[key]) for key in keys if config.get(key)), "")
    family = re.sub(r"(ImageProcessor|FeatureExtractor|VideoProcessor)(Fast|Pil)?$", "", class_name)
    if family in UNSUPPORTED:
        raise ValueError(f"{class_name} {UNSUPPORTED[family]}. Use that processor for this model")
    if config.get("do_grayscale"):
        raise ValueError("do_grayscale converts images to grey. Use the model's own processor")

    defaults, fixed = DEFAULTS.get(family, {}), FIXED.get(family, {})
    for step in EXTRA_STEPS:
        if config.get(step) and step not in defaults and step not in fixed:
            raise ValueError(
                f"it sets {step}, and what that does in {class_name or 'an unnamed processor'} "
                f"is not known. Check image_processor_type, or {_BY_HAND}"
            )
    return {**USUAL_DEFAULTS, **defaults, **config, **fixed}


def _arguments(
    mean: np.ndarray, std: np.ndarray, factor: float = 1 / 255, *, to_bgr: bool = False
) -> dict[str, object]:
    # An unusual factor applies to input of any type, as it does in transformers. It either
    # stretches bytes beyond 0..1, or brings deeper pixels into 0..1.
    ranges: tuple[str | float | None, float]
    if math.isclose(factor, 1 / 255, rel_tol=1e-6):  # Some files round it to float32.
        ranges = "auto", 1
    elif factor == 1:
        ranges = None, 1
    else:
        ranges = (255, 255 * factor) if factor > 1 / 255 else (1 / factor, 1)
    return {
        "mean": tuple(mean.tolist()) if mean.ndim else float(mean),
        "std": tuple(std.tolist()) if std.ndim else float(std),
        "max_value": ranges[0],
        "model_max_value": ranges[1],
        "model_order": "BGR" if to_bgr else "RGB",
        "input_order": "RGB" if to_bgr else None,
    }


def _statistics(config: Config, mean_key: str, std_key: str) -> tuple[np.ndarray, np.ndarray]:
    mean, std = _numbers(config, mean_key), _numbers(config, std_key, positive=True)
    if mean.ndim and std.ndim and len(mean) != len(std):
        raise ValueError(
            f"{mean_key} has {len(mean)} values and {std_key} has {len(std)}. "
            "Give each one value a channel"
        )
    return mean, std


def _numbers(config: Config, key: str, *, positive: bool = False) -> np.ndarray:
    value = config.get(key)
    if value is None:
        raise ValueError(
            f"it has no {key}. Pass the model's preprocessor_config.json or timm's config.json, "
            f"or {_BY_HAND}"
        )
    value = value.tolist() if isinstance(value, np.ndarray) else value
    items = value if isinstance(value, list | tuple) else [value]
    are_numbers = all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in items)
    if not (items and are_numbers and np.isfinite(array := np.array(value, np.float64)).all()):
        raise ValueError(
            f"{key} must be a finite number or a list of them, without quotes, "
            f"got {reprlib.repr(value)}"
        )
    if positive and array.min() <= 0:
        raise ValueError(f"{key} must be positive, got {value}")
    return array


def _switch(config: Config, key: str) -> bool:
    value = config.get(key, False)
    # Not truthiness: "false" is true, and versions of transformers disagree about null.
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{key} must be true or false, without quotes, got {reprlib.repr(value)}")
    return bool(value)

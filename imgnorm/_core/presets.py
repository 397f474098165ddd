"""The constants of well-known models. The command line lists them, so this imports nothing."""

from typing import Any


def _preset(
    mean: tuple[float, ...], std: tuple[float, ...], order: str = "RGB", model_max_value: int = 1
) -> dict[str, Any]:
    """Return the parameters of a normaliser with these constants, for images of any depth."""
    return {
        "mean": mean,
        "std": std,
        "max_value": "auto",
        "model_max_value": model_max_value,
        "model_order": order,
    }


PRESETS = {
    "imagenet": _preset((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "vgg16": _preset((103.939, 116.779, 123.68), (1.0, 1.0, 1.0), "BGR", 255),
    "clip": _preset((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "inception": _preset((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "detectron2": _preset((103.53, 116.28, 123.675), (1.0, 1.0, 1.0), "BGR", 255),
}

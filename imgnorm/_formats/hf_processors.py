"""What Hugging Face's image processors do that their configuration files leave unsaid.

Most compute ``(x * rescale_factor - image_mean) / image_std`` on RGB. These are the
exceptions in transformers 4.57 and 5.27, by class name less its ``ImageProcessor``.
"""

from typing import Any

USUAL_DEFAULTS = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}

# Steps that only some processors know. Each of those gives it a value in a table below.
EXTRA_STEPS = ("rescale_offset", "offset", "include_top", "do_flip_channel_order")

# Settings that apply where the file is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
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
FIXED: dict[str, dict[str, Any]] = {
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

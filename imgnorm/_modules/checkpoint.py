"""A module's settings inside its ``state_dict``, and checking one before anything is loaded.

The settings are JSON behind a checksum, as one float64 tensor of byte values. So a checkpoint is
all tensors, and survives being averaged or cast, since loading rounds the values again. The last
value is the expected brightness, which follows the fitted data and so may differ between the
checkpoints that are averaged.
"""

import json
import zlib
from typing import Any

import numpy as np
import torch

from imgnorm._core import parameters
from imgnorm._core.arrays import IMAGE_TYPES, Array, to_numpy
from imgnorm._core.formula import PER_IMAGE_METHODS, Formula, Jitter, Options, PerImageMethod
from imgnorm._core.serialization import FORMAT_VERSION, check_format_version
from imgnorm._core.units import Expected, Units

_SIZE = 1024  # most are padded to this, so that tools which pair tensors up find one shape

# The saved keys of each value, in the order of its fields.
_OPTIONS = ("layout", "output_layout", "dtype", "nodata", "fill_value", "key", "on_mismatch")
_UNITS = ("max_value", "model_max_value", "model_order", "input_order")
_OWN_STATISTICS = ("method", "percentiles", "per_channel", "clip")


def encode(content: dict[str, Any], device: torch.device) -> torch.Tensor:
    settings = content["settings"] and dict(content["settings"])
    brightest = settings and settings.pop("brightest")
    content = content | {"version": FORMAT_VERSION, "settings": settings}
    text = json.dumps(content, sort_keys=True).encode().ljust(_SIZE - 5)
    data = np.frombuffer(zlib.crc32(text).to_bytes(4, "big") + text, np.uint8)
    return torch.from_numpy(np.append(data.astype(np.float64), brightest or 0)).to(device)


def decode(tensor: Any) -> dict[str, Any]:
    """The content that ``encode`` was given."""
    values = parameters.check_numbers("settings", tensor).ravel()
    with np.errstate(invalid="ignore"):
        data = np.rint(values[:-1]).astype(np.uint8).tobytes()
    try:
        if len(data) < 5 or zlib.crc32(data[4:]) != int.from_bytes(data[:4], "big"):
            raise ValueError("their checksum is wrong")
        content = json.loads(data[4:])
        version = content.pop("version")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(error) from None
    check_format_version(version, "This state_dict")
    try:
        if content["settings"] is not None:
            content["settings"]["brightest"] = float(values[-1]) if values[-1] > 0 else None
            check_settings(content)
        content["buffers"] = [str(name) for name in content["buffers"]]
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(error) from None
    return content


def _damaged(error: Exception) -> ValueError:
    return ValueError(
        f"The normaliser's settings in this state_dict are damaged ({str(error).rstrip('.')}). "
        "Save it again. If checkpoints were averaged, their normalisers must be the same."
    )


def check_arrays(arrays: dict[str, Any]) -> int | None:
    """The number of channels that the buffers agree on, or None if any will do."""
    mean = parameters.check_per_channel("mean", arrays["mean"])
    std = parameters.check_per_channel("std", arrays["std"], positive=True)
    counts = {parameters.check_same_channels(mean, std)}
    if ("low" in arrays) != ("high" in arrays):
        raise ValueError("This state_dict has only one of low and high. Save it again.")
    if "low" in arrays:
        low, high = to_numpy(arrays["low"]), to_numpy(arrays["high"])
        if low.ndim > 1 or low.shape != high.shape or not (low <= high).all():
            raise ValueError(f"low must not be above high; got {low} and {high}. Save it again.")
        counts.add(len(low) if low.ndim else None)
    if "mean_image" in arrays:
        image = to_numpy(arrays["mean_image"])
        if image.ndim == 0 or np.isinf(image).any():
            raise ValueError("mean_image must be an image without infinity. Save it again.")
        counts.add(len(image))
    counts.discard(None)
    if len(counts) > 1:
        raise ValueError("The buffers of this state_dict differ in their channels. Save it again.")
    return counts.pop() if counts else None


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """The settings that would make two modules with the same buffers differ in evaluation."""
    mine, other = _meaning(ours), _meaning(theirs)
    return [
        f"{name} is {other[name]!r} there and {value!r} here"
        for name, value in mine.items()
        if value != other[name]
    ]


def _meaning(content: dict[str, Any]) -> dict[str, Any]:
    settings = content["settings"]
    units, options, own = settings["units"], settings["form"], settings["own_statistics"]
    model_order = units["model_order"] or units["input_order"] or "RGB"
    return {
        "max_value": units["max_value"],
        "model_max_value": None if units["max_value"] is None else units["model_max_value"],
        "model_order": model_order,
        "input_order": units["input_order"] or model_order,
        # NaN is what both stand for when they are None.
        **{k: options[k] if options[k] == options[k] else None for k in ("nodata", "fill_value")},
        "the per-image method": own and json.dumps(own, sort_keys=True),
        "an integer dtype": options["dtype"] if options["dtype"] in IMAGE_TYPES else None,
        "the list of buffers": content["buffers"],
        "scale": settings["scale"],
        "mirror": settings["mirror"],
    }


def settings_of(formula: Formula) -> dict[str, Any]:
    own = formula.per_image
    return {
        "form": dict(zip(_OPTIONS, formula.options, strict=True)),
        "units": dict(zip(_UNITS, formula.units, strict=True)),
        "n_channels": formula.n_channels,
        "crop": formula.crop,
        "own_statistics": own and dict(zip(_OWN_STATISTICS, own, strict=True)),
        "scale": formula.scale,
        "mirror": formula.mirror,
        "brightest": formula.expected.full_scale,
        "is_certain": formula.expected.is_certain,
        "has_max_value": formula.expected.has_max_value,
        "order_unknown": formula.order_unknown,
        "owner": formula.owner,
    }


def check_settings(content: dict[str, Any]) -> None:
    """Check what a checkpoint says of a module, and give its lists back their tuples."""
    settings, jitter, seed = content["settings"], content["jitter"], content["seed"]
    options = Options.checked(**settings["form"])
    settings["form"]["key"] = options.key
    formula = formula_from(settings, None, None, None, None)
    parameters.check_max_value(formula.units.max_value)
    parameters.check_positive("model_max_value", formula.units.model_max_value)
    parameters.check_orders(formula.units.model_order, formula.units.input_order)
    parameters.check_positive("scale", formula.scale)
    if own := settings["own_statistics"]:
        parameters.check_choice("method", own["method"], PER_IMAGE_METHODS)
        own["percentiles"] = parameters.check_percentiles(
            "percentiles", np.transpose(own["percentiles"])
        )
    if jitter is not None:
        Jitter(**jitter)
    if seed is not None:
        parameters.check_count("seed", seed + 1)


def units_from(settings: dict[str, Any]) -> Units:
    return Units(*[settings["units"][key] for key in _UNITS])


def formula_from(
    settings: dict[str, Any],
    mean: Array,
    std: Array,
    clip: tuple[Array, Array] | None,
    mean_image: Array | None,
) -> Formula:
    own = settings["own_statistics"]
    return Formula(
        mean,
        std,
        Options(**settings["form"]),
        units_from(settings),
        n_channels=settings["n_channels"],
        clip=clip,
        mean_image=mean_image,
        crop=settings["crop"],
        per_image=None if own is None else PerImageMethod(*[own[key] for key in _OWN_STATISTICS]),
        scale=settings["scale"],
        mirror=settings["mirror"],
        expected=Expected(
            settings["brightest"], settings.get("is_certain", False), settings["has_max_value"]
        ),
        order_unknown=settings["order_unknown"],
        owner=settings["owner"],
    )

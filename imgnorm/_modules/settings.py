"""All of a ``Formula`` but its arrays, as the plain values that a saved module holds."""

from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.arrays import Array
from imgnorm._core.formula import Formula, Options, OwnStatistics
from imgnorm._core.jitter import Jitter
from imgnorm._core.units import Units

# The saved keys of each value, in the order of its fields.
_OPTIONS = ("layout", "output_layout", "dtype", "nodata", "fill_value", "key")
_UNITS = ("max_value", "model_max_value", "model_order", "input_order")
_OWN_STATISTICS = ("method", "percentiles", "per_channel", "clip")


def settings_of(formula: Formula) -> dict[str, Any]:
    own = formula.own_statistics
    return {
        "form": dict(zip(_OPTIONS, formula.options, strict=True)),
        "units": dict(zip(_UNITS, formula.units, strict=True)),
        "n_channels": formula.n_channels,
        "crop": formula.crop,
        "own_statistics": own and dict(zip(_OWN_STATISTICS, own, strict=True)),
        "scale": formula.scale,
        "mirror": formula.mirror,
        "brightest": formula.brightest,
        "has_max_value": formula.has_max_value,
        "order_unknown": formula.order_unknown,
        "owner": formula.owner,
    }


def check_settings(content: dict[str, Any]) -> None:
    """Check what a checkpoint says of a module, and give its lists back their tuples."""
    settings, jitter, seed = content["settings"], content["jitter"], content["seed"]
    options = Options.checked(*[settings["form"][key] for key in _OPTIONS])
    settings["form"]["key"] = options.key
    formula = formula_from(settings, None, None, None, None)
    parameters.check_max_value(formula.units.max_value)
    parameters.check_positive("model_max_value", formula.units.model_max_value)
    parameters.check_orders(formula.units.model_order, formula.units.input_order)
    parameters.check_positive("scale", formula.scale)
    if own := settings["own_statistics"]:
        parameters.check_choice("method", own["method"], ("z", "minmax"))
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
        Options(*[settings["form"][key] for key in _OPTIONS]),
        units_from(settings),
        n_channels=settings["n_channels"],
        clip=clip,
        mean_image=mean_image,
        crop=settings["crop"],
        own_statistics=None
        if own is None
        else OwnStatistics(*[own[key] for key in _OWN_STATISTICS]),
        scale=settings["scale"],
        mirror=settings["mirror"],
        brightest=settings["brightest"],
        has_max_value=settings["has_max_value"],
        order_unknown=settings["order_unknown"],
        owner=settings["owner"],
    )

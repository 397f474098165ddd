"""A normaliser's constants for other libraries, and its results for the screen."""

from dataclasses import replace
from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.arrays import IMAGE_TYPES, to_numpy
from imgnorm._core.formula import Formula
from imgnorm._core.layout import axes_of, canonical_axes, rearrange
from imgnorm._core.padded import Padded
from imgnorm._core.statistics import Statistics
from imgnorm._core.typing import Images
from imgnorm._core.units import Units
from imgnorm._engine.transform import Plan
from imgnorm._sources import open_source

Constants = tuple[tuple[float, ...], tuple[float, ...]]


def mean_std(formula: Formula, max_value: object) -> Constants:
    """Return a mean and a std that do what the formula does, to RGB in 0..``max_value``.

    For a ``max_value`` of None they are in the formula's own units and channel order.
    """
    _check_is_mean_and_std(formula)
    factor = 1.0
    if max_value is not None:
        factor = _factor_to_max_value(formula, parameters.check_positive("max_value", max_value))
    channels = np.ones(formula.n_channels or 1)
    mean = formula.mean * channels * factor
    std = formula.std * channels * factor / formula.scale
    return tuple(mean.tolist()), tuple(std.tolist())


def _check_is_mean_and_std(formula: Formula) -> None:
    """Refuse a formula that does more than subtract a mean and divide by a std."""
    obstacles = {
        "uses each image's own statistics": formula.per_image is not None,
        "has a mean for each pixel": formula.mean_image is not None,
        "applies a curve": formula.stretch is not None or formula.quantiles is not None,
        "mixes the channels": formula.matrix is not None,
        "clips": formula.clip is not None,
        "mirrors": formula.mirror,
        f"rounds to {formula.options.dtype}": formula.options.dtype in IMAGE_TYPES,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(
                f"This {formula.owner} {obstacle}, which a mean and a std cannot do. "
                "Use to_torch() in place of the other library's normalising."
            )


def _factor_to_max_value(formula: Formula, max_value: float) -> float:
    """Return what the formula's constants must be multiplied by, for RGB in 0..``max_value``."""
    order = _model_order(formula)
    if not order.startswith("RGB"):
        raise ValueError(
            f"This {formula.owner} gives {order}, and a mean and a std cannot "
            "reorder RGB. mean_std(None) gives the constants in that order and its own units."
        )
    full_brightness = formula.expected.full_brightness
    if full_brightness is None:
        message = (
            f"This {formula.owner} does not know what full brightness is. mean_std(None) gives "
            "the constants in its own units."
        )
        if formula.expected.has_max_value:
            message += (
                " Or make it with a max_value, and for given constants a model_max_value too."
            )
        raise ValueError(message)
    return max_value / full_brightness


def to_display(plan: Plan, statistics: Statistics, Y: Images) -> Any:
    """Undo the normalising of Y, and return it as uint8 RGB with its channels last."""
    black, white = _display_range(plan.formula, statistics)
    inverse = Plan(_for_display(plan.formula), plan.backend, inverse=True, inverse_type="float32")
    restored = open_source(Y, inverse.source_layout, key=inverse.key).apply(inverse)
    return _as_bytes(restored, plan.formula.options.layout, black, white)


def _display_range(formula: Formula, statistics: Statistics) -> tuple[float, float]:
    """Return the values, in the model's units, that are shown as black and as white."""
    expected = formula.expected
    if expected.full_brightness is not None:
        return 0.0, expected.full_brightness
    if statistics.n_channels:
        fitted = statistics.input_moments
        return fitted.minimum.min(), fitted.maximum.max()
    if expected.full_scale is not None:
        return 0.0, expected.full_scale  # a guess does no harm on a screen
    message = (
        f"This {formula.owner} does not know what full brightness is. Scale "
        "inverse_transform(Y) yourself."
    )
    if expected.has_max_value:
        message += " Or make it with a max_value and a model_max_value."
    raise ValueError(message)


def _for_display(formula: Formula) -> Formula:
    """Return a formula whose inverse stays in the model's units, gives RGB and keeps NaN."""
    model_order = _model_order(formula)
    screen_order = "RGBA"[: len(model_order)]
    is_colour = set(screen_order) == set(model_order)
    units = Units(model_order=model_order, input_order=screen_order if is_colour else None)
    return replace(formula, units=units, options=formula.options._replace(nodata=None))


def _as_bytes(images: Any, layout: str, black: float, white: float) -> Any:
    """Scale images, or each in a list or a dict, to uint8 with their channels last."""
    if images is None:
        return None
    if isinstance(images, list):
        return [_as_bytes(each, layout, black, white) for each in images]
    if isinstance(images, dict):
        return {key: _as_bytes(each, layout, black, white) for key, each in images.items()}
    if isinstance(images, Padded):
        images = images.images

    x = to_numpy(images)
    axes = axes_of(x.shape, layout, table=False, single=True)
    other_axes = [letter for letter in canonical_axes(layout) if letter in axes and letter != "C"]
    x = rearrange(x, axes, "".join(other_axes) + "C")
    if x.shape[-1] not in (1, 3, 4):
        raise ValueError(
            f"A screen shows 1, 3 or 4 channels, but these images have {x.shape[-1]}. "
            "Pick some from inverse_transform(Y)."
        )
    span = white - black or 1  # constant data is shown as black
    levels = np.nan_to_num((x - black) * (255 / span)).clip(0, 255)
    return np.ascontiguousarray(np.rint(levels), np.uint8)


def _model_order(formula: Formula) -> str:
    """Return the order of the channels that the formula gives. Unless it says, that is RGB."""
    return formula.units.model_order or formula.units.input_order or "RGB"

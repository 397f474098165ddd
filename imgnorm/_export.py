"""A normaliser's constants for other libraries, and its results for the screen."""

from dataclasses import replace
from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.arrays import IMAGE_TYPES, is_tensor, to_numpy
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
    obstacles = {
        "uses each image's own statistics": formula.per_image is not None,
        "has a mean for each pixel": formula.mean_image is not None,
        "applies a curve": formula.stretch is not None or formula.quantiles is not None,
        "mixes the channels": formula.matrix is not None,
        "clips": formula.clip is not None,
        "mirrors": formula.mirror,
        f"rounds to {formula.options.dtype}": formula.options.dtype in IMAGE_TYPES,
    }
    if found := [what for what, applies in obstacles.items() if applies]:
        raise ValueError(
            f"This {formula.owner} {found[0]}, which a mean and a std cannot do. "
            "Use to_torch() in place of the other library's normalising."
        )
    factor = 1.0
    if max_value is not None:
        wanted = parameters.check_positive("max_value", max_value)
        if not _model_order(formula).startswith("RGB"):
            raise ValueError(
                f"This {formula.owner} gives {_model_order(formula)}, and a mean and a std cannot "
                "reorder RGB. mean_std(None) gives the constants in that order and its own units."
            )
        full = formula.expected.full_brightness
        if full is None:
            other = " Or make it with a max_value, and for given constants a model_max_value too."
            raise ValueError(
                f"This {formula.owner} does not know what full brightness is. mean_std(None) gives "
                f"the constants in its own units.{other if formula.expected.has_max_value else ''}"
            )
        factor = wanted / full
    channels = np.ones(formula.n_channels or 1)
    mean, std = formula.mean * channels * factor, formula.std * channels * factor / formula.scale
    return tuple(mean.tolist()), tuple(std.tolist())


def to_display(plan: Plan, statistics: Statistics, Y: Images) -> Any:
    formula = plan.formula
    low = 0.0
    high = formula.expected.full_brightness
    if high is None and not statistics.n_channels:
        high = formula.expected.full_scale  # a guess does no harm on a screen
    if high is None and statistics.n_channels:
        low, high = statistics.input_moments.minimum.min(), statistics.input_moments.maximum.max()
    if high is None:
        other = " Or make it with a max_value and a model_max_value."
        raise ValueError(
            f"This {formula.owner} does not know what full brightness is. Scale "
            f"inverse_transform(Y) yourself.{other if formula.expected.has_max_value else ''}"
        )
    order = _model_order(formula)
    shown = "RGBA"[: len(order)]
    units = Units(model_order=order, input_order=shown if set(shown) == set(order) else None)
    options = formula.options._replace(nodata=None)
    formula = replace(formula, units=units, options=options)
    inverse = Plan(formula, plan.backend, inverse=True, inverse_type="float32")
    layout = options.layout

    def as_bytes(x: object) -> Any:
        if x is None or isinstance(x, list):
            return x and [as_bytes(each) for each in x]
        if isinstance(x, dict):
            return {key: as_bytes(each) for key, each in x.items()}
        x = x.images if isinstance(x, Padded) else x
        x = to_numpy(x) if is_tensor(x) else np.asarray(x)
        axes = axes_of(x.shape, layout, False, True)
        last = "".join(a for a in canonical_axes(layout) if a in axes and a != "C") + "C"
        x = rearrange(x, axes, last)
        if x.shape[-1] not in (1, 3, 4):
            raise ValueError(
                f"A screen shows 1, 3 or 4 channels, but these images have {x.shape[-1]}. "
                "Pick some from inverse_transform(Y)."
            )
        levels = np.nan_to_num((x - low) * (255 / (high - low or 1))).clip(0, 255)
        return np.ascontiguousarray(np.rint(levels), np.uint8)

    return as_bytes(open_source(Y, inverse.source_layout, key=inverse.key).apply(inverse))


def _model_order(formula: Formula) -> str:
    return formula.units.model_order or formula.units.input_order or "RGB"

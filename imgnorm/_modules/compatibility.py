"""The checks of a checkpoint: that its arrays are sound, and that it suits the module."""

from collections.abc import Mapping

import numpy as np
import torch

from imgnorm._core import parameters
from imgnorm._core.arrays import IMAGE_TYPES, to_numpy
from imgnorm._core.ranges import OVERSHOOT
from imgnorm._core.stretch import stretch_to_plain
from imgnorm._modules.settings import Settings

Arrays = Mapping[str, torch.Tensor]

# Averaging checkpoints may round a share of 1 up by this much.
_SHARE_ROUNDING = 1e-6


def check_statistics(arrays: Arrays) -> int | None:
    """Check a ``Normalize``'s buffers. Return their number of channels, or None if any will do."""
    lacks_partner = any(
        (first in arrays) != (second in arrays)
        for first, second in [("low", "high"), ("levels", "shares")]
    )
    if lacks_partner or "mean" not in arrays or "std" not in arrays:
        raise ValueError(f"This state_dict has only the normaliser's {[*arrays]}. Save it again.")
    mean = parameters.check_per_channel("mean", arrays["mean"])
    std = parameters.check_per_channel("std", arrays["std"], positive=True)
    channel_counts = {parameters.check_same_channels(mean, std)}

    if "low" in arrays:
        low = to_numpy(arrays["low"])
        high = to_numpy(arrays["high"])
        if low.ndim > 1 or low.shape != high.shape or not (low <= high).all():
            raise ValueError(f"low must not be above high; got {low} and {high}. Save it again.")
        channel_counts.update(low.shape)
    if "mean_image" in arrays:
        image = to_numpy(arrays["mean_image"])
        if image.ndim == 0 or np.isinf(image).any():
            raise ValueError("mean_image must be an image without infinity. Save it again.")
        channel_counts.add(len(image))
    if "matrix" in arrays:
        if mean.ndim == 0 or arrays["matrix"].shape != (len(mean), len(mean)):
            raise ValueError("matrix must have a row and a column for each mean. Save it again.")
        _check_matrix(arrays["matrix"])
    if "levels" in arrays:
        if arrays["levels"].ndim != 2:
            raise ValueError("levels must have a row for each channel. Save it again.")
        _check_quantiles(arrays["levels"], arrays["shares"])
        channel_counts.add(len(arrays["levels"]))

    channel_counts.discard(None)
    if len(channel_counts) > 1:
        raise ValueError("The buffers of this state_dict differ in their channels. Save it again.")
    return next(iter(channel_counts), None)


def check_constants(own: Arrays, arrays: Arrays) -> None:
    """Check that a checkpoint's buffers can take the place of a plain module's own."""
    here = _shapes_that_must_agree(own)
    there = _shapes_that_must_agree(arrays)
    if here != there:
        raise ValueError(
            f"The checkpoint's buffers have the shapes {there}, but this module's have {here}. "
            "Make it from a normaliser that has the checkpoint's parameters, channels and groups."
        )
    if "bias" in arrays and arrays["bias"].shape != arrays["centre"].shape:
        raise ValueError("bias must have the shape of centre. Save it again.")
    if any(array.is_meta for array in arrays.values()):
        return
    if "matrix" in arrays:
        _check_matrix(arrays["matrix"])
    if "levels" in arrays:
        _check_quantiles(arrays["levels"], arrays["shares"])


def _shapes_that_must_agree(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a plain module's buffers, without what depends on the fitted data.

    That is whether there is a bias, and the number of points in a table of quantiles.
    """
    shapes = {}
    for name, array in arrays.items():
        if name in ("levels", "shares"):
            shapes[name] = tuple(array.shape[:-1])
        elif name != "bias":
            shapes[name] = tuple(array.shape)
    return shapes


def _check_matrix(matrix: torch.Tensor) -> None:
    """Check a whitening matrix, or a stack with one for each group."""
    values = to_numpy(matrix)
    # The sign is 0 only for a matrix that has no inverse, however small its entries are.
    if not np.isfinite(values).all() or (np.linalg.slogdet(values)[0] == 0).any():
        raise ValueError("matrix must be finite, and have an inverse. Save it again.")


def _check_quantiles(levels: torch.Tensor, shares: torch.Tensor) -> None:
    """Check the two arrays of a ``QuantileTable``, whose points lie along the last axis."""
    if levels.shape != shares.shape or levels.shape[-1] < 2:
        raise ValueError(
            "levels and shares must have one shape, with at least two points. Save it again."
        )
    for name, table in [("levels", to_numpy(levels)), ("shares", to_numpy(shares))]:
        if not np.isfinite(table).all() or (np.diff(table) < 0).any():
            raise ValueError(f"{name} must be finite, and in ascending order. Save it again.")
    if shares.min() < 0 or shares.max() > 1 + _SHARE_ROUNDING:
        raise ValueError("shares must be from 0 to 1. Save it again.")


def check_fits_module(ours: Settings, theirs: Settings, arrays: Arrays) -> None:
    """Check that a ``Normalize`` can take a checkpoint's statistics and keep its own settings."""
    if theirs.owner is None:
        raise ValueError("This state_dict is of a blank Normalize. Save one that has loaded.")
    _check_same(
        _meaning(ours) | {"the list of buffers": list(ours.buffers)},
        _meaning(theirs) | {"the list of buffers": list(theirs.buffers)},
        cure="Load it into a module with its settings, or into a blank Normalize().",
    )
    _check_swap_is_kept(ours, theirs)
    _check_max_value(ours, theirs, arrays)


def check_fits_plain_module(ours: Settings, theirs: Settings) -> None:
    """Check that a plain module can take a checkpoint's constants, as far as the settings show."""
    if ours.groups is not None and theirs.groups is not None:
        _check_same_groups(ours, theirs)
    if ours.owner is None or theirs.owner is None:  # Release 0.3 saved no settings.
        return
    _check_same(
        _meaning(ours) | _folded_into_constants(ours),
        _meaning(theirs) | _folded_into_constants(theirs),
        cure="Make the plain module from a normaliser that has the checkpoint's parameters.",
    )
    _check_swap_is_kept(ours, theirs)


def _meaning(settings: Settings) -> dict[str, object]:
    """Return the settings that say what the statistics mean, by the names that messages use."""
    units = settings.units
    model_order = units.model_order or units.input_order or "RGB"
    per_image = None
    if settings.per_image is not None:
        per_image = settings.per_image._asdict()
    stretch = settings.stretch
    if isinstance(stretch, tuple) and len(set(stretch)) == 1:  # The same for every channel.
        stretch = stretch[0]
    return {
        "model_order": model_order.removesuffix("A"),
        "model_max_value": units.model_max_value,
        "stretch": stretch_to_plain(stretch),
        "the per-image method": per_image,
        "the output distribution or matching method": settings.quantile_method,
        "scale": settings.scale,
        "mirror": settings.mirror,
    }


def _folded_into_constants(settings: Settings) -> dict[str, object]:
    """Return the further settings that the values or shapes of a plain module's buffers follow."""
    dtype = settings.options.dtype
    return {
        "max_value": settings.units.max_value,
        "layout": settings.options.layout.replace("N", ""),
        "the integer dtype": dtype if dtype in IMAGE_TYPES else None,
    }


def _check_same(here: dict[str, object], there: dict[str, object], cure: str) -> None:
    """Raise an error that lists each setting in which the module and the checkpoint differ."""
    differences = [
        f"{name} is {there[name]!r:.200} in the checkpoint and {here[name]!r:.200} in the module"
        for name in here
        if here[name] != there[name]
    ]
    if differences:
        raise ValueError(
            f"The checkpoint's statistics mean something else: {'; '.join(differences)}. {cure}"
        )


def _check_same_groups(ours: Settings, theirs: Settings) -> None:
    """Check that each position stands for the same group in the module and in the checkpoint."""
    if ours.groups == theirs.groups:
        return
    here = list(ours.groups or ())
    there = list(theirs.groups or ())
    raise ValueError(
        f"The checkpoint has the groups {there!r:.200}, but this module has {here!r:.200}. Make "
        "the module from a GroupedNormalizer that has the checkpoint's groups."
    )


def _check_swap_is_kept(ours: Settings, theirs: Settings) -> None:
    """Refuse a checkpoint that swaps channels, if the module does not say its input's order."""
    model_order = theirs.units.model_order
    input_order = theirs.units.input_order
    swaps = model_order is not None and input_order not in (None, model_order)
    if swaps and ours.units.input_order is None:
        raise ValueError(
            f"The checkpoint's normaliser takes {input_order} input, but this module was "
            f"given no input_order. Pass input_order={input_order!r}, or "
            f"input_order={model_order!r} if the input no longer needs the swap."
        )


def _check_max_value(ours: Settings, theirs: Settings, arrays: Arrays) -> None:
    """Refuse statistics of raw pixels for a module whose ``max_value`` would scale its input."""
    units = ours.units
    if units.max_value is None or theirs.units.max_value is not None:
        return
    peak = theirs.expected.full_scale
    if peak is None and theirs.stretch is not None:
        peak = np.inf  # A stretch makes the statistics of any range small.
    if peak is None:
        known = [arrays[name] for name in ("mean", "std") if not arrays[name].is_meta]
        peak = max([abs(to_numpy(array)).max() for array in known], default=0)
    if peak > OVERSHOOT * units.model_max_value:
        raise ValueError(
            "The checkpoint's statistics were learned without a max_value, and are not known to be "
            f"in 0..{units.model_max_value:g}, where max_value={units.max_value!r} would put the "
            "input. Load it into a module without max_value, or into a blank Normalize()."
        )

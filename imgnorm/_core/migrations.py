"""Bringing what earlier releases saved up to the present format, as it is loaded.

Nothing else needs to know an old format. Release 0.1 wrote version 1, release 0.2 version 2, and
release 0.3 version 3. tests/fixtures keeps files of each.
"""

from collections.abc import Callable, Mapping

import numpy as np

from imgnorm._core.arrays import Array, to_numpy
from imgnorm._core.histogram import FRACTION_BITS, Counts
from imgnorm._core.options import Options
from imgnorm._core.ranges import MIN_PICTURE_PEAK, OVERSHOOT, WIDE, Expected, is_whole
from imgnorm._core.serialization import (
    Plain,
    read_count,
    read_keys_and_weights,
    read_scale,
    require,
    table_to_plain,
)
from imgnorm._core.units import Units

_FLOAT32_FRACTION_BITS = 23
_LARGEST_INT32 = 2**31 - 1
# A float32 has 2**32 values, and a table has room for 2**16 keys.
_MAX_FLOAT32_SHIFT = 16

# Before version 4, the JSON in a checkpoint's settings was followed by this many numbers.
N_NUMBERS_AFTER_SETTINGS = 1
# float32 rounds 255 times a value in 0..1 by less than this.
_BYTE_ROUNDING = 1e-4


# Normalisers, from JSON and from pickles


def upgrade_channel_labels(state: Plain, get_units: Callable[[], Units]) -> Plain:
    """Return a normaliser's attributes, with its channels' labels in the model's order.

    Version 2 kept the labels in the input's order, and had no names of dimensions beside them.
    """
    if "_channel_labels" not in state or "_dimensions" in state:
        return state
    labels = state["_channel_labels"]
    order = get_units().channel_order(len(labels))
    if order is not None:
        labels = [labels[channel] for channel in order]
    return state | {"_channel_labels": labels, "_dimensions": {}}


def upgrade_pickled_learner(state: Plain, get_meaning: Callable[[], Plain]) -> Plain:
    """Return the unpickled attributes of a fitted normaliser in the present format.

    Versions 1 and 2 did not record which parameters the statistics were learned with, so those
    are the ones that it has now. They also named RGB as an order, which now goes without saying.
    """
    if "_learned_with" in state:
        return state
    statistics = state["_statistics"]
    if statistics.recipe["order"] in ("RGB", "RGBA"):
        statistics = statistics._replace(recipe={**statistics.recipe, "order": None})
    return state | {"_statistics": statistics, "_learned_with": get_meaning()}


def upgrade_statistics(plain: Plain) -> Plain:
    """Return saved statistics in the present format.

    What is damaged stays as it is, for ``statistics_from_plain`` to report.
    """
    plain = {"scales": [], "input_type": None} | plain  # These are new in versions 3 and 4.
    try:
        histogram = plain["statistics"]["histogram"]
        tables = list(histogram["channels"])
    except (KeyError, TypeError):
        return plain
    histogram = histogram | {"channels": [_upgrade_table(table) for table in tables]}
    return plain | {"statistics": plain["statistics"] | {"histogram": histogram}}


def _upgrade_table(table: object) -> object:
    """Return a histogram's saved table with keys that are made of a float64's bits.

    Versions 1 and 2 made them of a float32's bits. Their tables have no ``padding``.
    """
    if not isinstance(table, dict) or "padding" in table:
        return table
    if "key_steps" in table:
        table = {"first_key": -(2**31)} | table  # The steps started from the lowest int32.
    keys, weights = read_keys_and_weights(table, _LARGEST_INT32)
    shift = read_count("shift", table["shift"])
    require(shift <= _MAX_FLOAT32_SHIFT, "a shift is less than a key's length")

    # Take the middle of each bin. The keys of negative values had their other bits flipped.
    middles = ((keys << shift) + ((1 << shift) >> 1)).astype(np.int32)
    bits = np.where(middles < 0, middles ^ np.int32(_LARGEST_INT32), middles)
    counts = Counts.of_values(bits.view(np.float32), weights)
    if shift:  # The bins stay as wide as they were.
        shift += FRACTION_BITS - _FLOAT32_FRACTION_BITS
    return table_to_plain(Counts.of_sorted_keys(counts.keys >> shift, counts.weights, shift))


# Modules, from checkpoints and from pickles


def upgrade_checkpoint(
    content: Plain, version: int, last_number: float, arrays: Mapping[str, Array]
) -> Plain:
    """Return the description of a module, from the JSON in a checkpoint of version 2 or 3.

    The number after the JSON was the brightest fitted pixel in version 2. In version 3 it was the
    top of the expected range, and negative if that was only likely.
    """
    settings = content["settings"]
    if settings is None:  # a blank module
        return _empty_description(content["buffers"])
    if version == 2:
        full_scale, is_certain = _range_from_peak(last_number, settings, arrays)
    else:
        full_scale = read_scale(abs(last_number), settings["units"]["model_max_value"])
        is_certain = full_scale is not None and last_number > 0
    return _description(
        settings | {"expected": (full_scale, is_certain)},
        content["jitter"],
        content["seed"],
        content["buffers"],
    )


def upgrade_pickled_module(state: Plain, float_type: object) -> Plain:
    """Return the attributes of a module that was pickled before version 4.

    ``float_type`` is torch's float32, which integers always became in versions 1 and 2.
    """
    if "_settings" not in state:
        return _upgrade_pickled_plain_module(state)

    state = dict(state)
    state.setdefault("_float_type", float_type)
    settings = dict(state["_settings"])
    arrays = {name: array for name, array in state["_buffers"].items() if array is not None}
    if "brightest" in settings:  # as in versions 1 and 2
        settings["expected"] = _range_from_peak(settings["brightest"] or 0, settings, arrays)
    state["_settings"] = _description(settings, state.pop("_jitter"), state.pop("_seed", None), [])

    blank_options = state.pop("_blank", None)
    if blank_options == {"key": None}:  # Version 2 listed the default too.
        blank_options = {}
    state["_blank_options"] = blank_options
    return state | {"matrix": None, "levels": None, "shares": None}


def _upgrade_pickled_plain_module(state: Plain) -> Plain:
    """Add what a plain module of version 3 lacks: it had no settings, curves or matrix."""
    state = state | dict.fromkeys(["divisor", "matrix", "levels", "shares", "_stretches"])
    del state["_places"]
    state["_is_normal"] = False
    state["_drops_channels"] = False
    state["_settings"] = _empty_description([])
    return state


def _empty_description(buffers: list[str]) -> Plain:
    """Return the description of a module whose class and parameters are not known."""
    settings = {
        "owner": None,
        "form": {},
        "units": Units()._asdict(),
        "n_channels": None,
        "own_statistics": None,
        "crop": False,
        "scale": 1.0,
        "mirror": False,
        "order_unknown": False,
        "expected": (None, False),
        "has_max_value": True,
    }
    return _description(settings, None, None, buffers)


def _description(
    settings: Plain, jitter: Plain | None, seed: int | None, buffers: list[str]
) -> Plain:
    """Translate a module's settings from the names that they had before version 4."""
    # Versions 1 and 2 had fewer options.
    params = Options()._asdict() | settings["form"] | settings["units"]
    params["stretch"] = None
    for name in ("crop", "scale", "mirror"):
        params[name] = settings[name]
    if settings["own_statistics"] is not None:
        params |= settings["own_statistics"]
        # They were all the low percentiles and then all the high ones, and not pairs.
        params["percentiles"] = np.transpose(params["percentiles"]).tolist()
    if jitter is not None:
        params |= jitter
        params["random_state"] = seed

    full_scale, is_certain = settings["expected"]
    brightness = _implied_full_brightness(settings)
    expected = Expected(full_scale, is_certain, brightness, settings["has_max_value"])
    return {
        "class": settings["owner"],
        "params": params,
        "fitted": {"n_features_in_": settings["n_channels"]},
        "internal": {
            "buffers": buffers,
            "order_unknown": settings["order_unknown"],
            "expected": expected._asdict(),
        },
    }


def _implied_full_brightness(settings: Plain) -> float | None:
    """Return full brightness where old settings, which did not record it, leave no doubt."""
    units = Units(**settings["units"])
    if units.max_value is not None or units.model_max_value != 1:
        return units.model_max_value
    full_scale, is_certain = settings["expected"]
    # A range of 0..255 was known only from fitted pixels. From given constants it was a guess.
    was_fitted = settings["owner"] not in ("FixedNormalizer", "Normalize")
    if full_scale == 1 or (full_scale == 255 and is_certain and was_fitted):
        return full_scale
    return None


def _range_from_peak(
    peak: float, settings: Plain, arrays: Mapping[str, Array]
) -> tuple[float | None, bool]:
    """Return the top of the input's range, and whether that is certain, from the brightest pixel.

    Versions 1 and 2 recorded that pixel, or 0 if there was no fit, and nothing about its type.
    """
    units = Units(**settings["units"])
    if units.model_max_value != 1:
        return units.model_max_value, True
    if units.max_value is not None and peak <= 2:  # The input was divided into about 0..1.
        # A fit under "auto" may have been on uint16 that uses only some of its bits.
        may_lack_bits = settings["owner"] == "ZNormalizer" and units.max_value == "auto"
        return 1.0, not may_lack_bits
    if not peak:
        return None, False
    if MIN_PICTURE_PEAK <= peak <= OVERSHOOT:
        return 1.0, is_whole(np.array(255 * peak), _BYTE_ROUNDING)

    means = [arrays[name] for name in ("mean", "mean_image") if name in arrays]
    mean = sum(to_numpy(array).mean() for array in means if not array.is_meta)
    # A peak in the lower half of 0..255, above a dark mean, may be one hot pixel in 0..1.
    if peak <= 256 * OVERSHOOT and (mean >= WIDE / 2 or peak >= 128):
        return 255.0, peak in range(250, 256)  # Photographs have highlights just under the top.
    if mean > 2 * 255:
        return 65535.0, False
    return None, False

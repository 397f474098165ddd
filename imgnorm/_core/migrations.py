"""Bringing what earlier releases saved up to the present format, as it is loaded.

Nothing else needs to know an old format. Release 0.1 wrote version 1, release 0.2 version 2, and
release 0.3 version 3. tests/fixtures keeps files of each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from imgnorm._core.histogram import FRACTION_BITS, Counts
from imgnorm._core.serialization import (
    read_count,
    read_keys_and_weights,
    require,
    table_to_plain,
)
from imgnorm._core.units import Units

Plain = dict[str, Any]

_FLOAT32_FRACTION_BITS = 23
_LARGEST_INT32 = 2**31 - 1
# A float32 has 2**32 values, and a table has room for 2**16 keys.
_MAX_FLOAT32_SHIFT = 16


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

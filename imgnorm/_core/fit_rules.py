"""The rules that notice when ``fit`` is given data whose units differ, or are not as described.

Bit depths and declared scales are facts, and are compared as the data arrives. Values are judged
once, at the end of a call, by their ``Census``. Each rule returns a message for ``report``, or
None. ``mismatch.py`` explains proofs and suspicions.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from imgnorm._core.census import Category, Census, Tally
from imgnorm._core.messages import Cure, Message, distinct_names
from imgnorm._core.mismatch import APPLY_THE_SCALES, unmarked_nodata
from imgnorm._core.moments import NOISE, Moments
from imgnorm._core.ranges import (
    DEEPER,
    FAR_BEYOND,
    MIN_IMAGES_FOR_PROOF,
    MIN_VALUES,
    OVERSHOOT,
    UNDERSHOOT,
    WIDE,
    fills_range,
    has_integers,
    top_of_depth,
)
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Units

# Two ranges differ 255-fold or more, and exposure makes up little of that. So images in different
# ranges differ by at least the first ratio. Frames of radar differ a hundredfold by themselves, so
# where there is little other evidence it takes the second.
_MIN_RATIO = 32
_MIN_RATIO_ALONE = 128
# Images that are fewer than one in this many are exceptions, and not a population of their own.
_RARE = 8
# Some highlight in a set of pictures in 0..255 reaches this.
_MIN_PEAK_OF_BYTES = 0.9 * 255
# A spread may be wrong by this share of itself, where percentiles come from a coarse histogram.
_MAX_SPREAD_ERROR = 0.01

_AUTO_CURE = Message(", or ", Cure("max_value", "auto"), " to bring each to 0..1.")


class Totals(NamedTuple):
    """What one call has seen, as the rules see it."""

    new: Census  # of this call's data
    earlier: Census  # of what had been fitted before it
    combined: Census
    units: Units
    has_max_value: bool  # whether messages can offer that parameter as a cure

    @property
    def follows_bright_data(self) -> bool:
        """Whether the earlier data was plainly in a wide range, so that darkness says nothing."""
        return any(tally.peak > OVERSHOOT for tally in self.earlier.tallies.values())

    @property
    def given_top(self) -> float | None:
        """The top of the range that ``max_value`` says the census is in."""
        max_value = self.units.max_value
        return 1.0 if isinstance(max_value, str) else max_value


def _holds_a_nodata_marker(totals: Totals) -> Message | None:
    # Detects: -9999, -32768, -3.4e38 and the like, where ``nodata`` does not name them.
    # Proof: the extreme of real measurements is not exactly one of these.
    # Misses: markers that are ordinary values, such as 0 and 65535.
    farthest = max(totals.new.tallies.values(), key=lambda tally: max(-tally.low, tally.peak))
    low = min(tally.low for tally in totals.new.tallies.values())
    peak = max(tally.peak for tally in totals.combined.tallies.values())
    if totals.units.max_value == "auto" and farthest is totals.new.get(Category.INTEGERS):
        low = round(255 * low)  # "auto" has divided int32 and int64, its only signed types
    return unmarked_nodata(low, peak, farthest.name)


def _is_darker_than_max_value(totals: Totals) -> Message | None:
    # Detects: pictures in 0..1 under a max_value such as 255.
    # Suspicion: a night frame looks the same, so any brighter image clears all the data.
    # Misses: data that is partly in 0..1, which the rules for mixed ranges see to.
    top = totals.given_top
    dim = totals.combined.get(Category.DIM)
    if top is None or top < WIDE or dim is None:
        return None
    if any(tally.peak > OVERSHOOT for tally in totals.combined.tallies.values()):
        return None
    # Another max_value is for measurements, which may well be this small.
    if top == top_of_depth(top) or dim.were_bytes or fills_range(1, [dim.peak], dim.mean):
        return _max_value_message(totals, dim, found=1)
    return None


def _is_brighter_than_max_value(totals: Totals) -> Message | None:
    # Detects: floats in 0..255 that max_value takes to be in 0..1, and integers of more bits.
    # Proof: measurements do not end at 255 by chance, and hot pixels hardly move a mean.
    # Misses: pictures in 0..255 that have no highlight.
    top = totals.given_top
    if top is None:
        return None
    integers = totals.new.get(Category.INTEGERS)
    if integers and totals.units.max_value != "auto" and integers.mean > DEEPER * top:
        return _max_value_message(totals, integers, top_of_depth(integers.peak))
    floats = totals.new.floats()
    if top >= WIDE or floats is None or floats.n_values < MIN_VALUES or floats.low == floats.peak:
        return None
    ends_at_255 = floats.peak == 255 or fills_range(255, [floats.peak], floats.mean)
    if ends_at_255 and floats.mean >= WIDE / 2 and floats.low >= 256 * UNDERSHOOT:
        return _max_value_message(totals, floats, found=255)
    return None


def _mixes_types_and_ranges(totals: Totals) -> Message | None:
    # Detects: integers beside floats in other units, such as bytes and 0..1, or mm and metres.
    # Proof: the type changes with the range, and a dark frame would have kept its type.
    # Misses: units that differ less than 32-fold.
    integers = totals.combined.get(Category.INTEGERS)
    floats = totals.combined.floats()
    if integers is None or floats is None:
        return None
    if floats.n_values < MIN_VALUES or floats.low == floats.peak or integers.low == integers.peak:
        return None

    is_beyond_the_type = floats.mean > OVERSHOOT * integers.capacity
    if is_beyond_the_type and floats.magnitude >= _MIN_RATIO * integers.magnitude:
        return _units_differ(integers, floats, ".")

    are_pictures = floats.category_as_floats() is Category.DIM
    may_be_dark_integers = floats.low.is_integer() and floats.peak.is_integer() and floats.low >= 0
    if may_be_dark_integers and not are_pictures:
        return None
    is_usual_for_floats = floats.peak <= OVERSHOOT or floats.low < UNDERSHOOT
    ratio = _MIN_RATIO if is_usual_for_floats else _MIN_RATIO_ALONE
    if integers.magnitude < ratio * floats.magnitude:
        return None
    # "auto" is right only if the floats are in 0..1, and the integers use their type's range.
    fills_the_type = integers.peak > integers.capacity / DEEPER
    is_in_unit_range = floats.low >= UNDERSHOOT and floats.peak <= OVERSHOOT
    auto_would_help = totals.has_max_value and is_in_unit_range and fills_the_type
    return _units_differ(floats, integers, _AUTO_CURE if auto_would_help else ".")


def _mixes_float_ranges(totals: Totals) -> Message | None:
    # Detects: floats in 0..1 beside floats in 0..255 or more, and centred floats beside 0..255.
    # Proof: a dim image is bytes over 255, or there are many dim images with a gap above them.
    # Sound data that is dark at times also has images of every brightness in between.
    # Misses: a few resized images in 0..1 among many bright ones, which look like night frames.
    census = totals.combined
    bright = census.get(Category.BRIGHT)
    if bright is None:
        return None
    # Centred images are a mistake only beside pictures in 0..255. Among measurements they are the
    # empty frames, from which a background has been subtracted.
    dim_categories = [Category.DIM]
    middle_categories = [Category.BETWEEN]
    if _MIN_PEAK_OF_BYTES <= bright.peak <= OVERSHOOT * 255:
        dim_categories.append(Category.CENTRED)
    else:
        middle_categories.append(Category.CENTRED)

    dim = census.total(*dim_categories)
    if dim is None or bright.magnitude < _MIN_RATIO * dim.magnitude:
        return None
    if dim.were_bytes:
        return _units_differ(dim, bright, ".")

    if totals.follows_bright_data:
        # Darkness alone stops no run that has started well, but a whole batch is more than that.
        is_all_dim = totals.new.n_images(Category.BRIGHT, *middle_categories) == 0
        is_proved = is_all_dim and totals.new.n_images(*dim_categories) >= MIN_IMAGES_FOR_PROOF
    elif census.n_images(*middle_categories) * _RARE > dim.n_images:
        is_proved = False
    elif dim.n_images >= MIN_IMAGES_FOR_PROOF:
        is_proved = dim.n_images * _RARE >= bright.n_images
    else:
        are_half = dim.n_images > 1 and dim.n_images >= bright.n_images
        is_proved = are_half and bright.magnitude >= _MIN_RATIO_ALONE * dim.magnitude
    return _units_differ(dim, bright, ".") if is_proved else None


Rule = Callable[[Totals], Message | None]

RULES: tuple[Rule, ...] = (
    _holds_a_nodata_marker,
    _is_darker_than_max_value,
    _is_brighter_than_max_value,
    _mixes_types_and_ranges,
    _mixes_float_ranges,
)


# For a fit that scales each image by itself, so that their ranges may differ.
RULES_FOR_ANY_RANGE = (_holds_a_nodata_marker,)


def wrong_totals(
    rules: Iterable[Rule], new: Census, earlier: Census, units: Units, has_max_value: bool
) -> Message | None:
    """Return the first finding of the rules about the data of one call, after earlier data."""
    if not new.tallies:
        return None
    tiny = new.get(Category.TINY)
    if len(new.tallies) == 1 and not earlier.tallies and units.max_value is None:
        rules = RULES_FOR_ANY_RANGE  # the others compare two categories, or one with max_value
    elif tiny is not None and len(new.tallies) == 1:  # a table, whose rows are judged together
        new = Census({tiny.category_as_floats(): tiny})
    totals = Totals(new, earlier, earlier.merge(new), units, has_max_value)
    for rule in rules:
        finding = rule(totals)
        if finding is not None:
            return finding
    return None


def needs_each_image(each: Moments, units: Units) -> bool:
    """Tell whether a rule could find more in float images, ``(N, C)``, than in their total.

    They must be all that is fitted. Images that are all bright, or all in 0..1, mix no ranges.
    """
    peaks = each.maximum.max(axis=1)
    if peaks.min() > FAR_BEYOND:
        return False
    return bool(peaks.max() > OVERSHOOT) or units.max_value not in (None, "auto")


def census_of_fitted(statistics: Statistics, units: Units) -> Census:
    """Count the images of an earlier call, of which only the pooled moments are left."""
    if not statistics.n_channels:
        return Census()
    pooled = statistics.input_moments
    if isinstance(units.max_value, int | float):  # a census is in the input's units
        pooled = pooled.divided(1 / units.max_value)

    capacity = math.inf
    if has_integers(statistics.depths):
        if units.max_value == "auto":
            capacity = 1
        elif max(pooled.maximum.tolist()) > OVERSHOOT:  # else they are floats, and black frames
            capacity = 65535 if "16-bit" in statistics.depths else 255
    if capacity == math.inf:
        return Census.of_pooled_floats(pooled, statistics.source, statistics.n_images)
    return Census.of_pooled(
        Category.INTEGERS, pooled, statistics.source, statistics.n_images, capacity
    )


def _max_value_message(totals: Totals, tally: Tally, found: int) -> Message:
    """Return the message for images in 0..``found``, where ``max_value`` says otherwise."""
    return Message(
        f"{tally.name} seems to be in 0..{found}, but max_value={totals.units.max_value!r} takes "
        f"it to be in 0..{totals.given_top:g}. Rescale it, or ",
        Cure("max_value", found),
        ".",
    )


def _units_differ(dim: Tally, bright: Tally, ending: str) -> Message:
    """Return the message for two sets of images whose ranges are too far apart."""
    if dim.name == bright.name:
        cause = (
            f"The units differ within {dim.name}: {dim.n_images} image(s) reach only "
            f"{dim.peak:.4g}, but {bright.n_images} reach {bright.peak:.4g}."
        )
    else:
        cause = (
            f"The units differ: {dim.name} reaches {dim.peak:.4g}, but {bright.name} reaches "
            f"{bright.peak:.4g}."
        )
    return Message(cause, " Convert them to one range", ending)


def different_declarations(
    earlier: Statistics, later: Statistics, units: Units, has_max_value: bool
) -> Message | None:
    """Detect a bit depth, a scale or an offset that ``later`` adds to those of ``earlier``."""
    finding = different_scales(earlier.scales, later.scales)
    if finding is not None:
        return finding

    depths = {**earlier.depths, **later.depths, **earlier.depths}  # the first name of each
    if len(depths) > max(len(earlier.depths), 1) and units.max_value != "auto":
        found = " and ".join(f"{name} is {depth}" for depth, name in depths.items())
        cause = f"Bit depths differ, and so do the units: {found}. Convert them to one type"
        return Message(cause, _AUTO_CURE if has_max_value else ".")
    return None


def different_scales(earlier: Mapping[str, str], later: Mapping[str, str]) -> Message | None:
    """Detect a scale or an offset that ``later`` adds. Each maps scales to their first files."""
    scales = {**later, **earlier}
    if len(scales) <= max(len(earlier), 1):
        return None
    first, second = distinct_names(*list(scales.values())[:2])
    cause = f"The units differ: {first} and {second} declare different scales or offsets. "
    return Message(cause, "To apply those, ", APPLY_THE_SCALES)


def tied_percentiles(statistics: Statistics, low: np.ndarray, high: np.ndarray) -> Message | None:
    """Detect two percentiles that cannot be told apart, although the pixels vary."""
    if statistics.histogram is None:
        return None
    varies = statistics.pixels.maximum - statistics.pixels.minimum > NOISE * abs(high)
    are_tied = high - low <= 2 * statistics.histogram.bin_widths(high)
    channels = np.flatnonzero(varies & are_tied).tolist()
    if not channels:
        return None
    return Message(
        f"Channel(s) {channels} vary, but both their percentiles are about {low[channels[0]]:.7g}, "
        "so they would be left unscaled or all be clipped. Fit again with wider percentiles, or "
        "leave the background out with nodata or a mask."
    )


def coarse_quartiles(statistics: Statistics) -> Message | None:
    """Detect a histogram whose bins are too wide to resolve the middle half of its values."""
    histogram = statistics.histogram
    if histogram is None or not any(table.shift for table in histogram.channels):
        return None
    low, high = statistics.percentiles("quartiles", (25, 75))
    # Quartiles tie on a value that most pixels share, whose bin holds nothing else of note.
    spread = np.where(high > low, high - low, np.nan)
    return coarse_spread(statistics, (low + high) / 2, spread)


def coarse_spread(statistics: Statistics, centre: np.ndarray, spread: np.ndarray) -> Message | None:
    """Detect a spread that is too narrow for the histogram's bins around ``centre``.

    Bins widen once floats have too many distinct values, and the more so the more they span.
    """
    histogram = statistics.histogram
    if histogram is None:
        return None
    has_lost_bits = np.array([table.shift > 0 for table in histogram.channels])
    widths = histogram.bin_widths(abs(centre) + spread / 2)
    channels = np.flatnonzero(has_lost_bits & (widths > _MAX_SPREAD_ERROR * spread)).tolist()
    if not channels:
        return None
    first = channels[0]
    return Message(
        f"Channel(s) {channels} have a narrow spread around {centre[first]:.7g}, and also values "
        f"far from there. Their percentiles are known only to within {widths[first]:.3g}, so the "
        "spread could be wrong by over 1%. Leave the far values out with a mask, or round X so "
        "that it has at most 65,536 distinct values."
    )

"""The rules that notice when ``transform`` is given other input than it was described as.

There are two kinds of evidence. A *proof* is something that sound data cannot show, and it always
stops a call. A *suspicion* is something that a dark frame shows too. A mistake in a pipeline shows
on its first call, while a night frame may come on its millionth. So a suspicion stops a call only
until the normaliser has seen input of the same type that is plainly in range.

A rule takes a ``Case``, and returns a message or None. ``PROOFS`` and ``SUSPICIONS`` list them.
``_engine/checks.py`` runs them, and ``fit_rules.py`` has the rules for ``fit``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, Array
from imgnorm._core.formula import Formula
from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._core.ranges import (
    DEEPER,
    FAR_BEYOND,
    MIN_IMAGES_FOR_PROOF,
    MIN_PICTURE_CONTRAST,
    MIN_PICTURE_PEAK,
    OVERSHOOT,
    UNDERSHOOT,
    WIDE,
    top_of_depth,
)
from imgnorm._core.values import Values

_TWELVE_BITS = 4095
_NODATA_MARKERS = (-9999, -32767, -32768, -99999, -999999)
# Data that reaches the top quarter of int16 fills that type, so its lowest values are no markers.
_LOWEST_OF_INT16 = (-32767, -32768)
_HIGH_IN_INT16 = 2**14
# No measurement is this large, but the usual markers for floats, such as -3.4e38, are.
_HUGE = 1e30
# So many distinct levels do not all fall on a grid by chance.
_MIN_LEVELS = 8
# float32 holds a byte over 255 so closely that 255 times it is within this of the byte.
_GRID_TOLERANCE = 1e-3
# Sound input often lies on these grids: bytes over 255, readings with two decimals, and the
# binary fractions that float16, or resizing by a power of two, leaves.
_ROUND_STEPS = (1 / 255, 1 / 100, 1 / 256)
# Pictures in 0..1 have a larger mean than this, and standardised images a smaller one.
_MEAN_NEAR_ZERO = 0.02
# Input that is below 0 by this share of its range may be a result, and gets a closer look.
_NEGATIVE_SHARE = 1 / 32
# White shapes on black cover at least this share of a picture, which hot pixels do not.
_SHAPES_SHARE = 1 / 32
# Most pixels of a white shape in 0..255 stay above this when resizing blurs its edges.
_WHITE = 255 / 4
# A result in float16 undoes to within this of its pixel value.
_UNDONE_TOLERANCE = 0.1
# Off the grid of bytes, it takes this many values to tell a picture from a few dark pixels.
_MIN_PICTURE_VALUES = 128
# Where 0..255 or more is expected, a frame that reaches this is plainly not in 0..1, and is
# brighter than any torch.randn.
_MIN_ORDINARY_PEAK = WIDE / 2

APPLY_THE_SCALES = Message(
    Cure("rescale", True), ForPython(" to ImageFiles, or use xarray.decode_cf on a DataArray"), "."
)


class Case(NamedTuple):
    """One batch, as the rules see it."""

    formula: Formula
    source: str  # the batch's type
    name: str
    values: Values  # a sample of the batch at first, and all of it to confirm a finding
    undone: Values  # the input that would have given those values as its result
    whole: Values  # all of the batch

    @property
    def top(self) -> float | None:
        """The top of the expected range, in the input's units."""
        return _expected_top(self.formula, self.source)


Rule = Callable[[Case], Message | None]


def _holds_a_nodata_marker(case: Case) -> Message | None:
    # Detects: -9999, -32768, -3.4e38 and the like, where ``nodata`` does not name them.
    # Proof: the lowest value of real measurements is not one of these, several times over.
    # Misses: markers that are ordinary values, such as 0 and 65535.
    values = case.values
    is_huge = max(-values.low, values.peak) > _HUGE
    if case.formula.measures_each_image or (is_huge and case.top is not None):
        return unmarked_nodata(values.low, values.peak, case.name)
    if values.low in _NODATA_MARKERS and values.count(lambda part: part == values.low) > 1:
        return unmarked_nodata(values.low, min(values.peak, _HUGE), case.name)
    return None


def _is_normalised_already(case: Case) -> Message | None:
    # Detects: a result of this normaliser that is given to it again.
    # Proof: undoing the normaliser gives many levels that are all whole pixel values.
    # Misses: results of another normaliser, of a curve or a matrix, and of resized floats.
    if case.source in INTEGER_RANGES:
        return None
    if case.formula.measures_each_image or not case.formula.is_affine:
        return None
    top = case.top
    steps = [1.0]
    if top is not None and top < WIDE:
        steps += [top / 255, top / 65535]
    # The tolerance is wide, and twice as many levels make up for that.
    grids = [step for step in steps if case.undone.are_multiples_of(step, _UNDONE_TOLERANCE)]
    if not any(case.undone.has_levels(2 * _MIN_LEVELS, step) for step in grids):
        return None

    # Round constants, such as a std of 128, also undo input on a round grid to whole numbers.
    # Such values count only if undoing takes them from below 0 into the expected range.
    values = case.values
    if any(values.are_multiples_of(step, _GRID_TOLERANCE) for step in _ROUND_STEPS):
        if top is None or values.low >= 0:
            return None
        half_a_level = top / 510
        if case.undone.low < -half_a_level or case.undone.peak > OVERSHOOT * top:
            return None
    return Message(
        f"{case.name} is normalised already: undoing this {case.formula.owner} gives whole pixel "
        "values. Pass the original images, and normalise them once."
    )


def _is_far_too_bright(case: Case) -> Message | None:
    # Detects: 0..255 or 0..65535 where 0..1 is expected, even in only some of the images.
    # Proof: noise and resampling overshoot by far less, and hot pixels are few and alike.
    # Misses: dark frames of the wider range, which stay under FAR_BEYOND.
    top = case.top
    values = case.values
    if top is None or top >= WIDE or values.peak <= FAR_BEYOND * top:
        return None
    is_certain = case.formula.expected.is_certain
    may_be_bytes = values.peak <= 256 * OVERSHOOT
    bright = values.above(FAR_BEYOND * top)

    has_whole_levels = bright.are_multiples_of(1) and bright.has_levels(_MIN_LEVELS)
    is_white_on_black = values.peak == 255 and values.are_multiples_of(1)
    if values.low >= 0 and (has_whole_levels or is_white_on_black):
        is_proved = is_certain or values.peak <= 255
    else:
        # A resized picture is mostly bright, or has white shapes on black. Hot pixels cover less
        # than such shapes do, and most of a long tail lies near its start.
        is_mostly_bright = bright.size > values.size / 2
        has_shapes = bright.size >= values.size * _SHAPES_SHARE and bright.is_mostly_above(_WHITE)
        is_proved = is_certain and may_be_bytes and (is_mostly_bright or has_shapes)
    if not is_proved:
        return None
    found = 255 if may_be_bytes else 65535
    return _other_range(case.formula, f"{case.name} seems to be in 0..{found}", found)


def _has_more_bits(case: Case) -> Message | None:
    # Detects: 12 or 16 bits where 8 are expected.
    # Proof: most of the values are whole numbers far beyond the range, and hot pixels are few.
    # Misses: deeper data that is dark, or that was resized as floats.
    top = case.top
    values = case.values
    if top is None or top < WIDE or not case.formula.expected.is_certain:
        return None
    if values.is_mostly_above(DEEPER * top) and values.are_multiples_of(1):
        cause = f"{case.name} reaches {values.peak:g}"
        return _other_range(case.formula, cause, top_of_depth(values.peak))
    return None


def _is_bytes_over_255(case: Case) -> Message | None:
    # Detects: bytes that were divided by 255, where 0..255 or more is expected.
    # Proof: a dark frame holds whole numbers, or blends of them, and not many multiples of 1/255.
    # Misses: pictures that were resized after the division.
    values = case.values
    if not _is_in_unit_range(case) or not values.are_multiples_of(1 / 255, _GRID_TOLERANCE):
        return None
    levels = values.levels(1 / 255, enough=256)
    # Resampling with weights in fifteenths gives multiples of 17/255, which is a coarser grid.
    is_finest_grid = math.gcd(255, *map(int, levels)) == 1
    if len(levels) >= _MIN_LEVELS and is_finest_grid:
        return _seems_in_unit_range(case)
    return None


def _is_a_picture_in_unit_range(case: Case) -> Message | None:
    # Detects: pictures in 0..1 where 0..255 or more is expected, even after resizing.
    # Suspicion: a night frame that was resized as floats looks the same.
    # Misses: data without a bit depth, such as radar, whose frames are often this dim.
    values = case.values
    if not _expects_a_bit_depth(case.formula, case.source) or not _is_in_unit_range(case):
        return None
    if values.size < _MIN_PICTURE_VALUES or not _shows_a_picture(values.low, values.peak):
        return None
    if values.are_multiples_of(1):  # only 0 and 1, which is a dark frame of bytes
        return None
    return _seems_in_unit_range(case)


def _is_a_batch_in_unit_range(case: Case) -> Message | None:
    # Detects: the same mistake in a later loader, such as that for validation.
    # Proof: night frames are rare, so a whole batch of them is not chance.
    # Misses: small batches.
    if case.whole.n_images < MIN_IMAGES_FOR_PROOF:
        return None
    finding = _is_a_picture_in_unit_range(case)
    if finding is not None and _has_many_pictures(case.whole, top=1):
        return finding
    return None


def _has_fewer_bits(case: Case) -> Message | None:
    # Detects: 8, 10 or 12 bits in uint16, which max_value="auto" takes to fill all 16.
    # Suspicion: a dark 16-bit frame looks the same.
    # Misses: 14 bits, and 8 or 10 bits that do not reach their top.
    if not _may_lack_bits(case.formula, case.source) or case.values.peak > _TWELVE_BITS:
        return None
    peak = case.whole.peak  # a sample seldom has the highlight that tells the depth
    top = top_of_depth(peak)
    # 12 bits are by far the commonest depth in uint16, so they take less evidence.
    least_share = 0.4 if top == _TWELVE_BITS else 0.95
    if top > _TWELVE_BITS or peak < least_share * top:
        return None
    return Message(
        f"{case.name} is uint16, which max_value='auto' takes to reach 65535, but it stops at "
        f"{peak:g}. For {top.bit_length()} bits, ",
        Cure("max_value", top),
        ". If it is only dark, ",
        Cure("max_value", 65535),
        ".",
    )


def _is_a_batch_with_fewer_bits(case: Case) -> Message | None:
    # Detects: 8, 10 or 12 bits in uint16 under max_value="auto", even after sound input.
    # Proof: dark frames do not all fill a smaller depth, and then end just under its top.
    # Misses: small batches, and batches without a highlight.
    if case.whole.n_images < MIN_IMAGES_FOR_PROOF:
        return None
    finding = _has_fewer_bits(case)
    if finding is None:
        return None
    top = top_of_depth(case.whole.peak)
    if case.whole.peak >= 0.9 * top and _has_many_pictures(case.whole, top):
        return finding
    return None


PROOFS: tuple[Rule, ...] = (
    _holds_a_nodata_marker,
    _is_normalised_already,
    _is_far_too_bright,
    _has_more_bits,
    _is_bytes_over_255,
    _is_a_batch_in_unit_range,
    _is_a_batch_with_fewer_bits,
)
SUSPICIONS: tuple[Rule, ...] = (
    _is_a_picture_in_unit_range,
    _has_fewer_bits,
)


def can_suspect(formula: Formula, source: str) -> bool:
    """Tell whether any suspicion applies to input of this type."""
    if source in INTEGER_RANGES:
        return _may_lack_bits(formula, source)
    return _expects_a_bit_depth(formula, source)


def is_plainly_in_range(formula: Formula, source: str, values: Values) -> bool:
    """Tell whether the values show that the pipeline gives the expected range.

    A blank frame and ``torch.randn`` are what people warm a model up with, and show nothing.
    """
    if values.size == 0 or values.low == values.peak:
        return False
    if _may_lack_bits(formula, source):
        return values.peak > _TWELVE_BITS
    top = _expected_top(formula, source)
    if top is not None and top >= WIDE:
        return values.peak >= _MIN_ORDINARY_PEAK
    is_in_unit_range = values.low >= UNDERSHOOT and values.peak <= OVERSHOOT
    if is_in_unit_range:
        return bool(_shows_a_picture(values.low, values.peak))
    return top is None and values.peak >= _MIN_ORDINARY_PEAK


class Limits(NamedTuple):
    """Bounds that clear a sample at a glance: it stays within two, and reaches the third."""

    floor: float = -math.inf
    ceiling: float = math.inf
    least_peak: float = -math.inf


def limits_for(formula: Formula, source: str) -> Limits | None:
    """Return the limits within which no rule could find anything in input of this type.

    Returns None if the values need no check at all, which is so for most integers.
    """
    if formula.options.on_mismatch == "ignore" or wrong_type(formula, source, "X"):
        return None
    if _may_lack_bits(formula, source):
        return Limits(least_peak=_TWELVE_BITS + 1)

    top = _expected_top(formula, source)
    holds_markers = "float" in source or source in ("int16", "int32", "int64")
    limits = Limits()
    if holds_markers:
        limits = Limits(floor=max(_NODATA_MARKERS) + 1)

    if formula.measures_each_image:
        if holds_markers:
            limits = limits._replace(ceiling=_HUGE)
    elif source in INTEGER_RANGES:
        if top is not None and INTEGER_RANGES[source][1] > DEEPER * top:
            limits = limits._replace(ceiling=DEEPER * top)
    else:
        limits = _limits_for_floats(formula, top, limits)
    return None if limits == Limits() else limits


def _limits_for_floats(formula: Formula, top: float | None, limits: Limits) -> Limits:
    """Narrow ``limits``, so that they also catch another range, and the normaliser's results."""
    if top is None:
        # Input of this size is told from the normaliser's own results by its peak.
        if float((abs(formula.mean) + formula.std).max()) >= WIDE:
            return limits._replace(least_peak=_MIN_ORDINARY_PEAK)
        return limits

    has_mean_near_zero = float(abs(formula.mean).max()) < _MEAN_NEAR_ZERO
    if top == 1 and has_mean_near_zero and not formula.expected.is_certain:
        return limits._replace(ceiling=FAR_BEYOND)  # the input may be standardised

    # A result is noticed by its negative values, so the floor is well above UNDERSHOOT.
    limits = Limits(floor=-top * _NEGATIVE_SHARE, ceiling=OVERSHOOT * top)
    if top >= WIDE:
        return limits._replace(least_peak=_MIN_ORDINARY_PEAK)
    return limits


def wrong_type(formula: Formula, source: str, name: str) -> Message | None:
    """Detect an integer type whose whole range is far above or far below the expected one."""
    expected = formula.expected
    if source not in IMAGE_TYPES or expected.full_scale is None:
        return None
    largest = INTEGER_RANGES[source][1]
    ratio = largest / (expected.full_scale * formula.units.divisor(source))
    # With a max_value, the user has said how much of the type is used.
    is_too_bright = ratio > FAR_BEYOND and expected.is_certain and formula.units.max_value is None
    is_too_dark = ratio < 1 / FAR_BEYOND and (expected.is_certain or source == "uint8")
    if is_too_bright or is_too_dark:
        return _other_range(formula, f"{name} is {source}", largest)
    return None


def wrong_scales(formula: Formula, scales: str, name: str) -> Message | None:
    """Detect input that declares another scale or offset than the fitted input did."""
    if not formula.scales or scales in formula.scales:
        return None
    cause = f"{name} declares the units {scales}, but the fitted files had {formula.scales[0]}. "
    return Message(cause, "Fit again, and in both calls ", APPLY_THE_SCALES)


def wrong_result_type(formula: Formula) -> Message | None:
    """Detect an unsigned result type for a normaliser that puts much of its result below 0."""
    target = formula.options.dtype
    if target not in IMAGE_TYPES or not formula.is_centred:
        return None
    return Message(
        f"This {formula.owner} puts much of its result below 0, which {target} cannot hold, so "
        "those pixels would all become 0. Ask for a float type. For an image to look at, use "
        "to_display or MinMaxNormalizer."
    )


def unmarked_nodata(low: float, high: float, name: str) -> Message | None:
    """Detect a usual marker of missing pixels in the extremes of some data."""
    if low in _NODATA_MARKERS:
        if low in _LOWEST_OF_INT16 and high > _HIGH_IN_INT16:
            return None
        marker: float = int(low)
    elif low < -_HUGE:
        marker = float(low)
    elif high > _HUGE:
        marker = float(high)
    else:
        return None
    if math.isinf(marker):
        return None
    cause = f"{name} has the value {marker:g}, which usually marks missing pixels. "
    return Message(cause, "To leave them out, ", Cure("nodata", marker), ".")


def show_unmarked_nodata(low: Array, high: Array) -> Array:
    """Tell for each pair of extremes whether ``unmarked_nodata`` finds a marker in it.

    It takes tensors too, and reads none of their values, so it does not wait for their device.
    """
    found = (low < -_HUGE) | (high > _HUGE)
    for marker in _NODATA_MARKERS:
        if marker in _LOWEST_OF_INT16:
            found |= (low == marker) & (high <= _HIGH_IN_INT16)
        else:
            found |= low == marker
    return found


def _expected_top(formula: Formula, source: str) -> float | None:
    """Return the top of the expected range, in the units of input of this type."""
    full_scale = formula.expected.full_scale
    if full_scale is None:
        return None
    return full_scale * formula.units.divisor(source)


def _expects_a_bit_depth(formula: Formula, source: str) -> bool:
    """Tell whether the input is certainly meant to be in 0..255, 0..4095 or the like."""
    top = _expected_top(formula, source)
    return top is not None and formula.expected.is_certain and top == top_of_depth(top)


def _may_lack_bits(formula: Formula, source: str) -> bool:
    """Tell whether uint16 is taken to fill its type, by a normaliser for well-lit pictures."""
    expected = formula.expected
    if source != "uint16" or formula.units.max_value != "auto" or not formula.is_affine:
        return False
    if expected.full_scale is None or not expected.is_certain:
        return False
    return float(formula.mean.max()) >= expected.full_scale / 10


def _is_in_unit_range(case: Case) -> bool:
    """Tell whether the values lie in 0..1, although a wide range is expected."""
    if case.top is None or case.top < WIDE:
        return False
    return case.values.low >= UNDERSHOOT and case.values.peak <= OVERSHOOT


def _shows_a_picture(low: float | np.ndarray, peak: float | np.ndarray) -> bool | np.ndarray:
    """Tell whether an image with these extremes in 0..1 is neither nearly black nor flat."""
    return (peak >= MIN_PICTURE_PEAK) & (peak - low > MIN_PICTURE_CONTRAST)


def _has_many_pictures(batch: Values, top: float) -> bool:
    """Tell whether the images of a batch look like pictures in ``0..top``.

    A large batch of real data has some blank images, so it is enough that most of them do.
    """
    lows, peaks = batch.extremes_of_each_image()
    n_pictures = np.count_nonzero(_shows_a_picture(lows / top, peaks / top))
    return int(n_pictures) >= max(MIN_IMAGES_FOR_PROOF, batch.n_images / 2)


def _seems_in_unit_range(case: Case) -> Message:
    """Return the message for input in 0..1 where a wider range is expected."""
    return _other_range(case.formula, f"{case.name} seems to be in 0..1", 1)


def _other_range(formula: Formula, cause: str, found: float) -> Message:
    """Word the finding that input is in ``0..found``, with the cures that the normaliser has."""
    expected = formula.expected
    if expected.full_scale == 65535 or not expected.is_certain:
        expects = "another range"
        cure = Message("Convert it to the units that its statistics are in")
    else:
        expects = f"0..{_expected_top(formula, 'float32'):g}"
        cure = Message(f"Convert it to floats in {expects}")

    if expected.has_max_value and expected.full_scale == formula.units.model_max_value:
        cure = Message(cure, ", or ", Cure("max_value", found))
    elif expected.has_max_value and expected.full_brightness == 255 and found in (1, 65535):
        # Only a fit on bytes knows that 255 is full brightness without a parameter that says so.
        cure = Message(cure, ". For both to work, ", Cure("max_value", "auto"), " and fit again")
    return Message(f"{cause}, but this {formula.owner} expects {expects}. ", cure, ".")

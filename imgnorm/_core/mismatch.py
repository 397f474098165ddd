"""The rules for arrays that are all but certainly not as described.

Each gives a message, or None, for ``report``. Types and shapes are facts, and are checked on every
device and under tracers. Values count only where sound data has no way to look like the mistake:
a dark frame does not lie on multiples of 1/255, and radar is not whole bytes.
"""

import math
from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import INTEGER_RANGES
from imgnorm._core.formula import Formula
from imgnorm._core.histogram import FRACTION_BITS
from imgnorm._core.layout import matching_axes, with_channels_moved
from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._core.moments import NOISE, Moments
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import OVERSHOOT, UNDERSHOOT, WIDE, Expected, Units, is_whole

TWELVE_BITS = 4095
_COLOURS = (1, 3, 4)
_NODATA_MARKERS = (-9999, -32767, -32768, -99999, -999999)
_HUGE = 1e30
_TOO_BRIGHT = 8  # times the expected range: resampling and noise overshoot by far less
_DEEPER = 4  # times the expected range, for whole numbers: two more bits
_FEWEST_LEVELS = 8  # that show a sample to lie on a grid
_AUTO = Message(", or ", Cure("max_value", "auto"), " to bring each to 0..1.")
_RESCALE = Message(Cure("rescale", True), ForPython(" to ImageFiles"), ".")


def wrong_shape(
    shape: tuple[int, ...], axes: str, layout: str, name: str, *, per_image: bool = False
) -> Message | None:
    """Where nothing but the shape says how many channels there are."""
    n_channels = shape[axes.index("C")] if "C" in axes else 1
    cause = f"{name} has shape {shape}, which under layout={layout!r} is {n_channels} channels"
    if axes == "NC" and layout != "NC":
        # scikit-learn's tools pass narrow tables to any transformer.
        is_image = per_image and (n_channels > 10 or 4 < n_channels == shape[0] < 10)
        if n_channels <= 32 and not is_image:
            return None
        return Message(
            f"{cause} of one pixel each. For one grey image, ",
            Cure("layout", "HW"),
            ". If its rows are flattened images, put Unflatten(shape) first. If its columns are "
            "channels, ",
            Cure("layout", "NC"),
            ".",
        )
    for other in with_channels_moved(layout) if n_channels > 4 else ():
        lengths = dict(zip(matching_axes(axes, layout, other), shape, strict=True))
        sides = [length for letter, length in lengths.items() if letter not in "NC"]
        if other == layout or len(sides) < 2:
            continue
        count, (short, long) = lengths["C"], sorted(sides[-2:])
        # Spectra and signals have odd shapes too, but seldom look so much like a picture.
        is_few = count <= 16 if len(sides) == 2 else count in _COLOURS
        is_square = is_few and short == long > count and short >= 8
        is_oblong = is_few and short >= (32 if count in _COLOURS else 96) and long <= 2.5 * short
        is_panorama = count in (3, 4) and short >= 64
        if is_square or is_oblong or is_panorama:
            return Message(f"{cause}. If there are {count}, ", Cure("layout", other), ".")
    return None


def wrong_stack(shape: tuple[int, ...], axes: str, name: str) -> Message | None:
    """For one image with more channels than any spectrometer has."""
    if axes != "CHW" or shape[0] <= 512:
        return None
    return Message(
        f"{name} has shape {shape}, which is one image of {shape[0]} channels. For grey images, ",
        ForPython("load it as an array and "),
        Cure("layout", "NHW"),
        ". For a volume, ",
        Cure("layout", "NDHW"),
        ".",
    )


def wrong_sample(shape: tuple[int, ...], axes: str, name: str) -> Message | None:
    """For an item of a Dataset, which is one sample and not a batch."""
    if axes != "NCHW" or shape[0] not in _COLOURS or shape[1] <= 4:
        return None
    cause = f"{name} has shape {shape}, which is {shape[0]} image(s) of {shape[1]} channels. "
    return Message(cause, "For clips or volumes, ", Cure("layout", "NCDHW"), ".")


def wrong_type(formula: Formula, source: str, name: str) -> Message | None:
    """Integers whose whole range is far above what is expected, or far below."""
    expected, units = formula.expected, formula.units
    if source not in ("uint8", "uint16") or expected.full_scale is None:
        return None
    top = INTEGER_RANGES[source][1]
    ratio = top / (expected.full_scale * units.divisor(source))
    is_bright = ratio > _TOO_BRIGHT and expected.is_certain and units.max_value is None
    is_dark = ratio < 1 / _TOO_BRIGHT and (expected.is_certain or top == 255)
    return _other_range(formula, f"{name} is {source}", top) if is_bright or is_dark else None


def wrong_scales(formula: Formula, scales: str, name: str) -> Message | None:
    if not formula.scales or scales in formula.scales:
        return None
    cause = f"{name} declares the units {scales}, but the fitted files had {formula.scales[0]}. "
    return Message(cause, "Fit again, and in both calls ", _RESCALE)


class Limits(NamedTuple):
    """A sample that stays within these, and reaches ``least_peak``, needs no closer look."""

    floor: float = -math.inf
    ceiling: float = math.inf
    least_peak: float = -math.inf


def limits_for(formula: Formula, source: str) -> Limits | None:
    """None if no values of this type would count as a mistake, or the type itself does."""
    if formula.options.on_mismatch == "ignore" or wrong_type(formula, source, "X"):
        return None
    is_signed = "float" in source or source in ("int16", "int32", "int64")
    floor, ceiling, least_peak = Limits()
    if is_signed:
        floor = max(_NODATA_MARKERS) + 1
    top = _expected_top(formula, source)
    if formula.per_image is not None:
        ceiling = _HUGE if is_signed else ceiling
    elif may_lack_bits(formula, source):
        least_peak = TWELVE_BITS + 1
    elif source in INTEGER_RANGES:
        ceiling = _DEEPER * top if top and INTEGER_RANGES[source][1] > _DEEPER * top else ceiling
    elif top is None:
        if float((abs(formula.mean) + formula.std).max()) >= WIDE:  # its results are much smaller
            least_peak = WIDE / 2
    elif top == 1 and not formula.expected.is_certain and float(abs(formula.mean).max()) < 0.02:
        ceiling = _TOO_BRIGHT  # standardised, or a range that starts at 0
    else:
        # A result is found by its negative values, so the floor leaves less room than UNDERSHOOT.
        floor, ceiling = -top / 32, OVERSHOOT * top
        least_peak = WIDE / 2 if top >= WIDE else least_peak
    limits = Limits(floor, ceiling, least_peak)
    return None if limits == Limits() else limits


def wrong_values(
    formula: Formula, source: str, sample: np.ndarray, undone: np.ndarray, name: str
) -> Message | None:
    """``sample`` is some finite pixels, and ``undone`` the input that would give them."""
    if sample.size == 0:
        return None
    low, peak, top = sample.min(), sample.max(), _expected_top(formula, source)
    if formula.per_image is not None or (top and max(-low, peak) > _HUGE):
        return unmarked_nodata(low, peak, name)
    if low in _NODATA_MARKERS and np.count_nonzero(sample == low) > 1:
        return unmarked_nodata(low, min(peak, _HUGE), name)
    if source not in INTEGER_RANGES and _is_result(sample, undone, top):
        return Message(
            f"{name} is normalised already: undoing this {formula.owner} gives whole pixel "
            "values. Pass the original images, and normalise them once."
        )
    if top is None:
        return None
    is_certain = formula.expected.is_certain
    if top < WIDE:
        if not _is_brighter(sample, top, is_certain):
            return None
        found = 255 if peak <= 256 * OVERSHOOT else 65535
        return _other_range(formula, f"{name} seems to be in 0..{found}", found)
    if is_certain and np.median(sample) > _DEEPER * top and is_whole(sample):
        return _other_range(formula, f"{name} reaches {peak:g}", _top_of_depth(peak))
    # Dim frames of real-valued data look resized too, but have no bit depth.
    if _is_in_unit_range(sample, may_be_resized=is_certain and top == _top_of_depth(top)):
        return _other_range(formula, f"{name} seems to be in 0..1", 1)
    return None


def _is_result(sample: np.ndarray, undone: np.ndarray, top: float | None) -> bool:
    # Bytes over 255, and readings with a decimal or two, are undone to whole numbers by round
    # constants. So they count only if undoing takes them from below 0 into the expected range.
    may_be_input = is_whole(255 * sample, 1e-3) or is_whole(100 * sample, 1e-3)
    is_in_range = top and -top / 510 <= undone.min() and undone.max() <= OVERSHOOT * top
    if may_be_input and not (is_in_range and sample.min() < 0):
        return False
    steps = (1, top / 255, top / 65535) if top and top < WIDE else (1,)
    # The tolerance is for results in float16, and more levels make up for it.
    return any(_lie_on_grid(undone / step, 0.1, 2 * _FEWEST_LEVELS) for step in steps)


def _is_brighter(sample: np.ndarray, top: float, is_certain: bool) -> bool:
    """Whether it holds levels of 8 or 16 bits, where a small range is expected."""
    bright = sample[sample > _TOO_BRIGHT * top]  # which may be in only some of the images
    if bright.size == 0:
        return False
    peak = bright.max()
    if sample.min() >= 0 and (_lie_on_grid(bright) or (peak == 255 and is_whole(sample))):
        return is_certain or peak <= 255
    # Once resized, it is mostly bright, or else has white shapes on black. Hot pixels are rarer
    # than those, and a long tail lies mostly near its start.
    has_shapes = bright.size >= sample.size / 32 and np.median(bright) > 64
    return is_certain and peak <= 256 * OVERSHOOT and (bright.size > sample.size / 2 or has_shapes)


def _is_in_unit_range(sample: np.ndarray, *, may_be_resized: bool) -> bool:
    low, peak = sample.min(), sample.max()
    if low < UNDERSHOOT or peak > OVERSHOOT or is_whole(sample):  # 0 and 1 are a dark frame
        return False
    # Off the grid, it takes enough pixels that are neither nearly black nor flat.
    is_picture = sample.size >= 128 and peak >= 0.2 and peak - low > 0.01
    return (may_be_resized and is_picture) or _lie_on_grid(255 * sample, 1e-3)


def may_lack_bits(formula: Formula, source: str) -> bool:
    """Whether uint16 is taken to fill its type, for statistics of images that are not dark."""
    full_scale, is_certain, _ = formula.expected
    if source != "uint16" or formula.units.max_value != "auto" or not (full_scale and is_certain):
        return False
    return float(formula.mean.max()) >= full_scale / 10


def too_few_bits(peak: float, name: str) -> Message | None:
    """By the true peak. Below 12 bits it must be near the top, or the image may just be dark."""
    top = _top_of_depth(peak)
    if top > TWELVE_BITS or peak < (0.4 if top == TWELVE_BITS else 0.95) * top:
        return None
    return Message(
        f"{name} is uint16, which max_value='auto' takes to reach 65535, but it stops at {peak:g}. "
        f"For {top.bit_length()} bits, ",
        Cure("max_value", top),
        ". If it is only dark, ",
        Cure("max_value", 65535),
        ".",
    )


def _expected_top(formula: Formula, source: str) -> float | None:
    full_scale = formula.expected.full_scale
    return full_scale and full_scale * formula.units.divisor(source)


def _top_of_depth(peak: float) -> int:
    return next((top for top in (255, 1023, 4095, 16383) if peak <= top), 65535)


def _lie_on_grid(values: np.ndarray, tolerance: float = 0, fewest: int = _FEWEST_LEVELS) -> bool:
    return is_whole(values, tolerance) and len(np.unique(np.rint(values))) >= fewest


def _other_range(formula: Formula, cause: str, found: float) -> Message:
    full_scale, is_certain, has_max_value = formula.expected
    expects = f"0..{_expected_top(formula, 'float32'):g}"
    wanted = f"floats in {expects}"
    if full_scale == 65535 or not is_certain:
        expects, wanted = "another range", "the units that its statistics are in"
    cure = Message(f"Convert it to {wanted}")
    if has_max_value and full_scale == formula.units.model_max_value:
        cure = Message(cure, ", or ", Cure("max_value", found))
    return Message(f"{cause}, but this {formula.owner} expects {expects}. ", cure, ".")


def unmarked_nodata(low: float, high: float, name: str) -> Message | None:
    marker = low if low in _NODATA_MARKERS or low < -_HUGE else high if high > _HUGE else None
    # Data that fills int16 has its lowest value too.
    if marker is None or math.isinf(marker) or (marker in (-32767, -32768) and high > 16384):
        return None
    marker = int(marker) if marker in _NODATA_MARKERS else float(marker)
    cause = f"{name} has the value {marker:g}, which usually marks missing pixels. "
    return Message(cause, "To leave them out, ", Cure("nodata", marker), ".")


def wrong_moments(
    each: Moments, pooled: Moments, source: str, units: Units, names: list[str]
) -> Message | None:
    """For pixels of one type that are about to be fitted. Each row has a name."""
    found = _wrong_max_value(pooled, source, units, names[0])
    if found or source.startswith("uint"):
        return found
    low, high = min(pooled.minimum.tolist()), max(pooled.maximum.tolist())
    if unmarked_nodata(low, high, "X"):
        row = np.fmax(-each.minimum, each.maximum).max(1).argmax()
        return unmarked_nodata(low, high, names[row])
    # Floats of one type may still differ in their units.
    if len(names) == 1 or high < WIDE or not (is_dim := each.maximum.max(1) <= OVERSHOOT).any():
        return None
    dim, bright = [
        Statistics(each.select(rows).pool(), source=names[rows.argmax()])
        for rows in (is_dim, ~is_dim)
    ]
    return mixed_units(dim, bright, Units(), has_max_value=False)


def _wrong_max_value(moments: Moments, source: str, units: Units, name: str) -> Message | None:
    if units.max_value is None or (units.max_value == "auto" and source in INTEGER_RANGES):
        return None
    top, (full_scale, is_certain, _) = units.divisor(source), Expected.of_fitted(moments)
    if top >= WIDE and full_scale == 1 and (is_certain or top == _top_of_depth(top)):
        found = 1
    elif top < WIDE and full_scale == 255 and is_certain:
        found = 255
    elif source in INTEGER_RANGES and moments.mean.max() > _DEEPER * top:
        found = _top_of_depth(moments.maximum.max())
    else:
        return None
    cause = f"{name} seems to be in 0..{found}, but max_value={units.max_value!r} takes it to be "
    return Message(cause, f"in 0..{top:g}. Rescale it, or ", Cure("max_value", found), ".")


def mixed_units(a: Statistics, b: Statistics, units: Units, has_max_value: bool) -> Message | None:
    """For two parts that are about to be pooled."""
    cure = _AUTO if has_max_value and units.max_value != "auto" else "."
    if len(scales := {**b.scales, **a.scales}) > max(len(a.scales), 1):
        names = " and ".join(list(scales.values())[:2])
        cause = f"{names} declare different scales or offsets, so their units differ. To apply "
        return Message(cause, "those, ", _RESCALE)
    depths = {**a.depths, **b.depths, **a.depths}  # the first name of each, in order
    if len(depths) > max(len(a.depths), 1) and units.max_value != "auto":
        found = " and ".join(f"{name} is {depth}" for depth, name in depths.items())
        cause = f"Bit depths differ, and so do the units: {found}. Convert them to one type"
        return Message(cause, cure)
    if not (a.n_channels and b.n_channels):
        return None
    if units.max_value is None:  # a black frame of bytes does not make bytes of earlier floats
        a, b = [s if is_above_one(s) else s._replace(depths={}) for s in (a, b)]
    if _is_integers(a) and _is_integers(b):
        return None
    dim, bright = sorted((a, b), key=lambda part: max(part.pixels.mean.tolist()))
    dim_mean, bright_mean = max(dim.pixels.mean.tolist()), max(bright.pixels.mean.tolist())
    if bright_mean < 32 * dim_mean:  # ranges differ 255-fold, and exposure makes up little of that
        return None
    low, high = [Expected.of_fitted(s.pixels, s.depths, units.max_value) for s in (dim, bright)]
    is_narrow = low.full_scale == 1 or (low.full_scale == 255 and _is_integers(dim))
    is_sure = (low.is_certain and high.is_certain) or _is_integers(dim) or _is_integers(bright)
    # Frames of radar differ a hundredfold, so where only one range is sure it takes more.
    is_likely = (low.is_certain or high.is_certain) and bright_mean > 128 * dim_mean
    is_wider = (high.full_scale or 0) > (low.full_scale or 0)
    if not (is_narrow and is_wider and (is_sure or is_likely)):
        return None
    return Message(
        f"The units differ: {dim.source} reaches {dim.pixels.maximum.max():.4g}, but "
        f"{bright.source} reaches {bright.pixels.maximum.max():.4g}. Convert them to one range",
        cure if _is_integers(bright) else ".",
    )


def is_above_one(statistics: Statistics) -> bool:
    return max(statistics.pixels.maximum.tolist()) > OVERSHOOT


def _is_integers(statistics: Statistics) -> bool:
    return "8-bit" in statistics.depths or "16-bit" in statistics.depths


def tied_percentiles(statistics: Statistics, low: np.ndarray, high: np.ndarray) -> Message | None:
    """Those that cannot be told apart, though the pixels vary."""
    if statistics.histogram is None:
        return None
    bins = np.array([2.0 ** (c.shift - FRACTION_BITS) for c in statistics.histogram.channels])
    varies = statistics.pixels.maximum - statistics.pixels.minimum > NOISE * abs(high)
    if not (tied := np.flatnonzero(varies & (high - low <= 2 * bins * abs(high))).tolist()):
        return None
    return Message(
        f"Channel(s) {tied} vary, but both their percentiles are about {low[tied[0]]:.7g}, so they "
        "would be left unscaled or all be clipped. Fit again with wider percentiles, or leave the "
        "background out with nodata or a mask."
    )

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
from imgnorm._core.units import Expected, Units, is_whole

_COLOURS = (1, 3, 4)
_NODATA_MARKERS = (-9999, -32767, -32768, -99999, -999999)
_HUGE = 1e30
_TOO_BRIGHT = 8  # times the expected range: resampling and noise overshoot by far less
_AUTO = Message(", or ", Cure("max_value", "auto"), " to bring each to 0..1.")
_RESCALE = Message(Cure("rescale", True), ForPython(" to ImageFiles"), ".")
_FEWEST_LEVELS = 8  # that show a sample to lie on a grid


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
        is_square = (
            short == long > count
            and short >= 8
            and (count <= 16 if len(sides) == 2 else count in _COLOURS)
        )
        if is_square or (count in _COLOURS and short >= 32 and long <= 2.5 * short):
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
    """None if no values of this type would count as a mistake."""
    is_signed = "float" in source or source in ("int16", "int32", "int64")
    limits, top = (
        Limits(max(_NODATA_MARKERS) + 1.0 if is_signed else -math.inf),
        _expected_top(formula, source),
    )
    if formula.per_image is not None:
        limits = limits._replace(ceiling=_HUGE if is_signed else math.inf)
    elif _may_lack_bits(formula, source):
        limits = limits._replace(least_peak=4096.0)
    elif source in INTEGER_RANGES:
        if top and INTEGER_RANGES[source][1] > 4 * top:
            limits = limits._replace(ceiling=4 * top)
    elif top is None:
        if float((abs(formula.mean) + formula.std).max()) >= 32:  # so that a result is much smaller
            limits = limits._replace(least_peak=16.0)
    elif top == 1 and not formula.expected.is_certain and float(abs(formula.mean).max()) < 0.02:
        limits = limits._replace(ceiling=_TOO_BRIGHT)  # standardised, or a range that starts at 0
    else:
        limits = Limits(-top / 32, 1.25 * top, 16.0 if top >= 32 else -math.inf)
    return None if limits == Limits() else limits


def wrong_values(
    formula: Formula, source: str, sample: np.ndarray, undone: np.ndarray, name: str
) -> Message | None:
    """``sample`` is some finite pixels, and ``undone`` the input that would give them."""
    if sample.size == 0:
        return None
    low, peak, top = sample.min(), sample.max(), _expected_top(formula, source)
    if formula.per_image is not None:
        return unmarked_nodata(low, peak, name)
    if low in _NODATA_MARKERS and np.count_nonzero(sample == low) > 1:
        return unmarked_nodata(low, min(peak, _HUGE), name)
    for step in (1, top / 255, top / 65535) if top and top < 32 else (1,):
        is_result = _lie_on_grid(undone / step, 0.1, 16) and not is_whole(255 * sample, 1e-3)
        if source not in INTEGER_RANGES and is_result:
            return Message(
                f"{name} is normalised already: undoing this {formula.owner} gives whole pixel "
                "values. Pass the original images, and normalise them once."
            )
    if top is None:
        return None
    is_certain, middle = formula.expected.is_certain, np.median(sample)
    if top < 32 and peak > _TOO_BRIGHT * top:
        bright = sample[sample > _TOO_BRIGHT * top]  # which may be in only some of the images
        is_bytes = low >= 0 and (_lie_on_grid(bright) or (peak == 255 and is_whole(sample)))
        is_resized = is_certain and middle > _TOO_BRIGHT * top and peak <= 320
        if (is_bytes and (is_certain or peak <= 255)) or is_resized:
            found = 255 if peak <= 320 else 65535
            return _other_range(formula, f"{name} seems to be in 0..{found}", found)
    if top >= 32 and is_certain and middle > 4 * top and is_whole(sample):
        return _other_range(formula, f"{name} reaches {peak:g}", _top_of_depth(peak))
    if top >= 32 and low >= -0.25 and peak <= 1.25 and not is_whole(sample):
        # Dim frames of real-valued data look resized too, but have no bit depth.
        is_picture = sample.size >= 128 and peak >= 0.2 and peak - low > 0.01
        is_resized = is_certain and is_picture and top == _top_of_depth(top)
        if is_resized or _lie_on_grid(255 * sample, 1e-3):
            return _other_range(formula, f"{name} seems to be in 0..1", 1)
    return None


def too_few_bits(formula: Formula, source: str, peak: float, name: str) -> Message | None:
    """By the true peak. Below 12 bits it must be near the top, or the image may just be dark."""
    top = _top_of_depth(peak)
    if (
        not _may_lack_bits(formula, source)
        or top > 4095
        or peak < (0.4 if top == 4095 else 0.95) * top
    ):
        return None
    return Message(
        f"{name} is uint16, which max_value='auto' takes to reach 65535, but it stops at {peak:g}. "
        f"For {top.bit_length()} bits, ",
        Cure("max_value", top),
        ". If it is only dark, ",
        Cure("max_value", 65535),
        ".",
    )


def _may_lack_bits(formula: Formula, source: str) -> bool:
    full_scale, is_certain, _ = formula.expected
    if source != "uint16" or formula.units.max_value != "auto" or not (full_scale and is_certain):
        return False
    return float(formula.mean.max()) >= full_scale / 10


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


def wrong_max_value(moments: Moments, source: str, units: Units, name: str) -> Message | None:
    """For pixels that are about to be fitted, before they are divided by it."""
    if units.max_value is None or (units.max_value == "auto" and source in INTEGER_RANGES):
        return None
    top, (full_scale, is_certain, _) = units.divisor(source), Expected.of_fitted(moments)
    if top >= 32 and full_scale == 1 and (is_certain or top == _top_of_depth(top)):
        found = 1
    elif top < 32 and full_scale == 255 and is_certain:
        found = 255
    elif source in INTEGER_RANGES and moments.mean.max() > 4 * top:
        found = _top_of_depth(moments.maximum.max())
    else:
        return None
    cause = (
        f"{name} seems to be in 0..{found}, but max_value={units.max_value!r} takes it to be in "
    )
    return Message(cause, f"0..{top:g}. Rescale it, or ", Cure("max_value", found), ".")


def mixed_units(a: Statistics, b: Statistics, units: Units, has_max_value: bool) -> Message | None:
    """For two parts that are about to be pooled."""
    cure = _AUTO if has_max_value and units.max_value != "auto" else "."
    if len(scales := {**b.scales, **a.scales}) > max(len(a.scales), 1):
        names = " and ".join(list(scales.values())[:2])
        cause = f"{names} declare different scales or offsets, so their units differ. To apply "
        return Message(cause, "those, ", _RESCALE)
    depths = {**a.depths, **b.depths, **a.depths}
    if len(depths) > max(len(a.depths), 1) and units.max_value != "auto":
        found = " and ".join(f"{name} is {depth}" for depth, name in depths.items())
        cause = f"Bit depths differ, and so do the units: {found}. Convert them to one type"
        return Message(cause, cure)
    if not (a.n_channels and b.n_channels) or (_is_integers(a) and _is_integers(b)):
        return None
    dim, bright = sorted((a, b), key=lambda part: max(part.pixels.mean.tolist()))
    dim_mean, bright_mean = max(dim.pixels.mean.tolist()), max(bright.pixels.mean.tolist())
    if bright_mean < 32 * dim_mean:
        return None
    low, high = [Expected.of_fitted(s.pixels, s.depths, units.max_value) for s in (dim, bright)]
    is_narrow = low.full_scale == 1 or (low.full_scale == 255 and _is_integers(dim))
    is_sure = (low.is_certain and high.is_certain) or _is_integers(dim) or _is_integers(bright)
    is_likely = (low.is_certain or high.is_certain) and bright_mean > 128 * dim_mean
    if not (
        is_narrow and (high.full_scale or 0) > (low.full_scale or 0) and (is_sure or is_likely)
    ):
        return None
    return Message(
        f"The units differ: {dim.source} reaches {dim.pixels.maximum.max():.4g}, but "
        f"{bright.source} reaches {bright.pixels.maximum.max():.4g}. Convert them to one range",
        cure if _is_integers(bright) else ".",
    )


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

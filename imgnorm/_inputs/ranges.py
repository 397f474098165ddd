"""Noticing pixels that are plainly in other units than expected."""

import math
from functools import lru_cache

import numpy as np

from imgnorm._backends.cpu.blocks import as_floats
from imgnorm._backends.host import view_as_array
from imgnorm._core.dtypes import INTEGER_RANGES, as_held_by, type_name
from imgnorm._core.formula import Units
from imgnorm._core.messages import Cure, Message
from imgnorm._core.pixels import Pixels
from imgnorm._core.summary import Summary
from imgnorm._core.warnings import RangeWarning, warn

_SAMPLE_SIZE = 256
_TOO_BRIGHT = 8  # times the expected range: resampling and noise overshoot by far less
_WELL_ABOVE_ONE = 32


def expected_brightest(summary: Summary, units: Units) -> float | None:
    """About the largest value to expect after the data in ``summary``, in the model's units."""
    fitted = _fitted_brightest(summary)
    if units.max_value is None:
        return fitted
    if fitted is not None and fitted > _TOO_BRIGHT:
        warn(
            f"The fitted pixels reach {fitted:g}, but max_value={units.max_value!r} is to bring X "
            "to 0..1. Fit again, with a max_value that suits the data.",
            RangeWarning,
        )
        return None
    return max(fitted or 1, 1)


def _fitted_brightest(summary: Summary) -> float | None:
    """None if the data say nothing about their units."""
    moments = summary.statistics.get("pixels")
    if moments is None or moments.weight.sum() < 32:
        return None
    low, high = moments.minimum.min(), moments.maximum.max()
    dark_integers = bool(summary.depths) and high < _WELL_ABOVE_ONE and high == int(high)
    if low == high or dark_integers:
        return None
    return float(max(high, -low))


def levels_to_check(
    source: str, units: Units, brightest: float
) -> tuple[float, float, float] | None:
    """In the input's units: the peak to expect, the top of its usual range, and the type's top.

    None if the type alone rules out a mistake.
    """
    divisor = units.divisor(source)
    full = divisor * (1 if brightest <= 2 else 255 if brightest <= 510 else max(brightest, 65535))
    expected = brightest * divisor
    ceiling = INTEGER_RANGES[source][1] if source in INTEGER_RANGES else math.inf
    if expected / _TOO_BRIGHT <= ceiling <= _TOO_BRIGHT * full:
        return None
    return expected, full, ceiling


def check_range(
    pixels: Pixels,
    nodata: float | None,
    units: Units,
    brightest: float,
    has_max_value: bool,
    name: str = "X",
) -> None:
    """Warn if a sample of host pixels is far from ``0..brightest`` in the model's units."""
    source = type_name(pixels.values)
    levels = levels_to_check(source, units, brightest)
    if levels is None or 0 in pixels.values.shape:
        return
    expected, full, ceiling = levels
    if not isinstance(pixels.values, np.ndarray):
        if not pixels.values.is_cpu:  # looking would wait for the device
            return
        pixels = pixels.map(view_as_array)
    positions = _sample_positions(pixels.values.size)
    sample = as_floats(pixels.map(lambda a: _take(a, positions)), as_held_by(source, nodata))
    peak = float(np.fmax.reduce(sample))
    if peak == math.inf:
        peak = float(sample[np.isfinite(sample)].max(initial=0))

    if peak > _TOO_BRIGHT * full:
        found = 255 if peak <= 300 else 65535 if peak <= 70000 else None
    elif expected >= _WELL_ABOVE_ONE and _spans_unit_range(sample, peak):
        found = 1
    elif ceiling == 255 and _WELL_ABOVE_ONE <= peak > np.fmin.reduce(sample):
        found = 255  # bytes could never be as bright as expected
    else:
        return

    if found is None:
        cure = Message(", or ", Cure("nodata"), " if the large values mark missing pixels")
    elif has_max_value:
        cure = Message(", or ", Cure("max_value", found))
    else:
        cure = Message(" to the units that were fitted")
    seen = f"to be in 0..{found}" if found else "to have far larger values"
    warn(
        Message(
            f"{name} seems {seen}, but values of about 0..{full:g} were expected. "
            "If so, the result is wrong: rescale it",
            cure,
            ".",
        ),
        RangeWarning,
    )


def _spans_unit_range(sample: np.ndarray, peak: float) -> bool:
    """A dark image has whole values, and a flat one has only one, so neither counts."""
    if not 0.25 < peak <= 1.25:
        return False
    valid = sample[~np.isnan(sample)]
    return bool(-0.25 <= valid.min() < peak - 0.1 and (valid != np.rint(valid)).any())


def _take(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return array.take(positions) if array.flags.c_contiguous else array.flat[positions]


@lru_cache(maxsize=64)
def _sample_positions(size: int) -> np.ndarray:
    # Steps of the golden ratio fall in with no row length or channel count.
    steps = np.arange(min(size, _SAMPLE_SIZE))
    return steps if size <= _SAMPLE_SIZE else np.sort(steps * 0.6180339887 % 1 * size).astype(int)

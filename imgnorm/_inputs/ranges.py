"""Noticing pixels that are plainly in other units than expected."""

from functools import lru_cache

import numpy as np

from imgnorm._backends.cpu.blocks import as_floats
from imgnorm._backends.host import view_as_array
from imgnorm._core.dtypes import INTEGER_RANGES, as_held_by, type_name
from imgnorm._core.pixels import Pixels
from imgnorm._core.scheme import Units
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
    return max(fitted or 1, 1)


def _fitted_brightest(summary: Summary) -> float | None:
    """None if the data say nothing about their units."""
    moments = summary.statistics.get("pixels")
    if moments is None or moments.weight.sum() < 32:
        return None
    low, high = moments.minimum.min(), moments.maximum.max()
    dark_integers = bool(summary.depths) and high < _WELL_ABOVE_ONE and high == int(high)
    if low == high or dark_integers or (low < -0.5 and high < _WELL_ABOVE_ONE):
        return None
    return float(max(high, -low))


def check_range(
    pixels: Pixels, nodata: float | None, units: Units, brightest: float, has_max_value: bool
) -> None:
    """Warn if a sample of host pixels is far from ``0..brightest`` in the model's units."""
    values, name = pixels.values, type_name(pixels.values)
    divisor = units.divisor(name)
    full = 1 if brightest <= 2 else 255 if brightest <= 510 else max(brightest, 65535)
    limit = _TOO_BRIGHT * full * divisor
    integers = name in INTEGER_RANGES
    if (integers and INTEGER_RANGES[name][1] <= limit) or 0 in values.shape:
        return
    if not isinstance(values, np.ndarray):
        if not values.is_cpu:  # looking would wait for the device
            return
        pixels = pixels.map(view_as_array)
    positions = _sample_positions(pixels.values.size)
    sample = as_floats(pixels.map(lambda array: _take(array, positions)), as_held_by(name, nodata))
    peak = float(np.fmax.reduce(sample))
    if peak > limit:
        finite = sample[np.isfinite(sample)]
        peak = float(finite.max(initial=0))
        found = 255 if peak <= 300 else 65535 if peak <= 70000 else None
        if peak <= limit:
            return
    elif (
        not integers and brightest * divisor >= _WELL_ABOVE_ONE and _spans_unit_range(sample, peak)
    ):
        found = 1
    else:
        return

    cure = "rescale it"
    if found is None:
        cure += ", or pass nodata if the large values mark missing pixels"
    elif has_max_value:
        cure += f", or pass max_value={found}"
    else:
        cure += " to the units that were fitted"
    seen = f"to be in 0..{found}" if found else "to have far larger values"
    warn(
        f"X seems {seen}, but values of about 0..{full * divisor:g} were expected. "
        f"If so, the result is wrong: {cure}.",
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

"""Guessing the range of values that a normaliser is meant for, so that others can be warned of."""

import numpy as np

from imgnorm._core.messages import RangeWarning, warn
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Units

TOO_BRIGHT = 8  # times the expected range: resampling and noise overshoot by far less
WELL_ABOVE_ONE = 32


def of_constants(mean: np.ndarray, std: np.ndarray, units: Units) -> float | None:
    """The range that the constants were evidently made for."""
    if units.model_max_value != 1:
        return units.model_max_value
    # One channel with such a mean could as well be CT, or 12-bit data.
    for_photographs = mean.size == 3 or mean.max() in (127.5, 128)
    if for_photographs and WELL_ABOVE_ONE <= mean.max() <= 255 and std.max() <= 255:
        return 255.0
    if units.max_value is not None or (0 < mean.min() <= mean.max() < 1 and std.max() <= 1):
        return 1.0
    return None


def of_mean_image(mean_image: np.ndarray) -> float | None:
    """The range of the images that a given mean evidently came from."""
    low, high = mean_image.min(), mean_image.max()
    if low < 0 or mean_image.size < 32:
        return None
    return 255 if WELL_ABOVE_ONE <= high <= 255 else 1 if 0.25 < high < 1 else None


def of_statistics(statistics: Statistics, units: Units) -> float | None:
    """About the largest value to expect after the data in ``statistics``, in the model's units."""
    fitted = _fitted_brightest(statistics)
    if units.max_value is None:
        return fitted
    if fitted is not None and fitted > TOO_BRIGHT:
        warn(
            f"The fitted pixels reach {fitted:g}, but max_value={units.max_value!r} is to bring "
            "them to 0..1. Fit again, with a max_value that suits the data.",
            RangeWarning,
        )
        return None
    return max(fitted or 1, 1)


def usual_top(brightest: float) -> float:
    """The top of the usual range that such a peak lies in."""
    return 1 if brightest <= 2 else 255 if brightest <= 510 else max(brightest, 65535)


def warn_if_units_differ(parts: list[Statistics]) -> None:
    peaks = sorted(filter(None, map(_fitted_brightest, parts)))
    if peaks and peaks[-1] > TOO_BRIGHT * usual_top(peaks[0]):
        warn(
            f"One normaliser was fitted on values of up to {peaks[0]:g}, and another on values of "
            f"up to {peaks[-1]:g}. If their units differ, the result is wrong: fit both in the "
            "same units, as max_value='auto' does for bytes and floats.",
            RangeWarning,
        )


def _fitted_brightest(statistics: Statistics) -> float | None:
    """None if the data say nothing about their units."""
    moments = statistics.pixels
    if moments.weight.sum() < 32:
        return None
    low, high = moments.minimum.min(), moments.maximum.max()
    dark_integers = bool(statistics.depths) and high < WELL_ABOVE_ONE and high == int(high)
    if low == high or dark_integers:
        return None
    return float(max(high, -low))

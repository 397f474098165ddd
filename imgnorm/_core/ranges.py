"""What the usual ranges of pixels look like, and which of them a normaliser expects."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from imgnorm._core.moments import Moments
from imgnorm._core.units import Units

# Resampling takes a picture in 0..1 no further than these.
UNDERSHOOT = -0.25
OVERSHOOT = 1.25
# Standardised pixels stay within this many standard deviations. So a value that is this many
# times the expected range is beyond any noise or overshoot.
FAR_BEYOND = 8
# Whole numbers that reach this many times the expected range have at least two more bits.
DEEPER = 4
# A range that reaches this is neither 0..1 nor standardised.
WIDE = 32

# An image in 0..1 shows a picture if it reaches this, and varies by more than the contrast.
# One that does not is nearly black or flat, and looks the same in any range.
MIN_PICTURE_PEAK = 0.2
MIN_PICTURE_CONTRAST = 0.01
# Fewer values than this say nothing about their range.
MIN_VALUES = 32
# A night frame may come alone or in a short burst. This many together are a mistake.
MIN_IMAGES_FOR_PROOF = 8

# The largest values of 8, 10, 12, 14 and 16 bits.
_DEPTH_TOPS = (255, 1023, 4095, 16383, 65535)
# Pictures have a mean of at least this share of their range. A long tail has less.
_MIN_PICTURE_MEAN = 0.02
# A mean of more than this many times the top of a range is no overshoot, but a wider range.
_BEYOND_RANGE = 2
# float32 rounds a value in 0..1 by less than this, and 255 times it by less than the second.
_UNIT_ROUNDING = 1e-6
_BYTE_ROUNDING = 1e-4


def top_of_depth(peak: float) -> int:
    """Return the largest value of the smallest usual bit depth that holds ``peak``."""
    for top in _DEPTH_TOPS:
        if peak <= top:
            return top
    return _DEPTH_TOPS[-1]


def is_whole(values: np.ndarray, tolerance: float = 0) -> bool:
    """Tell whether all the values are within ``tolerance`` of whole numbers."""
    if not np.isfinite(values).all():
        return False
    return bool((abs(values - np.rint(values)) <= tolerance).all())


def has_integers(depths: Collection[str]) -> bool:
    """Tell whether any of these bit depths is that of an integer image."""
    return "8-bit" in depths or "16-bit" in depths


def fills_range(top: float, peaks: list[float], mean: float) -> bool:
    """Tell whether channels with these peaks look like photographs in ``0..top``.

    Photographs have highlights just under the top in every channel, and are not mostly black.
    Measurements with a long tail may end near the top by chance, but have a far lower mean.
    """
    ends_at_top = 0.97 * top <= max(peaks) <= top
    return ends_at_top and min(peaks) >= 0.9 * top and mean >= 0.2 * top


def is_binary(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Tell whether values in 0..1 are all 0 or 1, which alone equal their own squares."""
    variance = mean_square - mean**2
    return variance >= 0.999 * mean * (1 - mean)


class Expected(NamedTuple):
    """The input that a normaliser is evidently meant for, judging by its constants or its data."""

    # The top of the range, in the model's units: 1, 255, or 65535 for anything wider.
    full_scale: float | None = None
    # False if that is only likely: dim radar looks much like photographs in 0..1.
    is_certain: bool = False
    # Full brightness in the model's units, where it is known and not guessed. The checks can
    # live with a guess, but constants that are converted for another library cannot.
    full_brightness: float | None = None
    # Whether the normaliser has a ``max_value`` parameter, which messages can offer as a cure.
    has_max_value: bool = True

    @classmethod
    def of_constants(cls, mean: np.ndarray, std: np.ndarray, units: Units) -> "Expected":
        """Judge by a mean and a std that the user has given."""
        if units.model_max_value != 1:
            return cls.of_units(units)

        # One channel with a mean such as 100 could as well be CT, or 12-bit data.
        is_for_photographs = bool(mean.size == 3 or mean.max() in (0.5, 127.5, 128))
        if is_for_photographs and WIDE <= mean.max() <= 255 and std.max() <= 255:
            # Three dim stains in 16 bits have such means too, but their spreads are not alike.
            are_alike = std.min() >= WIDE and std.max() <= 1.5 * std.min()
            only_subtracts = (std == 1).all()
            brightness = None if units.max_value is None else 1.0
            return cls(255.0, bool(are_alike or only_subtracts), brightness)
        if units.max_value is not None:
            return cls(1.0, True, 1.0)
        if 0 < mean.min() <= mean.max() < 1 and std.max() <= 1:
            return cls(1.0, is_for_photographs, 1.0)
        return cls()

    @classmethod
    def of_units(cls, units: Units) -> "Expected":
        """Judge by the parameters that state a range, and by nothing else."""
        if units.max_value is None and units.model_max_value == 1:
            return cls()
        return cls(units.model_max_value, True, units.model_max_value)

    @classmethod
    def of_mean_image(cls, image: np.ndarray) -> "Expected":
        """Judge by a mean image that the user has given."""
        if image.size < MIN_VALUES or image.min() < 0:
            return cls()
        is_colour = len(image) == 3
        if WIDE <= image.max() <= 255:
            return cls(255.0, is_colour)
        if 0.25 < image.max() < 1:
            return cls(1.0, is_colour, 1.0)
        return cls()

    @classmethod
    def of_fitted(
        cls, moments: Moments, depths: Collection[str] = (), max_value: float | str | None = None
    ) -> "Expected":
        """Judge by fitted pixels of these bit depths, which were divided by ``max_value``."""
        full_scale, is_certain = _fitted_range(moments, depths, max_value)
        return cls(full_scale, is_certain, _fitted_brightness(moments, depths, max_value))


def _fitted_range(
    moments: Moments, depths: Collection[str], max_value: float | str | None
) -> tuple[float | None, bool]:
    """Return the top of the range that the fitted pixels are in, and whether that is certain."""
    peaks = moments.maximum.tolist()
    high = max(peaks)
    low = min(moments.minimum.tolist())
    mean = max(moments.mean.tolist())

    # "auto" divides integers, and leaves floats as they are.
    was_divided = max_value is not None and (max_value != "auto" or has_integers(depths))
    if was_divided and mean <= _BEYOND_RANGE:
        may_lack_bits = max_value == "auto" and "16-bit" in depths
        return 1.0, not may_lack_bits
    if has_integers(depths):
        if high > 255:
            return 65535.0, True
        if "8-bit" in depths and high > 1:
            return 255.0, True
        return None, False
    if low == high or moments.weight.sum() < MIN_VALUES:
        return None, False

    is_in_unit_range = low >= UNDERSHOOT and MIN_PICTURE_PEAK <= high <= OVERSHOOT
    if is_in_unit_range and mean >= _MIN_PICTURE_MEAN and not _is_all_binary(moments):
        were_bytes = is_whole(255 * np.array(peaks), _BYTE_ROUNDING)
        return 1.0, were_bytes or fills_range(1, peaks, mean)
    if -FAR_BEYOND <= low < UNDERSHOOT and high <= FAR_BEYOND:  # standardised, or in -1..1
        return 1.0, False
    if low >= 256 * UNDERSHOOT and high <= 256 * OVERSHOOT and mean >= WIDE / 2:
        return 255.0, high == 255 or fills_range(255, peaks, mean)
    if mean > _BEYOND_RANGE * 255:
        return 65535.0, False
    return None, False


def _is_all_binary(moments: Moments) -> bool:
    """Tell whether every channel holds only zeros and ones, as a dark frame of bytes does."""
    counted = moments.select(moments.weight > 0)
    mean_square = counted.squares / counted.weight + counted.mean**2
    return bool(is_binary(counted.mean, mean_square).all())


def _fitted_brightness(
    moments: Moments, depths: Collection[str], max_value: float | str | None
) -> float | None:
    """Return full brightness, if the parameters, the type or the bounds of the pixels say it."""
    low = min(moments.minimum.tolist())
    high = max(moments.maximum.tolist())
    if max_value == "auto":  # which leaves floats as they are, whatever their range
        return 1.0 if low > UNDERSHOOT and high < OVERSHOOT else None
    if max_value is not None:
        return 1.0
    if "8-bit" in depths:
        return 255.0 if low >= 0 and high <= 255 else None
    are_floats = all("float" in depth for depth in depths)
    if are_floats and low >= -_UNIT_ROUNDING and high <= 1 + _UNIT_ROUNDING:
        return 1.0
    return None

"""Value ranges and channel orders, and the range that a normaliser expects."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import INTEGER_RANGES, full_brightness
from imgnorm._core.moments import Moments
from imgnorm._core.parameters import check_orders

# Resampling takes a picture in 0..1 no further than this.
UNDERSHOOT, OVERSHOOT = -0.25, 1.25
WIDE = 32  # a range that reaches this is not 0..1, nor standardised
_FEWEST_PIXELS = 32  # that say anything of a range


class Units(NamedTuple):
    """How input values and channels relate to the model's."""

    max_value: float | str | None = None
    model_max_value: float = 1.0
    model_order: str | None = None
    input_order: str | None = None

    @classmethod
    def for_rgb(cls, input_order: str | None, max_value: float | str | None = None) -> "Units":
        """Of a normaliser whose statistics and results are in the order that files have."""
        check_orders(None, input_order)
        model_order = input_order and ("RGBA" if len(input_order) == 4 else "RGB")
        check_orders(model_order, input_order)
        return cls(max_value, 1.0, model_order, input_order)

    def divisor(self, source: str) -> float:
        """What input of type ``source`` is divided by, to be in the model's units."""
        if self.max_value is None:
            return 1.0
        if not isinstance(self.max_value, str):
            return self.max_value / self.model_max_value
        return full_brightness(source) / self.model_max_value if source in INTEGER_RANGES else 1.0

    def declaring(self, max_value: float | None) -> "Units":
        """For a file that says what full brightness is, which ``"auto"`` goes by."""
        applies = max_value and self.max_value == "auto"
        return self._replace(max_value=max_value) if applies else self

    def channel_order(self, n_channels: int, colour: str | None = None) -> tuple[int, ...] | None:
        """The input channel of each of the model's. Files and PIL images have a ``colour``."""
        model = self.model_order or self.input_order
        given = self.input_order if colour is None else colour
        if model is None or given is None or given == model:
            return None
        if colour is not None and (colour not in ("RGB", "RGBA") or colour.startswith(model)):
            return None
        if len(model) != n_channels or sorted(model) != sorted(given):
            raise ValueError(
                f"Cannot put {n_channels} channel(s) in the order {given!r} into the order "
                f"{model!r}. Both must name every channel: check layout and the two orders."
            )
        return tuple([given.index(letter) for letter in model])


class Expected(NamedTuple):
    """The input that a normaliser is evidently meant for."""

    full_scale: float | None = None  # in the model's units: 1, 255, or 65535 for anything wider
    is_certain: bool = False  # and not only likely: dim radar looks much like photographs in 0..1
    has_max_value: bool = True  # whether that parameter exists, to be offered as a cure

    @classmethod
    def of_constants(cls, mean: np.ndarray, std: np.ndarray, units: Units) -> "Expected":
        if units.model_max_value != 1:
            return cls(units.model_max_value, True)
        # One channel with such a mean could as well be CT, or 12-bit data.
        for_photographs = bool(mean.size == 3 or mean.max() in (0.5, 127.5, 128))
        if for_photographs and WIDE <= mean.max() <= 255 and std.max() <= 255:
            # Three dim stains in 16 bits have such means too, but not spreads that are alike.
            are_alike = std.min() >= WIDE and std.max() <= 1.5 * std.min()
            return cls(255.0, bool(are_alike or (std == 1).all()))
        if units.max_value is not None:
            return cls(1.0, True)
        if 0 < mean.min() <= mean.max() < 1 and std.max() <= 1:
            return cls(1.0, for_photographs)
        return cls()

    @classmethod
    def of_mean_image(cls, image: np.ndarray) -> "Expected":
        peak = image.max() if image.min() >= 0 and image.size >= _FEWEST_PIXELS else 0
        full_scale = 255.0 if WIDE <= peak <= 255 else 1.0 if 0.25 < peak < 1 else None
        return cls(full_scale, len(image) == 3)

    @classmethod
    def of_fitted(
        cls, moments: Moments, depths: Collection[str] = (), max_value: float | str | None = None
    ) -> "Expected":
        """From pixels of these bit depths, which have been divided by ``max_value``."""
        peaks = moments.maximum.tolist()
        low, high, mean = min(moments.minimum.tolist()), max(peaks), max(moments.mean.tolist())
        is_integers = "8-bit" in depths or "16-bit" in depths
        if max_value is not None and mean <= 2 and (is_integers or max_value != "auto"):
            return cls(1.0, max_value != "auto" or "16-bit" not in depths)
        if is_integers and high > 255:
            return cls(65535.0, True)
        if "8-bit" in depths and high > 1:
            return cls(255.0, True)
        if is_integers or low == high or moments.weight.sum() < _FEWEST_PIXELS:
            return cls()
        # Floats. The mean tells a picture from a long tail that happens to end in the same range.
        is_unit = low >= UNDERSHOOT and 0.2 <= high <= OVERSHOOT and mean >= 0.02
        if is_unit and not _is_binary(moments):
            return cls(1.0, is_whole(255 * np.array(peaks), 1e-4) or _fills(1, peaks, mean))
        if -8 <= low < UNDERSHOOT and high <= 8:  # standardised, or in -1..1
            return cls(1.0)
        if low >= 256 * UNDERSHOOT and high <= 256 * OVERSHOOT and mean >= 16:
            return cls(255.0, high == 255 or _fills(255, peaks, mean))
        return cls(65535.0) if mean > 2 * 255 else cls()


def _fills(top: float, peaks: list[float], mean: float) -> bool:
    """Pictures end just under the top of their range, and have no long tail."""
    return 0.97 * top <= max(peaks) <= top and min(peaks) >= 0.9 * top and mean >= 0.2 * top


def _is_binary(moments: Moments) -> bool:
    """Only zeros and ones have this much variance."""
    most = moments.weight * moments.mean * (1 - moments.mean)
    return bool((moments.squares >= 0.999 * most).all())


def is_whole(values: np.ndarray, tolerance: float = 0) -> bool:
    return bool(np.isfinite(values).all() and (abs(values - np.rint(values)) <= tolerance).all())

"""Noticing pixels that are plainly in other units than expected."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.cpu.blocks import as_floats
from imgnorm._backends.host import view_as_array
from imgnorm._core.arrays import INTEGER_RANGES, as_held_by
from imgnorm._core.brightness import TOO_BRIGHT, WELL_ABOVE_ONE, usual_top
from imgnorm._core.messages import Cure, Message, RangeWarning, warn
from imgnorm._core.pixels import Pixels
from imgnorm._core.units import Units

_SAMPLE_SIZE = 256


class RangeCheck(NamedTuple):
    """Warns if a sample of host pixels is far from what is expected. In the input's units."""

    expected: float  # the peak
    full: float  # the top of that peak's usual range
    ceiling: float  # the top of the type
    nodata: float | None
    has_max_value: bool

    @classmethod
    def of(
        cls,
        source: str,
        nodata: float | None,
        units: Units,
        brightest: float | None,
        has_max_value: bool,
    ) -> "RangeCheck | None":
        """None if nothing is expected, or if the type alone rules out a mistake."""
        if brightest is None:
            return None
        divisor = units.divisor(source)
        expected, full = brightest * divisor, usual_top(brightest) * divisor
        ceiling = INTEGER_RANGES[source][1] if source in INTEGER_RANGES else math.inf
        if expected / TOO_BRIGHT <= ceiling <= TOO_BRIGHT * full:
            return None
        return cls(expected, full, ceiling, as_held_by(source, nodata), has_max_value)

    def is_suspect(self, peak: Any) -> Any:
        """Whether floats that reach this high are worth a look."""
        return (peak > TOO_BRIGHT * self.full) | (self.expected >= WELL_ABOVE_ONE) & (peak < 2)

    def __call__(self, pixels: Pixels, name: str) -> None:
        if not isinstance(pixels.values, np.ndarray):
            if not pixels.values.is_cpu:  # looking would wait for the device
                return
            pixels = pixels.map(view_as_array)
        if pixels.values.size == 0:
            return
        if self.expected < WELL_ABOVE_ONE and pixels.values.dtype.kind == "f":
            raw = _sample(pixels.values)  # only too bright a pixel could be wrong, so look for one
            if raw.item(raw.argmax()) <= TOO_BRIGHT * self.full:
                return
        sample = as_floats(pixels.map(_sample), self.nodata)
        peak = float(np.fmax.reduce(sample))
        if peak == math.inf:
            peak = float(sample[np.isfinite(sample)].max(initial=0))

        if peak > TOO_BRIGHT * self.full:
            self._warn(name, 255 if peak <= 300 else 65535 if peak <= 70000 else None)
        elif self.expected >= WELL_ABOVE_ONE and _spans_unit_range(sample, peak):
            self._warn(name, 1)
        elif self.ceiling == 255 and peak >= WELL_ABOVE_ONE and peak > np.fmin.reduce(sample):
            self._warn(name, 255)  # bytes could never be as bright as expected

    def _warn(self, name: str, found: int | None) -> None:
        if found is None:
            cure = Message(", or ", Cure("nodata"), " if the large values mark missing pixels")
        elif self.has_max_value:
            cure = Message(", or ", Cure("max_value", found))
        else:
            cure = Message(" to the units that were fitted")
        seen = f"to be in 0..{found}" if found else "to have far larger values"
        cause = f"{name} seems {seen}, but values of about 0..{self.full:g} were expected. "
        warn(Message(cause, "If so, the result is wrong: rescale it", cure, "."), RangeWarning)


def _spans_unit_range(sample: np.ndarray, peak: float) -> bool:
    """A dark image has whole values, and a flat one has only one, so neither counts."""
    if not 0.25 < peak <= 1.25:
        return False
    valid = sample[~np.isnan(sample)]
    return bool(-0.25 <= valid.min() < peak - 0.1 and (valid != np.rint(valid)).any())


def _sample(array: np.ndarray) -> np.ndarray:
    positions = _sample_positions(array.size)
    return array.take(positions) if array.flags.c_contiguous else array.flat[positions]


@lru_cache(maxsize=64)
def _sample_positions(size: int) -> np.ndarray:
    # Steps of the golden ratio fall in with no row length or channel count.
    steps = np.arange(min(size, _SAMPLE_SIZE))
    return steps if size <= _SAMPLE_SIZE else np.sort(steps * 0.6180339887 % 1 * size).astype(int)

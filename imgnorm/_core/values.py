"""Questions about the values of a batch, answered a part at a time so that memory stays small."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

# The images that a part belongs to, and its values in float64, with those images on the first
# axis. Missing pixels are NaN.
Part = tuple[slice, np.ndarray]


class Values:
    """The finite values of some images. ``read`` gives them in parts, as often as it is called."""

    def __init__(self, read: Callable[[], Iterable[Part]], n_images: int) -> None:
        self._read = read
        self.n_images = n_images

    def _finite_parts(self) -> Iterator[np.ndarray]:
        """Read the values a part at a time, without those that are missing or infinite."""
        for _, part in self._read():
            yield part[np.isfinite(part)]

    @cached_property
    def _summary(self) -> tuple[int, float, float]:
        """The number of values, the lowest and the highest, from one pass."""
        size = 0
        low = math.inf
        peak = -math.inf
        for part in self._finite_parts():
            size += part.size
            low = part.min(initial=low)
            peak = part.max(initial=peak)
        return size, float(low), float(peak)

    @property
    def size(self) -> int:
        return self._summary[0]

    @property
    def low(self) -> float:
        return self._summary[1]

    @property
    def peak(self) -> float:
        return self._summary[2]

    def count(self, test: Callable[[np.ndarray], np.ndarray]) -> int:
        """Count the values that pass ``test``."""
        return sum(int(np.count_nonzero(test(part))) for part in self._finite_parts())

    def is_mostly_above(self, bound: float) -> bool:
        """Tell whether more than half of the values are above ``bound``."""
        return self.peak > bound and self.count(lambda part: part > bound) > self.size / 2

    def above(self, bound: float) -> "Values":
        """Return the values that are above ``bound``."""

        def read() -> Iterator[Part]:
            for images, part in self._read():
                yield images, np.where(part > bound, part, np.nan)

        return Values(read, self.n_images)

    def are_multiples_of(self, step: float, tolerance: float = 0) -> bool:
        """Tell whether every value is within ``tolerance`` steps of a multiple of ``step``."""
        for part in self._finite_parts():
            with np.errstate(over="ignore", invalid="ignore"):  # an overflow is no multiple
                steps = part / step
                if not (abs(steps - np.rint(steps)) <= tolerance).all():
                    return False
        return True

    def levels(self, step: float, enough: int) -> np.ndarray:
        """Return the distinct values in whole steps. Reading ends once there are ``enough``."""
        levels = np.empty(0)
        for part in self._finite_parts():
            levels = np.union1d(levels, np.rint(part / step))
            if len(levels) >= enough:
                break
        return levels

    def has_levels(self, n_levels: int, step: float = 1) -> bool:
        """Tell whether the values, in whole steps, have at least so many distinct levels."""
        return len(self.levels(step, n_levels)) >= n_levels

    def extremes_of_each_image(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's lowest and highest value, which are NaN if it has none."""
        lows = np.full(self.n_images, np.nan)
        peaks = np.full(self.n_images, np.nan)
        for images, part in self._read():
            rows = np.where(np.isfinite(part), part, np.nan).reshape(len(part), -1)
            lows[images] = np.fmin(lows[images], np.fmin.reduce(rows, axis=1))
            peaks[images] = np.fmax(peaks[images], np.fmax.reduce(rows, axis=1))
        return lows, peaks

"""A count of the fitted images by the range that each seems to be in.

``fit`` judges its input by this census, once it has seen everything. The census depends only on
each image by itself, and merges by addition. So the verdict is the same for an array, a list and
a stream, in any order. ``fit_rules.py`` has the rules that read it.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from imgnorm._core.moments import Moments
from imgnorm._core.ranges import (
    FAR_BEYOND,
    MIN_PICTURE_CONTRAST,
    MIN_PICTURE_PEAK,
    MIN_VALUES,
    OVERSHOOT,
    UNDERSHOOT,
    is_binary,
)

# float32 holds a byte over 255 so closely that 255 times it is within this of the byte.
_BYTE_TOLERANCE = 4e-5
# Tenths, thirds and fifteenths of 1 are multiples of 17/255 without ever having been bytes.
_COARSE_STEP = 17


class Category(IntEnum):
    """What an image looks like. All but the first are of floats."""

    INTEGERS = auto()
    DIM = auto()  # a picture in 0..1
    BRIGHT = auto()  # with a mean far beyond 0..1
    CENTRED = auto()  # small and partly negative, as a picture in -1..1 or a standardised one is
    BETWEEN = auto()  # beyond 0..1, but neither bright nor centred
    BLANK = auto()  # black, flat, of zeros and ones, or far below 0
    TINY = auto()  # too small to judge alone, as a row of a table is


class Tally(NamedTuple):
    """The images of one category, with their channels pooled."""

    name: str  # of the first one
    n_images: int
    n_values: float
    total: float
    total_squares: float
    low: float
    peak: float
    were_bytes: bool = False  # whether one of them is bytes that were divided by 255
    capacity: float = math.inf  # the largest value that their type can hold

    @property
    def mean(self) -> float:
        return self.total / self.n_values

    @property
    def magnitude(self) -> float:
        """The root mean square, which also gives the size of values around 0."""
        return math.sqrt(self.total_squares / self.n_values)

    def merge(self, other: "Tally") -> "Tally":
        return Tally(
            self.name,
            self.n_images + other.n_images,
            self.n_values + other.n_values,
            self.total + other.total,
            self.total_squares + other.total_squares,
            min(self.low, other.low),
            max(self.peak, other.peak),
            self.were_bytes or other.were_bytes,
            max(self.capacity, other.capacity),
        )

    def category_as_floats(self) -> Category:
        """Return the category of one image that held all these values."""
        sums = (self.n_values, self.total, self.total_squares, self.low, self.peak)
        return Category(int(_categories(*np.array(sums))))


class Census(NamedTuple):
    """A tally for each category that has any image."""

    tallies: Mapping[Category, Tally] = {}

    @classmethod
    def of_images(cls, each: Moments, names: Sequence[str], sample_was_bytes: bool) -> "Census":
        """Count float images, given their moments as ``(N, C)`` and a name for each.

        ``sample_was_bytes`` says that some pixels of one of them were bytes over 255. Its extremes
        would not show that if they are 0 and 1.
        """
        with np.errstate(over="ignore"):  # such values are reported as nodata or as an overflow
            totals = each.weight * each.mean
            sums = np.array([each.weight, totals, each.squares + totals * each.mean]).sum(axis=2)
        lows = each.minimum.min(axis=1)
        peaks = each.maximum.max(axis=1)
        categories = _categories(sums[0], sums[1], sums[2], lows, peaks)
        categories[sums[0] <= each.weight.shape[1]] = Category.TINY.value  # one pixel each

        tallies = {}
        has_values = sums[0] > 0
        for value in set(categories[has_values].tolist()):
            category = Category(value)
            rows = np.flatnonzero(has_values & (categories == value))
            n_values, total, total_squares = sums[:, rows].sum(axis=1).tolist()
            were_bytes = category is Category.DIM and (
                sample_was_bytes or _were_bytes(each.minimum[rows], each.maximum[rows])
            )
            tallies[category] = Tally(
                names[rows[0]],
                len(rows),
                n_values,
                total,
                total_squares,
                float(lows[rows].min()),
                float(peaks[rows].max()),
                were_bytes,
            )
        return cls(tallies)

    @classmethod
    def of_pooled(
        cls, category: Category, pooled: Moments, name: str, n_images: int, capacity: float
    ) -> "Census":
        """Count images that all have one category, given their pooled moments as ``(C,)``."""
        # Lists, since NumPy would take several times as long over so few numbers.
        weights = pooled.weight.tolist()
        if not any(weights):
            return cls()
        total = 0.0
        total_squares = sum(pooled.squares.tolist())
        for weight, mean in zip(weights, pooled.mean.tolist(), strict=True):
            total += weight * mean
            total_squares += weight * mean * mean
        low = min(pooled.minimum.tolist())
        peak = max(pooled.maximum.tolist())
        tally = Tally(name, n_images, sum(weights), total, total_squares, low, peak)
        return cls({category: tally._replace(capacity=capacity)})

    @classmethod
    def of_pooled_floats(cls, pooled: Moments, name: str, n_images: int) -> "Census":
        """Count float images of which only the pooled moments are left, as if they were alike."""
        tally = cls.of_pooled(Category.TINY, pooled, name, n_images, math.inf).floats()
        if tally is None:
            return cls()
        category = tally.category_as_floats()
        if category is Category.DIM:
            were_bytes = _were_bytes(pooled.minimum[None], pooled.maximum[None])
            tally = tally._replace(were_bytes=were_bytes)
        return cls({category: tally})

    def merge(self, other: "Census") -> "Census":
        tallies = dict(self.tallies)
        for category, tally in other.tallies.items():
            if category in tallies:
                tallies[category] = tallies[category].merge(tally)
            else:
                tallies[category] = tally
        return Census(tallies)

    def get(self, category: Category) -> Tally | None:
        return self.tallies.get(category)

    def n_images(self, *categories: Category) -> int:
        """Count the images of these categories."""
        return sum(self.tallies[each].n_images for each in categories if each in self.tallies)

    def total(self, *categories: Category) -> Tally | None:
        """Return one tally of the images of these categories, or None if there are none."""
        merged = None
        for category, tally in self.tallies.items():
            if category in categories:
                merged = tally if merged is None else merged.merge(tally)
        return merged

    def floats(self) -> Tally | None:
        """Return one tally of all the float images, or None if there are none."""
        return self.total(*(each for each in self.tallies if each is not Category.INTEGERS))


def _categories(
    n_values: np.ndarray,
    total: np.ndarray,
    total_squares: np.ndarray,
    low: np.ndarray,
    peak: np.ndarray,
) -> np.ndarray:
    """Return the value of each float image's ``Category``, given arrays with an entry for each."""
    with np.errstate(all="ignore"):  # an image may have no valid pixel
        mean = total / n_values
        has_only_zeros_and_ones = (
            (low == 0) & (peak == 1) & is_binary(mean, total_squares / n_values)
        )
        has_contrast = peak - low > MIN_PICTURE_CONTRAST
    is_picture = (
        (low >= UNDERSHOOT) & (peak >= MIN_PICTURE_PEAK) & has_contrast & ~has_only_zeros_and_ones
    )
    is_centred = (low < UNDERSHOOT) & (low >= -FAR_BEYOND) & (peak <= FAR_BEYOND) & has_contrast
    # Each line overrules those before it.
    categories = np.where(is_picture, Category.DIM.value, Category.BLANK.value)
    categories = np.where(peak > OVERSHOOT, Category.BETWEEN.value, categories)
    categories = np.where(is_centred, Category.CENTRED.value, categories)
    categories = np.where(mean >= FAR_BEYOND, Category.BRIGHT.value, categories)
    return np.where(n_values < MIN_VALUES, Category.TINY.value, categories)


def _were_bytes(lows: np.ndarray, peaks: np.ndarray) -> bool:
    """Tell whether any image is bytes over 255, going by its channels' extremes, ``(N, C)``."""
    return bool(are_bytes_over_255(np.concatenate([lows, peaks], axis=1)).any())


def are_bytes_over_255(values: np.ndarray) -> np.ndarray:
    """Tell for each image whether it is bytes over 255, given a row of some of its values.

    All of them must be multiples of 1/255, and two must be distinct levels that no coarser grid
    has. Other values do that by chance in fewer than one image in a hundred million.
    """
    with np.errstate(all="ignore"):  # a value may be missing, infinite or huge
        scaled = 255 * values
        levels = np.rint(scaled).clip(0, 255)
        is_on_grid = (abs(scaled - levels) <= _BYTE_TOLERANCE).all(axis=1)
        telling = np.where(levels % _COARSE_STEP != 0, levels, np.nan)
    has_two_levels = np.fmin.reduce(telling, axis=1) < np.fmax.reduce(telling, axis=1)
    return is_on_grid & has_two_levels

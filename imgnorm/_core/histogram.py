"""Streaming percentiles whose result depends on neither chunking nor order.

Values are counted under the top 53 of their 64 bits, turned into keys that sort as the values do.
That is all of a float32, and few enough for JSON. Beyond 65,536 distinct keys, low bits are dropped
until they fit. How many that takes depends on the set of values alone, so any order of merging ends
in the same table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import Array

MAX_KEYS = 65_536  # so that 16-bit images are counted exactly
CUT_BITS = 11  # of a float64, to make a key
MAGNITUDE = 2**52 - 1  # the bits of a key below its sign
FRACTION_BITS = 41  # float64's 52, less those that are cut


class Counts(NamedTuple):
    """One channel's histogram: the bins that hold anything, and the weight in each."""

    keys: np.ndarray  # int64, sorted and distinct
    weights: np.ndarray  # float64, positive
    shift: int = 0  # how many low bits the keys have lost

    @classmethod
    def of_values(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Counts":
        """Count finite values, each once or by its weight."""
        floats = values.astype(np.float64) + 0.0  # -0 becomes 0
        keys = flip_negatives(floats.view(np.int64) >> CUT_BITS)
        if weights is None:
            return cls.of_sorted_keys(np.sort(keys), np.ones(len(keys)), 0)
        order = np.argsort(keys, kind="stable")
        return cls.of_sorted_keys(keys[order], weights[order], 0)

    @classmethod
    def of_sorted_keys(cls, keys: np.ndarray, weights: np.ndarray, shift: int) -> "Counts":
        """Sum the weights of equal keys, after dropping low bits until there are few enough."""
        if len(keys) == 0:
            return cls(keys, weights, shift)
        # Two neighbours stay apart for as long as a bit in which they differ is kept. So dropping
        # the bits of the MAX_KEYS-th largest difference leaves fewer boundaries than that.
        changed_bits = (keys[1:] ^ keys[:-1]).view(np.uint64)
        n_dropped = 0
        if np.count_nonzero(changed_bits) >= MAX_KEYS:
            n_dropped = int(np.partition(changed_bits, -MAX_KEYS)[-MAX_KEYS]).bit_length()
        boundaries = np.flatnonzero(changed_bits >= 1 << n_dropped) + 1
        starts = np.concatenate([[0], boundaries])
        return cls(keys[starts] >> n_dropped, np.add.reduceat(weights, starts), shift + n_dropped)

    def merge(self, *others: "Counts") -> "Counts":
        """Add histograms together, at the resolution of the coarsest."""
        tables = [table for table in (self, *others) if len(table.keys)]
        if not tables:
            return self
        if len(tables) == 1:
            return tables[0]
        shift = max(table.shift for table in tables)
        keys = np.concatenate([table.keys >> (shift - table.shift) for table in tables])
        weights = np.concatenate([table.weights for table in tables])
        order = np.argsort(keys, kind="stable")
        return Counts.of_sorted_keys(keys[order], weights[order], shift)

    def values(self) -> np.ndarray:
        """Return the middle of each bin, which is the value itself while no bit is lost."""
        half_bin = (1 << self.shift) // 2
        middle = (self.keys << self.shift) + half_bin
        # Zero often stands for a background, and is the only value that its bin ever holds.
        middle[self.keys == 0] = 0
        return (flip_negatives(middle) << CUT_BITS).view(np.float64)

    def cumulative(self) -> np.ndarray:
        """Return the number of values that are in each bin or below it."""
        return _cumulative(self.weights)

    def percentiles(self, percents: np.ndarray) -> np.ndarray:
        """Return what ``np.percentile`` would for the values, each repeated by its weight."""
        return percentiles_of_counts(self.values(), self.cumulative(), percents)

    def percentile(self, percent: float) -> float:
        return float(self.percentiles(np.array([percent]))[0])

    def median_deviation(self) -> float:
        """Return the median of the distances from the median."""
        distances = abs(self.values() - self.percentile(50))
        order = np.argsort(distances)
        cumulative = _cumulative(self.weights[order])
        return float(percentiles_of_counts(distances[order], cumulative, np.array([50]))[0])


def _cumulative(weights: np.ndarray) -> np.ndarray:
    """Return the running total of the weights, as a number of values."""
    # Weights under 1 are shares, not repeats: the rarest value still counts once.
    return np.cumsum(weights / weights.min(initial=1))


def percentiles_of_counts(
    values: np.ndarray, cumulative: np.ndarray, percents: np.ndarray
) -> np.ndarray:
    """Return percentiles of ascending values, given how many there are up to and with each."""
    if len(values) == 0:
        return np.full(len(percents), np.nan)
    ranks, fractions = np.divmod((cumulative[-1] - 1) * (percents / 100), 1)
    bins = np.searchsorted(cumulative, [ranks, ranks + 1], side="right")
    below, above = values.take(bins, mode="clip")
    return _between(below, above, fractions)


def percentiles_of_sorted(values: np.ndarray, percents: np.ndarray) -> np.ndarray:
    """Return percentiles of ascending values, of which there must be at least one."""
    ranks, fractions = np.divmod((len(values) - 1) * (percents / 100), 1)
    below, above = values.take(np.array([ranks, ranks + 1], np.intp), mode="clip")
    return _between(below.astype(np.float64), above.astype(np.float64), fractions)


def _between(below: np.ndarray, above: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Interpolate from the nearer end, which rounds exactly as ``np.percentile`` does."""
    gaps = above - below
    return np.where(fractions < 0.5, below + gaps * fractions, above - gaps * (1 - fractions))


def flip_negatives(bits: Array) -> Array:
    """Turn a float's bits into integers that sort as the floats do, or back again.

    A negative float grows in magnitude as it falls, so its bits below the sign are inverted.
    """
    return bits ^ ((bits >> 63) & MAGNITUDE)


class Histogram(NamedTuple):
    """A table for each channel, of values that are yet to be divided by ``divisor``."""

    channels: tuple[Counts, ...]
    divisor: float = 1.0  # kept apart, so that integers stay exact

    @property
    def n_keys(self) -> int:
        return sum([len(table.keys) for table in self.channels])

    def merge(self, *others: "Histogram") -> "Histogram":
        if not others:
            return self
        parts = (self, *others)
        if len({part.divisor for part in parts}) > 1:
            parts = tuple(part._with_divisor_applied() for part in parts)
        by_channel = zip(*[part.channels for part in parts], strict=True)
        channels = tuple(Counts.merge(*tables) for tables in by_channel)
        return Histogram(channels, parts[0].divisor)

    def _with_divisor_applied(self) -> "Histogram":
        """Count the divided values anew, so that histograms with different divisors can merge."""
        if self.divisor == 1:
            return self
        channels = [
            Counts.of_values(table.values() / self.divisor, table.weights)
            for table in self.channels
        ]
        return Histogram(tuple(channels))

    def divided(self, divisor: float) -> "Histogram":
        """Return the histogram of ``x / divisor``."""
        return Histogram(self.channels, self.divisor * divisor)

    def take(self, channels: Sequence[int]) -> "Histogram":
        """Return the histogram of these channels, in this order."""
        return Histogram(tuple(self.channels[channel] for channel in channels), self.divisor)

    def bin_widths(self, values: np.ndarray) -> np.ndarray:
        """Return the width of each channel's bins at that channel's value."""
        shifts = np.array([table.shift for table in self.channels])
        _, exponents = np.frexp(values * self.divisor)
        widths = np.ldexp(1.0, exponents - 1 + shifts - FRACTION_BITS) / self.divisor
        return np.where(values == 0, 0, widths)

    def percentile(self, percents: np.ndarray) -> np.ndarray:
        """Return a percentile of each channel, given the percent for each."""
        pairs = zip(self.channels, percents.tolist(), strict=True)
        return np.array([table.percentile(percent) for table, percent in pairs]) / self.divisor

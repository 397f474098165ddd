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

MAX_KEYS = 65_536
CUT_BITS = 11  # of a float64, to make a key
MAGNITUDE = 2**52 - 1  # the bits of a key below its sign
FRACTION_BITS = 41


class Counts(NamedTuple):
    """One channel's table."""

    keys: np.ndarray  # int64, sorted and distinct
    weights: np.ndarray  # float64, positive
    shift: int = 0  # how many low bits the keys have lost

    @classmethod
    def of_values(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Counts":
        floats = values.astype(np.float64) + 0.0  # -0 becomes 0
        keys = flip_negatives(floats.view(np.int64) >> CUT_BITS)
        if weights is None:
            return cls.of_sorted_keys(np.sort(keys), np.ones(len(keys)), 0)
        order = np.argsort(keys, kind="stable")
        return cls.of_sorted_keys(keys[order], weights[order], 0)

    @classmethod
    def of_sorted_keys(cls, keys: np.ndarray, weights: np.ndarray, shift: int) -> "Counts":
        """The keys may repeat, and there may be too many."""
        if len(keys) == 0:
            return cls(keys, weights, shift)
        changed_bits, dropped = (keys[1:] ^ keys[:-1]).view(np.uint64), 0
        if np.count_nonzero(changed_bits) >= MAX_KEYS:
            dropped = int(np.partition(changed_bits, -MAX_KEYS)[-MAX_KEYS]).bit_length()
        starts = np.concatenate([[0], np.flatnonzero(changed_bits >= 1 << dropped) + 1])
        return cls(keys[starts] >> dropped, np.add.reduceat(weights, starts), shift + dropped)

    def merge(self, *others: "Counts") -> "Counts":
        tables = [table for table in (self, *others) if len(table.keys)]
        if len(tables) <= 1:
            return tables[0] if tables else self
        shift = max(table.shift for table in tables)
        keys = np.concatenate([table.keys >> (shift - table.shift) for table in tables])
        weights = np.concatenate([table.weights for table in tables])
        order = np.argsort(keys, kind="stable")
        return Counts.of_sorted_keys(keys[order], weights[order], shift)

    def values(self) -> np.ndarray:
        """The middle of each bin, which is the value itself while no bit is lost."""
        middle = (self.keys << self.shift) + ((1 << self.shift) >> 1)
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
    """Between a float's bits and integers in the same order. It is its own inverse."""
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
        return Histogram(tuple(Counts.merge(*tables) for tables in by_channel), parts[0].divisor)

    def _with_divisor_applied(self) -> "Histogram":
        if self.divisor == 1:
            return self
        return Histogram(
            tuple(Counts.of_values(c.values() / self.divisor, c.weights) for c in self.channels)
        )

    def divided(self, divisor: float) -> "Histogram":
        return Histogram(self.channels, self.divisor * divisor)

    def take(self, channels: Sequence[int]) -> "Histogram":
        return Histogram(tuple(self.channels[channel] for channel in channels), self.divisor)

    def bin_widths(self, values: np.ndarray) -> np.ndarray:
        """Return the width of each channel's bins at that channel's value."""
        shifts = np.array([table.shift for table in self.channels])
        _, exponents = np.frexp(values * self.divisor)
        widths = np.ldexp(1.0, exponents - 1 + shifts - FRACTION_BITS) / self.divisor
        return np.where(values == 0, 0, widths)

    def percentile(self, percents: np.ndarray) -> np.ndarray:
        """One for each channel."""
        pairs = zip(self.channels, percents.tolist(), strict=True)
        return np.array([table.percentile(percent) for table, percent in pairs]) / self.divisor

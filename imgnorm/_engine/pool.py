"""Turning what the back ends measure into ``Statistics``, in the model's units and order."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from imgnorm._core.histogram import Histogram
from imgnorm._core.moments import Moments
from imgnorm._core.pixel_sums import PixelSums
from imgnorm._core.statistics import Statistics
from imgnorm._core.wanted import Wanted

# Pool in groups: the cost is per call, not per image. These bound a group's memory.
_MAX_BATCHES = 256
_MAX_ROWS = 8192  # of moments, times their channels
_MAX_KEYS = 1 << 20  # in histograms

_DEPTHS = {"uint8": "8-bit", "int8": "8-bit", "uint16": "16-bit", "int16": "16-bit"}


class Kind(NamedTuple):
    """Batches of one kind are brought to the model's units and order in one way."""

    source: str
    n_channels: int
    colour: str | None
    is_physical: bool

    @property
    def depth(self) -> str | None:
        if self.is_physical:
            return None
        # Wider arrays often hold the same values as bytes do. Files of another type seldom do.
        return _DEPTHS.get(self.source, None if self.colour is None else self.source)


class Measurement(NamedTuple):
    """Of some images, in their own units. The moments come for a few images at a time."""

    moments: Iterable[Moments]
    weights: np.ndarray | None
    histogram: Histogram | None
    pixel_sums: PixelSums | None

    def with_tile(self, other: "Measurement", each_image: bool) -> "Measurement":
        """Joined by another tile of the same images. A mean image is never fitted in tiles."""
        ours, theirs = Moments.concatenate([*self.moments]), Moments.concatenate([*other.moments])
        if each_image:
            moments = ours.merge(theirs)
        else:
            moments = Moments(
                *[field[None] for field in Moments.concatenate([ours, theirs]).pool()]
            )
        histogram = self.histogram and other.histogram and self.histogram.merge(other.histogram)
        return self._replace(moments=[moments], histogram=histogram)


class Pool:
    """The measurements of one kind that are not yet part of the statistics."""

    def __init__(self, kind: Kind, wanted: Wanted, has_channels: bool) -> None:
        self._kind, self._wanted, self._has_channels = kind, wanted, has_channels
        self._clear()

    def _clear(self) -> None:
        self._moments: list[Moments] = []
        self._weights: list[np.ndarray] = []
        self._histograms: list[Histogram] = []
        self._pixel_sums: PixelSums | None = None
        self._n_rows = self._n_keys = 0

    def add(self, measured: Measurement, name: str, at_once: bool) -> Iterator[Statistics]:
        """Give statistics whenever the pool is full, or else ``at_once``."""
        self._pixel_sums = measured.pixel_sums
        if measured.histogram is not None:
            self._histograms.append(measured.histogram)
            self._n_keys += measured.histogram.n_keys
        start = 0
        for moments in measured.moments:
            self._moments.append(moments)
            self._n_rows += moments.weight.size
            if measured.weights is not None:
                self._weights.append(measured.weights[start : start + len(moments.weight)])
                start += len(moments.weight)
            is_full = len(self._moments) >= _MAX_BATCHES or self._n_rows >= _MAX_ROWS
            if at_once or is_full or self._n_keys >= _MAX_KEYS:
                yield self._drained(name)

    def drain(self) -> list[Statistics]:
        return [self._drained("X")] if self._moments else []

    def _drained(self, name: str) -> Statistics:
        kind, wanted = self._kind, self._wanted
        each, divisor = Moments.concatenate(self._moments), wanted.units.divisor(kind.source)
        weights = np.concatenate(self._weights)[:, None] if self._weights else None
        means = spreads = None
        if wanted.spread is not None:
            variances = each.variance(wanted.ddof) / divisor**2
            own = np.sqrt(variances) if wanted.spread == "std" else variances
            means = Moments.of_values(each.average(), weights).pool().divided(divisor)
            spreads = Moments.of_values(own, weights).pool()
        statistics = Statistics(
            (each if weights is None else each.weighted(weights)).pool().divided(divisor),
            means,
            spreads,
            Histogram.merge(*self._histograms).divided(divisor) if self._histograms else None,
            self._pixel_sums,
            recipe=wanted.recipe,
            grey=kind.colour == "L" and self._has_channels,
            source=name,
            depths={depth: name} if (depth := kind.depth) else {},
        )
        self._clear()
        order = wanted.units.channel_order(kind.n_channels, kind.colour)
        return statistics.take(order) if order else statistics

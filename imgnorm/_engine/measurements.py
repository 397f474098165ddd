"""What a fit measures, and how raw measurements are pooled into ``Statistics``."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from imgnorm._core import fit_rules
from imgnorm._core.arrays import INTEGER_RANGES, type_name
from imgnorm._core.census import Category, Census
from imgnorm._core.covariance import Covariance
from imgnorm._core.histogram import Histogram
from imgnorm._core.messages import Message, RangeWarning, message_of, report
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.pixels import Pixels
from imgnorm._core.statistics import NOTHING, Statistics, merged_parts
from imgnorm._core.stretch import Stretches, stretch_to_plain
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch

# Pooling costs about the same for one image as for hundreds, so measurements wait in a pool.
# It is drained when it reaches any of these sizes, which bounds its memory.
MAX_POOLED_BATCHES = 256
_MAX_POOLED_MOMENTS = 8192  # images times channels
_MAX_POOLED_KEYS = 1 << 20  # in histograms

_DEPTHS = {"uint8": "8-bit", "int8": "8-bit", "uint16": "16-bit", "int16": "16-bit"}


class FitSpec(NamedTuple):
    """What a normaliser needs measured beside each channel's moments, and in which units."""

    units: Units = Units()
    spread: str | None = None  # of each image, to be averaged: "variance" or "std"
    ddof: float = 0
    histogram: bool = False
    pixel_sums: bool = False
    covariance: bool = False
    landmarks: bool = False  # of each image, to be averaged
    stretch: Stretches = None
    has_max_value: bool = False  # whether messages can offer that parameter as a cure
    on_mismatch: str = "raise"

    @property
    def needs_tables(self) -> bool:
        """Whether the pixels are needed for more than their moments."""
        return any((self.histogram, self.pixel_sums, self.covariance, self.landmarks, self.stretch))

    @property
    def recipe(self) -> dict[str, object]:
        """What must stay the same for statistics to add up. Pickles hold it as it is."""
        order = self.units.model_order or self.units.input_order
        recipe: dict[str, object] = {
            "spread": self.spread or "pooled",
            "ddof": self.ddof if self.spread else None,
            "percentiles": self.histogram,
            "order": None if order in ("RGB", "RGBA") else order,
        }
        if self.stretch is not None:
            recipe["stretch"] = stretch_to_plain(self.stretch)
        return recipe

    def merged(self, parts: Iterable[Statistics]) -> Statistics:
        """Merge parts of one call's data, whose values are judged at the end of that call."""
        total = NOTHING
        for part in parts:
            earlier = total
            total = earlier.merge(part)
            # Each image's landmarks are scaled alike, whatever its units are.
            if earlier is not NOTHING and self.on_mismatch != "ignore" and not self.landmarks:
                finding = fit_rules.different_declarations(
                    earlier, part, self.units, self.has_max_value
                )
                report(self.on_mismatch, finding, RangeWarning)
        return total

    def merged_fits(self, fits: Iterable[Statistics]) -> Statistics:
        """Merge finished fits, and judge each as if it had followed the others in partial_fit."""
        total = NOTHING
        for statistics in fits:
            earlier = total
            total = self.merged([earlier, statistics])
            if earlier is not NOTHING:
                self.judge(fit_rules.census_of_fitted(statistics, self.units), earlier)
        return total

    def judge(self, census: Census, earlier: Statistics) -> None:
        """Report what the rules find in the census of new data that follows ``earlier``."""
        if self.on_mismatch == "ignore":
            return
        earlier_census = fit_rules.census_of_fitted(earlier, self.units)
        rules = fit_rules.RULES_FOR_ANY_RANGE if self.landmarks else fit_rules.RULES
        finding = fit_rules.wrong_totals(
            rules, census, earlier_census, self.units, self.has_max_value
        )
        report(self.on_mismatch, finding, RangeWarning)


class Kind(NamedTuple):
    """All that decides how a batch is brought into the model's units and channel order."""

    source: str
    n_channels: int
    colour: str | None
    is_physical: bool
    max_value: float | None
    scales: str | None
    # Whether each row of its moments is one image. Otherwise a row may pool several.
    each_image: bool

    @classmethod
    def of(cls, batch: Batch, pixels: Pixels, each_image: bool) -> "Kind":
        return cls(
            type_name(pixels.values),
            pixels.values.shape[1],
            batch.colour,
            batch.is_physical,
            batch.max_value,
            batch.scales,
            each_image,
        )

    @property
    def depth(self) -> str | None:
        """The name of its bit depth, or None if its type says nothing about its units."""
        if self.is_physical:
            return None
        if self.source in _DEPTHS:
            return _DEPTHS[self.source]
        # Arrays of a wider type often hold the same values as bytes do. Files seldom do.
        is_file = self.colour is not None
        return self.source if is_file else None


class Measurement(NamedTuple):
    """What has been measured of some images, still in their own units and channel order.

    With a stretch, all but ``moments`` are of the stretched values, and so in the model's units.
    """

    kind: Kind
    n_images: int
    moments: Iterable[Moments]  # (n, C) each, for a few images at a time
    weights: np.ndarray | None = None
    histogram: Histogram | None = None
    pixel_sums: PixelSums | None = None
    covariance: Covariance | None = None
    landmarks: Moments | None = None
    stretched: Moments | None = None  # (n, C), beside moments that come all at once
    were_bytes: bool = False  # whether a sample of one of the images is bytes over 255

    def with_tile(self, other: "Measurement") -> "Measurement":
        """Join the measurement of another part of the same images.

        Pixel sums and landmarks are never measured in tiles, so there are none to join.
        """
        if self.n_images == 0:  # as a block of a Dask array may have
            return self
        stretched = None
        if self.stretched is not None and other.stretched is not None:
            stretched = self._joined([self.stretched], [other.stretched])
        return self._replace(
            moments=[self._joined(self.moments, other.moments)],
            histogram=merged_parts(self.histogram, other.histogram),
            covariance=merged_parts(self.covariance, other.covariance),
            stretched=stretched,
            were_bytes=self.were_bytes or other.were_bytes,
        )

    def _joined(self, ours: Iterable[Moments], theirs: Iterable[Moments]) -> Moments:
        """Merge the moments of two tiles: image by image, or else into one row."""
        if self.kind.each_image:
            return Moments.concatenate(list(ours)).merge(Moments.concatenate(list(theirs)))
        pooled = Moments.concatenate([*ours, *theirs]).pool()
        return Moments(*[field[None] for field in pooled])


def pool_images(rows: Moments, weights: np.ndarray | None) -> Moments:
    """Pool ``(n, C)`` moments to ``(C,)``. With weights, each row must be one image."""
    if weights is not None:
        rows = rows.weighted(weights[:, None])
    return rows.pool()


class Pool:
    """The measurements of one kind that are not yet part of the statistics."""

    def __init__(self, kind: Kind, spec: FitSpec, has_channels: bool, name: str) -> None:
        self._kind = kind
        self._spec = spec
        self._has_channels = has_channels
        try:
            self._divisor = spec.units.declaring(kind.max_value).divisor(kind.source)
        except ValueError as error:
            raise ValueError(Message(f"Cannot fit {name}: ", message_of(error))) from None
        self._clear()

    def _clear(self) -> None:
        self._moments: list[Moments] = []
        self._names: list[str] = []  # one for each row of the moments
        self._weights: list[np.ndarray] = []
        self._histograms: list[Histogram] = []
        self._pixel_sums: PixelSums | None = None
        self._covariance: Covariance | None = None
        self._landmarks: Moments | None = None
        self._stretched: list[Moments] = []
        self._were_bytes = False
        self._n_keys = 0
        self._n_images = 0

    def add(
        self, measured: Measurement, names: Sequence[str], at_once: bool
    ) -> Iterator[Statistics]:
        """Take a measurement in, and yield statistics whenever the pool is full, or ``at_once``.

        ``names`` are those of the batches that were measured, which have equally many images.
        """
        self._n_images += measured.n_images
        self._pixel_sums = measured.pixel_sums
        self._were_bytes |= measured.were_bytes
        self._covariance = merged_parts(self._covariance, measured.covariance)
        self._landmarks = merged_parts(self._landmarks, measured.landmarks)
        if measured.stretched is not None:
            self._stretched.append(measured.stretched)
        if measured.histogram is not None:
            self._histograms.append(measured.histogram)
            self._n_keys += measured.histogram.n_keys

        start = 0
        for moments in measured.moments:
            n_rows = len(moments.weight)
            self._moments.append(moments)
            for name in names:
                self._names += [name] * (n_rows // len(names))
            if measured.weights is not None:
                self._weights.append(measured.weights[start : start + n_rows])
                start += n_rows
            if at_once or self._is_full():
                yield from self.drain()

    def _is_full(self) -> bool:
        """Tell whether so much is held that it should be merged into the statistics."""
        return (
            len(self._moments) >= MAX_POOLED_BATCHES
            or len(self._names) * self._kind.n_channels >= _MAX_POOLED_MOMENTS
            or self._n_keys >= _MAX_POOLED_KEYS
        )

    def drain(self) -> list[Statistics]:
        """Empty the pool, and return what it held in the model's units and order, if anything."""
        if not self._moments:
            return []
        kind = self._kind
        name = self._names[0]
        rows = Moments.concatenate(self._moments)
        weights = np.concatenate(self._weights) if self._weights else None
        pooled = pool_images(rows, weights)
        census = self._census(rows, weights, pooled)

        divisor = self._divisor
        unstretched = None
        if self._stretched:
            unstretched = pooled.divided(divisor)
            rows = Moments.concatenate(self._stretched)
            pooled = pool_images(rows, weights)
            divisor = 1  # the pixels were divided before they were stretched

        image_means, image_spreads = self._averages_over_images(rows, weights, divisor)
        histogram = None
        if self._histograms:
            histogram = Histogram.merge(*self._histograms).divided(divisor)
        statistics = Statistics(
            pixels=pooled.divided(divisor),
            image_means=image_means,
            image_spreads=image_spreads,
            histogram=histogram,
            pixel_sums=self._pixel_sums,
            covariance=self._covariance,
            landmarks=self._landmarks,
            unstretched=unstretched,
            recipe=self._spec.recipe,
            grey=kind.colour == "L" and self._has_channels,
            source=name,
            depths={} if kind.depth is None else {kind.depth: name},
            scales={} if kind.scales is None else {kind.scales: name},
            input_type=self._spec.units.inverse_type_for(kind.source, kind.colour),
            census=census,
        )
        self._clear()
        order = self._spec.units.channel_order(kind.n_channels, kind.colour)
        return [statistics.take(order) if order else statistics]

    def _averages_over_images(
        self, rows: Moments, weights: np.ndarray | None, divisor: float
    ) -> tuple[Moments | None, Moments | None]:
        """Return the moments of the images' own means and spreads, if they are asked for."""
        if self._spec.spread is None:
            return None, None
        spreads = rows.variance(self._spec.ddof) / divisor**2
        if self._spec.spread == "std":
            spreads = np.sqrt(spreads)
        column = None if weights is None else weights[:, None]
        means = Moments.of_values(rows.average(), column).pool().divided(divisor)
        return means, Moments.of_values(spreads, column).pool()

    def _census(self, rows: Moments, weights: np.ndarray | None, pooled: Moments) -> Census:
        """Count the pool's images by their range. Each counts once, unless its weight is 0."""
        if self._spec.on_mismatch == "ignore":
            return Census()
        if weights is not None:
            rows = rows.weighted((weights[:, None] > 0).astype(np.float64))
            pooled = rows.pool()
        # "auto" brings every type to 0..1, so its results are what must agree.
        divisor = self._divisor if self._spec.units.max_value == "auto" else 1
        source = self._kind.source
        if source not in INTEGER_RANGES and self._kind.each_image:
            return Census.of_images(rows.divided(divisor), self._names, self._were_bytes)

        category = Category.TINY
        capacity = np.inf
        if source in INTEGER_RANGES:
            category = Category.INTEGERS
            capacity = 1 if divisor != 1 else INTEGER_RANGES[source][1]
        name = self._names[0]
        return Census.of_pooled(category, pooled.divided(divisor), name, self._n_images, capacity)

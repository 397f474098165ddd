"""Fitting: from batches to ``Statistics``."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._core import brightness
from imgnorm._core.arrays import INTEGER_RANGES, as_held_by, to_numpy, type_name
from imgnorm._core.fit_spec import FitSpec
from imgnorm._core.formula import Options
from imgnorm._core.histogram import Histogram
from imgnorm._core.messages import Message, message_of
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.pixels import Pixels
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.mismatch import RangeCheck

# Pool in groups: the cost is per call, not per image. These bound a group's memory.
_MAX_BATCHES = 256
_MAX_ROWS = 8192  # of moments, times their channels
_MAX_KEYS = 1 << 20  # in histograms

_DEPTHS = {"uint8": "8-bit", "int8": "8-bit", "uint16": "16-bit", "int16": "16-bit"}

# Measuring costs about the same for one small image as for dozens, so those go in groups.
_SMALL_BATCH = 1 << 15  # elements
_MAX_GROUP = 1 << 20  # elements


class Weights:
    def __init__(self, sample_weight: Any) -> None:
        weights = to_numpy(sample_weight)
        is_flat = weights.ndim == 1 or isinstance(sample_weight, Real)
        if weights.dtype.kind not in "biuf" or not is_flat:
            raise ValueError(
                "sample_weight must be a flat list with one number for each image; "
                f"got {weights.dtype} of shape {weights.shape}."
            )
        self._values, self._used = weights.astype(np.float64), 0
        if not (np.isfinite(self._values) & (self._values >= 0)).all():
            raise ValueError(
                "sample_weight must be finite and not negative, "
                f"but runs from {self._values.min()} to {self._values.max()}."
            )

    def reorder(self, order: list[int]) -> None:
        """Hand out the next weights by these indices, as that is how their images will come."""
        if self._values.ndim and self._used + len(order) <= len(self._values):
            self._values[self._used : self._used + len(order)] = self._values[self._used :][order]

    def take(self, n_images: int) -> np.ndarray:
        if self._values.ndim == 0:
            return np.full(n_images, self._values)
        self._used += n_images
        if self._used > len(self._values):
            raise self._mismatch("at least ")
        return self._values[self._used - n_images : self._used]

    def check_all_used(self) -> None:
        if self._values.ndim and self._used < len(self._values):
            raise self._mismatch("")

    def _mismatch(self, qualifier: str) -> ValueError:
        return ValueError(
            f"sample_weight has {self._values.size} values, but X has "
            f"{qualifier}{self._used} images. Give one weight for each image."
        )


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

    def __init__(self, kind: Kind, spec: FitSpec, has_channels: bool) -> None:
        self._kind, self._spec, self._has_channels = kind, spec, has_channels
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
        kind, spec = self._kind, self._spec
        each, divisor = Moments.concatenate(self._moments), spec.units.divisor(kind.source)
        weights = np.concatenate(self._weights)[:, None] if self._weights else None
        means = spreads = None
        if spec.spread is not None:
            variances = each.variance(spec.ddof) / divisor**2
            own = np.sqrt(variances) if spec.spread == "std" else variances
            means = Moments.of_values(each.average(), weights).pool().divided(divisor)
            spreads = Moments.of_values(own, weights).pool()
        statistics = Statistics(
            (each if weights is None else each.weighted(weights)).pool().divided(divisor),
            means,
            spreads,
            Histogram.merge(*self._histograms).divided(divisor) if self._histograms else None,
            self._pixel_sums,
            recipe=spec.recipe,
            grey=kind.colour == "L" and self._has_channels,
            source=name,
            depths={depth: name} if (depth := kind.depth) else {},
        )
        self._clear()
        order = spec.units.channel_order(kind.n_channels, kind.colour)
        return statistics.take(order) if order else statistics


class Accumulator:
    """The state of one call to fit. A source gives it batches, and ``total`` gives the result."""

    takes_one_image = False  # as X, since it could as well be a batch of grey ones

    def __init__(
        self,
        spec: FitSpec,
        options: Options,
        backend: Backend,
        owner: str,
        earlier: Statistics = NOTHING,
        sample_weight: Any = None,
    ) -> None:
        self.spec, self.options, self.backend, self.owner = spec, options, backend, owner
        self.weights = None if sample_weight is None else Weights(sample_weight)
        self.on_progress: Callable[[int], object] | None = None
        self.on_moments: Callable[[Moments, Kind], object] | None = None
        self._statistics, self._n_images = earlier, 0
        self._n_channels = None if earlier.grey else earlier.n_channels or None
        self._is_first = True
        self._pools: dict[Kind, Pool] = {}
        # Copies of small batches that have the form of the last, with their weights and names.
        self._form: tuple[Any, ...] | None = None
        self._group: list[tuple[np.ndarray, np.ndarray | None, str]] = []

    def check(self, batch: Batch) -> None:
        """Check the whole of what is about to be added in tiles."""
        layout = self.options.layout
        # Grey and colour files mix, so merging judges their channels.
        batch.check_channels(layout, None if batch.colour else self._n_channels, self.owner)
        if self._is_first:
            batch.warn_if_wide_table(layout)
            batch.warn_if_other_layout(layout)
            if batch.name != "X":
                batch.warn_if_volume(layout)
            self._is_first = False

    def add(self, batch: Batch) -> None:
        """Check and measure whole images."""
        x, is_masked = batch.values, batch.missing is not None or batch.valid is not None
        form = (x.shape, x.dtype, batch.axes, batch.colour, batch.is_physical)
        if form != self._form:
            self.check(batch)
        elif not is_masked and 0 < math.prod(x.shape) <= _SMALL_BATCH:
            values = x if isinstance(x, np.ndarray) else self.backend.view(x)
            if isinstance(values, np.ndarray):
                self._add_to_group(values, batch)
                return
        self.add_tiles([batch], batch.length("N"))
        self._form = form

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        """Measure parts of the same images. Nothing is kept unless the last part arrives."""
        self._measure_group()
        self._form = None
        weights = None if self.weights is None else self.weights.take(n_images)
        if n_images == 0:
            return
        each_image = weights is not None or self.spec.spread is not None
        measured = None
        for tile in tiles:
            pixels = self._pixels(tile)
            kind = Kind(
                type_name(pixels.values), pixels.values.shape[1], tile.colour, tile.is_physical
            )
            # Floats of one kind may still differ in their units.
            may_differ = kind not in self._pools or kind.source not in INTEGER_RANGES
            if measured is None and may_differ and (check := self._range_check(kind, tile.name)):
                check(pixels, tile.name)
            more = self._measure(pixels, weights, each_image, [tile.name])
            measured = more if measured is None else measured.with_tile(more, each_image)
        if measured is not None:
            self._keep(measured, kind, tile.name)
            self._count(n_images)

    def on_one_thread(self) -> Callable[..., "Accumulator"]:
        """A function that makes empty accumulators like this one, and can travel to a worker."""
        backend = self.backend.on_one_thread()
        return partial(Accumulator, self.spec, self.options, backend, self.owner)

    def add_statistics(self, statistics: Statistics) -> None:
        """Take in what another accumulator has found."""
        self._statistics = self.spec.merged([self._statistics, statistics])

    def skip(self) -> None:
        """Pass over an absent image, which still has a weight."""
        if self.weights is not None:
            self.weights.take(1)

    def total(self) -> Statistics:
        if self.weights is not None:
            self.weights.check_all_used()
        self._measure_group()
        for pool in self._pools.values():
            for statistics in pool.drain():
                self.add_statistics(statistics)
        self._statistics.pixels.check_finite("X")
        return self._statistics._replace(n_images=self._statistics.n_images + self._n_images)

    def _pixels(self, batch: Batch) -> Pixels:
        pixels = batch.pixels(self.options.layout)
        if not isinstance(pixels.values, np.ndarray):
            pixels = pixels.map(self.backend.view)
        nodata = self.options.nodata
        return pixels if nodata is None else pixels.without_infinities(nodata)

    def _count(self, n_images: int) -> None:
        self._n_images += n_images
        if self.on_progress is not None:
            self.on_progress(n_images)

    def _add_to_group(self, values: np.ndarray, batch: Batch) -> None:
        weights = None if self.weights is None else self.weights.take(batch.length("N"))
        # A copy, since a generator may fill the same array again.
        self._group.append((values.copy(), weights, batch.name))
        if len(self._group) >= _MAX_BATCHES or len(self._group) * values.size >= _MAX_GROUP:
            self._measure_group()

    def _measure_group(self) -> None:
        if not self._group or self._form is None:
            return
        _, _, axes, colour, is_physical = self._form
        arrays, each_weights, names = zip(*self._group, strict=True)
        self._group = []
        if "N" in axes:
            pixels = self._pixels(Batch(np.concatenate(arrays, axes.index("N")), axes))
        else:
            pixels = self._pixels(Batch(np.array(arrays), "N" + axes))
        weights = None if self.weights is None else np.concatenate(each_weights)
        kind = Kind(type_name(pixels.values), pixels.values.shape[1], colour, is_physical)
        measured = self._measure(pixels, weights, True, names)
        moments = Moments.concatenate(list(measured.moments))
        if kind.source not in INTEGER_RANGES and (check := self._range_check(kind, names[0])):
            peaks = moments.maximum.reshape(len(names), -1).max(1)
            for number in np.flatnonzero(check.is_suspect(peaks)):
                check(self._pixels(Batch(arrays[number], axes)), names[number])
        self._keep(measured._replace(moments=[moments]), kind, names[0])
        self._count(len(pixels.values))

    def _range_check(self, kind: Kind, name: str) -> RangeCheck | None:
        units, depths = self.spec.units, self._statistics.depths
        if units.max_value is None and kind.source == "uint8" and "8-bit" in depths:
            return None  # bytes after bytes are in the same units
        try:
            units.divisor(kind.source)
        except ValueError as error:
            raise ValueError(Message(f"Cannot fit {name}: ", message_of(error))) from None
        if self.spec.mixes_units({*depths, kind.depth} - {None}):
            return None  # merging will refuse it, with a better message
        if units.max_value is None and kind.is_physical:
            return None  # one scan may well be far brighter than another
        adaptable = self.spec.has_max_value and units.max_value is not None
        brightest = brightness.of_statistics(self._statistics, units)
        return RangeCheck.of(kind.source, self.options.nodata, units, brightest, adaptable)

    def _keep(self, measured: Measurement, kind: Kind, name: str) -> None:
        if self.on_moments is not None:
            moments = Moments.concatenate(list(measured.moments))
            self.on_moments(moments, kind)
            measured = measured._replace(moments=[moments])
        # Pooled at once if it could fail to match the earlier data, so that the error names it.
        at_once = kind not in self._pools or self.spec.pixel_sums
        if kind not in self._pools:
            self._pools[kind] = Pool(kind, self.spec, "C" in self.options.layout)
        for statistics in self._pools[kind].add(measured, name, at_once):
            self.add_statistics(statistics)

    def _measure(
        self, pixels: Pixels, weights: np.ndarray | None, each_image: bool, names: Sequence[str]
    ) -> Measurement:
        backend, source = self.backend, type_name(pixels.values)
        nodata = as_held_by(source, self.options.nodata)
        moments = backend.moments(pixels, nodata, each_image)
        return Measurement(
            moments if source in INTEGER_RANGES else _checked(moments, names),
            weights,
            backend.histogram(pixels, nodata, weights) if self.spec.histogram else None,
            backend.pixel_sums(pixels, nodata, weights) if self.spec.pixel_sums else None,
        )


def _checked(groups: Iterable[Moments], names: Sequence[str]) -> Iterator[Moments]:
    """The images belong to the names in equal numbers."""
    for moments in groups if len(names) == 1 else [Moments.concatenate(list(groups))]:
        if not moments.is_finite():
            n_rows = len(moments.weight) // len(names)
            for number, name in enumerate(names):
                rows = slice(number * n_rows, (number + 1) * n_rows)
                Moments(*[field[rows] for field in moments]).check_finite(name)
        yield moments

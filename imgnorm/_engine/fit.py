"""Fitting: from batches to ``Statistics``."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._core import mismatch
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, to_numpy, type_name
from imgnorm._core.formula import Options
from imgnorm._core.histogram import Histogram
from imgnorm._core.layout import Names, to_canonical
from imgnorm._core.messages import LayoutWarning, Message, RangeWarning, message_of, report
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.pixels import Pixels
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.units import Units
from imgnorm._engine.batch import Batch

# Pool in groups: the cost is per call, not per image. These bound a group's memory.
_MAX_BATCHES = 256
_MAX_ROWS = 8192  # of moments, times their channels
_MAX_KEYS = 1 << 20  # in histograms

_DEPTHS = {"uint8": "8-bit", "int8": "8-bit", "uint16": "16-bit", "int16": "16-bit"}

# Measuring costs about the same for one small image as for dozens, so those go in groups.
_SMALL_BATCH = 1 << 16  # elements
_MAX_GROUP = 1 << 20  # elements


class FitSpec(NamedTuple):
    """Each channel's moments are always measured. This says in which units, and what else."""

    units: Units = Units()
    spread: str | None = None  # of each image, to be averaged: "variance" or "std"
    ddof: float = 0
    histogram: bool = False
    pixel_sums: bool = False
    has_max_value: bool = False  # whether messages can offer it as a cure
    on_mismatch: str = "raise"

    @property
    def recipe(self) -> dict[str, object]:
        """What must stay the same for statistics to add up. Pickles hold it as it is."""
        order = self.units.model_order or self.units.input_order
        return {
            "spread": self.spread or "pooled",
            "ddof": self.ddof if self.spread else None,
            "percentiles": self.histogram,
            "order": None if order in ("RGB", "RGBA") else order,
        }

    def merged(self, parts: Iterable[Statistics]) -> Statistics:
        """The parts as one, if they are in the same units."""
        total = NOTHING
        for part in parts:
            total, earlier = total.merge(part), total
            if earlier is not NOTHING and self.on_mismatch != "ignore":
                found = mismatch.mixed_units(earlier, part, self.units, self.has_max_value)
                report(self.on_mismatch, found, RangeWarning)
        return total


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
    max_value: float | None
    scales: str | None

    @classmethod
    def of(cls, batch: Batch, pixels: Pixels) -> "Kind":
        declared = batch.colour, batch.is_physical, batch.max_value, batch.scales
        return cls(type_name(pixels.values), pixels.values.shape[1], *declared)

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
            pooled = Moments.concatenate([ours, theirs]).pool()
            moments = Moments(*[field[None] for field in pooled])
        histogram = self.histogram and other.histogram and self.histogram.merge(other.histogram)
        return self._replace(moments=[moments], histogram=histogram)


class Pool:
    """The measurements of one kind that are not yet part of the statistics."""

    def __init__(self, kind: Kind, spec: FitSpec, has_channels: bool, name: str) -> None:
        self._kind, self._spec, self._has_channels = kind, spec, has_channels
        self._units = spec.units.declaring(kind.max_value)
        try:
            self._divisor = self._units.divisor(kind.source)
        except ValueError as error:
            raise ValueError(Message(f"Cannot fit {name}: ", message_of(error))) from None
        self._clear()

    def _clear(self) -> None:
        self._moments: list[Moments] = []
        self._names: list[str] = []  # of each row
        self._weights: list[np.ndarray] = []
        self._histograms: list[Histogram] = []
        self._pixel_sums: PixelSums | None = None
        self._n_keys = 0

    def add(
        self, measured: Measurement, names: Sequence[str], at_once: bool
    ) -> Iterator[Statistics]:
        """Give statistics whenever the pool is full, or else ``at_once``.

        The rows belong to the names in equal numbers.
        """
        self._pixel_sums = measured.pixel_sums
        if measured.histogram is not None:
            self._histograms.append(measured.histogram)
            self._n_keys += measured.histogram.n_keys
        start = 0
        for moments in measured.moments:
            n_rows = len(moments.weight)
            self._moments.append(moments)
            self._names += [name for name in names for _ in range(n_rows // len(names))]
            if measured.weights is not None:
                self._weights.append(measured.weights[start : start + n_rows])
                start += n_rows
            n_values = len(self._names) * self._kind.n_channels
            is_full = len(self._moments) >= _MAX_BATCHES or n_values >= _MAX_ROWS
            if at_once or is_full or self._n_keys >= _MAX_KEYS:
                yield from self.drain()

    def drain(self) -> list[Statistics]:
        if not self._moments:
            return []
        kind, spec, divisor, name = self._kind, self._spec, self._divisor, self._names[0]
        each = Moments.concatenate(self._moments)
        weights = np.concatenate(self._weights)[:, None] if self._weights else None
        means = spreads = None
        if spec.spread is not None:
            variances = each.variance(spec.ddof) / divisor**2
            own = np.sqrt(variances) if spec.spread == "std" else variances
            means = Moments.of_values(each.average(), weights).pool().divided(divisor)
            spreads = Moments.of_values(own, weights).pool()
        each = each if weights is None else each.weighted(weights)
        pooled = each.pool()
        if spec.on_mismatch != "ignore":
            found = mismatch.wrong_moments(each, pooled, kind.source, self._units, self._names)
            report(spec.on_mismatch, found, RangeWarning)
        statistics = Statistics(
            pooled.divided(divisor),
            means,
            spreads,
            Histogram.merge(*self._histograms).divided(divisor) if self._histograms else None,
            self._pixel_sums,
            recipe=spec.recipe,
            grey=kind.colour == "L" and self._has_channels,
            source=name,
            depths={depth: name} if (depth := kind.depth) else {},
            scales={} if kind.scales is None else {kind.scales: name},
        )
        self._clear()
        order = spec.units.channel_order(kind.n_channels, kind.colour)
        return [statistics.take(order) if order else statistics]


class Accumulator:
    """The state of one call to fit. A source gives it batches, and ``total`` gives the result."""

    takes_one_image = False  # as X, since it could as well be a batch of grey ones
    needs_order = False  # whether it must be given every image itself, whole and in X's order

    def __init__(
        self,
        spec: FitSpec,
        options: Options,
        backend: Backend,
        owner: str,
        earlier: Statistics = NOTHING,
        sample_weight: object = None,
    ) -> None:
        self.spec, self.options, self.backend, self.owner = spec, options, backend, owner
        self.weights = None if sample_weight is None else Weights(sample_weight)
        self.names = Names()  # of the first DataArray, which the others follow
        self.items_are_samples = False  # as a Dataset's are, and never batches
        self.on_progress: Callable[[int], object] | None = None
        self._statistics, self._n_images = earlier, 0
        self._n_channels = None if earlier.grey else earlier.n_channels or None
        self._is_first = self._n_channels is None
        self._pools: dict[Kind, Pool] = {}
        # Copies of small batches that have the form of the last, with their weights and names.
        self._form: tuple[object, ...] | None = None
        self._last: tuple[str, Kind] | None = None
        self._held: np.ndarray | None = None
        self._held_weights: list[np.ndarray] = []
        self._held_names: list[str] = []

    @property
    def needs_whole_images(self) -> bool:
        return self.needs_order or self.spec.pixel_sums

    def check(self, batch: Batch) -> None:
        """Check the whole of what is about to be added in tiles."""
        options = self.options
        # Grey and colour files mix, so merging judges their channels.
        batch.check_channels(options.layout, None if batch.colour else self._n_channels, self.owner)
        if self._is_first:
            batch.check_shape(options)
            if self.items_are_samples:
                found = mismatch.wrong_sample(tuple(batch.values.shape), batch.axes, batch.name)
                report(options.on_mismatch, found, LayoutWarning)
            self._is_first = False

    def add(self, batch: Batch) -> None:
        """Check and measure whole images."""
        x, is_masked = batch.values, batch.missing is not None or batch.valid is not None
        declared = (batch.colour, batch.is_physical, batch.max_value, batch.scales)
        form = (x.shape, x.dtype, batch.axes, declared)
        if form != self._form:
            self.check(batch)
        elif not (is_masked or self.needs_order) and 0 < math.prod(x.shape) <= _SMALL_BATCH:
            values = x if isinstance(x, np.ndarray) else self.backend.view(x)
            if isinstance(values, np.ndarray):
                self._hold(values, batch)
                return
        self.add_tiles([batch], batch.length("N"))
        self._form = form

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        """Measure parts of the same images. Nothing is kept unless the last part arrives."""
        self._measure_held()
        self._form = None
        weights = None if self.weights is None else self.weights.take(n_images)
        if n_images == 0:
            return
        each_image = weights is not None or self.spec.spread is not None
        measured = None
        for tile in tiles:
            pixels = self._pixels(tile)
            more = self._measure(pixels, weights, each_image, [tile.name])
            measured = more if measured is None else measured.with_tile(more, each_image)
        if measured is not None:
            self._last = tile.axes, Kind.of(tile, pixels)
            self.keep(measured, self._last[1], [tile.name], n_images)

    def function_for(self, x: np.ndarray) -> Callable[[np.ndarray, Statistics], Statistics] | None:
        """Having taken ``x``, a short way to add more of its form, if no rule needs its values."""
        spec, layout, source = self.spec, self.options.layout, type_name(x)
        is_plain = self.options.nodata is spec.units.input_order is None and x.ndim == len(layout)
        needs_tables = spec.spread or spec.histogram or spec.pixel_sums
        if source not in IMAGE_TYPES or needs_tables or not is_plain:
            return None
        view, divisor = to_canonical(layout, layout), spec.units.divisor(source)
        if spec.units.max_value is not None and divisor < INTEGER_RANGES[source][1]:
            return None
        add, n_images = self.backend.bind_running_moments(view(x), divisor), len(view(x))
        if add is None:
            return None
        return lambda x, earlier: earlier._replace(
            pixels=add(view(x), earlier.pixels), n_images=earlier.n_images + n_images
        )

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

    def flush(self) -> None:
        """Measure and pool whatever has been held back."""
        self._measure_held()
        for pool in self._pools.values():
            for statistics in pool.drain():
                self.add_statistics(statistics)

    def total(self) -> Statistics:
        if self.weights is not None:
            self.weights.check_all_used()
        self.flush()
        self._statistics.pixels.check_finite("X")
        return self._statistics._replace(n_images=self._statistics.n_images + self._n_images)

    def keep(self, measured: Measurement, kind: Kind, names: Sequence[str], n_images: int) -> None:
        if len(names) > 1:
            measured = measured._replace(moments=[Moments.concatenate(list(measured.moments))])
        # Pooled at once if it could fail to match the earlier data, so that the error names it.
        at_once = kind not in self._pools or self.spec.pixel_sums
        if kind not in self._pools:
            self._pools[kind] = Pool(kind, self.spec, "C" in self.options.layout, names[0])
        for statistics in self._pools[kind].add(measured, names, at_once):
            self.add_statistics(statistics)
        self._n_images += n_images
        if self.on_progress is not None:
            self.on_progress(n_images)

    def _pixels(self, batch: Batch) -> Pixels:
        pixels = batch.pixels(self.options.layout)
        if not isinstance(pixels.values, np.ndarray):
            pixels = pixels.map(self.backend.view)
        return pixels.marking(self.options.nodata)

    def _hold(self, values: np.ndarray, batch: Batch) -> None:
        if self._held is None:  # each in the memory order of the first, which is quick to copy
            n_held, like = min(_MAX_GROUP // values.size, _MAX_BATCHES), np.empty_like(values)
            strides = (like.nbytes, *like.strides)
            self._held = np.ndarray((n_held, *like.shape), like.dtype, strides=strides)
        self._held[len(self._held_names)] = values
        self._held_names.append(batch.name)
        if self.weights is not None:
            self._held_weights.append(self.weights.take(batch.length("N")))
        if len(self._held_names) == len(self._held):
            self._measure_held()

    def _measure_held(self) -> None:
        if self._held is None or self._last is None:
            return
        (axes, kind), names = self._last, self._held_names
        values = self._held[: len(names)]
        weights = np.concatenate(self._held_weights) if self._held_weights else None
        self._held, self._held_names, self._held_weights = None, [], []
        if "N" in axes:
            values = np.moveaxis(values, 1 + axes.index("N"), 1)
            values = values.reshape(-1, *values.shape[2:])
        pixels = self._pixels(Batch(values, "N" + axes.replace("N", "")))
        self.keep(self._measure(pixels, weights, True, names), kind, names, len(values))

    def _measure(
        self, pixels: Pixels, weights: np.ndarray | None, each_image: bool, names: Sequence[str]
    ) -> Measurement:
        return self._with_tables(self._moments(pixels, each_image, names), pixels, weights)

    def _moments(self, pixels: Pixels, each_image: bool, names: Sequence[str]) -> Iterable[Moments]:
        source = type_name(pixels.values)
        moments = self.backend.moments(pixels, self.options.nodata_in(source), each_image)
        return moments if source in INTEGER_RANGES else _checked(moments, names)

    def _with_tables(
        self, moments: Iterable[Moments], pixels: Pixels, weights: np.ndarray | None
    ) -> Measurement:
        backend, nodata = self.backend, self.options.nodata_in(type_name(pixels.values))
        return Measurement(
            moments,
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
                moments.select(slice(number * n_rows, (number + 1) * n_rows)).check_finite(name)
        yield moments

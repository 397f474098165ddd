"""The accumulator, which turns the batches of one call to ``fit`` into ``Statistics``."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._backends.cpu.moments import pooled
from imgnorm._core import fit_rules, shape_rules
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, to_numpy, type_name
from imgnorm._core.census import Census, are_bytes_over_255
from imgnorm._core.layout import Names, to_canonical
from imgnorm._core.messages import LayoutWarning, report
from imgnorm._core.moments import Moments
from imgnorm._core.options import Options
from imgnorm._core.pixels import Pixels
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.measurements import MAX_POOLED_BATCHES, FitSpec, Kind, Measurement, Pool
from imgnorm._engine.rows import weight_cursor
from imgnorm._engine.tables import with_tables

# Measuring costs about the same for one small image as for dozens. So batches of up to the first
# size are stacked, up to the second, which makes a fit of small images 9 times as fast.
_MAX_SMALL_BATCH = 1 << 16  # elements
_MAX_STACK = 1 << 20  # elements

# A sample of this many pixels along each axis has several levels, unless the image is nearly flat.
_SAMPLES_PER_AXIS = 4

AddArray = Callable[[np.ndarray, Statistics], Statistics]


class Accumulator:
    """The state of one call to fit. A source adds batches, and ``finish`` gives the result."""

    # Whether X may be one image without N. For fit that could as well be a batch of grey images.
    takes_one_image = False
    # Whether it must be given every image itself, whole and in X's order.
    needs_order = False

    def __init__(
        self,
        spec: FitSpec,
        options: Options,
        backend: Backend,
        owner: str,
        earlier: Statistics = NOTHING,
        sample_weight: object = None,
    ) -> None:
        self.spec = spec
        self.options = options
        self.backend = backend
        self.owner = owner
        self.weights = None if sample_weight is None else weight_cursor(sample_weight)
        self.names = Names()  # of the first DataArray, which the others follow
        self.items_are_samples = False  # as a Dataset's are, and never batches
        self.gets_one_batch = False  # as when X is one array in memory
        self.on_progress: Callable[[int], object] | None = None

        self._earlier = earlier
        self._statistics = earlier
        self._n_images = 0
        self._pools: dict[Kind, Pool] = {}
        # The number of channels that arrays must have, once it is known.
        self._n_channels = None
        if earlier.n_channels and not earlier.grey:
            self._n_channels = earlier.n_channels
        self._must_check_shape = self._n_channels is None
        # What the last batch was like, and the small batches like it that wait to be measured.
        self._last_signature: tuple[object, ...] | None = None
        self._stack: _Stack | None = None

    @property
    def needs_whole_images(self) -> bool:
        return self.needs_order or self.spec.pixel_sums or self.spec.landmarks

    def check(self, batch: Batch) -> None:
        """Check the shape of a batch. Call it on the whole of what will be added in tiles."""
        # Grey and colour files may be mixed, so their channels are compared when they are merged.
        n_channels = None if batch.colour else self._n_channels
        batch.check_channels(self.options.layout, n_channels, self.owner)
        if not self._must_check_shape:
            return
        batch.check_shape(self.options)
        if self.items_are_samples:
            finding = shape_rules.wrong_sample(tuple(batch.values.shape), batch.axes, batch.name)
            report(self.options.on_mismatch, finding, LayoutWarning)
        self._must_check_shape = False

    def add(self, batch: Batch) -> None:
        """Check and measure whole images."""
        x = batch.values
        declared = (batch.colour, batch.is_physical, batch.max_value, batch.scales)
        signature = (x.shape, x.dtype, batch.axes, declared)
        if signature != self._last_signature:
            self.check(batch)
        elif self._add_to_stack(batch):
            return
        self.add_tiles([batch], batch.length("N"))
        self._last_signature = signature

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        """Measure parts of the same images. Nothing is kept unless the last part arrives."""
        self._measure_stack()
        self._last_signature = None
        weights = None if self.weights is None else self.weights.take(n_images)
        if n_images == 0:
            return
        measured = None
        for tile in tiles:
            if measured is None:
                measured = self.measure(tile, weights, self.needs_each_image(tile))
            else:
                measured = measured.with_tile(self.measure(tile, weights, measured.kind.each_image))
        if measured is not None:
            self.add_measurement(measured, [tile.name])

    def needs_each_image(self, batch: Batch) -> bool:
        """Tell whether the batch's images need moments of their own, or can be pooled at once."""
        if self.weights is not None or self.spec.spread is not None:
            return True
        # The census judges each float image, unless they are only the rows of a table.
        if self.spec.on_mismatch == "ignore" or type_name(batch.values) in INTEGER_RANGES:
            return False
        return math.prod(batch.values.shape) > batch.length("N") * batch.length("C")

    def measure(
        self, batch: Batch, weights: np.ndarray | None, each_image: bool, names: Sequence[str] = ()
    ) -> Measurement:
        """Measure a batch or a tile, and keep nothing. ``names`` are those of stacked batches."""
        batch = self._in_colour_if_needed(batch)
        pixels = self._pixels(batch)
        names = names or [batch.name]
        moments = self._moments(pixels, each_image, names)
        if each_image and self._may_skip_census():
            rows = Moments.concatenate(list(moments))
            each_image = fit_rules.needs_each_image(rows, self.spec.units)
            moments = [rows if each_image else pooled(rows)]
        kind = Kind.of(batch, pixels, each_image)
        were_bytes = bool(self._find_bytes_over_255(pixels, kind, weights).any())
        measured = Measurement(kind, len(pixels.values), moments, weights, were_bytes=were_bytes)
        return self._with_tables(measured, pixels, names)

    def add_measurement(self, measured: Measurement, names: Sequence[str]) -> None:
        """Take in the measurement of the batches with these names."""
        if len(names) > 1:
            measured = measured._replace(moments=[Moments.concatenate(list(measured.moments))])
        kind = measured.kind
        # What could fail to match the earlier data is merged at once, so that the error names it.
        at_once = kind not in self._pools or self.spec.pixel_sums
        if kind not in self._pools:
            self._pools[kind] = Pool(kind, self.spec, "C" in self.options.layout, names[0])
        for statistics in self._pools[kind].add(measured, names, at_once):
            self.add_statistics(statistics)
        self._n_images += measured.n_images
        if self.on_progress is not None:
            self.on_progress(measured.n_images)

    def add_statistics(self, statistics: Statistics) -> None:
        """Take in the ``total`` of another accumulator."""
        self._statistics = self.spec.merged([self._statistics, statistics])

    def skip(self) -> None:
        """Pass over an absent image, which still has a weight."""
        if self.weights is not None:
            self.weights.take(1)

    def flush(self) -> None:
        """Measure and pool whatever has been held back."""
        self._measure_stack()
        for pool in self._pools.values():
            for statistics in pool.drain():
                self.add_statistics(statistics)

    def total(self) -> Statistics:
        """Return the statistics so far, with their census, for another accumulator to take in."""
        if self.weights is not None:
            self.weights.check_count()
        self.flush()
        self._statistics.pixels.check_finite("X")
        return self._statistics._replace(n_images=self._statistics.n_images + self._n_images)

    def finish(self) -> Statistics:
        """Judge all that this call has seen, and return the statistics."""
        statistics = self.total()
        self.spec.judge(statistics.census, self._earlier)
        return statistics._replace(census=Census())

    def on_one_thread(self) -> Callable[..., "Accumulator"]:
        """Return a function that makes empty accumulators like this one. It can be pickled."""
        backend = self.backend.on_one_thread()
        return partial(Accumulator, self.spec, self.options, backend, self.owner)

    def shortcut_for(self, x: np.ndarray) -> AddArray | None:
        """Return a fast function that adds arrays of x's shape and type, or None.

        It serves small integer images whose values no rule needs to see, after x itself has been
        added in the ordinary way. It makes a run of ``partial_fit`` 2.7 times as fast.
        """
        spec = self.spec
        layout = self.options.layout
        source = type_name(x)
        if source not in IMAGE_TYPES or x.ndim != len(layout):
            return None
        if spec.spread or spec.needs_tables:
            return None
        if self.options.nodata is not None or spec.units.input_order is not None:
            return None
        divisor = spec.units.divisor(source)
        may_exceed_max_value = divisor < INTEGER_RANGES[source][1]
        if spec.units.max_value is not None and may_exceed_max_value:
            return None

        view = to_canonical(layout, layout)
        n_images = len(view(x))
        add_moments = self.backend.bind_running_moments(view(x), divisor)
        if add_moments is None:
            return None

        def add_array(x: np.ndarray, earlier: Statistics) -> Statistics:
            moments = add_moments(view(x), earlier.pixels)
            return earlier._replace(pixels=moments, n_images=earlier.n_images + n_images)

        return add_array

    def _pixels(self, batch: Batch) -> Pixels:
        """Return the batch as the back end reads it, with every missing pixel marked."""
        pixels = batch.pixels(self.options.layout)
        if not isinstance(pixels.values, np.ndarray):
            pixels = pixels.map(self.backend.view)
        return pixels.marking(self.options.nodata)

    def _moments(self, pixels: Pixels, each_image: bool, names: Sequence[str]) -> Iterable[Moments]:
        """Measure the moments of some pixels. Floats are refused if any is infinite."""
        source = type_name(pixels.values)
        moments = self.backend.moments(pixels, self.options.nodata_in(source), each_image)
        if source in INTEGER_RANGES:
            return moments
        return _checked_for_infinity(moments, names)

    def _may_skip_census(self) -> bool:
        """Tell whether one batch is all the data, and only the census asks for its images' moments.

        A census costs as much as measuring a few images, which makes a small fit twice as slow.
        """
        if not self.gets_one_batch or self._earlier is not NOTHING:
            return False
        return self.weights is None and self.spec.spread is None

    def _find_bytes_over_255(
        self, pixels: Pixels, kind: Kind, weights: np.ndarray | None
    ) -> np.ndarray:
        """Tell for each image whether a few of its floats are bytes that were divided by 255."""
        values = pixels.values
        is_judged = kind.each_image and self.spec.on_mismatch != "ignore"
        if not is_judged or kind.source not in ("float32", "float64") or 0 in values.shape:
            return np.zeros(len(values), bool)
        steps = [math.ceil(length / _SAMPLES_PER_AXIS) for length in values.shape[2:]]
        index = (slice(None), 0, *[slice(step // 2, None, step) for step in steps])
        sample = to_numpy(values[index]).reshape(len(values), -1)
        found = are_bytes_over_255(sample)
        return found if weights is None else found & (weights > 0)

    def _in_colour_if_needed(self, batch: Batch) -> Batch:
        """Return a grey picture as RGB, if each of three channels has a stretch of its own."""
        stretch = self.spec.stretch
        return batch.in_colour() if isinstance(stretch, tuple) and len(stretch) == 3 else batch

    def _with_tables(
        self, measured: Measurement, pixels: Pixels, names: Sequence[str]
    ) -> Measurement:
        """Add to a measurement whatever the normaliser needs beside the moments."""
        if not self.spec.needs_tables:
            return measured
        nodata = self.options.nodata_in(measured.kind.source)
        return with_tables(measured, pixels, nodata, self.spec, self.backend, names)

    def _add_to_stack(self, batch: Batch) -> bool:
        """Keep a copy of a small batch, to be measured with others. Tell whether that was done."""
        if self.needs_order or batch.missing is not None or batch.valid is not None:
            return False
        values = batch.values
        if not 0 < math.prod(values.shape) <= _MAX_SMALL_BATCH:
            return False
        if not isinstance(values, np.ndarray):
            values = self.backend.view(values)
            if not isinstance(values, np.ndarray):
                return False

        if self._stack is None:
            self._stack = _Stack(batch._replace(values=values))
        weights = None if self.weights is None else self.weights.take(batch.length("N"))
        self._stack.append(values, batch.name, weights)
        if self._stack.is_full:
            self._measure_stack()
        return True

    def _measure_stack(self) -> None:
        """Measure, in one call, the small batches that have been held back."""
        stack = self._stack
        if stack is None:
            return
        self._stack = None
        measured = self.measure(stack.as_batch(), stack.weights(), True, stack.names)
        self.add_measurement(measured, stack.names)


class _Stack:
    """Copies of small batches that all have the shape and the type of the first."""

    def __init__(self, first: Batch) -> None:
        self._first = first
        self.names: list[str] = []
        self._weights: list[np.ndarray] = []
        # Each copy has the memory order of the first, which makes copying quick.
        like = np.empty_like(first.values)
        capacity = min(_MAX_STACK // like.size, MAX_POOLED_BATCHES)
        strides = (like.nbytes, *like.strides)
        self._copies = np.ndarray((capacity, *like.shape), like.dtype, strides=strides)

    @property
    def is_full(self) -> bool:
        return len(self.names) == len(self._copies)

    def append(self, values: np.ndarray, name: str, weights: np.ndarray | None) -> None:
        self._copies[len(self.names)] = values
        self.names.append(name)
        if weights is not None:
            self._weights.append(weights)

    def weights(self) -> np.ndarray | None:
        return np.concatenate(self._weights) if self._weights else None

    def as_batch(self) -> Batch:
        """Return all the images as one batch, with N first."""
        axes = self._first.axes
        values = self._copies[: len(self.names)]
        if "N" in axes:
            values = np.moveaxis(values, 1 + axes.index("N"), 1)
            values = values.reshape(-1, *values.shape[2:])
        return self._first._replace(values=values, axes="N" + axes.replace("N", ""))


def _checked_for_infinity(groups: Iterable[Moments], names: Sequence[str]) -> Iterator[Moments]:
    """Pass moments on, and name the batch that has made any of them infinite.

    ``names`` are those of the batches that were measured, which have equally many images.
    """
    if len(names) > 1:
        groups = [Moments.concatenate(list(groups))]
    for moments in groups:
        if not moments.is_finite():
            n_rows = len(moments.weight) // len(names)
            for number, name in enumerate(names):
                rows = slice(number * n_rows, (number + 1) * n_rows)
                moments.select(rows).check_finite(name)
        yield moments

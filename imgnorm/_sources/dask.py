"""Dask arrays and bags, on whichever scheduler is current."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_instance, is_tensor, numpy_type, to_numpy
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import rearrange
from imgnorm._core.statistics import Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.checks import History
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.measurements import FitSpec, Measurement
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource, LazyArraySource
from imgnorm._sources.base import Source
from imgnorm._sources.detect import is_dask_array
from imgnorm._sources.lists import StreamSource
from imgnorm._sources.record_source import names_an_entry
from imgnorm._sources.tiles import axes_to_keep_whole

# A task merges about this many results: few enough to hold, and enough for a shallow tree.
_FAN_IN = 16


class _DaskProgressMixin:
    """Shows the progress of Dask's tasks, since no accumulator here sees the images go by."""

    def progress_bar(self, accumulator: Accumulator) -> Any:
        from tqdm.dask import TqdmCallback

        return TqdmCallback(desc="Fitting")


class DaskArraySource(_DaskProgressMixin, LazyArraySource):
    """A Dask array, which is measured and transformed a block at a time."""

    accepts = staticmethod(is_dask_array)

    def load(self, plan: Plan | None = None) -> ArraySource:
        return self._in_memory(self.X.compute())

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        if self.is_entry:  # small, and not worth a graph
            self.load().measure(accumulator, mask)
            return
        batch = self.batch(single=accumulator.takes_one_image)
        batch = batch._replace(values=_rechunked(batch, accumulator.needs_whole_images))
        accumulator.check(batch)
        if mask is not None:
            mask = masks.check(mask, batch)
            mask_axes = masks.axes_of_mask(mask, batch.axes)
            mask = _in_blocks_like(batch.values, batch.axes, mask, mask_axes)
            mask = rearrange(mask, mask_axes, batch.axes)
        if accumulator.needs_order:
            _measure_in_order(accumulator, batch, mask)
        else:
            _measure_as_tree(accumulator, batch, mask)

    def _apply_in_parts(
        self, plan: Plan, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Any:
        """Return a lazy array. It holds the plan, so refitting the estimator does not change it."""
        import dask.array

        if out is not None:
            raise ValueError(
                "The result for a Dask array is lazy, so it takes no out. "
                "Use dask.array.store(normalizer.transform(X), out)."
            )
        X = _rechunked(batch, plan.formula.needs_whole_images or terms is not None)
        axes = batch.axes
        result = plan.describe(batch)
        plan = replace(plan, copy=True, backend=plan.backend.on_one_thread())

        # Each block is told the numbers of its images, to select their terms by.
        image_numbers = None
        if "N" in axes:
            _try_on_no_images(plan, batch)
            if terms is not None:
                chunks = (X.chunks[axes.index("N")],)
                image_numbers = dask.array.from_array(np.arange(batch.length("N")), chunks)
        # The flags stand in the graph as single values, one for each block.
        is_first_block = np.zeros(X.numblocks, bool)
        is_first_block.flat[0] = True
        new_axes = {letter: 1 for letter in result.axes if letter not in axes}
        return dask.array.blockwise(
            partial(_transform_block, plan, batch._replace(values=None), terms),
            result.axes,
            *(X, axes),
            *(dask.array.from_array(is_first_block, 1), axes),
            *(image_numbers, None if image_numbers is None else "N"),
            align_arrays=False,
            new_axes=new_axes,
            concatenate=True,
            token="imgnorm",
            meta=np.empty((0,) * len(result.axes), numpy_type(result.dtype)),
        )


class DaskBagSource(_DaskProgressMixin, StreamSource):
    """A Dask bag, each of whose partitions is measured as a stream."""

    @staticmethod
    def accepts(X: object) -> bool:
        return is_instance(X, "dask.bag", "Bag")

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        if accumulator.needs_order:
            raise ValueError(
                "A Dask bag's images come in no order, which groups and per-image statistics need. "
                "Pass iter(bag), or use bag.map(norm.statistics)."
            )
        has_mask_arrays = mask is not None and not names_an_entry(mask)
        if accumulator.weights is not None or has_mask_arrays:
            raise ValueError(
                "A Dask bag takes no sample_weight or mask. Use a Dask array for them."
            )
        measure = partial(_measure_partition, self.open_part, accumulator.on_one_thread(), mask)
        total = self.X.reduction(measure, accumulator.spec.merged, split_every=_FAN_IN)
        # Without a cluster a bag would start processes, but threads are enough for the kernels.
        accumulator.add_statistics(total.to_delayed().compute())


def _measure_partition(
    open_source: Callable[..., Source],
    make_accumulator: Callable[..., Accumulator],
    mask: object,
    partition: Iterable[Any],
) -> Statistics:
    """Return the statistics of one partition of a bag."""
    accumulator = make_accumulator()
    options = accumulator.options
    open_source(iter(partition), options.layout, key=options.key).measure(accumulator, mask)
    return accumulator.total()


def _try_on_no_images(plan: Plan, batch: Batch) -> None:
    """Transform an empty batch, so that bad parameters fail now and not when Dask computes."""
    shape = list(batch.values.shape)
    shape[batch.axes.index("N")] = 0
    plan(batch._replace(values=np.empty(shape, batch.values.dtype)))


def _measure_in_order(accumulator: Accumulator, batch: Batch, mask: Array | None) -> None:
    """Compute one block of whole images at a time, for an accumulator that needs their order."""
    import dask.array

    X = batch.values
    mask_blocks = itertools.repeat(None)
    if mask is not None:
        mask_blocks = dask.array.broadcast_to(mask, X.shape, X.chunks).blocks.ravel()
    for block, mask_block in zip(X.blocks.ravel(), mask_blocks, strict=False):
        accumulator.add(masks.attach(mask_block, _as_batch(block.compute(), batch)))


def _measure_as_tree(accumulator: Accumulator, batch: Batch, mask: Array | None) -> None:
    """Measure each block where it is, join the blocks of the same images, and then merge all.

    The first step is blockwise, so Dask fuses it with reading the block.
    """
    import dask.array

    X = batch.values
    axes = batch.axes
    weights = None
    if accumulator.weights is not None:
        weights = rearrange(accumulator.weights.take(batch.length("N")), "N", axes)
        accumulator.weights.check_count()
        weights = _in_blocks_like(X, axes, weights, axes)

    meta = np.empty((0,) * X.ndim, object)
    make_accumulator = accumulator.on_one_thread()
    each_image = accumulator.needs_each_image(batch)
    measure = partial(_measure_block, make_accumulator, batch._replace(values=None), each_image)
    parts = dask.array.map_blocks(measure, X, mask, weights, chunks=(1,) * X.ndim, meta=meta)

    pixel_axes = tuple(axis for axis, letter in enumerate(axes) if letter != "N")
    if any(X.numblocks[axis] > 1 for axis in pixel_axes):
        parts = _reduce(parts, _join_tiles, pixel_axes)
    parts = parts.map_blocks(partial(_to_statistics, make_accumulator), meta=meta)
    total = _reduce(parts, partial(_merge_statistics, accumulator.spec), tuple(range(X.ndim)))
    accumulator.add_statistics(total.compute().item())


def _reduce(parts: Array, combine: Callable[..., np.ndarray], axes: tuple[int, ...]) -> Array:
    """Combine the results of blocks along some axes, about ``_FAN_IN`` at a time.

    Each block of ``parts`` is an array that holds one Python object, such as a measurement.
    """
    import dask.array

    # Dask's fan-in is for each axis, so the axes that have several blocks share it out.
    n_cut_axes = max(sum(parts.numblocks[axis] > 1 for axis in axes), 1)
    fan_in = max(int(_FAN_IN ** (1 / n_cut_axes)), 2)
    return dask.array.reduction(
        parts,
        combine,
        combine,
        axis=axes,
        keepdims=True,
        dtype=object,
        split_every=dict.fromkeys(axes, fan_in),
        meta=parts._meta,
    )


def _as_batch(block: Array, template: Batch) -> Batch:
    """Return a computed block as a batch that declares what the whole array does."""
    return ArraySource(block, template.axes).batch()._replace(scales=template.scales)


def _measure_block(
    make_accumulator: Callable[..., Accumulator],
    template: Batch,
    each_image: bool,
    block: Array,
    mask: np.ndarray | None,
    weights: np.ndarray | None,
) -> np.ndarray:
    """Measure one block, and return its ``Measurement`` in a box."""
    batch = masks.attach(mask, _as_batch(block, template))
    if weights is not None:
        weights = weights.ravel()
    measured = make_accumulator().measure(batch, weights, each_image)
    # The moments may be a generator, which cannot be sent to another worker.
    measured = measured._replace(moments=list(measured.moments))
    return _boxed(measured, block.ndim)


def _join_tiles(parts: np.ndarray, axis: object, keepdims: bool) -> np.ndarray:
    """Join the boxed measurements of blocks of the same images. Dask sets the signature."""
    return _boxed(reduce(Measurement.with_tile, parts.flat), parts.ndim)


def _to_statistics(make_accumulator: Callable[..., Accumulator], box: np.ndarray) -> np.ndarray:
    """Turn the measurement of some whole images into ``Statistics``.

    Dask passes only arrays between tasks, so each of the two is in an array of one element.
    """
    accumulator = make_accumulator()
    measured = box.item()
    if measured.n_images:
        accumulator.add_measurement(measured, ["X"])
    return _boxed(accumulator.total(), box.ndim)


def _merge_statistics(spec: FitSpec, parts: np.ndarray, axis: object, keepdims: bool) -> np.ndarray:
    """Merge boxed ``Statistics`` into one box. Dask sets the last two parameters."""
    return _boxed(spec.merged(parts.flat), parts.ndim)


def _boxed(value: object, ndim: int) -> np.ndarray:
    """Put an object in an array of one element, which is what Dask's reductions pass around."""
    box = np.empty(1, object)
    box[0] = value
    return box.reshape((1,) * ndim)


def _transform_block(
    plan: Plan,
    template: Batch,
    terms: PerImageTerms | None,
    block: Array,
    is_first_block: np.ndarray,
    image_numbers: np.ndarray | None,
) -> Array:
    """Transform one block, with the terms of its own images."""
    # Blocks run in any order, so only the first is checked as the start of a run is.
    if not is_first_block.item():
        plan = replace(plan, history=History(trusts_everything=True))
    if terms is not None and image_numbers is not None:
        terms = terms.select(image_numbers)
    return plan(_as_batch(block, template), None, terms)


def _rechunked(batch: Batch, whole_images: bool) -> Array:
    """Return the array with every channel in each block, and whole images if asked for."""
    import dask.config
    import dask.utils

    X = batch.values
    if any(math.isnan(length) for length in X.shape):
        raise ValueError("X has chunks of unknown size. Call X.compute_chunk_sizes() first.")
    whole = [batch.axes.index(letter) for letter in axes_to_keep_whole(batch.axes, whole_images)]
    if all(X.numblocks[axis] == 1 for axis in whole):
        return X
    joined = X.rechunk(dict.fromkeys(whole, -1))
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if math.prod(joined.chunksize) * X.itemsize <= limit:
        return joined
    # Joining would multiply the size of a block, so the other axes give way.
    return X.rechunk(tuple(-1 if axis in whole else "auto" for axis in range(X.ndim)))


def _in_blocks_like(X: Array, x_axes: str, array: Array, array_axes: str) -> Array:
    """Return a mask or weights as a Dask array that is cut where X is."""
    import dask.array

    chunks = []
    for letter, length in zip(array_axes, array.shape, strict=True):
        x_chunks = X.chunks[x_axes.index(letter)]
        is_broadcast = length != sum(x_chunks)
        chunks.append((length,) if is_broadcast else x_chunks)
    if is_dask_array(array):
        return array.rechunk(tuple(chunks))
    if is_tensor(array):
        array = to_numpy(array)
    return dask.array.from_array(array, tuple(chunks), name=False)  # a name would hash it all

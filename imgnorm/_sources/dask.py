"""Dask arrays and bags, on whichever scheduler is current."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_tensor, numpy_type, to_numpy
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import rearrange
from imgnorm._engine.batch import Batch
from imgnorm._engine.checks import History
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.measurements import FitSpec, Measurement
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource, LazyArraySource
from imgnorm._sources.detect import is_dask_array

FAN_IN = 16


class ShowsDasksProgress:
    def progress_bar(self, accumulator: Accumulator) -> Any:
        from tqdm.dask import TqdmCallback

        return TqdmCallback(desc="Fitting")


class DaskArraySource(ShowsDasksProgress, LazyArraySource):
    accepts = staticmethod(is_dask_array)

    def load(self, plan: Plan | None = None) -> ArraySource:
        return self._holding(self.X.compute())

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        if self.is_entry:  # small, and not worth a graph
            self.load().measure(accumulator, mask)
            return
        batch = self.batch(single=accumulator.takes_one_image)
        batch = batch._replace(values=_rechunked(batch, accumulator.needs_whole_images))
        accumulator.check(batch)
        if mask is not None:
            mask = masks.checked(mask, batch)
            mask_axes = masks.axes_of_mask(mask, batch.axes)
            mask = _in_blocks_like(batch.values, mask, batch.axes, mask_axes)
            mask = rearrange(mask, mask_axes, batch.axes)
        if accumulator.needs_order:
            _measure_in_order(accumulator, batch, mask)
        else:
            _measure_as_tree(accumulator, batch, mask)

    def _apply_in_parts(
        self, plan: Plan, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Any:
        """A lazy array. It holds the plan, so refitting the estimator does not change it."""
        import dask.array

        if out is not None:
            raise ValueError(
                "The result for a Dask array is lazy, so it takes no out. "
                "Use dask.array.store(normalizer.transform(X), out)."
            )
        X, axes = (
            _rechunked(batch, plan.formula.needs_whole_images or terms is not None),
            batch.axes,
        )
        result = plan.describe(batch)
        plan = replace(plan, copy=True, backend=plan.backend.on_one_thread())
        template = batch._replace(values=None)
        rows = None
        if "N" in axes:
            # On no images, so that bad parameters fail now and not when the result is computed.
            shape = [0 if letter == "N" else batch.length(letter) for letter in axes]
            plan(batch._replace(values=np.empty(shape, X.dtype)))
            if terms is not None:
                chunks = (X.chunks[axes.index("N")],)
                rows = dask.array.from_array(np.arange(batch.length("N")), chunks)
        # The flags stand in the graph as single values, one for each block.
        is_first_block = np.zeros(X.numblocks, bool)
        is_first_block.flat[0] = True
        return dask.array.blockwise(
            partial(_transform_block, plan, template, terms),
            result.axes,
            *(X, axes),
            *(dask.array.from_array(is_first_block, 1), axes),
            *(rows, None if rows is None else "N"),
            align_arrays=False,
            new_axes={"C": 1} if "C" in result.axes and "C" not in axes else None,
            concatenate=True,
            token="imgnorm",
            meta=np.empty((0,) * len(result.axes), numpy_type(result.dtype)),
        )


def _measure_in_order(accumulator: Accumulator, batch: Batch, mask: Array | None) -> None:
    """Compute one block of whole images at a time, for an accumulator that needs their order."""
    import dask.array

    X = batch.values
    mask_blocks = itertools.repeat(None)
    if mask is not None:
        mask_blocks = dask.array.broadcast_to(mask, X.shape, X.chunks).blocks.ravel()
    for block, mask_block in zip(X.blocks.ravel(), mask_blocks, strict=False):
        accumulator.add(masks.applied(mask_block, _as_batch(block.compute(), batch)))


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
        weights = _in_blocks_like(X, weights, axes, axes)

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
    """Reduce an array of boxed objects along some axes, about ``FAN_IN`` at a time."""
    import dask.array

    n_cut_axes = max(sum(parts.numblocks[axis] > 1 for axis in axes), 1)
    fan_in = max(int(FAN_IN ** (1 / n_cut_axes)), 2)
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
    batch = masks.applied(mask, _as_batch(block, template))
    if weights is not None:
        weights = weights.ravel()
    measured = make_accumulator().measure(batch, weights, each_image)
    return _boxed(measured._replace(moments=list(measured.moments)), block.ndim)


def _join_tiles(parts: np.ndarray, axis: object, keepdims: bool) -> np.ndarray:
    return _boxed(reduce(Measurement.with_tile, parts.flat), parts.ndim)


def _to_statistics(make_accumulator: Callable[..., Accumulator], box: np.ndarray) -> np.ndarray:
    accumulator = make_accumulator()
    measured = box.item()
    if measured.n_images:
        accumulator.add_measurement(measured, ["X"])
    return _boxed(accumulator.total(), box.ndim)


def _merge_statistics(spec: FitSpec, parts: np.ndarray, axis: object, keepdims: bool) -> np.ndarray:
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
    rows: np.ndarray | None,
) -> Array:
    # Blocks run in any order, so only the first counts as the start of the run for suspicions.
    if not is_first_block.item():
        plan = replace(plan, history=History(trusts_everything=True))
    if terms is not None and rows is not None:
        terms = terms.select(rows)
    return plan(_as_batch(block, template), None, terms)


def _rechunked(batch: Batch, whole_images: bool) -> Array:
    """With every channel in each block, and whole images where they are needed."""
    import dask.config
    import dask.utils

    X = batch.values
    if any(math.isnan(length) for length in X.shape):
        raise ValueError("X has chunks of unknown size. Call X.compute_chunk_sizes() first.")
    whole = [i for i, a in enumerate(batch.axes) if a == "C" or (whole_images and a != "N")]
    if all(X.numblocks[axis] == 1 for axis in whole):
        return X
    joined = X.rechunk(dict.fromkeys(whole, -1))
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if math.prod(joined.chunksize) * X.itemsize <= limit:
        return joined
    # Joining would multiply the size of a block, so the other axes give way.
    return X.rechunk(tuple(-1 if axis in whole else "auto" for axis in range(X.ndim)))


def _in_blocks_like(X: Array, array: Array, axes: str, own_axes: str) -> Array:
    """An array cut where X is, but for the axes that it lacks or is broadcast along."""
    import dask.array

    theirs = [X.chunks[axes.index(letter)] for letter in own_axes]
    chunks = tuple(
        lengths if sum(lengths) == length else (length,)
        for lengths, length in zip(theirs, array.shape, strict=True)
    )
    if is_dask_array(array):
        return array.rechunk(chunks)
    return dask.array.from_array(to_numpy(array) if is_tensor(array) else array, chunks, name=False)

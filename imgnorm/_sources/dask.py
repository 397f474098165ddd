"""Dask arrays and bags, on whichever scheduler is current."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_tensor, numpy_type, to_numpy
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import rearrange
from imgnorm._core.statistics import Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator, FitSpec
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource, LazyArraySource
from imgnorm._sources.base import is_dask_array

FAN_IN = 16


class ShowsDasksProgress:
    def progress_bar(self, accumulator: Accumulator) -> Any:
        from tqdm.dask import TqdmCallback

        return TqdmCallback(desc="Fitting")


class DaskArraySource(ShowsDasksProgress, LazyArraySource):
    accepts = staticmethod(is_dask_array)

    def load(self, plan: Plan | None = None) -> ArraySource:
        return ArraySource(self.X.compute(), self.layout, self.name, self.is_entry)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        """A tree reduction. Measuring is blockwise, so Dask fuses it with reading each block."""
        import dask.array

        if self.is_entry:  # small, and not worth a graph
            self.load().measure(accumulator, mask)
            return
        batch, spec = self.batch(single=accumulator.takes_one_image), accumulator.spec
        X, axes = (
            _rechunked(batch, spec.spread is not None or accumulator.needs_whole_images),
            batch.axes,
        )
        accumulator.check(batch)
        weights = None
        if accumulator.weights is not None and not accumulator.needs_order:
            weights = rearrange(accumulator.weights.take(batch.length("N")), "N", axes)
            accumulator.weights.check_all_used()
            weights = _in_blocks_like(X, weights, axes, axes)
        if mask is not None:
            mask = masks.checked(mask, batch)
            mask_axes = masks.axes_of_mask(mask, axes)
            mask = rearrange(_in_blocks_like(X, mask, axes, mask_axes), mask_axes, axes)

        if accumulator.needs_order:
            masked = itertools.repeat(None)
            if mask is not None:
                masked = dask.array.broadcast_to(mask, X.shape, X.chunks).blocks.ravel()
            for block, own in zip(X.blocks.ravel(), masked, strict=False):
                accumulator.add(masks.applied(own, ArraySource(block.compute(), axes).batch()))
            return

        meta = np.empty((0,) * X.ndim, object)
        measure = partial(_measure_block, accumulator.on_one_thread(), axes)
        parts = dask.array.map_blocks(measure, X, mask, weights, chunks=(1,) * X.ndim, meta=meta)
        n_cut_axes = max(sum(n_blocks > 1 for n_blocks in X.numblocks), 1)
        merge = partial(_merge_boxed, spec)
        total = dask.array.reduction(
            parts,
            merge,
            merge,
            keepdims=True,
            dtype=object,
            split_every=dict.fromkeys(range(X.ndim), max(int(FAN_IN ** (1 / n_cut_axes)), 2)),
            meta=meta,
        )
        accumulator.add_statistics(total.compute().item())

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
        arguments = [X, axes]
        if "N" in axes:
            # On no images, so that bad parameters fail now and not when the result is computed.
            shape = [0 if letter == "N" else batch.length(letter) for letter in axes]
            plan(Batch(np.empty(shape, X.dtype), axes))
            if terms is not None:
                rows = np.arange(batch.length("N"))
                arguments += [dask.array.from_array(rows, (X.chunks[axes.index("N")],)), "N"]
        return dask.array.blockwise(
            partial(_transform_block, plan, axes, terms),
            result.axes,
            *arguments,
            new_axes={"C": 1} if "C" in result.axes and "C" not in axes else None,
            concatenate=True,
            token="imgnorm",
            meta=np.empty((0,) * len(result.axes), numpy_type(result.dtype)),
        )


def _measure_block(
    make_accumulator: Callable[..., Accumulator],
    axes: str,
    block: Array,
    mask: np.ndarray | None,
    weights: np.ndarray | None,
    block_id: tuple[int, ...] = (),
) -> np.ndarray:
    accumulator = make_accumulator(sample_weight=None if weights is None else weights.ravel())
    batch = masks.applied(mask, ArraySource(block, axes).batch())
    accumulator.add_tiles([batch], batch.length("N"))
    statistics = accumulator.total()
    # Every block of an image is measured, but only its first counts it.
    is_first = not any(i for letter, i in zip(axes, block_id, strict=True) if letter != "N")
    return _boxed(statistics if is_first else statistics._replace(n_images=0), len(axes))


def _merge_boxed(spec: FitSpec, parts: np.ndarray, axis: object, keepdims: bool) -> np.ndarray:
    return _boxed(spec.merged(parts.flat), parts.ndim)


def _boxed(statistics: Statistics, ndim: int) -> np.ndarray:
    box = np.empty(1, object)
    box[0] = statistics
    return box.reshape((1,) * ndim)


def _transform_block(
    plan: Plan,
    axes: str,
    terms: PerImageTerms | None,
    block: Array,
    rows: slice | np.ndarray = slice(None),
) -> Array:
    return plan(ArraySource(block, axes).batch(), None, terms and terms.select(rows))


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

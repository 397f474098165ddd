"""Dask arrays and bags, on whichever scheduler is current."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_tensor, to_numpy
from imgnorm._core.dtypes import numpy_type
from imgnorm._core.formula import Draws
from imgnorm._core.layout import rearrange
from imgnorm._core.summary import Summary
from imgnorm._engine.plan import Plan
from imgnorm._engine.survey import Survey
from imgnorm._inputs import kinds
from imgnorm._inputs.batches import Batch, Reader
from imgnorm._inputs.images import Images, as_images, as_mask, with_mask

_FAN_IN = 16


def summarise_array(survey: Survey, reader: Reader, X: Any, mask: Any, verbose: bool) -> Summary:
    """A tree reduction. Measuring is blockwise, so Dask fuses it with the reading of each block."""
    import dask.array

    images = reader.whole_array(X)
    X, axes = _rechunked(images, survey.spread is not None or survey.pixel_sums), images.axes
    reader.check(images)
    weights = reader.weights.take(images.length("N"))
    reader.weights.check_all_used()
    if weights is not None:
        weights = _in_blocks_like(X, rearrange(weights, "N", axes))
    if mask is not None:
        mask = as_mask(mask, images)
        if mask.ndim == X.ndim:
            mask = _in_blocks_like(X, mask)
        else:
            mask = rearrange(_in_blocks_like(X, mask, axes.index("C")), axes.replace("C", ""), axes)

    survey, meta = _single_threaded(survey), np.empty((0,) * X.ndim, object)
    measure = partial(_summarise_block, survey, axes)
    summaries = dask.array.map_blocks(measure, X, mask, weights, chunks=(1,) * X.ndim, meta=meta)
    n_cut_axes = max(sum(n_blocks > 1 for n_blocks in X.numblocks), 1)
    merge = partial(_merge_boxed, survey)
    total = dask.array.reduction(
        summaries,
        merge,
        merge,
        keepdims=True,
        dtype=object,
        split_every=dict.fromkeys(range(X.ndim), max(int(_FAN_IN ** (1 / n_cut_axes)), 2)),
        meta=meta,
    )
    return _compute(total, verbose).item()


def summarise_bag(survey: Survey, bag: Any, verbose: bool) -> Summary:
    survey = _single_threaded(survey)
    total = bag.reduction(
        partial(_summarise_partition, survey), partial(_merge, survey), split_every=_FAN_IN
    )
    # Without a cluster a bag would start processes, which kernels that release the GIL do not need.
    return _compute(total.to_delayed(), verbose)


def _summarise_block(
    survey: Survey,
    axes: str,
    block: Array,
    mask: np.ndarray | None,
    weights: np.ndarray | None,
    block_id: tuple[int, ...] = (),
) -> np.ndarray:
    images = as_images(block, axes)
    # Every block of an image is measured, but only its first counts it.
    is_first = not any(i for letter, i in zip(axes, block_id, strict=True) if letter != "N")
    batch = Batch(
        [with_mask(images, mask, survey.options.layout)],
        images.length("N") if is_first else 0,
        None if weights is None else weights.ravel(),
    )
    return np.full((1,) * len(axes), survey.summarise([batch]), object)


def _summarise_partition(survey: Survey, partition: Iterable[Any]) -> Summary:
    reader = Reader(survey.options.layout, whole_images=survey.pixel_sums, owner=survey.owner)
    return survey.summarise(reader.read(iter(partition)))


def _merge(survey: Survey, summaries: Iterable[Summary]) -> Summary:
    return survey.merge(Summary(), *summaries)


def _merge_boxed(survey: Survey, summaries: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
    return np.full((1,) * summaries.ndim, _merge(survey, summaries.flat), object)


def _compute(total: Any, verbose: bool) -> Any:
    from tqdm.dask import TqdmCallback

    with TqdmCallback(desc="Fitting") if verbose else contextlib.nullcontext():
        return total.compute()


def transform(plan: Plan, images: Images, out: Any, draws: Draws | None) -> Any:
    """A lazy array. It holds the plan, so refitting the estimator does not change it."""
    import dask.array

    if out is not None:
        raise ValueError(
            "The result for a Dask array is lazy, so it takes no out. "
            "Use dask.array.store(normalizer.transform(X), out)."
        )
    X = _rechunked(images, plan.formula.needs_whole_images or draws is not None)
    axes, _, target = plan.describe(images)
    plan = _single_threaded(replace(plan, copy=True))
    _rehearse(plan, images)

    arguments = [X, images.axes]
    if draws is not None and "N" in images.axes:
        rows = np.arange(images.length("N"))
        arguments += [dask.array.from_array(rows, (X.chunks[images.axes.index("N")],)), "N"]
    return dask.array.blockwise(
        partial(_transform_block, plan, images.axes, draws),
        axes,
        *arguments,
        new_axes={"C": 1} if "C" in axes and "C" not in images.axes else None,
        concatenate=True,
        token="imgnorm",
        meta=np.empty((0,) * len(axes), numpy_type(target)),
    )


def _rehearse(plan: Plan, images: Images) -> None:
    """On no images, so that bad parameters fail now and not when the result is computed."""
    if "N" in images.axes:
        shape = [0 if letter == "N" else images.length(letter) for letter in images.axes]
        plan(Images(np.empty(shape, images.values.dtype), images.axes))


def _transform_block(
    plan: Plan, axes: str, draws: Draws | None, block: Array, rows: Any = slice(None)
) -> Array:
    return plan(as_images(block, axes), None, None if draws is None else draws.select(rows))


def _rechunked(images: Images, whole_images: bool) -> Any:
    """With every channel in each block, and whole images where they are needed."""
    import dask.config
    import dask.utils

    X = images.values
    if any(math.isnan(length) for length in X.shape):
        raise ValueError("X has chunks of unknown size. Call X.compute_chunk_sizes() first.")
    whole = [i for i, a in enumerate(images.axes) if a == "C" or (whole_images and a != "N")]
    if all(X.numblocks[axis] == 1 for axis in whole):
        return X
    joined = X.rechunk(dict.fromkeys(whole, -1))
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    if math.prod(joined.chunksize) * X.itemsize <= limit:
        return joined
    # Joining would multiply the size of a block, so the other axes give way.
    return X.rechunk(tuple(-1 if axis in whole else "auto" for axis in range(X.ndim)))


def _in_blocks_like(X: Any, array: Any, missing_axis: int | None = None) -> Any:
    """An array cut where X is, but for the axes that it lacks or is broadcast along."""
    import dask.array

    theirs = [lengths for axis, lengths in enumerate(X.chunks) if axis != missing_axis]
    chunks = tuple(
        lengths if sum(lengths) == length else (length,)
        for lengths, length in zip(theirs, array.shape, strict=True)
    )
    if kinds.is_dask_array(array):
        return array.rechunk(chunks)
    return dask.array.from_array(to_numpy(array) if is_tensor(array) else array, chunks, name=False)


def _single_threaded(job: Any) -> Any:
    """Dask runs a block on each core already."""
    return replace(job, backend=job.backend._replace(n_threads=job.backend.n_threads or 1))

"""Dask arrays and bags, on whichever scheduler is current."""

import contextlib
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.dtypes import numpy_type
from imgnorm._core.scheme import Draws
from imgnorm._core.summary import Summary
from imgnorm._engine.plan import Plan
from imgnorm._engine.survey import Survey
from imgnorm._inputs.batches import Batch, Reader
from imgnorm._inputs.images import Images, as_images, as_mask, with_mask

_FAN_IN = 8


def summarise_array(survey: Survey, reader: Reader, X: Any, mask: Any, verbose: bool) -> Summary:
    import dask.array

    images = reader.whole_array(X)
    X, axes = _rechunked(images, survey.spread is not None or survey.pixel_sums), images.axes
    reader.check(images)
    weights = reader.weights.take(images.length("N"))
    reader.weights.check_all_used()
    blocks, masks = X.to_delayed(), None
    if mask is not None:
        mask = dask.array.asarray(as_mask(mask, images))
        if mask.ndim < X.ndim:
            mask = dask.array.expand_dims(mask, axes.index("C"))
        chunks = [-1 if letter == "C" else own for letter, own in zip(axes, X.chunks, strict=True)]
        masks = mask.rechunk(tuple(chunks)).to_delayed()

    survey, parts = _single_threaded(survey), []
    for index in np.ndindex(blocks.shape):
        own = None if weights is None else weights[_rows_of(X, axes, index)]
        # Every block of an image is measured, but only its first counts it.
        counts = not any(i for letter, i in zip(axes, index, strict=True) if letter != "N")
        measure = partial(_summarise_block, survey, axes, own, counts)
        parts.append(dask.delayed(measure)(blocks[index], None if masks is None else masks[index]))
    return _reduce(survey, parts, verbose)


def summarise_bag(survey: Survey, bag: Any, verbose: bool) -> Summary:
    import dask

    survey = _single_threaded(survey)
    measure = dask.delayed(partial(_summarise_partition, survey))
    return _reduce(survey, [measure(partition) for partition in bag.to_delayed()], verbose)


def _summarise_block(
    survey: Survey, axes: str, weights: np.ndarray | None, counts: bool, block: Array, mask: Any
) -> Summary:
    images = as_images(block, axes)
    tile = with_mask(images, mask, survey.form.layout)
    return survey.summarise([Batch([tile], images.length("N") if counts else 0, weights)])


def _summarise_partition(survey: Survey, partition: Any) -> Summary:
    reader = Reader(survey.form.layout, whole_images=survey.pixel_sums, owner=survey.owner)
    return survey.summarise(reader.read(iter(partition)))


def _reduce(survey: Survey, parts: list[Any], verbose: bool) -> Summary:
    import dask
    from tqdm.dask import TqdmCallback

    merge = dask.delayed(partial(Survey.merge, survey))
    while len(parts) > 1:
        parts = [merge(*parts[i : i + _FAN_IN]) for i in range(0, len(parts), _FAN_IN)]
    with TqdmCallback(desc="Fitting") if verbose else contextlib.nullcontext():
        return parts[0].compute()


def transform(plan: Plan, images: Images, out: Any, draws: Draws | None) -> Any:
    """A lazy array. It holds the plan, so refitting the estimator does not change it."""
    import dask.array

    if out is not None:
        raise ValueError(
            "The result for a Dask array is lazy, so it takes no out. "
            "Use dask.array.store(normalizer.transform(X), out)."
        )
    X = _rechunked(images, plan.scheme.needs_whole_images or draws is not None)
    axes, _, target = plan.describe(images)
    plan = _single_threaded(replace(plan, copy=True))
    if "N" in images.axes:  # bad parameters should fail now, not when the result is computed
        no_images = [0 if letter == "N" else images.length(letter) for letter in images.axes]
        plan(Images(np.empty(no_images, X.dtype), images.axes))

    arguments = [X, images.axes]
    if draws is not None:
        batched = "N" in images.axes
        rows = np.arange(images.length("N"))
        numbers = (
            dask.array.from_array(rows, (X.chunks[images.axes.index("N")],)) if batched else rows
        )
        arguments += [numbers, "N" if batched else None]
    return dask.array.blockwise(
        partial(_transform_block, plan, images.axes, draws),
        axes,
        *arguments,
        new_axes={"C": 1} if "C" in axes and "C" not in images.axes else None,
        concatenate=True,
        token="imgnorm",
        meta=np.empty((0,) * len(axes), numpy_type(target)),
    )


def _transform_block(
    plan: Plan, axes: str, draws: Draws | None, block: Array, rows: Any = None
) -> Array:
    return plan(as_images(block, axes), None, None if draws is None else draws.select(rows))


def _rechunked(images: Images, whole_images: bool) -> Any:
    """With every channel in each block, and whole images where they are needed."""
    X = images.values
    if any(math.isnan(length) for length in X.shape):
        raise ValueError("X has chunks of unknown size. Call X.compute_chunk_sizes() first.")
    joined = [i for i, a in enumerate(images.axes) if a == "C" or (whole_images and a != "N")]
    return X.rechunk({axis: -1 for axis in joined if X.numblocks[axis] > 1})


def _rows_of(X: Any, axes: str, index: tuple[int, ...]) -> slice:
    if "N" not in axes:
        return slice(None)
    lengths, number = X.chunks[axes.index("N")], index[axes.index("N")]
    start = sum(lengths[:number])
    return slice(start, start + lengths[number])


def _single_threaded(job: Any) -> Any:
    """Dask runs a block on each core already."""
    return replace(job, backend=job.backend._replace(n_threads=job.backend.n_threads or 1))

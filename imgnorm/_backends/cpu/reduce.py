"""Measuring host arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.moments_kernel import moments_kernel
from imgnorm._backends.cpu.reduce_kernels import (
    Variant,
    counts_kernel,
    pixel_sums_kernel,
)
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.dtypes import INTEGER_RANGES, type_name
from imgnorm._core.histogram import Counts, Histogram
from imgnorm._core.moments import Moments
from imgnorm._core.pixel_sums import PixelSums
from imgnorm._core.pixels import Pixels, as_rows, split

# Per-image results held at once, in images times channels, which bounds fit's memory.
_MAX_RESULTS = 1 << 15
_SMALLEST_PART = 1 << 20


def moments(pixels: Pixels, nodata: float | None, n_threads: int | None) -> Iterator[Moments]:
    """The ``(n, C)`` moments of consecutive groups of images."""
    n_images, n_channels = pixels.values.shape[:2]
    group = max(_MAX_RESULTS // n_channels, 1)
    if n_images <= group:
        yield _moments(pixels, nodata, n_threads)
        return
    for start in range(0, n_images, group):
        yield _moments(pixels.select((slice(start, start + group),)), nodata, n_threads)


def _moments(pixels: Pixels, nodata: float | None, n_threads: int | None) -> Moments:
    n_images, n_channels = pixels.values.shape[:2]
    direct = blocks.is_readable(pixels)
    size = pixels.values.size
    n_threads = blocks.thread_count(n_threads, size, not direct)
    if size == 0:
        return Moments.empty((n_images, n_channels))
    # Cuts depend on the shape alone, so that the number of threads cannot change a result.
    limit = min(max(size // 64, _SMALLEST_PART), blocks.TASK_SIZE)
    limit = limit if direct else blocks.CONVERTED_SIZE

    def measure(parts: list[Pixels]) -> Moments:
        tables = _empty_tables(len(parts), n_images, n_channels)
        tasks = []
        for number, part in enumerate(parts):
            step = _images_per_task(part, direct, n_threads if len(parts) == 1 else 1)
            for images in (slice(start, start + step) for start in range(0, n_images, step)):
                tasks.append((part.select((images,)), nodata, tables[:, number, images]))
        run_tasks(lambda task: _run(moments_kernel, *task), tasks, n_threads)
        return Moments(*tables[:, 0]) if len(parts) == 1 else Moments(*tables).pool()

    # A part is the same region of every image. Small images are one part each.
    rows = as_rows(pixels)
    if size <= limit * n_images and len(rows) == 1:
        return measure([Pixels(*rows[0])])
    parts = (
        Pixels(*views).select((slice(None), *index))
        for views in rows
        for index in split(views[0].shape[1:], limit, whole=(0,))
    )
    n_at_once = max(_MAX_RESULTS // (n_images * n_channels), 1)
    groups = iter(lambda: list(itertools.islice(parts, n_at_once)), [])
    return functools.reduce(Moments.merge, map(measure, groups))


def _images_per_task(part: Pixels, direct: bool, n_shares: int) -> int:
    size = part.values.size
    limit = blocks.TASK_SIZE if direct else blocks.CONVERTED_SIZE
    n_tasks = n_shares * math.ceil(size / limit / n_shares)
    return math.ceil(len(part.values) / n_tasks)


def _empty_tables(n_parts: int, n_images: int, n_channels: int) -> np.ndarray:
    """``(6, parts, N, C)``, with N contiguous because that is the axis to be pooled."""
    tables = np.zeros((6, n_parts, n_channels, n_images)).swapaxes(2, 3)
    tables[4], tables[5] = np.inf, -np.inf
    return tables


def histogram(pixels: Pixels, nodata: float | None, weights: np.ndarray | None) -> Histogram:
    n_channels = pixels.values.shape[1]
    name = type_name(pixels.values)
    nothing = Counts.of_values(np.empty(0))
    if pixels.values.size == 0:
        return Histogram((nothing,) * n_channels)
    dense = name in INTEGER_RANGES and blocks.is_readable(pixels)
    count = _count_integers if dense else _count_floats
    tables = []
    for c in range(n_channels):
        channel = pixels.select((slice(None), slice(c, c + 1)))
        table = nothing
        for views in as_rows(channel):
            for index in split(views[0].shape, blocks.TASK_SIZE if dense else 1 << 18):
                own = None if weights is None else weights[index[0]]
                table = table.merge(count(Pixels(*views).select(index), nodata, own))
        tables.append(table)
    return Histogram(tuple(tables))


def _count_integers(block: Pixels, nodata: float | None, weights: np.ndarray | None) -> Counts:
    lowest, highest = INTEGER_RANGES[type_name(block.values)]
    table = np.zeros((1, highest - lowest + 1))
    if weights is None:
        weights = np.broadcast_to(1.0, len(block.values))
    _run(counts_kernel, block, nodata, weights, table, any_step=True)
    seen = np.flatnonzero(table[0])
    return Counts.of_values(seen + lowest, table[0, seen])


def _count_floats(block: Pixels, nodata: float | None, weights: np.ndarray | None) -> Counts:
    floats = blocks.as_floats(block, nodata)
    valid = ~np.isnan(floats)
    if weights is None:
        return Counts.of_values(floats[valid])
    per_pixel = np.broadcast_to(weights[:, None, None, None], floats.shape)
    valid &= per_pixel > 0
    return Counts.of_values(floats[valid], per_pixel[valid])


def pixel_sums(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, n_threads: int | None
) -> PixelSums:
    shape = pixels.values.shape
    sums = np.zeros((2, *shape[1:]))
    direct = blocks.is_readable(pixels)
    limit = blocks.TASK_SIZE if direct else blocks.CONVERTED_SIZE
    n_threads = blocks.thread_count(n_threads, pixels.values.size, not direct)
    per_image = np.broadcast_to(1.0, shape[0]) if weights is None else weights

    # Threads share out the pixels, not the images, so no two add to the same sum.
    def work(task: tuple[Pixels, np.ndarray, np.ndarray]) -> None:
        _run(pixel_sums_kernel, task[0], nodata, *task[1:])

    group = max(limit * n_threads // max(sums[0].size, 1), 1)
    for start in range(0, shape[0] if sums.size else 0, group):
        images = slice(start, start + group)
        tasks = [
            (Pixels(*views).select(index), per_image[images], target[(slice(None), *index[1:])])
            for *views, target in as_rows((*pixels.select((images,)), sums), keep_order=True)
            for index in split(views[0].shape, limit, whole=(0, 1))
        ]
        run_tasks(work, tasks, n_threads)
    return PixelSums(*sums)


def percentiles(
    pixels: Pixels, nodata: float | None, percents: tuple[float, float], per_channel: bool
) -> np.ndarray:
    """Two exact percentiles of each image, as ``(2, N, C or 1)``; 0 where it has no valid pixel."""
    n_images, n_channels = pixels.values.shape[:2]
    results = np.zeros((2, n_images, n_channels if per_channel else 1))
    for n, c in np.ndindex(results.shape[1:]):
        channels = slice(c, c + 1) if per_channel else slice(None)
        floats = blocks.as_floats(pixels.select((slice(n, n + 1), channels)), nodata)
        valid = floats[~np.isnan(floats)].astype(np.float64, copy=False)
        if valid.size:
            results[:, n, c] = np.percentile(valid, percents, overwrite_input=True)
    return results


def _run(
    kernel: Callable[[Variant], Callable[..., None]],
    block: Pixels,
    nodata: float | None,
    *arguments: np.ndarray,
    any_step: bool = False,
) -> None:
    if not blocks.is_readable(block):
        block, nodata = Pixels(blocks.as_floats(block, nodata)), None
    values, hidden, valid = block
    mask = hidden if valid is None else valid
    name = type_name(values)
    variant = Variant(
        name,
        0 if any_step else blocks.literal_step(values),
        None if mask is None else 0 if any_step else blocks.literal_step(mask),
        nodata is not None,
    )
    kernel(variant)(
        blocks.storage(values, name),
        None if mask is None else mask.view(np.uint8),
        int(valid is not None),
        nodata,
        *arguments,
    )

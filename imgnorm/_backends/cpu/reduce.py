"""Measuring host arrays, beyond their moments: value counts, per-pixel sums and percentiles."""

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.reduce_kernels import counts_kernel, kernel_call, pixel_sums_kernel
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.dtypes import INTEGER_RANGES, type_name
from imgnorm._core.histogram import Counts, Histogram
from imgnorm._core.pixel_sums import PixelSums
from imgnorm._core.pixels import Pixels, as_rows, split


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
    variant, arguments = kernel_call(block, nodata, any_step=True)
    counts_kernel(variant)(*arguments, weights, table)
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
        variant, arguments = kernel_call(task[0], nodata)
        pixel_sums_kernel(variant)(*arguments, *task[1:])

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

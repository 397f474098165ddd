# mypy: disable-error-code="no-untyped-def"
"""Measuring the statistics of each image in a NumPy array, for ``PerImageNormalizer``.

Statistics have shape ``(N, C)``, or ``(N, 1)`` if the channels of an image are pooled.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.blocks import FitVariant, kernel_call
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.histogram import COUNTING_COST
from imgnorm._backends.cpu.intrinsics import READ_AHEAD, is_valid, pointer, read_ahead
from imgnorm._backends.cpu.moments import moments
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.arrays import INTEGER_RANGES, type_name
from imgnorm._core.formula import PerImageMethod, PerImageScaling
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels, as_rows, split


def per_image_scaling(
    pixels: Pixels, nodata: float | None, method: PerImageMethod, n_threads: int | None
) -> PerImageScaling:
    """Measure what the method needs of each image. An image without valid pixels gets zeros."""
    measured = Moments.concatenate(list(moments(pixels, nodata, n_threads, each_image=True)))
    if not method.per_channel:
        measured = _pool_channels(measured)
    measured.check_finite("X")

    std = np.sqrt(measured.variance())
    statistics = np.array((measured.average(), std, measured.minimum, measured.maximum))
    statistics[:, measured.weight == 0] = 0
    centre, spread, low, high = statistics

    if method.method == "robust":
        quartiles = _percentiles(pixels, nodata, (25, 50, 75), low, high, n_threads)
        centre = quartiles[1]
        spread = quartiles[2] - quartiles[0]
    if method.needs_percentiles:
        lower, upper = _percentiles(pixels, nodata, method.percentiles, low, high, n_threads)
        # Equal percentiles would flatten the image, so then its extremes stand in.
        differ = lower < upper
        low = np.where(differ, lower, low)
        high = np.where(differ, upper, high)
    return PerImageScaling(centre, np.zeros_like(spread), spread, low, high)


def _pool_channels(measured: Moments) -> Moments:
    """Pool ``(N, C)`` moments over the channels, to ``(N, 1)``."""
    channels_first = Moments(*[field.T for field in measured])
    return Moments(*[field[:, None] for field in channels_first.pool()])


def _percentiles(
    pixels: Pixels,
    nodata: float | None,
    ascending: tuple[float | tuple[float, ...], ...],
    minimum: np.ndarray,
    maximum: np.ndarray,
    n_threads: int | None,
) -> np.ndarray:
    """Return the percentiles of each image, as one array like ``minimum`` for each percentile.

    Each entry of ``ascending`` is one percentage, or a tuple with one for each channel.
    ``minimum`` and ``maximum`` are the extremes of the images.
    """
    n_columns = minimum.shape[1]
    # Broadcast the percentages, so that each column of the statistics has a row of them.
    percents = (np.reshape(ascending, (len(ascending), -1)) + np.zeros(n_columns)).T
    planes = as_rows(pixels)
    is_integer = type_name(pixels.values) in INTEGER_RANGES
    if is_integer and blocks.is_readable(pixels) and len(planes) == 1:
        rows = Pixels(*planes[0])
        return _percentiles_by_counting(rows, nodata, percents, minimum, maximum, n_threads)
    return _percentiles_by_numpy(pixels, nodata, percents)


def _percentiles_by_numpy(pixels: Pixels, nodata: float | None, percents: np.ndarray) -> np.ndarray:
    """Return each image's percentiles from ``np.percentile``, which takes pixels of any type.

    ``percents`` has a row of percentages for each channel, or one row if channels are pooled.
    """
    n_images = len(pixels.values)
    n_columns, n_percentiles = percents.shape
    found = np.zeros((n_percentiles, n_images, n_columns))
    for n, c in np.ndindex(n_images, n_columns):
        channels = slice(None) if n_columns == 1 else slice(c, c + 1)
        floats = blocks.as_floats(pixels.select((slice(n, n + 1), channels)), nodata)
        valid = floats[~np.isnan(floats)].astype(np.float64, copy=False)
        if valid.size:
            found[:, n, c] = np.percentile(valid, percents[c], overwrite_input=True)
    return found


def _percentiles_by_counting(
    rows: Pixels,
    nodata: float | None,
    percents: np.ndarray,
    minimum: np.ndarray,
    maximum: np.ndarray,
    n_threads: int | None,
) -> np.ndarray:
    """Return each image's percentiles by counting its levels, for integers of up to 16 bits.

    ``percents`` has a row of percentages for each channel, or one row if channels are pooled.
    """
    n_columns, n_percentiles = percents.shape
    pools_channels = n_columns == 1
    found = np.zeros((n_percentiles, *minimum.shape))

    def count(index: tuple[slice, ...]) -> None:
        images = index[0]
        columns = slice(None) if pools_channels else index[1]
        variant, arguments = kernel_call(rows.select(index), nodata, any_step=True)
        _percentiles_kernel(variant)(
            *arguments,
            percents[columns],
            minimum[images, columns],
            maximum[images, columns],
            found[:, images, columns],
        )

    n_threads = blocks.thread_count(n_threads, COUNTING_COST * rows.values.size)
    task_size = blocks.task_size(rows.values.size, n_threads)
    # A task must see all the pixels that a percentile is taken over.
    uncut_axes = (1, 2, 3) if pools_channels else (2, 3)
    run_tasks(count, split(rows.values.shape, task_size, uncut_axes), n_threads)
    return found


@cache
def _percentiles_kernel(variant: FitVariant) -> Callable[..., None]:
    """Compile the kernel that counts each image's levels, and writes its percentiles to ``found``.

    Each row of ``percents`` must ascend, because the kernel walks through the counts only once.
    The results are interpolated between neighbouring pixels, as those of ``np.percentile`` are.
    """
    has_mask = variant.mask_step is not None
    n_levels = 256 ** np.dtype(variant.source).itemsize

    def percentiles(x, masks, valid_flag, nodata, percents, minimum, maximum, found):
        n_images, n_channels, n_rows, width = x.shape
        step = x.strides[3] // x.itemsize
        mask_step = masks.strides[3] if has_mask else 0
        n_columns = minimum.shape[1]
        channels_per_column = n_channels // n_columns
        table = np.empty(n_levels, np.int64)
        counts = pointer(table, (0,))
        for n in range(n_images):
            for column in range(n_columns):
                # Levels are numbered from the minimum, and only those that can occur are cleared.
                lowest = np.intp(minimum[n, column])
                for level in range(np.intp(maximum[n, column]) - lowest + 1):
                    counts[level] = 0

                n_valid = 0
                for c in range(column * channels_per_column, (column + 1) * channels_per_column):
                    for row in range(n_rows):
                        pixels = pointer(x, (n, c, row, 0))
                        mask = pointer(masks, (n, c, row, 0))
                        for start in range(0, width, READ_AHEAD):
                            ahead = read_ahead(pixels, start, width, step)
                            for i, value in enumerate(ahead, start):
                                if i < width and is_valid(
                                    value, nodata, mask, i * mask_step, valid_flag
                                ):
                                    counts[np.intp(value) - lowest] += 1
                                    n_valid += 1
                if n_valid == 0:
                    continue

                level = 0
                n_seen = counts[0]  # the number of pixels at or below ``level``
                for k in range(len(found)):
                    position = (n_valid - 1) * (percents[column, k] / 100)
                    rank = np.intp(position)
                    # Find the level of the pixel with this rank, and that of the pixel after it.
                    while n_seen <= rank:
                        level += 1
                        n_seen += counts[level]
                    next_level = level
                    if n_seen == rank + 1 and n_seen < n_valid:
                        next_level += 1
                        while counts[next_level] == 0:
                            next_level += 1
                    found[k, n, column] = lowest + level + (next_level - level) * (position - rank)

    matrix = array_type("float64", 2)
    results = array_type("float64", 3, writable=True)
    return compile_kernel(percentiles, variant, variant.signature(matrix, matrix, matrix, results))

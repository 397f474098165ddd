# mypy: disable-error-code="no-untyped-def"
"""The moments and per-pixel sums of host arrays, shared among threads."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.blocks import FitVariant, kernel_call
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import STORAGE_TYPES, decode, is_valid, pointer
from imgnorm._backends.cpu.moments_kernel import moments_kernel, pool_kernel
from imgnorm._backends.cpu.scan import lane_count
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.arrays import form_of, keep, type_name
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.pixels import Pixels, Rows, as_rows, split

# Per-image results held at once, in images times channels, which bounds fit's memory.
_MAX_RESULTS = 1 << 15
_SMALLEST_PART = 1 << 20

# For single images, choosing the views and the kernel would take longer than measuring.
_launches: dict[Any, tuple[Rows, FitVariant] | None] = {}


def moments(
    pixels: Pixels, nodata: float | None, n_threads: int | None, each_image: bool
) -> Iterable[Moments]:
    """The ``(n, C)`` moments of consecutive groups of images, or else ``(1, C)`` of each group."""
    values, missing, valid = pixels
    n_images, n_channels = values.shape[:2]
    size = max(_MAX_RESULTS // n_channels, 1)
    if n_images > size:
        groups = (pixels.select((slice(i, i + size),)) for i in range(0, n_images, size))
        return (next(iter(moments(group, nodata, n_threads, each_image))) for group in groups)
    if missing is None and valid is None and 0 < values.size <= _SMALLEST_PART:
        form = (form_of(values), nodata is None)
        launch = _launches.get(form) or keep(_launches, form, _launch_for(values, nodata))
    else:
        launch = None
    if launch is None:
        table = _table_of(pixels, nodata, n_threads)
    else:
        rows, variant = launch
        table = np.empty((6, n_images, n_channels))
        _run(variant, (rows.view(values), None, 0, nodata), table)
    return [Moments(*(table if each_image or n_images == 1 else _pooled(table)))]


def bind_running(
    like: np.ndarray, divisor: float
) -> Callable[[np.ndarray, Moments], Moments] | None:
    """A function that adds small integer images of this form, divided, to the moments so far."""
    launch = _launch_for(like, None) if 0 < like.size <= _SMALLEST_PART else None
    if launch is None or like.shape[0] * like.shape[1] > _MAX_RESULTS:
        return None
    (rows, variant), shape = launch, (6, len(like) + 1, like.shape[1])
    measure, pool = moments_kernel(_for_width(variant, rows.size[-1]), False), pool_kernel()

    def add(values: np.ndarray, earlier: Moments) -> Moments:
        table = np.empty(shape)
        table[:, 0] = earlier
        measure(rows.view(values), None, 0, None, table[:, 1:])
        if divisor != 1:
            table[:, 1:] = Moments(*table[:, 1:]).divided(divisor)
        pool(table)
        return Moments(*table[:, 0])

    return add


def _launch_for(values: np.ndarray, nodata: float | None) -> tuple[Rows, FitVariant] | None:
    """None unless the kernel can take the whole array as it is."""
    rows = Rows.of([values])
    if len(rows.size) > 2 or not blocks.is_direct(values) or type_name(values) in STORAGE_TYPES:
        return None
    return rows, kernel_call(Pixels(rows.view(values)), nodata)[0]


def _table_of(pixels: Pixels, nodata: float | None, n_threads: int | None) -> np.ndarray:
    """The fields of ``Moments``, as ``(6, N, C)``."""
    size, (n_images, n_channels) = pixels.values.size, pixels.values.shape[:2]
    if size == 0:
        return np.stack(Moments.empty((n_images, n_channels)))
    direct = blocks.is_readable(pixels)
    pace = 4 if direct and pixels.values.itemsize == 1 else 1  # bytes go this much faster
    n_threads = blocks.thread_count(n_threads, size // pace, not direct)
    task_size = blocks.TASK_SIZE * pace if direct else blocks.CONVERTED_SIZE
    # Cuts depend on the shape alone, so that the number of threads cannot change a result.
    limit = min(max(size // 16, _SMALLEST_PART * pace), task_size)
    rows = [Pixels(*views) for views in as_rows(pixels)]
    if size <= limit * n_images and len(rows) == 1:
        return _measure_parts(rows, nodata, task_size, n_threads)

    # A large image is cut up. A part is the same region of every image.
    parts = (
        each.select((slice(None), *index))
        for each in rows
        for index in split(each.values.shape[1:], limit, whole=(0,))
    )
    tables: list[np.ndarray] = []
    while some := list(itertools.islice(parts, max(_MAX_RESULTS // (n_images * n_channels), 1))):
        tables.append(_measure_parts(some, nodata, task_size, n_threads))
        tables = [_merged(np.stack(tables, 1))]
    return tables[0]


def _measure_parts(
    parts: list[Pixels], nodata: float | None, task_size: int, n_threads: int
) -> np.ndarray:
    tables = np.empty((6, len(parts), *parts[0].values.shape[:2]))
    tasks = [
        (part.select((images,)), tables[:, number, images])
        for number, part in enumerate(parts)
        for images in _shares(part, task_size, n_threads if len(parts) == 1 else 1)
    ]
    run_tasks(lambda task: _run(*kernel_call(task[0], nodata), task[1]), tasks, n_threads)
    return _merged(tables)


def _shares(part: Pixels, task_size: int, n_threads: int) -> list[slice]:
    """Runs of images, as many for each thread."""
    n_images = len(part.values)
    n_tasks = min(n_threads * math.ceil(part.values.size / task_size / n_threads), n_images)
    return [slice(n_images * i // n_tasks, n_images * (i + 1) // n_tasks) for i in range(n_tasks)]


def _run(variant: FitVariant, arguments: tuple[Any, ...], table: np.ndarray) -> None:
    variant = _for_width(variant, arguments[0].shape[3])
    if not moments_kernel(variant, False)(*arguments, table):
        moments_kernel(variant, True)(*arguments, table)


def _for_width(variant: FitVariant, width: int) -> FitVariant:
    return variant._replace(source_step=0) if width < lane_count(variant.source) else variant


def pooled(moments: Moments) -> Moments:
    """``(n, C)`` as ``(1, C)``, in less time than ``Moments.pool`` takes for a few rows."""
    return Moments(*_pooled(np.array(moments)))


def _pooled(table: np.ndarray) -> np.ndarray:
    """``(6, n, C)`` as ``(6, 1, C)``."""
    if table.shape[1] <= 1:
        return table
    pool_kernel()(table)
    return table[:, :1].copy()


def _merged(tables: np.ndarray) -> np.ndarray:
    """``(6, parts, N, C)`` as ``(6, N, C)``."""
    return _pooled(tables.reshape(*tables.shape[:2], -1)).reshape(6, *tables.shape[2:])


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
        _pixel_sums_kernel(variant)(*arguments, *task[1:])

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


@cache
def _pixel_sums_kernel(variant: FitVariant) -> Callable[..., None]:
    """Adds to ``sums``, which has the fields of ``PixelSums`` as ``(2, C, rows, width)``."""
    source, source_step, mask_step, _ = variant
    masked = mask_step is not None
    tile = 1024

    def pixel_sums(x, masks, valid_flag, nodata, weights, sums):
        n_images, n_channels, n_rows, width = x.shape
        step, valid_step = source_step if source_step else x.strides[3] // x.itemsize, 0
        if masked:
            valid_step = masks.strides[3]
        for row in range(n_rows):
            for start in range(0, width, tile):
                for n in range(n_images):
                    weight = weights[n]
                    for c in range(n_channels if weight > 0 else 0):
                        pixels = pointer(x, (n, c, row, start))
                        mask = pointer(masks, (n, c, row, start))
                        counts = pointer(sums, (0, c, row, start))
                        totals = pointer(sums, (1, c, row, start))
                        for i in range(min(tile, width - start)):
                            value = decode(pixels[i * step], source)
                            valid = is_valid(value, nodata, mask, i * valid_step, valid_flag)
                            counts[i] += weight if valid else 0.0
                            totals[i] += weight * value if valid else 0.0

    others = array_type("float64", 1), array_type("float64", 4, writable=True)
    return compile_kernel(pixel_sums, variant, variant.signature(*others))

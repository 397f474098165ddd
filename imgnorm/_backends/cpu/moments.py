# mypy: disable-error-code="no-untyped-def"
"""Measuring NumPy arrays on threads: the moments of each channel, and the sums of each pixel.

A *table* holds the six fields of ``Moments`` along its first axis, as in ``(6, N, C)``. The kernels
that fill and pool tables are in ``moments_kernel.py``.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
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
from imgnorm._core.arrays import cache_put, form_of, type_name
from imgnorm._core.moments import Moments, PixelSums
from imgnorm._core.pixels import Pixels, Rows, as_rows, split

_N_FIELDS = len(Moments._fields)

# The most entries that a table may have, counted as images times channels. It bounds fit's memory.
_MAX_ENTRIES = 1 << 15

# An array of up to this many elements is not worth cutting up.
_SMALLEST_PART = 1 << 20

# A large image is cut into at least this many parts, so that as many threads can share it.
_PARTS_PER_ARRAY = 16

# The kernel takes four times as many bytes at once as other pixels, so their tasks can be larger.
_BYTE_SPEEDUP = 4

# The columns that ``pixel_sums`` takes at a time. Their sums stay cached from image to image.
_SUMMED_COLUMNS = 1024

# The result of ``_choose_single_call`` for each shape, strides and type. For a small image,
# choosing the views and the kernel would take longer than measuring it.
_single_calls: dict[Any, tuple[Rows, FitVariant] | None] = {}


def moments(
    pixels: Pixels, nodata: float | None, n_threads: int | None, each_image: bool
) -> Iterable[Moments]:
    """Measure the images in consecutive groups, and return the moments of each group.

    The moments have shape ``(n, C)`` if ``each_image`` is true, and are otherwise pooled to
    ``(1, C)``. Groups are measured as they are asked for, so that many images take little memory.
    """
    n_images, n_channels = pixels.values.shape[:2]
    group_size = max(_MAX_ENTRIES // n_channels, 1)
    if n_images <= group_size:
        return [_group_moments(pixels, nodata, n_threads, each_image)]
    groups = (pixels.select((slice(n, n + group_size),)) for n in range(0, n_images, group_size))
    return (_group_moments(group, nodata, n_threads, each_image) for group in groups)


def _group_moments(
    pixels: Pixels, nodata: float | None, n_threads: int | None, each_image: bool
) -> Moments:
    """Measure a group of images that fits in one table, and pool them unless ``each_image``."""
    values, missing, valid = pixels
    single_call = None
    if missing is None and valid is None and 0 < values.size <= _SMALLEST_PART:
        key = (form_of(values), nodata is None)
        single_call = _single_calls.get(key)
        if single_call is None:
            single_call = cache_put(_single_calls, key, _choose_single_call(values, nodata))

    if single_call is None:
        table = _measure(pixels, nodata, n_threads)
    else:
        rows, variant = single_call
        table = np.empty((_N_FIELDS, *values.shape[:2]))
        _fill_table(variant, (rows.view(values), None, 0, nodata), table)
    if not each_image:
        table = _pool_rows(table)
    return Moments(*table)


def bind_running(
    like: np.ndarray, divisor: float
) -> Callable[[np.ndarray, Moments], Moments] | None:
    """Return a fast function that adds a batch of integers, over ``divisor``, to earlier moments.

    Each batch must have the shape, strides and type of ``like``. Return None if such a batch takes
    more than one call of the kernel. This makes a run of ``partial_fit`` 2.7 times as fast.
    """
    if not 0 < like.size <= _SMALLEST_PART:
        return None
    n_images, n_channels = like.shape[:2]
    single_call = _choose_single_call(like, None)
    if single_call is None or n_images * n_channels > _MAX_ENTRIES:
        return None
    rows, variant = single_call
    measure = moments_kernel(_variant_for_width(variant, rows.size[-1]), False)
    pool = pool_kernel()
    table_shape = (_N_FIELDS, 1 + n_images, n_channels)

    def add(values: np.ndarray, earlier: Moments) -> Moments:
        # The earlier moments take the first row, and pooling leaves the result there.
        table = np.empty(table_shape)
        table[:, 0] = earlier
        measure(rows.view(values), None, 0, None, table[:, 1:])
        if divisor != 1:
            table[:, 1:] = Moments(*table[:, 1:]).divided(divisor)
        pool(table)
        return Moments(*table[:, 0])

    return add


def _choose_single_call(values: np.ndarray, nodata: float | None) -> tuple[Rows, FitVariant] | None:
    """Return the view and the variant with which one call of the kernel measures the whole array.

    Return None if the array would have to be converted, reinterpreted or taken plane by plane.
    """
    rows = Rows.of([values])
    if len(rows.size) > 2 or not blocks.is_direct(values) or type_name(values) in STORAGE_TYPES:
        return None
    variant, _ = kernel_call(Pixels(rows.view(values)), nodata)
    return rows, variant


def _measure(pixels: Pixels, nodata: float | None, n_threads: int | None) -> np.ndarray:
    """Return the ``(6, N, C)`` table of any pixels, cutting large images into parts."""
    size = pixels.values.size
    n_images, n_channels = pixels.values.shape[:2]
    if size == 0:
        return np.stack(Moments.empty((n_images, n_channels)))

    is_direct = blocks.is_readable(pixels)
    speedup = _BYTE_SPEEDUP if is_direct and pixels.values.itemsize == 1 else 1
    n_threads = blocks.thread_count(n_threads, size // speedup, converting=not is_direct)
    task_size = blocks.TASK_SIZE * speedup if is_direct else blocks.CONVERTED_SIZE
    # The cuts depend on the shape alone, so that the number of threads cannot change a result.
    part_size = min(max(size // _PARTS_PER_ARRAY, _SMALLEST_PART * speedup), task_size)

    planes = [Pixels(*views) for views in as_rows(pixels)]
    if len(planes) == 1 and size <= part_size * n_images:
        return _measure_parts(planes, nodata, task_size, n_threads)

    # Each part needs a table of its own, so only so many are measured before they are merged.
    parts_at_once = max(_MAX_ENTRIES // (n_images * n_channels), 1)
    remaining = _cut_into_parts(planes, part_size)
    tables: list[np.ndarray] = []
    while True:
        parts = list(itertools.islice(remaining, parts_at_once))
        if not parts:
            return tables[0]
        tables.append(_measure_parts(parts, nodata, task_size, n_threads))
        tables = [_merge_parts(np.stack(tables, axis=1))]


def _cut_into_parts(planes: list[Pixels], part_size: int) -> Iterator[Pixels]:
    """Yield parts that cover the pixels. A part is the same region of every image and channel."""
    for plane in planes:
        for index in split(plane.values.shape[1:], part_size, whole=(0,)):
            yield plane.select((slice(None), *index))


def _measure_parts(
    parts: list[Pixels], nodata: float | None, task_size: int, n_threads: int
) -> np.ndarray:
    """Measure parts of the same images on threads, and merge them into one ``(6, N, C)`` table."""
    n_images, n_channels = parts[0].values.shape[:2]
    tables = np.empty((_N_FIELDS, len(parts), n_images, n_channels))
    # Several parts keep the threads busy as they are. A single part has to be shared out.
    threads_per_part = n_threads if len(parts) == 1 else 1
    tasks = []
    for number, part in enumerate(parts):
        for images in _share_images(part, task_size, threads_per_part):
            tasks.append((part.select((images,)), tables[:, number, images]))

    def measure(task: tuple[Pixels, np.ndarray]) -> None:
        block, table = task
        variant, arguments = kernel_call(block, nodata)
        _fill_table(variant, arguments, table)

    run_tasks(measure, tasks, n_threads)
    return _merge_parts(tables)


def _share_images(part: Pixels, task_size: int, n_threads: int) -> list[slice]:
    """Divide the images into slices of about ``task_size`` at most, equally many per thread."""
    n_images = len(part.values)
    tasks_per_thread = math.ceil(part.values.size / task_size / n_threads)
    n_tasks = min(n_threads * tasks_per_thread, n_images)
    return [slice(n_images * i // n_tasks, n_images * (i + 1) // n_tasks) for i in range(n_tasks)]


def _fill_table(variant: FitVariant, arguments: tuple[Any, ...], table: np.ndarray) -> None:
    """Run the kernel that assumes there is no NaN, and the slower one only if it meets a NaN."""
    width = arguments[0].shape[3]
    variant = _variant_for_width(variant, width)
    finished = moments_kernel(variant, False)(*arguments, table)
    if not finished:
        moments_kernel(variant, True)(*arguments, table)


def _variant_for_width(variant: FitVariant, width: int) -> FitVariant:
    """Return the variant that is safe for rows of this width.

    A vector loaded from a shorter row would reach outside it. The variant for any step copies the
    pixels into a buffer first.
    """
    if width < lane_count(variant.source):
        return variant._replace(source_step=0)
    return variant


def pooled(moments: Moments) -> Moments:
    """Pool ``(n, C)`` moments to ``(1, C)``. For a few rows it is faster than ``Moments.pool``."""
    return Moments(*_pool_rows(np.array(moments)))


def _pool_rows(table: np.ndarray) -> np.ndarray:
    """Pool a ``(6, n, C)`` table to ``(6, 1, C)``. This overwrites the table that it is given."""
    if table.shape[1] <= 1:
        return table
    pool_kernel()(table)
    return table[:, :1].copy()


def _merge_parts(tables: np.ndarray) -> np.ndarray:
    """Merge the ``(6, parts, N, C)`` tables of the parts into one ``(6, N, C)`` table."""
    _, n_parts, n_images, n_channels = tables.shape
    # Pooling treats every column alike, so each channel of each image can be a column.
    merged = _pool_rows(tables.reshape(_N_FIELDS, n_parts, -1))
    return merged.reshape(_N_FIELDS, n_images, n_channels)


def pixel_sums(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, n_threads: int | None
) -> PixelSums:
    """Sum the valid pixels at each position over the images, for a mean image."""
    n_images, *image_shape = pixels.values.shape
    sums = np.zeros((2, *image_shape))
    if sums.size == 0:
        return PixelSums(*sums)
    if weights is None:
        weights = np.broadcast_to(1.0, n_images)
    is_direct = blocks.is_readable(pixels)
    task_size = blocks.TASK_SIZE if is_direct else blocks.CONVERTED_SIZE
    n_threads = blocks.thread_count(n_threads, pixels.values.size, converting=not is_direct)

    def add(task: tuple[Pixels, np.ndarray, np.ndarray]) -> None:
        block, block_weights, block_sums = task
        variant, arguments = kernel_call(block, nodata)
        _pixel_sums_kernel(variant)(*arguments, block_weights, block_sums)

    # The images are taken in groups that make about one task for each thread. Within a group the
    # threads share out the positions, not the images, so no two of them add to the same sum.
    group_size = max(task_size * n_threads // sums[0].size, 1)
    for start in range(0, n_images, group_size):
        images = slice(start, start + group_size)
        group = pixels.select((images,))
        tasks = []
        for *views, plane_sums in as_rows((*group, sums), keep_order=True):
            plane = Pixels(*views)
            for index in split(plane.values.shape, task_size, whole=(0, 1)):
                block_sums = plane_sums[(slice(None), *index[1:])]
                tasks.append((plane.select(index), weights[images], block_sums))
        run_tasks(add, tasks, n_threads)
    return PixelSums(*sums)


@cache
def _pixel_sums_kernel(variant: FitVariant) -> Callable[..., None]:
    """Compile the kernel that adds weighted images to ``sums``.

    ``sums`` has shape ``(2, C, rows, width)``. It holds the total weight of the valid pixels at
    each position, and their weighted sum.
    """
    source = variant.source
    source_step = variant.source_step
    has_mask = variant.mask_step is not None

    def pixel_sums(x, masks, valid_flag, nodata, weights, sums):
        n_images, n_channels, n_rows, width = x.shape
        step = source_step or x.strides[3] // x.itemsize
        mask_step = masks.strides[3] if has_mask else 0
        for row in range(n_rows):
            for start in range(0, width, _SUMMED_COLUMNS):
                for n in range(n_images):
                    weight = weights[n]
                    if not weight > 0:  # such an image must leave no trace, even if it is infinite
                        continue
                    for c in range(n_channels):
                        pixels = pointer(x, (n, c, row, start))
                        mask = pointer(masks, (n, c, row, start))
                        counts = pointer(sums, (0, c, row, start))
                        totals = pointer(sums, (1, c, row, start))
                        for i in range(min(_SUMMED_COLUMNS, width - start)):
                            value = decode(pixels[i * step], source)
                            valid = is_valid(value, nodata, mask, i * mask_step, valid_flag)
                            counts[i] += weight if valid else 0.0
                            totals[i] += weight * value if valid else 0.0

    weights_type = array_type("float64", 1)
    sums_type = array_type("float64", 4, writable=True)
    return compile_kernel(pixel_sums, variant, variant.signature(weights_type, sums_type))

# mypy: disable-error-code="no-untyped-def"
"""Measuring the statistics of each image in a NumPy array."""

from collections.abc import Callable
from functools import cache

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.blocks import FitVariant, kernel_call
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import is_valid, pointer
from imgnorm._backends.cpu.moments import moments
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.arrays import INTEGER_RANGES, type_name
from imgnorm._core.formula import PerImageMethod, PerImageScaling
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels, as_rows, split


def per_image_scaling(
    pixels: Pixels, nodata: float | None, method: PerImageMethod, n_threads: int | None
) -> PerImageScaling:
    own = Moments.concatenate(list(moments(pixels, nodata, n_threads, each_image=True)))
    if not method.per_channel:
        own = Moments(*[field[:, None] for field in Moments(*[field.T for field in own]).pool()])
    own.check_finite("X")
    fields = np.array((own.average(), np.sqrt(own.variance()), own.minimum, own.maximum))
    fields[:, own.weight == 0] = 0
    mean, std, low, high = fields
    if method.method == "robust":
        lower, mean, upper = _percentiles(pixels, nodata, (25, 50, 75), low, high, n_threads)
        std = upper - lower
    if method.needs_percentiles:
        below, above = _percentiles(pixels, nodata, method.percentiles, low, high, n_threads)
        # Percentiles that tie would flatten the image, so its extremes stand in.
        low, high = np.where(below < above, (below, above), (low, high))
    return PerImageScaling(mean, np.zeros_like(std), std, low, high)


def _percentiles(
    pixels: Pixels,
    nodata: float | None,
    ascending: tuple[float | tuple[float, ...], ...],
    low: np.ndarray,
    high: np.ndarray,
    n_threads: int | None,
) -> np.ndarray:
    """An array like the extremes, ``low`` and ``high``, for each percentile."""
    found, is_pooled = np.zeros((len(ascending), *low.shape)), low.shape[1] == 1
    percents = (np.reshape(ascending, (len(found), -1)) + np.zeros(low.shape[1])).T
    rows, is_integers = as_rows(pixels), type_name(pixels.values) in INTEGER_RANGES
    if not (is_integers and blocks.is_readable(pixels) and len(rows) == 1):
        for n, c in np.ndindex(low.shape):
            channels = slice(None) if is_pooled else slice(c, c + 1)
            floats = blocks.as_floats(pixels.select((slice(n, n + 1), channels)), nodata)
            valid = floats[~np.isnan(floats)].astype(np.float64, copy=False)
            if valid.size:
                found[:, n, c] = np.percentile(valid, percents[c], overwrite_input=True)
        return found

    pixels = Pixels(*rows[0])
    n_threads = blocks.thread_count(n_threads, 4 * pixels.values.size)

    def count(index: tuple[slice, ...]) -> None:
        variant, arguments = kernel_call(pixels.select(index), nodata, any_step=True)
        own = (index[0], slice(None) if is_pooled else index[1])
        results = found[:, own[0], own[1]]
        _percentiles_kernel(variant)(*arguments, percents[own[1]], low[own], high[own], results)

    limit = blocks.task_size(pixels.values.size, n_threads)
    run_tasks(
        count, split(pixels.values.shape, limit, (1, 2, 3) if is_pooled else (2, 3)), n_threads
    )
    return found


@cache
def _percentiles_kernel(variant: FitVariant) -> Callable[..., None]:
    masked = variant.mask_step is not None
    n_values = 256 ** np.dtype(variant.source).itemsize

    def percentiles(x, masks, valid_flag, nodata, percents, low, high, found):
        n_images, n_channels, n_rows, width = x.shape
        step, mask_step = x.strides[3] // x.itemsize, masks.strides[3] if masked else 0
        n_pooled = n_channels // low.shape[1]
        table = np.empty(n_values, np.int64)
        counts = pointer(table, (0,))
        for n in range(n_images):
            for group in range(low.shape[1]):
                lowest = np.intp(low[n, group])
                for k in range(np.intp(high[n, group]) - lowest + 1):
                    counts[k] = 0
                total = 0
                for c in range(group * n_pooled, (group + 1) * n_pooled):
                    for row in range(n_rows):
                        pixels, mask = pointer(x, (n, c, row, 0)), pointer(masks, (n, c, row, 0))
                        for i in range(width):
                            if is_valid(pixels[i * step], nodata, mask, i * mask_step, valid_flag):
                                counts[np.intp(pixels[i * step]) - lowest] += 1
                                total += 1
                k, seen = 0, counts[0]
                for end in range(len(found) if total else 0):  # interpolated, as np.percentile does
                    position = (total - 1) * (percents[group, end] / 100)
                    rank = np.intp(position)
                    while seen <= rank:
                        k += 1
                        seen += counts[k]
                    above = k
                    if seen == rank + 1 and seen < total:
                        above += 1
                        while counts[above] == 0:
                            above += 1
                    found[end, n, group] = lowest + k + (above - k) * (position - rank)

    results = array_type("float64", 3, writable=True)
    signature = variant.signature(*[array_type("float64", 2)] * 3, results)
    return compile_kernel(percentiles, variant, signature)

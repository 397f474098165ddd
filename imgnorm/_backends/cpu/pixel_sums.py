# mypy: disable-error-code="no-untyped-def"
"""The sums behind a mean image, for host arrays."""

from collections.abc import Callable
from functools import cache

import numpy as np

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.elements import decode, is_valid, pointer
from imgnorm._backends.cpu.reduce_kernels import Variant, kernel_call
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.pixel_sums import PixelSums
from imgnorm._core.pixels import Pixels, as_rows, split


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
        _kernel(variant)(*arguments, *task[1:])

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
def _kernel(variant: Variant) -> Callable[..., None]:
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

# mypy: disable-error-code="no-untyped-def"
"""Counting the values of host arrays, for percentiles over a whole data set."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numba import types

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.blocks import FitVariant, kernel_call
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import decode, is_valid, pointer, reinterpret
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.histogram import CUT_BITS, MAGNITUDE, MAX_KEYS, Counts, Histogram
from imgnorm._core.pixels import Pixels, as_rows, split

_MAX_SLOTS = 4 * MAX_KEYS
_MAX_USED = MAX_KEYS + MAX_KEYS // 4  # a few too many are cheaper to merge than to count again
_WINDOW = 4 * MAX_KEYS
_SAMPLE_SIZE = 2 * MAX_KEYS
_BLOCKS_A_MERGE = 8
_MAX_THREADS = 4  # each holds a table of 6 MB
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # of 2 ** 64, as a signed number
_EMPTY = np.int64(MAGNITUDE)  # the key of a NaN, which is never counted


def histogram(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, n_threads: int | None
) -> Histogram:
    n_images, n_channels = pixels.values.shape[:2]
    tables = [Counts.of_values(np.empty(0))] * n_channels
    if pixels.values.size == 0:
        return Histogram(tuple(tables))
    factors = np.ones(n_images) if weights is None else weights
    # A table costs milliseconds to set up and sort, so blocks are large. Cuts depend on the shape
    # alone, so that the number of threads cannot change a result.
    limit = min(max(pixels.values.size // 4, 1 << 21), 1 << 24)
    limit = limit if blocks.is_readable(pixels) else 2 * blocks.CONVERTED_SIZE

    def blocks_of_work() -> Iterator[tuple[int, Pixels, np.ndarray, Counts]]:
        for c in range(n_channels):
            for views in as_rows(pixels.select((slice(None), slice(c, c + 1)))):
                rows = Pixels(*views)
                sampled = _sampled(rows, nodata, factors)
                for index in split(rows.values.shape, limit):
                    guide = max(sampled, tables[c], key=lambda table: table.shift)
                    yield c, rows.select(index), factors[index[0]], guide

    work = blocks_of_work()
    n_threads = min(blocks.thread_count(n_threads, 4 * pixels.values.size), _MAX_THREADS)
    counted: dict[int, Counts] = {}

    def count(task: tuple[int, tuple[int, Pixels, np.ndarray, Counts]]) -> None:
        number, (_, block, own, guide) = task
        counted[number] = _count(block, nodata, own, guide)

    while some := list(enumerate(itertools.islice(work, _BLOCKS_A_MERGE))):
        run_tasks(count, some, n_threads)
        for c, tasks in itertools.groupby(some, lambda task: task[1][0]):
            tables[c] = tables[c].merge(*[counted[number] for number, _ in tasks])
    return Histogram(tuple(tables))


def _sampled(rows: Pixels, nodata: float | None, weights: np.ndarray) -> Counts:
    """The table of a sample, which never loses more bits than that of the whole."""
    step = rows.values.size // _SAMPLE_SIZE
    if step < 2 or step > rows.values.shape[3] or rows.values.itemsize <= 2:
        return Counts.of_values(np.empty(0))
    sample = blocks.as_floats(rows.select(np.s_[:, :, :, ::step]), nodata)[weights > 0]
    return Counts.of_values(sample[~np.isnan(sample)])


def _count(block: Pixels, nodata: float | None, weights: np.ndarray, guide: Counts) -> Counts:
    """A table that has lost the bits that ``guide`` has, and no more than the final one must."""
    size = min(block.values.size, 256**block.values.itemsize)
    n_slots = min(4 << size.bit_length(), _MAX_SLOTS)
    variant, arguments = kernel_call(block, nodata, any_step=True)
    while True:
        keys, totals, shift = np.full(n_slots, _EMPTY), np.zeros(n_slots), guide.shift
        # Keys that have lost bits are dense below the largest, so those need no hashing.
        window = np.zeros(_WINDOW if shift and size > _WINDOW else 0)
        top = max(guide.keys[-1], ~guide.keys[0]) if len(window) else 0
        start = 2 * int(top) - len(window) * 7 // 8
        if _kernel(variant)(*arguments, weights, shift, keys, totals, start, window):
            break
        seen = np.sort(keys[keys != _EMPTY])
        guide = Counts.of_sorted_keys(seen, np.ones(len(seen)), shift)
    used, near = np.flatnonzero(keys != _EMPTY), np.flatnonzero(window)
    magnitudes, is_negative = np.divmod(near + start, 2)
    keys = np.concatenate([keys[used], np.where(is_negative, ~magnitudes, magnitudes)])
    order = np.argsort(keys)
    return Counts.of_sorted_keys(keys[order], np.append(totals[used], window[near])[order], shift)


@cache
def _kernel(variant: FitVariant) -> Callable[..., bool]:
    """Adds weights to a window of keys, or else to a hash table. Gives up if that fills."""
    source, masked = variant.source, variant.mask_step is not None

    def count(x, masks, valid_flag, nodata, weights, shift, keys, totals, start, window):
        n_images, _, n_rows, width = x.shape
        step, mask_step = x.strides[3] // x.itemsize, masks.strides[3] if masked else 0
        last, n_free = len(keys) - 1, min(len(keys) // 2, _MAX_USED)
        slot_keys, slot_totals = pointer(keys, (0,)), pointer(totals, (0,))
        near_totals = pointer(window, (0,))
        for n in range(n_images):
            weight = weights[n]
            for row in range(n_rows if weight > 0 else 0):
                pixels, mask = pointer(x, (n, 0, row, 0)), pointer(masks, (n, 0, row, 0))
                for i in range(width):
                    value = decode(pixels[i * step], source)
                    if not is_valid(value, nodata, mask, i * mask_step, valid_flag):
                        continue
                    # Adding 0 turns -0 into 0.
                    bits = reinterpret(np.float64(value) + 0.0, np.int64) >> CUT_BITS
                    near = 2 * ((bits & MAGNITUDE) >> shift) + (bits < 0) - start
                    if np.uint64(near) < np.uint64(len(window)):  # and so not negative
                        near_totals[near] += weight
                        continue
                    key = (bits ^ ((bits >> 63) & MAGNITUDE)) >> shift
                    spread = (key * _GOLDEN_RATIO) >> 46
                    slot = spread & last
                    while slot_keys[slot] != key:
                        if slot_keys[slot] != _EMPTY:
                            slot = (slot + (spread >> 3 | 1)) & last
                        elif n_free:
                            slot_keys[slot], n_free = key, n_free - 1
                        else:
                            return False
                    slot_totals[slot] += weight
        return True

    table = array_type("int64", 1, writable=True), array_type("float64", 1, writable=True)
    others = array_type("float64", 1), types.intp, *table, types.int64, table[1]
    return compile_kernel(count, variant, variant.signature(*others))

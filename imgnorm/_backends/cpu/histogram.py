# mypy: disable-error-code="no-untyped-def"
"""Counting the values of NumPy arrays, for percentiles over a whole data set.

``_core/histogram.py`` explains keys, and how a table drops their low bits when it has too many.
Here each block of pixels is counted in a hash table, and the blocks' tables are merged.

A block goes fastest if it knows beforehand how many bits to drop. It learns that from a *guide*,
which is the table of some of the same data. A part never drops more bits than the whole must, so
the guide cannot change the result.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu import blocks
from imgnorm._backends.cpu.blocks import FitVariant, kernel_call
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import (
    READ_AHEAD,
    decode,
    is_valid,
    pointer,
    read_ahead,
    reinterpret,
)
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._core.histogram import CUT_BITS, MAGNITUDE, MAX_KEYS, Counts, Histogram
from imgnorm._core.pixels import Pixels, as_rows, split

# A hash table that is mostly empty has few collisions.
_MAX_SLOTS = 4 * MAX_KEYS
# A few keys too many are cheaper to merge than to count again.
_MAX_USED_SLOTS = MAX_KEYS + MAX_KEYS // 4
# An empty slot holds the key of a NaN, which is never counted.
_EMPTY = np.int64(MAGNITUDE)

# Fibonacci hashing: multiply by 2 ** 64 over the golden ratio, written here as a signed number,
# and keep as many of the top bits as it takes to number the slots.
_HASH_FACTOR = 0x9E3779B97F4A7C15 - 2**64
_HASH_SHIFT = 64 - (_MAX_SLOTS - 1).bit_length()

# The window has room for a full table of each sign, twice over. See ``_make_window``.
_WINDOW_SIZE = 4 * MAX_KEYS

# A sample must be able to overfill a table, or it could not show that bits have to be dropped.
_SAMPLE_SIZE = 2 * MAX_KEYS

# A table takes milliseconds to set up and to sort, so blocks are large. These are in elements.
_SMALLEST_BLOCK = 1 << 21
_LARGEST_BLOCK = 1 << 24

# These two bound the memory. Each thread works in 6 MB, and each block's table waits for a merge.
_MAX_THREADS = 4
_BLOCKS_PER_MERGE = 8

# Counting a pixel takes several times as long as normalising one, so threads pay off sooner.
COUNTING_COST = 4


class _Task(NamedTuple):
    """A block of one channel that is to be counted."""

    channel: int
    block: Pixels
    weights: np.ndarray  # one for each image in the block
    guide: Counts


def histogram(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, n_threads: int | None
) -> Histogram:
    """Count the valid pixels of each channel, each with the weight of its image."""
    n_images, n_channels = pixels.values.shape[:2]
    tables = [Counts.of_values(np.empty(0))] * n_channels
    if pixels.values.size == 0:
        return Histogram(tuple(tables))
    if weights is None:
        weights = np.ones(n_images)
    n_threads = blocks.thread_count(n_threads, COUNTING_COST * pixels.values.size)
    n_threads = min(n_threads, _MAX_THREADS)

    remaining = _tasks(pixels, nodata, weights, tables)
    while True:
        tasks = list(itertools.islice(remaining, _BLOCKS_PER_MERGE))
        if not tasks:
            return Histogram(tuple(tables))
        for channel, counted in _count_on_threads(tasks, nodata, n_threads).items():
            tables[channel] = tables[channel].merge(*counted)


def _tasks(
    pixels: Pixels, nodata: float | None, weights: np.ndarray, tables: list[Counts]
) -> Iterator[_Task]:
    """Cut each channel into blocks, and yield each block with the best guide so far.

    ``tables`` has what has been counted of each channel. The caller updates it between tasks.
    """
    # The cuts depend on the shape alone, so that the number of threads cannot change a result.
    if blocks.is_readable(pixels):
        limit = min(max(pixels.values.size // _MAX_THREADS, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    else:
        limit = 2 * blocks.CONVERTED_SIZE

    for c in range(len(tables)):
        channel = pixels.select((slice(None), slice(c, c + 1)))
        for views in as_rows(channel):
            rows = Pixels(*views)
            sample = _count_sample(rows, nodata, weights)
            for index in split(rows.values.shape, limit):
                guide = max(sample, tables[c], key=lambda table: table.shift)
                yield _Task(c, rows.select(index), weights[index[0]], guide)


def _count_sample(rows: Pixels, nodata: float | None, weights: np.ndarray) -> Counts:
    """Count a sample of the columns, to learn early how many bits the keys will have to lose.

    The table is empty if a sample would not help.
    """
    step = rows.values.size // _SAMPLE_SIZE
    all_values_fit = rows.values.itemsize <= 2  # a table has a key for every 16-bit value
    if all_values_fit or not 2 <= step <= rows.values.shape[3]:
        return Counts.of_values(np.empty(0))
    sample = blocks.as_floats(rows.select(np.s_[:, :, :, ::step]), nodata)
    sample = sample[weights > 0]
    return Counts.of_values(sample[~np.isnan(sample)])


def _count_on_threads(
    tasks: list[_Task], nodata: float | None, n_threads: int
) -> dict[int, list[Counts]]:
    """Count the blocks, and return the tables for each channel, in the order of the tasks."""
    counted: dict[int, Counts] = {}

    def count(number: int) -> None:
        task = tasks[number]
        counted[number] = _count(task.block, nodata, task.weights, task.guide)

    run_tasks(count, range(len(tasks)), n_threads)
    by_channel: dict[int, list[Counts]] = {}
    for number, task in enumerate(tasks):
        by_channel.setdefault(task.channel, []).append(counted[number])
    return by_channel


def _count(block: Pixels, nodata: float | None, weights: np.ndarray, guide: Counts) -> Counts:
    """Count one block, dropping the bits that the guide has dropped, and more if it has to."""
    most_distinct = min(block.values.size, 256**block.values.itemsize)
    n_slots = min(4 << most_distinct.bit_length(), _MAX_SLOTS)  # always a power of 2
    variant, arguments = kernel_call(block, nodata, any_step=True)
    kernel = _count_kernel(variant)
    while True:
        keys = np.full(n_slots, _EMPTY)
        totals = np.zeros(n_slots)
        window, window_start = _make_window(guide, most_distinct)
        if kernel(*arguments, weights, guide.shift, keys, totals, window_start, window):
            break
        # The hash table is full. The keys in it show how many more bits to drop for the next try.
        seen = np.sort(keys[keys != _EMPTY])
        guide = Counts.of_sorted_keys(seen, np.ones(len(seen)), guide.shift)

    used_slots = np.flatnonzero(keys != _EMPTY)
    used_places = np.flatnonzero(window)
    magnitudes, is_negative = np.divmod(used_places + window_start, 2)
    window_keys = np.where(is_negative, ~magnitudes, magnitudes)
    keys = np.concatenate([keys[used_slots], window_keys])
    totals = np.concatenate([totals[used_slots], window[used_places]])
    order = np.argsort(keys)
    return Counts.of_sorted_keys(keys[order], totals[order], guide.shift)


def _make_window(guide: Counts, most_distinct: int) -> tuple[np.ndarray, int]:
    """Return zeroed totals for a range of keys that need no hashing, and where that range starts.

    Once keys have lost bits, most of them lie close together, just below the largest magnitude.
    Those are counted in a plain array, at ``2 * magnitude + is_negative - start``. The array is
    empty if no bits have been lost, or if the block is too small to repay setting it up.
    """
    if guide.shift == 0 or most_distinct <= _WINDOW_SIZE:
        return np.zeros(0), 0
    largest_magnitude = int(max(guide.keys[-1], ~guide.keys[0]))
    # An eighth of the window lies above, for values larger than any that the guide has seen.
    start = 2 * largest_magnitude - _WINDOW_SIZE * 7 // 8
    return np.zeros(_WINDOW_SIZE), start


@cache
def _count_kernel(variant: FitVariant) -> Callable[..., bool]:
    """Compile the kernel that adds each valid pixel's weight to the total for its key.

    That total is in ``window`` if the key falls there, and otherwise in the hash table of ``keys``
    and ``totals``. The kernel gives up and returns False if the hash table gets too full.
    """
    source = variant.source
    has_mask = variant.mask_step is not None

    def count(x, masks, valid_flag, nodata, weights, shift, keys, totals, window_start, window):
        n_images, _, n_rows, width = x.shape
        step = x.strides[3] // x.itemsize
        mask_step = masks.strides[3] if has_mask else 0
        slot_bits = len(keys) - 1  # the length is a power of 2, so "& slot_bits" wraps around
        n_free = min(len(keys) // 2, _MAX_USED_SLOTS)
        slot_keys = pointer(keys, (0,))
        slot_totals = pointer(totals, (0,))
        window_totals = pointer(window, (0,))
        for n in range(n_images):
            weight = weights[n]
            if not weight > 0:
                continue
            for row in range(n_rows):
                pixels = pointer(x, (n, 0, row, 0))
                mask = pointer(masks, (n, 0, row, 0))
                for start in range(0, width, READ_AHEAD):
                    for i, stored in enumerate(read_ahead(pixels, start, width, step), start):
                        if i == width:
                            break
                        value = decode(stored, source)
                        if not is_valid(value, nodata, mask, i * mask_step, valid_flag):
                            continue
                        # Adding 0 turns -0 into 0, so that the two share a key.
                        bits = reinterpret(np.float64(value) + 0.0, np.int64) >> CUT_BITS

                        place = 2 * ((bits & MAGNITUDE) >> shift) + (bits < 0) - window_start
                        # As unsigned, a negative place is huge, so this tests both ends.
                        if np.uint64(place) < np.uint64(len(window)):
                            window_totals[place] += weight
                            continue

                        key = (bits ^ ((bits >> 63) & MAGNITUDE)) >> shift  # as in flip_negatives
                        hashed = (key * _HASH_FACTOR) >> _HASH_SHIFT
                        slot = hashed & slot_bits
                        while slot_keys[slot] != key:
                            if slot_keys[slot] != _EMPTY:
                                # Double hashing. The jump is odd, so it reaches every slot.
                                slot = (slot + (hashed >> 3 | 1)) & slot_bits
                            elif n_free:
                                slot_keys[slot] = key
                                n_free -= 1
                            else:
                                return False
                        slot_totals[slot] += weight
        return True

    signature = variant.signature(
        array_type("float64", 1),  # weights
        types.intp,  # shift
        array_type("int64", 1, writable=True),  # keys
        array_type("float64", 1, writable=True),  # totals
        types.int64,  # window_start
        array_type("float64", 1, writable=True),  # window
    )
    return compile_kernel(count, variant, signature)

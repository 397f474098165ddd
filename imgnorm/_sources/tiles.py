"""Cutting a store into tiles that fit in memory and that follow its chunks."""

import contextlib
import math
import mmap
from collections.abc import Iterator

import numpy as np

from imgnorm._core import arrays
from imgnorm._core.arrays import Array
from imgnorm._core.pixels import split
from imgnorm._engine.batch import Batch

# Where a tile lies: a slice for each axis, by its letter.
Region = dict[str, slice]

# Large enough that the cost of a read is small beside its pixels, and small beside any RAM.
TILE_BYTES = 32 << 20
# A tile may be this many times larger, since a chunk that is cut has to be decoded again.
_MAX_OVERSIZE = 4
# Each channel of each image gets six float64 moments, which for tiny images outweigh the pixels.
_MAX_IMAGE_CHANNELS = 1 << 17


def is_read_in_tiles(array: Array) -> bool:
    """Tell whether touching all of an array at once would bring all of it into memory."""
    if isinstance(array, np.ndarray):
        return array.nbytes > TILE_BYTES and _shared_mapping(array) is not None
    return arrays.is_store(array)


def regions(
    batch: Batch, *, whole_images: bool, itemsize: int = 0, chunks: dict[str, int] | None = None
) -> Iterator[Region]:
    """Yield regions that cover a store, sorted by image. Each has every channel.

    ``itemsize`` and ``chunks`` are those of an output, if there is one to respect as well.
    """
    axes = _axes_in_stored_order(batch)
    lengths = {letter: batch.length(letter) for letter in axes}
    whole = axes_to_keep_whole(axes, whole_images)
    max_size = TILE_BYTES // max(batch.values.dtype.itemsize, itemsize)
    chunkings = [chunks_by_letter(batch.values, batch.axes), chunks or {}]
    smallest = _smallest_tile(lengths, whole, chunkings, _MAX_OVERSIZE * max_size)
    if "N" not in axes:
        yield from _cut(lengths, max_size, whole, smallest)
        return

    max_images = max(_MAX_IMAGE_CHANNELS // batch.length("C"), 1)
    if max_images > smallest["N"]:
        max_images -= max_images % smallest["N"]  # to end where a chunk does
    for first in range(0, lengths["N"], max_images):
        n_images = min(max_images, lengths["N"] - first)
        found = _cut(lengths | {"N": n_images}, max_size, whole, smallest)
        for region in found:
            region["N"] = slice(first + region["N"].start, first + region["N"].stop)
        yield from sorted(found, key=lambda region: region["N"].start)


def axes_to_keep_whole(axes: str, whole_images: bool) -> list[str]:
    """Return the axes that must not be cut: C always, and all but N for whole images."""
    if whole_images:
        return [letter for letter in axes if letter != "N"]
    return [letter for letter in axes if letter == "C"]


def _axes_in_stored_order(batch: Batch) -> str:
    """Sort a memory map's axes by stride, as cutting the longest first reads its file in order."""
    if not isinstance(batch.values, np.ndarray):
        return batch.axes
    strides = dict(zip(batch.axes, batch.values.strides, strict=True))
    return "".join(sorted(batch.axes, key=lambda letter: -abs(strides[letter])))


def _cut(
    lengths: dict[str, int], max_size: int, whole: list[str], smallest: dict[str, int]
) -> list[Region]:
    """Cover axes of these lengths with regions that are multiples of the smallest tile."""
    axes = list(lengths)
    whole_axes = [axes.index(letter) for letter in whole]
    multiples = [smallest[letter] for letter in axes]
    indices = split(list(lengths.values()), max_size, whole_axes, multiples)
    return [dict(zip(axes, index, strict=True)) for index in indices]


def _smallest_tile(
    lengths: dict[str, int], whole: list[str], chunkings: list[dict[str, int]], max_size: int
) -> dict[str, int]:
    """Return the shape of a tile that covers one chunk of each store, within ``max_size``.

    Chunks that hold a little of many images, or lie across the output's, would make it most of
    the array. Then it is halved until it fits, since it is better to decode them several times.
    """
    uncut = {letter: lengths[letter] for letter in whole}
    cut = {}
    for letter, length in lengths.items():
        if letter not in whole:
            longest_chunk = max(chunks.get(letter, 1) for chunks in chunkings)
            cut[letter] = max(min(longest_chunk, length), 1)

    # A store reads a whole chunk at a time, so a tile that is smaller would save nothing.
    largest_chunk = max(math.prod(chunks.values()) for chunks in chunkings)
    uncut_size = max(math.prod(uncut.values()), 1)
    max_cut_size = max(max(max_size, largest_chunk) // uncut_size, 1)
    while math.prod(cut.values()) > max_cut_size:
        longest = max(cut, key=cut.__getitem__)
        cut[longest] = (cut[longest] + 1) // 2
    return cut | uncut


def chunks_by_letter(array: object, axes: str, *, writing: bool = False) -> dict[str, int]:
    """Return the shape that a store handles in one piece, or nothing if it has no chunks."""
    chunks = getattr(array, "chunks", None)
    if writing:  # zarr reads single chunks, but rewrites whole shards
        chunks = getattr(array, "shards", None) or chunks
    if not chunks:
        return {}
    return dict(zip(axes, chunks, strict=True))


def release_pages(array: object) -> None:
    """Let go of a memory map's pages. The file and the system's cache keep their contents."""
    if not isinstance(array, np.ndarray):
        return
    mapping = _shared_mapping(array)
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _shared_mapping(array: np.ndarray) -> mmap.mmap | None:
    """Return the mapped file that an array views, if its pages can be dropped without loss."""
    memory_map = arrays.memory_map_under(array)
    if memory_map is None or not isinstance(memory_map.base, mmap.mmap):
        return None
    if memory_map.mode == "c":  # changes to a copy-on-write map exist only in its pages
        return None
    return memory_map.base

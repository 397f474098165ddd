"""Reading memory maps, h5py datasets and zarr arrays in slabs of bounded size."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.pixels import split
from imgnorm._inputs import kinds
from imgnorm._inputs.images import Images

SLAB_BYTES = 32 << 20
_MAX_OVERSIZE = 4  # a slab may be this many times larger, to avoid cutting through chunks
_MAX_IMAGE_CHANNELS = 1 << 17  # in one slab, because each has moments of its own


def is_sliced(array: Array) -> bool:
    """Whether touching all of an array at once would bring all of it into memory."""
    if isinstance(array, np.ndarray):
        return array.nbytes > SLAB_BYTES and _shared_mapping(array) is not None
    return kinds.is_store(array)


def slabs(
    images: Images, *, whole_images: bool, itemsize: int = 0, chunks: dict[str, int] | None = None
) -> Iterator[dict[str, slice]]:
    """Slices by letter that follow the store's chunks, sorted by image. Each has every channel.

    ``itemsize`` and ``chunks`` are those of an output, if there is one to respect as well.
    """
    values, axes = images.values, images.axes
    if isinstance(values, np.ndarray):  # cutting the longest strides first reads a file in order
        axes = "".join(sorted(axes, key=lambda a: -abs(values.strides[images.axes.index(a)])))
    lengths = {letter: images.length(letter) for letter in axes}
    whole = [letter for letter in axes if letter == "C" or (whole_images and letter != "N")]
    limit = SLAB_BYTES // max(values.dtype.itemsize, itemsize)
    chunkings = [chunks_by_letter(values, images.axes), chunks or {}]
    grain = _grain(lengths, whole, chunkings, _MAX_OVERSIZE * limit)

    n_images = images.length("N")
    group = max(_MAX_IMAGE_CHANNELS // images.length("C"), 1)
    if group > grain.get("N", 1):
        group -= group % grain.get("N", 1)
    for first in range(0, n_images, group):
        shape = [min(group, n_images - first) if a == "N" else lengths[a] for a in axes]
        indices = split(shape, limit, [axes.index(a) for a in whole], [grain[a] for a in axes])
        found = [dict(zip(axes, index, strict=True)) for index in indices]
        if "N" in axes:
            for slab in found:
                slab["N"] = slice(first + slab["N"].start, first + slab["N"].stop)
            found.sort(key=lambda slab: slab["N"].start)
        yield from found


def _grain(
    lengths: dict[str, int], whole: list[str], chunkings: list[dict[str, int]], limit: int
) -> dict[str, int]:
    """The shape of the smallest slab: one that covers a chunk of each store, if that is bearable.

    Chunks that hold a little of many images, or lie across the output's, would make it most of
    the array. It is better to decode them several times.
    """
    grain = {
        letter: min(max(chunks.get(letter, 1) for chunks in chunkings), length) or 1
        for letter, length in lengths.items()
        if letter not in whole
    }
    uncut = {letter: lengths[letter] for letter in whole}
    limit = max(limit, *[math.prod(chunks.values()) for chunks in chunkings])
    while math.prod(grain.values()) > max(limit // max(math.prod(uncut.values()), 1), 1):
        longest = max(grain, key=grain.__getitem__)
        grain[longest] = (grain[longest] + 1) // 2
    return grain | uncut


def chunks_by_letter(array: Any, axes: str, *, writing: bool = False) -> dict[str, int]:
    """What a store handles in one piece. zarr reads single chunks, but rewrites whole shards."""
    chunks = (writing and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    return dict(zip(axes, chunks, strict=True)) if chunks else {}


def index_of(slab: dict[str, slice], axes: str) -> tuple[slice, ...]:
    return tuple(slab.get(letter, slice(None)) for letter in axes)


def read_slab(images: Images, slab: dict[str, slice]) -> Images:
    index = index_of(slab, images.axes)
    missing = None if images.missing is None else images.missing[index]
    return images._replace(values=images.values[index], missing=missing)


def release_pages(array: Any) -> None:
    """Let go of a memory map's pages. The file and the system's cache keep their contents."""
    mapping = _shared_mapping(array) if isinstance(array, np.ndarray) else None
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def map_under(array: Any) -> Any:
    """The memory map that an array is a view of, or None."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _shared_mapping(array: Any) -> mmap.mmap | None:
    whole = map_under(array)
    # Changes to a copy-on-write map exist only in its pages.
    shared = whole is not None and whole.mode != "c"
    return whole.base if shared and isinstance(whole.base, mmap.mmap) else None

"""Cutting memory maps, h5py datasets and zarr arrays into tiles of bounded size."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_store, memory_map_under
from imgnorm._core.dtypes import numpy_type
from imgnorm._core.formula import PerImage
from imgnorm._core.pixels import split
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, index_of
from imgnorm._engine.plan import Plan

TILE_BYTES = 32 << 20
_MAX_OVERSIZE = 4  # a tile may be this many times larger, to avoid cutting through chunks
_MAX_IMAGE_CHANNELS = 1 << 17  # in one tile, because each has moments of its own


def is_read_in_tiles(array: Array) -> bool:
    """Whether touching all of an array at once would bring all of it into memory."""
    if isinstance(array, np.ndarray):
        return array.nbytes > TILE_BYTES and _shared_mapping(array) is not None
    return is_store(array)


def apply_in_tiles(plan: Plan, batch: Batch, out: Any, draws: PerImage | None) -> Array:
    """For a store, or into one."""
    batch = batch.in_colour() if plan.formula.n_channels == 3 else batch
    x = batch.values
    if out is not None:
        outputs.check_out_kind(out)
    elif not plan.copy and isinstance(x, np.ndarray) and outputs.is_writable(x):
        return plan(batch, None, draws)
    result = plan.describe(batch, out)
    if out is None:
        out = np.empty(result.shape, numpy_type(result.dtype))
    outputs.check_out_memory(out, batch.values)
    if not plan.inverse:  # a tile for a store is computed apart from it, but in its type
        options = plan.formula.options._replace(dtype=result.dtype)
        plan = replace(plan, formula=replace(plan.formula, options=options))
    for region in regions(
        batch,
        whole_images=plan.formula.needs_whole_images or draws is not None,
        itemsize=out.dtype.itemsize,
        chunks=chunks_by_letter(out, result.axes, writing=True),
    ):
        own = None if draws is None else draws.select(region.get("N", slice(None)))
        plan.write_into(batch.tile(region), out, index_of(region, result.axes), own)
        release_pages(batch.values)
        release_pages(out)
    return out


def regions(
    batch: Batch, *, whole_images: bool, itemsize: int = 0, chunks: dict[str, int] | None = None
) -> Iterator[dict[str, slice]]:
    """Slices by letter that follow the store's chunks, sorted by image. Each has every channel.

    ``itemsize`` and ``chunks`` are those of an output, if there is one to respect as well.
    """
    values, axes = batch.values, batch.axes
    if isinstance(values, np.ndarray):  # cutting the longest strides first reads a file in order
        axes = "".join(sorted(axes, key=lambda a: -abs(values.strides[batch.axes.index(a)])))
    lengths = {letter: batch.length(letter) for letter in axes}
    whole = [letter for letter in axes if letter == "C" or (whole_images and letter != "N")]
    limit = TILE_BYTES // max(values.dtype.itemsize, itemsize)
    chunkings = [chunks_by_letter(values, batch.axes), chunks or {}]
    grain = _grain(lengths, whole, chunkings, _MAX_OVERSIZE * limit)

    n_images = batch.length("N")
    group = max(_MAX_IMAGE_CHANNELS // batch.length("C"), 1)
    if group > grain.get("N", 1):
        group -= group % grain.get("N", 1)
    for first in range(0, n_images, group):
        shape = [min(group, n_images - first) if a == "N" else lengths[a] for a in axes]
        indices = split(shape, limit, [axes.index(a) for a in whole], [grain[a] for a in axes])
        found = [dict(zip(axes, index, strict=True)) for index in indices]
        if "N" in axes:
            for tile in found:
                tile["N"] = slice(first + tile["N"].start, first + tile["N"].stop)
            found.sort(key=lambda tile: tile["N"].start)
        yield from found


def _grain(
    lengths: dict[str, int], whole: list[str], chunkings: list[dict[str, int]], limit: int
) -> dict[str, int]:
    """The shape of the smallest tile: one that covers a chunk of each store, if that is bearable.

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


def release_pages(array: Any) -> None:
    """Let go of a memory map's pages. The file and the system's cache keep their contents."""
    mapping = _shared_mapping(array) if isinstance(array, np.ndarray) else None
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _shared_mapping(array: Any) -> mmap.mmap | None:
    whole = memory_map_under(array)
    # Changes to a copy-on-write map exist only in its pages.
    shared = whole is not None and whole.mode != "c"
    return whole.base if shared and isinstance(whole.base, mmap.mmap) else None

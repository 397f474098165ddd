"""Reading memory maps, h5py datasets and zarr arrays in slabs of bounded size."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.pixels import split
from imgnorm._inputs import kinds
from imgnorm._inputs.images import Images

SLAB_BYTES = 32 << 20
_MAX_IMAGE_CHANNELS = 1 << 17  # in one slab, because each has moments of its own


def is_sliced(array: Array) -> bool:
    """Whether touching all of an array at once would bring all of it into memory."""
    if isinstance(array, np.ndarray):
        return array.nbytes > SLAB_BYTES and _shared_mapping(array) is not None
    return kinds.is_store(array)


def slabs(
    images: Images, *, whole_images: bool, itemsize: int = 0, chunks: dict[str, int] | None = None
) -> list[dict[str, slice]]:
    """Slices by letter that follow the store's chunks, sorted by image. Each has every channel.

    ``itemsize`` and ``chunks`` are those of an output, if there is one to respect as well.
    """
    values, axes = images.values, images.axes
    if isinstance(values, np.ndarray):
        axes = "".join(sorted(axes, key=lambda a: -abs(values.strides[images.axes.index(a)])))
    ours = chunks_by_letter(values, images.axes)
    grain = [max(ours.get(letter, 1), (chunks or {}).get(letter, 1)) for letter in axes]
    shape = [images.length(letter) for letter in axes]
    n_pixels = math.prod(images.length(letter) for letter in axes if letter not in "NC")
    limit = min(
        SLAB_BYTES // max(values.dtype.itemsize, itemsize), _MAX_IMAGE_CHANNELS * max(n_pixels, 1)
    )
    whole = [
        i for i, letter in enumerate(axes) if letter == "C" or (whole_images and letter != "N")
    ]
    found = [dict(zip(axes, index, strict=True)) for index in split(shape, limit, whole, grain)]
    return sorted(found, key=lambda slab: slab["N"].start) if "N" in axes else found


def chunks_by_letter(array: Any, axes: str) -> dict[str, int]:
    chunks = getattr(array, "chunks", None)
    return dict(zip(axes, chunks, strict=True)) if chunks else {}


def index_of(slab: dict[str, slice], axes: str) -> tuple[slice, ...]:
    return tuple(slab.get(letter, slice(None)) for letter in axes)


def read_slab(images: Images, slab: dict[str, slice]) -> Images:
    index = index_of(slab, images.axes)
    hidden = None if images.hidden is None else images.hidden[index]
    return images._replace(values=images.values[index], hidden=hidden)


def release_pages(array: Any) -> None:
    """Let go of a memory map's pages. The file and the system's cache keep their contents."""
    mapping = _shared_mapping(array) if isinstance(array, np.ndarray) else None
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _shared_mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    # Changes to a copy-on-write map exist only in its pages.
    shared = isinstance(array, np.memmap) and array.mode != "c"
    return array.base if shared and isinstance(array.base, mmap.mmap) else None

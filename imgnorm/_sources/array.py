"""An array or a tensor: in memory, or in a store that is read a tile at a time."""

import contextlib
import itertools
import math
import mmap
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_array

from imgnorm._core import arrays
from imgnorm._core.arrays import REAL_TYPES, Array, is_tensor, type_name
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import axes_of, unchanged
from imgnorm._core.pixels import split
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, index_of
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks
from imgnorm._sources.base import NextTerms, Source
from imgnorm._sources.detect import is_column_of_files

TILE_BYTES = 32 << 20
_DLPACK_CPU = 1
_MAX_CHECKED_TILES = 16  # beside the first, in search of one that shows the range
_MAX_OVERSIZE = 4  # a tile may be this many times larger, to avoid cutting through chunks
_MAX_IMAGE_CHANNELS = 1 << 17  # in one tile, because each has moments of its own


class ArraySource(Source):
    is_lazy = False
    scales: str | None = None  # the scale and offset that the array's holder declares

    @staticmethod
    def accepts(X: object) -> bool:
        if isinstance(X, np.ndarray):
            if X.dtype.kind in "OSTU" and is_column_of_files(X):
                return False
            return X.nbytes <= TILE_BYTES or not is_read_in_tiles(X)
        return is_tensor(X)

    def batch(self, *, single: bool = True) -> Batch:
        """X, checked. Unless it is an entry, it is one image only if ``single`` allows that."""
        values, missing = (self.X, None) if type(self.X) is np.ndarray else self._converted()
        if type_name(values) not in REAL_TYPES:
            values = self._as_table(values)
        axes = axes_of(
            values.shape, self.layout, not self.is_entry, single or self.is_entry, self.name
        )
        return Batch(values, axes, missing, name=self.name, scales=self.scales)

    def _converted(self) -> tuple[Array, np.ndarray | None]:
        """The values, and a masked array's mask."""
        X = self.X
        if is_tensor(X):
            if X.is_nested or X.layout is not sys.modules["torch"].strided:
                raise TypeError(
                    f"{self.name} is a sparse or nested tensor; pass a dense one, or a list."
                )
            return X, None
        if hasattr(X, "toarray") or hasattr(X, "columns"):
            return _checked_table(X), None
        array = np.asanyarray(X)
        if isinstance(array, np.ma.MaskedArray):
            # One without a mask still counts as masked, so that no rule depends on the values.
            return np.asarray(array.data), np.broadcast_to(array.mask, array.shape)
        if array.ndim == 0:
            raise TypeError(f"{self.name} must be an image or a batch of them; got {X!r:.80}.")
        return np.asarray(array), None

    def _as_table(self, values: Array) -> np.ndarray:
        """A table of objects may hold numbers, as scikit-learn's checks expect."""
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "Oc":
            return _checked_table(values)
        raise ValueError(
            f"{self.name} must hold real numbers, but its type is {type_name(values)}. Convert it "
            "with astype, or pass list(X) if its elements are images or paths."
        )

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        batch = self.batch(single=accumulator.takes_one_image)
        if mask is not None:
            accumulator.check(batch)
            batch = masks.applied(masks.checked(mask, batch), batch)
        accumulator.add(batch)

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        batch = self.batch()
        terms = None if next_terms is None else next_terms(batch.length("N"))
        if self.is_lazy or (out is not None and is_read_in_tiles(out)):
            return self._apply_in_parts(plan, batch, out, terms)
        is_as_given = batch.values is self.X or batch.colour is not None
        return plan.prepare(batch, out, terms, repeatable=is_as_given and not self.is_entry)()

    def _apply_in_parts(
        self, plan: Plan, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Any:
        return apply_in_tiles(plan, batch, out, terms)

    def peek(self) -> Iterator[Batch | None]:
        yield self.batch(single=False)

    def count(self) -> int | None:
        return self.batch().length("N")


class LazyArraySource(ArraySource):
    """An array that is not in memory, and stays as it is until a part is read."""

    is_lazy = True

    def _converted(self) -> tuple[Array, np.ndarray | None]:
        return self.X, None

    def load(self, plan: Plan | None = None) -> ArraySource:
        return self._holding(np.asanyarray(self.X))

    def _holding(self, values: np.ndarray) -> ArraySource:
        """Return a source of the same images, once they are in memory."""
        source = ArraySource(values, self.layout, self.name, self.is_entry)
        source.scales = self.scales
        return source


def _checked_table(table: object) -> np.ndarray:
    return check_array(table, ensure_all_finite=False, ensure_min_samples=0, input_name="X")


class StoreSource(LazyArraySource):
    @staticmethod
    def accepts(X: object) -> bool:
        return is_read_in_tiles(X)

    def _converted(self) -> tuple[Array, np.ndarray | None]:
        return ArraySource._converted(self) if isinstance(self.X, np.ndarray) else (self.X, None)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        batch = self.batch(single=accumulator.takes_one_image)
        accumulator.check(batch)
        mask = None if mask is None else masks.checked(mask, batch)
        tiles = regions(batch, whole_images=accumulator.needs_whole_images)
        for rows, group in itertools.groupby(tiles, lambda region: region.get("N", slice(0, 1))):
            accumulator.add_tiles(_read(batch, mask, group), rows.stop - rows.start)


def _read(batch: Batch, mask: object, regions: Iterator[dict[str, slice]]) -> Iterator[Batch]:
    for region in regions:
        yield masks.applied(masks.part_of(mask, region, batch.axes), batch.tile(region))
        release_pages(batch.values)
        release_pages(mask)


def is_read_in_tiles(array: Array) -> bool:
    """Whether touching all of an array at once would bring all of it into memory."""
    if isinstance(array, np.ndarray):
        return array.nbytes > TILE_BYTES and _shared_mapping(array) is not None
    return arrays.is_store(array)


def apply_in_tiles(plan: Plan, batch: Batch, out: Any, terms: PerImageTerms | None) -> Array:
    """For a store, or into one."""
    batch = batch.in_colour() if plan.formula.n_channels == 3 else batch
    x = batch.values
    must_stay_whole = out is not None  # a new array is simply dropped after an error
    if out is not None:
        outputs.check_out_kind(out)
    elif not plan.copy and isinstance(x, np.ndarray) and outputs.is_writable(x):
        return plan(batch, None, terms)
    result = plan.describe(batch, out)
    if out is None:
        out = np.empty(result.shape, arrays.numpy_type(result.dtype))
    outputs.check_out_memory(out, batch.values)
    if not plan.inverse:  # a tile for a store is computed apart from it, but in its type
        plan = plan.with_options(dtype=result.dtype)
    all_regions = list(
        regions(
            batch,
            whole_images=plan.formula.needs_whole_images or terms is not None,
            itemsize=out.dtype.itemsize,
            chunks=chunks_by_letter(out, result.axes, writing=True),
        )
    )
    if must_stay_whole:
        _check_domain_of_tiles(plan, batch, all_regions, result.dtype)
    for number, region in enumerate(all_regions):
        tile = batch.tile(region)
        if number == 0 and not plan.shows_range(tile):
            _check_other_tiles(plan, batch, all_regions[1:], terms)
        plan.write_into(tile, out, index_of(region, result.axes), _terms_of(terms, region))
        release_pages(x)
        release_pages(out)
        # No values are judged once writing has begun, since a refusal would leave half a result.
        if plan.formula.options.on_mismatch != "ignore":
            plan = plan.with_options(on_mismatch="ignore")
    return out


def _terms_of(terms: PerImageTerms | None, region: dict[str, slice]) -> PerImageTerms | None:
    return None if terms is None else terms.select(region.get("N", slice(None)))


def _check_other_tiles(
    plan: Plan, batch: Batch, others: list[dict[str, slice]], terms: PerImageTerms | None
) -> None:
    """Check tiles from all over a store whose first tile is dark or blank, as a border often is."""
    chosen = others[:: math.ceil(len(others) / _MAX_CHECKED_TILES) or 1]
    for region in chosen:
        shows_range = plan.shows_range(batch.tile(region))
        release_pages(batch.values)
        if shows_range:
            chosen = [region]
            break
    for region in chosen:
        plan.check_values(batch.tile(region), _terms_of(terms, region))
        release_pages(batch.values)


def _check_domain_of_tiles(
    plan: Plan, batch: Batch, all_regions: list[dict[str, slice]], target: str
) -> None:
    """Read every tile once before any is written, so that a refusal leaves ``out`` as it was."""
    check = plan.domain_check(type_name(batch.values), target)
    if check is None:
        return
    for region in all_regions:
        check(plan.pixels_to_check(batch.tile(region)), batch.colour, batch.name)
        release_pages(batch.values)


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


def chunks_by_letter(array: object, axes: str, *, writing: bool = False) -> dict[str, int]:
    """What a store handles in one piece. zarr reads single chunks, but rewrites whole shards."""
    chunks = (writing and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    return dict(zip(axes, chunks, strict=True)) if chunks else {}


def release_pages(array: object) -> None:
    """Let go of a memory map's pages. The file and the system's cache keep their contents."""
    mapping = _shared_mapping(array) if isinstance(array, np.ndarray) else None
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _shared_mapping(array: object) -> mmap.mmap | None:
    whole = arrays.memory_map_under(array)
    # Changes to a copy-on-write map exist only in its pages.
    shared = whole is not None and whole.mode != "c"
    return whole.base if shared and isinstance(whole.base, mmap.mmap) else None


class ForeignArraySource(Source):
    """An array of another library, such as JAX or CuPy, which shares its memory through DLPack."""

    @staticmethod
    def accepts(X: object) -> bool:
        is_foreign = hasattr(X, "__dlpack__") and not isinstance(X, np.ndarray)
        return is_foreign and (
            hasattr(_library_of(X), "from_dlpack") or not hasattr(X, "__array__")
        )

    def _shared(self) -> ArraySource:
        is_on_cpu = self.X.__dlpack_device__()[0] == _DLPACK_CPU
        if is_on_cpu and "bfloat16" not in str(getattr(self.X, "dtype", "")):
            values: Array = np.from_dlpack(self.X)
        else:
            import torch

            values = torch.from_dlpack(self.X)
        return ArraySource(values, self.layout, self.name, self.is_entry)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        self._shared().measure(accumulator, mask)

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        plan = plan if plan.copy else replace(plan, copy=True)  # its memory may be immutable
        result = self._shared().apply(plan, out, next_terms)
        return (
            getattr(_library_of(self.X), "from_dlpack", unchanged)(result) if out is None else out
        )

    def images(self, plan: Plan | None = None) -> Iterator[ArraySource | None]:
        yield self._shared()

    def peek(self) -> Iterator[Batch | None]:
        return self._shared().peek()

    def count(self) -> int | None:
        return self._shared().count()


def _library_of(X: object) -> Any:
    if hasattr(X, "__array_namespace__"):
        return X.__array_namespace__()
    return sys.modules.get(type(X).__module__.partition(".")[0])

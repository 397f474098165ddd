"""One array or tensor as a source: in memory, or in a store that is read a tile at a time.

A *store* is an h5py dataset, a zarr array or a large memory map.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_array

from imgnorm._backends.host import as_plain_tensor
from imgnorm._core.arrays import REAL_TYPES, Array, is_tensor, type_name
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import axes_of
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks, tiles
from imgnorm._sources.base import NextTerms, Source, take_terms
from imgnorm._sources.detect import is_column_of_files
from imgnorm._sources.tiled_transform import apply_in_tiles

# NumPy's kinds of type that can hold a path: objects, bytes and the two kinds of string.
_KINDS_OF_TEXT = "OSTU"


class ArraySource(Source):
    """An array or a tensor in memory, or anything else that NumPy can convert."""

    is_lazy = False
    scales: str | None = None  # the scale and offset that the array's holder declares

    @staticmethod
    def accepts(X: object) -> bool:
        if not isinstance(X, np.ndarray):
            return is_tensor(X)
        if X.dtype.kind in _KINDS_OF_TEXT and is_column_of_files(X):
            return False
        return not tiles.is_read_in_tiles(X)

    def batch(self, *, single: bool = True) -> Batch:
        """Check X, and return it as a batch.

        ``single`` says whether X may be one image without N. An entry of a list always may.
        """
        values = self.X
        missing = None
        if type(values) is not np.ndarray:
            values, missing = self._values_and_missing()
        if type_name(values) not in REAL_TYPES:
            values = self._as_table(values)
        may_be_table = not self.is_entry
        may_be_single = single or self.is_entry
        axes = axes_of(values.shape, self.layout, may_be_table, may_be_single, self.name)
        return Batch(values, axes, missing, name=self.name, scales=self.scales)

    def _values_and_missing(self) -> tuple[Array, np.ndarray | None]:
        """Convert X to an array or a tensor. Also return its mask, if it is a masked array."""
        X = self.X
        if is_tensor(X):
            if X.is_nested or X.layout is not sys.modules["torch"].strided:
                raise TypeError(
                    f"{self.name} is a sparse or nested tensor; pass a dense one, or a list."
                )
            return X, None
        is_sparse_or_frame = hasattr(X, "toarray") or hasattr(X, "columns")
        if is_sparse_or_frame:
            return _check_table(X), None
        array = np.asanyarray(X)
        if isinstance(array, np.ma.MaskedArray):
            # One without a mask still counts as masked, so that no rule depends on the values.
            return np.asarray(array.data), np.broadcast_to(array.mask, array.shape)
        if array.ndim == 0:
            raise TypeError(f"{self.name} must be an image or a batch of them; got {X!r:.80}.")
        return np.asarray(array), None

    def _as_table(self, values: Array) -> np.ndarray:
        """Convert a table of objects to numbers, and refuse any other type that is not real.

        scikit-learn's checks expect the conversion, and its own error for complex numbers.
        """
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "Oc":
            return _check_table(values)
        raise ValueError(
            f"{self.name} must hold real numbers, but its type is {type_name(values)}. Convert it "
            "with astype, or pass list(X) if its elements are images or paths."
        )

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        batch = without_metadata(self.batch(single=accumulator.takes_one_image))
        if mask is not None:
            accumulator.check(batch)  # first, as a wrong layout would make the mask look wrong
            batch = masks.attach(masks.check(mask, batch), batch)
        accumulator.add(batch)

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        batch = self.batch()
        terms = take_terms(next_terms, batch.length("N"))
        if self.is_lazy or (out is not None and tiles.is_read_in_tiles(out)):
            return self._apply_in_parts(plan, batch, out, terms)
        # The plan may keep a shortcut for the next X like this one, unless X had to be converted.
        is_as_given = batch.values is self.X or batch.colour is not None
        write = plan.prepare(batch, out, terms, repeatable=is_as_given and not self.is_entry)
        return write()

    def _apply_in_parts(
        self, plan: Plan, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Any:
        """Transform without bringing all of X, or all of ``out``, into memory."""
        return apply_in_tiles(plan, batch, out, terms)

    def peek(self) -> Iterator[Batch | None]:
        yield self.batch(single=False)

    def count(self) -> int | None:
        return self.batch().length("N")


def without_metadata(batch: Batch) -> Batch:
    """Return a batch whose tensor is an ordinary one, to be measured.

    A subclass such as MONAI's follows each index with its metadata, and fails on those that
    measuring uses.
    """
    if isinstance(batch.values, np.ndarray):
        return batch
    return batch._replace(values=as_plain_tensor(batch.values))


def _check_table(table: object) -> np.ndarray:
    """Convert a table to numbers as scikit-learn does, with its errors. NaN is allowed."""
    return check_array(table, ensure_all_finite=False, ensure_min_samples=0, input_name="X")


class LazyArraySource(ArraySource):
    """An array that is not in memory, and stays as it is until a part is read."""

    is_lazy = True

    def _values_and_missing(self) -> tuple[Array, np.ndarray | None]:
        """Return X unconverted, since converting would read it all."""
        return self.X, None

    def load(self, plan: Plan | None = None) -> ArraySource:
        return self._in_memory(np.asanyarray(self.X))

    def _in_memory(self, values: np.ndarray) -> ArraySource:
        """Return a source of the same images, given their values."""
        source = ArraySource(values, self.layout, self.name, self.is_entry)
        source.scales = self.scales
        return source


class StoreSource(LazyArraySource):
    """An h5py dataset, a zarr array or a large memory map."""

    @staticmethod
    def accepts(X: object) -> bool:
        return tiles.is_read_in_tiles(X)

    def _values_and_missing(self) -> tuple[Array, np.ndarray | None]:
        """Convert a memory map, which reads nothing and may be masked, but no other store."""
        if isinstance(self.X, np.ndarray):
            return ArraySource._values_and_missing(self)
        return self.X, None

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        batch = self.batch(single=accumulator.takes_one_image)
        accumulator.check(batch)
        if mask is not None:
            mask = masks.check(mask, batch)
        regions = tiles.regions(batch, whole_images=accumulator.needs_whole_images)
        for images, regions_of_images in itertools.groupby(regions, _images_in):
            n_images = images.stop - images.start
            accumulator.add_tiles(_read_tiles(batch, mask, regions_of_images), n_images)


def _images_in(region: tiles.Region) -> slice:
    """Return the images that a region covers. An array without N is one image."""
    return region.get("N", slice(0, 1))


def _read_tiles(batch: Batch, mask: object, regions: Iterator[tiles.Region]) -> Iterator[Batch]:
    """Read each region with its part of the mask, and free its memory before the next."""
    for region in regions:
        mask_tile = masks.crop(mask, region, batch.axes)
        yield masks.attach(mask_tile, batch.tile(region))
        tiles.release_pages(batch.values)
        tiles.release_pages(mask)

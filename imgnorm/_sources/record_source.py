"""One record as a source: its images, and perhaps its mask, are among its entries."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance, is_tensor
from imgnorm._core.dlpack import convert_if_foreign
from imgnorm._core.messages import report
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._io.masks import MaskFiles
from imgnorm._io.storage import is_file
from imgnorm._sources import masks, records
from imgnorm._sources.base import NextTerms, Source
from imgnorm._sources.composite import CompositeSource, measure_each
from imgnorm._sources.detect import is_dask_array, is_numbers, is_path, is_pil, is_xarray
from imgnorm._sources.files import FileSource, may_be_files

# JPEG's ringing leaves small values around a mask's edges, so it is cut at half brightness.
_JPEG_MASK_THRESHOLD = 127


class RecordSource(CompositeSource):
    """An item of a list or a stream; or X itself, as a mapping, an ``.npz`` or a data frame."""

    @staticmethod
    def accepts(X: object) -> bool:
        is_npz = is_path(X) and str(X).lower().endswith(".npz")
        is_mapping = records.is_record(X) and not isinstance(X, list | tuple)
        return is_npz or is_mapping or _is_frame(X)

    def __post_init__(self) -> None:
        if is_path(self.X):
            self.X = np.load(self.X)

    def entries(self) -> Iterator[Source | None]:
        if self.key is None:
            images = records.images_in(self.X, self.layout, self.name)
            yield open_images(self, self.align(images), self.name)
        elif isinstance(self.key, tuple):
            yield from map(self._open_key, self.key)
        else:
            yield self._open_key(self.key)

    def _open_key(self, key: str | int) -> Source | None:
        """Open the images under a key: one sample's in an item, and otherwise a whole dataset."""
        value = self.align(self._value_of(key))
        name = f"{self.name}[{key!r}]"
        if not self.is_entry:
            return self.open_part(value, self.layout, name)
        return open_images(self, records.all_images_in(value, self.layout, name), name)

    def _value_of(self, key: object) -> Any:
        """Return what the record has under a key. A data frame's column becomes a list."""
        value = records.entry_of(self.X, key, self.name)
        return list(value) if _is_frame(self.X) else value

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        """Measure the images under every key, all with the same mask."""
        if not accumulator.takes_one_image:  # per-image statistics pool nothing
            report(accumulator.options.on_mismatch, self._find_pooled_variables())
        if self._has_mask_under(mask):
            mask = _labels_as_mask(self._value_of(mask))
        measure_each(((entry, mask) for entry in self.entries()), accumulator)

    def _has_mask_under(self, mask: object) -> bool:
        """Tell whether ``mask`` is meant as a key of this record, rather than a path or pixels."""
        if not names_an_entry(mask):
            return False
        keys = getattr(self.X, "columns", self.X)
        return self.is_entry or mask in keys or not may_be_files(mask)

    def _find_pooled_variables(self) -> str | None:
        """Detect several variables of an xarray Dataset, which are different quantities."""
        if not isinstance(self.key, tuple) or len(self.key) == 1:
            return None
        if not is_instance(self.X, "xarray", "Dataset"):
            return None
        names = list(self.key)
        return (
            f"The variables {names} of {self.name} would share one set of statistics. To give "
            f"each its own, drop key and make them channels, with X[{names}].to_dataarray() and a "
            "layout that starts with C."
        )

    def load(self, plan: Plan | None = None) -> Any:
        loaded = super().load(plan)
        if isinstance(self.key, tuple):
            return dict(zip(self.key, loaded, strict=True))
        return loaded[0]

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        if isinstance(self.key, tuple):
            return super().apply(plan, out, next_terms)
        (entry,) = self.entries()
        if entry is None:
            return None
        return entry.apply(plan, out, next_terms)


def open_images(holder: Source, images: object, name: str) -> Source | None:
    """Open the images that were found in an item or a record of ``holder``."""
    layout = holder.layout
    if images is None:
        return None
    if isinstance(images, list) and not is_numbers(images):
        return CompositeSource([open_images(holder, each, name) for each in images], layout, name)
    if is_path(images):
        return FileSource(images, layout, str(images))
    if is_file(images):  # an encoded image, which has no name of its own
        return FileSource(images, layout, name)
    return holder.open_part(images, layout, name, is_entry=True)


def names_an_entry(mask: object) -> bool:
    """Tell whether ``mask`` could be a key or an index of a record."""
    return isinstance(mask, str | int) and not isinstance(mask, bool)


def _is_frame(X: object) -> bool:
    """Tell whether X is a data frame, of pandas or of another library."""
    return hasattr(X, "columns")


def _labels_as_mask(labels: Any) -> object:
    """Turn a record's label map, or a list of them, into a mask that is True where it is not 0."""
    if labels is None:
        return None
    if isinstance(labels, list | tuple) and not is_numbers(labels):
        return [_labels_as_mask(each) for each in labels]
    if is_pil(labels):
        return _picture_as_mask(labels)
    if is_file(labels):
        files = MaskFiles([labels])
        if len(files) != 1:
            raise ValueError(f"A record's mask must be one file, but it names {files!r}.")
        return next(masks.read(files))

    labels = convert_if_foreign(labels)
    if np.ma.isMaskedArray(labels):
        labels = labels.filled(0)
    if not (is_tensor(labels) or is_dask_array(labels) or is_xarray(labels)):
        labels = np.asarray(labels)
    is_not_nan = labels == labels
    return (labels != 0) & is_not_nan


def _picture_as_mask(picture: Any) -> np.ndarray:
    """Return where a PIL image is not black, whatever its alpha. A palette gives its indices."""
    is_colour = [band != "A" for band in picture.getbands()]
    colours = np.atleast_3d(picture)[..., is_colour]
    threshold = _JPEG_MASK_THRESHOLD if picture.format == "JPEG" else 0
    return np.asarray((colours > threshold).any(-1))

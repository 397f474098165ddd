"""A record whose images, or whose mask, the user has named."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm import _sources
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.plan import Plan
from imgnorm._formats.images.mask_files import read_mask
from imgnorm._sources import kinds, records
from imgnorm._sources.files import may_be_files
from imgnorm._sources.several import Several
from imgnorm._sources.source import Draw, Source


class RecordSource(Several):
    """An item of a list or a stream; or X itself, as a mapping, an ``.npz`` or a data frame."""

    @staticmethod
    def accepts(X: Any) -> bool:
        is_npz = kinds.is_path(X) and str(X).lower().endswith(".npz")
        is_mapping = records.is_record(X) and not isinstance(X, list | tuple)
        return is_npz or is_mapping or hasattr(X, "columns")

    def __init__(self, X: Any, layout: str, name: str = "X", is_entry: bool = False) -> None:
        super().__init__(np.load(X) if kinds.is_path(X) else X, layout, name, is_entry)

    def entries(self) -> Iterator[Source | None]:
        if self.key is None:
            yield self.open_entry(records.images_in(self.X, self.layout, self.name), self.name)
            return
        for key in self.key if isinstance(self.key, tuple) else (self.key,):
            value, name = self._entry(key), f"{self.name}[{key!r}]"
            if self.is_entry:
                yield self.open_entry(records.read_whole(value, self.layout, name), name)
            else:
                yield _sources.open_source(value, self.layout, name)

    def _entry(self, key: Any) -> Any:
        value = records.entry_of(self.X, key, self.name)
        return list(value) if hasattr(self.X, "columns") else value

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        """Every key's images have the same mask."""
        keys = getattr(self.X, "columns", self.X)
        if names_an_entry(mask) and (self.is_entry or mask in keys or not may_be_files(mask)):
            mask = _nonzero(self._entry(mask))
        for entry in self.entries():
            if entry is None:
                accumulator.skip()
            else:
                entry.measure(accumulator, mask)

    def load(self, n_threads: int | None = None) -> Any:
        loaded = super().load(n_threads)
        return (
            dict(zip(self.key, loaded, strict=True)) if isinstance(self.key, tuple) else loaded[0]
        )

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Any:
        if isinstance(self.key, tuple):
            return super().apply(plan, out, draw)
        (entry,) = self.entries()
        return entry and entry.apply(plan, out, draw)


def names_an_entry(mask: Any) -> bool:
    return isinstance(mask, str | int) and not isinstance(mask, bool)


def _nonzero(labels: Any) -> Array | list[Any] | None:
    if isinstance(labels, list | tuple) and not kinds.is_numbers(labels):
        return [_nonzero(each) for each in labels]
    if kinds.is_pil(labels):  # a palette gives its indices
        colours = np.atleast_3d(labels)[..., [band != "A" for band in labels.getbands()]]
        return (colours > (127 if labels.format == "JPEG" else 0)).any(-1)
    if kinds.is_file(labels):
        return read_mask(labels)
    if labels is None:
        return None
    if np.ma.isMaskedArray(labels):
        labels = labels.filled(0)
    if not (is_tensor(labels) or kinds.is_dask_array(labels) or kinds.is_xarray(labels)):
        labels = np.asarray(labels)
    return (labels != 0) & (labels == labels)  # NaN selects nothing

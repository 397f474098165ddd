"""Lists and streams, whose items are images, batches, or records that hold those."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from imgnorm import _sources
from imgnorm._core.arrays import Array
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._formats.images import ImageFiles
from imgnorm._sources import kinds, records
from imgnorm._sources.array import ArraySource
from imgnorm._sources.files import FileSource
from imgnorm._sources.several import Several
from imgnorm._sources.source import Draw, Source


class ListSource(Several):
    """A list or tuple that is not one array of numbers."""

    @staticmethod
    def accepts(X: Any) -> bool:
        return isinstance(X, list | tuple) and not records.is_array_of_numbers(X)

    def entries(self) -> Iterator[Source | None]:
        if isinstance(self.X, list | tuple):
            records.refuse_labels(self.X, self.name)
        for name, item in self._items():
            yield self._open(records.images_in(item, self.layout, name), name)

    def _items(self) -> Iterator[tuple[str, Any]]:
        X = self.X
        # A map-style Dataset need not raise IndexError at its end.
        items = X if isinstance(X, Iterable) else (X[i] for i in range(len(X)))
        return ((f"{self.name}[{number}]", item) for number, item in enumerate(items))

    def _open(self, images: Any, name: str) -> Source | None:
        if images is None:
            return None
        if isinstance(images, list) and not kinds.is_numbers(images):
            return Several([self._open(element, name) for element in images], self.layout, name)
        if kinds.is_path(images):
            return FileSource(images, self.layout, str(images))
        return _sources.open_source(images, self.layout, name, is_entry=True)

    def _one_image_each(self) -> Several:
        """Where an item has to be one image, a list of like arrays is that image's planes."""
        entries = [
            ArraySource(item, self.layout, name, True)
            if _are_planes(item)
            else self._open(records.images_in(item, self.layout, name), name)
            for name, item in self._items()
        ]
        return Several(entries, self.layout, self.name)

    def images(self) -> Iterator[ArraySource | None]:
        return self._one_image_each().images()

    def stacked(self) -> Array:
        return self._one_image_each().stacked()

    def count(self) -> int | None:
        has_batches = any(getattr(item, "ndim", 0) == len(self.layout) for item in self.X)
        return None if has_batches else len(self.X)


class StreamSource(ListSource):
    """A DataLoader, Dataset, generator or the like, which is read once or is too long to hold."""

    @staticmethod
    def accepts(X: Any) -> bool:
        if isinstance(X, np.ndarray | list | tuple | Mapping | bytes | ImageFiles):
            return False
        indexable = hasattr(X, "__getitem__") and hasattr(X, "__len__")
        is_whole = kinds.is_path(X) or kinds.is_array_like(X)
        return (isinstance(X, Iterable) or indexable) and not is_whole

    @staticmethod
    def cannot_be_held(X: Any) -> TypeError:
        return TypeError(
            f"A {type(X).__name__} can be fitted but not transformed, because the result would "
            "have to be held whole. Use map(normalizer.transform, batches), or put "
            "normalizer.to_torch() in your model or dataset."
        )

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Any:
        raise self.cannot_be_held(self.X)

    def stacked(self) -> Array:
        raise self.cannot_be_held(self.X)

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int | None:
        try:
            return len(getattr(self.X, "sampler", self.X))
        except TypeError:
            return None


def _are_planes(item: Any) -> bool:
    if not isinstance(item, list | tuple) or not all(
        kinds.is_array_like(each) or isinstance(each, list | tuple) for each in item
    ):
        return False
    try:
        return len(set(map(np.shape, item))) == 1
    except ValueError:  # a ragged list has no shape
        return False

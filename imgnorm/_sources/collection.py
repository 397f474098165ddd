"""Lists and streams, whose items are images, batches, or records that hold those."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np

from imgnorm import _sources
from imgnorm._core.arrays import Array
from imgnorm._core.warnings import DataWarning, warn
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._formats.images import ImageFiles
from imgnorm._sources import kinds, records
from imgnorm._sources.array import ArraySource
from imgnorm._sources.files import may_be_files, measure_paths
from imgnorm._sources.record import RecordSource, names_an_entry
from imgnorm._sources.several import Several
from imgnorm._sources.source import Draw, Source

Item = tuple[str, Any]  # with its name


class ListSource(Several):
    """A list or tuple that is not one array of numbers."""

    @staticmethod
    def accepts(X: Any) -> bool:
        return isinstance(X, list | tuple) and not records.is_array_of_numbers(X)

    def entries(self) -> Iterator[Source | None]:
        return self._open_each(self._items())

    def _open_each(
        self, items: Iterable[Item], as_records: bool = False
    ) -> Iterator[Source | None]:
        if isinstance(self.X, list | tuple):
            records.refuse_labels(self.X, self.name)
        for name, item in items:
            yield self._open(item, name, as_records)

    def _items(self) -> Iterator[Item]:
        return ((f"{self.name}[{number}]", item) for number, item in enumerate(self.X))

    def _open(self, item: Any, name: str, as_record: bool = False) -> Source | None:
        if type(item) is np.ndarray and item.ndim and not as_record:  # the commonest, so first
            return _sources.open_source(item, self.layout, name, is_entry=True)
        if (as_record or self.key is not None) and records.is_record(item):
            record = RecordSource(item, self.layout, name, True)
            record.key = self.key
            return record
        if as_record and item is not None:
            raise TypeError(
                f"mask names an entry of each record, but {name} is {records.describe(item)}. "
                "Pass the masks themselves, as a list."
            )
        return self.open_entry(records.images_in(item, self.layout, name), name)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        items = self._items()
        if may_be_files(mask):
            paths, items = self._look_for_paths(items, mask)
            if any(paths):
                measure_paths(paths, mask, self.layout, accumulator)
                return
        if not names_an_entry(mask):
            Several(self._open_each(items), self.layout, self.name).measure(accumulator, mask)
            return
        for record in self._open_each(items, as_records=True):
            if record is None:
                accumulator.skip()
            else:
                record.measure(accumulator, mask)

    def _look_for_paths(self, items: Iterator[Item], mask: Any) -> tuple[list[Any], Iterator[Item]]:
        """All the images' paths, or none if an item has pixels or that key; and the items again."""
        paths: list[Any] = []
        seen: list[Item] = []
        for name, item in items:
            seen.append((name, item))
            has_key = isinstance(mask, str) and records.holds_anywhere(item, mask)
            own = None if has_key else Several([self._open(item, name)], self.layout).paths()
            if own is None:
                return [], itertools.chain(seen, items)
            paths += own
        return paths, iter(seen)

    def _one_image_each(self) -> Several:
        """Where an item has to be one image, a list of like arrays is that image's planes."""
        entries = [
            ArraySource(item, self.layout, name, True)
            if self.key is None and _are_planes(item)
            else self._open(item, name)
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
        is_whole = kinds.is_file(X) or kinds.is_array_like(X)
        return (isinstance(X, Iterable) or indexable) and not is_whole

    @staticmethod
    def cannot_be_held(X: Any) -> TypeError:
        return TypeError(
            f"A {type(X).__name__} can be fitted but not transformed, because the result would "
            "have to be held whole. Use map(normalizer.transform, batches), or put "
            "normalizer.to_torch() in your model or dataset."
        )

    def _items(self) -> Iterator[Item]:
        items = _one_epoch(self.X)
        return ((f"{self.name}[{number}]", item) for number, item in enumerate(items))

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Any:
        raise self.cannot_be_held(self.X)

    def stacked(self) -> Array:
        raise self.cannot_be_held(self.X)

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int | None:
        return _length_of(getattr(self.X, "sampler", self.X))


def _one_epoch(X: Any) -> Iterator[Any]:
    """A loader that has a length and is its own iterator may go round for ever, as Keras's do."""
    if not isinstance(X, Iterable):  # a map-style Dataset need not raise IndexError at its end
        yield from (X[i] for i in range(len(X)))
        return
    # The length of torch's own may be an estimate, and tqdm's is whatever it was told.
    libraries = {cls.__module__.partition(".")[0] for cls in type(X).__mro__}
    length = None if libraries & {"torch", "tqdm"} else _length_of(X) or None
    items = iter(X)
    yield from itertools.islice(items, length)
    is_keras = any("keras" in name for name in libraries) or (
        items is X and hasattr(X, "__getitem__")
    )
    if length is None or is_keras:
        return
    for item in itertools.islice(items, 1):
        beyond = f"This {type(X).__name__} goes on beyond its length of {length}"
        if items is X:
            cure = "If it does end, pass (item for item in X) to read all of it."
            warn(f"{beyond}, so only one epoch was read. {cure}", DataWarning)
            return
        cure = "If it has none, pass itertools.islice(X, len(X)); otherwise, iter(X)."
        warn(f"{beyond}, and is being read to its end. {cure}", DataWarning)
        yield item
    yield from items


def _length_of(X: Any) -> int | None:
    try:
        return len(X)
    except (TypeError, RuntimeError):  # as loaders of unknown length raise
        return None


def _are_planes(item: Any) -> bool:
    parts = (list, tuple, Number, type(None))
    if not isinstance(item, list | tuple | range) or not all(
        kinds.is_array_like(each) or isinstance(each, parts) for each in item
    ):
        return False
    try:
        return len(set(map(np.shape, item))) == 1
    except ValueError:  # a ragged list has no shape
        return False

"""Lists and streams as sources: their items are opened one at a time."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_instance
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._io import ImageFiles
from imgnorm._io.storage import is_file
from imgnorm._sources import masks, records
from imgnorm._sources.base import NextTerms, Paths, Source
from imgnorm._sources.composite import CompositeSource, measure_each
from imgnorm._sources.detect import is_array_like
from imgnorm._sources.files import may_be_files, with_mask_files
from imgnorm._sources.record_source import RecordSource, names_an_entry, open_images

# A length may count files where the items are patches, so a loader may run well past it.
# One that runs this many times past it is taken to be endless.
_MAX_EPOCHS = 100

NamedItem = tuple[str, object]


class ListSource(CompositeSource):
    """A list or tuple that is not one array of numbers."""

    @staticmethod
    def accepts(X: object) -> bool:
        return isinstance(X, list | tuple) and not records.is_array_of_numbers(X)

    def entries(self) -> Iterator[Source | None]:
        return (self._open_item(item, name) for name, item in self._named_items())

    def _named_items(self) -> Iterator[NamedItem]:
        """Yield each item after the name that messages give it, such as ``X[3]``."""
        if isinstance(self.X, list | tuple):
            records.refuse_labels(self.X, self.name)
        for number, item in enumerate(items_of(self.X)):
            yield f"{self.name}[{number}]", item

    def _open_item(self, item: object, name: str) -> Source | None:
        """Return a source of the images in one item, or None if the item is absent."""
        if type(item) is np.ndarray and item.ndim:  # the commonest, so first
            return self.open_part(item, self.layout, name, is_entry=True)
        if self.key is not None and records.is_record(item):
            return self._record_source(item, name)
        images = records.images_in(item, self.layout, name)
        if images is not item:  # the items themselves were aligned with the list
            images = self.align(images)
        return open_images(self, images, name)

    def _open_record(self, item: object, name: str) -> Source | None:
        """Open an item that has to be a record, because the mask names an entry of it."""
        if item is None:
            return None
        if not records.is_record(item):
            raise TypeError(
                f"mask names an entry of each record, but {name} is {records.describe(item)}. "
                "Pass the masks themselves, as a list."
            )
        return self._record_source(item, name)

    def _record_source(self, record: object, name: str) -> RecordSource:
        """Return the source of an item that is a record, with this list's key."""
        return RecordSource(record, self.layout, name, True, self.key, self.align, self.open_part)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        items = self._named_items()
        if may_be_files(mask):
            paths, items = self._look_for_paths(items, mask)
            if any(paths):
                measure_each(with_mask_files(paths, mask, self.layout), accumulator)
                return
        if names_an_entry(mask):
            pairs = ((self._open_record(item, name), mask) for name, item in items)
            measure_each(pairs, accumulator)
        else:
            entries = (self._open_item(item, name) for name, item in items)
            measure_each(masks.pair_with(entries, mask, self.layout), accumulator)

    def _look_for_paths(
        self, items: Iterator[NamedItem], mask: object
    ) -> tuple[Paths, Iterator[NamedItem]]:
        """Collect the images' paths, so that mask files can be paired with them by name.

        There are none if an item holds pixels, or if ``mask`` turns out to be one of its keys.
        A stream can be read only once, so this also returns all the items again.
        """
        paths: Paths = []
        seen: list[NamedItem] = []
        for name, item in items:
            seen.append((name, item))
            if isinstance(mask, str) and records.has_key_anywhere(item, mask):
                return [], itertools.chain(seen, items)
            entry = self._open_item(item, name)
            entry_paths = [None] if entry is None else entry.paths()
            if entry_paths is None:
                return [], itertools.chain(seen, items)
            paths += entry_paths
        return paths, iter(seen)


class StreamSource(ListSource):
    """A DataLoader, Dataset, generator or the like, which is read once or is too long to hold."""

    @staticmethod
    def accepts(X: object) -> bool:
        if isinstance(X, np.ndarray | list | tuple | Mapping | bytes | ImageFiles):
            return False
        if is_file(X) or is_array_like(X):
            return False
        is_indexable = hasattr(X, "__getitem__") and hasattr(X, "__len__")
        return is_indexable or isinstance(X, Iterable)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        # An IterableDataset may yield batches, but the items of any other Dataset are samples.
        is_dataset = is_instance(self.X, "torch.utils.data", "Dataset")
        accumulator.items_are_samples = is_dataset and not isinstance(self.X, Iterable)
        super().measure(accumulator, mask)

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        raise _stream_error(self.X)

    def stacked(self) -> Array:
        raise _stream_error(self.X)

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int | None:
        # A DataLoader's own length counts batches, and its sampler's counts images.
        return _length_of(getattr(self.X, "sampler", self.X))


def refuse_stream(X: object) -> None:
    """Refuse a stream before it is read, in a call that would fit X and then transform it."""
    if StreamSource.accepts(X):
        raise _stream_error(X)


def _stream_error(X: object) -> TypeError:
    """Return the error for a stream that was given to be transformed."""
    return TypeError(
        f"A {type(X).__name__} can be fitted but not transformed, because the result would "
        "have to be held whole. Use map(normalizer.transform, batches), or put "
        "normalizer.to_torch() in your model or dataset."
    )


def items_of(X: Any) -> Iterator[Any]:
    """Yield all of a list or a stream, or one epoch of a Keras loader, which never ends."""
    if not isinstance(X, Iterable):  # a map-style Dataset need not raise IndexError at its end
        for index in range(len(X)):
            yield X[index]
        return

    libraries = {cls.__module__.partition(".")[0] for cls in type(X).__mro__}
    # The length of torch's loaders may be an estimate, and tqdm's is whatever it was told.
    length = None
    if not libraries & {"torch", "tqdm"}:
        length = _length_of(X)
    items = iter(X)
    if not length:
        yield from items
        return

    # Keras's loaders, and copies of them, are their own iterators and can also be indexed.
    is_keras = any("keras" in name for name in libraries)
    if is_keras or (items is X and hasattr(X, "__getitem__")):
        yield from itertools.islice(items, length)
        return

    for number, item in enumerate(items):
        if number == length * _MAX_EPOCHS:
            raise ValueError(
                f"This {type(X).__name__} has gone on for {_MAX_EPOCHS} times its length of "
                f"{length}. If it never ends, pass itertools.islice(X, len(X)). If it does end, "
                "pass (item for item in X)."
            )
        yield item


def _length_of(X: Any) -> int | None:
    """Return ``len(X)``, or None for a loader that does not know its length."""
    try:
        return len(X)
    except (TypeError, RuntimeError):
        return None

"""What lists, streams and records share: they have entries, which are sources in their turn."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from imgnorm._core.arrays import Array, is_tensor, namespace
from imgnorm._core.layout import canonical_axes
from imgnorm._core.messages import ForPython, Message, report
from imgnorm._core.options import Options
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource
from imgnorm._sources.base import NextTerms, Paths, Source, take_terms
from imgnorm._sources.detect import is_pil


class CompositeSource(Source):
    """X is a list of sources, unless a subclass says how else to get them."""

    def entries(self) -> Iterable[Source | None]:
        """Return the entries. None is an absent image, which still has a weight and a label."""
        return self.X

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        measure_each(masks.pair_with(self.entries(), mask, self.layout), accumulator)

    def load(self, plan: Plan | None = None) -> list[Any]:
        return [None if entry is None else entry.load(plan) for entry in self.entries()]

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        """Check every entry before any is written, so that an error leaves them all intact."""
        refuse_out(out)
        loaded = self.load(plan)
        batches = {leaf: leaf.batch() for leaf in _leaves(loaded) if isinstance(leaf, ArraySource)}
        if plan.formula.per_image is not None and next_terms is None:
            check_volumes(_names_of_flat_files(batches), plan.formula.options)
        plan.check_same_scales(batches.values())
        plan.preview(batches.values())
        has_colour = any(batch.colour == "RGB" for batch in batches.values())
        # An array that is listed twice would be normalised twice in place.
        copy = plan.copy or outputs.any_overlap([batch.values for batch in batches.values()])

        def prepare(entry: Any) -> Callable[[], Any]:
            """Check an entry, and return the function that gives its result."""
            if entry is None:
                take_terms(next_terms, 1)  # so that the terms line up with the list
                return lambda: None
            if entry not in batches:  # it is never written in place, so it can be done now
                result = entry.apply(plan, None, next_terms)
                return lambda: result
            batch = batches[entry]
            if has_colour:
                batch = batch.in_colour()
            terms = take_terms(next_terms, batch.length("N"))
            return plan.prepare(batch, None, terms, copy=copy)

        writers = _map_leaves(prepare, loaded)
        return _map_leaves(lambda write: write(), writers)

    def images(self, plan: Plan | None = None) -> Iterator[ArraySource | None]:
        for entry in self.entries():
            if entry is None:
                yield None
            else:
                yield from entry.images(plan)

    def stacked(self) -> Array:
        return _stack([None if entry is None else entry.stacked() for entry in self.entries()])

    def paths(self) -> Paths | None:
        paths: Paths = []
        for entry in self.entries():
            entry_paths = [None] if entry is None else entry.paths()
            if entry_paths is None:
                return None
            paths += entry_paths
        return paths

    def count(self) -> int | None:
        total = 0
        for entry in self.entries():
            if entry is None:
                total += 1
            else:
                total += entry.count() or 0
        return total

    def peek(self) -> Iterator[Batch | None]:
        for entry in self.entries():
            if entry is not None:
                yield from entry.peek()


def measure_each(pairs: Iterable[tuple[Source | None, object]], accumulator: Accumulator) -> None:
    """Measure each entry with its mask."""
    for entry, mask in pairs:
        if entry is None:
            accumulator.skip()
        else:
            entry.measure(accumulator, mask)


def refuse_out(out: object) -> None:
    """Refuse ``out`` for an X whose result is not one array."""
    if out is not None:
        raise ValueError(
            "out takes one array, but X is a collection. Stack its images, or use "
            "pad_images(X, normalizer=...) to normalise them into one batch."
        )


def check_volumes(slices: list[str], options: Options) -> None:
    """Report slices that would each get statistics of their own, where the layout has volumes.

    ``slices`` are the names of the files that hold only one slice.
    """
    has_volumes = len(canonical_axes(options.layout)) > len("NCHW")
    if has_volumes and len(slices) > 1:
        grouped = "GroupedNormalizer(ZNormalizer(), by='folder')"
        message = Message(
            f"{slices[0]} and {slices[1]} are single slices, and each would be normalised alone, "
            f"not with its volume. For the statistics of each series, use {grouped}",
            ForPython(". For those of each slice, pass layout='NCHW'"),
            ".",
        )
        report(options.on_mismatch, message)


def _names_of_flat_files(batches: dict[ArraySource, Batch]) -> list[str]:
    """Return the names of the sources that were decoded from a file as ``(C, H, W)``."""
    names = []
    for source, batch in batches.items():
        is_from_file = batch.colour is not None and not is_pil(source.X)
        if is_from_file and source.X.ndim == 3:
            names.append(source.name)
    return names


def _stack(images: list[Any]) -> Array:
    """Join arrays, masked arrays or tensors of one shape along a new first axis."""
    if not images:
        return images
    shapes = {tuple(np.shape(image)) for image in images}
    if len(shapes) > 1:
        raise ValueError(
            f"X has images of shapes {sorted(shapes)[:4]}, but they must all have one shape. "
            "Use ImagePadder."
        )
    if is_tensor(images[0]):
        return namespace(images[0]).stack(images)
    if np.ma.isMaskedArray(images[0]):
        return np.ma.stack(images)
    return np.stack(images)


def _leaves(nested: Any) -> Iterator[Any]:
    """Yield what nested lists and dicts hold, in order."""
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list):
        for entry in nested:
            yield from _leaves(entry)
    else:
        yield nested


def _map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """Apply a function to what nested lists and dicts hold, in order, and keep their structure."""
    if isinstance(nested, list):
        return [_map_leaves(function, entry) for entry in nested]
    if isinstance(nested, dict):
        return {key: _map_leaves(function, entry) for key, entry in nested.items()}
    return function(nested)

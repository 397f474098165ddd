"""What lists, streams and folders share: they have entries, which are sources in their turn."""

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
from imgnorm._sources.base import NextTerms, Paths, Source
from imgnorm._sources.detect import is_pil


class CompositeSource(Source):
    """X is a list of sources, unless a subclass says how else to get them."""

    def entries(self) -> Iterable[Source | None]:
        """None is an absent image, which keeps its place beside the weights and the labels."""
        return self.X

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        measure_each(masks.paired(self.entries(), mask, self.layout), accumulator)

    def load(self, plan: Plan | None = None) -> list[Any]:
        return [entry and entry.load(plan) for entry in self.entries()]

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        """Every entry is checked before any is written, so that an error leaves them all intact."""
        refuse_out(out)
        loaded = self.load(plan)
        batches = {leaf: leaf.batch() for leaf in _leaves(loaded) if isinstance(leaf, ArraySource)}
        if plan.formula.per_image is not None and next_terms is None:
            files = [leaf for leaf, batch in batches.items() if batch.colour and not is_pil(leaf.X)]
            check_volumes([each.name for each in files if each.X.ndim == 3], plan.formula.options)
        plan.preview(batches.values())
        in_colour = any(batch.colour == "RGB" for batch in batches.values())
        # An array that is listed twice would be normalised twice in place.
        copy = plan.copy or outputs.any_overlap([batch.values for batch in batches.values()])

        def prepare(entry: Any) -> Callable[[], Any]:
            if isinstance(entry, list):
                jobs = [prepare(element) for element in entry]
                return lambda: [job() for job in jobs]
            if isinstance(entry, dict):
                job = prepare(list(entry.values()))
                return lambda: dict(zip(entry, job(), strict=True))
            if entry in batches:
                batch = batches[entry].in_colour() if in_colour else batches[entry]
                return plan.prepare(
                    batch, None, next_terms and next_terms(batch.length("N")), copy=copy
                )
            if entry is None and next_terms is not None:
                next_terms(1)  # so that the terms line up with the list
            result = entry and entry.apply(plan, None, next_terms)  # never in place
            return lambda: result

        return prepare(loaded)()

    def images(self, plan: Plan | None = None) -> Iterator[ArraySource | None]:
        for entry in self.entries():
            yield from [None] if entry is None else entry.images(plan)

    def stacked(self) -> Array:
        return stack([entry and entry.stacked() for entry in self.entries()])

    def paths(self) -> Paths | None:
        paths: Paths = []
        for entry in self.entries():
            if (own := [None] if entry is None else entry.paths()) is None:
                return None
            paths += own
        return paths

    def count(self) -> int | None:
        return sum(1 if entry is None else entry.count() or 0 for entry in self.entries())

    def peek(self) -> Iterator[Batch | None]:
        for entry in filter(None, self.entries()):
            yield from entry.peek()


def measure_each(pairs: Iterable[tuple[Source | None, object]], accumulator: Accumulator) -> None:
    """For entries with their masks."""
    for entry, mask in pairs:
        if entry is None:
            accumulator.skip()
        else:
            entry.measure(accumulator, mask)


def refuse_out(out: object) -> None:
    if out is not None:
        raise ValueError(
            "out takes one array, but X is a collection. Stack its images, or use "
            "pad_images(X, normalizer=...) to normalise them into one batch."
        )


def check_volumes(slices: list[str], options: Options) -> None:
    """For statistics of each image, given the files that hold only one slice."""
    if len(slices) > 1 and len(canonical_axes(options.layout)) > 4:
        grouped = "GroupedNormalizer(ZNormalizer(), by='folder')"
        message = Message(
            f"{slices[0]} and {slices[1]} are single slices, and each would be normalised alone, "
            f"not with its volume. For the statistics of each series, use {grouped}",
            ForPython(". For those of each slice, pass layout='NCHW'"),
            ".",
        )
        report(options.on_mismatch, message)


def stack(images: list[Any]) -> Array:
    if not images:
        return images
    shapes = {tuple(np.shape(image)) for image in images}
    if len(shapes) > 1:
        raise ValueError(
            f"X has images of shapes {sorted(shapes)[:4]}, but needs one. Use ImagePadder."
        )
    if is_tensor(images[0]):
        return namespace(images[0]).stack(images)
    return np.ma.stack(images) if np.ma.isMaskedArray(images[0]) else np.stack(images)


def _leaves(loaded: Any) -> Iterator[Source | None]:
    if isinstance(loaded, list | dict):
        for entry in loaded.values() if isinstance(loaded, dict) else loaded:
            yield from _leaves(entry)
    else:
        yield loaded

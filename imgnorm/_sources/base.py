"""The operations that every kind of X supports."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from imgnorm._core.arrays import Array
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import unchanged
from imgnorm._core.parameters import Key
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan

# Given a number of images, returns the terms of that many next images.
NextTerms = Callable[[int], PerImageTerms]
# Puts a DataArray's axes and channels in the fitted order, and returns anything else as it is.
Align = Callable[[Any], Any]
Paths = list[str | os.PathLike[str] | None]


def _cannot_open_parts(*args: Any, **kwargs: Any) -> "Source":
    """Fail, as a source that holds others must come from ``open_source``."""
    raise NotImplementedError


@dataclass(eq=False, repr=False)
class Source:
    """One X, opened but not yet read."""

    X: Any
    layout: str
    name: str = "X"  # stands for X in messages
    is_entry: bool = False  # whether X is an item of a list or a stream
    key: Key = None  # where the images of its records are
    align: Align = unchanged  # applied to the images that are found in its records
    # ``open_source``, for kinds that hold others. They cannot import it, since it imports them.
    open_part: Callable[..., "Source"] = _cannot_open_parts

    def __post_init__(self) -> None:
        """Open X, if this kind needs that."""

    @staticmethod
    def accepts(X: object) -> bool:
        """Tell whether X is of this kind."""
        raise NotImplementedError

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        """Give every image to the accumulator, once, in bounded memory."""
        raise NotImplementedError

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        """Transform the images, and return them as the same kind of thing as X."""
        raise NotImplementedError

    def load(self, plan: Plan | None = None) -> Any:
        """Read X for a plan. Return a source in memory, or a list of what the entries return."""
        return self

    def images(self, plan: Plan | None = None) -> Iterator[Any]:
        """Yield an ``ArraySource`` for each slot of a padded batch, or None for an absent image."""
        yield self.load(plan)

    def stacked(self) -> Array:
        """Return X as one array, with the axes that it has, for ``Flatten``."""
        return self.X

    def paths(self) -> Paths | None:
        """Return each image's path, with None for an absent one; or None if X holds pixels."""
        return None

    def peek(self) -> Iterator[Batch | None]:
        """Yield each batch, for its shape and type, or None for one that would have to be read."""
        yield None

    def count(self) -> int | None:
        """Return the number of images. For a stream it is a guess, or None."""
        return 1

    @contextmanager
    def progress_bar(self, accumulator: Accumulator) -> Iterator[None]:
        """Show a bar that advances as the accumulator takes in images."""
        from tqdm.auto import tqdm

        with tqdm(total=self.count(), unit="image", desc="Fitting") as bar:
            accumulator.on_progress = bar.update
            yield


def take_terms(next_terms: NextTerms | None, n_images: int) -> PerImageTerms | None:
    """Return the terms of the next ``n_images`` images, if the normaliser has any."""
    if next_terms is None:
        return None
    return next_terms(n_images)

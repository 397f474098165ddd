"""What every kind of X can do, and how the kinds are told apart without importing them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from imgnorm._core.arrays import Array
from imgnorm._core.formula import PerImageTerms
from imgnorm._core.layout import unchanged
from imgnorm._core.parameters import Key
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan

if TYPE_CHECKING:
    from imgnorm._sources.array import ArraySource

NextTerms = Callable[[int], PerImageTerms]  # for the next so many images
Paths = list[str | os.PathLike[str] | None]
Align = Callable[[Any], Any]  # gives DataArrays the fitted order of axes and channels


@dataclass(eq=False, repr=False)
class Source:
    """One X, opened but not yet read. ``name`` stands for it in messages."""

    X: Any
    layout: str
    name: str = "X"
    is_entry: bool = False  # of a list or a stream
    key: Key = None  # where the images of its records are
    align: Align = unchanged  # for the images that are found in them

    def __post_init__(self) -> None:
        """For a kind that has to open X."""

    @staticmethod
    def accepts(X: object) -> bool:
        raise NotImplementedError

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        """Give every image to the accumulator, once, in bounded memory."""
        raise NotImplementedError

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        """The transformed images, as the same kind of thing."""
        raise NotImplementedError

    def load(self, plan: Plan | None = None) -> Any:
        """A source that is in memory, or a list of what its entries load as, for that plan."""
        return self

    def images(self, plan: Plan | None = None) -> Iterator["ArraySource | None"]:
        """What takes a slot each in a padded batch, in memory. None is an absent image."""
        yield self.load(plan)

    def stacked(self) -> Array:
        """As one array, with the axes that it has, for ``Flatten``."""
        return self.X

    def paths(self) -> Paths | None:
        """The path of each image, or None for an absent one, if it holds nothing but paths."""
        return None

    def peek(self) -> Iterator[Batch | None]:
        """The form of each batch, or None for one that would have to be read."""
        yield None

    def count(self) -> int | None:
        """The number of images. For a stream it is a guess, or None."""
        return 1

    @contextmanager
    def progress_bar(self, accumulator: Accumulator) -> Iterator[None]:
        from tqdm.auto import tqdm

        with tqdm(total=self.count(), unit="image", desc="Fitting") as bar:
            accumulator.on_progress = bar.update
            yield

"""What every kind of X can do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from imgnorm._core.arrays import Array
from imgnorm._core.formula import PerImage
from imgnorm._core.parameters import Key
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan

if TYPE_CHECKING:
    from imgnorm._sources.array import ArraySource

Draw = Callable[[int], PerImage]  # jitter or own statistics, for the next so many images


class Source:
    """One X, opened but not yet read. ``name`` stands for it in messages."""

    key: Key = None  # where the images of its records are

    def __init__(self, X: Any, layout: str, name: str = "X", is_entry: bool = False) -> None:
        self.X, self.layout, self.name, self.is_entry = X, layout, name, is_entry

    @staticmethod
    def accepts(X: Any) -> bool:
        raise NotImplementedError

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        """Give every image to the accumulator, once, in bounded memory."""
        raise NotImplementedError

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Any:
        """The transformed images, as the same kind of thing."""
        raise NotImplementedError

    def load(self, n_threads: int | None = None) -> Any:
        """A source that is in memory, or a list of what its entries load as."""
        return self

    def images(self) -> Iterator["ArraySource | None"]:
        """What takes a slot each in a padded batch, in memory. None is an absent image."""
        yield self.load()

    def stacked(self) -> Array:
        """As one array, with the axes that it has, for ``Flatten``."""
        return self.X

    def paths(self) -> list[Any] | None:
        """The path of each image, or None for an absent one, if it holds nothing but paths."""
        return None

    def peek(self) -> Iterator[Batch | None]:
        """The form of each batch, or None for one that would have to be read."""
        yield None

    def count(self) -> int | None:
        """The number of images, or a guess at it, if that takes no reading."""
        return None

    @contextmanager
    def progress_bar(self, accumulator: Accumulator) -> Iterator[None]:
        from tqdm.auto import tqdm

        with tqdm(total=self.count(), unit="image", desc="Fitting") as bar:
            accumulator.on_progress = bar.update
            yield

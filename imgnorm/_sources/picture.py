"""One image that has been decoded: a PIL image, or the content of a file."""

from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._core.messages import Cure, Message
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._formats.images import Declared, pil_to_array, read_named
from imgnorm._sources import kinds
from imgnorm._sources.array import ArraySource
from imgnorm._sources.source import Source


def colour_of(shape: tuple[int, ...], is_physical: bool) -> str:
    if is_physical and len(shape) > 3:  # Its channels are modalities or times.
        return "bands"
    return {1: "L", 3: "RGB", 4: "RGBA"}.get(shape[0], "bands")


class PictureSource(ArraySource):
    """X is a PIL image, or a ``(C, H, W)`` or ``(C, D, H, W)`` array from a decoder."""

    accepts = staticmethod(kinds.is_pil)
    is_physical = False

    @classmethod
    def of_file(
        cls, image: np.ndarray, declared: Declared, layout: str, name: str
    ) -> "PictureSource":
        source = cls(image, layout, name)
        source.is_physical = declared.is_physical
        return source

    def batch(self, *, single: bool = True) -> Batch:
        """Arranged as the layout has one image."""
        layout, name = self.layout, self.name
        if isinstance(self.X, np.ndarray):
            values, missing = self._converted()
        else:
            values, missing = pil_to_array(self.X), None
        stored = self._stored_axes(values.ndim)
        if "C" not in layout and len(values) > 1:
            raise ValueError(
                f"{name} has {len(values)} channels, but layout={layout!r} has no C. "
                "Use a layout with C, or convert it to grey."
            )
        axes, colour = layout.replace("N", ""), colour_of(values.shape, self.is_physical)
        missing = None if missing is None else rearrange(missing, stored, axes)
        values = rearrange(values, stored, axes)
        return Batch(values, axes, missing, None, colour, name, self.is_physical)

    def _stored_axes(self, rank: int) -> str:
        """The layout's letters for the axes as they were decoded."""
        name, layout = self.name, self.layout
        if rank == 3:
            if "H" not in layout or "W" not in layout:
                raise ValueError(
                    f"{name} is a picture, which needs a layout with H and W; got {layout!r}."
                )
            return "CHW"
        pixel_axes = canonical_axes(layout)[2:]
        if len(pixel_axes) != rank - 1:
            cause = f"{name} is a volume of shape {self.X.shape}, but layout={layout!r} does not "
            cause += f"have its {rank - 1} pixel axes. To use it, "
            raise ValueError(Message(cause, Cure("layout", "NCDHW" if rank == 4 else None), "."))
        return "CZYX" if sorted(pixel_axes) == list("XYZ") else "C" + pixel_axes


class FileSource(Source):
    """A path or an encoded image among other entries, where it stands for one image."""

    def load(self, n_threads: int | None = None) -> PictureSource:
        image, declared, _ = read_named(self.X, self.name)
        return PictureSource.of_file(image, declared, self.layout, self.name)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        self.load().measure(accumulator, mask)

    def stacked(self) -> Array:
        return self.load().stacked()

    def paths(self) -> list[Any] | None:
        return [self.X] if kinds.is_path(self.X) else None

"""One image that has been decoded: a PIL image, or the content of a file."""

from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.layout import rearrange
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._formats.images import pil_to_array, read_named
from imgnorm._sources import kinds
from imgnorm._sources.array import ArraySource
from imgnorm._sources.source import Source


def colour_of(n_channels: int) -> str:
    return {1: "L", 3: "RGB", 4: "RGBA"}.get(n_channels, "bands")


class PictureSource(ArraySource):
    """X is a PIL image, or a ``(C, H, W)`` array from a decoder."""

    accepts = staticmethod(kinds.is_pil)

    def batch(self, *, single: bool = True) -> Batch:
        """Arranged as the layout has one image."""
        layout, name = self.layout, self.name
        if "H" not in layout or "W" not in layout:
            raise ValueError(
                f"{name} is a picture, which needs a layout with H and W; got {layout!r}."
            )
        if isinstance(self.X, np.ndarray):
            values, missing = self._converted()
        else:
            values, missing = pil_to_array(self.X), None
        if "C" not in layout and len(values) > 1:
            raise ValueError(
                f"{name} has {len(values)} channels, but layout={layout!r} has no C. "
                "Use a layout with C, or convert it to grey."
            )
        axes, colour = layout.replace("N", ""), colour_of(len(values))
        missing = None if missing is None else rearrange(missing, "CHW", axes)
        return Batch(rearrange(values, "CHW", axes), axes, missing, None, colour, name)


class FileSource(Source):
    """A path or an encoded image among other entries, where it stands for one image."""

    def load(self, n_threads: int | None = None) -> PictureSource:
        return PictureSource(read_named(self.X, self.name), self.layout, self.name)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        self.load().measure(accumulator, mask)

    def stacked(self) -> Array:
        return self.load().stacked()

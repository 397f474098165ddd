"""One picture: a PIL image, or a file that has been decoded."""

import numpy as np

from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._core.messages import Cure, Message
from imgnorm._engine.batch import Batch, scales_as_text
from imgnorm._engine.fit import Accumulator
from imgnorm._io import Declared, oriented_like, pil_to_array, shown
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource
from imgnorm._sources.detect import is_pil

_COLOURS = {1: "L", 3: "RGB", 4: "RGBA"}


def colour_of(shape: tuple[int, ...], is_physical: bool) -> str:
    if is_physical and len(shape) > 3:  # Its channels are modalities or times.
        return "bands"
    return _COLOURS.get(shape[0], "bands")


class PictureSource(ArraySource):
    """X is a PIL image, or a ``(C, H, W)`` or ``(C, D, H, W)`` array from a decoder."""

    accepts = staticmethod(is_pil)
    declared = Declared()

    @classmethod
    def of_file(
        cls, image: np.ndarray, declared: Declared, layout: str, name: str
    ) -> "PictureSource":
        source = cls(image, layout, shown(name))
        source.declared = declared
        return source

    def batch(self, *, single: bool = True) -> Batch:
        """Arranged as the layout has one image, and not valid on any padding."""
        values, missing, declared = self.X, None, self.declared
        if type(values) is not np.ndarray:
            values, missing = (pil_to_array(values), None) if is_pil(values) else self._converted()
        stored, axes = self._stored_axes(values.shape), self.layout.replace("N", "")
        return Batch(
            rearrange(values, stored, axes),
            axes,
            None if missing is None else rearrange(missing, stored, axes),
            None if declared.valid is None else self._arranged(declared.valid, values.shape),
            colour=self._colour(values.shape),
            name=self.name,
            is_physical=declared.is_physical,
            max_value=declared.max_value,
            scales=_declared_scales(declared),
        )

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        batch = self.batch()
        if isinstance(mask, masks.MaskFile) and not is_pil(self.X):
            mask = self._matched(mask)
        if mask is not None:
            accumulator.check(batch)
            batch = masks.applied(masks.checked(mask, batch), batch)
        accumulator.add(batch)

    def count(self) -> int:
        return 1

    def _colour(self, shape: tuple[int, ...]) -> str | None:
        """Return what the channels are, or None for an array without H and W, such as a signal."""
        axes = self.declared.axes
        if axes is not None and not axes.endswith("HW"):
            return None
        return colour_of(shape, self.declared.is_physical)

    def _matched(self, mask: masks.MaskFile) -> np.ndarray:
        """The mask as it lies on this image."""
        valid, shape = (
            oriented_like(mask.valid, mask.declared, self.declared, mask.path),
            self.X.shape,
        )
        if valid.shape[1:] != shape[1:] or len(valid) not in (1, shape[0]):
            raise ValueError(
                f"The mask {shown(mask.path)} has shape {valid.shape}, but its image {self.name} "
                f"has {shape}. Resize the mask to the image, with nearest-neighbour sampling."
            )
        return self._arranged(valid, shape)

    def _arranged(self, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A mask for decoded pixels of this shape, with the axes of their batch."""
        axes = self.layout.replace("N", "")
        return rearrange(np.broadcast_to(mask, shape), self._stored_axes(shape), axes)

    def _stored_axes(self, shape: tuple[int, ...]) -> str:
        """The layout's letters for the axes as they were decoded."""
        if self.declared.axes is not None:
            return self.declared.axes
        name, layout, rank = self.name, self.layout, len(shape)
        if rank == 3 and not ("H" in layout and "W" in layout):
            raise ValueError(
                f"{name} is a picture, which needs a layout with H and W; got {layout!r}."
            )
        pixel_axes = "HW" if rank == 3 else canonical_axes(layout)[2:]
        if len(pixel_axes) != rank - 1:
            cause = f"{name} is a volume of shape {shape}, but layout={layout!r} does not "
            cause += f"have its {rank - 1} pixel axes. To use it, "
            raise ValueError(Message(cause, Cure("layout", "NCDHW" if rank == 4 else None), "."))
        if "C" not in layout and shape[0] > 1:
            raise ValueError(
                f"{name} has {shape[0]} channels, but layout={layout!r} has no C. "
                "Use a layout with C, or convert it to grey."
            )
        return "CZYX" if rank == 4 and set(pixel_axes) == set("XYZ") else "C" + pixel_axes


def _declared_scales(declared: Declared) -> str | None:
    """Return the scale and offset that the decoded pixels are still to be given, as text."""
    if declared.applied_scales:
        return scales_as_text([(1.0, 0.0)])
    return scales_as_text(declared.scales) if declared.scales else None

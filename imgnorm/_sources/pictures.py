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

# What a picture's channels are, going by their number.
_COLOURS = {1: "L", 3: "RGB", 4: "RGBA"}


def colour_of(shape: tuple[int, ...], is_physical: bool) -> str:
    """Return what the channels of decoded pixels are, as ``Batch.colour`` names them."""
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
        """Return the source of a decoded file."""
        source = cls(image, layout, shown(name))
        source.declared = declared
        return source

    def batch(self, *, single: bool = True) -> Batch:
        """Return the picture with the layout's axes for one image. Any padding is not valid."""
        values = self.X
        missing = None
        if is_pil(values):
            values = pil_to_array(values)
        elif type(values) is not np.ndarray:
            values, missing = self._values_and_missing()

        declared = self.declared
        stored_axes = self._stored_axes(values.shape)
        axes = self.layout.replace("N", "")
        if missing is not None:
            missing = rearrange(missing, stored_axes, axes)
        valid = None
        if declared.valid is not None:
            valid = self._arranged(declared.valid, values.shape)
        return Batch(
            rearrange(values, stored_axes, axes),
            axes,
            missing,
            valid,
            colour=self._colour(values.shape),
            name=self.name,
            is_physical=declared.is_physical,
            max_value=declared.max_value,
            scales=_declared_scales(declared),
        )

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        batch = self.batch()
        if isinstance(mask, masks.MaskFile) and not is_pil(self.X):
            mask = self._mask_from_file(mask)
        if mask is not None:
            accumulator.check(batch)
            batch = masks.attach(masks.check(mask, batch), batch)
        accumulator.add(batch)

    def count(self) -> int:
        return 1

    def _colour(self, shape: tuple[int, ...]) -> str | None:
        """Return what the channels are, or None for an array without H and W, such as a signal."""
        axes = self.declared.axes
        if axes is not None and not axes.endswith("HW"):
            return None
        return colour_of(shape, self.declared.is_physical)

    def _mask_from_file(self, mask: masks.MaskFile) -> np.ndarray:
        """Turn a mask file's pixels to lie as this image's do, and check that their sizes agree."""
        valid = oriented_like(mask.valid, mask.declared, self.declared, mask.path)
        shape = self.X.shape
        if valid.shape[1:] != shape[1:] or len(valid) not in (1, shape[0]):
            raise ValueError(
                f"The mask {shown(mask.path)} has shape {valid.shape}, but its image {self.name} "
                f"has {shape}. Resize the mask to the image, with nearest-neighbour sampling."
            )
        return self._arranged(valid, shape)

    def _arranged(self, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Broadcast a mask to decoded pixels of this shape, and give it their batch's axes."""
        axes = self.layout.replace("N", "")
        return rearrange(np.broadcast_to(mask, shape), self._stored_axes(shape), axes)

    def _stored_axes(self, shape: tuple[int, ...]) -> str:
        """Return the letters of decoded pixels of this shape, if the layout suits them."""
        if self.declared.axes is not None:
            return self.declared.axes
        pixel_axes = self._pixel_axes(shape)
        if "C" not in self.layout and shape[0] > 1:
            raise ValueError(
                f"{self.name} has {shape[0]} channels, but layout={self.layout!r} has no C. "
                "Use a layout with C, or convert it to grey."
            )
        return "C" + pixel_axes

    def _pixel_axes(self, shape: tuple[int, ...]) -> str:
        """Return the letters of the axes after the channels: a picture's, or a volume's."""
        layout = self.layout
        n_pixel_axes = len(shape) - 1
        if n_pixel_axes == 2:
            if "H" not in layout or "W" not in layout:
                raise ValueError(
                    f"{self.name} is a picture, which needs a layout with H and W; got {layout!r}."
                )
            return "HW"
        pixel_axes = canonical_axes(layout).removeprefix("NC")
        if len(pixel_axes) != n_pixel_axes:
            raise ValueError(
                Message(
                    f"{self.name} is a volume of shape {shape}, but layout={layout!r} does not "
                    f"have its {n_pixel_axes} pixel axes. To use it, ",
                    Cure("layout", "NCDHW" if n_pixel_axes == 3 else None),
                    ".",
                )
            )
        if set(pixel_axes) == set("XYZ"):
            return "ZYX"  # a decoder gives slices, rows and columns, whatever the layout's order
        return pixel_axes


def _declared_scales(declared: Declared) -> str | None:
    """Return the scale and offset that the decoded pixels are still to be given, as text."""
    if declared.applied_scales:
        return scales_as_text([(1.0, 0.0)])
    if declared.scales:
        return scales_as_text(declared.scales)
    return None

"""Some images, with all that they say about themselves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from imgnorm._core import shape_rules
from imgnorm._core.arrays import Array
from imgnorm._core.layout import check_channels, to_canonical, unchanged
from imgnorm._core.messages import LayoutWarning, report
from imgnorm._core.options import Options
from imgnorm._core.pixels import Pixels


class Batch(NamedTuple):
    """An array or a tensor, and the letters of its axes. The masks have its shape.

    A store or a Dask array is described in the same way, but only its parts are computed on.
    """

    values: Array
    axes: str
    missing: Array | None = None  # True where the data has no value, as in a masked array
    valid: Array | None = None  # False where fit's mask leaves a pixel out
    # Of a file or a PIL image: "L", "RGB", "RGBA" or "bands". None for the user's own arrays.
    colour: str | None = None
    name: str = "X"
    is_physical: bool = False  # in a scanner's units, whatever its type
    max_value: float | None = None  # full brightness, if its file declares less than its type's
    scales: str | None = None  # the scale and offset that it declares, as text to compare

    def length(self, letter: str) -> int:
        """Return the length of an axis, which is 1 if the batch lacks it."""
        if letter not in self.axes:
            return 1
        return self.values.shape[self.axes.index(letter)]

    def pixels(self, layout: str) -> Pixels:
        """Return views of the values and the masks with the axes in canonical order."""
        pixels = Pixels(self.values, self.missing, self.valid)
        view = to_canonical(self.axes, layout)
        return pixels if view is unchanged else pixels.map(view)

    def tile(self, region: dict[str, Any]) -> "Batch":
        """Return the part at these slices, given by letter. That of a store is read."""
        index = index_of(region, self.axes)
        missing = None if self.missing is None else self.missing[index]
        return self._replace(values=self.values[index], missing=missing)

    def in_colour(self) -> "Batch":
        """Return a grey picture as RGB, and anything else as it is."""
        if self.colour != "L" or "C" not in self.axes:
            return self
        axis = self.axes.index("C")
        missing = None if self.missing is None else self.missing.repeat(3, axis)
        valid = None if self.valid is None else self.valid.repeat(3, axis)
        values = self.values.repeat(3, axis)
        return self._replace(values=values, missing=missing, valid=valid, colour="RGB")

    def check_channels(self, layout: str, expected: int | None, owner: str) -> None:
        """Check that there are channels, and as many as ``expected`` if that is known."""
        shape = tuple(self.values.shape)
        if self.length("C") == 0:  # in scikit-learn's words, which its checks look for
            raise ValueError(
                f"Found {self.name} with 0 feature(s) (shape={shape}) while a minimum of 1 is "
                "required: images need a channel."
            )
        if expected is not None:
            check_channels(shape, self.axes, layout, expected, owner, self.name)

    def check_shape(self, options: Options, *, per_image: bool = False) -> None:
        """Check that the shape suits the layout, where no number of channels is expected."""
        shape = tuple(self.values.shape)
        finding = None
        if self.colour is None:  # the axes of a picture are never in doubt
            finding = shape_rules.wrong_shape(
                shape, self.axes, options.layout, self.name, per_image=per_image
            )
        is_array = self.colour is None or self.name.endswith(".npy")
        if finding is None and is_array and options.layout == "NCHW":
            finding = shape_rules.wrong_stack(shape, self.axes, self.name)
        report(options.on_mismatch, finding, LayoutWarning)


def scales_as_text(pairs: Sequence[tuple[float, float]]) -> str:
    """Write each channel's scale and offset as text, once only if all channels share them."""
    if len(set(pairs)) == 1:
        pairs = pairs[:1]
    return ", ".join(f"{scale:.7g} x {offset + 0.0:+.7g}" for scale, offset in pairs)


def index_of(region: dict[str, Any], axes: str) -> tuple[slice, ...]:
    """Turn slices that are given by letter into an index for an array with these axes."""
    return tuple([region.get(letter, slice(None)) for letter in axes])

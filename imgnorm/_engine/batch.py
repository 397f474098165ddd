"""Some images, with all that they say about themselves."""

from typing import Any, NamedTuple

from imgnorm._core.arrays import Array
from imgnorm._core.layout import check_channels, suspected_layout, to_canonical, unchanged
from imgnorm._core.messages import DataWarning, LayoutWarning, warn
from imgnorm._core.pixels import Pixels

_MAX_TABLE_COLUMNS = 16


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

    def length(self, letter: str) -> int:
        return self.values.shape[self.axes.index(letter)] if letter in self.axes else 1

    def pixels(self, layout: str) -> Pixels:
        pixels, view = (
            Pixels(self.values, self.missing, self.valid),
            to_canonical(self.axes, layout),
        )
        return pixels if view is unchanged else pixels.map(view)

    def tile(self, region: dict[str, slice]) -> "Batch":
        """The part at these slices, by letter. That of a store is read."""
        index = index_of(region, self.axes)
        missing = None if self.missing is None else self.missing[index]
        return self._replace(values=self.values[index], missing=missing)

    def in_colour(self) -> "Batch":
        """A grey picture as RGB, and anything else as it is."""
        if self.colour != "L" or "C" not in self.axes:
            return self
        axis = self.axes.index("C")
        missing = None if self.missing is None else self.missing.repeat(3, axis)
        return self._replace(values=self.values.repeat(3, axis), missing=missing, colour="RGB")

    def check_channels(self, layout: str, expected: int | None, owner: str) -> None:
        shape = tuple(self.values.shape)
        if "C" in self.axes and shape[self.axes.index("C")] == 0:
            raise ValueError(
                f"Found {self.name} with 0 feature(s) (shape={shape}) while a minimum of 1 is "
                "required: images need a channel."
            )
        if expected is not None:
            check_channels(shape, self.axes, layout, expected, owner, self.name)

    def warn_if_wide_table(self, layout: str) -> None:
        if self.axes == "NC" and layout != "NC" and self.length("C") > _MAX_TABLE_COLUMNS:
            warn(
                f"X has shape {tuple(self.values.shape)}, which is read as one-pixel images of "
                f"{self.length('C')} channels. If its rows are flattened images, put "
                "Unflatten(shape) first; if its columns are channels, pass layout='NC'.",
                LayoutWarning,
            )

    def warn_if_other_layout(self, layout: str) -> None:
        shape = tuple(self.values.shape)
        if self.colour is None and (other := suspected_layout(shape, self.axes, layout)):
            warn(
                f"{self.name} has shape {shape}, which under layout={layout!r} is "
                f"{self.length('C')} channels. Did you mean layout={other!r}?",
                LayoutWarning,
            )

    def warn_if_volume(self, layout: str) -> None:
        """Of an item that the default layout would give very many channels."""
        shape = tuple(self.values.shape)
        is_item = self.colour is None or self.name.lower().endswith(".npy")
        if layout != "NCHW" or not is_item or self.length("C") <= _MAX_TABLE_COLUMNS:
            return
        if self.axes == "CHW" and not suspected_layout(shape, self.axes, layout):
            read_as, load = "one image", "" if self.colour is None else "np.load it and "
            cure = f"grey images, {load}pass layout='NHW'; for a volume, layout='NDHW'"
        elif (
            self.axes == "NCHW" and shape[0] <= 4 and not suspected_layout(shape, self.axes, layout)
        ):
            read_as, cure = f"{shape[0]} image(s)", "a volume with channels, pass layout='NCDHW'"
        else:
            return
        warn(
            f"{self.name} has shape {shape}, which is read as {read_as} of {self.length('C')} "
            f"channels. For {cure}.",
            DataWarning,
        )


def index_of(region: dict[str, Any], axes: str) -> tuple[slice, ...]:
    return tuple([region.get(letter, slice(None)) for letter in axes])

"""The order of the axes in a ``.npy`` file, or in an array that a ``reader`` returns.

Such an array does not say what its axes are. A normaliser takes it to be in the order of its
``layout``, as it would take the same array in a list. Like every decoded image, it is then held
with its channels first.
"""

import numpy as np

from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._core.messages import Cure, Message
from imgnorm._io.raster import Declared, Raster

# The most channels that a colour picture has, and that a multispectral scene usually has.
_MAX_COLOURS = 4
_MAX_BANDS = 16


def axes_in(layout: str | None, ndim: int) -> str | None:
    """Return the layout's letters for one image with this many axes, or None if it has none.

    A grey image may leave out its C.
    """
    if layout is None:
        return None
    axes = layout.replace("N", "")
    if ndim == len(axes):
        return axes
    without_channels = axes.replace("C", "")
    # Three axes are too easily a picture with channels to be taken for a grey volume.
    if ndim == len(without_channels) == 2:
        return without_channels
    return None


def raster_of(array: np.ndarray, layout: str | None) -> Raster:
    """Move an array's channels first. Without a layout that fits it, they are first already."""
    caveat = doubt_about_order(array.shape, layout)
    declared = Declared()
    axes = axes_in(layout, array.ndim)
    if layout is not None and axes is not None:
        channels_first = canonical_axes(layout).removeprefix("N")
        array = rearrange(array, axes, channels_first)
        declared = Declared(axes=channels_first)
    elif array.ndim == 2:
        array = array[None]
    missing = np.ma.getmaskarray(array) if np.ma.isMaskedArray(array) else None
    return Raster(np.ma.getdata(array), missing=missing, caveat=caveat, declared=declared)


def doubt_about_order(shape: tuple[int, ...], layout: str | None) -> Message | None:
    """Return a message, to follow the file's name, if a shape contradicts a layout for pictures.

    Spectra and signals have shapes of every kind, so layouts without H and W raise no doubt.
    """
    if layout is None or len(shape) < 3 or not {"C", "H", "W"} <= set(layout):
        return None
    axes = axes_in(layout, len(shape))
    pixel_axes = layout.replace("N", "").replace("C", "")
    if axes is None and len(shape) > len(pixel_axes):
        return None  # No layout's letters fit so many axes, which is an error of its own.

    is_taken_as_last = axes is not None and axes.endswith("C")
    is_taken_as_first = axes is None or axes.startswith("C")
    if is_taken_as_last and _looks_channels_first(shape):
        finding = (
            f"seems to have its {shape[0]} channel(s) first, but layout={layout!r} has them last"
        )
        return Message(finding, ". Move that axis, or ", Cure("layout", f"NC{pixel_axes}"), ".")
    if is_taken_as_first and looks_channels_last(shape):
        finding = (
            f"seems to have its {shape[-1]} channel(s) last, but would be read with them first"
        )
        other = f"N{pixel_axes}C" if axes else "NHWC"
        return Message(finding, ". Move that axis, or ", Cure("layout", other), ".")
    if axes is None and shape[0] > _MAX_COLOURS:
        return Message(
            f"has too few axes for layout={layout!r}. If it is a grey volume, ",
            Cure("layout", f"N{pixel_axes}"),
            ". If its first axis is channels, ",
            Cure("layout", "NCHW"),
            ".",
        )
    return None


def looks_channels_last(shape: tuple[int, ...]) -> bool:
    """Tell whether, of three or more axes, only the last is short enough to be the channels."""
    if len(shape) < 3:
        return False
    return any(shape[-1] <= limit < min(shape[:-1]) for limit in (_MAX_COLOURS, _MAX_BANDS))


def _looks_channels_first(shape: tuple[int, ...]) -> bool:
    """Tell whether an array's first axis is likelier to be its channels than its last is."""
    if looks_channels_last(shape[::-1]):
        return True
    # A spectrometer has hundreds of bands. They are the shortest axis, or the odd one of a square.
    is_shortest = shape[0] < min(shape[1:])
    is_odd_one = shape[-1] == shape[-2] != shape[0]
    return shape[-1] > _MAX_BANDS and (is_shortest or is_odd_one)

"""Rules that notice a shape which is very unlikely under the given ``layout``.

They matter where nothing else says how many channels to expect: in a first fit, and for a
normaliser that measures each image. Each rule returns a message for ``report``, or None.
"""

from imgnorm._core.layout import matching_axes, with_channels_moved
from imgnorm._core.messages import Cure, ForPython, Message

# Grey, RGB and RGBA. A channel axis of up to this length never looks like a side of a picture.
_COLOUR_CHANNELS = (1, 3, 4)
_MAX_COLOUR_CHANNELS = 4
# Multispectral satellites have up to this many bands. Sentinel-2 has 13.
_MAX_MULTISPECTRAL_CHANNELS = 16
# Imaging spectrometers have a few hundred bands, so a longer axis counts images or slices.
_MAX_SPECTRAL_CHANNELS = 512

# scikit-learn's checks and tools pass narrow tables to any transformer, so those must pass.
_MAX_TABLE_COLUMNS = 32
_MAX_CHECKED_COLUMNS = 10  # in the tables of scikit-learn's estimator checks

# Spectra and signals have odd shapes too. The further a shape is from a square, the longer its
# short side must be before it counts as a picture.
_MIN_SQUARE_SIDE = 8
_MIN_OBLONG_SIDE = 32
_MIN_MULTISPECTRAL_OBLONG_SIDE = 96
_MAX_OBLONG_RATIO = 2.5
_MIN_PANORAMA_SIDE = 64


def wrong_shape(
    shape: tuple[int, ...], axes: str, layout: str, name: str, *, per_image: bool = False
) -> Message | None:
    """Detect channels that are on another axis, and one grey image that is taken for a table."""
    n_channels = 1
    if "C" in axes:
        n_channels = shape[axes.index("C")]
    cause = f"{name} has shape {shape}, which under layout={layout!r} is {n_channels} channels"

    if axes == "NC" and layout != "NC":
        if _is_plausible_table(shape, per_image):
            return None
        return Message(
            f"{cause} of one pixel each. For one grey image, ",
            Cure("layout", "HW"),
            ". If its rows are flattened images, put Unflatten(shape) first. If its columns are "
            "channels, ",
            Cure("layout", "NC"),
            ".",
        )

    usual_layouts = with_channels_moved(layout)
    # Nobody gets a layout such as "NHCW" by default or by habit, so it was chosen on purpose.
    if n_channels <= _MAX_COLOUR_CHANNELS or layout not in usual_layouts:
        return None
    for other in usual_layouts:
        lengths = dict(zip(matching_axes(axes, layout, other), shape, strict=True))
        if other != layout and _looks_like_pictures(lengths):
            return Message(f"{cause}. If there are {lengths['C']}, ", Cure("layout", other), ".")
    return None


def _is_plausible_table(shape: tuple[int, ...], per_image: bool) -> bool:
    """Tell whether a 2-D array may be meant as rows of channels, and not as one grey image."""
    n_rows, n_columns = shape
    if not per_image:
        return n_columns <= _MAX_TABLE_COLUMNS
    # The statistics of a single pixel are useless, so only the narrowest tables pass here.
    is_small_square = n_rows == n_columns and _MAX_COLOUR_CHANNELS < n_rows < _MAX_CHECKED_COLUMNS
    return n_columns <= _MAX_CHECKED_COLUMNS and not is_small_square


def _looks_like_pictures(lengths: dict[str, int]) -> bool:
    """Tell whether axes of these lengths, by letter, are those of typical images or volumes."""
    sides = [length for letter, length in lengths.items() if letter not in "NC"]
    if len(sides) < 2:
        return False
    n_channels = lengths["C"]
    short, long = sorted(sides[-2:])
    is_colour = n_channels in _COLOUR_CHANNELS
    is_multispectral = len(sides) == 2 and n_channels <= _MAX_MULTISPECTRAL_CHANNELS
    if not (is_colour or is_multispectral):
        return False

    is_square = short == long and short > n_channels and short >= _MIN_SQUARE_SIDE
    min_oblong_side = _MIN_OBLONG_SIDE if is_colour else _MIN_MULTISPECTRAL_OBLONG_SIDE
    is_oblong = short >= min_oblong_side and long <= _MAX_OBLONG_RATIO * short
    is_panorama = n_channels in (3, 4) and short >= _MIN_PANORAMA_SIDE
    return is_square or is_oblong or is_panorama


def wrong_stack(shape: tuple[int, ...], axes: str, name: str) -> Message | None:
    """Detect a stack of grey images that is taken for one image with a channel for each."""
    if axes != "CHW" or shape[0] <= _MAX_SPECTRAL_CHANNELS:
        return None
    return Message(
        f"{name} has shape {shape}, which is one image of {shape[0]} channels. For grey images, ",
        ForPython("load it as an array and "),
        Cure("layout", "NHW"),
        ". For a volume, ",
        Cure("layout", "NDHW"),
        ".",
    )


def wrong_sample(shape: tuple[int, ...], axes: str, name: str) -> Message | None:
    """Detect a Dataset's clip or volume that is taken for a batch of images."""
    if axes != "NCHW" or shape[0] not in _COLOUR_CHANNELS or shape[1] <= _MAX_COLOUR_CHANNELS:
        return None
    cause = f"{name} has shape {shape}, which is {shape[0]} image(s) of {shape[1]} channels. "
    return Message(cause, "For clips or volumes, ", Cure("layout", "NCDHW"), ".")

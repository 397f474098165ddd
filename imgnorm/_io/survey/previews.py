"""A few rows of a file's pixels, and what they show: a picture, a mask or some other map."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from imgnorm._io.array_order import looks_channels_last
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.raster import Declared, WindowedImage
from imgnorm._io.read import open_stored
from imgnorm._io.survey.catalogue import evenly_spread

# The survey must stay quick beside the fit. A larger file is judged by its name alone, unless
# its format allows a window to be decoded.
MAX_BYTES = 128 << 20
WINDOW_BYTES = 4 << 20
_N_ROWS = 48

# Most segmentation tasks have fewer classes than this, and most photographs more grey levels.
MAX_LABELS = 24
# A mask with soft edges is still mostly black and white, and few photographs are.
_MIN_EXTREME_SHARE = 0.5
# In a painted map most pixels equal their neighbours. Noise prevents that in a photograph.
_MIN_EVEN_SHARE = 0.8
# Class numbers have no name or colour to confirm them, so their regions must be evener still.
_MIN_EVEN_SHARE_OF_CLASSES = 0.9
# Unrelated images, and their edges even more so, have a correlation near 0.
_MIN_CORRELATION = 0.3


class Preview:
    """A few rows of one file. That of an unreadable or very large file has no channels.

    ``size`` is the shape of the whole image without its channels. For a very large file it holds
    only the number of bytes, and for an unreadable one it is empty.
    """

    def __init__(self, pixels: np.ndarray, size: tuple[int, ...], declared: Declared) -> None:
        self.n_channels = len(pixels)
        self.dtype = pixels.dtype
        self.size = size
        self.is_too_large = bool(size) and not self.n_channels
        self.is_volume = len(size) > 2
        self.is_scan = declared.is_physical and self.is_volume
        self.is_satellite_scene = bool(declared.geotags) or self.is_too_large
        self._rows = _some_rows(np.ma.getdata(pixels[:3]))

    @classmethod
    def without_pixels(cls, size: tuple[int, ...] = ()) -> "Preview":
        """Return the preview of a file that was not decoded."""
        return cls(np.empty((0, 1, 1)), size, Declared())

    def __str__(self) -> str:
        if self.is_too_large:
            return "very large"
        if not self.n_channels:
            return "not readable as an image"
        return f"{self.n_channels}-channel {self.dtype}"

    @cached_property
    def brightness(self) -> np.ndarray:
        """The sum of the first three channels, with 0 for whatever is not finite."""
        rows = self._rows
        if rows.dtype.kind == "f":
            rows = np.nan_to_num(rows, posinf=0, neginf=0)
        return rows.sum(axis=0, dtype=np.float64)

    @cached_property
    def n_levels(self) -> float:
        """The number of different brightnesses."""
        if not self.n_channels:
            return math.inf
        return len(np.unique(self.brightness))

    @cached_property
    def is_grey(self) -> bool:
        """Whether it has one channel, or is grey that was saved as RGB."""
        if self.n_channels == 3:
            return bool((self._rows == self._rows[0]).all())
        return self.n_channels == 1

    @property
    def is_colour(self) -> bool:
        return self.n_channels == 3 and not self.is_grey

    @cached_property
    def _dark_and_bright_shares(self) -> tuple[float, float]:
        """The shares of the pixels in the lowest and in the highest tenth of the range."""
        darkest = self.brightness.min()
        brightest = self.brightness.max()
        margin = (brightest - darkest) / 10
        n_dark = np.count_nonzero(self.brightness < darkest + margin)
        n_bright = np.count_nonzero(self.brightness > brightest - margin)
        return n_dark / self.brightness.size, n_bright / self.brightness.size

    @property
    def extreme_share(self) -> float:
        """The share of a grey image that is nearly its darkest or its brightest; 0 for colour."""
        return sum(self._dark_and_bright_shares) if self.is_grey else 0

    @cached_property
    def even_share(self) -> float:
        """The share of the pixels that equal their right-hand neighbour."""
        return np.count_nonzero(np.diff(self.brightness) == 0) / self.brightness.size

    @property
    def is_flat(self) -> bool:
        """Whether it lacks texture: it has few levels, or mostly extremes, or even regions."""
        if not self.n_channels:
            return False
        return (
            self.n_levels <= MAX_LABELS
            or self.extreme_share > _MIN_EXTREME_SHARE
            or self.even_share > _MIN_EVEN_SHARE
        )

    @property
    def is_specks(self) -> bool:
        """Whether its nonzero pixels stand alone, as counted photons do, and form no regions."""
        n_edges = np.count_nonzero(np.diff(self.brightness))
        n_nonzero = np.count_nonzero(self.brightness)
        return bool(n_edges > n_nonzero and self.brightness.max() < MAX_LABELS)

    @property
    def is_two_level(self) -> bool:
        """Whether it is blank or black and white, apart from edges that compression has blurred."""
        if not self.is_grey or self.is_specks:
            return False
        if self.n_levels <= 2:
            return True
        # A dark fluorescence image is mostly extremes too, but fades gradually from its peaks.
        between = 1 - self.extreme_share
        return between < min(self._dark_and_bright_shares) / 2

    @property
    def holds_class_numbers(self) -> bool:
        """Whether it has regions of a few small integers, which a viewer would show as black."""
        if self.n_channels != 1 or self.dtype.kind not in "iu":
            return False
        are_small = self.n_levels > 1 and self.brightness.max() < MAX_LABELS
        # A dark frame has small values too, but they change from one pixel to the next.
        return are_small and self.even_share > _MIN_EVEN_SHARE_OF_CLASSES and not self.is_specks

    @property
    def holds_unit_vectors(self) -> bool:
        """Whether its colours encode directions, with 0..255 for -1..1, as a normal map's do."""
        if not self.is_colour or self.dtype != np.uint8:
            return False
        lengths = np.linalg.norm(self._rows / 127.5 - 1, axis=0)
        # The background is black or white, and so of length 1.73. Rounding is well within 0.05.
        foreground = lengths[lengths < 1.7]
        return np.count_nonzero(abs(foreground - 1) < 0.05) > 0.8 * foreground.size

    def shares_edges_with(self, other: "Preview") -> bool:
        """Tell whether two images of one size have their edges in the same places."""
        if self.size != other.size:
            return False
        return _are_correlated(np.diff(self.brightness), np.diff(other.brightness))

    def overlaps_with(self, other: "Preview") -> bool:
        """Tell whether two images of one size have the same regions, as two stains of a cell do."""
        return self.size == other.size and _are_correlated(self.brightness, other.brightness)

    def darker_by(self, other: "Preview") -> float:
        """Return how much darker this is than the other, or 0 if that is little or nothing."""
        gap = other.brightness.mean() - self.brightness.mean()
        # Two photographs of one thing, or a noisy and a clean copy, differ by less.
        negligible = min(self.brightness.std(), other.brightness.std()) / 5
        return gap if self.n_channels and gap > negligible else 0


def _are_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether two arrays of one shape vary together, in either direction."""
    if first.shape != second.shape or not first.size:
        return False
    first = first.ravel() - first.mean()
    second = second.ravel() - second.mean()
    return abs(first @ second) > _MIN_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)


def _some_rows(pixels: np.ndarray) -> np.ndarray:
    """Copy rows from all over an image or a volume, as an array of shape (C, rows, W)."""
    n_rows = math.prod(pixels.shape[1:-1])
    rows = pixels.reshape(len(pixels), n_rows, pixels.shape[-1])
    return rows[:, evenly_spread(range(n_rows), _N_ROWS)]


def read_preview(files: ImageFiles, path: str) -> Preview:
    """Decode one of the files as it is stored, or only its middle if it is large."""
    # Under a layout, an array in another order is not refused, and can be turned below.
    options = replace(files._read_options(), layout="NCHW")
    storage = files._storage

    def admit(nbytes: int) -> None:
        options.check_size(nbytes)
        if nbytes > MAX_BYTES:
            raise MemoryError(nbytes)

    try:
        if options.reader is not None:
            decoded = files._decode(path, options, options.check_size)
            return _preview_of_whole(decoded.pixels, decoded.declared)
        with storage.open(path, options.max_bytes) as file:
            image = open_stored(file, storage, path, options, admit)
            if not isinstance(image, WindowedImage):
                return _preview_of_whole(image.colour, image.declared)
            admit(image.block_bytes)
            middle = image.read(*_central_window(image))
            return Preview(middle.colour, image.size, middle.declared)
    except MemoryError as error:
        # The number of bytes still tells which bands have the same resolution.
        return Preview.without_pixels((error.__cause__ or error).args)
    except OSError:
        # The fit will report this file, or skip it, as on_error says.
        return Preview.without_pixels()


def _preview_of_whole(pixels: np.ndarray, declared: Declared) -> Preview:
    """Preview a whole image. A bare array may have its channels at either end."""
    is_bare_array = declared.axes is not None
    if is_bare_array and looks_channels_last(pixels.shape):
        pixels = np.moveaxis(pixels, -1, 0)
    return Preview(pixels, pixels.shape[1:], declared)


def _central_window(image: WindowedImage) -> list[range]:
    """Return a range for each axis, of a square or cube of about ``WINDOW_BYTES`` in the middle."""
    n_pixels = WINDOW_BYTES / image.pixel_bytes
    side = math.ceil(n_pixels ** (1 / len(image.size)))
    window = []
    for length in image.size:
        start = max((length - side) // 2, 0)
        window.append(range(start, min(start + side, length)))
    return window

"""A quick look at a few files: whether each is a picture or a map, and how two compare."""

import functools
import math
from collections.abc import Callable

import numpy as np

from imgnorm._io.image_files import ImageFiles
from imgnorm._io.raster import Declared, WindowedImage
from imgnorm._io.read import decode_file, open_stored

MAX_BYTES, _WINDOW_BYTES = 128 << 20, 4 << 20  # Of a file that is decoded whole, or in part.
MAX_LABELS = 24


class Look:
    """What a few rows show of a file. One that is unreadable or too large has no channels."""

    def __init__(self, pixels: np.ndarray, size: tuple[int, ...], declared: Declared) -> None:
        self.channels, self.dtype, self.size = len(pixels), pixels.dtype, size
        self.is_large = bool(size) and not self.channels
        self.is_scan = declared.is_physical and len(size) > 2
        self.is_scene = bool(declared.geotags) or self.is_large
        n_rows, colours = math.prod(pixels.shape[1:-1]), np.ma.getdata(pixels[:3])
        self._rows = colours.reshape(len(colours), n_rows, pixels.shape[-1])[:, _spread(n_rows, 48)]

    def __str__(self) -> str:
        return f"{self.channels}-channel {self.dtype}" if self.channels else "very large"

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.nan_to_num(self._rows, posinf=0, neginf=0).sum(0, dtype=np.float64)

    @functools.cached_property
    def n_levels(self) -> float:
        return len(np.unique(self.values)) if self.channels else math.inf

    @property
    def is_grey(self) -> bool:
        return self.channels == 1 or (self.channels == 3 and (self._rows == self._rows[0]).all())

    @functools.cached_property
    def two_tone(self) -> float:
        """The share of a grey image that is nearly its darkest or its brightest."""
        low, span = self.values.min(), np.ptp(self.values)
        return np.mean(abs(self.values - low - span / 2) > 0.4 * span) if self.is_grey else 0

    @functools.cached_property
    def evenness(self) -> float:
        """The share of the pixels that equal the next."""
        return np.count_nonzero(np.diff(self.values) == 0) / self.values.size

    @property
    def is_flat(self) -> bool:
        """It has few values, or regions of one value, or is black and white with soft edges."""
        if not self.channels:
            return False
        return self.n_levels <= MAX_LABELS or self.two_tone > 0.5 or self.evenness > 0.8

    @property
    def is_numbered(self) -> bool:
        """It has regions of a few small numbers, which would look black."""
        if self.channels != 1 or self.dtype.kind not in "iu" or not 1 < self.n_levels <= 8:
            return False
        specks = np.count_nonzero(np.diff(self.values)) > np.count_nonzero(self.values)
        return self.values.max() < MAX_LABELS and self.evenness > 0.9 and not specks

    def lacks_colour_of(self, picture: "Look") -> bool:
        return self.is_grey and picture.channels == 3 and not picture.is_grey

    def may_label(self, picture: "Look") -> bool:
        if picture.n_levels == 2 < self.n_levels:
            return False
        if self.is_large or self.lacks_colour_of(picture):
            return True
        if not self.is_flat:
            return False
        is_soft = self.n_levels > MAX_LABELS and picture.channels and picture.is_grey
        is_alike = picture.is_flat or (is_soft and abs(self.two_tone - picture.two_tone) < 0.25)
        return not (is_alike and 1 < picture.n_levels < 4 * self.n_levels)  # Both are drawings.

    def may_map(self, picture: "Look") -> bool:
        """It is plainer than a colour picture, and is no clean copy, which would be as bright."""
        is_painted = self.n_levels <= MAX_LABELS and not (picture.is_flat or picture.is_grey)
        is_plainer = is_painted or self.lacks_colour_of(picture)
        return is_plainer and bool(self.gap_to(picture) or picture.gap_to(self))

    def shares_edges_with(self, other: "Look") -> bool:
        own, others = np.diff(self.values).ravel(), np.diff(other.values).ravel()
        return abs(own @ others) > 0.3 * np.linalg.norm(own) * np.linalg.norm(others)

    def gap_to(self, other: "Look") -> float:
        """How much brighter the other is, or 0 if that is little beside their spreads."""
        gap = other.values.mean() - self.values.mean()
        return gap if self.channels and gap > min(self.values.std(), other.values.std()) / 5 else 0


LookAt = Callable[[str], Look]


def look_at(files: ImageFiles, path: str) -> Look:
    options, storage = files._read_options(), files._storage

    def admit(nbytes: int) -> None:
        options.check_size(nbytes)
        if nbytes > MAX_BYTES:
            raise MemoryError(nbytes)

    try:
        if options.reader is not None:
            pixels = decode_file(storage, path, options, options.check_size).pixels
            return Look(pixels, pixels.shape[1:], Declared())
        with storage.open(path, options.max_bytes) as file:
            image = open_stored(file, storage, path, options, admit)
            if not isinstance(image, WindowedImage):
                return Look(image.colour, image.colour.shape[1:], image.declared)
            admit(image.block_bytes)
            half = int((_WINDOW_BYTES / image.pixel_bytes) ** (1 / len(image.size)) / 2) + 1
            part = image.read(*(range(n)[max(n // 2 - half, 0) :][: 2 * half] for n in image.size))
            return Look(part.colour, image.size, part.declared)
    except MemoryError as error:  # Its size in bytes still tells bands of one resolution.
        return Look(np.empty((0, 1, 1)), (error.__cause__ or error).args, Declared())
    except OSError:  # Reading it in earnest will report this.
        return Look(np.empty((0, 1, 1)), (), Declared())


def _spread(length: int, n: int) -> list[int]:
    """Up to ``n`` indices, in steps of the golden ratio, which fall in with no period."""
    return list(dict.fromkeys((np.arange(n) * 0.6180339887 % 1 * length).astype(int).tolist()))


def some_of(paths: list[str], n: int) -> list[str]:
    return paths if len(paths) <= n else [paths[index] for index in _spread(len(paths), n)]

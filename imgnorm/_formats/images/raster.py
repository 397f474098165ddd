"""What a decoder gives: pixels, and what the file says about them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Told the decoded size in bytes before anything is allocated. It may raise, or wait for room.
Admit = Callable[[int], None]
# Given a suffix, returns the content of the file whose name is the image's and then that.
ReadSidecar = Callable[[str], bytes | None]

ANIMATED = "is animated, and only its first frame is read. Save the frames as files to use all."


class Declared(NamedTuple):
    """What a file says of the units of its values, and of where they lie."""

    scales: tuple[tuple[float, float], ...] | None = None  # Each channel's scale and offset.
    is_physical: bool = False  # In the scanner's units, whatever type stores them.
    geotags: tuple[tuple[Any, ...], ...] = ()  # A GeoTIFF's position, as tifffile's extratags.
    nifti_header: Any = None
    nodata: float | None = None  # If one value marks all the missing pixels.
    applied_scales: tuple[tuple[float, float], ...] | None = None  # If it has been rescaled.


class Decoded(NamedTuple):
    """An image as it was asked for."""

    pixels: np.ndarray
    declared: Declared = Declared()
    caveat: str | None = None  # For the caller's thread to warn of.


class Raster(NamedTuple):
    """Decoded pixels, not yet turned upright. Arrays are (C, H, W), or a volume's (C, D, H, W)."""

    colour: np.ndarray  # Grey, RGB or any number of bands.
    alpha: np.ndarray | None = None
    missing: np.ndarray | None = None  # True on nodata; one channel, or as many as `colour`.
    orientation: int = 1  # As in EXIF.
    caveat: str | None = None  # A warning, worded to follow the file's name.
    alpha_may_be_data: bool = False
    declared: Declared = Declared()


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """View (H, W) or (H, W, C) as (C, H, W)."""
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def with_alpha_last(pixels: np.ndarray) -> Raster:
    """Take (H, W) or (H, W, C) for grey or RGB, followed by alpha if there is one channel more."""
    channels = channels_first(pixels)
    return Raster(channels[:-1], channels[-1:]) if len(channels) in (2, 4) else Raster(channels)


def in_any_channel(mask: np.ndarray) -> np.ndarray:
    """Reduce a (C, ...) mask to (1, ...)."""
    return np.logical_or.reduce(mask, axis=0, keepdims=True)


class WindowedImage(ABC):
    """An open file of which any rectangle, or box, can be decoded alone, from any thread."""

    size: tuple[int, ...]  # Height and width, after the depth if it is a volume.
    block: tuple[int, ...]  # The smallest part that is worth decoding: a tile, strip or row.
    pixel_bytes: int  # Decoded, over all channels.

    @abstractmethod
    def read(self, *window: range) -> Raster:
        """Decode the pixels in a range of each axis of ``size``."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.pixel_bytes

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block) * self.pixel_bytes

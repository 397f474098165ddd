"""What a decoder gives: pixels, and what the file says about them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Told the decoded size in bytes before anything is allocated. It may raise, or wait for room.
Admit = Callable[[int], None]

ANIMATED = "is animated, and only its first frame is read. Save the frames as files to use all."


class Raster(NamedTuple):
    """Decoded pixels. Every array is (C, H, W), as stored: not yet turned upright."""

    colour: np.ndarray  # Grey, RGB or any number of bands.
    alpha: np.ndarray | None = None
    missing: np.ndarray | None = None  # True on nodata; one channel, or as many as `colour`.
    orientation: int = 1  # As in EXIF.
    caveat: str | None = None  # A warning, worded to follow the file's name.
    alpha_may_be_data: bool = False


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """View (H, W) or (H, W, C) as (C, H, W)."""
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def in_any_channel(mask: np.ndarray) -> np.ndarray:
    """Reduce a (C, H, W) mask to (1, H, W)."""
    return np.logical_or.reduce(mask, axis=0, keepdims=True)


class WindowedImage(ABC):
    """An open file of which any rectangle can be decoded alone, from any thread."""

    size: tuple[int, int]  # Height and width.
    block: tuple[int, int]  # The smallest rectangle that is worth decoding: a tile, strip or row.
    pixel_bytes: int  # Decoded, over all channels.

    @abstractmethod
    def read(self, rows: range, columns: range) -> Raster:
        """Decode one rectangle."""

    @property
    def nbytes(self) -> int:
        return self.size[0] * self.size[1] * self.pixel_bytes

    @property
    def block_bytes(self) -> int:
        return self.block[0] * self.block[1] * self.pixel_bytes

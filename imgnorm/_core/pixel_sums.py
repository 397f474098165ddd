"""The state behind a mean image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class PixelSums(NamedTuple):
    """Weighted sums over the images, in float64 and in the shape of one image, ``(C, ...)``."""

    weight: np.ndarray
    total: np.ndarray

    @property
    def size(self) -> tuple[int, ...]:
        return self.total.shape[1:]

    def merge(self, other: "PixelSums") -> "PixelSums":
        return PixelSums(self.weight + other.weight, self.total + other.total)

    def take(self, channels: Sequence[int]) -> "PixelSums":
        return PixelSums(self.weight[list(channels)], self.total[list(channels)])

    def average(self) -> np.ndarray:
        """NaN where no image had a valid pixel."""
        return self.total / np.where(self.weight > 0, self.weight, np.nan)

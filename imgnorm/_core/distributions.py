"""Curves that are learned from a distribution: quantile maps and histogram matching."""

from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.histogram import FRACTION_BITS

# These map every image alike, from the fitted distribution to the named one.
OUTPUT_DISTRIBUTIONS = ("uniform", "normal")
# These map each image from its own distribution to the fitted one.
MATCHING_METHODS = ("exact", "nyul")

# Shares are kept this far from 0 and 1, where the normal distribution's quantiles are infinite.
# It is scikit-learn's choice, and gives results within 5.2 of 0.
SMALLEST_SHARE = 1e-7
# The inverse takes shares this near to 0 and 1 for the extremes, since a result has been rounded.
EXTREME_SHARE = 1.001 * SMALLEST_SHARE

# A histogram cuts float64 values by less than this share of themselves. So a float64 pixel that
# is this close to a fitted quantile is equal to it, which matters where many pixels tie.
FLOAT64_TOLERANCE = 2.0 ** (1 - FRACTION_BITS)

# TorchIO learns these landmarks, and maps by all of them but the quartiles.
NYUL_PERCENTILES = np.array([1.0, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 99])
NYUL_MAPPED = [0, 1, 2, 4, 5, 6, 7, 8, 10, 11, 12]
# Landmarks that are closer than this share of their span differ only by rounding.
LANDMARK_TOLERANCE = 1e-9
# The first landmark is mapped to 0, and the last to this.
_NYUL_TOP = 100


class QuantileTable(NamedTuple):
    """A fitted distribution, as points on each channel's cumulative distribution function.

    Both arrays are float64, of shape ``(C, K)`` with at least two points, and never descend.
    """

    method: str  # one of OUTPUT_DISTRIBUTIONS or MATCHING_METHODS
    levels: Array
    shares: Array  # of the pixels that are at or below each level

    @property
    def matches_each_image(self) -> bool:
        return self.method in MATCHING_METHODS

    @classmethod
    def of_rows(
        cls, method: str, levels: list[np.ndarray], shares: list[np.ndarray]
    ) -> "QuantileTable":
        """Make a table from each channel's points. A short row repeats its last point."""
        length = max(2, *map(len, levels))

        def padded(rows: list[np.ndarray]) -> np.ndarray:
            return np.stack([np.pad(row, (0, length - len(row)), mode="edge") for row in rows])

        return cls(method, padded(levels), padded(shares))


def on_standard_scale(landmarks: np.ndarray) -> np.ndarray:
    """Scale landmarks, which lie along axis 1, so that the outer two are 0 and 100.

    Those of a constant image say nothing about a shape, and become NaN.
    """
    first = landmarks[:, :1]
    span = landmarks[:, -1:] - first
    return _NYUL_TOP * (landmarks - first) / np.where(span > 0, span, np.nan)

"""``sample_weight``, handed out in order, because a stream's length is known only at its end."""

from numbers import Real
from typing import Any

import numpy as np

from imgnorm._core.arrays import to_numpy


class Weights:
    def __init__(self, sample_weight: Any) -> None:
        weights = to_numpy(sample_weight)
        is_flat = weights.ndim == 1 or isinstance(sample_weight, Real)
        if weights.dtype.kind not in "biuf" or not is_flat:
            raise ValueError(
                "sample_weight must be a flat list with one number for each image; "
                f"got {weights.dtype} of shape {weights.shape}."
            )
        self._values, self._used = weights.astype(np.float64), 0
        if not (np.isfinite(self._values) & (self._values >= 0)).all():
            raise ValueError(
                "sample_weight must be finite and not negative, "
                f"but runs from {self._values.min()} to {self._values.max()}."
            )

    def reorder(self, order: list[int]) -> None:
        """Hand out the next weights by these indices, as that is how their images will come."""
        if self._values.ndim and self._used + len(order) <= len(self._values):
            self._values[self._used : self._used + len(order)] = self._values[self._used :][order]

    def take(self, n_images: int) -> np.ndarray:
        if self._values.ndim == 0:
            return np.full(n_images, self._values)
        self._used += n_images
        if self._used > len(self._values):
            raise self._mismatch("at least ")
        return self._values[self._used - n_images : self._used]

    def check_all_used(self) -> None:
        if self._values.ndim and self._used < len(self._values):
            raise self._mismatch("")

    def _mismatch(self, qualifier: str) -> ValueError:
        return ValueError(
            f"sample_weight has {self._values.size} values, but X has "
            f"{qualifier}{self._used} images. Give one weight for each image."
        )

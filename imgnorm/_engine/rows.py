"""Sharing out values that come one to an image, as the batches of X arrive."""

from typing import Any

import numpy as np

from imgnorm._core.arrays import to_numpy


class RowCursor:
    """Hands each batch the rows of its images, and checks that the two counts agree.

    ``rows`` is a list or an array with a row for each image, or an array without axes whose one
    value serves every image. A list may grow while a stream is read. ``name`` and ``cure`` are
    for the error.
    """

    def __init__(self, rows: Any, name: str, cure: str) -> None:
        self.rows = rows
        self._name = name
        self._cure = cure
        self._n_taken = 0

    @property
    def is_shared(self) -> bool:
        """Whether one value serves every image."""
        return isinstance(self.rows, np.ndarray) and self.rows.ndim == 0

    def take(self, n_images: int) -> Any:
        """Return the rows of the next ``n_images`` images."""
        start = self._n_taken
        self._n_taken += n_images
        if self.is_shared:
            return np.full(n_images, self.rows)
        if self._n_taken > len(self.rows):
            raise self._count_error(f"at least {self._n_taken}")
        return self.rows[start : self._n_taken]

    def check_count(self, n_images: int | None = None) -> None:
        """Check that there is one row for each of ``n_images``, by default the images so far."""
        if n_images is None:
            n_images = self._n_taken
        if not self.is_shared and len(self.rows) != n_images:
            raise self._count_error(str(n_images))

    def _count_error(self, n_images: str) -> ValueError:
        return ValueError(
            f"{self._name} has {len(self.rows)} values, but X has {n_images} images. {self._cure}"
        )


def weight_cursor(sample_weight: Any) -> RowCursor:
    """Check ``sample_weight``, and return a cursor over it in float64."""
    weights = to_numpy(sample_weight)
    is_flat = weights.ndim == 1 or np.isscalar(sample_weight)
    if weights.dtype.kind not in "biuf" or not is_flat:
        raise ValueError(
            "sample_weight must be a flat list with one number for each image; "
            f"got {weights.dtype} of shape {weights.shape}."
        )
    weights = weights.astype(np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "sample_weight must be finite and not negative, "
            f"but runs from {weights.min()} to {weights.max()}."
        )
    return RowCursor(weights, "sample_weight", "Give one weight for each image.")

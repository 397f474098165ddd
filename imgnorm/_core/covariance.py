"""The covariance of the channels, which merges as a variance does, and the matrix that whitens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A combination of standardised channels with less variance than this has none. That is the
# accuracy of the covariance, and far more than float32's rounding leaves in a copied channel.
_NO_VARIANCE = 1e-10


class Covariance(NamedTuple):
    """Sums in float64 over the pixels that are valid in every channel."""

    n_pixels: int  # without their weights
    weight: float
    mean: np.ndarray  # (C,)
    products: np.ndarray  # (C, C): the weighted sum of the products of deviations from the mean

    @classmethod
    def empty(cls, n_channels: int) -> "Covariance":
        return cls(0, 0.0, np.zeros(n_channels), np.zeros((n_channels, n_channels)))

    @classmethod
    def of_sums(
        cls, n_pixels: int, weight: float, shift: np.ndarray, sums: np.ndarray, products: np.ndarray
    ) -> "Covariance":
        """Make one from the sums of ``x - shift``, and of its products.

        The shift must be near the mean, or the subtraction below would cancel most digits.
        """
        if weight == 0:
            return cls.empty(len(shift))
        offset = sums / weight
        products = (products + products.T) / 2  # rounding may have left it slightly asymmetric
        return cls(n_pixels, weight, shift + offset, products - weight * np.outer(offset, offset))

    def merge(self, other: "Covariance") -> "Covariance":
        if self.weight == 0:
            return other
        if other.weight == 0:
            return self
        weight = self.weight + other.weight
        their_share = other.weight / weight
        gap = other.mean - self.mean
        between = (self.weight * their_share) * np.outer(gap, gap)
        return Covariance(
            self.n_pixels + other.n_pixels,
            weight,
            self.mean + their_share * gap,
            self.products + other.products + between,
        )

    def take(self, channels: Sequence[int]) -> "Covariance":
        rows = list(channels)
        return self._replace(mean=self.mean[rows], products=self.products[np.ix_(rows, rows)])


def whitening_matrix(covariance: np.ndarray, method: str) -> np.ndarray:
    """Return the matrix W for which ``W @ (x - mean)`` has the identity as its covariance.

    A direction without variance is left unscaled. The rows of ``"pca"`` are the principal axes,
    by falling variance. ``"zca"`` rotates those back, to be as close to the channels as can be.
    """
    # Channels may differ a millionfold in size, as pressure and humidity do. The eigenvalues of
    # their covariance would then be lost in rounding, so this starts from their correlation.
    stds = np.sqrt(np.diag(covariance))
    divisors = np.where(stds > 0, stds, 1)
    variances, directions = np.linalg.eigh(covariance / np.outer(divisors, divisors))
    has_variance = variances > _NO_VARIANCE

    # The covariance is root.T @ root, so the singular values of root are the principal stds.
    root = np.sqrt(variances * has_variance)[:, None] * directions.T * stds
    _, principal_stds, axes = np.linalg.svd(root)
    principal_stds[np.count_nonzero(has_variance) :] = 1

    # An axis could point either way. As in scikit-learn, its largest entry is made positive.
    largest = axes[np.arange(len(axes)), abs(axes).argmax(axis=1)]
    axes *= np.sign(largest)[:, None]

    pca = axes / principal_stds[:, None]
    if method == "pca":
        return pca
    return axes.T @ pca


def projection_on_variance(covariance: np.ndarray, whitening: np.ndarray) -> np.ndarray | None:
    """Return the matrix that takes whitened pixels into the directions in which the data varies.

    It is None if the data varies in every direction.
    """
    # Whitened data has a variance of 1 in those directions, and of 0 in the others.
    variances, directions = np.linalg.eigh(whitening @ covariance @ whitening.T)
    varying = directions[:, variances > 0.5]
    if varying.shape == directions.shape:
        return None
    return varying @ varying.T

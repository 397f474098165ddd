"""Means, variances and per-pixel sums that merge without losing accuracy."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from imgnorm._core.messages import Cure, Message

# A spread that is no larger than this share of the values is only float64's rounding.
NOISE = 10 * 2.0**-52
_TINY = 5e-324  # the smallest float, which stands in for a weight of 0 as a divisor
# Dropping these of float64's 53 bits splits it into halves, as in Dekker's exact product.
_LOWER_HALF_BITS = 27


class Moments(NamedTuple):
    """Statistics in float64, of shape ``(C,)``, or ``(N, C)`` before the images are pooled.

    Where ``weight`` is 0, ``minimum`` is inf, ``maximum`` is -inf and the rest are 0.
    """

    weight: np.ndarray  # the number of valid pixels, each times its image's weight
    mean: np.ndarray
    # What rounding took from the mean. Merging subtracts means, and without this it would lose
    # as many digits of the variance as the mean has more than the std.
    residual: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean
    minimum: np.ndarray
    maximum: np.ndarray

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        """Return the moments of no pixels."""
        return cls(
            weight=np.zeros(shape),
            mean=np.zeros(shape),
            residual=np.zeros(shape),
            squares=np.zeros(shape),
            minimum=np.full(shape, np.inf),
            maximum=np.full(shape, -np.inf),
        )

    @classmethod
    def of_values(cls, values: np.ndarray, weight: np.ndarray | None) -> "Moments":
        """Return the moments of one observation in each place that is not NaN."""
        zeros = np.zeros_like(values)
        weight = np.where(np.isnan(values), 0.0, 1.0 if weight is None else weight)
        return cls(np.ones_like(values), values, zeros, zeros, values, values).weighted(weight)

    @classmethod
    def concatenate(cls, parts: Sequence["Moments"]) -> "Moments":
        """Join the rows of several moments, without merging them."""
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of pixels, by Chan's formula for the variance.

        A rough mean is corrected by the two sides' small offsets from it, and what rounding takes
        from that sum becomes the residual.
        """
        weight, mean, residual, squares, minimum, maximum = self
        total = weight + other.weight
        divisor = np.maximum(total, _TINY)
        our_share = weight / divisor
        their_share = other.weight / divisor
        with np.errstate(all="ignore"):  # infinity and overflow are reported by the caller
            rough = mean * our_share + other.mean * their_share
            our_offset = (mean - rough) + residual
            their_offset = (other.mean - rough) + other.residual
            correction = our_offset * our_share + their_offset * their_share
            gap = their_offset - our_offset
            squares = squares + other.squares + gap * (weight * their_share) * gap
            mean = rough + correction
            residual = correction - (mean - rough)
        minimum = np.minimum(minimum, other.minimum)
        maximum = np.maximum(maximum, other.maximum)
        return Moments(total, mean, residual, squares, minimum, maximum)

    def pool(self) -> "Moments":
        """Merge all the rows into one, as ``merge`` does for two."""
        if len(self.weight) == 1:
            return Moments(*map(itemgetter(0), self))
        # NumPy sums pairwise, and fast, only along a contiguous axis.
        weight, mean, residual, squares, minimum, maximum = map(np.asfortranarray, self)
        with np.errstate(all="ignore"):  # infinity and overflow are reported by the caller
            total = weight.sum(0)
            share = weight / np.where(total > 0, total, 1)
            rough = (share * mean).sum(0)
            offsets = (mean - rough) + residual
            correction = (share * offsets).sum(0)
            offsets -= correction
            squares = squares.sum(0) + (weight * offsets * offsets).sum(0)
            mean = rough + correction
            residual = correction - (mean - rough)
        # There may be no rows, as in a Dask block without images.
        minimum = minimum.min(0, initial=np.inf)
        maximum = maximum.max(0, initial=-np.inf)
        return Moments(total, mean, residual, squares, minimum, maximum)

    def weighted(self, factor: np.ndarray) -> "Moments":
        """Count each pixel ``factor`` times. A factor of 0 leaves no trace of it."""
        counted = factor > 0
        return Moments(
            self.weight * factor,
            np.where(counted, self.mean, 0),
            np.where(counted, self.residual, 0),
            np.where(counted, self.squares, 0) * factor,
            np.where(counted, self.minimum, np.inf),
            np.where(counted, self.maximum, -np.inf),
        )

    def divided(self, divisor: float) -> "Moments":
        """Return the moments of ``x / divisor``."""
        if divisor == 1:
            return self
        mean = self.mean / divisor
        # Each half of the quotient times a 16-bit divisor is exact, so the remainder is too.
        upper = (mean.view(np.int64) >> _LOWER_HALF_BITS << _LOWER_HALF_BITS).view(np.float64)
        remainder = (self.mean - upper * divisor) - (mean - upper) * divisor
        return Moments(
            self.weight,
            mean,
            (self.residual + remainder) / divisor,
            self.squares / divisor**2,
            self.minimum / divisor,
            self.maximum / divisor,
        )

    def select(self, rows: slice | np.ndarray) -> "Moments":
        """Return the moments of some of the images."""
        return Moments(*[field[rows] for field in self])

    def take(self, channels: Sequence[int]) -> "Moments":
        """Return the moments of these channels, in this order."""
        return Moments(*[field[..., list(channels)] for field in self])

    def is_finite(self) -> bool:
        return bool(np.isfinite((self.squares, self.mean)).all())

    def check_finite(self, name: str) -> None:
        """Refuse infinite pixels, and finite ones so large that their variance overflows."""
        if self.is_finite():
            return
        if (self.minimum == -np.inf).any() or (self.maximum == np.inf).any():
            raise infinity_error(name)
        largest = max(self.maximum.max(), -self.minimum.min())
        raise ValueError(
            Message(
                f"{name} has values of up to {largest:.3g}, "
                "whose variance overflows. If they mark missing pixels, ",
                Cure("nodata"),
                ".",
            )
        )

    def average(self) -> np.ndarray:
        """Return the mean: exact where constant, and NaN where there were no pixels."""
        mean = np.where(self.minimum == self.maximum, self.minimum, self.mean + self.residual)
        mean[self.weight == 0] = np.nan
        return mean

    def variance(self, ddof: float = 0) -> np.ndarray:
        """Return the variance: exactly 0 where constant, and NaN for ``ddof`` pixels or fewer."""
        freedom = self.weight - ddof
        freedom[freedom <= 0] = np.nan
        return self.squares * (self.minimum != self.maximum) / freedom

    def extremes(self) -> np.ndarray:
        """Return the minimum and the maximum, NaN where there were no pixels."""
        extremes = np.array((self.minimum, self.maximum))
        extremes[:, self.weight == 0] = np.nan
        return extremes


def infinity_error(name: str) -> ValueError:
    """Return the error for input that holds an infinity."""
    return ValueError(
        Message(
            f"{name} contains infinity, but pixels must be finite or missing. "
            "Replace it with NaN, or ",
            Cure("nodata", np.inf),
            ".",
        )
    )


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
        """Return the mean image, with NaN where no image had a valid pixel."""
        return self.total / np.where(self.weight > 0, self.weight, np.nan)

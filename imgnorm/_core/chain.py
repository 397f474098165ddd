"""A map that is not affine: curves and a matrix, between two affine maps."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.affine import Affine, replace
from imgnorm._core.arrays import Array
from imgnorm._core.distributions import QuantileTable
from imgnorm._core.stretch import PerChannel


class Mixing(NamedTuple):
    """``matrix @ (x - centre)``, where x is the channels of one pixel. Both are float64."""

    centre: Array  # (C,)
    matrix: Array  # (C, C)


@dataclass(frozen=True, eq=False)
class Chain:
    """``first``, then any of ``stretches``, ``quantiles`` and ``mixing``, and then ``last``.

    ``first`` takes the input to floats in the model's units and channel order, with NaN for missing
    pixels. ``last`` scales, clips, fills and casts. So the steps between them see nothing but
    floats. An inverse has the same shape, and undoes those steps in the opposite order.
    """

    first: Affine
    last: Affine
    stretches: PerChannel | None = None
    quantiles: QuantileTable | None = None
    mixing: Mixing | None = None
    # For histogram matching: the pixels that give an image its distribution, shaped as the input.
    valid: Array | None = None
    is_inverse: bool = False
    # Back ends keep tables and copies of the constants here. Selections of images share it.
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)

    def inverse(self, fill: float) -> "Chain":
        """Return the map back, which writes ``fill`` for missing pixels."""
        return Chain(
            self.last.inverse(math.nan),
            self.first.inverse(fill),
            self.stretches,
            self.quantiles,
            self.mixing,
            is_inverse=True,
        )

    def select(self, images: slice) -> "Chain":
        """Return the map for some of the images."""
        if not (self.first.per_image or self.last.per_image or self.valid is not None):
            return self
        return replace(
            self,
            first=self.first.select(images),
            last=self.last.select(images),
            valid=None if self.valid is None else self.valid[images],
        )

    @property
    def matches_each_image(self) -> bool:
        return self.quantiles is not None and self.quantiles.matches_each_image

    @property
    def treats_pixels_alike(self) -> bool:
        """Whether a pixel's result is the same in any image, and in any place in it."""
        return self.first.per_channel and self.last.per_channel and not self.matches_each_image


def dividing(
    divisor: float,
    like: Array,
    order: tuple[int, ...] | None = None,
    nodata: float | None = None,
) -> Affine:
    """Return a map that only divides, reorders and marks nodata. ``like`` is a ``(1, 1)`` term."""
    zero = like * 0
    return Affine(centre=zero, gain=zero + 1 / divisor, bias=zero, order=order, nodata=nodata)


@lru_cache(maxsize=16)
def stretching(stretches: PerChannel, divisor: float, nodata: float | None) -> Chain:
    """Return the map from pixels to their stretched values, for measuring those.

    It is cached because it holds a look-up table, which takes longer to make than to use.
    """
    like = np.zeros((1, 1))
    return Chain(dividing(divisor, like, nodata=nodata), dividing(1, like), stretches)

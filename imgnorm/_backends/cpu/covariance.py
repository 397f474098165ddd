"""Measuring the covariance of the channels of a NumPy array, a tile at a time."""

import math

import numpy as np

from imgnorm._backends.cpu.apply import Launcher
from imgnorm._core.affine import Affine
from imgnorm._core.covariance import Covariance
from imgnorm._core.pixels import Pixels, split

# A tile has at least this many elements, which fit in the cache as float64. With many channels it
# has at least the second number of pixels, since the BLAS is slow on fewer.
_TILE_SIZE = 1 << 17
_MIN_TILE_PIXELS = 2048


def covariance(
    pixels: Pixels, nodata: float | None, weights: np.ndarray | None, shift: np.ndarray
) -> Covariance:
    """Measure the pixels that are valid in every channel. ``shift`` must be near their mean."""
    shape = pixels.values.shape
    n_channels = shape[1]
    one = np.ones((1, 1))
    centring = Affine(centre=shift[None], gain=one, bias=0 * one, nodata=nodata)

    n_pixels = 0
    weight = 0.0
    sums = np.zeros(n_channels)
    products = np.zeros((n_channels, n_channels))
    for index in split(shape, max(_TILE_SIZE, _MIN_TILE_PIXELS * n_channels)):
        rows = _centred_rows(pixels.select(index), centring)
        row_sums = rows.sum(axis=1)
        if weights is None and not np.isnan(row_sums).any():
            n_pixels += rows.shape[1]
            weight += rows.shape[1]
            sums += row_sums
            products += rows @ rows.T
            continue

        factors = np.ones(rows.shape[1])
        if weights is not None:
            image_weights = weights[index[0]]
            factors = image_weights.repeat(rows.shape[1] // len(image_weights))
        is_counted = (factors > 0) & ~np.isnan(rows.sum(axis=0))
        factors = factors[is_counted]
        rows = rows[:, is_counted]
        n_pixels += len(factors)
        weight += factors.sum()
        sums += rows @ factors
        rows *= np.sqrt(factors)
        products += rows @ rows.T
    return Covariance.of_sums(n_pixels, float(weight), shift, sums, products)


def _centred_rows(tile: Pixels, centring: Affine) -> np.ndarray:
    """Return a tile in float64, with a row for each channel and NaN for missing pixels."""
    missing = tile.missing
    if tile.valid is not None:
        missing = ~tile.valid if missing is None else missing | ~tile.valid
    marked = Pixels(tile.values, missing)

    n_images, n_channels, *size = tile.values.shape
    rows = np.empty((n_channels, n_images * math.prod(size)))
    as_images = rows.reshape(n_channels, n_images, *size).swapaxes(0, 1)
    Launcher(marked, centring, as_images, 1, False)(marked, centring, as_images)
    return rows

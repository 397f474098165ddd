"""Measuring the covariance of the channels of a NumPy array, a tile at a time."""

import math

import numpy as np

from imgnorm._backends.cpu import blocks, mixing
from imgnorm._backends.cpu.apply import Launcher
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import INTEGER_RANGES, type_name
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
    is_plain = all(extra is None for extra in (pixels.missing, pixels.valid, nodata, weights))
    if is_plain and pixels.values.dtype == np.uint8 and n_channels <= mixing.MAX_CHANNELS:
        return _covariance_of_bytes(pixels.values)

    one = np.ones((1, 1))
    centring = Affine(centre=shift[None], gain=one, bias=0 * one, nodata=nodata)
    n_pixels = 0
    # With a last row of ones, one product also gives the sums and the total weight.
    products = np.zeros((n_channels + 1, n_channels + 1))
    for index in split(shape, max(_TILE_SIZE, _MIN_TILE_PIXELS * n_channels)):
        tile = pixels.select(index)
        rows = _centred_rows(tile, centring)
        if weights is not None:
            image_weights = weights[index[0]]
            factors = image_weights.repeat(rows.shape[1] // len(image_weights))
            rows = rows[:, factors > 0] * np.sqrt(factors[factors > 0])
        if not is_plain or type_name(tile.values) not in INTEGER_RANGES:
            rows = _without_missing(rows)
        n_pixels += rows.shape[1]
        products += rows @ rows.T
    weight = float(products[-1, -1])
    return Covariance.of_sums(n_pixels, weight, shift, products[-1, :-1], products[:-1, :-1])


def _centred_rows(tile: Pixels, centring: Affine) -> np.ndarray:
    """Return a tile in float64: a row for each channel, with NaN where missing, and one of ones."""
    missing = tile.missing
    if tile.valid is not None:
        missing = ~tile.valid if missing is None else missing | ~tile.valid
    marked = Pixels(tile.values, missing)

    n_images, n_channels, *size = tile.values.shape
    rows = np.empty((n_channels + 1, n_images * math.prod(size)))
    rows[-1] = 1
    as_images = rows[:-1].reshape(n_channels, n_images, *size).swapaxes(0, 1)
    Launcher(marked, centring, as_images, 1, False)(marked, centring, as_images)
    return rows


def _without_missing(rows: np.ndarray) -> np.ndarray:
    """Leave out each pixel that is NaN in any channel."""
    is_missing = np.isnan(rows.sum(axis=0))
    return rows[:, ~is_missing] if is_missing.any() else rows


def _covariance_of_bytes(values: np.ndarray) -> Covariance:
    """Measure uint8 pixels that are all valid, in exact integers."""
    total = Covariance.empty(values.shape[1])
    for index in split(values.shape, blocks.TASK_SIZE):
        block = values[index]
        n_pixels = block.size // block.shape[1]
        sums, products = mixing.sums_of_bytes(block)
        # A block has at most 2**22 pixels, so these stay below 2**60.
        deviations = (n_pixels * products - np.outer(sums, sums)) / n_pixels
        total = total.merge(Covariance(n_pixels, float(n_pixels), sums / n_pixels, deviations))
    return total

"""Measuring what a fit needs beside moments: histograms, sums, covariances and landmarks.

With a stretch, the pixels are stretched a tile at a time, and those tiles are measured instead.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._backends.cpu import levels
from imgnorm._core.arrays import INTEGER_RANGES
from imgnorm._core.chain import Chain, stretching
from imgnorm._core.distributions import on_standard_scale
from imgnorm._core.histogram import Counts, Histogram
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels, split
from imgnorm._core.statistics import merged_parts
from imgnorm._core.stretch import PerChannel, check_domain, for_each_channel, in_input_order
from imgnorm._engine.measurements import FitSpec, Measurement, pool_images

# Elements that are stretched at a time. The small tile stays in the cache. A histogram is slow to
# merge and a device slow to answer, so those take the large one.
_SMALL_TILE = 1 << 18
_LARGE_TILE = 1 << 22


def with_tables(
    measured: Measurement,
    pixels: Pixels,
    nodata: float | None,
    spec: FitSpec,
    backend: Backend,
    names: Sequence[str],
) -> Measurement:
    """Complete the measurement of some pixels. ``names`` are those of the batches among them."""
    if measured.n_images == 0:  # as a block of a Dask array may have
        return measured
    if spec.covariance or spec.stretch is not None:  # both read the moments before they are pooled
        measured = measured._replace(moments=[Moments.concatenate(list(measured.moments))])
    if spec.stretch is None:
        return _with_plain_tables(measured, pixels, nodata, spec, backend)
    return _with_stretched_tables(measured, pixels, nodata, spec, backend, names)


def _with_plain_tables(
    measured: Measurement, pixels: Pixels, nodata: float | None, spec: FitSpec, backend: Backend
) -> Measurement:
    """Add the histogram and other tables that ``spec`` asks for, of the pixels as they are."""
    weights = measured.weights
    if spec.histogram:
        measured = measured._replace(histogram=backend.histogram(pixels, nodata, weights))
    if spec.pixel_sums:
        measured = measured._replace(pixel_sums=backend.pixel_sums(pixels, nodata, weights))
    if spec.covariance:
        (rows,) = measured.moments
        mean = pool_images(rows, weights).mean
        measured = measured._replace(covariance=backend.covariance(pixels, nodata, weights, mean))
    if spec.landmarks:
        scaled = on_standard_scale(backend.landmarks(pixels, nodata))
        factors = None if weights is None else weights[:, None, None]
        measured = measured._replace(landmarks=Moments.of_values(scaled, factors).pool())
    return measured


def _with_stretched_tables(
    measured: Measurement,
    pixels: Pixels,
    nodata: float | None,
    spec: FitSpec,
    backend: Backend,
    names: Sequence[str],
) -> Measurement:
    """Stretch and measure the tiles of a few images at a time, and put their results together."""
    kind = measured.kind
    divisor = spec.units.declaring(kind.max_value).divisor(kind.source)
    order = spec.units.channel_order(kind.n_channels, kind.colour)
    stretches = in_input_order(for_each_channel(spec.stretch, kind.n_channels), order)
    _check_domains(measured, stretches, divisor, names)
    chain = stretching(stretches, divisor, nodata)

    if _can_count(pixels, measured, spec, backend):
        return _with_counted_levels(measured, pixels, nodata, spec, backend, chain)

    def measure_tile(index: tuple[slice, ...]) -> Measurement:
        tile = backend.stretched(pixels.select(index), chain)
        moments = Moments.concatenate(list(backend.moments(tile, None, kind.each_image)))
        weights = None if measured.weights is None else measured.weights[index[0]]
        of_tile = Measurement(kind, len(tile.values), [moments], weights)
        return _with_plain_tables(of_tile, tile, None, spec, backend)

    is_small = isinstance(pixels.values, np.ndarray) and not spec.histogram
    indices = list(split(pixels.values.shape, _SMALL_TILE if is_small else _LARGE_TILE))
    if not indices:  # images without a pixel
        indices = [(slice(None),)]
    rows: list[Moments] = []
    for _, tiles in itertools.groupby(indices, key=lambda index: index[0]):
        of_images = reduce(Measurement.with_tile, map(measure_tile, tiles))
        rows += of_images.moments
        measured = measured._replace(
            histogram=merged_parts(measured.histogram, of_images.histogram),
            covariance=merged_parts(measured.covariance, of_images.covariance),
        )
    return measured._replace(stretched=Moments.concatenate(rows))


def _can_count(pixels: Pixels, measured: Measurement, spec: FitSpec, backend: Backend) -> bool:
    """Tell whether the counts of the pixels' integer levels say all that the fit needs to know."""
    values = pixels.values
    if not isinstance(values, np.ndarray) or backend.name == "torch":
        return False
    if measured.kind.each_image or spec.covariance or not levels.is_small_integer(values):
        return False
    has_one_mask = pixels.missing is None or pixels.valid is None
    # With fewer pixels than levels, it is quicker to stretch the pixels.
    return has_one_mask and values.size >= values.shape[1] * 256**values.itemsize


def _with_counted_levels(
    measured: Measurement,
    pixels: Pixels,
    nodata: float | None,
    spec: FitSpec,
    backend: Backend,
    chain: Chain,
) -> Measurement:
    """Count the levels, and stretch only those. That is twice as fast as stretching the pixels."""
    lowest, highest = INTEGER_RANGES[measured.kind.source]
    all_levels = np.arange(lowest, highest + 1, dtype=measured.kind.source)
    (counts,) = levels.count_levels(pixels, nodata, lowest, len(all_levels), each_image=False)

    is_seen = counts.any(axis=0)
    weights = counts[:, is_seen].astype(np.float64)
    seen = np.tile(all_levels[is_seen], (1, len(counts), 1))
    (values,) = backend.stretched(Pixels(seen), chain).values

    measured = measured._replace(stretched=_moments_of_levels(values, weights))
    if not spec.histogram:
        return measured
    tables = [Counts.of_values(v[w > 0], w[w > 0]) for v, w in zip(values, weights, strict=True)]
    return measured._replace(histogram=Histogram(tuple(tables)))


def _moments_of_levels(values: np.ndarray, weights: np.ndarray) -> Moments:
    """Return ``(1, C)`` moments, given each channel's levels and their counts as ``(C, L)``."""
    is_seen = weights > 0
    values = np.where(is_seen, values, 0)  # an unseen level may be outside the curve's domain
    weight = weights.sum(axis=1)
    mean = (weights * values).sum(axis=1) / np.maximum(weight, 1)
    squares = (weights * (values - mean[:, None]) ** 2).sum(axis=1)
    minimum = values.min(axis=1, where=is_seen, initial=np.inf)
    maximum = values.max(axis=1, where=is_seen, initial=-np.inf)
    return Moments(*np.array([weight, mean, 0 * mean, squares, minimum, maximum])[:, None])


def _check_domains(
    measured: Measurement, stretches: PerChannel, divisor: float, names: Sequence[str]
) -> None:
    """Check the lowest values of each batch, leaving out any image whose weight is 0."""
    (rows,) = measured.moments
    minima = rows.minimum
    if measured.weights is not None:
        minima = np.where(measured.weights[:, None] > 0, minima, np.inf)
    by_batch = minima.reshape(len(names), -1, len(stretches)).min(axis=1, initial=np.inf)
    for name, lowest in zip(names, by_batch, strict=True):
        check_domain(stretches, lowest, divisor, name)

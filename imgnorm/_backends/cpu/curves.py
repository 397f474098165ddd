"""The steps of a ``Chain`` that are not affine, in NumPy. ``torch/curves.py`` has them in torch.

They work on a tile: a contiguous array of floats, ``(n, C, pixels)``, with NaN for missing pixels.
A tile is small enough to stay in the cache, and may be overwritten.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from imgnorm._backends.cpu.blocks import as_floats
from imgnorm._backends.cpu.logarithm import log_in_place
from imgnorm._core.chain import Chain, Mixing
from imgnorm._core.distributions import (
    EXTREME_SHARE,
    LANDMARK_TOLERANCE,
    NYUL_PERCENTILES,
    SMALLEST_SHARE,
    QuantileTable,
)
from imgnorm._core.histogram import percentiles_of_counts, percentiles_of_sorted
from imgnorm._core.pixels import Pixels
from imgnorm._core.stretch import DECIBELS, PerChannel, Stretch

_CURVES = {"log": np.log, "log1p": np.log1p, "db": np.log, "sqrt": np.sqrt, "asinh": np.arcsinh}
_INVERSES = {"log": np.exp, "log1p": np.expm1, "db": np.exp, "sqrt": np.square, "asinh": np.sinh}


def apply_steps(x: np.ndarray, chain: Chain, tolerance: float) -> np.ndarray:
    """Return a tile after the chain's middle steps. See ``_to_shares`` for the tolerance."""
    if chain.stretches is not None:
        for values, stretch in _by_stretch(x, chain.stretches):
            _stretch(values, stretch)
    if chain.quantiles is not None and chain.matches_each_image:
        _match_floats(x, chain.quantiles, _valid_in_model_order(chain, x.shape))
    elif chain.quantiles is not None:
        _to_shares(x, chain.quantiles, tolerance)
    if chain.mixing is not None:
        x = _mix(x, chain.mixing)
    return x


def undo_steps(x: np.ndarray, chain: Chain) -> np.ndarray:
    """Return the tile that the chain's middle steps would take to this one."""
    if chain.mixing is not None:
        if "unmixing" not in chain.prepared:
            chain.prepared["unmixing"] = np.linalg.inv(chain.mixing.matrix)
        x = chain.prepared["unmixing"] @ x
        x += chain.mixing.centre[:, None]
    if chain.quantiles is not None:
        _from_shares(x, chain.quantiles)
    if chain.stretches is not None:
        for values, stretch in _by_stretch(x, chain.stretches):
            _unstretch(values, stretch)
    return x


def _by_stretch(x: np.ndarray, stretches: PerChannel) -> list[tuple[np.ndarray, Stretch]]:
    """Pair each stretch with the part of the tile that it applies to."""
    parts = [x] if len(set(stretches)) == 1 else x.swapaxes(0, 1)
    pairs = zip(parts, stretches, strict=False)
    return [(values, stretch) for values, stretch in pairs if stretch is not None]


def _stretch(x: np.ndarray, stretch: Stretch) -> None:
    """Apply a stretch in place."""
    if stretch.floor is not None:
        np.maximum(x, stretch.floor, out=x)
    if stretch.scale != 1:
        x /= stretch.scale
    if x.dtype == np.float32 and stretch.name in ("log", "log1p", "db"):
        if stretch.name == "log1p":
            x += 1  # float32 is chosen only where rounding at the size of 1 cannot show
        for part in [x] if x.flags.c_contiguous else x:  # one channel is contiguous in each image
            log_in_place(part)
    else:
        _CURVES[stretch.name](x, out=x)
    if stretch.name == "db":
        x *= DECIBELS


def _unstretch(y: np.ndarray, stretch: Stretch) -> None:
    """Undo a stretch in place, but for its floor."""
    if stretch.name == "db":
        y /= DECIBELS
    if stretch.name == "sqrt":  # a model may predict a negative root, whose square is no answer
        np.maximum(y, 0, out=y)
    _INVERSES[stretch.name](y, out=y)
    if stretch.scale != 1:
        y *= stretch.scale


def _to_shares(x: np.ndarray, table: QuantileTable, tolerance: float) -> None:
    """Replace each value by the share of the fitted pixels below it, or by that share's z-score.

    A value ties with any level that is within ``tolerance`` of it, as a share of itself.
    """
    for channel, (levels, shares) in enumerate(zip(table.levels, table.shares, strict=True)):
        above = below = x[:, channel]
        if tolerance:
            above = np.maximum(above * (1 + tolerance), above * (1 - tolerance))
            below = np.minimum(below * (1 + tolerance), below * (1 - tolerance))
        # Among tied levels, np.interp takes the last. From the other end, it takes the first.
        last = np.interp(above, levels, shares)
        first = -np.interp(-below, -levels[::-1], -shares[::-1])
        result = (first + last) / 2
        result[above >= levels[-1]] = 1
        result[below <= levels[0]] = 0
        x[:, channel] = result
    if table.method == "normal":
        ndtri(x.clip(SMALLEST_SHARE, 1 - SMALLEST_SHARE), out=x)


def _from_shares(y: np.ndarray, table: QuantileTable) -> None:
    """Replace each share, or z-score, by the fitted quantile that it stands for."""
    if table.method == "normal":
        ndtr(y, out=y)
        y[y < EXTREME_SHARE] = 0
        y[y > 1 - EXTREME_SHARE] = 1
    for channel, (levels, shares) in enumerate(zip(table.levels, table.shares, strict=True)):
        y[:, channel] = np.interp(y[:, channel], shares, levels)


def _mix(x: np.ndarray, mixing: Mixing) -> np.ndarray:
    """Multiply each pixel's channels by the matrix. NaN in one of them spreads to all."""
    x -= mixing.centre.astype(x.dtype)[:, None]
    return mixing.matrix.astype(x.dtype) @ x


def _valid_in_model_order(chain: Chain, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the chain's mask with the shape and the channel order of a tile."""
    if chain.valid is None:
        return None
    valid = chain.valid.reshape(shape)
    if chain.first.order is None:
        return valid
    return valid[:, chain.first.order]


def _match_floats(x: np.ndarray, reference: QuantileTable, valid: np.ndarray | None) -> None:
    """Give each channel of each image the reference's distribution, by sorting its pixels."""
    for image, channel in np.ndindex(x.shape[:2]):
        plane = x[image, channel]
        own = _sorted_values(plane, None if valid is None else valid[image, channel])
        levels = reference.levels[channel]
        shares = reference.shares[channel]
        if len(own) == 0:
            plane[:] = np.nan
        elif reference.method == "nyul":
            plane[:] = _between_landmarks(plane, percentiles_of_sorted(own, 100 * shares), levels)
        else:
            # Searching for values in ascending order is several times as fast. NaN sorts last.
            order = np.argsort(plane)[: np.count_nonzero(plane == plane)]
            own_shares = np.searchsorted(own, plane[order], side="right") / len(own)
            plane[order] = np.interp(own_shares, shares, levels)


def _sorted_values(plane: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
    """Return the valid values of a flat array of floats, in ascending order and without NaN."""
    ordered = np.sort(plane if valid is None else plane[valid])
    return ordered[: np.searchsorted(ordered, np.nan)]


def landmarks(pixels: Pixels, nodata: float | None) -> np.ndarray:
    """Measure each image's landmarks, as ``(N, landmarks, C)``. They are NaN without a pixel."""
    n_images, n_channels = pixels.values.shape[:2]
    found = np.full((n_images, len(NYUL_PERCENTILES), n_channels), np.nan)
    for image, channel in np.ndindex(n_images, n_channels):
        plane = pixels.select((slice(image, image + 1), slice(channel, channel + 1)))
        own = _sorted_values(as_floats(plane, nodata).ravel())
        if len(own):
            found[image, :, channel] = percentiles_of_sorted(own, NYUL_PERCENTILES)
    return found


def match_levels(levels: np.ndarray, counts: np.ndarray, reference: QuantileTable) -> np.ndarray:
    """Return what each integer level becomes in each channel of each image, as ``(n, C, L)``.

    ``counts`` has that shape too, and says how often the image has the level.
    """
    cumulative = counts.cumsum(axis=2)
    matched = np.empty(counts.shape)
    for channel in range(counts.shape[1]):
        own = cumulative[:, channel]
        shares = reference.shares[channel]
        if reference.method == "exact":
            own_shares = own / np.maximum(own[:, -1:], 1)
            matched[:, channel] = np.interp(own_shares, shares, reference.levels[channel])
            continue
        for image in range(len(counts)):
            found = percentiles_of_counts(levels, own[image], 100 * shares)
            matched[image, channel] = _between_landmarks(levels, found, reference.levels[channel])
    matched[cumulative[:, :, -1] == 0] = np.nan
    return matched


def _between_landmarks(x: np.ndarray, own: np.ndarray, standard: np.ndarray) -> np.ndarray:
    """Map an image's own landmarks to the standard ones, with straight lines between them.

    The first and the last line go on beyond their ends. One between tied landmarks is flat.
    """
    widths = np.diff(own)
    are_apart = widths > LANDMARK_TOLERANCE * (own[-1] - own[0])
    slopes = np.diff(standard) / np.where(are_apart, widths, np.inf)
    line = np.zeros(x.shape, np.uint8)
    for landmark in own[1:-1]:  # so few that comparing with each is quicker than searching
        line += x >= landmark
    return standard.take(line) + slopes.take(line) * (x - own.take(line))

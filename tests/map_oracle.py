"""Right answers for the maps that are not affine, in float64 NumPy.

Images are ``(N, C, ...)``, with NaN for missing pixels. ``seen`` are those that were fitted on.
"""

import numpy as np

LANDMARKS = [1, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 99]
CURVES = {
    "log": np.log,
    "log1p": np.log1p,
    "db": lambda x: 10 * np.log10(x),
    "sqrt": np.sqrt,
    "asinh": np.arcsinh,
}


def as_table(x):
    """Return a row for each pixel, and a column for each channel."""
    return np.moveaxis(np.asarray(x, np.float64), 1, -1).reshape(-1, x.shape[1])


def as_images(table, like):
    return np.moveaxis(table.reshape(len(like), *like.shape[2:], -1), -1, 1)


def present(values):
    return values[~np.isnan(values)]


def quantiles_of(seen, n_quantiles):
    return np.nanpercentile(as_table(seen), 100 * np.linspace(0, 1, n_quantiles), axis=0)


def to_uniform(x, seen, n_quantiles):
    """Interpolate between the quantiles. A value that several of them share gets their middle."""
    shares = np.linspace(0, 1, n_quantiles)
    columns = []
    for values, levels in zip(as_table(x).T, quantiles_of(seen, n_quantiles).T, strict=True):
        column = np.interp(values, levels, shares)
        for level in np.unique(levels):
            column[values == level] = shares[levels == level].mean()
        column[values >= levels[-1]] = 1
        column[values <= levels[0]] = 0
        columns.append(column)
    return as_images(np.stack(columns, 1), x)


def from_uniform(y, seen, n_quantiles):
    shares = np.linspace(0, 1, n_quantiles)
    pairs = zip(as_table(y).T, quantiles_of(seen, n_quantiles).T, strict=True)
    return as_images(np.stack([np.interp(own, shares, levels) for own, levels in pairs], 1), y)


def matched(x, seen, inside=None):
    """Match whole histograms. ``inside`` is x with NaN outside each image's mask."""
    inside = x if inside is None else inside
    y = np.empty(x.shape)
    for n, c in np.ndindex(x.shape[:2]):
        levels, counts = np.unique(present(seen[:, c]), return_counts=True)
        own_shares = (present(inside[n, c]) <= x[n, c, ..., None]).mean(-1)
        y[n, c] = np.interp(own_shares, counts.cumsum() / counts.sum(), levels)
    return np.where(np.isnan(x), np.nan, y)


def landmarks_of(seen):
    """Return the average of the images' landmarks on a scale of 0..100, as ``(C, 13)``."""
    own = np.nanpercentile(seen.reshape(*seen.shape[:2], -1), LANDMARKS, axis=2)
    return (100 * (own - own[0]) / (own[-1] - own[0])).mean(1).T


def matched_by_landmarks(x, seen, inside=None):
    """Follow Nyúl and Udupa, as TorchIO does. A line between tied landmarks is flat."""
    inside = x if inside is None else inside
    is_used = ~np.isin(LANDMARKS, (25, 75))
    standard = landmarks_of(seen)[:, is_used]
    y = np.empty(x.shape)
    for n, c in np.ndindex(x.shape[:2]):
        own = np.nanpercentile(inside[n, c], LANDMARKS)[is_used]
        widths = np.diff(own)
        slopes = np.diff(standard[c]) / np.where(widths > 1e-9, widths, np.inf)
        line = np.digitize(x[n, c], own[1:-1])
        y[n, c] = standard[c, line] + slopes[line] * (x[n, c] - own[line])
    return y


def mean_and_covariance(seen):
    """Measure the pixels that are valid in every channel."""
    table = as_table(seen)
    table = table[~np.isnan(table).any(1)]
    return table.mean(0), np.atleast_2d(np.cov(table.T, ddof=0))


def _power(covariance, exponent):
    variances, axes = np.linalg.eigh(covariance)
    return axes * variances**exponent @ axes.T


def whitened(x, seen):
    mean, covariance = mean_and_covariance(seen)
    return as_images((as_table(x) - mean) @ _power(covariance, -0.5), x)


def coloured(y, seen):
    """Undo ``whitened``."""
    mean, covariance = mean_and_covariance(seen)
    return as_images(as_table(y) @ _power(covariance, 0.5) + mean, y)

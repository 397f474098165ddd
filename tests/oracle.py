"""Right answers, computed without imgnorm."""

import math
from fractions import Fraction

import numpy as np

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
IMAGENET_STD = np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)
VGG16_MEAN = np.array([103.939, 116.779, 123.68]).reshape(3, 1, 1)


def exact_mean_and_std(values):
    """In rational arithmetic, leaving out NaN."""
    distinct, counts = np.unique(values[values == values], return_counts=True)
    pairs = [(Fraction(v), n) for v, n in zip(distinct.tolist(), counts.tolist(), strict=True)]
    total = sum(n for _, n in pairs)
    mean = sum(v * n for v, n in pairs) / total
    return float(mean), math.sqrt(sum((v - mean) ** 2 * n for v, n in pairs) / total)


def assert_exact_statistics(norm, X):
    """The documented accuracy, for X in NCHW."""
    for c in range(X.shape[1]):
        mean, std = exact_mean_and_std(X[:, c])
        assert abs(norm.mean_[c] - mean) <= 1e-12 * max(abs(mean), std)
        assert abs(norm.std_[c] - std) <= 1e-12 * std


def standardised(X):
    """For X in NCHW, with NaN as missing."""
    X = X.astype(np.float64)
    std = np.nanstd(X, (0, 2, 3), keepdims=True)
    constant = np.nanmin(X, (0, 2, 3), keepdims=True) == np.nanmax(X, (0, 2, 3), keepdims=True)
    return (X - np.nanmean(X, (0, 2, 3), keepdims=True)) / np.where(constant, 1, std)


def imagenet(X, max_value=255):
    return (X.astype(np.float64) / max_value - IMAGENET_MEAN) / IMAGENET_STD


def from_nchw(X, layout):
    return np.einsum(f"NCHW->{layout}", X)


def to_nchw(X, layout):
    return np.einsum(f"{layout}->NCHW", X)


def assert_close(actual, expected, tolerance=2e-6):
    """Within the tolerance for results of order 1, and in proportion for larger ones."""
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance / 2, atol=tolerance)

"""The normalisers that learn, and what float64 NumPy says that they should learn and give."""

import numpy as np

from imgnorm import (
    HistogramMatcher,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    QuantileNormalizer,
    WhiteningNormalizer,
    ZNormalizer,
)
from tests import map_oracle

LEARNERS = {
    "pooled": ZNormalizer,
    "variances": lambda **params: ZNormalizer(std_method="mean_of_variances", **params),
    "stds": lambda **params: ZNormalizer(std_method="mean_of_stds", **params),
    "clipped": lambda **params: ZNormalizer(clip_percentiles=(5, 95), **params),
    "extremes": MinMaxNormalizer,
    "percentiles": lambda **params: MinMaxNormalizer(percentiles=(5, 95), **params),
    "mean image": MeanImageSubtractor,
    "jitter": lambda **params: JitterNormalizer(ZNormalizer(**params)),
    "stretched": lambda **params: ZNormalizer(stretch="log1p", **params),
    "quantiles": lambda **params: QuantileNormalizer(n_quantiles=9, **params),
    "landmarks": lambda **params: HistogramMatcher("nyul", **params),
    "whitened": WhiteningNormalizer,
}


def unlike_images(rng, shape=(7, 3, 10, 12)):
    """Bytes whose images, channels and rows all differ, so that a misplaced piece shows."""
    n, c, h, _ = np.indices(shape, sparse=True)
    return (rng.integers(0, 40 + 9 * (n % 8), shape) + 30 * (c % 3) + 5 * (h % 16)).astype(np.uint8)


def whole_weights(n_images):
    return (np.arange(n_images) * 3 + 2) % 4


def expected_attributes(name, X, weights=None, valid=True):
    """For X in NCHW. A whole weight is a number of repeats."""
    X = np.where(valid, X.astype(np.float64), np.nan)
    X = X if weights is None else X.repeat(weights, 0)
    if name == "mean image":
        counts = (~np.isnan(X)).sum(0)
        return {"mean_image_": np.nansum(X, 0) / np.where(counts, counts, np.nan)}
    expected = {"n_pixels_seen_": (~np.isnan(X)).sum((0, 2, 3))}
    if name in ("clipped", "extremes", "percentiles"):
        percents = (0, 100) if name == "extremes" else (5, 95)
        expected["low_"], expected["high_"] = np.nanpercentile(X, percents, (0, 2, 3))
    if name == "quantiles":
        expected["quantiles_"] = map_oracle.quantiles_of(X, 9)
    if name == "landmarks":
        expected["landmarks_"] = map_oracle.landmarks_of(X)
    if name == "whitened":
        expected["mean_"], expected["covariance_"] = map_oracle.mean_and_covariance(X)
    if name == "stretched":
        X = np.log1p(X)
    if name in ("pooled", "clipped", "jitter", "stretched"):
        expected |= {"mean_": np.nanmean(X, (0, 2, 3)), "std_": np.nanstd(X, (0, 2, 3))}
    if name in ("variances", "stds"):
        each = np.nanvar(X, (2, 3))
        expected["mean_"] = np.nanmean(X, (2, 3)).mean(0)
        expected["std_"] = np.sqrt(each.mean(0)) if name == "variances" else np.sqrt(each).mean(0)
    return expected


def assert_learned(norm, name, X, weights=None, valid=True, rtol=1e-12):
    norm = getattr(norm, "normalizer_", norm)
    assert norm.n_samples_seen_ == len(X)
    for attribute, expected in expected_attributes(name, X, weights, valid).items():
        np.testing.assert_allclose(getattr(norm, attribute), expected, rtol, err_msg=attribute)


def expected_result(name, X):
    """X, in NCHW, normalised by what is learned from X."""
    learned = expected_attributes(name, X)
    if name == "quantiles":
        return map_oracle.to_uniform(X, X, 9)
    if name == "landmarks":
        return map_oracle.matched_by_landmarks(X / 1, X / 1)
    if name == "whitened":
        return map_oracle.whitened(X, X)
    if name == "stretched":
        X = np.log1p(X / 1)
    if name == "mean image":
        return X - learned["mean_image_"]
    terms = {attribute: values[:, None, None] for attribute, values in learned.items()}
    if name in ("extremes", "percentiles"):
        return (X - terms["low_"]) / (terms["high_"] - terms["low_"])
    X = np.clip(X, terms["low_"], terms["high_"]) if name == "clipped" else X
    return (X - terms["mean_"]) / terms["std_"]


def expected_jitter(X, drawn):
    """From ``augment``, for a ZNormalizer fitted on X."""
    mean, std = X.mean((0, 2, 3), keepdims=True), X.std((0, 2, 3), keepdims=True)
    each = {name: values[:, None, None, None] for name, values in drawn.items()}
    Y = ((X - mean) * each["contrast"] + each["illumination"]) / std
    return np.where(each["mirror"], Y[..., ::-1], Y)


def random_jitter():
    return JitterNormalizer(
        ZNormalizer(), max_contrast=0.3, max_illumination=9, mirror="random", random_state=0
    )

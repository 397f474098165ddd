"""Each kind of normaliser, beside its formula in float64 NumPy.

A formula takes ``x`` and ``seen``, the images to transform and those that were fitted on, as
``(N, C, ...)`` with NaN for missing pixels; and ``full``, which is 255 for 8-bit input, 65535 for
16-bit input and None for floats. Saved files are named after these recipes, so add to them but
never change one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from imgnorm import (
    FixedNormalizer,
    HistogramMatcher,
    ImageNetNormalizer,
    JitterNormalizer,
    MeanImageSubtractor,
    MinMaxNormalizer,
    PerImageNormalizer,
    QuantileNormalizer,
    RobustNormalizer,
    Stretch,
    VGG16MeanSubtractor,
    WhiteningNormalizer,
    ZNormalizer,
)
from tests import map_oracle


class Recipe(NamedTuple):
    make: Callable  # takes the shared parameters
    formula: Callable
    learns: bool = True
    needs_colour: bool = False
    auto: bool = False  # it has max_value="auto"
    brightest_float: float = 1
    matches: bool = False  # it takes each image to a reference's own levels


def _each_channel(function, x, *arguments, **options):
    return function(x, *arguments, axis=(0, *range(2, x.ndim)), keepdims=True, **options)


def _each_image(function, x, *arguments, first=2, **options):
    return function(x, *arguments, axis=tuple(range(first, x.ndim)), keepdims=True, **options)


def _constants(x, *values):
    return np.reshape(values, (-1, *(1,) * (x.ndim - 2)))


def _z(x, seen, full):
    return (x - _each_channel(np.nanmean, seen)) / _each_channel(np.nanstd, seen)


def _z_of_variances(x, seen, full):
    variance = _each_image(np.nanvar, seen, ddof=1).mean(0)
    return (x - _each_image(np.nanmean, seen).mean(0)) / np.sqrt(variance)


def _z_of_stds(x, seen, full):
    return (x - _each_image(np.nanmean, seen).mean(0)) / _each_image(np.nanstd, seen).mean(0)


def _z_clipped(x, seen, full):
    return _z(x.clip(*_each_channel(np.nanpercentile, seen, (10, 85))), seen, full)


def _fixed(x, seen, full):
    rgb = (x[:, [2, 0, 1]] / (full or 1)).clip(0.2, 0.7)  # from GBR
    return (rgb - _constants(x, 0.3, 0.4, 0.5)) / _constants(x, 0.5, 0.25, 0.2)


def _imagenet(x, seen, full):
    mean, std = _constants(x, 0.485, 0.456, 0.406), _constants(x, 0.229, 0.224, 0.225)
    return (x / (full or 1) - mean) / std


def _vgg16(x, seen, full):
    return x[:, ::-1] * 255 / (full or 255) - _constants(x, 103.939, 116.779, 123.68)


def _mean_image(x, seen, full):
    return (x - np.nanmean(seen, 0)) / 4


def _min_max(x, seen, full):
    low, high = _each_channel(np.nanmin, seen), _each_channel(np.nanmax, seen)
    return (x - low) / (high - low) * 2 - 1


def _min_max_percentiles(x, seen, full):
    low, high = _each_channel(np.nanpercentile, seen, (5, 90))
    return ((x - low) / (high - low)).clip(0, 1)


def _per_image_z(x, seen, full):
    return (x - _each_image(np.nanmean, x)) / _each_image(np.nanstd, x)


def _per_image_percentiles(x, seen, full):
    low, high = _each_image(np.nanpercentile, x, (5, 90), first=1)
    return ((x - low) / (high - low)).clip(0, 1)


def _robust(x, seen, full):
    low, median, high = _each_channel(np.nanpercentile, seen, (25, 50, 75))
    return (x - median) / (high - low)


def _per_image_robust(x, seen, full):
    low, median, high = _each_image(np.nanpercentile, x, (25, 50, 75))
    return (x - median) / (high - low)


def _z_log1p(x, seen, full):
    return _z(np.log1p(x / 1), np.log1p(seen / 1), full)


def _robust_stretches(x, seen, full):
    def stretched(images):
        decibels = 10 * np.log10(np.maximum(images[:, 1], 0.25) / 2)
        return np.stack([images[:, 0], decibels, np.sqrt(images[:, 2])], 1)

    return _robust(stretched(x), stretched(seen), full)


def _per_image_asinh(x, seen, full):
    return _per_image_z(np.arcsinh(x / 0.5), None, full)


def _quantiles(x, seen, full):
    return map_oracle.to_uniform(x, seen, 17)


def _matched(x, seen, full):
    return map_oracle.matched(x, seen)


def _matched_nyul(x, seen, full):
    return map_oracle.matched_by_landmarks(x, seen)


def _whitened(x, seen, full):
    return map_oracle.whitened(x, seen)


def _make_jitter(**shared):
    return JitterNormalizer(
        ZNormalizer(**shared),
        max_contrast=0.25,
        max_illumination=0.125,
        scale=0.5,
        mirror=True,
        random_state=7,
    )


def _jitter(x, seen, full):
    return _z(x, seen, full)[..., ::-1] * 0.5


RECIPES = {
    "z": Recipe(ZNormalizer, _z),
    "z_of_variances": Recipe(
        partial(ZNormalizer, std_method="mean_of_variances", ddof=1), _z_of_variances
    ),
    "z_of_stds": Recipe(
        partial(ZNormalizer, std_method="mean_of_stds", max_value="auto"), _z_of_stds, auto=True
    ),
    "z_clipped": Recipe(partial(ZNormalizer, clip_percentiles=(10, 85)), _z_clipped),
    "fixed": Recipe(
        partial(
            FixedNormalizer,
            (0.3, 0.4, 0.5),
            (0.5, 0.25, 0.2),
            max_value="auto",
            input_order="GBR",
            clip_range=(0.2, 0.7),
        ),
        _fixed,
        learns=False,
        needs_colour=True,
        auto=True,
    ),
    "imagenet": Recipe(ImageNetNormalizer, _imagenet, learns=False, needs_colour=True, auto=True),
    "vgg16": Recipe(
        partial(VGG16MeanSubtractor, input_order="RGB"),
        _vgg16,
        learns=False,
        needs_colour=True,
        auto=True,
        brightest_float=255,
    ),
    "mean_image": Recipe(partial(MeanImageSubtractor, std=4), _mean_image),
    "min_max": Recipe(partial(MinMaxNormalizer, (-1, 1)), _min_max),
    "min_max_percentiles": Recipe(
        partial(MinMaxNormalizer, percentiles=(5, 90), clip=True),
        _min_max_percentiles,
    ),
    "per_image_z": Recipe(PerImageNormalizer, _per_image_z, learns=False),
    "per_image_percentiles": Recipe(
        partial(PerImageNormalizer, "minmax", percentiles=(5, 90), per_channel=False, clip=True),
        _per_image_percentiles,
        learns=False,
    ),
    "robust": Recipe(RobustNormalizer, _robust),
    "per_image_robust": Recipe(
        partial(PerImageNormalizer, "robust"), _per_image_robust, learns=False
    ),
    "jitter": Recipe(_make_jitter, _jitter),
    "z_log1p": Recipe(partial(ZNormalizer, stretch="log1p"), _z_log1p),
    "robust_stretches": Recipe(
        partial(RobustNormalizer, stretch=[None, Stretch("db", scale=2, floor=0.25), "sqrt"]),
        _robust_stretches,
        needs_colour=True,
    ),
    "per_image_asinh": Recipe(
        partial(PerImageNormalizer, stretch=Stretch("asinh", scale=0.5)),
        _per_image_asinh,
        learns=False,
    ),
    "quantiles": Recipe(partial(QuantileNormalizer, n_quantiles=17), _quantiles),
    "matched": Recipe(HistogramMatcher, _matched, matches=True),
    "matched_nyul": Recipe(partial(HistogramMatcher, "nyul"), _matched_nyul, matches=True),
    "whitened": Recipe(WhiteningNormalizer, _whitened),
}

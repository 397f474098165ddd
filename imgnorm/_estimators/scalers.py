"""The normalisers that learn a centre and a scale for each channel."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from imgnorm._core import fit_rules, parameters
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES
from imgnorm._core.formula import Formula
from imgnorm._core.messages import report
from imgnorm._core.moments import NOISE
from imgnorm._core.options import Options
from imgnorm._core.statistics import Statistics
from imgnorm._core.stretch import StretchLike, check_stretch
from imgnorm._core.units import Units
from imgnorm._engine.measurements import FitSpec
from imgnorm._estimators.learner import Learner, pixel_attributes
from imgnorm._estimators.step import State

_SPREADS = {"pooled": None, "mean_of_variances": "variance", "mean_of_stds": "std"}


@dataclass(eq=False, repr=False)
class ZNormalizer(Learner, saved_as="ZNormalizer"):
    """Learn each channel's mean and standard deviation, and compute ``(x - mean_) / scale_``.

    Parameters
    ----------
    with_mean : bool, default=True
        Whether to subtract the mean.
    with_std : bool, default=True
        Whether to divide by the standard deviation.
    std_method : {"pooled", "mean_of_variances", "mean_of_stds"}, default="pooled"
        ``"pooled"`` is the true standard deviation of all pixels. The others average each
        image's own mean, and its own variance or standard deviation, as older recipes do.
    ddof : float, default=0
        A variance is divided by the number of pixels minus ``ddof``.
    max_value : float or "auto", default=None
        The input value of full brightness; pixels are divided by it first. ``"auto"`` is 255 for
        uint8, int32 and int64, 65535 for uint16, and 1 for bool and floats.
    clip_percentiles : (float, float) or a pair for each channel, default=None
        Learn these percentiles too, and clip to them before normalising.
        The mean and standard deviation are still those of the unclipped pixels.
    {shared parameters}

    Attributes
    ----------
    mean_, var_, std_ : ndarray of shape (n_channels,)
        NaN for a channel that has had no valid pixel.
    scale_ : ndarray of shape (n_channels,)
        ``std_``, or 1 for a constant channel: one that varies by under about 2e-15 of its value.
    data_min_, data_max_ : ndarray of shape (n_channels,)
        The extremes of the valid pixels.
    low_, high_ : ndarray of shape (n_channels,)
        The values at ``clip_percentiles``, if it is set.
    n_pixels_seen_ : ndarray of shape (n_channels,)
        The valid pixels, each counted by its image's weight.
    n_samples_seen_ : int
        The number of images.
    n_features_in_ : int
        The number of channels.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import ZNormalizer
    >>> X = np.array([0, 2, 4, 6], dtype=np.uint8).reshape(2, 1, 1, 2)
    >>> norm = ZNormalizer().partial_fit(X[:1]).partial_fit(X[1:])
    >>> norm.mean_, norm.var_
    (array([3.]), array([5.]))
    >>> norm.inverse_transform(norm.transform(X), dtype="uint8").ravel()
    array([0, 2, 4, 6], dtype=uint8)
    """

    _: KW_ONLY
    with_mean: bool = True
    with_std: bool = True
    std_method: str = "pooled"
    ddof: float = 0
    max_value: float | str | None = None
    clip_percentiles: ArrayLike | None = None
    stretch: StretchLike = None

    _can_jitter = True
    _decide_what_is_learned = ("std_method", "ddof", "max_value", "clip_percentiles")
    _read_by_transform = ("mean_", "scale_", "low_", "high_")

    def _fit_spec(self) -> FitSpec:
        parameters.check_flag("with_mean", self.with_mean)
        parameters.check_flag("with_std", self.with_std)
        if self.clip_percentiles is not None:
            parameters.check_percentiles("clip_percentiles", self.clip_percentiles)
        return FitSpec(
            Units.for_rgb(self.input_order, parameters.check_max_value(self.max_value)),
            spread=_SPREADS[parameters.check_choice("std_method", self.std_method, [*_SPREADS])],
            ddof=parameters.check_positive("ddof", self.ddof, or_zero=True),
            histogram=self.clip_percentiles is not None,
            stretch=check_stretch(self.stretch),
            has_max_value=True,
        )

    def _attributes(self, statistics: Statistics) -> State:
        pixels = statistics.pixels
        if self.std_method == "pooled":
            mean, variance = pixels.average(), pixels.variance(self.ddof)
            std = np.sqrt(variance)
        else:
            if statistics.image_means is None or statistics.image_spreads is None:
                raise ValueError("the statistics lack image_means or image_spreads. Fit again.")
            mean, spread = statistics.image_means.average(), statistics.image_spreads.average()
            of_stds = self.std_method == "mean_of_stds"
            variance, std = (spread**2, spread) if of_stds else (spread, np.sqrt(spread))
        span = pixels.maximum - pixels.minimum
        if ((span > 0) & (span < 1e-150)).any():
            raise ValueError(
                "The pixels vary by less than 1e-150, so their variance underflows. Rescale them."
            )
        scale = std.copy()
        scale[(span <= NOISE * abs(mean)) | (std == 0)] = 1
        attributes = {"mean_": mean, "var_": variance, "std_": std, "scale_": scale}
        if self.clip_percentiles is not None:
            attributes["low_"], attributes["high_"] = statistics.percentiles(
                "clip_percentiles", self.clip_percentiles
            )
        return attributes | pixel_attributes(statistics)

    def _formula(self, options: Options) -> Formula:
        self._fit_spec()
        self._current_statistics()
        mean = self._learned("mean_")
        scale = self._learned("scale_") if self.with_std else np.ones_like(mean)
        mean = mean if self.with_mean else np.zeros_like(mean)
        parameters.check_per_channel("scale_", scale, positive=True)
        clip = None
        if self.clip_percentiles is not None:
            low, high = self._learned("low_"), self._learned("high_")
            self._check_percentiles(options, low, high)
            clip = ((low - mean) / scale, (high - mean) / scale)
        return self._formula_of(options, mean, scale, clip, is_centred=bool(self.with_mean))


@dataclass(eq=False, repr=False)
class MinMaxNormalizer(Learner, saved_as="MinMaxNormalizer"):
    """Learn each channel's range, and map ``low_..high_`` onto ``feature_range``.

    Parameters
    ----------
    feature_range : (float, float), default=(0, 1)
        The range of the result. A channel that is constant, to about 2e-15 of its value, is not
        scaled, and maps to the lower end. With an integer ``dtype``, a range that goes beyond 1
        is in that type's own levels.
    percentiles : (float, float) or a pair for each channel, default=(0, 100)
        Which percentiles are ``low_`` and ``high_``. They equal ``np.percentile`` for up to
        65,536 distinct values, and so for all 8- and 16-bit data. Beyond that, they
        are within ``2**-8`` of the value, relative, for data within float32's range.
    clip : bool, default=False
        Whether to clip the result to ``feature_range``.
    {shared parameters}

    Attributes
    ----------
    low_, high_ : ndarray of shape (n_channels,)
        The values at ``percentiles``.
    data_min_, data_max_, n_pixels_seen_, n_samples_seen_, n_features_in_
        As for ``ZNormalizer``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import MinMaxNormalizer
    >>> X = np.arange(101, dtype=np.uint16).reshape(1, 1, 1, 101)
    >>> norm = MinMaxNormalizer(percentiles=(2, 98), clip=True).fit(X)
    >>> norm.low_, norm.high_
    (array([2.]), array([98.]))
    >>> norm.transform(X)[0, 0, 0, ::50]
    array([0. , 0.5, 1. ], dtype=float32)
    """

    feature_range: tuple[float, float] = (0, 1)
    _: KW_ONLY
    percentiles: ArrayLike = (0, 100)
    clip: bool = False
    stretch: StretchLike = None

    _decide_what_is_learned = ("percentiles",)
    _read_by_transform = ("low_", "high_")

    def _fit_spec(self) -> FitSpec:
        parameters.check_flag("clip", self.clip)
        parameters.check_interval("feature_range", self.feature_range)
        percentiles = parameters.check_percentiles("percentiles", self.percentiles)
        return FitSpec(
            Units.for_rgb(self.input_order),
            histogram=percentiles != (0, 100),
            stretch=check_stretch(self.stretch),
        )

    def _attributes(self, statistics: Statistics) -> State:
        low, high = statistics.percentiles("percentiles", self.percentiles)
        return {"low_": low, "high_": high} | pixel_attributes(statistics)

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        low = attributes["low_"]
        high = attributes["high_"]
        # Percentiles that tie have an error of their own, which names another cure.
        if fit_rules.tied_percentiles(statistics, low, high) is None:
            finding = fit_rules.coarse_spread(statistics, (low + high) / 2, high - low)
            report(self.on_mismatch, finding)

    def _formula(self, options: Options) -> Formula:
        self._fit_spec()
        low, high = self._learned("low_"), self._learned("high_")
        self._check_percentiles(options, low, high)
        if options.on_mismatch != "ignore":
            self._check_accuracy(self._statistics, {"low_": low, "high_": high})
        bottom, top = (np.array(float(end)) for end in self.feature_range)
        if options.dtype in IMAGE_TYPES and top > 1:
            levels = INTEGER_RANGES[options.dtype][1]
            if top > levels:
                cause = f"{options.dtype} cannot hold feature_range={self.feature_range}."
                report(options.on_mismatch, f"{cause} Keep it within 0..{levels}, or drop dtype.")
            bottom, top = np.array(bottom / levels), np.array(top / levels)
        std = np.where(high - low > NOISE * abs(low), high - low, 1) / (top - bottom)
        clip = (bottom, top) if self.clip else None
        return self._formula_of(options, low - bottom * std, std, clip, is_centred=bool(bottom < 0))


@dataclass(eq=False, repr=False)
class RobustNormalizer(Learner, saved_as="RobustNormalizer"):
    """Learn each channel's median and spread, and compute ``(x - center_) / scale_``.

    It is scikit-learn's ``RobustScaler`` for images, but streams and merges. Hot pixels and other
    outliers do not move it. Its percentiles are as exact as those of ``MinMaxNormalizer``.

    Parameters
    ----------
    spread : {"iqr", "mad"}, default="iqr"
        The distance between the ends of ``quantile_range``, or the median absolute deviation.
    quantile_range : (float, float) or a pair for each channel, default=(25, 75)
        The percentiles for ``"iqr"``.
    unit_variance : bool, default=False
        Whether to adjust the spread so that normally distributed pixels get a variance of 1.
    {shared parameters}

    Attributes
    ----------
    center_ : ndarray of shape (n_channels,)
        The median.
    scale_ : ndarray of shape (n_channels,)
        The spread, with 1 in the place of a spread of 0.
    data_min_, data_max_, n_pixels_seen_, n_samples_seen_, n_features_in_
        As for ``ZNormalizer``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import RobustNormalizer
    >>> X = np.array([10, 11, 12, 13, 60000], dtype=np.uint16).reshape(1, 1, 1, 5)
    >>> norm = RobustNormalizer().fit(X)
    >>> norm.center_, norm.scale_
    (array([12.]), array([2.]))
    """

    _: KW_ONLY
    spread: str = "iqr"
    quantile_range: ArrayLike = (25, 75)
    unit_variance: bool = False
    stretch: StretchLike = None

    _can_jitter = True
    _decide_what_is_learned = ("spread", "quantile_range", "unit_variance")
    _read_by_transform = ("center_", "scale_")

    def _fit_spec(self) -> FitSpec:
        parameters.check_choice("spread", self.spread, ("iqr", "mad"))
        low, high = parameters.check_percentiles("quantile_range", self.quantile_range)
        is_adjusted = parameters.check_flag("unit_variance", self.unit_variance)
        if is_adjusted and self.spread == "iqr" and (np.min(low) == 0 or np.max(high) == 100):
            raise ValueError("unit_variance needs a quantile_range that is inside 0 to 100.")
        return FitSpec(
            Units.for_rgb(self.input_order), histogram=True, stretch=check_stretch(self.stretch)
        )

    def _attributes(self, statistics: Statistics) -> State:
        if statistics.histogram is None:
            raise ValueError("the statistics lack a histogram. Fit again.")
        tables = statistics.histogram.channels
        median = np.clip([table.percentile(50) for table in tables], *statistics.pixels.extremes())
        if self.spread == "mad":
            spread, normal = np.array([table.median_deviation() for table in tables]), ndtri(0.75)
        else:
            low, high = statistics.percentiles("quantile_range", self.quantile_range)
            spread, normal = high - low, np.diff(ndtri(np.divide(self.quantile_range, 100))).ravel()
        scale = spread / (normal if self.unit_variance else 1)
        scale[spread <= NOISE * abs(median)] = 1
        return {"center_": median, "scale_": scale} | pixel_attributes(statistics)

    def _formula(self, options: Options) -> Formula:
        centre, scale = self._learned("center_"), self._learned("scale_")
        parameters.check_per_channel("scale_", scale, positive=True)
        if options.on_mismatch != "ignore":
            self._check_accuracy(self._statistics, {"center_": centre, "scale_": scale})
        return self._formula_of(options, centre, scale, is_centred=True)

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        finding = fit_rules.coarse_spread(statistics, attributes["center_"], attributes["scale_"])
        report(self.on_mismatch, finding)

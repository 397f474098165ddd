"""The normalisers that learn a centre and a scale for each channel."""

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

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

# For each ``std_method``, what is measured of each image by itself.
_SPREADS = {"pooled": None, "mean_of_variances": "variance", "mean_of_stds": "std"}

# The square of a smaller range is close to the least that float64 can hold in full precision.
_SMALLEST_RANGE = 1e-150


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

    if TYPE_CHECKING:
        mean_: np.ndarray = field(init=False)
        var_: np.ndarray = field(init=False)
        std_: np.ndarray = field(init=False)
        scale_: np.ndarray = field(init=False)
        low_: np.ndarray = field(init=False)
        high_: np.ndarray = field(init=False)

    _can_jitter = True
    _decide_what_is_learned = ("std_method", "ddof", "max_value", "clip_percentiles")
    _read_by_transform = ("mean_", "scale_", "low_", "high_")

    def _fit_spec(self) -> FitSpec:
        """Check the parameters, and ask for any statistics of each image, and any histogram."""
        parameters.check_flag("with_mean", self.with_mean)
        parameters.check_flag("with_std", self.with_std)
        if self.clip_percentiles is not None:
            parameters.check_percentiles("clip_percentiles", self.clip_percentiles)
        max_value = parameters.check_max_value(self.max_value)
        std_method = parameters.check_choice("std_method", self.std_method, list(_SPREADS))
        return FitSpec(
            Units.for_rgb(self.input_order, max_value),
            spread=_SPREADS[std_method],
            ddof=parameters.check_positive("ddof", self.ddof, or_zero=True),
            histogram=self.clip_percentiles is not None,
            stretch=check_stretch(self.stretch),
            has_max_value=True,
        )

    def _attributes(self, statistics: Statistics) -> State:
        """Derive the mean and the spread, and any bounds to clip to."""
        mean, variance, std = self._mean_variance_and_std(statistics)
        span = statistics.pixels.maximum - statistics.pixels.minimum
        if ((span > 0) & (span < _SMALLEST_RANGE)).any():
            raise ValueError(
                f"The pixels vary by less than {_SMALLEST_RANGE}, so their variance underflows. "
                "Rescale them."
            )

        # Dividing a constant channel by its rounding noise would blow that noise up.
        is_constant = (span <= NOISE * abs(mean)) | (std == 0)
        scale = np.where(is_constant, 1.0, std)
        attributes = {"mean_": mean, "var_": variance, "std_": std, "scale_": scale}
        if self.clip_percentiles is not None:
            low, high = statistics.percentiles("clip_percentiles", self.clip_percentiles)
            attributes |= {"low_": low, "high_": high}
        return attributes | pixel_attributes(statistics)

    def _mean_variance_and_std(
        self, statistics: Statistics
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute each channel's mean, variance and std, as ``std_method`` defines them."""
        if self.std_method == "pooled":
            variance = statistics.pixels.variance(self.ddof)
            return statistics.pixels.average(), variance, np.sqrt(variance)

        if statistics.image_means is None or statistics.image_spreads is None:
            raise ValueError("the statistics lack image_means or image_spreads. Fit again.")
        mean = statistics.image_means.average()
        spread = statistics.image_spreads.average()
        if self.std_method == "mean_of_stds":
            return mean, spread**2, spread
        return mean, spread, np.sqrt(spread)

    def _formula(self, options: Options) -> Formula:
        """Make the formula ``(x - mean_) / scale_``, clipped if that was asked for."""
        # A bad or changed parameter is reported before the attribute that is missing through it.
        self._fit_spec()
        self._current_statistics()

        mean = self._learned("mean_")
        if not self.with_mean:
            mean = np.zeros_like(mean)
        scale = np.ones_like(mean)
        if self.with_std:
            scale = self._learned("scale_")
            parameters.check_per_channel("scale_", scale, positive=True)

        clip = None
        if self.clip_percentiles is not None:
            low = self._learned("low_")
            high = self._learned("high_")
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

    if TYPE_CHECKING:
        low_: np.ndarray = field(init=False)
        high_: np.ndarray = field(init=False)

    _decide_what_is_learned = ("percentiles",)
    _read_by_transform = ("low_", "high_")

    def _fit_spec(self) -> FitSpec:
        """Check the parameters, and ask for a histogram unless the extremes are enough."""
        parameters.check_flag("clip", self.clip)
        parameters.check_interval("feature_range", self.feature_range)
        percentiles = parameters.check_percentiles("percentiles", self.percentiles)
        return FitSpec(
            Units.for_rgb(self.input_order),
            histogram=percentiles != (0, 100),
            stretch=check_stretch(self.stretch),
        )

    def _attributes(self, statistics: Statistics) -> State:
        """Derive the values at the two percentiles."""
        low, high = statistics.percentiles("percentiles", self.percentiles)
        return {"low_": low, "high_": high} | pixel_attributes(statistics)

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        """Report a range that is narrow beside the histogram's bins."""
        low = attributes["low_"]
        high = attributes["high_"]
        # Percentiles that tie have an error of their own, which names another cure.
        if fit_rules.tied_percentiles(statistics, low, high) is None:
            finding = fit_rules.coarse_spread(statistics, (low + high) / 2, high - low)
            report(self.on_mismatch, finding)

    def _formula(self, options: Options) -> Formula:
        """Make the formula that takes ``low_`` and ``high_`` to the ends of ``feature_range``."""
        self._fit_spec()  # for its checks
        low = self._learned("low_")
        high = self._learned("high_")
        self._check_percentiles(options, low, high)
        if options.on_mismatch != "ignore":
            self._check_accuracy(self._statistics, {"low_": low, "high_": high})

        bottom, top = self._result_range(options)
        varies = high - low > NOISE * abs(low)
        scale = np.where(varies, high - low, 1) / (top - bottom)
        clip = (np.array(bottom), np.array(top)) if self.clip else None
        return self._formula_of(options, low - bottom * scale, scale, clip, is_centred=bottom < 0)

    def _result_range(self, options: Options) -> tuple[float, float]:
        """Return ``feature_range`` in a formula's units, where an integer type spans 0..1."""
        bottom, top = map(float, self.feature_range)
        if options.dtype not in IMAGE_TYPES or top <= 1:
            return bottom, top
        _, largest = INTEGER_RANGES[options.dtype]
        if top > largest:
            cause = f"{options.dtype} cannot hold feature_range={self.feature_range}."
            report(options.on_mismatch, f"{cause} Keep it within 0..{largest}, or drop dtype.")
        return bottom / largest, top / largest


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

    if TYPE_CHECKING:
        center_: np.ndarray = field(init=False)
        scale_: np.ndarray = field(init=False)

    _can_jitter = True
    _decide_what_is_learned = ("spread", "quantile_range", "unit_variance")
    _read_by_transform = ("center_", "scale_")

    def _fit_spec(self) -> FitSpec:
        """Check the parameters, and ask for a histogram."""
        parameters.check_choice("spread", self.spread, ("iqr", "mad"))
        low, high = parameters.check_percentiles("quantile_range", self.quantile_range)
        is_adjusted = parameters.check_flag("unit_variance", self.unit_variance)
        # A normal distribution has no finite minimum or maximum to compare with.
        reaches_an_extreme = np.min(low) == 0 or np.max(high) == 100
        if is_adjusted and self.spread == "iqr" and reaches_an_extreme:
            raise ValueError("unit_variance needs a quantile_range that is inside 0 to 100.")
        return FitSpec(
            Units.for_rgb(self.input_order), histogram=True, stretch=check_stretch(self.stretch)
        )

    def _attributes(self, statistics: Statistics) -> State:
        """Derive the median and the spread from the histogram."""
        if statistics.histogram is None:
            raise ValueError("the statistics lack a histogram. Fit again.")
        tables = statistics.histogram.channels
        # The middle of a coarse bin may lie beyond the extremes, which are known exactly.
        minimum, maximum = statistics.pixels.extremes()
        median = np.clip([table.percentile(50) for table in tables], minimum, maximum)

        # ndtri gives the quantiles of the standard normal distribution.
        if self.spread == "mad":
            spread = np.array([table.median_deviation() for table in tables])
            spread_of_normal = ndtri(0.75)
        else:
            low, high = statistics.percentiles("quantile_range", self.quantile_range)
            spread = high - low
            spread_of_normal = np.diff(ndtri(np.divide(self.quantile_range, 100))).ravel()

        scale = spread / spread_of_normal if self.unit_variance else spread
        is_constant = spread <= NOISE * abs(median)
        scale = np.where(is_constant, 1.0, scale)
        return {"center_": median, "scale_": scale} | pixel_attributes(statistics)

    def _formula(self, options: Options) -> Formula:
        """Make the formula ``(x - center_) / scale_``."""
        centre = self._learned("center_")
        scale = self._learned("scale_")
        parameters.check_per_channel("scale_", scale, positive=True)
        if options.on_mismatch != "ignore":
            self._check_accuracy(self._statistics, {"center_": centre, "scale_": scale})
        return self._formula_of(options, centre, scale, is_centred=True)

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        """Report a spread that is narrow beside the histogram's bins."""
        finding = fit_rules.coarse_spread(statistics, attributes["center_"], attributes["scale_"])
        report(self.on_mismatch, finding)

"""The normalisers that learn a centre and a scale for each channel."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.fit_spec import FitSpec
from imgnorm._core.formula import Formula, Options
from imgnorm._core.moments import NOISE
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Units
from imgnorm._estimators.learner import Learner, pixel_attributes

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
    verbose : bool, default=False
        Whether to show a progress bar while fitting.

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
    clip_percentiles: Any = None

    _can_jitter = True
    _decide_what_is_learned = ("std_method", "ddof", "max_value", "clip_percentiles")
    _read_by_transform = ("mean_", "scale_", "low_", "high_")

    def _fit_spec(self) -> FitSpec:
        parameters.check_flag("with_mean", self.with_mean)
        parameters.check_flag("with_std", self.with_std)
        if self.clip_percentiles is not None:
            parameters.check_percentiles("clip_percentiles", self.clip_percentiles)
        return FitSpec(
            Units(parameters.check_max_value(self.max_value)),
            spread=_SPREADS[parameters.check_choice("std_method", self.std_method, [*_SPREADS])],
            ddof=parameters.check_positive("ddof", self.ddof, or_zero=True),
            histogram=self.clip_percentiles is not None,
            has_max_value=True,
        )

    def _attributes(self, statistics: Statistics) -> dict[str, Any]:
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
        units = self._fit_spec().units
        mean = self._learned("mean_")
        scale = self._learned("scale_") if self.with_std else np.ones_like(mean)
        mean = mean if self.with_mean else np.zeros_like(mean)
        parameters.check_per_channel("scale_", scale, positive=True)
        clip = None
        if self.clip_percentiles is not None:
            low, high = self._learned("low_"), self._learned("high_")
            clip = ((low - mean) / scale, (high - mean) / scale)
        brightest = self._brightest(units)
        adaptable = units.max_value is not None or (brightest or 0) <= 2
        return Formula(
            mean,
            scale,
            options,
            units,
            len(mean),
            clip,
            brightest=brightest,
            has_max_value=adaptable,
        )


@dataclass(eq=False, repr=False)
class MinMaxNormalizer(Learner, saved_as="MinMaxNormalizer"):
    """Learn each channel's range, and map ``low_..high_`` onto ``feature_range``.

    Parameters
    ----------
    feature_range : (float, float), default=(0, 1)
        The range of the result. A channel that is constant, to about 2e-15 of its value, is not
        scaled, and maps to the lower end.
    percentiles : (float, float) or a pair for each channel, default=(0, 100)
        Which percentiles are ``low_`` and ``high_``. They equal ``np.percentile`` for up to
        65,536 distinct float32 values, and so for all 8- and 16-bit data. Beyond that, they
        are within ``2**-8`` of the value, relative.
    clip : bool, default=False
        Whether to clip the result to ``feature_range``.
    {shared parameters}
    verbose : bool, default=False
        Whether to show a progress bar while fitting.

    Attributes
    ----------
    low_, high_ : ndarray of shape (n_channels,)
        The values at ``percentiles``.
    data_min_, data_max_ : ndarray of shape (n_channels,)
        The extremes of the valid pixels.
    n_pixels_seen_ : ndarray of shape (n_channels,)
        The valid pixels, each counted by its image's weight.
    n_samples_seen_ : int
        The number of images.
    n_features_in_ : int
        The number of channels.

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
    percentiles: Any = (0, 100)
    clip: bool = False

    _decide_what_is_learned = ("percentiles",)
    _read_by_transform = ("low_", "high_")

    def _fit_spec(self) -> FitSpec:
        parameters.check_flag("clip", self.clip)
        parameters.check_interval("feature_range", self.feature_range)
        percentiles = parameters.check_percentiles("percentiles", self.percentiles)
        return FitSpec(histogram=percentiles != (0, 100))

    def _attributes(self, statistics: Statistics) -> dict[str, Any]:
        low, high = statistics.percentiles("percentiles", self.percentiles)
        return {"low_": low, "high_": high} | pixel_attributes(statistics)

    def _formula(self, options: Options) -> Formula:
        self._fit_spec()
        low, high = self._learned("low_"), self._learned("high_")
        bottom, top = (np.array(float(end)) for end in self.feature_range)
        std = np.where(high - low > NOISE * abs(low), high - low, 1) / (top - bottom)
        return Formula(
            low - bottom * std,
            std,
            options,
            Units(),
            n_channels=len(low),
            clip=(bottom, top) if self.clip else None,
            brightest=self._brightest(Units()),
            has_max_value=False,
        )

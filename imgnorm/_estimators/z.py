"""Mean 0 and standard deviation 1 in each channel."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.formula import Formula, Options
from imgnorm._core.moments import NOISE
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Units
from imgnorm._core.wanted import Wanted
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

    def _wanted(self) -> Wanted:
        parameters.check_flag("with_mean", self.with_mean)
        parameters.check_flag("with_std", self.with_std)
        if self.clip_percentiles is not None:
            parameters.check_percentiles("clip_percentiles", self.clip_percentiles)
        return Wanted(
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
        units = self._wanted().units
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

"""Mapping each channel's range onto another."""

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

    def _wanted(self) -> Wanted:
        parameters.check_flag("clip", self.clip)
        parameters.check_interval("feature_range", self.feature_range)
        percentiles = parameters.check_percentiles("percentiles", self.percentiles)
        return Wanted(histogram=percentiles != (0, 100))

    def _attributes(self, statistics: Statistics) -> dict[str, Any]:
        low, high = statistics.percentiles("percentiles", self.percentiles)
        return {"low_": low, "high_": high} | pixel_attributes(statistics)

    def _formula(self, options: Options) -> Formula:
        self._wanted()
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

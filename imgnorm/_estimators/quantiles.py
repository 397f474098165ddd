"""``QuantileNormalizer``, which gives each channel a uniform or a normal distribution."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from imgnorm._core import fit_rules, parameters
from imgnorm._core.distributions import OUTPUT_DISTRIBUTIONS, QuantileTable
from imgnorm._core.formula import Formula
from imgnorm._core.messages import report
from imgnorm._core.options import Options
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Units
from imgnorm._engine.measurements import FitSpec
from imgnorm._estimators.learner import Learner, pixel_attributes
from imgnorm._estimators.step import State


@dataclass(eq=False, repr=False)
class QuantileNormalizer(Learner, saved_as="QuantileNormalizer"):
    """Map each channel to a uniform or a normal distribution, by the whole dataset's quantiles.

    It equals scikit-learn's ``QuantileTransformer(subsample=None)`` on a table of the pixels, but
    it streams and merges. Values beyond those that were fitted are clipped. A channel that was
    constant maps that value, and any below it, to the lowest result.

    Parameters
    ----------
    output_distribution : {"uniform", "normal"}, default="uniform"
        The result is in 0..1, or is standard normal and within 5.2 of 0.
    n_quantiles : int, default=1000
        The number of quantiles to learn. There are never more than there were pixels.
    {shared parameters}

    Attributes
    ----------
    quantiles_ : ndarray of shape (n_quantiles, n_channels)
        The values at ``references_``. They are as exact as the percentiles of ``MinMaxNormalizer``.
    references_ : ndarray of shape (n_quantiles,)
        Evenly spaced shares from 0 to 1.
    n_quantiles_ : int
        The number of quantiles that were learned.
    data_min_, data_max_, n_pixels_seen_, n_samples_seen_, n_features_in_
        As for ``ZNormalizer``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import QuantileNormalizer
    >>> X = np.array([1, 2, 3, 50, 60000], dtype=np.uint16).reshape(1, 1, 1, 5)
    >>> QuantileNormalizer().fit_transform(X).ravel()
    array([0.  , 0.25, 0.5 , 0.75, 1.  ], dtype=float32)
    """

    output_distribution: str = "uniform"
    _: KW_ONLY
    n_quantiles: int = 1000

    if TYPE_CHECKING:
        quantiles_: np.ndarray = field(init=False)
        references_: np.ndarray = field(init=False)

    _decide_what_is_learned = ("n_quantiles",)
    _read_by_transform = ("quantiles_",)

    @property
    def n_quantiles_(self) -> int:
        return len(self.references_)

    def _fit_spec(self) -> FitSpec:
        """Check the parameters, and ask for a histogram."""
        parameters.check_choice(
            "output_distribution", self.output_distribution, OUTPUT_DISTRIBUTIONS
        )
        if parameters.check_count("n_quantiles", self.n_quantiles) < 2:
            raise ValueError("n_quantiles must be at least 2: the minimum and the maximum.")
        return FitSpec(Units.for_rgb(self.input_order), histogram=True)

    def _attributes(self, statistics: Statistics) -> State:
        """Read evenly spaced quantiles off each channel's histogram."""
        if statistics.histogram is None:
            raise ValueError("the statistics lack a histogram. Fit again.")
        tables = statistics.histogram.channels
        n_pixels = max(table.cumulative().max(initial=1) for table in tables)
        references = np.linspace(0, 1, min(self.n_quantiles, round(n_pixels)))
        quantiles = np.stack([table.percentiles(100 * references) for table in tables], axis=1)

        # The histogram's bins may be coarse, but the extremes are known exactly.
        minimum, maximum = statistics.pixels.extremes()
        quantiles = np.maximum.accumulate(quantiles.clip(minimum, maximum))
        quantiles[-1] = maximum
        quantiles[0] = minimum
        return {"quantiles_": quantiles, "references_": references} | pixel_attributes(statistics)

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        """Report a histogram whose bins are too wide to tell the quantiles apart."""
        report(self.on_mismatch, fit_rules.coarse_quartiles(statistics))

    def _has_learned_enough(self) -> bool:
        """Tell whether every channel has had a valid pixel."""
        return hasattr(self, "quantiles_") and not np.isnan(self.quantiles_).any()

    def _formula(self, options: Options) -> Formula:
        """Check ``quantiles_``, which may have been edited, and make the formula of its curve."""
        n_channels = len(self._learned("data_min_"))
        quantiles = parameters.check_numbers("quantiles_", self.quantiles_)
        has_right_shape = quantiles.shape == (self.n_quantiles_, n_channels)
        if not (has_right_shape and (np.diff(quantiles, axis=0) >= 0).all()):
            raise ValueError(
                f"quantiles_ must have a column of {self.n_quantiles_} numbers for each channel, "
                "in ascending order."
            )
        if options.on_mismatch != "ignore":
            self._check_accuracy(self._statistics, {})
        method = self.output_distribution
        identity = self._formula_of(
            options, np.zeros(n_channels), np.ones(n_channels), is_centred=method == "normal"
        )
        table = QuantileTable.of_rows(method, list(quantiles.T), [self.references_] * n_channels)
        return replace(identity, quantiles=table)

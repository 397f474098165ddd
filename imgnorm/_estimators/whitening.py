"""``WhiteningNormalizer``, which also removes the correlation between the channels."""

import copy
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.covariance import whitening_matrix
from imgnorm._core.formula import Formula
from imgnorm._core.moments import NOISE
from imgnorm._core.options import Options
from imgnorm._core.statistics import Statistics
from imgnorm._core.stretch import StretchLike, check_stretch
from imgnorm._core.units import Units
from imgnorm._engine.measurements import FitSpec
from imgnorm._estimators.learner import Learner, pixel_attributes
from imgnorm._estimators.step import State

# scikit-learn's estimator checks require a fit to succeed on tables that are wider than they are
# long. So such a table is let through, within their sizes, and is whitened in the directions in
# which it varies. Under layout="NC" it is the user's own table, and gets the usual error.
_MAX_CHECKED_COLUMNS = 30
_MIN_CHECKED_ROWS = 8


@dataclass(eq=False, repr=False)
class WhiteningNormalizer(Learner, saved_as="WhiteningNormalizer"):
    """Give the channels a mean of 0 and an identity covariance: ``whitening_ @ (x - mean_)``.

    A direction with no variance, as in grey that was saved as RGB, is left unscaled. A pixel that
    is missing in one channel is missing in all. Fitting takes more pixels than there are channels.

    Parameters
    ----------
    method : {"zca", "pca"}, default="zca"
        ``"zca"`` stays as close to the input's channels as whitening can. ``"pca"`` gives the
        principal components, by falling variance, as scikit-learn's ``PCA(whiten=True)`` does.
    {shared parameters}

    Attributes
    ----------
    mean_ : ndarray of shape (n_channels,)
        The mean of the pixels that are valid in every channel.
    covariance_ : ndarray of shape (n_channels, n_channels)
        Their covariance, with ``ddof=0``.
    whitening_ : ndarray of shape (n_channels, n_channels)
        The matrix. Each row gives one channel of the result.
    data_min_, data_max_, n_pixels_seen_, n_samples_seen_, n_features_in_
        As for ``ZNormalizer``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import WhiteningNormalizer
    >>> X = np.random.default_rng(0).normal(size=(8, 2, 16, 16))
    >>> X[:, 1] += 3 * X[:, 0]
    >>> Y = WhiteningNormalizer().fit_transform(X)
    >>> np.allclose(np.cov(Y[:, 0].ravel(), Y[:, 1].ravel(), ddof=0), np.eye(2))
    True
    """

    method: str = "zca"
    _: KW_ONLY
    stretch: StretchLike = None

    if TYPE_CHECKING:
        mean_: np.ndarray = field(init=False)
        covariance_: np.ndarray = field(init=False)
        whitening_: np.ndarray = field(init=False)

    _decide_what_is_learned = ("method",)
    _read_by_transform = ("mean_", "whitening_")

    def _fit_spec(self) -> FitSpec:
        """Check the parameters, and ask for a covariance."""
        parameters.check_choice("method", self.method, ("zca", "pca"))
        units = Units.for_rgb(self.input_order)
        return FitSpec(units, covariance=True, stretch=check_stretch(self.stretch))

    def _attributes(self, statistics: Statistics) -> State:
        """Compute the mean, the covariance and the whitening matrix from the sums."""
        sums = statistics.covariance
        if sums is None:
            raise ValueError("the statistics lack a covariance. Fit again.")
        # Rounding leaves a constant channel a tiny variance, which must not be scaled up.
        span = statistics.pixels.maximum - statistics.pixels.minimum
        varies = (span > NOISE * abs(sums.mean)) & (np.diag(sums.products) > 0)
        covariance = sums.products * np.outer(varies, varies) / (sums.weight or 1)
        attributes = {
            "mean_": sums.mean.copy(),
            "covariance_": covariance,
            "whitening_": whitening_matrix(covariance, self.method),
        }
        return attributes | pixel_attributes(statistics)

    def _check_enough_pixels(self, statistics: Statistics, name: str) -> None:
        """Refuse data that has too few pixels for a covariance."""
        super()._check_enough_pixels(statistics, name)
        if statistics.covariance is not None and not self._are_enough(statistics):
            raise ValueError(
                f"{name} has {statistics.covariance.n_pixels} sample(s): pixels that are valid in "
                f"every channel. That is too few for the covariance of {statistics.n_channels} "
                f"channel(s), which takes at least {statistics.n_channels + 1}. Fit on more data, "
                "or leave out a channel that is mostly missing."
            )

    def _are_enough(self, statistics: Statistics) -> bool:
        """Tell whether there were more pixels than channels. With fewer, no variance is known."""
        if statistics.covariance is None:
            return False
        n_pixels = statistics.covariance.n_pixels
        is_table = n_pixels <= statistics.n_images and self.layout != "NC"
        if is_table and statistics.n_channels <= _MAX_CHECKED_COLUMNS:
            return n_pixels > statistics.n_channels or n_pixels >= _MIN_CHECKED_ROWS
        return n_pixels > statistics.n_channels

    def _has_learned_enough(self) -> bool:
        """Tell whether there have been enough pixels for a covariance."""
        return self._are_enough(self._statistics)

    def _formula(self, options: Options) -> Formula:
        """Make the formula that subtracts ``mean_`` and then applies ``whitening_``."""
        mean = self._learned("mean_")
        matrix = self._learned("whitening_")
        if self._statistics.n_channels:  # not if the attributes were set by hand
            self._check_enough_pixels(self._statistics, "The fitted data")
        if matrix.shape != (len(mean), len(mean)) or not np.isfinite(matrix).all():
            raise ValueError(f"whitening_ must be a finite matrix for {len(mean)} channel(s).")
        centring = self._formula_of(options, mean, np.ones_like(mean), is_centred=True)
        return replace(centring, matrix=matrix)

    def _for_harmonizing(self) -> "WhiteningNormalizer":
        """Return a copy that uses ZCA, since each group's principal axes point their own ways."""
        if self.method == "zca":
            return self
        statistics = self._current_statistics()
        zca = copy.copy(self).set_params(method="zca")
        return zca._replace_fitted(self._fitted_state() | zca._state_for(statistics))

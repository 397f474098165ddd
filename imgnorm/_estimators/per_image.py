"""Normalising each image by its own statistics."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from sklearn.utils.metaestimators import available_if

from imgnorm._core import parameters
from imgnorm._core.formula import Formula, Options, OwnStatistics
from imgnorm._core.units import Units
from imgnorm._estimators.base import Normalizer


@dataclass(eq=False, repr=False)
class PerImageNormalizer(Normalizer, saved_as="PerImageNormalizer"):
    """Normalise each image by its own statistics. It works without fitting, and has no inverse.

    Parameters
    ----------
    method : {"z", "minmax"}, default="z"
        Give each image mean 0 and standard deviation 1, or map its ``percentiles`` onto 0..1.
        A constant image becomes 0.
    percentiles : (float, float), default=(0, 100)
        The range that ``"minmax"`` maps, and that ``clip`` clips to. They are exact.
    per_channel : bool, default=True
        If False, an image's channels share their statistics.
    clip : bool, default=False
        Whether to clip each image to its ``percentiles``. Statistics are of the unclipped pixels.
    {shared parameters}

    Attributes
    ----------
    n_features_in_ : int
        The number of channels that ``fit`` saw.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import PerImageNormalizer
    >>> X = np.array([[[0, 2]], [[100, 200]]], dtype=np.uint8)
    >>> PerImageNormalizer(layout="NHW").transform(X).ravel()
    array([-1.,  1., -1.,  1.], dtype=float32)
    """

    method: str = "z"
    _: KW_ONLY
    percentiles: tuple[float, float] = (0, 100)
    per_channel: bool = True
    clip: bool = False

    # Absent, not failing, so that a Pipeline knows that it cannot invert either.
    inverse_transform = available_if(lambda self: False)(Normalizer.inverse_transform)

    def _formula(self, options: Options) -> Formula:
        own = OwnStatistics(
            parameters.check_choice("method", self.method, ("z", "minmax")),
            parameters.check_percentiles("percentiles", self.percentiles),
            parameters.check_flag("per_channel", self.per_channel),
            parameters.check_flag("clip", self.clip),
        )
        return Formula(np.zeros(()), np.ones(()), options, Units(), own_statistics=own)

"""The base of the normalisers that learn from data."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from imgnorm._core import parameters
from imgnorm._core.formula import Units
from imgnorm._core.saved import summary_from_plain, summary_to_plain
from imgnorm._core.summary import Summary
from imgnorm._engine.fit import fit, no_data
from imgnorm._engine.survey import Survey
from imgnorm._estimators.base import Normalizer
from imgnorm._inputs.ranges import expected_brightest

Self = TypeVar("Self", bound="Learner")


@dataclass(eq=False, repr=False)
class Learner(Normalizer):
    """A subclass says what to measure, and which attributes follow from the ``Summary``."""

    _: KW_ONLY
    verbose: bool = False

    def _wanted(self) -> dict[str, Any]:
        """Check the parameters of this class, and give the fields of its ``Survey``."""
        raise NotImplementedError

    def _attributes(self, summary: Summary) -> dict[str, Any]:
        raise NotImplementedError

    def fit(self: Self, X: Any, y: Any = None, sample_weight: Any = None, mask: Any = None) -> Self:
        """Learn afresh, in one pass and bounded memory. A call that raises changes nothing.

        Parameters
        ----------
        X : images
            Anything that ``transform`` takes, or a DataLoader, Dataset, generator or Dask bag,
            which is read once.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_images,), default=None
            How many times each image counts.
        mask : array-like of bool, default=None
            False on pixels to leave out. It has X's axes, or those without C; a list for a list.

        Returns
        -------
        self
        """
        return self._replace_fitted(self._learn(X, sample_weight, mask, resume=False))

    def partial_fit(
        self: Self, X: Any, y: Any = None, sample_weight: Any = None, mask: Any = None
    ) -> Self:
        """Learn from more data. Any split into chunks gives the result of ``fit``, to rounding.

        Parameters
        ----------
        X : images
            As for ``fit``. Height and width may differ from earlier calls.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_images,), default=None
            How many times each image counts.
        mask : array-like of bool, default=None
            False on pixels to leave out.

        Returns
        -------
        self
        """
        return self._replace_fitted(self._learn(X, sample_weight, mask, resume=True))

    def _survey(self) -> Survey:
        return Survey(self._options(), self._backend(), owner=type(self).__name__, **self._wanted())

    def _learn(self, X: Any, sample_weight: Any, mask: Any, resume: bool) -> dict[str, Any]:
        """The fitted state after X. Nothing is changed here."""
        survey = self._survey()
        survey.backend.check_device()
        earlier = getattr(self, "_summary", Summary()) if resume else Summary()
        columns = self._columns_of(X, resume=earlier.n_images > 0)
        summary = fit(survey, earlier, X, sample_weight, mask, bool(self.verbose))
        if not resume and summary.n_images == 0:
            raise no_data()
        if not resume and summary.is_blank:
            raise ValueError(
                "X has no valid pixel: every one is missing, or has a sample_weight of zero. "
                "Check nodata, mask and the weights."
            )
        if summary.n_images == earlier.n_images:
            return self._fitted_state()
        return self._state_for(summary) | columns

    def _state_for(self, summary: Summary) -> dict[str, Any]:
        return {
            "_summary": summary,
            "n_features_in_": summary.n_channels,
            "n_samples_seen_": summary.n_images,
            **self._attributes(summary),
        }

    def _merged_state(self, fitted: list[Any]) -> dict[str, Any]:
        if not fitted:
            raise NotFittedError("None of these normalisers has seen any data. Fit one first.")
        summary = self._survey().merge(*[each._summary for each in fitted])
        return fitted[0]._columns_of(None, resume=True) | self._state_for(summary)

    def _learned(self, name: str) -> np.ndarray:
        """A fitted array that is about to be used, so every channel must have a value."""
        if not hasattr(self, name):
            raise NotFittedError(
                f"This {type(self).__name__} has not learned {name} yet. "
                "Call fit or partial_fit first."
            )
        array = parameters.check_numbers(name, getattr(self, name))
        unknown = ~np.isfinite(array).reshape(len(array), -1).any(1)
        if unknown.any():
            raise ValueError(
                f"Channel(s) {np.flatnonzero(unknown).tolist()} had no valid pixel, or too few, "
                f"so {name} is unknown. Fit on more data, or leave them out."
            )
        return array

    def _brightest(self, units: Units) -> float | None:
        return expected_brightest(getattr(self, "_summary", Summary()), units)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_summary" in state:
            state["_summary"] = summary_to_plain(state["_summary"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_summary" in state:
            self._summary = summary_from_plain(state["_summary"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = True
        return tags


def pixel_attributes(summary: Summary) -> dict[str, Any]:
    moments = summary.statistics["pixels"]
    minimum, maximum = moments.extremes()
    whole = (moments.weight == np.rint(moments.weight)).all() and moments.weight.max() < 2**63
    n_pixels = moments.weight.astype(np.int64 if whole else np.float64)
    return {"data_min_": minimum, "data_max_": maximum, "n_pixels_seen_": n_pixels}

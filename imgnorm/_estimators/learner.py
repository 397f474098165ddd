"""The base of the normalisers that learn from data."""

from dataclasses import KW_ONLY, dataclass, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from imgnorm._backends.backend import Backend
from imgnorm._core import brightness, parameters
from imgnorm._core.arrays import keep
from imgnorm._core.fit_spec import FitSpec
from imgnorm._core.formula import Options
from imgnorm._core.serialization import statistics_from_plain, statistics_to_plain
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.units import Units
from imgnorm._engine.fit import Accumulator
from imgnorm._estimators.base import Normalizer, no_data
from imgnorm._estimators.plan_cache import IMMUTABLE_TYPES
from imgnorm._estimators.step import lock_of
from imgnorm._sources import open_source

Self = TypeVar("Self", bound="Learner")

_SAVED_STATISTICS = "_summary"  # their key in a pickle

# Checking the parameters takes as long as measuring an image, so plain ones are checked once.
_checked: dict[Any, tuple[FitSpec, Options, Backend]] = {}


@dataclass(eq=False, repr=False)
class Learner(Normalizer):
    """A subclass says what to measure, and which attributes follow from the ``Statistics``."""

    _: KW_ONLY
    verbose: bool = False

    _private_state: ClassVar[tuple[str, ...]] = ("_statistics", *Normalizer._notes)
    # For JSON files, in which an edit must either take effect or be refused.
    _decide_what_is_learned: ClassVar[tuple[str, ...]] = ()  # parameters
    _read_by_transform: ClassVar[tuple[str, ...]] = ()  # attributes

    def _fit_spec(self) -> FitSpec:
        """Check the parameters of this class, and say what they need measured."""
        raise NotImplementedError

    def _attributes(self, statistics: Statistics) -> dict[str, Any]:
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

        The arguments are those of ``fit``. Height and width may differ from earlier calls.
        """
        with lock_of(self):
            return self._replace_fitted(self._learn(X, sample_weight, mask, resume=True))

    def _accumulator(self, earlier: Statistics = NOTHING, sample_weight: Any = None) -> Accumulator:
        """Making one checks every parameter."""
        kind: type = type(self)
        values = attrgetter(*_parameter_names(kind))(self)
        key = (kind, values, tuple(map(type, values)))
        is_plain = IMMUTABLE_TYPES.issuperset(key[2])
        settings = _checked.get(key) if is_plain else None
        if settings is None:
            settings = self._fit_spec(), self._options(), self._backend()
            if is_plain:
                keep(_checked, key, settings)
        return Accumulator(*settings, kind.__name__, earlier, sample_weight)

    def _learn(self, X: Any, sample_weight: Any, mask: Any, resume: bool) -> dict[str, Any]:
        """The fitted state after X. Nothing is changed here."""
        earlier = self._statistics if resume else NOTHING
        accumulator = self._accumulator(earlier, sample_weight)
        accumulator.backend.check_device()
        columns = self._columns_of(X, resume=earlier.n_images > 0)
        source = open_source(X, self.layout, key=accumulator.options.key)
        if self.verbose:
            with source.progress_bar(accumulator):
                source.measure(accumulator, mask)
                statistics = accumulator.total()
        else:
            source.measure(accumulator, mask)
            statistics = accumulator.total()
        if not resume and statistics.n_images == 0:
            raise no_data()
        if not resume and not statistics.pixels.weight.any():
            raise ValueError(
                "X has no valid pixel: every one is missing, or has a sample_weight of zero. "
                "Check nodata, mask and the weights."
            )
        if statistics.n_images == earlier.n_images:
            return self._fitted_state()
        return self._state_for(statistics) | columns

    def _state_for(self, statistics: Statistics) -> dict[str, Any]:
        attributes = self._attributes(statistics)
        if "low_" in attributes:
            statistics.warn_of_ties(attributes["low_"], attributes["high_"])
        return {
            "_statistics": statistics,
            "n_features_in_": statistics.n_channels,
            "n_samples_seen_": statistics.n_images,
            **attributes,
        }

    def _merged_state(self, fitted: list[Any]) -> dict[str, Any]:
        if not fitted:
            raise NotFittedError("None of these normalisers has seen any data. Fit one first.")
        parts = [each._statistics for each in fitted]
        statistics = self._accumulator().spec.merged(parts)
        brightness.warn_if_units_differ(parts)
        return fitted[0]._columns_of(None, resume=True) | self._state_for(statistics)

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
        return brightness.of_statistics(self._statistics, units)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_statistics" in state:
            state[_SAVED_STATISTICS] = statistics_to_plain(state.pop("_statistics"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _SAVED_STATISTICS in state:
            self._statistics = statistics_from_plain(self.__dict__.pop(_SAVED_STATISTICS))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = True
        return tags


@lru_cache(maxsize=64)
def _parameter_names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def pixel_attributes(statistics: Statistics) -> dict[str, Any]:
    moments = statistics.pixels
    minimum, maximum = moments.extremes()
    counts = moments.weight.tolist()
    is_whole = all(map(float.is_integer, counts)) and max(counts) < 2**63
    n_pixels = moments.weight.astype(np.int64 if is_whole else np.float64)
    return {"data_min_": minimum, "data_max_": maximum, "n_pixels_seen_": n_pixels}

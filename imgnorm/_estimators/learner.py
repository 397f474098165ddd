"""``Learner``, the base of the normalisers that learn from data.

What one has learned is its ``Statistics``. The public attributes, such as ``mean_``, are derived
from those.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from imgnorm._core import fit_rules, migrations, parameters, serialization
from imgnorm._core.arrays import cache_put, form_of, to_numpy
from imgnorm._core.formula import Formula
from imgnorm._core.messages import report
from imgnorm._core.options import Options
from imgnorm._core.ranges import OVERSHOOT, UNDERSHOOT, Expected
from imgnorm._core.serialization import check_keys, read_count
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.typing import Images
from imgnorm._core.units import Units
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.measurements import FitSpec
from imgnorm._estimators import caches
from imgnorm._estimators.base import CHANNELS, NAMES, Normalizer
from imgnorm._estimators.persistence import read_attributes
from imgnorm._estimators.step import State, is_fitted_name, no_data
from imgnorm._formats.json_text import decode, encode
from imgnorm._sources import open_source
from imgnorm._sources.array import ArraySource

Self = TypeVar("Self", bound="Learner")

_SAVED_STATISTICS = "_summary"  # their key in a pickle


@dataclass(eq=False, repr=False)
class Learner(Normalizer):
    """A subclass says what to measure, and which attributes follow from the ``Statistics``."""

    _: KW_ONLY
    verbose: bool = False

    if TYPE_CHECKING:  # Only for editors: at run time, these must not become fields.
        n_samples_seen_: int = field(init=False)
        n_pixels_seen_: np.ndarray = field(init=False)
        data_min_: np.ndarray = field(init=False)
        data_max_: np.ndarray = field(init=False)

    _private_state: ClassVar[tuple[str, ...]] = ("_statistics", "_learned_with", *Normalizer._notes)
    # The parameters that say what the statistics mean, and their values when those were learned.
    _decide_what_is_learned: ClassVar[tuple[str, ...]] = ()
    _learned_with = cast(Mapping[str, Any], MappingProxyType({}))
    # The attributes that ``transform`` reads. They are the ones that may be edited in JSON.
    _read_by_transform: ClassVar[tuple[str, ...]] = ()
    # The last of the derived attributes. If it has been set, so have the others.
    _derived_last: ClassVar = "n_pixels_seen_"

    def _fit_spec(self) -> FitSpec:
        """Check the parameters of this class, and say what they need measured."""
        raise NotImplementedError

    def _attributes(self, statistics: Statistics) -> State:
        """Derive the public fitted attributes from the statistics."""
        raise NotImplementedError

    def fit(
        self: Self,
        X: Images,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        mask: Images | None = None,
    ) -> Self:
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
        self: Self,
        X: Images,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        mask: Images | None = None,
    ) -> Self:
        """Learn from more data. Any split into chunks gives the result of ``fit``, to rounding.

        The arguments are those of ``fit``. Height and width may differ from earlier calls.
        """
        with caches.lock_of(self):
            if type(X) is np.ndarray and sample_weight is None and mask is None:
                return self._replace_fitted(self._learn_array(X))
            return self._replace_fitted(self._learn(X, sample_weight, mask, resume=True))

    def _learn_array(self, x: np.ndarray) -> State:
        """Return the fitted state after x, by a shortcut if the last calls had such arrays.

        The shortcut leaves ``mean_`` and the rest to be derived on first use. Deriving them in
        each call would take a 224×224 image three times as long.
        """
        run = caches.current_run(self, self._statistics)
        form = form_of(x)
        add_array = run.functions.get(form)
        if add_array is not None:
            statistics = add_array(x, run.statistics)
            run.statistics = statistics
            return run.state | {"_statistics": statistics, "n_samples_seen_": statistics.n_images}

        was_fitted = self._statistics.n_images > 0
        state = self._learn(x, None, None, resume=True)
        if was_fitted and "_statistics" in state:
            run.statistics = state["_statistics"]
            lasting = (*self._private_state, *CHANNELS)
            run.state = {name: state[name] for name in lasting if name in state}
            if form not in run.functions and self._may_skip_checks(run):
                cache_put(run.functions, form, self._accumulator().shortcut_for(x))
        return state

    def _may_skip_checks(self, run: caches.Run) -> bool:
        """Tell whether more integer images can be added without checking them or the parameters."""
        # Data within 0..1 may be floats and black frames, which brighter integers must not join.
        has_seen_integers = run.statistics.pixels.maximum.max() > OVERSHOOT
        is_range_settled = has_seen_integers or self._learned_with.get("max_value") is not None
        return is_range_settled and caches.is_immutable(run.params)

    def _in_colour(self: Self) -> Self:
        """Return an RGB copy if only grey files were fitted, and else this normaliser."""
        if not self._statistics.grey:
            return self
        state = self._state_for(self._statistics.take((0, 0, 0)), lazily=True)
        return copy.copy(self)._replace_fitted(state)

    def _for_harmonizing(self: Self) -> Self:
        """Return the normaliser whose results mean the same as those of another group's."""
        return self

    def _requires_fit(self) -> bool:
        """Say that ``transform`` needs a fit first."""
        return True

    def _units(self) -> Units:
        """Return the units from the parameters alone, since there may be no formula yet."""
        return self._fit_spec().units

    def _settings(self) -> caches.Settings:
        """Check all the parameters, and return them as an accumulator takes them."""
        options = self._options()
        spec = self._fit_spec()._replace(on_mismatch=options.on_mismatch)
        return spec, options, self._backend()

    def _accumulator(self, earlier: Statistics = NOTHING, weights: object = None) -> Accumulator:
        """Make an accumulator that goes on from ``earlier``. That checks every parameter."""
        # A learned mean image keeps its channel order, which no parameter need show.
        order = self._learned_with.get("model_order")
        settings = caches.cached_settings(self, order, self._settings)
        return Accumulator(*settings, type(self).__name__, earlier, weights)

    def _learn(self, X: Images, sample_weight: object, mask: object, resume: bool) -> State:
        """Return the fitted state after X, without changing the normaliser.

        With ``resume``, X adds to what has been learned, as in ``partial_fit``.
        """
        earlier = self._current_statistics() if resume else NOTHING
        was_fitted = earlier.n_images > 0
        accumulator = self._accumulator(earlier, sample_weight)
        names = self._measure(X, accumulator, mask, resume=was_fitted)
        statistics = accumulator.finish()

        if resume:
            if statistics.n_images == earlier.n_images:
                return self._fitted_state()
            # Finding percentiles after each small image would take 1.5 times as long.
            lazily = was_fitted and statistics.histogram is not None
            return self._state_for(statistics, lazily=lazily) | names

        # Only a whole fit is judged so, since after partial_fit more data may come.
        if statistics.n_images == 0:
            raise no_data()
        self._check_enough_pixels(statistics, "X")
        state = self._state_for(statistics) | names
        self._check_accuracy(statistics, state)
        return state

    def _check_enough_pixels(self, statistics: Statistics, name: str) -> None:
        """Check that a whole fit has had something to learn from."""
        if not statistics.pixels.weight.any():
            raise ValueError(
                f"{name} has no valid pixel: every one is missing, or has a sample_weight of zero. "
                "Check nodata, mask and the weights."
            )

    def _check_accuracy(self, statistics: Statistics, attributes: State) -> None:
        """Report fitted attributes that the statistics are too coarse to give."""

    def _measure(self, X: Images, accumulator: Accumulator, mask: object, resume: bool) -> State:
        """Give X to the accumulator, and return the state that names its channels."""
        accumulator.backend.check_device()
        units = accumulator.spec.units
        if resume:
            accumulator.names = self._names(units)
        source = open_source(X, self.layout, key=accumulator.options.key)
        accumulator.gets_one_batch = type(source) is ArraySource
        progress_bar = source.progress_bar(accumulator) if self.verbose else nullcontext()
        with progress_bar:
            source.measure(accumulator, mask)
            accumulator.flush()
        return self._names_after(X, accumulator.names, units, resume)

    def _state_for(self, statistics: Statistics, *, lazily: bool = False) -> State:
        """Return the fitted state for these statistics.

        With ``lazily``, the derived attributes are left out until one of them is asked for.
        """
        state = {
            "_statistics": statistics,
            "_learned_with": self._meaning_now(),
            "n_features_in_": statistics.n_channels,
            "n_samples_seen_": statistics.n_images,
        }
        if lazily:
            return state
        return state | self._attributes(statistics)

    def _is_lazy(self, state: State) -> bool:
        """Tell whether a state has statistics whose attributes are yet to be derived."""
        return "_statistics" in state and self._derived_last not in state

    def _derive(self) -> State:
        """Derive any attributes that were put off, and return the instance's dict."""
        state = self.__dict__
        if self._is_lazy(state):
            # The parameters may have been changed since the statistics were learned.
            as_fitted = copy.copy(self)
            as_fitted.__dict__.update(decode(dict(state["_learned_with"])))
            derived = as_fitted._attributes(state["_statistics"])
            state.update(derived | state)  # what the user has set stays
        return state

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> object:
            """Derive a fitted attribute on its first use. Python calls this for missing names."""
            if is_fitted_name(name):
                state = self._derive()
                if name in state:
                    return state[name]
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        self._derive()
        return super().__dir__()

    def _meaning_now(self) -> State:
        """Return the parameters that say what the statistics mean, as plain values."""
        meaning = {name: encode(getattr(self, name), name) for name in self._decide_what_is_learned}
        if getattr(self, "stretch", None) is not None:
            meaning["stretch"] = self._plain_stretch()
        return meaning

    def _current_statistics(self) -> Statistics:
        """Return the statistics, or refuse if a parameter that gave them meaning has changed."""
        statistics = self._statistics
        if not statistics.n_channels:
            return statistics
        then = self._learned_with
        now = self._meaning_now()
        if now == then:
            return statistics
        for name in {**now, **then}:
            may_change = name == "max_value" and self._may_change_max_value()
            if now.get(name) != then.get(name) and not may_change:
                raise ValueError(
                    f"{name} is {now.get(name)!r}, but the statistics were learned with "
                    f"{then.get(name)!r}. Set it back, or fit again."
                )
        return statistics._replace(depths={})  # with a new max_value comes input of another depth

    def _may_change_max_value(self) -> bool:
        """Tell whether the statistics are in 0..1, and so suit input under any ``max_value``."""
        if self._learned_with["max_value"] is not None:
            return True
        low, high = self._statistics.input_moments.extremes()
        return not ((low < UNDERSHOOT) | (high > OVERSHOOT)).any()

    def _merged_state(self: Self, fitted: Sequence[Self]) -> State:
        """Merge the statistics, and return the fitted state that follows from them."""
        if not fitted:
            raise NotFittedError("None of these normalisers has seen any data. Fit one first.")
        parts = [
            each._current_statistics()._replace(source=f"normaliser {number}")
            for number, each in enumerate(fitted, 1)
        ]
        statistics = self._accumulator().spec.merged_fits(parts)
        statistics = statistics._replace(source=NOTHING.source)  # the numbers were for messages
        return fitted[0]._picked(NAMES) | fitted[0]._state_for(statistics)

    def _learned(self, name: str) -> np.ndarray:
        """Return a fitted array that is about to be used, so every channel must have a value."""
        if not hasattr(self, name):
            raise NotFittedError(
                f"This {type(self).__name__} has not learned {name} yet. "
                "Call fit or partial_fit first."
            )
        array = parameters.check_numbers(name, getattr(self, name))
        by_channel = array.reshape(len(array), -1)
        unknown = ~np.isfinite(by_channel).any(axis=1)
        if unknown.any():
            raise ValueError(
                f"Channel(s) {np.flatnonzero(unknown).tolist()} had no valid pixel, or too few, "
                f"so {name} is unknown. Fit on more data, or leave them out."
            )
        return array

    def _formula_of(
        self,
        options: Options,
        centre: np.ndarray,
        scale: np.ndarray,
        clip: tuple[np.ndarray, np.ndarray] | None = None,
        *,
        is_centred: bool,
    ) -> Formula:
        """Make the formula ``(x - centre) / scale``, which expects input like the fitted data."""
        self._current_statistics()  # for its check
        statistics = self._statistics
        max_value = self._learned_with.get("max_value")
        expected = Expected()
        if statistics.n_channels:  # not if the attributes were set by hand
            expected = Expected.of_fitted(statistics.input_moments, statistics.depths, max_value)
        spec = self._fit_spec()
        return Formula(
            centre,
            scale,
            options,
            spec.units,
            centre.size,
            clip,
            stretch=spec.stretch,
            expected=expected,
            is_centred=is_centred,
        )

    def _check_percentiles(self, options: Options, low: np.ndarray, high: np.ndarray) -> None:
        """Report a channel that varies, but whose two percentiles are equal."""
        report(options.on_mismatch, fit_rules.tied_percentiles(self._statistics, low, high))

    def _saved_state(self) -> tuple[State, State]:
        """Return the public attributes, for people to read, and the statistics behind them."""
        fitted, notes = super()._saved_state()
        state = self._derive()
        if not self._requires_fit() or "_statistics" not in state:
            return fitted, notes
        self._current_statistics()  # for its check
        fitted |= {name: value for name, value in state.items() if is_fitted_name(name)}

        plain = serialization.statistics_to_plain(self._statistics, for_json=True)
        internal: State = {"learned_with": dict(self._learned_with)}
        # The rest of the statistics follows from the parameters and the attributes.
        for name in ("grey", "depths", "scales", "input_type", "statistics"):
            internal[name] = plain[name]
        return fitted, internal | notes

    def _restored_state(self, fitted: State, internal: State) -> State:
        """Read the saved statistics, and check the saved attributes against them."""
        if not internal:
            raise ValueError(
                'it has fitted attributes, but not the "internal" statistics behind them. Fit it '
                "again, or give numbers of your own to FixedNormalizer."
            )
        required = ["learned_with", "grey", "depths", "statistics"]
        check_keys("internal", internal, required, optional=["scales", "input_type"])
        meaning = self._meaning_now().keys() - {"stretch"}
        check_keys("learned_with", internal["learned_with"], sorted(meaning), optional=["stretch"])
        check_keys("fitted", fitted, ["n_features_in_", "n_samples_seen_"], open_ended=True)
        self._learned_with = internal["learned_with"]

        plain = migrations.upgrade_statistics(decode(internal))
        plain["n_images"] = read_count("n_samples_seen_", fitted["n_samples_seen_"], least=1)
        plain["n_channels"] = read_count("n_features_in_", fitted["n_features_in_"], least=1)
        plain["recipe"] = self._fit_spec().recipe
        self._statistics = serialization.statistics_from_plain(plain)

        derived = self._attributes(self._current_statistics())
        check_keys("fitted", fitted, [*derived, "n_samples_seen_"], CHANNELS)
        written = read_attributes(fitted, derived, self._read_by_transform)
        return self._fitted_state() | {"n_samples_seen_": self._statistics.n_images, **written}

    def _is_edited(self) -> bool:
        """Tell whether the public attributes differ from those that the statistics give."""
        state = self.__dict__
        expected = self._state_for(self._statistics, lazily=self._is_lazy(state))
        for name, value in state.items():
            if not is_fitted_name(name) or name in NAMES:
                continue
            if name not in expected or not _are_identical(value, expected[name]):
                return True
        return not expected.keys() <= state.keys()

    def _check_usable(self) -> None:
        """Check the parameters, and the formula too if there has been enough data for one."""
        self._accumulator()
        if self._has_learned_enough() or not self._requires_fit():
            super()._check_usable()

    def _has_learned_enough(self) -> bool:
        """Tell whether ``transform`` could work. ``partial_fit`` may leave a channel unknown."""
        arrays = [getattr(self, name) for name in self._read_by_transform if hasattr(self, name)]
        for array in arrays:
            by_channel = array.reshape(len(array), -1)
            if np.isnan(by_channel).all(axis=1).any():
                return False
        return bool(arrays)

    def __getstate__(self) -> State:
        """Replace the statistics with dicts and arrays, so that a pickle names no private class."""
        self._derive()
        state = super().__getstate__()
        if "_statistics" in state:
            state[_SAVED_STATISTICS] = serialization.statistics_to_plain(state.pop("_statistics"))
        return state

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if _SAVED_STATISTICS in state:
            plain = migrations.upgrade_statistics(self.__dict__.pop(_SAVED_STATISTICS))
            self._statistics = serialization.statistics_from_plain(plain)
            self.__dict__ = migrations.upgrade_pickled_learner(self.__dict__, self._meaning_now)


def pixel_attributes(statistics: Statistics) -> State:
    """Derive the attributes that report on the pixels: their extremes and their number."""
    moments = statistics.pixels
    minimum, maximum = moments.extremes()
    # Fractional or huge weights give a count that only a float can hold.
    counts = moments.weight.tolist()
    fits_int64 = all(map(float.is_integer, counts)) and max(counts) < 2**63
    n_pixels = moments.weight.astype(np.int64 if fits_int64 else np.float64)
    return {"data_min_": minimum, "data_max_": maximum, "n_pixels_seen_": n_pixels}


def _are_identical(a: object, b: object) -> bool:
    """Tell whether two numbers or arrays have the same type, shape and bits."""
    ours = to_numpy(a)
    theirs = to_numpy(b)
    has_same_form = ours.dtype == theirs.dtype and ours.shape == theirs.shape
    return has_same_form and ours.tobytes() == theirs.tobytes()

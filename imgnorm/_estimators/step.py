"""What every Pipeline step here shares: scikit-learn's manners, and a versioned pickle."""

import copy
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, ClassVar, TypeVar, overload

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from imgnorm._core.arrays import is_tensor, to_numpy
from imgnorm._core.serialization import FORMAT_VERSION, check_format_version
from imgnorm._core.typing import Batched, Images
from imgnorm._sources import refuse_stream
from imgnorm._sources.detect import is_column_of_files

Self = TypeVar("Self", bound="Step")
State = dict[str, Any]


class Step(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    # Fitted state whose names do not say so. Pickles hold it under these names.
    _private_state: ClassVar[tuple[str, ...]] = ()
    _for_transform_too: ClassVar[tuple[str, ...]] = ()  # arguments of fit

    def __init_subclass__(cls, gives_rows: bool = False, **kwargs: Any) -> None:
        keys = ("transform",) if gives_rows else None
        super().__init_subclass__(auto_wrap_output_keys=keys, **kwargs)

    @overload
    def fit_transform(self, X: Batched, y: object = None, **fit_params: object) -> Batched: ...
    @overload
    def fit_transform(self, X: Images, y: object = None, **fit_params: object) -> Any: ...
    def fit_transform(self, X: Images, y: object = None, **fit_params: object) -> Any:
        """Fit to X, then transform it, with any ``fit_params`` that ``transform`` takes too.

        A stream is refused, unread.
        """
        refuse_stream(X)
        shared = {name: fit_params[name] for name in self._for_transform_too if name in fit_params}
        return self.fit(X, y, **fit_params).transform(X, **shared)

    def set_output(self: Self, *, transform: str | None = None) -> Self:
        """Accept ``Pipeline.set_output`` and change nothing: images never become a data frame."""
        return self

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Name the channels, as they were given, so that a Pipeline can name its features."""
        names = (
            getattr(self, "feature_names_in_", None) if input_features is None else input_features
        )
        if names is None:
            check_is_fitted(self)
            names = [f"x{number}" for number in range(getattr(self, "n_features_in_", 0))]
        return np.asarray(names, dtype=object)

    def _replace_fitted(self: Self, attributes: State) -> Self:
        """In one assignment, so that Ctrl-C and other threads see the old state or the new."""
        state = vars(self).copy()
        for name in _fitted_names(tuple(state), self._private_state):
            del state[name]
        state.update(attributes)
        self.__dict__ = state
        return self

    def _fitted_state(self) -> State:
        state = vars(self)
        return {name: state[name] for name in _fitted_names(tuple(state), self._private_state)}

    def _picked(self, names: Iterable[str]) -> State:
        """Those of these attributes that have been set."""
        state = vars(self)
        return {name: state[name] for name in names if name in state}

    def _unfitted(self: Self) -> Self:
        return copy.copy(self)._replace_fitted({})

    def _detached(self: Self) -> Self:
        """An unfitted copy of a wrapper, whose ``set_params`` leaves the original's alone."""
        return self._unfitted().set_params(normalizer=copy.copy(self.normalizer))

    def _with_state_of(self: Self, other: Self) -> Self:
        return copy.copy(self)._replace_fitted(other._fitted_state())

    def _columns_of(self, X: object) -> State:
        """The fitted attributes that scikit-learn keeps of a data frame."""
        if not is_frame(X):
            return {}
        fresh = self._unfitted()
        validate_data(fresh, X, skip_check_array=True)
        return fresh._fitted_state()

    def _check_columns(self, X: Images) -> None:
        if "feature_names_in_" in vars(self) and is_frame(X):
            validate_data(self, X, reset=False, skip_check_array=True)

    def _requires_fit(self) -> bool:
        return False

    def __copy__(self: Self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> State:
        state = {
            name: to_numpy(value) if is_tensor(value) else value
            for name, value in vars(self).items()
        }
        return state | {"_format_version": FORMAT_VERSION}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        check_format_version(state.pop("_format_version", None), f"This {type(self).__name__}")
        self.__dict__.update(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self._requires_fit()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32", "float16"]
        return tags


@lru_cache(maxsize=256)
def _fitted_names(names: tuple[str, ...], private: tuple[str, ...]) -> list[str]:
    return [n for n in names if (n.endswith("_") and not n.startswith("_")) or n in private]


def no_data() -> ValueError:
    return ValueError("X has 0 sample(s), but fit needs at least one image.")


def is_frame(X: object) -> bool:
    """The columns of a data frame are features, unless it is one column of paths."""
    return hasattr(X, "columns") and not is_column_of_files(X)

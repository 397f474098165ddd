"""``Step``, the base of every Pipeline step here.

It holds what scikit-learn expects of a transformer, the handling of fitted state, and a versioned
pickle.
"""

import copy
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from imgnorm._core.arrays import is_tensor, to_numpy
from imgnorm._core.serialization import FORMAT_VERSION, check_format_version
from imgnorm._core.typing import Batched, Images
from imgnorm._sources import refuse_stream
from imgnorm._sources.detect import is_column_of_files

if TYPE_CHECKING:
    from imgnorm._estimators.onnx_export import Conversion

Self = TypeVar("Self", bound="Step")
State = dict[str, Any]


class Step(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A scikit-learn transformer whose fitted state is a dict that is replaced as a whole."""

    if TYPE_CHECKING:
        n_features_in_: int
        feature_names_in_: np.ndarray

    # Fitted attributes whose names do not end in an underscore. Pickles hold them by these names.
    _private_state: ClassVar[tuple[str, ...]] = ()
    # The arguments of ``fit`` that ``fit_transform`` also gives to ``transform``.
    _for_transform_too: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, gives_rows: bool = False, **kwargs: Any) -> None:
        """Let ``set_output`` wrap the result of ``transform`` only if that is a table."""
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
        if input_features is not None:
            return np.asarray(input_features, dtype=object)
        if hasattr(self, "feature_names_in_"):
            return np.asarray(self.feature_names_in_, dtype=object)
        check_is_fitted(self)
        n_channels = getattr(self, "n_features_in_", 0)
        return np.asarray([f"x{number}" for number in range(n_channels)], dtype=object)

    def onnx_parser(self) -> Callable[..., Any]:
        """Give skl2onnx the function that declares this step's result. It calls this itself."""
        return self._onnx_conversion().declare_result

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """Give skl2onnx the function that finds this step's shape. It calls this itself."""
        return self._onnx_conversion().calculate_shape

    def onnx_converter(self) -> Callable[..., None]:
        """Give skl2onnx the function that adds this step to a graph. It calls this itself."""
        return self._onnx_conversion().convert

    def _onnx_conversion(self) -> "Conversion":
        """Return the step as skl2onnx needs it, or raise an error that says what to do instead."""
        raise NotImplementedError

    def _replace_fitted(self: Self, attributes: State) -> Self:
        """Replace all the fitted attributes with these, and return the estimator.

        It takes one assignment, so that Ctrl-C and other threads see the old state or the new.
        """
        state = vars(self).copy()
        for name in _fitted_names(tuple(state), self._private_state):
            del state[name]
        state.update(attributes)
        self.__dict__ = state
        return self

    def _fitted_state(self) -> State:
        """Return the fitted attributes, public and private."""
        state = vars(self)
        return {name: state[name] for name in _fitted_names(tuple(state), self._private_state)}

    def _picked(self, names: Iterable[str]) -> State:
        """Return those of the named attributes that have been set."""
        state = vars(self)
        return {name: state[name] for name in names if name in state}

    def _unfitted(self: Self) -> Self:
        """Return a copy that shares the parameters, and has nothing fitted."""
        return copy.copy(self)._replace_fitted({})

    def _detached(self: Self) -> Self:
        """Return an unfitted copy of a wrapper, with its own copy of ``normalizer``.

        So ``set_params(normalizer__...)`` on the result leaves the original alone.
        """
        return self._unfitted().set_params(normalizer=copy.copy(self.normalizer))

    def _with_state_of(self: Self, other: Self) -> Self:
        """Return a copy with these parameters, and with what ``other`` has learned."""
        return copy.copy(self)._replace_fitted(other._fitted_state())

    def _columns_of(self, X: object) -> State:
        """Return the number and the names of a data frame's columns, as fitted attributes."""
        if not is_frame(X):
            return {}
        fresh = self._unfitted()
        validate_data(fresh, X, skip_check_array=True)
        return fresh._fitted_state()

    def _check_columns(self, X: Images) -> None:
        """Check that a data frame has the columns that ``fit`` saw."""
        if "feature_names_in_" in vars(self) and is_frame(X):
            validate_data(self, X, reset=False, skip_check_array=True)

    def _requires_fit(self) -> bool:
        """Tell whether ``transform`` needs a fit first."""
        return False

    def __copy__(self: Self) -> Self:
        """Copy the attributes directly. By default, ``copy`` would pickle and check them all."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate

    def __getstate__(self) -> State:
        """Add the format's version, and turn tensors into arrays, which load without a device."""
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


def is_fitted_name(name: str) -> bool:
    """Tell whether a name is that of a public fitted attribute, such as ``mean_``."""
    return name.endswith("_") and not name.startswith("_")


@lru_cache(maxsize=256)
def _fitted_names(names: tuple[str, ...], private: tuple[str, ...]) -> list[str]:
    """Return the names of fitted attributes. It is cached, as every partial_fit asks."""
    return [name for name in names if is_fitted_name(name) or name in private]


def no_data() -> ValueError:
    """Make the error for an empty X, in the words that scikit-learn's checks look for."""
    return ValueError("X has 0 sample(s), but fit needs at least one image.")


def is_frame(X: object) -> bool:
    """Tell whether X is a data frame of features. One column of paths is not."""
    return hasattr(X, "columns") and not is_column_of_files(X)

"""Pipeline steps between images and rows of features."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array, validate_data

from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.typing import Images
from imgnorm._estimators.step import Step, is_frame
from imgnorm._sources import open_source
from imgnorm._sources.detect import is_dask_array


@dataclass(eq=False, repr=False)
class Flatten(Step, gives_rows=True):
    """Turn ``(N, ...)`` into ``(N, features)``, without copying where that is possible.

    Attributes
    ----------
    image_shape_ : tuple of int
        The shape of one image in ``fit``. Later images must have it, and the inverse restores it.
    n_features_in_ : int
        The length of the second axis.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import Flatten
    >>> Flatten().fit_transform(np.zeros((5, 3, 4, 4))).shape
    (5, 48)
    """

    def fit(self, X: Images, y: object = None) -> "Flatten":
        """Record the shape of one image."""
        shape = tuple(_as_batch(X, fitting=True).shape[1:])
        state = {"image_shape_": shape, "n_features_in_": shape[0]}
        return self._replace_fitted(self._columns_of(X) | state)

    set_output = TransformerMixin.set_output

    def transform(self, X: Images) -> Array:
        """Make a row of each image in a batch, a list or a folder."""
        batch = _as_batch(X)
        shape = tuple(batch.shape[1:])
        expected = tuple(getattr(self, "image_shape_", shape))
        if len(shape) == len(expected) == 1:
            validate_data(self, X if is_frame(X) else batch, reset=False, skip_check_array=True)
        if shape != expected:
            raise ValueError(
                f"X has images of shape {shape}, but Flatten was fitted on {expected}, so the "
                "features would not line up. Resize them, or use ImagePadder."
            )
        return _flattened(batch)

    def inverse_transform(self, X: Any) -> Array:
        """Give each row the shape that ``fit`` saw."""
        if not hasattr(self, "image_shape_"):
            raise NotFittedError("Flatten needs fit to know the shape. Or use Unflatten(shape).")
        if is_frame(X) and set(X.columns) == set(names := self.get_feature_names_out().tolist()):
            X = X[names]
        return _unflattened(_as_batch(X), self.image_shape_, self)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Name each feature by its index in the image, such as ``pixel_2_0_5``."""
        if not hasattr(self, "image_shape_"):
            raise NotFittedError("Flatten needs fit to know the shape.")
        if len(self.image_shape_) == 1:
            return super().get_feature_names_out(input_features)
        names = ["_".join(["pixel", *map(str, index)]) for index in np.ndindex(self.image_shape_)]
        return np.asarray(names, dtype=object)


@dataclass(eq=False, repr=False)
class Unflatten(Step):
    """Turn ``(N, features)`` into ``(N, *shape)``, without copying where that is possible.

    Parameters
    ----------
    shape : tuple of int
        The shape of one image. One length may be -1, to be worked out.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns that ``fit`` saw.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import Unflatten
    >>> Unflatten((1, 8, 8)).transform(np.zeros((5, 64))).shape
    (5, 1, 8, 8)
    """

    shape: tuple[int, ...]

    def fit(self, X: Images, y: object = None) -> "Unflatten":
        """Check that the rows fit ``shape``."""
        rows = _as_batch(X, fitting=True)
        _unflattened(rows, self.shape, self)
        return self._replace_fitted(self._columns_of(X) | {"n_features_in_": rows.shape[1]})

    def transform(self, X: Images) -> Array:
        """Make an image of each row."""
        rows = _as_batch(X)
        validate_data(self, X if is_frame(X) else rows, reset=False, skip_check_array=True)
        return _unflattened(rows, self.shape, self)

    def inverse_transform(self, X: Images) -> Array:
        """Flatten each image again."""
        return _flattened(_as_batch(X))


def _as_batch(X: Any, fitting: bool = False) -> Array:
    first = X[0] if isinstance(X, list) and X else None
    has_gap = isinstance(first, list) and first and first[0] is None  # as scikit-learn's rows may
    X = np.array(X, dtype=np.float64) if has_gap else open_source(X, "NCHW").stacked()
    as_it_is = is_tensor(X) or is_dask_array(X) or np.ma.isMA(X)
    if not as_it_is:
        least = int(fitting)
        X = check_array(X, allow_nd=True, ensure_all_finite=False, ensure_min_samples=least)
    if X.ndim < 2:
        raise ValueError(f"Expected a batch, (N, ...), but got shape {tuple(X.shape)}.")
    return X


def _flattened(X: Array) -> Array:
    return X.reshape(X.shape[0], math.prod(X.shape[1:]))


def _unflattened(X: Array, shape: tuple[int, ...], step: Step) -> Array:
    lengths = list(shape) if isinstance(shape, list | tuple | np.ndarray) else []
    valid = all(isinstance(n, Integral) and (int(n) > 0 or n == -1) for n in lengths)
    if not lengths or not valid or lengths.count(-1) > 1:
        raise ValueError(f"shape must be positive integers, with at most one -1; got {shape!r}.")
    known = abs(math.prod(lengths))
    lengths = [X.shape[-1] // known if n == -1 else int(n) for n in lengths]
    if X.ndim != 2 or X.shape[1] != math.prod(lengths):
        raise ValueError(
            f"{type(step).__name__} needs rows that fill the shape {tuple(shape)}, "
            f"but X has shape {tuple(X.shape)}."
        )
    return X.reshape(X.shape[0], *lengths)

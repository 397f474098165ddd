"""Pipeline steps between images and rows of features."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array, validate_data

from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.typing import Images
from imgnorm._estimators.step import Step, is_frame
from imgnorm._sources import open_source
from imgnorm._sources.detect import is_dask_array

if TYPE_CHECKING:
    from imgnorm._estimators.onnx_export import Conversion, Shape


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

    if TYPE_CHECKING:
        image_shape_: tuple[int, ...] = field(init=False)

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
        if len(shape) == 1 and len(expected) == 1:
            _check_features(self, X, batch)
        if shape != expected:
            raise _other_shape_error(shape, expected)
        return _flattened(batch)

    def inverse_transform(self, X: Any) -> Array:
        """Give each row the shape that ``fit`` saw."""
        if not hasattr(self, "image_shape_"):
            raise NotFittedError("Flatten needs fit to know the shape. Or use Unflatten(shape).")
        if is_frame(X):
            names = self.get_feature_names_out().tolist()
            if set(X.columns) == set(names):  # they may have been reordered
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

    def _onnx_conversion(self) -> "Conversion":
        """Describe the reshaping for skl2onnx, which is imported only now."""
        from imgnorm._estimators.onnx_export import Reshaping

        return Reshaping(self._row_shape_in_graph)

    def _row_shape_in_graph(self, batch_shape: "Shape") -> list[int]:
        """Return the shape of a row, for the shape that an ONNX graph declares for the batch."""
        shape = _known_lengths(batch_shape, self)
        expected = tuple(getattr(self, "image_shape_", shape))
        if shape != expected:
            raise _other_shape_error(shape, expected)
        return [math.prod(shape)]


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
        _check_features(self, X, rows)
        return _unflattened(rows, self.shape, self)

    def inverse_transform(self, X: Images) -> Array:
        """Flatten each image again."""
        return _flattened(_as_batch(X))

    def _onnx_conversion(self) -> "Conversion":
        """Describe the reshaping for skl2onnx, which is imported only now."""
        from imgnorm._estimators.onnx_export import Reshaping

        return Reshaping(self._image_shape_in_graph)

    def _image_shape_in_graph(self, rows_shape: "Shape") -> list[int]:
        """Return the shape of an image, for the shape that an ONNX graph declares for the rows."""
        lengths = _known_lengths(rows_shape, self)
        return _image_shape((rows_shape[0], *lengths), self.shape, self)


def _known_lengths(batch_shape: "Shape", step: Step) -> tuple[int, ...]:
    """Return the lengths after the first of an ONNX graph's input, which must all be declared."""
    lengths = tuple(length for length in batch_shape[1:] if length is not None)
    if not lengths or len(lengths) != len(batch_shape) - 1:
        raise ValueError(
            f"{type(step).__name__} needs to know every length but the first, and its input's "
            f"shape is {batch_shape}. Give them in initial_types, or convert only the normaliser, "
            "with skl2onnx or through to_torch()."
        )
    return lengths


def _other_shape_error(shape: tuple[int, ...], expected: tuple[int, ...]) -> ValueError:
    """Make the error for images that are not shaped as those that ``Flatten`` was fitted on."""
    return ValueError(
        f"X has images of shape {shape}, but Flatten was fitted on {expected}, so the "
        "features would not line up. Resize them, or use ImagePadder."
    )


def _as_batch(X: Any, fitting: bool = False) -> Array:
    """Return X as one array or tensor with a row for each image. A fit needs at least one."""
    if _starts_with_gap(X):
        batch = np.array(X, dtype=np.float64)  # None becomes NaN
    else:
        batch = open_source(X, "NCHW").stacked()

    # check_array would make a plain NumPy array of these.
    keeps_its_kind = is_tensor(batch) or is_dask_array(batch) or np.ma.isMA(batch)
    if not keeps_its_kind:
        batch = check_array(
            batch, allow_nd=True, ensure_all_finite=False, ensure_min_samples=int(fitting)
        )
    if batch.ndim < 2:
        raise ValueError(f"Expected a batch, (N, ...), but got shape {tuple(batch.shape)}.")
    return batch


def _starts_with_gap(X: object) -> bool:
    """Tell whether X is a list of rows whose first value is None, as scikit-learn allows.

    ``open_source`` would take that None for an absent image.
    """
    if not isinstance(X, list) or not X:
        return False
    first_row = X[0]
    return isinstance(first_row, list) and len(first_row) > 0 and first_row[0] is None


def _check_features(step: Step, X: Images, rows: Array) -> None:
    """Check the number of columns against the fitted one, and a data frame's names too."""
    table = X if is_frame(X) else rows
    validate_data(step, table, reset=False, skip_check_array=True)


def _flattened(X: Array) -> Array:
    """Make a row of each image. The length is spelled out, as -1 fails on an empty batch."""
    return X.reshape(X.shape[0], math.prod(X.shape[1:]))


def _unflattened(X: Array, shape: tuple[int, ...], step: Step) -> Array:
    """Give each row this shape."""
    return X.reshape(X.shape[0], *_image_shape(tuple(X.shape), shape, step))


def _image_shape(rows_shape: tuple[Any, ...], shape: tuple[int, ...], step: Step) -> list[int]:
    """Return ``shape`` with any -1 worked out, after checking that such rows fill it."""
    lengths = list(shape) if isinstance(shape, list | tuple | np.ndarray) else []
    are_valid = all(isinstance(n, Integral) and (int(n) > 0 or n == -1) for n in lengths)
    if not lengths or not are_valid or lengths.count(-1) > 1:
        raise ValueError(f"shape must be positive integers, with at most one -1; got {shape!r}.")

    lengths = [int(n) for n in lengths]
    if -1 in lengths:
        product_of_others = -math.prod(lengths)
        lengths[lengths.index(-1)] = rows_shape[-1] // product_of_others
    if len(rows_shape) != 2 or rows_shape[1] != math.prod(lengths):
        raise ValueError(
            f"{type(step).__name__} needs rows that fill the shape {tuple(shape)}, "
            f"but X has shape {rows_shape}."
        )
    return lengths

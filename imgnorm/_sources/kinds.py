"""What a mask or a part of a record is, without importing the library that it comes from."""

import os
from numbers import Number
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance
from imgnorm._formats.images.encoded import is_file as is_file


def is_pil(X: Any) -> bool:
    return is_instance(X, "PIL.Image", "Image")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_column_of_files(X: Any) -> bool:
    """Whether a Series, a frame of one column or a flat array holds files, going by its first."""
    is_pandas = is_instance(X, "pandas", "Series") or is_instance(X, "pandas", "DataFrame")
    if not (is_pandas or isinstance(X, np.ndarray)) or X.size == 0 or X.shape[1:] not in ((), (1,)):
        return False
    first = np.asarray(X.head(1) if is_pandas else X).flat[0]
    try:
        float(first)  # scikit-learn takes numbers that are written as text
    except (TypeError, ValueError):
        return is_file(first)
    return False


def is_dask_array(X: Any) -> bool:
    return is_instance(X, "dask.array", "Array")


def is_xarray(X: Any) -> bool:
    return is_instance(X, "xarray", "DataArray")


def is_numbers(value: object) -> bool:
    """Whether a list is of numbers, nested or not, going by its first."""
    if not isinstance(value, list | tuple):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.bool_)


def is_array_like(value: object) -> bool:
    # A sparse matrix counts, so that it is refused in scikit-learn's words.
    return hasattr(value, "__array__") or is_pil(value) or hasattr(value, "toarray")

"""Telling the kinds of X apart, without importing the libraries that they come from."""

import os
from numbers import Number
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance
from imgnorm._io.storage import is_file

# A sparse matrix has ``toarray``. It counts as an array so that scikit-learn's error refuses it.
_ARRAY_METHODS = ("__array__", "__dlpack__", "toarray")


def is_pil(X: object) -> bool:
    return is_instance(X, "PIL.Image", "Image")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_dask_array(X: object) -> bool:
    return is_instance(X, "dask.array", "Array")


def is_xarray(X: object) -> bool:
    return is_instance(X, "xarray", "DataArray")


def is_array_like(value: object) -> bool:
    """Tell whether a value is a PIL image, or offers a way to become an array."""
    return is_pil(value) or any(hasattr(value, name) for name in _ARRAY_METHODS)


def is_numbers(value: object) -> bool:
    """Tell whether a list, which may be nested, holds numbers. Only the first is looked at."""
    if not isinstance(value, list | tuple):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.bool_)


def is_column_of_files(X: Any) -> bool:
    """Tell whether a Series, a frame of one column or a flat array starts with a file."""
    is_pandas = is_instance(X, "pandas", "Series") or is_instance(X, "pandas", "DataFrame")
    if not (is_pandas or isinstance(X, np.ndarray)):
        return False
    is_one_column = X.shape[1:] in ((), (1,))
    if X.size == 0 or not is_one_column:
        return False
    if is_pandas:
        X = X.head(1)
    first = np.asarray(X).flat[0]
    try:
        float(first)  # scikit-learn takes numbers that are written as text
    except (TypeError, ValueError):
        return is_file(first)
    return False

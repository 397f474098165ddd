"""Telling the kinds of input apart, without importing the libraries that they come from."""

import os
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance, is_tensor
from imgnorm._formats.images import ImageFiles


def is_pil(value: object) -> bool:
    return is_instance(value, "PIL.Image", "Image")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_store(value: object) -> bool:
    return is_instance(value, "h5py", "Dataset") or is_instance(value, "zarr", "Array")


def is_dask_array(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def is_dask_bag(value: object) -> bool:
    return is_instance(value, "dask.bag", "Bag")


def is_xarray(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


def is_numbers(value: object) -> bool:
    """Whether a list is of numbers, nested or not, going by its first."""
    if not isinstance(value, list | tuple):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.bool_)


def is_array_like(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        or is_tensor(value)
        or is_pil(value)
        or hasattr(value, "__array__")
        or hasattr(value, "toarray")  # sparse, which is refused in scikit-learn's words
    )


def is_stream(value: object) -> bool:
    """A DataLoader, Dataset, generator or the like, which is read once or is too long to return."""
    whole = (np.ndarray, list, tuple, Mapping, bytes, ImageFiles)
    if isinstance(value, whole) or is_path(value):
        return False
    indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return (isinstance(value, Iterable) or indexable) and not is_array_like(value)


def as_files(X: Any) -> ImageFiles | None:
    """X as files, if it is a folder, a glob or paths."""
    if isinstance(X, ImageFiles):
        return X
    if is_path(X) or (isinstance(X, list | tuple) and X and all(map(is_path, X))):
        return ImageFiles(X)
    return None


def refuse_stream(X: object) -> None:
    if is_stream(X):
        raise TypeError(
            f"A {type(X).__name__} can be fitted but not transformed, because the result would "
            "have to be held whole. Use map(normalizer.transform, batches), or put "
            "normalizer.to_torch() in your model or dataset."
        )

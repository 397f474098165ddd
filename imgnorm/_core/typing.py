"""The types of the public interface. None of them imports torch when the program runs."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    import torch


class _Dataset(Protocol):
    """A map-style dataset, such as torch's."""

    def __getitem__(self, index: int, /) -> object: ...


class _Picture(Protocol):
    """A PIL image."""

    @property
    def __array_interface__(self) -> object: ...


# An array, a tensor, a PIL image, a path, an encoded file, or a list, loader or Dataset of those.
Images: TypeAlias = ArrayLike | os.PathLike[str] | Iterable[object] | _Dataset | _Picture
# An array gives an array, and a tensor a tensor.
Batched = TypeVar("Batched", np.ndarray, "torch.Tensor")

DType: TypeAlias = Union[DTypeLike, "torch.dtype", None]
Device: TypeAlias = Union[str, int, "torch.device", None]
Keys: TypeAlias = str | int | Sequence[str | int] | None

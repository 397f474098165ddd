"""Padding as a Pipeline step."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from imgnorm._core.arrays import Array
from imgnorm._core.padded import Padded
from imgnorm._estimators.locks import lock_of
from imgnorm._estimators.step import Step
from imgnorm._padding.entries import (
    batch_size,
    check_pad_value,
    common_slot,
    read_entries,
    sizes_of,
)
from imgnorm._padding.functions import pad_images, unpad_images


@dataclass(eq=False, repr=False)
class ImagePadder(Step):
    """A Pipeline step that pads images to one size, so that they can be flattened.

    Parameters
    ----------
    pad_value : float, default=0
        The value of the padding.
    snap_size_to : int, default=None
        Round the height and width up to a multiple of this, unless ``size`` fixes them.
    size : (int, int), default=None
        The height and width. By default, the largest that ``fit`` saw.
    layout : str, default="NCHW"
        The batch's axes.

    Attributes
    ----------
    size_ : (int, int)
        The height and width of every result.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import ImagePadder
    >>> ImagePadder().fit_transform([np.ones((3, 2, 5)), np.ones((3, 4, 3))]).shape
    (2, 3, 4, 5)
    """

    pad_value: float = 0
    snap_size_to: int | None = None
    _: KW_ONLY
    size: tuple[int, int] | None = None
    layout: str = "NCHW"

    def fit(self, X: Any, y: Any = None) -> "ImagePadder":
        """Find the size to pad to. X is anything that ``pad_images`` takes, or a ``Padded``."""
        return self._replace_fitted({"size_": self._size_for(X, (0, 0))})

    def partial_fit(self, X: Any, y: Any = None) -> "ImagePadder":
        """As ``fit``, but the size never shrinks."""
        with lock_of(self):
            size = self._size_for(X, getattr(self, "size_", (0, 0)))
            return self._replace_fitted({"size_": size})

    def transform(self, X: Any) -> Array:
        """Pad the images into one array or tensor. One that is too large is an error."""
        size = getattr(self, "size_", None) if self.size is None else self.size
        if size is None:
            raise NotFittedError("This ImagePadder has no size yet. Call fit, or pass size.")
        images = unpad_images(*X, layout=self.layout) if isinstance(X, Padded) else X
        padded = pad_images(
            images, self.pad_value, self.snap_size_to, size=size, layout=self.layout
        )
        return padded.images

    def _size_for(self, X: Any, least: tuple[int, int]) -> tuple[int, int]:
        entries = read_entries(X, self.layout, None)
        _, _, dtype, _ = common_slot(entries, None)
        check_pad_value(self.pad_value, dtype)
        sizes = sizes_of(entries)
        height, width = batch_size(sizes, self.size, self.snap_size_to, entries)
        return (
            (max(height, least[0]), max(width, least[1])) if self.size is None else (height, width)
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self.size is None
        tags.input_tags.two_d_array = False
        return tags

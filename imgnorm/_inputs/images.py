"""One array of images: checked, and viewed as the back ends want it."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from imgnorm._backends.host import view_as_array, view_as_tensor
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.dtypes import REAL_TYPES, type_name
from imgnorm._core.layout import (
    axes_of,
    canonical_axes,
    rearrange,
    rearranged_shape,
    suspected_layout,
)
from imgnorm._core.pixels import Pixels
from imgnorm._core.warnings import LayoutWarning, warn
from imgnorm._formats.images import pil_to_array, read_image
from imgnorm._inputs import kinds

_MAX_TABLE_COLUMNS = 16


class Images(NamedTuple):
    """An array, a tensor or a store, and the letters of its axes."""

    values: Array
    axes: str
    missing: np.ndarray | None = None  # a masked array's mask
    picture: bool = False  # from a file or PIL, and so RGB or grey
    name: str = "X"

    def length(self, letter: str) -> int:
        return self.values.shape[self.axes.index(letter)] if letter in self.axes else 1

    def pixels(self, layout: str) -> Pixels:
        """In canonical order."""
        canonical = canonical_axes(layout)
        return Pixels(
            rearrange(self.values, self.axes, canonical),
            None if self.missing is None else rearrange(self.missing, self.axes, canonical),
        )

    def in_colour(self) -> "Images":
        """A grey picture as RGB, and anything else as it is."""
        if not self.picture or "C" not in self.axes or self.length("C") != 1:
            return self
        return self._replace(
            values=self.values.repeat(3, self.axes.index("C")),
            missing=None if self.missing is None else self.missing.repeat(3, self.axes.index("C")),
        )


def on_host_as_array(array: Array) -> Array:
    return view_as_array(array) if not isinstance(array, np.ndarray) and array.is_cpu else array


def as_images(
    value: Any, layout: str, name: str = "X", *, table: bool = False, single: bool = True
) -> Images:
    """Check one array-like. ``table`` and ``single`` are as for ``axes_of``."""
    if type(value) is not np.ndarray and not is_tensor(value):
        if kinds.is_pil(value):
            return from_picture(pil_to_array(value), layout, name)
        if kinds.is_path(value):
            return from_picture(read_image(value), layout, str(value))
        if kinds.is_xarray(value):
            value = value.data
    values, missing = _as_array(value, name)
    try:
        axes = axes_of(values.shape, layout, table=table, single=single)
    except ValueError as error:
        raise (error if name == "X" else ValueError(f"{name}: {error}")) from None
    return Images(values, axes, missing, False, name)


def from_picture(picture: np.ndarray, layout: str, name: str) -> Images:
    """A decoded ``(C, H, W)`` image, arranged as the layout has one image."""
    if "H" not in layout or "W" not in layout:
        raise ValueError(f"{name} is a picture, which needs a layout with H and W; got {layout!r}.")
    if "C" not in layout and len(picture) > 1:
        raise ValueError(
            f"{name} has {len(picture)} channels, but layout={layout!r} has no C. "
            "Use a layout with C, or convert it to grey."
        )
    axes = layout.replace("N", "")
    values, missing = _as_array(picture, name)
    missing = None if missing is None else rearrange(missing, "CHW", axes)
    return Images(rearrange(values, "CHW", axes), axes, missing, True, name)


def _as_array(value: Any, name: str) -> tuple[Array, np.ndarray | None]:
    missing = None
    if type(value) is np.ndarray:
        pass
    elif is_tensor(value):
        if value.is_nested or str(value.layout) != "torch.strided":
            raise TypeError(
                f"{name} is a sparse or nested tensor; pass a dense one, or a list of them."
            )
    elif isinstance(value, np.ma.MaskedArray):
        # One without a mask still counts as masked, so that no rule depends on the values.
        missing = np.broadcast_to(value.mask, value.shape)
        value = np.asarray(value.data)
    elif hasattr(value, "toarray") or hasattr(value, "columns"):
        value = _checked_table(value)
    elif not (kinds.is_store(value) or kinds.is_dask_array(value)):
        array = np.asanyarray(value)
        if array.ndim == 0:
            raise TypeError(f"{name} must be an image or a batch of them; got {value!r:.80}.")
        if isinstance(array, np.ma.MaskedArray):
            return _as_array(array, name)
        value = np.asarray(array)

    if type_name(value) not in REAL_TYPES:
        if not (isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "Oc"):
            raise ValueError(
                f"{name} must hold real numbers, but its type is {type_name(value)}. Convert it "
                "with astype, or pass list(X) if its elements are images or paths."
            )
        value = _checked_table(value)
    return value, missing


def _checked_table(table: Any) -> np.ndarray:
    return check_array(table, ensure_all_finite=False, ensure_min_samples=0, input_name="X")


def check_has_channels(images: Images) -> None:
    if images.length("C") == 0:
        raise ValueError(
            f"Found {images.name} with 0 feature(s) (shape={tuple(images.values.shape)}) while "
            "a minimum of 1 is required: images need a channel."
        )


def warn_of_wide_table(images: Images, layout: str) -> None:
    if images.axes == "NC" != layout and images.length("C") > _MAX_TABLE_COLUMNS:
        warn(
            f"X has shape {tuple(images.values.shape)}, which is read as one-pixel images of "
            f"{images.length('C')} channels. If its rows are flattened images, put "
            "Unflatten(shape) first; if its columns are channels, pass layout='NC'.",
            LayoutWarning,
        )


def warn_of_other_layout(images: Images, layout: str) -> None:
    other = None if images.picture else suspected_layout(images.values.shape, images.axes, layout)
    if other is not None:
        warn(
            f"{images.name} has shape {tuple(images.values.shape)}, which under layout={layout!r} "
            f"is {images.length('C')} channels. Did you mean layout={other!r}?",
            LayoutWarning,
        )


def as_mask(mask: Any, images: Images) -> Array:
    """Check that ``mask`` has the images' axes, or those without C."""
    if kinds.is_xarray(mask):
        mask = mask.data
    if not (is_tensor(mask) or kinds.is_store(mask) or kinds.is_dask_array(mask)):
        mask = np.asarray(mask)
    if type_name(mask) != "bool":
        raise ValueError(
            f"mask must be bool, True on the pixels to use, but its type is {type_name(mask)}. "
            "Pass mask > 0 if that is what it means."
        )
    shape = tuple(images.values.shape)
    without_channels = rearranged_shape(shape, images.axes, images.axes.replace("C", ""))
    if tuple(mask.shape) not in (shape, without_channels):
        raise ValueError(
            f"The mask of {images.name} has shape {tuple(mask.shape)}; expected {shape}"
            + (f", or {without_channels} without channels." if "C" in images.axes else ".")
        )
    return mask


def with_mask(images: Images, mask: Array | None, layout: str) -> Pixels:
    """The pixels, with a checked mask moved to where they are."""
    pixels = images.pixels(layout)
    if mask is None:
        return pixels
    axes = images.axes if mask.ndim == len(images.axes) else images.axes.replace("C", "")
    values = pixels.values
    if isinstance(values, np.ndarray):
        mask = view_as_array(mask) if is_tensor(mask) else np.asarray(mask)
        valid = np.broadcast_to(rearrange(mask, axes, canonical_axes(layout)), values.shape)
    else:
        if not is_tensor(mask):
            mask = view_as_tensor(np.require(mask, requirements=["C", "W"]))
        valid = rearrange(mask.to(values.device), axes, canonical_axes(layout)).expand(values.shape)
    return pixels._replace(valid=valid)

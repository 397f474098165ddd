"""The ``mask`` that fit takes: checking it, and giving each batch or tile its part."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from imgnorm._backends.host import as_plain_tensor, view_as_array, view_as_tensor
from imgnorm._core.arrays import Array, is_store, is_tensor, type_name
from imgnorm._core.dlpack import convert_if_foreign
from imgnorm._core.layout import rearrange, rearranged_shape
from imgnorm._engine.batch import Batch, index_of
from imgnorm._io import Declared, ImageFiles, decode_files, shown
from imgnorm._sources.detect import is_dask_array, is_path, is_xarray


@dataclass(frozen=True)
class MaskFile:
    """A mask that has been read, with what its file says of where it lies."""

    path: str
    valid: np.ndarray  # with channels first
    declared: Declared

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        """Drop the channels, to suit an image in memory, which may have them on any axis."""
        return np.asarray(self.valid.any(axis=0))


def read(files: ImageFiles) -> Iterator[MaskFile]:
    """Decode mask files, one at a time and in order."""
    for path, valid, declared in decode_files(files, 1, piecewise=False):
        yield MaskFile(path, np.asarray(valid), declared)


def check(mask: Any, batch: Batch) -> Array:
    """Check that a mask suits the batch, and return it as an array. A store is not read."""
    if is_path(mask):
        raise ValueError(
            f"mask={shown(str(mask))!r} names files or a record's entry, but {batch.name} is an "
            "array. Pass the mask as an array too."
        )
    if is_xarray(mask):
        mask = mask.data
    mask = convert_if_foreign(mask)
    if is_tensor(mask):
        mask = as_plain_tensor(mask)
    elif not (is_store(mask) or is_dask_array(mask)):
        mask = np.asarray(mask)
    if type_name(mask) != "bool":
        raise ValueError(
            f"mask must be bool, True on the pixels to use, but its type is {type_name(mask)}. "
            "To use the pixels where it is positive, pass mask > 0."
        )

    shape = tuple(batch.values.shape)
    allowed = [rearranged_shape(shape, batch.axes, axes) for axes in _allowed_axes(batch.axes)]
    if not any(_broadcasts_to(mask.shape, each) for each in allowed):
        raise ValueError(
            f"The mask of {batch.name} has shape {tuple(mask.shape)}; expected "
            f"{', or '.join(map(str, allowed))}. Any of those lengths may be 1."
        )
    return mask


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Tell whether ``shape`` is ``target``, but for lengths of 1."""
    if len(shape) != len(target):
        return False
    return all(length in (wanted, 1) for length, wanted in zip(shape, target, strict=True))


def _allowed_axes(axes: str) -> list[str]:
    """List the axes that a batch's mask may have: all, all but C, or the pixel axes alone."""
    without_channels = axes.replace("C", "")
    pixel_axes = without_channels.replace("N", "")
    allowed = [axes, without_channels]
    if pixel_axes:
        allowed.append(pixel_axes)
    return list(dict.fromkeys(allowed))  # without repeats


def axes_of_mask(mask: Array, axes: str) -> str:
    """Return the letters of a checked mask's axes, given those of its batch."""
    for allowed in _allowed_axes(axes):
        if len(allowed) == mask.ndim:
            return allowed
    return axes


def crop(mask: Array | None, region: dict[str, Any], axes: str) -> Array | None:
    """Return the part of a mask under a tile, or under one image if the region indexes N."""
    if mask is None:
        return None
    mask_axes = axes_of_mask(mask, axes)
    mask_region = dict(region)
    for letter, length in zip(mask_axes, mask.shape, strict=True):
        if length == 1 and letter in region:  # this axis is broadcast, so it serves every part
            mask_region[letter] = 0 if isinstance(region[letter], int) else slice(None)
    return mask[index_of(mask_region, mask_axes)]


def attach(mask: Array | None, batch: Batch) -> Batch:
    """Return the batch with a checked mask, which is combined with any that it has already."""
    if mask is None:
        return batch
    values = batch.values
    mask_axes = axes_of_mask(mask, batch.axes)
    mask = rearrange(_moved_to(mask, values), mask_axes, batch.axes)
    if isinstance(values, np.ndarray):
        valid = np.broadcast_to(mask, values.shape)
    else:
        valid = mask.expand(values.shape)
    if batch.valid is not None:
        valid = valid & batch.valid
    return batch._replace(valid=valid)


def _moved_to(mask: Array, values: Array) -> Array:
    """Return a mask as an array if ``values`` is one, and otherwise as a tensor on its device."""
    if isinstance(values, np.ndarray):
        return view_as_array(mask) if is_tensor(mask) else np.asarray(mask)
    if not is_tensor(mask):
        # torch can share only memory that is writable and has no negative strides.
        mask = view_as_tensor(np.require(mask, requirements=["C", "W"]))
    return mask.to(values.device)


def pair_with(entries: Iterable[Any], masks: Any, layout: str) -> Iterator[tuple[Any, Any]]:
    """Yield each entry of a list with its mask."""
    if is_path(masks):
        raise ValueError(
            f"mask={shown(str(masks))!r} names files, which pair with image files by name, but X "
            "holds other things than paths. Give a list with a mask for each entry, as an array."
        )
    masks = convert_if_foreign(masks)
    if _serves_every_entry(masks, layout):
        yield from zip(entries, itertools.repeat(masks))
        return
    ended = object()
    for entry, mask in itertools.zip_longest(entries, masks, fillvalue=ended):
        if entry is ended or mask is ended:
            comparison = "more" if entry is ended else "fewer"
            raise ValueError(
                f"mask has {comparison} entries than X. "
                "Give a list with a mask, or None, for each entry."
            )
        yield entry, mask


def _serves_every_entry(mask: Any, layout: str) -> bool:
    """Tell whether this is one mask for all entries: None, a file, or only the pixel axes."""
    if mask is None or isinstance(mask, MaskFile):
        return True
    n_pixel_axes = len(set(layout) - set("NC"))
    if n_pixel_axes == 0 or getattr(mask, "ndim", None) != n_pixel_axes:
        return False
    return type_name(mask) == "bool"

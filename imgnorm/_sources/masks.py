"""The ``mask`` that fit takes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from imgnorm._backends.host import view_as_array, view_as_tensor
from imgnorm._core.arrays import Array, is_store, is_tensor, type_name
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
        """For an image that is no file, whose channels may be on any axis."""
        return np.asarray(self.valid.any(axis=0))


def read(files: ImageFiles) -> Iterator[MaskFile]:
    for path, valid, declared in decode_files(files, 1, piecewise=False):
        yield MaskFile(path, np.asarray(valid), declared)


def checked(mask: Any, batch: Batch) -> Array:
    """The mask, unread, if it has the batch's axes, those without C, or the pixel axes alone."""
    if is_path(mask):
        raise ValueError(
            f"mask={shown(str(mask))!r} names files or a record's entry, but {batch.name} is an "
            "array. Pass the mask as an array too."
        )
    if is_xarray(mask):
        mask = mask.data
    if not (is_tensor(mask) or is_store(mask) or is_dask_array(mask)):
        mask = np.asarray(mask)
    if type_name(mask) != "bool":
        raise ValueError(
            f"mask must be bool, True on the pixels to use, but its type is {type_name(mask)}. "
            "Pass mask > 0 if that is what it means."
        )
    shape, axes = tuple(batch.values.shape), axes_of_mask(mask, batch.axes)
    lengths = rearranged_shape(shape, batch.axes, axes)
    if mask.ndim != len(axes) or any(
        m not in (n, 1) for m, n in zip(mask.shape, lengths, strict=True)
    ):
        choices = [str(rearranged_shape(shape, batch.axes, each)) for each in _choices(batch.axes)]
        raise ValueError(
            f"The mask of {batch.name} has shape {tuple(mask.shape)}; expected "
            f"{', or '.join(choices)}. Any of those lengths may be 1."
        )
    return mask


def _choices(axes: str) -> list[str]:
    without_channels = axes.replace("C", "")
    return list(dict.fromkeys([axes, without_channels, without_channels.replace("N", "") or axes]))


def axes_of_mask(mask: Array, axes: str) -> str:
    return next((each for each in _choices(axes) if len(each) == mask.ndim), axes)


def part_of(mask: Array | None, region: dict[str, Any], axes: str) -> Array | None:
    """The part for a tile, or for one image if the region has an index for N."""
    if mask is None:
        return None
    own = axes_of_mask(mask, axes)
    whole = {letter: 0 if isinstance(part, int) else slice(None) for letter, part in region.items()}
    broadcast = {a: whole[a] for a, n in zip(own, mask.shape, strict=True) if n == 1 and a in whole}
    return mask[index_of(region | broadcast, own)]


def applied(mask: Array | None, batch: Batch) -> Batch:
    """The batch with a checked mask, which moves to where the pixels are, and joins its own."""
    if mask is None:
        return batch
    values, axes = batch.values, axes_of_mask(mask, batch.axes)
    if isinstance(values, np.ndarray):
        mask = view_as_array(mask) if is_tensor(mask) else np.asarray(mask)
        valid = np.broadcast_to(rearrange(mask, axes, batch.axes), values.shape)
    else:
        if not is_tensor(mask):
            mask = view_as_tensor(np.require(mask, requirements=["C", "W"]))
        valid = rearrange(mask.to(values.device), axes, batch.axes).expand(values.shape)
    return batch._replace(valid=valid if batch.valid is None else valid & batch.valid)


def paired(entries: Iterable[Any], masks: Any, layout: str) -> Iterator[tuple[Any, Any]]:
    """Each entry of a list with its own mask. One that has only the pixel axes serves all."""
    if is_path(masks):
        raise ValueError(
            f"mask={shown(str(masks))!r} names files, which pair with image files by name, but X "
            "holds other things than paths. Give a list with a mask for each entry, as an array."
        )
    n_pixel_axes = len(set(layout) - set("NC"))
    is_shared = n_pixel_axes > 0 and getattr(masks, "ndim", 0) == n_pixel_axes
    if masks is None or isinstance(masks, MaskFile) or (is_shared and type_name(masks) == "bool"):
        yield from zip(entries, itertools.repeat(masks))
        return
    ended = object()
    for entry, mask in itertools.zip_longest(entries, masks, fillvalue=ended):
        if entry is ended or mask is ended:
            raise ValueError(
                f"mask has {'more' if entry is ended else 'fewer'} entries than X. "
                "Give a list with a mask, or None, for each entry."
            )
        yield entry, mask

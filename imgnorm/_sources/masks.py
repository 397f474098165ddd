"""The ``mask`` that fit takes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from imgnorm._backends.host import view_as_array, view_as_tensor
from imgnorm._core.arrays import Array, is_store, is_tensor
from imgnorm._core.dtypes import type_name
from imgnorm._core.layout import rearrange, rearranged_shape
from imgnorm._engine.batch import Batch, index_of
from imgnorm._sources import kinds


def checked(mask: Any, batch: Batch) -> Array:
    """The mask, if it has the batch's axes, or those without C. It is not read."""
    if kinds.is_xarray(mask):
        mask = mask.data
    if not (is_tensor(mask) or is_store(mask) or kinds.is_dask_array(mask)):
        mask = np.asarray(mask)
    if type_name(mask) != "bool":
        raise ValueError(
            f"mask must be bool, True on the pixels to use, but its type is {type_name(mask)}. "
            "Pass mask > 0 if that is what it means."
        )
    shape = tuple(batch.values.shape)
    without_channels = rearranged_shape(shape, batch.axes, batch.axes.replace("C", ""))
    if tuple(mask.shape) not in (shape, without_channels):
        raise ValueError(
            f"The mask of {batch.name} has shape {tuple(mask.shape)}; expected {shape}"
            + (f", or {without_channels} without channels." if "C" in batch.axes else ".")
        )
    return mask


def axes_of_mask(mask: Array, axes: str) -> str:
    return axes if mask.ndim == len(axes) else axes.replace("C", "")


def part_of(mask: Array | None, region: dict[str, Any], axes: str) -> Array | None:
    return None if mask is None else mask[index_of(region, axes_of_mask(mask, axes))]


def applied(mask: Array | None, batch: Batch) -> Batch:
    """The batch with a checked mask, which moves to where the pixels are."""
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
    return batch._replace(valid=valid)


def paired(entries: Iterable[Any], masks: Any) -> Iterator[tuple[Any, Any]]:
    """Each entry of a list with its own mask."""
    if masks is None:
        yield from zip(entries, itertools.repeat(None))
        return
    ended = object()
    for entry, mask in itertools.zip_longest(entries, masks, fillvalue=ended):
        if entry is ended or mask is ended:
            raise ValueError(
                f"mask has {'more' if entry is ended else 'fewer'} entries than X. "
                "Give a list with a mask, or None, for each entry."
            )
        yield entry, mask

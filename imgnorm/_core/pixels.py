"""Pixels as the back ends see them, and ways to cut them up."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import (
    Array,
    as_held_by,
    bfloat16_as_floats,
    namespace,
    permute,
    type_name,
)


class Pixels(NamedTuple):
    """Images in canonical order, ``(N, C, ...)``, with masks of the same shape."""

    values: Array
    missing: Array | None = None  # True where missing, as in a masked array
    valid: Array | None = None  # False where missing, as in fit's ``mask``

    def map(self, function: Callable[[Array], Array]) -> "Pixels":
        """Apply a function to the values and to each mask."""
        values, missing, valid = self
        return Pixels(
            function(values),
            None if missing is None else function(missing),
            None if valid is None else function(valid),
        )

    def marking(self, nodata: float | tuple[float, ...] | None) -> "Pixels":
        """Mark nodata as missing, where the kernels could not find it all by themselves.

        They look for one value. So this is for several values, and for infinity, which stands for
        both of its signs.
        """
        if isinstance(nodata, tuple):
            markers = nodata
        elif nodata in (math.inf, -math.inf):
            markers = (nodata,)
        else:
            return self
        values = _comparable(self.values)
        missing = self.missing
        for marker in markers:
            held = as_held_by(type_name(self.values), marker)
            if held is None:
                continue
            found = abs(values) == math.inf if math.isinf(held) else values == held
            missing = found if missing is None else found | missing
        return Pixels(self.values, missing, self.valid)

    def in_order(self, order: tuple[int, ...] | None) -> "Pixels":
        """Return a copy with the channels in this order, or the pixels themselves for None."""
        if order is None:
            return self
        return self.map(lambda array: _take_channels(array, order))

    def select(self, index: tuple[slice | np.ndarray, ...]) -> "Pixels":
        """Return a part of the values, with the same part of each mask."""
        return self.map(lambda array: array[index])


def _comparable(values: Array) -> Array:
    """Widen to floats the types that their library cannot compare with a number."""
    name = type_name(values)
    if isinstance(values, np.ndarray):
        return bfloat16_as_floats(values) if name == "bfloat16" else values
    return values.float() if name == "uint16" else values


def _take_channels(array: Array, order: tuple[int, ...]) -> Array:
    """Copy the channels of an ``(N, C, ...)`` array or tensor in this order."""
    if isinstance(array, np.ndarray):
        return array[:, list(order)]
    # A list as an index is sent from the host on every call, and CUDA cannot use it on uint16.
    return namespace(array).stack([array[:, channel] for channel in order], 1)


def are_single_pixels(array: Array) -> bool:
    """Tell whether a batch has several images of one pixel each, as the rows of a table are."""
    return len(array) > 1 and math.prod(array.shape[2:]) == 1


def as_one_image(array: Array) -> Array:
    """View N images of one pixel as one image of N pixels, ``(1, C, N)``."""
    return array.reshape(array.shape[:2]).T[None]


def split(
    shape: Sequence[int], limit: int, whole: Sequence[int] = (1,), multiples: Sequence[int] = ()
) -> Iterator[tuple[slice, ...]]:
    """Cover ``shape`` with blocks of about ``limit`` elements at most, cutting early axes first.

    The axes in ``whole`` are never cut. ``multiples`` may give, for each axis, a length whose
    multiples the cuts must fall on.
    """
    block = list(shape)
    for axis, length in enumerate(shape):
        size = math.prod(block)
        if size > limit and axis not in whole:
            unit = multiples[axis] if multiples else 1
            block[axis] = _even_step(length, limit * length // size, unit)

    slices_by_axis = []
    for length, step in zip(shape, block, strict=True):
        starts = range(0, length, max(step, 1))
        slices_by_axis.append([slice(start, min(start + step, length)) for start in starts])
    return itertools.product(*slices_by_axis)


def _even_step(length: int, max_step: int, unit: int) -> int:
    """Return a multiple of ``unit`` that cuts ``length`` into few parts of nearly one size.

    It is no more than ``max_step``, unless one unit is more.
    """
    n_units = math.ceil(length / unit)
    n_parts = math.ceil(n_units / max(max_step // unit, 1))
    return min(math.ceil(n_units / n_parts) * unit, length)


class Rows(NamedTuple):
    """A way to view arrays that have the same pixel axes as ``(N, C, ..., rows, width)``."""

    order: tuple[int, ...] | None  # of all the axes, or None to leave them as they are
    size: tuple[int, ...]  # of the pixel axes, once they are joined

    @classmethod
    def of(
        cls, arrays: Sequence[Array | None], *, keep_order: bool = False, keep_last: bool = False
    ) -> "Rows":
        """Find the view that makes the rows of these arrays longest.

        Pixel axes are sorted by the first array's strides, unless ``keep_order``, and joined where
        every array allows it; ``keep_last`` leaves the last one alone.
        """
        strides = tuple([_strides(array)[2:] for array in arrays if array is not None])
        first: Array = arrays[0]
        return _join_axes(tuple(first.shape[2:]), strides, keep_order, keep_last)

    def view(self, array: Array) -> Array:
        """Return the view of one of the arrays."""
        ordered = permute(array, self.order) if self.order else array
        return ordered.reshape(array.shape[:2] + self.size)

    def planes(self) -> Iterator[tuple[int, ...]]:
        """Yield every index of the axes before the rows, which a cropped volume may have."""
        return itertools.product(*map(range, self.size[:-2]))


def as_rows(
    arrays: Sequence[Array | None], *, keep_order: bool = False, keep_last: bool = False
) -> list[list[Array]]:
    """Return sets of views, each ``(N, C, rows, width)``, that cover the arrays. See ``Rows``."""
    rows = Rows.of(arrays, keep_order=keep_order, keep_last=keep_last)
    joined = [None if array is None else rows.view(array) for array in arrays]
    if len(rows.size) == 2:
        return [joined]
    views = []
    for plane in rows.planes():
        index = (slice(None), slice(None), *plane)
        views.append([None if array is None else array[index] for array in joined])
    return views


@lru_cache(maxsize=256)
def _join_axes(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], keep_order: bool, keep_last: bool
) -> Rows:
    """Join the pixel axes that follow each other in every array's memory, so that rows are long.

    The axes are first sorted by the first array's strides, unless either flag is set. With
    ``keep_last``, the last axis is joined to no other.
    """
    axes = list(range(len(shape)))
    if not (keep_order or keep_last):
        axes.sort(key=lambda axis: -abs(strides[0][axis]))

    def can_join(outer: int, inner: int) -> bool:
        """Tell whether a step along ``outer`` goes just past all of ``inner``, in every array."""
        return all(each[outer] == each[inner] * shape[inner] for each in strides)

    lengths: list[int] = []
    previous = None
    for axis in axes:
        if keep_last and axis == axes[-1]:
            lengths.append(shape[axis])
        elif shape[axis] > 1:
            if previous is not None and can_join(previous, axis):
                lengths[-1] *= shape[axis]
            else:
                lengths.append(shape[axis])
            previous = axis
    while len(lengths) < 2:  # there are always rows and a width
        lengths.insert(0, 1)

    order = None
    if axes != sorted(axes):
        order = (0, 1, *[axis + 2 for axis in axes])  # N and C stay first
    return Rows(order, tuple(lengths))


def _strides(array: Array) -> tuple[int, ...]:
    """Return strides in bytes for an array and in elements for a tensor, so never mix the two."""
    return array.strides if isinstance(array, np.ndarray) else array.stride()

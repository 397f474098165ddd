"""Pixels as the back ends see them, and ways to cut them up."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from imgnorm._core.arrays import Array, as_held_by, bfloat16_as_floats, permute, type_name


class Pixels(NamedTuple):
    """Images in canonical order, ``(N, C, ...)``, with masks of the same shape."""

    values: Array
    missing: Array | None = None  # True where missing, as in a masked array
    valid: Array | None = None  # False where missing, as in fit's ``mask``

    def map(self, function: Callable[[Array], Array]) -> "Pixels":
        values, missing, valid = self
        return Pixels(
            function(values),
            None if missing is None else function(missing),
            None if valid is None else function(valid),
        )

    def marking(self, nodata: float | tuple[float, ...] | None) -> "Pixels":
        """The kernels look for one value. This marks any others, and both infinities for one."""
        if not isinstance(nodata, tuple) and nodata not in (math.inf, -math.inf):
            return self
        values, missing, name = self.values, self.missing, type_name(self.values)
        if isinstance(values, np.ndarray):
            values = bfloat16_as_floats(values) if name == "bfloat16" else values
        elif name == "uint16":  # which torch cannot always compare
            values = values.float()
        for value in nodata if isinstance(nodata, tuple) else (nodata,):
            if (held := as_held_by(name, value)) is not None:
                found = (abs(values) == math.inf) if math.isinf(held) else values == held
                missing = found if missing is None else found | missing
        return Pixels(self.values, missing, self.valid)

    def in_order(self, order: tuple[int, ...] | None) -> "Pixels":
        return self if order is None else self.map(lambda array: array[:, list(order)])

    def select(self, index: tuple[slice | np.ndarray, ...]) -> "Pixels":
        return self.map(lambda array: array[index])


def are_single_pixels(array: Array) -> bool:
    return len(array) > 1 and math.prod(array.shape[2:]) == 1


def as_one_image(array: Array) -> Array:
    return array.reshape(array.shape[:2]).T[None]


def split(
    shape: Sequence[int], limit: int, whole: Sequence[int] = (1,), grain: Sequence[int] = ()
) -> Iterator[tuple[slice, ...]]:
    """Cover ``shape`` with blocks of about ``limit`` elements at most, cutting early axes first.

    The axes in ``whole`` are never cut, and cuts fall on multiples of ``grain``.
    """
    block = list(shape)
    for axis, length in enumerate(shape):
        size = math.prod(block)
        if size > limit and axis not in whole:
            unit = grain[axis] if grain else 1
            longest = max(limit * length // size // unit, 1)
            n_units = -(-length // unit)
            n_blocks = -(-n_units // longest)
            block[axis] = min(-(-n_units // n_blocks) * unit, length)
    return itertools.product(
        *[
            [slice(start, min(start + step, length)) for start in range(0, length, max(step, 1))]
            for length, step in zip(shape, block, strict=True)
        ]
    )


class Rows(NamedTuple):
    """A way to view arrays that have the same pixel axes as ``(N, C, ..., rows, width)``."""

    order: tuple[int, ...] | None
    size: tuple[int, ...]

    @classmethod
    def of(
        cls, arrays: Sequence[Array | None], *, keep_order: bool = False, keep_last: bool = False
    ) -> "Rows":
        """The way that makes rows longest.

        Pixel axes are sorted by the first array's strides, unless ``keep_order``, and joined where
        every array allows it; ``keep_last`` leaves the last one alone.
        """
        strides = tuple([_strides(array)[2:] for array in arrays if array is not None])
        first: Array = arrays[0]
        return _join_axes(tuple(first.shape[2:]), strides, keep_order, keep_last)

    def view(self, array: Array) -> Array:
        ordered = permute(array, self.order) if self.order else array
        return ordered.reshape(array.shape[:2] + self.size)

    def planes(self) -> Iterator[tuple[int, ...]]:
        """Every index of the axes before the rows. Only the likes of a cropped volume have any."""
        return itertools.product(*map(range, self.size[:-2]))


def as_rows(
    arrays: Sequence[Array | None], *, keep_order: bool = False, keep_last: bool = False
) -> list[list[Array]]:
    """Sets of views, each ``(N, C, rows, width)``, that cover the arrays. See ``Rows``."""
    rows = Rows.of(arrays, keep_order=keep_order, keep_last=keep_last)
    joined = [None if array is None else rows.view(array) for array in arrays]
    if len(rows.size) == 2:
        return [joined]
    return [
        [None if array is None else array[(slice(None), slice(None), *plane)] for array in joined]
        for plane in rows.planes()
    ]


@lru_cache(maxsize=256)
def _join_axes(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], keep_order: bool, keep_last: bool
) -> Rows:
    axes = list(range(len(shape)))
    if not (keep_order or keep_last):
        axes.sort(key=lambda axis: -abs(strides[0][axis]))
    lengths: list[int] = []
    previous = None
    for axis in axes:
        if keep_last and axis == axes[-1]:
            lengths.append(shape[axis])
        elif shape[axis] > 1:
            if previous is not None and all(s[previous] == s[axis] * shape[axis] for s in strides):
                lengths[-1] *= shape[axis]
            else:
                lengths.append(shape[axis])
            previous = axis
    order = None if axes == sorted(axes) else (0, 1, *[axis + 2 for axis in axes])
    return Rows(order, (1,) * (2 - len(lengths)) + tuple(lengths))


def _strides(array: Array) -> tuple[int, ...]:
    """In bytes for an array and in elements for a tensor, so compare them only within one."""
    return array.strides if isinstance(array, np.ndarray) else array.stride()

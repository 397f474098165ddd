"""Getting any array to a kernel: as it is where possible, otherwise a converted block at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from imgnorm._backends.cpu.compiler import array_type, is_kernel_safe
from imgnorm._backends.cpu.intrinsics import STORAGE_TYPES
from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._core.arrays import (
    INTEGER_RANGES,
    NARROW_TYPES,
    bfloat16_as_floats,
    saturation_limits,
    type_name,
)
from imgnorm._core.pixels import Pixels

KERNEL_TYPES = ("uint8", "uint16", "int16", "float16", "bfloat16", "float32", "float64")

TASK_SIZE = 4 << 20  # elements: Ctrl-C has to wait for one task
CONVERTED_SIZE = 1 << 17  # elements: each thread holds a few copies of a converted block
_MAX_CONVERTING_THREADS = 6
_TASKS_PER_THREAD = 4
_ELEMENTS_PER_THREAD = 1 << 19  # below this, waking a thread costs more than it gains
SMALLEST_SHARED = 2 * _ELEMENTS_PER_THREAD


def thread_count(n_threads: int | None, size: int, converting: bool = False) -> int:
    useful = size // _ELEMENTS_PER_THREAD
    if converting:
        useful = min(useful, _MAX_CONVERTING_THREADS)
    return min(useful, n_threads or default_thread_count()) if useful > 1 else 1


def task_size(size: int, n_threads: int) -> int:
    """Several tasks for each thread, so that one that starts late or runs slowly takes fewer."""
    if n_threads == 1:
        return TASK_SIZE
    return min(max(size // (n_threads * _TASKS_PER_THREAD), _ELEMENTS_PER_THREAD), TASK_SIZE)


def is_direct(array: np.ndarray) -> bool:
    return type_name(array) in KERNEL_TYPES and is_kernel_safe(array)


def is_readable(pixels: Pixels) -> bool:
    """Whether a kernel can read the pixels as they are. It takes one mask."""
    return is_direct(pixels.values) and (pixels.missing is None or pixels.valid is None)


def literal_step(array: np.ndarray) -> int:
    """The step along a row if it is common enough to compile for, and otherwise 0."""
    step = array.strides[-1] // array.itemsize if array.shape[-1] > 1 else 1
    return step if 1 <= step <= 4 else 0


def as_floats(pixels: Pixels, nodata: float | None) -> np.ndarray:
    """A native float copy with NaN for every missing pixel."""
    values, name = pixels.values, type_name(pixels.values)
    if name == "bfloat16":
        values = bfloat16_as_floats(values)
    floats = values.astype(np.float32 if name in NARROW_TYPES else np.float64, order="C")
    if nodata is not None:
        np.copyto(floats, np.nan, where=values == nodata)
    if pixels.missing is not None:
        np.copyto(floats, np.nan, where=pixels.missing)
    if pixels.valid is not None:
        np.copyto(floats, np.nan, where=~pixels.valid)
    return floats


def store(floats: np.ndarray, out: np.ndarray, fill: float) -> None:
    """Write float64 results, with NaN for the missing ones, into a type that has no kernel."""
    missing = np.isnan(floats)
    name = type_name(out)
    if name in INTEGER_RANGES:
        floats[missing] = 0
        np.rint(floats.clip(*saturation_limits(name), out=floats), out=floats)
    with np.errstate(over="ignore"):
        out[...] = floats
    if not math.isnan(fill):
        out[missing] = fill


class FitVariant(NamedTuple):
    """What a kernel is compiled for. A step is in elements along a row; 0 means any."""

    source: str
    source_step: int
    mask_step: int | None
    nodata: bool

    @property
    def value_type(self) -> str:
        return "float32" if self.source in STORAGE_TYPES else self.source

    def signature(self, *others: object) -> tuple:
        """Pixels, their mask, the mask's value on valid pixels and nodata, then ``others``."""
        return (
            array_type(STORAGE_TYPES.get(self.source, self.source), 4),
            types.none if self.mask_step is None else array_type("uint8", 4),
            types.intp,
            getattr(types, self.value_type) if self.nodata else types.none,
            *others,
        )


def kernel_call(
    block: Pixels, nodata: float | None, any_step: bool = False
) -> tuple[FitVariant, tuple[Any, ...]]:
    """The variant for a block of rows, and the arguments with which every kernel begins."""
    if not is_readable(block):
        block, nodata = Pixels(as_floats(block, nodata)), None
    values, missing, valid = block
    mask = missing if valid is None else valid
    name = type_name(values)
    variant = FitVariant(
        name,
        0 if any_step else literal_step(values),
        None if mask is None else 0 if any_step else literal_step(mask),
        nodata is not None,
    )
    return variant, (
        values.view(np.uint16) if name in STORAGE_TYPES else values,
        None if mask is None else mask.view(np.uint8),
        int(valid is not None),
        nodata,
    )

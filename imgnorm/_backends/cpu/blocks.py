"""Getting any array to a kernel, in blocks of a size that suits the threads.

An array is *direct* if a kernel can use it as it is. Any other array, such as one of int64 or of
the other byte order, is converted to floats, one small block at a time.
"""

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

# The most elements in one task. A kernel cannot be interrupted, so Ctrl-C waits for one task.
TASK_SIZE = 4 << 20

# Each thread that converts holds a few copies of its block. These two limits bound that memory.
CONVERTED_SIZE = 1 << 17
_MAX_CONVERTING_THREADS = 6

# With several tasks for each thread, one that starts late or runs slowly simply takes fewer.
_TASKS_PER_THREAD = 4

# For fewer elements than this, waking a thread costs more than it gains.
_ELEMENTS_PER_THREAD = 1 << 19
SMALLEST_SHARED = 2 * _ELEMENTS_PER_THREAD

# Steps up to this get kernels of their own. That covers planar images, and interleaved up to RGBA.
_MAX_LITERAL_STEP = 4


def thread_count(n_threads: int | None, size: int, converting: bool = False) -> int:
    """Return how many threads are worth using on ``size`` elements, up to ``n_threads``."""
    useful = size // _ELEMENTS_PER_THREAD
    if converting:
        useful = min(useful, _MAX_CONVERTING_THREADS)
    if useful <= 1:
        return 1
    return min(useful, n_threads or default_thread_count())


def task_size(size: int, n_threads: int) -> int:
    """Return how many elements a task should have, when threads share ``size`` of them."""
    if n_threads == 1:
        return TASK_SIZE
    even_share = size // (n_threads * _TASKS_PER_THREAD)
    return min(max(even_share, _ELEMENTS_PER_THREAD), TASK_SIZE)


def is_direct(array: np.ndarray) -> bool:
    """Return whether a kernel can read or write the array as it is."""
    return type_name(array) in KERNEL_TYPES and is_kernel_safe(array)


def is_readable(pixels: Pixels) -> bool:
    """Return whether a kernel can read the pixels as they are. It takes one mask at most."""
    return is_direct(pixels.values) and (pixels.missing is None or pixels.valid is None)


def literal_step(array: np.ndarray) -> int:
    """Return the step along a row if it is common enough to compile for, and otherwise 0."""
    if array.shape[-1] <= 1:
        return 1
    step = array.strides[-1] // array.itemsize
    return step if 1 <= step <= _MAX_LITERAL_STEP else 0


def as_floats(pixels: Pixels, nodata: float | None) -> np.ndarray:
    """Return a contiguous copy of the pixels as native floats, with NaN for every missing one."""
    values = pixels.values
    name = type_name(values)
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
    """Write float64 results into an ``out`` that is not direct, with ``fill`` in place of NaN.

    Integers are rounded and saturate, as they do in the kernels. This may overwrite ``floats``.
    """
    missing = np.isnan(floats)
    name = type_name(out)
    if name in INTEGER_RANGES:
        floats[missing] = 0
        floats.clip(*saturation_limits(name), out=floats)
        np.rint(floats, out=floats)
    with np.errstate(over="ignore"):  # a value too large for a narrow float becomes infinite
        out[...] = floats
    if not math.isnan(fill):
        out[missing] = fill


class FitVariant(NamedTuple):
    """The choices that a kernel which measures pixels is compiled for.

    Every such kernel begins with the same four arguments: the pixels, their mask, ``valid_flag``
    and ``nodata``. ``valid_flag`` is 1 if the mask marks the valid pixels, and 0 if it marks the
    missing ones.
    """

    source: str  # the pixels' type
    source_step: int
    mask_step: int | None  # None if there is no mask
    has_nodata: bool

    @property
    def value_type(self) -> str:
        """The type of a pixel once the kernel has decoded it."""
        return "float32" if self.source in STORAGE_TYPES else self.source

    def signature(self, *others: object) -> tuple:
        """Return the Numba types of the first four arguments, followed by ``others``."""
        pixels = array_type(STORAGE_TYPES.get(self.source, self.source), 4)
        mask = types.none if self.mask_step is None else array_type("uint8", 4)
        valid_flag = types.intp
        nodata = getattr(types, self.value_type) if self.has_nodata else types.none
        return (pixels, mask, valid_flag, nodata, *others)


def kernel_call(
    block: Pixels, nodata: float | None, any_step: bool = False
) -> tuple[FitVariant, tuple[Any, ...]]:
    """Return the variant that measures a block of rows, and the kernel's first four arguments.

    A kernel that does not vectorise gains nothing from a known step. It passes ``any_step``, so
    that it is compiled less often.
    """
    if not is_readable(block):
        block = Pixels(as_floats(block, nodata))
        nodata = None
    values, missing, valid = block

    source = type_name(values)
    source_step = 0 if any_step else literal_step(values)
    if source in STORAGE_TYPES:
        values = values.view(np.uint16)

    mask = missing if valid is None else valid
    mask_step = None
    if mask is not None:
        mask_step = 0 if any_step else literal_step(mask)
        mask = mask.view(np.uint8)

    valid_flag = int(valid is not None)
    variant = FitVariant(source, source_step, mask_step, nodata is not None)
    return variant, (values, mask, valid_flag, nodata)

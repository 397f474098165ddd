# mypy: disable-error-code="no-untyped-def"
"""A kernel that clears a batch from a few of its values, so that most need no check in Python."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from imgnorm._backends.cpu.blocks import is_direct
from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import STORAGE_TYPES, decode
from imgnorm._core.arrays import type_name
from imgnorm._core.mismatch import Limits

# Each value is a cache miss, and this many cost under 1% of normalising a batch of 32.
_SAMPLE_SIZE = 128
# Value i lies at the fraction i * step / 2**32 of each axis, modulo 1. The steps are irrational
# shares of 2**32, so that the places spread evenly and fall in with no pattern of the image.
_STEPS = (0x9E3779B9, 0x6A09E667, 0xC13FA9A9, 0x91E10DA5)


def bind_screen(
    like: np.ndarray, nodata: float | None, limits: Limits
) -> Callable[[np.ndarray], bool] | None:
    """Return a function that tells whether a sample of an array like this is within the limits.

    Returns None if the kernel cannot read such an array.
    """
    if like.size == 0 or not is_direct(like):
        return None
    source = type_name(like)
    kernel = _screen_kernel(source)
    skipped = math.nan if nodata is None else float(nodata)
    floor, ceiling, least_peak = map(float, limits)
    if like.ndim == 4 and source not in STORAGE_TYPES:
        return lambda x: kernel(x, skipped, floor, ceiling, least_peak)

    # The kernel takes four axes. A volume gives its middle slice, and a signal gains an axis.
    middle = [length // 2 for length in like.shape[2:-2]]
    new_axes = [None] * (4 - like.ndim)
    index = (slice(None), slice(None), *middle, *new_axes)
    stored = STORAGE_TYPES.get(source, source)
    return lambda x: kernel(x[index].view(stored), skipped, floor, ceiling, least_peak)


@cache
def _screen_kernel(source: str) -> Callable[..., bool]:
    """Compile the kernel that tells whether a sample of the pixels is within the limits."""

    def screen(x, nodata, floor, ceiling, least_peak):
        peak = -np.inf
        for i in range(1, _SAMPLE_SIZE + 1):
            stored = x[
                (i * _STEPS[0] & 0xFFFFFFFF) * x.shape[0] >> 32,
                (i * _STEPS[1] & 0xFFFFFFFF) * x.shape[1] >> 32,
                (i * _STEPS[2] & 0xFFFFFFFF) * x.shape[2] >> 32,
                (i * _STEPS[3] & 0xFFFFFFFF) * x.shape[3] >> 32,
            ]
            value = decode(stored, source)
            if value == nodata:
                continue
            if value < floor or value > ceiling:
                return False
            if value > peak:
                peak = value
        return peak >= least_peak

    pixels = array_type(STORAGE_TYPES.get(source, source), 4)
    return compile_kernel(screen, (source,), (pixels, *[types.float64] * 4))

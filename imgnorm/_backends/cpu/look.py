# mypy: disable-error-code="no-untyped-def"
"""A glance at some pixels before any is written, so that only a suspect goes back to Python."""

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

_SAMPLE_SIZE = 128
# An irrational share of 2 ** 32 for each axis, so that the steps fall in with no pattern.
_STEPS = (0x9E3779B9, 0x6A09E667, 0xC13FA9A9, 0x91E10DA5)


def bind_look(
    like: np.ndarray, nodata: float | None, limits: Limits
) -> Callable[[np.ndarray], bool] | None:
    """A function that tells whether pixels of this form keep to the limits, if there is one."""
    if like.size == 0 or not is_direct(like):
        return None
    source, (floor, ceiling, least_peak) = type_name(like), map(float, limits)
    kernel = _look_kernel(source)
    skipped = math.nan if nodata is None else float(nodata)
    if like.ndim == 4 and source not in STORAGE_TYPES:
        return lambda x: kernel(x, skipped, floor, ceiling, least_peak)
    middle = [length // 2 for length in like.shape[2:-2]]
    index = (slice(None), slice(None), *middle, *[None] * (4 - like.ndim))
    stored = STORAGE_TYPES.get(source, source)
    return lambda x: kernel(x[index].view(stored), skipped, floor, ceiling, least_peak)


@cache
def _look_kernel(source: str) -> Callable[..., bool]:
    def look(x, nodata, floor, ceiling, least_peak):
        peak = -np.inf
        for i in range(1, _SAMPLE_SIZE + 1):
            stored = x[
                (i * _STEPS[0] & 0xFFFFFFFF) * x.shape[0] >> 32,
                (i * _STEPS[1] & 0xFFFFFFFF) * x.shape[1] >> 32,
                (i * _STEPS[2] & 0xFFFFFFFF) * x.shape[2] >> 32,
                (i * _STEPS[3] & 0xFFFFFFFF) * x.shape[3] >> 32,
            ]
            value = decode(stored, source)
            if value != nodata:
                if value < floor or value > ceiling:
                    return False
                peak = value if value > peak else peak
        return peak >= least_peak

    pixels = array_type(STORAGE_TYPES.get(source, source), 4)
    return compile_kernel(look, (source,), (pixels, *[types.float64] * 4))

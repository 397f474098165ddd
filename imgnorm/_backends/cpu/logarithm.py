# mypy: disable-error-code="no-untyped-def"
"""A logarithm of float32 that the compiler can vectorise.

Without AVX-512, NumPy's own takes most of a stretch's time. This makes a stretch twice as fast.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from imgnorm._backends.cpu.compiler import array_type, compile_kernel
from imgnorm._backends.cpu.intrinsics import pointer, reinterpret

_FRACTION_BITS = 23
_ROOT_OF_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_LOG_2 = np.float32(math.log(2))
# log(m) = 2 * (s + s**3 / 3 + s**5 / 5 + ...), where s = (m - 1) / (m + 1). For m between the roots
# of a half and of 2, these four terms leave less than float32's rounding.
_SERIES = tuple(np.float32(2 / power) for power in (1, 3, 5, 7))


def log_in_place(x: np.ndarray) -> None:
    """Replace each value of a contiguous float32 array by its logarithm, or NaN if it has none."""
    _log_kernel()(x.reshape(-1))


@cache
def _log_kernel() -> Callable[..., None]:
    """Compile the kernel that takes logarithms in place, with no call and no branch."""

    def log(x):
        values = pointer(x, (0,))
        for i in range(len(x)):
            value = values[i]
            # A denormal number has no exponent to read, so it is first made larger.
            is_denormal = value < _SMALLEST_NORMAL
            scaled = value * np.float32(2**_FRACTION_BITS if is_denormal else 1)

            # Split it into m * 2**exponent, with m between the roots of a half and of 2.
            bits = reinterpret(scaled, np.int32)
            exponent = np.int32(np.int32(bits - _ROOT_OF_HALF_BITS) >> _FRACTION_BITS)
            m = reinterpret(np.int32(bits - np.int32(exponent << _FRACTION_BITS)), np.float32)
            power = np.float32(exponent) - np.float32(_FRACTION_BITS if is_denormal else 0)

            s = (m - np.float32(1)) / (m + np.float32(1))
            square = s * s
            series = _SERIES[0] + square * (
                _SERIES[1] + square * (_SERIES[2] + square * _SERIES[3])
            )
            result = power * _LOG_2 + s * series
            result = result if value < np.inf else value  # infinity and NaN stay as they are
            values[i] = result if value > 0 else np.float32(np.nan)

    return compile_kernel(log, (), (array_type("float32", 1, writable=True),))

"""A cursor over bytes that trusts no length read from them."""

import math
import struct
from collections.abc import Sequence

import numpy as np

MAX_RANK = 32


class ByteReader:
    """Read a buffer from the front, without copying. Reading past its end is a ValueError."""

    def __init__(self, content: bytes | bytearray | memoryview) -> None:
        self._content = memoryview(content)
        self._position = 0

    @property
    def remaining(self) -> int:
        return len(self._content) - self._position

    def take(self, size: int) -> memoryview:
        if size > self.remaining:
            raise ValueError(f"it is cut short: {size} bytes are due where {self.remaining} remain")
        self._position += size
        return self._content[self._position - size : self._position]

    def integer(self, code: str) -> int:
        """Read one little-endian integer, of the type that `struct` calls ``code``."""
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def array(self, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
        """View the next bytes as an array in C order."""
        check_shape(shape)
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def expect_end(self) -> None:
        if self.remaining:
            raise ValueError(f"{self.remaining} bytes follow the end of its contents")


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a declared shape that no image has. NumPy would take -1 to mean "the rest"."""
    if len(shape) > MAX_RANK:
        raise ValueError(f"it declares {len(shape)} axes")
    if not shape or min(shape) < 1:
        raise ValueError(f"it declares the shape {tuple(shape)}, which holds no pixels")

"""NumPy's .npy files."""

import math
import os
import threading
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from imgnorm._formats.images.errors import Damaged, Refusal
from imgnorm._formats.images.raster import Raster, WindowedImage


def read_npy_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether it is in Fortran order, and the type."""
    if npy_format.read_magic(file) == (1, 0):
        return npy_format.read_array_header_1_0(file)
    return npy_format.read_array_header_2_0(file)


class NpyImage(WindowedImage):
    """An array of shape (H, W) or (C, H, W)."""

    def __init__(self, file: BinaryIO) -> None:
        shape, self._is_fortran, self._dtype = read_npy_header(file)
        _check_is_image(shape, self._dtype)
        self._file, self._offset, self._lock = file, file.tell(), threading.Lock()
        self._shape = (1, *shape)[-3:]
        n_channels, height, width = self._shape
        self.size = (height, width)
        self.block = (height, 1) if self._is_fortran else (1, width)
        self.pixel_bytes = n_channels * self._dtype.itemsize

    def read(self, rows: range, columns: range) -> Raster:
        n_stored = os.fstat(self._file.fileno()).st_size - self._offset
        if n_stored < self.nbytes:
            raise Damaged(f"it holds {n_stored:,} of {self.nbytes:,} bytes")
        # Mapped afresh each time, so that the pages already read do not stay resident.
        with self._lock:
            stored = np.memmap(
                self._file,
                dtype=self._dtype,
                mode="r",
                offset=self._offset,
                shape=self._shape,
                order="F" if self._is_fortran else "C",
            )
        window = stored[:, rows.start : rows.stop, columns.start : columns.stop]
        return Raster(np.array(window, dtype=self._dtype.newbyteorder("=")))


def _check_is_image(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise Refusal(
            f"it holds values of type {dtype}, and pickles are never loaded. Save the image as "
            "an array of real numbers."
        )
    if len(shape) not in (2, 3) or math.prod(shape) == 0:
        raise Refusal(
            f"an image has shape (H, W) or (C, H, W), but it holds {shape}. For a batch, pass "
            "np.load(path, mmap_mode='r') instead of the path."
        )
    if len(shape) == 3 and any(shape[2] <= few < min(shape[:2]) for few in (4, 16)):
        raise Refusal(
            f"its shape {shape} looks channels-last, but a .npy image must be (C, H, W). Save "
            "np.moveaxis(image, -1, 0), or load the arrays yourself and use layout='NHWC'."
        )

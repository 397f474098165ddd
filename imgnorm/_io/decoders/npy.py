"""NumPy's .npy files."""

import io
import threading
from typing import BinaryIO

import numpy as np

from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Raster, WindowedImage, read_into


def holds_image(file: BinaryIO, head: bytes) -> bool:
    return len(_read_header(file)[0]) > 1  # A vector holds labels.


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """``np.load`` could map only a local file, and a map's pages count as memory."""
    file.seek(0)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


class NpyImage(WindowedImage):
    """An array of shape (H, W) or (C, H, W)."""

    def __init__(self, file: BinaryIO, head: bytes, admit: Admit) -> None:
        shape, self._is_fortran, self._dtype = _read_header(file)
        _check_is_image(shape, self._dtype)
        self._file, self._offset, self._lock = file, file.tell(), threading.Lock()
        self._n_stored = file.seek(0, io.SEEK_END) - self._offset
        self._n_channels, height, width = (1, *shape)[-3:]
        self.size = (height, width)
        self.block = (height, 1) if self._is_fortran else (1, width)
        self.pixel_bytes = self._n_channels * self._dtype.itemsize

    def read(self, *window: range) -> Raster:
        rows, columns = window
        if self._n_stored < self.nbytes:
            raise Damaged(f"it holds {self._n_stored:,} of {self.nbytes:,} bytes")
        height, width = self.size
        if self._is_fortran:  # Stored as (W, H, C).
            stored = np.empty((len(columns), height, self._n_channels), self._dtype)
            self._fill(stored, columns.start * height * self._n_channels)
            values = stored.T[:, rows.start : rows.stop]
        else:
            stored = np.empty((self._n_channels, len(rows), width), self._dtype)
            for channel, plane in enumerate(stored):
                self._fill(plane, (channel * height + rows.start) * width)
            values = stored[:, :, columns.start : columns.stop]
        return Raster(values.astype(self._dtype.newbyteorder("="), copy=False))

    def _fill(self, target: np.ndarray, first_value: int) -> None:
        with self._lock:
            self._file.seek(self._offset + first_value * self._dtype.itemsize)
            if read_into(target, self._file):
                raise Damaged("it ends before its last pixel")


def _check_is_image(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise Refusal(
            f"it holds values of type {dtype}, and pickles are never loaded. Save the image as "
            "an array of real numbers."
        )
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise Refusal(
            f"an image has shape (H, W) or (C, H, W), but it holds {shape}. For a batch, pass "
            "np.load(path, mmap_mode='r') instead of the path."
        )
    # Up to 4 colours or 16 bands on the last axis, and more than that on both of the others.
    if len(shape) == 3 and any(shape[2] <= few < min(shape[:2]) for few in (4, 16)):
        raise Refusal(
            f"its shape {shape} looks channels-last, but a .npy image must be (C, H, W). Save "
            "np.moveaxis(image, -1, 0), or load the arrays yourself and use layout='NHWC'."
        )

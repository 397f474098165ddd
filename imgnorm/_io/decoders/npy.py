"""Reading images from NumPy's .npy files, a rectangle at a time.

``np.load`` is not used. It can map only a local file, and the pages of a map count as memory.
"""

import io
import math
import threading
from typing import BinaryIO

import numpy as np

from imgnorm._io.array_order import axes_in, doubt_about_order, looks_channels_last, raster_of
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Raster, WindowedImage, read_into

SIGNATURE = rb"\x93NUMPY"


def holds_image(file: BinaryIO, head: bytes) -> bool:
    """Tell whether the array could be an image. A vector holds something else, such as labels."""
    shape, _, _ = _read_header(file)
    return len(shape) > 1


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the type. Stop at the first value."""
    file.seek(0)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def open_array(file: BinaryIO, admit: Admit, layout: str | None) -> Raster | WindowedImage:
    """Open an (H, W) or (C, H, W) image to be read in parts. Read any other array whole."""
    shape, _, dtype = _read_header(file)
    _check_holds_numbers(shape, dtype)
    is_plain_picture = axes_in(layout, len(shape)) in (None, "HW", "CHW")
    if len(shape) < 2 or (is_plain_picture and not doubt_about_order(shape, layout)):
        _check_is_picture(shape)
        return NpyImage(file)

    admit(math.prod(shape) * dtype.itemsize)
    file.seek(0)
    array = np.lib.format.read_array(file, allow_pickle=False)
    return raster_of(array.astype(dtype.newbyteorder("="), copy=False), layout)


class NpyImage(WindowedImage):
    """An array of shape (H, W) or (C, H, W) in an open file."""

    def __init__(self, file: BinaryIO) -> None:
        shape, self._is_fortran, self._dtype = _read_header(file)
        self._file = file
        self._lock = threading.Lock()
        self._data_start = file.tell()
        self._n_stored_bytes = file.seek(0, io.SEEK_END) - self._data_start
        self._n_channels = shape[0] if len(shape) == 3 else 1

        height, width = shape[-2:]
        self.size = (height, width)
        self.block = (height, 1) if self._is_fortran else (1, width)
        self.pixel_bytes = self._n_channels * self._dtype.itemsize

    def read(self, *window: range) -> Raster:
        rows, columns = window
        if self._n_stored_bytes < self.nbytes:
            raise Damaged(f"it holds {self._n_stored_bytes:,} of {self.nbytes:,} bytes")

        height, width = self.size
        if self._is_fortran:
            # The values are stored as (W, H, C), so read whole columns.
            stored = np.empty((len(columns), height, self._n_channels), self._dtype)
            self._read_values(stored, columns.start * height * self._n_channels)
            values = stored.T[:, rows.start : rows.stop]
        else:
            stored = np.empty((self._n_channels, len(rows), width), self._dtype)
            for channel, plane in enumerate(stored):
                self._read_values(plane, (channel * height + rows.start) * width)
            values = stored[:, :, columns.start : columns.stop]
        return Raster(values.astype(self._dtype.newbyteorder("="), copy=False))

    def _read_values(self, target: np.ndarray, first_index: int) -> None:
        """Fill ``target`` with consecutive values of the file, from that at ``first_index``."""
        with self._lock:
            self._file.seek(self._data_start + first_index * self._dtype.itemsize)
            n_lacking = read_into(target, self._file)
        if n_lacking:
            raise Damaged("it ends before its last pixel")


def _check_holds_numbers(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array that is empty, or that holds anything but real numbers."""
    if dtype.kind not in "biuf":
        raise Refusal(
            f"it holds values of type {dtype}, and pickles are never loaded. Save the image as "
            "an array of real numbers."
        )
    if min(shape, default=1) < 1:
        raise Refusal(f"it has no pixels, as its shape is {shape}. Replace it, or leave it out.")


def _check_is_picture(shape: tuple[int, ...]) -> None:
    """Refuse a shape that is not that of one grey or channels-first image."""
    if len(shape) not in (2, 3):
        raise Refusal(
            f"an image has shape (H, W) or (C, H, W), but it holds {shape}. For a batch, pass "
            "np.load(path, mmap_mode='r') instead of the path."
        )
    if looks_channels_last(shape):
        raise Refusal(
            f"its shape {shape} looks channels-last, but here a .npy image must be (C, H, W). "
            "Save np.moveaxis(image, -1, 0), or give the files to a normaliser with layout='NHWC'."
        )

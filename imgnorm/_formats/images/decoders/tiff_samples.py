"""Any rectangle of the stored samples of a TIFF page, put together from its tiles or strips."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from imgnorm._formats.images.errors import Damaged, Refusal

if TYPE_CHECKING:
    from threading import Lock

    from tifffile import TiffPage

_JPEG, _LERC = 7, 34887
_BLACK_IS_ZERO, _RGB = 1, 2


class TiffSamples:
    """Reads one page, or the plane that lies ``shift`` bytes behind it.

    ``lock`` guards the file, and ``fill`` stands for a sparse file's gaps.
    """

    def __init__(self, page: TiffPage, lock: Lock, fill: np.generic | int, shift: int = 0) -> None:
        from tifffile import TIFF

        if page.compression not in TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise Refusal(f"its compression, {name}, is not supported. Save it with Deflate.")
        self._page, self._lock, self._fill, self._shift = page, lock, fill, shift
        self._decode = page.decode  # Made on first use, which must not be on several threads.
        self._jpeg = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
        self._n_planes, _, height, width, self._n_interleaved = page.shaped
        if height == 0 or width == 0:
            raise Damaged("the TIFF has no height or width")

        strip = (min(page.rowsperstrip, height), width)
        self._segment = (page.tilelength, page.tilewidth) if page.is_tiled else strip
        self._n_down = math.ceil(height / self._segment[0])
        self._n_across = math.ceil(width / self._segment[1])
        # Rows that are stored as they are can be read alone, however long their strip is.
        self._is_raw = (
            not page.is_tiled
            and page.compression == page.predictor == page.fillorder == 1
            and page.bitspersample == 8 * page.dtype.itemsize
        )
        self.block = (1, width) if self._is_raw else self._segment

    def read(self, rows: range, columns: range) -> np.ndarray:
        """Return the samples in a rectangle as (C, h, w)."""
        shape = (self._n_planes, len(rows), len(columns), self._n_interleaved)
        samples = np.empty(shape, self._page.dtype)
        for plane, vertical, horizontal in itertools.product(
            range(self._n_planes),
            _overlaps(rows, self._segment[0]),
            _overlaps(columns, self._segment[1]),
        ):
            down, rows_in, rows_out = vertical
            across, columns_in, columns_out = horizontal
            index = (plane * self._n_down + down) * self._n_across + across
            target = samples[plane, rows_out, columns_out]
            if index >= min(len(self._page.dataoffsets), len(self._page.databytecounts)):
                raise Damaged("the TIFF lists too few tiles or strips")
            if not (self._page.dataoffsets[index] and self._page.databytecounts[index]):
                target[...] = self._fill
            elif self._is_raw:
                target[...] = self._read_raw_rows(index, rows_in)[:, columns_in]
            else:
                target[...] = self._decode_segment(index)[rows_in, columns_in]
        return samples[..., 0] if self._n_planes > 1 else samples[0].transpose(2, 0, 1)

    def _read_raw_rows(self, index: int, rows: slice) -> np.ndarray:
        dtype = self._page.dtype.newbyteorder(self._page.parent.byteorder)
        row_shape = (self._segment[1], self._n_interleaved)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if self._page.databytecounts[index] < rows.stop * row_bytes:
            raise Damaged("a strip of the TIFF is too short")
        offset = self._page.dataoffsets[index] + rows.start * row_bytes
        data = self._read_bytes(offset, (rows.stop - rows.start) * row_bytes)
        return np.frombuffer(data, dtype).reshape(-1, *row_shape)

    def _decode_segment(self, index: int) -> np.ndarray:
        """Return (h, w, samples). tifffile gets LERC's masks, and JPEG's bands, wrong."""
        import imagecodecs

        page = self._page
        data = self._read_bytes(page.dataoffsets[index], page.databytecounts[index])
        if page.compression == _LERC and (segment := self._masked_lerc(data)) is not None:
            return segment
        if page.compression == _JPEG and page.photometric in (_BLACK_IS_ZERO, _RGB):
            decode = partial(imagecodecs.jpeg_decode, data, tables=page.jpegtables)
            if self._n_interleaved == 1:
                return decode()[..., None]
            if self._n_interleaved == 3 and page.photometric == _BLACK_IS_ZERO:
                return decode(colorspace="RGB", outcolorspace="RGB")  # As stored: not YCbCr.
        segment, _, _ = self._decode(data, index, **self._jpeg)
        return segment[0]

    def _masked_lerc(self, data: bytes) -> np.ndarray | None:
        """libtiff moves NaN, and an alpha of only 0 and 255, into LERC's own mask."""
        import imagecodecs

        is_float = self._page.dtype.kind == "f"
        if not is_float and self._page.extrasamples[-1:] != (2,):
            return None
        values, valid = imagecodecs.lerc_decode(data, masks=True)
        if valid is not None and valid.ndim == 3:  # The bands differ in it, and come one by one.
            values, valid = np.moveaxis(values, 0, -1), np.moveaxis(valid, 0, -1)
        values = np.atleast_3d(values)
        valid = np.broadcast_to(True if valid is None else np.atleast_3d(valid), values.shape)
        if values.shape[2] < self._n_interleaved:
            return np.dstack([values, valid[..., 0] * np.uint8(255)])
        values = np.where(valid, values, np.nan) if is_float else values
        return values.view(values.dtype.newbyteorder(self._page.parent.byteorder))

    def _read_bytes(self, offset: int, count: int) -> bytes:
        file, offset = self._page.parent.filehandle, offset + self._shift
        data = b""
        if offset + count <= file.size:
            with self._lock:
                file.seek(offset)
                while len(data) < count and (more := file.read(count - len(data))):
                    data += more  # One system call gives at most 2 GB.
        if len(data) < count:
            raise Damaged("the TIFF ends before its last pixel")
        return data


def _overlaps(wanted: range, step: int) -> list[tuple[int, slice, slice]]:
    """List the segments of length ``step`` that ``wanted`` touches.

    Each comes with the overlap, counted from its own start and from that of ``wanted``.
    """
    overlaps = []
    for index in range(wanted.start // step, math.ceil(wanted.stop / step)):
        origin = index * step
        start, stop = max(origin, wanted.start), min(origin + step, wanted.stop)
        in_segment = slice(start - origin, stop - origin)
        overlaps.append((index, in_segment, slice(start - wanted.start, stop - wanted.start)))
    return overlaps

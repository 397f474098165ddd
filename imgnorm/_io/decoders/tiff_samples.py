"""Reading any rectangle of the samples that a TIFF page stores.

A page is cut into *segments*, which are either tiles or strips of whole rows. Its bands are either
interleaved in each segment, or stored one after another as separate *planes*.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from imgnorm._io.decoders.tiff_codecs import COMPRESSIONS_WITH_HEADER, JPEG, LERC, check_segment
from imgnorm._io.decoders.tiff_colour import BLACK_IS_ZERO, RGB, STRAIGHT_ALPHA
from imgnorm._io.errors import Damaged, Refusal

if TYPE_CHECKING:
    from threading import Lock

    from tifffile import TiffPage


class TiffSamples:
    """Reads the samples of one page, from any thread.

    Parameters
    ----------
    page : TiffPage
        The page to read.
    lock : Lock
        Guards the position of the file, which all its pages share.
    fill : number
        The value of the segments that a sparse file leaves out.
    shift : int, default=0
        Bytes to add to the page's offsets, to reach an image of a stack that has only one page.
    """

    def __init__(self, page: TiffPage, lock: Lock, fill: np.generic | int, shift: int = 0) -> None:
        from tifffile import TIFF

        if page.compression not in TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise Refusal(f"its compression, {name}, is not supported. Save it with Deflate.")
        self._page = page
        self._lock = lock
        self._fill = fill
        self._shift = shift
        # tifffile prepares these on first use, which must not happen on several threads at once.
        self._decode_with_tifffile = page.decode
        self._jpeg_options = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}

        self._n_planes, _, height, width, self._n_interleaved = page.shaped
        if height == 0 or width == 0:
            raise Damaged("the TIFF has no height or width")
        if page.is_tiled:
            self._segment_height = page.tilelength
            self._segment_width = page.tilewidth
        else:
            self._segment_height = min(page.rowsperstrip, height)
            self._segment_width = width
        self._n_down = math.ceil(height / self._segment_height)
        self._n_across = math.ceil(width / self._segment_width)
        self._n_listed = min(len(page.dataoffsets), len(page.databytecounts))

        # A raw row can be read alone, however long its strip is.
        self._has_raw_rows = _has_raw_rows(page)
        block_height = 1 if self._has_raw_rows else self._segment_height
        self.block = (block_height, self._segment_width)

    def read(self, rows: range, columns: range) -> np.ndarray:
        """Return the samples in a rectangle as (C, h, w)."""
        shape = (self._n_planes, len(rows), len(columns), self._n_interleaved)
        samples = np.empty(shape, self._page.dtype)
        for plane, down, across in itertools.product(
            range(self._n_planes),
            _overlaps(rows, self._segment_height),
            _overlaps(columns, self._segment_width),
        ):
            index = (plane * self._n_down + down.segment) * self._n_across + across.segment
            part = self._read_part(index, down.in_segment, across.in_segment)
            samples[plane, down.in_result, across.in_result] = part

        if self._n_planes > 1:
            return samples[..., 0]
        return samples[0].transpose(2, 0, 1)

    def _read_part(self, index: int, rows: slice, columns: slice) -> np.ndarray | np.generic | int:
        """Return a rectangle of one segment as (h, w, samples), or the fill if it is left out."""
        if index >= self._n_listed:
            raise Damaged("the TIFF lists too few tiles or strips")
        if self._page.dataoffsets[index] == 0 or self._page.databytecounts[index] == 0:
            return self._fill
        if self._has_raw_rows:
            return self._read_raw_rows(index, rows)[:, columns]
        return self._decode_segment(index)[rows, columns]

    def _read_raw_rows(self, index: int, rows: slice) -> np.ndarray:
        """Return some rows of an uncompressed strip as (h, w, samples), reading only those."""
        page = self._page
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        row_shape = (self._segment_width, self._n_interleaved)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if page.databytecounts[index] < rows.stop * row_bytes:
            raise Damaged("a strip of the TIFF is too short")

        offset = page.dataoffsets[index] + rows.start * row_bytes
        data = self._read_bytes(offset, (rows.stop - rows.start) * row_bytes)
        return np.frombuffer(data, dtype).reshape(-1, *row_shape)

    def _decode_segment(self, index: int) -> np.ndarray:
        """Decompress one segment to (h, w, samples).

        tifffile does that, except where it differs from GDAL: it ignores LERC's mask, and takes the
        bands in a JPEG for colours.
        """
        page = self._page
        data = self._read_bytes(page.dataoffsets[index], page.databytecounts[index])
        if page.compression in COMPRESSIONS_WITH_HEADER:
            data = check_segment(data, page)

        if page.compression == LERC and _may_use_lerc_mask(page):
            return self._decode_masked_lerc(data)
        if page.compression == JPEG:
            import imagecodecs

            if self._n_interleaved == 1 and page.photometric in (BLACK_IS_ZERO, RGB):
                return imagecodecs.jpeg_decode(data, tables=page.jpegtables)[..., None]
            if self._n_interleaved == 3 and page.photometric == BLACK_IS_ZERO:
                # Naming the same colour space twice leaves the three bands as they are stored.
                return imagecodecs.jpeg_decode(
                    data, tables=page.jpegtables, colorspace="RGB", outcolorspace="RGB"
                )
        segment, _, _ = self._decode_with_tifffile(data, index, **self._jpeg_options)
        return segment[0]  # Its first axis is the tile's depth, which is 1.

    def _decode_masked_lerc(self, data: bytes) -> np.ndarray:
        """Decompress a LERC segment, and turn its mask back into the NaN or alpha that it was."""
        import imagecodecs

        values, valid = imagecodecs.lerc_decode(data, masks=True)
        if valid is None:
            valid = np.array(True)
        elif valid.ndim == 3:
            # Each band has its own mask, and then the bands come first.
            values = np.moveaxis(values, 0, -1)
            valid = np.moveaxis(valid, 0, -1)
        values = np.atleast_3d(values)
        valid = np.broadcast_to(np.atleast_3d(valid), values.shape)

        lacks_alpha = values.shape[2] < self._n_interleaved
        if lacks_alpha:
            alpha = valid[..., 0] * np.uint8(255)
            return np.dstack([values, alpha])
        if self._page.dtype.kind == "f":
            values = np.where(valid, values, np.nan)
        # libtiff puts the samples in the file's byte order before LERC compresses them.
        return values.view(values.dtype.newbyteorder(self._page.parent.byteorder))

    def _read_bytes(self, offset: int, count: int) -> bytes:
        """Return exactly ``count`` bytes from one of the page's offsets, or refuse a cut file."""
        file = self._page.parent.filehandle
        offset += self._shift
        if offset + count > file.size:
            raise Damaged("the TIFF ends before its last pixel")

        data = b""
        with self._lock:
            file.seek(offset)
            while len(data) < count:  # One system call gives at most 2 GB.
                more = file.read(count - len(data))
                if not more:
                    raise Damaged("the TIFF ends before its last pixel")
                data += more
        return data


def segment_bytes(page: TiffPage) -> int:
    """Return the size of one decoded segment, or 0 if the page's rows are read without decoding."""
    if _has_raw_rows(page):
        return 0
    return math.prod(page.chunks) * page.dtype.itemsize


def _has_raw_rows(page: TiffPage) -> bool:
    """Tell whether a page is in strips whose bytes are the samples themselves."""
    return (
        not page.is_tiled
        and page.compression == 1  # None
        and page.predictor == 1  # None
        and page.fillorder == 1  # The usual order of bits
        and page.bitspersample == 8 * page.dtype.itemsize
    )


def _may_use_lerc_mask(page: TiffPage) -> bool:
    """Tell whether libtiff may have moved some of a page's information into LERC's own mask.

    It does that with NaN, and with a last channel of alpha that is only 0 and 255.
    """
    return page.dtype.kind == "f" or page.extrasamples[-1:] == (STRAIGHT_ALPHA,)


class _Overlap(NamedTuple):
    """The part of one segment that lies in a wanted range, along one axis."""

    segment: int
    in_segment: slice  # Counted from the start of the segment.
    in_result: slice  # Counted from the start of the wanted range.


def _overlaps(wanted: range, segment_length: int) -> list[_Overlap]:
    """List the segments along one axis that ``wanted`` touches, each with the part that it does."""
    first = wanted.start // segment_length
    end = math.ceil(wanted.stop / segment_length)
    overlaps = []
    for segment in range(first, end):
        origin = segment * segment_length
        start = max(origin, wanted.start)
        stop = min(origin + segment_length, wanted.stop)
        in_segment = slice(start - origin, stop - origin)
        in_result = slice(start - wanted.start, stop - wanted.start)
        overlaps.append(_Overlap(segment, in_segment, in_result))
    return overlaps

"""The stored samples of a TIFF page: reading any rectangle of them, and what they mean."""

from __future__ import annotations

import itertools
import math
import re
import struct
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from imgnorm._io.decoders.jpeg import read_jpeg2000_header, read_jpeg_header, read_jpegxl_header
from imgnorm._io.decoders.pictures import read_webp_header
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import (
    Raster,
    channels_first,
    cmyk_to_rgb,
    in_any_channel,
    is_opacity,
    stretch_to_bytes,
    unpremultiply,
)

if TYPE_CHECKING:
    from threading import Lock

    from tifffile import TiffPage

_JPEG, _LERC, _PNG, _WEBP, _JPEG_XL = 7, 34887, 34933, 50001, 50002
_JPEG_2000_COMPRESSIONS = (33003, 33004, 33005, 34712)
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _INKS, _YCBCR = 0, 1, 2, 3, 5, 6
_N_COLOUR_SAMPLES = {
    _WHITE_IS_ZERO: 1,
    _BLACK_IS_ZERO: 1,
    _RGB: 3,
    _PALETTE: 1,
    _INKS: 4,
    _YCBCR: 3,
}
_PREMULTIPLIED = 1
_ALPHA_KINDS = (_PREMULTIPLIED, 2)  # Any other extra sample is a band like the rest.
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_PHOTOMETRIC_TAG, _INK_SET_TAG, _LUMA_WEIGHTS_TAG, _BLACK_AND_WHITE_TAG = 262, 332, 529, 532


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
        # These codecs allocate what their own headers declare, whatever the TIFF's say.
        if _encoded_size(page.compression, data) > 8 * math.prod(page.chunks):
            raise Damaged("a tile or strip is larger than the TIFF declares")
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


def _encoded_size(compression: int, data: bytes) -> int:
    if compression in _JPEG_2000_COMPRESSIONS:
        return read_jpeg2000_header(data)[2]
    if compression == _PNG:
        return math.prod(struct.unpack_from(">II", data, 16))
    if compression == _WEBP:
        return math.prod(read_webp_header(data)[:2])
    if compression == _JPEG_XL:
        return math.prod(read_jpegxl_header(data, index=None)[0])
    return read_jpeg_header(data).nbytes if compression == _JPEG and data[:2] == b"\xff\xd8" else 0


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


class TiffColour:
    """Turns the samples of one page into a raster."""

    def __init__(self, page: TiffPage, *, is_georeferenced: bool) -> None:
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise Refusal("its samples are not real numbers. Save them as integers or floats.")
        self._space = _colour_space(page)
        self._n_colour = _N_COLOUR_SAMPLES[self._space]
        n_samples = page.samplesperpixel
        first_extra = n_samples - len(page.extrasamples)
        self._alphas = [
            index
            for index, kind in enumerate(page.extrasamples, first_extra)
            if kind in _ALPHA_KINDS and index >= self._n_colour
        ]
        self._is_premultiplied = page.extrasamples == (_PREMULTIPLIED,)
        self._bands = [index for index in range(n_samples) if index not in self._alphas]
        # The band that each channel of the raster comes from.
        self.sources = [0] * 3 if self._space in (_PALETTE, _INKS) else self._bands
        # Tuples of bit depths, as in RGB565, come from tifffile already scaled to bytes.
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self._full = (1 << bits) - 1
        noted = re.search(r'SignificantBits="(\d\d?)"', page.parent.ome_metadata or "")
        n_bits = min(bits, int(noted[1])) if noted else bits
        self.full_brightness = 2 ** (n_bits - (page.dtype.kind == "i")) - 1
        self._is_georeferenced = is_georeferenced
        # GDAL and tifffile mark any fourth band as alpha. A painting program means it.
        self._doubts_alpha = is_georeferenced or page.parent.is_shaped
        self._palette = _read_palette(page) if self._space == _PALETTE else None
        self.pixel_bytes = (n_samples + 2 * (self._space == _PALETTE)) * page.dtype.itemsize

        needs_converting = self._space not in (_BLACK_IS_ZERO, _RGB)
        if needs_converting and (
            page.dtype.kind not in "bu" or bits > 32 or len(self._bands) != self._n_colour
        ):
            raise _unsupported(page)

    def interpret(self, samples: np.ndarray, missing: np.ndarray | None) -> Raster:
        """Convert (C, h, w) samples, and the mask of those that are nodata."""
        if samples.dtype == bool:
            samples = samples.view(np.uint8)
        colour = self._to_grey_or_rgb(self._without_alpha(samples))
        if missing is not None:
            missing = self._without_alpha(missing)
            if self._space in (_INKS, _YCBCR):
                missing = in_any_channel(missing)
        if not self._alphas:
            return Raster(colour, missing=missing)
        alpha = self._at_least_8_bits(samples[self._alphas])
        if self._is_premultiplied and colour.dtype.kind in "uf":
            colour = unpremultiply(colour, alpha, max(self._full, 255))
        is_data = self._doubts_alpha and not is_opacity(alpha, self._full)
        return Raster(
            colour,
            alpha,
            missing,
            alpha_may_be_data=is_data,
            is_georeferenced=self._is_georeferenced,
        )

    def _without_alpha(self, samples: np.ndarray) -> np.ndarray:
        alpha_is_last = self._bands[-1] == len(self._bands) - 1
        return samples[: len(self._bands)] if alpha_is_last else samples[self._bands]

    def _to_grey_or_rgb(self, samples: np.ndarray) -> np.ndarray:
        if self._palette is not None:
            return channels_first(self._palette[samples[0]])
        if self._space == _YCBCR:
            return _ycbcr_to_rgb(samples)
        if self._space == _WHITE_IS_ZERO:
            samples = self._full - samples
        elif self._space == _INKS:
            samples = cmyk_to_rgb(samples, self._full)
        return self._at_least_8_bits(samples)

    def _at_least_8_bits(self, samples: np.ndarray) -> np.ndarray:
        return stretch_to_bytes(samples, self._full) if self._full < 255 else samples


def _colour_space(page: TiffPage) -> int:
    """Return the colour space of the samples as tifffile gives them."""
    space = page.photometric
    if _PHOTOMETRIC_TAG not in page.tags and page.bitspersample != 1:
        return _BLACK_IS_ZERO
    if space in (_PALETTE, _WHITE_IS_ZERO) and page.parent.is_imagej:  # Only a display table.
        return _BLACK_IS_ZERO
    if space == _INKS and page.tags.valueof(_INK_SET_TAG, 1) != 1:  # Not CMYK, so just bands.
        return _BLACK_IS_ZERO
    if space == _YCBCR and page.samplesperpixel == 3:
        if page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1:
            return _RGB
        if _is_jfif_ycbcr(page):
            return _YCBCR
    if space == _YCBCR or space not in _N_COLOUR_SAMPLES:
        raise _unsupported(page)
    return space


def _is_jfif_ycbcr(page: TiffPage) -> bool:
    """Tell whether the samples are full-size, full-range, 8-bit BT.601."""
    usual = {
        _LUMA_WEIGHTS_TAG: (0.299, 0.587, 0.114),
        _BLACK_AND_WHITE_TAG: (0, 255, 128, 255, 128, 255),
    }
    for tag, expected in usual.items():
        fractions = page.tags.valueof(tag)
        if fractions and not np.allclose(np.divide(fractions[::2], fractions[1::2]), expected):
            return False
    return page.bitspersample == 8 and not page.is_subsampled


def _ycbcr_to_rgb(samples: np.ndarray) -> np.ndarray:
    from PIL import Image

    image = Image.merge("YCbCr", [Image.fromarray(plane) for plane in samples])
    return channels_first(np.array(image.convert("RGB")))


def _read_palette(page: TiffPage) -> np.ndarray:
    """Return the colours as (n, 3) bytes."""
    colours = page.colormap
    if colours is None:
        raise Damaged("the TIFF's palette is missing")
    if colours.max() > 255:  # As the standard says, though some writers store bytes.
        colours = colours // (257 if (colours % 256).any() else 256)  # As GDAL does.
    return np.ascontiguousarray(colours.T, dtype=np.uint8)


def _unsupported(page: TiffPage) -> Refusal:
    name = getattr(page.photometric, "name", page.photometric)
    return Refusal(
        f"its colour space, {name} with {page.samplesperpixel} samples of {page.dtype}, is not "
        "supported. Save it as RGB, or load the stored samples with tifffile.imread."
    )

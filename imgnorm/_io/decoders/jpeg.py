"""Decoding JPEG with libjpeg-turbo, through imagecodecs.

The library fills the rest of a truncated picture with grey, and reports nothing. So this module
reads the header itself, and checks that the data is complete.
"""

import struct
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from imgnorm._io.errors import Damaged
from imgnorm._io.raster import (
    EXIF_PREFIX,
    Admit,
    Declared,
    Raster,
    channels_first,
    cmyk_to_rgb,
    exif_orientation,
    whole_file,
)

SIGNATURE = rb"\xff\xd8\xff"
START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"

# Each segment starts with 0xFF and one of these markers. A frame's marker names its coding.
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}
_FRAMES = _HUFFMAN_FRAMES | {0xC3, 0xC5, 0xC6, 0xC7, 0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF}
_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_START_OF_SCAN = 0xDA
_APP1 = 0xE1  # The segment that holds EXIF.

# The marker, the length and the fields that we read of a segment fit in this many bytes.
_SEGMENT_START_BYTES = 11
# A longer header holds a camera's notes, which differ from file to file.
_MAX_CACHED_HEADER_BYTES = 2048


class JpegHeader(NamedTuple):
    """What the segments before the first scan say."""

    frame_marker: int
    bits: int
    nbytes: int  # The size of the decoded pixels.
    orientation: int
    scan_start: int  # The position of the compressed pixels.


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a JPEG file to grey or RGB."""
    data = whole_file(file, head, _END_OF_IMAGE)
    pixels, header = decode_complete(data, admit)
    colour = channels_first(pixels)
    full = (1 << header.bits) - 1
    if len(colour) == 4:
        # Photoshop stores the inks inverted, and every reader assumes that.
        colour = cmyk_to_rgb(full - colour, full)
    if header.bits in (8, 16):
        return Raster(colour, orientation=header.orientation)
    return Raster(colour, orientation=header.orientation, declared=Declared(max_value=full))


def decode_complete(data: bytes, admit: Admit, **options: Any) -> tuple[np.ndarray, JpegHeader]:
    """Decode a JPEG stream with these ``options`` of imagecodecs. Refuse one that is cut short."""
    import imagecodecs

    header = read_header(data)
    admit(header.nbytes)
    # Phones append videos and depth maps, so the end marker need not be last.
    if not data.endswith(_END_OF_IMAGE) and data.find(_END_OF_IMAGE, header.scan_start) < 0:
        raise Damaged("the JPEG has no end marker")

    pixels = imagecodecs.jpeg8_decode(data, **options)

    # A cut file may have been given an end marker. It then ends in mid-grey, but so do some sound
    # pictures. Extra bytes change the picture only if the decoder had run out of data.
    mid_grey = 1 << (header.bits - 1)
    if pixels.item(-1) == mid_grey and header.frame_marker in _HUFFMAN_FRAMES:
        with_extra_bytes = imagecodecs.jpeg8_decode(_extend_scan(data, header), **options)
        if not np.array_equal(pixels, with_extra_bytes):
            raise Damaged("the JPEG ends before its last pixel")
    return pixels, header


def _extend_scan(data: bytes, header: JpegHeader) -> bytes:
    """Return the stream with arbitrary bytes before its end marker, to test for truncation."""
    end = data.find(_END_OF_IMAGE, header.scan_start)
    extra_bytes = bytes(range(1, 255))  # Without 0xFF, which would start a marker.
    return data[:end] + extra_bytes + _END_OF_IMAGE


def read_header(data: bytes) -> JpegHeader:
    """Return the header of a JPEG stream."""
    # The files of a dataset often start with the same bytes, which need parsing only once.
    first_scan = data.find(b"\xff\xda", 0, _MAX_CACHED_HEADER_BYTES)
    if first_scan > 0:
        header = _parse_header_cached(data[: first_scan + _SEGMENT_START_BYTES])
        if header is not None:
            return header

    # The header is long, or the scan that was found is a thumbnail's.
    header = _parse_header(data)
    if header is None:
        raise Damaged("the JPEG ends in its header")
    return header


def _parse_header(data: bytes) -> JpegHeader | None:
    """Read the segments up to the picture's first scan. Return None if the data ends before it.

    Each segment is stepped over by its length, so a thumbnail inside one is never seen.
    """
    frame_marker = 0
    bits = 0
    nbytes = 0
    orientation = 0
    last_position = len(data) - _SEGMENT_START_BYTES

    position = data.find(b"\xff", len(START_OF_IMAGE))
    while 0 <= position <= last_position:
        marker = data[position + 1]
        if marker in _WITHOUT_LENGTH:
            position = data.find(b"\xff", position + 1)
            continue

        length = data[position + 2] << 8 | data[position + 3]  # It counts its own two bytes.
        start = position + 4
        end = position + 2 + length
        if marker == _START_OF_SCAN and bits:
            return JpegHeader(frame_marker, bits, nbytes, orientation or 1, scan_start=end)
        if marker in _FRAMES and not frame_marker:
            frame_marker = marker
            bits, height, width, n_channels = struct.unpack_from(">BHHB", data, start)
            sample_bytes = 1 if bits <= 8 else 2
            nbytes = height * width * n_channels * sample_bytes
        elif marker == _APP1 and not orientation:
            is_whole_exif = end < len(data) and data.startswith(EXIF_PREFIX, start)
            if is_whole_exif:
                orientation = exif_orientation(data[start:end])
        position = data.find(b"\xff", end)
    return None


_parse_header_cached = lru_cache(maxsize=64)(_parse_header)

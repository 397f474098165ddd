"""JPEG, through libjpeg-turbo in imagecodecs, which fills in a truncated file without a word."""

import struct
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from imgnorm._formats.images.colour import cmyk_to_rgb
from imgnorm._formats.images.errors import Damaged
from imgnorm._formats.images.orientation import EXIF_PREFIX, exif_orientation
from imgnorm._formats.images.raster import Admit, Raster, channels_first

_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}
_FRAMES = _HUFFMAN_FRAMES | {0xC3, 0xC5, 0xC6, 0xC7, 0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF}
_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
_END_OF_IMAGE = b"\xff\xd9"


class _Header(NamedTuple):
    frame: int
    bits: int
    nbytes: int
    orientation: int
    scan_start: int


def decode_jpeg(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    pixels, header = decode_whole_jpeg(head + file.read(), admit)
    colour = channels_first(pixels)
    if len(colour) == 4:  # Stored inverted, as Photoshop does and all readers assume.
        full = (1 << header.bits) - 1
        colour = cmyk_to_rgb(full - colour, full)
    return Raster(colour, orientation=header.orientation)


def decode_whole_jpeg(data: bytes, admit: Admit, **options: Any) -> tuple[np.ndarray, _Header]:
    """Decode with these ``options`` of imagecodecs, and refuse a stream that is cut short."""
    import imagecodecs

    header = _read_header(data)
    admit(header.nbytes)
    # Phones append videos and depth maps, so the end marker need not be last.
    if not data.endswith(_END_OF_IMAGE) and data.find(_END_OF_IMAGE, header.scan_start) < 0:
        raise Damaged("the JPEG has no end marker")

    decode = partial(imagecodecs.jpeg8_decode, **options)
    pixels = decode(data)
    ends_in_grey = pixels.item(-1) == 1 << (header.bits - 1)
    may_be_cut = ends_in_grey and header.frame in _HUFFMAN_FRAMES
    if may_be_cut and not np.array_equal(pixels, decode(_padded(data, header))):
        raise Damaged("the JPEG ends before its last pixel")
    return pixels, header


def _read_header(data: bytes) -> _Header:
    """Walk the segments up to the first scan, stepping over any thumbnail inside them."""
    frame = bits = nbytes = orientation = 0
    position = 2
    while 0 <= (position := data.find(b"\xff", position)) < len(data) - 10:
        marker = data[position + 1]
        if marker in _WITHOUT_LENGTH:
            position += 1
            continue
        start = position + 4
        position += 2 + (data[position + 2] << 8 | data[position + 3])
        if marker == _START_OF_SCAN and bits:
            return _Header(frame, bits, nbytes, orientation or 1, position)
        if marker in _FRAMES and not frame:
            bits, height, width, n_channels = struct.unpack_from(">BHHB", data, start)
            frame, nbytes = marker, height * width * n_channels * (1 if bits <= 8 else 2)
        elif marker == _APP1 and not orientation and data.startswith(EXIF_PREFIX, start):
            orientation = exif_orientation(data[start:position])
    raise Damaged("the JPEG ends in its header")


def _padded(data: bytes, header: _Header) -> bytes:
    """Tells a cut file that was given an end marker from a picture that really ends in grey.

    Bytes added before the marker change the picture only if the decoder ran out of data.
    """
    end = data.find(_END_OF_IMAGE, header.scan_start)
    return data[:end] + bytes(range(1, 255)) + _END_OF_IMAGE

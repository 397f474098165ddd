"""JPEG, JPEG 2000 and JPEG XL, through imagecodecs."""

import math
import re
import struct
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import (
    ANIMATED,
    EXIF_PREFIX,
    Admit,
    Raster,
    channels_first,
    cmyk_to_rgb,
    exif_orientation,
    stretch_to_bytes,
    with_alpha_last,
)

_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}
_FRAMES = _HUFFMAN_FRAMES | {0xC3, 0xC5, 0xC6, 0xC7, 0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF}
_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
_END_OF_IMAGE = b"\xff\xd9"

JPEG_2000 = rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51"
_CODESTREAM = re.compile(rb"(?:^|jp2c(?:.{8})??)(\xff\x4f\xff\x51)", re.DOTALL)
_CMYK_BOX = re.compile(rb"colr\x01..\0\0\0\x0c", re.DOTALL)
# The channel definitions, where the second of two or the last of four is opacity.
_ALPHA_BOX = re.compile(rb"cdef\0(\x02.{6}\0\x01|\x04.{18}\0\x03)\0[\x01\x02]", re.DOTALL)

JPEG_XL = rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n"


class _Header(NamedTuple):
    frame: int
    bits: int
    nbytes: int
    orientation: int
    scan_start: int


def decode_jpeg(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Through libjpeg-turbo, which fills in a truncated file without a word."""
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


def decode_jpeg2000(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Through OpenJPEG: Pillow would cut deep colour, and refuse bands."""
    import imagecodecs

    data = head + file.read()
    boxes, bits, nbytes = read_jpeg2000_header(data)
    has_palette = b"pclr" in boxes
    admit(3 * nbytes if has_palette else nbytes)
    pixels = channels_first(imagecodecs.jpeg2k_decode(data, planar=False))
    if bits < 8 and pixels.dtype.kind == "u" and not has_palette:
        pixels, bits = stretch_to_bytes(pixels, 2**bits - 1), 8
    if _CMYK_BOX.search(boxes):
        return Raster(cmyk_to_rgb(pixels, 2**bits - 1))
    if _ALPHA_BOX.search(boxes):
        return Raster(pixels[:-1], pixels[-1:])
    if not boxes and len(pixels) in (2, 4):  # A bare codestream cannot say.
        alpha = pixels[-1:]
        is_opacity = ((alpha == 0) | (alpha == 2**bits - 1)).all()
        return Raster(pixels[:-1], alpha, alpha_may_be_data=not is_opacity)
    return Raster(pixels)


def read_jpeg2000_header(data: bytes) -> tuple[bytes, int, int]:
    """Return the boxes before the codestream, the bits of a sample, and the decoded size."""
    if (found := _CODESTREAM.search(data)) is None:
        raise Damaged("the JPEG 2000 data ends in its header")
    start = found.start(1)
    right, bottom, left, top, n_channels, depth = struct.unpack_from(">4I16xHB", data, start + 8)
    bits = (depth & 0x7F) + 1
    sample_bytes = 1 if bits <= 8 else 2 if bits <= 16 else 4
    return data[:start], bits, (right - left) * (bottom - top) * n_channels * sample_bytes


def decode_jpegxl(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Through libjxl, which turns the image upright."""
    import imagecodecs

    data = head + file.read()
    shape, itemsize = _declared_array(data, index=0)
    admit(math.prod(shape) * itemsize)
    pixels = imagecodecs.jpegxl_decode(data, index=0)
    has_bands_first = pixels.ndim == 3 and pixels.shape[2] > 4  # Grey with extra channels.
    raster = Raster(pixels) if has_bands_first else with_alpha_last(pixels)
    is_animated = _declared_array(data, index=None)[0] != shape
    return raster._replace(caveat=ANIMATED if is_animated else None)


def _declared_array(data: bytes, index: int | None) -> tuple[list[int], int]:
    """Return the shape and the item size of one frame or of all, without decoding them.

    imagecodecs has no call for the header, but it names the shape when ``out`` has another.
    """
    import imagecodecs

    for dtype in map(np.dtype, ("uint8", "uint16", "float16", "float32")):
        try:
            imagecodecs.jpegxl_decode(data, index=index, out=np.empty(0, dtype))
        except ValueError as error:
            if found := re.search(r", shape=\((.+)\)", str(error)):
                return [int(length) for length in found[1].split(",")], dtype.itemsize
    raise Refusal("its type of sample is not supported. Save it as PNG or TIFF.")

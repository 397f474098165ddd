"""JPEG 2000, through OpenJPEG in imagecodecs: Pillow would cut deep colour, and refuse bands."""

import re
import struct
from typing import BinaryIO

from imgnorm._formats.images.colour import cmyk_to_rgb, stretch_to_bytes
from imgnorm._formats.images.errors import Damaged
from imgnorm._formats.images.raster import Admit, Raster, channels_first

JPEG_2000 = rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51"
_CODESTREAM = re.compile(rb"(?:^|jp2c(?:.{8})??)(\xff\x4f\xff\x51)", re.DOTALL)
_CMYK_BOX = re.compile(rb"colr\x01..\0\0\0\x0c", re.DOTALL)
# The channel definitions, where the second of two or the last of four is opacity.
_ALPHA_BOX = re.compile(rb"cdef\0(\x02.{6}\0\x01|\x04.{18}\0\x03)\0[\x01\x02]", re.DOTALL)


def decode_jpeg2000(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    import imagecodecs

    data = head + file.read()
    boxes, bits, nbytes = read_header(data)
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


def read_header(data: bytes) -> tuple[bytes, int, int]:
    """Return the boxes before the codestream, the bits of a sample, and the decoded size."""
    if (found := _CODESTREAM.search(data)) is None:
        raise Damaged("the JPEG 2000 data ends in its header")
    start = found.start(1)
    right, bottom, left, top, n_channels, depth = struct.unpack_from(">4I16xHB", data, start + 8)
    bits = (depth & 0x7F) + 1
    sample_bytes = 1 if bits <= 8 else 2 if bits <= 16 else 4
    return data[:start], bits, (right - left) * (bottom - top) * n_channels * sample_bytes

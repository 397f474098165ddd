"""Decoding JPEG 2000 with OpenJPEG, through imagecodecs.

Pillow would cut deep colour to 8 bits, and refuses images of many bands. A file is either a bare
codestream, or a series of boxes that describe the image, followed by the codestream.
"""

import re
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from imgnorm._io.errors import Damaged
from imgnorm._io.raster import (
    Admit,
    Raster,
    channels_first,
    cmyk_to_rgb,
    is_opacity,
    stretch_to_bytes,
)

SIGNATURE = rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51"

# The codestream's first two markers, at the start of the file or of the box named jp2c.
_CODESTREAM = re.compile(rb"(?:^|jp2c(?:.{8})??)(\xff\x4f\xff\x51)", re.DOTALL)
# The colour space with the number 12.
_CMYK_BOX = re.compile(rb"colr\x01..\0\0\0\x0c", re.DOTALL)
# The channel definitions, where the second of two or the last of four is opacity.
_ALPHA_BOX = re.compile(rb"cdef\0(\x02.{6}\0\x01|\x04.{18}\0\x03)\0[\x01\x02]", re.DOTALL)
# A palette's number of entries, and then its number of channels.
_PALETTE_BOX = re.compile(rb"pclr..(.)", re.DOTALL)
# A position on the Earth, as GeoJP2 or GMLJP2 records it.
_POSITION_BOX = re.compile(rb"uuid\xb1\x4b\xf8\xbd|gml\.root-instance")


class Jpeg2000Header(NamedTuple):
    """What a JPEG 2000 stream says before its pixels."""

    boxes: bytes  # Empty for a bare codestream.
    bits: int
    has_palette: bool
    nbytes: int  # The size of the decoded pixels.


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a JPEG 2000 file to grey, RGB or any number of bands."""
    import imagecodecs

    data = head + file.read()
    header = read_header(data)
    admit(header.nbytes)
    pixels = channels_first(imagecodecs.jpeg2k_decode(data, planar=False))

    bits = header.bits
    if pixels.dtype.kind == "i":
        bits -= 1  # One bit is the sign.
    elif bits < 8 and not header.has_palette:
        pixels = stretch_to_bytes(pixels, 2**bits - 1)
        bits = 8
    full = 2**bits - 1

    raster = _interpret_channels(pixels, header.boxes, full)
    if header.has_palette:
        return raster  # The bits are those of the indices, and not of the colours.
    return raster.of_depth(full)


def _interpret_channels(pixels: np.ndarray, boxes: bytes, full: int) -> Raster:
    """Convert inks to RGB, or split off an alpha channel, as the file's ``boxes`` say."""
    is_georeferenced = _POSITION_BOX.search(boxes) is not None
    if _CMYK_BOX.search(boxes):
        return Raster(cmyk_to_rgb(pixels, full), is_georeferenced=is_georeferenced)

    is_bare = not boxes
    if _ALPHA_BOX.search(boxes) or (is_bare and len(pixels) in (2, 4)):
        # A bare codestream cannot say what its last channel is, and GDAL marks any fourth band as
        # alpha. In those two cases, the channel's values decide.
        is_doubtful = is_bare or is_georeferenced
        return Raster(
            pixels[:-1],
            alpha=pixels[-1:],
            alpha_may_be_data=is_doubtful and not is_opacity(pixels[-1], full),
            is_georeferenced=is_georeferenced,
        )
    return Raster(pixels, is_georeferenced=is_georeferenced)


def read_header(data: bytes) -> Jpeg2000Header:
    """Return the header of a JPEG 2000 stream, with the size that the codestream declares."""
    codestream = _CODESTREAM.search(data)
    if codestream is None:
        raise Damaged("the JPEG 2000 data ends in its header")
    start = codestream.start(1)
    boxes = data[:start]

    # These are fields of the SIZ segment (ISO 15444-1, A.5.1). The tiling between them is skipped.
    right, bottom, left, top, n_channels, depth = struct.unpack_from(">4I16xHB", data, start + 8)
    bits = (depth & 0x7F) + 1  # The top bit says whether the samples are signed.
    sample_bytes = np.min_scalar_type(2**bits - 1).itemsize

    palette = _PALETTE_BOX.search(boxes)
    if palette is not None:
        n_channels *= ord(palette[1])
    nbytes = (right - left) * (bottom - top) * n_channels * sample_bytes
    return Jpeg2000Header(boxes, bits, palette is not None, nbytes)

"""JPEG, JPEG 2000 and JPEG XL, through imagecodecs."""

import math
import re
import struct
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import (
    ANIMATED,
    EXIF_PREFIX,
    Admit,
    Declared,
    Raster,
    channels_first,
    cmyk_to_rgb,
    exif_orientation,
    is_opacity,
    stretch_to_bytes,
    whole_file,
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
_POSITION_BOX = re.compile(rb"uuid\xb1\x4b\xf8\xbd|gml\.root-instance")  # GeoJP2, GMLJP2

JPEG_XL = rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n"
_XL_HEADER = re.compile(rb"(?:^|jxlc|jxlp.{4})\xff\x0a(.{,64})", re.DOTALL)


class _Header(NamedTuple):
    frame: int
    bits: int
    nbytes: int
    orientation: int
    scan_start: int


def decode_jpeg(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Through libjpeg-turbo, which fills in a truncated file without a word."""
    pixels, header = decode_whole_jpeg(whole_file(file, head, _END_OF_IMAGE), admit)
    colour, full = channels_first(pixels), (1 << header.bits) - 1
    if len(colour) == 4:  # Stored inverted, as Photoshop does and all readers assume.
        colour = cmyk_to_rgb(full - colour, full)
    raster = Raster(colour, orientation=header.orientation)
    return raster if full in (255, 65535) else raster._replace(declared=Declared(max_value=full))


def decode_whole_jpeg(data: bytes, admit: Admit, **options: Any) -> tuple[np.ndarray, _Header]:
    """Decode with these ``options`` of imagecodecs, and refuse a stream that is cut short."""
    import imagecodecs

    header = read_jpeg_header(data)
    admit(header.nbytes)
    # Phones append videos and depth maps, so the end marker need not be last.
    if not data.endswith(_END_OF_IMAGE) and data.find(_END_OF_IMAGE, header.scan_start) < 0:
        raise Damaged("the JPEG has no end marker")

    pixels = imagecodecs.jpeg8_decode(data, **options)
    ends_in_grey = pixels.item(-1) == 1 << (header.bits - 1)
    if (
        ends_in_grey
        and header.frame in _HUFFMAN_FRAMES
        and not np.array_equal(pixels, imagecodecs.jpeg8_decode(_padded(data, header), **options))
    ):
        raise Damaged("the JPEG ends before its last pixel")
    return pixels, header


def read_jpeg_header(data: bytes) -> _Header:
    """The files of a dataset often start with the same bytes, which need parsing only once."""
    # A thumbnail has a scan of its own, and then this much does not reach the picture's.
    scan = data.find(b"\xff\xda", 0, 2048)
    if scan > 0 and (header := _remembered(data[: scan + 11])):
        return header
    if header := _walk_header(data):
        return header
    raise Damaged("the JPEG ends in its header")


def _walk_header(data: bytes) -> _Header | None:
    """Go through the segments up to the first scan, stepping over any thumbnail inside them."""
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
        elif marker == _APP1 and position < len(data) and data.startswith(EXIF_PREFIX, start):
            orientation = orientation or exif_orientation(data[start:position])
    return None


_remembered = lru_cache(maxsize=64)(_walk_header)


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
    full = 2 ** (bits - (pixels.dtype.kind == "i")) - 1
    is_georeferenced = bool(_POSITION_BOX.search(boxes))
    if _CMYK_BOX.search(boxes):
        raster = Raster(cmyk_to_rgb(pixels, full))
    elif _ALPHA_BOX.search(boxes) or (not boxes and len(pixels) in (2, 4)):
        # A bare codestream cannot say, and GDAL marks any fourth band as alpha.
        is_data = (is_georeferenced or not boxes) and not is_opacity(pixels[-1], full)
        raster = Raster(pixels[:-1], pixels[-1:], alpha_may_be_data=is_data)
    else:
        raster = Raster(pixels)
    return raster._replace(is_georeferenced=is_georeferenced).of_depth(0 if has_palette else full)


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
    shape, itemsize = read_jpegxl_header(data, index=0)
    admit(math.prod(shape) * itemsize)
    pixels = imagecodecs.jpegxl_decode(data, index=0)
    has_bands_first = pixels.ndim == 3 and pixels.shape[2] > 4  # Grey with extra channels.
    raster = Raster(pixels) if has_bands_first else with_alpha_last(pixels)
    is_animated = read_jpegxl_header(data, index=None)[0] != shape
    if pixels.dtype == np.uint16:
        raster = raster.of_depth(2 ** _jpegxl_bits(data) - 1)
    return raster._replace(caveat=ANIMATED if is_animated else None)


def _jpegxl_bits(data: bytes) -> int:
    """Step over the fields before the depth, which imagecodecs does not tell (ISO 18181-1, D)."""
    unread = int.from_bytes(_XL_HEADER.findall(data)[0], "little")

    def take(*widths: int) -> int:
        """A field of so many bits. Where there are four widths, two bits choose one first."""
        nonlocal unread
        width = widths[take(2) if len(widths) == 4 else 0]
        unread, value = divmod(unread, 1 << width)
        return value

    def skip_size(if_small: tuple[int, ...], otherwise: tuple[int, ...]) -> None:
        widths = if_small if take(1) else otherwise
        take(*widths)
        if take(3) == 0:  # No usual aspect ratio, so the width follows.
            take(*widths)

    skip_size((5,), (9, 13, 18, 30))
    take(1)  # Whether all is as by default, which 16-bit samples are not.
    if take(1):
        take(3)  # The orientation.
        if take(1):  # A size to display it at.
            skip_size((5,), (9, 13, 18, 30))
        if take(1):  # A preview.
            skip_size((0, 0, 5, 9), (6, 8, 10, 12))
        if take(1):  # An animation's timing.
            for widths in (0, 0, 10, 30), (0, 0, 8, 10), (0, 3, 16, 32), (1,):
                take(*widths)
    take(1)  # Whether the samples are floats.
    return (8, 10, 12, 0)[take(2)] or take(6) + 1


def read_jpegxl_header(data: bytes, index: int | None) -> tuple[list[int], int]:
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

"""Decoding JPEG XL with libjxl, through imagecodecs. The library turns the image upright."""

import math
import re
from typing import BinaryIO, NamedTuple

import numpy as np

from imgnorm._io.errors import Refusal
from imgnorm._io.raster import ANIMATED, Admit, Raster, with_alpha_last

SIGNATURE = rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n"

# The start of the codestream, which is bare, in one box, or in the first of several boxes.
_CODESTREAM_HEADER = re.compile(rb"(?:^|jxlc|jxlp.{4})\xff\x0a(.{,64})", re.DOTALL)
_SAMPLE_TYPES = ("uint8", "uint16", "float16", "float32")
# How imagecodecs ends its complaint about an output array of the wrong shape.
_EXPECTED_SHAPE = re.compile(r", shape=\((.+)\)")

# The header is packed in bits (ISO 18181-1, annex D). Many fields have one of four widths.
_FourWidths = tuple[int, int, int, int]
_SMALL_IMAGE_SIDE_BITS = 5
_IMAGE_SIDE = (9, 13, 18, 30)
_SMALL_PREVIEW_SIDE = (0, 0, 5, 9)
_PREVIEW_SIDE = (6, 8, 10, 12)
_TICKS_NUMERATOR = (0, 0, 10, 30)
_TICKS_DENOMINATOR = (0, 0, 8, 10)
_N_LOOPS = (0, 3, 16, 32)
_USUAL_DEPTHS = (8, 10, 12)


class JpegXlHeader(NamedTuple):
    """The array that decoding would give."""

    shape: tuple[int, ...]
    sample_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.sample_bytes


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode the first frame of a JPEG XL file."""
    import imagecodecs

    data = head + file.read()
    first_frame = read_header(data, index=0)
    admit(first_frame.nbytes)
    pixels = imagecodecs.jpegxl_decode(data, index=0)

    # imagecodecs puts the bands first if the image is grey with extra channels. The last axis is
    # then the width, which is longer than that of RGBA.
    has_bands_first = pixels.ndim == 3 and pixels.shape[2] > 4
    raster = Raster(pixels) if has_bands_first else with_alpha_last(pixels)
    if pixels.dtype == np.uint16:
        raster = raster.of_depth(2 ** _read_bit_depth(data) - 1)

    all_frames = read_header(data, index=None)
    if all_frames.shape != first_frame.shape:
        raster = raster._replace(caveat=ANIMATED)
    return raster


def read_header(data: bytes, index: int | None) -> JpegXlHeader:
    """Return the size of the frame at ``index``, or of all frames, without decoding.

    imagecodecs has no call for this. But given an empty output array of the right type, it raises
    an error that names the shape that it needs. A test fails if that wording ever changes.
    """
    import imagecodecs

    for name in _SAMPLE_TYPES:
        try:
            imagecodecs.jpegxl_decode(data, index=index, out=np.empty(0, name))
        except ValueError as error:
            expected = _EXPECTED_SHAPE.search(str(error))
            if expected is not None:
                shape = tuple(int(length) for length in expected[1].split(","))
                return JpegXlHeader(shape, np.dtype(name).itemsize)
    raise Refusal("its type of sample is not supported. Save it as PNG or TIFF.")


class _BitReader:
    """Reads the fields of a JPEG XL header, starting from the lowest bit of the first byte."""

    def __init__(self, data: bytes) -> None:
        self._unread = int.from_bytes(data, "little")

    def read(self, n_bits: int) -> int:
        self._unread, value = divmod(self._unread, 1 << n_bits)
        return value

    def read_flag(self) -> bool:
        return self.read(1) == 1

    def skip(self, width: int | _FourWidths) -> None:
        """Step over a field. If it has four possible widths, its first two bits choose one."""
        if isinstance(width, tuple):
            width = width[self.read(2)]
        self.read(width)

    def skip_size(self, small_side: int | _FourWidths, large_side: _FourWidths) -> None:
        """Step over a height and a width, given how a side is stored if it is small or large."""
        is_small = self.read_flag()
        side = small_side if is_small else large_side
        self.skip(side)
        aspect_ratio = self.read(3)
        if aspect_ratio == 0:  # It is none of the usual ratios, so the width follows.
            self.skip(side)


def _read_bit_depth(data: bytes) -> int:
    """Return the bits in a sample of an image that decodes to uint16.

    imagecodecs does not report the depth, so step over the header's fields that come before it.
    """
    header = _BitReader(_CODESTREAM_HEADER.findall(data)[0])
    header.skip_size(_SMALL_IMAGE_SIDE_BITS, _IMAGE_SIDE)
    header.skip(1)  # Whether all else is as by default, which is never so above 8 bits.

    has_extra_fields = header.read_flag()
    if has_extra_fields:
        header.skip(3)  # The orientation.
        has_display_size = header.read_flag()
        if has_display_size:
            header.skip_size(_SMALL_IMAGE_SIDE_BITS, _IMAGE_SIDE)
        has_preview = header.read_flag()
        if has_preview:
            header.skip_size(_SMALL_PREVIEW_SIDE, _PREVIEW_SIDE)
        is_animated = header.read_flag()
        if is_animated:
            header.skip(_TICKS_NUMERATOR)
            header.skip(_TICKS_DENOMINATOR)
            header.skip(_N_LOOPS)
            header.skip(1)  # Whether the frames have time codes.

    header.skip(1)  # Whether the samples are floats.
    choice = header.read(2)
    if choice < len(_USUAL_DEPTHS):
        return _USUAL_DEPTHS[choice]
    return header.read(6) + 1

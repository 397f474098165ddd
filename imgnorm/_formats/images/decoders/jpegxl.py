"""JPEG XL, through libjxl in imagecodecs, which turns the image upright."""

import math
import re
from typing import BinaryIO

import numpy as np

from imgnorm._formats.images.errors import Refusal
from imgnorm._formats.images.raster import ANIMATED, Admit, Raster, with_alpha_last

JPEG_XL = rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n"


def decode_jpegxl(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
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

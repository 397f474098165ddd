"""Decoding AVIF and HEIC, which are two codecs in the same container, HEIF."""

import re
from typing import BinaryIO

import numpy as np

from imgnorm._io.raster import (
    ANIMATED,
    ORIENTATION_TAG,
    Admit,
    Raster,
    unpremultiply,
    with_alpha_last,
)

# The first box lists brands. After a generic one, mif1 or msf1, a later brand may name the codec.
AVIF_SIGNATURE = rb".{4}ftyp(m[is]f1(.{4}){1,8}?)?avi[fs]"
HEIC_SIGNATURE = rb".{4}ftyp(he[iv][cxms]|m[is]f1)"

# The byte of flags in the box that configures the AV1 decoder.
_AV1_FLAGS = re.compile(rb"\0\0\0.av1C\x81.(.)", re.DOTALL)
_TWELVE_BIT_FLAG = 0x20

_SEVERAL_IMAGES = (
    "holds several images, and only the main one is read. To use all, save them as files."
)


def decode_avif(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode the first frame of an AVIF file.

    Pillow reads the header. It would cut the pixels to 8 bits, so imagecodecs decodes those.
    """
    import imagecodecs
    from PIL.AvifImagePlugin import AvifImageFile

    file.seek(0)
    header = AvifImageFile(file)
    admit(header.n_frames * header.height * header.width * len(header.getbands()))

    file.seek(0)
    data = file.read()
    # Decode all the frames, because asking imagecodecs for one of several corrupts its memory.
    pixels = imagecodecs.avif_decode(data)
    admit(pixels.nbytes)  # Only now is the size of a sample known.

    if header.is_animated:
        first_frame = pixels[0].copy()  # A view would hold the other frames in memory.
        raster = with_alpha_last(first_frame)._replace(caveat=ANIMATED)
    else:
        raster = with_alpha_last(pixels)
    if pixels.itemsize == 2:
        raster = raster.of_depth(2 ** _deep_avif_bits(data) - 1)
    return raster._replace(orientation=header.getexif().get(ORIENTATION_TAG, 1))


def _deep_avif_bits(data: bytes) -> int:
    """Return the depth of an AVIF that has more than 8 bits. AV1 allows only 10 and 12."""
    for flags in _AV1_FLAGS.findall(data):
        if ord(flags) & _TWELVE_BIT_FLAG:
            return 12
    return 10


def decode_heic(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode the main image of a HEIC file. libheif turns it upright."""
    import pi_heif

    # These options leave deep samples as they are stored.
    heif = pi_heif.open_heif(head + file.read(), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    width, height = heif.size
    bits = heif.info["bit_depth"]
    channel_letters = heif.mode.partition(";")[0]  # A mode is such as "RGB" or "RGBA;10".
    sample_bytes = 1 if bits <= 8 else 2
    admit(height * width * len(channel_letters) * sample_bytes)

    full = 2**bits - 1
    raster = with_alpha_last(np.array(heif)).of_depth(full)
    if raster.alpha is not None and heif.premultiplied_alpha:
        raster = raster._replace(colour=unpremultiply(raster.colour, raster.alpha, full))
    if len(heif) > 1:
        raster = raster._replace(caveat=_SEVERAL_IMAGES)
    return raster

"""The two kinds of HEIF container: AVIF through imagecodecs, and HEIC through pi-heif."""

from typing import BinaryIO

import numpy as np

from imgnorm._formats.images.colour import unpremultiply
from imgnorm._formats.images.orientation import ORIENTATION_TAG
from imgnorm._formats.images.raster import ANIMATED, Admit, Raster, with_alpha_last

AVIF = rb".{4}ftyp(m[is]f1(.{4}){1,8}?)?avi[fs]"
HEIC = rb".{4}ftyp(he[iv][cxms]|m[is]f1)"
_SEVERAL = "holds several images, and only the main one is read. Save them as files to use all."


def decode_avif(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Pillow reads the header, but would cut the pixels to 8 bits."""
    import imagecodecs
    from PIL.AvifImagePlugin import AvifImageFile

    file.seek(0)
    header = AvifImageFile(file)
    admit(header.n_frames * header.height * header.width * len(header.getbands()))
    file.seek(0)
    # All the frames, because asking imagecodecs for one of several corrupts its memory.
    pixels = imagecodecs.avif_decode(file.read())
    admit(pixels.nbytes)  # Only now is the depth known.
    return with_alpha_last(pixels[0].copy() if header.is_animated else pixels)._replace(
        orientation=header.getexif().get(ORIENTATION_TAG, 1),
        caveat=ANIMATED if header.is_animated else None,
    )


def decode_heic(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """libheif turns the image upright."""
    import pi_heif

    heif = pi_heif.open_heif(head + file.read(), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    (width, height), bits = heif.size, heif.info["bit_depth"]
    admit(height * width * len(heif.mode.partition(";")[0]) * (1 if bits <= 8 else 2))
    raster = with_alpha_last(np.array(heif))
    if raster.alpha is not None and heif.premultiplied_alpha:
        raster = raster._replace(colour=unpremultiply(raster.colour, raster.alpha, 2**bits - 1))
    return raster._replace(caveat=_SEVERAL if len(heif) > 1 else None)

"""Image files as arrays of shape (C, H, W).

A decoder turns one format into a ``Raster``, and ``ReadOptions`` turns any ``Raster`` into the
array that was asked for. Pillow, tifffile and imagecodecs are imported on first use.
"""

from imgnorm._formats.images.decoders.pillow import pil_to_array
from imgnorm._formats.images.errors import ImageReadError, SkippedFile
from imgnorm._formats.images.pieces import ImagePieces
from imgnorm._formats.images.read import read_image
from imgnorm._formats.images.sequence import ImageFiles
from imgnorm._formats.images.stream import decode_files

__all__ = [
    "ImageFiles",
    "ImagePieces",
    "ImageReadError",
    "SkippedFile",
    "decode_files",
    "pil_to_array",
    "read_image",
]

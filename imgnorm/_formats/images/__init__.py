"""Image files as arrays of shape (C, H, W), or (C, D, H, W) for a volume.

A ``Search`` finds the names of the images, and a ``Storage`` opens a name, wherever the file is.
A decoder turns one format into a ``Raster``, and ``ReadOptions`` turns any ``Raster`` into the
array that was asked for. Every format's library, and fsspec, is imported on first use.
"""

from imgnorm._formats.images.apart import Inspection
from imgnorm._formats.images.decoders.pillow import pil_to_array
from imgnorm._formats.images.errors import ImageReadError, SkippedFile
from imgnorm._formats.images.mask_files import masks_of
from imgnorm._formats.images.pieces import ImagePieces
from imgnorm._formats.images.raster import Declared
from imgnorm._formats.images.read import read_image, read_named
from imgnorm._formats.images.sequence import ImageFiles
from imgnorm._formats.images.stream import decode_files, stored_order

__all__ = [
    "Declared",
    "ImageFiles",
    "ImagePieces",
    "ImageReadError",
    "Inspection",
    "SkippedFile",
    "decode_files",
    "masks_of",
    "pil_to_array",
    "read_image",
    "read_named",
    "stored_order",
]

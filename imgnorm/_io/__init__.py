"""Image files as arrays of shape (C, H, W), or (C, D, H, W) for a volume.

A ``Search`` finds the names of the images, and a ``Storage`` opens a name, wherever the file is.
A decoder turns one format into a ``Raster``, and ``ReadOptions`` turns any ``Raster`` into the
array that was asked for. Every format's library, and fsspec, is imported on first use.

Before a normaliser reads a folder, the ``survey`` checks that it holds nothing but its images.
"""

from imgnorm._io.decoders.pictures import pil_to_array
from imgnorm._io.errors import ImageReadError, SkippedFile
from imgnorm._io.image_files import ImageFiles, every_file, subset, warn_if_sequential
from imgnorm._io.masks import masks_of, oriented_like
from imgnorm._io.names import shown
from imgnorm._io.raster import Declared, Decoded
from imgnorm._io.read import read_image
from imgnorm._io.streaming import ImagePieces, decode_files, stored_order
from imgnorm._io.survey import check_files

__all__ = [
    "Declared",
    "Decoded",
    "ImageFiles",
    "ImagePieces",
    "ImageReadError",
    "SkippedFile",
    "check_files",
    "decode_files",
    "every_file",
    "masks_of",
    "oriented_like",
    "pil_to_array",
    "read_image",
    "shown",
    "stored_order",
    "subset",
    "warn_if_sequential",
]

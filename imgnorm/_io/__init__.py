"""Image files as arrays of shape (C, H, W), or (C, D, H, W) for a volume.

A ``Search`` finds the names of the images, and a ``Storage`` opens a name, wherever the file is.
A decoder turns one format into a ``Raster``, and ``ReadOptions`` turns any ``Raster`` into the
array that was asked for. Every format's library, and fsspec, is imported on first use.
"""

from imgnorm._io.decoders.pictures import pil_to_array
from imgnorm._io.errors import ImageReadError, SkippedFile
from imgnorm._io.image_files import ImageFiles, every_file, subset, warn_if_sequential
from imgnorm._io.masks import masks_of, oriented_like, read_mask
from imgnorm._io.mismatch import check_files
from imgnorm._io.names import shown
from imgnorm._io.raster import Declared, Decoded
from imgnorm._io.read import ReadOptions, read_image, read_named
from imgnorm._io.streaming import (
    FileReader,
    ImagePieces,
    Later,
    Reserve,
    decode_files,
    map_files,
    stored_order,
)

__all__ = [
    "Declared",
    "Decoded",
    "FileReader",
    "ImageFiles",
    "ImagePieces",
    "ImageReadError",
    "Later",
    "ReadOptions",
    "Reserve",
    "SkippedFile",
    "check_files",
    "decode_files",
    "every_file",
    "map_files",
    "masks_of",
    "oriented_like",
    "pil_to_array",
    "read_image",
    "read_mask",
    "read_named",
    "shown",
    "stored_order",
    "subset",
    "warn_if_sequential",
]

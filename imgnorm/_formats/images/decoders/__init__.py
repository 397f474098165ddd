"""The table of image formats. A file's first bytes choose its decoder."""

import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from imgnorm._formats.images.decoders.jpeg import decode_jpeg
from imgnorm._formats.images.decoders.npy import NpyImage, npy_holds_image
from imgnorm._formats.images.decoders.pillow import decode_bmp, decode_gif
from imgnorm._formats.images.decoders.png import decode_png
from imgnorm._formats.images.decoders.pnm import decode_pnm
from imgnorm._formats.images.decoders.tiff import TiffImage
from imgnorm._formats.images.decoders.webp import decode_webp
from imgnorm._formats.images.errors import BadFile, Damaged
from imgnorm._formats.images.raster import Admit, Raster, WindowedImage

SIGNATURE_BYTES = 512


class Format(NamedTuple):
    """Both functions take a seekable file, and the first bytes, which have been read from it."""

    name: str
    extensions: str  # In lower case, separated by spaces.
    signature: bytes  # A regular expression for the first bytes.
    decode: Callable[[BinaryIO, bytes, Admit], Raster | WindowedImage]
    holds_image: Callable[[BinaryIO, bytes], bool] | None = None  # If not all of its files do.


FORMATS = (
    Format("JPEG", ".jpg .jpeg .jpe .jfif", rb"\xff\xd8\xff", decode_jpeg),
    Format("PNG", ".png", rb"\x89PNG\r\n\x1a\n", decode_png),
    Format("TIFF", ".tif .tiff", rb"II[*+]\0|MM\0[*+]", TiffImage),
    Format("BMP", ".bmp", rb"BM.{13}\0\0\0", decode_bmp),
    Format("WebP", ".webp", rb"RIFF.{4}WEBP", decode_webp),
    Format("GIF", ".gif", rb"GIF8[79]a", decode_gif),
    Format("PNM", ".pbm .pgm .pnm .ppm", rb"P[1-6]\s+(#|\d+\s+[#\d])", decode_pnm),
    Format(".npy", ".npy", rb"\x93NUMPY", NpyImage, npy_holds_image),
)
FORMAT_NAMES = f"{', '.join(row.name for row in FORMATS[:-1])} or {FORMATS[-1].name}"
_SIGNATURES = [(re.compile(row.signature, re.DOTALL), row) for row in FORMATS]


def identify(head: bytes) -> Format | None:
    """Return the format whose files start with ``head``, if there is one."""
    for signature, row in _SIGNATURES:
        if signature.match(head):
            return row
    return None


def open_image(file: BinaryIO, admit: Admit) -> Raster | WindowedImage:
    """Decode ``file``, or only its header if its pixels can be read a part at a time."""
    head = file.read(SIGNATURE_BYTES)
    if not head:
        raise Damaged("the file is empty")
    if (row := identify(head)) is None:
        raise BadFile(f"it is not a {FORMAT_NAMES} image; it starts with {head[:12]!r}.")
    return row.decode(file, head, admit)

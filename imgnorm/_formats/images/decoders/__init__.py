"""One decoder for each family of formats, chosen by a file's first bytes."""

import re
from collections.abc import Callable
from typing import BinaryIO

from imgnorm._formats.images.decoders.jpeg import decode_jpeg
from imgnorm._formats.images.decoders.npy import NpyImage
from imgnorm._formats.images.decoders.pillow import decode_bmp, decode_gif
from imgnorm._formats.images.decoders.png import decode_png
from imgnorm._formats.images.decoders.pnm import decode_pnm
from imgnorm._formats.images.decoders.tiff import TiffImage
from imgnorm._formats.images.decoders.webp import decode_webp
from imgnorm._formats.images.errors import REPLACE_OR_SKIP, Damaged, Refusal
from imgnorm._formats.images.raster import Admit, Raster, WindowedImage

FORMAT_NAMES = "JPEG, PNG, TIFF, BMP, WebP, GIF, PNM or .npy"
SIGNATURE_BYTES = 64

_SIGNATURES = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)"
    rb"|(?P<png>\x89PNG\r\n\x1a\n)"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])"
    rb"|(?P<bmp>BM.{13}\0\0\0)"
    rb"|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<gif>GIF8[79]a)"
    rb"|(?P<pnm>P[1-6]\s+(?:#|\d+\s+[#\d]))"
    rb"|(?P<npy>\x93NUMPY)",
    re.DOTALL,
)

# Each takes the open file, the bytes already read from it, and an `Admit`.
_WHOLE: dict[str, Callable[[BinaryIO, bytes, Admit], Raster]] = {
    "jpeg": decode_jpeg,
    "png": decode_png,
    "bmp": decode_bmp,
    "webp": decode_webp,
    "gif": decode_gif,
    "pnm": decode_pnm,
}
_WINDOWED: dict[str, Callable[[BinaryIO], WindowedImage]] = {"tiff": TiffImage, "npy": NpyImage}


def identify(head: bytes) -> str | None:
    """Return the name of the format whose files start with ``head``, if there is one."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def open_image(file: BinaryIO, admit: Admit) -> Raster | WindowedImage:
    """Decode ``file``, or only its header if its pixels can be read a part at a time."""
    head = file.read(SIGNATURE_BYTES)
    if not head:
        raise Damaged("the file is empty")
    name = identify(head)
    if name is None:
        raise Refusal(
            f"it is not a {FORMAT_NAMES} image; it starts with {head[:12]!r}.{REPLACE_OR_SKIP}"
        )
    if name in _WHOLE:
        return _WHOLE[name](file, head, admit)
    file.seek(0)
    return _WINDOWED[name](file)

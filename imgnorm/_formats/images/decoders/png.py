"""PNG, through libpng in imagecodecs: Pillow would cut 16-bit colour to 8 bits."""

import struct
import zlib
from typing import BinaryIO

from imgnorm._formats.images.decoders.quiet import ignoring_log
from imgnorm._formats.images.errors import Damaged
from imgnorm._formats.images.orientation import exif_orientation
from imgnorm._formats.images.raster import ANIMATED, Admit, Raster, with_alpha_last

_CHANNELS_OF_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_HARMLESS_WARNING = f"PNG warning: (?!{b'|'.join(_PIXEL_CHUNKS).decode()})"


def decode_png(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    import imagecodecs

    name, width, height, bits, colour_type = struct.unpack_from(">4sIIBB", head, 12)
    if name != b"IHDR" or colour_type not in _CHANNELS_OF_COLOUR_TYPE:
        raise Damaged("the PNG has no valid header")
    admit(height * width * _CHANNELS_OF_COLOUR_TYPE[colour_type] * (2 if bits == 16 else 1))

    data = head + file.read()
    chunks = _find_chunks(data)
    # libpng expands palettes, shallow grey, and a transparent colour into an alpha channel.
    with ignoring_log("imagecodecs", _HARMLESS_WARNING):
        raster = with_alpha_last(imagecodecs.png_decode(data))

    is_animated = b"acTL" in chunks and int.from_bytes(data[chunks[b"acTL"]][:4], "big") > 1
    return raster._replace(
        orientation=exif_orientation(data[chunks[b"eXIf"]]) if b"eXIf" in chunks else 1,
        caveat=ANIMATED if is_animated else None,
    )


def _find_chunks(data: bytes) -> dict[bytes, slice]:
    """Return where the last chunk of each name is, and check those that give pixels.

    libpng checks them too, but each failure in imagecodecs drops a reference to ``None``, and
    some thousands of those abort Python before 3.12.
    """
    view = memoryview(data)
    chunks: dict[bytes, slice] = {}
    position = 8
    while position + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        if name == b"IEND":
            return chunks
        end = position + 8 + length
        if end + 4 > len(data):
            break
        checksum = int.from_bytes(view[end : end + 4], "big")
        if not name.isalpha() or (
            name in _PIXEL_CHUNKS and zlib.crc32(view[position + 4 : end]) != checksum
        ):
            raise Damaged("a checksum in the PNG is wrong")
        chunks[name] = slice(position + 8, end)
        position = end + 4
    raise Damaged("the PNG has no end marker")

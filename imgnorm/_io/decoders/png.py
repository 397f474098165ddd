"""Decoding PNG with libpng, through imagecodecs. Pillow would cut 16-bit colour to 8 bits."""

import struct
import zlib
from typing import BinaryIO

from imgnorm._io.errors import Damaged, ignoring_log
from imgnorm._io.raster import (
    ANIMATED,
    Admit,
    Raster,
    exif_orientation,
    whole_file,
    with_alpha_last,
)

SIGNATURE = rb"\x89PNG\r\n\x1a\n"
_SIGNATURE_BYTES = 8
_LAST_BYTES = b"IEND\xaeB`\x82"

# A chunk is its length and its name, then its content, and then a checksum.
_CHUNK_START_BYTES = 8
_CHECKSUM_BYTES = 4

# Grey, RGB, a palette, grey with alpha, and RGB with alpha.
_CHANNELS_OF_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
# Text and colour profiles, which we never use. libpng would unpack gigabytes of them.
_COMPRESSED_METADATA_CHUNKS = (b"zTXt", b"iTXt", b"iCCP")
# A warning about any other chunk than those that give the pixels.
_HARMLESS_WARNING = f"PNG warning: (?!{b'|'.join(_PIXEL_CHUNKS).decode()})"


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a PNG file, or the first frame of an animated one."""
    import imagecodecs

    admit(decoded_size(head))
    data, chunks = check_chunks(whole_file(file, head, _LAST_BYTES))
    # libpng expands palettes and shallow grey, and turns a transparent colour into alpha.
    with ignoring_log("imagecodecs", _HARMLESS_WARNING):
        raster = with_alpha_last(imagecodecs.png_decode(data))

    if b"eXIf" in chunks:
        raster = raster._replace(orientation=exif_orientation(bytes(chunks[b"eXIf"])))
    if b"acTL" in chunks:
        n_frames = int.from_bytes(chunks[b"acTL"][:4], "big")
        if n_frames > 1:
            raster = raster._replace(caveat=ANIMATED)
    return raster


def decoded_size(head: bytes) -> int:
    """Return the bytes of pixels that a PNG's first chunk declares."""
    name, width, height, bits, colour_type = struct.unpack_from(">4sIIBB", head, 12)
    if name != b"IHDR" or colour_type not in _CHANNELS_OF_COLOUR_TYPE:
        raise Damaged("the PNG has no valid header")
    sample_bytes = 2 if bits == 16 else 1
    return height * width * _CHANNELS_OF_COLOUR_TYPE[colour_type] * sample_bytes


def check_chunks(
    data: bytes, *, compare_checksums: bool = True
) -> tuple[bytes, dict[bytes, memoryview]]:
    """Verify the chunks that give the pixels.

    Return the file without its compressed metadata, and the last chunk of each name.

    libpng verifies them too. But each failure in imagecodecs drops a reference to ``None``, and
    some thousands of those abort Python before 3.12.
    """
    view = memoryview(data)
    chunks: dict[bytes, memoryview] = {}
    parts = [view[:_SIGNATURE_BYTES]]
    position = _SIGNATURE_BYTES
    while position + _CHUNK_START_BYTES + _CHECKSUM_BYTES <= len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        if name == b"IEND":
            parts.append(view[position:])
            return b"".join(parts), chunks

        start = position + _CHUNK_START_BYTES
        end = start + length
        next_position = end + _CHECKSUM_BYTES
        if next_position > len(data):
            break
        if not name.isalpha():
            raise Damaged("a chunk of the PNG has no valid name")
        if compare_checksums and name in _PIXEL_CHUNKS:
            checksum = int.from_bytes(view[end:next_position], "big")
            if zlib.crc32(view[start - len(name) : end]) != checksum:
                raise Damaged("a checksum in the PNG is wrong")

        chunks[name] = view[start:end]
        if name not in _COMPRESSED_METADATA_CHUNKS:
            parts.append(view[position:next_position])
        position = next_position
    raise Damaged("the PNG has no end marker")

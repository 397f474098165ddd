"""WebP, through libwebp in imagecodecs: Pillow would apply its own global pixel limit."""

import struct
from typing import BinaryIO

from imgnorm._formats.images.errors import Damaged
from imgnorm._formats.images.orientation import exif_orientation
from imgnorm._formats.images.raster import ANIMATED, Admit, Raster, channels_first


def decode_webp(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    import imagecodecs

    height, width, has_alpha = _read_header(head)
    admit(height * width * (3 + has_alpha))

    data = head + file.read()
    chunks = _find_chunks(data)
    pixels = channels_first(imagecodecs.webp_decode(data, index=0, hasalpha=has_alpha))
    if pixels.shape[1:] != (height, width):
        raise Damaged("the WebP's first frame does not fill its canvas")
    exif = next((data[place] for name, place in chunks if name == b"EXIF"), b"")
    n_frames = sum(name == b"ANMF" for name, _ in chunks)
    return Raster(
        colour=pixels[:3],
        alpha=pixels[3:] if has_alpha else None,
        orientation=exif_orientation(exif) if exif else 1,
        caveat=ANIMATED if n_frames > 1 else None,
    )


def _read_header(head: bytes) -> tuple[int, int, bool]:
    """Return the height, the width, and whether there is alpha."""
    kind = head[12:16]
    if kind == b"VP8X":  # Extended
        width, height = (int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
        return height, width, bool(head[20] & 0x10)
    if kind == b"VP8L":  # Lossless
        (bits,) = struct.unpack_from("<I", head, 21)
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1, bool(bits >> 28 & 1)
    width, height = struct.unpack_from("<HH", head, 26)
    return height & 0x3FFF, width & 0x3FFF, False


def _find_chunks(data: bytes) -> list[tuple[bytes, slice]]:
    """Return the name and the place of each chunk."""
    end = 8 + int.from_bytes(data[4:8], "little")
    if len(data) < end:
        raise Damaged(f"the WebP holds {len(data):,} of {end:,} bytes")
    chunks = []
    position = 12
    while position + 8 <= end:
        name, length = struct.unpack_from("<4sI", data, position)
        chunks.append((name, slice(position + 8, position + 8 + length)))
        position += 8 + length + length % 2
    return chunks

"""Decoding WebP with libwebp, through imagecodecs. Pillow would apply its own pixel limit."""

import struct
from typing import BinaryIO, NamedTuple

from imgnorm._io.errors import Damaged
from imgnorm._io.raster import ANIMATED, Admit, Raster, channels_first, exif_orientation

SIGNATURE = rb"RIFF.{4}WEBP"

_FIRST_CHUNK = 12  # Its position in the file.
_CHUNK_START_BYTES = 8  # A name and a length come before each chunk's content.
_SIDE_BITS = 14
_SIDE_MASK = (1 << _SIDE_BITS) - 1
_EXTENDED_ALPHA_FLAG = 1 << 4
_LOSSLESS_ALPHA_FLAG = 1 << 28


class WebpHeader(NamedTuple):
    """The size of a WebP's canvas, which is that of each decoded frame."""

    height: int
    width: int
    has_alpha: bool

    @property
    def nbytes(self) -> int:
        n_channels = 4 if self.has_alpha else 3
        return self.height * self.width * n_channels


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode the first frame of a WebP file."""
    import imagecodecs

    header = _read_header(head)
    admit(header.nbytes)

    data = head + file.read()
    chunks = _find_chunks(data)
    pixels = channels_first(imagecodecs.webp_decode(data, index=0, hasalpha=header.has_alpha))
    if pixels.shape[1:] != (header.height, header.width):
        raise Damaged("the WebP's first frame does not fill its canvas")

    raster = Raster(pixels[:3], alpha=pixels[3:] if header.has_alpha else None)
    if b"EXIF" in chunks:
        exif = data[chunks[b"EXIF"][0]]
        raster = raster._replace(orientation=exif_orientation(exif))
    if _count_frames(chunks) > 1:
        raster = raster._replace(caveat=ANIMATED)
    return raster


def decoded_size(data: bytes) -> int:
    """Return the bytes of pixels in all the frames of a WebP."""
    return _read_header(data).nbytes * _count_frames(_find_chunks(data))


def _read_header(head: bytes) -> WebpHeader:
    """Read the size from the first chunk, which each of WebP's three variants lays out anew."""
    variant = head[_FIRST_CHUNK : _FIRST_CHUNK + 4]
    if variant == b"VP8X":  # Extended
        width = int.from_bytes(head[24:27], "little") + 1
        height = int.from_bytes(head[27:30], "little") + 1
        return WebpHeader(height, width, has_alpha=bool(head[20] & _EXTENDED_ALPHA_FLAG))

    if variant == b"VP8L":  # Lossless
        (fields,) = struct.unpack_from("<I", head, 21)
        width = (fields & _SIDE_MASK) + 1
        height = ((fields >> _SIDE_BITS) & _SIDE_MASK) + 1
        return WebpHeader(height, width, has_alpha=bool(fields & _LOSSLESS_ALPHA_FLAG))

    # Lossy. The top two bits of each side are a hint for display.
    width, height = struct.unpack_from("<HH", head, 26)
    return WebpHeader(height & _SIDE_MASK, width & _SIDE_MASK, has_alpha=False)


def _find_chunks(data: bytes) -> dict[bytes, list[slice]]:
    """Return where the contents of the chunks lie, by their name. Refuse a truncated file."""
    # The file is itself one chunk, which holds the others.
    end = _CHUNK_START_BYTES + int.from_bytes(data[4:8], "little")
    if len(data) < end:
        raise Damaged(f"the WebP holds {len(data):,} of {end:,} bytes")

    chunks: dict[bytes, list[slice]] = {}
    position = _FIRST_CHUNK
    while position + _CHUNK_START_BYTES <= end:
        name, length = struct.unpack_from("<4sI", data, position)
        start = position + _CHUNK_START_BYTES
        chunks.setdefault(name, []).append(slice(start, start + length))
        position = start + length + length % 2  # Chunks are padded to an even length.
    return chunks


def _count_frames(chunks: dict[bytes, list[slice]]) -> int:
    """Count the frames. An animation has an ANMF chunk for each, and a still picture has none."""
    return len(chunks[b"ANMF"]) if b"ANMF" in chunks else 1

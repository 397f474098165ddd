"""PNG, WebP, AVIF, HEIC, PNM, BMP, GIF, and PIL images in memory."""

from __future__ import annotations

import io
import math
import re
import struct
import zlib
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from imgnorm._io.errors import Damaged, Refusal, ignoring_log
from imgnorm._io.raster import (
    ANIMATED,
    ORIENTATION_TAG,
    Admit,
    Raster,
    channels_first,
    exif_orientation,
    stretch_to_bytes,
    unpremultiply,
    whole_file,
    with_alpha_last,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_CHANNELS_OF_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_END = b"IEND\xaeB`\x82"
_COMPRESSED_NOTES = (b"zTXt", b"iTXt", b"iCCP")  # libpng would unpack gigabytes of these.
_HARMLESS_WARNING = f"PNG warning: (?!{b'|'.join(_PIXEL_CHUNKS).decode()})"

AVIF = rb".{4}ftyp(m[is]f1(.{4}){1,8}?)?avi[fs]"
HEIC = rb".{4}ftyp(he[iv][cxms]|m[is]f1)"
_SEVERAL = "holds several images, and only the main one is read. To use all, save them as files."
_AV1_SETTINGS = re.compile(rb"\0\0\0.av1C\x81.(.)", re.DOTALL)

_COMMENT = rb"#[^\r\n]*[\r\n]"
_NUMBER = rb"(?:\s|" + _COMMENT + rb")+(\d+)"
_LAST_SPACE = rb"(?:\s|" + _COMMENT + rb")"
_BITMAP_HEADER = re.compile(rb"P[14]" + 2 * _NUMBER + _LAST_SPACE)
_HEADER = re.compile(rb"P[2356]" + 3 * _NUMBER + _LAST_SPACE)
_GREY_MODES = ("1", "L", "LA", "La")


def decode_png(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Through libpng: Pillow would cut 16-bit colour to 8 bits."""
    import imagecodecs

    name, width, height, bits, colour_type = struct.unpack_from(">4sIIBB", head, 12)
    if name != b"IHDR" or colour_type not in _CHANNELS_OF_COLOUR_TYPE:
        raise Damaged("the PNG has no valid header")
    admit(height * width * _CHANNELS_OF_COLOUR_TYPE[colour_type] * (2 if bits == 16 else 1))

    data, chunks = _checked_png(whole_file(file, head, _PNG_END))
    # libpng expands palettes, shallow grey, and a transparent colour into an alpha channel.
    with ignoring_log("imagecodecs", _HARMLESS_WARNING):
        raster = with_alpha_last(imagecodecs.png_decode(data))

    is_animated = int.from_bytes(chunks.get(b"acTL", b"")[:4], "big") > 1
    return raster._replace(
        orientation=exif_orientation(bytes(chunks[b"eXIf"])) if b"eXIf" in chunks else 1,
        caveat=ANIMATED if is_animated else None,
    )


def _checked_png(data: bytes) -> tuple[bytes, dict[bytes, memoryview]]:
    """Return the file for libpng, and the last chunk of each name. Check those that give pixels.

    libpng checks them too, but each failure in imagecodecs drops a reference to ``None``, and
    some thousands of those abort Python before 3.12.
    """
    view = memoryview(data)
    chunks: dict[bytes, memoryview] = {}
    position, kept = 8, [view[:8]]
    while position + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        if name == b"IEND":
            return b"".join([*kept, view[position:]]), chunks
        end = position + 8 + length
        if end + 4 > len(data):
            break
        checksum = int.from_bytes(view[end : end + 4], "big")
        if not name.isalpha() or (
            name in _PIXEL_CHUNKS and zlib.crc32(view[position + 4 : end]) != checksum
        ):
            raise Damaged("a checksum in the PNG is wrong")
        chunks[name] = view[position + 8 : end]
        if name not in _COMPRESSED_NOTES:
            kept.append(view[position : end + 4])
        position = end + 4
    raise Damaged("the PNG has no end marker")


def decode_webp(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Through libwebp: Pillow would apply its own global pixel limit."""
    import imagecodecs

    height, width, has_alpha = read_webp_header(head)
    admit(height * width * (3 + has_alpha))

    data = head + file.read()
    chunks = _find_webp_chunks(data)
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


def read_webp_header(head: bytes) -> tuple[int, int, bool]:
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


def _find_webp_chunks(data: bytes) -> list[tuple[bytes, slice]]:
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


def decode_avif(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Pillow reads the header, but would cut the pixels to 8 bits."""
    import imagecodecs
    from PIL.AvifImagePlugin import AvifImageFile

    file.seek(0)
    header = AvifImageFile(file)
    admit(header.n_frames * header.height * header.width * len(header.getbands()))
    file.seek(0)
    # All the frames, because asking imagecodecs for one of several corrupts its memory.
    pixels = imagecodecs.avif_decode(data := file.read())
    admit(pixels.nbytes)  # Only now is the depth known.
    raster = with_alpha_last(pixels[0].copy() if header.is_animated else pixels)
    if pixels.itemsize == 2:
        has_12_bits = any(flags[0] & 0x20 for flags in _AV1_SETTINGS.findall(data))
        raster = raster.of_depth(4095 if has_12_bits else 1023)
    return raster._replace(
        orientation=header.getexif().get(ORIENTATION_TAG, 1),
        caveat=ANIMATED if header.is_animated else None,
    )


def decode_heic(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """libheif turns the image upright."""
    import pi_heif

    heif = pi_heif.open_heif(head + file.read(), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    (width, height), bits = heif.size, heif.info["bit_depth"]
    admit(height * width * len(heif.mode.partition(";")[0]) * (1 if bits <= 8 else 2))
    raster = with_alpha_last(np.array(heif))
    if raster.alpha is not None and heif.premultiplied_alpha:
        raster = raster._replace(colour=unpremultiply(raster.colour, raster.alpha, 2**bits - 1))
    return raster.of_depth(2**bits - 1)._replace(caveat=_SEVERAL if len(heif) > 1 else None)


def decode_pnm(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Read directly: Pillow rescales deep grey and cuts deep colour to 8 bits."""
    header = _HEADER.match(head) or _BITMAP_HEADER.match(head)
    if header is None:
        raise Damaged("the PNM has no valid header")
    kind = head[:2]
    width, height = int(header[1]), int(header[2])
    full = int(header[3]) if header.re is _HEADER else 1
    if not 0 < full <= 65535:
        raise Damaged(f"the PNM gives {full} as its largest value")
    shape = (height, width, 3 if kind in (b"P3", b"P6") else 1)
    dtype = np.dtype(np.uint8 if full <= 255 else np.uint16)
    admit(math.prod(shape) * dtype.itemsize)

    file.seek(header.end())
    body = file.read()
    if kind == b"P4":
        packed = _binary_samples(body, height * math.ceil(width / 8), dtype)
        samples = np.unpackbits(packed.reshape(height, -1), axis=1, count=width)
    elif kind in (b"P5", b"P6"):
        samples = _binary_samples(body, math.prod(shape), dtype)
    else:
        samples = _text_samples(body, math.prod(shape), single_digits=kind == b"P1")
    if samples.min() < 0 or samples.max() > full:
        raise Damaged(f"the PNM holds values outside 0..{full}")

    pixels = samples.astype(dtype).reshape(shape)
    if kind in (b"P1", b"P4"):  # In a bitmap, 1 is black.
        pixels = 1 - pixels
    pixels = stretch_to_bytes(pixels, full) if full < 255 else pixels
    return Raster(channels_first(pixels)).of_depth(full)


def _binary_samples(body: bytes, count: int, dtype: np.dtype) -> np.ndarray:
    nbytes = count * dtype.itemsize
    if len(body) < nbytes:
        raise Damaged(f"the PNM holds {len(body):,} of {nbytes:,} bytes")
    if re.match(rb"\s*P[1-6]\s", body[nbytes:]):
        raise Refusal("it holds several images. Save each as a file of its own.")
    if body[nbytes:].strip():  # A copy in text mode does this, and shifts every sample.
        raise Damaged("the PNM holds more bytes than its header declares")
    return np.frombuffer(body, dtype.newbyteorder(">"), count)


def _text_samples(body: bytes, count: int, *, single_digits: bool) -> np.ndarray:
    body = re.sub(_COMMENT, b" ", body + b"\n")
    words = re.findall(rb"\S", body) if single_digits else body.split()
    if len(words) != count:
        raise Damaged(f"the PNM holds {len(words):,} values instead of {count:,}")
    return np.fromiter(map(int, words), np.int64, count)


def pil_to_array(image: Image) -> np.ndarray:
    """Return a PIL image as (C, H, W) by the default rules of ``read_image``, but unturned.

    The result may be read-only.
    """
    if image.mode not in ("RGB", "L"):
        return _to_raster(image).colour
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    width, height = image.size
    return pixels.reshape(height, width, 3 if image.mode == "RGB" else 1).transpose(2, 0, 1)


def decode_bmp(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """By the plugin's class: ``Image.open`` would apply Pillow's pixel limit, not ``max_bytes``."""
    from PIL.BmpImagePlugin import BmpImageFile

    return _decode(BmpImageFile(_StrictReader(file)), admit)


def decode_gif(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    from PIL.GifImagePlugin import GifImageFile

    # Pillow allocates the first frame's background as it opens the file.
    admit(3 * int.from_bytes(head[6:8], "little") * int.from_bytes(head[8:10], "little"))
    return _decode(GifImageFile(_StrictReader(file)), admit)


class _StrictReader(io.BufferedReader):
    """Fails at the end of the file, where ``LOAD_TRUNCATED_IMAGES`` would let Pillow fill in."""

    def __init__(self, file: Any) -> None:
        file.seek(0)
        super().__init__(file)

    def close(self) -> None:
        """Leave the file open: it is the caller's."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data:
            raise Damaged("the file ends before its image does")
        return data


def _decode(image: Image, admit: Admit) -> Raster:
    admit(image.height * image.width * (3 if image.mode == "P" else len(image.getbands())))
    raster = _to_raster(image)
    return raster._replace(caveat=ANIMATED) if getattr(image, "is_animated", False) else raster


def _to_raster(image: Image) -> Raster:
    if image.mode.startswith(("I", "F")):  # Converting would clip these to 8 bits.
        pixels = np.asarray(image)
        return Raster(pixels.astype(pixels.dtype.newbyteorder("="))[None])

    mode = "L" if image.mode in _GREY_MODES else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return with_alpha_last(np.array(image if image.mode == mode else image.convert(mode)))

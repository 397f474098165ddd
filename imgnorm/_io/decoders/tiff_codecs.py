"""Guarding against a TIFF segment, a tile or a strip, that is larger than the TIFF's tags say.

``max_bytes`` is checked against the tags. Codecs such as Deflate and LZW decode into a buffer of
the size that the tags give. An image codec has a header of its own, and allocates whatever that
declares. So its header is read here first.
"""

from __future__ import annotations

import math
import re
import struct
from typing import TYPE_CHECKING

from imgnorm._io.decoders import jpeg, jpeg2000, jpegxl, png, webp
from imgnorm._io.errors import Damaged

if TYPE_CHECKING:
    from tifffile import TiffPage

# Values of the Compression tag. Most codecs have been given several.
JPEG = 7
JPEG_COMPRESSIONS = (6, JPEG, 33007, 34892)
LERC = 34887
_PNG = 34933
_JPEG_2000_COMPRESSIONS = (33003, 33004, 33005, 34712)
_JPEG_XL_COMPRESSIONS = (50002, 52546)
_JPEG_XR_COMPRESSIONS = (22610, 34934)
_WEBP_COMPRESSIONS = (34927, 50001)
# The codecs whose segments need `check_segment`.
COMPRESSIONS_WITH_HEADER = {
    LERC,
    _PNG,
    *JPEG_COMPRESSIONS,
    *_JPEG_2000_COMPRESSIONS,
    *_JPEG_XL_COMPRESSIONS,
    *_JPEG_XR_COMPRESSIONS,
    *_WEBP_COMPRESSIONS,
}

# A segment may decode to this much for each sample that the tags declare. It is the size of the
# widest type, and leaves room for a codec that pads a segment or adds channels.
_MAX_BYTES_PER_SAMPLE = 8

_ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"
_LERC_SIGNATURE = b"Lerc2 "
# The sizes of LERC's types, in the order of their codes.
_LERC_ITEM_SIZES = (1, 1, 2, 2, 4, 4, 4, 8)
# A LERC stream has a header for each band, which matters in a segment of only a few pixels.
_MAX_LERC_HEADER_BYTES = 1024

# The header of a JPEG XR codestream (ITU-T T.832, 8.3): its third byte of flags, and its size.
_JPEG_XR_HEADER = re.compile(rb"WMPHOTO\0..(.).(.{8})", re.DOTALL)
_JPEG_XR_SHORT_HEADER_FLAG = 0x80
# That header does not give the number of channels, so a pixel is counted as RGBA.
_JPEG_XR_PIXEL_BYTES = 4


def check_segment(data: bytes, page: TiffPage) -> bytes:
    """Return a segment's stream for its codec, or refuse one that would decode to far too much."""
    n_samples = math.prod(page.chunks)
    limit = n_samples * _MAX_BYTES_PER_SAMPLE
    if page.compression == LERC:
        limit = n_samples * page.dtype.itemsize  # LERC neither pads nor adds channels.
        # Samples that do not compress are stored whole, and a mask may come on top of them.
        max_stream_bytes = 2 * limit + _MAX_LERC_HEADER_BYTES * page.samplesperpixel
        data = _unwrap_lerc(data, max_stream_bytes)

    if _declared_size(data, page) > limit:
        raise Damaged("a tile or strip is larger than the TIFF declares")

    if page.compression == _PNG:
        # This drops compressed text, which has no stated size. libpng compares the checksums.
        data, _ = png.check_chunks(data, compare_checksums=False)
    return data


def _declared_size(data: bytes, page: TiffPage) -> int:
    """Return the bytes of pixels that a segment's own header declares, or 0 if it has none."""
    compression = page.compression
    if compression in JPEG_COMPRESSIONS:
        # The tiles of a Hamamatsu slide share one header, which tifffile puts before each.
        stream = (page.jpegheader or b"") + data
        if stream.startswith(jpeg.START_OF_IMAGE):  # The codec refuses anything else.
            return jpeg.read_header(stream).nbytes
    if compression in _JPEG_2000_COMPRESSIONS:
        return jpeg2000.read_header(data).nbytes
    if compression in _JPEG_XL_COMPRESSIONS:
        return jpegxl.read_header(data, index=None).nbytes
    if compression in _JPEG_XR_COMPRESSIONS:
        return _jpegxr_size(data)
    if compression in _WEBP_COMPRESSIONS:
        return webp.decoded_size(data)
    if compression == _PNG:
        return png.decoded_size(data)
    if compression == LERC:
        return _lerc_size(data)
    return 0


def _unwrap_lerc(data: bytes, max_bytes: int) -> bytes:
    """Return a LERC stream without the Deflate or Zstandard that GDAL may have wrapped it in.

    imagecodecs can unwrap it too, but with no limit, and we could not read the header first.
    """
    import imagecodecs

    if data.startswith(_LERC_SIGNATURE):
        return data
    # Given a number as `out`, these fail rather than give more bytes than that.
    if data.startswith(_ZSTD_SIGNATURE):
        return bytes(imagecodecs.zstd_decode(data, out=max_bytes))
    return bytes(imagecodecs.zlib_decode(data, out=max_bytes))


def _lerc_size(data: bytes) -> int:
    """Return the bytes of pixels in a LERC stream, which is one or more blobs, each a band."""
    if not data.startswith(_LERC_SIGNATURE):
        raise Damaged("a tile or strip is not in the LERC 2 format")

    nbytes = 0
    blob_start = 0
    while data.startswith(_LERC_SIGNATURE, blob_start):
        position = blob_start + len(_LERC_SIGNATURE)
        (version,) = struct.unpack_from("<I", data, position)
        position += 4
        if version >= 3:
            position += 4  # A checksum.

        # From version 4, the height and the width are followed by the values in each pixel.
        n_axes = 3 if version >= 4 else 2
        shape = struct.unpack_from(f"<{n_axes}I", data, position)
        position += 4 * n_axes
        _n_valid, _block_side, blob_bytes, type_code = struct.unpack_from("<4I", data, position)
        if blob_start + blob_bytes <= position or type_code >= len(_LERC_ITEM_SIZES):
            raise Damaged("a tile or strip has no valid LERC header")

        nbytes += math.prod(shape) * _LERC_ITEM_SIZES[type_code]
        blob_start += blob_bytes
    return nbytes


def _jpegxr_size(data: bytes) -> int:
    """Estimate the bytes of pixels in a JPEG XR file, from the largest of its codestreams.

    There are two codestreams if the alpha channel is stored apart.
    """
    n_pixels = 0
    for flags, sides in _JPEG_XR_HEADER.findall(data):
        layout = ">HH" if ord(flags) & _JPEG_XR_SHORT_HEADER_FLAG else ">II"
        last_column, last_row = struct.unpack_from(layout, sides)
        n_pixels = max(n_pixels, (last_row + 1) * (last_column + 1))
    return n_pixels * _JPEG_XR_PIXEL_BYTES

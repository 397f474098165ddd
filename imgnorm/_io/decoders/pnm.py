"""Decoding PBM, PGM and PPM, the Netpbm formats.

They are read here, because Pillow rescales deep grey and cuts deep colour to 8 bits.
"""

import math
import re
from typing import BinaryIO

import numpy as np

from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Raster, channels_first, stretch_to_bytes

SIGNATURE = rb"P[1-6]\s+(#|\d+\s+[#\d])"

# A file's first two bytes say what it holds, and whether that is written as text or in binary.
_TEXT_BITMAP = b"P1"
_BINARY_BITMAP = b"P4"
_BINARY_GREY_OR_RGB = (b"P5", b"P6")
_RGB = (b"P3", b"P6")

# The header gives the width, the height and, except in a bitmap, the largest value.
_COMMENT = rb"#[^\r\n]*[\r\n]"
_SEPARATOR = rb"(?:\s|" + _COMMENT + rb")"
_NUMBER = _SEPARATOR + rb"+(\d+)"
_BITMAP_HEADER = re.compile(rb"P[14]" + 2 * _NUMBER + _SEPARATOR)
_GREY_OR_RGB_HEADER = re.compile(rb"P[2356]" + 3 * _NUMBER + _SEPARATOR)


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a PBM, PGM or PPM file at its own depth."""
    kind = head[:2]
    is_bitmap = kind in (_TEXT_BITMAP, _BINARY_BITMAP)
    pattern = _BITMAP_HEADER if is_bitmap else _GREY_OR_RGB_HEADER
    header = pattern.match(head)
    if header is None:
        raise Damaged("the PNM has no valid header")

    width = int(header[1])
    height = int(header[2])
    full = 1 if is_bitmap else int(header[3])
    if not 0 < full <= 65535:
        raise Damaged(f"the PNM gives {full} as its largest value")
    n_channels = 3 if kind in _RGB else 1
    n_samples = height * width * n_channels
    dtype = np.dtype(np.uint8 if full <= 255 else np.uint16)
    admit(n_samples * dtype.itemsize)

    file.seek(header.end())
    body = file.read()
    if kind == _BINARY_BITMAP:
        # Each row is packed into a whole number of bytes.
        packed = _binary_samples(body, height * math.ceil(width / 8), dtype)
        samples = np.unpackbits(packed.reshape(height, -1), axis=1, count=width)
    elif kind in _BINARY_GREY_OR_RGB:
        samples = _binary_samples(body, n_samples, dtype)
    else:
        samples = _text_samples(body, n_samples, is_bitmap=is_bitmap)
    if samples.min() < 0 or samples.max() > full:
        raise Damaged(f"the PNM holds values outside 0..{full}")

    pixels = samples.astype(dtype).reshape(height, width, n_channels)
    if is_bitmap:
        pixels = 1 - pixels  # In a bitmap, 1 is black.
    if full < 255:
        pixels = stretch_to_bytes(pixels, full)
    return Raster(channels_first(pixels)).of_depth(full)


def _binary_samples(body: bytes, count: int, dtype: np.dtype) -> np.ndarray:
    """Return the ``count`` big-endian samples in ``body``, which must hold nothing else."""
    nbytes = count * dtype.itemsize
    if len(body) < nbytes:
        raise Damaged(f"the PNM holds {len(body):,} of {nbytes:,} bytes")
    rest = body[nbytes:]
    if re.match(rb"\s*P[1-6]\s", rest):
        raise Refusal("it holds several images. Save each as a file of its own.")
    if rest.strip():
        # Copying a file in text mode adds bytes, and so shifts every later sample.
        raise Damaged("the PNM holds more bytes than its header declares")
    return np.frombuffer(body, dtype.newbyteorder(">"), count)


def _text_samples(body: bytes, count: int, *, is_bitmap: bool) -> np.ndarray:
    """Return the ``count`` decimal samples in ``body``, passing over its comments."""
    body = re.sub(_COMMENT, b" ", body + b"\n")
    # A bitmap's digits need no spaces between them.
    words = re.findall(rb"\S", body) if is_bitmap else body.split()
    if len(words) != count:
        raise Damaged(f"the PNM holds {len(words):,} values instead of {count:,}")
    return np.fromiter(map(int, words), np.int64, count)

"""PBM, PGM and PPM, read directly: Pillow rescales deep grey and cuts deep colour to 8 bits."""

import math
import re
from typing import BinaryIO

import numpy as np

from imgnorm._formats.images.colour import stretch_to_bytes
from imgnorm._formats.images.errors import Damaged, Refusal
from imgnorm._formats.images.raster import Admit, Raster, channels_first

_COMMENT = rb"#[^\r\n]*[\r\n]"
_NUMBER = rb"(?:\s|" + _COMMENT + rb")+(\d+)"
_LAST_SPACE = rb"(?:\s|" + _COMMENT + rb")"
_BITMAP_HEADER = re.compile(rb"P[14]" + 2 * _NUMBER + _LAST_SPACE)
_HEADER = re.compile(rb"P[2356]" + 3 * _NUMBER + _LAST_SPACE)
_MAX_HEADER_BYTES = 1 << 16


def decode_pnm(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    head += file.read(_MAX_HEADER_BYTES)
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
    return Raster(channels_first(stretch_to_bytes(pixels, full) if full < 255 else pixels))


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

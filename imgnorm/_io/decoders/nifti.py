"""NIfTI-1 and NIfTI-2 in one file, gzipped or not, through nibabel."""

import gzip
import io
import math
import re
import zlib
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Declared, Raster, read_into, rescaled

_GZIP = b"\x1f\x8b\x08"
_MAX_BYTES_AFTER = 64 << 20
_VERSION_1 = re.compile(rb".{344}n\+1\0", re.DOTALL)
_VERSION_2 = re.compile(rb".{4}n\+2\0\r\n\x1a\n", re.DOTALL)
_HEADER_SIZES = {size.to_bytes(4, order) for size in (348, 540) for order in ("little", "big")}


def is_nifti(head: bytes) -> bool:
    """The first bytes of a gzipped file may unpack to no more than the size of the header."""
    if head.startswith(_GZIP):
        with suppress(zlib.error):
            return zlib.decompressobj(wbits=31).decompress(head, 4) in _HEADER_SIZES
    return bool(_VERSION_1.match(head) or _VERSION_2.match(head))


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """The axes are reversed, as in SimpleITK and nnU-Net, which is also how they are stored."""
    import nibabel

    stream = unzipped(file)
    block = stream.read(348)
    if _VERSION_2.match(block):
        block += stream.read(540 - 348)
    elif not _VERSION_1.match(block):
        raise Damaged("it has no whole header of a NIfTI image in one file")
    header_class = nibabel.Nifti1Header if len(block) == 348 else nibabel.Nifti2Header
    header = header_class(block, check=False)  # The checks are of geometry, and are logged.
    shape, dtype = _stored_shape(header), header.get_data_dtype()
    slope, intercept = header.get_slope_inter()
    is_scaled = slope is not None and (slope, intercept) != (1, 0) and not dtype.names
    result_type = np.result_type(dtype, np.float32) if is_scaled else dtype.newbyteorder("=")
    offset = max(header.get_data_offset(), len(block) + 4)
    admit(max(math.prod(shape) * result_type.itemsize, offset))

    stream.seek(offset)
    values = np.empty(shape, dtype)
    if n_lacking := read_into(values, stream):
        raise Damaged(f"it lacks {n_lacking:,} of its {values.nbytes:,} bytes of voxels")
    # gzip compares the checksum at the end of its stream, and no seek goes beyond that.
    if stream is not file and stream.seek(_MAX_BYTES_AFTER, io.SEEK_CUR) and stream.read(1):
        raise Damaged("it holds far more than its header declares")

    declared = Declared(is_physical=not dtype.names, nifti_header=header)
    if dtype.names:  # RGB or RGBA.
        channels = np.concatenate([values[name] for name in dtype.names])
        return Raster(channels[:3], channels[3:] if len(channels) > 3 else None, declared=declared)
    if is_scaled:
        values = rescaled(values, slope, intercept, result_type)
    return Raster(values.astype(result_type, copy=False), declared=declared)


def unzipped(file: BinaryIO) -> Any:
    """Return the file from its start, unpacked if it is gzipped."""
    file.seek(0)
    is_zipped = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if is_zipped else file


def _stored_shape(header: Any) -> tuple[int, ...]:
    """Return (C, Z, Y, X), or (C, Y, X). Times are the fourth axis, and vectors the fifth."""
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    if dtype.kind not in "iuf" and not dtype.names:
        raise Refusal(f"its voxels are {dtype.name}. Save their magnitude, as real numbers.")
    if len(shape) < 2 or min(shape) < 1:
        raise Damaged(f"its header declares the shape {shape}")
    n_channel_axes = sum(length > 1 for length in shape[3:]) + bool(dtype.names)
    if n_channel_axes > 1:
        raise Refusal(
            f"it has shape {shape}, with more than one axis that could be channels. Load it with "
            "nibabel, and pass the array with the layout that it has."
        )
    return math.prod(shape[3:]), *shape[2::-1]

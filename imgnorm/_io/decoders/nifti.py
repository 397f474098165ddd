"""Decoding NIfTI-1 and NIfTI-2 in one file, gzipped or not. nibabel parses the header."""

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

_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # Tells zlib to expect gzip's header.

_VERSION_1 = re.compile(rb".{344}n\+1\0", re.DOTALL)
_VERSION_2 = re.compile(rb".{4}n\+2\0\r\n\x1a\n", re.DOTALL)
_VERSION_1_BYTES = 348
_VERSION_2_BYTES = 540
# A header starts with its own size, in either byte order.
_FIRST_FIELDS = {
    size.to_bytes(4, order)
    for size in (_VERSION_1_BYTES, _VERSION_2_BYTES)
    for order in ("little", "big")
}
# These follow the header, and say whether it has extensions.
_EXTENSION_FLAG_BYTES = 4
# Some writers leave bytes after the voxels. Unpacking more than this would only waste time.
_MAX_TRAILING_BYTES = 64 << 20


def is_nifti(head: bytes) -> bool:
    """Tell whether a file that starts with ``head`` is a NIfTI image."""
    if head.startswith(_GZIP_SIGNATURE):
        # `head` may not unpack as far as the signature, so go by the first field.
        with suppress(zlib.error):
            first_field = zlib.decompressobj(_GZIP_WBITS).decompress(head, 4)
            return first_field in _FIRST_FIELDS
    return bool(_VERSION_1.match(head) or _VERSION_2.match(head))


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a NIfTI file to (C, Z, Y, X), in its physical units.

    That is the order in which the voxels are stored, and in which SimpleITK and nnU-Net give them.
    """
    stream = unzipped(file)
    header = _read_header(stream)
    shape = _stored_shape(header)
    stored_type = header.get_data_dtype()
    is_colour = bool(stored_type.names)  # nibabel describes RGB and RGBA as records.

    slope, intercept = header.get_slope_inter()
    is_scaled = not is_colour and slope is not None and (slope, intercept) != (1, 0)
    if is_scaled:
        result_type = np.result_type(stored_type, np.float32)
    else:
        result_type = stored_type.newbyteorder("=")

    # Some writers leave the offset at 0, but the voxels cannot start inside the header.
    offset = max(header.get_data_offset(), header.sizeof_hdr + _EXTENSION_FLAG_BYTES)
    # The offset is limited too, because seeking in a gzipped file unpacks all that it passes.
    admit(max(math.prod(shape) * result_type.itemsize, offset))

    stream.seek(offset)
    values = np.empty(shape, stored_type)
    n_lacking = read_into(values, stream)
    if n_lacking:
        raise Damaged(f"it lacks {n_lacking:,} of its {values.nbytes:,} bytes of voxels")
    if stream is not file:
        _verify_checksum(stream)

    declared = Declared(is_physical=not is_colour, nifti_header=header)
    if is_colour:
        channels = np.concatenate([values[name] for name in stored_type.names])
        alpha = channels[3:] if len(channels) > 3 else None
        return Raster(channels[:3], alpha, declared=declared)
    if is_scaled:
        values = rescaled(values, slope, intercept, result_type)
    return Raster(values.astype(result_type, copy=False), declared=declared)


def unzipped(file: BinaryIO) -> Any:
    """Return the file from its start, unpacked if it is gzipped."""
    file.seek(0)
    is_zipped = file.read(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE
    file.seek(0)
    if is_zipped:
        return gzip.GzipFile(fileobj=file, mode="rb")
    return file


def _read_header(stream: BinaryIO) -> Any:
    """Return nibabel's header of either version.

    Its checks are left off. They are of the geometry, which we do not use, and they write to a log.
    """
    import nibabel

    block = stream.read(_VERSION_1_BYTES)
    if _VERSION_2.match(block):
        block += stream.read(_VERSION_2_BYTES - _VERSION_1_BYTES)
        return nibabel.Nifti2Header(block, check=False)
    if _VERSION_1.match(block):
        return nibabel.Nifti1Header(block, check=False)
    raise Damaged("it has no whole header of a NIfTI image in one file")


def _stored_shape(header: Any) -> tuple[int, ...]:
    """Return the voxels' shape as (C, Z, Y, X) or (C, Y, X). Refuse voxels that make no image."""
    shape = header.get_data_shape()
    dtype = header.get_data_dtype()
    is_colour = bool(dtype.names)
    if dtype.kind not in "iuf" and not is_colour:
        raise Refusal(f"its voxels are {dtype.name}. Save their magnitude, as real numbers.")
    if len(shape) < 2 or min(shape) < 1:
        raise Damaged(f"its header declares the shape {shape}")

    # After X, Y and Z come the axes of times and of vectors. One of them may be the channels.
    space = shape[:3]
    further_axes = shape[3:]
    n_channel_axes = sum(length > 1 for length in further_axes)
    if is_colour:
        n_channel_axes += 1
    if n_channel_axes > 1:
        raise Refusal(
            f"it has shape {shape}, with more than one axis that could be channels. Load it with "
            "nibabel, and pass the array with the layout that it has."
        )
    return (math.prod(further_axes), *reversed(space))


def _verify_checksum(stream: gzip.GzipFile) -> None:
    """Read on to the end of a gzipped file, because only there does gzip compare its checksum."""
    stream.seek(_MAX_TRAILING_BYTES, io.SEEK_CUR)  # This stops at the end, if that comes sooner.
    if stream.read(1):
        raise Damaged("it holds far more than its header declares")

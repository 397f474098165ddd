"""The NIfTI files that ``apply`` writes."""

import gzip
import re
import zlib
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from imgnorm._cli.notes import SOFTWARE, Note
from imgnorm._formats.atomic import atomic_write
from imgnorm._formats.images.decoders.nifti import unzipped

SUFFIXES = (".nii", ".nii.gz")
# The header's other fields describe the stored values, or are free text that may name a person.
_GEOMETRY = (
    "pixdim", "xyzt_units", "toffset", "qform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip
_NOTE = re.compile(rb'\{"%b": [^\0]*' % SOFTWARE.encode())
_NOTE_WITHIN_BYTES = 1 << 15


def write(path: Path, image: np.ndarray, note: Note, source_header: Any) -> None:
    import nibabel

    is_version_2 = isinstance(source_header, nibabel.Nifti2Header)
    kind = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    header = kind.header_class()
    for field in _GEOMETRY:
        header[field] = source_header[field]
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", note.text.encode() + b"\0"))

    voxels, shape = np.ma.getdata(image).T, source_header.get_data_shape()
    if voxels.size == np.prod(shape):
        voxels = voxels.reshape(shape, order="F")
    elif voxels.ndim == 3:  # The channels of a picture must not pass for slices.
        voxels = voxels[:, :, None]
    elif len(image) == 1:
        voxels = voxels[..., 0]
    with atomic_write(path) as file:
        is_zipped = path.suffix.lower() == ".gz"
        with (
            gzip.GzipFile("", "wb", 1, file, mtime=0) if is_zipped else nullcontext(file) as stream
        ):
            kind(voxels, None, header, dtype=voxels.dtype).to_stream(stream)


def read_note(file: BinaryIO) -> Note | None:
    """None unless ``apply`` wrote the file."""
    with suppress(EOFError, gzip.BadGzipFile, zlib.error, ValueError):
        if found := _NOTE.search(unzipped(file).read(_NOTE_WITHIN_BYTES)):
            return Note.parse(found[0])
    return None

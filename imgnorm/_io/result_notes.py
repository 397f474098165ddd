"""The note that ``apply`` leaves in each result, which tells ``--inverse`` how to undo it.

It is JSON, in a TIFF's description or in a comment of a NIfTI header. Every release's notes must
stay readable, so a new field needs a default that is right for the results that lack it.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import tifffile

from imgnorm._io.decoders.nifti import unzipped
from imgnorm._io.decoders.tiff_colour import SOFTWARE
from imgnorm._io.errors import ignoring_log
from imgnorm._io.image_files import ImageFiles, storage_of
from imgnorm._io.names import extension_of, without_query
from imgnorm._io.raster import Declared
from imgnorm._io.streaming import stored_order

# In a NIfTI file, the note follows the header and ends at a zero byte.
_NIFTI_NOTE = re.compile(rb'\{"%b": [^\0]*' % SOFTWARE.encode())
_NIFTI_NOTE_WITHIN_BYTES = 1 << 15  # Far more than a header and a note take.


class Origin(NamedTuple):
    """What normalising loses of an image. The defaults are for a file from elsewhere."""

    dtype: str | None = None
    grey: bool = False
    nodata: float | None = None
    physical: bool | None = None  # A scan's channels are not colours, so they keep their order.
    max_value: int | None = None  # Full brightness, if the file declared a bit depth.
    scales: tuple[tuple[float, float], ...] | None = None
    padded: bool = False  # Whether the result's mask covers padding, whose values are kept.

    @classmethod
    def of(cls, image: np.ndarray, declared: Declared) -> "Origin":
        return cls(
            dtype=image.dtype.name,
            grey=len(image) == 1,
            nodata=_nodata_of(image, declared.nodata),
            physical=declared.is_physical,
            max_value=declared.max_value,
            scales=declared.scales,
            padded=declared.valid is not None,
        )


class Note(NamedTuple):
    """What a result records. It holds no path, since a path could name a patient."""

    origin: Origin | None = None  # None in an image that --inverse has restored.
    normalizer: str | None = None  # A fingerprint, which the oldest results lack.

    @property
    def text(self) -> str:
        origin = None if self.origin is None else self.origin._asdict()
        return json.dumps({SOFTWARE: origin, "normalizer": self.normalizer})

    @classmethod
    def parse(cls, text: str | bytes) -> "Note":
        fields = json.loads(text or "{}")
        origin = fields.get(SOFTWARE)
        return cls(Origin(**origin) if origin else None, fields.get("normalizer"))


def _nodata_of(image: np.ndarray, declared: float | None) -> float | None:
    """Return the value that all the masked pixels have and no other pixel has, if there is one.

    The ``declared`` value is tried where no pixel is masked.
    """
    if not np.ma.isMaskedArray(image):
        return None
    values = np.ma.getdata(image)
    missing = np.ma.getmaskarray(image)
    if missing.any():
        candidate = values.flat[missing.argmax()].item()
    elif declared is not None:
        candidate = declared
    else:
        return None
    matches = np.isnan(values) if np.isnan(candidate) else values == candidate
    return candidate if np.array_equal(matches, missing) else None


def is_nifti_name(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def read_notes(files: ImageFiles) -> dict[str, Note]:
    """Read the notes of the files that ``apply`` wrote, by their paths."""
    notes = {}
    for path in paths_in_stored_order(files):
        with suppress(OSError):  # Decoding the file will report it.
            text = _note_text(files, path)
            if text is not None:
                notes[path] = Note.parse(text)
    return notes


def _note_text(files: ImageFiles, path: str) -> str | bytes | None:
    """Return the JSON of a file's note, or None if ``apply`` did not write the file."""
    if is_nifti_name(without_query(path)):
        with storage_of(files).open(path, files.max_bytes) as file:
            found = _NIFTI_NOTE.search(unzipped(file).read(_NIFTI_NOTE_WITHIN_BYTES))
        return found[0] if found else None
    if extension_of(path) in ("tif", "tiff"):
        with first_tiff_page(files, path) as page:
            return page.description if page.software == SOFTWARE else None
    return None


def paths_in_stored_order(files: ImageFiles) -> list[str]:
    """Return the paths in the order that is quickest to read, which matters in a compressed tar."""
    order = stored_order(files) or range(len(files))
    return [files.paths[index] for index in order]


@contextmanager
def first_tiff_page(files: ImageFiles, path: str) -> Iterator[tifffile.TiffPage]:
    """Open a TIFF, wherever it is stored, for the tags of its first page."""
    with (
        ignoring_log("tifffile", "."),  # Decoding the file will log the same again.
        storage_of(files).open(path, files.max_bytes) as file,
        tifffile.TiffFile(file, name="a.tif") as tiff,
    ):
        yield tiff.pages.first

"""The TIFF files that ``apply`` writes, which note what ``--inverse`` needs to know."""

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile

from imgnorm._formats.atomic import atomic_write

_SOFTWARE = "imgnorm"
_NODATA_TAG = 42113
_MASK_PAGE = 4
_CLASSIC_TIFF_BYTES = 2**32 - 2**28


class Origin(NamedTuple):
    """What normalising loses of an image. The defaults are for a file from elsewhere."""

    dtype: str | None = None
    grey: bool = False
    nodata: float | None = None

    @classmethod
    def of(cls, image: np.ndarray) -> "Origin":
        return cls(image.dtype.name, len(image) == 1, _nodata_of(image))


class Note(NamedTuple):
    """What a file records. One from version 0.1.0 has neither source nor normaliser."""

    origin: Origin | None = None  # Only if it is normalised.
    source: str | None = None
    normalizer: str | None = None  # A fingerprint.

    @property
    def text(self) -> str:
        origin = self.origin and self.origin._asdict()
        return json.dumps({_SOFTWARE: origin, "source": self.source, "normalizer": self.normalizer})


def write_normalised(path: Path, values: np.ndarray, note: Note) -> None:
    _write(path, values, description=note.text)


def write_restored(path: Path, image: np.ndarray, nodata: float | None, note: Note) -> None:
    """Masked pixels are declared, by ``nodata`` if there is such a value, or else by a mask."""
    values, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    if nodata is not None:
        values[missing] = nodata
        _write(path, values, description=note.text, extratags=[(_NODATA_TAG, "s", 0, repr(nodata))])
    else:
        valid = np.asarray(~missing.any(axis=0)) if missing.any() else None
        _write(path, values, valid, description=note.text)


def read_note(file: Path | BinaryIO) -> Note | None:
    """None unless ``apply`` wrote the file."""
    try:
        with tifffile.TiffFile(file, name="image.tif") as tiff:
            page = tiff.pages.first
            if page.software != _SOFTWARE:
                return None
            fields = json.loads(page.description or "{}")
    except (tifffile.TiffFileError, json.JSONDecodeError, IndexError, struct.error):
        return None
    origin = fields.get(_SOFTWARE)
    return Note(origin and Origin(**origin), fields.get("source"), fields.get("normalizer"))


def _write(path: Path, values: np.ndarray, valid: np.ndarray | None = None, **tags: Any) -> None:
    if values.dtype == bool:
        values = values.view(np.uint8)
    if len(values) == 1:
        values, tags["photometric"] = values[0], "minisblack"
    elif len(values) == 3 and values.dtype.name in ("uint8", "uint16"):  # As viewers expect.
        values, tags["photometric"] = np.moveaxis(values, 0, -1), "rgb"
        tags["planarconfig"] = "contig"
    else:
        tags |= {"photometric": "minisblack", "planarconfig": "separate"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_write(path) as file,
        tifffile.TiffWriter(file, bigtiff=values.nbytes > _CLASSIC_TIFF_BYTES) as tiff,
    ):
        tiff.write(values, software=_SOFTWARE, metadata=None, **tags)
        if valid is not None:
            tiff.write(valid, photometric="mask", subfiletype=_MASK_PAGE, metadata=None)


def _nodata_of(image: np.ndarray) -> float | None:
    """The one value that all the masked pixels have, and no others."""
    if not np.ma.is_masked(image):
        return None
    values, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    candidate = values.flat[missing.argmax()]
    return candidate.item() if np.array_equal(values == candidate, missing) else None

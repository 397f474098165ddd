"""The TIFF files that ``apply`` writes, which note what ``--inverse`` needs to know."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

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


def write_normalised(path: Path, values: np.ndarray, origin: Origin) -> None:
    _write(path, values, description=json.dumps({_SOFTWARE: origin._asdict()}))


def write_restored(path: Path, image: np.ndarray, nodata: float | None) -> None:
    """Masked pixels are declared, by ``nodata`` if there is such a value, or else by a mask."""
    values, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    if nodata is not None:
        values[missing] = nodata
        _write(path, values, extratags=[(_NODATA_TAG, "s", 0, repr(nodata))])
    else:
        _write(path, values, valid=np.asarray(~missing.any(axis=0)) if missing.any() else None)


def read_origin(path: str) -> Origin:
    description = _our_description(path)
    return Origin(**json.loads(description)[_SOFTWARE]) if description else Origin()


def is_ours(path: Path) -> bool:
    return path.is_file() and _our_description(path) is not None


def _our_description(path: str | Path) -> str | None:
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.description if page.software == _SOFTWARE else None
    except (tifffile.TiffFileError, IndexError, struct.error):
        return None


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

"""The TIFF files that ``apply`` writes."""

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile

from imgnorm._cli.notes import SOFTWARE, Note
from imgnorm._formats.atomic import atomic_write
from imgnorm._formats.images.decoders.geotiff import NODATA_TAG
from imgnorm._formats.images.decoders.quiet import ignoring_log

_SUBFILE_TYPE_TAG = 254
_MASK_PAGE = 4
_CLASSIC_TIFF_BYTES = 2**32 - 2**28


def write(path: Path, image: np.ndarray, nodata: float | None, note: Note, geotags: tuple) -> None:
    """Masked pixels are declared, by ``nodata`` if there is such a value, or else by a mask."""
    values, missing, valid = np.ma.getdata(image), np.ma.getmask(image), None
    tags: dict[str, Any] = {"metadata": None, "photometric": "minisblack", "extratags": [*geotags]}
    if nodata is not None:
        np.copyto(values, nodata, casting="unsafe", where=missing)
        tags["extratags"].append((NODATA_TAG, "s", 0, repr(nodata)))
    elif missing.any() and values.ndim == 3:
        valid = ~np.ma.getmaskarray(image)

    if values.dtype == bool:
        values = values.view(np.uint8)
    if values.ndim == 4:
        tags["metadata"] = {"axes": "CZYX"}
    elif len(values) == 1:
        values = values[0]
    elif len(values) == 3 and values.dtype.name in ("uint8", "uint16"):  # As viewers expect.
        values = np.moveaxis(values, 0, -1)
        tags |= {"photometric": "rgb", "planarconfig": "contig"}
    else:
        tags["planarconfig"] = "separate"
    with (
        atomic_write(path) as file,
        tifffile.TiffWriter(file, bigtiff=values.nbytes > _CLASSIC_TIFF_BYTES) as tiff,
    ):
        tiff.write(values, software=SOFTWARE, description=note.text, **tags)
        if valid is not None:
            _write_mask(tiff, valid)


def _write_mask(tiff: tifffile.TiffWriter, valid: np.ndarray) -> None:
    if (valid == valid[0]).all():
        tiff.write(valid[0], photometric="mask", subfiletype=_MASK_PAGE, metadata=None)
        return
    # GDAL also reads a mask for each band, which tifffile's own subfiletype refuses.
    kind = (_SUBFILE_TYPE_TAG, "I", 1, _MASK_PAGE, True)
    tiff.write(
        valid, photometric="minisblack", planarconfig="separate", extratags=[kind], metadata=None
    )


def read_note(file: BinaryIO) -> Note | None:
    """None unless ``apply`` wrote the file."""
    try:
        with (
            ignoring_log("tifffile", "GDAL_NODATA"),
            tifffile.TiffFile(file, name="image.tif") as tiff,
        ):
            page = tiff.pages.first
            return Note.parse(page.description) if page.software == SOFTWARE else None
    except (tifffile.TiffFileError, json.JSONDecodeError, IndexError, struct.error):
        return None

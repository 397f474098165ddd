"""TIFF and GeoTIFF, through tifffile: which page is the image, and which pixels are missing."""

from __future__ import annotations

import math
import struct
import threading
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from imgnorm._formats.images.decoders.quiet import ignoring_log
from imgnorm._formats.images.decoders.tiff_colour import TiffColour
from imgnorm._formats.images.decoders.tiff_samples import TiffSamples
from imgnorm._formats.images.errors import Damaged, Refusal
from imgnorm._formats.images.orientation import ORIENTATION_TAG
from imgnorm._formats.images.raster import Admit, Raster, WindowedImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_NODATA_TAG = 42113
# Bits per sample, colour map, extra samples, sample format, JPEG tables, nodata.
_TAGS_THAT_CHANGE_VALUES = {258, 320, 338, 339, 347, _NODATA_TAG}


class TiffImage(WindowedImage):
    """The one full-size image in a TIFF file."""

    def __init__(self, file: BinaryIO, head: bytes, admit: Admit) -> None:
        import tifffile

        file.seek(0)
        # tifffile complains of nodata values that are parsed correctly below.
        with ignoring_log("tifffile", "GDAL_NODATA"):
            tiff = tifffile.TiffFile(file, name="image.tif")
            pages = [page.aspage() for page in tiff.pages]
            page = _main_page(tiff, pages)
        _check_nothing_is_lost(tiff, page, pages[-1])

        self._colour = TiffColour(page)
        self._orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
        self._nodata = _nodata_values(page)
        lock = threading.Lock()
        self._samples = TiffSamples(page, lock, fill=self._nodata[0] if self._nodata else 0)
        if self._nodata is None and not any(page.databytecounts):
            raise Damaged("the TIFF holds no pixels")

        # GDAL stores the mask of a lossy file as a page of its own.
        self.size = (page.imagelength, page.imagewidth)
        masks = [other for other in pages if other.is_mask and other.shape == self.size]
        self._valid = TiffSamples(masks[0], lock, fill=0) if masks else None
        self.block = self._samples.block
        self.pixel_bytes = self._colour.pixel_bytes

    def read(self, rows: range, columns: range) -> Raster:
        samples = self._samples.read(rows, columns)
        missing = None
        if self._nodata is not None:
            missing = np.zeros_like(samples, dtype=bool)
            for value in self._nodata:
                missing |= np.isnan(samples) if np.isnan(value) else samples == value
        raster = self._colour.interpret(samples, missing)

        missing = raster.missing
        if self._valid is not None:
            invalid = self._valid.read(rows, columns) == 0
            missing = invalid if missing is None else missing | invalid
        return raster._replace(missing=missing, orientation=self._orientation)


def _main_page(tiff: TiffFile, pages: list[TiffPage]) -> TiffPage:
    """Return the only page that is not an overview or a mask."""
    if not pages:
        raise Damaged("the TIFF has no pages")
    if tiff.is_svs:  # A slide's overviews and label are not flagged.
        return pages[0]
    images = [page for page in pages if not (page.is_reduced or page.is_mask)]
    if not images and pages[0].subifds:
        raise Refusal("it holds a preview of a raw photograph. Export it as a plain TIFF.")
    page = (images or pages)[0]

    n_images = len(images) * page.imagedepth
    if n_images == 1 and (tiff.is_imagej or tiff.is_shaped or tiff.is_stk):
        n_images = tiff.series[0].size // page.size  # These may store a stack behind one page.
    if n_images > 1:
        raise Refusal(
            f"it holds {n_images} pages, which could be channels, slices or separate images. "
            "Load it with tifffile.imread, and pass the array with the layout that it has."
        )
    return page


def _check_nothing_is_lost(tiff: TiffFile, page: TiffPage, last_page: TiffPage) -> None:
    """Refuse a file with tags or pages beyond its end, which tifffile only logs."""
    codes, _ = _read_directory(tiff, page)
    if any(code not in page.tags for code in codes & _TAGS_THAT_CHANGE_VALUES):
        raise Damaged("some of the TIFF's tags cannot be read")
    _, next_page = _read_directory(tiff, last_page)
    if next_page >= tiff.filehandle.size - tiff.tiff.tagnosize:
        raise Damaged("the TIFF ends before its last page")


def _read_directory(tiff: TiffFile, page: TiffPage) -> tuple[set[int], int]:
    """Return the codes of all the tags that a page lists, and the offset of the next page."""
    file, layout = tiff.filehandle, tiff.tiff
    file.seek(page.offset)
    (n_tags,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entries = np.frombuffer(file.read(n_tags * layout.tagsize), tiff.byteorder + "u2")
    (next_page,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))
    return set(entries[:: layout.tagsize // 2].tolist()), next_page


def _nodata_values(page: TiffPage) -> list[np.generic] | None:
    """Return the samples that mean nodata: none if the type cannot hold the declared value."""
    text = str(page.tags.valueof(_NODATA_TAG, "")).strip().replace(",", ".")
    if not text:
        return None
    try:
        value = int(text) if text.isdigit() else float(text)
    except ValueError:
        raise Damaged(f"the TIFF's nodata value {text!r} is not a number") from None

    dtype = page.dtype
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        # The extreme of the type is a usual choice, and is often written with six digits.
        is_extreme = math.isclose(abs(value), largest, rel_tol=1e-5)
        values = [math.copysign(largest, value)] if is_extreme else []
        if not largest < abs(value) < math.inf:
            values.append(value)
        return [dtype.type(value) for value in values]

    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [dtype.type(int(value))] if low <= value <= high and value == int(value) else []

"""TIFF and GeoTIFF, through tifffile: which pages are the image, and whether they are all there."""

from __future__ import annotations

import io
import struct
import threading
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from imgnorm._formats.images.decoders.geotiff import NODATA_TAG
from imgnorm._formats.images.decoders.quiet import ignoring_log
from imgnorm._formats.images.decoders.tiff_page import TiffImage
from imgnorm._formats.images.decoders.tiff_stack import TiffStack, arrange_pages
from imgnorm._formats.images.errors import Damaged, Refusal
from imgnorm._formats.images.raster import ReadSidecar, WindowedImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

# Bits per sample, colour map, extra samples, sample format, JPEG tables, nodata.
_TAGS_THAT_CHANGE_VALUES = {258, 320, 338, 339, 347, NODATA_TAG}


def open_tiff(file: BinaryIO, role: str | None, read_sidecar: ReadSidecar) -> WindowedImage:
    """``role`` says what the pages are, if there are several and the file does not."""
    # tifffile complains of nodata values that we parse, and of the other files of an OME set.
    with ignoring_log("tifffile", "GDAL_NODATA|OME series"):
        tiff, pages = _open(file)
        images = _full_size_pages(tiff, pages)
        _check_nothing_is_lost(tiff, images[0], pages[-1])
        planes = arrange_pages(tiff, images, role)

    lock = threading.Lock()
    if planes.size > 1:
        mask_after = {page.index: mask for page, mask in pairwise(pages) if _is_mask_of(page, mask)}
        return TiffStack(planes, partial(_plane, images, mask_after, lock))
    # GDAL keeps a mask as a page of its own, or else as a file.
    masks = [page for page in pages if _is_mask_of(images[0], page)]
    if not masks and (sidecar := read_sidecar(".msk")):
        masks = _open(io.BytesIO(sidecar))[1][:1]
        if not masks or _size(masks[0]) != _size(images[0]):
            raise Refusal("the .msk file beside it is not a mask of its size. Remove that file.")
    return TiffImage(images[0], lock, masks[0] if masks else None, read_sidecar(".aux.xml"))


def _open(file: BinaryIO) -> tuple[TiffFile, list[TiffPage]]:
    import tifffile

    file.seek(0)
    tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False)
    return tiff, [page.aspage() for page in ([tiff.pages.first] if _is_run(tiff) else tiff.pages)]


def _is_run(tiff: TiffFile) -> bool:
    """Whether all the planes lie behind the first, so that thousands of pages need no parsing."""
    if len(tiff.pages) < 2 or not (tiff.is_imagej or tiff.is_shaped):
        return False
    series = tiff.series[0]
    return series.size == len(tiff.pages) * tiff.pages.first.size and series.dataoffset is not None


def _size(page: TiffPage) -> tuple[int, int]:
    return page.imagelength, page.imagewidth


def _is_mask_of(page: TiffPage, other: TiffPage) -> bool:
    return other.is_mask and _size(other) == _size(page)


def _plane(
    pages: list[TiffPage], mask_after: dict[int, TiffPage], lock: threading.Lock, number: int
) -> TiffImage:
    """A stack with one page lies behind that page."""
    page, shift = (pages[number], 0) if len(pages) > 1 else (pages[0], number * pages[0].nbytes)
    with lock:  # Some tags are read on first use.
        return TiffImage(page, lock, mask_after.get(page.index), shift=shift)


def _full_size_pages(tiff: TiffFile, pages: list[TiffPage]) -> list[TiffPage]:
    """Return the pages that are not overviews or masks."""
    if not pages:
        raise Damaged("the TIFF has no pages")
    if tiff.is_svs:  # A slide's overviews and label are not flagged.
        return pages[:1]
    images = [page for page in pages if not (page.is_reduced or page.is_mask)]
    if not images and pages[0].subifds:
        raise Refusal("it holds a preview of a raw photograph. Export it as a plain TIFF.")
    return images or pages[:1]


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

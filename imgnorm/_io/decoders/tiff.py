"""Opening a TIFF or a GeoTIFF, through tifffile.

This module finds the pages that hold the image and its mask. The modules beside it arrange a stack
of pages, read a page's samples, interpret their colours, and read GDAL's metadata.
"""

from __future__ import annotations

import io
import struct
import threading
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from imgnorm._io.decoders.tiff_colour import TiffColour
from imgnorm._io.decoders.tiff_gdal import NODATA_TAG, GdalMetadata
from imgnorm._io.decoders.tiff_samples import TiffSamples, segment_bytes
from imgnorm._io.decoders.tiff_stacks import TiffStack, arrange_planes
from imgnorm._io.errors import Damaged, Refusal, ignoring_log
from imgnorm._io.raster import ORIENTATION_TAG, Declared, Raster, ReadSidecar, WindowedImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

SIGNATURE = rb"II[*+]\0|MM\0[*+]"

_POSITION_TAGS = (
    33550,  # ModelPixelScale
    33922,  # ModelTiepoint
    34264,  # ModelTransformation
    34735,  # GeoKeyDirectory
    34736,  # GeoDoubleParams
    34737,  # GeoAsciiParams
    50844,  # RPCCoefficient
)
_TAGS_THAT_CHANGE_VALUES = {
    258,  # BitsPerSample
    320,  # ColorMap
    338,  # ExtraSamples
    339,  # SampleFormat
    347,  # JPEGTables
    NODATA_TAG,
}
_TEXT_TYPE = 2  # The code of a tag that holds text.


class TiffImage(WindowedImage):
    """One plane of a TIFF.

    As in GDAL, a ``mask`` page takes the place of any nodata value. ``aux_xml`` is the content of
    the ``.aux.xml`` file beside the TIFF. For ``lock`` and ``shift``, see ``TiffSamples``.
    """

    def __init__(
        self,
        page: TiffPage,
        lock: threading.Lock,
        mask: TiffPage | None = None,
        aux_xml: bytes | None = None,
        shift: int = 0,
    ) -> None:
        self._metadata = GdalMetadata(page, aux_xml)
        position = geotags(page)
        is_georeferenced = bool(position) or self._metadata.has_geotransform
        self._colour = TiffColour(page, is_georeferenced=is_georeferenced)

        self._orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
        if self._orientation != 1:
            position = ()  # It describes the pixels as they lie before they are turned upright.
        scales = tuple(self._metadata.scale_and_offset(band) for band in self._colour.source_bands)
        nodata = self._metadata.common_nodata if mask is None else None
        self._declared = Declared(scales, geotags=position, nodata=nodata)

        self._samples = TiffSamples(page, lock, self._metadata.fill, shift)
        self._mask = None if mask is None else TiffSamples(mask, lock, fill=0)
        self.size = _size(page)
        self.block = self._samples.block
        self.pixel_bytes = self._colour.pixel_bytes

    def read(self, *window: range) -> Raster:
        samples = self._samples.read(*window)
        if self._mask is None:
            missing = self._metadata.find_missing(samples)
        else:
            missing = np.broadcast_to(self._mask.read(*window) == 0, samples.shape)
        raster = self._colour.interpret(samples, missing)
        raster = raster._replace(orientation=self._orientation, declared=self._declared)
        return raster.of_depth(self._colour.full_brightness)


def open_tiff(file: BinaryIO, role: str | None, read_sidecar: ReadSidecar) -> WindowedImage:
    """Read a TIFF's tags, and return the image or the stack that it holds.

    ``role`` says what the pages are, "channels" or "depth", if the file does not.
    """
    # tifffile complains of nodata values that we parse, and of the other files of an OME set.
    with ignoring_log("tifffile", "GDAL_NODATA|OME series"):
        tiff, pages = _read_pages(file)
        images = _full_size_pages(tiff, pages)
        _check_not_truncated(tiff, images[0], pages[-1])
        planes = arrange_planes(tiff, images, role)

    lock = threading.Lock()
    image: WindowedImage
    if planes.size == 1:
        mask = _find_mask(images[0], pages, read_sidecar)
        image = TiffImage(images[0], lock, mask, read_sidecar(".aux.xml"))
        pages_in_use = [images[0]] if mask is None else [images[0], mask]
    else:
        # In a stack, a page's mask comes straight after it.
        masks = {page.index: after for page, after in pairwise(pages) if _is_mask_of(after, page)}
        image = TiffStack(planes, partial(_open_plane, images, masks, lock))
        pages_in_use = [*images, *masks.values()]
    image.largest_segment_bytes = max(segment_bytes(page) for page in pages_in_use)
    return image


def geotags(page: TiffPage) -> tuple[tuple, ...]:
    """Return the tags that hold a page's position on the Earth, as tifffile's ``extratags``."""
    tags = []
    for code in _POSITION_TAGS:
        if code not in page.tags:
            continue
        tag = page.tags[code]
        value = tag.value
        if tag.dtype == _TEXT_TYPE:
            # Take the raw bytes. Other tags point into them, and tifffile strips its own value.
            value = tag.astuple()[3]
        write_once = True
        tags.append((tag.code, tag.dtype, tag.count, value, write_once))
    return tuple(tags)


def _read_pages(file: BinaryIO) -> tuple[TiffFile, list[TiffPage]]:
    """Open a TIFF and parse its pages. Of a contiguous stack, only the first is needed."""
    import tifffile

    file.seek(0)
    # Unless it is told not to, tifffile opens the other files that an OME file names.
    tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False)
    if _is_contiguous_stack(tiff):
        return tiff, [tiff.pages.first.aspage()]
    return tiff, [page.aspage() for page in tiff.pages]


def _is_contiguous_stack(tiff: TiffFile) -> bool:
    """Tell whether the pixels of all the pages follow those of the first, without a gap.

    Their places are then known without parsing what may be thousands of pages.
    """
    if len(tiff.pages) < 2 or not (tiff.is_imagej or tiff.is_shaped):
        return False
    series = tiff.series[0]
    covers_all_pages = series.size == len(tiff.pages) * tiff.pages.first.size
    return covers_all_pages and series.dataoffset is not None


def _full_size_pages(tiff: TiffFile, pages: list[TiffPage]) -> list[TiffPage]:
    """Return the pages that are neither overviews nor masks, or else the first page."""
    if not pages:
        raise Damaged("the TIFF has no pages")
    if tiff.is_svs:
        return pages[:1]  # An Aperio slide does not flag its overviews and its label.
    images = [page for page in pages if not (page.is_reduced or page.is_mask)]
    if not images and pages[0].subifds:
        raise Refusal("it holds a preview of a raw photograph. Export it as a plain TIFF.")
    return images or pages[:1]


def _size(page: TiffPage) -> tuple[int, int]:
    """Return a page's height and width."""
    return page.imagelength, page.imagewidth


def _is_mask_of(candidate: TiffPage, image: TiffPage) -> bool:
    """Tell whether a page is a mask of the size of ``image``, and so not that of an overview."""
    return candidate.is_mask and _size(candidate) == _size(image)


def _find_mask(
    image: TiffPage, pages: list[TiffPage], read_sidecar: ReadSidecar
) -> TiffPage | None:
    """Return an image's mask, which GDAL stores as another page or else in a ``.msk`` file."""
    for page in pages:
        if _is_mask_of(page, image):
            return page

    content = read_sidecar(".msk")
    if not content:
        return None
    _, mask_pages = _read_pages(io.BytesIO(content))
    if not mask_pages or _size(mask_pages[0]) != _size(image):
        raise Refusal("the .msk file beside it is not a mask of its size. Remove that file.")
    return mask_pages[0]


def _open_plane(
    pages: list[TiffPage], masks: dict[int, TiffPage], lock: threading.Lock, number: int
) -> TiffImage:
    """Open one plane of a stack. ``masks`` holds the mask of each page that has one, by index."""
    if len(pages) > 1:
        page = pages[number]
        shift = 0
    else:
        # The planes follow one another, and the only page describes them all.
        page = pages[0]
        shift = number * page.nbytes
    with lock:  # tifffile reads some tags from the file on first use.
        return TiffImage(page, lock, masks.get(page.index), shift=shift)


def _check_not_truncated(tiff: TiffFile, image: TiffPage, last_page: TiffPage) -> None:
    """Refuse a file that has lost a page, or a tag that changes the values of ``image``.

    tifffile only logs such a loss, and goes on without them.
    """
    listed_codes, _ = _read_directory(tiff, image)
    if any(code not in image.tags for code in listed_codes & _TAGS_THAT_CHANGE_VALUES):
        raise Damaged("some of the TIFF's tags cannot be read")

    _, next_page_offset = _read_directory(tiff, last_page)
    if next_page_offset >= tiff.filehandle.size - tiff.tiff.tagnosize:
        raise Damaged("the TIFF ends before its last page")


def _read_directory(tiff: TiffFile, page: TiffPage) -> tuple[set[int], int]:
    """Return the codes of all the tags that a page lists, and the offset of the next page.

    They are read from the file, because tifffile leaves out the tags that it cannot parse.
    """
    file = tiff.filehandle
    layout = tiff.tiff  # The sizes of the fields, which are larger in a BigTIFF.
    file.seek(page.offset)
    (n_tags,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entries = file.read(n_tags * layout.tagsize)
    (next_page_offset,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))

    # Each entry starts with the tag's code, in 16 bits.
    words = np.frombuffer(entries, tiff.byteorder + "u2")
    codes = words[:: layout.tagsize // 2]
    return set(codes.tolist()), next_page_offset

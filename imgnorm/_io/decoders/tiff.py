"""TIFF and GeoTIFF, through tifffile: which pages are the image, and what GDAL notes of it."""

from __future__ import annotations

import io
import math
import struct
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, BinaryIO
from xml.etree import ElementTree

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._io.decoders.tiff_samples import TiffColour, TiffSamples
from imgnorm._io.errors import Damaged, Refusal, ignoring_log
from imgnorm._io.raster import ORIENTATION_TAG, Declared, Raster, ReadSidecar, WindowedImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

NODATA_TAG, _METADATA_TAG = 42113, 42112
# Pixel scale, tie points, transformation, the three that hold the projection, and RPCs.
_POSITION_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_UNSCALED = {"scale": "1", "offset": "0"}
_LOAD_IT = "load it with tifffile.imread, and pass the array with the layout that it has"
# Bits per sample, colour map, extra samples, sample format, JPEG tables, nodata.
_TAGS_THAT_CHANGE_VALUES = {258, 320, 338, 339, 347, NODATA_TAG}


class TiffImage(WindowedImage):
    """As in GDAL, a ``mask`` takes the place of any nodata value."""

    def __init__(
        self,
        page: TiffPage,
        lock: threading.Lock,
        mask: TiffPage | None = None,
        auxiliary: bytes | None = None,
        shift: int = 0,
    ) -> None:
        self._notes = GdalNotes(page, auxiliary)
        self._colour = TiffColour(page, is_georeferenced=self._notes.is_georeferenced)
        self._declared = self._notes.declared(self._colour.sources)
        self._orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
        if self._orientation != 1:  # The position is that of the pixels before they are turned.
            self._declared = self._declared._replace(geotags=())
        if mask is not None:
            self._declared = self._declared._replace(nodata=None)
        self._samples = TiffSamples(page, lock, self._notes.fill, shift)
        self._valid = None if mask is None else TiffSamples(mask, lock, fill=0)
        self.size = (page.imagelength, page.imagewidth)
        self.block = self._samples.block
        self.pixel_bytes = self._colour.pixel_bytes

    def read(self, *window: range) -> Raster:
        samples = self._samples.read(*window)
        if self._valid is None:
            missing = self._notes.missing(samples)
        else:
            missing = np.broadcast_to(self._valid.read(*window) == 0, samples.shape)
        raster = self._colour.interpret(samples, missing)
        raster = raster._replace(orientation=self._orientation, declared=self._declared)
        return raster.of_depth(self._colour.full_brightness)


class TiffStack(WindowedImage):
    """``planes`` holds, by channel and depth, the numbers that ``open_plane`` takes."""

    def __init__(self, planes: np.ndarray, open_plane: Callable[[int], WindowedImage]) -> None:
        self._planes, self._open_plane = planes, open_plane
        last = open_plane(int(planes.max()))
        n_channels, depth = planes.shape
        self.size = (depth, *last.size) if depth > 1 else last.size
        self.block = (1, *last.block) if depth > 1 else last.block
        self.pixel_bytes = n_channels * last.pixel_bytes

    def read(self, *window: range) -> Raster:
        *depths, rows, columns = window
        planes = self._planes[:, depths[0]] if depths else self._planes
        stacks: dict[str, Any] = {}
        scales: dict[int, Any] = {}
        alpha_may_be_data = False
        for (channel, depth), number in np.ndenumerate(planes):
            raster = self._open_plane(int(number)).read(rows, columns)
            alpha_may_be_data |= raster.alpha_may_be_data
            if scales.setdefault(channel, raster.declared.scales) != raster.declared.scales:
                raise Refusal("its slices declare different scales. Save each as a file.")
            for field in ("colour", "alpha", "missing"):
                if (part := getattr(raster, field)) is not None:
                    n_samples = len(part if field == "alpha" else raster.colour)
                    if field not in stacks:
                        shape = (len(planes) * n_samples, planes.shape[1], *part.shape[1:])
                        stacks[field] = np.zeros(shape, part.dtype)
                    stacks[field][channel * n_samples : (channel + 1) * n_samples, depth] = part
        arrays = {field: stack if depths else stack[:, 0] for field, stack in stacks.items()}
        declared = raster.declared._replace(scales=sum(scales.values(), ()))
        return raster._replace(**arrays, declared=declared, alpha_may_be_data=alpha_may_be_data)


def arrange_pages(tiff: TiffFile, pages: list[TiffPage], role: str | None) -> np.ndarray:
    """Return the positions in ``pages`` by channel and depth. Z and T are both depth."""
    numbers, axes = _declared_axes(tiff, pages)
    if len({(page.shaped, page.dtype, page.photometric, page.extrasamples) for page in pages}) > 1:
        raise Refusal(
            f"its {len(pages)} pages differ in size or type. Save each image as a file of its own."
        )
    if set(axes) - set("CZT") and role is None:
        # Their size gives away an (H, W, C) array that was saved with a page for each row.
        cause = f"it holds {numbers.size} pages of shape {pages[0].shape}, and does not say what "
        cause += "they are. If they are bands, "
        bands, slices = Cure("pages", "channels"), Cure("pages", "depth")
        other = ForPython(f". Otherwise, {_LOAD_IT}")
        raise Refusal(Message(cause, bands, "; if slices or times, ", slices, other, "."))
    channels = [
        axis
        for axis, letter in enumerate(axes)
        if letter == "C" or (letter not in "ZT" and role == "channels")
    ]
    n_channels = math.prod(numbers.shape[axis] for axis in channels)
    return np.moveaxis(numbers, channels, range(len(channels))).reshape(n_channels, -1)


def _declared_axes(tiff: TiffFile, pages: list[TiffPage]) -> tuple[np.ndarray, str]:
    """Return the positions in ``pages`` in the shape that the file gives them, and its letters."""
    first = pages[0]
    if first.imagedepth > 1:
        raise Refusal(f"its tiles have depth. Save it as pages, or {_LOAD_IT}.")
    if len(pages) == 1 and not _may_hide_a_stack(tiff, first):
        return np.array(0), ""

    series = tiff.series[0]
    n_planes = series.size // first.size
    if n_planes <= 1 or n_planes < len(pages):
        if n_planes > 1 and len(tiff.series) > 1 and (series.kind == "ome" or "C" in series.axes):
            raise Refusal(f"it holds {len(tiff.series)} separate images. Save each as a file.")
        return (np.arange(len(pages)), "I") if len(pages) > 1 else (np.array(0), "")

    numbers = np.arange(n_planes)
    if len(pages) > 1:  # OME may store them in any order.
        positions = {page.index: position for position, page in enumerate(pages)}
        if n_planes > len(pages) or any(page is None for page in series):
            raise Damaged(f"the TIFF has {len(pages)} of the {n_planes} pages that it declares")
        numbers = np.array([positions[page.index] for page in series])

    lengths = [(a, n) for a, n in zip(series.axes, series.shape, strict=True) if n > 1]
    outer = lengths[: len(lengths) - sum(n > 1 for n in first.shape)]
    if any(a in "YX" for a, _ in outer) or any(a in "ZT" for a, _ in lengths[len(outer) :]):
        raise Refusal(f"its pages cut across its axes, {series.axes}. To use it, {_LOAD_IT}.")
    return numbers.reshape([n for _, n in outer]), "".join(a for a, _ in outer)


def _may_hide_a_stack(tiff: TiffFile, page: TiffPage) -> bool:
    """Whether more planes may lie behind the only page.

    A page that was split off a stack may keep its description, but has no second plane behind it.
    """
    if not (page.is_final and (tiff.is_imagej or tiff.is_shaped)):
        return tiff.is_stk
    n_stored = (tiff.filehandle.size - page.dataoffsets[0]) // page.nbytes
    # tifffile would take a cut stack of ImageJ's for a single image.
    if tiff.is_imagej and 1 < n_stored < (n_declared := tiff.imagej_metadata.get("images", 1)):
        raise Damaged(f"the TIFF has {n_stored} of the {n_declared} pages that it declares")
    return n_stored > 1 or '"truncated": true' in (page.shaped_description or "")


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


class GdalNotes:
    """Nodata, scales and the position. ``auxiliary``, the ``.aux.xml``, overrides the tags."""

    def __init__(self, page: TiffPage, auxiliary: bytes | None) -> None:
        try:
            sidecar = ElementTree.fromstring(b"<PAMDataset/>" if auxiliary is None else auxiliary)
        except ElementTree.ParseError as error:  # It may declare nodata, so it cannot be ignored.
            cause = f"the .aux.xml file beside it is not valid XML ({error}). "
            raise Refusal(cause + "Correct it and save it as UTF-8, or remove it.") from None
        self._geotags = geotags(page)
        self.is_georeferenced = bool(self._geotags or sidecar.findall("GeoTransform"))
        self._items: dict[tuple[str, int | None], str] = {}  # By name, and band if it has one.
        for item in _elements(page.tags.valueof(_METADATA_TAG), "Item"):
            # A band's item without a role is its author's own note, whatever it is called.
            if (band := item.get("sample")) is None:
                self._items[item.get("name", ""), None] = item.text or ""
            elif role := item.get("role"):
                self._items[role, int(band)] = item.text or ""
        for item in sidecar.findall("Metadata/MDI"):
            self._items[item.get("key", ""), None] = item.text or ""
        for notes in sidecar.findall("PAMRasterBand"):
            texts_by_name = {item.tag.lower(): item.text or "" for item in notes}
            if texts_by_name.keys() & _UNSCALED:  # GDAL overrides the two together.
                texts_by_name = _UNSCALED | texts_by_name
            for name, text in texts_by_name.items():
                self._items[name, int(notes.get("band", 1)) - 1] = text

        n_samples = page.samplesperpixel
        texts = self._items.get(("NODATA_VALUES", None), "").split()
        self._needs_all_bands = len(texts) == n_samples
        if not self._needs_all_bands:
            common = str(page.tags.valueof(NODATA_TAG, ""))
            texts = [self._items.get(("nodatavalue", band), common) for band in range(n_samples)]
        self._has_nodata = any(map(str.strip, texts))
        self._nodata = [_nodata_values(text, page.dtype) for text in texts]
        self.fill = self._nodata[0][0] if self._nodata[0] and not self._needs_all_bands else 0

    def missing(self, samples: np.ndarray) -> np.ndarray | None:
        """Return which of the (C, h, w) samples are nodata, if the file declares any."""
        if not self._has_nodata:
            return None
        missing = np.zeros_like(samples, dtype=bool)
        for band, marks, values in zip(samples, missing, self._nodata, strict=True):
            for value in values:
                marks |= np.isnan(band) if np.isnan(value) else band == value
        if self._needs_all_bands:
            missing[...] = missing.all(axis=0)
        return missing

    def declared(self, bands: list[int]) -> Declared:
        """For channels that come from these bands."""
        note = self._items.get
        scales = tuple((float(note(("scale", b), 1)), float(note(("offset", b), 0))) for b in bands)
        first = self._nodata[0]
        is_common = first and not self._needs_all_bands and len(set(map(str, self._nodata))) == 1
        nodata = first[0].item() if is_common else None
        return Declared(scales, geotags=self._geotags, nodata=nodata)


def geotags(page: TiffPage) -> tuple[tuple, ...]:
    """Return the tags that hold a page's position, in the form that tifffile writes."""
    tags = [page.tags[code] for code in _POSITION_TAGS if code in page.tags]
    # Other tags point into the text by byte, and tifffile's value is decoded and stripped.
    return tuple(
        (tag.code, tag.dtype, tag.count, tag.astuple()[3] if tag.dtype == 2 else tag.value, True)
        for tag in tags
    )


def _elements(xml: str | bytes | None, path: str) -> list[ElementTree.Element]:
    """GDAL passes over notes that are not XML."""
    try:
        return ElementTree.fromstring(xml).findall(path) if xml else []
    except ElementTree.ParseError:
        return []


def _nodata_values(text: str, dtype: np.dtype) -> list[np.generic]:
    """Return the samples that mean nodata: none if the type cannot hold the declared value."""
    if not (text := text.strip().replace(",", ".")):
        return []
    try:
        value = int(text) if text.removeprefix("-").isdigit() else float(text)
    except ValueError:
        raise Damaged(f"the TIFF's nodata value {text!r} is not a number") from None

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

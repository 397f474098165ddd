"""What GDAL notes in a TIFF, or beside it: nodata, scales and the position."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Declared

if TYPE_CHECKING:
    from tifffile import TiffPage

NODATA_TAG, _METADATA_TAG = 42113, 42112
# Pixel scale, tie points, transformation, the three that hold the projection, and RPCs.
_POSITION_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_UNSCALED = {"scale": "1", "offset": "0"}


class GdalNotes:
    """``auxiliary`` is the content of the ``.aux.xml`` sidecar, which overrides the tags."""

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

"""The metadata that GDAL keeps about a TIFF's values: nodata, scales and offsets.

GDAL writes it into two tags of its own, or into an ``.aux.xml`` file beside the TIFF. That file
overrides the tags.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from imgnorm._io.errors import Damaged, Refusal

if TYPE_CHECKING:
    from tifffile import TiffPage

_METADATA_TAG = 42112
NODATA_TAG = 42113

_UNSCALED = {"scale": "1", "offset": "0"}
# The extreme of a float type is a usual nodata value, and is often written with only six digits.
_EXTREME_TOLERANCE = 1e-5

# The text of each item, by its name and its band. An item of the whole file has None for a band.
_Items = dict[tuple[str, int | None], str]


class GdalMetadata:
    """What GDAL would report of a page. ``aux_xml`` is the content of the file beside it, if any.

    Attributes
    ----------
    has_geotransform : bool
        Whether the ``.aux.xml`` file gives the page a position on the Earth.
    fill : number
        The value of the tiles or strips that a sparse file leaves out.
    common_nodata : number or None
        The nodata value, if the same one marks the missing samples of every band.
    """

    def __init__(self, page: TiffPage, aux_xml: bytes | None) -> None:
        self._items = _items_in_tag(page.tags.valueof(_METADATA_TAG))
        self.has_geotransform = False
        if aux_xml is not None:
            root = _parse_aux_xml(aux_xml)
            self._items.update(_items_in_aux_xml(root))
            self.has_geotransform = root.find("GeoTransform") is not None

        # NODATA_VALUES lists a value for each band, and marks only the pixels that match in all.
        n_bands = page.samplesperpixel
        texts = self._items.get(("NODATA_VALUES", None), "").split()
        self._needs_all_bands = len(texts) == n_bands
        if not self._needs_all_bands:
            in_tag = str(page.tags.valueof(NODATA_TAG, ""))
            texts = [self._items.get(("nodatavalue", band), in_tag) for band in range(n_bands)]
        self._has_nodata = any(text.strip() for text in texts)
        self._nodata_by_band = [_nodata_values(text, page.dtype) for text in texts]

        self.fill: np.generic | int = 0
        self.common_nodata: float | None = None
        of_first_band = self._nodata_by_band[0]
        if of_first_band and not self._needs_all_bands:
            self.fill = of_first_band[0]
            # They are compared as text, because NaN is not equal to itself.
            if all(str(values) == str(of_first_band) for values in self._nodata_by_band):
                self.common_nodata = of_first_band[0].item()

    def find_missing(self, samples: np.ndarray) -> np.ndarray | None:
        """Return which of the (C, h, w) samples are nodata, or None if the file declares none."""
        if not self._has_nodata:
            return None
        missing = np.zeros_like(samples, dtype=bool)
        for band, values in enumerate(self._nodata_by_band):
            for value in values:
                if np.isnan(value):
                    missing[band] |= np.isnan(samples[band])
                else:
                    missing[band] |= samples[band] == value
        if self._needs_all_bands:
            missing[...] = missing.all(axis=0)
        return missing

    def scale_and_offset(self, band: int) -> tuple[float, float]:
        """Return the two numbers that turn a band's stored values into physical ones."""
        scale = self._items.get(("scale", band), 1)
        offset = self._items.get(("offset", band), 0)
        return float(scale), float(offset)


def _items_in_tag(xml: str | bytes | None) -> _Items:
    """Return the items in GDAL's metadata tag. As GDAL does, pass over a tag that is not XML."""
    if not xml:
        return {}
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        return {}

    items: _Items = {}
    for item in root.findall("Item"):
        band = item.get("sample")
        role = item.get("role")
        if band is None:
            items[item.get("name", ""), None] = item.text or ""
        elif role:
            # A band's item without a role is only its author's note, even if it is named "scale".
            items[role, int(band)] = item.text or ""
    return items


def _parse_aux_xml(content: bytes) -> ElementTree.Element:
    """Parse an ``.aux.xml`` file. An invalid one stops the read, as it may declare nodata."""
    try:
        return ElementTree.fromstring(content)
    except ElementTree.ParseError as error:
        raise Refusal(
            f"the .aux.xml file beside it is not valid XML ({error}). "
            "Correct it and save it as UTF-8, or remove it."
        ) from None


def _items_in_aux_xml(root: ElementTree.Element) -> _Items:
    """Return the items in a parsed ``.aux.xml`` file. Those of bands get names in lower case."""
    items: _Items = {}
    for item in root.findall("Metadata/MDI"):
        items[item.get("key", ""), None] = item.text or ""

    for band_element in root.findall("PAMRasterBand"):
        band = int(band_element.get("band", 1)) - 1  # This file counts bands from 1.
        texts = {item.tag.lower(): item.text or "" for item in band_element}
        if "scale" in texts or "offset" in texts:
            texts = _UNSCALED | texts  # Either one overrides both of those in the tag.
        for name, text in texts.items():
            items[name, band] = text
    return items


def _nodata_values(text: str, dtype: np.dtype) -> list[np.generic]:
    """Return the values of ``dtype`` that the text of a nodata value stands for.

    There are none if the text is empty, or if the type cannot hold the number.
    """
    text = text.strip().replace(",", ".")  # Some writers follow their locale.
    if not text:
        return []
    # An integer is parsed as one, because a float would round the largest.
    is_integer = text.removeprefix("-").isdigit()
    try:
        value = int(text) if is_integer else float(text)
    except ValueError:
        raise Damaged(f"the TIFF's nodata value {text!r} is not a number") from None

    if dtype.kind == "f":
        return _float_nodata_values(value, dtype)
    if dtype.kind == "b":
        is_in_range = 0 <= value <= 1
    else:
        is_in_range = np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    if is_in_range and value == int(value):
        return [dtype.type(int(value))]
    return []


def _float_nodata_values(value: float, dtype: np.dtype) -> list[np.generic]:
    """Return ``value`` in a float type, after the type's extreme if it may stand for that."""
    largest = float(np.finfo(dtype).max)
    values = []
    if math.isclose(abs(value), largest, rel_tol=_EXTREME_TOLERANCE):
        values.append(dtype.type(math.copysign(largest, value)))
    would_overflow = math.isfinite(value) and abs(value) > largest
    if not would_overflow:
        values.append(dtype.type(value))
    return values

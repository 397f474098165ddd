"""One page of a TIFF as an image, with the pixels that GDAL would call missing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from imgnorm._formats.images.decoders.geotiff import GdalNotes
from imgnorm._formats.images.decoders.tiff_colour import TiffColour
from imgnorm._formats.images.decoders.tiff_samples import TiffSamples
from imgnorm._formats.images.orientation import ORIENTATION_TAG
from imgnorm._formats.images.raster import Raster, WindowedImage

if TYPE_CHECKING:
    from threading import Lock

    from tifffile import TiffPage


class TiffImage(WindowedImage):
    """As in GDAL, a ``mask`` takes the place of any nodata value."""

    def __init__(
        self,
        page: TiffPage,
        lock: Lock,
        mask: TiffPage | None = None,
        auxiliary: bytes | None = None,
        shift: int = 0,
    ) -> None:
        self._colour = TiffColour(page)
        self._notes = GdalNotes(page, auxiliary)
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
        return raster._replace(orientation=self._orientation, declared=self._declared)

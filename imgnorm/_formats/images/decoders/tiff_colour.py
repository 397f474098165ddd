"""What the stored samples of a TIFF page mean: grey, RGB, inks, palette entries, bands, alpha."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from imgnorm._formats.images.colour import cmyk_to_rgb, stretch_to_bytes, unpremultiply
from imgnorm._formats.images.errors import Damaged, Refusal
from imgnorm._formats.images.raster import Raster, channels_first, in_any_channel

if TYPE_CHECKING:
    from tifffile import TiffPage

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _INKS, _YCBCR = 0, 1, 2, 3, 5, 6
_N_COLOUR_SAMPLES = {
    _WHITE_IS_ZERO: 1,
    _BLACK_IS_ZERO: 1,
    _RGB: 3,
    _PALETTE: 1,
    _INKS: 4,
    _YCBCR: 3,
}
_PREMULTIPLIED = 1
_ALPHA_KINDS = (_PREMULTIPLIED, 2)  # Any other extra sample is a band like the rest.
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_PHOTOMETRIC_TAG, _INK_SET_TAG, _LUMA_WEIGHTS_TAG, _BLACK_AND_WHITE_TAG = 262, 332, 529, 532


class TiffColour:
    """Turns the samples of one page into a raster."""

    def __init__(self, page: TiffPage) -> None:
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise Refusal("its samples are not real numbers. Save them as integers or floats.")
        self._space = _colour_space(page)
        self._n_colour = _N_COLOUR_SAMPLES[self._space]
        n_samples = page.samplesperpixel
        first_extra = n_samples - len(page.extrasamples)
        self._alphas = [
            index
            for index, kind in enumerate(page.extrasamples, first_extra)
            if kind in _ALPHA_KINDS and index >= self._n_colour
        ]
        self._is_premultiplied = page.extrasamples == (_PREMULTIPLIED,)
        self._bands = [index for index in range(n_samples) if index not in self._alphas]
        # The band that each channel of the raster comes from.
        self.sources = [0] * 3 if self._space in (_PALETTE, _INKS) else self._bands
        # Tuples of bit depths, as in RGB565, come from tifffile already scaled to bytes.
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self._full = (1 << bits) - 1
        self._palette = _read_palette(page) if self._space == _PALETTE else None
        self.pixel_bytes = (n_samples + 2 * (self._space == _PALETTE)) * page.dtype.itemsize

        needs_converting = self._space not in (_BLACK_IS_ZERO, _RGB)
        if needs_converting and (
            page.dtype.kind not in "bu" or bits > 32 or len(self._bands) != self._n_colour
        ):
            raise _unsupported(page)

    def interpret(self, samples: np.ndarray, missing: np.ndarray | None) -> Raster:
        """Convert (C, h, w) samples, and the mask of those that are nodata."""
        if samples.dtype == bool:
            samples = samples.view(np.uint8)
        colour = self._to_grey_or_rgb(self._without_alpha(samples))
        if missing is not None:
            missing = self._without_alpha(missing)
            if self._space in (_INKS, _YCBCR):
                missing = in_any_channel(missing)
        if not self._alphas:
            return Raster(colour, missing=missing)
        alpha = self._at_least_8_bits(samples[self._alphas])
        if self._is_premultiplied and colour.dtype.kind in "uf":
            colour = unpremultiply(colour, alpha, max(self._full, 255))
        return Raster(colour, alpha, missing, alpha_may_be_data=not self._is_plain_opacity(alpha))

    def _without_alpha(self, samples: np.ndarray) -> np.ndarray:
        alpha_is_last = self._bands[-1] == len(self._bands) - 1
        return samples[: len(self._bands)] if alpha_is_last else samples[self._bands]

    def _to_grey_or_rgb(self, samples: np.ndarray) -> np.ndarray:
        if self._palette is not None:
            return channels_first(self._palette[samples[0]])
        if self._space == _YCBCR:
            return _ycbcr_to_rgb(samples)
        if self._space == _WHITE_IS_ZERO:
            samples = self._full - samples
        elif self._space == _INKS:
            samples = cmyk_to_rgb(samples, self._full)
        return self._at_least_8_bits(samples)

    def _at_least_8_bits(self, samples: np.ndarray) -> np.ndarray:
        return stretch_to_bytes(samples, self._full) if self._full < 255 else samples

    def _is_plain_opacity(self, alpha: np.ndarray) -> bool:
        """Tell whether every pixel is clear or opaque. GDAL writes 255 for opaque at any depth."""
        opaque = alpha.max()
        levels = (0, 1, 255) if alpha.dtype.kind == "f" else (0, 255, self._full, self._full // 2)
        return opaque.item() in levels and bool(((alpha == 0) | (alpha == opaque)).all())


def _colour_space(page: TiffPage) -> int:
    """Return the colour space of the samples as tifffile gives them."""
    space = page.photometric
    if _PHOTOMETRIC_TAG not in page.tags and page.bitspersample != 1:
        return _BLACK_IS_ZERO
    if space in (_PALETTE, _WHITE_IS_ZERO) and page.parent.is_imagej:  # Only a display table.
        return _BLACK_IS_ZERO
    if space == _INKS and page.tags.valueof(_INK_SET_TAG, 1) != 1:  # Not CMYK, so just bands.
        return _BLACK_IS_ZERO
    if space == _YCBCR and page.samplesperpixel == 3:
        if page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1:
            return _RGB
        if _is_jfif_ycbcr(page):
            return _YCBCR
    if space == _YCBCR or space not in _N_COLOUR_SAMPLES:
        raise _unsupported(page)
    return space


def _is_jfif_ycbcr(page: TiffPage) -> bool:
    """Tell whether the samples are full-size, full-range, 8-bit BT.601."""
    usual = {
        _LUMA_WEIGHTS_TAG: (0.299, 0.587, 0.114),
        _BLACK_AND_WHITE_TAG: (0, 255, 128, 255, 128, 255),
    }
    for tag, expected in usual.items():
        fractions = page.tags.valueof(tag)
        if fractions and not np.allclose(np.divide(fractions[::2], fractions[1::2]), expected):
            return False
    return page.bitspersample == 8 and not page.is_subsampled


def _ycbcr_to_rgb(samples: np.ndarray) -> np.ndarray:
    from PIL import Image

    image = Image.merge("YCbCr", [Image.fromarray(plane) for plane in samples])
    return channels_first(np.array(image.convert("RGB")))


def _read_palette(page: TiffPage) -> np.ndarray:
    """Return the colours as (n, 3) bytes."""
    colours = page.colormap
    if colours is None:
        raise Damaged("the TIFF's palette is missing")
    if colours.max() > 255:  # As the standard says, though some writers store bytes.
        colours = colours // (257 if (colours % 256).any() else 256)  # As GDAL does.
    return np.ascontiguousarray(colours.T, dtype=np.uint8)


def _unsupported(page: TiffPage) -> Refusal:
    name = getattr(page.photometric, "name", page.photometric)
    return Refusal(
        f"its colour space, {name} with {page.samplesperpixel} samples of {page.dtype}, is not "
        "supported. Save it as RGB, or load the stored samples with tifffile.imread."
    )

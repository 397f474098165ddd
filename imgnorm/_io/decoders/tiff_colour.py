"""Turning the stored samples of a TIFF page into grey, RGB or bands, and alpha."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from imgnorm._io.decoders.tiff_codecs import JPEG_COMPRESSIONS
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import (
    Raster,
    channels_first,
    cmyk_to_rgb,
    in_any_channel,
    is_opacity,
    stretch_to_bytes,
    unpremultiply,
)

if TYPE_CHECKING:
    from tifffile import TiffPage

SOFTWARE = "imgnorm"  # What the files that `apply` writes have in their Software tag.
MAX_SAMPLE_VALUE_TAG = 281
_PHOTOMETRIC_TAG = 262
_INK_SET_TAG = 332
_LUMA_WEIGHTS_TAG = 529
_REFERENCE_BLACK_WHITE_TAG = 532

# The colour spaces, which are the values of the photometric tag.
_WHITE_IS_ZERO = 0
BLACK_IS_ZERO = 1
RGB = 2
_PALETTE = 3
_INKS = 5
_YCBCR = 6
_N_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, RGB: 3, _PALETTE: 1, _INKS: 4, _YCBCR: 3}

# Two kinds of extra sample are alpha. Any other is a band like the rest.
_PREMULTIPLIED_ALPHA = 1
STRAIGHT_ALPHA = 2

_CMYK_INK_SET = 1
_INTERLEAVED = 1  # A value of the planar configuration.
# Converting inks multiplies two samples, and the product must fit in 64 bits.
_MAX_BITS_TO_CONVERT = 32
# The YCbCr of JPEG files, which Pillow converts: BT.601 over the full range of a byte.
_JFIF_TAGS = {
    _LUMA_WEIGHTS_TAG: (0.299, 0.587, 0.114),
    _REFERENCE_BLACK_WHITE_TAG: (0, 255, 128, 255, 128, 255),
}


class TiffColour:
    """Interprets the samples of one page, as its colour space says.

    Attributes
    ----------
    source_bands : list of int
        For each channel of the result, the stored band that it comes from.
    full_brightness : int
        The largest value that the page's significant bits can hold.
    pixel_bytes : int
        The size of one decoded pixel.
    """

    def __init__(self, page: TiffPage, *, is_georeferenced: bool) -> None:
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise Refusal("its samples are not real numbers. Save them as integers or floats.")
        self._space = _colour_space(page)
        self._is_georeferenced = is_georeferenced

        n_colours = _N_COLOUR_SAMPLES[self._space]
        self._alphas = _alpha_samples(page, n_colours)
        self._bands = [index for index in range(page.samplesperpixel) if index not in self._alphas]
        self._is_premultiplied = page.extrasamples == (_PREMULTIPLIED_ALPHA,)
        # GDAL and tifffile mark any fourth band as alpha, while a painting program means it.
        self._alpha_is_doubtful = is_georeferenced or page.parent.is_shaped

        # Where the depths differ, as in RGB565, tifffile has scaled the samples to bytes.
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self._full = 2**bits - 1
        self.full_brightness = _full_brightness(page, bits)

        self.source_bands = [0, 0, 0] if self._space in (_PALETTE, _INKS) else self._bands
        self.pixel_bytes = page.samplesperpixel * page.dtype.itemsize
        self._palette = None
        if self._space == _PALETTE:
            self._palette = _read_palette(page)
            self.pixel_bytes += 2 * page.dtype.itemsize  # One index becomes three colours.

        needs_converting = self._space not in (BLACK_IS_ZERO, RGB)
        can_convert = (
            page.dtype.kind in "bu"
            and bits <= _MAX_BITS_TO_CONVERT
            and len(self._bands) == n_colours
        )
        if needs_converting and not can_convert:
            raise _unsupported(page)

    def interpret(self, samples: np.ndarray, missing: np.ndarray | None) -> Raster:
        """Convert (C, h, w) samples, and the mask of those that are nodata, to a raster."""
        if samples.dtype == bool:
            samples = samples.view(np.uint8)
        colour = self._to_grey_or_rgb(self._without_alpha(samples))
        if missing is not None:
            missing = self._without_alpha(missing)
            if self._space in (_INKS, _YCBCR):
                missing = in_any_channel(missing)  # Each colour is mixed from several samples.
        if not self._alphas:
            return Raster(colour, missing=missing)

        alpha = self._to_at_least_8_bits(samples[self._alphas])
        if self._is_premultiplied and colour.dtype.kind in "uf":
            colour = unpremultiply(colour, alpha, max(self._full, 255))
        return Raster(
            colour,
            alpha,
            missing,
            alpha_may_be_data=self._alpha_is_doubtful and not is_opacity(alpha, self._full),
            is_georeferenced=self._is_georeferenced,
        )

    def _without_alpha(self, samples: np.ndarray) -> np.ndarray:
        """Return the bands that are not alpha. They are a view, unless alpha lies among them."""
        n_bands = len(self._bands)
        bands_come_first = self._bands[-1] == n_bands - 1
        if bands_come_first:
            return samples[:n_bands]
        return samples[self._bands]

    def _to_grey_or_rgb(self, samples: np.ndarray) -> np.ndarray:
        """Convert samples from the page's colour space to one in which 0 is black."""
        if self._palette is not None:
            return channels_first(self._palette[samples[0]])
        if self._space == _YCBCR:
            return _ycbcr_to_rgb(samples)
        if self._space == _WHITE_IS_ZERO:
            samples = self._full - samples
        elif self._space == _INKS:
            samples = cmyk_to_rgb(samples, self._full)
        return self._to_at_least_8_bits(samples)

    def _to_at_least_8_bits(self, samples: np.ndarray) -> np.ndarray:
        """Stretch samples of under 8 bits to 0..255, and leave deeper ones as they are."""
        if self._full < 255:
            return stretch_to_bytes(samples, self._full)
        return samples


def _colour_space(page: TiffPage) -> int:
    """Return the colour space of the samples as tifffile decodes them, or refuse an unknown one."""
    space = page.photometric
    if _PHOTOMETRIC_TAG not in page.tags and page.bitspersample != 1:
        return BLACK_IS_ZERO  # tifffile assumes that white is zero, which suits only a fax.
    if space in (_PALETTE, _WHITE_IS_ZERO) and page.parent.is_imagej:
        return BLACK_IS_ZERO  # ImageJ stores measurements, and this is only how it displays them.
    if space == _INKS and page.tags.valueof(_INK_SET_TAG, _CMYK_INK_SET) != _CMYK_INK_SET:
        return BLACK_IS_ZERO  # Other inks than CMYK are just bands.

    if space == _YCBCR and page.samplesperpixel == 3:
        if page.compression in JPEG_COMPRESSIONS and page.planarconfig == _INTERLEAVED:
            return RGB  # The JPEG decoder has converted it.
        if _is_jfif_ycbcr(page):
            return _YCBCR
    if space == _YCBCR or space not in _N_COLOUR_SAMPLES:
        raise _unsupported(page)
    return space


def _is_jfif_ycbcr(page: TiffPage) -> bool:
    """Tell whether a page's YCbCr is the kind that Pillow converts: 8-bit, and not subsampled."""
    for tag, expected in _JFIF_TAGS.items():
        fractions = page.tags.valueof(tag)  # Each numerator is followed by its denominator.
        if fractions and not np.allclose(np.divide(fractions[::2], fractions[1::2]), expected):
            return False
    return page.bitspersample == 8 and not page.is_subsampled


def _ycbcr_to_rgb(samples: np.ndarray) -> np.ndarray:
    """Convert (3, h, w) bytes of YCbCr to RGB, with Pillow."""
    from PIL import Image

    image = Image.merge("YCbCr", [Image.fromarray(plane) for plane in samples])
    return channels_first(np.array(image.convert("RGB")))


def _alpha_samples(page: TiffPage, n_colours: int) -> list[int]:
    """Return the positions of the samples that are marked as alpha, after the ``n_colours``."""
    first_extra = page.samplesperpixel - len(page.extrasamples)
    return [
        index
        for index, kind in enumerate(page.extrasamples, first_extra)
        if kind in (_PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA) and index >= n_colours
    ]


def _full_brightness(page: TiffPage, bits: int) -> int:
    """Return the largest value of a sample of ``bits``, or of fewer if OME's metadata says so."""
    # Other programs may put their brightest pixel in this tag, so it counts only in our own files.
    if page.software == SOFTWARE and MAX_SAMPLE_VALUE_TAG in page.tags:
        return int(np.max(page.tags[MAX_SAMPLE_VALUE_TAG].value))
    significant = re.search(r'SignificantBits="(\d\d?)"', page.parent.ome_metadata or "")
    if significant is not None:
        bits = min(bits, int(significant[1]))
    if page.dtype.kind == "i":
        bits -= 1  # One bit is the sign.
    return 2**bits - 1


def _read_palette(page: TiffPage) -> np.ndarray:
    """Return a page's palette as (n, 3) bytes of RGB."""
    colours = page.colormap
    if colours is None:
        raise Damaged("the TIFF's palette is missing")
    # The standard asks for 16 bits, though some writers store bytes.
    if colours.max() > 255:
        # Writers widen a byte by multiplying it by 256 or by 257. Tell which, as GDAL does.
        factor = 257 if (colours % 256).any() else 256
        colours = colours // factor
    return np.ascontiguousarray(colours.T, dtype=np.uint8)


def _unsupported(page: TiffPage) -> Refusal:
    """Return the error for a page whose colour space cannot be converted."""
    name = getattr(page.photometric, "name", page.photometric)
    return Refusal(
        f"its colour space, {name} with {page.samplesperpixel} samples of {page.dtype}, is not "
        "supported. Save it as RGB, or load the stored samples with tifffile.imread."
    )

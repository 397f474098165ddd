"""What a decoder gives, and the conversions of pixels that the decoders share.

Every conversion keeps the depth of the samples, which Pillow's would cut to 8 bits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# A decoder calls this with the decoded size in bytes, before it allocates anything. The call may
# raise an error, or wait until there is room.
Admit = Callable[[int], None]
# Given a suffix such as ".msk", this returns the content of that file beside the image, if any.
ReadSidecar = Callable[[str], bytes | None]

# The size of a file's first read. Most photographs then take one system call, and that matters on
# threads, because each call gives up the GIL.
HEAD_BYTES = 1 << 18
# gzip copies all that it gives, and one system call gives at most 2 GB, so arrays fill in steps.
_READ_STEP_BYTES = 1 << 20

ANIMATED = "is animated, and only its first frame is read. To use all, save the frames as files."

# ITU-R BT.601 in 16-bit fixed point, so that 8-bit results equal Pillow's.
_LUMA_WEIGHTS = np.array([19595, 38470, 7471]) / 65536
# Smoothed edges may leave one pixel in so many partly transparent, even if none is opaque.
_PIXELS_PER_EDGE_PIXEL = 50

EXIF_PREFIX = b"Exif\0\0"
ORIENTATION_TAG = 274

# How to undo each EXIF orientation: whether to swap rows and columns, and then the step along each.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Declared(NamedTuple):
    """What a file says of the units of its values, and of where they lie."""

    # Each channel's scale and offset, which are yet to be applied.
    scales: tuple[tuple[float, float], ...] | None = None
    # Whether the values are in the scanner's units, whatever type stores them.
    is_physical: bool = False
    # A GeoTIFF's position, as tifffile's extratags.
    geotags: tuple[tuple[Any, ...], ...] = ()
    nifti_header: Any = None
    # The value that marks all the missing pixels, if there is just one.
    nodata: float | None = None
    # The scales and offsets that have been applied, if the user asked for that.
    applied_scales: tuple[tuple[float, float], ...] | None = None
    # Full brightness, if it is less than the largest value of the type.
    max_value: int | None = None
    # A mask of one channel. It is False on any padding, which `fit` leaves out.
    valid: np.ndarray | None = None
    # The layout's letters for the decoded axes, if a bare array was read in a layout's order.
    axes: str | None = None


class Decoded(NamedTuple):
    """An image as the user asked for it."""

    pixels: np.ndarray
    declared: Declared = Declared()
    # What the file holds and the pixels lack, worded to follow the file's name.
    caveat: str | None = None


class Raster(NamedTuple):
    """Decoded pixels, not yet turned upright. Arrays are (C, H, W), or a volume's (C, D, H, W)."""

    # Grey, RGB or any number of bands.
    colour: np.ndarray
    alpha: np.ndarray | None = None
    # True on nodata. It has one channel, or as many as `colour`.
    missing: np.ndarray | None = None
    # As in EXIF, where 1 is upright.
    orientation: int = 1
    # As in `Decoded`.
    caveat: str | None = None
    # Whether the channel that is marked as alpha looks like a measurement, such as infrared.
    alpha_may_be_data: bool = False
    is_georeferenced: bool = False
    declared: Declared = Declared()

    def of_depth(self, full: int) -> "Raster":
        """Declare ``full`` as full brightness, if the integers do not fill their type.

        A value under 255 is not declared, because such samples have been stretched to 0..255.
        """
        dtype = self.colour.dtype
        if dtype.kind in "iu" and 255 <= full < np.iinfo(dtype).max:
            return self._replace(declared=self.declared._replace(max_value=full))
        return self


class WindowedImage:
    """An open file of which any rectangle, or box, can be decoded alone, from any thread."""

    size: tuple[int, ...]  # The height and the width, after the depth if it is a volume.
    block: tuple[int, ...]  # The smallest part that is worth decoding: a tile, a strip or a row.
    pixel_bytes: int  # The size of one decoded pixel, over all channels.
    # The most that decoding one stored tile or strip allocates. This can exceed a `block`, because
    # a mask, and each page of a stack, has tiles of its own.
    largest_segment_bytes = 0

    def read(self, *window: range) -> Raster:
        """Decode the pixels in a range of each axis of ``size``."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.pixel_bytes

    @property
    def block_bytes(self) -> int:
        """The memory that reading even one pixel may take."""
        return max(math.prod(self.block) * self.pixel_bytes, self.largest_segment_bytes)


def whole_file(file: BinaryIO, head: bytes, ending: bytes) -> bytes:
    """Return the content of a file of which ``head`` has been read.

    A short ``head`` that has the format's usual ``ending`` is all of it, which saves a system call.
    """
    if len(head) < HEAD_BYTES and head.endswith(ending):
        return head
    return head + file.read()


def read_into(array: np.ndarray, file: Any) -> int:
    """Fill a contiguous array from a file, and return the number of bytes that the file lacked."""
    unfilled = array.reshape(-1).view(np.uint8)
    while unfilled.size:
        n_read = file.readinto(unfilled[:_READ_STEP_BYTES])
        if not n_read:
            break
        unfilled = unfilled[n_read:]
    return unfilled.size


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """View (H, W) or (H, W, C) as (C, H, W)."""
    if pixels.ndim == 2:
        return pixels[None]
    return pixels.transpose(2, 0, 1)


def with_alpha_last(pixels: np.ndarray) -> Raster:
    """Make a raster of (H, W) or (H, W, C) pixels. The last of two or four channels is alpha."""
    channels = channels_first(pixels)
    if len(channels) in (2, 4):
        return Raster(channels[:-1], alpha=channels[-1:])
    return Raster(channels)


def is_opacity(alpha: np.ndarray, full: int) -> bool:
    """Tell whether a channel looks like transparency, rather than like a measurement.

    Transparency is fully clear or fully opaque, except along edges. A band such as infrared lies
    between the two nearly everywhere. A picture that is translucent all over is misjudged.
    """
    if alpha.dtype.kind == "f":
        opaque_levels: tuple[int, ...] = (1, 255)
    else:
        # GDAL writes 255 at any depth, and a signed type reaches only half of `full`.
        opaque_levels = (255, full, full // 2)

    peak = alpha.max().item()
    n_at_peak = np.count_nonzero(alpha == peak)
    n_partial = np.count_nonzero(alpha) - n_at_peak
    n_opaque = n_at_peak if peak in opaque_levels else 0
    return bool(n_partial <= max(n_opaque, alpha.size // _PIXELS_PER_EDGE_PIXEL))


def in_any_channel(mask: np.ndarray) -> np.ndarray:
    """Reduce a (C, ...) mask to (1, ...), which is True where any channel is."""
    return np.logical_or.reduce(mask, axis=0, keepdims=True)


def rgb_to_grey(rgb: np.ndarray) -> np.ndarray:
    """Return the luma, as one channel of the same type."""
    with np.errstate(invalid="ignore"):  # Opposite infinities give NaN.
        luma = np.einsum("c,c...->...", _LUMA_WEIGHTS, rgb)[None]
    if rgb.dtype.kind != "f":
        # Round halves up, as Pillow does.
        luma += 0.5
        np.floor(luma, out=luma)
    return luma.astype(rgb.dtype, copy=False)


def cmyk_to_rgb(inks: np.ndarray, full: int) -> np.ndarray:
    """Convert unsigned inks in ``0..full`` without a colour profile, as Pillow does."""
    # This is the light that each ink lets through, in a type wide enough for a product.
    light = (full - inks).astype(f"u{2 * inks.itemsize}")
    under_black = light[:3] * light[3]
    rounded = (under_black + full // 2) // full
    return rounded.astype(inks.dtype)


def stretch_to_bytes(samples: np.ndarray, full: int) -> np.ndarray:
    """Scale samples in ``0..full``, where ``full`` is under 255, to 0..255."""
    levels = np.rint(np.arange(full + 1) * 255 / full).astype(np.uint8)
    return levels[samples]


def unpremultiply(colour: np.ndarray, alpha: np.ndarray, full: int) -> np.ndarray:
    """Divide colours by their opacity, as Pillow does. Opaque is ``full``, or 1 for floats."""
    is_float = colour.dtype.kind == "f"
    opaque = 1.0 if is_float else float(full)
    straight = np.zeros(colour.shape)
    np.divide(colour * opaque, alpha, out=straight, where=alpha > 0)
    if not is_float:
        straight = straight.clip(max=full)
    return straight.astype(colour.dtype)


def rescaled(
    stored: np.ndarray, scale: ArrayLike, offset: ArrayLike, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Return ``stored * scale + offset``, with one number for all planes, or one for each.

    The result is rounded only once, from float64. Going plane by plane bounds the memory for that.
    """
    planes_shape = stored.shape[:-2]
    scales = np.broadcast_to(scale, planes_shape)
    offsets = np.broadcast_to(offset, planes_shape)
    result = np.empty(stored.shape, dtype)
    for plane in np.ndindex(planes_shape):
        values = np.multiply(stored[plane], scales[plane], dtype=np.float64)
        with np.errstate(over="ignore"):  # A nodata value may be the largest of its type.
            np.add(values, offsets[plane], out=result[plane])
    return result


def exif_orientation(block: bytes) -> int:
    """Return the orientation in an EXIF block, or 1 if there is none that can be read."""
    from PIL.Image import Exif

    exif = Exif()
    with suppress(Exception):  # Damaged metadata is common, and says nothing about the pixels.
        exif.load(block)
    return exif.get(ORIENTATION_TAG, 1)


def turn_upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF ``orientation`` on the last two axes."""
    if orientation not in _TURNS:
        return image
    swap, row_step, column_step = _TURNS[orientation]
    if swap:
        image = image.swapaxes(-2, -1)
    # Copy it, because torch.from_numpy refuses negative strides.
    return image[..., ::row_step, ::column_step].copy(order="C")

"""What a decoder gives, and the conversions of its pixels that keep their depth."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# Told the decoded size in bytes before anything is allocated. It may raise, or wait for room.
Admit = Callable[[int], None]
# Given a suffix, returns the content of the file whose name is the image's and then that.
ReadSidecar = Callable[[str], bytes | None]

HEAD_BYTES = 1 << 18  # Most photographs then take one system call, and each gives up the GIL.

ANIMATED = "is animated, and only its first frame is read. To use all, save the frames as files."

# ITU-R BT.601 in 16-bit fixed point, so that 8-bit results equal Pillow's.
_LUMA_WEIGHTS = np.array([19595, 38470, 7471]) / 65536

EXIF_PREFIX = b"Exif\0\0"
ORIENTATION_TAG = 274

# Whether rows and columns swap, then the step along each.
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

    scales: tuple[tuple[float, float], ...] | None = None  # Each channel's scale and offset.
    is_physical: bool = False  # In the scanner's units, whatever type stores them.
    geotags: tuple[tuple[Any, ...], ...] = ()  # A GeoTIFF's position, as tifffile's extratags.
    nifti_header: Any = None
    nodata: float | None = None  # If one value marks all the missing pixels.
    applied_scales: tuple[tuple[float, float], ...] | None = None  # If it has been rescaled.
    max_value: int | None = None  # Full brightness, if it is less than the type's.
    valid: np.ndarray | None = None  # (1, ...), and False on any padding, which fit leaves out.


class Decoded(NamedTuple):
    """An image as it was asked for."""

    pixels: np.ndarray
    declared: Declared = Declared()
    caveat: str | None = None  # What the pixels lack of the file, worded to follow its name.


class Raster(NamedTuple):
    """Decoded pixels, not yet turned upright. Arrays are (C, H, W), or a volume's (C, D, H, W)."""

    colour: np.ndarray  # Grey, RGB or any number of bands.
    alpha: np.ndarray | None = None
    missing: np.ndarray | None = None  # True on nodata; one channel, or as many as `colour`.
    orientation: int = 1  # As in EXIF.
    caveat: str | None = None
    alpha_may_be_data: bool = False
    is_georeferenced: bool = False
    declared: Declared = Declared()

    def of_depth(self, full: int) -> "Raster":
        """With ``full`` as full brightness, which fewer than 8 bits have been stretched from."""
        dtype = self.colour.dtype
        if dtype.kind not in "iu" or not 255 <= full < np.iinfo(dtype).max:
            return self
        return self._replace(declared=self.declared._replace(max_value=full))


def whole_file(file: BinaryIO, head: bytes, ending: bytes) -> bytes:
    """The content of a file that usually ends in ``ending``, of which ``head`` has been read."""
    return head if len(head) < HEAD_BYTES and head.endswith(ending) else head + file.read()


def read_into(array: np.ndarray, file: Any) -> int:
    """Fill a contiguous array, and return the number of bytes that the file lacked."""
    unread = array.reshape(-1).view(np.uint8)
    # In steps: gzip copies what it gives, and one system call gives at most 2 GB.
    while unread.size and (count := file.readinto(unread[: 1 << 20])):
        unread = unread[count:]
    return unread.size


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """View (H, W) or (H, W, C) as (C, H, W)."""
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def with_alpha_last(pixels: np.ndarray) -> Raster:
    """Take (H, W) or (H, W, C) for grey or RGB, followed by alpha if there is one channel more."""
    channels = channels_first(pixels)
    return Raster(channels[:-1], channels[-1:]) if len(channels) in (2, 4) else Raster(channels)


def is_opacity(alpha: np.ndarray, full: int) -> bool:
    """Whether it is partly clear only at edges. GDAL writes 255 for opaque at any depth."""
    peak = alpha.max().item()
    levels = (1, 255) if alpha.dtype.kind == "f" else (255, full, full // 2)
    n_opaque = np.count_nonzero(alpha == peak)
    n_partial = np.count_nonzero(alpha) - n_opaque
    return bool(n_partial <= max(n_opaque if peak in levels else 0, alpha.size // 50))


def in_any_channel(mask: np.ndarray) -> np.ndarray:
    """Reduce a (C, ...) mask to (1, ...)."""
    return np.logical_or.reduce(mask, axis=0, keepdims=True)


class WindowedImage:
    """An open file of which any rectangle, or box, can be decoded alone, from any thread."""

    size: tuple[int, ...]  # Height and width, after the depth if it is a volume.
    block: tuple[int, ...]  # The smallest part that is worth decoding: a tile, strip or row.
    pixel_bytes: int  # Decoded, over all channels.

    def read(self, *window: range) -> Raster:
        """Decode the pixels in a range of each axis of ``size``."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.pixel_bytes

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block) * self.pixel_bytes


def rgb_to_grey(rgb: np.ndarray) -> np.ndarray:
    """Return the luma, as one channel of the same type."""
    with np.errstate(invalid="ignore"):  # Opposite infinities give NaN.
        luma = np.einsum("c,c...->...", _LUMA_WEIGHTS, rgb)[None]
    if rgb.dtype.kind != "f":
        luma += 0.5
        np.floor(luma, out=luma)
    return luma.astype(rgb.dtype, copy=False)


def cmyk_to_rgb(inks: np.ndarray, full: int) -> np.ndarray:
    """Convert unsigned inks in ``0..full`` without a colour profile, as Pillow does."""
    light = (full - inks).astype(f"u{2 * inks.itemsize}")
    return ((light[:3] * light[3] + full // 2) // full).astype(inks.dtype)


def stretch_to_bytes(samples: np.ndarray, full: int) -> np.ndarray:
    """Scale samples in ``0..full``, where ``full`` is under 255, to 0..255."""
    levels = np.rint(np.arange(full + 1) * 255 / full).astype(np.uint8)
    return levels[samples]


def unpremultiply(colour: np.ndarray, alpha: np.ndarray, full: int) -> np.ndarray:
    """Divide colours by their opacity, as Pillow does. Opaque is ``full``, or 1 for floats."""
    is_float = colour.dtype.kind == "f"
    straight = np.zeros(colour.shape)
    np.divide(colour * (1.0 if is_float else float(full)), alpha, out=straight, where=alpha > 0)
    return (straight if is_float else straight.clip(max=full)).astype(colour.dtype)


def rescaled(
    stored: np.ndarray, scale: ArrayLike, offset: ArrayLike, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Return ``stored * scale + offset``, with one number for all planes, or one for each.

    It is rounded once, from float64, a plane at a time.
    """
    planes, result = stored.shape[:-2], np.empty(stored.shape, dtype)
    scales, offsets = np.broadcast_to(scale, planes), np.broadcast_to(offset, planes)
    for plane in np.ndindex(planes):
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
    """Undo ``orientation`` on the last two axes."""
    if orientation not in _TURNS:
        return image
    swap, row_step, column_step = _TURNS[orientation]
    if swap:
        image = image.swapaxes(-2, -1)
    # A copy, because torch.from_numpy refuses negative strides.
    return image[..., ::row_step, ::column_step].copy(order="C")

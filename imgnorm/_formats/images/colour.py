"""Conversions of (C, ...) arrays that keep their depth, which Pillow's do not."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# ITU-R BT.601 in 16-bit fixed point, so that 8-bit results equal Pillow's.
_LUMA_WEIGHTS = np.array([19595, 38470, 7471]) / 65536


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

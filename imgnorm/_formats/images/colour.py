"""Colour conversions of (C, H, W) arrays that keep their depth, which Pillow's do not."""

import numpy as np

# ITU-R BT.601 in 16-bit fixed point, so that 8-bit results equal Pillow's.
_LUMA_WEIGHTS = np.array([19595, 38470, 7471]) / 65536


def rgb_to_grey(rgb: np.ndarray) -> np.ndarray:
    """Return the luma, as one channel of the same type."""
    with np.errstate(invalid="ignore"):  # Opposite infinities give NaN.
        luma = np.einsum("c,chw->hw", _LUMA_WEIGHTS, rgb)[None]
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

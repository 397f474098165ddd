"""Pixels, and files that hold them, for the tests of image reading."""

import imagecodecs
import numpy as np
import tifffile
from PIL import Image


def noise(*shape, dtype=np.uint8):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    info = np.iinfo(dtype)
    return rng.integers(info.min, info.max, shape, dtype, endpoint=True)


def chw(pixels):
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def assert_same(image, expected):
    """Compare shapes, types, masks, and the values that are not masked."""
    np.testing.assert_array_equal(np.ma.getmaskarray(image), np.ma.getmaskarray(expected))
    np.testing.assert_array_equal(np.ma.filled(image, 0), np.ma.filled(expected, 0), strict=True)


def nodata_tag(text):
    return [(42113, "s", 0, text, True)]


def _with_pillow(name, **settings):
    return lambda path, rgb: Image.fromarray(rgb).save(path, name, **settings)


def _with_tifffile(**settings):
    return lambda path, rgb: tifffile.imwrite(path, rgb, photometric="rgb", **settings)


def _write_npy(path, rgb):
    with path.open("wb") as file:
        np.save(file, chw(rgb))


# Each writes 8-bit (H, W, 3) pixels to a path of any name.
LOSSLESS_WRITERS = {
    "png": _with_pillow("PNG"),
    "bmp": _with_pillow("BMP"),
    "webp": _with_pillow("WEBP", lossless=True),
    "ppm": _with_pillow("PPM"),
    "tiff": _with_tifffile(),
    "big-endian bigtiff": _with_tifffile(bigtiff=True, byteorder=">"),
    "tiled tiff": _with_tifffile(tile=(16, 16), compression="zlib"),
    "lzw tiff": _with_pillow("TIFF", compression="tiff_lzw"),
    "npy": _write_npy,
}
LOSSY_WRITERS = {
    "jpeg": _with_pillow("JPEG"),
    "progressive jpeg": _with_pillow("JPEG", progressive=True),
    "gif": _with_pillow("GIF"),
    "lossy webp": _with_pillow("WEBP"),
    "jpeg tiff": _with_tifffile(compression="jpeg"),
}
WRITERS = LOSSLESS_WRITERS | LOSSY_WRITERS


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(pixels))
    return path


def write_flat(path, value=0):
    """Write a small grey PNG that can be told from others by its value."""
    return write_png(path, np.full((2, 3), value, np.uint8))

"""The pictures that Pillow decodes: BMP files, GIF files, and PIL images in memory.

A file is opened by its plugin's class. ``Image.open`` would apply Pillow's own limit on pixels,
where the user has set ``max_bytes``.
"""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from imgnorm._io.errors import Damaged
from imgnorm._io.raster import ANIMATED, Admit, Raster, with_alpha_last

if TYPE_CHECKING:
    from PIL.Image import Image

BMP_SIGNATURE = rb"BM.{13}\0\0\0"
GIF_SIGNATURE = rb"GIF8[79]a"

_GREY_MODES = ("1", "L", "LA", "La")


def pil_to_array(image: Image) -> np.ndarray:
    """Return a PIL image as (C, H, W), which may be read-only.

    This follows the default rules of ``read_image``, except that the image is not turned upright.
    """
    if image.mode not in ("RGB", "L"):
        return _to_raster(image).colour
    # The two usual modes need no conversion, and so only one copy.
    width, height = image.size
    n_channels = 3 if image.mode == "RGB" else 1
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    return pixels.reshape(height, width, n_channels).transpose(2, 0, 1)


def decode_bmp(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a BMP file."""
    from PIL.BmpImagePlugin import BmpImageFile

    return _decode_first_frame(BmpImageFile(_StrictReader(file)), admit)


def decode_gif(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode the first frame of a GIF file."""
    from PIL.GifImagePlugin import GifImageFile

    # Check the size now, because Pillow allocates the background as it opens the file.
    width = int.from_bytes(head[6:8], "little")
    height = int.from_bytes(head[8:10], "little")
    admit(3 * height * width)
    return _decode_first_frame(GifImageFile(_StrictReader(file)), admit)


class _StrictReader(io.BufferedReader):
    """Wraps a file so that reading past its end is an error.

    Many training scripts set Pillow's ``LOAD_TRUNCATED_IMAGES``, which would make it fill in the
    rest of a truncated picture.
    """

    def __init__(self, file: Any) -> None:
        file.seek(0)
        super().__init__(file)

    def close(self) -> None:
        """Leave the file open, as it belongs to the caller."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data:
            raise Damaged("the file ends before its image does")
        return data


def _decode_first_frame(image: Image, admit: Admit) -> Raster:
    """Decode an image of which Pillow has read only the header, once its size is admitted."""
    has_palette = image.mode == "P"
    n_channels = 3 if has_palette else len(image.getbands())
    admit(image.height * image.width * n_channels)

    raster = _to_raster(image)
    if getattr(image, "is_animated", False):
        raster = raster._replace(caveat=ANIMATED)
    return raster


def _to_raster(image: Image) -> Raster:
    """Convert a PIL image of any mode to grey or RGB, with alpha if it has any transparency."""
    if image.mode.startswith(("I", "F")):
        # These are deep integers and floats, which converting would clip to 8 bits.
        pixels = np.asarray(image)
        native = pixels.astype(pixels.dtype.newbyteorder("="))
        return Raster(native[None])

    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        mode += "A"
    if image.mode != mode:
        image = image.convert(mode)
    return with_alpha_last(np.array(image))

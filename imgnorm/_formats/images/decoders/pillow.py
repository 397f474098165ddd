"""BMP and GIF files, and images in memory, through Pillow.

Files are opened by their plugin's class and not by ``Image.open``, so that ``max_bytes`` and not
Pillow's global pixel limit decides what is too large.
"""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from imgnorm._formats.images.errors import Damaged
from imgnorm._formats.images.raster import ANIMATED, Admit, Raster, channels_first

if TYPE_CHECKING:
    from PIL.Image import Image

_GREY_MODES = ("1", "L", "LA", "La")


def pil_to_array(image: Image) -> np.ndarray:
    """Return a PIL image as (C, H, W) by the default rules of ``read_image``, but unturned.

    The result may be read-only.
    """
    if image.mode not in ("RGB", "L"):
        return _to_raster(image).colour
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    width, height = image.size
    return pixels.reshape(height, width, 3 if image.mode == "RGB" else 1).transpose(2, 0, 1)


def decode_bmp(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    from PIL.BmpImagePlugin import BmpImageFile

    return _decode(BmpImageFile(_StrictReader(file)), admit)


def decode_gif(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    from PIL.GifImagePlugin import GifImageFile

    # Pillow allocates the first frame's background as it opens the file.
    admit(3 * int.from_bytes(head[6:8], "little") * int.from_bytes(head[8:10], "little"))
    return _decode(GifImageFile(_StrictReader(file)), admit)


class _StrictReader(io.BufferedReader):
    """Fails at the end of the file, where ``LOAD_TRUNCATED_IMAGES`` would let Pillow fill in."""

    def __init__(self, file: Any) -> None:
        file.seek(0)
        super().__init__(file)

    def close(self) -> None:
        """Leave the file open: it is the caller's."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data:
            raise Damaged("the file ends before its image does")
        return data


def _decode(image: Image, admit: Admit) -> Raster:
    admit(image.height * image.width * (3 if image.mode == "P" else len(image.getbands())))
    raster = _to_raster(image)
    return raster._replace(caveat=ANIMATED) if getattr(image, "is_animated", False) else raster


def _to_raster(image: Image) -> Raster:
    if image.mode.startswith(("I", "F")):  # Converting would clip these to 8 bits.
        pixels = np.asarray(image)
        return Raster(pixels.astype(pixels.dtype.newbyteorder("="))[None])

    has_alpha = image.has_transparency_data
    mode = ("L" if image.mode in _GREY_MODES else "RGB") + ("A" if has_alpha else "")
    pixels = channels_first(np.array(image if image.mode == mode else image.convert(mode)))
    return Raster(pixels[:-1], pixels[-1:]) if has_alpha else Raster(pixels)

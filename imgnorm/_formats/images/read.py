"""Reading one image file."""

import os
from typing import Literal

import numpy as np

from imgnorm._core.warnings import warn
from imgnorm._formats.images.decoders import open_image
from imgnorm._formats.images.errors import open_naming_errors
from imgnorm._formats.images.options import ReadOptions
from imgnorm._formats.images.raster import Admit, Raster, WindowedImage


def read_image(
    path: str | os.PathLike[str],
    *,
    mode: Literal["RGB", "L"] | None = None,
    alpha: Literal["drop", "keep", "mask"] = "drop",
    max_bytes: int = 2**32,
) -> np.ndarray:
    """Read an image file, upright and at its own depth.

    JPEG, PNG, TIFF, GeoTIFF, BMP, WebP, GIF, PNM and ``.npy`` files are recognised by their
    content. Palette and CMYK images become RGB, and samples of under 8 bits are scaled to 0..255.
    Colour profiles and gamma are not applied.

    Parameters
    ----------
    path : str or path-like
        The file. A ``.npy`` file must hold an array of shape (H, W) or (C, H, W).
    mode : {"RGB", "L"}, default=None
        Convert a grey or RGB image to three channels, or to one, keeping its depth.
    alpha : {"drop", "keep", "mask"}, default="drop"
        What to do with the transparency of a file that has any: leave it out, append it as the
        last channel, or mask the pixels that are fully transparent.
    max_bytes : int, default=2**32
        Refuse, before decoding it, a file whose pixels would take more memory than this.

    Returns
    -------
    image : ndarray of shape (n_channels, height, width)
        Not always contiguous. A masked array if the file declares a nodata value or a mask, or
        has transparency and ``alpha="mask"``.

    Raises
    ------
    OSError
        If the file is missing, empty, truncated, too large, a TIFF of several pages, or not an
        image. Unless the file could not be opened, the error is a ``ValueError`` too.

    Warns
    -----
    UserWarning
        If the file is animated, as only its first frame is read; or if a TIFF band that is marked
        as alpha but may be data, such as infrared, is dropped.

    See Also
    --------
    ImageFiles : A lazy sequence of the images in a folder.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from imgnorm import read_image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "orange.png")
    ...     Image.new("RGB", (6, 4), (255, 128, 0)).save(path)
    ...     image = read_image(path)
    >>> image.shape
    (3, 4, 6)
    >>> image[:, 0, 0]
    array([255, 128,   0], dtype=uint8)
    """
    options = ReadOptions(mode, alpha, max_bytes)
    path = os.path.expanduser(os.fsdecode(path))  # noqa: PTH111 (Path would respell the name)
    image, caveat = decode_file(path, options, options.check_size)
    if caveat:
        warn(f"{path} {caveat}", UserWarning)
    return image


def decode_file(path: str, options: ReadOptions, admit: Admit) -> tuple[np.ndarray, str | None]:
    """Return the image, and any warning about it, which is for the caller's thread to give."""
    with open_naming_errors(path) as file:
        return decode_whole(open_image(file, admit), options, admit)


def decode_whole(
    image: Raster | WindowedImage, options: ReadOptions, admit: Admit
) -> tuple[np.ndarray, str | None]:
    """Finish what ``open_image`` began."""
    if isinstance(image, WindowedImage):
        admit(max(image.nbytes, image.block_bytes))
        image = image.read(range(image.size[0]), range(image.size[1]))
    return options.render(image), options.caveat(image)

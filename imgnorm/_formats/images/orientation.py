"""The EXIF orientation: finding it, and turning an image upright."""

from contextlib import suppress

import numpy as np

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

"""The EXIF orientation: finding it, and turning an image upright."""

import struct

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


def exif_orientation(exif: bytes) -> int:
    """Return the orientation in an EXIF block, or 1 if there is none that can be read.

    Pillow's parser would take a large share of the time that a small JPEG needs.
    """
    exif = exif.removeprefix(EXIF_PREFIX)
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (n_entries,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * n_entries, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == ORIENTATION_TAG:
                is_short = kind == 3
                return struct.unpack_from(order + ("H" if is_short else "I"), exif, entry + 8)[0]
    except struct.error:
        pass  # Damaged metadata is common, and says nothing about the pixels.
    return 1


def turn_upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """Undo ``orientation`` on a (C, H, W) array."""
    if orientation not in _TURNS:
        return image
    swap, row_step, column_step = _TURNS[orientation]
    if swap:
        image = image.swapaxes(1, 2)
    # A copy, because torch.from_numpy refuses negative strides.
    return image[:, ::row_step, ::column_step].copy(order="C")

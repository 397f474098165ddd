"""Reading and writing a mean image, in NumPy's, MXNet's or Caffe's format.

This module chooses the format, and checks that the array is one image. ``array_files`` holds the
formats themselves.
"""

import os

import numpy as np
from numpy.typing import ArrayLike

from imgnorm._core.shape_rules import wrong_shape
from imgnorm._formats import array_files
from imgnorm._formats.array_files import MXNET_MAGIC, NPY_MAGIC
from imgnorm._formats.atomic import atomic_write, local_path

_ENCODERS = {
    ".npy": array_files.encode_npy,
    ".nd": array_files.encode_mxnet,
    ".bin": array_files.encode_mxnet,
    ".binaryproto": array_files.encode_caffe,
}

# Files that people mistake for a mean image, by their first bytes.
_LOOKALIKES: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "it is a zip archive, as .npz and .pt files are",
    b"version https://git-lfs": "it is a Git LFS pointer, which `git lfs pull` would replace",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "it is a web page",
    (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*"): "it is a picture, which read_image reads",
}


def read_mean_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a mean image from a ``.npy``, MXNet NDArray or Caffe ``.binaryproto`` file.

    The format is told from the contents. Nothing is unpickled.

    Parameters
    ----------
    path : str or path-like
        A file with one array, of shape (C, H, W), (1, C, H, W) or (H, W).

    Returns
    -------
    mean_image : ndarray of shape (C, H, W)
        In the file's own type and channel order. No format records that order: Caffe's
        means are usually BGR, and MXNet's RGB.

    Raises
    ------
    ValueError
        If the file is damaged, or holds anything but one channels-first image of finite numbers.

    See Also
    --------
    write_mean_image : Write such a file.
    MeanImageSubtractor : Subtract a mean image, or learn one.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from imgnorm import read_mean_image
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/mean.npy", np.full((1, 3, 32, 32), 120.5))
    ...     read_mean_image(f"{folder}/mean.npy").shape
    (3, 32, 32)
    """
    content = local_path(path).read_bytes()
    try:
        image = _as_mean_image(_decode(content))
    except ValueError as error:
        raise ValueError(f"Cannot read a mean image from {path}: {error}.") from None
    return np.array(image, dtype=image.dtype.newbyteorder("="), order="C")


def write_mean_image(path: str | os.PathLike[str], array: ArrayLike) -> None:
    """Write a mean image to a ``.npy``, MXNet NDArray or Caffe ``.binaryproto`` file.

    The file is written completely or not at all, and no value is rounded.

    Parameters
    ----------
    path : str or path-like
        Its extension chooses the format: ``.npy``, ``.nd`` or ``.bin`` for MXNet, or
        ``.binaryproto`` for Caffe.
    array : array-like of shape (C, H, W), (1, C, H, W) or (H, W)
        Finite numbers. A ``.npy`` file keeps their type. The other formats get float32
        if that holds every value of the type, and otherwise float64. Pass
        ``array.astype("float32")`` for a reader that takes nothing else.

    See Also
    --------
    read_mean_image : Read such a file.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from imgnorm import read_mean_image, write_mean_image
    >>> mean_image = np.full((3, 32, 32), 120.5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_mean_image(f"{folder}/mean.binaryproto", mean_image)
    ...     np.array_equal(read_mean_image(f"{folder}/mean.binaryproto"), mean_image)
    True
    """
    suffix = local_path(path).suffix.lower()
    try:
        if suffix not in _ENCODERS:
            raise ValueError(f"the extension names the format. Use one of {', '.join(_ENCODERS)}")
        if np.ma.is_masked(array):
            raise ValueError("it has masked values. Replace them with array.filled(value)")
        image = _as_mean_image(np.asarray(array))
        if suffix != ".npy":
            image = _as_exact_floats(image)
    except ValueError as error:
        raise ValueError(f"Cannot write a mean image to {path}: {error}.") from None

    content = _ENCODERS[suffix](image)
    with atomic_write(path) as file:
        file.write(content)


def is_caffe_file(path: str | os.PathLike[str]) -> bool:
    """Tell whether ``read_mean_image`` takes a file for Caffe's, which has no magic number."""
    with local_path(path).open("rb") as file:
        start = file.read(len(MXNET_MAGIC))
    return not start.startswith((NPY_MAGIC, MXNET_MAGIC))


def _decode(content: bytes) -> np.ndarray:
    """Return the array in a file of any of the three formats, which its first bytes tell apart."""
    if not content:
        raise ValueError("the file is empty. Save or download it again")
    for start, description in _LOOKALIKES.items():
        if content.startswith(start):
            raise ValueError(f"{description}. Pass a .npy, MXNet NDArray or .binaryproto file")

    if content.startswith(NPY_MAGIC):
        decode = array_files.decode_npy
        introduction = "it is a .npy file, but"
    elif content.startswith(MXNET_MAGIC):
        decode = array_files.decode_mxnet
        introduction = "it is an MXNet file, but"
    else:
        decode = array_files.decode_caffe
        introduction = "it is no .npy or MXNet file, and as a Caffe BlobProto"
    try:
        return decode(content)
    except ValueError as error:
        raise ValueError(f"{introduction} {error}. If it is the right file, get it again") from None


def _as_mean_image(array: np.ndarray) -> np.ndarray:
    """Return the array as (C, H, W), or refuse it if it is not one image of finite numbers."""
    if array.dtype.kind not in "iuf":
        raise ValueError(f"its values have type {array.dtype}. Convert them to floats")
    is_batch = any(length != 1 for length in array.shape[:-3])
    if array.ndim < 2 or array.size == 0 or is_batch:
        raise ValueError(
            f"its shape is {array.shape}, where one image of shape (C, H, W) is expected. "
            "Average a batch first; for one mean a channel, use FixedNormalizer"
        )

    height, width = array.shape[-2:]
    image = array.reshape(-1, height, width)
    if wrong_shape(image.shape, "CHW", "CHW", "it"):
        raise ValueError(
            f"its shape {image.shape} looks like (H, W, C). Save array.transpose(2, 0, 1). If it "
            "really is (C, H, W), give MeanImageSubtractor the array and not a file"
        )

    is_finite = np.isfinite(image)
    if not is_finite.all():
        first_bad = np.unravel_index(is_finite.argmin(), image.shape)
        index = tuple(int(position) for position in first_bad)
        raise ValueError(
            f"the value at (channel, row, column) {index} is {image[index]}. "
            "Replace the values that are not finite, for example with their channel's mean"
        )
    return image


def _as_exact_floats(image: np.ndarray) -> np.ndarray:
    """Convert an image to the floats that MXNet and Caffe store, or refuse if that would round."""
    float_type = np.float32 if np.can_cast(image.dtype, np.float32) else np.float64
    with np.errstate(all="ignore"):  # An overflow shows in the comparison.
        floats = image.astype(float_type)
        is_exact = np.array_equal(floats.astype(image.dtype), image)
    if not is_exact:
        raise ValueError(f"it cannot hold these {image.dtype} values exactly. Use a .npy file")
    return floats

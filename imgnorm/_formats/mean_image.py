"""Mean images in NumPy's, MXNet's and Caffe's files."""

import os

import numpy as np
from numpy.typing import ArrayLike

from imgnorm._core.mismatch import wrong_shape
from imgnorm._formats import array_codecs as codecs
from imgnorm._formats.atomic import atomic_write, local_path

_ENCODERS = {
    ".npy": codecs.encode_npy,
    ".nd": codecs.encode_mxnet,
    ".bin": codecs.encode_mxnet,
    ".binaryproto": codecs.encode_caffe,
}

# What is mistaken for a mean image, by its first bytes.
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
    try:
        encode = _ENCODERS.get(local_path(path).suffix.lower())
        if encode is None:
            raise ValueError(f"the extension names the format. Use one of {', '.join(_ENCODERS)}")
        if np.ma.is_masked(array):
            raise ValueError("it has masked values. Replace them with array.filled(value)")
        image = _as_mean_image(np.asarray(array))
        content = encode(image if encode is codecs.encode_npy else _as_exact_floats(image))
    except ValueError as error:
        raise ValueError(f"Cannot write a mean image to {path}: {error}.") from None
    with atomic_write(path) as file:
        file.write(content)


def is_caffe_file(path: str | os.PathLike[str]) -> bool:
    """Whether `read_mean_image` would parse the file as a BlobProto, which has no magic number."""
    with local_path(path).open("rb") as file:
        return not file.read(len(codecs.MXNET_MAGIC)).startswith(
            (codecs.NPY_MAGIC, codecs.MXNET_MAGIC)
        )


def _decode(content: bytes) -> np.ndarray:
    if not content:
        raise ValueError("the file is empty. Save or download it again")
    for start, description in _LOOKALIKES.items():
        if content.startswith(start):
            raise ValueError(f"{description}. Pass a .npy, MXNet NDArray or .binaryproto file")
    if content.startswith(codecs.NPY_MAGIC):
        decode, verdict = codecs.decode_npy, "it is a .npy file, but"
    elif content.startswith(codecs.MXNET_MAGIC):
        decode, verdict = codecs.decode_mxnet, "it is an MXNet file, but"
    else:
        decode, verdict = (
            codecs.decode_caffe,
            "it is no .npy or MXNet file, and as a Caffe BlobProto",
        )
    try:
        return decode(content)
    except ValueError as error:
        raise ValueError(f"{verdict} {error}. If it is the right file, get it again") from None


def _as_mean_image(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "iuf":
        raise ValueError(f"its values have type {array.dtype}. Convert them to floats")
    if array.ndim < 2 or array.size == 0 or any(size != 1 for size in array.shape[:-3]):
        raise ValueError(
            f"its shape is {array.shape}, where one image of shape (C, H, W) is expected. "
            "Average a batch first; for one mean a channel, use FixedNormalizer"
        )
    image = array.reshape((1, *array.shape)[-3:])
    if wrong_shape(image.shape, "CHW", "CHW", "it"):
        raise ValueError(
            f"its shape {image.shape} looks like (H, W, C). Save array.transpose(2, 0, 1). If it "
            "is (C, H, W) as it stands, give MeanImageSubtractor the array and not a file"
        )
    if not (finite := np.isfinite(image)).all():
        index = tuple(map(int, np.unravel_index(finite.argmin(), image.shape)))
        raise ValueError(
            f"the value at (channel, row, column) {index} is {image[index]}. "
            "Compute the mean again without the values that are not finite"
        )
    return image


def _as_exact_floats(image: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        floats = image.astype(np.float32 if np.can_cast(image.dtype, np.float32) else np.float64)
        if not np.array_equal(floats.astype(image.dtype), image):
            raise ValueError(f"it cannot hold these {image.dtype} values exactly. Use a .npy file")
    return floats

"""Mean images in NumPy's, MXNet's and Caffe's files. No length in a file is trusted."""

import io
import math
import os
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import ArrayLike

from imgnorm._core.mismatch import wrong_shape
from imgnorm._formats.atomic import atomic_write, local_path

_SUFFIXES = (".npy", ".nd", ".bin", ".binaryproto")
_NPY_MAGIC = b"\x93NUMPY"
_MAX_RANK = 32

# Protobuf's wire types, and the fields of Caffe's BlobProto and of its BlobShape.
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_LEGACY_SHAPE = (1, 2, 3, 4)  # num, channels, height, width
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
_DIM = 1

_MXNET_MAGIC = struct.pack("<Q", 0x112)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _CPU, _MEAN_NAME = 0, 1, b"mean_img"
# In the order of MXNet's type codes.
_MXNET_DTYPES = [np.dtype(code) for code in ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")]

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
    suffix = local_path(path).suffix.lower()
    try:
        if suffix not in _SUFFIXES:
            raise ValueError(f"the extension names the format. Use one of {', '.join(_SUFFIXES)}")
        if np.ma.is_masked(array):
            raise ValueError("it has masked values. Replace them with array.filled(value)")
        image = _as_mean_image(np.asarray(array))
        image = image if suffix == ".npy" else _as_exact_floats(image)
    except ValueError as error:
        raise ValueError(f"Cannot write a mean image to {path}: {error}.") from None
    encode = {".npy": _encode_npy, ".binaryproto": _encode_caffe}.get(suffix, _encode_mxnet)
    with atomic_write(path) as file:
        file.write(encode(image))


def is_caffe_file(path: str | os.PathLike[str]) -> bool:
    """Whether `read_mean_image` would parse the file as a BlobProto, which has no magic number."""
    with local_path(path).open("rb") as file:
        return not file.read(len(_MXNET_MAGIC)).startswith((_NPY_MAGIC, _MXNET_MAGIC))


def _decode(content: bytes) -> np.ndarray:
    if not content:
        raise ValueError("the file is empty. Save or download it again")
    for start, description in _LOOKALIKES.items():
        if content.startswith(start):
            raise ValueError(f"{description}. Pass a .npy, MXNet NDArray or .binaryproto file")
    if content.startswith(_NPY_MAGIC):
        decode, verdict = _decode_npy, "it is a .npy file, but"
    elif content.startswith(_MXNET_MAGIC):
        decode, verdict = _decode_mxnet, "it is an MXNet file, but"
    else:
        decode, verdict = _decode_caffe, "it is no .npy or MXNet file, and as a Caffe BlobProto"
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


class _Reader:
    """Read bytes from the front. Reading past their end is a ValueError."""

    def __init__(self, content: bytes | bytearray) -> None:
        self.rest = memoryview(content)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ValueError(f"it is cut short: {size} bytes are due where {len(self.rest)} remain")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.integer(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("it has an integer of more than 64 bits")

    def array(self, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
        if not shape or min(shape) < 1:  # NumPy would take -1 to mean "the rest".
            raise ValueError(f"it declares the shape {tuple(shape)}, which holds no pixels")
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def expect_end(self) -> None:
        if self.rest:
            raise ValueError(f"{len(self.rest)} bytes follow the end of its contents")


def _decode_caffe(content: bytes) -> np.ndarray:
    """Return the array in a .binaryproto file: one BlobProto in protobuf's wire format."""
    fields = _fields_of(content)
    # As in Caffe, the legacy shape and the doubles win where a file has both kinds.
    sizes = b"".join(fields[axis] for axis in _LEGACY_SHAPE) or _fields_of(fields[_SHAPE])[_DIM]
    reader, shape = _Reader(sizes), list[int]()
    while reader.rest:
        shape.append(reader.varint())
        if len(shape) > _MAX_RANK:
            raise ValueError(f"it declares more than {_MAX_RANK} axes")
    reader = _Reader(fields[_DOUBLE_DATA] or fields[_DATA])
    array = reader.array(np.dtype("<f8" if fields[_DOUBLE_DATA] else "<f4"), shape)
    reader.expect_end()
    return array


def _encode_caffe(array: np.ndarray) -> bytes:
    """Return the BlobProto of a float32 or float64 (C, H, W) array."""
    field = _DATA if array.dtype == np.float32 else _DOUBLE_DATA
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    # The legacy shape is what Caffe's compute_image_mean writes, so every reader knows it.
    shape = b"".join(
        _varint(axis << 3 | _VARINT) + _varint(size)
        for axis, size in zip(_LEGACY_SHAPE, (1, *array.shape), strict=True)
    )
    return shape + _varint(field << 3 | _BYTES) + _varint(len(data)) + data


def _fields_of(message: bytes | bytearray) -> defaultdict[int, bytearray]:
    """Fields come in any order, and the pieces of a repeated one join up, packed or not."""
    reader, fields = _Reader(message), defaultdict[int, bytearray](bytearray)
    while reader.rest:
        field, wire_type = divmod(reader.varint(), 8)
        if field == 0 or wire_type not in (_VARINT, _BYTES, *_FIXED_SIZES):
            raise ValueError(f"it has a field {field} of wire type {wire_type}")
        if wire_type == _VARINT:
            fields[field] += _varint(reader.varint())
        else:
            fields[field] += reader.take(_FIXED_SIZES.get(wire_type) or reader.varint())
    return fields


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _decode_mxnet(content: bytes) -> np.ndarray:
    """Return the only array in an NDArray file: a count, the arrays, a count, their names."""
    reader = _Reader(content)
    reader.take(len(_MXNET_MAGIC) + 8)  # Eight bytes are reserved.
    if (n_arrays := reader.integer(8)) != 1:
        raise ValueError(f"it holds {n_arrays} arrays, and a mean image is exactly one")

    version = reader.integer(4)
    if version in (_V2, _V3) and reader.integer(4) != _DENSE:
        raise ValueError("its array is sparse, and a mean image is dense")
    # The oldest layout has no version: it starts with the rank.
    rank, width = (reader.integer(4), 8) if version in (_V1, _V2, _V3) else (version, 4)
    if rank > _MAX_RANK:
        raise ValueError(f"it declares {rank} axes")
    shape = [reader.integer(width) for _ in range(rank)]
    reader.take(8)  # The device that it was saved from.
    if (type_code := reader.integer(4)) >= len(_MXNET_DTYPES):
        raise ValueError(f"its values have the unsupported type code {type_code}")
    array = reader.array(_MXNET_DTYPES[type_code], shape)

    # The name is of no use, but finding it in its place shows that the shape was right.
    if (n_names := reader.integer(8)) > 1:
        raise ValueError(f"it has {n_names} names for one array")
    if n_names:
        reader.take(reader.integer(8))
    reader.expect_end()
    return array


def _encode_mxnet(array: np.ndarray) -> bytes:
    """Return the file that MXNet 1.x writes for a float32 or float64 mean image."""
    dtype = array.dtype.newbyteorder("<")
    start = struct.pack(f"<QQIii{array.ndim}q", 0, 1, _V2, _DENSE, array.ndim, *array.shape)
    start += struct.pack("<iii", _CPU, 0, _MXNET_DTYPES.index(dtype))
    names = struct.pack("<QQ", 1, len(_MEAN_NAME)) + _MEAN_NAME
    return _MXNET_MAGIC + start + array.astype(dtype, copy=False).tobytes() + names


def _decode_npy(content: bytes) -> np.ndarray:
    """``np.load`` would allocate whatever size the header declares."""
    stream = io.BytesIO(content)
    try:
        is_first = npy_format.read_magic(stream) == (1, 0)  # 3.0 differs from 2.0 only in names.
        read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # The header is Python source, so any error may come of it.
        raise ValueError("its header is damaged") from error
    if dtype.kind not in "iuf":
        raise ValueError(f"it holds values of type {dtype}, not real numbers")
    reader, shape = _Reader(stream.read()), tuple(map(int, shape))
    array = reader.array(dtype, shape[::-1]).T if fortran_order else reader.array(dtype, shape)
    reader.expect_end()
    return array


def _encode_npy(array: np.ndarray) -> bytes:
    """Given a real file, ``np.save`` can miss that the disk is full."""
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()

"""Arrays in NumPy's, MXNet's and Caffe's binary formats. No length in a file is trusted."""

import io
import math
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib import format as npy_format

NPY_MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 14  # NumPy refuses a longer one.
_MAX_RANK = 32

# Protobuf's wire types, and the fields of Caffe's BlobProto and of its BlobShape.
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_LEGACY_SHAPE = (1, 2, 3, 4)  # num, channels, height, width
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
_DIM = 1

MXNET_MAGIC = struct.pack("<Q", 0x112)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _CPU, _MEAN_NAME = 0, 1, b"mean_img"
# In the order of MXNet's type codes.
_MXNET_DTYPES = [np.dtype(code) for code in ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")]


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


def decode_caffe(content: bytes) -> np.ndarray:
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


def encode_caffe(array: np.ndarray) -> bytes:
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


def decode_mxnet(content: bytes) -> np.ndarray:
    """Return the only array in an NDArray file: a count, the arrays, a count, their names."""
    reader = _Reader(content)
    reader.take(len(MXNET_MAGIC) + 8)  # Eight bytes are reserved.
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


def encode_mxnet(array: np.ndarray) -> bytes:
    """Return the file that MXNet 1.x writes for a float32 or float64 mean image."""
    dtype = array.dtype.newbyteorder("<")
    start = struct.pack(f"<QQIii{array.ndim}q", 0, 1, _V2, _DENSE, array.ndim, *array.shape)
    start += struct.pack("<iii", _CPU, 0, _MXNET_DTYPES.index(dtype))
    names = struct.pack("<QQ", 1, len(_MEAN_NAME)) + _MEAN_NAME
    return MXNET_MAGIC + start + array.astype(dtype, copy=False).tobytes() + names


def read_npy_header(start: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return the shape, whether it is in Fortran order, the type, and where the values begin."""
    stream = io.BytesIO(start)
    try:
        is_first = npy_format.read_magic(stream) == (1, 0)  # 3.0 differs from 2.0 only in names.
        read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # The header is Python source, so any error may come of it.
        raise ValueError("its header is damaged") from error
    return tuple(map(int, shape)), fortran_order, dtype, stream.tell()


def decode_npy(content: bytes) -> np.ndarray:
    """Return the array of real numbers in a .npy file."""
    shape, fortran_order, dtype, offset = read_npy_header(content)
    if dtype.kind not in "iuf":
        raise ValueError(f"it holds values of type {dtype}, not real numbers")
    reader = _Reader(content[offset:])
    array = reader.array(dtype, shape[::-1]).T if fortran_order else reader.array(dtype, shape)
    reader.expect_end()
    return array


def encode_npy(array: np.ndarray) -> bytes:
    """Return the .npy file that holds ``array``."""
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()

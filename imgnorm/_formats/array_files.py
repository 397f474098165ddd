"""One array as the bytes of a NumPy, MXNet or Caffe file.

No length in a file is trusted: an array is only ever a view of bytes that are really there. A
``ValueError`` is worded to end a sentence such as "it is an MXNet file, but ...".
"""

import io
import math
import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib import format as npy_format

NPY_MAGIC = b"\x93NUMPY"
MXNET_MAGIC = struct.pack("<Q", 0x112)

# Caffe allows no more axes than this, so a file that declares more is damaged.
_MAX_RANK = 32

# A protobuf field starts with its number and then, in the three lowest bits, its wire type.
_WIRE_TYPE_BITS = 3
_VARINT = 0
_LENGTH_PREFIXED = 2
_SIZES_OF_FIXED_TYPES = {1: 8, 5: 4}

# The numbers of the fields in Caffe's BlobProto.
_LEGACY_SHAPE_FIELDS = (1, 2, 3, 4)  # num, channels, height and width
_FLOATS_FIELD = 5
_SHAPE_FIELD = 7
_DOUBLES_FIELD = 8
_DIM_FIELD = 1  # This one lies inside the shape.

# An array in an MXNet file starts with the number of its version.
_MXNET_V1 = 0xF993FAC8
_MXNET_V2 = 0xF993FAC9
_MXNET_V3 = 0xF993FACA
_MXNET_DENSE = 0
_MXNET_CPU = 1
_MXNET_MEAN_NAME = b"mean_img"
# These are in the order of MXNet's type codes.
_MXNET_DTYPES = [np.dtype(code) for code in ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")]


class _ByteReader:
    """Reads values from the front of some bytes. Reading past their end is a ``ValueError``."""

    def __init__(self, content: bytes | bytearray) -> None:
        self.rest = memoryview(content)

    def read_bytes(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ValueError(f"it is cut short: {size} bytes are due where {len(self.rest)} remain")
        taken = self.rest[:size]
        self.rest = self.rest[size:]
        return taken

    def read_integer(self, size: int) -> int:
        """Read an unsigned, little-endian integer of ``size`` bytes."""
        return int.from_bytes(self.read_bytes(size), "little")

    def read_varint(self) -> int:
        """Read a protobuf integer. Each byte gives seven bits, and a flag for whether more come."""
        value = 0
        for shift in range(0, 64, 7):
            byte = self.read_integer(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("it has an integer of more than 64 bits")

    def read_array(self, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
        # Check the lengths here, because NumPy would take -1 to mean "the rest".
        if not shape or min(shape) < 1:
            raise ValueError(f"it declares the shape {tuple(shape)}, which holds no pixels")
        data = self.read_bytes(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    def expect_end(self) -> None:
        """Refuse bytes that are left over, which show that the declared shape is wrong."""
        if self.rest:
            raise ValueError(f"{len(self.rest)} bytes follow the end of its contents")


def decode_npy(content: bytes) -> np.ndarray:
    """Return the array in a .npy file. ``np.load`` would allocate any size that it declares."""
    stream = io.BytesIO(content)
    try:
        if npy_format.read_magic(stream) == (1, 0):
            shape, is_fortran, dtype = npy_format.read_array_header_1_0(stream)
        else:
            # Version 3.0 differs from 2.0 only in how the names of a record's fields are encoded.
            shape, is_fortran, dtype = npy_format.read_array_header_2_0(stream)
    except Exception as error:  # The header is Python source, so any error may come of it.
        raise ValueError("its header is damaged") from error
    if dtype.kind not in "iuf":
        raise ValueError(f"it holds values of type {dtype}, not real numbers")

    lengths = [int(length) for length in shape]
    reader = _ByteReader(stream.read())
    if is_fortran:
        array = reader.read_array(dtype, lengths[::-1]).T
    else:
        array = reader.read_array(dtype, lengths)
    reader.expect_end()
    return array


def encode_npy(array: np.ndarray) -> bytes:
    """Return a .npy file as bytes. Given a real file, ``np.save`` can miss that a disk is full."""
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def decode_mxnet(content: bytes) -> np.ndarray:
    """Return the only array in an NDArray file, which lists its arrays and then their names."""
    reader = _ByteReader(content)
    reader.read_bytes(len(MXNET_MAGIC))
    reader.read_bytes(8)  # These are reserved.
    n_arrays = reader.read_integer(8)
    if n_arrays != 1:
        raise ValueError(f"it holds {n_arrays} arrays, and a mean image is exactly one")

    shape = _read_mxnet_shape(reader)
    reader.read_bytes(8)  # The device that it was saved from.
    type_code = reader.read_integer(4)
    if type_code >= len(_MXNET_DTYPES):
        raise ValueError(f"its values have the unsupported type code {type_code}")
    array = reader.read_array(_MXNET_DTYPES[type_code], shape)

    # The name is of no use, but finding it in its place shows that the shape was right.
    n_names = reader.read_integer(8)
    if n_names > 1:
        raise ValueError(f"it has {n_names} names for one array")
    if n_names == 1:
        name_length = reader.read_integer(8)
        reader.read_bytes(name_length)
    reader.expect_end()
    return array


def _read_mxnet_shape(reader: _ByteReader) -> list[int]:
    """Read the start of an MXNet array, in any version of the format, and return its shape."""
    version = reader.read_integer(4)
    if version in (_MXNET_V2, _MXNET_V3):
        storage_type = reader.read_integer(4)
        if storage_type != _MXNET_DENSE:
            raise ValueError("its array is sparse, and a mean image is dense")

    if version in (_MXNET_V1, _MXNET_V2, _MXNET_V3):
        rank = reader.read_integer(4)
        length_bytes = 8
    else:
        rank = version  # The oldest layout has no version, and starts with the rank.
        length_bytes = 4
    if rank > _MAX_RANK:
        raise ValueError(f"it declares {rank} axes")
    return [reader.read_integer(length_bytes) for _ in range(rank)]


def encode_mxnet(array: np.ndarray) -> bytes:
    """Return the file that MXNet 1.x writes for a float32 or float64 mean image."""
    dtype = array.dtype.newbyteorder("<")
    parts = [
        MXNET_MAGIC,
        struct.pack("<Q", 0),  # Reserved
        struct.pack("<Q", 1),  # The number of arrays
        struct.pack("<Ii", _MXNET_V2, _MXNET_DENSE),
        struct.pack(f"<i{array.ndim}q", array.ndim, *array.shape),
        struct.pack("<ii", _MXNET_CPU, 0),  # The device's type and number
        struct.pack("<i", _MXNET_DTYPES.index(dtype)),
        array.astype(dtype, copy=False).tobytes(),
        struct.pack("<Q", 1),  # The number of names
        struct.pack("<Q", len(_MXNET_MEAN_NAME)),
        _MXNET_MEAN_NAME,
    ]
    return b"".join(parts)


def decode_caffe(content: bytes) -> np.ndarray:
    """Return the array in a .binaryproto file, which is one BlobProto in protobuf's wire format."""
    fields = _read_protobuf_fields(content)
    shape = _read_caffe_shape(fields)
    # As in Caffe, the doubles win where a file has both kinds of number.
    if fields[_DOUBLES_FIELD]:
        reader = _ByteReader(fields[_DOUBLES_FIELD])
        array = reader.read_array(np.dtype("<f8"), shape)
    else:
        reader = _ByteReader(fields[_FLOATS_FIELD])
        array = reader.read_array(np.dtype("<f4"), shape)
    reader.expect_end()
    return array


def _read_caffe_shape(fields: defaultdict[int, bytearray]) -> list[int]:
    """Return the shape in a BlobProto's fields. As in Caffe, the four legacy fields win."""
    varints = b"".join(fields[field] for field in _LEGACY_SHAPE_FIELDS)
    if not varints:
        varints = bytes(_read_protobuf_fields(fields[_SHAPE_FIELD])[_DIM_FIELD])

    reader = _ByteReader(varints)
    shape = []
    while reader.rest:
        shape.append(reader.read_varint())
        if len(shape) > _MAX_RANK:
            raise ValueError(f"it declares more than {_MAX_RANK} axes")
    return shape


def _read_protobuf_fields(message: bytes | bytearray) -> defaultdict[int, bytearray]:
    """Return the encoded values in a protobuf message, by the number of their field.

    A repeated field may come as one packed run, or as many single values. Joining all its bytes
    gives the packed run in both cases.
    """
    fields: defaultdict[int, bytearray] = defaultdict(bytearray)
    reader = _ByteReader(message)
    while reader.rest:
        field, wire_type = divmod(reader.read_varint(), 1 << _WIRE_TYPE_BITS)
        if field == 0 or wire_type not in (_VARINT, _LENGTH_PREFIXED, *_SIZES_OF_FIXED_TYPES):
            raise ValueError(f"it has a field {field} of wire type {wire_type}")
        if wire_type == _VARINT:
            fields[field] += _encode_varint(reader.read_varint())
        elif wire_type == _LENGTH_PREFIXED:
            length = reader.read_varint()
            fields[field] += reader.read_bytes(length)
        else:
            fields[field] += reader.read_bytes(_SIZES_OF_FIXED_TYPES[wire_type])
    return fields


def encode_caffe(array: np.ndarray) -> bytes:
    """Return the BlobProto of a float32 or float64 array of shape (C, H, W)."""
    parts = []
    # The legacy shape is what Caffe's compute_image_mean writes, so every reader knows it.
    for field, length in zip(_LEGACY_SHAPE_FIELDS, (1, *array.shape), strict=True):
        parts.append(_encode_field_start(field, _VARINT))
        parts.append(_encode_varint(length))

    field = _FLOATS_FIELD if array.dtype == np.float32 else _DOUBLES_FIELD
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    parts.append(_encode_field_start(field, _LENGTH_PREFIXED))
    parts.append(_encode_varint(len(data)))
    parts.append(data)
    return b"".join(parts)


def _encode_field_start(field: int, wire_type: int) -> bytes:
    """Return the bytes with which protobuf announces a field's number and its wire type."""
    return _encode_varint(field << _WIRE_TYPE_BITS | wire_type)


def _encode_varint(value: int) -> bytes:
    """Return a protobuf integer: seven bits to a byte, with the top bit set if more follow."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append((value & 0x7F) | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)

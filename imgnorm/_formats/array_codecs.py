"""Arrays in NumPy's, MXNet's and Caffe's binary formats. No length in a file is trusted."""

import io
import math
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.lib import format as npy_format

MAX_RANK = 32

# Protobuf's wire types.
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# The fields of BlobProto, and the one field of its BlobShape.
_LEGACY_SHAPE = (1, 2, 3, 4)  # num, channels, height, width
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
_DIM = 1

_CAFFE_DTYPES: dict[int, np.dtype] = {_DATA: np.dtype("<f4"), _DOUBLE_DATA: np.dtype("<f8")}
_BLOB_WIRE_TYPES = {
    **dict.fromkeys(_LEGACY_SHAPE, (_VARINT,)),
    _DATA: (_BYTES, _FIXED32),
    _SHAPE: (_BYTES,),
    _DOUBLE_DATA: (_BYTES, _FIXED64),
}
_SHAPE_WIRE_TYPES = {_DIM: (_BYTES, _VARINT)}

MXNET_MAGIC = struct.pack("<Q", 0x112)

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE = 0
_CPU = 1
_MEAN_NAME = b"mean_img"
# In the order of MXNet's type codes.
_MXNET_DTYPES = [np.dtype(code) for code in ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")]

NPY_MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 14  # NumPy refuses a longer one.


class ByteReader:
    """Read a buffer from the front, without copying. Reading past its end is a ValueError."""

    def __init__(self, content: bytes | bytearray | memoryview) -> None:
        self._content = memoryview(content)
        self._position = 0

    @property
    def remaining(self) -> int:
        return len(self._content) - self._position

    def take(self, size: int) -> memoryview:
        if size > self.remaining:
            raise ValueError(f"it is cut short: {size} bytes are due where {self.remaining} remain")
        self._position += size
        return self._content[self._position - size : self._position]

    def integer(self, code: str) -> int:
        """Read one little-endian integer, of the type that `struct` calls ``code``."""
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def array(self, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
        """View the next bytes as an array in C order."""
        check_shape(shape)
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def expect_end(self) -> None:
        if self.remaining:
            raise ValueError(f"{self.remaining} bytes follow the end of its contents")


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a declared shape that no image has. NumPy would take -1 to mean "the rest"."""
    if len(shape) > MAX_RANK:
        raise ValueError(f"it declares {len(shape)} axes")
    if not shape or min(shape) < 1:
        raise ValueError(f"it declares the shape {tuple(shape)}, which holds no pixels")


def decode_caffe(content: bytes) -> np.ndarray:
    """Return the array in a .binaryproto file: one BlobProto in protobuf's wire format."""
    legacy_shape = {}
    # Fields come in any order, and the pieces of a repeated one join up, packed or not.
    joined = {field: bytearray() for field in (_DATA, _SHAPE, _DOUBLE_DATA)}
    for field, payload in _read_fields(content, _BLOB_WIRE_TYPES):
        if field in _LEGACY_SHAPE:
            legacy_shape[field] = _read_varint(ByteReader(payload))
        else:
            joined[field] += payload

    # As in Caffe, the legacy shape and the doubles win where a file has both kinds.
    if legacy_shape:
        shape = [legacy_shape.get(field, 0) for field in _LEGACY_SHAPE]
    else:
        shape = _read_caffe_shape(joined[_SHAPE])
    check_shape(shape)
    field = _DOUBLE_DATA if joined[_DOUBLE_DATA] else _DATA
    data, dtype = joined[field], _CAFFE_DTYPES[field]
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(
            f"it declares the shape {tuple(shape)} but holds {len(data)} bytes of {dtype.name}"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def encode_caffe(array: np.ndarray) -> bytes:
    """Return the BlobProto of a float32 or float64 (C, H, W) array."""
    field = _DATA if array.dtype == np.float32 else _DOUBLE_DATA
    data = array.astype(_CAFFE_DTYPES[field], copy=False).tobytes()
    # The legacy shape is what Caffe's compute_image_mean writes, so every reader knows it.
    shape = b"".join(
        _varint(axis << 3 | _VARINT) + _varint(size)
        for axis, size in zip(_LEGACY_SHAPE, (1, *array.shape), strict=True)
    )
    return shape + _varint(field << 3 | _BYTES) + _varint(len(data)) + data


def _read_caffe_shape(message: bytearray) -> list[int]:
    shape = []
    for _, payload in _read_fields(message, _SHAPE_WIRE_TYPES):
        reader = ByteReader(payload)
        while reader.remaining:
            shape.append(_read_varint(reader))
            if len(shape) > MAX_RANK:
                raise ValueError(f"it declares more than {MAX_RANK} axes")
    return shape


def _read_fields(
    message: bytes | bytearray, wire_types: Mapping[int, tuple[int, ...]]
) -> Iterator[tuple[int, bytes | memoryview]]:
    """Yield the number and the bytes of each field in ``wire_types``, and skip the others."""
    reader = ByteReader(message)
    while reader.remaining:
        field, wire_type = divmod(_read_varint(reader), 8)
        allowed = wire_types.get(field, (_VARINT, _FIXED64, _BYTES, _FIXED32))
        if field == 0 or wire_type not in allowed:
            raise ValueError(f"it has a field {field} of wire type {wire_type}")
        payload: bytes | memoryview
        if wire_type == _VARINT:
            payload = _varint(_read_varint(reader))
        elif wire_type == _BYTES:
            payload = reader.take(_read_varint(reader))
        else:
            payload = reader.take(4 if wire_type == _FIXED32 else 8)
        if field in wire_types:
            yield field, payload


def _read_varint(reader: ByteReader) -> int:
    value = 0
    for shift in range(0, 64, 7):
        byte = reader.take(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("it has an integer of more than 64 bits")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def decode_mxnet(content: bytes) -> np.ndarray:
    """Return the only array in an NDArray file: a count, the arrays, a count, their names."""
    reader = ByteReader(content)
    reader.take(len(MXNET_MAGIC) + 8)  # Eight bytes are reserved.
    n_arrays = reader.integer("Q")
    if n_arrays != 1:
        raise ValueError(f"it holds {n_arrays} arrays, and a mean image is exactly one")

    shape = _read_mxnet_shape(reader)
    reader.take(8)  # The device that it was saved from.
    type_code = reader.integer("I")
    if type_code >= len(_MXNET_DTYPES):
        raise ValueError(f"its values have the unsupported type code {type_code}")
    array = reader.array(_MXNET_DTYPES[type_code], shape)

    # The name is of no use, but finding it in its place shows that the shape was right.
    n_names = reader.integer("Q")
    if n_names > 1:
        raise ValueError(f"it has {n_names} names for one array")
    if n_names:
        reader.take(reader.integer("Q"))
    reader.expect_end()
    return array


def encode_mxnet(array: np.ndarray) -> bytes:
    """Return the file that MXNet 1.x writes for a float32 or float64 mean image."""
    dtype = array.dtype.newbyteorder("<")
    return b"".join(
        [
            MXNET_MAGIC,
            struct.pack("<QQ", 0, 1),
            struct.pack(f"<Iii{array.ndim}q", _V2, _DENSE, array.ndim, *array.shape),
            struct.pack("<iii", _CPU, 0, _MXNET_DTYPES.index(dtype)),
            array.astype(dtype, copy=False).tobytes(),
            struct.pack("<QQ", 1, len(_MEAN_NAME)),
            _MEAN_NAME,
        ]
    )


def _read_mxnet_shape(reader: ByteReader) -> list[int]:
    version = reader.integer("I")
    if version in (_V2, _V3) and reader.integer("i") != _DENSE:
        raise ValueError("its array is sparse, and a mean image is dense")
    if version in (_V1, _V2, _V3):
        rank, size_code = reader.integer("i"), "q"
    else:
        rank, size_code = version, "I"  # The oldest layout has no version: it starts with the rank.
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"it declares {rank} axes")
    return [reader.integer(size_code) for _ in range(rank)]


def read_npy_header(start: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return the shape, whether it is in Fortran order, the type, and where the values begin."""
    stream = io.BytesIO(start)
    try:
        read = {
            (1, 0): npy_format.read_array_header_1_0,
            (2, 0): npy_format.read_array_header_2_0,
            (3, 0): npy_format.read_array_header_2_0,  # Differs only in the names of fields.
        }[npy_format.read_magic(stream)]
        shape, fortran_order, dtype = read(stream)
    except Exception as error:
        # The header is Python source, and a damaged one raises whatever the tokenizer does.
        raise ValueError("its header is damaged") from error
    return tuple(map(int, shape)), fortran_order, dtype, stream.tell()


def decode_npy(content: bytes) -> np.ndarray:
    """Return the array of real numbers in a .npy file."""
    shape, fortran_order, dtype, offset = read_npy_header(content)
    if dtype.kind not in "iuf":
        raise ValueError(f"it holds values of type {dtype}, not real numbers")

    reader = ByteReader(memoryview(content)[offset:])
    array = reader.array(dtype, shape[::-1]).T if fortran_order else reader.array(dtype, shape)
    reader.expect_end()
    return array


def encode_npy(array: np.ndarray) -> bytes:
    """Return the .npy file that holds ``array``."""
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()

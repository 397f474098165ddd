"""Caffe's .binaryproto files: one BlobProto message in protobuf's wire format."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from imgnorm._formats.byte_reader import MAX_RANK, ByteReader, check_shape

# Protobuf's wire types.
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# The fields of BlobProto, and the one field of its BlobShape.
_LEGACY_SHAPE = (1, 2, 3, 4)  # num, channels, height, width
_DATA, _SHAPE, _DOUBLE_DATA = 5, 7, 8
_DIM = 1

_DTYPES: dict[int, np.dtype] = {_DATA: np.dtype("<f4"), _DOUBLE_DATA: np.dtype("<f8")}
_BLOB_WIRE_TYPES = {
    **dict.fromkeys(_LEGACY_SHAPE, (_VARINT,)),
    _DATA: (_BYTES, _FIXED32),
    _SHAPE: (_BYTES,),
    _DOUBLE_DATA: (_BYTES, _FIXED64),
}
_SHAPE_WIRE_TYPES = {_DIM: (_BYTES, _VARINT)}


def decode(content: bytes) -> np.ndarray:
    """Return the array in a BlobProto."""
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
        shape = _read_shape(joined[_SHAPE])
    check_shape(shape)
    field = _DOUBLE_DATA if joined[_DOUBLE_DATA] else _DATA
    data, dtype = joined[field], _DTYPES[field]
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(
            f"it declares the shape {tuple(shape)} but holds {len(data)} bytes of {dtype.name}"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def encode(array: np.ndarray) -> bytes:
    """Return the BlobProto of a float32 or float64 (C, H, W) array."""
    field = _DATA if array.dtype == np.float32 else _DOUBLE_DATA
    data = array.astype(_DTYPES[field], copy=False).tobytes()
    # The legacy shape is what Caffe's compute_image_mean writes, so every reader knows it.
    shape = b"".join(
        _varint(axis << 3 | _VARINT) + _varint(size)
        for axis, size in zip(_LEGACY_SHAPE, (1, *array.shape), strict=True)
    )
    return shape + _varint(field << 3 | _BYTES) + _varint(len(data)) + data


def _read_shape(message: bytearray) -> list[int]:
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

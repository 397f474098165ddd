"""MXNet's NDArray files: a count, the arrays, a count, their names. All little-endian."""

import struct

import numpy as np

from imgnorm._formats.byte_reader import MAX_RANK, ByteReader

MAGIC = struct.pack("<Q", 0x112)

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE = 0
_CPU = 1
_MEAN_NAME = b"mean_img"
# In the order of MXNet's type codes.
_DTYPES = [np.dtype(code) for code in ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")]


def decode(content: bytes) -> np.ndarray:
    """Return the only array in an NDArray file, whatever its name."""
    reader = ByteReader(content)
    reader.take(len(MAGIC) + 8)  # Eight bytes are reserved.
    n_arrays = reader.integer("Q")
    if n_arrays != 1:
        raise ValueError(f"it holds {n_arrays} arrays, and a mean image is exactly one")

    shape = _read_shape(reader)
    reader.take(8)  # The device that it was saved from.
    type_code = reader.integer("I")
    if type_code >= len(_DTYPES):
        raise ValueError(f"its values have the unsupported type code {type_code}")
    array = reader.array(_DTYPES[type_code], shape)

    # The name is of no use, but finding it in its place shows that the shape was right.
    n_names = reader.integer("Q")
    if n_names > 1:
        raise ValueError(f"it has {n_names} names for one array")
    if n_names:
        reader.take(reader.integer("Q"))
    reader.expect_end()
    return array


def encode(array: np.ndarray) -> bytes:
    """Return the file that MXNet 1.x writes for a float32 or float64 mean image."""
    dtype = array.dtype.newbyteorder("<")
    return b"".join(
        [
            MAGIC,
            struct.pack("<QQ", 0, 1),
            struct.pack(f"<Iii{array.ndim}q", _V2, _DENSE, array.ndim, *array.shape),
            struct.pack("<iii", _CPU, 0, _DTYPES.index(dtype)),
            array.astype(dtype, copy=False).tobytes(),
            struct.pack("<QQ", 1, len(_MEAN_NAME)),
            _MEAN_NAME,
        ]
    )


def _read_shape(reader: ByteReader) -> list[int]:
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

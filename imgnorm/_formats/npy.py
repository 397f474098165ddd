"""NumPy's .npy files. Unlike `np.load`, this never allocates on the header's word alone."""

import io

import numpy as np
from numpy.lib import format as npy_format

from imgnorm._formats.byte_reader import ByteReader

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 14  # NumPy refuses a longer one.


def read_header(start: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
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


def decode(content: bytes) -> np.ndarray:
    """Return the array of real numbers in a .npy file."""
    shape, fortran_order, dtype, offset = read_header(content)
    if dtype.kind not in "iuf":
        raise ValueError(f"it holds values of type {dtype}, not real numbers")

    reader = ByteReader(memoryview(content)[offset:])
    array = reader.array(dtype, shape[::-1]).T if fortran_order else reader.array(dtype, shape)
    reader.expect_end()
    return array


def encode(array: np.ndarray) -> bytes:
    """Return the .npy file that holds ``array``."""
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()

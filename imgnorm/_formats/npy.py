"""NumPy's .npy files. Unlike `np.load`, this never allocates on the header's word alone."""

import io

import numpy as np
from numpy.lib import format as npy_format

from imgnorm._formats.byte_reader import ByteReader

MAGIC = b"\x93NUMPY"


def decode(content: bytes) -> np.ndarray:
    """Return the array of real numbers in a .npy file."""
    stream = io.BytesIO(content)
    try:
        shape, fortran_order, dtype = _read_header(stream)
    except Exception as error:
        # The header is Python source, and a damaged one raises whatever the tokenizer does.
        raise ValueError("its header is damaged") from error
    if dtype.kind not in "iuf":
        raise ValueError(f"it holds values of type {dtype}, not real numbers")

    reader = ByteReader(memoryview(content)[stream.tell() :])
    array = reader.array(dtype, shape[::-1]).T if fortran_order else reader.array(dtype, shape)
    reader.expect_end()
    return array


def encode(array: np.ndarray) -> bytes:
    """Return the .npy file that holds ``array``."""
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def _read_header(stream: io.BytesIO) -> tuple[list[int], bool, np.dtype]:
    read_header = {
        (1, 0): npy_format.read_array_header_1_0,
        (2, 0): npy_format.read_array_header_2_0,
        (3, 0): npy_format.read_array_header_2_0,  # Differs only in how field names are spelled.
    }[npy_format.read_magic(stream)]
    shape, fortran_order, dtype = read_header(stream)
    return [int(size) for size in shape], fortran_order, dtype

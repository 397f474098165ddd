"""Long arrays of numbers as short text, for JSON."""

import base64
import zlib
from typing import Any

import numpy as np

_TYPES = ("<u1", "<u2", "<u4", "<f8")


def pack(values: np.ndarray) -> dict[str, str]:
    """In the narrowest type that holds them exactly, deflated, in base 64."""
    with np.errstate(invalid="ignore"):
        dtype = next(each for each in _TYPES if (values.astype(each) == values).all())
    # The first bytes of all the numbers, then the second: high bytes are mostly alike.
    planes = values.astype(dtype).view(np.uint8).reshape(len(values), -1).T
    return {"type": dtype, "packed": base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()}


def unpack(fields: dict[str, Any], max_length: int) -> np.ndarray:
    try:
        if set(fields) != {"type", "packed"} or fields["type"] not in _TYPES:
            raise ValueError("it needs a type and its packed text")
        dtype, inflater = np.dtype(fields["type"]), zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(fields["packed"]), max_length * 8 + 1)
        if not inflater.eof:
            raise ValueError("it is cut short, or too long")
        planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1)
    except (ValueError, TypeError, zlib.error) as error:
        raise ValueError(f"a packed table is damaged: {error}. Restore it, or fit again.") from None
    return np.ascontiguousarray(planes.T).view(dtype).ravel().astype(np.float64)

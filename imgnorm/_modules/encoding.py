"""A module's settings as a tensor, so that its checkpoint holds nothing but tensors.

The values are the bytes of a checksum, then the bytes of the description as JSON, and then two
numbers. Loading rounds the bytes, so they survive being averaged or cast. The two numbers are full
brightness and the top of the expected range, which is negative if it is only likely. They follow
the fitted data and may differ between checkpoints that are averaged, so no checksum covers them.
"""

import json
import math
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from imgnorm._core import migrations, parameters
from imgnorm._core.ranges import Expected
from imgnorm._core.serialization import FORMAT_VERSION, Plain, check_format_version, read_scale
from imgnorm._modules.settings import Settings, describe, read_description

_CHECKSUM_BYTES = 4
_N_NUMBERS = 2
# The length is padded to a multiple of this. So tools that pair the tensors of two models, or that
# load in place, find one shape although a parameter such as the layout differs.
_BLOCK = 1024


def encode(settings: Settings, dtype: torch.dtype) -> torch.Tensor:
    """Return the settings as a flat tensor on the CPU."""
    description = describe(settings)
    expected = settings.expected
    description["internal"]["expected"] = {"has_max_value": expected.has_max_value}
    text = json.dumps({"version": FORMAT_VERSION, **description}, sort_keys=True).encode()

    overhead = _CHECKSUM_BYTES + _N_NUMBERS
    length = _BLOCK * math.ceil((len(text) + overhead) / _BLOCK)
    text = text.ljust(length - overhead)
    checksum = zlib.crc32(text).to_bytes(_CHECKSUM_BYTES, "big")

    full_scale = expected.full_scale or 0.0
    if not expected.is_certain:
        full_scale = -full_scale
    numbers = np.array([expected.full_brightness or 0.0, full_scale], np.float64)
    values = np.concatenate([np.frombuffer(checksum + text, np.uint8), numbers])
    return torch.from_numpy(values).to(dtype)


def decode(tensor: torch.Tensor, arrays: Mapping[str, torch.Tensor]) -> Settings:
    """Undo ``encode``, for any version. The oldest need the checkpoint's ``arrays`` too."""
    values = parameters.check_numbers("settings", tensor).ravel()
    try:
        description = json.loads(_verified_text(values))
        version = description.pop("version")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(error) from None
    check_format_version(version, "This state_dict")

    try:
        description = _completed(description, version, values, arrays)
        return read_description(description)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _damaged(error) from None


def _verified_text(values: np.ndarray) -> bytes:
    """Return the JSON among a tensor's values, if its checksum is right."""
    # The version is inside the JSON, so try where the JSON ends now, and where it used to end.
    for n_numbers in (_N_NUMBERS, migrations.N_NUMBERS_AFTER_SETTINGS):
        with np.errstate(invalid="ignore"):  # A NaN fails the checksum, which says more.
            data = np.rint(values[:-n_numbers]).astype(np.uint8).tobytes()
        checksum = int.from_bytes(data[:_CHECKSUM_BYTES], "big")
        text = data[_CHECKSUM_BYTES:]
        if text and zlib.crc32(text) == checksum:
            return text
    raise ValueError("their checksum is wrong")


def _completed(
    description: Plain, version: int, values: np.ndarray, arrays: Mapping[str, torch.Tensor]
) -> Plain:
    """Upgrade a checkpoint's description to the present format, and add the expected range.

    The range is the last two ``values``: full brightness, and the top of the range. A negative top
    means that the range is only likely, and 0 that it is unknown.
    """
    full_brightness, full_scale = values[-_N_NUMBERS:].tolist()
    if version < FORMAT_VERSION:
        return migrations.upgrade_checkpoint(description, version, full_scale, arrays)

    model_max_value = description["params"]["model_max_value"]
    top = read_scale(abs(full_scale), model_max_value)
    expected = Expected(
        full_scale=top,
        is_certain=top is not None and full_scale > 0,
        full_brightness=read_scale(full_brightness, model_max_value),
        **description["internal"]["expected"],
    )
    description["internal"]["expected"] = expected._asdict()
    return description


def _damaged(cause: Exception) -> ValueError:
    """Make the error for settings that cannot be read."""
    return ValueError(
        f"The normaliser's settings in this state_dict are damaged ({str(cause).rstrip('.')}). "
        "Save it again. If checkpoints were averaged, their normalisers must be the same. "
        "If the checkpoint has no normaliser, add the module after loading."
    )

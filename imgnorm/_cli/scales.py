"""How a normaliser's numbers relate to the files' own units, and to 0..1."""

from typing import Any, NamedTuple

from imgnorm._core.dtypes import INTEGER_RANGES, full_brightness

_FULL_BRIGHTNESS = {"uint8": 255, "uint16": 65535}


class Scales(NamedTuple):
    """What the learned values are multiplied by to be in each of the units, where those exist."""

    to_files: float | None
    to_unit_range: float | None


def scales_of(normalizer: Any, pixel_type: str | None) -> Scales:
    """``pixel_type`` is that of the data, or None where it is mixed or unknown."""
    max_value = getattr(normalizer, "max_value", None)
    if max_value is None:
        full = _FULL_BRIGHTNESS.get(pixel_type or "")
        return Scales(1, full and 1 / full)
    if max_value != "auto":
        return Scales(max_value, 1)
    if pixel_type is None:
        return Scales(None, 1)
    if pixel_type not in INTEGER_RANGES:  # "auto" leaves floats as they are, whatever their range.
        return Scales(1, None)
    return Scales(full_brightness(pixel_type), 1)


def evident_pixel_type(normalizer: Any) -> str | None:
    """The type that was fitted, where its depth and its range leave no real doubt."""
    depths = list(normalizer._statistics.depths)
    if (normalizer.data_min_ < 0).any():
        return None
    if depths == ["8-bit"]:
        return "uint8"
    # "auto" refuses int16.
    unsigned = getattr(normalizer, "max_value", None) == "auto"
    if depths == ["16-bit"] and (unsigned or (normalizer.data_max_ > 32767).any()):
        return "uint16"
    return None

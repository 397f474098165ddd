"""Statistics as text for people, in the files' own units and in 0..1."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.arrays import INTEGER_RANGES, full_brightness
from imgnorm._core.formula import Formula

_FULL_BRIGHTNESS = {"uint8": 255, "uint16": 65535}

_DIGITS = 6
_CODE_HEADING = "# torchvision"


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


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def statistics(
    normalizer: Any, scales: Scales, errors: dict[str, np.ndarray] | None = None
) -> list[str | None]:
    """The paragraphs about a fitted ``ZNormalizer`` or ``MinMaxNormalizer``.

    ``errors`` are the standard errors of its ``"mean"`` and its ``"std"``.
    """
    notes = "\n".join(_notes(normalizer, scales))
    return [
        table(_columns(normalizer, scales, errors or {})),
        notes,
        _fitted_line(normalizer, scales),
    ]


def table(columns: dict[str, list[str]]) -> str:
    """With a row for each channel."""
    n_channels = len(next(iter(columns.values())))
    columns = {"channel": [str(number) for number in range(n_channels)], **columns}
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    rows = [tuple(columns), *zip(*columns.values(), strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def numbers(values: np.ndarray, spreads: np.ndarray | None = None) -> list[str]:
    """With more digits where a value is large beside its spread, which rounding would swamp."""
    texts = []
    for value, spread in zip(values, values if spreads is None else spreads, strict=True):
        extra = int(math.log10(abs(value) / spread)) if abs(value) > spread > 0 else 0
        if not math.isfinite(value):
            texts.append("-")
        elif abs(value) < 1e15 and value == round(value):
            texts.append(str(round(value)))
        else:
            texts.append(f"{value:.{min(_DIGITS + extra, 17)}g}")
    return texts


def torchvision_line(formula: Formula, factor: float, pixels: str) -> str | None:
    """Nothing, unless ``Normalize`` can do the whole job. ``factor`` gives its input's units."""
    if formula.needs_whole_images or formula.clip is not None:
        return None
    mean, std = np.broadcast_arrays(np.atleast_1d(formula.mean), formula.std)
    mean, std = mean * factor, std * factor
    order = formula.units.model_order
    return (
        f"{_CODE_HEADING}, for {pixels}{f', in {order} order' if order else ''}\n"
        f"transforms.Normalize(mean=[{', '.join(numbers(mean, std))}], "
        f"std=[{', '.join(numbers(std))}])"
    )


def is_code(paragraph: str | None) -> bool:
    return paragraph is not None and paragraph.startswith(_CODE_HEADING)


def _columns(
    normalizer: Any, scales: Scales, errors: dict[str, np.ndarray]
) -> dict[str, list[str]]:
    units = {"": scales.to_files, " 0..1": scales.to_unit_range}
    factors = {suffix: factor for suffix, factor in units.items() if factor is not None}
    span = normalizer.data_max_ - normalizer.data_min_
    columns = {}
    if hasattr(normalizer, "mean_"):
        for suffix, factor in factors.items():
            columns[f"mean{suffix}"] = numbers(normalizer.mean_ * factor, normalizer.std_ * factor)
            columns[f"std{suffix}"] = numbers(normalizer.std_ * factor)
            for title, error in errors.items():
                columns[f"{title} error{suffix}"] = [
                    "-" if math.isnan(value) else f"{value:.3g}" for value in error * factor
                ]
    suffix, factor = next(iter(factors.items()))
    for title in ("low", "high", "min", "max"):
        values = getattr(normalizer, f"{title}_", getattr(normalizer, f"data_{title}_", None))
        if values is not None:
            columns[title + suffix] = numbers(values * factor, span * factor)
    return columns | {"valid pixels": [f"{count:,}" for count in normalizer.n_pixels_seen_]}


def _notes(normalizer: Any, scales: Scales) -> Iterator[str]:
    if not hasattr(normalizer, "mean_"):
        return
    if scales.to_unit_range is None:
        yield "No 0..1 figures: full brightness is not known. Give it to fit as --max-value N."
    else:
        low = np.nanmin(normalizer.data_min_) * scales.to_unit_range
        high = np.nanmax(normalizer.data_max_) * scales.to_unit_range
        if low < 0 or high > 1 + 1e-9:
            yield f"The values called 0..1 really run from {low:g} to {high:g}."
    if constant := np.flatnonzero(normalizer.data_min_ == normalizer.data_max_).tolist():
        yield f"Channel(s) {constant} are constant, so a stand-in for their std of 0 is used."


def _fitted_line(normalizer: Any, scales: Scales) -> str | None:
    if not normalizer.n_pixels_seen_.all():
        return None
    formula = normalizer._plan().formula
    if scales.to_unit_range is None:
        return torchvision_line(formula, 1, "pixels in their own units, not rescaled")
    if scales.to_files is None:
        return torchvision_line(formula, 1, "pixels in 0..1")
    full = scales.to_files / scales.to_unit_range
    pixels = f"pixels divided by {full:.12g}"
    if full > 255.5 and getattr(normalizer, "max_value", None) in (None, "auto"):
        pixels += (
            "\n# That is assumed from the type. For another, give fit --max-value N: "
            "4095 for 12 bits, 10000 for Sentinel-2"
        )
    return torchvision_line(formula, scales.to_unit_range, pixels)

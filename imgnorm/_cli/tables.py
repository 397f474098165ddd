"""A normaliser's statistics as text for people, which ``fit`` and ``show`` both print."""

import math
from collections.abc import Mapping

import numpy as np

from imgnorm import GroupedNormalizer
from imgnorm._cli.messages import for_command_line, printable
from imgnorm._core.arrays import INTEGER_RANGES, full_brightness
from imgnorm._core.distributions import NYUL_PERCENTILES
from imgnorm._core.formula import Formula
from imgnorm._core.messages import message_of
from imgnorm._estimators.base import Transformer, plan_of

Figures = Mapping[str, np.ndarray]  # By name, with a value for each channel.
Columns = dict[str, list[str]]  # The cells of a table, by the title of their column.

TORCHVISION_HEADING = "# torchvision"

# The fitted attribute behind each figure, in the order of the columns.
_ATTRIBUTES = {
    "mean": "mean_",
    "std": "std_",
    "center": "center_",
    "scale": "scale_",
    "low": "low_",
    "high": "high_",
    "min": "data_min_",
    "max": "data_max_",
}
_CONSTANTS = ("mean", "std", "center", "scale")  # The figures that normalising uses.
_BOUNDS = ("low", "high", "min", "max")

# A figure is given in the files' units, in 0..1, or in both. These end the titles of its columns.
_FILE_UNITS = ""
_UNIT_RANGE = " 0..1"
_NOT_RESCALED = "their own units, not rescaled"
_OF_STRETCHED_VALUES = "These figures are of the stretched values."

# As many columns as fit on a line: of the quantiles, and of a whitening matrix.
_N_QUANTILES_SHOWN = 7
_MAX_MATRIX_SHOWN = 8

_DIGITS = 6  # About what a float32 result can show.
_MAX_DIGITS = 17  # All that a float64 holds.
_LARGEST_WRITTEN_OUT = 1e15  # Beyond this nearly every float is whole, and an exponent is shorter.
_ROUNDING = 1e-9  # How far dividing by full brightness can take a value past 1.


def figures_of(normalizer: object) -> Figures:
    """Return what a normaliser has learned of each channel, in its own units."""
    figures = {}
    for name, attribute in _ATTRIBUTES.items():
        if hasattr(normalizer, attribute):
            figures[name] = getattr(normalizer, attribute)
    if hasattr(normalizer, "covariance_"):
        figures["std"] = np.sqrt(np.diag(normalizer.covariance_))
    if "std" in figures:
        figures.pop("scale", None)  # It would repeat the std.
    return figures


def groups_table(normalizer: GroupedNormalizer) -> str:
    """Return a table with a row for each group, whose cells list the channels."""
    columns: Columns = {"group": [], "images": []}
    for label, member in normalizer.normalizers_.items():
        columns["group"].append(printable(str(label)))
        columns["images"].append(f"{member.n_samples_seen_:,}")
        figures = figures_of(member)
        for name, values in figures.items():
            cell = " ".join(_format_numbers(values, _spread_for(name, figures)))
            columns.setdefault(name, []).append(cell)
    if _has_stretch(normalizer.normalizer):
        return f"{_format_table(columns)}\n\n{_OF_STRETCHED_VALUES}"
    return _format_table(columns)


def _has_stretch(normalizer: object) -> bool:
    return getattr(normalizer, "stretch", None) is not None


def constants_paragraphs(formula: Formula) -> list[str]:
    """Describe a normaliser that has no statistics of pixels, such as a preset."""
    if formula.per_image is not None:
        return ["Each image is normalised by its own statistics."]

    paragraphs = []
    mean = np.atleast_1d(formula.mean)
    if formula.mean_image is not None:
        paragraphs.append(f"The mean image has shape {formula.mean_image.shape}. Its averages are:")
        mean = formula.mean_image.reshape(len(formula.mean_image), -1).mean(axis=1)
    mean, std = np.broadcast_arrays(mean, formula.std)
    columns = {"mean": _format_numbers(mean, std), "std": _format_numbers(std, std)}
    paragraphs.append(_channels_table(columns))
    if formula.stretch is not None:
        paragraphs.append(_OF_STRETCHED_VALUES)

    units = formula.units
    pixel_range = _NOT_RESCALED if units.max_value is None else f"0..{units.model_max_value:g}"
    return paragraphs + _torchvision_code(formula, 1, f"pixels in {pixel_range}")


def statistics_paragraphs(
    normalizer: Transformer, pixel_type: str | None, errors: Figures
) -> list[str]:
    """Describe a fitted normaliser: a table, any notes on it, and the code for torchvision.

    ``pixel_type`` is the type that it was fitted on, if that is known. ``errors`` are the standard
    errors of some of its figures.
    """
    max_value = getattr(normalizer, "max_value", None)
    factors = _unit_factors(max_value, pixel_type)
    if _has_stretch(normalizer):  # After a curve, no factor leads to other units.
        factors = {_FILE_UNITS: 1}
    figures = figures_of(normalizer)

    columns = _statistics_columns(figures, errors, factors)
    columns["valid pixels"] = [f"{count:,}" for count in normalizer.n_pixels_seen_]
    paragraphs = [_channels_table(columns)]
    notes = _notes_on_table(normalizer, factors.get(_UNIT_RANGE))
    if notes:
        paragraphs.append("\n".join(notes))
    paragraphs += _map_paragraphs(normalizer)

    try:
        formula = plan_of(normalizer).formula
    except ValueError as error:
        reason = for_command_line(message_of(error), "apply")
        return [*paragraphs, f"It cannot be applied as it is. {reason}"]

    pixels = _describe_torchvision_input(factors)
    # Many 16-bit files use only part of their range, and do not say so.
    if pixel_type == "uint16" and hasattr(normalizer, "max_value") and max_value in (None, "auto"):
        pixels += (
            "\n# Full brightness is assumed from the files. For another, give fit --max-value N: "
            "4095 for 12 bits, 10000 for Sentinel-2"
        )
    return paragraphs + _torchvision_code(formula, factors.get(_UNIT_RANGE, 1), pixels)


def _unit_factors(max_value: float | str | None, pixel_type: str | None) -> dict[str, float]:
    """Return the factors that bring a normaliser's figures to the files' units and to 0..1.

    A unit is left out if its factor is not known.
    """
    if max_value is None:
        # The figures are in the files' units. Only the types of pictures have a known top.
        if pixel_type in ("uint8", "uint16"):
            return {_FILE_UNITS: 1, _UNIT_RANGE: 1 / full_brightness(pixel_type)}
        return {_FILE_UNITS: 1}
    if not isinstance(max_value, str):
        return {_FILE_UNITS: max_value, _UNIT_RANGE: 1}

    # Under "auto", each 16-bit file may have been divided by a depth of its own.
    if pixel_type in (None, "uint16"):
        return {_UNIT_RANGE: 1}
    if pixel_type not in INTEGER_RANGES:  # "auto" leaves floats as they are, whatever their range.
        return {_FILE_UNITS: 1}
    return {_FILE_UNITS: full_brightness(pixel_type), _UNIT_RANGE: 1}


def _statistics_columns(figures: Figures, errors: Figures, factors: dict[str, float]) -> Columns:
    """Format the constants and their errors in every unit, and the bounds in the first unit."""

    def cells(name: str, factor: float) -> list[str]:
        return _format_numbers(factor * figures[name], factor * _spread_for(name, figures))

    columns = {}
    for unit, factor in factors.items():
        for name in _CONSTANTS:
            if name in figures:
                columns[name + unit] = cells(name, factor)
        for name, error in errors.items():
            texts = ["-" if math.isnan(value) else f"{value:.3g}" for value in error * factor]
            columns[f"{name} error{unit}"] = texts

    first_unit = next(iter(factors))
    for name in _BOUNDS:
        if name in figures:
            columns[name + first_unit] = cells(name, factors[first_unit])
    return columns


def _map_paragraphs(normalizer: object) -> list[str]:
    """Describe any quantiles, landmarks or whitening matrix, with a row for each channel."""
    if hasattr(normalizer, "quantiles_") and hasattr(normalizer, "references_"):
        last = len(normalizer.references_) - 1
        shown = np.unique(np.linspace(0, last, _N_QUANTILES_SHOWN).round().astype(int))
        heading = "Some of its quantiles:"
        titles = [f"{share:.1%}" for share in normalizer.references_[shown]]
        table = normalizer.quantiles_[shown].T
    elif hasattr(normalizer, "landmarks_"):
        heading = "Its landmarks:"
        titles = [f"{percent:g}%" for percent in NYUL_PERCENTILES]
        table = normalizer.landmarks_
    elif hasattr(normalizer, "whitening_") and len(normalizer.whitening_) <= _MAX_MATRIX_SHOWN:
        heading = "Its whitening matrix:"
        titles = [f"from {channel}" for channel in range(len(normalizer.whitening_))]
        table = normalizer.whitening_
    else:
        return []
    spreads = np.ptp(table, axis=1)
    cells = [_format_numbers(column, spreads) for column in table.T]
    return [f"{heading}\n{_channels_table(dict(zip(titles, cells, strict=True)))}"]


def _notes_on_table(normalizer: Transformer, to_unit_range: float | None) -> list[str]:
    """Explain what could puzzle a reader: the units of the figures, and a std of 0."""
    figures = figures_of(normalizer)
    notes = []
    if _has_stretch(normalizer):
        notes.append(_OF_STRETCHED_VALUES)
    if "mean" not in figures:
        return notes

    if to_unit_range is not None:
        low = np.nanmin(figures["min"]) * to_unit_range
        high = np.nanmax(figures["max"]) * to_unit_range
        if low < 0 or high > 1 + _ROUNDING:
            notes.append(f"The values called 0..1 really run from {low:g} to {high:g}.")
    elif hasattr(normalizer, "max_value") and not _has_stretch(normalizer):
        notes.append(
            "No 0..1 figures: full brightness is not known. Give it to fit as --max-value N."
        )

    constant = np.flatnonzero(figures["min"] == figures["max"]).tolist()
    if constant:
        notes.append(
            f"Channel(s) {constant} are constant, so a stand-in for their std of 0 is used."
        )
    return notes


def _describe_torchvision_input(factors: dict[str, float]) -> str:
    """Say in which units the printed ``Normalize`` expects its pixels."""
    if _UNIT_RANGE not in factors:
        return f"pixels in {_NOT_RESCALED}"
    if _FILE_UNITS not in factors:
        return "pixels in 0..1"
    return f"pixels divided by {factors[_FILE_UNITS] / factors[_UNIT_RANGE]:.12g}"


def _torchvision_code(formula: Formula, factor: float, pixels: str) -> list[str]:
    """Return a paragraph of code, or none if torchvision's ``Normalize`` cannot do the whole job.

    ``factor`` brings the constants to the units of its input, which ``pixels`` describes.
    """
    if formula.needs_whole_images or formula.clip is not None or not formula.is_affine:
        return []
    mean, std = np.broadcast_arrays(np.atleast_1d(formula.mean) * factor, formula.std * factor)
    comment = f"{TORCHVISION_HEADING}, for {pixels}"
    if formula.units.model_order:
        comment += f", in {formula.units.model_order} order"
    means = ", ".join(_format_numbers(mean, std))
    stds = ", ".join(_format_numbers(std, std))
    return [f"{comment}\ntransforms.Normalize(mean=[{means}], std=[{stds}])"]


def _channels_table(columns: Columns) -> str:
    """Format a table whose rows are channels, with their numbers in front."""
    n_channels = len(next(iter(columns.values())))
    numbers = [str(channel) for channel in range(n_channels)]
    return _format_table({"channel": numbers, **columns})


def _format_table(columns: Columns) -> str:
    """Align the columns under their titles: names of groups to the left, numbers to the right."""
    aligned = []
    for title, cells in columns.items():
        texts = [title, *cells]
        width = max(len(text) for text in texts)
        align = str.ljust if title == "group" else str.rjust
        aligned.append([align(text, width) for text in texts])
    rows = zip(*aligned, strict=True)
    return "\n".join("  ".join(row) for row in rows)


def _spread_for(name: str, figures: Figures) -> np.ndarray:
    """Return the spread of the data that a figure's rounding error must be small against."""
    if name in _BOUNDS:
        return figures["max"] - figures["min"]
    return figures["std"] if "std" in figures else figures["scale"]


def _format_numbers(values: np.ndarray, spreads: np.ndarray) -> list[str]:
    return [_format_number(value, spread) for value, spread in zip(values, spreads, strict=True)]


def _format_number(value: float, spread: float) -> str:
    """Format a value with enough digits that its rounding is small against the data's spread.

    A mean of 1,000,000.25 with a std of 1, say, needs more digits than one of 0.25.
    """
    if not math.isfinite(value):
        return "-"
    if abs(value) < _LARGEST_WRITTEN_OUT and value == round(value):
        return str(round(value))
    digits = _DIGITS
    if abs(value) > spread > 0:
        digits += int(math.log10(abs(value) / spread))
    return f"{value:.{min(digits, _MAX_DIGITS)}g}"

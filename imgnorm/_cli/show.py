"""``imgnorm show``: opening a normaliser, and its statistics as text for people."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import joblib
import numpy as np
from sklearn.exceptions import NotFittedError

from imgnorm import FixedNormalizer, GroupedNormalizer, JitterNormalizer, load
from imgnorm._cli.messages import counted, for_command_line, printable
from imgnorm._core.arrays import INTEGER_RANGES, full_brightness
from imgnorm._core.formula import Formula
from imgnorm._core.messages import message_of
from imgnorm._core.presets import PRESETS
from imgnorm._estimators.base import Transformer, plan_of
from imgnorm._estimators.persistence import describe

Figures = Mapping[str, np.ndarray]  # By name, with a value for each channel.

_DIGITS = 6
_UNIT_RANGE, _OWN_UNITS = " 0..1", "their own units, not rescaled"
_CODE_HEADING = "# torchvision"
_FULL_BRIGHTNESS = {"uint8": 255, "uint16": 65535}


def run(options: Namespace) -> str:
    normalizer = open_normalizer(options)
    if not isinstance(normalizer, JitterNormalizer):
        return "\n\n".join([repr(normalizer), *_paragraphs(normalizer)])
    # The line for the normaliser inside would leave out the jitter, the scale and the mirror.
    inner = _paragraphs(vars(normalizer).get("normalizer_", normalizer.normalizer))
    return "\n\n".join([repr(normalizer), *(p for p in inner if not p.startswith(_CODE_HEADING))])


def open_normalizer(options: Namespace) -> Transformer:
    if options.source in PRESETS:  # A file of the same name is ./name.
        return FixedNormalizer.from_preset(options.source)
    path = Path(options.source).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(
            f"{options.source} is neither a file nor a preset. Name a normaliser that "
            f"'imgnorm fit -o' saved, or one of {', '.join(PRESETS)}."
        )
    if path.suffix.lower() != ".joblib":
        return load(path)
    if not options.trust_pickle:
        raise ValueError(f"Opening {path} can run any code. If you trust it, pass --trust-pickle.")
    try:
        loaded = joblib.load(path)
    except Exception as error:  # A damaged pickle raises nearly every type.
        raise ValueError(f"Cannot load {path}: {error!r}. Save it again.") from error
    if not isinstance(loaded, Transformer):
        raise ValueError(
            f"{path} holds a {type(loaded).__name__}, not a normaliser. Save one on its own."
        )
    return loaded


def _paragraphs(normalizer: Transformer) -> Iterator[str]:
    if hasattr(normalizer, "n_samples_seen_"):
        yield f"Fitted on {counted(normalizer.n_samples_seen_, 'image')}"
    if isinstance(normalizer, GroupedNormalizer):
        yield groups_table(normalizer) if hasattr(normalizer, "groups_") else "Not fitted"
    elif hasattr(normalizer, "data_min_"):
        yield from statistics(normalizer, _evident_pixel_type(normalizer), {})
    else:
        try:
            yield from _constants(plan_of(normalizer).formula)
        except NotFittedError:
            yield "Not fitted"


def _evident_pixel_type(normalizer: Transformer) -> str | None:
    """The type that was fitted, where its depth and its range leave no real doubt."""
    depths, figures = [], figures_of(normalizer)
    with suppress(TypeError):  # A subclass has no JSON.
        depths = [] if (figures["min"] < 0).any() else [*describe(normalizer)["internal"]["depths"]]
    if depths == ["16-bit"] and (figures["max"] > 32767).any():
        return "uint16"
    return "uint8" if depths == ["8-bit"] else None


def _constants(formula: Formula) -> Iterator[str]:
    if formula.per_image is not None:
        yield "Each image is normalised by its own statistics."
        return
    mean = np.atleast_1d(formula.mean)
    if formula.mean_image is not None:
        yield f"The mean image has shape {formula.mean_image.shape}. Its averages are:"
        mean = formula.mean_image.reshape(len(formula.mean_image), -1).mean(axis=1)
    mean, std = np.broadcast_arrays(mean, formula.std)
    yield _channels_table({"mean": _numbers(mean, std), "std": _numbers(std, std)})
    units = formula.units
    pixels = _OWN_UNITS if units.max_value is None else f"0..{units.model_max_value:g}"
    yield from _torchvision_line(formula, 1, f"pixels in {pixels}")


def figures_of(normalizer: object) -> Figures:
    """What a normaliser has learned of each channel, in its own units."""
    attributes = {name: f"{name}_" for name in ("mean", "std", "center", "scale", "low", "high")}
    attributes |= {"min": "data_min_", "max": "data_max_"}
    if hasattr(normalizer, "std_"):
        del attributes["scale"]
    return {n: getattr(normalizer, a) for n, a in attributes.items() if hasattr(normalizer, a)}


def groups_table(normalizer: GroupedNormalizer) -> str:
    """A row for each group, whose cells list the channels."""
    columns: dict[str, list[str]] = {"group": [], "images": []}
    for label, member in normalizer.normalizers_.items():
        columns["group"].append(printable(str(label)))
        columns["images"].append(f"{member.n_samples_seen_:,}")
        figures = figures_of(member)
        for name, values in figures.items():
            cell = " ".join(_numbers(values, _spread(figures, name)))
            columns.setdefault(name, []).append(cell)
    return _table(columns)


def statistics(normalizer: Transformer, pixel_type: str | None, errors: Figures) -> Iterator[str]:
    """The paragraphs about one that has learned from pixels of this type, if that is known.

    ``errors`` are the standard errors of some of its figures.
    """
    max_value, figures = getattr(normalizer, "max_value", None), figures_of(normalizer)
    factors, columns = _factors(max_value, pixel_type), {}

    def add(names: tuple[str, ...], suffix: str) -> None:
        for name in filter(figures.__contains__, names):
            values, spreads = factors[suffix] * np.array([figures[name], _spread(figures, name)])
            columns[name + suffix] = _numbers(values, spreads)

    for suffix, factor in factors.items():
        add(("mean", "std", "center", "scale"), suffix)
        for name, error in errors.items():
            texts = ["-" if math.isnan(value) else f"{value:.3g}" for value in error * factor]
            columns[f"{name} error{suffix}"] = texts
    add(("low", "high", "min", "max"), next(iter(factors)))
    counts = [f"{count:,}" for count in normalizer.n_pixels_seen_]
    yield _channels_table(columns | {"valid pixels": counts})
    if "mean" in figures and (notes := list(_notes(figures, factors.get(_UNIT_RANGE)))):
        yield "\n".join(notes)

    try:
        formula = plan_of(normalizer).formula
    except ValueError as error:
        yield f"It cannot be applied as it is. {for_command_line(message_of(error), 'apply')}"
        return
    pixels = f"pixels in {'0..1' if _UNIT_RANGE in factors else _OWN_UNITS}"
    if len(factors) == 2:
        pixels = f"pixels divided by {factors[''] / factors[_UNIT_RANGE]:.12g}"
    if pixel_type == "uint16" and max_value in (None, "auto") and hasattr(normalizer, "max_value"):
        pixels += (
            "\n# Full brightness is assumed from the files. For another, give fit --max-value N: "
            "4095 for 12 bits, 10000 for Sentinel-2"
        )
    yield from _torchvision_line(formula, factors.get(_UNIT_RANGE, 1), pixels)


def _factors(max_value: float | str | None, pixel_type: str | None) -> dict[str, float]:
    """What brings the figures to the files' units, and to 0..1, by the ending of their titles."""
    if max_value is None:
        full = _FULL_BRIGHTNESS.get(pixel_type or "")
        return {"": 1} | ({_UNIT_RANGE: 1 / full} if full else {})
    if not isinstance(max_value, str):
        return {"": max_value, _UNIT_RANGE: 1}
    if pixel_type in (None, "uint16"):  # Each such file may declare a depth of its own.
        return {_UNIT_RANGE: 1}
    if pixel_type not in INTEGER_RANGES:  # "auto" leaves floats as they are, whatever their range.
        return {"": 1}
    return {"": full_brightness(pixel_type), _UNIT_RANGE: 1}


def _notes(figures: Figures, to_unit_range: float | None) -> Iterator[str]:
    if to_unit_range is None:
        yield "No 0..1 figures: full brightness is not known. Give it to fit as --max-value N."
    else:
        low = np.nanmin(figures["min"]) * to_unit_range
        high = np.nanmax(figures["max"]) * to_unit_range
        if low < 0 or high > 1 + 1e-9:
            yield f"The values called 0..1 really run from {low:g} to {high:g}."
    if constant := np.flatnonzero(figures["min"] == figures["max"]).tolist():
        yield f"Channel(s) {constant} are constant, so a stand-in for their std of 0 is used."


def _torchvision_line(formula: Formula, factor: float, pixels: str) -> Iterator[str]:
    """Nothing, unless ``Normalize`` can do the whole job. ``factor`` gives its input's units."""
    if formula.needs_whole_images or formula.clip is not None:
        return
    mean, std = np.broadcast_arrays(np.atleast_1d(formula.mean) * factor, formula.std * factor)
    order = formula.units.model_order
    yield (
        f"{_CODE_HEADING}, for {pixels}{f', in {order} order' if order else ''}\n"
        f"transforms.Normalize(mean=[{', '.join(_numbers(mean, std))}], "
        f"std=[{', '.join(_numbers(std, std))}])"
    )


def _channels_table(columns: dict[str, list[str]]) -> str:
    n_channels = len(next(iter(columns.values())))
    return _table({"channel": list(map(str, range(n_channels))), **columns})


def _table(columns: dict[str, list[str]]) -> str:
    aligned = []
    for title, cells in columns.items():
        width, align = max(map(len, [title, *cells])), str.ljust if title == "group" else str.rjust
        aligned.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join(map("  ".join, zip(*aligned, strict=True)))


def _spread(figures: Figures, name: str) -> np.ndarray:
    """What the figure of this name must be exact enough for."""
    if name in ("low", "high", "min", "max"):
        return figures["max"] - figures["min"]
    return figures["std" if "std" in figures else "scale"]


def _numbers(values: np.ndarray, spreads: np.ndarray) -> list[str]:
    """With more digits where a value is large beside its spread, which rounding would swamp."""
    texts = []
    for value, spread in zip(values, spreads, strict=True):
        extra = int(math.log10(abs(value) / spread)) if abs(value) > spread > 0 else 0
        if not math.isfinite(value):
            texts.append("-")
        elif abs(value) < 1e15 and value == round(value):
            texts.append(str(round(value)))
        else:
            texts.append(f"{value:.{min(_DIGITS + extra, 17)}g}")
    return texts

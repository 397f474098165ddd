"""Normalisers as strict, versioned JSON that runs no code."""

import inspect
import os
from typing import Any

import numpy as np

from imgnorm._core.messages import warn
from imgnorm._core.serialization import (
    FORMAT_VERSION,
    check_format_version,
    check_keys,
    read_numbers,
)
from imgnorm._core.stretch import stretch_from_plain
from imgnorm._estimators.base import NORMALIZERS, Normalizer, Transformer
from imgnorm._estimators.step import State
from imgnorm._formats.atomic import atomic_write
from imgnorm._formats.json_text import MAX_BYTES, decode, encode, read_json, to_text

# A whitening matrix is unedited if it whitens the same covariance to within this.
_WHITENING_TOLERANCE = 1e-5


def save(normalizer: Transformer, path: str | os.PathLike[str]) -> None:
    """Write a normaliser as JSON, with all that ``partial_fit`` needs to go on.

    The file has the ``"class"``, its ``"params"``, its ``"fitted"`` attributes, and
    ``"internal"`` state that is not for editing. ``load`` says what may be edited.

    Parameters
    ----------
    normalizer : normaliser
        Fitted or not. For a Pipeline or a subclass, use joblib.
    path : str or path-like
        The file, which is replaced only once the new one is complete.

    Examples
    --------
    >>> import tempfile
    >>> from imgnorm import ZNormalizer, load, save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(ZNormalizer().fit([[1.0], [3.0]]), f"{folder}/norm.json")
    ...     load(f"{folder}/norm.json").partial_fit([[8.0]]).mean_
    array([4.])
    """
    try:
        document = describe(normalizer)
        build(document)  # never write what could not be read
    except ValueError as error:
        raise ValueError(f"Cannot save this {type(normalizer).__name__}: {error}") from None
    text = to_text({"format": "imgnorm", "version": FORMAT_VERSION, **document})
    if len(text) >= MAX_BYTES:
        raise ValueError(f"Cannot save over {MAX_BYTES:,} bytes of JSON. Use joblib.dump.")
    with atomic_write(path) as file:
        file.write(text.encode() + b"\n")


def load(path: str | os.PathLike[str]) -> Transformer:
    """Read a normaliser that ``save`` wrote. It builds only imgnorm's own classes.

    An edit to the file either takes effect or is refused. Parameters may change, but for those
    that say what the statistics mean, such as ``ddof``. So may the numbers that ``transform``
    reads, such as ``mean_``, ``scale_``, ``low_``, ``high_`` and ``quantiles_``. That warns,
    because ``partial_fit`` and ``merge`` go on from the data that was seen, not from the edit.
    A new ``nodata`` applies from then on, and does not change what was learned.

    Parameters
    ----------
    path : str or path-like
        The file, in UTF-8 or UTF-16.

    Returns
    -------
    normaliser

    Raises
    ------
    ValueError
        If the file is damaged, contradicts itself, or is from a later version of imgnorm.
    """
    document = read_json(path)
    if not isinstance(document, dict) or document.pop("format", None) != "imgnorm":
        raise ValueError(
            f"{path} is not a file from imgnorm.save. For a model's configuration, use "
            "FixedNormalizer.from_config."
        )
    check_format_version(document.pop("version", None), str(path))
    try:
        return build(document)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def describe(normalizer: Transformer) -> State:
    if type(normalizer) not in NORMALIZERS.values():
        raise TypeError(
            f"save takes one of {', '.join(NORMALIZERS)}; got {type(normalizer).__name__}. "
            "Use joblib.dump for anything else."
        )
    params = {name: getattr(normalizer, name) for name in _parameter_names(type(normalizer))}
    params |= normalizer._saved_params()
    if "normalizer" in params:
        params["normalizer"] = describe(params["normalizer"])
    fitted, internal = normalizer._saved_state()
    sections = {name: part for name, part in (("fitted", fitted), ("internal", internal)) if part}
    return encode({"class": type(normalizer).__name__, "params": params, **sections}, "normalizer")


def build(document: Any) -> Transformer:
    check_keys("the normaliser", document, ("class", "params"), ("fitted", "internal"))
    name, params = document["class"], document["params"]
    if not isinstance(name, str) or name not in NORMALIZERS:
        raise ValueError(f"class must be one of {', '.join(NORMALIZERS)}; got {name!r:.80}.")
    names = _parameter_names(NORMALIZERS[name])
    check_keys("params", params, {"normalizer"}.intersection(names), names)
    normalizer = NORMALIZERS[name](**{key: _parameter(key, value) for key, value in params.items()})
    sections = {section: document.get(section, {}) for section in ("fitted", "internal")}
    for section, content in sections.items():
        check_keys(section, content, open_ended=True)
    return normalizer._restore(**sections)


def _parameter_names(cls: type) -> list[str]:
    """A class's own first, since they say the most about it."""
    shared = [*inspect.signature(Normalizer).parameters, "verbose"]
    return sorted(inspect.signature(cls).parameters, key=lambda name: name in shared)


def _parameter(name: str, value: object) -> object:
    if name == "normalizer":
        return build(value)
    if name == "stretch":
        return stretch_from_plain(value)
    if name in ("key", "by"):  # text, even if it is "NaN"
        return value
    if not isinstance(value, list):
        return decode(value)
    array = read_numbers(name, decode(value))
    return array if name == "mean_image" else decode(value)


def read_attributes(fitted: State, derived: State, editable: tuple[str, ...]) -> State:
    """Refuse an edit that would do nothing, and warn of one that more fitting would undo."""
    written = {name: _attribute(name, fitted[name], like) for name, like in derived.items()}
    if "low_" in written and (written["low_"] > written["high_"]).any():
        raise ValueError("low_ cannot be above high_.")
    changed = {name: _differs(name, written[name], derived[name]) for name in derived}
    edited = [name for name in derived if changed[name].any()]
    for name in edited:
        if name in ("var_", "std_"):
            std = np.sqrt(written[name]) if name == "var_" else written[name]
            follows = changed["scale_"] & np.isclose(std, written["scale_"], rtol=1e-3, atol=0)
            if (changed[name] & ~follows).any():
                raise ValueError(
                    f"{name} does not follow from the statistics, and transform divides by "
                    "scale_. Change scale_ to match, or fit again if a parameter was changed."
                )
        elif name not in editable:
            raise ValueError(
                f"{name} only reports on the data, which gave {derived[name].tolist()}. "
                "Set it back."
            )
    if edited:
        warn(
            f"The values of {', '.join(edited)} are not those that the data gives under these "
            "parameters. transform uses them as they are, but partial_fit and merge will discard "
            "them. If that is not what you meant, fit again."
        )
    if "n_pixels_seen_" in written:  # a count keeps its type
        written["n_pixels_seen_"] = derived["n_pixels_seen_"]
    return written


def _differs(name: str, written: np.ndarray, derived: np.ndarray) -> np.ndarray:
    """Some programs write 15 digits, and versions 1 and 2 kept percentiles to float32's."""
    if name == "whitening_":
        # Another machine may round it otherwise, or turn axes that have equal variance.
        rotation = np.linalg.solve(derived.T, written.T)
        return abs(rotation @ rotation.T - np.eye(len(derived))) > _WHITENING_TOLERANCE
    tolerance = 2**-22 if name in ("low_", "high_") else 1e-12
    return ~np.isclose(written, derived, rtol=tolerance, atol=0, equal_nan=True)


def _attribute(name: str, value: object, derived: np.ndarray) -> np.ndarray:
    array = read_numbers(name, decode(value))
    if array.shape != derived.shape:
        raise ValueError(f"{name} must have shape {derived.shape}; got {array.shape}.")
    if np.isinf(array).any() or (np.isnan(array) & ~np.isnan(derived)).any():
        raise ValueError(f"{name} must hold finite numbers; got {value!r:.80}.")
    if name in ("var_", "std_") and (array < 0).any():
        raise ValueError(f"{name} cannot be negative; got {value!r:.80}.")
    if name == "scale_" and (array <= 0).any():
        raise ValueError(f"scale_ must be positive; got {value!r:.80}.")
    return array

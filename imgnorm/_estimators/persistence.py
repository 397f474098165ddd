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
# Other numbers are unedited within this share of their value, as some programs write 15 digits.
_TOLERANCE = 1e-12
# Versions 1 and 2 kept percentiles only to the precision of float32.
_PERCENTILE_TOLERANCE = 2**-22
# An edited ``var_`` or ``std_`` agrees with an edited ``scale_`` if typed to three digits.
_TYPED_TOLERANCE = 1e-3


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
        # Never write what could not be read.
        part = normalizer._part_to_verify()
        build(document if part is normalizer else describe(part))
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
    """Return a normaliser as the dicts, lists, strings and numbers of its JSON."""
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

    document = {"class": type(normalizer).__name__, "params": params}
    if fitted:
        document["fitted"] = fitted
    if internal:
        document["internal"] = internal
    return encode(document, "normalizer")


def build(document: Any) -> Transformer:
    """Make the normaliser that ``describe`` described, checking everything on the way."""
    check_keys("the normaliser", document, ("class", "params"), ("fitted", "internal"))
    class_name = document["class"]
    if not isinstance(class_name, str) or class_name not in NORMALIZERS:
        raise ValueError(f"class must be one of {', '.join(NORMALIZERS)}; got {class_name!r:.80}.")
    cls = NORMALIZERS[class_name]

    names = _parameter_names(cls)
    required = ["normalizer"] if "normalizer" in names else []  # the others have defaults
    check_keys("params", document["params"], required, names)
    params = {name: _read_parameter(name, value) for name, value in document["params"].items()}

    fitted = document.get("fitted", {})
    internal = document.get("internal", {})
    check_keys("fitted", fitted, open_ended=True)
    check_keys("internal", internal, open_ended=True)
    return cls(**params)._restore(fitted, internal)


def _parameter_names(cls: type) -> list[str]:
    """List a class's parameters, with the shared ones last, since they say least about it."""
    shared = [*inspect.signature(Normalizer).parameters, "verbose"]
    return sorted(inspect.signature(cls).parameters, key=lambda name: name in shared)


def _read_parameter(name: str, value: object) -> object:
    """Turn a parameter's saved form back into what its class takes."""
    if name == "normalizer":
        return build(value)
    if name == "stretch":
        return stretch_from_plain(value)
    if name in ("key", "by"):  # text, even if it is "NaN"
        return value
    decoded = decode(value)
    if isinstance(value, list):
        array = read_numbers(name, decoded)  # any other list must hold numbers
        if name == "mean_image":
            return array
    return decoded


def read_attributes(fitted: State, derived: State, editable: tuple[str, ...]) -> State:
    """Return the attributes in ``fitted``, given the ones that the statistics lead to.

    Where the two differ, someone has edited the file. An edit that would do nothing is refused,
    and any other gets a warning, because more fitting would undo it.
    """
    # Most files are exactly as they were written. Seeing that first halves the time to load.
    if all(_is_as_written(fitted[name], array) for name, array in derived.items()):
        return derived

    written = {name: _read_attribute(name, fitted[name], derived[name]) for name in derived}
    if "low_" in written and (written["low_"] > written["high_"]).any():
        raise ValueError("low_ cannot be above high_.")
    changed = {name: _differs(name, written[name], derived[name]) for name in derived}
    edited = [name for name in derived if changed[name].any()]
    for name in edited:
        if name in ("var_", "std_"):
            _check_follows_scale(name, written, changed)
        elif name not in editable:
            raise ValueError(
                f"{name} only reports on the data, which gave {derived[name].tolist()}. "
                "Set it back."
            )
    if edited:
        warn(
            f"The values of {', '.join(edited)} are not those that the data gives under these "
            "parameters. transform uses them as they are, but partial_fit and merge will discard "
            "them. If this is not intended, fit again."
        )
    if "n_pixels_seen_" in written:  # a count keeps its type
        written["n_pixels_seen_"] = derived["n_pixels_seen_"]
    return written


def _is_as_written(value: object, derived: np.ndarray) -> bool:
    """Tell whether a saved value is exactly the short list that ``save`` writes for an array."""
    # As text, since True equals 1.0 but is no number in JSON. Longer arrays would be slow so.
    return derived.ndim == 1 and repr(value) == repr(derived.tolist())


def _check_follows_scale(name: str, written: State, changed: State) -> None:
    """Check that ``var_`` or ``std_`` was edited only to agree with an edit of ``scale_``."""
    std = np.sqrt(written[name]) if name == "var_" else written[name]
    agrees = np.isclose(std, written["scale_"], rtol=_TYPED_TOLERANCE, atol=0)
    follows = changed["scale_"] & agrees
    if (changed[name] & ~follows).any():
        raise ValueError(
            f"{name} does not follow from the statistics, and transform divides by "
            "scale_. Change scale_ to match, or fit again if a parameter was changed."
        )


def _differs(name: str, written: np.ndarray, derived: np.ndarray) -> np.ndarray:
    """Mark the values of a saved attribute that differ by more than rounding explains."""
    if name == "whitening_":
        # Another machine may round it otherwise, or turn axes that have equal variance.
        rotation = np.linalg.solve(derived.T, written.T)
        return abs(rotation @ rotation.T - np.eye(len(derived))) > _WHITENING_TOLERANCE
    tolerance = _PERCENTILE_TOLERANCE if name in ("low_", "high_") else _TOLERANCE
    return ~np.isclose(written, derived, rtol=tolerance, atol=0, equal_nan=True)


def _read_attribute(name: str, value: object, derived: np.ndarray) -> np.ndarray:
    """Read a saved attribute as an array, and refuse values that it can never have."""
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

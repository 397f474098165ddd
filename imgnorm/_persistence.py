"""Normalisers as strict, versioned JSON that runs no code."""

import inspect
import json
import math
import os
from typing import Any

import numpy as np
from sklearn.base import clone

from imgnorm._core.arrays import OUTPUT_TYPES, is_instance, is_tensor, parse_dtype, to_numpy
from imgnorm._core.messages import warn
from imgnorm._core.serialization import (
    FORMAT_VERSION,
    check_format_version,
    check_keys,
    read_count,
    read_numbers,
    statistics_from_plain,
    statistics_to_plain,
)
from imgnorm._estimators.base import NORMALIZERS
from imgnorm._estimators.jitter import JitterNormalizer
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.mean_image import MeanImageSubtractor
from imgnorm._formats.atomic import atomic_write
from imgnorm._formats.json_text import read_json

_CHANNELS = ("n_features_in_", "feature_names_in_")

# Strict JSON has no such numbers, so they are written as these strings.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def save(normalizer: Any, path: str | os.PathLike[str]) -> None:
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
    with atomic_write(path) as file:
        file.write(text.encode() + b"\n")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a normaliser that ``save`` wrote. It builds only imgnorm's own classes.

    An edit to the file either takes effect or is refused. Parameters may change, but for those
    that decided what was learned, such as ``max_value``. So may the numbers that ``transform``
    reads: ``mean_``, ``scale_``, ``low_``, ``high_`` and ``mean_image_``. That gives a warning,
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


def describe(normalizer: Any) -> dict[str, Any]:
    if type(normalizer) not in NORMALIZERS.values():
        raise TypeError(
            f"save takes one of {', '.join(NORMALIZERS)}; got {type(normalizer).__name__}. "
            "Use joblib.dump for anything else."
        )
    params = {name: getattr(normalizer, name) for name in _parameter_names(type(normalizer))}
    if isinstance(normalizer, JitterNormalizer):
        # Only the one that is in use, so that there is no second copy to edit by mistake.
        params["normalizer"] = describe(normalizer._inner())
        sections = {"internal": {"n_draws": getattr(normalizer, "_n_draws", 0)}}
    else:
        params["dtype"] = parse_dtype(params["dtype"], OUTPUT_TYPES)
        if params.get("mean_image") is not None and normalizer._file() is None:
            params["mean_image"] = normalizer._checked(params["mean_image"])
        sections = describe_state(normalizer)
    document = {"class": type(normalizer).__name__, "params": params}
    return encode(document | {name: part for name, part in sections.items() if part}, "normalizer")


def build(document: Any) -> Any:
    check_keys("the normaliser", document, ("class", "params"), ("fitted", "internal"))
    name, params = document["class"], document["params"]
    if not isinstance(name, str) or name not in NORMALIZERS:
        raise ValueError(f"class must be one of {', '.join(NORMALIZERS)}; got {name!r:.80}.")
    cls = NORMALIZERS[name]
    required = ["normalizer"] if cls is JitterNormalizer else []
    check_keys("params", params, required, _parameter_names(cls))
    normalizer = cls(**{key: _parameter(key, value) for key, value in params.items()})
    fitted, internal = document.get("fitted", {}), document.get("internal", {})
    if cls is JitterNormalizer:
        return _restore_jitter(normalizer, fitted, internal)
    if isinstance(normalizer, Learner):
        normalizer._accumulator()  # which checks its parameters
    restore_state(normalizer, fitted, internal)
    _check_usable(normalizer)
    return normalizer


def _parameter_names(cls: type) -> list[str]:
    """A class's own first, since they say the most about it."""
    shared = inspect.signature(Learner).parameters
    return sorted(inspect.signature(cls).parameters, key=lambda name: name in shared)


def _parameter(name: str, value: Any) -> Any:
    if name == "normalizer":
        return build(value)
    if name == "key":
        return value
    if not isinstance(value, list):
        return decode(value)
    array = read_numbers(name, decode(value))
    return array if name == "mean_image" else decode(value)


def _restore_jitter(jitter: JitterNormalizer, fitted: Any, internal: Any) -> JitterNormalizer:
    jitter._jitter()  # which checks its parameters
    check_keys("the fitted state of a JitterNormalizer", fitted)
    check_keys("internal", internal, optional=["n_draws"])
    n_draws = read_count("n_draws", internal.get("n_draws", 0))
    inner = jitter.normalizer
    if hasattr(inner, "n_features_in_"):
        return jitter.set_params(normalizer=clone(inner))._holding(inner, n_draws)
    return jitter._replace_fitted({"_n_draws": n_draws} if n_draws else {})


def _check_usable(normalizer: Any) -> None:
    """Find now what ``transform`` would, unless that takes more data or another file."""
    state = normalizer._fitted_state()
    if isinstance(normalizer, MeanImageSubtractor) and normalizer.mean_image is not None:
        if normalizer._file() is not None and not normalizer._has_copy():
            return
    elif isinstance(normalizer, Learner):
        arrays = [a for a in state.values() if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
        if not state or any(np.isnan(a).reshape(len(a), -1).all(1).any() for a in arrays):
            return
    n_channels = normalizer._plan().formula.n_channels
    if state.get("n_features_in_", n_channels) != n_channels:
        raise ValueError(
            f"n_features_in_ is {state['n_features_in_']}, but the parameters are for "
            f"{n_channels} channels. Make them agree."
        )


def describe_state(normalizer: Any) -> dict[str, dict[str, Any]]:
    state = normalizer._fitted_state()
    fitted = {name: state[name] for name in _CHANNELS if name in state}
    internal: dict[str, Any] = {}
    if _learns(normalizer):
        fitted |= {name: value for name, value in state.items() if not name.startswith("_")}
        internal = _describe_statistics(normalizer) if "_statistics" in state else {}
    elif isinstance(normalizer, MeanImageSubtractor) and normalizer._has_copy():
        fitted["mean_image_"] = normalizer.mean_image_
        internal = {"copied_from": normalizer._file(), "order_unknown": normalizer._order_unknown}
    notes = {name[1:]: state[name] for name in normalizer._notes if name in state}
    return {"fitted": fitted, "internal": internal | notes}


def restore_state(normalizer: Any, fitted: Any, internal: Any) -> None:
    if fitted == {} and internal == {}:
        return
    check_keys("internal", internal, open_ended=True)
    internal, notes = dict(internal), {}
    for name, kind in normalizer._notes.items():
        if name[1:] in internal:
            notes[name] = internal.pop(name[1:])
            if not isinstance(notes[name], kind):
                raise ValueError(f"{name[1:]} must be a {kind.__name__}. Delete it, or fit again.")
    if _learns(normalizer):
        state = _learned_state(normalizer, fitted, internal)
    elif isinstance(normalizer, MeanImageSubtractor) and normalizer._file() is not None:
        state = _copied_state(normalizer, fitted, internal)
    else:
        check_keys("fitted", fitted, ["n_features_in_"], _CHANNELS)
        check_keys("internal", internal)
        state = normalizer._given_state() if isinstance(normalizer, MeanImageSubtractor) else {}
    normalizer._replace_fitted(state | notes | _channel_state(fitted))


def _learns(normalizer: Any) -> bool:
    return isinstance(normalizer, Learner) and getattr(normalizer, "mean_image", None) is None


def _learned_with(normalizer: Any) -> dict[str, Any]:
    params = normalizer.get_params()
    settings = {name: params[name] for name in normalizer._decide_what_is_learned}
    if "model_order" in params:
        settings["model_order"] = params["model_order"] or params["input_order"]
    return encode(settings, "params")


def _describe_statistics(normalizer: Any) -> dict[str, Any]:
    plain, recipe = (
        statistics_to_plain(normalizer._statistics, packed=True),
        normalizer._fit_spec().recipe,
    )
    if plain["recipe"] != recipe:
        raise ValueError(
            f"its statistics were gathered with {plain['recipe']}, but its parameters now ask "
            f"for {recipe}. Set them back, or fit again."
        )
    kept = {name: plain[name] for name in ("grey", "depths", "statistics")}
    return {"learned_with": _learned_with(normalizer), **kept}


def _channel_state(fitted: dict[str, Any]) -> dict[str, Any]:
    n_channels = read_count("n_features_in_", fitted["n_features_in_"], least=1)
    if "feature_names_in_" not in fitted:
        return {"n_features_in_": n_channels}
    names = fitted["feature_names_in_"]
    if not isinstance(names, list) or list(map(type, names)) != [str] * n_channels:
        raise ValueError(f"feature_names_in_ must be {n_channels} strings; got {names!r:.80}.")
    return {"n_features_in_": n_channels, "feature_names_in_": np.array(names, dtype=object)}


def _copied_state(normalizer: Any, fitted: Any, internal: Any) -> dict[str, Any]:
    """The copy of a mean image's file."""
    if isinstance(fitted, dict) and "mean_image_" not in fitted and internal == {}:
        check_keys("fitted", fitted, ["n_features_in_"], _CHANNELS)
        return {}
    check_keys("fitted", fitted, ["n_features_in_", "mean_image_"], _CHANNELS)
    check_keys("internal", internal, ["copied_from", "order_unknown"])
    if internal["copied_from"] != normalizer._file():
        raise ValueError(
            f"mean_image is {normalizer._file()!r}, but mean_image_ is a copy of "
            f'{internal["copied_from"]!r}. Delete "fitted" and "internal" to use the other file.'
        )
    if not isinstance(internal["order_unknown"], bool):
        raise ValueError("order_unknown must be true or false.")
    return {
        "mean_image_": normalizer._checked(read_numbers("mean_image_", fitted["mean_image_"])),
        "_copied_from": normalizer._file(),
        "_order_unknown": internal["order_unknown"],
    }


def _learned_state(normalizer: Any, fitted: Any, internal: Any) -> dict[str, Any]:
    """The attributes are computed afresh from the statistics, which shows what was edited."""
    if internal == {}:
        raise ValueError(
            'it has fitted attributes, but not the "internal" statistics behind them. Fit it '
            "again, or give numbers of your own to FixedNormalizer."
        )
    check_keys("internal", internal, ["learned_with", "grey", "depths", "statistics"])
    _check_learned_with(internal["learned_with"], _learned_with(normalizer))
    check_keys("fitted", fitted, ["n_features_in_", "n_samples_seen_"], open_ended=True)
    statistics = statistics_from_plain(
        decode(internal)
        | {
            "n_images": read_count("n_samples_seen_", fitted["n_samples_seen_"], least=1),
            "n_channels": read_count("n_features_in_", fitted["n_features_in_"], least=1),
            "recipe": normalizer._fit_spec().recipe,
        }
    )
    derived = normalizer._attributes(statistics)
    check_keys("fitted", fitted, [*derived, "n_samples_seen_"], _CHANNELS)
    written = {name: _attribute(name, fitted[name], like) for name, like in derived.items()}
    _check_edits(written, derived, normalizer._read_by_transform)
    if "n_pixels_seen_" in written:  # a count keeps its type
        written["n_pixels_seen_"] = derived["n_pixels_seen_"]
    return {"_statistics": statistics, "n_samples_seen_": statistics.n_images, **written}


def _check_learned_with(then: Any, now: dict[str, Any]) -> None:
    check_keys("learned_with", then, now)
    for name, value in now.items():
        if then[name] != value:
            raise ValueError(
                f"{name} is {value!r}, but the statistics were learned with {then[name]!r}. "
                "Set it back, or fit again."
            )


def _attribute(name: str, value: Any, derived: np.ndarray) -> np.ndarray:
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


def _check_edits(
    written: dict[str, np.ndarray], derived: dict[str, np.ndarray], editable: tuple[str, ...]
) -> None:
    """Refuse an edit that would do nothing, and warn of one that more fitting would undo."""
    if "low_" in written and (written["low_"] > written["high_"]).any():
        raise ValueError("low_ cannot be above high_.")
    # The tolerance is for programs that write 15 digits.
    changed = {
        name: ~np.isclose(written[name], derived[name], rtol=1e-12, atol=0, equal_nan=True)
        for name in derived
    }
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


def encode(value: Any, name: str) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [encode(item, name) for item in value]
    if isinstance(value, dict):
        return {key: encode(item, key) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_instance(value, "torch", "device"):
        return str(value)
    if is_tensor(value) or hasattr(value, "__array__"):
        array = to_numpy(value)
        if array.dtype.kind != "f":
            return array.tolist()
        array = array.astype(np.float64)
        return array.tolist() if np.isfinite(array).all() else encode(array.tolist(), name)
    raise TypeError(
        f"JSON cannot hold {name}={value!r:.80}. Pass plain values, or use joblib.dump."
    )


def decode(value: Any) -> Any:
    """Lists become tuples, as the parameters' defaults are."""
    if isinstance(value, list):
        return tuple(map(decode, value))
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def to_text(value: Any, indent: str = "") -> str:
    """With a line for each key and each row of an array, but not for each number."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {to_text(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return "[\n" + ",\n".join(inner + to_text(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)

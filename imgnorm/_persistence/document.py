"""One normaliser as a JSON object, and back."""

import inspect
from typing import Any

import numpy as np
from sklearn.base import clone

from imgnorm._core.dtypes import OUTPUT_TYPES, parse_dtype
from imgnorm._core.saved import check_keys, read_count, read_numbers
from imgnorm._estimators.base import NORMALIZERS
from imgnorm._estimators.jitter import JitterNormalizer
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.mean_image import MeanImageSubtractor
from imgnorm._persistence.state import describe_state, restore_state
from imgnorm._persistence.values import decode, encode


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

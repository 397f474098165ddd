"""A normaliser's ``"fitted"`` and ``"internal"`` sections, and whether they agree."""

from typing import Any

import numpy as np

from imgnorm._core.saved import (
    check_keys,
    read_count,
    read_numbers,
    statistics_from_plain,
    statistics_to_plain,
)
from imgnorm._core.warnings import warn
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.mean_image import MeanImageSubtractor
from imgnorm._persistence.values import decode, encode

_CHANNELS = ("n_features_in_", "feature_names_in_")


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
        normalizer._wanted().recipe,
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
            "recipe": normalizer._wanted().recipe,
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

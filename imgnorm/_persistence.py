"""Normalisers as strict, versioned JSON that runs no code."""

import json
import math
import os
from typing import Any

import numpy as np

from imgnorm._core.arrays import is_instance
from imgnorm._core.dtypes import OUTPUT_TYPES, parse_dtype
from imgnorm._core.saved import FORMAT_VERSION, check_format_version
from imgnorm._core.warnings import warn
from imgnorm._estimators.fixed import FixedNormalizer
from imgnorm._estimators.jitter import JitterNormalizer
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.mean_image import MeanImageSubtractor
from imgnorm._estimators.min_max import MinMaxNormalizer
from imgnorm._estimators.per_image import PerImageNormalizer
from imgnorm._estimators.pretrained import ImageNetNormalizer, VGG16MeanSubtractor
from imgnorm._estimators.z import ZNormalizer
from imgnorm._formats.atomic import atomic_write
from imgnorm._formats.json_text import read_json

_PIXELS = ("data_min_", "data_max_", "n_pixels_seen_")
# The only classes that a file can name, and the arrays that each has once it has learned.
_LEARNED: dict[Any, tuple[str, ...]] = {
    ZNormalizer: ("mean_", "var_", "std_", "scale_", *_PIXELS),
    MinMaxNormalizer: ("low_", "high_", *_PIXELS),
    MeanImageSubtractor: ("mean_image_",),
    FixedNormalizer: (),
    ImageNetNormalizer: (),
    VGG16MeanSubtractor: (),
    PerImageNormalizer: (),
    JitterNormalizer: (),
}
_CLASSES = {cls.__name__: cls for cls in _LEARNED}
_COUNTS = ("n_features_in_", "n_samples_seen_", "_n_draws")
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def save(normalizer: Any, path: str | os.PathLike[str]) -> None:
    """Write a normaliser as JSON, with all that ``partial_fit`` needs to go on.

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
    document = {"format": "imgnorm", "version": FORMAT_VERSION, **_describe(normalizer)}
    _build(document)  # never write what could not be read
    with atomic_write(path) as file:
        file.write(_to_text(document).encode() + b"\n")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a normaliser that ``save`` wrote. It builds only imgnorm's own classes.

    Parameters
    ----------
    path : str or path-like
        The file, in UTF-8 or UTF-16.

    Returns
    -------
    normaliser
    """
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != "imgnorm":
        raise ValueError(
            f"{path} is not a file from imgnorm.save. For a model's configuration, use "
            "FixedNormalizer.from_config."
        )
    check_format_version(document.get("version"), str(path))
    try:
        return _build(document)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot load {path}: {str(reason).rstrip('.')}. Correct it, or fit again."
        ) from None


def _describe(normalizer: Any) -> dict[str, Any]:
    if type(normalizer) not in _LEARNED:
        raise TypeError(
            f"save takes one of {', '.join(_CLASSES)}; got {type(normalizer).__name__}. "
            "Use joblib.dump for anything else."
        )
    state = normalizer.__getstate__()
    params = {name: state[name] for name in normalizer.get_params(deep=False)}
    if "dtype" in params:
        params["dtype"] = parse_dtype(params["dtype"], OUTPUT_TYPES)
    return {
        "class": type(normalizer).__name__,
        "params": {name: _encode(value, name) for name, value in params.items()},
        "fitted": {name: _encode(state[name], name) for name in normalizer._fitted_state()},
    }


def _encode(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        plain = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if plain else _encode(value.tolist(), name)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # as a string, since strict JSON has no such numbers
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_encode(item, name) for item in value]
    if isinstance(value, dict):
        return {key: _encode(item, name) for key, item in value.items()}
    if isinstance(value, os.PathLike) or is_instance(value, "torch", "device"):
        return str(value)
    if name.startswith("normalizer"):
        return _describe(value)
    raise TypeError(
        f"JSON cannot hold {name}={value!r:.80}. Pass plain values, or use joblib.dump."
    )


def _to_text(value: Any, indent: str = "") -> str:
    """With a line for each key, but not for each number."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value, allow_nan=False)
    inner = indent + "  "
    lines = [f"{inner}{json.dumps(key)}: {_to_text(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if isinstance(value, dict):
        return _build(value) if "class" in value else {k: _decode(v) for k, v in value.items()}
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def _build(document: dict[str, Any]) -> Any:
    if unknown := document.keys() - {"format", "version", "class", "params", "fitted"}:
        raise ValueError(f"{sorted(unknown)} are not keys of this format")
    if document["class"] not in _CLASSES:
        raise ValueError(f"class must be one of {', '.join(_CLASSES)}; got {document['class']!r}")
    cls = _CLASSES[document["class"]]
    params = {name: _decode(value) for name, value in document["params"].items()}
    if isinstance(params.get("mean_image"), tuple):
        params["mean_image"] = _numbers("mean_image", params["mean_image"])
    normalizer = cls(**params)
    fitted = {name: _attribute(name, _decode(value)) for name, value in document["fitted"].items()}
    normalizer.__setstate__(fitted | {"_format_version": FORMAT_VERSION})
    _check_fitted(normalizer, fitted)
    _check_parameters(normalizer)
    return normalizer


def _attribute(name: str, value: Any) -> Any:
    if name in _COUNTS:
        if type(value) is not int or value < (name == "n_features_in_"):
            raise ValueError(f"{name} must be a count; got {value!r}")
        return value
    if name == "feature_names_in_":
        return np.array(value, dtype=object)
    if name in ("_summary", "_order_unknown", "normalizer_"):
        return value
    if not any(name in names for names in _LEARNED.values()):
        raise ValueError(f"{name!r} is not a fitted attribute")
    array = _numbers(name, value)
    return array if name == "n_pixels_seen_" else array.astype(np.float64)


def _numbers(name: str, value: Any) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "iuf" or np.isinf(array).any():
        raise ValueError(f"{name} must hold finite numbers; got {value!r:.80}")
    return array


def _check_fitted(normalizer: Any, fitted: dict[str, Any]) -> None:
    arrays = {n: v for n, v in fitted.items() if isinstance(v, np.ndarray)}
    if isinstance(normalizer, Learner) and fitted:
        needed = {"n_features_in_", *_LEARNED[type(normalizer)]}
        if getattr(normalizer, "mean_image", None) is None:
            needed |= {"_summary", "n_samples_seen_"}
        if missing := needed - fitted.keys():
            raise ValueError(f"the fitted state lacks {sorted(missing)}")
    for name, array in arrays.items():
        flat = name == "mean_image_" or array.ndim == 1
        if not flat or array.shape[:1] != (fitted["n_features_in_"],):
            raise ValueError(
                f"{name} has shape {array.shape}, for {fitted['n_features_in_']} channels"
            )
        if name in ("var_", "std_", "n_pixels_seen_") and (array < 0).any():
            raise ValueError(f"{name} cannot be negative; got {array.tolist()}")
    if "scale_" in arrays:
        scale, std = arrays["scale_"], arrays["std_"]
        if (scale <= 0).any():
            raise ValueError(f"scale_ must be positive; got {scale.tolist()}")
        if ((std > 0) & (scale != std)).any():
            warn("std_ and scale_ differ in this normaliser. transform divides by scale_.")
    for low, high in (("low_", "high_"), ("data_min_", "data_max_")):
        if low in arrays and (arrays[low] > arrays[high]).any():
            raise ValueError(f"{low} cannot be above {high}")
    if "_summary" in fitted:
        summary = normalizer._summary
        if summary.n_channels != fitted["n_features_in_"] or not summary.statistics:
            raise ValueError("_summary does not match the fitted attributes")


def _check_parameters(normalizer: Any) -> None:
    """Without needing any statistics, any device, or the file of a mean image."""
    if isinstance(normalizer, JitterNormalizer):
        normalizer._jitter()
        if type(normalizer._inner()) is not type(normalizer.normalizer):
            raise ValueError("normalizer_ must be of the same class as normalizer")
    elif isinstance(normalizer, Learner):
        normalizer._survey()
    else:
        normalizer._plan()

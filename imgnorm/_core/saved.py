"""The saved form of a ``Summary``: plain dicts and arrays, so that classes can move."""

from collections.abc import Collection
from typing import Any

import numpy as np

from imgnorm._core.histogram import MAX_KEYS, Counts, Histogram
from imgnorm._core.moments import Moments
from imgnorm._core.pixel_sums import PixelSums
from imgnorm._core.summary import Summary

# Of pickles, JSON and state_dicts alike. Raise it, and migrate on loading, when their content
# changes; tests/fixtures keeps files of every version.
FORMAT_VERSION = 1


def check_format_version(version: Any, what: str) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{what} has the format version {version!r}; expected a positive integer.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved in format version {version}, but this imgnorm reads versions up "
            f"to {FORMAT_VERSION}. Upgrade scikit-imgnorm."
        )


def summary_to_plain(summary: Summary) -> dict[str, Any]:
    statistics = {name: part._asdict() for name, part in summary.statistics.items()}
    if "histogram" in statistics:
        tables = statistics["histogram"]["channels"]
        statistics["histogram"]["channels"] = [table._asdict() for table in tables]
    return {
        "n_images": summary.n_images,
        "n_channels": summary.n_channels,
        "recipe": summary.recipe,
        "grey": summary.grey,
        "depths": sorted(summary.depths),
        "statistics": statistics,
    }


def summary_from_plain(plain: dict[str, Any]) -> Summary:
    """Raises ValueError for what no fit could have produced."""
    n_images = read_count("n_images", plain["n_images"])
    n_channels = read_count("n_channels", plain["n_channels"], least=1)
    grey, depths = plain["grey"], plain["depths"]
    _require(grey is False or (grey is True and n_channels == 1), "grey is true or false")
    _require(
        isinstance(depths, list | tuple) and all(isinstance(depth, str) for depth in depths),
        "depths is a list of strings",
    )
    readers = {
        "pixels": _moments,
        "image_means": _moments,
        "image_spreads": _spreads,
        "histogram": _histogram,
        "pixel_sums": _pixel_sums,
    }
    check_keys("statistics", plain["statistics"], optional=readers)
    statistics = {
        name: readers[name](fields, n_channels) for name, fields in plain["statistics"].items()
    }
    depths = dict.fromkeys(depths, "the earlier data")
    return Summary(n_images, n_channels, statistics, plain["recipe"], grey, depths=depths)


def check_keys(
    name: str,
    mapping: Any,
    required: Collection[str] = (),
    optional: Collection[str] = (),
    *,
    open_ended: bool = False,
) -> None:
    if not isinstance(mapping, dict):
        raise ValueError(f"{name} must be keys and values, in braces; got {mapping!r:.80}.")
    known = list(dict.fromkeys([*required, *optional]))
    if not open_ended and (unknown := [key for key in mapping if key not in known]):
        cure = f"Its keys are {', '.join(known)}" if known else "It must be empty"
        raise ValueError(f"{name} cannot have {unknown}. {cure}.")
    if missing := [key for key in required if key not in mapping]:
        raise ValueError(f"{name} lacks {missing}. Restore what is missing, or fit again.")


def read_count(name: str, value: Any, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r:.80}.")
    return value


def read_numbers(name: str, value: Any) -> np.ndarray:
    """As float64. NumPy alone would take true, null and "1" for numbers."""
    if not isinstance(value, np.ndarray):
        value = np.array(value, dtype=object)
        if not set(map(type, value.ravel())) <= {int, float}:
            raise ValueError(
                f"{name} must hold numbers, in rows of one length; got {value.tolist()!r:.80}."
            )
    return value.astype(np.float64)


def _arrays(name: str, fields: Any, keys: Collection[str]) -> dict[str, np.ndarray]:
    check_keys(name, fields, keys)
    return {key: read_numbers(key, values) for key, values in fields.items()}


def _moments(fields: Any, n_channels: int) -> Moments:
    moments = Moments(**_arrays("a set of moments", fields, Moments._fields))
    _require(
        all(field.shape == (n_channels,) for field in moments),
        f"moments have a value for each of the {n_channels} channel(s)",
    )
    _require(np.isfinite(moments[:4]).all(), "moments are finite")
    _require((moments.weight >= 0).all(), "a number of pixels is never negative")
    _require((moments.squares >= 0).all(), "a variance is never negative")
    ordered = (moments.minimum <= moments.maximum) | (moments.weight == 0)
    _require(ordered.all(), "a minimum is never above its maximum")
    return moments


def _spreads(fields: Any, n_channels: int) -> Moments:
    spreads = _moments(fields, n_channels)
    _require(not (spreads.average() < 0).any(), "a variance is never negative")
    return spreads


def _histogram(fields: Any, n_channels: int) -> Histogram:
    check_keys("histogram", fields, Histogram._fields)
    tables, divisor = fields["channels"], read_numbers("divisor", fields["divisor"])
    _require(
        isinstance(tables, list | tuple) and len(tables) == n_channels,
        "a histogram has a table for each channel",
    )
    _require(divisor.ndim == 0 and 0 < divisor < np.inf, "a divisor is positive")
    return Histogram(tuple(map(_counts, tables)), float(divisor))


def _counts(fields: Any) -> Counts:
    check_keys("a histogram's table", fields, Counts._fields)
    keys, weights = (read_numbers(name, fields[name]) for name in ("keys", "weights"))
    shift = read_count("shift", fields["shift"])
    _require(shift <= 16, "a shift is from 0 to 16")
    _require(keys.shape == weights.shape == (keys.size,), "each key has one weight")
    _require(((keys == np.rint(keys)) & (abs(keys) <= 2**31 - 1)).all(), "keys are int32")
    _require(keys.size <= MAX_KEYS and (keys[:-1] < keys[1:]).all(), "keys are in order")
    _require((np.isfinite(weights) & (weights > 0)).all(), "weights are positive")
    return Counts(keys.astype(np.int32), weights, shift)


def _pixel_sums(fields: Any, n_channels: int) -> PixelSums:
    sums = PixelSums(**_arrays("pixel_sums", fields, PixelSums._fields))
    _require(
        sums.weight.shape == sums.total.shape and sums.total.shape[:1] == (n_channels,),
        f"pixel sums have the shape of an image of {n_channels} channel(s)",
    )
    _require(np.isfinite(sums).all(), "pixel sums are finite")
    _require((sums.weight >= 0).all(), "a number of pixels is never negative")
    return sums


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise ValueError(f"the statistics break the rule that {rule}. Restore them, or fit again.")

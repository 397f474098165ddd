"""The saved form of a ``Summary``: plain dicts and arrays, so that classes can move."""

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
    """Raises ValueError, TypeError or KeyError for what no fit could have produced."""
    n_images, n_channels = plain["n_images"], plain["n_channels"]
    _require(type(n_images) is int and n_images >= 0, "n_images must be a count")
    _require(type(n_channels) is int and n_channels > 0, "n_channels must be a count")
    _require(
        type(plain["recipe"]) is str and type(plain["grey"]) is bool, "recipe or grey is amiss"
    )
    readers = {
        "pixels": _moments,
        "image_means": _moments,
        "image_spreads": _moments,
        "histogram": _histogram,
        "pixel_sums": _pixel_sums,
    }
    statistics = {
        name: readers[name](fields, n_channels) for name, fields in plain["statistics"].items()
    }
    depths = dict.fromkeys(plain["depths"], "the earlier data")
    return Summary(n_images, n_channels, statistics, plain["recipe"], plain["grey"], depths=depths)


def _floats(fields: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(values, dtype=np.float64) for name, values in fields.items()}


def _moments(fields: dict[str, Any], n_channels: int) -> Moments:
    moments = Moments(**_floats(fields))
    _require(all(f.shape == (n_channels,) for f in moments), "moments need one value a channel")
    _require(np.isfinite(moments[:4]).all(), "moments must be finite")
    _require((moments.weight >= 0).all(), "a number of pixels cannot be negative")
    _require((moments.squares >= 0).all(), "a variance cannot be negative")
    ordered = (moments.minimum <= moments.maximum) | (moments.weight == 0)
    _require(ordered.all(), "a minimum cannot be above its maximum")
    return moments


def _histogram(fields: dict[str, Any], n_channels: int) -> Histogram:
    tables = tuple(
        Counts(np.array(t["keys"], np.int32), np.array(t["weights"], np.float64), t["shift"])
        for t in fields["channels"]
    )
    _require(len(tables) == n_channels, "a histogram needs one table a channel")
    for keys, weights, shift in tables:
        _require(keys.shape == weights.shape == (keys.size,), "each key needs one weight")
        _require(keys.size <= MAX_KEYS and (keys[:-1] < keys[1:]).all(), "keys must be in order")
        _require((np.isfinite(weights) & (weights > 0)).all(), "weights must be positive")
        _require(type(shift) is int and 0 <= shift <= 16, "a shift must be from 0 to 16")
    _require(0 < fields["divisor"] < np.inf, "a divisor must be positive")
    return Histogram(tables, float(fields["divisor"]))


def _pixel_sums(fields: dict[str, Any], n_channels: int) -> PixelSums:
    sums = PixelSums(**_floats(fields))
    same = sums.weight.shape == sums.total.shape and sums.total.shape[:1] == (n_channels,)
    _require(same, "pixel sums need the shape of an image")
    _require(np.isfinite(sums).all() and (sums.weight >= 0).all(), "pixel sums must be finite")
    return sums


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)

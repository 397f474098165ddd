"""Checks of parameters. Each returns the value in the one form that the rest of the code uses."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from imgnorm._core.arrays import to_numpy

Key = str | int | tuple[str | int, ...] | None
Interval = tuple[Any, Any]  # low and high: two floats, or two tuples with one for each channel


def check_key(value: Any) -> Key:
    """A list becomes a tuple, and stands for several even if it has one."""
    keys = list(value) if isinstance(value, list | tuple) else [value]
    if value is None:
        return None
    if not keys or not all(isinstance(k, str | Integral) and not isinstance(k, bool) for k in keys):
        raise ValueError(f"key must be a string, an index, or a list of them; got {value!r}.")
    plain = tuple(dict.fromkeys(str(key) if isinstance(key, str) else int(key) for key in keys))
    return plain if isinstance(value, list | tuple) else plain[0]


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_number(name: str, value: Any) -> float:
    """Any real number, NaN included. Integers stay exact."""
    if type(value) in (int, float):  # abstract classes are slow to test
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{name} must be a number; got {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def check_nodata(value: object) -> float | tuple[float, ...] | None:
    """A tuple only for several."""
    if not isinstance(value, list | tuple | np.ndarray):
        return None if value is None else check_number("nodata", value)
    listed = np.atleast_1d(value) if isinstance(value, np.ndarray) else value
    values = tuple([check_number("nodata", each) for each in listed])
    return values if len(values) > 1 else values[0] if values else None


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = check_number(name, value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        wanted = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be {wanted}, and finite; got {value!r}.")
    return float(number)


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return int(value)


def check_max_value(value: object) -> float | str | None:
    if value is None or (isinstance(value, str) and value == "auto"):
        return value
    try:
        return check_positive("max_value", value)
    except ValueError:
        raise ValueError(
            f"max_value must be None, 'auto' or a positive number; got {value!r}."
        ) from None


def check_numbers(name: str, value: object) -> np.ndarray:
    """An array-like of real numbers, as a float64 array of its own."""
    try:
        array = to_numpy(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers; got {value!r}.")
    return array.astype(np.float64)


def check_per_channel(name: str, value: object, *, positive: bool = False) -> np.ndarray:
    array = check_numbers(name, value)
    if array.shape[1:] == (1, 1):  # as written for broadcasting over (C, H, W)
        array = array[:, 0, 0]
    if array.ndim > 1 or array.size == 0:
        raise ValueError(
            f"{name} must be a number, or a flat list with one number for each channel; "
            f"got shape {array.shape}."
        )
    if not np.isfinite(array).all() or (positive and not (array > 0).all()):
        wanted = "positive and finite" if positive else "finite"
        raise ValueError(f"{name} must be {wanted}; got {array.tolist()}.")
    return array


def check_same_channels(mean: np.ndarray, std: np.ndarray) -> int | None:
    """The number of channels, or None if both are scalars."""
    if mean.ndim and std.ndim and len(mean) != len(std):
        raise ValueError(
            f"mean has {len(mean)} values but std has {len(std)}; give one for each channel."
        )
    return len(mean) if mean.ndim else len(std) if std.ndim else None


def check_interval(name: str, value: object, *, finite: bool = True) -> tuple[float, float]:
    pair = check_numbers(name, value)
    if pair.shape != (2,) or not pair[0] < pair[1] or (finite and np.isinf(pair).any()):
        raise ValueError(
            f"{name} must be two numbers, (low, high), with low < high; got {value!r}."
        )
    return float(pair[0]), float(pair[1])


def check_intervals(name: str, value: object, *, finite: bool = True) -> Interval:
    """One pair, or a pair for each channel, which gives a tuple of lows and one of highs."""
    pairs = check_numbers(name, value)
    if pairs.ndim != 2 or len(pairs) == 0:
        return check_interval(name, value, finite=finite)
    low, high = zip(
        *[check_interval(name, pair, finite=finite) for pair in pairs.tolist()], strict=True
    )
    return low, high


def check_percentiles(name: str, value: object) -> Interval:
    low, high = check_intervals(name, value)
    if np.min(low) < 0 or np.max(high) > 100:
        raise ValueError(f"{name} must be from 0 to 100; got {value!r}.")
    return low, high


def count_pairs(name: str, interval: Interval, n_channels: int | None) -> int | None:
    """The number of channels, which must have a pair each if there are several."""
    if not isinstance(interval[0], tuple):
        return n_channels
    if n_channels not in (None, len(interval[0])):
        raise ValueError(
            f"{name} has {len(interval[0])} pairs, but there are {n_channels} channel(s). "
            "Give one pair, or one for each channel."
        )
    return len(interval[0])


def check_orders(model_order: Any, input_order: Any) -> None:
    for name, order in (("model_order", model_order), ("input_order", input_order)):
        if order is not None and not (
            isinstance(order, str) and order.isupper() and len(set(order)) == len(order)
        ):
            raise ValueError(
                f"{name} must name each channel with a different capital letter, "
                f"such as 'RGB' or 'BGR'; got {order!r}."
            )
    if model_order and input_order and set(model_order) != set(input_order):
        raise ValueError(
            f"input_order must have the letters of the model's order, {model_order!r}; "
            f"got {input_order!r}."
        )

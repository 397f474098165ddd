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
    """Check ``key``. A list becomes a tuple, and stands for several keys even if it has one."""
    if value is None:
        return None
    is_list = isinstance(value, list | tuple)
    keys = list(value) if is_list else [value]
    if not keys or not all(map(_is_key, keys)):
        raise ValueError(f"key must be a string, an index, or a list of them; got {value!r}.")
    plain = [str(key) if isinstance(key, str) else int(key) for key in keys]
    if is_list:
        return tuple(dict.fromkeys(plain))  # without repeats
    return plain[0]


def _is_key(value: object) -> bool:
    """Tell whether a value is a string or an integer, and not a bool."""
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_number(name: str, value: Any) -> float:
    """Check for any real number, NaN included. Integers stay exact."""
    if type(value) in (int, float):  # abstract classes are slow to test
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{name} must be a number; got {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def check_nodata(value: object) -> float | tuple[float, ...] | None:
    """Check ``nodata``, and return None, one number, or a tuple of two or more."""
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        value = list(np.atleast_1d(value))
    if not isinstance(value, list | tuple):
        return check_number("nodata", value)
    values = tuple([check_number("nodata", each) for each in value])
    if len(values) == 0:
        return None
    if len(values) == 1:
        return values[0]
    return values


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = check_number(name, value)
    is_positive = 0 < number < math.inf
    if not (is_positive or (or_zero and number == 0)):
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
    """Check an array-like of real numbers, and return a copy of it in float64."""
    try:
        array = to_numpy(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers; got {value!r}.")
    return array.astype(np.float64)


def check_per_channel(name: str, value: object, *, positive: bool = False) -> np.ndarray:
    """Check for one finite number, or one for each channel."""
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
    """Return the number of channels that both agree on, or None if both are scalars."""
    if mean.ndim and std.ndim and len(mean) != len(std):
        raise ValueError(
            f"mean has {len(mean)} values but std has {len(std)}; give one for each channel."
        )
    if mean.ndim:
        return len(mean)
    if std.ndim:
        return len(std)
    return None


def check_interval(name: str, value: object, *, finite: bool = True) -> tuple[float, float]:
    """Check for one pair of numbers in ascending order."""
    pair = check_numbers(name, value)
    is_ascending_pair = pair.shape == (2,) and pair[0] < pair[1]
    if not is_ascending_pair or (finite and np.isinf(pair).any()):
        raise ValueError(
            f"{name} must be two numbers, (low, high), with low < high; got {value!r}."
        )
    return float(pair[0]), float(pair[1])


def check_intervals(name: str, value: object, *, finite: bool = True) -> Interval:
    """Check for one pair, or one for each channel, which give a tuple of lows and one of highs."""
    pairs = check_numbers(name, value)
    if pairs.ndim != 2 or len(pairs) == 0:
        return check_interval(name, value, finite=finite)
    checked = [check_interval(name, pair, finite=finite) for pair in pairs.tolist()]
    low, high = zip(*checked, strict=True)
    return low, high


def check_percentiles(name: str, value: object) -> Interval:
    low, high = check_intervals(name, value)
    if np.min(low) < 0 or np.max(high) > 100:
        raise ValueError(f"{name} must be from 0 to 100; got {value!r}.")
    return low, high


def count_pairs(name: str, interval: Interval, n_channels: int | None) -> int | None:
    """Return the number of channels, which an interval with a pair for each must agree with."""
    if not isinstance(interval[0], tuple):
        return n_channels
    if n_channels not in (None, len(interval[0])):
        raise ValueError(
            f"{name} has {len(interval[0])} pairs, but there are {n_channels} channel(s). "
            "Give one pair, or one for each channel."
        )
    return len(interval[0])


def check_orders(model_order: Any, input_order: Any) -> None:
    """Check that the orders of channels are well formed, and have the same letters."""
    for name, order in (("model_order", model_order), ("input_order", input_order)):
        if order is not None and not _is_order(order):
            raise ValueError(
                f"{name} must name each channel with a different capital letter, "
                f"such as 'RGB' or 'BGR'; got {order!r}."
            )
    if model_order and input_order and set(model_order) != set(input_order):
        raise ValueError(
            f"input_order must have the letters of the model's order, {model_order!r}; "
            f"got {input_order!r}."
        )


def _is_order(order: object) -> bool:
    """Tell whether a value is a string in capitals that repeats no letter."""
    return isinstance(order, str) and order.isupper() and len(set(order)) == len(order)

"""Keeping an estimator's plans, outside of it, for as long as nothing in it changes."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from imgnorm._core.arrays import is_tensor
from imgnorm._engine.plan import Plan
from imgnorm._estimators.step import Step

_plans: WeakKeyDictionary[Step, tuple[list[Any], dict[Any, Plan]]] = WeakKeyDictionary()
_IMMUTABLE = frozenset([type(None), bool, int, float, str])


def cached_plan(estimator: Step, key: Any, build: Callable[[], Plan]) -> Plan:
    snapshot = _snapshot(estimator)
    entry = _plans.get(estimator)
    if entry is None or entry[0] != snapshot:
        entry = _plans[estimator] = snapshot, {}
    plan = entry[1].get(key)
    if plan is None:
        plan = entry[1][key] = build()
    return plan


def _snapshot(value: Any) -> Any:
    """By value, so that even ``norm.mean_[0] = 0`` is noticed."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, Step):
        state = vars(value).copy()
        state.pop("_n_draws", None)
        return [type(value), *_snapshot(list(state.values()))]
    if isinstance(value, list | tuple):
        return [item if type(item) in _IMMUTABLE else _snapshot(item) for item in value]
    if is_tensor(value):  # reading one on a device would wait for it
        readable = value.is_cpu or value.is_inference()
        return value.tolist() if readable else (id(value), value._version)
    return _snapshot(np.asarray(value)) if hasattr(value, "__array__") else (type(value), value)

"""Keeping an estimator's plans, outside of it, for as long as nothing in it changes."""

import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from imgnorm._core.arrays import is_tensor
from imgnorm._core.statistics import Statistics
from imgnorm._engine.transform import Plan
from imgnorm._estimators.step import Step

IMMUTABLE_TYPES = frozenset([type(None), bool, int, float, str])


class _Snapshot:
    """An estimator's attributes, with copies of those that can change in place."""

    def __init__(self, estimator: Step) -> None:
        self.plans: dict[Any, Plan] = {}
        self._values = _attributes(estimator)
        self._arrays, self._steps, self._others = [], [], []
        for value in self._values:
            if type(value) is np.ndarray and value.dtype.kind in "fiu" and value.flags.c_contiguous:
                self._arrays.append((value, value.shape, bytearray(value.data)))
            elif isinstance(value, Step):
                self._steps.append((value, _Snapshot(value)))
            elif not _is_immutable(value):
                self._others.append((value, _by_value(value)))

    def matches(self, estimator: Step) -> bool:
        """Even ``norm.mean_[0] = 0`` is noticed."""
        values = _attributes(estimator)
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            return False
        for array, shape, content in self._arrays:
            if array.shape != shape or content != array.data:  # compared without a copy
                return False
        for step, snapshot in self._steps:
            if not snapshot.matches(step):
                return False
        return not self._others or all(_by_value(value) == copy for value, copy in self._others)


_snapshots: WeakKeyDictionary[Step, _Snapshot] = WeakKeyDictionary()


def cached_plan(estimator: Step, key: Any, build: Callable[[], Plan]) -> Plan:
    snapshot = _snapshots.get(estimator)
    if snapshot is None or not snapshot.matches(estimator):
        snapshot = _snapshots[estimator] = _Snapshot(estimator)
    plan = snapshot.plans.get(key)
    if plan is None:
        plan = snapshot.plans[key] = build()
    return plan


def _attributes(estimator: Step) -> list[Any]:
    attributes = vars(estimator).copy()
    attributes.pop("_n_draws", None)  # no plan depends on it
    return list(attributes.values())


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in IMMUTABLE_TYPES or isinstance(value, Statistics)


def _by_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [item if type(item) in IMMUTABLE_TYPES else _by_value(item) for item in value]
    if is_tensor(value):  # reading one on a device would wait for it
        return value.tolist() if value.is_cpu or value.is_inference() else value._version
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    return id(value)  # which the snapshot holds on to

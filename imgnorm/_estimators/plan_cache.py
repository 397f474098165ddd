"""Keeping an estimator's plans, outside of it, for as long as nothing in it changes."""

import operator
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from imgnorm._core.arrays import is_tensor
from imgnorm._core.statistics import Statistics
from imgnorm._engine.transform import Plan
from imgnorm._estimators.step import Step

IMMUTABLE_TYPES = frozenset([type(None), bool, int, float, str])
# No plan reads these.
_REPORTS = ("var_", "std_", "data_min_", "data_max_", "n_pixels_seen_", "_learned_with")


class _Snapshot:
    """An estimator's attributes, with copies of those that can change in place."""

    def __init__(self, estimator: Step) -> None:
        self.plans: dict[Hashable, Plan] = {}
        attributes = vars(estimator)
        self.values = list(attributes.values())
        self._arrays, self._steps, self._others = [], [], []
        for name, value in attributes.items():
            if name in _REPORTS:
                continue
            if type(value) is np.ndarray and value.dtype.kind in "fiu" and value.flags.c_contiguous:
                self._arrays.append((value, value.shape, bytearray(value.data)))
            elif isinstance(value, Step):
                self._steps.append((value, _Snapshot(value)))
            elif not is_immutable(value):
                self._others.append((value, _by_value(value)))
        self._file = getattr(estimator, "_file_to_read", lambda: None)()
        self._file_stamp = self._file and _stamp_of(self._file)

    def matches(self, estimator: Step) -> bool:
        """Even ``norm.mean_[0] = 0`` is noticed."""
        values = estimator.__dict__.values()
        if len(values) != len(self.values) or not all(map(operator.is_, values, self.values)):
            return False
        for array, shape, content in self._arrays:
            if content != array.data or array.shape != shape:  # compared without a copy
                return False
        for step, snapshot in self._steps:
            if not snapshot.matches(step):
                return False
        if self._file and self._file_stamp != _stamp_of(self._file):
            return False
        return not self._others or all(_by_value(value) == copy for value, copy in self._others)


_snapshots: WeakKeyDictionary[Step, _Snapshot] = WeakKeyDictionary()


def cached_plan(estimator: Step, key: Hashable, build: Callable[[], Plan]) -> Plan:
    snapshot = _snapshots.get(estimator)
    if snapshot is None or not snapshot.matches(estimator):
        snapshot = _snapshots[estimator] = _Snapshot(estimator)
    plan = snapshot.plans.get(key)
    if plan is None:
        plan = snapshot.plans[key] = build()
    return plan


@contextmanager
def keeping_plans(estimator: Step) -> Iterator[None]:
    """Around a change that no plan depends on, right after a plan has been asked for."""
    yield
    if snapshot := _snapshots.get(estimator):
        snapshot.values = list(vars(estimator).values())


def _stamp_of(path: str) -> object:
    """A file that is newer than the coarsest clock's tick could change again unseen."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    is_fresh = abs(time.time() - status.st_mtime) < 2
    return object() if is_fresh else (status.st_ino, status.st_size, status.st_mtime_ns)


def is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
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

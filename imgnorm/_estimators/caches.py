"""What is kept for an estimator between calls. It is outside the estimator, which must pickle."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter, is_
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._core.arrays import cache_put, is_tensor
from imgnorm._core.options import Options
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.stretch import Stretch
from imgnorm._engine.checks import History
from imgnorm._engine.measurements import FitSpec
from imgnorm._engine.transform import Plan
from imgnorm._estimators.step import State, Step

Settings = tuple[FitSpec, Options, Backend]

_IMMUTABLE_TYPES = frozenset([type(None), bool, int, float, str])
# No plan reads these.
_REPORTS = ("var_", "std_", "data_min_", "data_max_", "n_pixels_seen_", "_learned_with")


class _Snapshot:
    """An estimator's attributes, with copies of those that can change in place."""

    def __init__(self, estimator: Step) -> None:
        self.plans: dict[Hashable, Plan] = {}
        attributes = vars(estimator).copy()  # another thread may be deriving more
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
        if len(values) != len(self.values) or not all(map(is_, values, self.values)):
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


@dataclass
class Run:
    """Calls to ``partial_fit``, between which nothing else has changed the estimator."""

    params: tuple[object, ...]
    statistics: Statistics = NOTHING
    state: State = field(default_factory=dict)
    # By the form of X: a function that adds it to the statistics, if there is one.
    functions: dict[Hashable, Callable[..., Statistics] | None] = field(default_factory=dict)


_snapshots: WeakKeyDictionary[Step, _Snapshot] = WeakKeyDictionary()
_runs: WeakKeyDictionary[Step, Run] = WeakKeyDictionary()
_locks: WeakKeyDictionary[Step, "threading.RLock"] = WeakKeyDictionary()
_histories: WeakKeyDictionary[Step, tuple[object, History]] = WeakKeyDictionary()
_settings: dict[Hashable, Settings] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # the threads that held them are gone


def lock_of(estimator: Step) -> "threading.RLock":
    """Held through ``partial_fit``."""
    return _locks.get(estimator) or _locks.setdefault(estimator, threading.RLock())


def cached_plan(estimator: Step, key: Hashable, build: Callable[[], Plan]) -> Plan:
    """It is kept for as long as nothing in the estimator changes."""
    snapshot = _snapshots.get(estimator)
    if snapshot is None or not snapshot.matches(estimator):
        snapshot = _snapshots[estimator] = _Snapshot(estimator)
    plan = snapshot.plans.get(key)
    if plan is None:
        plan = snapshot.plans[key] = build()
    return plan


def history_of(estimator: Step, max_value: object) -> History:
    """Return what the estimator has been given so far. A new ``max_value`` starts it afresh."""
    if estimator not in _histories or _histories[estimator][0] != max_value:
        _histories[estimator] = (max_value, History())
    return _histories[estimator][1]


def keep_plans(estimator: Step) -> None:
    """After a change that no plan depends on, made right after a plan was asked for."""
    if snapshot := _snapshots.get(estimator):
        snapshot.values = list(vars(estimator).values())


def current_run(estimator: Step, statistics: Statistics) -> Run:
    """The one that left these statistics under the present parameters, or else a new one."""
    kind: type = type(estimator)
    run, params = _runs.get(estimator), _parameter_getter(kind)(estimator)
    if run is None or run.statistics is not statistics or not all(map(is_, params, run.params)):
        run = _runs[estimator] = Run(params)
    return run


def cached_settings(estimator: Step, key: Hashable, check: Callable[[], Settings]) -> Settings:
    """Checking parameters takes as long as measuring an image, so plain ones are checked once."""
    kind: type = type(estimator)
    params = _parameter_getter(kind)(estimator)
    key = (kind, key, params, tuple(map(type, params)))
    try:
        return _settings[key]
    except (KeyError, TypeError):  # a list or an array has no hash
        pass
    return cache_put(_settings, key, check()) if is_immutable(params) else check()


def have_same_params(a: Step, b: Step) -> bool:
    """Of one class. Two lists or arrays count as different."""
    kind: type = type(a)
    pairs = zip(*map(_parameter_getter(kind), (a, b)), strict=True)
    return all(x is y or (is_immutable((x, y)) and x == y) for x, y in pairs)


@lru_cache(maxsize=64)
def _parameter_getter(kind: type) -> Callable[[object], tuple[object, ...]]:
    return attrgetter(*[each.name for each in fields(kind)])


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
    return type(value) in _IMMUTABLE_TYPES or isinstance(value, Statistics | Stretch)


def _by_value(value: Any) -> object:
    if isinstance(value, list | tuple):
        return [item if type(item) in _IMMUTABLE_TYPES else _by_value(item) for item in value]
    if is_tensor(value):  # reading one on a device would wait for it
        return value.tolist() if value.is_cpu or value.is_inference() else value._version
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    return id(value)  # which the snapshot holds on to

"""What is kept for an estimator between calls: plans, locks and checked settings.

It is held outside the estimator, by weak references, so that pickles and copies have none of it.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter, is_
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast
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
AnyStep = TypeVar("AnyStep", bound=Step)

_IMMUTABLE_TYPES = frozenset([type(None), bool, int, float, str])
# No plan reads these attributes, so an edit inside them need not be noticed.
_REPORTS = ("var_", "std_", "data_min_", "data_max_", "n_pixels_seen_", "_learned_with")
# FAT, the coarsest file system in use, records the time of a change to this many seconds.
_FILE_CLOCK_TICK = 2


class _Snapshot:
    """An estimator's attributes at one moment, and the plans that were built from them.

    It holds copies of the attributes that can change in place, so that even an edit such as
    ``norm.mean_[0] = 0`` is noticed.
    """

    def __init__(self, estimator: Step) -> None:
        self.plans: dict[Hashable, Plan] = {}
        attributes = vars(estimator).copy()  # another thread may be deriving more
        self.values = list(attributes.values())

        self._arrays = []
        self._steps = []
        self._others = []
        for name, value in attributes.items():
            if name in _REPORTS:
                continue
            if _is_contiguous_numbers(value):
                self._arrays.append((value, value.shape, bytearray(value.data)))
            elif isinstance(value, Step):
                self._steps.append((value, _Snapshot(value)))
            elif not is_immutable(value):
                self._others.append((value, _comparable_copy(value)))

        self._file = None
        if hasattr(estimator, "_file_to_read"):
            self._file = estimator._file_to_read()
        self._file_stamp = _stamp_of(self._file) if self._file else None

    def matches(self, estimator: Step) -> bool:
        """Tell whether the estimator is as it was. This runs in every call of transform."""
        values = estimator.__dict__.values()
        if len(values) != len(self.values) or not all(map(is_, values, self.values)):
            return False
        for array, shape, content in self._arrays:
            if content != array.data or array.shape != shape:  # compared without a copy
                return False
        for step, snapshot in self._steps:
            if not snapshot.matches(step):
                return False
        for value, earlier in self._others:
            if _comparable_copy(value) != earlier:
                return False
        return not self._file or self._file_stamp == _stamp_of(self._file)


@dataclass
class Run:
    """A series of calls to ``partial_fit``, between which nothing else changed the estimator."""

    params: tuple[object, ...]
    statistics: Statistics = NOTHING
    # The fitted attributes that are the same after every call, such as the number of channels.
    state: State = field(default_factory=dict)
    # For each shape, strides and type of X: a fast function that adds it, if there is one.
    functions: dict[Hashable, Callable[..., Statistics] | None] = field(default_factory=dict)


class _Merge(NamedTuple):
    """A merged normaliser, and what it was made from."""

    merged: Step
    params: _Snapshot  # of the normaliser that gave it its parameters
    parts: list[Statistics]


_snapshots: WeakKeyDictionary[Step, _Snapshot] = WeakKeyDictionary()
_runs: WeakKeyDictionary[Step, Run] = WeakKeyDictionary()
_locks: WeakKeyDictionary[Step, "threading.RLock"] = WeakKeyDictionary()
_histories: WeakKeyDictionary[Step, tuple[object, History]] = WeakKeyDictionary()
_merges: WeakKeyDictionary[Step, _Merge] = WeakKeyDictionary()
_settings: dict[Hashable, Settings] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # the threads that held them are gone


def lock_of(estimator: Step) -> "threading.RLock":
    """Return the lock that makes threads take turns in this estimator's ``partial_fit``."""
    return _locks.get(estimator) or _locks.setdefault(estimator, threading.RLock())


def cached_plan(estimator: Step, key: Hashable, build: Callable[[], Plan]) -> Plan:
    """Return the plan under ``key``. It is built again once anything in the estimator changes."""
    snapshot = _snapshots.get(estimator)
    if snapshot is None or not snapshot.matches(estimator):
        snapshot = _Snapshot(estimator)
        _snapshots[estimator] = snapshot
    plan = snapshot.plans.get(key)
    if plan is None:
        plan = build()
        snapshot.plans[key] = plan
    return plan


def cached_merge(
    owner: Step, template: AnyStep, parts: list[Statistics], merge: Callable[[], AnyStep]
) -> AnyStep:
    """Return the result of ``merge``, which is called again once the template or a part changes.

    Statistics never change in place, so their identity shows that, even for thousands of parts.
    """
    kept = _merges.get(owner)
    if kept is not None:
        has_same_params = type(template) is type(kept.merged) and kept.params.matches(template)
        has_same_parts = len(parts) == len(kept.parts) and all(map(is_, parts, kept.parts))
        if has_same_params and has_same_parts:
            return cast(AnyStep, kept.merged)
    merged = merge()
    _merges[owner] = _Merge(merged, _Snapshot(template), parts)
    return merged


def history_of(estimator: Step, max_value: object) -> History:
    """Return what the estimator has been given so far. A new ``max_value`` starts it afresh."""
    if estimator not in _histories or _histories[estimator][0] != max_value:
        _histories[estimator] = (max_value, History())
    return _histories[estimator][1]


def keep_plans(estimator: Step) -> None:
    """Keep the plans through a change of an attribute that none of them depends on.

    Call it only right after asking for a plan, or it would also hide an earlier change.
    """
    snapshot = _snapshots.get(estimator)
    if snapshot is not None:
        snapshot.values = list(vars(estimator).values())


def current_run(estimator: Step, statistics: Statistics) -> Run:
    """Return the run that left these statistics under the present parameters, or start one."""
    kind: type = type(estimator)
    params = _parameter_getter(kind)(estimator)
    run = _runs.get(estimator)
    if run is None or run.statistics is not statistics or not all(map(is_, params, run.params)):
        run = Run(params)
        _runs[estimator] = run
    return run


def cached_settings(estimator: Step, key: Hashable, check: Callable[[], Settings]) -> Settings:
    """Return the result of ``check``, which is called only once for immutable parameters.

    Checking the parameters takes as long as measuring a small image.
    """
    kind: type = type(estimator)
    params = _parameter_getter(kind)(estimator)
    # The types are part of the key because 1 equals True, and only one of them may be valid.
    key = (kind, key, params, tuple(map(type, params)))
    try:
        return _settings[key]
    except (KeyError, TypeError):  # a list or an array has no hash
        pass
    if not is_immutable(params):
        return check()
    return cache_put(_settings, key, check())


def have_same_params(a: Step, b: Step) -> bool:
    """Tell whether two estimators of one class are sure to have the same parameters.

    Lists and arrays are not compared, so two of them count as different.
    """
    kind: type = type(a)
    get_params = _parameter_getter(kind)
    for ours, theirs in zip(get_params(a), get_params(b), strict=True):
        if ours is theirs:
            continue
        if not is_immutable((ours, theirs)) or ours != theirs:
            return False
    return True


@lru_cache(maxsize=64)
def _parameter_getter(kind: type) -> Callable[[object], tuple[object, ...]]:
    """Make a function that reads a class's parameters, far faster than ``get_params``."""
    return attrgetter(*[each.name for each in fields(kind)])


def _stamp_of(path: str) -> object:
    """Return a value that differs once the file has changed."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    if abs(time.time() - status.st_mtime) < _FILE_CLOCK_TICK:
        # It could change again and keep its time, so this stamp equals no other.
        return object()
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_immutable(value: object) -> bool:
    """Tell whether a value is known never to change in place."""
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return type(value) in _IMMUTABLE_TYPES or isinstance(value, Statistics | Stretch)


def _is_contiguous_numbers(value: object) -> bool:
    """Tell whether a value is an array whose memory can be compared as it lies."""
    return type(value) is np.ndarray and value.dtype.kind in "fiu" and value.flags.c_contiguous


def _comparable_copy(value: Any) -> object:
    """Return something that is equal to a later result only if the value has not changed."""
    if isinstance(value, list | tuple):
        return [
            item if type(item) in _IMMUTABLE_TYPES else _comparable_copy(item) for item in value
        ]
    if is_tensor(value):
        if value.is_cpu or value.is_inference():
            return value.tolist()
        # Reading it would wait for the device, so go by torch's count of writes to it.
        return value._version
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype, array.tobytes()
    return id(value)  # The snapshot keeps the value alive, so no other can get its id.

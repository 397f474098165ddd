"""A small thread pool for kernels that release the GIL."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import joblib

Task = TypeVar("Task")


@cache
def _pool() -> ThreadPoolExecutor:
    # Threads start on demand, so the ceiling costs nothing.
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="imgnorm")


@cache
def _usable_cores() -> int:
    return joblib.cpu_count()


def _forget_parent() -> None:
    _pool.cache_clear()  # its threads did not come along
    _usable_cores.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def default_thread_count() -> int:
    """The usable cores, at most ``OMP_NUM_THREADS``; one in a DataLoader worker."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info is not None and get_worker_info() is not None:
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        return min(int(limit), _usable_cores())
    return _usable_cores()


def run_tasks(work: Callable[[Task], object], tasks: Iterable[Task], n_threads: int) -> None:
    """Do every task, on this thread and ``n_threads - 1`` others.

    After an error or Ctrl-C no new task starts, and none is still running when this returns.
    """
    if n_threads == 1:
        for task in tasks:
            work(task)
        return
    remaining, lock, stopped = iter(tasks), threading.Lock(), False

    def drain() -> None:
        nonlocal stopped
        try:
            while not stopped:
                with lock:
                    task = next(remaining, None)
                if task is None:
                    return
                work(task)
        finally:
            stopped = True

    helpers = []
    try:
        for _ in range(n_threads - 1):
            try:
                helpers.append(_pool().submit(drain))
            except RuntimeError:  # the interpreter is shutting down, or has no thread to spare
                break
        drain()
    finally:
        stopped = True
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error

"""A small thread pool for kernels that release the GIL."""

import os
import sys
import threading
from _thread import LockType
from collections.abc import Callable, Iterable
from functools import cache, partial
from queue import SimpleQueue
from typing import TypeVar

import joblib

Task = TypeVar("Task")
_Inbox = SimpleQueue[Callable[[], None]]

# The inboxes of the threads that no call is using. With an executor's futures instead,
# a batch of 32 images takes 5 to 9% longer.
_idle: list[_Inbox] = []


@cache
def _usable_cores() -> int:
    return joblib.cpu_count()


def _forget_parent() -> None:
    _idle.clear()  # the threads did not come along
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
    if n_threads == 1 or sys.is_finalizing():  # when a new thread would never start
        for task in tasks:
            work(task)
        return
    remaining, taking, stopped = iter(tasks), threading.Lock(), False
    errors: list[BaseException] = []

    def drain() -> None:
        nonlocal stopped
        try:
            while not stopped:
                with taking:
                    task = next(remaining, None)
                if task is None:
                    return
                work(task)
        finally:
            stopped = True

    def assist(busy: LockType) -> None:
        with busy:
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    helpers = []
    try:
        for _ in range(n_threads - 1):
            try:
                inbox, busy = _borrow_thread(), threading.Lock()
            except RuntimeError:  # no thread is to be had
                break
            helpers.append((inbox, busy))
            inbox.put(partial(assist, busy))
        drain()
    finally:
        stopped = True
        _return_threads(helpers)
        # A thread that has yet to wake holds these, and would keep the arrays alive.
        work = remaining = None  # type: ignore[assignment]
    if errors:
        raise errors[0]


def _borrow_thread() -> _Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox = _Inbox()
    threading.Thread(target=_serve, args=[inbox], name="imgnorm", daemon=True).start()
    return inbox


def _return_threads(helpers: list[tuple[_Inbox, LockType]]) -> None:
    """Wait for those that are working, through Ctrl-C too: they may be writing to an array."""
    try:
        while helpers:
            with helpers[-1][1]:
                _idle.append(helpers.pop()[0])
    except KeyboardInterrupt:
        _return_threads(helpers)
        raise


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()

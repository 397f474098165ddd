"""A small thread pool for kernels that release the GIL.

Unlike an executor, it lets the calling thread work too, takes tasks lazily from an iterator, and
never returns while a task is still writing to an array. With an executor's futures, a batch of
32 images also takes 5 to 9% longer.
"""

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

# Each thread of the pool runs the functions that are put in its inbox.
_Inbox = SimpleQueue[Callable[[], None]]

# The inboxes of the threads that no call is using.
_idle: list[_Inbox] = []


@cache
def _usable_cores() -> int:
    """Count the cores that this process may use, given its affinity and its container's limits."""
    return joblib.cpu_count()


def _reset_after_fork() -> None:
    """Forget the parent's threads, which a forked child lacks, and its number of cores."""
    _idle.clear()
    _usable_cores.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def default_thread_count() -> int:
    """Return the number of usable cores, but at most ``OMP_NUM_THREADS``.

    In a DataLoader worker return 1, because the other workers are using the other cores.
    """
    # If torch has not been imported, this is no worker, and importing it would take seconds.
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info is not None and get_worker_info() is not None:
        return 1
    # The variable may list a number for each level of nesting. The first is the outermost.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        return min(int(limit), _usable_cores())
    return _usable_cores()


def run_tasks(work: Callable[[Task], object], tasks: Iterable[Task], n_threads: int) -> None:
    """Call ``work`` on every task, using this thread and ``n_threads - 1`` others.

    After an error or Ctrl-C no new task starts, and none is still running when this returns.
    """
    # While the interpreter shuts down, a new thread would never start.
    if n_threads == 1 or sys.is_finalizing():
        for task in tasks:
            work(task)
        return

    remaining = iter(tasks)
    iterator_lock = threading.Lock()
    stopped = False
    errors: list[BaseException] = []

    def work_until_stopped() -> None:
        """Take tasks until none is left or one fails. Either way, tell the others to stop."""
        nonlocal stopped
        try:
            while not stopped:
                with iterator_lock:
                    task = next(remaining, None)
                if task is None:
                    return
                work(task)
        finally:
            stopped = True

    def work_on_pool_thread(busy: LockType) -> None:
        """Take tasks while holding ``busy``, and save any error for the calling thread to raise."""
        with busy:
            try:
                work_until_stopped()
            except BaseException as error:
                errors.append(error)

    borrowed = []
    try:
        for _ in range(n_threads - 1):
            try:
                inbox = _borrow_thread()
            except RuntimeError:  # the system allows no more threads, so do with fewer
                break
            busy = threading.Lock()
            borrowed.append((inbox, busy))
            inbox.put(partial(work_on_pool_thread, busy))
        work_until_stopped()
    finally:
        stopped = True
        _return_threads(borrowed)
        # A thread that has yet to wake can reach these two, and would keep the arrays alive.
        work = remaining = None  # type: ignore[assignment]
    if errors:
        raise errors[0]


def _borrow_thread() -> _Inbox:
    """Return the inbox of an idle thread, starting a new thread if none is idle."""
    try:
        return _idle.pop()
    except IndexError:
        inbox = _Inbox()
    threading.Thread(target=_serve, args=[inbox], name="imgnorm", daemon=True).start()
    return inbox


def _return_threads(borrowed: list[tuple[_Inbox, LockType]]) -> None:
    """Wait until each borrowed thread has released its lock, and mark it as idle.

    Ctrl-C is raised only after the wait, because a thread may still be writing to an array.
    """
    try:
        while borrowed:
            inbox, busy = borrowed[-1]
            with busy:
                borrowed.pop()
                _idle.append(inbox)
    except KeyboardInterrupt:
        _return_threads(borrowed)
        raise


def _serve(inbox: _Inbox) -> None:
    """Run each function that arrives in the inbox, for as long as the process lives."""
    while True:
        job = inbox.get()
        job()
        del job  # it must not keep anything alive while this thread waits

"""An ordered map on threads, with a bound on the memory that it holds."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Reserve = Callable[[int], None]

_AHEAD_PER_THREAD = 8
_PATIENCE_SECONDS = 0.5


def ordered_map(
    function: Callable[[Item, Reserve], Result],
    items: Sequence[Item],
    n_threads: int,
    budget: int,
) -> Generator[Result, None, None]:
    """Yield ``function(item, reserve)`` for each item, in order, working ahead on threads.

    ``function`` calls ``reserve(nbytes)`` before it allocates. The call waits until the results
    not yet yielded would fit in ``budget`` bytes, or until its own is the next one due. An
    executor cannot do this, since an image's size is known only once its task has started.
    """
    n_threads = min(n_threads, len(items))
    if n_threads <= 1:
        for item in items:
            yield function(item, lambda nbytes: None)
        return

    queue = _Queue(function, items, n_threads * _AHEAD_PER_THREAD, budget)
    threads = []
    try:
        for _ in range(n_threads):
            thread = threading.Thread(target=queue.work, name="imgnorm-decode", daemon=True)
            thread.start()
            threads.append(thread)
        for _ in items:
            yield queue.take()
    finally:
        queue.stop()
        # A decoder cannot be interrupted, and Ctrl-C should not wait for a huge file.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():  # Any thread may collect a generator.
                thread.join(max(0, deadline - time.monotonic()))


class _Stopped(BaseException):
    """Unwinds a worker whose result is no longer wanted."""


class _Failure(NamedTuple):
    """An exception that was raised, as against one that was returned."""

    error: BaseException


class _Queue(Generic[Item, Result]):
    def __init__(
        self,
        function: Callable[[Item, Reserve], Result],
        items: Sequence[Item],
        max_ahead: int,
        budget: int,
    ) -> None:
        self._function, self._items = function, items
        self._max_ahead, self._budget = max_ahead, budget
        self._n_started = self._n_taken = 0
        self._reserved: dict[int, int] = {}
        self._results: dict[int, Result | _Failure] = {}
        self._is_stopped = False
        lock = threading.RLock()
        self._has_room = threading.Condition(lock)
        self._has_result = threading.Condition(lock)

    def work(self) -> None:
        while (index := self._claim()) is not None:
            try:
                self._put(index, self._function(self._items[index], partial(self._reserve, index)))
            except BaseException as error:
                self._put(index, _Failure(error))

    def take(self) -> Result:
        with self._has_result:
            while self._n_taken not in self._results:
                self._has_result.wait(_PATIENCE_SECONDS)  # Timed, or Windows ignores Ctrl-C.
            result = self._results.pop(self._n_taken)
            self._reserved.pop(self._n_taken, None)
            self._n_taken += 1
            self._has_room.notify_all()
        if isinstance(result, _Failure):
            raise result.error
        return result

    def stop(self) -> None:
        with self._has_room:
            self._is_stopped = True
            self._results.clear()
            self._has_room.notify_all()

    def _claim(self) -> int | None:
        with self._has_room:
            while not self._is_stopped and self._n_started < len(self._items):
                if self._n_started < self._n_taken + self._max_ahead:
                    self._n_started += 1
                    return self._n_started - 1
                self._has_room.wait()
        return None

    def _reserve(self, index: int, nbytes: int) -> None:
        with self._has_room:
            self._reserved.pop(index, None)  # A later estimate replaces an earlier one.
            while not self._is_stopped:
                if index == self._n_taken or sum(self._reserved.values()) + nbytes <= self._budget:
                    self._reserved[index] = nbytes
                    return
                self._has_room.wait()
        raise _Stopped

    def _put(self, index: int, result: Result | _Failure) -> None:
        with self._has_result:
            self._results[index] = result
            if index == self._n_taken:
                self._has_result.notify()

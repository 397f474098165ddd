"""An ordered map on threads, with a bound on the memory that it holds.

Python waits at exit for a ``ThreadPoolExecutor``'s threads. Here one may be waiting for a slow
file, or for room that an abandoned generator will never make, so these are daemon threads.
"""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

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
    fetch: Callable[[Item], None] | None = None,
) -> Generator[Result, None, None]:
    """Yield ``function(item, reserve)`` for each item, in order, working ahead on threads.

    ``function`` calls ``reserve(nbytes)`` before it allocates. The call waits until the results
    not yet yielded would fit in ``budget`` bytes, or until its own is the next one due.

    ``fetch`` does ahead of ``function`` the part of its work that is quick only in the items'
    order. It must not raise.
    """
    n_threads = min(n_threads, len(items))
    if n_threads <= 1:
        for item in items:
            yield function(item, lambda nbytes: None)
        return

    room, n_ahead = _Budget(budget), min(n_threads * _AHEAD_PER_THREAD, len(items))
    indices = SimpleQueue[int]()
    outcomes = [SimpleQueue[Any]() for _ in range(n_ahead)]  # Used in rotation.
    turn = threading.Lock()

    def next_index() -> int:
        if fetch is None:
            return indices.get()
        with turn:
            if (index := indices.get()) < len(items) and not room.is_stopped:
                fetch(items[index])
            return index

    def work() -> None:
        while (index := next_index()) < len(items) and not room.is_stopped:
            deliver = outcomes[index % n_ahead].put
            try:
                deliver((function(items[index], partial(room.reserve, index)), None))
            except BaseException as error:
                deliver((None, error))

    def take(index: int) -> Result:
        outcome = None
        while outcome is None:
            with suppress(Empty):  # Timed, or Windows ignores Ctrl-C.
                outcome = outcomes[index % n_ahead].get(timeout=_PATIENCE_SECONDS)
        result, error = outcome
        if error is not None:
            raise error
        room.release_oldest()
        indices.put(index + n_ahead)
        return result

    threads = []
    try:
        for index in range(n_ahead):
            indices.put(index)
        for _ in range(n_threads):
            thread = threading.Thread(target=work, name="imgnorm-decode", daemon=True)
            thread.start()
            threads.append(thread)
        for index in range(len(items)):
            yield take(index)
    finally:
        room.stop()
        for _ in range(n_threads):
            indices.put(len(items))  # Wakes an idle thread, to end it.
        # A decoder cannot be interrupted, and Ctrl-C should not wait for a huge file.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():  # Any thread may collect a generator.
                thread.join(max(0, deadline - time.monotonic()))


class _Budget:
    """The bytes reserved for results that have not been yielded, by the index of their item."""

    def __init__(self, nbytes: int) -> None:
        self._limit, self._oldest, self.is_stopped = nbytes, 0, False
        self._reserved: dict[int, int] = {}
        self._changed = threading.Condition()

    def reserve(self, index: int, nbytes: int) -> None:
        with self._changed:
            self._reserved.pop(index, None)  # A later estimate replaces an earlier one.
            while not self.is_stopped:
                if index == self._oldest or sum(self._reserved.values()) + nbytes <= self._limit:
                    self._reserved[index] = nbytes
                    return
                self._changed.wait()
        raise GeneratorExit  # Unwinds the worker, whose result is no longer wanted.

    def release_oldest(self) -> None:
        with self._changed:
            self._reserved.pop(self._oldest, None)
            self._oldest += 1
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.is_stopped = True
            self._changed.notify_all()

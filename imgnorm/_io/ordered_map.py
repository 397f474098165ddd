"""Mapping a function over items on threads, with the results in order and in bounded memory.

``ThreadPoolExecutor`` does not serve, because Python waits at exit for its threads. Here a thread
may be waiting for a slow file, or for room that an abandoned generator will never make. So these
are daemon threads.
"""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Called with a number of bytes before they are allocated. It waits until there is room for them.
Reserve = Callable[[int], None]

# Each thread may get this many items ahead, so that one slow item does not leave the rest idle.
_ITEMS_AHEAD_PER_THREAD = 8
# No single wait is longer than this, so that Ctrl-C takes effect soon. Windows ignores it during a
# wait without a timeout.
_MAX_WAIT_SECONDS = 0.5
# While one thread works alone, this is how often we check whether it needs help.
_RECHECK_SECONDS = 0.003


def reserve_nothing(nbytes: int) -> None:
    """Stand in for a ``Reserve`` where no other work competes for memory."""


def ordered_map(
    function: Callable[[Item, Reserve], Result],
    items: Sequence[Item],
    n_threads: int,
    budget: int,
    fetch: Callable[[Item], None] = lambda item: None,
    is_quick: Callable[[], bool] = lambda: False,
) -> Generator[Result, None, None]:
    """Yield ``function(item, reserve)`` for each item, in order, working ahead on threads.

    Parameters
    ----------
    function : callable
        It calls ``reserve(nbytes)`` before it allocates. That call waits until all the results
        that are not yet yielded would fit in the budget, or until its own is the next one due.
    items : sequence
        The items.
    n_threads : int
        The most threads to start. With one, the work is done on the caller's thread.
    budget : int
        The bytes that the waiting results may take.
    fetch : callable, optional
        It is called before ``function``, for one item at a time and in their order. It does any
        work that is quick only in that order, such as reading a compressed tar. It must not raise.
    is_quick : callable, optional
        For as long as it returns True, only one thread works.
    """
    n_threads = min(n_threads, len(items))
    if n_threads <= 1:
        for item in items:
            yield function(item, reserve_nothing)
        return

    workers = _Workers(function, items, n_threads, budget, fetch, is_quick)
    try:
        for index in range(len(items)):
            yield workers.take_result(index)
    finally:
        workers.stop()


class _Workers(Generic[Item, Result]):
    """The threads of one ``ordered_map``, and the queues between them and the caller.

    Only a window of the items is offered to the threads at a time. It moves on by one item whenever
    the caller takes a result. An index past the last item tells a thread to end.
    """

    def __init__(
        self,
        function: Callable[[Item, Reserve], Result],
        items: Sequence[Item],
        n_threads: int,
        budget: int,
        fetch: Callable[[Item], None],
        is_quick: Callable[[], bool],
    ) -> None:
        self._function = function
        self._items = items
        self._n_threads = n_threads
        self._budget = _Budget(budget)
        self._fetch = fetch
        self._is_quick = is_quick
        self._threads: list[threading.Thread] = []
        self._fetch_lock = threading.Lock()

        self._window = min(n_threads * _ITEMS_AHEAD_PER_THREAD, len(items))
        self._offered = SimpleQueue[int]()
        for index in range(self._window):
            self._offered.put(index)
        # Each item in the window has a queue for its result or its error. The queues are reused.
        self._outcomes = [SimpleQueue[Any]() for _ in range(self._window)]

    def take_result(self, index: int) -> Result:
        """Wait for the result of the oldest item, at ``index``, or raise the error that it met."""
        outcome = None
        while outcome is None:
            timeout = _MAX_WAIT_SECONDS
            if len(self._threads) < self._n_threads:
                self._start_threads()
                timeout = _RECHECK_SECONDS
            with suppress(Empty):
                outcome = self._outcomes[index % self._window].get(timeout=timeout)

        result, error = outcome
        if error is not None:
            raise error
        self._budget.release_oldest()
        self._offered.put(index + self._window)
        return result

    def stop(self) -> None:
        """Tell every thread to end, and wait briefly for them."""
        self._budget.stop()
        for _ in range(self._n_threads):
            self._offered.put(len(self._items))

        # A decoder cannot be interrupted, and Ctrl-C should not have to wait for a huge file.
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        for thread in self._threads:
            # The garbage collector may close the generator on any thread, even one of these.
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _start_threads(self) -> None:
        """Start the first thread, and then all the others unless one is quick enough alone."""
        while len(self._threads) < self._n_threads:
            if self._threads and self._is_quick():
                return
            thread = threading.Thread(target=self._work, name="imgnorm-decode", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _work(self) -> None:
        """Run one thread, which applies the function to item after item until none is left."""
        while True:
            index = self._claim_item()
            if index is None:
                return
            outcome = self._outcomes[index % self._window]
            reserve = partial(self._budget.reserve, index)
            try:
                # No variable holds the result, or it would stay in memory during the next item.
                outcome.put((self._function(self._items[index], reserve), None))
            except BaseException as error:
                outcome.put((None, error))

    def _claim_item(self) -> int | None:
        """Wait for the next item, fetch it, and return its index, or None if the work is over."""
        with self._fetch_lock:  # Holding it throughout keeps the fetches in the items' order.
            index = self._offered.get()
            if index >= len(self._items) or self._budget.is_stopped:
                return None
            self._fetch(self._items[index])
        return None if self._budget.is_stopped else index


class _Budget:
    """Limits the memory of the results that have not been yielded yet."""

    def __init__(self, limit: int) -> None:
        self.is_stopped = False
        self._limit = limit
        self._oldest = 0  # The index of the item whose result is due next.
        self._reserved: dict[int, int] = {}  # The bytes for each index.
        self._changed = threading.Condition()

    def reserve(self, index: int, nbytes: int) -> None:
        """Wait until there is room for an item's result. This replaces its earlier reservation."""
        if self._reserved.get(index) == nbytes and not self.is_stopped:
            return
        with self._changed:
            self._reserved.pop(index, None)
            while not self.is_stopped:
                # The oldest item never waits, because no room is freed until it is finished.
                if index == self._oldest or sum(self._reserved.values()) + nbytes <= self._limit:
                    self._reserved[index] = nbytes
                    self._changed.notify_all()  # It may now hold less than it did.
                    return
                self._changed.wait()
        # The result is no longer wanted. This is no `Exception`, so no decoder will catch it.
        raise GeneratorExit

    def release_oldest(self) -> None:
        """Free the room of the result that is being yielded."""
        with self._changed:
            self._reserved.pop(self._oldest, None)
            self._oldest += 1
            self._changed.notify_all()

    def stop(self) -> None:
        """Make every call to ``reserve`` give up, now and later."""
        with self._changed:
            self.is_stopped = True
            self._changed.notify_all()

"""Handling the signals that ask a command to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

Handler = Callable[[int, object], None]

# Each signal, with the word that reports it.
STOP_SIGNALS: dict[int, str] = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated"}
if hasattr(signal, "SIGHUP"):  # Windows has none.
    STOP_SIGNALS[signal.SIGHUP] = "hung up"
if hasattr(signal, "SIGBREAK"):  # Windows sends it for Ctrl-Break.
    STOP_SIGNALS[signal.SIGBREAK] = "interrupted"

# These end a process too. Ctrl-\ sends the first, and job schedulers send the others. They are
# postponed like the rest, but get no handler, so that they can still end a run that is stuck.
_ABRUPT_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    if hasattr(signal, name)
]


@contextmanager
def handling_stop_signals(handler: Handler) -> Iterator[None]:
    """Call ``handler`` for the stop signals that arrive during the block.

    A signal that the caller ignores, as ``nohup`` does, or handles itself is left alone.
    """
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) in defaults]
    with _replacing_handlers(numbers, handler):
        yield


@contextmanager
def postponing_stop_signals() -> Iterator[None]:
    """Hold back the signals that would end the process during the block, and then deliver them.

    If the block raises, its error stops the command instead, since that says more.
    """
    received: list[int] = []

    def record(number: int, frame: object) -> None:
        received.append(number)

    # A signal mask would not do: it covers one thread, and any thread may receive a signal.
    # getsignal gives None for a handler that was set outside Python, and cannot be set back.
    candidates = [*STOP_SIGNALS, *_ABRUPT_SIGNALS]
    numbers = [number for number in candidates if signal.getsignal(number) is not None]
    with _replacing_handlers(numbers, record):
        yield
    for number in received:
        signal.raise_signal(number)


@contextmanager
def _replacing_handlers(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Give these signals a handler during the block, and their earlier ones after it."""
    earlier = {}
    try:
        # Python lets only the main thread set a handler, and runs handlers only there.
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                earlier[number] = signal.signal(number, handler)
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)

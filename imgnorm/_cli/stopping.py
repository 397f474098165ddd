"""How the command ends on Ctrl-C or SIGTERM."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WORDS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated"}


class Terminated(BaseException):
    """For SIGTERM what ``KeyboardInterrupt`` is for Ctrl-C: it lets a half-written file go."""


@contextmanager
def handling(handler: Callable[[int, object], None], *numbers: signal.Signals) -> Iterator[None]:
    """A signal that the caller ignores, or handles itself, is left alone."""
    usual = (signal.SIG_DFL, signal.default_int_handler)
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {
        n: signal.signal(n, handler)
        for n in numbers
        if on_main_thread and signal.getsignal(n) in usual
    }
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each)


def terminate(number: int, frame: object) -> None:
    raise Terminated


def exit_at_once(number: int, frame: object) -> None:
    """For start-up, when nothing has been written yet and an import may swallow an exception."""
    os.write(2, f"imgnorm: {WORDS[signal.Signals(number)]}\n".encode())
    os._exit(128 + number)

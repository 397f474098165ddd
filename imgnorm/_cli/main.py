"""Running a command, and turning however it ends into an exit status."""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from imgnorm._cli import messages
from imgnorm._cli.arguments import parse

_PIPE_CLOSED = 141  # As a shell reports a command that SIGPIPE has ended.

_SIGNAL_WORDS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``imgnorm`` with these arguments, or else those of the process."""
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt as stop:
        number = signal.SIGTERM if signal.SIGTERM in stop.args else signal.SIGINT
        messages.say(_SIGNAL_WORDS[number])
        return 128 + number
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:
        _discard_output()
        messages.say(f"error: Cannot write to standard output: {error.strerror}.")
        return 1
    return status


def _run(argv: Sequence[str]) -> int:
    try:
        options = parse(argv)
    except SystemExit as stop:  # After the help, or a mistake in the arguments.
        return int(stop.code or 0)
    command = options.command
    try:
        with _handling(_exit_at_once, *_SIGNAL_WORDS):  # The imports take seconds.
            run = importlib.import_module(f"imgnorm._cli.{command}").run
        with _handling(_terminate, signal.SIGTERM), messages.warnings_as_lines(command):
            result = run(options)
    except Exception as error:
        messages.report_error(error, command)
        return 1
    encoding = sys.stdout.encoding or "utf-8"  # On Windows, a pipe's lacks most letters.
    print(result.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _discard_output() -> None:
    """Or Python would fail once more, aloud, when it flushes on the way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _handling(handler: Callable[[int, object], None], *numbers: signal.Signals) -> Iterator[None]:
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


def _terminate(number: int, frame: object) -> None:
    """As Ctrl-C does, so that half-written files are removed."""
    raise KeyboardInterrupt(number)


def _exit_at_once(number: int, frame: object) -> None:
    """For start-up, when nothing has been written yet and an import may swallow an exception."""
    os.write(2, f"imgnorm: {_SIGNAL_WORDS[signal.Signals(number)]}\n".encode())
    os._exit(128 + number)

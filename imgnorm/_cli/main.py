"""Running a command, and turning however it ends into an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from imgnorm._cli import messages
from imgnorm._cli.arguments import parse
from imgnorm._cli.signals import STOP_SIGNALS, handling_stop_signals

# A shell reports a command that a signal has ended as 128 plus the signal's number.
_SIGNAL_STATUS = 128
_SIGPIPE = 13  # The signal module lacks it on Windows.


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``imgnorm`` with these arguments, or else those of the process."""
    if argv is None:
        argv = sys.argv[1:]
    try:
        status = _run(argv)
        sys.stdout.flush()
    except KeyboardInterrupt as stop:
        number = _signal_behind(stop)
        with suppress(OSError):  # After SIGHUP there may be no terminal to write to.
            messages.say(STOP_SIGNALS[number])
        return _SIGNAL_STATUS + number
    except BrokenPipeError:
        _discard_output()
        return _SIGNAL_STATUS + _SIGPIPE
    except OSError as error:
        _discard_output()
        messages.say(f"error: Cannot write to standard output: {error.strerror}.")
        return 1
    return status


def _run(argv: Sequence[str]) -> int:
    """Run the command, print its result or its error, and return the exit status."""
    try:
        options = parse(argv)
    except SystemExit as stop:  # After the help, or a mistake in the arguments.
        return int(stop.code or 0)

    command = options.command
    try:
        # The imports take seconds, so they wait until the arguments are known to be right.
        with handling_stop_signals(_exit_at_once):
            module = importlib.import_module(f"imgnorm._cli.{command}")
        with handling_stop_signals(_interrupt), messages.warnings_as_lines(command):
            result = module.run(options)
    except Exception as error:
        messages.report_error(error, command)
        return 1

    # On Windows, the encoding of a pipe lacks most of the world's letters.
    encoding = sys.stdout.encoding or "utf-8"
    print(result.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _discard_output() -> None:
    """Send standard output nowhere, or Python would fail again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _interrupt(number: int, frame: object) -> None:
    """Treat a signal as Python treats Ctrl-C, so that half-written files are removed."""
    raise KeyboardInterrupt(number)


def _signal_behind(stop: KeyboardInterrupt) -> int:
    """Return the signal that ``_interrupt`` put in the exception, or else that of Ctrl-C."""
    for number in STOP_SIGNALS:
        if number in stop.args:
            return number
    return signal.SIGINT


def _exit_at_once(number: int, frame: object) -> None:
    """End the process on a signal during start-up, when there is nothing to clean up yet.

    An exception would not do, since a module that is being imported may swallow it.
    """
    with suppress(OSError):
        os.write(2, f"imgnorm: {STOP_SIGNALS[number]}\n".encode())
    os._exit(_SIGNAL_STATUS + number)

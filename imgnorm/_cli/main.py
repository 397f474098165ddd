"""Running a command, and turning however it ends into an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from imgnorm._cli import messages, stopping
from imgnorm._cli.arguments import parse

_PIPE_CLOSED = 141  # As a shell reports a command that SIGPIPE has ended.


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``imgnorm`` with these arguments, or else those of the process."""
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except (KeyboardInterrupt, stopping.Terminated) as stop:
        number = signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM
        messages.say(stopping.WORDS[number])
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
        options = vars(parse(argv))
    except SystemExit as stop:  # After the help, or a mistake in the arguments.
        return int(stop.code or 0)
    command = options.pop("command")
    try:
        with stopping.handling(stopping.exit_at_once, *stopping.WORDS):  # The imports take seconds.
            run = importlib.import_module(f"imgnorm._cli.{command}").run
        with (
            stopping.handling(stopping.terminate, signal.SIGTERM),
            messages.warnings_as_lines(command),
        ):
            result = run(**options)
    except Exception as error:
        messages.report_error(error, command)
        return 1
    print(result)
    return 0


def _discard_output() -> None:
    """Or Python would fail once more, aloud, when it flushes on the way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""How the command ends on Ctrl-C or SIGTERM. In any other program, this does nothing.

Python imports the whole package, which takes seconds, before it runs ``main``. So the package
imports this first.
"""

import os
import signal
import sys
from pathlib import Path

WORDS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated"}


class Terminated(BaseException):
    """For SIGTERM what ``KeyboardInterrupt`` is for Ctrl-C: it lets a half-written file go."""


def unwind_from_now_on() -> None:
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGTERM) is _exit_at_once:
        signal.signal(signal.SIGTERM, _terminate)


def _terminate(number: int, frame: object) -> None:
    raise Terminated


def _exit_at_once(number: int, frame: object) -> None:
    """Nothing has been written yet, and an import may swallow an exception."""
    os.write(2, f"imgnorm: {WORDS[signal.Signals(number)]}\n".encode())
    os._exit(128 + number)


def _is_the_command() -> bool:
    main_file = getattr(sys.modules.get("__main__"), "__file__", None)
    if sys.argv[:1] == ["-m"]:  # As it is while Python looks for the module.
        return sys.orig_argv[-len(sys.argv)] in ("imgnorm", "-mimgnorm")
    return main_file is not None and Path(sys.argv[0]).name in ("imgnorm", "imgnorm.exe")


if _is_the_command():
    for _number in WORDS:
        if signal.getsignal(_number) != signal.SIG_IGN:
            signal.signal(_number, _exit_at_once)

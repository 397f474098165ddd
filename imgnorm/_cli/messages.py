"""Writing to standard error: errors and warnings of one line each, and progress.

The library words its cures as Python arguments. Here they are worded as flags instead.
"""

import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from imgnorm._core.messages import Cure, ForPython, Message, message_of

# The parameters for which a command has a flag of the same name.
READING_FLAGS = ("exclude", "bands", "alpha", "pages", "rescale")  # Those of ImageFiles.
_APPLY_FLAGS = (*READING_FLAGS, "by", "on_mismatch")
_FIT_FLAGS = (*_APPLY_FLAGS, "max_value", "nodata", "max_bytes", "mask", "stretch")
_FLAGS = {"apply": _APPLY_FLAGS, "fit": _FIT_FLAGS}

# The errors whose text is written for users. Any other is shown with the name of its type.
_EXPECTED_ERRORS = (OSError, ValueError, ImportError, MemoryError)

_IS_WINDOWS = sys.platform == "win32"
_SAFE_ON_WINDOWS = re.compile(r"[\w+:,./\\-]+")


def say(text: str) -> None:
    """Write one line, above the progress bar if there is one."""
    safe_text = printable(Message(text))  # A Message drops the secrets of any URL.
    tqdm.write(f"imgnorm: {safe_text}", file=sys.stderr)


def printable(text: str) -> str:
    """Escape control characters, since a file's name may hold ones that a terminal would obey."""
    return "".join(letter if letter.isprintable() else escaped(letter) for letter in text)


def escaped(letter: str) -> str:
    r"""Return a character as Python would write it in ASCII, such as ``\n`` or ``\u5317``."""
    return ascii(letter)[1:-1]


def report_error(error: Exception, command: str) -> None:
    """Write the error that has stopped a command."""
    text = for_command_line(message_of(error), command)
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.strerror}: {error.filename}"
    elif not text:
        text = type(error).__name__
    elif not isinstance(error, _EXPECTED_ERRORS):
        text = f"{type(error).__name__}: {text}"
    say(f"error: {text}")


@contextmanager
def warnings_as_lines(command: str) -> Iterator[None]:
    """Write each distinct warning of the block once, as a line without Python's source."""
    seen = set()

    def show(message: Warning, *details: object, **more: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"warning: {for_command_line(message_of(message), command)}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def progress_bar(description: str, n_images: int) -> tqdm:
    """Return a progress bar that shows only on a terminal."""
    return tqdm(total=n_images, desc=description, unit="image", disable=not sys.stderr.isatty())


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 image" or "2,000 images"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def for_command_line(message: Message, command: str) -> str:
    """Return a message with its cures as the user of this command can follow them."""
    parts = [part for part in message.parts if not isinstance(part, ForPython)]
    if command != "fit":
        parts = _without_mask_advice(parts)
    texts = [_advice(part, command) if isinstance(part, Cure) else part for part in parts]
    return "".join(texts)


def _without_mask_advice(parts: list[str | Cure]) -> list[str | Cure]:
    """Drop the sentence that offers ``mask``, which is of use only in measuring.

    The sentence is three parts: its start, the cure and its end.
    """
    for index, part in enumerate(parts):
        if isinstance(part, Cure) and part.parameter == "mask":
            return parts[: index - 1] + parts[index + 2 :]
    return parts


def _advice(cure: Cure, command: str) -> str:
    """Word a cure as a flag, or as another way out if the command has no such flag."""
    if cure.parameter == "on_error":
        return "pass --skip-errors" if command == "fit" else "move it out of the folder"
    if cure.parameter in _FLAGS.get(command, ()):
        return f"pass {_as_flags(cure)}"
    if cure.parameter in ("max_bytes", "mode", "reader"):
        return f"read the files in Python with {cure.setting}"
    return f"use a normaliser with {cure.setting}"


def _as_flags(cure: Cure) -> str:
    """Return the flag and its value, to be pasted into a shell. A list repeats the flag."""
    flag = "--" + cure.parameter.replace("_", "-")
    if cure.value is None or cure.value is True:
        return flag

    if isinstance(cure.value, list | tuple):
        values = [str(value) for value in cure.value]
    else:
        values = [str(cure.value)]
    if cure.parameter == "bands":
        values = [",".join(values)]

    # After a space, a value that starts with a dash is taken for a flag, except by --nodata.
    has_dash = any(value.startswith("-") for value in values)
    separator = "=" if has_dash and cure.parameter != "nodata" else " "
    return " ".join(f"{flag}{separator}{_quoted(value)}" for value in values)


def _quoted(value: str) -> str:
    """Quote a value for this system's shell, if it needs that."""
    if not _IS_WINDOWS:
        return shlex.quote(value)
    if _SAFE_ON_WINDOWS.fullmatch(value):
        return value
    # cmd.exe passes single quotes on as part of the value. Within double quotes, a backslash
    # at the end would escape the closing quote, so those are doubled. No path can hold a quote.
    n_final_backslashes = len(value) - len(value.rstrip("\\"))
    return '"' + value + "\\" * n_final_backslashes + '"'

"""All that goes to standard error: errors and warnings of one line each, and progress."""

import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from imgnorm._core.messages import Cure, ForPython, Message, message_of

READING_FLAGS = ("exclude", "bands", "alpha", "pages", "rescale")  # Those of ImageFiles.
_APPLY_FLAGS = (*READING_FLAGS, "by", "on_mismatch")
_FLAGS = {"apply": _APPLY_FLAGS, "fit": (*_APPLY_FLAGS, "max_value", "nodata", "max_bytes", "mask")}


def say(text: str) -> None:
    """Write one line, above the progress bar if there is one."""
    tqdm.write(f"imgnorm: {printable(Message(text))}", file=sys.stderr)  # Without URLs' secrets.


def printable(text: str) -> str:
    """A file's name may hold a newline, or a sequence that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def report_error(error: Exception, command: str) -> None:
    text = for_command_line(message_of(error), command)
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.strerror}: {error.filename}"
    elif not (text and isinstance(error, OSError | ValueError | ImportError | MemoryError)):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    say(f"error: {text}")


@contextmanager
def warnings_as_lines(command: str) -> Iterator[None]:
    said = set()

    def show(message: Warning, *details: object, **more: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            say(f"warning: {for_command_line(message_of(message), command)}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def progress_bar(description: str, n_images: int) -> tqdm:
    return tqdm(total=n_images, desc=description, unit="image", disable=not sys.stderr.isatty())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def for_command_line(message: Message, command: str) -> str:
    parts = [part for part in message.parts if not isinstance(part, ForPython)]
    masks = [n for n, part in enumerate(parts) if getattr(part, "parameter", None) == "mask"]
    if masks and command != "fit":  # Only fit measures, so the cure's whole sentence goes.
        del parts[masks[0] - 1 : masks[0] + 2]
    return "".join(_word(part, command) if isinstance(part, Cure) else part for part in parts)


def _word(cure: Cure, command: str) -> str:
    if cure.parameter == "on_error":
        return "pass --skip-errors" if command == "fit" else "move it out of the folder"
    if cure.parameter in _FLAGS.get(command, ()):
        return f"pass {_as_flag(cure)}"
    if cure.parameter in ("max_bytes", "mode", "reader"):
        return f"read the files in Python with {cure.setting}"
    return f"use a normaliser with {cure.setting}"


def _as_flag(cure: Cure) -> str:
    flag = "--" + cure.parameter.replace("_", "-")
    if cure.value is None or cure.value is True:
        return flag
    values = list(map(str, cure.value if isinstance(cure.value, list | tuple) else [cure.value]))
    if cure.parameter == "bands":
        values = [",".join(values)]
    # After a space, a name that starts with a dash would be taken for a flag.
    has_dash = cure.parameter != "nodata" and any(value.startswith("-") for value in values)
    return " ".join(f"{flag}{'=' if has_dash else ' '}{shlex.quote(value)}" for value in values)

"""What is raised when an image file cannot be read, and what decoders may not log."""

import io
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from imgnorm._core.messages import Cure, ForPython, Message, message_of
from imgnorm._io.names import extension_of, shown

_REPLACE_OR_SKIP = Message(
    " Replace it. To leave it out, ", Cure("on_error", "skip"), ForPython(" to ImageFiles"), "."
)
_TABLES = {"csv": "read_csv", "tsv": "read_table", "parquet": "read_parquet"}
_NAME_AN_ARRAY = Message(" Pass one of them", ForPython(", or name it with key"), ".")

_this_thread = threading.local()


class ImageReadError(OSError, ValueError):
    """A file is damaged, too large, or not an image that can be read."""

    reason: str
    advice: str  # Of no use to someone who skips bad files already.


def read_error(path: str, reason: str, advice: str) -> ImageReadError:
    error = ImageReadError(Message(f"Cannot read {shown(path)}: ", reason, advice))
    error.reason, error.advice = Message(reason), advice
    return error


class SkippedFile(Exception):
    """A file failed after some of its pieces were given out: discard those pieces."""


class Refusal(Exception):
    """A decoder's reason, and the cure, for not reading a file whose name it does not know."""

    advice = ""


class BadFile(Refusal):
    """No parameter and no conversion would make the file readable."""

    advice = _REPLACE_OR_SKIP


class Damaged(BadFile):
    """The file is incomplete, or contradicts itself."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"it is truncated or damaged ({evidence}).")


def read_at_most(file: IO[bytes], nbytes: float) -> io.BytesIO:
    """Read in steps, so that memory goes by what is there and not by what is claimed."""
    content = io.BytesIO()
    while content.write(file.read(int(min(nbytes - content.tell(), 1 << 20)))):
        pass
    content.seek(0)
    return content


def read_whole(file: IO[bytes], max_bytes: float) -> io.BytesIO:
    """Read a file whose size is not known."""
    content = read_at_most(file, max_bytes)
    if file.read(1):
        cause = f"it is larger than the limit of {int(max_bytes):,} bytes. If you trust it, "
        raise Refusal(Message(cause, Cure("max_bytes"), " with a higher one."))
    return content


@contextmanager
def naming_errors(path: str) -> Iterator[None]:
    """Raise whatever goes wrong in reading a file as an ``OSError`` that names it."""
    try:
        yield
    except MemoryError as error:  # Not the file's fault, so never a reason to skip it.
        raise MemoryError(f"There is not enough memory to read {shown(path)}.") from error
    except Refusal as refusal:
        if table := _TABLES.get(extension_of(path)):
            raise read_error(path, "it is a table, not an image.", _pass_column(table)) from None
        if extension_of(path) == "npz":
            raise read_error(path, "it holds arrays, not an image.", _NAME_AN_ARRAY) from None
        raise read_error(path, message_of(refusal), refusal.advice) from refusal.__cause__
    except (ImportError, Warning, ImageReadError, PermissionError):  # These say it already.
        raise
    except NotImplementedError as error:  # The file may well be valid.
        reason = f"it uses a feature that cannot be decoded ({error})."
        raise read_error(path, reason, " Save it in another way.") from error
    except Exception as error:  # The decoders raise nearly every type on a damaged file.
        if isinstance(error.__context__, ImageReadError):  # The server failed, not the file.
            raise error.__context__ from None
        damage = Damaged(f"{type(error).__name__}: {error}")
        raise read_error(path, str(damage), damage.advice) from error


def _pass_column(function: str) -> Message:
    example = ForPython(f", as in pandas.{function}(table)['image']")
    return Message(" Pass the paths or the images in its column", example, ".")


@contextmanager
def ignoring_log(logger_name: str, pattern: str) -> Iterator[None]:
    """Drop the messages from this thread in which ``pattern`` is found."""
    logging.getLogger(logger_name).addFilter(_is_wanted)  # Adding it again does nothing.
    _this_thread.pattern = pattern
    try:
        yield
    finally:
        _this_thread.pattern = None


def _is_wanted(record: logging.LogRecord) -> bool:
    pattern = getattr(_this_thread, "pattern", None)
    return pattern is None or not re.search(pattern, record.getMessage())

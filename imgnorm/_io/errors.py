"""The errors for image files that cannot be read, and guards around reading one.

A decoder does not know the name of its file. It raises a ``Refusal``, which ``naming_errors`` turns
into the ``ImageReadError`` that users see.
"""

import io
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from imgnorm._core.messages import Cure, ForPython, Message, message_of
from imgnorm._io.names import extension_of, shown

# Large enough that the loop over steps costs nothing, and small enough to allocate on trust.
READ_STEP_BYTES = 1 << 20

# The pandas function that reads each kind of table.
_TABLE_READERS = {"csv": "read_csv", "tsv": "read_table", "parquet": "read_parquet"}

# Its ``pattern`` matches the log messages that the current thread drops.
_ignored_log = threading.local()


class ImageReadError(OSError, ValueError):
    """A file is damaged, too large, or not an image that can be read."""

    reason: str
    advice: str  # Kept apart, because the warning about a skipped file gives only the reason.


def read_error(path: str, reason: str, advice: str) -> ImageReadError:
    """Return the error that says why ``path`` cannot be read, and what to do about it."""
    error = ImageReadError(Message(f"Cannot read {shown(path)}: ", reason, advice))
    error.reason = Message(reason)
    error.advice = advice
    return error


class SkippedFile(Exception):
    """A file failed after some of its pieces were yielded, so those must be discarded."""


class Refusal(Exception):
    """A decoder will not read a file. The message gives the reason, and any cure."""

    advice = ""


class BadFile(Refusal):
    """No parameter and no conversion would make the file readable."""

    advice = Message(
        " Replace it. To leave it out, ", Cure("on_error", "skip"), ForPython(" to ImageFiles"), "."
    )


class Damaged(BadFile):
    """The file is incomplete, or contradicts itself."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"it is truncated or damaged ({evidence}).")


def read_at_most(file: IO[bytes], nbytes: float) -> io.BytesIO:
    """Read up to ``nbytes`` in steps, so that a false size in a header allocates nothing."""
    content = io.BytesIO()
    while True:
        remaining = nbytes - content.tell()
        step = file.read(int(min(remaining, READ_STEP_BYTES)))
        if not step:
            break
        content.write(step)
    content.seek(0)
    return content


def read_whole(file: IO[bytes], max_bytes: float) -> io.BytesIO:
    """Read a file of unknown size, and refuse it if it is larger than ``max_bytes``."""
    content = read_at_most(file, max_bytes)
    if file.read(1):
        cause = f"it is larger than the limit of {int(max_bytes):,} bytes. If you trust it, "
        raise Refusal(Message(cause, Cure("max_bytes"), " with a higher one."))
    return content


@contextmanager
def naming_errors(path: str) -> Iterator[None]:
    """Raise whatever goes wrong in reading a file as an ``OSError`` that names the file."""
    try:
        yield
    except MemoryError as error:
        # This is not the file's fault, so it must not become an OSError, which can be skipped.
        raise MemoryError(f"There is not enough memory to read {shown(path)}.") from error
    except Refusal as refusal:
        raise _error_for_refusal(path, refusal) from refusal.__cause__
    except (ImportError, Warning, ImageReadError, PermissionError):
        raise  # These are clear already.
    except NotImplementedError as error:
        reason = f"it uses a feature that cannot be decoded ({error})."
        raise read_error(path, reason, " Save it in another way.") from error
    except Exception as error:
        # A library may wrap our error about a failing server in one of its own.
        if isinstance(error.__context__, ImageReadError):
            raise error.__context__ from None
        # The decoders' libraries raise nearly every type of exception for a damaged file.
        damage = Damaged(f"{type(error).__name__}: {error}")
        raise read_error(path, str(damage), damage.advice) from error


def _error_for_refusal(path: str, refusal: Refusal) -> ImageReadError:
    """Return the error for a refused file, with better advice if it is a table or an ``.npz``."""
    extension = extension_of(path)
    if extension in _TABLE_READERS:
        example = ForPython(f", as in pandas.{_TABLE_READERS[extension]}(table)['image']")
        advice = Message(" Pass the paths or the images in its column", example, ".")
        return read_error(path, "it is a table, not an image.", advice)
    if extension == "npz":
        advice = Message(" Pass one of them", ForPython(", or name it with key"), ".")
        return read_error(path, "it holds arrays, not an image.", advice)
    return read_error(path, message_of(refusal), refusal.advice)


@contextmanager
def ignoring_log(logger_name: str, pattern: str) -> Iterator[None]:
    """Drop the messages that this thread sends to a logger, if ``pattern`` is found in them."""
    # The filter stays, because other threads may be using it. Adding it again does nothing.
    logging.getLogger(logger_name).addFilter(_should_log)
    _ignored_log.pattern = pattern
    try:
        yield
    finally:
        _ignored_log.pattern = None


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for a message that ``ignoring_log`` is dropping on this thread."""
    pattern = getattr(_ignored_log, "pattern", None)
    return pattern is None or not re.search(pattern, record.getMessage())

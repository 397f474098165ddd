"""What is raised when an image file cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO

from imgnorm._core.messages import Cure, ForPython, Message, message_of

_REPLACE_OR_SKIP = Message(
    " Replace it. To leave it out, ", Cure("on_error", "skip"), ForPython(" to ImageFiles"), "."
)


class ImageReadError(OSError, ValueError):
    """A file is damaged, too large, or not an image that can be read."""

    reason: str
    advice: str  # Of no use to someone who skips bad files already.


def read_error(path: str, reason: str, advice: str) -> ImageReadError:
    error = ImageReadError(Message(f"Cannot read {path}: ", reason, advice))
    error.reason, error.advice = reason, advice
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


@contextmanager
def open_naming_errors(path: str) -> Iterator[FileIO]:
    """Open a file, and raise whatever goes wrong with it as an ``OSError`` that names it."""
    with FileIO(path) as file:  # Unbuffered, which saves system calls.
        try:
            yield file
        except MemoryError as error:  # Not the file's fault, so never a reason to skip it.
            raise MemoryError(f"There is not enough memory to read {path}.") from error
        except Refusal as refusal:
            raise read_error(path, message_of(refusal), refusal.advice) from None
        except (ImportError, Warning):  # Not the file's fault either.
            raise
        except Exception as error:  # The decoders raise nearly every type on a damaged file.
            damage = Damaged(f"{type(error).__name__}: {error}")
            raise read_error(path, str(damage), damage.advice) from error

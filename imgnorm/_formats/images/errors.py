"""What is raised when an image file cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO

REPLACE_OR_SKIP = " Replace it, or leave bad files out with ImageFiles(..., on_error='skip')."


class ImageReadError(OSError, ValueError):
    """A file is damaged, too large, or not an image that can be read."""


class SkippedFile(Exception):
    """A file failed after some of its pieces were given out: discard those pieces."""


class Refusal(Exception):
    """A decoder's reason, and the cure, for not reading a file whose name it does not know."""


class Damaged(Refusal):
    """The file is incomplete, or contradicts itself."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"it is truncated or damaged ({evidence}).{REPLACE_OR_SKIP}")


@contextmanager
def open_naming_errors(path: str) -> Iterator[FileIO]:
    """Open a file, and raise whatever goes wrong with it as an ``OSError`` that names it."""
    with FileIO(path) as file:  # Unbuffered, which saves system calls.
        try:
            yield file
        except MemoryError as error:  # Not the file's fault, so never a reason to skip it.
            raise MemoryError(f"There is not enough memory to read {path}.") from error
        except Refusal as reason:
            raise ImageReadError(f"Cannot read {path}: {reason}") from None
        except (ImportError, Warning):  # Nor are these.
            raise
        except Exception as error:  # The decoders raise nearly every type on a damaged file.
            damage = Damaged(f"{type(error).__name__}: {error}")
            raise ImageReadError(f"Cannot read {path}: {damage}") from error

"""What can be found wrong before the long work starts."""

import importlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from imgnorm._formats.atomic import atomic_write


class _Rehearsed(Exception):
    """Abandons a write that has got far enough to show that it would work."""


def require_extra(extra: str, module: str, flag: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{flag} needs {module}, from the {extra} extra. In a clone of imgnorm, run: "
            f'pip install ".[{extra}]"'
        ) from error


def check_suffix(path: Path, flag: str, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} takes a name that ends in {' or '.join(suffixes)}; got {path}.")


def check_writable(path: Path) -> None:
    if not path.is_fifo():  # Its reader would take the rehearsal for the real thing.
        with suppress(_Rehearsed), atomic_write(path):
            raise _Rehearsed


def check_spares_inputs(outputs: Iterable[Path], inputs: Iterable[str]) -> None:
    """Files are compared, not names, so links and letter case cannot hide an input."""
    existing = {identity: path for path in outputs if (identity := _identity(path))}
    for path in inputs if existing else ():
        if (identity := _identity(path)) in existing:
            raise ValueError(
                f"Writing {existing[identity]} would overwrite the input {path}. "
                "Choose an output outside the folders that are read."
            )


def _identity(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path per file is slow)
    except OSError:
        return None
    return status.st_dev, status.st_ino

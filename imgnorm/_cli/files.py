"""The files that a command is given: normalisers to open, and outputs to check first."""

import importlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import joblib

from imgnorm import FixedNormalizer, load, save
from imgnorm._core.presets import PRESETS
from imgnorm._estimators.base import Transformer
from imgnorm._formats.atomic import atomic_write

SUFFIXES = (".json", ".joblib")


def open_normalizer(source: str) -> Transformer:
    if source in PRESETS:  # A file of the same name is ./name.
        return FixedNormalizer.from_preset(source)
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(
            f"{source} is neither a file nor a preset. Name a normaliser that 'imgnorm fit -o' "
            f"saved, or one of {', '.join(PRESETS)}."
        )
    # By its name and never by its content, so that no code runs unless the user can tell.
    return _load_joblib(path) if _is_joblib(path) else load(path)


def save_normalizer(normalizer: Transformer, path: Path) -> None:
    if _is_joblib(path):
        with atomic_write(path) as file:
            joblib.dump(normalizer, file)
    else:
        save(normalizer, path)


def _is_joblib(path: Path) -> bool:
    return path.suffix.lower() == ".joblib"


def _load_joblib(path: Path) -> Transformer:
    try:
        loaded = joblib.load(path)
    except Exception as error:  # A damaged pickle raises nearly every type.
        raise ValueError(f"Cannot load {path}: {error!r}. Save it again.") from error
    if not isinstance(loaded, Transformer):
        raise ValueError(
            f"{path} holds a {type(loaded).__name__}, not a normaliser. Save one on its own."
        )
    return loaded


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

"""Normalisers by the name of a file or a preset."""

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

"""Opening what the arguments name: the image files, and a saved normaliser or a preset."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import joblib

from imgnorm import FixedNormalizer, ImageFiles, load
from imgnorm._cli.messages import READING_FLAGS
from imgnorm._core.presets import PRESETS
from imgnorm._estimators.base import Transformer
from imgnorm._io.image_files import with_channels_first


def list_files(options: Namespace, **settings: Any) -> ImageFiles:
    """List the images of the PATH arguments, to be read as the flags and ``settings`` say."""
    flags = {name: getattr(options, name) for name in READING_FLAGS}
    # The commands choose their own layouts, which say nothing of the order in a .npy file.
    return with_channels_first(ImageFiles(options.paths, **flags, **settings))


def open_normalizer(options: Namespace) -> Transformer:
    """Return the normaliser that the NORMALIZER|PRESET argument names."""
    if options.source in PRESETS:  # A file of the same name can be given as ./name.
        return FixedNormalizer.from_preset(options.source)

    path = Path(options.source).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(
            f"{options.source} is neither a file nor a preset. Name a normaliser that "
            f"'imgnorm fit -o' saved, or one of {', '.join(PRESETS)}."
        )
    if path.suffix.lower() != ".joblib":
        return load(path)

    if not options.trust_pickle:
        raise ValueError(f"Opening {path} can run any code. If you trust it, pass --trust-pickle.")
    try:
        loaded = joblib.load(path)
    except Exception as error:  # A damaged pickle raises nearly every type.
        raise ValueError(f"Cannot load {path}: {error!r}. Save it again.") from error
    if not isinstance(loaded, Transformer):
        raise ValueError(
            f"{path} holds a {type(loaded).__name__}, not a normaliser. Save one on its own."
        )
    return loaded

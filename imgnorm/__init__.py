"""Exact, streaming, invertible image normalisers as scikit-learn transformers."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from imgnorm._public import *  # noqa: F403

__version__ = "0.4.0"


def __getattr__(name: str) -> _typing.Any:
    """Everything loads on first use, so that the command line can answer at once."""
    if name in ("nn", "distributed"):  # these import torch
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "__all__" or not name.startswith("_"):
        public = _importlib.import_module(f"{__name__}._public")
        globals().update({each: getattr(public, each) for each in ["__all__", *public.__all__]})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})

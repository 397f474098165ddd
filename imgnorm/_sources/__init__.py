"""What X can be. Each kind has a file of its own, and a row in the table below."""

from collections.abc import Mapping
from typing import Any

from imgnorm._core.parameters import Key
from imgnorm._sources.array import ArraySource
from imgnorm._sources.collection import ListSource, StreamSource
from imgnorm._sources.dask import DaskArraySource, DaskBagSource
from imgnorm._sources.files import FilesSource
from imgnorm._sources.padded import PaddedSource
from imgnorm._sources.picture import PictureSource
from imgnorm._sources.record import RecordSource
from imgnorm._sources.source import Source
from imgnorm._sources.store import StoreSource
from imgnorm._sources.xarray import DataArraySource

# The first that accepts X reads it. The commonest come first.
_KINDS: tuple[type[Source], ...] = (
    ArraySource,
    PictureSource,
    StoreSource,
    PaddedSource,
    FilesSource,
    ListSource,
    DataArraySource,
    DaskArraySource,
    DaskBagSource,
    StreamSource,
)
_KINDS_WITH_KEY: tuple[type[Source], ...] = (RecordSource, *_KINDS)


def open_source(
    X: Any, layout: str, name: str = "X", *, is_entry: bool = False, key: Key = None
) -> Source:
    """X as a source of images. An entry of a list or a stream may be one image, and is no table."""
    for kind in _KINDS if key is None else _KINDS_WITH_KEY:
        if kind.accepts(X):
            source = kind(X, layout, name, is_entry)
            source.key = key
            return source
    if isinstance(X, Mapping):
        raise TypeError(
            f"{name} is a mapping with the keys {list(X)!r:.200}. Name its images with key, "
            "or pass the images in it, or a list of such mappings."
        )
    return ArraySource(X, layout, name, is_entry)  # whatever NumPy can convert


def refuse_stream(X: Any) -> None:
    """For a call that would fit X and then transform it."""
    if StreamSource.accepts(X):
        raise StreamSource.cannot_be_held(X)

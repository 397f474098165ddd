"""Finding the kind of X."""

from collections.abc import Mapping

from imgnorm._core.layout import unchanged
from imgnorm._core.parameters import Key
from imgnorm._sources.array import ArraySource, StoreSource
from imgnorm._sources.base import Align, Source
from imgnorm._sources.dask import DaskArraySource, DaskBagSource
from imgnorm._sources.detect import is_array_like
from imgnorm._sources.files import FilesSource
from imgnorm._sources.foreign import ForeignArraySource
from imgnorm._sources.lists import ListSource, StreamSource
from imgnorm._sources.padded import PaddedSource
from imgnorm._sources.pictures import PictureSource
from imgnorm._sources.record_source import RecordSource
from imgnorm._sources.xarray import DataArraySource

# The first kind that accepts X reads it. The commonest come first.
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
    ForeignArraySource,
    StreamSource,
)
# X itself can be a record only if a key says where its images are.
_KINDS_WITH_KEY: tuple[type[Source], ...] = (RecordSource, *_KINDS)


def open_source(
    X: object,
    layout: str,
    name: str = "X",
    *,
    is_entry: bool = False,
    key: Key = None,
    align: Align = unchanged,
) -> Source:
    """Return X as a source of images.

    An entry of a list or a stream may be one image, and is never a table of ``(N, C)``.
    """
    kinds = _KINDS if key is None else _KINDS_WITH_KEY
    for kind in kinds:
        if kind.accepts(X):
            return kind(X, layout, name, is_entry, key, align, open_source)
    if isinstance(X, Mapping) and not is_array_like(X):  # a sparse DOK array is both
        raise TypeError(
            f"{name} is a mapping with the keys {list(X)!r:.200}. Name its images with key, "
            "or pass the images in it, or a list of such mappings."
        )
    return ArraySource(X, layout, name, is_entry)  # whatever NumPy can convert

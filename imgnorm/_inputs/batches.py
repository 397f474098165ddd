"""Any X that can be fitted, as a stream of batches with their weights and masks."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.arrays import to_numpy
from imgnorm._core.layout import check_channels
from imgnorm._core.padded import Padded, slots
from imgnorm._core.pixels import Pixels
from imgnorm._formats.images import ImageFiles, ImagePieces, decode_files
from imgnorm._inputs import kinds, records, stores
from imgnorm._inputs.images import (
    Images,
    as_images,
    as_mask,
    check_has_channels,
    from_picture,
    warn_of_other_layout,
    warn_of_wide_table,
    with_mask,
)


class Batch(NamedTuple):
    """Some images, whole or as tiles that each have a part of every one."""

    tiles: Iterable[Pixels]
    n_images: int
    weights: np.ndarray | None = None
    picture: bool = False
    name: str = "X"


class Weights:
    """Hands out ``sample_weight`` in order, because a stream's length is known only at its end."""

    def __init__(self, sample_weight: Any) -> None:
        self._values = None if sample_weight is None else _check_weights(sample_weight)
        self._used = 0

    def take(self, n_images: int) -> np.ndarray | None:
        if self._values is None:
            return None
        if self._values.ndim == 0:
            return np.full(n_images, self._values)
        self._used += n_images
        if self._used > len(self._values):
            raise self._mismatch("at least ")
        return self._values[self._used - n_images : self._used]

    def check_all_used(self) -> None:
        if self._values is not None and self._values.ndim and self._used < len(self._values):
            raise self._mismatch("")

    def _mismatch(self, qualifier: str) -> ValueError:
        return ValueError(
            f"sample_weight has {np.size(self._values)} values, but X has "  # type: ignore[arg-type]
            f"{qualifier}{self._used} images. Give one weight for each image."
        )


def _check_weights(sample_weight: Any) -> np.ndarray:
    weights = to_numpy(sample_weight)
    if weights.dtype.kind not in "biuf" or (
        weights.ndim != 1 and not isinstance(sample_weight, Real)
    ):
        raise ValueError(
            "sample_weight must be a flat list with one number for each image; "
            f"got {weights.dtype} of shape {weights.shape}."
        )
    weights = weights.astype(np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            "sample_weight must be finite and not negative, "
            f"but runs from {weights.min()} to {weights.max()}."
        )
    return weights


class Reader:
    """Reads one X. ``n_channels`` is what earlier data had; ``owner`` is named in errors."""

    def __init__(
        self,
        layout: str,
        *,
        sample_weight: Any = None,
        n_channels: int | None = None,
        whole_images: bool = False,
        n_threads: int = 1,
        owner: str = "the normaliser",
    ) -> None:
        self.layout, self.n_channels, self.owner = layout, n_channels, owner
        self.whole_images, self.n_threads = whole_images, n_threads
        self.weights = Weights(sample_weight)
        self._first = True

    def read(self, X: Any, mask: Any = None) -> Generator[Batch, None, None]:
        if (files := kinds.as_files(X)) is not None:
            yield from self._files(files, mask)
        elif isinstance(X, Padded):
            yield from self._padded(X, mask, "X")
        elif kinds.is_stream(X) or is_collection(X):
            yield from self._collection(X, mask)
        else:
            yield from self._array(self.whole_array(X), mask)
        self.weights.check_all_used()

    def whole_array(self, X: Any) -> Images:
        return as_images(X, self.layout, table=True, single=False)

    def check(self, images: Images) -> None:
        check_has_channels(images)
        if not images.picture:
            shape = images.values.shape
            check_channels(
                shape, images.axes, self.layout, self.n_channels, self.owner, images.name
            )
        if self._first:
            warn_of_wide_table(images, self.layout)
            warn_of_other_layout(images, self.layout)
            self._first = False

    def _collection(self, X: Any, masks: Any) -> Iterator[Batch]:
        if isinstance(X, list | tuple):
            records.refuse_labels(X)
        # A map-style Dataset need not raise IndexError at its end.
        items = X if isinstance(X, Iterable) else (X[i] for i in range(len(X)))
        for number, (item, mask) in enumerate(_paired(items, masks)):
            name = f"X[{number}]"
            yield from self._entry(records.images_in(item, self.layout, name), mask, name)

    def _entry(self, entry: Any, mask: Any, name: str) -> Iterator[Batch]:
        if entry is None:
            self.weights.take(1)
        elif isinstance(entry, Padded):
            yield from self._padded(entry, mask, name)
        elif isinstance(entry, ImageFiles):
            yield from self._files(entry, mask)
        elif isinstance(entry, list) and not kinds.is_numbers(entry):
            for element, own_mask in _paired(entry, mask):
                yield from self._entry(element, own_mask, name)
        else:
            yield from self._array(as_images(entry, self.layout, name), mask)

    def _files(self, files: ImageFiles, masks: Any) -> Iterator[Batch]:
        piecewise = masks is None and not self.whole_images
        with closing(decode_files(files, self.n_threads, piecewise=piecewise)) as decoded:
            for (path, picture), mask in _paired(decoded, masks):
                if picture is None:
                    self.weights.take(1)
                elif isinstance(picture, ImagePieces):
                    yield from self._pieces(picture)
                else:
                    yield from self._array(from_picture(picture, self.layout, path), mask)

    def _pieces(self, pieces: ImagePieces) -> Iterator[Batch]:
        with closing(iter(pieces)) as arrays:
            tiles = (from_picture(a, self.layout, pieces.path).pixels(self.layout) for a in arrays)
            yield Batch(tiles, 1, self.weights.take(1), True, pieces.path)

    def _padded(self, padded: Padded, mask: Any, name: str) -> Iterator[Batch]:
        axes = slots(padded, self.layout)[0]
        if isinstance(mask, list | tuple):
            raise TypeError(
                "The mask of a padded batch is one array. Use pad_images(masks).images."
            )
        mask = None if mask is None else as_mask(mask, as_images(padded.images, axes, name))
        for region, image in images_in_slots(padded, self.layout, name):
            if image is None:
                self.weights.take(1)
            else:
                yield from self._array(image, _mask_of(mask, region, axes))

    def _array(self, images: Images, mask: Any) -> Iterator[Batch]:
        self.check(images)
        mask = None if mask is None else as_mask(mask, images)
        if kinds.is_dask_array(images.values):  # an entry of a list, so small
            images = as_images(images.values.compute(), images.axes, images.name)
        if not stores.is_sliced(images.values):
            n_images = images.length("N")
            tiles: Iterable[Pixels] = [with_mask(images, mask, self.layout)]
            weights = self.weights.take(n_images)
            yield Batch(tiles, n_images, weights, images.picture, images.name)
            return
        slabs = stores.slabs(images, whole_images=self.whole_images)
        for rows, group in itertools.groupby(slabs, key=lambda slab: slab.get("N", slice(0, 1))):
            n_images = rows.stop - rows.start
            tiles = self._tiles(images, mask, list(group))
            yield Batch(tiles, n_images, self.weights.take(n_images), name=images.name)

    def _tiles(self, images: Images, mask: Any, slabs: list[dict[str, slice]]) -> Iterator[Pixels]:
        for slab in slabs:
            part = stores.read_slab(images, slab)
            yield with_mask(part, _mask_of(mask, slab, images.axes), self.layout)
            stores.release_pages(images.values)
            stores.release_pages(mask)


def images_in_slots(
    padded: Padded, layout: str, name: str
) -> Iterator[tuple[dict[str, Any], Images | None]]:
    """Each image of a padded batch, or None, after its index by letter."""
    axes, indices = slots(padded, layout)
    batch = as_images(padded.images, axes, name)
    for index in indices:
        region = dict(zip(axes, index or (), strict=False))
        image = stores.read_slab(batch, region)._replace(axes=axes.replace("N", ""))
        yield region, None if index is None else image


def is_collection(X: Any) -> bool:
    """A list or tuple that is not one array of numbers."""
    if isinstance(X, Mapping):
        raise TypeError(
            f"X is a mapping with the keys {list(X)!r:.200}. Pass the images in it, or a list "
            "of such mappings."
        )
    return isinstance(X, list | tuple) and not records.is_array_of_numbers(X)


def _mask_of(mask: Any, region: dict[str, Any], axes: str) -> Any:
    if mask is None:
        return None
    return mask[stores.index_of(region, axes if mask.ndim == len(axes) else axes.replace("C", ""))]


def _paired(items: Iterable[Any], masks: Any) -> Iterator[tuple[Any, Any]]:
    if masks is None:
        yield from zip(items, itertools.repeat(None))
        return
    missing = object()
    for item, mask in itertools.zip_longest(items, masks, fillvalue=missing):
        if item is missing or mask is missing:
            raise ValueError(
                f"mask has {'more' if item is missing else 'fewer'} entries than X. "
                "Give a list with a mask, or None, for each entry."
            )
        yield item, mask

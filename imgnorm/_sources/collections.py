"""Opening X, and the kinds of X that hold others: lists, streams, records and padded batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np

from imgnorm._core import arrays
from imgnorm._core.arrays import Array, is_instance, is_tensor
from imgnorm._core.layout import rearrange, unchanged
from imgnorm._core.messages import report
from imgnorm._core.padded import Padded, batch_axes, margins, slot, slots
from imgnorm._core.parameters import Key
from imgnorm._core.statistics import Statistics
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._io import ImageFiles
from imgnorm._io.masks import MaskFiles
from imgnorm._io.storage import is_file
from imgnorm._sources import detect, masks, records
from imgnorm._sources.array import ArraySource, ForeignArraySource, StoreSource
from imgnorm._sources.base import Align, NextTerms, Paths, Source
from imgnorm._sources.composite import CompositeSource, measure_each, refuse_out
from imgnorm._sources.dask import FAN_IN, DaskArraySource, ShowsDasksProgress
from imgnorm._sources.detect import is_array_like, is_path
from imgnorm._sources.files import FileSource, FilesSource, may_be_files, with_mask_files
from imgnorm._sources.pictures import PictureSource
from imgnorm._sources.xarray import DataArraySource

_MOST_EPOCHS = 100

Item = tuple[str, object]  # with its name


class ListSource(CompositeSource):
    """A list or tuple that is not one array of numbers."""

    @staticmethod
    def accepts(X: object) -> bool:
        return isinstance(X, list | tuple) and not records.is_array_of_numbers(X)

    def entries(self) -> Iterator[Source | None]:
        return (self._open(item, name) for name, item in self._items())

    def _items(self) -> Iterator[Item]:
        if isinstance(self.X, list | tuple):
            records.refuse_labels(self.X, self.name)
        for number, item in enumerate(items_of(self.X)):
            yield f"{self.name}[{number}]", item

    def _open(self, item: object, name: str, as_record: bool = False) -> Source | None:
        if type(item) is np.ndarray and item.ndim and not as_record:  # the commonest, so first
            return open_source(item, self.layout, name, is_entry=True)
        if (as_record or self.key is not None) and records.is_record(item):
            return RecordSource(item, self.layout, name, True, self.key, self.align)
        if as_record and item is not None:
            raise TypeError(
                f"mask names an entry of each record, but {name} is {records.describe(item)}. "
                "Pass the masks themselves, as a list."
            )
        images = records.images_in(item, self.layout, name)
        return _open_entry(images if images is item else self.align(images), self.layout, name)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        items = self._items()
        if may_be_files(mask):
            paths, items = self._look_for_paths(items, mask)
            if any(paths):
                measure_each(with_mask_files(paths, mask, self.layout), accumulator)
                return
        if names_an_entry(mask):
            measure_each(
                ((self._open(item, name, True), mask) for name, item in items), accumulator
            )
        else:
            entries = (self._open(item, name) for name, item in items)
            measure_each(masks.paired(entries, mask, self.layout), accumulator)

    def _look_for_paths(self, items: Iterator[Item], mask: object) -> tuple[Paths, Iterator[Item]]:
        """All the images' paths, or none if an item has pixels or that key; and the items again."""
        paths: Paths = []
        seen: list[Item] = []
        for name, item in items:
            seen.append((name, item))
            if isinstance(mask, str) and records.holds_anywhere(item, mask):
                return [], itertools.chain(seen, items)
            entry = self._open(item, name)
            if (own := entry.paths() if entry else [None]) is None:
                return [], itertools.chain(seen, items)
            paths += own
        return paths, iter(seen)


class StreamSource(ListSource):
    """A DataLoader, Dataset, generator or the like, which is read once or is too long to hold."""

    @staticmethod
    def accepts(X: object) -> bool:
        if isinstance(X, np.ndarray | list | tuple | Mapping | bytes | ImageFiles):
            return False
        indexable = hasattr(X, "__getitem__") and hasattr(X, "__len__")
        is_whole = is_file(X) or is_array_like(X)
        return (isinstance(X, Iterable) or indexable) and not is_whole

    @staticmethod
    def cannot_be_held(X: object) -> TypeError:
        return TypeError(
            f"A {type(X).__name__} can be fitted but not transformed, because the result would "
            "have to be held whole. Use map(normalizer.transform, batches), or put "
            "normalizer.to_torch() in your model or dataset."
        )

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        is_dataset = is_instance(self.X, "torch.utils.data", "Dataset")
        accumulator.items_are_samples = is_dataset and not isinstance(self.X, Iterable)
        super().measure(accumulator, mask)

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        raise self.cannot_be_held(self.X)

    def stacked(self) -> Array:
        raise self.cannot_be_held(self.X)

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int | None:
        return _length_of(getattr(self.X, "sampler", self.X))


def items_of(X: Any) -> Iterator[Any]:
    """All of a list or a stream, or one epoch of a Keras loader, which goes round for ever."""
    if not isinstance(X, Iterable):  # a map-style Dataset need not raise IndexError at its end
        yield from (X[i] for i in range(len(X)))
        return
    # The length of torch's own may be an estimate, and tqdm's is whatever it was told.
    libraries = {cls.__module__.partition(".")[0] for cls in type(X).__mro__}
    length = None if libraries & {"torch", "tqdm"} else _length_of(X) or None
    items = iter(X)
    is_keras = any("keras" in name for name in libraries)
    if is_keras or (items is X and hasattr(X, "__getitem__")):
        yield from itertools.islice(items, length)
        return
    yield from itertools.islice(items, length and length * _MOST_EPOCHS)
    for _ in itertools.islice(items, 1):
        raise ValueError(
            f"This {type(X).__name__} has gone on for {_MOST_EPOCHS} times its length of {length}. "
            "If it never ends, pass itertools.islice(X, len(X)); otherwise, (item for item in X)."
        )


def _length_of(X: Any) -> int | None:
    try:
        return len(X)
    except (TypeError, RuntimeError):  # as loaders of unknown length raise
        return None


class RecordSource(CompositeSource):
    """An item of a list or a stream; or X itself, as a mapping, an ``.npz`` or a data frame."""

    @staticmethod
    def accepts(X: object) -> bool:
        is_npz = is_path(X) and str(X).lower().endswith(".npz")
        is_mapping = records.is_record(X) and not isinstance(X, list | tuple)
        return is_npz or is_mapping or hasattr(X, "columns")

    def __post_init__(self) -> None:
        self.X = np.load(self.X) if is_path(self.X) else self.X

    def entries(self) -> Iterator[Source | None]:
        if self.key is None:
            images = records.images_in(self.X, self.layout, self.name)
            yield _open_entry(self.align(images), self.layout, self.name)
            return
        for key in self.key if isinstance(self.key, tuple) else (self.key,):
            value, name = self.align(self._entry(key)), f"{self.name}[{key!r}]"
            if self.is_entry:
                yield _open_entry(records.read_whole(value, self.layout, name), self.layout, name)
            else:
                yield open_source(value, self.layout, name)

    def _entry(self, key: object) -> Any:
        value = records.entry_of(self.X, key, self.name)
        return list(value) if hasattr(self.X, "columns") else value

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        """Every key's images have the same mask."""
        if not accumulator.takes_one_image:  # per-image statistics pool nothing
            report(accumulator.options.on_mismatch, self._pools_variables())
        keys = getattr(self.X, "columns", self.X)
        if names_an_entry(mask) and (self.is_entry or mask in keys or not may_be_files(mask)):
            mask = _nonzero(self._entry(mask))
        measure_each(((entry, mask) for entry in self.entries()), accumulator)

    def _pools_variables(self) -> str | None:
        """Detect several variables of an xarray Dataset, which are different quantities."""
        has_several_keys = isinstance(self.key, tuple) and len(self.key) > 1
        if not (has_several_keys and is_instance(self.X, "xarray", "Dataset")):
            return None
        names = list(cast(tuple[str, ...], self.key))
        return (
            f"The variables {names} of {self.name} would share one set of statistics. To give "
            f"each its own, drop key and make them channels, with X[{names}].to_dataarray() and a "
            "layout that starts with C."
        )

    def load(self, plan: Plan | None = None) -> Any:
        loaded = super().load(plan)
        return (
            dict(zip(self.key, loaded, strict=True)) if isinstance(self.key, tuple) else loaded[0]
        )

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        if isinstance(self.key, tuple):
            return super().apply(plan, out, next_terms)
        (entry,) = self.entries()
        return entry and entry.apply(plan, out, next_terms)


def names_an_entry(mask: object) -> bool:
    return isinstance(mask, str | int) and not isinstance(mask, bool)


def _nonzero(labels: Any) -> object:
    if isinstance(labels, list | tuple) and not detect.is_numbers(labels):
        return [_nonzero(each) for each in labels]
    if detect.is_pil(labels):  # a palette gives its indices
        colours = np.atleast_3d(labels)[..., [band != "A" for band in labels.getbands()]]
        return (colours > (127 if labels.format == "JPEG" else 0)).any(-1)
    if is_file(labels):
        if len(files := MaskFiles([labels])) != 1:
            raise ValueError(f"A record's mask must be one file, but it names {files!r}.")
        return next(masks.read(files))
    if labels is None:
        return None
    if np.ma.isMaskedArray(labels):
        labels = labels.filled(0)
    if not (is_tensor(labels) or detect.is_dask_array(labels) or detect.is_xarray(labels)):
        labels = np.asarray(labels)
    return (labels != 0) & (labels == labels)  # NaN selects nothing


class PaddedSource(Source):
    @staticmethod
    def accepts(X: object) -> bool:
        return isinstance(X, Padded)

    def _whole(self) -> Batch:
        """The padding included."""
        axes = slots(self.X, self.layout)[0]
        return open_source(self.X.images, axes, self.name, is_entry=True).load().batch()

    def _slots(self, whole: Batch) -> Iterator[tuple[dict[str, Any], Batch | None]]:
        """Each image, or None, after its index by letter."""
        for index in slots(self.X, self.layout)[1]:
            if index is None:
                yield {}, None
            else:
                region = dict(zip(whole.axes, index, strict=True))
                yield region, whole.tile(region)._replace(axes=whole.axes.replace("N", ""))

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        whole = self._whole()
        if isinstance(mask, list | tuple):
            raise TypeError(
                "The mask of a padded batch is one array. Use pad_images(masks).images."
            )
        mask = None if mask is None else masks.checked(mask, whole)
        for region, image in self._slots(whole):
            if image is None:
                accumulator.skip()
            else:
                accumulator.add(masks.applied(masks.part_of(mask, region, whole.axes), image))

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Padded:
        refuse_out(out)
        whole = self._whole()
        images = [image for _, image in self._slots(whole)]
        if not any(images):
            raise ValueError("The padded batch holds no image, only padding.")
        result = plan.describe(next(filter(None, images)))
        axes = batch_axes(result.axes, plan.target_layout)
        x = rearrange(whole.values, whole.axes, axes)
        keeps_layout = plan.formula.options.output_layout is None
        out = outputs.allocate(x, result.dtype, None if keeps_layout else tuple(x.shape))
        for n, (height, width) in enumerate(arrays.to_numpy(self.X.sizes).tolist()):
            for margin in margins(axes, n, height, width):
                out[margin] = _saturated(x[margin], result.dtype)
            terms = None if next_terms is None else next_terms(1)
            if (image := images[n]) is not None:
                plan.write_into(image, out, slot(axes, n, height, width), terms)
        return Padded(out, self.X.sizes)

    def images(self, plan: Plan | None = None) -> Iterator[ArraySource | None]:
        for n, index in enumerate(slots(self.X, self.layout)[1]):
            name = f"{self.name}[{n}]"
            yield ArraySource(self.X.images[index], self.layout, name, True) if index else None

    def stacked(self) -> Array:
        return self.X.images

    def peek(self) -> Iterator[Batch | None]:
        return (image for _, image in self._slots(self._whole()) if image is not None)

    def count(self) -> int:
        return len(self.X.sizes)


def _saturated(padding: Array, target: str) -> Array:
    padding = padding.detach() if is_tensor(padding) else padding
    if target not in arrays.INTEGER_RANGES or arrays.type_name(padding) == target:
        return padding
    floats = padding.float() if is_tensor(padding) else padding.astype(np.float64)
    low, high = arrays.saturation_limits(target)
    return arrays.namespace(floats).nan_to_num(floats).clip(low, high).round()


class DaskBagSource(ShowsDasksProgress, StreamSource):
    @staticmethod
    def accepts(X: object) -> bool:
        return is_instance(X, "dask.bag", "Bag")

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        if accumulator.needs_order:
            raise ValueError(
                "A Dask bag's images come in no order, which groups and per-image statistics need. "
                "Pass iter(bag), or use bag.map(norm.statistics)."
            )
        if accumulator.weights is not None or not (mask is None or names_an_entry(mask)):
            raise ValueError(
                "A Dask bag takes no sample_weight or mask. Use a Dask array for them."
            )
        measure = partial(_measure_partition, accumulator.on_one_thread(), mask)
        total = self.X.reduction(measure, accumulator.spec.merged, split_every=FAN_IN)
        # Without a cluster a bag would start processes, but threads are enough for the kernels.
        accumulator.add_statistics(total.to_delayed().compute())


def _measure_partition(
    make_accumulator: Callable[..., Accumulator], mask: object, partition: Iterable[Any]
) -> Statistics:
    accumulator = make_accumulator()
    options = accumulator.options
    open_source(iter(partition), options.layout, key=options.key).measure(accumulator, mask)
    return accumulator.total()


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
    ForeignArraySource,
    StreamSource,
)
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
    """X as a source of images. An entry of a list or a stream may be one image, and is no table."""
    for kind in _KINDS if key is None else _KINDS_WITH_KEY:
        if kind.accepts(X):
            return kind(X, layout, name, is_entry, key, align)
    if isinstance(X, Mapping) and not is_array_like(X):  # a sparse DOK array is both
        raise TypeError(
            f"{name} is a mapping with the keys {list(X)!r:.200}. Name its images with key, "
            "or pass the images in it, or a list of such mappings."
        )
    return ArraySource(X, layout, name, is_entry)  # whatever NumPy can convert


def refuse_stream(X: object) -> None:
    """For a call that would fit X and then transform it."""
    if StreamSource.accepts(X):
        raise StreamSource.cannot_be_held(X)


def _open_entry(images: object, layout: str, name: str) -> Source | None:
    """For what has been found in an item or a record."""
    if images is None:
        return None
    if isinstance(images, list) and not detect.is_numbers(images):
        return CompositeSource([_open_entry(each, layout, name) for each in images], layout, name)
    if is_file(images):
        return FileSource(images, layout, str(images) if is_path(images) else name)
    return open_source(images, layout, name, is_entry=True)

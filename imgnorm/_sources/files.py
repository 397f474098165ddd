"""Pictures and image files: a PIL image, a folder, an archive, a glob, paths or ``ImageFiles``."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._core.arrays import Array
from imgnorm._core.formula import Options
from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._core.messages import Cure, ForPython, Message, report
from imgnorm._core.statistics import Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.per_image import PerImageCollector
from imgnorm._engine.transform import Plan
from imgnorm._io import (
    Declared,
    Decoded,
    FileReader,
    ImageFiles,
    ImagePieces,
    Later,
    ReadOptions,
    Reserve,
    SkippedFile,
    check_files,
    decode_files,
    map_files,
    masks_of,
    oriented_like,
    pil_to_array,
    read_named,
    shown,
    stored_order,
    warn_if_sequential,
)
from imgnorm._io.storage import is_file
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource
from imgnorm._sources.base import NextTerms, Source, is_column_of_files, is_path, is_pil
from imgnorm._sources.composite import CompositeSource, refuse_out

_COLOURS = {1: "L", 3: "RGB", 4: "RGBA"}
# A run must be long enough to repay merging it, and there must be enough to share out evenly.
_FEWEST_RUNS = 32
_LONGEST_RUN = 256
_GROUP_BYTES = 4 << 20
_LONGEST_FETCHED_RUN = 16  # whose files are all held, as a compressed tar is read in one order
# With files that take less than this, threads lose more in passing the GIL than they gain.
_QUICK_SECONDS = 140e-6


def colour_of(shape: tuple[int, ...], is_physical: bool) -> str:
    if is_physical and len(shape) > 3:  # Its channels are modalities or times.
        return "bands"
    return _COLOURS.get(shape[0], "bands")


class PictureSource(ArraySource):
    """X is a PIL image, or a ``(C, H, W)`` or ``(C, D, H, W)`` array from a decoder."""

    accepts = staticmethod(is_pil)
    declared = Declared()

    @classmethod
    def of_file(
        cls, image: np.ndarray, declared: Declared, layout: str, name: str
    ) -> "PictureSource":
        source = cls(image, layout, shown(name))
        source.declared = declared
        return source

    def batch(self, *, single: bool = True) -> Batch:
        """Arranged as the layout has one image."""
        layout, name = self.layout, self.name
        values, missing = self.X, None
        if type(values) is not np.ndarray:
            values, missing = (pil_to_array(values), None) if is_pil(values) else self._converted()
        stored = self._stored_axes(values.ndim)
        if "C" not in layout and len(values) > 1:
            raise ValueError(
                f"{name} has {len(values)} channels, but layout={layout!r} has no C. "
                "Use a layout with C, or convert it to grey."
            )
        axes, declared = layout.replace("N", ""), self.declared
        return Batch(
            rearrange(values, stored, axes),
            axes,
            None if missing is None else rearrange(missing, stored, axes),
            colour=colour_of(values.shape, declared.is_physical),
            name=name,
            is_physical=declared.is_physical,
            max_value=declared.max_value,
            scales=_as_text(declared.scales) if declared.scales else None,
        )

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        batch = self.batch()
        if mask is not None:
            accumulator.check(batch)
            batch = masks.applied(masks.checked(mask, batch), batch)
        accumulator.add(self.without_padding(batch))

    def without_padding(self, batch: Batch) -> Batch:
        if self.declared.valid is None:
            return batch
        valid = self.arranged(self.declared.valid)
        return batch._replace(valid=valid if batch.valid is None else valid & batch.valid)

    def arranged(self, mask: np.ndarray) -> np.ndarray:
        """A mask that has the axes of the decoded image, with those of its batch."""
        stored, axes = self._stored_axes(mask.ndim), self.layout.replace("N", "")
        return rearrange(np.broadcast_to(mask, self.X.shape), stored, axes)

    def apply(self, plan: Plan, out: Any = None, next_terms: NextTerms | None = None) -> Any:
        return super().apply(plan, out, next_terms or _terms_without_padding([self], plan))

    def count(self) -> int:
        return 1

    def _stored_axes(self, rank: int) -> str:
        """The layout's letters for the axes as they were decoded."""
        name, layout = self.name, self.layout
        if rank == 3:
            if "H" not in layout or "W" not in layout:
                raise ValueError(
                    f"{name} is a picture, which needs a layout with H and W; got {layout!r}."
                )
            return "CHW"
        pixel_axes = canonical_axes(layout)[2:]
        if len(pixel_axes) != rank - 1:
            cause = f"{name} is a volume of shape {self.X.shape}, but layout={layout!r} does not "
            cause += f"have its {rank - 1} pixel axes. To use it, "
            raise ValueError(Message(cause, Cure("layout", "NCDHW" if rank == 4 else None), "."))
        return "CZYX" if sorted(pixel_axes) == list("XYZ") else "C" + pixel_axes


def _as_text(scales: tuple[tuple[float, float], ...]) -> str:
    """The same for grey and colour files whose channels all have one scale and offset."""
    pairs = scales if len(set(scales)) > 1 else scales[:1]
    return ", ".join(f"{scale:.7g} x {offset + 0.0:+.7g}" for scale, offset in pairs)


def _terms_without_padding(pictures: list[Any], plan: Plan) -> NextTerms | None:
    """A plan would find each image's own statistics from all of its pixels."""
    has_padding = any(each and each.declared.valid is not None for each in pictures)
    if plan.formula.per_image is None or not has_padding:
        return None
    collector, rows = PerImageCollector(plan), itertools.count()
    CompositeSource(pictures, plan.source_layout).measure(collector, None)
    terms = collector.collected()
    return lambda n_images: terms.select(np.array([next(rows)]))


class FileSource(Source):
    """A path or an encoded image among other entries, where it stands for one image."""

    def load(self, n_threads: int | None = None, on_mismatch: str | None = None) -> PictureSource:
        image, declared, _ = read_named(self.X, self.name, ReadOptions(on_mismatch=on_mismatch))
        return PictureSource.of_file(image, declared, self.layout, self.name)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        self.load(on_mismatch=accumulator.options.on_mismatch).measure(accumulator, mask)

    def stacked(self) -> Array:
        return self.load().stacked()

    def paths(self) -> list[Any] | None:
        return [self.X] if is_path(self.X) else None


class FilesSource(CompositeSource):
    @staticmethod
    def accepts(X: Any) -> bool:
        if isinstance(X, list | tuple):
            return bool(X) and all(map(is_file, X))
        return isinstance(X, ImageFiles) or is_file(X) or is_column_of_files(X)

    def __init__(self, X: Any, layout: str, name: str = "X", is_entry: bool = False) -> None:
        super().__init__(X if isinstance(X, ImageFiles) else ImageFiles(X), layout, name, is_entry)

    def entries(self) -> list[Any]:
        return self.load()

    def load(self, n_threads: int | None = None, options: Options | None = None) -> list[Any]:
        n_threads, order = n_threads or default_thread_count(), stored_order(self.X)
        decoded = decode_files(self.X, n_threads, piecewise=False, order=order, options=options)
        loaded: list[Any] = [None] * len(self.X)
        indices = order or range(len(self.X))
        for index, (path, image, declared) in zip(indices, decoded, strict=True):
            if isinstance(image, np.ndarray):
                loaded[index] = PictureSource.of_file(image, declared, self.layout, path)
        return loaded

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        if self.accepts(mask_files := _without_gaps(mask)):
            mask = masks_of(self.X, mask_files)
        check_files(self.X, accumulator.options.on_mismatch)
        _FilesFit(self.X, mask, self.layout, accumulator).measure()

    def apply(self, plan: Plan, out: Any = None, next_terms: NextTerms | None = None) -> Any:
        refuse_out(out)
        options = plan.formula.options
        check_files(self.X, options.on_mismatch)
        pictures = self.load(plan.backend.n_threads, options)
        if plan.formula.per_image is not None and next_terms is None:
            _check_volumes([each.name for each in pictures if each and each.X.ndim == 3], options)
            next_terms = _terms_without_padding(pictures, plan)
        return CompositeSource(pictures, self.layout).apply(plan, None, next_terms)

    def paths(self) -> list[Any] | None:
        return None  # it has options of its own to read them with

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int:
        return len(self.X)


def may_be_files(mask: Any) -> bool:
    """A string could also be a record's key. A list may have gaps, as its images may."""
    if isinstance(mask, str):
        is_path_or_glob = any(mark in mask for mark in "/\\*?[")
        return is_path_or_glob or os.path.exists(mask)  # noqa: PTH110 (Path may raise)
    return FilesSource.accepts(_without_gaps(mask))


def _without_gaps(files: Any) -> Any:
    if not isinstance(files, list | tuple):
        return files
    return [each for each in files if each is not None]


def _check_volumes(slices: list[str], options: Options) -> None:
    """For statistics of each image, given the files that hold only one slice."""
    if len(slices) > 1 and len(canonical_axes(options.layout)) > 4:
        grouped = "GroupedNormalizer(ZNormalizer(), by='folder')"
        message = Message(
            f"{slices[0]} and {slices[1]} are single slices, and each would be normalised alone, "
            f"not with its volume. For the statistics of each series, use {grouped}",
            ForPython(". For those of each slice, pass layout='NCHW'"),
            ".",
        )
        report(options.on_mismatch, message)


class _FilesFit:
    """One fit of files. ``mask`` is None, what ``masks_of`` gave for them, or arrays."""

    def __init__(self, files: ImageFiles, mask: Any, layout: str, total: Accumulator) -> None:
        self._files, self._layout, self._total = files, layout, total
        self._order, self._n_threads = stored_order(files), total.backend.thread_count()
        # Threads that have no file of their own help with the large ones.
        n_each = math.ceil(self._n_threads / max(len(files), 1))
        piecewise = mask is None and not total.needs_whole_images
        self._images = FileReader(files, n_each, piecewise=piecewise, options=total.options)
        self._masks, self._arrays = None, mask
        if isinstance(mask, ImageFiles):
            self._masks, self._arrays = FileReader(mask, 1, piecewise=False), None
            if mask:
                warn_if_sequential(mask, mask.paths[0])
        self._readers = [reader for reader in (self._images, self._masks) if reader]
        self._has_stream = any(reader.has_stream for reader in self._readers)
        self._start, self._n_read, self._slices = time.perf_counter(), 0, list[str]()

    def measure(self) -> None:
        total = self._total
        # Other masks may be readable only in turn, and torch's current device is a thread's own.
        are_at_hand = self._arrays is None or isinstance(self._arrays, list | tuple | np.ndarray)
        if are_at_hand and not total.needs_order and total.backend.name != "torch":
            self._measure_in_runs(self._order or range(len(self._files)))
            return
        if self._order:
            warn_if_sequential(self._files, self._files.paths[self._order[-1]])
        fetch = (lambda index: self._fetch([index])) if self._has_stream else None
        with closing(
            map_files(self._read, range(len(self._files)), self._n_threads, fetch)
        ) as each:
            for index, (read, array) in enumerate(masks.paired(each, self._arrays, self._layout)):
                self._add(total, index, read, array, lambda nbytes: None, lambda action: action())
        _check_volumes(self._slices, total.options)

    def _measure_in_runs(self, order: Sequence[int]) -> None:
        """The runs depend on the files alone, so that no thread count changes the result."""
        total, new_accumulator, lock = self._total, self._total.on_one_thread(), threading.Lock()
        weights = None if total.weights is None else total.weights.take(len(order))
        pairs = () if self._arrays is None else masks.paired(order, self._arrays, self._layout)
        arrays = [array for _, array in pairs]
        longest = _LONGEST_FETCHED_RUN if self._has_stream else _LONGEST_RUN
        length = min(len(order) // _FEWEST_RUNS + 1, longest)
        runs = [order[start : start + length] for start in range(0, len(order), length)]

        def show_progress(n_images: int) -> None:
            if total.on_progress is not None:
                with lock:
                    total.on_progress(n_images)

        def measure_run(run: Sequence[int], reserve: Reserve, later: Later) -> Statistics:
            own = new_accumulator(sample_weight=None if weights is None else weights[list(run)])
            own.backend = own.backend._replace(n_threads=self._images.n_threads)
            own.on_progress = show_progress
            for group in self._read_in_groups(run, reserve, later):
                for index, read in group:
                    self._add(own, index, read, arrays[index] if arrays else None, reserve, later)
            statistics = own.total()
            reserve(2 * statistics.pixel_sums.total.nbytes if statistics.pixel_sums else 0)
            return statistics

        fetch = self._fetch if self._has_stream else None
        with closing(map_files(measure_run, runs, self._n_threads, fetch, self._is_quick)) as parts:
            for statistics in parts:
                total.add_statistics(statistics)

    def _read_in_groups(
        self, run: Sequence[int], reserve: Reserve, later: Later
    ) -> Iterator[list[tuple[int, Any]]]:
        """Taking turns at every file would push each step's code out of the processor's caches."""
        group, nbytes = [], 0
        for index in run:
            group.append((index, read := self._read(index, reserve, later)))
            nbytes += read[0].pixels.nbytes if isinstance(read[0], Decoded) else _GROUP_BYTES
            # A reader may fill the same array again.
            if nbytes >= _GROUP_BYTES or index == run[-1] or self._files.reader is not None:
                yield group
                group.clear()
                nbytes = 0

    def _is_quick(self) -> bool:
        return time.perf_counter() - self._start < (self._n_read + 20) * _QUICK_SECONDS

    def _fetch(self, indices: Sequence[int]) -> None:
        for reader, index in itertools.product(self._readers, indices):
            reader.fetch(reader.files.paths[index])

    def _read(self, index: int, reserve: Reserve, later: Later) -> tuple[Any, Any]:
        """The image, or None if it or its mask is skipped; and any mask that is a file."""
        image, reader = self._images.read(self._files.paths[index], reserve, later), self._masks
        self._n_read += 1
        if reader is None:
            return image, None
        mask = reader.read(reader.files.paths[index], lambda nbytes: None, later)
        return mask and image, mask

    def _add(
        self, into: Accumulator, index: int, read: Any, array: Any, reserve: Reserve, later: Later
    ) -> None:
        path, (image, mask) = self._files.paths[index], read
        if image is None:
            into.skip()
            return
        if isinstance(image, ImagePieces):
            try:
                with closing(image.decoded(later)) as pieces:
                    into.add_tiles((self._tile(each, path, reserve) for each in pieces), 1)
            except SkippedFile:
                return
        else:
            picture = PictureSource.of_file(image.pixels, image.declared, self._layout, path)
            image = image.pixels
            if self._masks is None:
                picture.measure(into, array)
            else:
                into.add(_masked(picture, self._masks.files.paths[index], *mask[:2]))
            if into.takes_one_image and image.ndim == 3:
                self._slices.append(path)
        if self._files.on_read is not None:
            self._files.on_read(path, image.shape, image.dtype.name)

    def _tile(self, piece: Decoded, path: str, reserve: Reserve) -> Batch:
        reserve(piece.pixels.nbytes)  # which also ends a fit that has been given up
        picture = PictureSource.of_file(piece.pixels, piece.declared, self._layout, path)
        return picture.without_padding(picture.batch())


def measure_paths(paths: list[Any], mask: Any, layout: str, accumulator: Accumulator) -> None:
    """For paths that were found among other things, and masks that are files."""
    found = masks_of(ImageFiles(_without_gaps(paths)), _without_gaps(mask))
    own_masks: Iterator[Any] = decode_files(found, 1, piecewise=False)
    for path in paths:
        if path is None:
            accumulator.skip()
        else:
            picture = FileSource(path, layout, str(path)).load(1, accumulator.options.on_mismatch)
            accumulator.add(_masked(picture, *next(own_masks)))


def _masked(picture: PictureSource, mask_path: str, valid: np.ndarray, declared: Declared) -> Batch:
    valid = oriented_like(valid, declared, picture.declared, mask_path)
    shape = picture.X.shape
    if valid.shape[1:] != shape[1:] or len(valid) not in (1, shape[0]):
        raise ValueError(
            f"The mask {shown(mask_path)} has shape {valid.shape}, but its image {picture.name} "
            f"has {shape}. Resize the mask to the image, with nearest-neighbour sampling."
        )
    return picture.without_padding(picture.batch()._replace(valid=picture.arranged(valid)))

"""Image files: a folder, an archive, a glob, paths or ``ImageFiles``, and how workers fit them."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._core.arrays import Array
from imgnorm._core.formula import Options
from imgnorm._core.statistics import Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._io import Decoded, SkippedFile, check_files, decode_files, masks_of, stored_order
from imgnorm._io.image_files import (
    ImageFiles,
    closing_own,
    files_for_call,
    storage_of,
    warn_if_sequential,
)
from imgnorm._io.read import ReadOptions, read_named
from imgnorm._io.storage import is_file
from imgnorm._io.streaming import FileReader, ImagePieces, Job, map_files
from imgnorm._sources import masks
from imgnorm._sources.base import NextTerms, Paths, Source, is_column_of_files, is_path
from imgnorm._sources.composite import CompositeSource, check_volumes, refuse_out
from imgnorm._sources.pictures import PictureSource

# A run must be long enough to repay merging it, and there must be enough to share out evenly.
_FEWEST_RUNS = 32
_LONGEST_RUN = 256
_GROUP_BYTES = 4 << 20
_LONGEST_FETCHED_RUN = 16  # whose files are all held, as a compressed tar is read in one order
# With files that take less than this, threads lose more in passing the GIL than they gain.
_QUICK_SECONDS = 140e-6
_TINY_BYTES = 16 << 10

# An image, or None if it or its mask is skipped; and any mask that is a file.
_Read = tuple[Decoded | ImagePieces | None, masks.MaskFile | None]


class FileSource(Source):
    """A path or an encoded image among other entries, where it stands for one image."""

    def load(self, plan: Plan | None = None) -> PictureSource:
        return self._read(plan.formula.options if plan else None)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        self._read(accumulator.options).measure(accumulator, mask)

    def _read(self, options: Options | None) -> PictureSource:
        choices = ReadOptions(on_mismatch=options and options.on_mismatch)
        image, declared, _ = read_named(self.X, self.name, choices)
        return PictureSource.of_file(image, declared, self.layout, self.name)

    def stacked(self) -> Array:
        return self.load().stacked()

    def paths(self) -> Paths | None:
        return [self.X] if is_path(self.X) else None


class FilesSource(Source):
    @staticmethod
    def accepts(X: object) -> bool:
        if isinstance(X, list | tuple):
            return bool(X) and all(map(is_file, X))
        return isinstance(X, ImageFiles) or is_file(X) or is_column_of_files(X)

    def __post_init__(self) -> None:
        self.X = files_for_call(self.X)

    def load(self, plan: Plan | None = None) -> list[PictureSource | None]:
        n_threads = plan.backend.thread_count() if plan else default_thread_count()
        order, options = stored_order(self.X), plan.formula.options if plan else None
        decoded = decode_files(self.X, n_threads, piecewise=False, order=order, options=options)
        loaded: list[PictureSource | None] = [None] * len(self.X)
        indices = order or range(len(self.X))
        with closing_own(self.X), closing(decoded):
            for index, (path, image, declared) in zip(indices, decoded, strict=True):
                if isinstance(image, np.ndarray):
                    loaded[index] = PictureSource.of_file(image, declared, self.layout, path)
        return loaded

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        mask_files = _without_gaps(mask)
        with closing_own(self.X), ExitStack() as open_masks:
            if self.accepts(mask_files):
                mask = masks_of(self.X, mask_files)
                if not isinstance(mask_files, ImageFiles):
                    open_masks.enter_context(mask)
            check_files(self.X, accumulator.options.on_mismatch)
            _FilesFit(self.X, mask, self.layout, accumulator).measure()

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Any:
        refuse_out(out)
        with closing_own(self.X):
            check_files(self.X, plan.formula.options.on_mismatch)
            return CompositeSource(self.load(plan), self.layout).apply(plan, None, next_terms)

    def images(self, plan: Plan | None = None) -> Iterator[PictureSource | None]:
        return iter(self.load(plan))

    def stacked(self) -> Array:
        return CompositeSource(self.load(), self.layout).stacked()

    def count(self) -> int:
        return len(self.X)


def may_be_files(mask: object) -> bool:
    """A string could also be a record's key. A list may have gaps, as its images may."""
    if isinstance(mask, str):
        is_path_or_glob = any(mark in mask for mark in "/\\*?[")
        return is_path_or_glob or os.path.exists(mask)  # noqa: PTH110 (Path may raise)
    return FilesSource.accepts(_without_gaps(mask))


def with_mask_files(
    paths: Paths, source: object, layout: str
) -> Iterator[tuple[Source | None, object]]:
    """Each of the paths that were found among other things, with its own mask from ``source``."""
    found = masks.read(masks_of(ImageFiles(_without_gaps(paths)), _without_gaps(source)))
    for path in paths:
        yield (None, None) if path is None else (FileSource(path, layout, str(path)), next(found))


def _without_gaps(files: object) -> Any:
    if not isinstance(files, list | tuple):
        return files
    return [each for each in files if each is not None]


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
        readers = filter(None, (self._images, self._masks))
        self._streams = [reader for reader in readers if storage_of(reader.files).has_stream]
        self._start, self._n_read, self._slices = time.perf_counter(), 0, list[str]()
        self._are_tiny = False

    def measure(self) -> None:
        total = self._total
        # Other masks may be readable only in turn, and torch's current device is a thread's own.
        are_at_hand = self._arrays is None or isinstance(self._arrays, list | tuple | np.ndarray)
        if are_at_hand and not total.needs_order and total.backend.name != "torch":
            self._measure_in_runs(self._order or range(len(self._files)))
            return
        if self._order:
            warn_if_sequential(self._files, self._files.paths[self._order[-1]])
        indices = range(len(self._files))
        with closing(
            map_files(self._read, indices, self._n_threads, lambda i: self._fetch([i]))
        ) as each:
            pairs = masks.paired(each, self._arrays, self._layout)
            for index, ((image, mask), array) in enumerate(pairs):
                self._add(total, index, image, mask or array, Job())
        check_volumes(self._slices, total.options)

    def _measure_in_runs(self, order: Sequence[int]) -> None:
        """The runs depend on the files alone, so that no thread count changes the result."""
        total, new_accumulator, lock = self._total, self._total.on_one_thread(), threading.Lock()
        weights = None if total.weights is None else total.weights.take(len(order))
        pairs = () if self._arrays is None else masks.paired(order, self._arrays, self._layout)
        arrays = dict(enumerate(array for _, array in pairs))
        longest = _LONGEST_FETCHED_RUN if self._streams else _LONGEST_RUN
        length = min(len(order) // _FEWEST_RUNS + 1, longest)
        runs = [order[start : start + length] for start in range(0, len(order), length)]

        def show_progress(n_images: int) -> None:
            if total.on_progress is not None:
                with lock:
                    total.on_progress(n_images)

        def measure_run(run: Sequence[int], job: Job) -> Statistics:
            own = new_accumulator(sample_weight=None if weights is None else weights[list(run)])
            own.backend = own.backend._replace(n_threads=self._images.n_threads)
            own.on_progress = show_progress
            for index, (image, mask) in self._read_in_groups(run, job):
                self._add(own, index, image, mask or arrays.get(index), job)
            statistics = own.total()
            job.reserve(2 * statistics.pixel_sums.total.nbytes if statistics.pixel_sums else 0)
            return statistics

        parts = map_files(measure_run, runs, self._n_threads, self._fetch, self._is_quick)
        with closing(parts):
            for statistics in parts:
                total.add_statistics(statistics)

    def _read_in_groups(self, run: Sequence[int], job: Job) -> Iterator[tuple[int, _Read]]:
        """Taking turns at every file would push each step's code out of the processor's caches."""
        group, nbytes = [], 0
        for index in run:
            group.append((index, read := self._read(index, job)))
            nbytes += read[0].pixels.nbytes if isinstance(read[0], Decoded) else _GROUP_BYTES
            # A reader may fill the same array again.
            if nbytes >= _GROUP_BYTES or index == run[-1] or self._files.reader is not None:
                yield from group
                group.clear()
                nbytes = 0

    def _is_quick(self) -> bool:
        """Tiny images are quick unless their storage is slow, so one hiccup does not count."""
        allowed = 2 * self._n_read + 200 if self._are_tiny else self._n_read + 20
        return time.perf_counter() - self._start < allowed * _QUICK_SECONDS

    def _fetch(self, indices: Sequence[int]) -> None:
        for reader, index in itertools.product(self._streams, indices):
            reader.fetch(reader.files.paths[index])

    def _read(self, index: int, job: Job) -> _Read:
        image = self._images.read(self._files.paths[index], job)
        self._n_read += 1
        self._are_tiny = isinstance(image, Decoded) and image.pixels.nbytes <= _TINY_BYTES
        if self._masks is None:
            return image, None
        path = self._masks.files.paths[index]
        mask = self._masks.read(path, Job(later=job.later))  # The image has reserved the room.
        if not isinstance(mask, Decoded):
            return None, None
        return image, masks.MaskFile(path, mask.pixels, mask.declared)

    def _add(self, into: Accumulator, index: int, image: Any, mask: object, job: Job) -> None:
        path = self._files.paths[index]
        if image is None:
            into.skip()
            return
        if isinstance(image, ImagePieces):
            try:
                with closing(image.decoded(job.later)) as pieces:
                    into.add_tiles((self._tile(each, path, job) for each in pieces), 1)
            except SkippedFile:
                return
        else:
            image, declared, _ = image
            PictureSource.of_file(image, declared, self._layout, path).measure(into, mask)
            if into.takes_one_image and image.ndim == 3:
                self._slices.append(path)
        if self._files.on_read is not None:
            self._files.on_read(path, image.shape, image.dtype.name)

    def _tile(self, piece: Decoded, path: str, job: Job) -> Batch:
        job.reserve(piece.pixels.nbytes)  # which also ends a fit that has been given up
        return PictureSource.of_file(piece.pixels, piece.declared, self._layout, path).batch()

"""Fitting image files on several threads.

Where it can, each thread both decodes and measures a *run* of consecutive files, and only the
runs' statistics are merged. Otherwise the threads only decode, and the caller measures in order.
"""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.statistics import Statistics
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._io import Decoded, SkippedFile, stored_order
from imgnorm._io.image_files import ImageFiles, storage_of, warn_if_sequential
from imgnorm._io.streaming import FileReader, ImagePieces, Job, map_files
from imgnorm._sources import masks
from imgnorm._sources.composite import check_volumes
from imgnorm._sources.pictures import PictureSource

# There must be enough runs to share out evenly, and a run must be long enough to repay its merge.
_FEWEST_RUNS = 32
_LONGEST_RUN = 256
# A compressed tar is read in one order, so all the files of a run are held until their turn.
_LONGEST_FETCHED_RUN = 16
# A thread decodes this much before it measures any of it, which still fits in a processor's cache.
_GROUP_BYTES = 4 << 20

# With files that take less than this, threads lose more in passing the GIL than they gain.
_QUICK_SECONDS = 140e-6
# An image this small is quick unless its storage is slow.
_TINY_BYTES = 16 << 10
# The time of this many files is allowed for starting up, and that of more if the images are tiny.
_FILES_OF_GRACE = 20
_TINY_FILES_OF_GRACE = 200


class _Entry(NamedTuple):
    """One file that has been read."""

    position: int  # Among the files.
    image: Decoded | ImagePieces | None  # None if it is skipped, or if its mask is.
    mask_file: masks.MaskFile | None = None


class FilesFit:
    """One fit of files into ``total``. ``mask`` is None, what ``masks_of`` gave, or arrays."""

    def __init__(self, files: ImageFiles, mask: Any, layout: str, total: Accumulator) -> None:
        self._files = files
        self._layout = layout
        self._total = total
        self._stored_order = stored_order(files)
        self._n_threads = total.backend.thread_count()

        # Threads that have no file of their own help with the large ones.
        threads_per_file = math.ceil(self._n_threads / max(len(files), 1))
        piecewise = mask is None and not total.needs_whole_images
        self._image_reader = FileReader(
            files, threads_per_file, piecewise=piecewise, options=total.options, layout=layout
        )
        readers = [self._image_reader]

        self._mask_reader = None
        self._mask_arrays = None
        if isinstance(mask, ImageFiles):
            self._mask_reader = FileReader(mask, 1, piecewise=False, layout=layout)
            readers.append(self._mask_reader)
            if len(mask) > 0:
                warn_if_sequential(mask, mask.paths[0])
        else:
            self._mask_arrays = mask
        self._tar_readers = [reader for reader in readers if storage_of(reader.files).has_stream]

        self._start_time = time.perf_counter()
        self._n_read = 0
        self._last_was_tiny = False
        self._single_slices: list[str] = []  # The files that hold no volume.

    def measure(self) -> None:
        """Add all the files to the total."""
        if self._can_measure_in_runs():
            self._measure_in_runs()
        else:
            self._measure_in_order()

    def _can_measure_in_runs(self) -> bool:
        """Tell whether any thread may measure any file, at any time."""
        if self._total.needs_order:
            return False
        if self._total.backend.name == "torch":
            return False  # Each thread has a current device of its own.
        # Masks of other kinds, such as a generator, may be readable only in turn.
        return self._mask_arrays is None or isinstance(self._mask_arrays, list | tuple | np.ndarray)

    def _measure_in_order(self) -> None:
        """Decode the files on threads, and measure them here, one after another."""
        if self._stored_order:
            warn_if_sequential(self._files, self._files.paths[self._stored_order[-1]])

        def fetch_one(position: int) -> None:
            self._fetch([position])

        entries = map_files(self._read, range(len(self._files)), self._n_threads, fetch_one)
        with closing(entries):
            for entry, mask_array in masks.pair_with(entries, self._mask_arrays, self._layout):
                self._add(self._total, entry, mask_array, Job())
        check_volumes(self._single_slices, self._total.options)

    def _measure_in_runs(self) -> None:
        """Measure each run of files on one thread, and merge the runs' statistics in order."""
        total = self._total
        order = self._stored_order or range(len(self._files))
        new_accumulator = total.on_one_thread()
        progress_lock = threading.Lock()

        weights = None
        if total.weights is not None:
            weights = total.weights.take(len(order))
        mask_arrays = {}
        if self._mask_arrays is not None:
            mask_arrays = dict(masks.pair_with(range(len(order)), self._mask_arrays, self._layout))

        def show_progress(n_images: int) -> None:
            if total.on_progress is not None:
                with progress_lock:
                    total.on_progress(n_images)

        def measure_run(run: Sequence[int], job: Job) -> Statistics:
            run_weights = None if weights is None else weights[list(run)]
            accumulator = new_accumulator(sample_weight=run_weights)
            n_threads = self._image_reader.n_threads
            accumulator.backend = accumulator.backend._replace(n_threads=n_threads)
            accumulator.on_progress = show_progress
            for entry in self._read_in_groups(run, job):
                self._add(accumulator, entry, mask_arrays.get(entry.position), job)
            statistics = accumulator.total()
            # The sums of a mean image are large, and are held until the run's turn to be merged.
            job.reserve(2 * statistics.pixel_sums.total.nbytes if statistics.pixel_sums else 0)
            return statistics

        runs = self._split_into_runs(order)
        results = map_files(measure_run, runs, self._n_threads, self._fetch, self._are_files_quick)
        with closing(results):
            for statistics in results:
                total.add_statistics(statistics)

    def _split_into_runs(self, order: Sequence[int]) -> list[Sequence[int]]:
        """Divide the files by their number alone, so that no thread count changes the result."""
        longest = _LONGEST_FETCHED_RUN if self._tar_readers else _LONGEST_RUN
        length = min(len(order) // _FEWEST_RUNS + 1, longest)
        return [order[start : start + length] for start in range(0, len(order), length)]

    def _read_in_groups(self, run: Sequence[int], job: Job) -> Iterator[_Entry]:
        """Yield a run's files, reading several small ones before giving any to be measured.

        To take turns at every file would push each step's code out of the processor's caches.
        """
        may_reuse_array = self._files.reader is not None  # A reader may fill one array again.
        group = []
        nbytes = 0
        for position in run:
            entry = self._read(position, job)
            group.append(entry)
            if isinstance(entry.image, Decoded):
                nbytes += entry.image.pixels.nbytes
            if may_reuse_array or nbytes >= _GROUP_BYTES or isinstance(entry.image, ImagePieces):
                yield from group
                group.clear()
                nbytes = 0
        yield from group

    def _are_files_quick(self) -> bool:
        """Tell whether the files have so far been read too quickly for more threads to help."""
        if self._last_was_tiny:
            # Tiny images get twice the time, so that one hiccup does not start the threads.
            n_allowed = 2 * self._n_read + _TINY_FILES_OF_GRACE
        else:
            n_allowed = self._n_read + _FILES_OF_GRACE
        return time.perf_counter() - self._start_time < n_allowed * _QUICK_SECONDS

    def _fetch(self, positions: Sequence[int]) -> None:
        """Unpack ahead those of these images and their masks that are in a compressed tar."""
        for reader in self._tar_readers:
            for position in positions:
                reader.fetch(reader.files.paths[position])

    def _read(self, position: int, job: Job) -> _Entry:
        """Read one image, and its mask if that is a file. This may run on any thread."""
        image = self._image_reader.read(self._files.paths[position], job)
        self._n_read += 1
        self._last_was_tiny = isinstance(image, Decoded) and image.pixels.nbytes <= _TINY_BYTES
        if self._mask_reader is None:
            return _Entry(position, image)

        path = self._mask_reader.files.paths[position]
        # This job reserves no memory, as the image has reserved enough for both.
        mask = self._mask_reader.read(path, Job(later=job.later))
        if not isinstance(mask, Decoded):
            return _Entry(position, None)
        return _Entry(position, image, masks.MaskFile(path, mask.pixels, mask.declared))

    def _add(self, accumulator: Accumulator, entry: _Entry, mask_array: object, job: Job) -> None:
        """Measure one image, whole or in pieces, and tell ``on_read`` of it."""
        path = self._files.paths[entry.position]
        image = entry.image
        if image is None:
            accumulator.skip()
            return

        if isinstance(image, ImagePieces):
            try:
                with closing(image.decoded(job.later)) as pieces:
                    accumulator.add_tiles((self._as_tile(piece, path, job) for piece in pieces), 1)
            except SkippedFile:
                return
            shape = image.shape
            dtype = image.dtype
        else:
            picture = PictureSource.of_file(image.pixels, image.declared, self._layout, path)
            picture.measure(accumulator, entry.mask_file or mask_array)
            shape = image.pixels.shape
            dtype = image.pixels.dtype
            if accumulator.takes_one_image and len(shape) == 3:
                self._single_slices.append(path)
        if self._files.on_read is not None:
            self._files.on_read(path, shape, dtype.name)

    def _as_tile(self, piece: Decoded, path: str, job: Job) -> Batch:
        """Return one piece of a large image as a batch, once there is room for it."""
        job.reserve(piece.pixels.nbytes)  # This also ends a fit that has been given up.
        return PictureSource.of_file(piece.pixels, piece.declared, self._layout, path).batch()

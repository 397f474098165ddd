"""Decoding many files in order, on threads and in bounded memory."""

import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from imgnorm._core.formula import Options
from imgnorm._core.messages import Cure, Message, report
from imgnorm._core.pixels import split
from imgnorm._io.errors import Refusal, SkippedFile, naming_errors
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.names import MEMBER
from imgnorm._io.raster import Admit, Declared, Decoded, WindowedImage
from imgnorm._io.read import ReadOptions, open_stored, whole_raster

_BYTES_AHEAD_PER_THREAD = 80 << 20  # One 24-megapixel photograph.
_REUSED_BYTES = 8 << 20

LARGE_BYTES = 64 << 20
PIECE_BYTES = 16 << 20

Item = TypeVar("Item")
Result = TypeVar("Result")
Reserve = Callable[[int], None]
Later = Callable[[Callable[[], None]], None]

_AHEAD_PER_THREAD = 8
_PATIENCE_SECONDS = 0.5
_GLANCE_SECONDS = 0.003


class Job(NamedTuple):
    """How one item's work keeps in step with the others'. By default there are no others."""

    reserve: Reserve = lambda nbytes: None  # See ``ordered_map``.
    later: Later = lambda action: action()  # For the caller's thread, in the order of the files.


class FileReader:
    """Reads any of ``files`` on any thread, for a normaliser with these ``options`` if given.

    With ``piecewise``, a large TIFF or ``.npy`` file comes as ``ImagePieces``, which are decoded
    on ``n_threads``.
    """

    def __init__(
        self, files: ImageFiles, n_threads: int, *, piecewise: bool, options: Options | None = None
    ) -> None:
        self.files, self.n_threads, self._nodata = files, n_threads, options and options.nodata
        self.options = replace(files._read_options(), on_mismatch=options and options.on_mismatch)
        piecewise = piecewise and files.reader is None and not files._stacks
        self._decode = self._decode_unless_large if piecewise else files._decode

    def read(self, path: str, job: Job) -> "Decoded | ImagePieces | None":
        """Return None if the file is skipped."""
        options, (reserve, later) = self.options, job

        def admit(nbytes: int) -> None:
            options.check_size(nbytes)
            reserve(nbytes)

        try:
            image = self._decode(path, options, admit)
        except OSError as error:
            self.report_error(path, error, later)
            return None
        if isinstance(image, Decoded):
            self.check(path, image, later)
        return image

    def _decode_unless_large(
        self, path: str, options: ReadOptions, admit: Admit
    ) -> "Decoded | ImagePieces":
        storage = self.files._storage
        # Storage.open's two context managers would take a tenth of a small file's time.
        with storage._open(path, options.max_bytes) as file:
            try:
                image = open_stored(file, storage, path, options, admit)
                if isinstance(image, WindowedImage) and _is_large(image, options.max_bytes):
                    admit(image.block_bytes)
                    return ImagePieces(self, path, image)
                return options.render(whole_raster(image, admit))
            except Exception:
                with naming_errors(path):
                    raise

    def report_error(self, path: str, error: OSError, later: Later) -> None:
        if self.files.on_error == "skip":
            later(partial(self.files._report_error, path, error))
        else:  # At once, so that no more files are read.
            self.files._report_error(path, error)

    def check(self, path: str, decoded: Decoded, later: Later) -> None:
        caveat, on_mismatch = decoded.caveat, self.options.on_mismatch
        if decoded.declared.applied_scales and not caveat and on_mismatch != "ignore":
            caveat = _moved_nodata(decoded, self._nodata)
        if caveat and on_mismatch in (None, "warn"):
            later(partial(self.files._report_caveat, path, caveat))
        elif caveat and on_mismatch:
            report(on_mismatch, Message(f"{path} ", caveat))

    def fetch(self, path: str) -> None:
        """See ``ordered_map``."""
        if (storage := self.files._storage).has_stream:
            storage.fetch(self.files._files_of(path), self.options.max_bytes)


def _moved_nodata(decoded: Decoded, nodata: float | tuple[float, ...] | None) -> Message | None:
    """A whole number that the file holds as it is stored was probably meant that way."""
    values = nodata if isinstance(nodata, tuple) else () if nodata is None else (nodata,)
    scales = np.array(decoded.declared.applied_scales)
    with np.errstate(over="ignore"):
        for value in filter(float.is_integer, map(float, values)):
            moved = np.setdiff1d(np.float32(scales @ (value, 1)), np.array(values, np.float32))
            if any(np.ma.filled(decoded.pixels == each, False).any() for each in moved):
                cure = [float(str(each)) for each in moved]
                cause = (
                    f"is rescaled before nodata is looked for. To leave out a stored {value:g}, "
                )
                return Message(cause, Cure("nodata", cure if cure[1:] else cure[0]), ".")
    return None


class ImagePieces:
    """A large file, which is ``decoded`` in pieces that have all the channels, each pixel once.

    ``shape`` is that of the whole image, as stored: the orientation is ignored. The file is open
    only during an iteration. If it turns out to be damaged and is skipped, iteration raises
    ``SkippedFile``.
    """

    def __init__(self, reader: FileReader, path: str, image: WindowedImage) -> None:
        self._reader, self._path = reader, path
        corner, self.declared, _ = reader.options.render(image.read(*[range(1)] * len(image.size)))
        self.shape, self.dtype = (len(corner), *image.size), corner.dtype

    def decoded(self, later: Later) -> Generator[Decoded, None, None]:
        try:
            with closing(self._decode_windows()) as windows:
                for window in windows:
                    self._reader.check(self._path, window, later)
                    # A compressed strip can be far larger than a piece should be.
                    (pixels, declared, _), valid = window, window.declared.valid
                    for part in split(pixels.shape, PIECE_BYTES // pixels.itemsize, (0,)):
                        own = declared._replace(valid=None if valid is None else valid[part])
                        yield Decoded(pixels[part], own)
        except OSError as error:
            self._reader.report_error(self._path, error, later)
            raise SkippedFile(self._path) from error

    def _decode_windows(self) -> Generator[Decoded, None, None]:
        options, storage = self._reader.options, self._reader.files._storage
        with storage.open(self._path, options.max_bytes) as file:
            image = open_stored(file, storage, self._path, options, options.check_size)
            if not isinstance(image, WindowedImage) or image.size != self.shape[1:]:
                raise Refusal("it changed while it was being read. Try again.")

            def decode(window: tuple[slice, ...], reserve: Reserve) -> Decoded:
                ranges = [range(part.start, part.stop) for part in window]
                reserve(math.prod(map(len, ranges)) * image.pixel_bytes)
                return options.render(image.read(*ranges)._replace(orientation=1), is_whole=False)

            n_pixels = max(int(min(PIECE_BYTES, options.max_bytes) // image.pixel_bytes), 1)
            windows, budget = split(image.size, n_pixels, (), image.block), 4 * PIECE_BYTES
            yield from ordered_map(decode, list(windows), self._reader.n_threads, budget)


def decode_files(
    files: ImageFiles,
    n_threads: int,
    *,
    piecewise: bool,
    order: Sequence[int] | None = None,
    options: Options | None = None,
) -> Generator[tuple[str, np.ndarray | ImagePieces | None, Declared], None, None]:
    """Yield each path, its image or ``None`` if the file is skipped, and what the file declares.

    Warnings and errors come in the order of the files, or in that of the indices given.
    """
    reader = FileReader(files, n_threads, piecewise=piecewise, options=options)
    paths = files.paths if order is None else [files.paths[index] for index in order]
    with closing(map_files(reader.read, paths, n_threads, reader.fetch)) as images:
        for path, image in zip(paths, images, strict=True):
            if isinstance(image, Decoded):
                yield path, image.pixels, image.declared
            else:
                yield path, image, image.declared if image else Declared()


def map_files(
    function: Callable[[Item, Job], Result],
    items: Sequence[Item],
    n_threads: int,
    fetch: Callable[[Item], None],
    is_quick: Callable[[], bool] = lambda: False,
) -> Generator[Result, None, None]:
    """``ordered_map`` for a function that decodes files, and leaves some things for ``later``."""

    def call(item: Item, reserve: Reserve) -> tuple[Result, list[Callable[[], None]]]:
        actions: list[Callable[[], None]] = []
        return function(item, Job(reserve, actions.append)), actions

    # glibc keeps freed memory for reuse up to twice the largest block that it has seen freed.
    # Without this untouched one, it gives back and faults in the pages of most images.
    np.empty(_REUSED_BYTES, np.uint8)
    budget = n_threads * _BYTES_AHEAD_PER_THREAD
    with closing(ordered_map(call, items, n_threads, budget, fetch, is_quick)) as outcomes:
        for result, actions in outcomes:
            for action in actions:
                action()
            yield result


def stored_order(files: ImageFiles) -> list[int] | None:
    """The order in which to read the files, if some are in a compressed tar."""
    if not any(map(MEMBER.search, files.paths)):
        return None
    places = [files._storage.place_in_stream(path) or ("", 0) for path in files.paths]
    return sorted(range(len(files)), key=places.__getitem__) if files._storage.has_stream else None


def _is_large(image: WindowedImage, max_bytes: int) -> bool:
    """Tell whether an image is large, and made of blocks that are small enough to decode."""
    return image.nbytes > min(LARGE_BYTES, max_bytes) and image.block_bytes <= max_bytes


# Python waits at exit for a ThreadPoolExecutor's threads. Here one may be waiting for a slow file,
# or for room that an abandoned generator will never make, so these are daemon threads.
def ordered_map(
    function: Callable[[Item, Reserve], Result],
    items: Sequence[Item],
    n_threads: int,
    budget: int,
    fetch: Callable[[Item], None] = lambda item: None,
    is_quick: Callable[[], bool] = lambda: False,
) -> Generator[Result, None, None]:
    """Yield ``function(item, reserve)`` for each item, in order, working ahead on threads.

    ``function`` calls ``reserve(nbytes)`` before it allocates. The call waits until the results
    not yet yielded would fit in ``budget`` bytes, or until its own is the next one due.

    ``fetch`` does ahead of ``function`` the part of its work that is quick only in the items'
    order. It must not raise. For as long as ``is_quick()``, only one thread works.
    """
    n_threads = min(n_threads, len(items))
    if n_threads <= 1:
        for item in items:
            yield function(item, lambda nbytes: None)
        return

    room, n_ahead = _Budget(budget), min(n_threads * _AHEAD_PER_THREAD, len(items))
    indices = SimpleQueue[int]()
    outcomes = [SimpleQueue[Any]() for _ in range(n_ahead)]  # Used in rotation.
    turn = threading.Lock()

    def next_index() -> int:
        with turn:
            if (index := indices.get()) < len(items) and not room.is_stopped:
                fetch(items[index])
            return index

    def work() -> None:
        while (index := next_index()) < len(items) and not room.is_stopped:
            deliver = outcomes[index % n_ahead].put
            try:
                deliver((function(items[index], partial(room.reserve, index)), None))
            except BaseException as error:
                deliver((None, error))

    def take(index: int) -> Result:
        outcome = None
        while outcome is None:
            while len(threads) < n_threads and not (threads and is_quick()):
                thread = threading.Thread(target=work, name="imgnorm-decode", daemon=True)
                thread.start()
                threads.append(thread)
            patience = _GLANCE_SECONDS if len(threads) < n_threads else _PATIENCE_SECONDS
            with suppress(Empty):  # Timed, or Windows ignores Ctrl-C.
                outcome = outcomes[index % n_ahead].get(timeout=patience)
        result, error = outcome
        if error is not None:
            raise error
        room.release_oldest()
        indices.put(index + n_ahead)
        return result

    threads: list[threading.Thread] = []
    try:
        for index in range(n_ahead):
            indices.put(index)
        for index in range(len(items)):
            yield take(index)
    finally:
        room.stop()
        for _ in range(n_threads):
            indices.put(len(items))  # Wakes an idle thread, to end it.
        # A decoder cannot be interrupted, and Ctrl-C should not wait for a huge file.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():  # Any thread may collect a generator.
                thread.join(max(0, deadline - time.monotonic()))


class _Budget:
    """The bytes reserved for results that have not been yielded, by the index of their item."""

    def __init__(self, nbytes: int) -> None:
        self._limit, self._oldest, self.is_stopped = nbytes, 0, False
        self._reserved: dict[int, int] = {}
        self._changed = threading.Condition()

    def reserve(self, index: int, nbytes: int) -> None:
        if self._reserved.get(index) == nbytes and not self.is_stopped:
            return
        with self._changed:
            self._reserved.pop(index, None)  # A later estimate replaces an earlier one.
            while not self.is_stopped:
                if index == self._oldest or sum(self._reserved.values()) + nbytes <= self._limit:
                    self._reserved[index] = nbytes
                    self._changed.notify_all()  # It may be less than it was.
                    return
                self._changed.wait()
        raise GeneratorExit  # Unwinds the worker, whose result is no longer wanted.

    def release_oldest(self) -> None:
        with self._changed:
            self._reserved.pop(self._oldest, None)
            self._oldest += 1
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.is_stopped = True
            self._changed.notify_all()

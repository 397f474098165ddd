"""Decoding many files in order, on threads and in bounded memory."""

import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np

from imgnorm._core.pixels import split
from imgnorm._io.errors import Refusal, SkippedFile
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.names import MEMBER
from imgnorm._io.raster import Declared, Decoded, WindowedImage
from imgnorm._io.read import open_stored, whole_raster

_BYTES_AHEAD_PER_THREAD = 80 << 20  # One 24-megapixel photograph.
_REUSED_BYTES = 8 << 20

LARGE_BYTES = 64 << 20
PIECE_BYTES = 16 << 20
_PIECES_AHEAD = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
Reserve = Callable[[int], None]

_AHEAD_PER_THREAD = 8
_PATIENCE_SECONDS = 0.5


class ImagePieces:
    """Iterates over arrays, with all the channels, that cover each pixel of one of ``files`` once.

    ``shape`` is that of the whole image, as stored: the orientation is ignored. The file is open
    only during an iteration. If it turns out to be damaged and ``files`` skips errors, iteration
    raises ``SkippedFile``.
    """

    def __init__(self, files: ImageFiles, path: str, image: WindowedImage, n_threads: int) -> None:
        self._files, self._n_threads = files, n_threads
        self._options = files._read_options()
        corner, self.declared, _ = self._options.render(image.read(*[range(1)] * len(image.size)))
        self.path = path
        self.shape = (len(corner), *image.size)
        self.dtype = corner.dtype

    def __iter__(self) -> Generator[np.ndarray, None, None]:
        try:
            with closing(self._decode_windows()) as windows:
                for window, _, caveat in windows:
                    self._files._report_caveat(self.path, caveat)
                    # A compressed strip can be far larger than a piece should be.
                    n_pieces = min(max(1, window.nbytes // PIECE_BYTES), window.shape[-2])
                    yield from np.array_split(window, n_pieces, axis=-2)
        except OSError as error:
            self._files._report_error(self.path, error)
            raise SkippedFile(self.path) from error

    def _decode_windows(self) -> Generator[Decoded, None, None]:
        options, storage = self._options, self._files._storage
        with storage.open(self.path, options.max_bytes) as file:
            image = open_stored(file, storage, self.path, options, options.check_size)
            if not isinstance(image, WindowedImage) or image.size != self.shape[1:]:
                raise Refusal("it changed while it was being read. Try again.")

            def decode(window: list[range], reserve: Reserve) -> Decoded:
                reserve(math.prod(map(len, window)) * image.pixel_bytes)
                return options.render(image.read(*window)._replace(orientation=1))

            windows = _windows(image, min(PIECE_BYTES, options.max_bytes))
            yield from ordered_map(decode, windows, self._n_threads, _PIECES_AHEAD * PIECE_BYTES)


def decode_files(
    files: ImageFiles, n_threads: int, *, piecewise: bool, order: Sequence[int] | None = None
) -> Generator[tuple[str, np.ndarray | ImagePieces | None, Declared], None, None]:
    """Yield each path, its image or ``None`` if the file is skipped, and what the file declares.

    With ``piecewise``, a large TIFF or ``.npy`` file comes as ``ImagePieces``. Warnings and errors
    come from the caller's thread, in the order of the files, or in that of the indices given.
    """
    options, storage = files._read_options(), files._storage
    paths = files.paths if order is None else [files.paths[index] for index in order]
    piecewise = piecewise and files.reader is None and not files._stacks

    def decode(
        path: str, reserve: Reserve
    ) -> tuple[np.ndarray | ImagePieces, Declared, str | None] | OSError:
        def admit(nbytes: int) -> None:
            options.check_size(nbytes)
            reserve(nbytes)

        try:
            if not piecewise:
                return files._decode(path, options, admit)
            with storage.open(path, options.max_bytes) as file:
                image = open_stored(file, storage, path, options, admit)
                if isinstance(image, WindowedImage) and is_read_in_pieces(image, options.max_bytes):
                    reserve(image.block_bytes)
                    pieces = ImagePieces(files, path, image, n_threads)
                    return pieces, pieces.declared, None
                return options.render(whole_raster(image, admit))
        except OSError as error:
            return error

    def fetch(path: str) -> None:
        storage.fetch(files._files_of(path), options.max_bytes)

    # glibc keeps freed memory for reuse up to twice the largest block that it has seen freed.
    # Without this untouched one, it gives back and faults in the pages of most images.
    np.empty(_REUSED_BYTES, np.uint8)
    budget = n_threads * _BYTES_AHEAD_PER_THREAD
    outcomes = ordered_map(decode, paths, n_threads, budget, fetch if storage.has_stream else None)
    with closing(outcomes):
        for path, outcome in zip(paths, outcomes, strict=True):
            if isinstance(outcome, OSError):
                files._report_error(path, outcome)
                yield path, None, Declared()
            else:
                image, declared, caveat = outcome
                files._report_caveat(path, caveat)
                yield path, image, declared


def stored_order(files: ImageFiles) -> list[int] | None:
    """The order in which to read the files, if some are in a compressed tar."""
    if not any(map(MEMBER.search, files.paths)):
        return None
    places = [files._storage.place_in_stream(path) or ("", 0) for path in files.paths]
    return sorted(range(len(files)), key=places.__getitem__) if files._storage.has_stream else None


def is_read_in_pieces(image: WindowedImage, max_bytes: int) -> bool:
    """Tell whether an image is large, and made of blocks that are small enough to decode."""
    return image.nbytes > min(LARGE_BYTES, max_bytes) and image.block_bytes <= max_bytes


def _windows(image: WindowedImage, nbytes: int) -> list[list[range]]:
    """Cover an image with boxes of whole blocks, each of about ``nbytes``."""
    tiles = split(image.size, max(int(nbytes // image.pixel_bytes), 1), (), image.block)
    return [[range(part.start, part.stop) for part in tile] for tile in tiles]


# Python waits at exit for a ThreadPoolExecutor's threads. Here one may be waiting for a slow file,
# or for room that an abandoned generator will never make, so these are daemon threads.
def ordered_map(
    function: Callable[[Item, Reserve], Result],
    items: Sequence[Item],
    n_threads: int,
    budget: int,
    fetch: Callable[[Item], None] | None = None,
) -> Generator[Result, None, None]:
    """Yield ``function(item, reserve)`` for each item, in order, working ahead on threads.

    ``function`` calls ``reserve(nbytes)`` before it allocates. The call waits until the results
    not yet yielded would fit in ``budget`` bytes, or until its own is the next one due.

    ``fetch`` does ahead of ``function`` the part of its work that is quick only in the items'
    order. It must not raise.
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
        if fetch is None:
            return indices.get()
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
            with suppress(Empty):  # Timed, or Windows ignores Ctrl-C.
                outcome = outcomes[index % n_ahead].get(timeout=_PATIENCE_SECONDS)
        result, error = outcome
        if error is not None:
            raise error
        room.release_oldest()
        indices.put(index + n_ahead)
        return result

    threads = []
    try:
        for index in range(n_ahead):
            indices.put(index)
        for _ in range(n_threads):
            thread = threading.Thread(target=work, name="imgnorm-decode", daemon=True)
            thread.start()
            threads.append(thread)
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
        with self._changed:
            self._reserved.pop(index, None)  # A later estimate replaces an earlier one.
            while not self.is_stopped:
                if index == self._oldest or sum(self._reserved.values()) + nbytes <= self._limit:
                    self._reserved[index] = nbytes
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

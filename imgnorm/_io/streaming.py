"""Decoding many files in order, on threads and in bounded memory.

A small file is decoded whole. A large TIFF or ``.npy`` file can instead be decoded in pieces.
Warnings and errors reach the user in the order of the files, whichever thread meets them first.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from imgnorm._core.messages import Cure, Message, report
from imgnorm._core.options import Options
from imgnorm._core.pixels import split
from imgnorm._io.errors import Refusal, SkippedFile, naming_errors
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.names import MEMBER
from imgnorm._io.ordered_map import Item, Reserve, Result, ordered_map, reserve_nothing
from imgnorm._io.raster import Admit, Declared, Decoded, WindowedImage
from imgnorm._io.read import DRAWN_IN_ALPHA, ReadOptions, open_stored, whole_raster
from imgnorm._io.survey.alpha import alpha_caveat_for

# An image above the first size is read in pieces of the second. Most photographs are smaller, and
# each is quicker to decode whole, on a thread of its own.
LARGE_BYTES = 64 << 20
PIECE_BYTES = 16 << 20
# These limit how much is decoded ahead of its use.
_PIECES_AHEAD = 4
_BYTES_AHEAD_PER_THREAD = 80 << 20  # One 24-megapixel photograph.
# This is larger than most decoded images. See `_make_malloc_reuse_memory`.
_REUSED_BYTES = 8 << 20

# Takes an action, such as a warning, to run on the caller's thread when its file's turn comes.
Later = Callable[[Callable[[], None]], None]


def _run_now(action: Callable[[], None]) -> None:
    """Stand in for a ``Later`` where the work is on the caller's thread already."""
    action()


class Job(NamedTuple):
    """How the work on one file keeps in step with that on others. By default there are none."""

    reserve: Reserve = reserve_nothing
    later: Later = _run_now


class FileReader:
    """Reads any of ``files`` on any thread, for a normaliser with these ``options`` if given.

    With ``piecewise``, a large TIFF or ``.npy`` file comes as ``ImagePieces``, which are decoded
    on ``n_threads``. ``layout`` is the order of the axes in a ``.npy`` file or a reader's array.
    """

    def __init__(
        self,
        files: ImageFiles,
        n_threads: int,
        *,
        piecewise: bool,
        options: Options | None = None,
        layout: str | None = None,
    ) -> None:
        self.files = files
        self.n_threads = n_threads
        self.options = files._read_options()
        if not files._has_channels_first:
            self.options = replace(self.options, layout=layout)
        self._nodata = None
        if options is not None:
            self.options = replace(self.options, on_mismatch=options.on_mismatch)
            self._nodata = options.nodata

        # The user's own reader, and an image with a file for each band, can only be read whole.
        piecewise = piecewise and files.reader is None and not files._stacks
        self._decode = self._decode_unless_large if piecewise else files._decode

    def read(self, path: str, job: Job) -> "Decoded | ImagePieces | None":
        """Return the image in a file, or None if the file is bad and is skipped."""

        def admit(nbytes: int) -> None:
            self.options.check_size(nbytes)
            job.reserve(nbytes)

        try:
            image = self._decode(path, self.options, admit)
        except OSError as error:
            self.report_error(path, error, job.later)
            return None
        if isinstance(image, Decoded):
            self.report_caveat(path, image, job.later)
        return image

    def fetch(self, path: str) -> None:
        """Read an image's bytes ahead if they are in a compressed tar, which is slow to seek in."""
        storage = self.files._storage
        if storage.has_stream:
            storage.fetch(self.files._files_of(path), self.options.max_bytes)

    def report_error(self, path: str, error: OSError, later: Later) -> None:
        """Raise the error of a bad file, or warn that it is skipped, as ``on_error`` says."""
        if self.files.on_error == "skip":
            later(partial(self.files._report_error, path, error))
        else:
            self.files._report_error(path, error)  # At once, so that no more files are read.

    def report_caveat(self, path: str, decoded: Decoded, later: Later) -> None:
        """Report anything doubtful about a decoded image, as ``on_mismatch`` says."""
        on_mismatch = self.options.on_mismatch or "warn"
        if on_mismatch == "ignore":
            return
        caveat = decoded.caveat
        if not caveat and decoded.declared.applied_scales:
            caveat = _find_rescaled_nodata(decoded, self._nodata)
        if caveat and caveat.startswith(DRAWN_IN_ALPHA) and len(self.files._listing.paths) > 1:
            caveat = self._alpha_caveat
        if not caveat:
            return

        if on_mismatch == "warn":
            later(partial(self.files._report_caveat, path, caveat))
        else:
            report(on_mismatch, Message(f"{path} ", caveat))

    @cached_property
    def _alpha_caveat(self) -> Message | None:
        """What to say of any file that has its picture in its alpha, in view of the other files."""
        return alpha_caveat_for(self.files, self.options)

    def _decode_unless_large(
        self, path: str, options: ReadOptions, admit: Admit
    ) -> "Decoded | ImagePieces":
        """Decode a file whole, or else only prepare to read it in pieces."""
        storage = self.files._storage
        # This does what `Storage.open` does, whose context managers take a tenth of a small file's
        # time. Here the second is entered only after an error.
        with storage._open(path, options.max_bytes) as file:
            try:
                image = open_stored(file, storage, path, options, admit)
                if isinstance(image, WindowedImage) and _needs_pieces(image, options.max_bytes):
                    admit(image.block_bytes)
                    return ImagePieces(self, path, image)
                return options.render(whole_raster(image, admit))
            except Exception:
                with naming_errors(path):
                    raise


def _needs_pieces(image: WindowedImage, max_bytes: int) -> bool:
    """Tell whether an image is large, and made of blocks that are small enough to decode."""
    return image.nbytes > min(LARGE_BYTES, max_bytes) and image.block_bytes <= max_bytes


def _find_rescaled_nodata(
    decoded: Decoded, nodata: float | tuple[float, ...] | None
) -> Message | None:
    """Return a message if the user's ``nodata`` seems to be in a rescaled file's stored units.

    ``nodata`` is compared with the rescaled pixels, so a stored value would match none of them. The
    sign of that mistake is a whole number in ``nodata`` whose rescaled value is in the image.
    """
    if nodata is None:
        return None
    values = nodata if isinstance(nodata, tuple) else (nodata,)
    scales, offsets = np.array(decoded.declared.applied_scales).T

    for value in values:
        if not float(value).is_integer():
            continue
        with np.errstate(over="ignore"):  # A value beyond float32 becomes infinite.
            rescaled = (value * scales + offsets).astype(np.float32)
            unlisted = np.setdiff1d(rescaled, np.array(values, np.float32))
        if any(np.ma.filled(decoded.pixels == each, False).any() for each in unlisted):
            # Going through text gives the shortest spelling of a float32, such as -0.1.
            suggested = [float(str(each)) for each in unlisted]
            cure = Cure("nodata", suggested[0] if len(suggested) == 1 else suggested)
            cause = f"is rescaled before nodata is looked for. To leave out a stored {value:g}, "
            return Message(cause, cure, ".")
    return None


class ImagePieces:
    """A large file, to be decoded in pieces. Each has all the channels of some of the pixels.

    ``shape`` is that of the whole image as it is stored, so any orientation is ignored.
    """

    def __init__(self, reader: FileReader, path: str, image: WindowedImage) -> None:
        self._reader = reader
        self._path = path
        # Rendering one pixel shows which channels and which type the options will give.
        first_pixel = [range(1) for _ in image.size]
        sample = reader.options.render(image.read(*first_pixel))
        self.declared = sample.declared
        self.shape = (len(sample.pixels), *image.size)
        self.dtype = sample.pixels.dtype

    def decoded(self, later: Later) -> Generator[Decoded, None, None]:
        """Yield the pieces. The file is open only while this runs.

        If the file turns out to be damaged and is skipped, this raises ``SkippedFile``.
        """
        try:
            with closing(self._decode_windows()) as windows:
                for window in windows:
                    self._reader.report_caveat(self._path, window, later)
                    yield from _cut_into_pieces(window)
        except OSError as error:
            self._reader.report_error(self._path, error, later)
            raise SkippedFile(self._path) from error

    def _decode_windows(self) -> Generator[Decoded, None, None]:
        """Open the file again, and decode it on threads, in windows of whole tiles or strips."""
        options = self._reader.options
        storage = self._reader.files._storage
        with storage.open(self._path, options.max_bytes) as file:
            image = open_stored(file, storage, self._path, options, options.check_size)
            if not isinstance(image, WindowedImage) or image.size != self.shape[1:]:
                raise Refusal("it changed while it was being read. Try again.")

            def decode(window: tuple[slice, ...], reserve: Reserve) -> Decoded:
                ranges = [range(part.start, part.stop) for part in window]
                reserve(math.prod(map(len, ranges)) * image.pixel_bytes)
                raster = image.read(*ranges)._replace(orientation=1)
                return options.render(raster, is_whole=False)

            window_bytes = min(PIECE_BYTES, options.max_bytes)
            n_pixels = max(int(window_bytes // image.pixel_bytes), 1)
            windows = list(split(image.size, n_pixels, (), image.block))
            budget = _PIECES_AHEAD * PIECE_BYTES
            yield from ordered_map(decode, windows, self._reader.n_threads, budget)


def _cut_into_pieces(window: Decoded) -> Generator[Decoded, None, None]:
    """Cut a decoded window into views of at most ``PIECE_BYTES``, each with all the channels.

    A window holds at least one compressed strip, and that can be far larger than a piece should be.
    """
    pixels = window.pixels
    declared = window.declared
    for part in split(pixels.shape, PIECE_BYTES // pixels.itemsize, (0,)):
        valid = None if declared.valid is None else declared.valid[part]
        yield Decoded(pixels[part], declared._replace(valid=valid))


def decode_files(
    files: ImageFiles,
    n_threads: int,
    *,
    piecewise: bool,
    order: Sequence[int] | None = None,
    options: Options | None = None,
    layout: str | None = None,
) -> Generator[tuple[str, np.ndarray | ImagePieces | None, Declared], None, None]:
    """Yield each path, its image or ``None`` if the file is skipped, and what the file declares.

    Images, warnings and errors come in the order of the files, or of the indices in ``order``.
    """
    reader = FileReader(files, n_threads, piecewise=piecewise, options=options, layout=layout)
    paths = files.paths if order is None else [files.paths[index] for index in order]
    with closing(map_files(reader.read, paths, n_threads, reader.fetch)) as images:
        for path, image in zip(paths, images, strict=True):
            if image is None:
                yield path, None, Declared()
            elif isinstance(image, Decoded):
                yield path, image.pixels, image.declared
            else:
                yield path, image, image.declared


def map_files(
    function: Callable[[Item, Job], Result],
    items: Sequence[Item],
    n_threads: int,
    fetch: Callable[[Item], None],
    is_quick: Callable[[], bool] = lambda: False,
) -> Generator[Result, None, None]:
    """Yield ``function(item, job)`` for each item, as ``ordered_map`` does.

    The actions that a call leaves for ``job.later`` run just before its result is yielded.
    """

    def call(item: Item, reserve: Reserve) -> tuple[Result, list[Callable[[], None]]]:
        actions: list[Callable[[], None]] = []
        result = function(item, Job(reserve, later=actions.append))
        return result, actions

    _make_malloc_reuse_memory()
    budget = n_threads * _BYTES_AHEAD_PER_THREAD
    with closing(ordered_map(call, items, n_threads, budget, fetch, is_quick)) as outcomes:
        for result, actions in outcomes:
            for action in actions:
                action()
            yield result


def _make_malloc_reuse_memory() -> None:
    """Allocate and free one large block, so that each image can reuse the memory of the last.

    glibc keeps freed memory up to twice the largest block that it has seen freed. Without this one,
    it returns most images' pages to the system, and has to fault them in again. The block is never
    touched, so it costs nothing.
    """
    np.empty(_REUSED_BYTES, np.uint8)


def stored_order(files: ImageFiles) -> list[int] | None:
    """Return the files' indices in the order that a compressed tar holds them, if any is in one.

    Reading them in any other order would unpack the tar again and again.
    """
    if not any(map(MEMBER.search, files.paths)):
        return None
    storage = files._storage
    outside_any_tar = ("", 0)
    places = [storage.place_in_stream(path) or outside_any_tar for path in files.paths]
    if not storage.has_stream:  # This is known only once the archives have been opened.
        return None
    return sorted(range(len(files)), key=places.__getitem__)

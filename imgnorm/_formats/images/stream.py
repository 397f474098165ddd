"""Decoding many files, in order, on threads."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np

from imgnorm._formats.images.names import MEMBER
from imgnorm._formats.images.pieces import ImagePieces, is_read_in_pieces
from imgnorm._formats.images.raster import Declared, WindowedImage
from imgnorm._formats.images.read import open_stored, whole_raster
from imgnorm._formats.images.sequence import ImageFiles
from imgnorm._formats.images.threads import Reserve, ordered_map

_BYTES_AHEAD_PER_THREAD = 80 << 20  # One 24-megapixel photograph.
_REUSED_BYTES = 8 << 20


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

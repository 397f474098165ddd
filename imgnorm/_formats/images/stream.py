"""Decoding many files, in order, on threads."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from imgnorm._formats.images.decoders import open_image
from imgnorm._formats.images.errors import open_naming_errors
from imgnorm._formats.images.pieces import ImagePieces, is_read_in_pieces
from imgnorm._formats.images.raster import WindowedImage
from imgnorm._formats.images.read import decode_whole
from imgnorm._formats.images.sequence import ImageFiles
from imgnorm._formats.images.threads import Reserve, ordered_map

_BYTES_AHEAD_PER_THREAD = 80 << 20  # One 24-megapixel photograph.


def decode_files(
    files: ImageFiles, n_threads: int, *, piecewise: bool
) -> Generator[tuple[str, np.ndarray | ImagePieces | None], None, None]:
    """Yield each path with its image, or with ``None`` if the file is skipped.

    With ``piecewise``, a large TIFF or ``.npy`` file comes as ``ImagePieces``. Warnings and errors
    come from the caller's thread, in the order of the files.
    """
    options = files._read_options()

    def decode(
        path: str, reserve: Reserve
    ) -> tuple[np.ndarray | ImagePieces, str | None] | OSError:
        def admit(nbytes: int) -> None:
            options.check_size(nbytes)
            reserve(nbytes)

        try:
            with open_naming_errors(path) as file:
                image = open_image(file, admit)
                if (
                    piecewise
                    and isinstance(image, WindowedImage)
                    and is_read_in_pieces(image, options.max_bytes)
                ):
                    reserve(image.block_bytes)
                    return ImagePieces(files, path, image, n_threads), None
                return decode_whole(image, options, admit)
        except OSError as error:
            return error

    budget = n_threads * _BYTES_AHEAD_PER_THREAD
    with closing(ordered_map(decode, files.paths, n_threads, budget)) as outcomes:
        for path, outcome in zip(files.paths, outcomes, strict=True):
            if isinstance(outcome, OSError):
                files._report_error(path, outcome)
                yield path, None
            else:
                image, caveat = outcome
                files._report_caveat(path, caveat)
                yield path, image

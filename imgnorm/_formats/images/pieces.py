"""An image too large to hold, given a rectangle at a time."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from imgnorm._core.pixels import split
from imgnorm._formats.images.decoders import open_image
from imgnorm._formats.images.errors import Refusal, SkippedFile
from imgnorm._formats.images.raster import WindowedImage
from imgnorm._formats.images.sequence import ImageFiles
from imgnorm._formats.images.threads import Reserve, ordered_map

LARGE_BYTES = 64 << 20
PIECE_BYTES = 16 << 20
_PIECES_AHEAD = 4


def is_read_in_pieces(image: WindowedImage, max_bytes: int) -> bool:
    """Tell whether an image is large, and made of blocks that are small enough to decode."""
    return image.nbytes > min(LARGE_BYTES, max_bytes) and image.block_bytes <= max_bytes


class ImagePieces:
    """Iterates over arrays of shape (C, h, w) that cover each pixel of one of ``files`` once.

    ``shape`` is that of the whole image, as stored: the orientation is ignored. The file is open
    only during an iteration. If it turns out to be damaged and ``files`` skips errors, iteration
    raises ``SkippedFile``.
    """

    def __init__(self, files: ImageFiles, path: str, image: WindowedImage, n_threads: int) -> None:
        self._files, self._n_threads = files, n_threads
        self._options = files._read_options()
        corner = self._options.render(image.read(range(1), range(1)))
        self.path = path
        self.shape = (len(corner), *image.size)
        self.dtype = corner.dtype

    def __iter__(self) -> Generator[np.ndarray, None, None]:
        try:
            with closing(self._decode_windows()) as windows:
                for window, caveat in windows:
                    self._files._report_caveat(self.path, caveat)
                    # A compressed strip can be far larger than a piece should be.
                    n_pieces = min(max(1, window.nbytes // PIECE_BYTES), window.shape[1])
                    yield from np.array_split(window, n_pieces, axis=1)
        except OSError as error:
            self._files._report_error(self.path, error)
            raise SkippedFile(self.path) from error

    def _decode_windows(self) -> Generator[tuple[np.ndarray, str | None], None, None]:
        options = self._options
        with self._files._storage.open(self.path, options.max_bytes) as file:
            image = open_image(file, options.check_size)
            if not isinstance(image, WindowedImage) or image.size != self.shape[1:]:
                raise Refusal("it changed while it was being read. Try again.")

            def decode(
                window: tuple[range, range], reserve: Reserve
            ) -> tuple[np.ndarray, str | None]:
                rows, columns = window
                reserve(len(rows) * len(columns) * image.pixel_bytes)
                raster = image.read(rows, columns)._replace(orientation=1)
                return options.render(raster), options.caveat(raster)

            windows = _windows(image, min(PIECE_BYTES, options.max_bytes))
            yield from ordered_map(decode, windows, self._n_threads, _PIECES_AHEAD * PIECE_BYTES)


def _windows(image: WindowedImage, nbytes: int) -> list[tuple[range, range]]:
    """Cover an image with rectangles of whole blocks, each of about ``nbytes``."""
    tiles = split(image.size, max(int(nbytes // image.pixel_bytes), 1), (), image.block)
    return [(range(r.start, r.stop), range(c.start, c.stop)) for r, c in tiles]

"""An image too large to hold, given a rectangle at a time."""

import math
from collections.abc import Generator
from contextlib import closing

import numpy as np

from imgnorm._core.pixels import split
from imgnorm._formats.images.errors import Refusal, SkippedFile
from imgnorm._formats.images.raster import Decoded, WindowedImage
from imgnorm._formats.images.read import open_stored
from imgnorm._formats.images.sequence import ImageFiles
from imgnorm._formats.images.threads import Reserve, ordered_map

LARGE_BYTES = 64 << 20
PIECE_BYTES = 16 << 20
_PIECES_AHEAD = 4


def is_read_in_pieces(image: WindowedImage, max_bytes: int) -> bool:
    """Tell whether an image is large, and made of blocks that are small enough to decode."""
    return image.nbytes > min(LARGE_BYTES, max_bytes) and image.block_bytes <= max_bytes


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


def _windows(image: WindowedImage, nbytes: int) -> list[list[range]]:
    """Cover an image with boxes of whole blocks, each of about ``nbytes``."""
    tiles = split(image.size, max(int(nbytes // image.pixel_bytes), 1), (), image.block)
    return [[range(part.start, part.stop) for part in tile] for tile in tiles]

"""Image files: a folder, a glob, paths or ``ImageFiles``."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._formats.images import ImageFiles, ImagePieces, SkippedFile, decode_files
from imgnorm._sources import kinds, masks
from imgnorm._sources.picture import PictureSource
from imgnorm._sources.several import Several


class FilesSource(Several):
    @staticmethod
    def accepts(X: Any) -> bool:
        if isinstance(X, list | tuple):
            return bool(X) and all(map(kinds.is_path, X))
        return isinstance(X, ImageFiles) or kinds.is_path(X)

    def __init__(self, X: Any, layout: str, name: str = "X", is_entry: bool = False) -> None:
        super().__init__(X if isinstance(X, ImageFiles) else ImageFiles(X), layout, name, is_entry)

    def entries(self) -> list[Any]:
        return self.load()

    def load(self, n_threads: int | None = None) -> list[Any]:
        decoded = decode_files(self.X, n_threads or default_thread_count(), piecewise=False)
        return [
            None if image is None else PictureSource(image, self.layout, path)
            for path, image in decoded
        ]

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        in_tiles = mask is None and not accumulator.wanted.whole_images
        n_threads = accumulator.backend.thread_count()
        with closing(decode_files(self.X, n_threads, piecewise=in_tiles)) as decoded:
            for (path, image), own_mask in masks.paired(decoded, mask):
                if image is None:
                    accumulator.skip()
                elif isinstance(image, ImagePieces):
                    with closing(iter(image)) as arrays, suppress(SkippedFile):
                        tiles = (PictureSource(each, self.layout, path).batch() for each in arrays)
                        accumulator.add_tiles(tiles, 1)
                else:
                    PictureSource(image, self.layout, path).measure(accumulator, own_mask)

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int:
        return len(self.X)

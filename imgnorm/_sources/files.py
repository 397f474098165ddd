"""Image files as a source: a folder, an archive, a glob, paths or ``ImageFiles``."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._core.arrays import Array
from imgnorm._core.options import Options
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._io import check_files, decode_files, masks_of, stored_order
from imgnorm._io.image_files import ImageFiles, closing_own, files_for_call
from imgnorm._io.read import ReadOptions, read_named
from imgnorm._io.storage import is_file
from imgnorm._sources import masks
from imgnorm._sources.base import NextTerms, Paths, Source
from imgnorm._sources.composite import CompositeSource, refuse_out
from imgnorm._sources.detect import is_column_of_files, is_path
from imgnorm._sources.files_fit import FilesFit
from imgnorm._sources.pictures import PictureSource


class FileSource(Source):
    """A path or an encoded image among other entries, where it stands for one image."""

    def load(self, plan: Plan | None = None) -> PictureSource:
        return self._read(plan.formula.options if plan else None)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        self._read(accumulator.options).measure(accumulator, mask)

    def _read(self, options: Options | None) -> PictureSource:
        """Decode the file, for a normaliser with these options if there is one."""
        on_mismatch = options.on_mismatch if options else None
        read_options = ReadOptions(on_mismatch=on_mismatch, layout=self.layout)
        image, declared, _ = read_named(self.X, self.name, read_options)
        return PictureSource.of_file(image, declared, self.layout, self.name)

    def stacked(self) -> Array:
        return self.load().stacked()

    def paths(self) -> Paths | None:
        return [self.X] if is_path(self.X) else None


class FilesSource(Source):
    """Files and nothing else. They are surveyed as a whole, and are decoded on threads."""

    @staticmethod
    def accepts(X: object) -> bool:
        if isinstance(X, list | tuple):
            return bool(X) and all(map(is_file, X))
        return isinstance(X, ImageFiles) or is_file(X) or is_column_of_files(X)

    def __post_init__(self) -> None:
        self.X = files_for_call(self.X)

    def load(self, plan: Plan | None = None) -> list[PictureSource | None]:
        """Decode every file. A file that is skipped gives None."""
        if plan is None:
            n_threads = default_thread_count()
            options = None
        else:
            n_threads = plan.backend.thread_count()
            options = plan.formula.options
        order = stored_order(self.X)
        decoded = decode_files(
            self.X, n_threads, piecewise=False, order=order, options=options, layout=self.layout
        )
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
                if not isinstance(mask_files, ImageFiles):  # The caller's own stays open.
                    open_masks.enter_context(mask)
            check_files(self.X, accumulator.options.on_mismatch)
            FilesFit(self.X, mask, self.layout, accumulator).measure()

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
    """Tell whether ``mask`` could name files. A string may also be the key of a record."""
    if isinstance(mask, str):
        is_path_or_glob = any(mark in mask for mark in "/\\*?[")
        return is_path_or_glob or os.path.exists(mask)  # noqa: PTH110 (Path may raise)
    return FilesSource.accepts(_without_gaps(mask))


def with_mask_files(
    paths: Paths, source: object, layout: str
) -> Iterator[tuple[Source | None, object]]:
    """Yield a source for each path found in records or tuples, and its mask from ``source``."""
    found = masks.read(masks_of(ImageFiles(_without_gaps(paths)), _without_gaps(source)))
    for path in paths:
        if path is None:
            yield None, None
        else:
            yield FileSource(path, layout, str(path)), next(found)


def _without_gaps(files: object) -> Any:
    """Drop each None, which stands for an absent image, if ``files`` is a list."""
    if not isinstance(files, list | tuple):
        return files
    return [each for each in files if each is not None]

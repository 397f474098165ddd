"""Pictures and image files: a PIL image, a folder, an archive, a glob, paths or ``ImageFiles``."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np

from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._core.arrays import Array
from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._core.messages import Cure, Message
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._io import (
    Declared,
    ImageFiles,
    ImagePieces,
    SkippedFile,
    check_files,
    decode_files,
    masks_of,
    pil_to_array,
    read_named,
    stored_order,
)
from imgnorm._io.storage import is_file
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource
from imgnorm._sources.base import NextTerms, Source, is_column_of_files, is_path, is_pil
from imgnorm._sources.composite import CompositeSource

# Is shown each path with its image and what the file declares.
Observer = Callable[[str, np.ndarray | ImagePieces, Declared], None]


def colour_of(shape: tuple[int, ...], is_physical: bool) -> str:
    if is_physical and len(shape) > 3:  # Its channels are modalities or times.
        return "bands"
    return {1: "L", 3: "RGB", 4: "RGBA"}.get(shape[0], "bands")


class PictureSource(ArraySource):
    """X is a PIL image, or a ``(C, H, W)`` or ``(C, D, H, W)`` array from a decoder."""

    accepts = staticmethod(is_pil)
    is_physical = False

    @classmethod
    def of_file(
        cls, image: np.ndarray, declared: Declared, layout: str, name: str
    ) -> "PictureSource":
        source = cls(image, layout, name)
        source.is_physical = declared.is_physical
        return source

    def batch(self, *, single: bool = True) -> Batch:
        """Arranged as the layout has one image."""
        layout, name = self.layout, self.name
        if isinstance(self.X, np.ndarray):
            values, missing = self._converted()
        else:
            values, missing = pil_to_array(self.X), None
        stored = self._stored_axes(values.ndim)
        if "C" not in layout and len(values) > 1:
            raise ValueError(
                f"{name} has {len(values)} channels, but layout={layout!r} has no C. "
                "Use a layout with C, or convert it to grey."
            )
        axes, colour = layout.replace("N", ""), colour_of(values.shape, self.is_physical)
        missing = None if missing is None else rearrange(missing, stored, axes)
        values = rearrange(values, stored, axes)
        return Batch(values, axes, missing, colour=colour, name=name, is_physical=self.is_physical)

    def count(self) -> int:
        return 1

    def _stored_axes(self, rank: int) -> str:
        """The layout's letters for the axes as they were decoded."""
        name, layout = self.name, self.layout
        if rank == 3:
            if "H" not in layout or "W" not in layout:
                raise ValueError(
                    f"{name} is a picture, which needs a layout with H and W; got {layout!r}."
                )
            return "CHW"
        pixel_axes = canonical_axes(layout)[2:]
        if len(pixel_axes) != rank - 1:
            cause = f"{name} is a volume of shape {self.X.shape}, but layout={layout!r} does not "
            cause += f"have its {rank - 1} pixel axes. To use it, "
            raise ValueError(Message(cause, Cure("layout", "NCDHW" if rank == 4 else None), "."))
        return "CZYX" if sorted(pixel_axes) == list("XYZ") else "C" + pixel_axes


class FileSource(Source):
    """A path or an encoded image among other entries, where it stands for one image."""

    def load(self, n_threads: int | None = None) -> PictureSource:
        image, declared, _ = read_named(self.X, self.name)
        return PictureSource.of_file(image, declared, self.layout, self.name)

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        self.load().measure(accumulator, mask)

    def stacked(self) -> Array:
        return self.load().stacked()

    def paths(self) -> list[Any] | None:
        return [self.X] if is_path(self.X) else None


class FilesSource(CompositeSource):
    @staticmethod
    def accepts(X: Any) -> bool:
        if isinstance(X, list | tuple):
            return bool(X) and all(map(is_file, X))
        return isinstance(X, ImageFiles) or is_file(X) or is_column_of_files(X)

    def __init__(self, X: Any, layout: str, name: str = "X", is_entry: bool = False) -> None:
        super().__init__(X if isinstance(X, ImageFiles) else ImageFiles(X), layout, name, is_entry)

    def entries(self) -> list[Any]:
        return self.load()

    def load(self, n_threads: int | None = None) -> list[Any]:
        n_threads, order = n_threads or default_thread_count(), stored_order(self.X)
        decoded = decode_files(self.X, n_threads, piecewise=False, order=order)
        loaded: list[Any] = [None] * len(self.X)
        indices = order or range(len(self.X))
        for index, (path, image, declared) in zip(indices, decoded, strict=True):
            if isinstance(image, np.ndarray):
                loaded[index] = PictureSource.of_file(image, declared, self.layout, path)
        return loaded

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        if self.accepts(mask_files := _without_gaps(mask)):
            mask = masks_of(self.X, mask_files)
        check_files(self.X, accumulator.options.on_mismatch)

        def observe(path: str, image: np.ndarray | ImagePieces, declared: Declared) -> None:
            if self.X.on_read is not None:
                self.X.on_read(path, image.shape, image.dtype.name)

        measure_files(self.X, mask, self.layout, accumulator, observe)

    def apply(self, plan: Plan, out: Any = None, next_terms: NextTerms | None = None) -> Any:
        check_files(self.X, plan.formula.options.on_mismatch)
        return super().apply(plan, out, next_terms)

    def paths(self) -> list[Any] | None:
        return None  # it has options of its own to read them with

    def peek(self) -> Iterator[Batch | None]:
        yield None

    def count(self) -> int:
        return len(self.X)


def may_be_files(mask: Any) -> bool:
    """A string could also be a record's key. A list may have gaps, as its images may."""
    if isinstance(mask, str):
        is_path_or_glob = any(mark in mask for mark in "/\\*?[")
        return is_path_or_glob or os.path.exists(mask)  # noqa: PTH110 (Path may raise)
    return FilesSource.accepts(_without_gaps(mask))


def _without_gaps(files: Any) -> Any:
    if not isinstance(files, list | tuple):
        return files
    return [each for each in files if each is not None]


def measure_files(
    files: ImageFiles, mask: Any, layout: str, accumulator: Accumulator, observe: Observer
) -> None:
    """``mask`` is None, what ``masks_of`` gave for these files, or arrays."""
    in_tiles = mask is None and not accumulator.needs_whole_images
    n_threads, order = accumulator.backend.thread_count(), stored_order(files)
    are_files = isinstance(mask, ImageFiles)
    keeps_rows = accumulator.needs_order
    if order and (mask is not None or keeps_rows):
        files._warn_if_sequential(files.paths[order[-1]])
        order = order if are_files and not keeps_rows else None
    elif are_files and mask:
        mask._warn_if_sequential(mask.paths[0])
    if order and accumulator.weights is not None:
        accumulator.weights.reorder(order)

    with ExitStack() as stack:
        decoded = decode_files(files, n_threads, piecewise=in_tiles, order=order)
        stack.enter_context(closing(decoded))
        own_masks = mask
        if are_files:
            own_masks = decode_files(mask, n_threads, piecewise=False, order=order)
            stack.enter_context(closing(own_masks))
        for (path, image, declared), own_mask in masks.paired(decoded, own_masks, layout):
            _warn_if_nodata_moved(files, path, declared, accumulator.options.nodata)
            if image is None or (are_files and own_mask[1] is None):
                accumulator.skip()
            elif isinstance(image, ImagePieces):
                with closing(iter(image)) as arrays, suppress(SkippedFile):
                    tiles = (PictureSource(each, layout, path).batch() for each in arrays)
                    accumulator.add_tiles(tiles, 1)
                    observe(path, image, declared)
            else:
                observe(path, image, declared)
                picture = PictureSource.of_file(image, declared, layout, path)
                if are_files:
                    accumulator.add(_masked(picture, *own_mask[:2]))
                else:
                    picture.measure(accumulator, own_mask)


def measure_paths(paths: list[Any], mask: Any, layout: str, accumulator: Accumulator) -> None:
    """For paths that were found among other things, and masks that are files."""
    found = masks_of(ImageFiles(_without_gaps(paths)), _without_gaps(mask))
    own_masks: Iterator[Any] = zip(found.paths, found, strict=True)
    for path in paths:
        if path is None:
            accumulator.skip()
        else:
            accumulator.add(_masked(FileSource(path, layout, str(path)).load(), *next(own_masks)))


def _warn_if_nodata_moved(files: ImageFiles, path: str, declared: Declared, nodata: Any) -> None:
    """A whole number was probably meant as it is stored."""
    if (
        not isinstance(nodata, int | float)
        or not declared.applied_scales
        or not float(nodata).is_integer()
    ):
        return
    scale, offset = declared.applied_scales[0]
    with np.errstate(over="ignore"):
        moved = np.float32(nodata * scale + offset)
        if moved == np.float32(nodata):
            return
    cause = f"is rescaled before it is compared with nodata. To leave out a stored {nodata:g}, "
    files._report_caveat(path, Message(cause, Cure("nodata", float(str(moved))), "."))


def _masked(picture: PictureSource, mask_path: str, valid: np.ndarray) -> Batch:
    shape = picture.X.shape
    if valid.shape[1:] != shape[1:] or len(valid) not in (1, shape[0]):
        raise ValueError(
            f"The mask {mask_path} has shape {valid.shape}, but its image {picture.name} has "
            f"{shape}. Resize the mask to the image, with nearest-neighbour sampling."
        )
    mask = PictureSource(np.broadcast_to(valid, shape), picture.layout, mask_path)
    return picture.batch()._replace(valid=mask.batch().values)

"""A lazy sequence of image files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Literal, overload

import numpy as np

from imgnorm._core.messages import DataWarning, Message, warn
from imgnorm._core.parameters import check_choice
from imgnorm._io.bands import group_bands, parse_bands, stack_bands
from imgnorm._io.discovery import Search
from imgnorm._io.errors import ImageReadError
from imgnorm._io.names import shown
from imgnorm._io.pairing import Listing
from imgnorm._io.raster import Admit, Decoded
from imgnorm._io.read import Reader, ReadOptions, decode_file
from imgnorm._io.storage import File, Storage, is_file

_SLOW_OUT_OF_ORDER = (
    "is in a compressed tar, which is quick to read only in its stored order. For masks or "
    "indexing, unpacking it is much faster."
)


class ImageFiles(Sequence[np.ndarray | None]):
    """A lazy sequence of the images in a folder, an archive, a glob or a list of files.

    The files are listed at once, and each is read by :func:`read_image` whenever it is asked for.
    A slice is another ``ImageFiles``.

    Parameters
    ----------
    source : str, path-like, or iterable of those
        A folder, searched recursively; a glob, in which ``**`` stands for any number of folders;
        a zip or tar archive, or a folder in one; an fsspec URL; a file; or an encoded image.
        Folders, archives and globs give their images sorted by path, each once, without hidden
        files or labels. Files that are listed keep their order and their repeats.
    mode : {"RGB", "L"}, default=None
        Convert grey and RGB images to three channels, or to one, keeping their depth.
    alpha : {"drop", "keep", "mask"}, default="drop"
        What to do with the transparency of a file that has any: leave it out, append it as the
        last channel, or mask the pixels that are fully transparent.
    max_bytes : int, default=2**32
        Refuse, before decoding it, a file whose pixels would take more memory than this.
    on_error : {"raise", "skip"}, default="raise"
        With ``"skip"``, a file that cannot be read gives a warning. Iteration leaves it out, and
        indexing it gives ``None``.
    exclude : str or sequence of str, default=None
        Glob patterns for what to leave out, matched against the whole path or that within the
        source. ``*`` crosses folders, and a folder's name excludes all that is under it.
    bands : sequence of int or of str, default=None
        Integers pick and order the channels, from 0. Strings, such as ``["B04", "B03"]``, stack
        the files whose names differ only in those, and exclude all others.
    pages : {"channels", "depth"}, default=None
        What the pages of a TIFF are, where it has several and does not say.
    rescale : bool, default=False
        Apply the scale and offset that a GeoTIFF declares. Every TIFF then gives float32.
    reader : callable, default=None
        A function from a path to a ``(C, ...)`` array, in place of imgnorm's decoders. It runs on
        several threads, and gets an open binary file where there is none on disk. Every file that
        is not hidden, excluded or a text label is then an image.

    Attributes
    ----------
    paths : list of str
        All the files, including any that are skipped. A stack of bands goes by its first.
    left_out : list of str
        The files that were found and are not read, such as DICOM localizers, but not labels.
    skipped : list of str
        The files, and the folders, that have been found unreadable so far.

    See Also
    --------
    read_image : Read one file.

    Examples
    --------
    >>> import tempfile
    >>> from PIL import Image
    >>> from imgnorm import ImageFiles
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Image.new("RGB", (6, 4)).save(f"{folder}/a.jpg")
    ...     Image.new("L", (2, 2)).save(f"{folder}/b.png")
    ...     [image.shape for image in ImageFiles(folder, mode="RGB")]
    [(3, 4, 6), (3, 2, 2)]
    """

    # Is told each path, and the shape and type of its image, as a fit reads it, on any thread.
    on_read: Callable[[str, tuple[int, ...], str], object] | None = None
    _complaints: list[tuple[str, OSError | str]] | None = None  # See portable().

    def __init__(
        self,
        source: File | Iterable[File] | ImageFiles,
        *,
        mode: Literal["RGB", "L"] | None = None,
        alpha: Literal["drop", "keep", "mask"] = "drop",
        max_bytes: int = 2**32,
        on_error: Literal["raise", "skip"] = "raise",
        exclude: str | Sequence[str] | None = None,
        bands: Sequence[int] | Sequence[str] | None = None,
        pages: Literal["channels", "depth"] | None = None,
        rescale: bool = False,
        reader: Reader | None = None,
    ) -> None:
        if isinstance(source, ImageFiles) and source._stacks and not parse_bands(bands)[1]:
            if bands is not None:
                raise ValueError(
                    f"The source stacks the files of {source.bands}, so choose among those names."
                )
            bands = source.bands
        self.mode = mode
        self.alpha = alpha
        self.max_bytes = max_bytes
        self.on_error = on_error
        self.exclude = exclude
        self.bands: Sequence[int] | Sequence[str] | None = bands
        self.pages = pages
        self.rescale = rescale
        self.reader = reader
        self._read_options()  # Checks them.
        check_choice("on_error", on_error, ("raise", "skip"))

        self.skipped: list[str] = []
        self._caveats_given: set[str] = set()
        self._findings: list[tuple[Message, dict[str, str]]] = []  # Of a search for mismatches.
        self._storage: Storage = (
            source._storage if isinstance(source, ImageFiles) else Storage(max_bytes=max_bytes)
        )
        search = Search(self._storage, exclude, reader is not None, self._report_error)
        self.source: Any
        self.paths: list[str]
        self.left_out: list[str]
        if isinstance(source, ImageFiles):
            self.source, self.left_out = source.source, list(source.left_out)
            self.paths = search.among(source._every_file(), source._listing.root)
        else:
            is_list = isinstance(source, Iterable) and not is_file(source)
            entries = enumerate(_listed_files(source) if is_list else [source])
            names = [self._storage.name_of(each, f"<encoded image {n}>") for n, each in entries]
            # An iterator or an open file can be neither read again nor pickled.
            self.source = names if isinstance(source, Iterator) or self._storage.encoded else source
            self.paths = search.find(names, is_list)
            self.left_out = search.left_out

        self._stacks: dict[str, list[str]] = {}  # The files of each image, if it has several.
        if band_names := parse_bands(bands)[1]:
            self._stacks = group_bands(self.paths, band_names, self._report_error)
            self.paths = list(self._stacks)
        self._listing: Listing = Listing(self.paths, search.root)
        if isinstance(source, ImageFiles) and self.paths == source.paths:
            self._listing = source._listing

    def sample(self, n: int, random_state: Any = None) -> ImageFiles:
        """Choose images at random, without repeats.

        Parameters
        ----------
        n : int
            How many. If there are fewer, all are taken.
        random_state : int, Generator or RandomState, default=None
            Pass an int to get the same sample each time.

        Returns
        -------
        ImageFiles
            With the same options, and the images in the order that they have here.
        """
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n must be a positive whole number of images; got {n!r}.")
        is_legacy = isinstance(random_state, np.random.RandomState)
        random = random_state if is_legacy else np.random.default_rng(random_state)
        chosen = random.choice(len(self), min(n, len(self)), replace=False)
        return self._subset([self.paths[index] for index in np.sort(chosen)])

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> np.ndarray | None: ...
    @overload
    def __getitem__(self, index: slice) -> ImageFiles: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | ImageFiles | None:
        if isinstance(index, slice):
            return self._subset(self.paths[index])
        path, options = self.paths[index], self._read_options()
        try:
            image, _, caveat = self._decode(path, options, options.check_size)
        except OSError as error:
            self._report_error(path, error)
            return None
        self._report_caveat(path, caveat)
        self._warn_if_sequential(path)
        return image

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._read_each(range(len(self)))

    def __reversed__(self) -> Iterator[np.ndarray]:
        return self._read_each(reversed(range(len(self))))

    def __repr__(self) -> str:
        first = f", from {shown(self.paths[0])!r}" if self.paths else ""
        return f"<ImageFiles: {len(self)} file{'' if len(self) == 1 else 's'}{first}>"

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, and only those of these files: a slice stays small."""
        state = vars(self).copy()
        state.pop("on_read", None)
        del state["_findings"]
        encoded, listing = state.pop("_storage").encoded, state.pop("_listing")
        return state | {
            "_caveats_given": set(map(str, self._caveats_given)),
            "_stacks": {path: self._stacks[path] for path in self.paths if path in self._stacks},
            "_encoded": {path: encoded[path] for path in self._every_file() if path in encoded},
            "_naming": (listing.root, listing.affixes),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of version 0.1.0 has none of these.
        self.exclude = self.bands = self.pages = self.reader = None
        self.rescale, self.left_out, self._stacks = False, [], {}
        vars(self).update(state, _findings=[])
        self._storage = Storage(vars(self).pop("_encoded", None), self.max_bytes)
        self._listing = Listing(self.paths, *vars(self).pop("_naming", ()))

    def _read_options(self) -> ReadOptions:
        channels = parse_bands(self.bands)[0]
        return ReadOptions(
            self.mode, self.alpha, self.max_bytes, channels, self.reader, self.pages, self.rescale
        )

    def _files_of(self, path: str) -> list[str]:
        return self._stacks.get(path, [path])

    def _every_file(self) -> list[str]:
        return [file for path in self.paths for file in self._files_of(path)]

    def _decode(self, path: str, options: ReadOptions, admit: Admit) -> Decoded:
        """The whole image. This may run on any thread."""
        if path in self._stacks:
            return stack_bands(
                self._stacks[path],
                lambda file, admit: decode_file(self._storage, file, options, admit),
                admit,
            )
        return decode_file(self._storage, path, options, admit)

    def _report_error(self, path: str, error: OSError) -> None:
        """Raise ``error``, or skip ``path`` if that was asked for."""
        if self._complaints is not None:
            self._complaints.append((path, error))
            return
        if self.on_error != "skip":
            raise error
        if path not in self.skipped:
            self.skipped.append(path)
        reason = error.reason if isinstance(error, ImageReadError) else error.strerror or str(error)
        warn(Message(f"Skipped {path}: ", reason), DataWarning)

    def _report_caveat(self, path: str, caveat: str | None) -> None:
        """Warn of ``caveat``, for only the first of what may be thousands of such files."""
        if caveat and self._complaints is not None:
            self._complaints.append((path, caveat))
        elif caveat and caveat not in self._caveats_given:
            warn(Message(f"{path} ", caveat, " Other such files are not reported."), DataWarning)
            self._caveats_given.add(caveat)

    def _warn_if_sequential(self, path: str) -> None:
        if self._storage.place_in_stream(path):
            self._report_caveat(path, _SLOW_OUT_OF_ORDER)

    def _read_each(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        return (image for index in indices if (image := self[index]) is not None)

    def _subset(self, paths: list[str]) -> ImageFiles:
        subset = object.__new__(type(self))  # Unlike a copy, it shares the open archives.
        vars(subset).update(vars(self))
        subset.source = subset.paths = paths
        subset.skipped = sorted(set(self.skipped).intersection(paths), key=self.skipped.index)
        return subset


def _listed_files(source: Any) -> Iterator[File]:
    is_column = getattr(source, "shape", ())[1:] == (1,)  # A frame would give its column's name.
    for row, entry in enumerate(np.asarray(source)[:, 0] if is_column else source):
        if not is_file(entry):
            raise TypeError(
                "Expected a folder, a glob, a path or an encoded image; "
                f"got {type(entry).__name__} in row {row}. Fill in or drop the rows that have none."
            )
        yield entry


# What other packages need of an ImageFiles, and its users do not.
subset = ImageFiles._subset
every_file = ImageFiles._every_file
report_error = ImageFiles._report_error
report_caveat = ImageFiles._report_caveat
warn_if_sequential = ImageFiles._warn_if_sequential


def storage_of(files: ImageFiles) -> Storage:
    """What opens the files, wherever they are."""
    return files._storage


def portable(files: ImageFiles, indices: Sequence[int], rename: Callable[[str], str]) -> ImageFiles:
    """Some of the files for another process, under names that hold there.

    It keeps its errors and caveats for ``complaints_of``, in place of raising or warning.
    """
    part = files._subset([rename(files.paths[index]) for index in indices])
    stacks = [files._stacks[files.paths[index]] for index in indices if files._stacks]
    part._stacks = {rename(stack[0]): list(map(rename, stack)) for stack in stacks}
    part.left_out, part._complaints = [], []
    return part


def complaints_of(part: ImageFiles) -> list[tuple[str, OSError | str]]:
    """Each path of a ``portable`` part that has had an error or a caveat, with that."""
    return part._complaints or []


def use_storage(files: ImageFiles, storage: Storage) -> None:
    """So that several parts share what is known of an archive."""
    files._storage = storage

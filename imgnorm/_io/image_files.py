"""``ImageFiles``, the public lazy sequence of image files."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import Any, Literal, SupportsIndex, overload

import numpy as np

from imgnorm._core.messages import DataWarning, Message, warn
from imgnorm._core.parameters import check_choice
from imgnorm._io.bands import group_bands, parse_bands, stack_bands
from imgnorm._io.discovery import Search
from imgnorm._io.errors import ImageReadError
from imgnorm._io.names import has_secret, shown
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
    A slice is another ``ImageFiles``. Archives stay open between reads, until :meth:`close` is
    called or a ``with`` block ends.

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
        A function from a path to an array, in place of imgnorm's decoders. A normaliser takes the
        array to be in the order of its ``layout``, and indexing takes it to be ``(C, ...)``. The
        function runs on several threads, and gets an open binary file where there is none on disk.
        Every file that is not hidden, excluded or a text label is then an image.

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

    Notes
    -----
    If a URL holds a password or a signature, pickling is an error, so that no saved file gives it
    away. The workers of a ``DataLoader`` or of ``multiprocessing`` still receive it.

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

    # If set, a fit calls this with each image's path, shape and type, on any thread.
    on_read: Callable[[str, tuple[int, ...], str], object] | None = None
    # In a part that ``portable`` made, the errors and caveats are collected here, not reported.
    _complaints: list[tuple[str, OSError | str]] | None = None
    # If set, bare arrays have their channels first whatever the layout of the normaliser is.
    _has_channels_first = False

    source: Any
    paths: list[str]
    left_out: list[str]
    _storage: Storage
    _listing: Listing  # All that the source gave, which a slice shares.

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
        if isinstance(source, ImageFiles):
            bands = _inherited_bands(source, bands)
        self.mode = mode
        self.alpha = alpha
        self.max_bytes = max_bytes
        self.on_error = on_error
        self.exclude = exclude
        self.bands: Sequence[int] | Sequence[str] | None = bands
        self.pages = pages
        self.rescale = rescale
        self.reader = reader
        self._read_options()  # This raises if an option is invalid.
        check_choice("on_error", on_error, ("raise", "skip"))

        self.skipped: list[str] = []
        self._caveats_given: set[str] = set()
        # The result of the survey for mixed files, once it has run. Slices share this list.
        self._findings: list[Any] = []
        # If each band is a file, these are the files of each image, by the first of them.
        self._stacks: dict[str, list[str]] = {}

        if isinstance(source, ImageFiles):
            self._storage = source._storage
            self._select_from(source)
            return
        self._storage = Storage(max_bytes=max_bytes)
        try:
            self._find_files(source)
        except BaseException:
            self.close()  # The caller gets no object to close.
            raise

    def _find_files(self, source: File | Iterable[File]) -> None:
        """List the images that a source stands for, and the files that are left out."""
        sources = [
            self._storage.name_of(entry, f"<encoded image {position}>")
            for position, entry in enumerate(_entries_of(source))
        ]
        self.source = source
        # An iterator or an open file can be neither read again nor pickled.
        if isinstance(source, Iterator) or self._storage.encoded:
            self.source = sources

        search = self._new_search()
        self._set_paths(search.find(sources, _is_list(source)), search.root)
        self.left_out = search.left_out

    def _select_from(self, other: ImageFiles) -> None:
        """Take the files that another ``ImageFiles`` has listed, without the excluded ones."""
        self.source = other.source
        self.left_out = list(other.left_out)
        root = other._listing.root
        self._set_paths(self._new_search().among(other._every_file(), root), root)
        if self.paths == other.paths:
            self._listing = other._listing  # A wrapped slice still pairs with masks as before.

    def _new_search(self) -> Search:
        """Return a search that follows ``exclude``, ``reader`` and ``on_error``."""
        return Search(
            self._storage,
            self.exclude,
            has_reader=self.reader is not None,
            on_error=self._report_error,
            skips_errors=self.on_error == "skip",
        )

    def _set_paths(self, files: list[str], root: str) -> None:
        """Set ``paths`` to one file for each image, grouping the files if ``bands`` names them."""
        self.paths = files
        _, band_names = parse_bands(self.bands)
        if band_names:
            self._stacks = group_bands(files, band_names, self._report_error)
            self.paths = list(self._stacks)
        self._listing = Listing(self.paths, root)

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
        random = random_state
        if not isinstance(random_state, np.random.RandomState):
            random = np.random.default_rng(random_state)
        chosen = random.choice(len(self), min(n, len(self)), replace=False)
        return self._subset([self.paths[index] for index in np.sort(chosen)])

    def close(self) -> None:
        """Close any archives that are open, so that they can be moved or deleted.

        Slices and samples share their archives with this sequence. Reading an image afterwards
        opens its archive again.
        """
        self._storage.close()

    def __enter__(self) -> ImageFiles:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> np.ndarray | None: ...
    @overload
    def __getitem__(self, index: slice) -> ImageFiles: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | ImageFiles | None:
        if isinstance(index, slice):
            return self._subset(self.paths[index])
        path = self.paths[index]
        options = self._read_options()
        try:
            decoded = self._decode(path, options, options.check_size)
        except OSError as error:
            self._report_error(path, error)
            return None
        self._report_caveat(path, decoded.caveat)
        self._warn_if_sequential(path)
        return decoded.pixels

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._read_each(range(len(self)))

    def __reversed__(self) -> Iterator[np.ndarray]:
        return self._read_each(reversed(range(len(self))))

    def __repr__(self) -> str:
        description = "1 file" if len(self) == 1 else f"{len(self)} files"
        if self.paths:
            description += f", from {shown(self.paths[0])!r}"
        return f"<ImageFiles: {description}>"

    # Pickles and copies

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A pickle may be saved and shared, for example inside a checkpoint. A part that
        # ``portable`` made only goes to a worker, which needs the secrets. So do copies and the
        # workers of ``multiprocessing``, and the methods below take them around this check.
        if self._complaints is None:
            self._check_no_secrets()
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of version 0.1.0 has none of these.
        defaults: dict[str, Any] = {
            "exclude": None,
            "bands": None,
            "pages": None,
            "reader": None,
            "rescale": False,
            "left_out": [],
            "_stacks": {},
            "_encoded": None,
            "_naming": (),
        }
        state = defaults | state
        encoded = state.pop("_encoded")
        naming = state.pop("_naming")
        vars(self).update(state)
        self._findings = []
        self._storage = Storage(encoded, self.max_bytes)
        self._listing = Listing(self.paths, *naming)

    def __copy__(self) -> ImageFiles:
        return _from_state(type(self), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> ImageFiles:
        return _from_state(type(self), copy.deepcopy(self.__getstate__(), memo))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ForkingPickler.register(cls, _reduce_for_worker)  # It looks up the exact class.

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes as plain values, for these files only, so that a slice is small."""
        state = vars(self).copy()
        state.pop("on_read", None)
        del state["_findings"], state["_storage"], state["_listing"]
        stacks = self._stacks
        encoded = self._storage.encoded
        state["_caveats_given"] = {str(caveat) for caveat in self._caveats_given}
        state["_stacks"] = {path: stacks[path] for path in self.paths if path in stacks}
        state["_encoded"] = {path: encoded[path] for path in self._every_file() if path in encoded}
        state["_naming"] = (self._listing.root, self._listing.affixes)
        return state

    def _check_no_secrets(self) -> None:
        """Refuse to be pickled if a URL that the pickle would hold has a password or signature."""
        every_name = [*self._every_file(), *self.left_out, *self.skipped, self._listing.root]
        every_name += [entry for entry in _entries_of(self.source) if isinstance(entry, str)]
        for name in every_name:
            if has_secret(name):
                raise TypeError(
                    f"Cannot pickle this ImageFiles, because the pickle would give away the "
                    f"password or the signature of {shown(name)}. Put the credentials in fsspec's "
                    "configuration and not in the URL. Or pass on the URL itself, and make the "
                    "ImageFiles where it is needed."
                )

    # Reading

    def _read_options(self) -> ReadOptions:
        """Return the checked options for decoding a file, from the current attributes."""
        channels, _ = parse_bands(self.bands)
        return ReadOptions(
            mode=self.mode,
            alpha=self.alpha,
            max_bytes=self.max_bytes,
            channels=channels,
            reader=self.reader,
            pages=self.pages,
            rescale=self.rescale,
        )

    def _files_of(self, path: str) -> list[str]:
        """Return the files of the image that goes by ``path``: one for each band, or just that."""
        return self._stacks.get(path, [path])

    def _every_file(self) -> list[str]:
        """Return the files of all the images. Unlike ``paths``, this has every band's file."""
        return [file for path in self.paths for file in self._files_of(path)]

    def _decode(self, path: str, options: ReadOptions, admit: Admit) -> Decoded:
        """Decode a whole image, stacking its bands if they are files. Any thread may call this."""
        if path not in self._stacks:
            return decode_file(self._storage, path, options, admit)

        def decode_band(file: str, admit_band: Admit) -> Decoded:
            return decode_file(self._storage, file, options, admit_band)

        return stack_bands(self._stacks[path], decode_band, admit)

    def _read_each(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield the images at these indices, leaving out those that are skipped."""
        for index in indices:
            image = self[index]
            if image is not None:
                yield image

    def _subset(self, paths: list[str]) -> ImageFiles:
        """Return an ``ImageFiles`` of some of the paths. It shares the open archives."""
        subset = object.__new__(type(self))
        vars(subset).update(vars(self))
        subset.source = paths
        subset.paths = paths
        skipped = set(self.skipped).intersection(paths)
        subset.skipped = [path for path in self.skipped if path in skipped]
        return subset

    # Reporting

    def _report_error(self, path: str, error: OSError) -> None:
        """Raise ``error``, or skip ``path`` with a warning if ``on_error`` asks for that."""
        if self._complaints is not None:  # This is a worker's part, so its client will report it.
            self._complaints.append((path, error))
            return
        if self.on_error != "skip":
            raise error
        if path not in self.skipped:
            self.skipped.append(path)
        reason = error.strerror or str(error)
        if isinstance(error, ImageReadError):
            reason = error.reason
        warn(Message(f"Skipped {shown(path)}: ", reason), DataWarning)

    def _report_caveat(self, path: str, caveat: str | None) -> None:
        """Warn of a file's caveat, but only for the first of what may be thousands like it."""
        if not caveat:
            return
        if self._complaints is not None:
            self._complaints.append((path, caveat))
        elif caveat not in self._caveats_given:
            message = Message(f"{shown(path)} ", caveat, " Other such files are not reported.")
            warn(message, DataWarning)
            self._caveats_given.add(caveat)

    def _warn_if_sequential(self, path: str) -> None:
        """Warn if ``path`` is in a compressed tar, which is slow to read out of order."""
        if self._storage.place_in_stream(path):
            self._report_caveat(path, _SLOW_OUT_OF_ORDER)


def _inherited_bands(
    source: ImageFiles, bands: Sequence[int] | Sequence[str] | None
) -> Sequence[int] | Sequence[str] | None:
    """Return the ``bands`` of an ``ImageFiles`` that wraps ``source``, whose stacks stay whole."""
    _, band_names = parse_bands(bands)
    if band_names or not source._stacks:
        return bands
    if bands is not None:
        raise ValueError(
            f"The source stacks the files of {source.bands}, so choose among those names."
        )
    return source.bands


def _is_list(source: object) -> bool:
    """Return whether a source is a list or a column of files, and not a single one."""
    return isinstance(source, Iterable) and not is_file(source)


def _entries_of(source: Any) -> Iterator[File]:
    """Yield a single source, or the entries of a list, each of which must be a path or an image."""
    if not _is_list(source):
        yield source
        return
    # Iterating over a frame of one column would give the column's name.
    is_one_column = getattr(source, "shape", ())[1:] == (1,)
    if is_one_column:
        source = np.asarray(source)[:, 0]
    for row, entry in enumerate(source):
        if not is_file(entry):
            raise TypeError(
                "Expected a folder, a glob, a path or an encoded image; "
                f"got {type(entry).__name__} in row {row}. Fill in or drop the rows that have none."
            )
        yield entry


def _from_state(cls: type[ImageFiles], state: dict[str, Any]) -> ImageFiles:
    """Make an ``ImageFiles`` from the state of another, without searching for the files again."""
    files = object.__new__(cls)
    files.__setstate__(state)
    return files


def _reduce_for_worker(files: ImageFiles) -> str | tuple[Any, ...]:
    """Pickle ``files`` for ``multiprocessing``, with any secrets: they only go through a pipe."""
    return object.__reduce_ex__(files, pickle.DEFAULT_PROTOCOL)


ForkingPickler.register(ImageFiles, _reduce_for_worker)

# Other packages of imgnorm need these methods, which are no part of the public interface.
subset = ImageFiles._subset
every_file = ImageFiles._every_file
report_error = ImageFiles._report_error
report_caveat = ImageFiles._report_caveat
warn_if_sequential = ImageFiles._warn_if_sequential


def files_for_call(source: File | Iterable[File] | ImageFiles) -> ImageFiles:
    """Return the source that a call was given as an ``ImageFiles``. See ``closing_own``."""
    if isinstance(source, ImageFiles):
        return source
    files = ImageFiles(source)
    files._storage.is_for_one_call = True
    return files


@contextmanager
def closing_own(files: ImageFiles) -> Iterator[None]:
    """Close the archives of ``files`` after a block, if ``files_for_call`` made it.

    A user's own ``ImageFiles`` stays open, because other threads may be reading it.
    """
    try:
        yield
    finally:
        if files._storage.is_for_one_call:
            files.close()


def with_channels_first(files: ImageFiles) -> ImageFiles:
    """Mark the files' bare arrays as (C, H, W), for a caller whose layout is not the user's."""
    files._has_channels_first = True
    return files


def storage_of(files: ImageFiles) -> Storage:
    """Return the storage that opens the files, wherever they are."""
    return files._storage


def use_storage(files: ImageFiles, storage: Storage) -> None:
    """Open the files through ``storage``, so that several parts share an archive's index."""
    files._storage = storage


def portable(files: ImageFiles, indices: Sequence[int], rename: Callable[[str], str]) -> ImageFiles:
    """Return some of the files for a worker. ``rename`` gives the names that open them there.

    The part neither raises nor warns. It keeps its errors and caveats for ``complaints_of``.
    """
    paths = [files.paths[index] for index in indices]
    part = files._subset([rename(path) for path in paths])
    part._stacks = {}
    if files._stacks:
        for path in paths:
            part._stacks[rename(path)] = [rename(file) for file in files._stacks[path]]
    part.left_out = []
    part._complaints = []
    return part


def complaints_of(part: ImageFiles) -> list[tuple[str, OSError | str]]:
    """Return the errors and caveats that a ``portable`` part has collected, each with its path."""
    return part._complaints or []

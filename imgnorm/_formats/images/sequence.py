"""A lazy sequence of image files."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, overload

import numpy as np

from imgnorm._core.messages import Message
from imgnorm._core.parameters import check_choice
from imgnorm._core.warnings import warn
from imgnorm._formats.images.discovery import find_images
from imgnorm._formats.images.errors import ImageReadError
from imgnorm._formats.images.options import ReadOptions
from imgnorm._formats.images.read import decode_file


class ImageFiles(Sequence[np.ndarray | None]):
    """A lazy sequence of the images in a folder, a glob or a list of files.

    The files are listed at once, and each is read by :func:`read_image` whenever it is asked for.
    A slice is another ``ImageFiles``.

    Parameters
    ----------
    source : str, path-like, or iterable of those
        A folder, searched recursively; a glob, in which ``**`` stands for any number of folders;
        or a file. Folders and globs give their images sorted by path, without hidden files or
        labels. Files that are listed keep their order and their repeats.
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

    Attributes
    ----------
    paths : list of str
        All the files, including any that are skipped.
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

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | ImageFiles,
        *,
        mode: Literal["RGB", "L"] | None = None,
        alpha: Literal["drop", "keep", "mask"] = "drop",
        max_bytes: int = 2**32,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        self.mode = mode
        self.alpha = alpha
        self.max_bytes = max_bytes
        self.on_error = on_error
        self._read_options()  # Checks them.
        check_choice("on_error", on_error, ("raise", "skip"))

        self.skipped: list[str] = []
        self._caveats_given: set[str] = set()
        self.source: object
        self.paths: list[str]
        if isinstance(source, ImageFiles):
            self.source, self.paths = source.source, list(source.paths)
        else:
            # An iterator can be neither read again nor pickled.
            self.source = list(source) if isinstance(source, Iterator) else source
            self.paths = find_images(self.source, self._report_error)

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
            image, caveat = decode_file(path, options, options.check_size)
        except OSError as error:
            self._report_error(path, error)
            return None
        self._report_caveat(path, caveat)
        return image

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._read_each(range(len(self)))

    def __reversed__(self) -> Iterator[np.ndarray]:
        return self._read_each(reversed(range(len(self))))

    def __repr__(self) -> str:
        first = f", from {self.paths[0]!r}" if self.paths else ""
        return f"<ImageFiles: {len(self)} file{'' if len(self) == 1 else 's'}{first}>"

    def _read_options(self) -> ReadOptions:
        return ReadOptions(self.mode, self.alpha, self.max_bytes)

    def _report_error(self, path: str, error: OSError) -> None:
        """Raise ``error``, or skip ``path`` if that was asked for."""
        if self.on_error != "skip":
            raise error
        if path not in self.skipped:
            self.skipped.append(path)
        reason = error.reason if isinstance(error, ImageReadError) else error.strerror or str(error)
        warn(Message(f"Skipped {path}: ", reason))

    def _report_caveat(self, path: str, caveat: str | None) -> None:
        """Warn of ``caveat``, for only the first of what may be thousands of such files."""
        if caveat and caveat not in self._caveats_given:
            warn(Message(f"{path} ", caveat, " Other such files are not reported."))
            self._caveats_given.add(caveat)

    def _read_each(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        return (image for index in indices if (image := self[index]) is not None)

    def _subset(self, paths: list[str]) -> ImageFiles:
        subset = copy.copy(self)
        subset.source = subset.paths = paths
        subset.skipped = sorted(set(self.skipped).intersection(paths), key=self.skipped.index)
        return subset

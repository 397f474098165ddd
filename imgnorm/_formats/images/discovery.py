"""Finding the image files in folders and globs."""

# Paths are strings here: Path would respell the caller's names, and is slow by the million.
# ruff: noqa: PTH110, PTH111, PTH112, PTH114, PTH118, PTH119

import errno
import fnmatch
import functools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from imgnorm._core.warnings import warn
from imgnorm._formats.images.decoders import FORMAT_NAMES
from imgnorm._formats.images.extensions import extension_of, is_image, is_unsupported_image

# Told of each path that cannot be read. It raises, or lets the search go on.
OnError = Callable[[str, OSError], None]

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


def find_images(source: object, on_error: OnError) -> list[str]:
    """List the files that a path, a folder, a glob or an iterable of those stands for."""
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        return _expand(_as_path(source), on_error)

    paths = []
    for path in map(_as_path, source):
        try:
            paths += _expand(path, on_error)
        except FileNotFoundError as error:
            on_error(path, error)
            paths.append(path)  # It keeps its place, so that the rest line up with their labels.
    if not paths:
        raise ValueError("No images found: the list of paths is empty. Pass a folder or files.")
    return paths


def _as_path(entry: object) -> str:
    if not isinstance(entry, str | bytes | os.PathLike):
        raise TypeError(
            "Expected a folder, a glob, a path or an iterable of those; "
            f"got {type(entry).__name__}."
        )
    return os.path.expanduser(str(os.fsdecode(entry)))


def _expand(source: str, on_error: OnError) -> list[str]:
    if os.path.isdir(source):
        files = [file for _, files in _walk([source], on_error) for file in files]
    elif os.path.lexists(source):
        return [source]
    else:
        files = _glob(source, on_error) if _WILDCARD.search(source) else []
        if not files and "*" not in source and "?" not in source:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", source)

    images = sorted(filter(is_image, set(files)))
    unsupported = sorted(filter(is_unsupported_image, files))
    if not images:
        example = f", such as {(unsupported or sorted(files))[0]}" if files else ""
        raise ValueError(
            f"No images found in {source}, among {len(files)} files{example}. Check the path: it "
            f"should hold {FORMAT_NAMES} files that are not hidden. In a glob, '**' searches "
            "subfolders, and letter case matters."
        )
    if unsupported:
        warn(
            f"Left out {len(unsupported)} image file(s) in formats that cannot be read, such as "
            f"{unsupported[0]}. Convert them to PNG or TIFF to use them.",
            UserWarning,
        )
    return images


def _walk(roots: list[str], on_error: OnError) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder in or under ``roots``, with its files, once however many links it has."""
    # A link to a folder above a root is a loop too, and would bring in the root's neighbours.
    real_roots = {os.path.realpath(root) for root in roots}
    seen = {str(parent) for root in real_roots for parent in Path(root).parents} - real_roots
    pending = deque(roots)
    while pending:
        folder = pending.popleft()
        real_path = os.path.realpath(folder)
        if real_path in seen:
            continue
        seen.add(real_path)
        folders, files = _list_folder(folder, on_error)
        for subfolder in folders:  # Links come last, so that a folder is known by its own name.
            if os.path.islink(subfolder):
                pending.append(subfolder)
            else:
                pending.appendleft(subfolder)
        yield folder, files


def _list_folder(folder: str, on_error: OnError) -> tuple[list[str], list[str]]:
    """Return the folders and the files in ``folder`` that are not hidden."""
    folders, files = [], []
    try:
        with os.scandir(folder or os.curdir) as entries:
            for entry in entries:
                if entry.name.startswith(_HIDDEN):
                    continue
                path = os.path.join(folder, entry.name)
                if entry.is_symlink() and not os.path.exists(path):
                    files.append(path)  # If it is named like an image, reading it is an error.
                    if not extension_of(path) and not _is_loop(path):
                        warn(f"Left out {path}, a link to something missing.", UserWarning)
                elif entry.is_dir():
                    folders.append(path)
                elif entry.is_file():  # Opening a pipe or a device could block for ever.
                    files.append(path)
    except OSError as error:
        on_error(folder, error)
    return sorted(folders), files


def _is_loop(link: str) -> bool:
    return os.path.islink(os.path.realpath(link))


def _glob(pattern: str, on_error: OnError) -> list[str]:
    """Return the files that match, and those under the folders that match.

    The standard ``glob`` follows link loops, hides unreadable folders, and takes the brackets in
    the name of an existing folder for a pattern.
    """
    anchor = Path(pattern).anchor
    start = anchor or ("./" if pattern.startswith("./") else "")
    folders, files = [start], list[str]()
    for part in Path(pattern).relative_to(anchor).parts:
        parents, folders, files = folders, [], []
        for parent in parents:
            literal = os.path.join(parent, part)
            if part == "**":
                folders += [folder for folder, _ in _walk([parent], on_error)]
            elif os.path.lexists(literal):
                (folders if os.path.isdir(literal) else files).append(literal)
            elif _WILDCARD.search(part):
                subfolders, contents = _list_folder(parent, on_error)
                folders += _matching(subfolders, part)
                files += _matching(contents, part)

    # Matches may lie inside one another, or be links to one another: each counts once.
    real_path_of = functools.cache(os.path.realpath)
    files += [file for _, contents in _walk(folders, on_error) for file in contents]
    unique: dict[tuple[str, str], str] = {}
    for file in sorted(files):
        folder, name = os.path.split(file)
        unique.setdefault((real_path_of(folder), name), file)
    return list(unique.values())


def _matching(paths: list[str], pattern: str) -> list[str]:
    return [path for path in paths if fnmatch.fnmatch(os.path.basename(path), pattern)]

"""Listing the files of folders and globs on disk."""

# Paths are strings here: Path would respell the caller's names, and is slow by the million.
# ruff: noqa: PTH110, PTH112, PTH114, PTH118, PTH119

import fnmatch
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from imgnorm._core.warnings import DataWarning, warn
from imgnorm._formats.images.names import HIDDEN, WILDCARD, extension_of

# Told of each path that cannot be read. It raises, or lets the search go on.
OnError = Callable[[str, OSError], None]


def list_folder(folder: str, on_error: OnError) -> list[str]:
    """Return the files in and under ``folder`` that are not hidden."""
    return [file for _, files in _walk([folder], on_error) for file in files]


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
        folders, files = _entries(folder, on_error)
        for subfolder in folders:  # Links come last, so that a folder is known by its own name.
            if os.path.islink(subfolder):
                pending.append(subfolder)
            else:
                pending.appendleft(subfolder)
        yield folder, files


def _entries(folder: str, on_error: OnError) -> tuple[list[str], list[str]]:
    """Return the folders and the files in ``folder`` that are not hidden."""
    folders, files = [], []
    try:
        with os.scandir(folder or os.curdir) as entries:
            for entry in entries:
                if entry.name.startswith(HIDDEN):
                    continue
                path = os.path.join(folder, entry.name)
                if entry.is_symlink() and not os.path.exists(path):
                    files.append(path)  # If it is named like an image, reading it is an error.
                    if not extension_of(path) and not _is_loop(path):
                        warn(f"Left out {path}, a link to something missing.", DataWarning)
                elif entry.is_dir():
                    folders.append(path)
                elif entry.is_file():  # Opening a pipe or a device could block for ever.
                    files.append(path)
    except OSError as error:
        on_error(folder, error)
    return sorted(folders), files


def _is_loop(link: str) -> bool:
    return os.path.islink(os.path.realpath(link))


def glob(pattern: str, on_error: OnError) -> list[str]:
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
            elif WILDCARD.search(part):
                subfolders, contents = _entries(parent, on_error)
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

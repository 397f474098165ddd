"""The ``exclude`` parameter: testing names against its patterns, and suggesting patterns."""

# Path would respell URLs, and drop the slash that ends a folder's name.
# ruff: noqa: PTH100, PTH111

import fnmatch
import os
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from imgnorm._io import names


def patterns_in(exclude: object) -> list[str]:
    """Return the value of ``exclude`` as a list of patterns."""
    if exclude is None:
        return []
    if isinstance(exclude, str | os.PathLike):
        return [os.fspath(exclude)]
    if isinstance(exclude, list | tuple | set):
        are_patterns = all(isinstance(each, str | os.PathLike) for each in exclude)
        if are_patterns:
            return [os.fspath(each) for each in exclude]
    raise TypeError(f"exclude must be a glob pattern or a list of them; got {exclude!r}.")


def excluder(patterns: list[str], root: str = "") -> Callable[[str], object]:
    """Return a function that tells whether a name, as ``names.within(root, ...)``, is excluded.

    A pattern may match a file or a folder. It may start in any folder under the root. It may also
    start with the root, as ``data/masks`` and ``/home/me/data/masks`` do if the root is ``data``.
    """
    # Windows ignores letter case in paths, but servers do not.
    ignores_case = os.name == "nt" and not names.is_url(root)
    flags = re.IGNORECASE if ignores_case else 0

    globs = []
    for pattern in patterns:
        globs += _globs_within_root(pattern, root, flags)
    # Names are matched without their escapes, but a pattern may have been copied from a URL.
    if names.is_web_url(root):
        globs += [names.unescaped(glob) for glob in globs]
    # Brackets may be a set of characters, or part of a name such as "set[1]".
    globs += [glob.replace("[", "[[]") for glob in globs]
    # A pattern that matches a folder excludes everything under it.
    globs += [f"{glob}/*" for glob in globs]

    expressions = [fnmatch.translate(_with_composed_accents(glob)) for glob in globs]
    match = re.compile("|".join(expressions), flags).match
    return lambda name: match(_with_composed_accents(name))


def _globs_within_root(pattern: str, root: str, flags: int) -> list[str]:
    """Return every way to read a pattern as a glob that starts just inside ``root``."""
    relative = names.within("./", pattern).removeprefix("**/").strip("/")
    globs = [relative, f"*/{relative}"]

    absolute = os.path.abspath(os.path.expanduser(pattern))
    for spelling in (relative, names.portable_spelling(absolute)):
        for prefix in _spellings_of_root(root):
            if re.match(re.escape(prefix), spelling, flags):
                globs.append(spelling[len(prefix) :])

    # The pattern may reach the root by another route, such as a link or another name for a drive.
    root_on_disk = Path(root)
    for folder in Path(absolute).parents:
        with suppress(OSError, ValueError):  # One of the two is not on disk.
            if folder.samefile(root_on_disk):
                globs.append(Path(absolute).relative_to(folder).as_posix())
    return globs


def _spellings_of_root(root: str) -> list[str]:
    """Return the root's whole path and each of its tails: ``/a/b/``, ``a/b/`` and ``b/``."""
    if not root:
        return []
    if not names.is_url(root):
        root = os.path.abspath(root)
    folders = names.portable_spelling(root).rstrip("/").split("/")
    return ["/".join(folders[start:]) + "/" for start in range(len(folders))]


def _with_composed_accents(text: str) -> str:
    """Return text in Unicode's composed form, as macOS may store "é" as "e" and an accent."""
    return unicodedata.normalize("NFC", text)


def pattern_for_type_of(path: str) -> str:
    """Return a pattern for the files with this one's extension, or its name if it has none."""
    name = names.portable_spelling(path).rpartition("/")[2]
    extension = name.removeprefix(names.without_extension(name))
    if extension:
        return f"*{extension}"
    return name

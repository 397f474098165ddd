# ruff: noqa: PTH110, PTH112, PTH114, PTH118, PTH119
"""Listing the files of folders and globs, and telling which of them are images."""

import fnmatch
import functools
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from imgnorm._core.messages import DataWarning, warn
from imgnorm._io.decoders import FORMATS, SIGNATURE_BYTES, Format, identify
from imgnorm._io.names import HIDDEN, WILDCARD, extension_of, without_query
from imgnorm._io.storage import Storage

# Told of each path that cannot be read. It raises, or lets the search go on.
OnError = Callable[[str, OSError], None]

_BY_EXTENSION = {each: row for row in FORMATS for each in row.extensions.split()}
_EXTENSIONS = tuple(_BY_EXTENSION)
# Those of version 0.1.0. A folder that it read must go on giving the same images.
_FIRST_FORMATS = {"JPEG", "PNG", "TIFF", "BMP", "WebP", "GIF", "PNM", ".npy"}
# These are listed unopened, so that a damaged one is reported when it is read.
_ALWAYS_IMAGES = tuple(
    each for each, row in _BY_EXTENSION.items() if row.name in _FIRST_FORMATS - {".npy"}
)
_LABELS = {"cls", "csv", "geojson", "json", "jsonl", "md", "tsv", "txt", "xml", "yaml", "yml"}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECARS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
_UNSUPPORTED = {"exr", "pam", "pfm", "tga"}

_TEXT_WITH_PIXELS = {"asc", "eps", "fit", "fits", "fts", "svg", "xbm", "xpm"}
# Documents, annotations, programs, and what a system or a training run leaves behind.
_NO_PIXELS = {"doc", "docx", "pdf", "rtf", "xls", "xlsx", "dbf", "gpkg", "shp", "shx"}

_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_TEXT_BYTES = 4096  # Past the header of a format that starts as text.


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


_UNSUPPORTED |= {"arw", "cr2", "cr3", "dng", "nef", "orf", "pef", "raf", "rw2"}  # Camera raw.
_NO_PIXELS |= {"cache", "ckpt", "db", "exe", "ini", "lnk", "pyc", "safetensors"}


class Role(Enum):
    IMAGE = auto()
    LATER_IMAGE = auto()  # In a format that version 0.1.0 did not read.
    COMPANION = auto()  # A label or a sidecar.
    UNREAD_PIXELS = auto()  # For all that can be told.
    OTHER = auto()


def is_named_as_image(path: str) -> bool:
    return without_query(path).lower().endswith(_EXTENSIONS)


def image_extension(path: str) -> str:
    """Such as ``.HEIC`` or ``.nii.gz``, as the path spells it. Empty if it is no format's."""
    plain = without_query(path)
    return next((plain[-len(each) :] for each in _EXTENSIONS if plain.lower().endswith(each)), "")


def role_of(path: str, storage: Storage, has_reader: bool) -> tuple[Role, str | None]:
    """Judge a file by its extension or, where that says nothing, by its first bytes.

    With the role comes the advice to install an extra, if that is all that keeps it unread.
    """
    if path.lower().endswith(_ALWAYS_IMAGES):
        return Role.IMAGE, None
    extension = extension_of(path)
    if extension in _LABELS:
        return Role.COMPANION, None
    if has_reader:
        return Role.IMAGE, None
    if extension in _SIDECARS or extension.endswith("~"):
        return Role.COMPANION, None
    if extension in _UNSUPPORTED:
        return Role.UNREAD_PIXELS, None
    named = _BY_EXTENSION.get(image_extension(path).lower())
    if named is None or named.holds_image is not None:
        with suppress(Exception), storage.open_start(path) as file:
            head = file.read(SIGNATURE_BYTES)
            if row := identify(head):
                if row.missing_extra() or not row.holds_image or row.holds_image(file, head):
                    return _role_in(row)
                return Role.COMPANION if row.name == ".npy" else Role.OTHER, None
            if named is None and extension not in _NO_PIXELS:
                is_binary = _NOT_TEXT.search(head + file.read(_TEXT_BYTES))
                may_hold_pixels = is_binary or extension in _TEXT_WITH_PIXELS
                return Role.UNREAD_PIXELS if may_hold_pixels else Role.OTHER, None
    # If it cannot be read, only the name is left to go by.
    return (Role.OTHER, None) if named is None else _role_in(named)


def _role_in(row: Format) -> tuple[Role, str | None]:
    if advice := row.missing_extra():
        return Role.UNREAD_PIXELS, advice
    return Role.IMAGE if row.name in _FIRST_FORMATS else Role.LATER_IMAGE, None

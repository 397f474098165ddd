# ruff: noqa: PTH110, PTH112, PTH114, PTH118
"""Listing the files of folders and globs, and telling which of them are images."""

import errno
import fnmatch
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from imgnorm._io.decoders import FORMATS, SIGNATURE_BYTES, identify
from imgnorm._io.names import HIDDEN, WILDCARD, extension_of, without_query
from imgnorm._io.storage import Storage

# Told of each path that cannot be read. It raises, or lets the search go on.
OnError = Callable[[str, OSError], None]

_BY_EXTENSION = {each: row for row in FORMATS for each in row.extensions.split()}
_EXTENSIONS = tuple(_BY_EXTENSION)
# These are listed unopened, so that a damaged one is reported when it is read.
_ALWAYS_IMAGES = tuple(
    each for each, row in _BY_EXTENSION.items() if not (row.holds_image or row.needs)
)
_LABELS = {"cls", "csv", "geojson", "json", "jsonl", "md", "tsv", "txt", "xml", "yaml", "yml"}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECARS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
RAW = {"3fr", "arw", "cr2", "cr3", "crw", "dng", "iiq", "nef", "nrw", "orf", "pef", "raf", "rw2"}
RAW |= {"rwl", "sr2", "srw", "x3f"}
_UNSUPPORTED = {"czi", "dds", "exr", "fits", "fts", "jxr", "lif", "mha", "mhd", "nd2", "nrrd"}
_UNSUPPORTED |= {"pam", "pcx", "pfm", "psd", "qoi", "sgi", "tga", "xbm", "xcf", "xpm", *RAW}
# Documents, annotations, point clouds, and what a system or a training run leaves behind.
_NO_PIXELS = {"doc", "docx", "pdf", "rtf", "xls", "xlsx", "dbf", "gpkg", "shp", "shx", "bin", "flo"}
_NO_PIXELS |= {"mat", "pcd", "ply", "cache", "ckpt", "db", "exe", "ico", "ini", "lnk", "pkl", "pt"}
_NO_PIXELS |= {"pth", "pyc", "safetensors"}
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_TEXT_BYTES = 4096  # Past the header of a format that starts as text.

# Deleted files and snapshots, as Windows and file servers keep them.
BINS = re.compile(
    r"(?i)(?:^|/)(?:[#@]recycle|\$recycle\.bin|#snapshot|system volume information|lost\+found)/"
)
# ImageType is among the first fields, and its third value says what the image is for.
_IMAGE_TYPE = re.compile(rb"(?:ORIGINAL|DERIVED) ?\\[A-Z ]*\\([A-Z]*)")
_ACCESSORIES = (b"LOCALIZER", b"OVERVIEW", b"LABEL", b"THUMBNAIL")
_DEFLATED = b"1.2.840.10008.1.2.1.99"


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


def _entries(folder: str, on_error: OnError, pattern: str = "") -> tuple[list[str], list[str]]:
    """Return the folders and the files in ``folder`` that are not hidden, and match."""
    try:
        with os.scandir(folder or os.curdir) as found:
            entries = [entry for entry in found if not entry.name.startswith(HIDDEN)]
    except OSError as error:
        on_error(folder, error)
        return [], []
    folders, files, start = [], [], os.path.join(folder, "")
    for entry in entries:
        path = start + entry.name
        if pattern and not fnmatch.fnmatch(entry.name, pattern):
            continue
        if entry.is_symlink() and not os.path.exists(path):
            files += _dead_link(path, on_error)
        elif entry.is_file():  # Opening a pipe or a device could block for ever.
            files.append(path)
        elif entry.is_dir() and not BINS.match(entry.name + "/"):
            folders.append(path)
    return sorted(folders), files


def _dead_link(link: str, on_error: OnError) -> list[str]:
    """One that is named like an image keeps its place, and is an error when it is read."""
    if is_named_as_image(link):
        return [link]
    if extension_of(link) not in _LABELS and not os.path.islink(os.path.realpath(link)):
        cause = "Mount it, exclude it or skip errors: there is a link to something missing"
        on_error(link, FileNotFoundError(errno.ENOENT, cause, link))
    return []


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
            elif os.path.exists(literal):
                (folders if os.path.isdir(literal) else files).append(literal)
            elif os.path.lexists(literal):
                files += _dead_link(literal, on_error)
            elif WILDCARD.search(part):
                subfolders, contents = _entries(parent, on_error, part)
                folders += subfolders
                files += contents
    return files + [file for _, contents in _walk(folders, on_error) for file in contents]


class Role(Enum):
    IMAGE = auto()
    DICOM = auto()
    ACCESSORY = auto()  # A DICOM localizer, overview, label or thumbnail.
    UNREADABLE = auto()  # An image, in a format that cannot be read.
    COMPANION = auto()  # A label or a sidecar.
    UNKNOWN = auto()  # It may hold pixels, for all that can be told.
    TEXT = auto()
    OTHER = auto()


def is_named_as_image(path: str) -> bool:
    return without_query(path).lower().endswith(_EXTENSIONS)


def image_extension(path: str) -> str:
    """Such as ``.HEIC`` or ``.nii.gz``, as the path spells it. Empty if it is no format's."""
    plain = without_query(path)
    return next((plain[-len(each) :] for each in _EXTENSIONS if plain.lower().endswith(each)), "")


def role_of(path: str, storage: Storage, has_reader: bool) -> Role:
    """Judge a file by its extension or, where that says nothing, by its first bytes.

    An image that needs an extra is an image: reading it says what to install.
    """
    if path.lower().endswith(_ALWAYS_IMAGES):
        return Role.IMAGE
    extension = extension_of(path)
    if extension in _LABELS:
        return Role.COMPANION
    if has_reader:
        return Role.IMAGE
    if extension in _SIDECARS or extension.endswith("~"):
        return Role.COMPANION
    if extension in _UNSUPPORTED:
        return Role.UNREADABLE
    named = _BY_EXTENSION.get(image_extension(path).lower())
    if named is not None and named.holds_image is None:
        return Role.IMAGE
    try:
        with storage.open_start(path) as file:
            role = _role_by_content(file)
    except Exception as error:
        if isinstance(error, OSError) and not (named or extension in _NO_PIXELS):
            raise
        role = Role.UNKNOWN
    if role is Role.UNKNOWN and extension in _NO_PIXELS:
        return Role.OTHER
    return Role.IMAGE if named and role in (Role.UNKNOWN, Role.TEXT) else role


def _role_by_content(file: BinaryIO) -> Role:
    start = file.read(_TEXT_BYTES)
    head = start[: file.seek(min(SIGNATURE_BYTES, len(start)))]
    if start.startswith((b"#?RADIANCE", b"#?RGBE")):  # Other .hdr files are headers.
        return Role.UNREADABLE
    if (row := identify(head)) is None:
        return Role.UNKNOWN if _NOT_TEXT.search(start) else Role.TEXT
    with suppress(Exception):  # If it is damaged or needs an extra, reading it will say so.
        if row.holds_image and not row.holds_image(file, head):
            return Role.COMPANION if row.name == ".npy" else Role.OTHER
    if row.name != "DICOM":
        return Role.IMAGE
    if _DEFLATED in head:  # All that follows the meta group, whose length comes first.
        deflated = start[144 + int.from_bytes(start[140:144], "little") :]
        start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, _TEXT_BYTES)
    kind = _IMAGE_TYPE.search(start)
    return Role.ACCESSORY if kind and kind[1] in _ACCESSORIES else Role.DICOM

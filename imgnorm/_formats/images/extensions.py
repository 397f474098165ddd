"""Which of the files in a folder are images, and which of the rest may hold pixels."""

import re
from contextlib import suppress
from enum import Enum, auto

from imgnorm._formats.images.decoders import FORMATS, SIGNATURE_BYTES, identify
from imgnorm._formats.images.names import extension_of, without_query
from imgnorm._formats.images.storage import Storage

_EXTENSIONS = tuple(each for row in FORMATS for each in row.extensions.split())
# These are listed unopened, so that a damaged one is reported when it is read.
_ALWAYS_IMAGES = tuple(
    each for row in FORMATS if row.holds_image is None for each in row.extensions.split()
)
_LABELS = {"cls", "csv", "geojson", "json", "jsonl", "md", "tsv", "txt", "xml", "yaml", "yml"}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECARS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
_UNSUPPORTED = {"avif", "dcm", "exr", "heic", "heif", "j2k", "jp2", "jxl", "pam", "pfm", "tga"}
_UNSUPPORTED |= {"arw", "cr2", "cr3", "dng", "nef", "orf", "pef", "raf", "rw2"}  # Camera raw.
_UNSUPPORTED -= {extension[1:] for extension in _EXTENSIONS}
_TEXT_WITH_PIXELS = {"asc", "eps", "fit", "fits", "fts", "svg", "xbm", "xpm"}
# Documents, annotations, programs, and what a system or a training run leaves behind.
_NO_PIXELS = {"doc", "docx", "pdf", "rtf", "xls", "xlsx", "dbf", "gpkg", "shp", "shx"}
_NO_PIXELS |= {"cache", "ckpt", "db", "exe", "ini", "lnk", "pyc", "safetensors"}
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_TEXT_BYTES = 4096  # Past the header of a format that starts as text.


class Role(Enum):
    IMAGE = auto()
    COMPANION = auto()  # A label or a sidecar.
    UNREAD_PIXELS = auto()  # For all that can be told.
    OTHER = auto()


def is_named_as_image(path: str) -> bool:
    return without_query(path).lower().endswith(_EXTENSIONS)


def role_of(path: str, storage: Storage, has_reader: bool) -> Role:
    """Judge a file by its extension or, where that says nothing, by its first bytes."""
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
        return Role.UNREAD_PIXELS
    with suppress(Exception), storage.open_start(path) as file:
        head = file.read(SIGNATURE_BYTES)
        if row := identify(head):
            is_image = row.holds_image is None or row.holds_image(file, head)
            return Role.IMAGE if is_image else Role.COMPANION
        if not is_named_as_image(path) and extension not in _NO_PIXELS:
            is_binary = _NOT_TEXT.search(head + file.read(_TEXT_BYTES))
            return Role.UNREAD_PIXELS if is_binary or extension in _TEXT_WITH_PIXELS else Role.OTHER
    # If it cannot be read, only the name is left to go by.
    return Role.IMAGE if is_named_as_image(path) else Role.OTHER

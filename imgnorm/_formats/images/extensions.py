"""Which of the files in a folder are images, and which of the rest may hold pixels."""

import re
from contextlib import suppress
from enum import Enum, auto

from imgnorm._formats.images.decoders import FORMATS, SIGNATURE_BYTES, Format, identify
from imgnorm._formats.images.names import extension_of, without_query
from imgnorm._formats.images.storage import Storage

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
_UNSUPPORTED |= {"arw", "cr2", "cr3", "dng", "nef", "orf", "pef", "raf", "rw2"}  # Camera raw.
_TEXT_WITH_PIXELS = {"asc", "eps", "fit", "fits", "fts", "svg", "xbm", "xpm"}
# Documents, annotations, programs, and what a system or a training run leaves behind.
_NO_PIXELS = {"doc", "docx", "pdf", "rtf", "xls", "xlsx", "dbf", "gpkg", "shp", "shx"}
_NO_PIXELS |= {"cache", "ckpt", "db", "exe", "ini", "lnk", "pyc", "safetensors"}
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_TEXT_BYTES = 4096  # Past the header of a format that starts as text.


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

"""Which of the files in a folder are images."""

import os
from contextlib import suppress
from io import FileIO

from imgnorm._formats.images.decoders import FORMATS, SIGNATURE_BYTES, identify

_EXTENSIONS = tuple(each for row in FORMATS for each in row.extensions.split())
# These are listed unopened, so that a damaged one is reported when it is read.
_ALWAYS_IMAGES = tuple(
    each for row in FORMATS if row.holds_image is None for each in row.extensions.split()
)
_LABELS = {"csv", "json", "md", "txt", "xml", "yaml", "yml"}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECARS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
_UNSUPPORTED = {"avif", "dcm", "exr", "heic", "heif", "j2k", "jp2", "jxl", "pam", "pfm", "tga"}
_UNSUPPORTED |= {"arw", "cr2", "cr3", "dng", "nef", "orf", "pef", "raf", "rw2"}  # Camera raw.
_UNSUPPORTED -= {extension[1:] for extension in _EXTENSIONS}
_NEVER_OPENED = _LABELS | _SIDECARS | _UNSUPPORTED


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()  # noqa: PTH122 (a Path per file is slow)


def is_unsupported_image(path: str) -> bool:
    return extension_of(path) in _UNSUPPORTED


def is_image(path: str) -> bool:
    """Judge a file by its extension or, where that says nothing, by its first bytes."""
    if path.lower().endswith(_ALWAYS_IMAGES):
        return True
    extension = extension_of(path)
    if extension in _NEVER_OPENED or extension.endswith("~"):
        return False
    # If it cannot be read, only the name is left to go by.
    with suppress(Exception), FileIO(path) as file:
        head = file.read(SIGNATURE_BYTES)
        if row := identify(head):
            return row.holds_image is None or row.holds_image(file, head)
    return path.lower().endswith(_EXTENSIONS)

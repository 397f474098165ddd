"""Which of the files in a folder are images."""

import os
from io import FileIO

from imgnorm._formats.images.decoders import SIGNATURE_BYTES, identify
from imgnorm._formats.images.decoders.npy import read_npy_header

# These are listed unopened, so that a damaged one is reported when it is read.
_IMAGES = {"bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "png", "tif", "tiff", "webp"}
_IMAGES |= {"pbm", "pgm", "pnm", "ppm"}
_LABELS = {"csv", "json", "md", "txt", "xml", "yaml", "yml"}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECARS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
_UNSUPPORTED = {"avif", "dcm", "exr", "heic", "heif", "j2k", "jp2", "jxl", "pam", "pfm", "tga"}
_UNSUPPORTED |= {"arw", "cr2", "cr3", "dng", "nef", "orf", "pef", "raf", "rw2"}  # Camera raw.
_NEVER_OPENED = _LABELS | _SIDECARS | _UNSUPPORTED


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()  # noqa: PTH122 (a Path per file is slow)


def is_unsupported_image(path: str) -> bool:
    return extension_of(path) in _UNSUPPORTED


def is_image(path: str) -> bool:
    """Judge a file by its extension or, where that says nothing, by its first bytes."""
    extension = extension_of(path)
    if extension in _IMAGES:
        return True
    if extension in _NEVER_OPENED or extension.endswith("~"):
        return False
    try:
        with FileIO(path) as file:
            name = identify(file.read(SIGNATURE_BYTES))
            if name == "npy":
                file.seek(0)
                shape, _, _ = read_npy_header(file)
                return len(shape) > 1  # A vector holds labels.
    except Exception:  # Unreadable, so only the name is left to go by.
        name = None
    return name is not None or extension == "npy"

"""Telling what each file in a folder is: an image, a label, a sidecar or something else."""

import re
import zlib
from contextlib import suppress
from enum import Enum, auto
from typing import BinaryIO

from imgnorm._io import names
from imgnorm._io.decoders import FORMATS, SIGNATURE_BYTES, identify
from imgnorm._io.storage import Storage


class Role(Enum):
    """What a file is. ``image_roles`` decides which of a folder's files are read."""

    IMAGE = auto()  # An image in any format but DICOM.
    UNSUPPORTED = auto()  # An image in a known format that has no decoder.
    UNKNOWN = auto()  # Binary data that may hold pixels, such as a video or an HDF5 file.
    ARRAYS = auto()  # Saved arrays, which are usually annotations or weights, but may be images.
    COMPANION = auto()  # A label or a sidecar, which is not even listed as left out.
    TEXT = auto()
    NO_PIXELS = auto()

    DICOM_SLICE = auto()  # CT, MR, PET or SPECT.
    DICOM_PICTURE = auto()  # Any other acquired image, such as an X-ray or a photograph.
    DICOM_CAPTURE = auto()  # A secondary capture, which may be a screenshot or a converted image.
    DICOM_ACCESSORY = auto()  # A localizer, a slide's label or overview, or a declared screenshot.
    DICOM_DOSE = auto()
    DICOM_SEGMENTATION = auto()


_FORMAT_BY_EXTENSION = {
    extension: image_format
    for image_format in FORMATS
    for extension in image_format.extensions.split()
}
_IMAGE_EXTENSIONS = tuple(_FORMAT_BY_EXTENSION)
# Files with these extensions are listed without being opened. A damaged one fails when it is read.
_ALWAYS_IMAGE_EXTENSIONS = tuple(
    extension
    for extension, image_format in _FORMAT_BY_EXTENSION.items()
    if image_format.holds_image is None and image_format.needs is None
)

# fmt: off
_LABEL_EXTENSIONS = {
    "cls", "csv", "geojson", "json", "jsonl", "md", "tsv", "txt", "xml", "yaml", "yml",
}
# Overviews, masks, previews, backups and downloads start like an image, but would repeat one.
_SIDECAR_EXTENSIONS = {"aux", "bak", "crdownload", "msk", "orig", "ovr", "part", "thm", "tmp"}
_CAMERA_RAW_EXTENSIONS = {
    "3fr", "arw", "cr2", "cr3", "crw", "dng", "iiq", "nef", "nrw", "orf", "pef", "raf", "rw2",
    "rwl", "sr2", "srw", "x3f",
}
_UNSUPPORTED_EXTENSIONS = _CAMERA_RAW_EXTENSIONS | {
    "czi", "dds", "exr", "fits", "fts", "jxr", "lif", "mha", "mhd", "nd2", "nrrd", "pam", "pcx",
    "pfm", "psd", "qoi", "sgi", "tga", "xbm", "xcf", "xpm",
}
_ARRAY_EXTENSIONS = {"bin", "mat", "pickle", "pkl", "pt"}
_NO_PIXELS_EXTENSIONS = {
    # Documents, fonts and sound
    "doc", "docx", "mp3", "odt", "pdf", "pptx", "rtf", "ttf", "wav", "xls", "xlsx",
    # Annotations and point clouds
    "dbf", "flo", "gpkg", "las", "laz", "pcd", "ply", "roi", "shp", "shx",
    # What an operating system or a training run leaves behind
    "cache", "ckpt", "db", "exe", "ico", "ini", "joblib", "lnk", "onnx", "pth", "pyc",
    "safetensors", "sqlite",
}
# fmt: on

# This many bytes reach past the header of a format that starts as text, such as FITS.
_START_BYTES = 4096
# The control characters that text does not have.
_BINARY_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
# A Radiance image is named ".hdr", as the headers of several other formats are.
_RADIANCE_SIGNATURES = (b"#?RADIANCE", b"#?RGBE")

# The three DICOM fields that say what an image is for are among a file's first, and name no person.
# They are searched for in its bytes, which takes a fraction of the time that parsing would. A field
# is its tag in either byte order, four bytes of type and length, and its value.
_DICOM_IMAGE_PURPOSE = re.compile(rb"(?:ORIGINAL|DERIVED) ?\\[A-Z ]*\\([A-Z_ ]*[A-Z])")
_DICOM_MODALITY = re.compile(rb"(?:\x08\0\x60\0|\0\x08\0\x60).{4}([A-Z]+)", re.DOTALL)
_DICOM_STORAGE_CLASS = re.compile(
    rb"(?:\x08\0\x16\0|\0\x08\0\x16).{4}1\.2\.840\.10008\.5\.1\.4\.1\.1\.([\d.]+)", re.DOTALL
)
_DICOM_DEFLATED_SYNTAX = b"1.2.840.10008.1.2.1.99"

_ACCESSORY_PURPOSES = ("LOCALIZER", "OVERVIEW", "LABEL", "THUMBNAIL", "SCREEN SAVE", "DOSE_INFO")
# The first number in which a storage class differs from others. See DICOM PS3.4, annex B.5.
_SLICE_CLASSES = ("2", "4", "20", "128", "130")  # CT, MR, SPECT, PET and enhanced PET.
_SECONDARY_CAPTURE_CLASS = "7"
_SEGMENTATION_CLASS = "66"
_DOSE_CLASS = "481.2"
# X-rays, ultrasound, photographs and microscopy are often stored as secondary captures.
_PICTURE_MODALITIES = {
    "CR", "DX", "IO", "MG", "PX", "RF", "RG", "XA", "US", "DMS", "ES", "OP", "XC", "GM", "SM",
}  # fmt: skip


def is_named_as_image(path: str) -> bool:
    """Return whether a name has the extension of a format that can be read."""
    return names.without_query(path).lower().endswith(_IMAGE_EXTENSIONS)


def is_named_as_label(path: str) -> bool:
    """Return whether a name has the extension of a text file that describes images."""
    return names.extension_of(path) in _LABEL_EXTENSIONS


def is_camera_raw(path: str) -> bool:
    """Return whether a name has the extension of a camera's raw format."""
    return names.extension_of(path) in _CAMERA_RAW_EXTENSIONS


def image_extension(path: str) -> str:
    """Return an image's extension as its name spells it, such as ``.HEIC`` or ``.nii.gz``.

    The result is empty if the extension is not that of a format that can be read.
    """
    name = names.without_query(path)
    lower_case = name.lower()
    for extension in _IMAGE_EXTENSIONS:
        if lower_case.endswith(extension):
            return name[-len(extension) :]
    return ""


def role_of(path: str, storage: Storage, has_reader: bool) -> Role:
    """Tell what a file is by its extension or, if that does not settle it, by its first bytes.

    An image that needs an extra counts as an image, because reading it says what to install.
    """
    if path.lower().endswith(_ALWAYS_IMAGE_EXTENSIONS):
        return Role.IMAGE
    extension = names.extension_of(path)
    if extension in _LABEL_EXTENSIONS:
        return Role.COMPANION
    if has_reader:
        return Role.IMAGE
    if extension in _SIDECAR_EXTENSIONS or extension.endswith("~"):
        return Role.COMPANION
    if extension in _UNSUPPORTED_EXTENSIONS:
        return Role.UNSUPPORTED
    named_format = _FORMAT_BY_EXTENSION.get(image_extension(path).lower())
    if named_format is not None and named_format.holds_image is None:
        return Role.IMAGE

    # The extension decides only if the content does not.
    role_by_name = Role.UNKNOWN
    if named_format is not None:
        role_by_name = Role.IMAGE  # Reading it will report that it is not what its name says.
    elif extension in _ARRAY_EXTENSIONS:
        role_by_name = Role.ARRAYS
    elif extension in _NO_PIXELS_EXTENSIONS:
        role_by_name = Role.NO_PIXELS

    try:
        with storage.open_start(path) as file:
            role = _role_by_content(file)
    except OSError:
        if role_by_name is Role.UNKNOWN:
            raise
        return role_by_name
    except Exception:  # Its content is too damaged to identify.
        return role_by_name

    if role is Role.UNKNOWN or (role is Role.TEXT and role_by_name is Role.IMAGE):
        return role_by_name
    return role


def _role_by_content(file: BinaryIO) -> Role:
    """Tell what an open file is from its first bytes."""
    start = file.read(_START_BYTES)
    if start.startswith(_RADIANCE_SIGNATURES):
        return Role.UNSUPPORTED
    head = start[:SIGNATURE_BYTES]
    image_format = identify(head)
    if image_format is None:
        return Role.UNKNOWN if _BINARY_BYTE.search(start) else Role.TEXT

    # A DICOM file may be a report, and a .npy file a list of labels.
    if image_format.holds_image is not None:
        file.seek(len(head))
        with suppress(Exception):  # If it is damaged or needs an extra, reading it will say so.
            if not image_format.holds_image(file, head):
                return Role.COMPANION if image_format.name == ".npy" else Role.NO_PIXELS

    if image_format.name != "DICOM":
        return Role.IMAGE
    if _DICOM_DEFLATED_SYNTAX in head:
        start = _inflate_dicom(start)
    return _role_of_dicom(start)


def _inflate_dicom(start: bytes) -> bytes:
    """Return the first fields of a deflated DICOM file, given its first bytes.

    All that follows the group of meta information is compressed. That group's length is at bytes
    140 to 144, after the preamble, the "DICM" mark and the length field's own header.
    """
    meta_length = int.from_bytes(start[140:144], "little")
    compressed = start[144 + meta_length :]
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(compressed, _START_BYTES)


def _role_of_dicom(start: bytes) -> Role:
    """Tell what a DICOM image is for, from its storage class, its modality and its image type."""
    storage_class = _find_value(_DICOM_STORAGE_CLASS, start)
    family = storage_class.partition(".")[0]
    modality = _find_value(_DICOM_MODALITY, start)

    if family == _SEGMENTATION_CLASS or modality == "SEG":
        return Role.DICOM_SEGMENTATION
    if storage_class == _DOSE_CLASS or modality == "RTDOSE":
        return Role.DICOM_DOSE
    if _find_value(_DICOM_IMAGE_PURPOSE, start).startswith(_ACCESSORY_PURPOSES):
        return Role.DICOM_ACCESSORY
    if family == _SECONDARY_CAPTURE_CLASS and modality not in _PICTURE_MODALITIES:
        return Role.DICOM_CAPTURE
    if family in _SLICE_CLASSES:
        return Role.DICOM_SLICE
    return Role.DICOM_PICTURE


def _find_value(field: re.Pattern[bytes], start: bytes) -> str:
    """Return the text of a DICOM field in a file's first bytes, or "" if it is not there."""
    match = field.search(start)
    if match is None:
        return ""
    return match[1].decode()


def image_roles(present: set[Role]) -> set[Role]:
    """Return the roles of the files to read, given those of all the files in a source.

    What a scanner exports beside a series is left out. Where it stands alone, it is what the user
    meant, and is read.
    """
    scans = {Role.DICOM_SLICE, Role.DICOM_PICTURE}
    # Beside slices, a secondary capture is a screenshot, such as a report of the dose.
    if Role.DICOM_SLICE not in present:
        scans.add(Role.DICOM_CAPTURE)

    preferences = (scans, {Role.DICOM_ACCESSORY}, {Role.DICOM_DOSE}, {Role.DICOM_SEGMENTATION})
    for dicom_roles in preferences:
        if dicom_roles & present:
            return {Role.IMAGE} | dicom_roles
    return {Role.IMAGE}

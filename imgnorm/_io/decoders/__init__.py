"""The table of image formats, and the choice of a decoder from a file's first bytes."""

import importlib
import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from imgnorm._io.decoders import (
    dicom,
    heif,
    jpeg,
    jpeg2000,
    jpegxl,
    nifti,
    npy,
    pictures,
    png,
    pnm,
    tiff,
    webp,
)
from imgnorm._io.errors import BadFile, Damaged, Refusal
from imgnorm._io.raster import HEAD_BYTES, Admit, Raster, ReadSidecar, WindowedImage

# This much of a file holds every format's signature. NIfTI's lies deepest, at byte 344.
SIGNATURE_BYTES = 512


class Format(NamedTuple):
    """How to recognise and decode one image format.

    ``decode`` and ``holds_image`` take a seekable file, and the bytes already read from it.
    """

    name: str
    # In lower case, and separated by spaces.
    extensions: str
    # A regular expression for the first bytes, or a function that tests them.
    signature: bytes | Callable[[bytes], bool]
    decode: Callable[..., Raster | WindowedImage]
    # Only for a format of which some files are not images.
    holds_image: Callable[[BinaryIO, bytes], bool] | None = None
    # An optional module that the decoder imports, and the extra that installs it.
    needs: tuple[str, str] | None = None

    def missing_extra(self) -> str | None:
        """Say what to install if the format cannot be read yet, or else return None."""
        if self.needs is None:
            return None
        module, extra = self.needs
        try:
            importlib.import_module(module)
        except ImportError:
            return (
                f"{self.name} needs {module}, from the {extra} extra. In a clone of imgnorm, "
                f'run: pip install ".[{extra}]"'
            )
        return None


FORMATS = (
    Format("JPEG", ".jpg .jpeg .jpe .jfif", jpeg.SIGNATURE, jpeg.decode),
    Format("PNG", ".png", png.SIGNATURE, png.decode),
    # DICOM comes before TIFF, because its preamble may be a TIFF header.
    Format(
        "DICOM",
        ".dcm .dicom",
        dicom.SIGNATURE,
        dicom.decode,
        holds_image=dicom.holds_image,
        needs=("pydicom", "medical"),
    ),
    Format("TIFF", ".tif .tiff", tiff.SIGNATURE, tiff.open_tiff),
    Format("BMP", ".bmp", pictures.BMP_SIGNATURE, pictures.decode_bmp),
    Format("WebP", ".webp", webp.SIGNATURE, webp.decode),
    Format("GIF", ".gif", pictures.GIF_SIGNATURE, pictures.decode_gif),
    Format("PNM", ".pbm .pgm .pnm .ppm", pnm.SIGNATURE, pnm.decode),
    # AVIF comes before HEIC, whose signature also fits some AVIF files.
    Format("AVIF", ".avif", heif.AVIF_SIGNATURE, heif.decode_avif),
    Format(
        "HEIC",
        ".heic .heif .hif",
        heif.HEIC_SIGNATURE,
        heif.decode_heic,
        needs=("pi_heif", "heif"),
    ),
    Format("JPEG 2000", ".jp2 .j2k .j2c .jpc .jpf .jpx", jpeg2000.SIGNATURE, jpeg2000.decode),
    Format("JPEG XL", ".jxl", jpegxl.SIGNATURE, jpegxl.decode),
    Format("NIfTI", ".nii .nii.gz", nifti.is_nifti, nifti.decode, needs=("nibabel", "medical")),
    Format(".npy", ".npy", npy.SIGNATURE, npy.open_array, holds_image=npy.holds_image),
)
FORMAT_NAMES = ", ".join(row.name for row in FORMATS[:-1]) + f" or {FORMATS[-1].name}"


def _signature_test(row: Format) -> Callable[[bytes], object]:
    """Return a function that tells whether a file's first bytes are those of this format."""
    if callable(row.signature):
        return row.signature
    return re.compile(row.signature, re.DOTALL).match


_SIGNATURE_TESTS = [(_signature_test(row), row) for row in FORMATS]


def identify(head: bytes) -> Format | None:
    """Return the format whose files start with ``head``, if there is one."""
    for matches, row in _SIGNATURE_TESTS:
        if matches(head):
            return row
    return None


def open_image(
    file: BinaryIO, admit: Admit, pages: str | None, read_sidecar: ReadSidecar, layout: str | None
) -> Raster | WindowedImage:
    """Decode ``file``, or only its header if its pixels can be read a part at a time."""
    head = file.read(HEAD_BYTES)
    if not head:
        raise Damaged("the file is empty")

    row = identify(head)
    if row is None:
        raise BadFile(f"it is not a {FORMAT_NAMES} image; it starts with {head[:12]!r}.")
    if row.needs is not None:
        advice = row.missing_extra()
        if advice is not None:
            raise Refusal(advice)

    if row.decode is tiff.open_tiff:
        # Only a TIFF has pages to arrange, and sidecar files to read.
        return tiff.open_tiff(file, pages, read_sidecar)
    if row.decode is npy.open_array:
        # Only a bare array leaves the order of its axes to the layout.
        return npy.open_array(file, admit, layout)
    return row.decode(file, head, admit)

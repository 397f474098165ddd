"""The table of image formats. A file's first bytes choose its decoder."""

import importlib
import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from imgnorm._io.decoders import dicom, jpeg, nifti, npy, pictures, tiff
from imgnorm._io.errors import BadFile, Damaged, Refusal
from imgnorm._io.raster import HEAD_BYTES, Admit, Raster, ReadSidecar, WindowedImage

SIGNATURE_BYTES = 512


class Format(NamedTuple):
    """``decode`` and ``holds_image`` take a seekable file, and the bytes already read from it."""

    name: str
    extensions: str  # In lower case, separated by spaces.
    signature: bytes | Callable[[bytes], bool]  # A regular expression for the first bytes.
    decode: Callable[..., Raster | WindowedImage]
    holds_image: Callable[[BinaryIO, bytes], bool] | None = None  # If not all of its files do.
    needs: tuple[str, str] | None = None  # A module, and the extra that installs it.

    def missing_extra(self) -> str | None:
        """Say what to install, if the format cannot be read without it."""
        if self.needs is not None:
            module, extra = self.needs
            try:
                importlib.import_module(module)
            except ImportError:
                return (
                    f"{self.name} needs {module}, from the {extra} extra. In a clone of imgnorm, "
                    f'run: pip install ".[{extra}]"'
                )
        return None


_PYDICOM, _NIBABEL, _PI_HEIF = ("pydicom", "medical"), ("nibabel", "medical"), ("pi_heif", "heif")
FORMATS = (
    Format("JPEG", ".jpg .jpeg .jpe .jfif", rb"\xff\xd8\xff", jpeg.decode_jpeg),
    Format("PNG", ".png", rb"\x89PNG\r\n\x1a\n", pictures.decode_png),
    # Before TIFF, which its preamble may imitate.
    Format("DICOM", ".dcm .dicom", dicom.MARK, dicom.decode, dicom.holds_image, _PYDICOM),
    Format("TIFF", ".tif .tiff", rb"II[*+]\0|MM\0[*+]", tiff.open_tiff),
    Format("BMP", ".bmp", rb"BM.{13}\0\0\0", pictures.decode_bmp),
    Format("WebP", ".webp", rb"RIFF.{4}WEBP", pictures.decode_webp),
    Format("GIF", ".gif", rb"GIF8[79]a", pictures.decode_gif),
    Format("PNM", ".pbm .pgm .pnm .ppm", rb"P[1-6]\s+(#|\d+\s+[#\d])", pictures.decode_pnm),
    Format("AVIF", ".avif", pictures.AVIF, pictures.decode_avif),
    Format("HEIC", ".heic .heif .hif", pictures.HEIC, pictures.decode_heic, needs=_PI_HEIF),
    Format("JPEG 2000", ".jp2 .j2k .j2c .jpc .jpf .jpx", jpeg.JPEG_2000, jpeg.decode_jpeg2000),
    Format("JPEG XL", ".jxl", jpeg.JPEG_XL, jpeg.decode_jpegxl),
    Format("NIfTI", ".nii .nii.gz", nifti.is_nifti, nifti.decode, needs=_NIBABEL),
    Format(".npy", ".npy", rb"\x93NUMPY", npy.NpyImage, npy.holds_image),
)
FORMAT_NAMES = f"{', '.join(row.name for row in FORMATS[:-1])} or {FORMATS[-1].name}"
_SIGNATURES: list[tuple[Callable[[bytes], object], Format]] = [
    (row.signature if callable(row.signature) else re.compile(row.signature, re.DOTALL).match, row)
    for row in FORMATS
]


def identify(head: bytes) -> Format | None:
    """Return the format whose files start with ``head``, if there is one."""
    for matches, row in _SIGNATURES:
        if matches(head):
            return row
    return None


def open_image(
    file: BinaryIO, admit: Admit, pages: str | None, read_sidecar: ReadSidecar
) -> Raster | WindowedImage:
    """Decode ``file``, or only its header if its pixels can be read a part at a time."""
    head = file.read(HEAD_BYTES)
    if not head:
        raise Damaged("the file is empty")
    if (row := identify(head)) is None:
        raise BadFile(f"it is not a {FORMAT_NAMES} image; it starts with {head[:12]!r}.")
    if advice := row.needs and row.missing_extra():
        raise Refusal(advice)
    if row.decode is tiff.open_tiff:  # It alone needs more than the file.
        return tiff.open_tiff(file, pages, read_sidecar)
    return row.decode(file, head, admit)

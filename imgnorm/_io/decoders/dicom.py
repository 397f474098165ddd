"""Decoding DICOM, through pydicom.

Only the fields that describe the pixels are read. No message quotes a field's value, or an error
of the parser: in a damaged file, either may run on into the fields about a person.
"""

from __future__ import annotations

import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from imgnorm._core.messages import Cure, Message
from imgnorm._io.decoders.dicom_codecs import decode_pixels
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Declared, Raster, rescaled

if TYPE_CHECKING:
    from pydicom import Dataset

SIGNATURE = (
    rb".{128}DICM"
    # Old files have no preamble, and start with one of the first tags of group 8.
    rb"|\x08\0[\0\x01\x05\x08]\0.{2}[^\x80-\xff]\0"  # Little-endian
    rb"|\0\x08\0[\0\x01\x05\x08]..\0"  # Big-endian
)

_PIXEL_KEYWORDS = {
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
    0x7FE00010: "PixelData",
}
# The tags of the padding's value and of its range's limit, by the field that holds the pixels.
_PADDING_TAGS = {
    "PixelData": (0x00280120, 0x00280121),
    "FloatPixelData": (0x00280122, 0x00280124),
    "DoubleFloatPixelData": (0x00280123, 0x00280125),
}
# The fields that we read which hold a few numbers or words.
_SHORT_TAGS = {
    0x00080005,  # The character set
    *range(0x00280002, 0x00280012),  # The colour space, and the numbers of frames, rows and columns
    *range(0x00280100, 0x00280104),  # The bits and the sign of a sample
    *range(0x00280120, 0x00280126),  # The padding
    0x00281052,  # The intercept
    0x00281053,  # The slope
    *range(0x00281101, 0x00281105),  # The layout of a palette
    0x3004000E,  # The scale of a dose
}
_TAGS_TO_READ = [
    *_SHORT_TAGS,
    *range(0x00281201, 0x00281225),  # The colours of a palette
    0x00283000,  # The modality look-up table
    0x52009229,  # An enhanced image's functional groups for all frames
    0x52009230,  # Its groups for each frame
    0x7FE00001,  # The offsets of the frames
    0x7FE00002,  # Their lengths
]
# These are stored in binary. The other numbers that we read are stored as text.
_BINARY_NUMBERS = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")

# pydicom quotes an invalid character set, transfer syntax or pixel field in a warning. If the
# field's length is damaged, the quotation runs on into fields about people. So a length above the
# standard's limit for such fields is refused before pydicom reads the value.
_MAX_SHORT_FIELD_BYTES = 64
_OVERLONG_TRANSFER_SYNTAX = re.compile(
    rb"\x02\0\x10\0(?!UI[\0-\x40]\0|[\0-\x40]\0\0\0).{4,8}\.2\.840", re.DOTALL
)
_TRANSFER_SYNTAX_SEARCH_BYTES = 512  # Only a few short fields come before it.

_UNDEFINED_LENGTH = 0xFFFFFFFF
# A field of undefined length ends in one of these.
_LITTLE_ENDIAN_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
_BIG_ENDIAN_DELIMITER = b"\xff\xfe\xe0\xdd\0\0\0\0"

# Two transfer syntaxes. The second is padded, so that it can replace the first in place.
_DEFLATED_SYNTAX = b"1.2.840.10008.1.2.1.99"
_PLAIN_SYNTAX = b"1.2.840.10008.1.2.1\0\0\0"
# A deflated file is unpacked in steps, between which its size is checked.
_PACKED_STEP_BYTES = 1 << 16
_UNPACKED_STEP_BYTES = 1 << 20
# Listing a folder must stay quick. A file that unpacks to more than this is taken for an image.
_MAX_BYTES_TO_LIST = 8 << 20


class _PixelField(NamedTuple):
    """The start of the field that holds the pixels."""

    keyword: str
    vr: str | None  # Its "value representation", or type, if the file states it.
    length: int


def holds_image(file: BinaryIO, head: bytes) -> bool:
    """Tell whether a DICOM file has pixels, which a report or a plan does not."""

    def admit(nbytes: int) -> None:
        if nbytes > _MAX_BYTES_TO_LIST:
            raise Refusal

    try:
        _, pixel_field = _read_header(_inflated(file, head, admit))
    except Refusal:
        return True  # The file is damaged or large. It is listed, so that reading it says which.
    return pixel_field is not None


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    """Decode a DICOM file to RGB, or to grey in float32. Several frames make a volume."""
    file = _inflated(file, head, admit)
    dataset, pixel_field = _read_header(file)
    if pixel_field is None:
        raise Refusal("it is a DICOM file without pixels, such as a report or a plan.")

    n_frames = int(_read_number(dataset, "NumberOfFrames", default=1)) or 1
    height = int(_read_number(dataset, "Rows"))
    width = int(_read_number(dataset, "Columns"))
    n_samples = int(_read_number(dataset, "SamplesPerPixel"))
    bits = int(_read_number(dataset, "BitsAllocated"))
    n_values = n_frames * height * width * n_samples

    has_palette = dataset.get("PhotometricInterpretation") == "PALETTE COLOR"
    if n_samples > 1:
        admit(n_values * (bits // 8))
    elif has_palette:
        admit(n_values * 3)  # Each index becomes three bytes of RGB.
    else:
        admit(n_values * 4)  # Grey becomes float32.

    n_uncompressed = 2 * math.ceil(n_values * bits / 16)  # Every field has an even length.
    data = _read_pixel_data(file, pixel_field, n_uncompressed)
    stored = decode_pixels(dataset, data, pixel_field.keyword, pixel_field.vr)
    frames = stored.reshape(n_frames, height, width, n_samples)
    size = (n_frames, height, width) if n_frames > 1 else (height, width)

    if has_palette:
        frames = _apply_palette(frames[..., 0], dataset)
    if has_palette or n_samples > 1:
        colour = np.moveaxis(frames, -1, 0).reshape(-1, *size)
        colour = colour.astype(colour.dtype.newbyteorder("="), copy=False)
        return Raster(colour).of_depth(2**dataset.BitsStored - 1)

    valid = _mask_without_padding(frames.reshape(1, *size), dataset, pixel_field)
    values = _to_modality_units(frames[..., 0], dataset).reshape(1, *size)
    return Raster(values, declared=Declared(is_physical=True, valid=valid))


def _inflated(file: BinaryIO, head: bytes, admit: Admit) -> BinaryIO:
    """Return the file, or an unpacked copy if it is deflated.

    pydicom can unpack such a file itself, but it sets no limit on the size.
    """
    file_meta = _read_file_meta(file, head)
    if _DEFLATED_SYNTAX not in file_meta:
        return file

    unpacked = io.BytesIO()
    unpacked.write(file_meta.replace(_DEFLATED_SYNTAX, _PLAIN_SYNTAX))
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)  # A negative size means that it has no header.
    while not inflater.eof:
        try:
            admit(unpacked.tell())
        except Refusal:
            cause = "it unpacks to more than the limit. If you trust the file, "
            raise Refusal(Message(cause, Cure("max_bytes"), " with a higher one.")) from None

        packed = inflater.unconsumed_tail or file.read(_PACKED_STEP_BYTES)
        with _hiding_parser_errors():
            step = inflater.decompress(packed, _UNPACKED_STEP_BYTES)
            if not step and not packed:
                raise EOFError
        unpacked.write(step)
    return unpacked


def _read_file_meta(file: BinaryIO, head: bytes) -> bytes:
    """Return the preamble and the fields of group 2, which say how the rest is encoded.

    The file is left at the end of them.
    """
    from pydicom.filereader import read_dataset, read_preamble

    if _OVERLONG_TRANSFER_SYNTAX.search(head, 0, _TRANSFER_SYNTAX_SEARCH_BYTES):
        raise Damaged("the DICOM header cannot be parsed")
    file.seek(0)
    with _hiding_parser_errors():
        read_preamble(file, force=True)
        read_dataset(
            file,
            is_implicit_VR=False,
            is_little_endian=True,
            stop_when=lambda tag, vr, length: tag.group != 2,
        )
    length = file.tell()
    file.seek(0)
    return file.read(length)


@contextmanager
def _hiding_parser_errors() -> Iterator[None]:
    """Replace an error with a plain one, because pydicom's message may quote a person's data."""
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception:
        raise Damaged("the DICOM header cannot be parsed") from None


def _read_header(file: BinaryIO) -> tuple[Dataset, _PixelField | None]:
    """Read the fields that describe the pixels, and leave the file at the field that holds them.

    A file without that field is either no image, or truncated. pydicom stops silently at the end
    of both, so this checks that the last field ends where the file does.
    """
    from pydicom.filereader import read_partial

    file_size = file.seek(0, io.SEEK_END)
    file.seek(max(file_size - len(_LITTLE_ENDIAN_DELIMITER), 0))
    ends_in_delimiter = file.read() in (_LITTLE_ENDIAN_DELIMITER, _BIG_ENDIAN_DELIMITER)

    pixel_field = None
    end_of_last_field = 0

    def is_at_pixels(tag: int, vr: str | None, length: int) -> bool:
        """Note each field that pydicom comes to, and tell it whether to stop there."""
        nonlocal pixel_field, end_of_last_field
        if tag in _SHORT_TAGS and length > _MAX_SHORT_FIELD_BYTES:
            raise ValueError("The field runs on into others.")
        if length == _UNDEFINED_LENGTH and ends_in_delimiter:
            end_of_last_field = file_size
        else:
            end_of_last_field = file.tell() + length
        if tag in _PIXEL_KEYWORDS:
            pixel_field = _PixelField(_PIXEL_KEYWORDS[tag], vr, length)
        return pixel_field is not None

    file.seek(0)
    with _hiding_parser_errors():
        dataset = read_partial(file, is_at_pixels, force=True, specific_tags=_TAGS_TO_READ)
    if pixel_field is None and end_of_last_field != file_size:
        raise Damaged("the DICOM file ends in its header")
    return dataset, pixel_field


def _read_pixel_data(file: BinaryIO, field: _PixelField, n_uncompressed: int) -> bytes:
    """Return the content of the pixel field, at whose start the file is. Refuse a cut one."""
    # The tag and the length take 8 bytes, and the type takes 4 more if it is stated.
    file.seek(12 if field.vr else 8, io.SEEK_CUR)
    data = file.read()

    is_compressed = field.length == _UNDEFINED_LENGTH
    if is_compressed:
        if data.rfind(_LITTLE_ENDIAN_DELIMITER) < 0:
            raise Damaged("the DICOM file ends before its last frame")
        return data
    if len(data) < field.length:
        raise Damaged(f"it holds {len(data):,} of {field.length:,} bytes of pixels")
    # Some writers add bytes after the last pixel, of which pydicom would warn.
    return data[: min(field.length, n_uncompressed)]


def _read_number(dataset: Dataset, keyword: str, default: float | None = None) -> float:
    """Return the number in a field, or any ``default`` if the field is absent or empty.

    Text is parsed here, because pydicom would quote an invalid value in a warning.
    """
    raw: Any = None
    if keyword in dataset:
        raw = dataset.get_item(keyword).value
    if isinstance(raw, bytes):
        raw = raw.strip(b" \0")  # Writers pad text with either.

    with suppress(Exception):
        if keyword in _BINARY_NUMBERS:
            return float(dataset[keyword].value)
        if default is not None and raw in (None, b"", ""):
            return default
        return float(raw)
    raise Damaged(f"the DICOM field {keyword} holds no number")


def _mask_without_padding(
    stored: np.ndarray, dataset: Dataset, pixel_field: _PixelField
) -> np.ndarray | None:
    """Return a mask that is False on the declared padding, or None if no pixel is padding.

    The padding is one stored value, or the range between two.
    """
    raw_limits = b""
    for tag in _PADDING_TAGS[pixel_field.keyword]:
        if tag in dataset:
            raw_limits += dataset.get_item(tag).value or b""
    if not raw_limits:
        return None

    # Writers often give these fields the wrong sign, so their bytes are read with the pixels'.
    _, is_little_endian = dataset.original_encoding
    byte_order = "<" if is_little_endian else ">"
    itemsize = stored.itemsize if stored.dtype.kind == "f" else 2
    limits = np.frombuffer(raw_limits, f"{byte_order}{stored.dtype.kind}{itemsize}")

    is_padding = (stored >= limits.min()) & (stored <= limits.max())
    if not is_padding.any():
        return None
    return ~is_padding


def _to_modality_units(frames: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Convert stored grey frames to float32 in the scanner's units, such as Hounsfield's."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(frames.astype(np.int64), dataset).astype(np.float32)

    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        # The lowest value is white. As in ITK, the range is mirrored before the slope applies.
        is_unsigned = frames.dtype.kind == "u"
        lowest_plus_highest = 2**dataset.BitsStored - 1 if is_unsigned else -1
        frames = lowest_plus_highest - frames

    # Some writers put 0 where there is no scale or slope.
    dose_scale = _read_number(dataset, "DoseGridScaling", default=1) or 1
    slopes = []
    intercepts = []
    for rescaling in _find_rescalings(dataset):
        slope = _read_number(rescaling, "RescaleSlope", default=1) or 1
        slopes.append(slope * dose_scale)
        intercepts.append(_read_number(rescaling, "RescaleIntercept", default=0))
    return rescaled(frames, slopes, intercepts)


def _find_rescalings(dataset: Dataset) -> list[Dataset]:
    """Return the datasets that hold the slope and intercept: one for each frame, or one for all.

    An enhanced image has them in its functional groups, and any other at its top level.
    """
    for keyword in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        groups = dataset.get(keyword, [])
        sequences = [group.get("PixelValueTransformationSequence") for group in groups]
        if sequences and all(sequences):
            return [sequence[0] for sequence in sequences]
    return [dataset]


def _apply_palette(indices: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return the 8-bit RGB colour of each index, along a new last axis."""
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(indices, dataset)[..., :3]
    # Entries that are declared as 8 bits may be stored in the low or the high half of 16.
    declared_bits = dataset.RedPaletteColorLookupTableDescriptor[2]
    are_bytes_already = declared_bits == 8 and colours.max() < 256
    if not are_bytes_already:
        colours = colours >> (8 * (colours.itemsize - 1))
    return colours.astype(np.uint8)

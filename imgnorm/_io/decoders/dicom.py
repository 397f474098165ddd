"""DICOM, through pydicom. Only the fields that describe pixels are read, so none about a person."""

import io
import math
import re
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from imgnorm._io.decoders.dicom_codecs import decode_pixels
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Declared, Raster, rescaled

# The mark after the preamble, or one of the tags that old files without a preamble start with.
DICOM = rb".{128}DICM|\x08\0[\0\x01\x05\x08]\0.{2}[^\x80-\xff]\0|\0\x08\0[\0\x01\x05\x08]..\0"

_PIXEL_KEYWORDS = {
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
    0x7FE00010: "PixelData",
}
# The character set, and the fields of the image's size and type, its rescaling and its palette.
_SHORT_TAGS = {
    0x00080005, *range(0x00280002, 0x00280012), *range(0x00280100, 0x00280104),
    0x00281052, 0x00281053, 0x3004000E, *range(0x00281101, 0x00281105),
}  # fmt: skip
# Palettes, the modality table, an enhanced image's functional groups, and the offsets of frames.
_TAGS = [
    *_SHORT_TAGS, *range(0x00281201, 0x00281225),
    0x00283000, 0x52009229, 0x52009230, 0x7FE00001, 0x7FE00002,
]  # fmt: skip
_SIZES = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")
# pydicom quotes an invalid character set, transfer syntax or pixel field in a warning. If its
# length is damaged, the quotation runs on into fields about people.
_MAX_TEXT = 64
_LONG_SYNTAX = re.compile(
    rb"\x02\0\x10\0(?!UI[\0-\x40]\0|[\0-\x40]\0\0\0).{4,8}\.2\.840", re.DOTALL
)
# What closes a field of undefined length, in either byte order.
_END_MARKS = (b"\xfe\xff\xdd\xe0\0\0\0\0", b"\xff\xfe\xe0\xdd\0\0\0\0")
_UNDEFINED_LENGTH = 0xFFFFFFFF


class _Element(NamedTuple):
    """The start of the pixel data."""

    keyword: str
    vr: str | None
    length: int


def dicom_holds_image(file: BinaryIO, head: bytes) -> bool:
    """A damaged file counts, so that reading it reports the damage."""
    try:
        return _read_header(file, head)[1] is not None
    except Damaged:
        return True


def decode_dicom(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    dataset, element = _read_header(file, head)
    if element is None:
        raise Refusal("it is a DICOM file without pixels, such as a report or a plan.")

    n_frames = int(_number(dataset, "NumberOfFrames", 1)) or 1
    height, width, n_samples, bits = (int(_number(dataset, name)) for name in _SIZES)
    n_values = n_frames * height * width * n_samples
    has_palette = dataset.get("PhotometricInterpretation") == "PALETTE COLOR"
    admit(n_values * (bits // 8 if n_samples > 1 else 3 if has_palette else 4))

    source = dataset.buffer or file  # A deflated file has been inflated into a buffer.
    data = _read_pixel_data(source, element, 2 * math.ceil(n_values * bits / 16))
    stored = decode_pixels(dataset, data, pixel_keyword=element.keyword, pixel_vr=element.vr)
    frames = stored.reshape(n_frames, height, width, n_samples)
    if n_samples > 1 or has_palette:
        colours = np.moveaxis(_looked_up(frames, dataset) if has_palette else frames, -1, 0)
        values, declared = colours.astype(colours.dtype.newbyteorder("="), copy=False), Declared()
    else:
        values = _in_modality_units(frames[..., 0], dataset)[None]
        dose_scale = _number(dataset, "DoseGridScaling", 1)
        declared = Declared(((dose_scale, 0),), is_physical=True)
    return Raster(values if n_frames > 1 else values[:, 0], declared=declared)


def _read_header(file: BinaryIO, head: bytes) -> tuple[Any, _Element | None]:
    from pydicom.filereader import read_partial

    pixels, end = None, 0

    def is_at_pixels(tag: int, vr: str | None, length: int) -> bool:
        nonlocal pixels, end
        if tag in _SHORT_TAGS and length > _MAX_TEXT:
            raise ValueError("The field runs on into others.")
        end = size if length == _UNDEFINED_LENGTH and ends_in_mark else file.tell() + length
        if tag in _PIXEL_KEYWORDS:
            pixels = _Element(_PIXEL_KEYWORDS[tag], vr, length)
        return pixels is not None

    if _LONG_SYNTAX.search(head):
        raise Damaged("the DICOM header cannot be parsed")
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 8, 0))
    ends_in_mark = file.read() in _END_MARKS
    file.seek(0)
    try:
        dataset = read_partial(file, is_at_pixels, force=True, specific_tags=_TAGS)
    except (MemoryError, Warning):
        raise
    except Exception:  # Its message may quote any field.
        raise Damaged("the DICOM header cannot be parsed") from None
    if pixels is None and end != size and dataset.buffer in (None, file):
        raise Damaged("the DICOM file ends in its header")
    return dataset, pixels


def _read_pixel_data(source: BinaryIO, element: _Element, n_uncompressed: int) -> bytes:
    source.seek(12 if element.vr else 8, io.SEEK_CUR)
    data = source.read()
    if element.length == _UNDEFINED_LENGTH:
        if data.rfind(_END_MARKS[0]) < 0:
            raise Damaged("the DICOM file ends before its last frame")
        return data
    if len(data) < element.length:
        raise Damaged(f"it holds {len(data):,} of {element.length:,} bytes of pixels")
    return data[: min(element.length, n_uncompressed)]  # pydicom would warn of padding.


def _number(dataset: Any, keyword: str, default: float | None = None) -> float:
    """No message shows the value: in a damaged file, it may run on into other fields."""
    raw: Any = dataset.get_item(keyword).value if keyword in dataset else None
    with suppress(Exception):
        if keyword in _SIZES:
            return float(dataset[keyword].value)
        text = raw.strip(b" \0") if isinstance(raw, bytes) else raw  # Writers pad with either.
        return default if text in (None, b"", "") and default is not None else float(text)
    raise Damaged(f"the DICOM field {keyword} holds no number")


def _in_modality_units(frames: np.ndarray, dataset: Any) -> np.ndarray:
    """As ITK does, MONOCHROME1 is inverted as stored, before the slope and the intercept."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        is_unsigned = frames.dtype.kind == "u"
        frames = (2**dataset.BitsStored - 1 if is_unsigned else -1) - frames
    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(frames.astype(np.int64), dataset).astype(np.float32)

    # An enhanced image holds them for each frame, or for all, in its functional groups.
    holders = [dataset]
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        groups = [group.get("PixelValueTransformationSequence") for group in dataset.get(name, [])]
        if groups and all(groups):
            holders = [group[0] for group in groups]
    # Some writers put 0 where there is no slope.
    slopes = [_number(holder, "RescaleSlope", 1) or 1 for holder in holders]
    return rescaled(frames, slopes, [_number(holder, "RescaleIntercept", 0) for holder in holders])


def _looked_up(indices: np.ndarray, dataset: Any) -> np.ndarray:
    """Return a palette's colours as bytes."""
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(indices[..., 0], dataset)[..., :3]
    # Entries of 8 bits may be stored in 16.
    is_bytes = dataset.RedPaletteColorLookupTableDescriptor[2] == 8 and colours.max() < 256
    return (colours if is_bytes else colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)

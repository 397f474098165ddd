"""DICOM, through pydicom. Only the fields that describe pixels are read, so none about a person."""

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
from imgnorm._io.decoders.jpeg import decode_whole_jpeg, read_jpeg2000_header
from imgnorm._io.errors import Damaged, Refusal
from imgnorm._io.raster import Admit, Declared, Raster, rescaled

if TYPE_CHECKING:
    from pydicom import Dataset

# The mark after the preamble, or one of the tags that old files without a preamble start with.
MARK = rb".{128}DICM|\x08\0[\0\x01\x05\x08]\0.{2}[^\x80-\xff]\0|\0\x08\0[\0\x01\x05\x08]..\0"

_PIXEL_KEYWORDS = {
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
    0x7FE00010: "PixelData",
}
# The character set, and the image's size, type, padding, rescaling and palette.
_SHORT_TAGS = {
    0x00080005, 0x3004000E, *range(0x00280002, 0x00280012), *range(0x00280100, 0x00280104),
    *range(0x00280120, 0x00280126), 0x00281052, 0x00281053, *range(0x00281101, 0x00281105),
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
_DEFLATED, _INFLATED = b"1.2.840.10008.1.2.1.99", b"1.2.840.10008.1.2.1\0\0\0"
_COLOUR_SPACES = {"MONOCHROME1", "MONOCHROME2", "PALETTE COLOR", "RGB"}
_MAX_BYTES_TO_LIST = 8 << 20
# The tags of the padding's value and of its range's limit, by the field that holds the pixels.
_PADDING_TAGS = {
    "PixelData": (0x00280120, 0x00280121),
    "FloatPixelData": (0x00280122, 0x00280124),
    "DoubleFloatPixelData": (0x00280123, 0x00280125),
}


class _Element(NamedTuple):
    """The start of the pixel data."""

    keyword: str
    vr: str | None
    length: int


def holds_image(file: BinaryIO, head: bytes) -> bool:
    """A damaged or oversized file counts, so that reading it reports that."""

    def admit(nbytes: int) -> None:
        if nbytes > _MAX_BYTES_TO_LIST:
            raise Refusal

    try:
        return _read_header(_inflated(file, head, admit))[1] is not None
    except Refusal:
        return True


def decode(file: BinaryIO, head: bytes, admit: Admit) -> Raster:
    file = _inflated(file, head, admit)
    dataset, element = _read_header(file)
    if element is None:
        raise Refusal("it is a DICOM file without pixels, such as a report or a plan.")

    n_frames = int(_number(dataset, "NumberOfFrames", 1)) or 1
    height, width, n_samples, bits = (int(_number(dataset, name)) for name in _SIZES)
    n_values = n_frames * height * width * n_samples
    has_palette = dataset.get("PhotometricInterpretation") == "PALETTE COLOR"
    admit(n_values * (bits // 8 if n_samples > 1 else 3 if has_palette else 4))

    data = _read_pixel_data(file, element, 2 * math.ceil(n_values * bits / 16))
    stored = _decode_pixels(dataset, data, pixel_keyword=element.keyword, pixel_vr=element.vr)
    frames = stored.reshape(n_frames, height, width, n_samples)
    if n_samples > 1 or has_palette:
        colours = np.moveaxis(_looked_up(frames, dataset) if has_palette else frames, -1, 0)
        values = colours.astype(colours.dtype.newbyteorder("="), copy=False)
        return Raster(values if n_frames > 1 else values[:, 0]).of_depth(2**dataset.BitsStored - 1)
    shape = (1, n_frames, height, width) if n_frames > 1 else (1, height, width)
    valid = _not_padding(frames.reshape(shape), dataset, element)
    values = _in_modality_units(frames[..., 0], dataset).reshape(shape)
    return Raster(values, declared=Declared(is_physical=True, valid=valid))


def _inflated(file: BinaryIO, head: bytes, admit: Admit) -> BinaryIO:
    """The file, unpacked if it is deflated. pydicom would do that without any limit."""
    from pydicom.filereader import read_dataset, read_preamble

    if _LONG_SYNTAX.search(head, 0, 512):
        raise Damaged("the DICOM header cannot be parsed")
    file.seek(0)
    with _parsing():
        read_preamble(file, force=True)
        read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    n_meta = file.tell()
    file.seek(0)
    if _DEFLATED not in (meta := file.read(n_meta)):
        return file
    plain, inflater = io.BytesIO(), zlib.decompressobj(-zlib.MAX_WBITS)
    plain.write(meta.replace(_DEFLATED, _INFLATED))
    while not inflater.eof:
        try:
            admit(plain.tell())
        except Refusal:
            cause = "it unpacks to more than the limit. If you trust the file, "
            raise Refusal(Message(cause, Cure("max_bytes"), " with a higher one.")) from None
        packed = inflater.unconsumed_tail or file.read(1 << 16)
        with _parsing():
            if not plain.write(inflater.decompress(packed, 1 << 20)) and not packed:
                raise EOFError
    return plain


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception:  # Its message may quote any field.
        raise Damaged("the DICOM header cannot be parsed") from None


def _read_header(file: BinaryIO) -> tuple[Dataset, _Element | None]:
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

    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 8, 0))
    ends_in_mark = file.read() in _END_MARKS
    file.seek(0)
    with _parsing():
        dataset = read_partial(file, is_at_pixels, force=True, specific_tags=_TAGS)
    if pixels is None and end != size:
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


def _number(dataset: Dataset, keyword: str, default: float | None = None) -> float:
    """No message shows the value: in a damaged file, it may run on into other fields."""
    raw: Any = dataset.get_item(keyword).value if keyword in dataset else None
    with suppress(Exception):
        if keyword in _SIZES:
            return float(dataset[keyword].value)
        text = raw.strip(b" \0") if isinstance(raw, bytes) else raw  # Writers pad with either.
        return default if text in (None, b"", "") and default is not None else float(text)
    raise Damaged(f"the DICOM field {keyword} holds no number")


def _not_padding(stored: np.ndarray, dataset: Dataset, element: _Element) -> np.ndarray | None:
    """The fields' bytes are read with the pixels' sign, as writers often mark them wrongly."""
    kind, size = stored.dtype.kind, stored.itemsize if stored.dtype.kind == "f" else 2
    dtype = f"{'<' if dataset.original_encoding[1] else '>'}{kind}{size}"
    fields = [dataset.get_item(tag) for tag in _PADDING_TAGS[element.keyword] if tag in dataset]
    ends = np.frombuffer(b"".join(field.value or b"" for field in fields), dtype)
    if not len(ends) or not (padding := (stored >= ends.min()) & (stored <= ends.max())).any():
        return None
    return ~padding


def _in_modality_units(frames: np.ndarray, dataset: Dataset) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(frames.astype(np.int64), dataset).astype(np.float32)
    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":  # Before the slope, as in ITK.
        is_unsigned = frames.dtype.kind == "u"
        frames = (2**dataset.BitsStored - 1 if is_unsigned else -1) - frames

    # An enhanced image holds them for each frame, or for all, in its functional groups.
    holders = [dataset]
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        groups = [group.get("PixelValueTransformationSequence") for group in dataset.get(name, [])]
        if groups and all(groups):
            holders = [group[0] for group in groups]
    # Some writers put 0 where there is no slope.
    dose_scale = _number(dataset, "DoseGridScaling", 1) or 1
    slopes = [(_number(holder, "RescaleSlope", 1) or 1) * dose_scale for holder in holders]
    return rescaled(frames, slopes, [_number(holder, "RescaleIntercept", 0) for holder in holders])


def _looked_up(indices: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return a palette's colours as bytes."""
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(indices[..., 0], dataset)[..., :3]
    # Entries of 8 bits may be stored in 16.
    is_bytes = dataset.RedPaletteColorLookupTableDescriptor[2] == 8 and colours.max() < 256
    return (colours if is_bytes else colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)


def _decode_pixels(dataset: Dataset, data: bytes, **options: Any) -> np.ndarray:
    """Return the stored values, with any colour as RGB.

    This module is the plugin that gives pydicom imagecodecs. pydicom's own choice would depend on
    what is installed, and so would the pixels.
    """
    from pydicom import uid
    from pydicom.pixels import as_pixel_options, get_decoder
    from pydicom.pixels.decoders.base import Decoder

    _, is_little_endian = dataset.original_encoding
    plain = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
    syntax = dataset.file_meta.get("TransferSyntaxUID") or plain
    if syntax in uid.UncompressedTransferSyntaxes:
        decoder, plugin = get_decoder(syntax), ""
    elif syntax == uid.RLELossless:
        decoder, plugin = get_decoder(syntax), "pydicom"
    elif is_available(syntax):
        decoder, plugin = Decoder(syntax), "imagecodecs"
        decoder.add_plugin(plugin, (__name__, "decode_frame"))
    else:
        name = syntax.name if syntax.is_transfer_syntax else "which pydicom does not know"
        raise Refusal(f"its compression, {name}, is not supported. Save it uncompressed.")

    options = as_pixel_options(dataset, allow_excess_frames=False, **options)
    try:
        pixels, properties = decoder.as_array(data, decoding_plugin=plugin, **options)
    except StopIteration:
        raise Damaged("it holds fewer frames than it declares") from None
    except RuntimeError as error:  # It lists the plugins that failed.
        raise Damaged("a frame does not decode to the pixels that the header declares") from error
    if (space := properties["photometric_interpretation"]) not in _COLOUR_SPACES:
        raise Refusal(f"its colour space, {space}, is not supported. Save it as RGB.")
    return pixels


def is_available(syntax: str) -> bool:
    from pydicom import uid

    return syntax in (
        *uid.JPEGTransferSyntaxes,
        *uid.JPEGLSTransferSyntaxes,
        *uid.JPEG2000TransferSyntaxes,
    )


def decode_frame(data: bytes, runner: Any) -> bytes:
    """``runner`` is pydicom's ``DecodeRunner``, which converts YCbCr, and mends the sign."""
    import imagecodecs
    from pydicom import uid

    def admit(nbytes: int) -> None:
        if nbytes > 4 * runner.frame_length(unit="pixels"):
            raise ValueError("The frame is too large.")

    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        admit(read_jpeg2000_header(data)[2])
        pixels = imagecodecs.jpeg2k_decode(data, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # Undone by the codec.
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        room: Any = bytearray(runner.frame_length(unit="bytes"))  # A larger frame is an error.
        pixels = imagecodecs.jpegls_decode(data, out=room)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else None  # The same in and out: as stored.
        pixels, _ = decode_whole_jpeg(data, admit, colorspace=space, outcolorspace=space)
    if pixels.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("The frame has another size.")
    runner.set_option("planar_configuration", 0)
    return pixels.astype(runner.pixel_dtype, copy=False).tobytes()

"""Decoding DICOM's pixel data. This module is also the plugin that gives pydicom imagecodecs.

pydicom's own choice of plugin would depend on what is installed, and so would the pixels.
"""

from typing import Any

import numpy as np

from imgnorm._io.decoders.jpeg import decode_whole_jpeg, read_jpeg2000_header
from imgnorm._io.errors import Damaged, Refusal

_COLOUR_SPACES = {"MONOCHROME1", "MONOCHROME2", "PALETTE COLOR", "RGB"}


def decode_pixels(dataset: Any, data: bytes, **options: Any) -> np.ndarray:
    """Return the stored values, with any colour as RGB."""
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

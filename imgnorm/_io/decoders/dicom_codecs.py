"""Decompressing the pixels of a DICOM file.

This module is also a plugin for pydicom, which calls ``is_available`` and ``decode_frame``. It
makes pydicom use imagecodecs. Left to itself, pydicom would choose among whichever libraries are
installed, and the pixels would differ from one machine to the next.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from imgnorm._io.decoders import jpeg, jpeg2000
from imgnorm._io.errors import Damaged, Refusal

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.pixels.decoders.base import Decoder

_COLOUR_SPACES = {"MONOCHROME1", "MONOCHROME2", "PALETTE COLOR", "RGB"}
# No codec gives wider samples, so a frame that claims more than this has too many pixels.
_MAX_SAMPLE_BYTES = 4


def decode_pixels(dataset: Dataset, data: bytes, keyword: str, vr: str | None) -> np.ndarray:
    """Return the stored values, with any colour as RGB.

    ``data`` is the content of the pixel field, which has this ``keyword`` and the type ``vr``.
    """
    from pydicom.pixels import as_pixel_options

    decoder, plugin = _choose_decoder(dataset)
    options = as_pixel_options(
        dataset, allow_excess_frames=False, pixel_keyword=keyword, pixel_vr=vr
    )
    try:
        pixels, properties = decoder.as_array(data, decoding_plugin=plugin, **options)
    except StopIteration:
        raise Damaged("it holds fewer frames than it declares") from None
    except RuntimeError as error:  # Its message is only a list of the plugins that failed.
        raise Damaged("a frame does not decode to the pixels that the header declares") from error

    space = properties["photometric_interpretation"]
    if space not in _COLOUR_SPACES:
        raise Refusal(f"its colour space, {space}, is not supported. Save it as RGB.")
    return pixels


def _choose_decoder(dataset: Dataset) -> tuple[Decoder, str]:
    """Return pydicom's decoder for the file's compression, and the name of the plugin to use."""
    from pydicom import uid
    from pydicom.pixels import get_decoder
    from pydicom.pixels.decoders.base import Decoder

    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if not syntax:  # Old files do not state it, and are never compressed.
        _, is_little_endian = dataset.original_encoding
        syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian

    if syntax in uid.UncompressedTransferSyntaxes:
        return get_decoder(syntax), ""
    if syntax == uid.RLELossless:
        return get_decoder(syntax), "pydicom"
    if is_available(syntax):
        # A new decoder, so that the user's own calls to pydicom do not get our plugin.
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
        return decoder, "imagecodecs"

    name = syntax.name if syntax.is_transfer_syntax else "which pydicom does not know"
    raise Refusal(f"its compression, {name}, is not supported. Save it uncompressed.")


def is_available(syntax: str) -> bool:
    """Tell whether ``decode_frame`` can decode this transfer syntax."""
    from pydicom import uid

    return syntax in (
        *uid.JPEGTransferSyntaxes,
        *uid.JPEGLSTransferSyntaxes,
        *uid.JPEG2000TransferSyntaxes,
    )


def decode_frame(data: bytes, runner: Any) -> bytes:
    """Decompress one frame, of the size that the DICOM header declares.

    ``runner`` is pydicom's ``DecodeRunner``, which afterwards converts YCbCr and corrects the sign.
    """
    import imagecodecs
    from pydicom import uid

    def admit(nbytes: int) -> None:
        if nbytes > _MAX_SAMPLE_BYTES * runner.frame_length(unit="pixels"):
            raise ValueError("The frame is too large.")

    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        admit(jpeg2000.read_header(data).nbytes)
        pixels = imagecodecs.jpeg2k_decode(data, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            # The codec has converted these to RGB already.
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        # The codec refuses a frame that does not fit this buffer.
        buffer: Any = bytearray(runner.frame_length(unit="bytes"))
        pixels = imagecodecs.jpegls_decode(data, out=buffer)
    else:
        # Naming the same colour space for input and output leaves the samples as they are stored.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels, _ = jpeg.decode_complete(data, admit, colorspace=space, outcolorspace=space)

    if pixels.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("The frame has another size.")
    runner.set_option("planar_configuration", 0)  # Every codec gives the channels last.
    return pixels.astype(runner.pixel_dtype, copy=False).tobytes()

"""Reading masks from files: which pixels each selects, and which image it belongs to."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from imgnorm._core.messages import Message
from imgnorm._io.decoders import SIGNATURE_BYTES, identify
from imgnorm._io.errors import ignoring_log
from imgnorm._io.grids import on_grid_of
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.pairing import pair_masks
from imgnorm._io.raster import Admit, Declared, Decoded, in_any_channel, turn_upright
from imgnorm._io.read import ReadOptions, decode_file, open_stored, whole_raster
from imgnorm._io.storage import File, is_file
from imgnorm._io.survey import mismatch_in

_TIFF_PALETTE = 3  # The value of the tag PhotometricInterpretation.
_DEFAULT_MAX_BYTES = 2**32  # That of ImageFiles.


class MaskFiles(ImageFiles):
    """Files that are read as bool masks, with one channel unless they were stored as bool."""

    def _decode(self, path: str, options: ReadOptions, admit: Admit) -> Decoded:
        """Read a file's labels as they are stored, and return where they are not zero."""
        if options.reader is not None:
            labels, _, caveat = decode_file(self._storage, path, options, admit)
            return Decoded(_selected_by(np.ma.filled(labels, 0)), caveat=caveat)

        with self._storage.open(path, options.max_bytes) as file:
            file_format = identify(file.read(SIGNATURE_BYTES))
            format_name = file_format.name if file_format else ""
            file.seek(0)
            raster = whole_raster(open_stored(file, self._storage, path, options, admit), admit)
            labels = raster.colour
            if format_name == "JPEG":
                labels = _above_half_brightness(labels)
            elif len(labels) == 3:
                labels = _palette_indices(file, format_name, labels)
        if raster.missing is not None:
            labels = np.where(in_any_channel(raster.missing), labels.dtype.type(0), labels)
        selected = turn_upright(_selected_by(labels), raster.orientation)
        return Decoded(selected, raster.declared, raster.caveat)


def masks_of(files: ImageFiles, source: File | Iterable[File] | ImageFiles) -> ImageFiles:
    """Return the masks in ``source``, one for each of ``files`` and in their order."""
    if isinstance(source, MaskFiles) and len(source) == len(files):
        return source  # They are paired already.
    masks = _list_masks(source, files)

    if files._storage.encoded or masks._storage.encoded:
        if len(masks) != len(files) or not _is_in_given_order(masks):
            raise ValueError(
                f"Cannot pair {len(masks)} masks with {len(files)} images. Encoded images have no "
                "names to pair by, so give a list with one mask for each, in the same order."
            )
        return masks
    try:
        masks.paths = pair_masks(files.paths, files._listing, masks.paths, masks._listing)
    except ValueError as error:
        # If the images have their masks among them, or are bands, that is the real cause.
        raise ValueError(mismatch_in(files) or error.args[0]) from error
    return masks


def _list_masks(source: File | Iterable[File] | ImageFiles, images: ImageFiles) -> MaskFiles:
    """List the masks in a source. They share their images' limits and their record of errors."""
    reader = None
    pages = images.pages
    max_bytes = _DEFAULT_MAX_BYTES
    if isinstance(source, ImageFiles):
        reader = source.reader
        pages = source.pages or images.pages
        max_bytes = source.max_bytes
    masks = MaskFiles(
        source,
        max_bytes=max(max_bytes, images.max_bytes),
        on_error=images.on_error,
        pages=pages,
        reader=reader,
    )
    masks._has_channels_first = images._has_channels_first
    masks.skipped = images.skipped
    masks._caveats_given = images._caveats_given
    return masks


def oriented_like(valid: np.ndarray, mask: Declared, image: Declared, name: str) -> np.ndarray:
    """Return a mask with its axes running as its image's do. Refuse one that lies elsewhere."""
    turned = on_grid_of(valid, mask, image)
    if turned is None:
        cause = f"The header of the mask {name} places it on another grid than its image. "
        cure = "Resample it to the image. If the header is wrong, give it the image's affine."
        raise ValueError(Message(cause, cure))
    return turned


def _is_in_given_order(files: ImageFiles) -> bool:
    """Tell whether the caller listed the files one by one, and did not name a folder of them."""
    if len(files) == 1:
        return True
    return not is_file(files.source) and len(files.source) == len(files)


def _selected_by(labels: np.ndarray) -> np.ndarray:
    """Return where any channel has a label other than zero or NaN. Bool labels stay as they are."""
    if labels.dtype == bool:
        return labels
    return in_any_channel((labels > 0) | (labels < 0))  # "!= 0" would select NaN.


def _above_half_brightness(labels: np.ndarray) -> np.ndarray:
    """Threshold a JPEG mask, whose compression scatters small values around each edge."""
    n_bits = 8 if labels.itemsize == 1 else 12
    return in_any_channel(labels >= 2 ** (n_bits - 1))


def _palette_indices(file: BinaryIO, format_name: str, colours: np.ndarray) -> np.ndarray:
    """Return the indices that a file with a palette stores, or else its ``colours`` as they are.

    A palette may give the background a colour and a class black, so the colours would mislead.
    """
    from PIL import BmpImagePlugin, GifImagePlugin, PngImagePlugin

    file.seek(0)
    if format_name == "TIFF":
        return _tiff_palette_indices(file, colours)
    image_classes: dict[str, Any] = {
        "PNG": PngImagePlugin.PngImageFile,
        "GIF": GifImagePlugin.GifImageFile,
        "BMP": BmpImagePlugin.BmpImageFile,
    }
    if format_name not in image_classes:
        return colours
    image = image_classes[format_name](file)
    return np.asarray(image)[None] if image.mode == "P" else colours


def _tiff_palette_indices(file: BinaryIO, colours: np.ndarray) -> np.ndarray:
    """Return a TIFF's indices if every page of ``colours`` has a palette, or else the colours."""
    import tifffile

    with ignoring_log("tifffile", "GDAL_NODATA"):
        pages = [page.aspage() for page in tifffile.TiffFile(file, name="mask.tif").pages]
    planes = []
    for page in pages:
        if page.photometric == _TIFF_PALETTE and page.shape == colours.shape[-2:]:
            planes.append(page.asarray())
    indices = np.array(planes, np.uint16)
    if indices.size != colours[0].size:
        return colours
    return indices.reshape(1, *colours.shape[1:])

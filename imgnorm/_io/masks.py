"""Files that say which pixels of an image count."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from imgnorm._core.messages import Message
from imgnorm._io.decoders import SIGNATURE_BYTES, identify
from imgnorm._io.errors import ignoring_log
from imgnorm._io.image_files import ImageFiles
from imgnorm._io.mismatch import mismatch_in
from imgnorm._io.pairing import pair_masks
from imgnorm._io.raster import Admit, Declared, Decoded, in_any_channel, turn_upright
from imgnorm._io.read import ReadOptions, decode_file, open_stored, whole_raster
from imgnorm._io.storage import File, is_file

_TIFF_PALETTE = 3


class MaskFiles(ImageFiles):
    """Each item is bool, with one channel unless it was stored as bool."""

    def _decode(self, path: str, options: ReadOptions, admit: Admit) -> Decoded:
        if options.reader is not None:
            labels = decode_file(self._storage, path, options, admit).pixels
            return Decoded(_selected(np.ma.filled(labels, 0)))
        with self._storage.open(path, options.max_bytes) as file:
            row = identify(file.read(SIGNATURE_BYTES))
            file.seek(0)
            raster = whole_raster(open_stored(file, self._storage, path, options, admit), admit)
            labels = raster.colour
            if row and row.name == "JPEG":  # It blurs an edge into values near 0.
                labels = in_any_channel(labels > (127 if labels.itemsize == 1 else 2047))
            elif row and len(labels) == 3:
                labels = _palette_indices(file, row.name, labels)
        if raster.missing is not None:
            labels = np.where(in_any_channel(raster.missing), labels.dtype.type(0), labels)
        selected = turn_upright(_selected(labels), raster.orientation)
        return Decoded(selected, raster.declared, raster.caveat)


def masks_of(files: ImageFiles, source: File | Iterable[File] | ImageFiles) -> ImageFiles:
    """The masks in ``source``, one for each of ``files`` and in their order."""
    if isinstance(source, MaskFiles) and len(source) == len(files):
        return source  # They are paired already.
    reader = source.reader if isinstance(source, ImageFiles) else None
    max_bytes = max(files.max_bytes, getattr(source, "max_bytes", 2**32))
    pages = source.pages if isinstance(source, ImageFiles) and source.pages else files.pages
    masks = MaskFiles(
        source, max_bytes=max_bytes, on_error=files.on_error, pages=pages, reader=reader
    )
    masks.skipped, masks._caveats_given = files.skipped, files._caveats_given
    if files._storage.encoded or masks._storage.encoded:
        if len(masks) != len(files) or not _is_in_given_order(masks):
            raise ValueError(
                f"Cannot pair {len(masks)} masks with {len(files)} images. Encoded images have no "
                "names to pair by, so give a list with one mask for each, in the same order."
            )
        return masks
    try:
        masks.paths = pair_masks(files.paths, files._listing, masks.paths, masks._listing)
    except ValueError as error:  # The images may have their masks among them, or be bands.
        raise ValueError(mismatch_in(files) or error.args[0]) from error
    return masks


def oriented_like(valid: np.ndarray, mask: Declared, image: Declared, name: str) -> np.ndarray:
    """A NIfTI mask with its axes run as its image's do. An identity affine says nothing."""
    headers = [mask.nifti_header, image.nifti_header]
    if any(each is None or not (each["sform_code"] or each["qform_code"]) for each in headers):
        return valid
    own, other = affines = [header.get_best_affine() for header in headers]
    if any(np.allclose(each, np.eye(4)) or not abs(np.linalg.det(each)) > 0 for each in affines):
        return valid
    from nibabel import orientations

    to_image = np.linalg.solve(other, own)  # From the mask's voxels to the image's.
    turn = orientations.io_orientation(to_image)
    if np.array_equal(turn, [[0, 1], [1, 1], [2, 1]]):
        return valid
    voxels = (valid if valid.ndim == 4 else valid[:, None]).T  # As nibabel has them.
    if not np.allclose(to_image @ orientations.inv_ornt_aff(turn, voxels.shape), np.eye(4), 0, 0.1):
        cause = f"The axes of the mask {name} run another way than its image's, on another grid. "
        raise ValueError(Message(cause, "Resample it to the image, or give it the image's affine."))
    turned = orientations.apply_orientation(voxels, turn).T
    return turned if valid.ndim == 4 else turned[:, 0]


def _is_in_given_order(files: ImageFiles) -> bool:
    """Whether the caller listed the files one by one. A folder's order is that of their names."""
    return len(files) == 1 or (not is_file(files.source) and len(files.source) == len(files))


def _selected(labels: np.ndarray) -> np.ndarray:
    return labels if labels.dtype == bool else in_any_channel((labels > 0) | (labels < 0))


def _palette_indices(file: BinaryIO, format_name: str, colours: np.ndarray) -> np.ndarray:
    """The stored indices of a file that has a palette, or else the ``colours`` as they are."""
    import tifffile
    from PIL import BmpImagePlugin, GifImagePlugin, PngImagePlugin

    file.seek(0)
    if format_name == "TIFF":
        with ignoring_log("tifffile", "GDAL_NODATA"):
            pages = [page.aspage() for page in tifffile.TiffFile(file, name="mask.tif").pages]
        planes = [
            page.asarray()
            for page in pages
            if page.photometric == _TIFF_PALETTE and page.shape == colours.shape[-2:]
        ]
        indices = np.array(planes, np.uint16)
        return (
            indices.reshape(1, *colours.shape[1:]) if 3 * indices.size == colours.size else colours
        )
    plugin: Any = {
        "PNG": PngImagePlugin.PngImageFile,
        "GIF": GifImagePlugin.GifImageFile,
        "BMP": BmpImagePlugin.BmpImageFile,
    }.get(format_name)
    if plugin is not None and (image := plugin(file)).mode == "P":
        return np.asarray(image)[None]
    return colours

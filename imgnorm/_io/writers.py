"""Writing the results of ``apply`` as TIFF or NIfTI files."""

import errno
import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile

from imgnorm._formats.atomic import atomic_write
from imgnorm._io.decoders.tiff import NODATA_TAG
from imgnorm._io.decoders.tiff_colour import MAX_SAMPLE_VALUE_TAG, SOFTWARE
from imgnorm._io.raster import Declared
from imgnorm._io.result_notes import Note, is_nifti_name

# The header's other fields describe the stored values, or are free text that may name a person.
_NIFTI_GEOMETRY = (
    "pixdim", "xyzt_units", "toffset", "qform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip

_SUBFILE_TYPE_TAG = 254
_GDAL_METADATA_TAG = 42112
_MASK_PAGE = 4  # The subfile type of a mask.

# A classic TIFF ends at 4 GiB. This leaves room for the tags and a mask.
_CLASSIC_TIFF_BYTES = 2**32 - 2**28
# Packing takes a byte of memory for each bit, so it is done a few rows at a time.
_PACKED_ROWS_PER_STRIP = 64


class Result(NamedTuple):
    """An image to write, as (C, H, W) or (C, D, H, W), and what its file is to say of it."""

    image: np.ndarray  # If it is a masked array, the file marks those pixels as missing.
    note: Note
    declared: Declared


def write_result(path: Path, result: Result) -> None:
    """Write NIfTI if the image came from that and the path is named so, and otherwise TIFF."""
    is_nifti = result.declared.nifti_header is not None and is_nifti_name(path.name)
    with atomic_write(path) as file:
        if not is_nifti:
            _write_tiff(file, result)
        elif path.suffix.lower() == ".gz":
            # Without a name or a time, the same result always gives the same bytes.
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
                _write_nifti(stream, result)
        else:
            _write_nifti(file, result)


def _write_nifti(file: BinaryIO | gzip.GzipFile, result: Result) -> None:
    """Write a NIfTI file with the version and the geometry of the one that the image came from."""
    import nibabel

    original = result.declared.nifti_header
    is_version_2 = isinstance(original, nibabel.Nifti2Header)
    image_class = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    header = image_class.header_class()
    for field in _NIFTI_GEOMETRY:
        header[field] = original[field]
    comment = result.note.text.encode() + b"\0"
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", comment))

    voxels = _as_voxels(np.ma.getdata(result.image), original.get_data_shape())
    image_class(voxels, None, header, dtype=voxels.dtype).to_stream(file)


def _as_voxels(image: np.ndarray, original_shape: tuple[int, ...]) -> np.ndarray:
    """Arrange an image as NIfTI's (X, Y, Z, channels), in the original's shape if that fits."""
    voxels = image.T
    if voxels.size == np.prod(original_shape):
        return voxels.reshape(original_shape, order="F")
    # The number of channels has changed, as with --bands.
    if voxels.ndim == 3:
        return voxels[:, :, None]  # The channels of a picture must not pass for slices.
    if len(image) == 1:
        return voxels[..., 0]
    return voxels


def _write_tiff(file: BinaryIO, result: Result) -> None:
    """Write an uncompressed TIFF that GDAL reads with its position and its missing pixels."""
    image, note, declared = result
    values = np.ma.getdata(image)
    if declared.nodata is not None:
        np.copyto(values, declared.nodata, casting="unsafe", where=np.ma.getmask(image))
    if values.dtype == bool:
        values = values.view(np.uint8)

    data, options = _arrange_samples(values)
    tags = _tags_for(declared)
    n_bits = _packed_depth(values, declared.max_value)
    if n_bits is not None:
        options |= {"shape": data.shape, "dtype": data.dtype, "bitspersample": n_bits}
        options["rowsperstrip"] = _PACKED_ROWS_PER_STRIP
        data = _packed_strips(data.reshape(-1, *_plane_shape(data, options)), n_bits)
    elif declared.max_value is not None and declared.max_value <= np.iinfo(np.uint16).max:
        # No number of bits expresses this range. The tag holds 16 bits for each channel.
        limits = (declared.max_value,) * (len(values) if values.ndim == 3 else 1)
        tags.append((MAX_SAMPLE_VALUE_TAG, "H", len(limits), limits))

    with tifffile.TiffWriter(file, bigtiff=values.nbytes > _CLASSIC_TIFF_BYTES) as tiff:
        extent = tiff.write(
            data,
            software=SOFTWARE,
            description=note.text,
            extratags=tags,
            returnoffset=True,
            **options,
        )
        if extent is not None:
            _check_written_up_to(file, sum(extent))
        valid = _pixels_for_mask_page(image, declared)
        if valid is not None:
            _write_mask_page(tiff, valid)


def _arrange_samples(values: np.ndarray) -> tuple[Any, dict[str, Any]]:
    """Return the array as the TIFF will store it, and the options that tell tifffile so."""
    options: dict[str, Any] = {"metadata": None, "photometric": "minisblack"}
    if values.ndim == 4:
        return values, options | {"metadata": {"axes": "CZYX"}}
    if len(values) == 1:
        return values[0], options
    if len(values) == 3 and values.dtype.name in ("uint8", "uint16"):
        # Viewers expect a photograph's colours to be interleaved.
        interleaved = np.moveaxis(values, 0, -1)
        return interleaved, options | {"photometric": "rgb", "planarconfig": "contig"}
    return values, options | {"planarconfig": "separate"}


def _plane_shape(data: np.ndarray, options: dict[str, Any]) -> tuple[int, int]:
    """Return the rows in each stored plane of arranged samples, and the samples in each row."""
    if options["photometric"] == "rgb":
        height, width, n_colours = data.shape
        return height, width * n_colours
    return data.shape[-2], data.shape[-1]


def _tags_for(declared: Declared) -> list[tuple[Any, ...]]:
    """Return the tags in which GDAL looks for the position, nodata, scales and offsets."""
    tags = list(declared.geotags)
    if declared.nodata is not None:
        tags.append((NODATA_TAG, "s", 0, repr(declared.nodata)))

    scales = declared.scales or ()
    if any(scale != 1 or offset != 0 for scale, offset in scales):
        items = ""
        for band, (scale, offset) in enumerate(scales):
            items += f'<Item name="SCALE" sample="{band}" role="scale">{float(scale)}</Item>'
            items += f'<Item name="OFFSET" sample="{band}" role="offset">{float(offset)}</Item>'
        tags.append((_GDAL_METADATA_TAG, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"))
    return tags


def _packed_depth(values: np.ndarray, max_value: int | None) -> int | None:
    """Return the bits per sample that declare ``max_value``, such as 12 for 4095.

    Return None if there are none, or if they would not hold the values unchanged.
    """
    if max_value is None or values.dtype.kind != "u":
        return None
    n_bits = int(max_value).bit_length()
    # Readers give the narrowest type that holds the bits, which must be the image's own.
    keeps_type = np.min_scalar_type(max_value) == values.dtype
    if max_value == 2**n_bits - 1 and keeps_type and values.max() <= max_value:
        return n_bits
    return None


def _packed_strips(planes: np.ndarray, n_bits: int) -> Iterator[bytes]:
    """Yield the TIFF strips of (planes, rows, samples), with ``n_bits`` bits for each sample.

    tifffile can do this itself only with recent versions of imagecodecs.
    """
    big_endian = planes.dtype.newbyteorder(">")
    for plane in planes:
        for start in range(0, len(plane), _PACKED_ROWS_PER_STRIP):
            rows = plane[start : start + _PACKED_ROWS_PER_STRIP].astype(big_endian, order="C")
            bits = np.unpackbits(rows.view(np.uint8)).reshape(*rows.shape, -1)
            low_bits = bits[..., -n_bits:].reshape(len(rows), -1)
            yield np.packbits(low_bits, axis=1).tobytes()  # Each row ends on a whole byte.


def _check_written_up_to(file: BinaryIO, end: int) -> None:
    """Raise if the file is shorter than ``end``, since NumPy's tofile can miss a full disk."""
    file.flush()
    if os.fstat(file.fileno()).st_size < end:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _pixels_for_mask_page(image: np.ndarray, declared: Declared) -> np.ndarray | None:
    """Return the valid pixels as (C, H, W) if the file needs a mask page to tell them."""
    if image.ndim == 4:  # GDAL has no volumes, and so no masks for them.
        return None
    if declared.valid is not None:
        # A mask page overrides a nodata value, so it has to cover the missing pixels too.
        return declared.valid & ~np.ma.getmaskarray(image)
    if declared.nodata is None and np.ma.is_masked(image):
        return ~np.ma.getmaskarray(image)
    return None


def _write_mask_page(tiff: tifffile.TiffWriter, valid: np.ndarray) -> None:
    """Add a page with one mask for all bands, or with one for each if they differ."""
    if (valid == valid[0]).all():
        tiff.write(valid[0], photometric="mask", subfiletype=_MASK_PAGE, metadata=None)
        return
    # tifffile's subfiletype argument refuses several bands, so the tag is written directly.
    subfile_type = (_SUBFILE_TYPE_TAG, "I", 1, _MASK_PAGE, True)
    tiff.write(
        valid,
        photometric="minisblack",
        planarconfig="separate",
        extratags=[subfile_type],
        metadata=None,
    )

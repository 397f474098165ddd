"""The TIFF and NIfTI files that ``imgnorm apply`` writes, and what they record."""

import gzip
import io
import json
import re
import struct
import warnings
import zlib
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile

from imgnorm import ImageFiles
from imgnorm._core.messages import DataWarning, warn
from imgnorm._formats.atomic import atomic_write
from imgnorm._io import Declared, stored_order
from imgnorm._io.decoders.geotiff import NODATA_TAG, geotags
from imgnorm._io.decoders.nifti import unzipped
from imgnorm._io.errors import ignoring_log
from imgnorm._io.names import extension_of

SOFTWARE = "imgnorm"

SUFFIXES = (".nii", ".nii.gz")
# The header's other fields describe the stored values, or are free text that may name a person.
_GEOMETRY = (
    "pixdim", "xyzt_units", "toffset", "qform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip
_NOTE = re.compile(rb'\{"%b": [^\0]*' % SOFTWARE.encode())
_NOTE_WITHIN_BYTES = 1 << 15

_SUBFILE_TYPE_TAG = 254
_MASK_PAGE = 4
_CLASSIC_TIFF_BYTES = 2**32 - 2**28

_IN_AUXILIARY_FILE = (b"<GeoTransform", b"<GCPList", b"<SRS")
_IN_JPEG_2000 = (b"uuid\xb1\x4b\xf8\xbd", b"gml.root-instance")  # GeoJP2 and GMLJP2.
_WITHIN_BYTES = 1 << 16
_TRANSFORM_TAGS = (33922, 34264)


class Origin(NamedTuple):
    """What normalising loses of an image. The defaults are for a file from elsewhere."""

    dtype: str | None = None
    grey: bool = False
    nodata: float | None = None
    physical: bool | None = None  # A scan's channels are not colours, so they keep their order.

    @classmethod
    def of(cls, image: np.ndarray, declared: Declared) -> "Origin":
        nodata = _nodata_of(image, declared.nodata)
        return cls(image.dtype.name, len(image) == 1, nodata, declared.is_physical)


class Note(NamedTuple):
    """What a file records. One from version 0.1.0 has neither source nor normaliser."""

    origin: Origin | None = None  # Only if it is normalised.
    source: str | None = None
    normalizer: str | None = None  # A fingerprint.

    @property
    def text(self) -> str:
        origin = self.origin and self.origin._asdict()
        return json.dumps({SOFTWARE: origin, "source": self.source, "normalizer": self.normalizer})

    @classmethod
    def parse(cls, text: str | bytes) -> "Note":
        fields = json.loads(text or "{}")
        origin = fields.get(SOFTWARE)
        return cls(origin and Origin(**origin), fields.get("source"), fields.get("normalizer"))


def _nodata_of(image: np.ndarray, declared: float | None) -> float | None:
    """The one value that all the masked pixels have, and no others."""
    if not np.ma.isMaskedArray(image):
        return None
    values, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    candidate = values.flat[missing.argmax()].item() if missing.any() else declared
    if candidate is None:
        return None
    marked = np.isnan(values) if np.isnan(candidate) else values == candidate
    return candidate if np.array_equal(marked, missing) else None


def write_nifti(path: Path, image: np.ndarray, note: Note, source_header: Any) -> None:
    import nibabel

    is_version_2 = isinstance(source_header, nibabel.Nifti2Header)
    kind = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    header = kind.header_class()
    for field in _GEOMETRY:
        header[field] = source_header[field]
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", note.text.encode() + b"\0"))

    voxels, shape = np.ma.getdata(image).T, source_header.get_data_shape()
    if voxels.size == np.prod(shape):
        voxels = voxels.reshape(shape, order="F")
    elif voxels.ndim == 3:  # The channels of a picture must not pass for slices.
        voxels = voxels[:, :, None]
    elif len(image) == 1:
        voxels = voxels[..., 0]
    with atomic_write(path) as file:
        is_zipped = path.suffix.lower() == ".gz"
        with (
            gzip.GzipFile("", "wb", 1, file, mtime=0) if is_zipped else nullcontext(file) as stream
        ):
            kind(voxels, None, header, dtype=voxels.dtype).to_stream(stream)


def read_nifti_note(file: BinaryIO) -> Note | None:
    """None unless ``apply`` wrote the file."""
    with suppress(EOFError, gzip.BadGzipFile, zlib.error, ValueError):
        if found := _NOTE.search(unzipped(file).read(_NOTE_WITHIN_BYTES)):
            return Note.parse(found[0])
    return None


def write_tiff(
    path: Path, image: np.ndarray, nodata: float | None, note: Note, geotags: tuple
) -> None:
    """Masked pixels are declared, by ``nodata`` if there is such a value, or else by a mask."""
    values, missing, valid = np.ma.getdata(image), np.ma.getmask(image), None
    tags: dict[str, Any] = {"metadata": None, "photometric": "minisblack", "extratags": [*geotags]}
    if nodata is not None:
        np.copyto(values, nodata, casting="unsafe", where=missing)
        tags["extratags"].append((NODATA_TAG, "s", 0, repr(nodata)))
    elif missing.any() and values.ndim == 3:
        valid = ~np.ma.getmaskarray(image)

    if values.dtype == bool:
        values = values.view(np.uint8)
    if values.ndim == 4:
        tags["metadata"] = {"axes": "CZYX"}
    elif len(values) == 1:
        values = values[0]
    elif len(values) == 3 and values.dtype.name in ("uint8", "uint16"):  # As viewers expect.
        values = np.moveaxis(values, 0, -1)
        tags |= {"photometric": "rgb", "planarconfig": "contig"}
    else:
        tags["planarconfig"] = "separate"
    with (
        atomic_write(path) as file,
        tifffile.TiffWriter(file, bigtiff=values.nbytes > _CLASSIC_TIFF_BYTES) as tiff,
    ):
        tiff.write(values, software=SOFTWARE, description=note.text, **tags)
        if valid is not None:
            _write_mask(tiff, valid)


def _write_mask(tiff: tifffile.TiffWriter, valid: np.ndarray) -> None:
    if (valid == valid[0]).all():
        tiff.write(valid[0], photometric="mask", subfiletype=_MASK_PAGE, metadata=None)
        return
    # GDAL also reads a mask for each band, which tifffile's own subfiletype refuses.
    kind = (_SUBFILE_TYPE_TAG, "I", 1, _MASK_PAGE, True)
    tiff.write(
        valid, photometric="minisblack", planarconfig="separate", extratags=[kind], metadata=None
    )


def read_tiff_note(file: BinaryIO) -> Note | None:
    """None unless ``apply`` wrote the file."""
    try:
        with (
            ignoring_log("tifffile", "GDAL_NODATA"),
            tifffile.TiffFile(file, name="image.tif") as tiff,
        ):
            page = tiff.pages.first
            return Note.parse(page.description) if page.software == SOFTWARE else None
    except (tifffile.TiffFileError, json.JSONDecodeError, IndexError, struct.error):
        return None


def outside_tiff_tags(files: ImageFiles) -> dict[str, tuple[tuple, ...]]:
    """The tags for each such scene: none, and a warning, if rasterio is missing."""
    paths = [files.paths[index] for index in stored_order(files) or range(len(files))]
    found = [path for path in paths if _is_in_boxes(files, path) or _is_beside(Path(path))]
    if not found:
        return {}
    try:
        import rasterio
    except ImportError:
        warn(
            f"{found[0]} has a position outside TIFF tags. Keeping that needs rasterio, from the "
            'geo extra. In a clone of imgnorm, run: pip install ".[geo]"',
            DataWarning,
        )
        return {}
    positions = {}
    for path in found:
        # Either GDAL does not know the format, or decoding the file will report its damage.
        with suppress(rasterio.RasterioIOError):
            positions[path] = _geotags_by_gdal(files, path)
    return positions


def _is_in_boxes(files: ImageFiles, path: str) -> bool:
    if extension_of(path) == "jp2":
        with suppress(OSError), files._storage.open_start(path) as file:
            start = file.read(_WITHIN_BYTES)
            return any(mark in start for mark in _IN_JPEG_2000)
    return False


def _is_beside(path: Path) -> bool:
    """For GDAL, an auxiliary file overrides a TIFF's own tags, and a world file does not."""
    if (auxiliary := Path(f"{path}.aux.xml")).is_file():
        notes = auxiliary.read_bytes()
        if any(mark in notes for mark in _IN_AUXILIARY_FILE):
            return True
    kind = path.suffix[1:]
    endings = (f".{kind[:1]}{kind[-1:]}w", f".{kind}w", ".wld")
    world_files = [
        path.with_suffix(case(end)) for end in endings for case in (str.lower, str.upper)
    ]
    return any(map(Path.is_file, world_files)) and not _has_own_transform(path)


def _has_own_transform(path: Path) -> bool:
    with suppress(Exception), ignoring_log("tifffile", "."), tifffile.TiffFile(path) as tiff:
        return any(code in tiff.pages.first.tags for code in _TRANSFORM_TAGS)
    return False


def _geotags_by_gdal(files: ImageFiles, path: str) -> tuple[tuple, ...]:
    """GDAL writes the position into a GeoTIFF of one pixel, whose tags are then taken."""
    import rasterio

    if Path(path).is_file():  # By name, for the sake of the files beside it.
        source: Path | io.BytesIO = Path(path).absolute()
    else:
        with files._storage.open(path, files.max_bytes) as file:
            source = io.BytesIO(file.read())
    with warnings.catch_warnings(), rasterio.MemoryFile() as memory:
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(source) as scene:
            points, crs = scene.gcps
            place = {"gcps": points} if points else {"transform": scene.transform}
            place |= {"crs": crs or scene.crs, "rpcs": scene.rpcs}
            memory.open("GTiff", 1, 1, 1, dtype="uint8", **place).close()
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return geotags(tiff.pages.first)

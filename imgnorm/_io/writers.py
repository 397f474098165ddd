"""The files that the command line writes: where they may go, and what results record."""

import errno
import gzip
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import tifffile

from imgnorm._core.messages import report
from imgnorm._formats.atomic import atomic_write
from imgnorm._io.decoders.nifti import unzipped
from imgnorm._io.decoders.tiff import NODATA_TAG, geotags
from imgnorm._io.errors import ignoring_log
from imgnorm._io.image_files import ImageFiles, storage_of
from imgnorm._io.names import extension_of, folder_of, is_url, without_query
from imgnorm._io.raster import Declared
from imgnorm._io.streaming import stored_order

Write = Callable[[Path, np.ndarray, "Note", Declared], None]

SOFTWARE = "imgnorm"

# The header's other fields describe the stored values, or are free text that may name a person.
_GEOMETRY = (
    "pixdim", "xyzt_units", "toffset", "qform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z",
)  # fmt: skip
_NOTE = re.compile(rb'\{"%b": [^\0]*' % SOFTWARE.encode())
_NOTE_WITHIN_BYTES = 1 << 15

_SUBFILE_TYPE_TAG, _GDAL_METADATA_TAG = 254, 42112
_MASK_PAGE = 4
_CLASSIC_TIFF_BYTES = 2**32 - 2**28

_AUXILIARY = ".aux.xml"
_IN_AUXILIARY_FILE = (b"<GeoTransform", b"<GCPList", b"<SRS")
_IN_JPEG_2000 = (b"uuid\xb1\x4b\xf8\xbd", b"gml.root-instance")  # GeoJP2 and GMLJP2.
_WITHIN_BYTES = 1 << 16
_TRANSFORM_TAGS = (33922, 34264)


def check_spares_inputs(outputs: Iterable[Path], inputs: Iterable[str]) -> None:
    """Files are compared, not names, so links and letter case cannot hide an input."""
    existing = {identity: path for path in outputs if (identity := _identity(path))}
    for path in inputs if existing else ():
        if (identity := _identity(path)) in existing:
            raise ValueError(
                f"Writing {existing[identity]} would overwrite the input {path}. "
                "Choose an output outside the folders that are read."
            )


def _identity(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (a Path per file is slow)
        return status.st_dev, status.st_ino
    return None


@contextmanager
def all_or_none(output: Path, names: list[Path], *, overwrite: bool) -> Iterator[Write]:
    """Yield a function that writes images under these names. They appear once all is well."""
    for path in (output / name for name in names):
        if path.is_dir() or (os.path.lexists(path) and not overwrite):
            cure = "Move it away" if path.is_dir() else "To replace it, pass --overwrite"
            raise FileExistsError(f"{path} exists. {cure}, or choose another folder for -o.")
    for folder in {_nearest(output / parent) for parent in {Path(), *(n.parent for n in names)}}:
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise OSError(
                f"Cannot write into {folder}: it is a file, or read-only. Choose another."
            )
    with TemporaryDirectory(prefix=".imgnorm-", dir=_nearest(output)) as staged:

        def write(name: Path, image: np.ndarray, note: Note, declared: Declared) -> None:
            is_nifti = declared.nifti_header is not None and is_nifti_name(name.name)
            write_file = _write_nifti if is_nifti else _write_tiff
            try:
                Path(staged, name.parent).mkdir(parents=True, exist_ok=True)
                write_file(staged / name, image, note, declared)
            except OSError as error:  # It would name the hidden file.
                cause = error.strerror or error.__cause__
                raise OSError(f"Cannot write {output / name}: {cause}") from error

        yield write
        for name in names:
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(Path(staged, name), output / name)


def _nearest(path: Path) -> Path:
    return next(filter(os.path.lexists, (path, *path.parents)))


class Origin(NamedTuple):
    """What normalising loses of an image. The defaults are for a file from elsewhere."""

    dtype: str | None = None
    grey: bool = False
    nodata: float | None = None
    physical: bool | None = None  # A scan's channels are not colours, so they keep their order.
    max_value: float | None = None  # If the file declared a bit depth.
    scales: tuple[tuple[float, float], ...] | None = None

    @classmethod
    def of(cls, image: np.ndarray, declared: Declared) -> "Origin":
        kept = (declared.is_physical, declared.max_value, declared.scales)
        return cls(image.dtype.name, len(image) == 1, _nodata_of(image, declared.nodata), *kept)


class Note(NamedTuple):
    """What a result records. It is never a path, which could name a patient."""

    origin: Origin | None = None  # Only if it is normalised.
    normalizer: str | None = None  # A fingerprint, which the oldest results lack.

    @property
    def text(self) -> str:
        origin = self.origin and self.origin._asdict()
        return json.dumps({SOFTWARE: origin, "normalizer": self.normalizer})

    @classmethod
    def parse(cls, text: str | bytes) -> "Note":
        fields = json.loads(text or "{}")
        origin = fields.get(SOFTWARE)
        return cls(origin and Origin(**origin), fields.get("normalizer"))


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


def is_nifti_name(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def _write_nifti(path: Path, image: np.ndarray, note: Note, declared: Declared) -> None:
    import nibabel

    source_header = declared.nifti_header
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
    is_zipped = path.suffix.lower() == ".gz"
    with (
        atomic_write(path) as file,
        gzip.GzipFile("", "wb", 1, file, mtime=0) if is_zipped else nullcontext(file) as stream,
    ):
        kind(voxels, None, header, dtype=voxels.dtype).to_stream(stream)


def _write_tiff(path: Path, image: np.ndarray, note: Note, declared: Declared) -> None:
    """Masked pixels are declared, by a nodata value if there is one, or else by a mask."""
    values, missing, valid = np.ma.getdata(image), np.ma.getmask(image), None
    extra = [*declared.geotags]
    if declared.nodata is not None:
        np.copyto(values, declared.nodata, casting="unsafe", where=missing)
        extra.append((NODATA_TAG, "s", 0, repr(declared.nodata)))
    elif missing.any() and values.ndim == 3:
        valid = ~np.ma.getmaskarray(image)
    if any(tuple(pair) != (1, 0) for pair in declared.scales or ()):
        items = "".join(
            f'<Item name="{role.upper()}" sample="{band}" role="{role}">{float(value)}</Item>'
            for band, pair in enumerate(declared.scales or ())
            for role, value in zip(("scale", "offset"), pair, strict=True)
        )
        extra.append((_GDAL_METADATA_TAG, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"))

    tags: dict[str, Any] = {"metadata": None, "photometric": "minisblack", "extratags": extra}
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
        span = tiff.write(
            values, software=SOFTWARE, description=note.text, returnoffset=True, **tags
        )
        file.flush()
        if span and os.fstat(file.fileno()).st_size < sum(span):  # NumPy's tofile can miss this.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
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


def notes_in(files: ImageFiles) -> dict[str, Note]:
    """Of those that ``apply`` wrote."""
    notes = {}
    for path in _in_stored_order(files):
        with suppress(OSError):  # Decoding the file will report it.
            if is_nifti_name(without_query(path)):
                with storage_of(files).open(path, files.max_bytes) as file:
                    if found := _NOTE.search(unzipped(file).read(_NOTE_WITHIN_BYTES)):
                        notes[path] = Note.parse(found[0])
            elif extension_of(path) in ("tif", "tiff"):
                with _first_page(files, path) as page:
                    if page.software == SOFTWARE:
                        notes[path] = Note.parse(page.description)
    return notes


def _in_stored_order(files: ImageFiles) -> list[str]:
    return [files.paths[index] for index in stored_order(files) or range(len(files))]


@contextmanager
def _first_page(files: ImageFiles, path: str) -> Iterator[tifffile.TiffPage]:
    with (
        ignoring_log("tifffile", "."),  # Decoding the file will say it again.
        storage_of(files).open(path, files.max_bytes) as file,
        tifffile.TiffFile(file, name="a.tif") as tiff,
    ):
        yield tiff.pages.first


def positions_outside_tags(files: ImageFiles, on_mismatch: str) -> dict[str, tuple[tuple, ...]]:
    """As TIFF tags, for each scene that has its position in JPEG 2000's boxes or in a sidecar."""
    positions, without_sidecars = {}, set()
    for path in _in_stored_order(files):
        kind = (folder_of(path), extension_of(path))
        sidecars = {} if kind in without_sidecars else _position_sidecars(files, path)
        if is_url(path) and not sidecars:  # A look is a request, so one file speaks for its kind.
            without_sidecars.add(kind)
        if sidecars or _is_in_boxes(files, path):
            try:
                positions[path] = _geotags_by_gdal(files, path, sidecars)
            except ImportError:
                report(
                    on_mismatch,
                    f"The position of {path} would be lost. Keeping it needs rasterio, from the "
                    'geo extra: in a clone of imgnorm, run pip install ".[geo]".',
                )
                break
    return positions


def _is_in_boxes(files: ImageFiles, path: str) -> bool:
    if extension_of(path) == "jp2":
        with suppress(OSError), storage_of(files).open_start(path) as file:
            start = file.read(_WITHIN_BYTES)
            return any(mark in start for mark in _IN_JPEG_2000)
    return False


def _position_sidecars(files: ImageFiles, path: str) -> dict[str, bytes]:
    """By their endings. For GDAL, all but a world file override a TIFF's own tags."""
    if without_query(path) != path:  # A signature is for one file.
        return {}
    storage, kind = storage_of(files), extension_of(path)
    stem = path[: -len(kind) - 1] if kind else path
    world = (f".{kind[:1]}{kind[-1:]}w", f".{kind}w", ".wld", ".tab")
    found = {
        ending: content
        for lower in (*world, ".rpb", "_rpc.txt")
        for ending in (lower, lower.upper())
        if (content := storage.read_sidecar(stem, files.max_bytes, ending))
        and (lower != ".tab" or content.startswith(b"!table"))  # MapInfo's, and no other table.
    }
    if found:
        with suppress(OSError), _first_page(files, path) as page:
            if any(code in page.tags for code in _TRANSFORM_TAGS):
                found = {end: text for end, text in found.items() if end.lower() not in world}
    notes = storage.read_sidecar(path, files.max_bytes, _AUXILIARY) or b""
    has_position = any(mark in notes for mark in _IN_AUXILIARY_FILE)
    return found | ({f".{kind}{_AUXILIARY}": notes} if has_position else {})


def _geotags_by_gdal(files: ImageFiles, path: str, sidecars: dict[str, bytes]) -> tuple[tuple, ...]:
    """GDAL reads a copy, and writes the position into a GeoTIFF of one pixel, for its tags."""
    import rasterio

    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        copy, pixel = Path(folder, f"scene.{extension_of(path)}"), Path(folder, "pixel.tif")
        with copy.open("wb") as target, storage_of(files).open(path, files.max_bytes) as file:
            shutil.copyfileobj(file, target)
        for ending, content in sidecars.items():
            Path(folder, f"scene{ending}").write_bytes(content)
        try:
            scene = rasterio.open(copy)
        except rasterio.RasterioIOError:  # Not a format of GDAL's, or decoding will report it.
            return ()
        with scene:
            points, crs = scene.gcps
            place = {"gcps": points} if points else {"transform": scene.transform}
            place |= {"crs": crs or scene.crs, "rpcs": scene.rpcs}
            rasterio.open(pixel, "w", "GTiff", 1, 1, 1, dtype="uint8", **place).close()
        with tifffile.TiffFile(pixel) as tiff:
            return geotags(tiff.pages.first)

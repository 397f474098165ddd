"""The position of a scene that keeps it outside the tags of a TIFF, which takes GDAL to read."""

import io
import warnings
from contextlib import suppress
from pathlib import Path

import tifffile

from imgnorm import ImageFiles
from imgnorm._core.warnings import DataWarning, warn
from imgnorm._formats.images import stored_order
from imgnorm._formats.images.decoders.geotiff import geotags
from imgnorm._formats.images.decoders.quiet import ignoring_log
from imgnorm._formats.images.names import extension_of

_IN_AUXILIARY_FILE = (b"<GeoTransform", b"<GCPList", b"<SRS")
_IN_JPEG_2000 = (b"uuid\xb1\x4b\xf8\xbd", b"gml.root-instance")  # GeoJP2 and GMLJP2.
_WITHIN_BYTES = 1 << 16
_TRANSFORM_TAGS = (33922, 34264)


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

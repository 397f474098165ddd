"""The position of a scene that keeps it outside the tags of a TIFF, which takes GDAL to read."""

import io
import warnings
from pathlib import Path

import tifffile

from imgnorm._core.warnings import DataWarning, warn
from imgnorm._formats.images.decoders.geotiff import geotags

_WORLD_FILES = (".wld", ".tfw", ".jgw", ".pgw", ".j2w")
_IN_AUXILIARY_FILE = (b"<GeoTransform", b"<GCPList")
_IN_JPEG_2000 = (b"uuid\xb1\x4b\xf8\xbd", b"gml.root-instance")  # GeoJP2 and GMLJP2.


def _is_positioned_elsewhere(path: str) -> bool:
    """Whether a file on disk has a position in JPEG 2000's boxes, or in a file beside it."""
    file = Path(path)
    return (
        (file.suffix.lower() == ".jp2" and _holds_any(file, _IN_JPEG_2000))
        or _holds_any(Path(f"{path}.aux.xml"), _IN_AUXILIARY_FILE)
        or any(file.with_suffix(suffix).is_file() for suffix in _WORLD_FILES)
    )


def positioned_among(paths: list[str]) -> set[str]:
    """The files for ``geotags_by_gdal``: none, and a warning, if rasterio is missing."""
    found = [path for path in paths if _is_positioned_elsewhere(path)]
    try:
        if found:
            import rasterio  # noqa: F401
    except ImportError:
        warn(
            f"{found[0]} has a position outside TIFF tags. Keeping that needs rasterio, from the "
            'geo extra. In a clone of imgnorm, run: pip install ".[geo]"',
            DataWarning,
        )
        return set()
    return set(found)


def geotags_by_gdal(path: str) -> tuple[tuple, ...]:
    """GDAL writes the position into a GeoTIFF of one pixel, whose tags are then taken."""
    import rasterio

    with warnings.catch_warnings(), rasterio.MemoryFile() as memory:
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(Path(path).resolve()) as scene:
            points, crs = scene.gcps
            place = {"gcps": points} if points else {"transform": scene.transform}
            memory.open("GTiff", 1, 1, 1, crs or scene.crs, dtype="uint8", **place).close()
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return geotags(tiff.pages.first)


def _holds_any(path: Path, marks: tuple[bytes, ...]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return any(mark in start for mark in marks)

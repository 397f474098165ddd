"""Finding a scene's position where it is not in TIFF tags, so that ``apply`` can keep it.

The position may be in a sidecar, which is a small file beside the image, or in a box of a JPEG 2000
file. GDAL knows how to read all of those, so this module only finds the files that need it.
"""

import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tifffile

from imgnorm._core.messages import report
from imgnorm._io.decoders.tiff import geotags
from imgnorm._io.image_files import ImageFiles, storage_of
from imgnorm._io.names import extension_of, folder_of, is_url, split_query
from imgnorm._io.result_notes import first_tiff_page, paths_in_stored_order

Tags = tuple[tuple, ...]  # In the form of tifffile's extratags.

_AUXILIARY_SUFFIX = ".aux.xml"
_AUXILIARY_POSITION_MARKS = (b"<GeoTransform", b"<GCPList", b"<SRS")
_RPC_SUFFIXES = (".rpb", "_rpc.txt")  # A satellite's camera model.
_JPEG_2000_POSITION_MARKS = (b"uuid\xb1\x4b\xf8\xbd", b"gml.root-instance")  # GeoJP2, GMLJP2.
_JPEG_2000_HEADER_BYTES = 1 << 16  # The boxes usually come before the pixels.
_TRANSFORM_TAGS = (33922, 34264)  # Tie points, and a transformation matrix.


def positions_outside_tags(files: ImageFiles, on_mismatch: str) -> dict[str, Tags]:
    """Return TIFF tags for each file that has its position in a sidecar or a JPEG 2000 box."""
    positions = {}
    kinds_without_sidecars = set()
    for path in paths_in_stored_order(files):
        kind = (folder_of(path), extension_of(path))
        sidecars = {}
        if kind not in kinds_without_sidecars:
            sidecars = _read_position_sidecars(files, path)
        if is_url(path) and not sidecars:
            # Looking takes a dozen requests, so one file speaks for its folder and format.
            kinds_without_sidecars.add(kind)
        if not (sidecars or _has_position_box(files, path)):
            continue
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


def _has_position_box(files: ImageFiles, path: str) -> bool:
    """Tell whether the file is a JPEG 2000 whose header holds a position."""
    if extension_of(path) != "jp2":
        return False
    try:
        with storage_of(files).open_start(path) as file:
            header = file.read(_JPEG_2000_HEADER_BYTES)
    except OSError:  # Decoding the file will report it.
        return False
    return any(mark in header for mark in _JPEG_2000_POSITION_MARKS)


def _read_position_sidecars(files: ImageFiles, path: str) -> dict[str, bytes]:
    """Read the sidecars that GDAL would take a position from, by what follows the image's stem."""
    extension = extension_of(path)
    stem, query = split_query(path)
    if extension:
        stem = stem[: -len(f".{extension}")]
    stem += query  # A signature may open the sidecars too.

    # The world file of a.tif may be a.tfw, a.tifw or a.wld. MapInfo's a.tab does the same job.
    world_suffixes = (f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld", ".tab")
    sidecars = _read_sidecars(files, stem, world_suffixes)
    # GDAL prefers a TIFF's own tags to a world file, but the other sidecars to the tags.
    if sidecars and _has_transform_tags(files, path):
        sidecars = {}
    sidecars |= _read_sidecars(files, stem, _RPC_SUFFIXES)

    auxiliary = storage_of(files).read_sidecar(path, files.max_bytes, _AUXILIARY_SUFFIX)
    if auxiliary and any(mark in auxiliary for mark in _AUXILIARY_POSITION_MARKS):
        sidecars[f".{extension}{_AUXILIARY_SUFFIX}"] = auxiliary
    return sidecars


def _read_sidecars(files: ImageFiles, stem: str, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    """Read the files that are named ``stem`` and one of the suffixes, in lower or upper case."""
    sidecars = {}
    for suffix in suffixes:
        for spelling in (suffix, suffix.upper()):
            content = storage_of(files).read_sidecar(stem, files.max_bytes, spelling)
            if not content:
                continue
            if suffix == ".tab" and not content.startswith(b"!table"):
                continue  # It is some other table than MapInfo's.
            sidecars[spelling] = content
    return sidecars


def _has_transform_tags(files: ImageFiles, path: str) -> bool:
    """Tell whether the file is a TIFF whose own tags place it on the map."""
    with suppress(OSError), first_tiff_page(files, path) as page:
        return any(code in page.tags for code in _TRANSFORM_TAGS)
    return False


def _geotags_by_gdal(files: ImageFiles, path: str, sidecars: dict[str, bytes]) -> Tags:
    """Have GDAL read a file's position, and return it as the tags that GDAL would write."""
    import rasterio

    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)

        # GDAL gets a copy, since the file may be in an archive or on a server.
        copy = Path(folder, f"scene.{extension_of(path)}")
        with copy.open("wb") as target, storage_of(files).open(path, files.max_bytes) as file:
            shutil.copyfileobj(file, target)
        for suffix, content in sidecars.items():
            Path(folder, f"scene{suffix}").write_bytes(content)

        try:
            scene = rasterio.open(copy)
        except rasterio.RasterioIOError:  # Not a format of GDAL's, or decoding will report it.
            return ()
        with scene:
            control_points, control_crs = scene.gcps
            position = {"crs": control_crs or scene.crs, "rpcs": scene.rpcs}
            if control_points:
                position["gcps"] = control_points
            else:
                position["transform"] = scene.transform

        # A GeoTIFF of one pixel is enough to get the tags.
        pixel = Path(folder, "pixel.tif")
        size = {"width": 1, "height": 1, "count": 1}
        rasterio.open(pixel, "w", driver="GTiff", dtype="uint8", **size, **position).close()
        with tifffile.TiffFile(pixel) as tiff:
            return geotags(tiff.pages.first)

"""``imgnorm apply``."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from imgnorm import ImageFiles
from imgnorm._cli import nifti, position, provenance, tiff
from imgnorm._cli.converter import Converter
from imgnorm._cli.destinations import plan_destinations
from imgnorm._cli.messages import counted, progress_bar
from imgnorm._cli.normalizers import open_normalizer
from imgnorm._cli.notes import Note, Origin
from imgnorm._core.messages import Message, message_of
from imgnorm._formats.images import Declared, decode_files, stored_order


def run(*, source: str, paths: list[str], output: str, inverse: bool, **reading: Any) -> str:
    normalizer = open_normalizer(source)
    if inverse and not hasattr(normalizer, "inverse_transform"):
        raise ValueError(f"{source} is a {type(normalizer).__name__}, which has no inverse.")
    converter = Converter(normalizer)
    files = ImageFiles(paths, **reading)
    destinations = plan_destinations(paths, files, Path(output).expanduser())
    files = files._subset(list(destinations))
    notes = provenance.notes_in(files)
    provenance.warn_of_mistakes(notes, destinations, converter.fingerprint, inverse)
    positions = position.outside_tiff_tags(files)

    n_threads, order = converter.backend.thread_count(), stored_order(files)
    with (
        closing(decode_files(files, n_threads, piecewise=False, order=order)) as decoded,
        progress_bar("Writing", len(files)) as bar,
    ):
        for path, image, declared in decoded:
            assert isinstance(image, np.ndarray)  # Nothing is skipped, or read in pieces.
            declared = declared._replace(geotags=positions.get(path) or declared.geotags)
            note = Note(None, provenance.address_of(path), converter.fingerprint)
            try:
                if inverse:
                    origin = notes.get(path, Note()).origin or Origin()
                    result, nodata = _restore(converter, image, declared, origin, path)
                else:
                    note = note._replace(origin=Origin.of(image, declared))
                    result, nodata = _normalise(converter, image, declared, path)
                _write(destinations[path], result, nodata, note, declared)
            except ValueError as error:
                if path in str(error):
                    raise
                raise ValueError(Message(f"{path}: ", message_of(error))) from error
            bar.update()
    return f"Wrote {counted(len(files), 'image')}"


def _normalise(
    converter: Converter, image: np.ndarray, declared: Declared, path: str
) -> tuple[np.ndarray, float | None]:
    """The result, and its nodata value. GDAL counts a scene's NaN unless it is declared."""
    values = converter.normalise(image, declared, path)
    missing = np.isnan(values)
    is_marked = np.ma.isMaskedArray(image) or bool(declared.geotags and missing.any())
    if converter.fill_value is None:
        return values, math.nan if is_marked else None
    values[missing] = converter.fill_value
    return np.ma.MaskedArray(values, missing & bool(declared.geotags)), None


def _restore(
    converter: Converter, values: np.ndarray, declared: Declared, origin: Origin, path: str
) -> tuple[np.ndarray, float | None]:
    """The image, and its nodata value: NaN for floats that had marked their gaps with a mask."""
    image = converter.restore(values, declared, origin, path)
    if origin.nodata is None and np.ma.isMaskedArray(values) and np.isnan(image).any():
        return image, math.nan
    return image, origin.nodata


def _write(
    path: Path, image: np.ndarray, nodata: float | None, note: Note, declared: Declared
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if declared.nifti_header is not None and path.name.lower().endswith(nifti.SUFFIXES):
        nifti.write(path, image, note, declared.nifti_header)
    else:
        tiff.write(path, image, nodata, note, declared.geotags)

"""``imgnorm apply``."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from imgnorm import ImageFiles
from imgnorm._cli import provenance, tiff
from imgnorm._cli.converter import Converter
from imgnorm._cli.destinations import plan_destinations
from imgnorm._cli.messages import counted, progress_bar
from imgnorm._cli.normalizers import open_normalizer
from imgnorm._core.messages import Message, message_of
from imgnorm._formats.images import decode_files, stored_order


def run(*, source: str, paths: list[str], output: str, inverse: bool, **reading: Any) -> str:
    normalizer = open_normalizer(source)
    if inverse and not hasattr(normalizer, "inverse_transform"):
        raise ValueError(f"{source} is a {type(normalizer).__name__}, which has no inverse.")
    converter = Converter(normalizer)
    convert = _restore if inverse else _normalise
    files = ImageFiles(paths, **reading)
    destinations = plan_destinations(paths, files, Path(output).expanduser())
    files = files._subset(list(destinations))
    notes = provenance.notes_in(files)
    provenance.warn_of_mistakes(notes, destinations, converter.fingerprint, inverse)

    n_threads, order = converter.backend.thread_count(), stored_order(files)
    with (
        closing(decode_files(files, n_threads, piecewise=False, order=order)) as decoded,
        progress_bar("Writing", len(files)) as bar,
    ):
        for path, image in decoded:
            assert isinstance(image, np.ndarray)  # Nothing is skipped, or read in pieces.
            try:
                convert(converter, path, image, notes.get(path, tiff.Note()), destinations[path])
            except ValueError as error:
                if path in str(error):
                    raise
                raise ValueError(Message(f"{path}: ", message_of(error))) from error
            bar.update()
    return f"Wrote {counted(len(files), 'image')}"


def _normalise(
    converter: Converter, path: str, image: np.ndarray, earlier: tiff.Note, destination: Path
) -> None:
    note = tiff.Note(tiff.Origin.of(image), provenance.address_of(path), converter.fingerprint)
    tiff.write_normalised(destination, converter.normalise(image, path), note)


def _restore(
    converter: Converter, path: str, values: np.ndarray, earlier: tiff.Note, destination: Path
) -> None:
    origin = earlier.origin or tiff.Origin()
    note = tiff.Note(None, provenance.address_of(path), converter.fingerprint)
    tiff.write_restored(destination, converter.restore(values, origin, path), origin.nodata, note)

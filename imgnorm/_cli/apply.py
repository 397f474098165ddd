"""``imgnorm apply``."""

from contextlib import closing
from pathlib import Path

import numpy as np

from imgnorm import ImageFiles
from imgnorm._cli import tiff
from imgnorm._cli.converter import Converter
from imgnorm._cli.destinations import plan_destinations
from imgnorm._cli.messages import counted, progress_bar
from imgnorm._cli.normalizers import open_normalizer
from imgnorm._core.messages import Message, message_of
from imgnorm._formats.images import decode_files


def run(*, source: str, paths: list[str], output: str, inverse: bool) -> str:
    normalizer = open_normalizer(source)
    if inverse and not hasattr(normalizer, "inverse_transform"):
        raise ValueError(f"{source} is a {type(normalizer).__name__}, which has no inverse.")
    converter = Converter(normalizer)
    convert = _restore if inverse else _normalise
    files = ImageFiles(paths)
    destinations = plan_destinations(paths, files.paths, Path(output).expanduser())
    files = files._subset(list(destinations))

    with (
        closing(decode_files(files, converter.backend.thread_count(), piecewise=False)) as decoded,
        progress_bar("Writing", len(files)) as bar,
    ):
        for path, image in decoded:
            assert isinstance(image, np.ndarray)  # Nothing is skipped, or read in pieces.
            try:
                convert(converter, path, image, destinations[path])
            except ValueError as error:
                if path in str(error):
                    raise
                raise ValueError(Message(f"{path}: ", message_of(error))) from error
            bar.update()
    return f"Wrote {counted(len(files), 'image')}"


def _normalise(converter: Converter, path: str, image: np.ndarray, destination: Path) -> None:
    tiff.write_normalised(destination, converter.normalise(image, path), tiff.Origin.of(image))


def _restore(converter: Converter, path: str, values: np.ndarray, destination: Path) -> None:
    origin = tiff.read_origin(path)
    tiff.write_restored(destination, converter.restore(values, origin, path), origin.nodata)

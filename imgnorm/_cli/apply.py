"""``imgnorm apply``."""

import hashlib
import math
import os
import re
import unicodedata
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from imgnorm import ImageFiles
from imgnorm._backends.backend import Backend
from imgnorm._cli.files import check_spares_inputs, check_writable, open_normalizer
from imgnorm._cli.messages import counted, progress_bar
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, arithmetic_type
from imgnorm._core.formula import Formula, Options
from imgnorm._core.messages import DataWarning, Message, message_of, warn
from imgnorm._engine.transform import Plan
from imgnorm._estimators.base import Transformer, plan_of
from imgnorm._io import Declared, decode_files, stored_order
from imgnorm._io.names import is_archive, is_url, without_query
from imgnorm._io.writers import (
    SUFFIXES,
    Note,
    Origin,
    outside_tiff_tags,
    read_nifti_note,
    read_tiff_note,
    write_nifti,
    write_tiff,
)
from imgnorm._sources.array import ArraySource
from imgnorm._sources.files import PictureSource, colour_of

_SUFFIX = ".tif"


class Converter:
    """Images are (C, H, W) or (C, D, H, W), and RGB. Results are floats in the model's order."""

    def __init__(self, normalizer: Transformer) -> None:
        formula = plan_of(normalizer).formula
        saved, fill_value = formula.options, formula.options.fill_value
        if fill_value is not None and saved.dtype in IMAGE_TYPES:  # It is in the output's units.
            fill_value /= INTEGER_RANGES[saved.dtype][1]
        self._narrowest = "float64" if saved.dtype == "float64" else "float32"
        self.fill_value = fill_value
        self._formula = replace(
            formula, options=Options(nodata=saved.nodata, on_mismatch=saved.on_mismatch)
        )
        self.fingerprint = _fingerprint(formula)
        self.backend = Backend.checked("numpy", None, None)
        self._forward, self._inverse = cache(self._forward_plan), cache(self._inverse_plan)

    def normalise(self, image: np.ndarray, declared: Declared, name: str) -> np.ndarray:
        """Missing pixels are NaN, not yet ``fill_value``."""
        layout = _layout_of(image)
        plan = self._forward(arithmetic_type(image.dtype.name, self._narrowest), layout)
        return PictureSource.of_file(image, declared, layout, name).apply(plan)

    def restore(
        self, values: np.ndarray, declared: Declared, origin: Origin, name: str
    ) -> np.ndarray:
        """The image, masked where its own values could not say that a pixel is missing."""
        if values.dtype.kind != "f":
            raise ValueError(
                f"{name} is {values.dtype.name}, but normalised images are floats. "
                "Give --inverse the folder that apply wrote."
            )
        values, layout = np.ma.filled(values, np.nan), _layout_of(values)
        image = ArraySource(values, layout, name).apply(self._inverse(origin.dtype, layout))
        missing = np.isnan(values[..., ::-1] if self._formula.mirror else values)
        holds_nodata = self._formula.options.nodata_in(image.dtype.name) is not None
        if origin.nodata is not None or not (holds_nodata or image.dtype.kind == "f"):
            image = np.ma.MaskedArray(image, missing)
        is_physical = declared.is_physical if origin.physical is None else origin.physical
        colour = colour_of(image.shape, is_physical)
        if order := self._formula.units.channel_order(len(image), colour):
            image = image[np.argsort(order)]
        return image[:1] if origin.grey else image

    def _forward_plan(self, dtype: str, layout: str) -> Plan:
        options = self._formula.options._replace(dtype=dtype, layout=layout)
        return Plan(replace(self._formula, options=options), self.backend)

    def _inverse_plan(self, dtype: str | None, layout: str) -> Plan:
        """It keeps the model's order: ``input_order`` is that of arrays, not of files."""
        units = self._formula.units._replace(model_order=None, input_order=None)
        options = self._formula.options._replace(layout=layout)
        formula = replace(self._formula, units=units, options=options)
        return Plan(formula, self.backend, inverse=True, inverse_type=dtype)


def run(*, source: str, paths: list[str], output: str, inverse: bool, **reading: Any) -> str:
    normalizer = open_normalizer(source)
    if inverse and not hasattr(normalizer, "inverse_transform"):
        raise ValueError(f"{source} is a {type(normalizer).__name__}, which has no inverse.")
    converter = Converter(normalizer)
    files = ImageFiles(paths, **reading)
    destinations = plan_destinations(paths, files, Path(output).expanduser())
    files = files._subset(list(destinations))
    notes = notes_in(files)
    warn_of_mistakes(notes, destinations, converter.fingerprint, inverse)
    positions = outside_tiff_tags(files)

    n_threads, order = converter.backend.thread_count(), stored_order(files)
    with (
        closing(decode_files(files, n_threads, piecewise=False, order=order)) as decoded,
        progress_bar("Writing", len(files)) as bar,
    ):
        for path, image, declared in decoded:
            assert isinstance(image, np.ndarray)  # Nothing is skipped, or read in pieces.
            declared = declared._replace(geotags=positions.get(path) or declared.geotags)
            note = Note(None, address_of(path), converter.fingerprint)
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
    if declared.nifti_header is not None and path.name.lower().endswith(SUFFIXES):
        write_nifti(path, image, note, declared.nifti_header)
    else:
        write_tiff(path, image, nodata, note, declared.geotags)


def _layout_of(image: np.ndarray) -> str:
    return "NCHW" if image.ndim == 3 else "NCDHW"


def _fingerprint(formula: Formula) -> str:
    """The same for normalisers that give the same numbers, however they were saved."""
    units, own = formula.units, formula.per_image
    words = (units.max_value == "auto", units.model_order, own and own.method, formula.mirror)
    numbers = [formula.mean, formula.std, formula.mean_image, formula.offset, formula.scale]
    numbers += [*(formula.clip or ()), units.model_max_value, *(own.percentiles if own else ())]
    numbers.append(None if units.max_value == "auto" else units.max_value)
    digest = hashlib.sha256(repr(words).encode())
    for each in numbers:
        digest.update(b"-" if each is None else np.asarray(each, "<f8").tobytes())
    return digest.hexdigest()[:16]


def plan_destinations(sources: list[str], files: ImageFiles, output: Path) -> dict[str, Path]:
    """A file of its own under ``output`` for each of the ``files`` that ``sources`` stand for."""
    places = {_place(path): path for path in files.paths}  # One listed twice is written once.
    folders = {
        folder for parent in {p.parent for p in places} for folder in (parent, *parent.parents)
    }
    root = os.path.commonpath([_folder_of(source, folders) for source in sources])
    names = {Path(os.path.relpath(place, root)): path for place, path in places.items()}
    for name, path in names.items():
        if os.pardir in name.parts or name.anchor or not name.name:
            raise ValueError(
                f"{path} leads outside {root}, so its result would be outside {output}. Write the "
                "glob without '..', or leave the file out with --exclude."
            )

    # a.jpg gives a.tif, but beside a.png it gives a.jpg.tif.
    claims = Counter(_folded(_result_name(name)) for name in names)
    destinations = {}
    for name, path in names.items():
        short = _result_name(name)
        destinations[path] = output / (short if claims[_folded(short)] == 1 else f"{name}{_SUFFIX}")

    _check_distinct(destinations)
    check_spares_inputs(destinations.values(), files._every_file())
    for destination in destinations.values():
        if destination.exists() and not note_at(destination):
            raise FileExistsError(
                f"{destination} exists, and imgnorm did not write it. "
                "Move it away, or choose another folder for -o."
            )
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"-o takes a folder, but {output} is a file.")
    output.mkdir(parents=True, exist_ok=True)
    check_writable(output / f"any{_SUFFIX}")
    return destinations


def _result_name(name: Path) -> Path:
    return name if name.name.lower().endswith(SUFFIXES) else name.with_suffix(_SUFFIX)


def _place(path: str) -> Path:
    """An absolute path. A URL counts as one that starts with its host."""
    if is_url(path):
        path = "/" + address_of(path).partition("://")[2].lstrip("/")
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links keep their names)


def _folder_of(source: str, folders: set[Path]) -> Path:
    """A folder or an archive itself, a file's folder, or a glob up to its wildcards."""
    place = _place(source)
    is_local = not is_url(source)
    return next(
        folder
        for folder in (place, *place.parents)
        if folder in folders or (is_local and folder.is_dir()) or _is_archive_file(folder)
    )


def _is_archive_file(path: Path) -> bool:
    return is_archive(path.name) and path.is_file()


def _folded(path: Path | str) -> str:
    """Names that some file systems take for one."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _check_distinct(destinations: dict[str, Path]) -> None:
    owners: dict[str, str] = {}
    for path, destination in destinations.items():
        owner = owners.setdefault(_folded(os.path.realpath(destination)), path)
        if owner != path:
            raise ValueError(
                f"{owner} and {path} would both be written to {destination}. Rename one of them."
            )


def address_of(path: str) -> str:
    """A name that holds in any folder, without a URL's password or signature."""
    if is_url(path):
        return re.sub(r"://[^/]*@", "://", without_query(path))
    return os.path.realpath(path)


def notes_in(files: ImageFiles) -> dict[str, Note]:
    """Of those that ``apply`` wrote."""
    notes = {}
    for index in stored_order(files) or range(len(files)):
        path = files.paths[index]
        if without_query(path).lower().endswith((".tif", ".tiff", *SUFFIXES)):
            # Decoding the file will report an error.
            with suppress(OSError), files._storage.open(path, files.max_bytes) as file:
                if note := _read_note(file, without_query(path)):
                    notes[path] = note
    return notes


def note_at(path: Path) -> Note | None:
    """None unless there is a file that ``apply`` wrote."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return _read_note(file, path.name)


def _read_note(file: BinaryIO, name: str) -> Note | None:
    return read_nifti_note(file) if name.lower().endswith(SUFFIXES) else read_tiff_note(file)


def warn_of_mistakes(
    notes: dict[str, Note], destinations: dict[str, Path], fingerprint: str, inverse: bool
) -> None:
    normalised = [path for path, note in notes.items() if note.origin]
    if inverse:
        _warn_of_first(
            [path for path in normalised if notes[path].normalizer not in (None, fingerprint)],
            "was written with another normaliser, so this one will not bring its pixels back. "
            "Give the one that wrote it.",
        )
    else:
        _warn_of_first(normalised, "is normalised already. To undo that instead, pass --inverse.")

    replaced = []
    for path, destination in destinations.items():
        note = note_at(destination)
        if note and note.source not in (None, address_of(path)):
            replaced.append(f"{destination} came from {note.source}, and")
    _warn_of_first(
        replaced, "is replaced from another source. To keep both, choose another folder for -o."
    )


def _warn_of_first(subjects: list[str], complaint: str) -> None:
    if subjects:
        count = f" That holds for {len(subjects):,} files." if len(subjects) > 1 else ""
        warn(f"{subjects[0]} {complaint}{count}", DataWarning)

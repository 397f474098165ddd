"""Where the files of ``apply`` came from, and the mistakes that this gives away."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from imgnorm import ImageFiles
from imgnorm._cli import nifti, tiff
from imgnorm._cli.notes import Note
from imgnorm._core.warnings import DataWarning, warn
from imgnorm._formats.images import stored_order
from imgnorm._formats.images.names import is_url, without_query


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
        if without_query(path).lower().endswith((".tif", ".tiff", *nifti.SUFFIXES)):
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
    return (nifti if name.lower().endswith(nifti.SUFFIXES) else tiff).read_note(file)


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

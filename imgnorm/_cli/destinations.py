"""Where ``apply`` writes the result for each file."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

from imgnorm import ImageFiles
from imgnorm._cli import nifti
from imgnorm._cli.checks import check_spares_inputs, check_writable
from imgnorm._cli.provenance import address_of, note_at
from imgnorm._formats.images.names import is_archive, is_url

_SUFFIX = ".tif"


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
    return name if name.name.lower().endswith(nifti.SUFFIXES) else name.with_suffix(_SUFFIX)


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

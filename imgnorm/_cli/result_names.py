"""Naming the results of ``apply``, so that the output folder mirrors the inputs."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from imgnorm._io.names import is_archive, is_url, shown
from imgnorm._io.result_notes import is_nifti_name


def result_names(sources: list[str], paths: list[str]) -> dict[str, Path]:
    """Return a distinct name within the output folder for each file that ``sources`` gave."""
    locations = _distinct_locations(paths)
    parents = {location.parent for location in locations.values()}
    folders = {folder for parent in parents for folder in (parent, *parent.parents)}
    root = _common_folder([_top_folder(source, folders) for source in sources])

    names = {}
    for path, location in locations.items():
        if root is None:
            names[path] = _with_drive_as_folder(location)
        elif root in location.parents:
            names[path] = location.relative_to(root)
        else:
            raise ValueError(
                f"{path} leads outside {root}, so its result would be outside the folder of -o. "
                "Write the glob without '..', or leave the file out with --exclude."
            )
    return _with_result_suffixes(names)


def _distinct_locations(paths: list[str]) -> dict[str, Path]:
    """Return the absolute path of each file. One that is listed twice is kept once."""
    first_paths: dict[Path, str] = {}
    for path in paths:
        first = first_paths.setdefault(_absolute(path), path)
        if first != path and is_url(path):
            raise ValueError(f"Two URLs differ only in their query: {first}. Apply one at a time.")
    return {path: location for location, path in first_paths.items()}


def _absolute(path: str) -> Path:
    """Return an absolute path. A URL counts as one whose first folder is the host."""
    if is_url(path):
        _, _, host_and_path = shown(path).partition("://")
        path = "/" + host_and_path.lstrip("/")
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links keep their names)


def _top_folder(source: str, folders: set[Path]) -> Path:
    """Return the folder that a PATH argument starts from.

    That is a folder or an archive itself, the folder of a file, or a glob up to its wildcards.
    ``folders`` are those that hold an input, which is all that is known of a server's.
    """
    location = _absolute(source)
    for candidate in (location, *location.parents):
        if candidate in folders:
            return candidate
        if is_url(source):
            continue
        if candidate.is_dir() or (is_archive(candidate.name) and candidate.is_file()):
            return candidate
    return Path(location.anchor)


def _common_folder(folders: list[Path]) -> Path | None:
    """Return the deepest folder that holds all of these, or None if they are on several drives."""
    if len({Path(folder.anchor) for folder in folders}) > 1:
        return None
    return Path(os.path.commonpath(folders))


def _with_drive_as_folder(location: Path) -> Path:
    r"""Make a path relative: ``C:\a`` gives ``C\a``, and ``\\nas\data\a`` gives ``nas\data\a``."""
    drive_names = re.findall(r"[^\\/:?]+", location.drive)
    return Path(*drive_names, *location.parts[1:])


def _with_result_suffixes(names: dict[str, Path]) -> dict[str, Path]:
    """Give each name its result's suffix: a.jpg gives a.tif, or a.jpg.tif beside an a.png."""
    short_names = {}
    for path, name in names.items():
        short_names[path] = name if is_nifti_name(name.name) else name.with_suffix(".tif")
    n_claims = Counter(_comparable(name) for name in short_names.values())

    results = {}
    owners: dict[str, str] = {}
    for path, name in short_names.items():
        if n_claims[_comparable(name)] > 1:
            name = Path(f"{names[path]}.tif")
        owner = owners.setdefault(_comparable(name), path)
        if owner != path:
            raise ValueError(f"{owner} and {path} would both be written to {name}. Rename one.")
        results[path] = name
    _check_no_result_is_a_folder(results, owners)
    return results


def _check_no_result_is_a_folder(results: dict[str, Path], owners: dict[str, str]) -> None:
    """Raise if a result has the name of another's folder, as with a.png and a.tif/b.png.

    ``owners`` has the input of each result, by the result's comparable name.
    """
    one_path_in = {name.parent: path for path, name in results.items()}
    for parent, path in one_path_in.items():
        for folder in (parent, *parent.parents):
            owner = owners.get(_comparable(folder))
            if owner is not None:
                raise ValueError(
                    f"{owner} would be written to {folder}, which {path} needs as a folder. "
                    "Rename one."
                )


def _comparable(name: Path) -> str:
    """Remove the differences of letter case and Unicode form, which some file systems ignore."""
    return unicodedata.normalize("NFC", str(name)).casefold()

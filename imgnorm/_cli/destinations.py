"""Where ``apply`` writes the result for each file."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

from imgnorm._cli.checks import check_spares_inputs, check_writable
from imgnorm._cli.tiff import is_ours

_SUFFIX = ".tif"


def plan_destinations(sources: list[str], paths: list[str], output: Path) -> dict[str, Path]:
    """A file of its own under ``output`` for each of the ``paths`` that ``sources`` stand for."""
    root = os.path.commonpath([_folder_of(source) for source in sources])
    # A file that is listed twice is written once.
    names = {Path(os.path.relpath(path, root)): path for path in paths}
    if outside := [path for name, path in names.items() if os.pardir in name.parts]:
        raise ValueError(f"{outside[0]} is outside {root}. Write the glob without '..'.")

    # a.jpg gives a.tif, but beside a.png it gives a.jpg.tif.
    claims = Counter(_folded(name.with_suffix(_SUFFIX)) for name in names)
    destinations = {}
    for name, path in names.items():
        short = name.with_suffix(_SUFFIX)
        destinations[path] = output / (short if claims[_folded(short)] == 1 else f"{name}{_SUFFIX}")

    _check_distinct(destinations)
    check_spares_inputs(destinations.values(), paths)
    for destination in destinations.values():
        if destination.exists() and not is_ours(destination):
            raise FileExistsError(
                f"{destination} exists, and imgnorm did not write it. "
                "Move it away, or choose another folder for -o."
            )
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"-o takes a folder, but {output} is a file.")
    output.mkdir(parents=True, exist_ok=True)
    check_writable(output / f"any{_SUFFIX}")
    return destinations


def _folder_of(source: str) -> str:
    """A folder itself, that of a file, or the part of a glob before its wildcards."""
    path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100 (links keep their names)
    return str(next(folder for folder in (path, *path.parents) if folder.is_dir()))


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

"""Finding each image's group: in what was given, in its record, or in its path."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from imgnorm._core.messages import Cure, Message
from imgnorm._core.options import Options
from imgnorm._engine.groups import Label, as_labels, label_cursor
from imgnorm._engine.rows import RowCursor
from imgnorm._io.image_files import files_for_call, storage_of
from imgnorm._io.names import folder_of, is_url, shown
from imgnorm._sources import records
from imgnorm._sources.collections import ListSource, RecordSource, StreamSource, items_of
from imgnorm._sources.files import FilesSource


def find_groups(
    X: Any, groups: object, by: str | int | None, options: Options
) -> tuple[Any, RowCursor]:
    """X, to be used in its place so that it is listed or read only once, and its labels."""
    if groups is not None:
        return X, label_cursor(as_labels(groups))
    if by is not None and options.key is not None and RecordSource.accepts(X):
        own = as_labels(records.entry_of(RecordSource(X, "").X, by, "X"))
        return X, label_cursor(own * _count_keys(options) if isinstance(own, list) else own)
    if isinstance(by, str) and FilesSource.accepts(X):
        files = files_for_call(X)
        if storage_of(files).encoded:
            raise ValueError(
                f"by={by!r} looks in paths, and encoded images have none. Pass groups."
            )
        return files, label_cursor(groups_in_paths(files.paths, by))
    if by is None or not (ListSource.accepts(X) or StreamSource.accepts(X)):
        raise ValueError(
            "The groups are missing. Pass groups, with a label for each image; or, for records "
            "and files, set by. A Pipeline needs metadata routing to pass groups on, and a scorer "
            "passes none, so there use by."
        )
    labels: list[Any] = []

    def items() -> Iterator[object]:
        for number, item in enumerate(items_of(X)):
            labels.extend([None] if item is None else _groups_in(item, by, options, f"X[{number}]"))
            yield item

    return (list(items()) if ListSource.accepts(X) else items()), label_cursor(labels)


def _groups_in(record: object, by: str | int, options: Options, name: str) -> list[Label]:
    if not records.is_record(record):
        raise ValueError(
            f"by={by!r} names a record's entry, but {name} is no record. Pass groups, or give "
            "paths as a list with nothing else in it."
        )
    source = ListSource([record], options.layout, key=options.key)
    n_images, own = source.count() or 0, as_labels(records.entry_of(record, by, name))
    labels = own if isinstance(own, list) else [own]
    n_keys = _count_keys(options)
    if len(labels) != 1 and len(labels) * n_keys != n_images:
        raise ValueError(f"{name} has {n_images} image(s), but {len(labels)} groups under {by!r}.")
    return labels * (n_images if len(labels) == 1 else n_keys)


def _count_keys(options: Options) -> int:
    return len(options.key) if isinstance(options.key, tuple) else 1


def groups_in_paths(paths: list[str], by: str) -> list[Label]:
    """By the name of the folder that holds each file, or by a pattern's first group."""
    plain = [shown(path).replace(os.sep, "/") for path in paths]
    if by == "folder":
        return _folder_names([folder_of(path) for path in plain])
    try:
        pattern = re.compile(by)
    except re.error as error:
        raise ValueError(f"{by!r} is not 'folder' or a regular expression: {error}.") from None
    if not pattern.groups:
        raise ValueError(
            f"Files are grouped by 'folder', or by a pattern with the group in brackets, such as "
            f"'(site[0-9]+)'; got {by!r}."
        )
    labels: list[Label] = []
    for path in plain:
        if not (match := pattern.search(path)) or not match[1]:
            raise ValueError(f"{by!r} finds no group in {path}. Change it, or exclude that file.")
        labels.append(match[1])
    return labels


def _folder_names(folders: list[str]) -> list[Label]:
    names: dict[str, str] = {}
    owners: dict[str, str] = {}
    for folder in dict.fromkeys(folders):
        place = folder if is_url(folder) else os.path.abspath(folder)  # noqa: PTH100 (links keep their names)
        name = names[folder] = PurePath(place).name
        if owners.setdefault(name, place) != place:
            cause = (
                f"{owners[name]} and {place} would become one group, {name!r}. If they are one, "
            )
            together, apart = Cure("by", "([^/]+)/[^/]+$"), Cure("by", "([^/]+/[^/]+)/[^/]+$")
            raise ValueError(Message(cause, together, ". To keep them apart, ", apart, "."))
    return [names[folder] for folder in folders]

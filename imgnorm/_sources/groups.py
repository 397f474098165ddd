"""Finding each image's group: in what was given, in its record, or in its path."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from imgnorm._core.messages import Cure, Message
from imgnorm._core.options import Options
from imgnorm._core.spellings import composed
from imgnorm._engine.groups import Label, as_labels, label_cursor
from imgnorm._engine.rows import RowCursor
from imgnorm._io.image_files import files_for_call, storage_of
from imgnorm._io.names import folder_of, is_url, shown
from imgnorm._sources import records
from imgnorm._sources.files import FilesSource
from imgnorm._sources.lists import ListSource, StreamSource, items_of
from imgnorm._sources.opening import open_source
from imgnorm._sources.record_source import RecordSource


def find_groups(
    X: Any, groups: object, by: str | int | None, options: Options
) -> tuple[Any, RowCursor]:
    """Return X and a cursor over its images' labels.

    Use the X that is returned in place of the one given, so that it is listed or read only once.
    """
    if groups is not None:
        return X, label_cursor(as_labels(groups))
    if by is not None and options.key is not None and RecordSource.accepts(X):
        record = RecordSource(X, options.layout).X  # which opens an .npz
        labels = as_labels(records.entry_of(record, by, "X"))
        if isinstance(labels, list):
            labels = labels * _count_keys(options)
        return X, label_cursor(labels)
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
            "and files, set by. A Pipeline passes groups on only under metadata routing, and even "
            "then cross_val_predict and scorers pass none. For those, make X a list of records "
            "such as {'image': image, 'site': label}, and set by='site'."
        )
    return _find_groups_in_records(X, by, options)


def _find_groups_in_records(X: Any, by: str | int, options: Options) -> tuple[Any, RowCursor]:
    """Collect the labels of a list's records now, or those of a stream's as it is read."""
    labels: list[Any] = []

    def items() -> Iterator[object]:
        for number, item in enumerate(items_of(X)):
            if item is None:
                labels.append(None)
            else:
                labels.extend(_groups_in_record(item, by, options, f"X[{number}]"))
            yield item

    if ListSource.accepts(X):
        return list(items()), label_cursor(labels)
    return items(), label_cursor(labels)


def _groups_in_record(record: object, by: str | int, options: Options, name: str) -> list[Label]:
    """Return a label for each image of a record, which may have one label for them all."""
    if not records.is_record(record):
        raise ValueError(
            f"by={by!r} names a record's entry, but {name} is no record. Pass groups, or give "
            "paths as a list with nothing else in it."
        )
    source = ListSource([record], options.layout, key=options.key, open_part=open_source)
    n_images = source.count() or 0
    labels = as_labels(records.entry_of(record, by, name))
    if not isinstance(labels, list):
        labels = [labels]
    if len(labels) == 1:
        return labels * n_images
    n_keys = _count_keys(options)
    if len(labels) * n_keys != n_images:
        raise ValueError(f"{name} has {n_images} image(s), but {len(labels)} groups under {by!r}.")
    return labels * n_keys


def _count_keys(options: Options) -> int:
    """Return how many entries of a record hold images. Its labels apply to each of them."""
    return len(options.key) if isinstance(options.key, tuple) else 1


def groups_in_paths(paths: list[str], by: str) -> list[Label]:
    """Label each file by the name of its folder, or by the first group of the pattern ``by``."""
    paths = [shown(path).replace(os.sep, "/") for path in paths]
    if by == "folder":
        return _folder_names([folder_of(path) for path in paths])
    try:
        pattern = re.compile(composed(by))
    except re.error as error:
        raise ValueError(f"{by!r} is not 'folder' or a regular expression: {error}.") from None
    if not pattern.groups:
        raise ValueError(
            f"Files are grouped by 'folder', or by a pattern with the group in brackets, such as "
            f"'(site[0-9]+)'; got {by!r}."
        )
    labels: list[Label] = []
    for path in paths:
        match = pattern.search(composed(path))  # \w would stop at a decomposed accent
        if match is None or not match[1]:
            raise ValueError(f"{by!r} finds no group in {path}. Change it, or exclude that file.")
        labels.append(match[1])
    return labels


def _folder_names(folders: list[str]) -> list[Label]:
    """Return the last part of each folder's path, unless two different folders would share one."""
    name_of_folder: dict[str, str] = {}
    first_with_name: dict[str, str] = {}
    for folder in dict.fromkeys(folders):
        # Not Path.resolve, so that a link keeps its own name.
        full_path = folder if is_url(folder) else os.path.abspath(folder)  # noqa: PTH100
        name = PurePath(full_path).name
        first = first_with_name.setdefault(composed(name), full_path)
        if first != full_path:
            raise ValueError(
                Message(
                    f"{first} and {full_path} would become one group, {name!r}. If they are one, ",
                    Cure("by", "([^/]+)/[^/]+$"),
                    ". To keep them apart, ",
                    Cure("by", "([^/]+/[^/]+)/[^/]+$"),
                    ".",
                )
            )
        name_of_folder[folder] = name
    return [name_of_folder[folder] for folder in folders]

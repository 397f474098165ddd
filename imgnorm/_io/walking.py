"""Listing the files under a folder or a glob: on disk, at a URL, or in an archive.

Hidden files are passed over. The walks of the standard library and of fsspec are not used, because
they leave out a folder that they cannot list, without a word.
"""

# Path would respell the caller's names, and is slow for millions of files.
# ruff: noqa: PTH110, PTH112, PTH114, PTH118

import errno
import fnmatch
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

from imgnorm._io import names
from imgnorm._io.roles import is_named_as_image, is_named_as_label
from imgnorm._io.storage import Storage

# Called with each path that cannot be read. It raises the error, or lets the search go on.
OnError = Callable[[str, OSError], None]


def files_under(folders: list[str], on_error: OnError) -> list[str]:
    """Return the files in these folders on disk, and in all their subfolders."""
    found = []
    for _, files in _walk(folders, on_error):
        found += files
    return found


def glob_on_disk(pattern: str, on_error: OnError) -> list[str]:
    """Return the files that match a glob, and those under the folders that match it.

    Unlike the standard ``glob``, this does not follow loops of links, and it takes the name of an
    existing folder literally even if it has brackets.
    """
    anchor = Path(pattern).anchor
    start = anchor
    if pattern.startswith("./"):  # Path drops this, but the names should start as the pattern does.
        start = "./"

    folders = [start]
    files: list[str] = []
    for part in Path(pattern).relative_to(anchor).parts:
        parents = folders
        folders = []
        files = []
        for parent in parents:
            matching_folders, matching_files = _match_in_folder(parent, part, on_error)
            folders += matching_folders
            files += matching_files
    return files + files_under(folders, on_error)


def _match_in_folder(folder: str, part: str, on_error: OnError) -> tuple[list[str], list[str]]:
    """Return the folders and the files in ``folder`` that match one part of a glob."""
    if part == "**":
        return [subfolder for subfolder, _ in _walk([folder], on_error)], []
    literal = os.path.join(folder, part)
    if os.path.isdir(literal):
        return [literal], []
    if os.path.exists(literal):
        return [], [literal]
    if os.path.lexists(literal):
        return [], _handle_dangling_link(literal, on_error)
    if names.WILDCARD.search(part):
        return _list_folder(folder, on_error, part)
    return [], []


def _walk(roots: list[str], on_error: OnError) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder in or under ``roots`` with its files. Follow links, but visit it once."""
    # A link to a folder above a root would bring in the root's neighbours, so those folders count
    # as visited.
    real_roots = {os.path.realpath(root) for root in roots}
    above_roots = {str(parent) for root in real_roots for parent in Path(root).parents}
    visited = above_roots - real_roots

    pending = deque(roots)
    while pending:
        folder = pending.popleft()
        real_path = os.path.realpath(folder)
        if real_path in visited:
            continue
        visited.add(real_path)
        subfolders, files = _list_folder(folder, on_error)
        for subfolder in subfolders:
            # Links are visited last, so that a folder goes by its real name if it can.
            if os.path.islink(subfolder):
                pending.append(subfolder)
            else:
                pending.appendleft(subfolder)
        yield folder, files


def _list_folder(folder: str, on_error: OnError, pattern: str = "") -> tuple[list[str], list[str]]:
    """Return the subfolders and the files of a folder that are not hidden and match ``pattern``."""
    try:
        with os.scandir(folder or os.curdir) as scan:
            entries = [entry for entry in scan if not names.is_hidden(entry.name)]
    except OSError as error:
        on_error(folder, error)
        return [], []

    prefix = os.path.join(folder, "")
    subfolders = []
    files = []
    for entry in entries:
        if pattern and not fnmatch.fnmatch(entry.name, pattern):
            continue
        path = prefix + entry.name
        # Pipes and devices fall through, because opening one could block for ever.
        if entry.is_symlink() and not os.path.exists(path):
            files += _handle_dangling_link(path, on_error)
        elif entry.is_file():
            files.append(path)
        elif entry.is_dir():
            subfolders.append(path)
    return sorted(subfolders), files


def _handle_dangling_link(link: str, on_error: OnError) -> list[str]:
    """Return ``[link]`` if a link to something missing is to be listed as a file, or else ``[]``.

    A link that is named like an image keeps its place, and fails when it is read. Any other could
    be a folder of images on a disk that is not mounted, so it is reported now.
    """
    if is_named_as_image(link):
        return [link]
    is_loop = os.path.islink(os.path.realpath(link))
    if not is_loop and not is_named_as_label(link):
        cause = "Mount it, exclude it or skip errors: there is a link to something missing"
        on_error(link, FileNotFoundError(errno.ENOENT, cause, link))
    return []


class UrlWalk:
    """The search of one URL, which may be a file, a folder or a glob."""

    def __init__(self, url: str, storage: Storage, on_error: OnError) -> None:
        self._url = url
        self._storage = storage
        self._on_error = on_error
        self._entries_by_folder: dict[str, list[str]] = {}

        # The query, such as a signature, goes with the request for every folder and file.
        address, self._query = names.split_query(url)
        wildcard = names.WILDCARD.search(address)
        self._root = address
        if wildcard:
            self._root = names.folder_of(address[: wildcard.start()])
        glob = self._as_on_disk(address.removeprefix(self._root))
        self._glob_parts = [part for part in glob.split("/") if part]

    def files(self) -> list[str]:
        """Return the files in the folder or the glob. A file gives itself."""
        may_be_file = not self._glob_parts and not self._root.endswith("/")
        if (
            may_be_file
            and not self._entries(self._root)
            and self._storage.servers.is_file(self._url)
        ):
            return [self._url]
        # With "**", several ways can lead to one file.
        return list(dict.fromkeys(self._matching_files(self._root, self._glob_parts)))

    def _matching_files(self, folder: str, glob_parts: list[str]) -> Iterator[str]:
        """Yield the files under ``folder`` that match a glob. With no parts, all of them match."""
        part, *remaining = glob_parts or ["*"]
        if part == "**":
            # It stands for no folder at all, or for any subfolder and then itself again.
            yield from self._matching_files(folder, remaining)
            remaining = glob_parts

        for entry in self._entries(folder):
            name = self._as_on_disk(entry)
            if names.is_hidden(name) or not fnmatch.fnmatchcase(name.removesuffix("/"), part):
                continue
            url = f"{folder.removesuffix('/')}/{entry}"
            if entry.endswith("/"):
                yield from self._matching_files(url, remaining)
            elif not remaining:
                if "?" not in entry:  # A link may have a query of its own.
                    url += self._query
                yield names.with_query_closed(url)

    def _entries(self, folder: str) -> list[str]:
        """Return the names in a folder, asking the server once. Only a subfolder can be skipped."""
        if folder not in self._entries_by_folder:
            try:
                entries = self._storage.servers.entries(
                    folder + self._query, self._storage.max_bytes
                )
            except OSError as error:
                if folder == self._root:
                    raise
                self._on_error(folder, error)
                entries = []
            self._entries_by_folder[folder] = entries
        return self._entries_by_folder[folder]

    def _as_on_disk(self, name: str) -> str:
        """Return a name without the escapes, such as ``%20``, that it has on a web server."""
        if names.is_web_url(self._url):
            return unquote(name)
        return name


def glob_in_archive(members: list[str], archive: str, glob: str) -> list[str]:
    """Return the members that match a glob, or lie in a folder that does.

    Each of ``members`` starts with the archive's name, and the glob starts inside the archive.
    """
    glob_parts = glob.split("/") if glob else []
    start = len(archive) + len("/")
    return [member for member in members if _matches(member[start:].split("/"), glob_parts)]


def _matches(path_parts: list[str], glob_parts: list[str]) -> bool:
    """Return whether a glob matches a path, or one of the folders that lead to it."""
    if not glob_parts:
        return True
    if not path_parts:
        return False
    if glob_parts[0] == "**":
        # It stands for no folder at all, or for this folder and then itself again.
        return _matches(path_parts, glob_parts[1:]) or _matches(path_parts[1:], glob_parts)
    if not fnmatch.fnmatchcase(path_parts[0], glob_parts[0]):
        return False
    return _matches(path_parts[1:], glob_parts[1:])

"""What the name of a file says. That of an archive's member goes on from the archive's own."""

import os
import re

from imgnorm._core.messages import CREDENTIALS

WILDCARD = re.compile(r"[*?]|\[.+\]")
# Dot files, and where systems and file servers keep previews, deleted files and snapshots.
_BINS = r"[#@]recycle|\$recycle\.bin|#snapshot|system volume information|lost\+found"
_HIDDEN = re.compile(rf"(?i)(?:^|/)(?:\.(?!\./)|__macosx|@eadir|(?:{_BINS})(?:/|$))")

_ARCHIVE = r"\.(?i:zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)"
_WHOLE_ARCHIVE = re.compile(_ARCHIVE + "$")
MEMBER = re.compile(_ARCHIVE + r"(?:\?[^#]*#)?(?=[/\\])")  # It ends where the archive's name does.

# A query may hold slashes, so only a "#" ends it. Off the web, a lone "?" is a wildcard.
_QUERY = re.compile(r"(https?://[^?]*|://[^?]*(?=\?[\w-]+=))\?[^#]*#?")

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_EXTENSIONS = re.compile(r"(?i)(?:\.ome)?\.[^./\\]*(?:\.gz)?$")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_archive(path: str) -> bool:
    return _WHOLE_ARCHIVE.search(without_query(path)) is not None


def is_hidden(relative_path: str) -> bool:
    return _HIDDEN.search(relative_path) is not None


def without_query(path: str) -> str:
    """A web address may end in a signature, which is no part of the file's name."""
    return _QUERY.sub(r"\1", path) if "?" in path else path


def shown(name: str) -> str:
    """A path or a URL as it may be displayed or stored: without a user, a password or a query."""
    return CREDENTIALS.sub("", without_query(name)) if "://" in name else name


def with_query_closed(path: str) -> str:
    """The name of an archive, in a form that the name of a member can be added to."""
    is_open = without_query(path) != path and "#" not in path
    return path + "#" if is_open and is_archive(path) else path


def extension_of(path: str) -> str:
    return os.path.splitext(without_query(path))[1][1:].lower()  # noqa: PTH122 (Path is slow)


def without_extension(path: str) -> str:
    return _EXTENSIONS.sub("", path)


def folder_of(path: str) -> str:
    """All up to the last separator, and that too."""
    if "?" in path and "#/" not in path:
        path = without_query(path)
    return path[: max(path.rfind("/"), path.rfind(os.sep)) + 1]


def common_folder(paths: list[str]) -> str:
    return folder_of(os.path.commonprefix(paths))  # noqa: RUF071 (commonpath respells URLs)


def within(root: str, path: str) -> str:
    """The part of a path after ``root``, with forward slashes and no secrets."""
    return shown(path).removeprefix(shown(root)).replace(os.sep, "/")

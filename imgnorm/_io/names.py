"""Functions on the names of files.

A name is a string: a path, a URL, or the name of an archive followed by that of one of its
members, as in ``data.zip/cats/a.jpg``. Nothing here opens a file. Names stay strings because
``pathlib`` would respell them, and is slow for millions of files.
"""

import os
import re
from urllib.parse import unquote

from imgnorm._core.messages import CREDENTIALS

WILDCARD = re.compile(r"[*?]|\[.+\]")

# Operating systems and file servers keep previews, deleted files and snapshots in these places.
_HIDDEN = re.compile(
    r"""
    (?:^|/)
    (?:
        \.(?!\./)  # a name that starts with a dot, other than ".."
        | __macosx
        | @eadir
        | (?:[#@]recycle|\$recycle\.bin|\#snapshot)(?:/|$)
        | (?:system\ volume\ information|lost\+found)(?:/|$)
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)

_ARCHIVE_EXTENSION = r"\.(?i:zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)"
_ARCHIVE = re.compile(_ARCHIVE_EXTENSION + "$")
# In the name of an archive's member, a match ends where the archive's name and its query end.
MEMBER = re.compile(_ARCHIVE_EXTENSION + r"(?:\?[^#]*#)?(?=[/\\])")

# fsspec chains protocols, as in "simplecache::https://". A protocol has at least two letters,
# because one letter is a drive on Windows, as in "C://photos".
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_WEB_URL = re.compile(r"(?:\w+::)*https?://")

# The group is what comes before the query. A query may hold slashes, so only a "#" ends it. With
# protocols other than HTTP, a "?" is a wildcard unless a parameter follows it.
_QUERY = re.compile(r"(https?://[^?]*|://[^?]*(?=\?[\w-]+=))\?[^#]*#?")

# Parameters that give access, such as "X-Amz-Signature", unlike "download" or "version".
_SECRET_PARAMETER = re.compile(
    r"[?&][\w-]*(?:sig|token|key|secret|auth|pass|credential|hmac|jwt)[\w-]*=", re.IGNORECASE
)

# The escapes of control characters, ".", "/", "?" and "\". Decoded, they could change which
# folder a name is in, or where its query starts.
_STRUCTURAL_ESCAPE = re.compile(r"%(?=[01][0-9a-f]|2e|2f|3f|5c)", re.IGNORECASE)

_EXTENSION = re.compile(r"(?:\.ome)?\.[^./\\]*(?:\.gz)?$", re.IGNORECASE)


def is_url(path: str) -> bool:
    """Return whether a name is a URL of any protocol."""
    return "://" in path and _URL.match(path) is not None


def is_web_url(path: str) -> bool:
    """Return whether a name is an HTTP or HTTPS address."""
    return _WEB_URL.match(path) is not None


def is_archive(path: str) -> bool:
    """Return whether a name ends as that of a zip or tar archive does."""
    return _ARCHIVE.search(without_query(path)) is not None


def is_hidden(relative_path: str) -> bool:
    """Return whether a file or a folder on its path is hidden, or belongs to the system."""
    return _HIDDEN.search(relative_path) is not None


def without_query(path: str) -> str:
    """Return a name without a URL's query, such as a signature."""
    if "?" not in path:
        return path
    return _QUERY.sub(r"\1", path)


def split_query(path: str) -> tuple[str, str]:
    """Split a name into the query that it ends in, if any, and what comes before that."""
    start = without_query(path)
    if not path.startswith(start):  # The query is an archive's, and a member's name follows it.
        return path, ""
    return start, path[len(start) :]


def with_query_closed(path: str) -> str:
    """End an archive's query with a "#", so that the name of a member can be appended."""
    has_open_query = without_query(path) != path and "#" not in path
    if has_open_query and is_archive(path):
        return path + "#"
    return path


def without_credentials(url: str) -> str:
    """Return a URL without its user, its password and its query."""
    return CREDENTIALS.sub("", without_query(url))


def has_secret(name: str) -> bool:
    """Return whether a name is a URL with a password, a token or a signature."""
    if not is_url(name):
        return False
    user = CREDENTIALS.search(name)
    # On the web a token may stand in the user's place. Elsewhere a user alone is no secret.
    if user and (":" in user[0] or is_web_url(name)):
        return True
    return _SECRET_PARAMETER.search(name) is not None


def unescaped(text: str) -> str:
    """Return part of a web address as it is spelt on disk: ``site%20A`` becomes ``site A``."""
    # "%25" is the escape of "%" itself, so these escapes come out as they went in.
    protected = _STRUCTURAL_ESCAPE.sub("%25", text)
    return unquote(protected, errors="surrogateescape")


def shown(name: str) -> str:
    """Return a name as people read it, for messages, patterns and the labels of groups.

    A URL loses its user, its password and its query, and a web address is unescaped. So the result
    may not open the file.
    """
    if "://" not in name:
        return name
    name = without_credentials(name)
    if "%" not in name or not is_web_url(name):
        return name
    # The names inside an archive were never escaped.
    archive = MEMBER.search(name)
    end = archive.end() if archive else len(name)
    return unescaped(name[:end]) + name[end:]


def portable_spelling(name: str) -> str:
    """Return a name as it is shown, with forward slashes on every system."""
    return shown(name).replace(os.sep, "/")


def in_order(paths: list[str]) -> list[str]:
    """Sort the names from one source, in the same order on every system and on the web.

    Labels and weights go by position. Sorted as they are spelt, ``class1/a`` would come before
    ``class10/a`` on Linux, and after it on Windows.
    """
    if paths and os.sep == "/" and not is_url(paths[0]):
        return sorted(paths)  # They have the portable spelling already, and a key takes time.
    return sorted(paths, key=portable_spelling)


def extension_of(path: str) -> str:
    """Return a name's last extension, in lower case and without its dot."""
    _, extension = os.path.splitext(without_query(path))  # noqa: PTH122
    return extension[1:].lower()


def without_extension(path: str) -> str:
    """Return a name without its extension, which may be double, as ``.nii.gz`` is."""
    return _EXTENSION.sub("", path)


def folder_of(path: str) -> str:
    """Return a name up to and including its last separator."""
    # The slashes in a final query separate no folders. An archive's query, which ends at "#/", is
    # part of the folder's name.
    if "?" in path and "#/" not in path:
        path = without_query(path)
    last_separator = max(path.rfind("/"), path.rfind(os.sep))
    return path[: last_separator + 1]


def common_folder(paths: list[str]) -> str:
    """Return the deepest folder that all the names start with."""
    return folder_of(os.path.commonprefix(paths))  # noqa: RUF071 (commonpath respells URLs)


def within(root: str, path: str) -> str:
    """Return the part of a name that follows the folder ``root``, in its portable spelling."""
    return portable_spelling(path).removeprefix(portable_spelling(root))

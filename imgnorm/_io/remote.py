"""Files and folders at URLs, through fsspec."""

import errno
import fnmatch
import functools
import html
import io
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import urljoin

from imgnorm._io import names
from imgnorm._io.errors import Refusal, read_error, read_whole

TIMEOUT_SECONDS = 20  # Of silence from a web server.
# Up to this, one request beats many, and works with a server that cannot give parts of a file.
_WHOLE_BYTES = 32 << 20
_WEB = re.compile(r"(?:\w+::)*(https?)://")
_LINK = re.compile(r"""<a\s(?:[^<>]*\s)?href=["']([^"'#]+)""", re.IGNORECASE)

T = TypeVar("T")


def open_url(url: str, max_bytes: float) -> BinaryIO:
    def open_file() -> BinaryIO:
        system, path = file_system(url)
        file = system.open(path, "rb")
        if isinstance(file, io.BytesIO):  # The memory file system gives everyone the same one.
            return io.BytesIO(file.getvalue())
        size = getattr(file, "size", math.inf)  # It is None if the server does not tell.
        if size and size > _WHOLE_BYTES:
            return cast("BinaryIO", _RemoteFile(file, url, max_bytes))
        with file:
            return io.BytesIO(file.read(size)) if size else read_whole(file, max_bytes)

    try:
        return _ask(url, open_file)
    except FileNotFoundError:
        if not (web := _WEB.match(url)) or web.start(1) == 0:
            raise
    return open_url(url[web.start(1) :], max_bytes)  # A cache says that of any failure.


class _RemoteFile(io.BufferedIOBase):
    """A large file, which is fetched as it is read."""

    def __init__(self, file: BinaryIO, url: str, max_bytes: float) -> None:
        self._file, self._url, self._max_bytes = file, url, max_bytes

    def seekable(self) -> bool:
        return True

    readable = seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return _ask(self._url, lambda: read_whole(self._file, self._max_bytes).getvalue())
        return _ask(self._url, lambda: self._file.read(size))

    def close(self) -> None:
        self._file.close()


def is_file_at(url: str) -> bool:
    try:
        return _details(url)["type"] == "file"
    except (FileNotFoundError, PermissionError):  # A folder may be closed, and its files open.
        return False


def list_url(url: str, max_bytes: float, on_error: Callable[[str, OSError], None]) -> list[str]:
    """Return the files that are not hidden, in a folder or a glob. A file gives itself.

    fsspec's own ``find`` and ``glob`` pass over the folders that they cannot list.
    """
    plain = names.without_query(url)
    query, wildcard = url.removeprefix(plain), names.WILDCARD.search(plain)
    root = names.folder_of(plain[: wildcard.start()]) if wildcard else plain

    @functools.cache
    def entries(folder: str) -> list[str]:
        try:
            return _entries(folder + query, max_bytes)
        except OSError as error:
            if folder == root:
                raise
            on_error(folder, error)
            return []

    def walk(folder: str, patterns: list[str]) -> Iterator[str]:
        first, *rest = patterns or ["*"]
        if first == "**":
            yield from walk(folder, rest)
            rest = patterns
        for name in entries(folder):
            path = f"{folder.removesuffix('/')}/{name}"
            if fnmatch.fnmatchcase(name.removesuffix("/"), first) and not names.is_hidden(name):
                if name.endswith("/"):
                    yield from walk(path, rest)
                elif not rest:
                    yield names.with_query_closed(path if "?" in name else path + query)

    if not (wildcard or entries(root) or root.endswith("/")) and is_file_at(url):
        return [url]
    patterns = [part for part in plain.removeprefix(root).split("/") if part]
    return list(dict.fromkeys(walk(root, patterns)))


def _entries(url: str, max_bytes: float) -> list[str]:
    """The names of what is in a folder, with a slash after those of folders. A file has none."""
    if not (web := _WEB.match(url)):
        system, path = _ask(url, lambda: file_system(url))
        listed = [] if is_file_at(url) else _ask(url, lambda: system.ls(path, detail=True))
        return [
            name.rpartition("/")[2] + ("/" if entry["type"] == "directory" else "")
            for entry in listed
            if (name := entry["name"].rstrip("/")).lstrip("/") != path.strip("/")
        ]
    url = url[web.start(1) :]  # A page is not for a cache.
    if _details(url).get("mimetype", "text/html") != "text/html":
        return []
    with open_url(url, max_bytes) as page:  # fsspec's ls would read a page of any size.
        text = page.read().decode(errors="ignore")
    folder = names.shown(url).removesuffix("/") + "/"
    links = [urljoin(folder, html.unescape(link)) for link in _LINK.findall(text)]
    inside = [link.removeprefix(folder) for link in links if link.startswith(folder)]
    return [name for name in inside if name and not name.startswith("?")]


def _details(url: str) -> dict[str, object]:
    system, path = _ask(url, lambda: file_system(url))
    return _ask(url, lambda: system.info(path))


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    import fsspec

    if not (web := _WEB.search(url)):
        return fsspec.core.url_to_fs(url)
    import aiohttp

    limit = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
    client = {"timeout": limit}
    for protocol in ("http", "https"):  # The user's own settings come first.
        client |= fsspec.config.conf.get(protocol, {}).get("client_kwargs", {})
    return fsspec.core.url_to_fs(url.removesuffix("#"), **{web[1]: {"client_kwargs": client}})


def _ask(url: str, request: Callable[[], T]) -> T:
    """Make a request. What it raises may hold the URL's secrets, so that is never chained."""
    try:
        return request()
    except (MemoryError, Warning):
        raise
    except Exception as error:
        failure = _explained(error, names.shown(url))
    raise failure


def _explained(error: BaseException, url: str) -> Exception:
    if isinstance(error, ImportError):
        return ImportError(f"Cannot read {url}: {error}. Install the package that it needs.")
    if isinstance(error, Refusal):
        return read_error(url, error.args[0], "")
    if isinstance(error, FileNotFoundError) and _WEB.search(url):
        error = error.__cause__ or error  # fsspec calls any failure of a web server that.
    status = getattr(error, "status", None)
    note = f" ({status})" if status else ""
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, f"No such file or folder{note}", url)
    if status in (401, 403) or isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"Permission denied{note}", url)
    if status:
        reason = f"the server answered {status} {getattr(error, 'message', '')}."
    elif "Timeout" in type(error).__name__:
        reason = f"it timed out. A web server may be silent for {TIMEOUT_SECONDS} seconds."
    else:
        reason = f"the request failed ({type(error).__name__}: {error})."
    return read_error(url, reason, " Check the address and the server, and try again.")

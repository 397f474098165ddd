"""Reading the index page that a web server gives for a folder."""

import re
from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin

from imgnorm._io import names
from imgnorm._io.errors import read_error

# A query that asks for the second page or a later one. Not every server marks it rel="next".
_LATER_PAGE = re.compile(r"[?&;]page=(?:[2-9]|[1-9]\d)")


class _LinkParser(HTMLParser):
    """Collects the targets of a page's links, and notes whether one is marked as the next page."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.has_next_page = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        target = attributes.get("href")
        if not target:
            return
        relations = attributes.get("rel") or ""
        if "next" in relations.lower().split():
            self.has_next_page = True
        if tag == "a":
            self.targets.append(target)


def entries_in_page(page: str, folder_url: str) -> list[str]:
    """Return the names in a folder that its index page links to, spelt as the links spell them.

    The name of a subfolder ends in a slash. A listing that continues on another page is an error,
    because its first page would give only some of the files.
    """
    parser = _LinkParser()
    parser.feed(page)
    folder_url = folder_url.removesuffix("/") + "/"

    has_next_page = parser.has_next_page
    entries: dict[str, str] = {}
    for target in parser.targets:
        link = urldefrag(urljoin(folder_url, target)).url
        name = _name_in_folder(link, folder_url)
        if name.startswith("?"):  # This is the same folder, sorted or paged in another way.
            has_next_page |= _LATER_PAGE.search(name) is not None
        elif name:
            # A page may link to one file twice, with and without escapes.
            entries.setdefault(names.unescaped(name), name)

    if has_next_page:
        reason = "its listing continues on a next page, which is not followed."
        raise read_error(folder_url, reason, " Pass a list of the files' URLs, or an archive.")
    return list(entries.values())


def _name_in_folder(link: str, folder_url: str) -> str:
    """Return what follows ``folder_url`` in a link, or "" if the link leads out of the folder.

    The two are compared unescaped, because a user may type ``site A`` for a page's ``site%20A``.
    """
    depth = folder_url.count("/")
    name = link.split("/", depth)[-1]
    folder_of_link = link.removesuffix(name)
    if names.unescaped(folder_of_link) != names.unescaped(folder_url):
        return ""
    return name

"""A server that fails, stalls or never ends, and URLs that hold secrets."""

import copy
import io
import pickle
import re
import threading
import traceback
import tracemalloc
import warnings
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from imgnorm import (
    DataWarning,
    FixedNormalizer,
    GroupedNormalizer,
    ImageFiles,
    ZNormalizer,
    load,
    read_image,
    read_mean_image,
    save,
)
from imgnorm._core.messages import Message
from imgnorm._io import remote, shown
from tests.io.datasets import encode, photo, write_archive, write_tree
from tests.io.links import make_link
from tests.oracle import assert_exact_statistics

pytest.importorskip("aiohttp")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ["a.png", "cats/b.png", "cats/old/c.png", "dogs/d.png"]
QUERY = "?key=a/b&sig=SECRET/SECRET"
NODATA = b'<PAMDataset><PAMRasterBand band="1"><NoDataValue>0</NoDataValue></PAMRasterBand>'


class Handler(SimpleHTTPRequestHandler):
    """``server.faults`` maps a path to a status, or to the name of one of the methods below."""

    def log_message(self, *arguments):
        pass

    def send_head(self):
        path, _, query = self.path.partition("?")
        fault = self.server.faults.get(path)
        if self.server.query not in (None, f"?{query}"):
            fault = 403
        if isinstance(fault, int):
            return self.send_error(fault)
        with suppress(ConnectionError):
            return getattr(self, fault or "part")(Path(self.translate_path(path)))

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def part(self, file):
        if not (asked := re.findall(r"\d+", self.headers.get("Range", ""))):
            return super().send_head()
        content = file.read_bytes() if file.is_file() else b""
        if not content:
            return super().send_head()
        content = content[int(asked[0]) : int(asked[1]) + 1]
        self.answer(206, Content_Length=len(content))
        return io.BytesIO(content)

    def no_parts(self, file):
        return self.send_error(503) if "Range" in self.headers else super().send_head()

    def as_json(self, file):
        self.answer(200, Content_Type="application/json", Content_Length=2)
        return io.BytesIO(b"[]")

    def no_length(self, file):
        self.answer(200)
        return file.open("rb")

    def endless(self, file):
        self.answer(200)
        while self.command == "GET" and not self.server.is_over.is_set():
            self.wfile.write(bytes(1 << 16))

    def silent(self, file):
        self.server.is_over.wait()

    def stalls_midway(self, file):
        self.answer(200, Content_Length=1000)
        if self.command == "GET":
            self.wfile.write(b"\x89PNG")
            self.silent(file)

    def hangs_up(self, file):
        self.answer(200, Content_Length=1000)


@pytest.fixture
def X(rng):
    return np.stack([photo(rng) for _ in NAMES])


@pytest.fixture
def server(tmp_path, X):
    contents = dict(zip(NAMES, X, strict=True))
    write_tree(tmp_path / "data", contents)
    for kind in ("zip", "tar", "tgz"):
        write_archive(tmp_path / f"a.{kind}", contents)
    tifffile.imwrite(tmp_path / "scene.tif", np.uint8([[0, 10], [20, 0]]))
    (tmp_path / "scene.tif.aux.xml").write_bytes(NODATA + b"</PAMDataset>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.faults, server.query, server.is_over = {}, None, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.with_password = server.url.replace("//", "//user:SECRET@")
        server.handle_error = lambda *arguments: None  # A client may hang up.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_over.set()
        server.shutdown()


def all_text_of(error):
    """With the errors that a traceback leaves out, but that a logger may follow."""
    text = "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))
    return text + "".join(
        all_text_of(each) for each in (error.__cause__, error.__context__) if each
    )


@pytest.mark.parametrize("suffix", [".aux.xml", ".msk"])
@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_failing_sidecar_is_not_taken_for_none(server, suffix, status, chain):
    assert ZNormalizer().fit(f"{server.url}/scene.tif").mean_ == [15]
    server.faults[f"/scene.tif{suffix}"] = status
    with pytest.raises(OSError, match=f"scene.tif: the {suffix} file.*{status}"):
        ZNormalizer().fit(f"{chain}{server.url}/scene.tif")


def test_a_server_that_denies_missing_files_has_a_cure(server):
    server.faults["/scene.tif.aux.xml"] = 404
    assert ZNormalizer().fit(f"{server.url}/scene.tif").mean_ == [7.5]
    server.faults["/scene.tif.aux.xml"] = 403
    with pytest.raises(OSError, match=r"end the URL with '\?'"):
        ZNormalizer().fit(f"{server.url}/scene.tif")
    assert ZNormalizer().fit(f"{server.url}/scene.tif?").mean_ == [7.5]


@pytest.mark.parametrize("source", ["scene.tif", "scenes/"])
def test_a_sidecar_is_asked_for_with_the_query_of_its_url(server, tmp_path, source):
    names = ["scene.tif", "scene.tif.aux.xml"]
    write_tree(tmp_path / "scenes", {name: (tmp_path / name).read_bytes() for name in names})
    server.query = QUERY
    assert ZNormalizer().fit(f"{server.url}/{source}{QUERY}").mean_ == [15]


@pytest.mark.parametrize("status", [400, 403])
def test_a_signature_for_one_file_stops_until_there_is_said_to_be_no_sidecar(server, status):
    server.query = QUERY
    server.faults = {"/scene.tif.msk": status, "/scene.tif.aux.xml": status}
    with pytest.raises(OSError, match=r"download it.*end the URL with '\?'") as caught:
        ZNormalizer().fit(f"{server.url}/scene.tif{QUERY}")
    assert "SECRET" not in all_text_of(caught.value)
    assert ZNormalizer().fit(f"{server.url}/scene.tif{QUERY}?").mean_ == [7.5]


def test_sidecars_in_a_signed_archive_and_behind_a_dead_link(server, tmp_path):
    names = ["scene.tif", "scene.tif.aux.xml"]
    write_archive(tmp_path / "s.zip", {name: (tmp_path / name).read_bytes() for name in names})
    assert ZNormalizer().fit(f"{server.url}/s.zip{QUERY}").mean_ == [15]
    make_link(tmp_path / "scene.tif.msk", "unmounted")
    with pytest.raises(OSError, match="the .msk file beside it is unreadable"):
        read_image(tmp_path / "scene.tif")


@pytest.mark.parametrize("ending", [b"", b"<!-- caf\xe9 --></PAMDataset>", b"a & b</PAMDataset>"])
def test_a_sidecar_that_is_not_xml_is_not_taken_for_none(server, tmp_path, ending):
    (tmp_path / "scene.tif.aux.xml").write_bytes(NODATA + ending)
    with pytest.raises(OSError, match="scene.tif: the .aux.xml file.*not valid XML.*line 1"):
        read_image(tmp_path / "scene.tif")


@pytest.mark.parametrize("source", ["data", "data/**/*.png", "d*/"])
@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_listed_folder_that_fails_follows_on_error(server, X, source, status):
    assert_array_equal(list(ImageFiles(f"{server.url}/{source}")), X)
    server.faults["/data/cats/"] = status
    with pytest.raises(OSError, match=f"{status}.*data/cats|data/cats.*{status}"):
        ImageFiles(f"{server.url}/{source}")
    with pytest.warns(DataWarning, match=f"Skipped .*data/cats/.*{status}"):
        files = ImageFiles(f"{server.url}/{source}", on_error="skip")
    assert_array_equal(list(files), X[[0, 3]])
    assert files.skipped == [f"{server.url}/data/cats/"]


def test_a_glob_asks_only_for_the_folders_that_it_matches(server, X):
    server.faults["/data/cats/"] = 503
    assert_array_equal(list(ImageFiles(f"{server.url}/data/d*/*.png")), X[3:])


def test_an_index_page_with_other_links(server, tmp_path, X):
    links = ["?C=N;O=D", "../", "/", "#top", "./a.png", "/data/cats/", f"{server.url}/data/dogs/"]
    page = "".join(f'<A class="x" HREF="{link}">' for link in [*links, "a.png", "/a.zip"])
    (tmp_path / "data/index.html").write_text(page)
    files = ImageFiles(f"{server.with_password}/data")
    assert_array_equal(list(files), X)
    assert files.left_out == []


def test_names_with_escapes_are_as_on_disk(server, tmp_path, X):
    # Escaped, "%C3%A9" would sort first and "%20" after "#".
    names = ["site #1 100%/1.png", "site A/2.png", "site-B/3.png", "été/4.png"]
    write_tree(tmp_path / "my sites", dict(zip(names, X, strict=True)))
    for url in (f"{server.url}/my%20sites", f"{server.url}/my sites/{QUERY}"):
        assert_array_equal(list(ImageFiles(url)), X)
        for exclude in ("site A", "site%20A", "my sites/site A", f"{server.url}/my sites/site A"):
            assert_array_equal(list(ImageFiles(url, exclude=exclude)), X[[0, 2, 3]])
        for source in (url, ImageFiles(url).paths):
            norm = GroupedNormalizer(ZNormalizer(), by="folder").fit(source)
            assert list(norm.groups_) == [name.partition("/")[0] for name in names]
    assert_array_equal(list(ImageFiles(f"{server.url}/my sites/site A/*.png")), X[1:2])
    assert_array_equal(list(ImageFiles(f"{server.url}/my sites/é*/*.png")), X[3:])

    valid = X[:, :1] > 99
    masks = write_tree(tmp_path / "masks", dict(zip(names, valid.astype("uint8"), strict=True)))
    norm = ZNormalizer().fit(f"{server.url}/my%20sites", mask=masks)
    assert_exact_statistics(norm, np.where(valid, X, np.nan))


def test_links_may_be_spelt_otherwise_than_their_folder(server, tmp_path, X):
    page = b'<a href="/site%20A/a%201.png"></a><a href="a 1.png"></a><a href=b.png></a>'
    write_tree(tmp_path / "site A", {"a 1.png": X[0], "b.png": X[1], "index.html": page})
    assert_array_equal(list(ImageFiles(f"{server.url}/site A/")), X[:2])


@pytest.mark.parametrize(
    "link",
    ['<a rel="next" href="?p=2">', "<LINK href=/more REL='nofollow Next'>", '<a href="?page=2">'],
)
def test_a_listing_with_a_next_page_stops(server, tmp_path, X, link):
    (tmp_path / "data/cats/index.html").write_text(f'<a href="b.png"></a>{link}')
    for source in ("data", "data/cats"):
        with pytest.raises(OSError, match="data/cats/: .*next page.*list of the files' URLs"):
            ImageFiles(f"{server.url}/{source}")
    assert_array_equal(list(ImageFiles(f"{server.url}/data", exclude="cats")), X[[0, 3]])


@pytest.mark.parametrize("source", ["data", "data/**/*.png", f"data/{QUERY}"])
def test_a_subfolder_may_be_linked_without_its_slash(server, tmp_path, X, source):
    (tmp_path / "data/dogs").rename(tmp_path / "data/v1.0")
    (tmp_path / "data/LICENSE").write_text("Free to use.")
    links = [f'<a href="{name}"></a>' for name in ("LICENSE", "a.png", "cats", "v1.0")]
    (tmp_path / "data/index.html").write_text("".join(links))
    assert_array_equal(list(ImageFiles(f"{server.url}/{source}")), X)


def test_a_folder_that_is_not_listed_as_a_page_is_not_taken_for_empty(server):
    server.faults["/data/cats/"] = "as_json"
    with pytest.raises(OSError, match="data/cats/: .*application/json"):
        ImageFiles(f"{server.url}/data")


def test_a_file_url_is_read_as_its_path(tmp_path, X):
    write_tree(tmp_path, {"data/a.png": X[0], "elsewhere/b.png": X[1]})
    make_link(tmp_path / "data/linked", tmp_path / "elsewhere")
    make_link(tmp_path / "data/loop", tmp_path / "data")
    assert_array_equal(list(ImageFiles(f"file://{tmp_path}/data")), X[:2])


@pytest.mark.parametrize("source", ["data/a.png", "data", "a.zip", "a.zip/a.png"])
@pytest.mark.parametrize("fault", ["silent", "stalls_midway"])
def test_a_stalled_server_is_given_up_on(server, monkeypatch, source, fault):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.1)
    path = source.replace(".zip/a.png", ".zip")
    server.faults[f"/{path}"] = fault
    with pytest.raises(OSError, match=f"{server.url}/{path}.*timed out.*0.1 seconds"):
        ZNormalizer().fit(f"{server.url}/{source}")


def test_the_time_limit_can_be_set_in_fsspec(server, monkeypatch):
    import aiohttp

    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=0.05)}}
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 600)
    monkeypatch.setitem(fsspec.config.conf, "http", options)
    server.faults["/data/a.png"] = "silent"
    with pytest.raises(OSError, match="timed out"):
        read_image(f"{server.url}/data/a.png")


@pytest.mark.parametrize("source", ["data/a.png", "data/", "a.zip", "a.tgz/a.png", "scene.tif"])
def test_a_response_without_an_end_stops_at_max_bytes(server, source):
    ZNormalizer().fit(f"{server.url}/{source}")  # Imports are not to be measured.
    path = source.replace(".tgz/a.png", ".tgz").replace(".tif", ".tif.aux.xml")
    server.faults[f"/{path}"] = "endless"
    tracemalloc.start()
    try:
        with pytest.raises(OSError, match="limit of 1,000,000 bytes.*max_bytes"):
            ZNormalizer().fit(ImageFiles(f"{server.url}/{source}", max_bytes=10**6))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_a_response_without_a_length_is_read(server, X):
    server.faults = {"/a.zip": "no_length", "/data/a.png": "no_length"}
    assert_array_equal(list(ImageFiles(f"{server.url}/a.zip")), X)
    assert_array_equal(read_image(f"{server.url}/data/a.png"), X[0])


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz", "a.tif", "a.npy", "data/a.png"])
def test_a_large_file_is_read_in_parts(server, tmp_path, X, monkeypatch, name):
    monkeypatch.setattr(remote, "_WHOLE_BYTES", 0)
    write_tree(tmp_path, {"a.tif": encode(X[0], "tif")})
    np.save(tmp_path / "a.npy", X[0])
    url = f"{server.url}/{name}{QUERY}"
    expected = X if name.endswith(("zip", "tar", "tgz")) else X[:1]
    assert_exact_statistics(ZNormalizer().fit(url), expected)
    server.faults[f"/{name}"] = "no_parts"
    with pytest.raises(OSError, match=f"{name}: the server answered 503") as caught:
        ZNormalizer().fit(url)
    assert "SECRET" not in all_text_of(caught.value)


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_query_with_slashes_reaches_the_server_whole(server, X, chain):
    server.query, url = QUERY, chain + server.with_password
    assert_array_equal(read_image(f"{url}/data/a.png{QUERY}"), X[0])
    assert_array_equal(list(ImageFiles(f"{url}/a.zip{QUERY}#/cats")), X[1:3])
    for source in ("a.zip", "a.tgz", "data/"):
        files = ImageFiles(f"{url}/{source}{QUERY}")
        assert_exact_statistics(ZNormalizer().fit(files), X)
        assert_exact_statistics(ZNormalizer().fit(files.paths), X)


@pytest.mark.parametrize("chain", ["", "simplecache::"])
@pytest.mark.parametrize("name", ["data/a.png", "data/", "a.zip", "my photo.png"])
@pytest.mark.parametrize("fault", [401, 404, 503, "hangs_up", "damaged"])
def test_no_error_or_warning_holds_a_secret(server, tmp_path, chain, name, fault):
    if fault != "damaged":
        server.faults[f"/{name}".replace(" ", "%20")] = fault
    else:
        write_tree(tmp_path, {"data/a.png" if name == "data/" else name: b"\x89PNG\r\n\x1a\n"})
    url = f"{chain}{server.with_password}/{name}{QUERY}"
    with pytest.raises(OSError, match=name) as caught:
        ZNormalizer().fit(url)
    assert not re.search("SECRET|key=a/b", all_text_of(caught.value))
    with warnings.catch_warnings(record=True) as skips, suppress(ValueError):
        warnings.simplefilter("always", DataWarning)
        list(ImageFiles([url], on_error="skip"))
    assert name in str(skips[0].message)
    assert not re.search("SECRET|key=a/b", "".join(str(each.message) for each in skips))


@pytest.mark.parametrize(
    "call", [load, read_mean_image, FixedNormalizer.from_config, partial(save, ZNormalizer())]
)
def test_what_takes_only_a_path_keeps_the_secrets_of_a_url(server, call):
    with pytest.raises(FileNotFoundError, match="a.json is a URL") as caught:
        call(f"{server.with_password}/a.json{QUERY}")
    assert "SECRET" not in all_text_of(caught.value)


def test_no_repr_label_or_fitted_normaliser_holds_a_secret(server, tmp_path, X):
    url = f"{server.with_password}/a.zip{QUERY}"
    assert "a.zip" in repr(ImageFiles(url))
    assert "SECRET" not in repr(ImageFiles(url))
    assert b"SECRET" not in pickle.dumps(ZNormalizer().fit(url))
    assert "SECRET" not in str(GroupedNormalizer(ZNormalizer(), by="(.*)").fit(url).groups_)
    write_tree(tmp_path, {"small.png": X[0, :1, :4, :4]})
    for source, mask in [
        (f"{url}#/birds", None),
        (X, url),
        ([f"{url}#/a.png"], [f"{server.with_password}/small.png{QUERY}"]),
    ]:
        with pytest.raises((FileNotFoundError, ValueError), match="a.zip") as caught:
            ZNormalizer().fit(source, mask=mask)
        assert "SECRET" not in all_text_of(caught.value)


@pytest.mark.parametrize("secret", ["password", "signature"])
def test_secrets_reach_copies_and_workers_but_no_pickle(server, X, secret):
    url = f"{server.with_password}/a.zip"
    if secret == "signature":
        url = f"{server.url}/a.zip{QUERY}"
        server.query = QUERY
    files = ImageFiles(url)
    for part in (files, files[1:], files[:0]):
        with pytest.raises(TypeError, match="Cannot pickle.*a.zip.*fsspec") as caught:
            pickle.dumps(part)
        assert "SECRET" not in str(caught.value)
    for_worker = pickle.loads(ForkingPickler.dumps(files))
    for other in (copy.copy(files), copy.deepcopy(files), for_worker):
        assert_array_equal(list(other), X)


def test_a_secret_in_an_excluded_entry_is_not_pickled(server):
    column = np.array([f"{server.url}/data/a.png", f"{server.url}/data/dogs/d.png{QUERY}"])
    with pytest.raises(TypeError, match="Cannot pickle"):
        pickle.dumps(ImageFiles(column, exclude="dogs"))


def test_a_query_that_is_no_secret_can_be_pickled(server, X):
    files = ImageFiles(f"{server.url}/a.zip?download=1")
    assert_array_equal(list(pickle.loads(pickle.dumps(files))), X)


def test_credentials_in_the_configuration_of_fsspec_stay_out_of_a_pickle(server, X, monkeypatch):
    options = {"client_kwargs": {"headers": {"Authorization": "Bearer SECRET"}}}
    monkeypatch.setitem(fsspec.config.conf, "http", options)
    saved = pickle.dumps(ImageFiles(f"{server.url}/a.zip"))
    assert b"SECRET" not in saved
    assert_array_equal(list(pickle.loads(saved)), X)


def test_exclude_sees_past_a_query(server, X):
    files = ImageFiles(f"{server.with_password}/data/{QUERY}", exclude=["a.png", "cats/old"])
    assert_array_equal(list(files), X[[1, 3]])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("https://me:p@ss@host:80/a@2x.png?key=a/b&sig=c.d", "https://host:80/a@2x.png"),
        ("ftp://me:p/ss@host/a.png", "ftp://host/a.png"),
        ("https://TOKEN@host/a.png?TOKEN", "https://host/a.png"),
        (
            "simplecache::https://host/my a.zip?k=a/b#/c.png",
            "simplecache::https://host/my a.zip/c.png",
        ),
        ("az://container/a.png?sig=a/b", "az://container/a.png"),
        ("s3://bucket/a?.png", "s3://bucket/a?.png"),
        ("http://host:80/a@2x.png", "http://host:80/a@2x.png"),
        ("me:you@home/why?a=b.png", "me:you@home/why?a=b.png"),
    ],
)
def test_what_is_shown_of_a_name(name, expected):
    assert shown(name) == expected
    template = "Cannot read {0}: is it {0!r}? Try {0}."
    message = Message(template.format(name))
    assert message == "".join(message.parts) == template.format(expected)


def test_unescaping_a_name_cannot_change_its_folder():
    assert shown("http://host/%2E%2E/a%2Fb%5C%00%20c.png") == "http://host/%2E%2E/a%2Fb%5C%00 c.png"
    assert shown("http://host/a%20b.zip/c%20d.png") == "http://host/a b.zip/c%20d.png"
    assert shown("s3://bucket/a%20b.png") == "s3://bucket/a%20b.png"

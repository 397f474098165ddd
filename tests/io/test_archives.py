"""Archives and URLs give what the unpacked folder gives."""

import gzip
import io
import multiprocessing
import os
import pickle
import pickletools
import struct
import tarfile
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from imgnorm import (
    DataWarning,
    FixedNormalizer,
    ImageFiles,
    PerImageNormalizer,
    ZNormalizer,
    read_image,
)
from imgnorm._io import streaming
from tests.io.datasets import encode, photo, serving, write_archive, write_tree
from tests.oracle import assert_exact_statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ["a.png", "cats/b.png", "cats/old/c 1.png", "dogs/é.png", "no extension"]
KINDS = ["zip", "tar", "tar.gz", "tgz", "tar.bz2", "tar.xz"]


@pytest.fixture
def X(rng):
    return np.stack([photo(rng) for _ in NAMES])


@pytest.fixture
def contents(X):
    """Out of order, and among files that are no images."""
    clutter = {"__MACOSX/._a.png": b"\0", "cats/.x.png": b"", "a.cls": b"3", "LICENSE": b"Free"}
    return {NAMES[index]: encode(X[index]) for index in (3, 0, 4, 2, 1)} | clutter


@pytest.fixture
def memory(tmp_path):
    system = fsspec.filesystem("memory")
    yield system, f"memory://{tmp_path.name}"
    system.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_threads", [1, 3])
def test_an_archive_is_read_in_place_as_a_folder(tmp_path, X, contents, kind, n_threads):
    archive = write_archive(tmp_path / f"data.{kind}", contents)
    files, weights = ImageFiles(archive), [1, 0, 3, 2, 1]
    assert files.paths == [f"{archive}/{name}" for name in NAMES]
    assert files.left_out == [f"{archive}/LICENSE"]
    norm = ZNormalizer(n_threads=n_threads).fit(files, sample_weight=weights)
    assert_exact_statistics(norm, X.repeat(weights, 0))
    assert_array_equal(FixedNormalizer(0, 1, n_threads=n_threads).transform(archive), X)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_paths_lead_into_an_archive(tmp_path, X, contents, kind):
    archive = write_archive(tmp_path / f"data.{kind}", {f"./{k}": v for k, v in contents.items()})
    assert_array_equal(read_image(archive / "cats/b.png"), X[1])
    assert_array_equal(list(ImageFiles(archive / "cats")), X[1:3])
    assert_array_equal(list(ImageFiles(archive / "*/*.png")), X[[1, 3]])
    assert_array_equal(list(ImageFiles(archive / "**/*.png", exclude="old")), X[[0, 1, 3]])
    assert_array_equal(list(ImageFiles(ImageFiles(archive).paths[::-1])), X[::-1])
    with pytest.raises(FileNotFoundError, match="birds"):
        ImageFiles(archive / "birds")


def test_a_folder_may_be_named_like_an_archive(tmp_path, X, contents):
    assert_array_equal(list(ImageFiles(write_tree(tmp_path / "train.zip", contents))), X)


def test_a_glob_opens_archives_only_if_all_are(tmp_path, rng):
    X = np.stack([photo(rng) for _ in range(12)])  # More than are kept open.
    for number, image in enumerate(X):
        write_archive(tmp_path / f"{number:02}.tar", {"a.png": image, "a.json": b"{}"})
    assert_array_equal(list(ImageFiles(tmp_path / "*")), X)
    with pytest.raises(ValueError, match="00.tar.*glob"):
        ImageFiles(tmp_path)
    write_tree(tmp_path, {"cover.png": X[0]})
    with pytest.raises(ValueError, match=r"beside 12.*name the archive.*exclude='\*.tar'"):
        ImageFiles(tmp_path / "*")
    write_tree(tmp_path, {f"{number}.png": image for number, image in enumerate(X)})
    with pytest.warns(DataWarning, match="Left out 12.*name the archive"):
        assert len(ImageFiles(tmp_path / "*")) == 13


def test_links_in_a_tar(tmp_path, X):
    archive = write_archive(tmp_path / "a.tar", {"d/a.png": X[0]})
    links = [("b", tarfile.LNKTYPE, "d/a.png"), ("d/c", tarfile.SYMTYPE, "a.png")]
    with tarfile.open(archive, "a") as tar:
        for name, kind, target in [*links, ("e", tarfile.SYMTYPE, "../outside.png")]:
            link = tarfile.TarInfo(f"{name}.png")
            link.type, link.linkname = kind, target
            tar.addfile(link)
    assert_array_equal(list(ImageFiles(archive)[:3]), X[[0, 0, 0]])
    with pytest.raises(FileNotFoundError, match="e.png"):
        ImageFiles(archive)[3]


def test_a_compressed_tar_is_fitted_without_going_back(tmp_path, rng, monkeypatch):
    images = {f"{number}.png": photo(rng, size=(64, 64)) for number in rng.permutation(60)}
    files = ImageFiles(write_archive(tmp_path / "a.tar.gz", images))
    offsets, seek = [], gzip.GzipFile.seek
    monkeypatch.setattr(gzip.GzipFile, "seek", lambda *a: (offsets.append(a[1]), seek(*a))[1])
    assert_exact_statistics(ZNormalizer(n_threads=4).fit(files), np.stack([*images.values()]))
    assert len(offsets) == 60
    assert offsets == sorted(offsets)


def test_each_image_in_a_compressed_tar_gets_its_own_statistics(tmp_path, X, contents):
    archive = write_archive(tmp_path / "a.tgz", dict(reversed(contents.items())))
    with pytest.warns(DataWarning, match="unpacking"):
        offset, _ = PerImageNormalizer().statistics(archive)
    np.testing.assert_allclose(offset, X.mean((2, 3)))


def test_indexing_warns_but_masks_do_not_in_a_compressed_tar(tmp_path, X, contents):
    archive = write_archive(tmp_path / "a.tgz", contents)
    with pytest.warns(DataWarning, match="unpacking") as caught:
        assert_array_equal(list(ImageFiles(archive)), X)
    assert len(caught) == 1
    valid = X[:, :1] > 99
    masks = write_archive(tmp_path / "m.zip", dict(zip(NAMES, valid.astype("uint8"), strict=True)))
    for mask in (masks, list(valid[:, 0])):
        assert_exact_statistics(ZNormalizer().fit(archive, mask=mask), np.where(valid, X, np.nan))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_truncated_archive_teaches_nothing(tmp_path, X, contents, kind):
    archive = write_archive(tmp_path / f"data.{kind}", contents)
    whole, norm = archive.read_bytes(), ZNormalizer().fit(X[:1])
    cuts = [0, 100, len(whole) // 2, len(whole) - 5]
    if kind == "tar":  # Between two members, and inside a header.
        with tarfile.open(archive) as tar:
            cuts[-1:] = [tar.getmembers()[2].offset + extra for extra in (0, 100)]
    for cut in cuts:
        archive.write_bytes(whole[:cut])
        with pytest.raises(OSError, match=rf"data\.{kind}: .*Replace it"):
            norm.partial_fit(archive)
    assert_exact_statistics(norm, X[:1])
    write_archive(tmp_path / f"other.{kind}", contents)
    with pytest.warns(DataWarning, match=f"Skipped .*data.{kind}"):
        assert len(ImageFiles(tmp_path / "*", on_error="skip")) == len(X)


def test_a_damaged_or_encrypted_member_is_named(tmp_path, X):
    archive = write_archive(tmp_path / "a.zip", {"b.png": X[0]})
    whole = archive.read_bytes()
    for position, cause in ((500, "damaged"), (whole.rindex(b"PK\1\2") + 8, "encrypted")):
        archive.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(OSError, match=f"a.zip/b.png.*{cause}"):
            ZNormalizer().fit(archive)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_member_past_max_bytes_is_not_unpacked(tmp_path, X, kind, monkeypatch):
    archive = write_archive(tmp_path / f"a.{kind}", {"b.png": encode(X[0]).ljust(10**6, b"\0")})
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(archive, max_bytes=10**6)), X[:1])
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(OSError, match="b.png.*max_bytes=1000000"):
        ZNormalizer().fit(ImageFiles(archive, max_bytes=10**5))


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


def write_zip(path, method, contents):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


ZIP_METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


@pytest.mark.parametrize("method", ZIP_METHODS)
def test_every_kind_of_zip_is_read_to_its_checksum(tmp_path, X, contents, method):
    archive = write_zip(tmp_path / "a.zip", method, contents)
    assert_array_equal(list(ImageFiles(archive)), X)
    whole = bytearray(archive.read_bytes())
    whole[whole.index(b"PK\1\2") + 16] ^= 1
    archive.write_bytes(whole)
    with pytest.raises(OSError, match="a.zip/dogs/é.png.*damaged"):
        ZNormalizer().fit(archive)


@pytest.mark.parametrize("kind", ["tar.gz", "tar.bz2", "tar.xz"])
def test_no_flipped_bit_in_a_compressed_tar_changes_a_pixel(tmp_path, rng, X, kind):
    archive = write_archive(tmp_path / f"a.{kind}", {"a.bmp": encode(X[0], "bmp")})
    whole = archive.read_bytes()
    for position in rng.integers(100, len(whole) - 100, 20):
        archive.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(OSError, match=f"a.{kind}"):
            ImageFiles(archive)


@pytest.mark.parametrize("method", ZIP_METHODS[1:])
def test_a_zip_bomb_is_not_unpacked_to_list_or_read_it(tmp_path, X, method, request):
    bomb = encode(X[0]).ljust(32 << 20, b"\0")
    archive = write_zip(tmp_path / "a.zip", method, {"no extension": bomb})
    whole = bytearray(archive.read_bytes())
    struct.pack_into("<I", whole, whole.rindex(b"PK\1\2") + 24, 5000)  # The unpacked size.
    (tmp_path / "liar.zip").write_bytes(whole.replace(b"no extension", b"aaaaaaaa.png"))
    request.getfixturevalue("little_memory")
    with pytest.raises(OSError, match=f"max_bytes={32 << 20}"):
        ImageFiles(archive, max_bytes=10**7)[0]
    with pytest.raises(OSError, match="damaged"):
        ImageFiles(tmp_path / "liar.zip", max_bytes=10**7)[0]


@pytest.mark.parametrize("name", ["IM0001", "a.dcm"])
def test_a_dicom_past_max_bytes_is_not_searched_for_its_pixels(tmp_path, name, request):
    archive = write_archive(tmp_path / "a.zip", {name: bytes(128) + b"DICM" + bytes(32 << 20)})
    request.getfixturevalue("little_memory")
    with pytest.raises(OSError, match=f"{name}.*max_bytes"):
        ImageFiles(archive, max_bytes=10**7)[0]


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.XGLTYPE])
@pytest.mark.parametrize(("size", "repeats"), [(32 << 20, 1), (1 << 19, 64)])
def test_a_tar_with_a_huge_name_is_refused_unread(tmp_path, kind, size, repeats, request):
    header = tarfile.TarInfo("name")
    header.type, header.size = kind, size
    # Newer Pythons refuse a pax header that is not made of records such as this.
    record = f"{size} comment=".encode().ljust(size - 1, b"a") + b"\n"
    content = (header.tobuf() + record) * repeats + tarfile.TarInfo("a.png").tobuf()
    (tmp_path / "a.tgz").write_bytes(gzip.compress(content + bytes(1024), 1))
    request.getfixturevalue("little_memory")
    with pytest.raises(OSError, match="a.tgz.*name or header takes"):
        ImageFiles(tmp_path / "a.tgz")


def test_a_name_in_a_tar_may_be_as_long_as_a_path(tmp_path, X):
    archive = write_archive(tmp_path / "a.tar", {"folder/" * 500 + "a.png": X[0]})
    assert_array_equal(list(ImageFiles(archive)), X[:1])
    with pytest.raises(OSError, match="name has over 4,096"):
        ImageFiles(write_archive(archive, {"folder/" * 600 + "a.png": X[0]}))


def test_a_large_member_is_measured_in_pieces(tmp_path, X, monkeypatch):
    monkeypatch.setattr(streaming, "LARGE_BYTES", 1000)
    tifffile.imwrite(file := io.BytesIO(), X[0], photometric="rgb", tile=(16, 16))
    archive = write_archive(tmp_path / "a.zip", {"a.tif": file.getvalue()})
    assert_exact_statistics(ZNormalizer().fit(archive), X[:1])


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_pickle_holds_no_handle_and_no_private_class(tmp_path, X, contents, kind):
    files = ImageFiles(write_archive(tmp_path / f"a.{kind}", contents))
    saved = pickle.dumps(files[1:3])
    assert_array_equal(list(pickle.loads(saved)), X[1:3])
    words = [word for _, word, _ in pickletools.genops(saved) if isinstance(word, str)]
    assert not [word for word in words if word.startswith("imgnorm.") or "dogs" in word]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_forked_workers_do_not_share_a_position(tmp_path, rng, kind):
    X = np.stack([photo(rng, size=(64, 64)) for _ in range(9)])
    files = ImageFiles(write_archive(tmp_path / f"a.{kind}", {f"{n}.png": X[n] for n in range(9)}))

    def read():
        for index in np.random.default_rng(os.getpid()).integers(0, 9, 300):
            assert np.array_equal(files[index], X[index])

    workers = [multiprocessing.get_context("fork").Process(target=read) for _ in range(2)]
    for worker in workers:
        worker.start()
    read()
    assert [worker.join() or worker.exitcode for worker in workers] == [0, 0]


def test_the_memory_file_system(tmp_path, X, contents, memory):
    system, url = memory
    system.pipe({f"{url}/data/{name}": content for name, content in contents.items()})
    for kind in KINDS[:3]:
        system.pipe(f"{url}/a.{kind}", write_archive(tmp_path / f"a.{kind}", contents).read_bytes())
    assert ImageFiles(f"{url}/data/").paths == [f"{url}/data/{name}" for name in NAMES]
    for source in ("data", "dat*", "a.zip", "a.tar", "*.tar.gz"):
        assert_exact_statistics(ZNormalizer().fit(f"{url}/{source}"), X)
    assert_array_equal(list(ImageFiles(f"{url}/data/**/*.png", exclude="dogs")), X[:3])
    assert_array_equal(read_image(f"{url}/a.zip/a.png"), X[0])
    with pytest.raises(FileNotFoundError, match="typo"):
        ImageFiles(f"{url}/typo")


def test_a_web_server(tmp_path, X, contents):
    pytest.importorskip("aiohttp")
    write_tree(tmp_path / "data", contents)
    for kind in KINDS[:3]:
        write_archive(tmp_path / f"a.{kind}", contents)
    with serving(tmp_path) as url:
        for source in ("data/", "data", "a.zip", "a.tar", "a.tar.gz", "*.tar", "a.zip?key=a%2Fb"):
            assert_exact_statistics(ZNormalizer().fit(f"{url}/{source}"), X)
        assert_array_equal(list(ImageFiles([f"{url}/data/a.png?key=1"] * 2)), X[[0, 0]])
        for missing in ("gone.png", "gone.zip", "gone/"):
            with pytest.raises(FileNotFoundError, match=missing):
                ZNormalizer().fit(f"{url}/{missing}")

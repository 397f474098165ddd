"""A store whose listings fsspec caches, as it does those of S3 and FTP."""

import io

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from imgnorm import DataWarning, ImageFiles, ZNormalizer, read_image
from tests.io.datasets import encode, photo
from tests.oracle import assert_exact_statistics


class CachingStore(fsspec.AbstractFileSystem):
    """Serves ``files``, and refuses to list the folders in ``locked``."""

    protocol = "cachingstore"

    def ls(self, path, detail=True, **kwargs):
        if path in self.locked:
            raise PermissionError(path)
        if path not in self.dircache:
            self.dircache[path] = self.list_now(path)
        return self.dircache[path]

    def list_now(self, folder):
        prefix = f"{folder}/".lstrip("/")
        entries = {}
        for path, content in self.files.items():
            if path.startswith(prefix):
                name, slash, _ = path.removeprefix(prefix).partition("/")
                kind = "directory" if slash else "file"
                entries[name] = {"name": prefix + name, "type": kind, "size": len(content)}
        return list(entries.values())

    def _open(self, path, *args, **kwargs):
        return io.BytesIO(self.files[path][: self.info(path)["size"]])


@pytest.fixture
def X(rng):
    return np.stack([photo(rng) for _ in range(3)])


@pytest.fixture
def store(X):
    fsspec.register_implementation("cachingstore", CachingStore, clobber=True)
    CachingStore.files = {"bucket/a/1.png": encode(X[0]), "bucket/b/2.png": encode(X[1])}
    CachingStore.locked = set()
    yield CachingStore
    CachingStore.clear_instance_cache()


@pytest.mark.parametrize("name", ["bucket/b/3.png", "bucket/c/3.png"])
def test_a_new_search_sees_a_new_file(store, X, name):
    assert_exact_statistics(ZNormalizer().fit("cachingstore://bucket"), X[:2])
    store.files[name] = encode(X[2])
    assert_exact_statistics(ZNormalizer().fit("cachingstore://bucket"), X)


def test_a_new_file_can_be_named(store, X):
    assert_array_equal(list(ImageFiles("cachingstore://bucket")), X[:2])
    store.files["bucket/b/3.png"] = encode(X[2])
    assert_array_equal(list(ImageFiles(["cachingstore://bucket/b/3.png"])), X[2:])


def test_a_new_file_can_be_read_alone(store, X):
    assert len(ImageFiles("cachingstore://bucket")) == 2
    store.files["bucket/b/3.png"] = encode(X[2])
    assert_array_equal(read_image("cachingstore://bucket/b/3.png"), X[2])


def test_a_new_file_is_seen_through_a_cache_of_files(store, X):
    assert len(ImageFiles("simplecache::cachingstore://bucket")) == 2
    store.files["bucket/b/3.png"] = encode(X[2])
    assert_array_equal(list(ImageFiles("simplecache::cachingstore://bucket")), X)


@pytest.mark.parametrize("source", ["bucket", "bucket/*/*.png"])
def test_a_folder_that_cannot_be_listed_follows_on_error(store, X, source):
    store.locked.add("bucket/a")
    with pytest.raises(PermissionError, match="bucket/a"):
        ImageFiles(f"cachingstore://{source}")
    with pytest.warns(DataWarning, match="Skipped .*bucket/a"):
        files = ImageFiles(f"cachingstore://{source}", on_error="skip")
    assert_array_equal(list(files), X[1:2])

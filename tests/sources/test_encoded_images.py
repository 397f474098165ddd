"""Encoded images and columns work wherever paths do."""

import io
import os
import pickle

import imagecodecs
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline

from imgnorm import (
    FixedNormalizer,
    Flatten,
    GroupedNormalizer,
    ImageFiles,
    ZNormalizer,
    pad_images,
    read_image,
)
from tests.io.datasets import encode, photo, write_tree
from tests.oracle import assert_exact_statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def X(rng):
    return np.stack([photo(rng) for _ in range(3)])


@pytest.fixture
def paths(tmp_path, X):
    write_tree(tmp_path, {f"{number}.png": image for number, image in enumerate(X)})
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize(
    "form",
    [
        lambda path: path.read_bytes(),
        lambda path: io.BytesIO(path.read_bytes()),
        lambda path: {"bytes": path.read_bytes(), "path": "elsewhere.png"},
        lambda path: {"bytes": None, "path": str(path)},
        os.fsencode,
    ],
)
def test_an_encoded_image_is_as_good_as_a_path(X, paths, form):
    files = [form(path) for path in paths]
    records = [{"image": file, "label": 0} for file in files]
    for source in (files, iter(files), records, [(file, 0) for file in files], pd.Series(files)):
        assert_exact_statistics(ZNormalizer().fit(source), X)
    assert_array_equal(read_image(files[1]), X[1])
    assert_array_equal(FixedNormalizer(0, 1).fit_transform(files[0]), X[:1])
    assert_array_equal(pad_images(files).images, X)
    assert_array_equal(list(pickle.loads(pickle.dumps(ImageFiles(files)[1:]))), X[1:])


def test_an_open_file_is_left_as_it_was(X, paths):
    with paths[0].open("rb") as file:
        file.seek(5)
        assert_array_equal(read_image(file), X[0])
        assert file.tell() == 5


def test_an_image_written_as_text_is_no_path():
    assert read_image(b"P2 2 1 255 7 9").tolist() == [[[7, 9]]]


def test_bad_bytes_are_named_by_their_position(X):
    contents = [encode(X[0]), encode(X[1])[:200]]
    with pytest.raises(OSError, match="encoded image 1.*truncated"):
        ZNormalizer().fit(contents)
    with pytest.raises(OSError, match=r"X\[1\].*truncated"):
        ZNormalizer().fit(iter(contents))


@pytest.mark.parametrize(
    "column",
    [
        lambda names: pd.Series(names, index=[7, 3, 5]),
        lambda names: pd.Series(names, dtype="category"),
        lambda names: pd.DataFrame({"path": names}),
        np.array,
        lambda names: np.array(names, object)[:, None],
        lambda names: np.array(names, "S"),
    ],
)
def test_a_column_is_a_list_of_paths(X, paths, column):
    column = column([str(path) for path in paths[::-1]])
    norm = ZNormalizer().fit(column)
    assert_exact_statistics(norm, X)
    assert_array_equal(norm.transform(column), norm.transform(X[::-1]))
    assert_array_equal(list(ImageFiles(column)), X[::-1])
    assert_array_equal(pad_images(column).images, X[::-1])
    assert_array_equal(Flatten().fit(column).transform(column), X[::-1].reshape(3, -1))


@pytest.mark.parametrize("selection", ["path", ["path"]])
def test_a_pipeline_on_a_frame(X, paths, selection):
    frame = pd.DataFrame({"path": list(map(str, paths)), "age": [3, 4, 5]})
    images = make_pipeline(FixedNormalizer(0, 1), Flatten())
    table = ColumnTransformer([("images", images, selection)]).fit_transform(frame)
    assert_array_equal(table, X.reshape(3, -1))


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_gap_in_a_column_is_named_by_its_row(paths, gap):
    with pytest.raises(TypeError, match="in row 1.*drop the rows"):
        ZNormalizer().fit(pd.Series([paths[0], gap, paths[2]]))


def test_encoded_images_never_pair_with_a_folder_by_position(tmp_path, X, paths):
    masks = {f"masks/{n}.png": (image[:1] > 99).astype(np.uint8) for n, image in enumerate(X)}
    folder = write_tree(tmp_path, masks) / "masks"
    contents = [path.read_bytes() for path in paths[::-1]]
    for mask in (folder, [folder], ImageFiles(folder)):
        with pytest.raises(ValueError, match="give a list"):
            ZNormalizer().fit(contents, mask=mask)
    norm = ZNormalizer().fit(contents, mask=sorted(folder.iterdir())[::-1])
    assert np.isclose(norm.mean_[0], X[:, 0][X[:, 0] > 99].mean(), rtol=1e-12)


def test_numbers_written_as_text_are_no_paths():
    assert ZNormalizer().fit(pd.DataFrame({"a": ["1", "3"]})).mean_ == [2]


def test_encoded_images_have_no_folder_to_be_grouped_by():
    encoded = [imagecodecs.png_encode(np.eye(4, dtype="uint8"))] * 2
    with pytest.raises(ValueError, match="encoded images have none. Pass groups"):
        GroupedNormalizer(ZNormalizer(), by="folder").fit(encoded)

"""Choosing among files: exclude, bands, reader, sample, and what is left out."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from imgnorm import DataWarning, ImageFiles, ZNormalizer, read_image
from tests.io.datasets import photo, write_archive, write_tree
from tests.oracle import assert_exact_statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ["1.png", "1_mask.png", "a/masks/2.png", "masks/3.png", "masks_on/4.png"]


@pytest.mark.parametrize(
    ("exclude", "kept"),
    [
        ("masks", [0, 1, 4]),
        ("masks/", [0, 1, 4]),
        ("a/masks", [0, 1, 3, 4]),
        ("*_mask.*", [0, 2, 3, 4]),
        ("a*.png", [0, 1, 3, 4]),
        (["**/1*", "./masks_on"], [2, 3]),
        ([], [0, 1, 2, 3, 4]),
    ],
)
def test_exclude_matches_within_the_source(tmp_path, rng, exclude, kept):
    root = write_tree(tmp_path / "masks", dict.fromkeys(NAMES, photo(rng)))
    listed = [root / name for name in NAMES]
    for source in (root, root / "**/*.png", listed, ImageFiles(root)):
        assert ImageFiles(source, exclude=exclude).paths == [str(listed[n]) for n in kept]


@pytest.mark.parametrize("source", ["data", "./data/", "data/**/*.png"])
def test_a_pattern_may_start_with_the_source(tmp_path, rng, monkeypatch, source):
    monkeypatch.chdir(write_tree(tmp_path, {f"data/{name}": photo(rng) for name in NAMES}))
    for pattern in ("data/masks", "./data/masks/*", tmp_path / "data/masks"):
        for files in (source, tmp_path / source, ImageFiles(source)):
            kept = [path.split("data/")[-1] for path in ImageFiles(files, exclude=pattern).paths]
            assert kept == [name for name in NAMES if name != "masks/3.png"]
    assert len(ImageFiles(source, exclude=["masks", "data/absent", "*.bmp"])) == 3


def test_a_stack_stays_one_image_when_it_is_wrapped(tmp_path, rng):
    bands = {f"{scene}_{band}.png": photo(rng, 1) for scene in "ab" for band in ("B1", "B2")}
    stacked = ImageFiles(write_tree(tmp_path, bands), bands=["B2", "B1"])
    (image,) = ImageFiles(stacked, exclude="a_*")
    assert_array_equal(image, np.concatenate([bands["b_B2.png"], bands["b_B1.png"]]))
    with pytest.raises(ValueError, match="choose among those names"):
        ImageFiles(stacked, bands=[0])


def test_an_npz_says_how_to_name_its_images(tmp_path, rng):
    np.savez(tmp_path / "digits.npz", x=photo(rng)[None])
    with pytest.raises(OSError, match="digits.npz.*name it with key"):
        ZNormalizer().fit(tmp_path / "digits.npz")


def test_excluding_everything_is_an_error(tmp_path, rng):
    with pytest.raises(ValueError, match="exclude"):
        ImageFiles(write_tree(tmp_path, {"a.png": photo(rng)}), exclude="*")


@pytest.mark.parametrize("name", ["a.nc", "a.mp4", "a.h5", "IM0001"])
def test_what_may_hold_pixels_is_not_left_out_in_silence(tmp_path, rng, name):
    content = b"SIMPLE  = T".ljust(2880) + bytes(64)
    labels = {"a.txt": b"", "a.png.aux.xml": b"", "train.py": b"pass", "Thumbs.db": b"\0"}
    write_tree(tmp_path, {"a.png": photo(rng), name: content} | labels)
    with pytest.warns(DataWarning, match=f"Left out 1 .*{name}") as caught:
        files = ImageFiles([tmp_path])
    assert len(caught) == 1
    assert files.left_out == sorted(str(tmp_path / n) for n in (name, "train.py", "Thumbs.db"))
    assert len(ImageFiles(tmp_path, exclude=name).left_out) == 2


@pytest.mark.parametrize(("name", "function"), [("a.csv", "read_csv"), ("a.parquet", "_parquet")])
def test_a_table_says_how_to_pass_its_column(tmp_path, name, function):
    with pytest.raises(ValueError, match=f"{name}.*column.*{function}"):
        ZNormalizer().fit(write_tree(tmp_path, {name: b"path,label"}) / name)


def test_numbers_pick_channels(tmp_path, rng):
    image = photo(rng, 4)
    path = write_tree(tmp_path, {"a.png": image}) / "a.png"
    assert_array_equal(read_image(path, bands=[3, 0], alpha="keep"), image[[3, 0]])
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(path, bands=(2, 1))), image[None, [2, 1]])
    with pytest.raises(OSError, match="a.png.*no band 3.*bands"):
        read_image(path, bands=[3])
    for bands in ([], [-1], [0, "B1"], "B1", 2, [True]):
        with pytest.raises(ValueError, match="bands must"):
            ImageFiles(path, bands=bands)


@pytest.mark.parametrize("form", ["LC08_B1X_{scene}_B{band}.png", "B{band}/{scene}.png"])
def test_names_stack_files(tmp_path, rng, form):
    X, root = np.stack([photo(rng, 3) for _ in range(2)]), tmp_path / "B1"
    for number, band in enumerate((1, 10, 2)):
        write_tree(root, {form.format(scene=n, band=band): X[n, [number]] for n in range(2)})
    files = ImageFiles(root, bands=["B2", "B1"])
    assert_array_equal(list(pickle.loads(pickle.dumps(files[1:]))), X[1:, [2, 0]])
    assert_exact_statistics(ZNormalizer().fit(files), X[:, [2, 0]])

    last = form.format(scene=1, band=1)
    write_tree(root, {last: X[1, :1, :5]})
    with pytest.raises(ValueError, match=f"{last}.*one size"):
        files[1]
    (root / last).unlink()
    with pytest.raises(ValueError, match=f"B1 is missing.*{last}.*exclude"):
        ImageFiles(root, bands=["B2", "B1"])
    with pytest.raises(ValueError, match=r"No image has the bands \['red'\]"):
        ImageFiles(root, bands=["red"])


def test_a_reader_takes_any_file(tmp_path, rng):
    X = np.stack([photo(rng) for _ in range(2)])
    contents = {"a.raw": X[0].tobytes(), "b": X[1].tobytes(), "labels.csv": b"", ".x": b""}
    folder = write_tree(tmp_path / "data", contents)

    def from_path(path):
        return np.fromfile(path, np.uint8).reshape(X.shape[1:])

    def from_file(file):
        return np.frombuffer(file.read(), np.uint8).reshape(X.shape[1:])

    assert_exact_statistics(ZNormalizer().fit(ImageFiles(folder, reader=from_path)), X)
    assert_array_equal(read_image(folder / "b", reader=from_path, bands=[1]), X[1, 1:2])
    archive = write_archive(tmp_path / "a.zip", contents)
    assert_array_equal(list(ImageFiles(archive, reader=from_file)), X)
    with pytest.raises(OSError, match="a.raw: the reader raised AttributeError"):
        ZNormalizer().fit(ImageFiles(folder, reader=from_file))
    with pytest.raises(OSError, match="a.raw: the reader gave object"):
        ImageFiles(folder, reader=lambda path: None)[0]


def test_a_sample_is_even_ordered_and_repeatable(tmp_path, rng):
    write_tree(tmp_path, {f"{number}.png": photo(rng, 1, (2, 2)) for number in range(10)})
    files = ImageFiles(tmp_path, mode="RGB")
    samples = [files.sample(4, random_state=seed).paths for seed in range(500)]
    assert all(paths == sorted(set(paths)) and len(paths) == 4 for paths in samples)
    assert all(150 < sum(path in paths for paths in samples) < 250 for path in files.paths)
    assert files.sample(4, 7).paths == samples[7]
    assert files.sample(99, np.random.RandomState(0)).paths == files.paths
    assert files.sample(1)[0].shape == (3, 2, 2)
    for n in (0, 0.5, True):
        with pytest.raises(ValueError, match="positive whole"):
            files.sample(n)


def test_a_band_is_not_found_in_an_extension(tmp_path, rng):
    X = photo(rng)
    write_tree(tmp_path, {f"a_{band}.png": X[n : n + 1] for n, band in enumerate("rgb")})
    for bands in (["r", "g", "b"], ["r.png", "g.png", "b.png"]):
        (image,) = ImageFiles(tmp_path, bands=bands)
        assert_array_equal(image, X)

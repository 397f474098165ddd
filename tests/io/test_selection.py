"""Choosing among files: exclude, bands, reader, sample, and what is left out."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from imgnorm import DataWarning, ImageFiles, ZNormalizer, read_image
from tests.io.datasets import photo, write_archive, write_tree
from tests.io.links import make_link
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
            paths = ImageFiles(files, exclude=pattern).paths
            kept = [Path(path).as_posix().split("data/")[-1] for path in paths]
            assert kept == [name for name in NAMES if name != "masks/3.png"]
    assert len(ImageFiles(source, exclude=["masks", "data/absent", "*.bmp"])) == 3


def test_files_have_one_order_on_every_system(tmp_path, rng):
    # "/" sorts before the digits and the capitals, and a backslash after them.
    ordered = ["class1/a.png", "class10/a.png", "class1A.png", "class2/a.png"]
    contents = dict.fromkeys(reversed(ordered), photo(rng))
    root = write_tree(tmp_path / "data", contents)
    archive = write_archive(tmp_path / "a.zip", contents)
    for source, start in [(root, root), (root / "**/*.png", root), (archive, archive)]:
        paths = ImageFiles(source).paths
        assert [Path(path).relative_to(start).as_posix() for path in paths] == ordered


@pytest.mark.skipif(os.name != "nt", reason="needs the paths of Windows")
def test_exclude_takes_any_spelling_of_a_path_on_windows(tmp_path, rng):
    root = write_tree(tmp_path / "Photos", {"a.png": photo(rng), "Sub/b.png": photo(rng)})
    whole = str(root / "Sub")
    without_drive = whole.removeprefix(root.drive)
    spellings = [whole.lower(), whole.upper(), Path(whole).as_posix(), without_drive]
    spellings += ["\\\\?\\" + whole, "sub", "photos\\SUB", "*B.PNG"]
    sources = [root, root.as_posix(), str(root).lower(), f"{root.as_posix()}/**/*.png"]
    for source in sources:
        for exclude in spellings:
            paths = ImageFiles(source, exclude=exclude).paths
            assert [Path(path).name for path in paths] == ["a.png"], (source, exclude)


@pytest.mark.skipif(os.name == "nt", reason="Windows ignores letter case")
def test_letter_case_matters_to_exclude_elsewhere(tmp_path, rng):
    write_tree(tmp_path, {"a_B.png": photo(rng), "c_b.png": photo(rng)})
    assert ImageFiles(tmp_path, exclude="*_B.png").paths == [str(tmp_path / "c_b.png")]


def test_exclude_may_reach_the_source_through_a_link(tmp_path, rng):
    write_tree(tmp_path / "real", {"a.png": photo(rng), "sub/b.png": photo(rng)})
    make_link(tmp_path / "link", "real")
    for source, other in [("real", "link"), ("link", "real")]:
        files = ImageFiles(tmp_path / source, exclude=tmp_path / other / "sub")
        assert files.paths == [str(tmp_path / source / "a.png")]


def test_an_absolute_pattern_applies_to_several_relative_sources(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, dict.fromkeys(["a/1.png", "b/2.png"], photo(rng))))
    files = ImageFiles(["a", "b"], exclude=tmp_path / "b")
    assert files.paths == [str(Path("a/1.png"))]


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
    write_tree(tmp_path, {"a.png": photo(rng), "b.png": photo(rng), name: content} | labels)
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
    last_on_disk = re.escape(str(Path(last)))
    with pytest.raises(ValueError, match=f"{last_on_disk}.*one size"):
        files[1]
    (root / last).unlink()
    with pytest.raises(ValueError, match=f"B1 is missing.*{last_on_disk}.*exclude"):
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

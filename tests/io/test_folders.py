"""Folders as people have them, and the sequence of their images."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from imgnorm._io import ImageFiles, ImageReadError
from tests.io.links import make_link
from tests.io.samples import write_flat

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make(root, *names):
    return [str(write_flat(root / name, value)) for value, name in enumerate(names)]


def values(images):
    return [image.item(0) for image in images]


def test_untidy_folder_gives_its_images_sorted(tmp_path):
    root = tmp_path / "photos [2020]"
    images = make(root, "B.PNG", "a b/z/[x].png", "a b/été (1).Jpeg", "c.dat", "no extension")
    make(root, ".hidden.png", "._B.PNG", ".cache/a.png", "__MACOSX/a.png", "B.tif.ovr", "B.PNG~")
    (root / "labels.txt").write_text("cat")
    (root / "notes").write_text("BMW and P1 are not signatures")
    (root / "folder.png").mkdir()
    np.save(root / "labels.npy", np.arange(5))
    files = ImageFiles(root)
    assert files.paths == images
    assert values(files) == [0, 1, 2, 3, 4]


def test_link_loops_count_no_image_twice(tmp_path):
    root = tmp_path / "root"
    images = make(root, "real/a.png")
    make(tmp_path, "elsewhere/b.png", "neighbour.png")
    links = {"real/up": root, "alias": "real", "above": "..", "self": "self", "x": "../elsewhere"}
    for name, target in links.items():
        make_link(root / name, target)
    for source in (root, root / "**" / "*.png", root / "**"):
        assert ImageFiles(source).paths == [*images, str(root / "x" / "b.png")]


def test_dangling_links_are_not_ignored(tmp_path):
    make(tmp_path, "a.png")
    make_link(tmp_path / "b.png", "gone.png")
    with pytest.raises(FileNotFoundError, match="b.png"):
        list(ImageFiles(tmp_path))
    make_link(tmp_path / "cats", "unmounted")
    assert len(ImageFiles(tmp_path / "*.png")) == 2


@pytest.mark.parametrize("link", ["cats", "cats.v2"])
@pytest.mark.parametrize("pattern", ["", "*/*.png", "**/*.png"])
def test_a_class_that_links_to_something_unmounted_follows_on_error(tmp_path, link, pattern):
    images = make(tmp_path, "dogs/a.png")
    make_link(tmp_path / link, "unmounted")
    with pytest.raises(FileNotFoundError, match="link to something missing.*cats"):
        ImageFiles(tmp_path / pattern)
    with pytest.warns(UserWarning, match="Skipped .*cats"):
        files = ImageFiles(tmp_path / pattern, on_error="skip")
    assert (files.paths, files.skipped) == (images, [str(tmp_path / link)])
    assert ImageFiles(tmp_path / pattern, exclude=link).paths == images


def test_a_name_with_brackets_can_be_excluded(tmp_path):
    for folder in ("set[1]", "other"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.png").touch()
    for exclude in ("set[1]", tmp_path / "set[1]"):
        assert ImageFiles(tmp_path, exclude=exclude).paths == [str(tmp_path / "other" / "1.png")]


def test_recycle_bins_are_passed_over(tmp_path):
    bins = ["#recycle", "$RECYCLE.BIN", "$Recycle.Bin/S-1", "a/@Recycle"]
    make(tmp_path / "d", "a.png", *(f"{name}/b.png" for name in bins))
    archive = shutil.make_archive(str(tmp_path / "all"), "zip", tmp_path / "d")
    for source in (tmp_path / "d", tmp_path / "d/**/*.png", archive):
        assert values(ImageFiles(source)) == [0]
    assert values(ImageFiles(tmp_path / "d/#recycle")) == [1]


@pytest.mark.parametrize("pattern", ["", "*/*.png"])
def test_unreadable_subfolder_is_not_ignored(tmp_path, monkeypatch, pattern):
    images = make(tmp_path, "open/a.png", "locked/b.png")
    scandir = os.scandir

    def refuse_locked(folder):  # Permissions would not stop the superuser.
        if Path(folder).name == "locked":
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refuse_locked)
    with pytest.raises(PermissionError, match="locked"):
        ImageFiles(tmp_path / pattern)
    with pytest.warns(UserWarning, match="locked: Permission denied"):
        files = ImageFiles(tmp_path / pattern, on_error="skip")
    assert (files.paths, files.skipped) == (images[:1], [str(tmp_path / "locked")])


def test_a_file_that_is_reached_twice_counts_once(tmp_path, monkeypatch):
    make(tmp_path, "d/a.png", "d/e/b.png")
    monkeypatch.chdir(tmp_path)
    make_link(Path("link"), "d")
    for other in ("d", "./d/", "d/e", "d/**/*.png", tmp_path / "d", "link", "d/e/b.png"):
        assert values(ImageFiles(["d", other])) == [0, 1]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.png", [0, 1]),
        ("a[1].png", [1]),
        ("a[12].png", [0]),
        ("**/*.png", [0, 1, 2, 3]),
        ("set [1]/*.png", [2]),
        ("./s*", [2, 3, 4]),
        ("*/*/?.jpg", [4]),
    ],
)
def test_globs_and_names_that_look_like_them(tmp_path, monkeypatch, pattern, expected):
    make(tmp_path, "a1.png", "a[1].png", "set [1]/b.png", "set [1]/c/d.png", "set [1]/c/e.jpg")
    monkeypatch.chdir(tmp_path)
    assert values(ImageFiles(pattern)) == expected


def test_listed_files_keep_their_order_and_repeats(tmp_path):
    a, b, *_ = make(tmp_path, "a.png", "b.png", "more/c.png", "more/d.png")
    files = ImageFiles(path for path in [b, Path(a), tmp_path / "more", b])
    assert values(pickle.loads(pickle.dumps(files))) == [1, 0, 2, 3, 1]


def test_finding_nothing_is_an_error(tmp_path):
    (tmp_path / "labels.csv").touch()
    for source in (tmp_path, tmp_path / "*.png"):
        with pytest.raises(ValueError, match=f"No images found in .*{tmp_path.name}.*JPEG"):
            ImageFiles(source)
    with pytest.raises(ValueError, match="empty"):
        ImageFiles([])
    with pytest.raises(FileNotFoundError, match="typo"):
        ImageFiles(tmp_path / "typo", on_error="skip")
    with pytest.raises(TypeError, match="got int"):
        ImageFiles([0])
    with pytest.raises(ValueError, match="on_error"):
        ImageFiles(tmp_path, on_error="ignore")


def test_slices_keep_the_parameters(tmp_path):
    make(tmp_path, "a.png", "b.png", "c.png")
    files = ImageFiles(tmp_path, mode="RGB")
    assert isinstance(files[1:], ImageFiles)
    assert values(files[::-2]) == [2, 0]
    assert files[1:][-1].shape == (3, 2, 3)
    assert list(files[:0]) == []
    with pytest.raises(IndexError):
        files[3]


def test_bad_file_raises_only_when_it_is_read(tmp_path):
    make(tmp_path, "a.png")
    (tmp_path / "b.png").touch()
    files = ImageFiles(tmp_path)
    assert files[0] is not None
    with pytest.raises(ImageReadError, match="b.png"):
        files[1]


def test_skipped_files_keep_their_places_and_are_listed_once(tmp_path):
    a, empty, missing, d = make(tmp_path, "a.png", "b.png", "c.png", "d.png")
    Path(empty).write_bytes(b"")
    Path(missing).unlink()
    with pytest.warns(UserWarning, match=r"Skipped .*[bc]\.png"):
        files = ImageFiles([a, empty, missing, d], on_error="skip")
        assert values(files) == values(reversed(files))[::-1] == [0, 3]
        assert [files[index] is None for index in range(4)] == [False, True, True, False]
    assert sorted(files.skipped) == [empty, missing]
    assert files[:2].skipped == [empty]

"""``fit --by``, and the other commands with what it saves."""

import shlex
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import imgnorm
from imgnorm._io.storage import Storage
from tests.cli.files import CONTROLS, files_in, pixels_of, read_tiff, write_png, write_tiff, z

LABELS = ["$x^$", "007", "1e3", "_a", f"new{CONTROLS}line", "北"]
ESCAPED = ascii(LABELS[4])[1:-1]


@pytest.fixture
def sites(tmp_path, rng):
    """Each site's images, by the name of its folder in d."""
    images = {}
    for number, label in enumerate(LABELS):
        images[label] = rng.integers(20 * number, 90 + 30 * number, (2, 3, 6, 7), np.uint8)
        for index, image in enumerate(images[label]):
            write_png(tmp_path / "d" / label / f"{index}_cam{index}.png", image)
    return images


def standardised(image, images):
    return z(image, pixels_of(images).mean(1), pixels_of(images).std(1))


def test_each_group_equals_numpy_and_its_label_stays_text(cli, sites):
    groups = cli("fit", "d", "--by", "folder", "--json", "--percentiles", 5, 95).json["groups"]
    assert [(group["group"], group["images"]) for group in groups] == [(n, 2) for n in LABELS]
    for group, images in zip(groups, sites.values(), strict=True):
        pixels = pixels_of(images)
        expected = [pixels.mean(1), pixels.std(1), np.percentile(pixels, 95, axis=1)]
        assert_allclose([group["mean"], group["std"], group["high"]], expected)

    account, table = cli("fit", "d", "--by", "folder", "-o", "n.json").text.split("\n\n")
    assert account.startswith("12 images in 6 groups, 3 channels")
    assert "\x1b" not in account + table
    rows = [row.split() for row in table.splitlines()[1:]]
    assert [row[0] for row in rows] == [*LABELS[:4], ESCAPED, "北"]
    assert_allclose(np.array(rows[1][2:5], float), pixels_of(sites["007"]).mean(1), rtol=1e-5)
    assert cli("show", "n.json").text.endswith(table)


def test_a_pattern_and_masks(cli, sites, rng):
    valid = rng.random((1, 6, 7)) > 0.5
    for name in files_in("d"):
        write_png(f"m/{name}", valid.astype(np.uint8))
    groups = cli("fit", "d", "--by", r"(cam\d)", "--mask", "m", "--json").json["groups"]
    assert [group["group"] for group in groups] == ["cam0", "cam1"]
    expected = np.hstack([images[1][:, valid[0]] for images in sites.values()])
    assert_allclose(groups[1]["std"], expected.std(1))


def test_a_folder_is_read_once_even_for_the_plot(cli, rng, monkeypatch):
    for number in range(200):
        write_png(f"d/{number % 4}/{number}.png", rng.integers(0, 255, (3, 4, 4), np.uint8))
    opened, original = [], Storage.open
    monkeypatch.setattr(
        Storage, "open", lambda self, path, *a: (opened.append(path), original(self, path, *a))[1]
    )
    assert cli("fit", "d", "--by", "folder", "--plot", "p.png", "--on-mismatch", "ignore").text
    assert sorted(opened) == [f"d/{name}" for name in files_in("d")]


def test_a_group_of_grey_files_counts_as_rgb(cli, sites):
    write_png("d/grey/a.png", grey := sites["007"][0, :1])
    record = cli("fit", "d", "--by", "folder", "--json").json
    assert record["images"] == 13
    assert_allclose(record["groups"][4]["mean"], [grey.mean()] * 3)


def test_the_plot_compares_the_groups(cli, sites, figures):
    assert cli("fit", "d", "--by", "folder", "--plot", "p.png").err == ""
    red, _, blue = figures[0].axes
    names = [label.get_text() for label in red.get_yticklabels()]
    assert names == [*LABELS[:4], ESCAPED, r"\u5317"]
    points, _, (bars,) = blue.containers[0]
    pixels = np.array([images[:, 2].ravel() for images in sites.values()])
    assert_allclose(points.get_xdata().astype(float), pixels.mean(1))
    assert_allclose([bar[1, 0] - bar[0, 0] for bar in bars.get_segments()], 2 * pixels.std(1))


def test_apply_goes_by_the_group_and_inverts_wherever_results_are_put(cli, sites):
    cli("fit", "d", "--by", "folder", "-o", "n.json", "--max-value", "auto")
    assert cli("apply", "n.json", "d", "-o", "out").err == ""
    for label, images in sites.items():
        result = read_tiff(f"out/{label}/1_cam1.tif")
        assert_allclose(result, standardised(images[1], images), atol=1e-5)
    assert b"007" not in Path("out/007/1_cam1.tif").read_bytes()[:300]
    shutil.move("out/007/1_cam1.tif", "out/1e3/moved.tif")
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    assert_array_equal(read_tiff("back/1e3/moved.tif"), sites["007"][1], strict=True)
    assert_array_equal(read_tiff("back/1e3/0_cam0.tif"), sites["1e3"][0], strict=True)

    cli("fit", "d", "--by", "folder", "-o", "other.json")
    error = cli("apply", "other.json", "out", "-o", "wrong", "--inverse").error
    assert "another normaliser" in error


def test_an_unseen_group_stops_or_is_pooled(cli, sites):
    cli("fit", "d/007", "d/1e3", "--by", "folder", "-o", "n.joblib")
    error = cli("apply", "n.joblib", "d/007", "d/_a", "-o", "out", "--trust-pickle").error
    assert "group '_a'" in error and "unknown='pooled'" in error
    assert not Path("out").exists()
    grouped = joblib.load("n.joblib")
    assert grouped.normalizers_["007"].layout == "NCHW"
    imgnorm.save(grouped.set_params(unknown="pooled"), "n.json")
    assert cli("apply", "n.json", "d/_a", "-o", "out").err == ""
    expected = standardised(sites["_a"][0], [*sites["007"], *sites["1e3"]])
    assert_allclose(read_tiff("out/0_cam0.tif"), expected, atol=1e-5)
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    assert_array_equal(read_tiff("back/0_cam0.tif"), sites["_a"][0], strict=True)


def test_groups_that_were_given_in_python_need_by(cli, sites):
    X = sites["007"]
    robust = imgnorm.GroupedNormalizer(imgnorm.RobustNormalizer(layout="NHWC"))
    imgnorm.save(robust, "blank.json")
    assert cli("show", "blank.json").text.endswith("Not fitted\n")
    assert "not fitted" in cli("apply", "blank.json", "d", "-o", "out").error
    imgnorm.save(robust.fit(np.moveaxis(X, 1, -1), groups=[0, 1]), "n.json")
    assert "center" in cli("show", "n.json").text
    assert "pass --by folder" in cli("apply", "n.json", "d/007", "-o", "out").error
    assert cli("apply", "n.json", "d/007", "-o", "out", "--by", r"cam(\d)").err == ""
    low, median, high = np.percentile(X[1], [25, 50, 75], axis=(1, 2))
    assert_allclose(read_tiff("out/1_cam1.tif"), z(X[1], median, high - low), atol=1e-5)
    assert "no groups" in cli("apply", "clip", "d", "-o", "other", "--by", "folder").error


def test_two_folders_of_one_name_get_a_pattern_that_works(cli, sites):
    shutil.copytree("d/007", "d/more/007")
    cure = cli("fit", "d", "--by", "folder").error.rpartition("pass ")[2].removesuffix(".")
    groups = cli("fit", "d", "--json", *shlex.split(cure)).json["groups"]
    assert {"d/007", "more/007"} < {group["group"] for group in groups}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--by", "("), "regular expression"),
        (("--by", "(cam0)"), "finds no group in d/a/cam1.tif"),
        (("--by", "folder", "--sample", 1), "--sample"),
        (("--by", r"(cam\d)", "--nodata", 7), "Group 'cam0': There is no valid pixel"),
    ],
)
def test_bad_groups_stop_and_save_nothing(cli, flags, words):
    for number in (0, 1):
        write_tiff(f"d/a/cam{number}.tif", np.uint8([[[7, 7 + number]]]))
    assert words in cli("fit", "d", "-o", "n.json", *flags).error
    assert not Path("n.json").exists()

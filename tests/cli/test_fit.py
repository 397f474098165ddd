import os
import sys
from pathlib import Path
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import imgnorm
from tests.cli.files import CONTROLS, files_in, pixels_of, read_tiff, write_png, write_tiff


def pasted(text):
    transforms = SimpleNamespace(Normalize=lambda mean, std: (mean, std))
    return eval(text.splitlines()[-1], {"transforms": transforms})


@pytest.mark.parametrize(
    ("flags", "divisor"),
    [((), 1), (("--max-value", "auto"), 255), (("--max-value", "300"), 300)],
)
def test_json_and_table_equal_numpy(cli, photos, flags, divisor):
    pixels = pixels_of(photos.values())
    record = cli("fit", "photos", "--json", *flags).json
    assert record["images"] == 4
    assert_allclose(record["mean"], pixels.mean(1) / divisor, rtol=1e-12)
    assert_allclose(record["std"], pixels.std(1) / divisor, rtol=1e-12)
    assert_allclose(record["max"], pixels.max(1) / divisor, rtol=1e-12)

    outcome = cli("fit", "photos", *flags)
    unit = pixels / max(divisor, 255)
    expected = {
        "channel": [0, 1, 2],
        "mean": pixels.mean(1),
        "std": pixels.std(1),
        "mean 0..1": unit.mean(1),
        "std 0..1": unit.std(1),
        "min": pixels.min(1),
        "max": pixels.max(1),
        "valid pixels": [pixels.shape[1]] * 3,
    }
    assert list(outcome.table) == list(expected)
    assert_allclose(list(outcome.table.values()), list(expected.values()), rtol=1e-5)
    assert_allclose(pasted(outcome.text), [unit.mean(1), unit.std(1)], rtol=1e-5)
    assert outcome.err == ""


@pytest.mark.parametrize(
    ("dtype", "flags"), [("int16", ()), ("float32", ()), ("float32", ("--max-value", "auto"))]
)
def test_unit_range_is_not_invented(cli, rng, dtype, flags):
    image = rng.integers(0, 3000, (2, 8, 8)).astype(dtype)
    write_tiff("a.tif", image)
    outcome = cli("fit", "a.tif", *flags)
    assert "mean 0..1" not in outcome.table
    assert "not rescaled" in outcome.text
    assert_allclose(pasted(outcome.text)[0], pixels_of([image]).mean(1), rtol=1e-5)


def test_a_mean_far_from_zero_keeps_its_digits(cli, rng):
    image = rng.normal(1e6, 0.01, (1, 8, 8))
    write_tiff("a.tif", image)
    assert_allclose(pasted(cli("fit", "a.tif").text)[0], image.mean(), rtol=0, atol=1e-6)


def test_mixed_depths_need_the_flag(cli, rng):
    small, wide = (rng.integers(0, 2**n, (1, 8, 8)).astype(f"uint{n}") for n in (8, 16))
    write_png("x/a.png", small)
    write_png("x/b.png", wide)
    assert "--max-value auto" in cli("fit", "x").error
    table = cli("fit", "x", "--max-value", "auto").table
    assert "mean" not in table
    assert_allclose(table["mean 0..1"], np.mean([small / 255, wide / 65535]), rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "text"),
    [("int16", "-9999"), ("float32", "-3.4e38"), ("float32", "-inf"), ("float32", "nan")],
)
def test_nodata(cli, rng, dtype, text):
    image = rng.integers(0, 99, (1, 8, 8)).astype(dtype)
    image[:, :3] = float(text)
    write_tiff("a.tif", image)
    record = cli("fit", "--nodata", text, "a.tif", "--json").json
    assert record["valid_pixels"] == [40]
    assert_allclose(record["mean"], image[:, 3:].mean(dtype=float))


def test_infinity_names_the_flag(cli):
    write_tiff("a.tif", np.array([[[1, np.inf]]], np.float32))
    assert "--nodata inf" in cli("fit", "a.tif").error


def test_channels_without_valid_pixels(cli):
    write_tiff("a.tif", np.array([[[7, 7]], [[1, 3]]], np.uint8))
    outcome = cli("fit", "a.tif", "--nodata", 7, "--json")
    assert outcome.json["mean"] == [None, 2]
    assert outcome.err == ""
    assert "Channel(s) [0] had no" in cli("fit", "a.tif", "--nodata", 7, "-o", "n.json").error
    assert not Path("n.json").exists()
    assert "Normalize" not in cli("fit", "a.tif", "--nodata", 7).text
    write_tiff("b.tif", np.full((1, 2, 2), 7, np.uint8))
    assert "--nodata" in cli("fit", "b.tif", "--nodata", 7).error


def test_bad_files_are_named_or_skipped_and_counted(cli, photos):
    Path("photos/cut.png").write_bytes(Path("photos/a.png").read_bytes()[:200])
    Path(f"photos/em{CONTROLS}pty.jpg").touch()
    error = cli("fit", "photos").error
    assert "cut.png" in error
    assert "--skip-errors" in error

    outcome = cli("fit", "photos", "--skip-errors", "--json")
    assert (outcome.json["images"], outcome.json["skipped"]) == (4, 2)
    assert_allclose(outcome.json["mean"], pixels_of(photos.values()).mean(1))
    assert [line[:25] for line in outcome.err.splitlines()] == ["imgnorm: warning: Skipped"] * 2
    assert "2 skipped" in cli("fit", "photos", "--skip-errors").text
    assert cli("fit", "photos/cut.png", "--skip-errors").status == 1


def test_max_bytes(cli, photos):
    assert "pass --max-bytes 378." in cli("fit", "photos", "--max-bytes", 10).error
    assert cli("fit", "photos", "--max-bytes", "8e9").status == 0


@pytest.mark.parametrize(("name", "load"), [("n.json", imgnorm.load), ("n.joblib", joblib.load)])
def test_saved_normaliser_goes_on_learning(cli, photos, name, load):
    assert cli("fit", "photos/cats", "photos/dogs", "-o", name).status == 0
    normalizer = load(name).partial_fit(photos["a"][None])
    assert_allclose(normalizer.std_, pixels_of(photos.values()).std(1))


def test_progress_is_shown_on_a_terminal_and_not_saved(cli, photos, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    outcome = cli("fit", "photos", "--json", "-o", "n.json")
    assert outcome.json["images"] == 4
    assert "4/4" in outcome.err
    assert not imgnorm.load("n.json").verbose


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("-o", "nowhere/n.json"), "does not exist"),
        (("-o", "n.txt"), ".json or .joblib"),
        (("--plot", "nowhere/p.png"), "does not exist"),
        (("--plot", "p.bmp"), ".png"),
        (("--plot", "./bad.png"), "overwrite the input"),
    ],
)
def test_outputs_are_checked_before_any_image_is_read(cli, flags, expected):
    Path("bad.png").touch()
    assert expected in cli("fit", ".", *flags).error
    assert files_in(".") == ["bad.png"]


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [("matplotlib", ("--plot", "p.png"), "plot"), ("distributed", ("--scheduler", "x"), "dask")],
)
def test_a_missing_extra_is_named_first(cli, monkeypatch, module, flags, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in cli("fit", "missing", *flags).error


def test_histograms_show_the_pixels(cli, rng, figures):
    image = rng.integers(1000, 1100, (5, 30, 30)).astype(np.uint16)
    image[:, :9] = image[4] = 0
    write_tiff("$a^$.tif", image, nodata=0, tile=(16, 16))
    flags = ("--max-value", "auto", "--max-bytes", 4000)
    assert cli("fit", "$a^$.tif", "--plot", "p.png", *flags).status == 0
    with Image.open("p.png") as picture:
        assert picture.format == "PNG"

    before, after = figures[0].subfigs[0].axes
    assert len(before.patches) == len(after.patches) == 4
    for band, old, new in zip(image[:4, 9:], before.patches, after.patches, strict=True):
        density, edges, _ = old.get_data()
        assert_array_equal(np.rint(density * band.size), np.histogram(band, edges)[0])
        assert_allclose(new.get_data().edges, (edges - band.mean()) / band.std(), atol=1e-9)


def test_real_photographs(cli, reference_data):
    folder = reference_data / "images" / "ijg"
    images = [np.moveaxis(np.array(Image.open(path)), -1, 0) for path in folder.glob("*.jpg")]
    assert_allclose(cli("fit", folder, "--json").json["std"], pixels_of(images).std(1), rtol=1e-3)


@pytest.mark.parametrize("flags", ["--nodata -9999,0", "--nodata -9999 --nodata 0"])
def test_several_nodata_values(cli, figures, flags):
    write_tiff("a.tif", np.int16([[[-9999, 0, 3, 5]]]))
    record = cli("fit", "a.tif", "--json", "-o", "n.json", "--plot", "p.png", *flags.split()).json
    assert (record["mean"], record["valid_pixels"]) == ([4], [2])
    assert figures[0].subfigs[0].axes[0].patches[0].get_data().edges[0] == 2.5
    assert "nodata=(-9999, 0)" in cli("show", "n.json").text
    cli("apply", "n.json", "a.tif", "-o", "out")
    cli("apply", "n.json", "out", "-o", "back", "--inverse")
    assert_array_equal(read_tiff("out/a.tif"), [[[np.nan, np.nan, -1, 1]]])
    assert_array_equal(read_tiff("back/a.tif"), [[[-9999, -9999, 3, 5]]])


def test_on_mismatch_overrules_for_these_files_only(cli):
    write_tiff("a.tif", np.int16([[[-9999, 3, 5, 1]]]))
    error = cli("fit", "a.tif").error
    assert "pass --nodata -9999." in error and error.endswith("pass --on-mismatch ignore.")
    assert cli("fit", "a.tif", "--on-mismatch", "warn").err.startswith("imgnorm: warning: ")
    outcome = cli("fit", "a.tif", "--on-mismatch", "ignore", "--json", "-o", "n.json")
    assert (outcome.json["mean"], outcome.err) == ([-9990 / 4], "")
    assert imgnorm.load("n.json").on_mismatch == "raise"


def test_percentiles_that_tie_are_reported_but_not_saved(cli):
    write_tiff("a.tif", np.uint8([[[0] * 99 + [9]]]))
    assert cli("fit", "a.tif", "--percentiles", 5, 95).table["high"] == [0]
    assert "wider" in cli("fit", "a.tif", "--percentiles", 5, 95, "-o", "n.json").error
    assert not Path("n.json").exists()


def test_a_few_subfolders_get_a_line_each(cli, photos):
    assert cli("fit", "photos").text.splitlines()[2:4] == [
        f"  2 in photos{os.sep}cats",
        f"  1 in photos{os.sep}dogs",
    ]
    subfolders = cli("fit", "photos", "--json").json["subfolders"]
    assert subfolders == {f"photos{os.sep}cats": 2, f"photos{os.sep}dogs": 1}
    for number in range(9):
        write_png(f"photos/class{number}/a.png", photos["a"])
    assert " in photos" not in cli("fit", "photos").text

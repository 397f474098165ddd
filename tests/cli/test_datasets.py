"""The commands on datasets as people have them."""

import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import imgnorm
from tests.cli.files import files_in, pixels_of, read_tiff
from tests.io.datasets import blob, photo, serving, write_archive, write_tree


def pasted(flag, message):
    return shlex.split(re.search(rf"{flag} ('[^']*'|\S+(?=[.,;] ))", message)[0])


def test_the_cure_for_pooled_masks_works_as_typed(cli, rng):
    X, labels = [photo(rng) for _ in range(4)], [blob(rng) for _ in range(4)]
    write_tree("d", {f"{n}_sat.png": X[n] for n in range(4)})
    write_tree("d", {f"{n}_mask.png": labels[n] for n in range(4)})
    error = cli("fit", "d").error
    exclude, mask = pasted("--exclude", error), pasted("--mask", error)
    outcome = cli("fit", "d", "--json", *exclude)
    assert outcome.err == ""
    assert_allclose(outcome.json["mean"], pixels_of(X).mean(1))
    record = cli("fit", "d", "--json", *exclude, *mask).json
    assert_allclose(record["std"], pixels_of(X)[:, pixels_of(labels)[0] > 0].std(1))

    error = cli("apply", "clip", "d", "-o", "out").error
    assert pasted("--exclude", error) == exclude
    assert "--mask" not in error and "To measure" not in error
    assert not Path("out").exists()
    assert cli("apply", "clip", "d", "-o", "out", *exclude).text == "Wrote 4 images\n"


def test_the_cure_for_pooled_bands_works_as_typed(cli, rng):
    image = photo(rng, 1) // np.uint8([[[1]], [[2]], [[4]]])  # one scene, where wells would differ
    write_tree("d", {f"scene_B0{band + 2}.png": image[[band]] for band in range(3)})
    assert "pass --bands B02,B03,B04." in cli("fit", "d").error
    assert_allclose(cli("fit", "d", "--bands", "B02,B03,B04").table["min"], image.min((1, 2)))
    imgnorm.save(imgnorm.FixedNormalizer(0, 1), "n.json")
    assert cli("apply", "n.json", "d", "--bands", "B04,B02", "-o", "out").err == ""
    assert_array_equal(read_tiff("out/scene_B04.tif"), image[[2, 0]])
    record = cli("fit", "out", "--bands", "1", "--json").json
    assert_allclose(record["mean"], [image[0].mean()])


def test_fit_says_what_it_read(cli, rng):
    large = {"c.png": photo(rng, 1, (9, 33)), "film.mp4": b"\0"}
    write_tree("d", {"a.png": photo(rng), "b.png": photo(rng, 3, (17, 5))} | large)
    assert cli("fit", "d").text.splitlines()[:4] == [
        "3 images, 3 channels, uint8",
        "  2 of up to 32 pixels a side, 3 channels, uint8",
        "  1 of up to 64 pixels a side, 1 channel, uint8",
        f"  1 other file left out, such as d{os.sep}film.mp4",
    ]
    record = cli("fit", "d", "--json").json
    assert record["read"][1] == {"files": 1, "size": 64, "channels": 1, "dtype": "uint8"}
    assert record["left_out"] == [f"d{os.sep}film.mp4"]


def test_percentiles_are_reported_and_clipped_to(cli, photos):
    low, high = np.percentile(pixels_of(photos.values()), [2, 97.5], axis=1)
    record = cli("fit", "photos", "--percentiles", 2, 97.5, "--json", "-o", "n.json").json
    assert_allclose([record["low"], record["high"]], [low, high])
    brightest = imgnorm.load("n.json").transform(np.full((3, 1, 1), 255, np.uint8)).ravel()
    assert_allclose(brightest, (high - record["mean"]) / record["std"], rtol=1e-5)
    assert_allclose(cli("fit", "photos", "--percentiles", 2, 97.5).table["low"], low, rtol=1e-5)


@pytest.mark.slow
def test_the_truth_is_within_two_standard_errors_19_times_in_20(cli, rng):
    def image():
        size = rng.integers(2, 7, 2)
        return rng.normal(rng.normal(100 + 4 * size[0], 20), 15, (1, *size)).astype(np.uint8)

    images = {f"{number}.png": image() for number in range(300)}
    write_archive("d.zip", images)
    pixels = pixels_of(images.values())
    records = [cli("fit", "d.zip", "--sample", 100, "--seed", n, "--json").json for n in range(200)]
    for name, truth in (("mean", pixels.mean()), ("std", pixels.std())):
        scores = np.array([(r[name][0] - truth) / r[f"{name}_error"][0] for r in records])
        assert 0.9 <= np.mean(abs(scores) < 2) <= 0.99
        assert 0.85 < scores.std() < 1.2


def test_the_error_of_equal_images_is_that_of_their_means(cli, rng):
    X = np.stack([photo(rng, 1).repeat(3, 0) // (n + 1) for n in range(8)])
    write_tree("d", {f"{n}.png": X[n, : 1 if n % 2 else 3] for n in range(8)})
    chosen = [int(Path(path).stem) for path in imgnorm.ImageFiles("d").sample(6, 0).paths]
    expected = X[chosen].mean((2, 3)).std(0, ddof=1) * np.sqrt((1 - 6 / 8) / 6)
    record = cli("fit", "d", "--sample", 6, "--max-value", "auto", "--json").json
    assert_allclose(record["mean_error"], expected / 255)
    outcome = cli("fit", "d", "--sample", 6)
    assert outcome.text.startswith("6 images sampled from 8")
    assert_allclose(outcome.table["mean error"], expected, rtol=5e-3)
    assert cli("fit", "d", "--sample", 9, "--json").json["std_error"] == [0, 0, 0]
    assert set(cli("fit", "d", "--sample", 1, "--json").json["mean_error"]) == {None}


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_apply_mirrors_an_archive(cli, photos, kind):
    images = {f"{name}.png": image for name, image in reversed(photos.items())}
    write_archive(f"a.{kind}", images)
    cli("apply", "clip", "photos", "-o", "expected")
    with serving(Path.cwd()) as url:
        for folder, source in {
            "local": f"a.{kind}",
            "remote": f"{url}/a.{kind}?key=secret",
        }.items():
            assert cli("apply", "clip", source, "-o", folder) == (0, "Wrote 4 images\n", "")
            assert files_in(folder) == files_in("expected")
            assert_array_equal(read_tiff(f"{folder}/a.tif"), read_tiff("expected/a.tif"))
    assert b"secret" not in Path("remote/a.tif").read_bytes()
    write_archive(f"b.{kind}", {n: Path("local", n).read_bytes() for n in files_in("local")})
    assert cli("apply", "clip", f"b.{kind}", "-o", "back", "--inverse").err == ""
    assert_array_equal(read_tiff("back/a.tif"), photos["a"], strict=True)


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("name", ["../x.png", "a/../../../x.png", "..\\x.png", "{}/x.png"])
def test_apply_never_writes_outside_its_folder(cli, rng, tmp_path, kind, name):
    write_archive(f"a.{kind}", {"a.png": photo(rng), name.format(tmp_path): photo(rng)})
    outcome = cli("apply", "clip", f"a.{kind}", "-o", "one/two/out")
    assert outcome.text if name.startswith("{") else "outside" in outcome.error
    assert all(path.startswith(("one/two/out/", "a.")) for path in files_in("."))


def test_apply_knows_its_own_results(cli, photos):
    cli("fit", "photos", "-o", "n.json")
    cli("fit", "photos", "-o", "n.joblib")
    assert cli("apply", "n.json", "photos", "-o", "out").err == ""
    assert cli("apply", "n.joblib", "out", "-o", "back", "--inverse", "--trust-pickle").err == ""
    assert cli("apply", "n.json", "back", "-o", "again").err == ""
    for arguments, words in (
        ("imagenet out --inverse", f"out{os.sep}a.tif was written with another normaliser"),
        ("n.json out", "out/a.tif is normalised already"),
        ("n.json back --inverse", f"back{os.sep}a.tif is restored already"),
    ):
        assert words in cli("apply", *arguments.split(), "-o", "wrong").error
        assert not Path("wrong").exists()

    command = ("apply", "inception", "out", "--inverse", "--overwrite", "-o", "other")
    assert cli(*command).error.endswith("pass --on-mismatch ignore.")
    assert cli(*command, "--on-mismatch", "warn").err.startswith(
        f"imgnorm: warning: out{os.sep}a.tif was"
    )
    assert cli(*command, "--on-mismatch", "ignore").err == ""
    expected = ((read_tiff("out/a.tif") + 1.0) * 127.5).clip(0, 255)
    assert_allclose(read_tiff("other/a.tif"), expected, atol=0.501)


def test_a_file_that_records_no_normaliser_is_inverted_in_silence(cli):
    description = json.dumps({"imgnorm": {"dtype": "uint8", "grey": True, "nodata": None}})
    tags = {"software": "imgnorm", "description": description, "metadata": None}
    tifffile.imwrite("a.tif", np.ones((2, 2), np.float32), **tags)
    imgnorm.save(imgnorm.FixedNormalizer(250, 5), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "back", "--inverse").err == ""
    assert_array_equal(read_tiff("back/a.tif"), np.full((1, 2, 2), 255, np.uint8), strict=True)


def test_no_secret_of_a_url_is_printed_or_stored(cli, photos, figures):
    write_archive("a.zip", {"x/a.png": photos["a"], "y/cut.png": b"", "film.mp4": b"\0"})
    with serving(Path.cwd()) as url:
        url, query = url.replace("://", "://me:SECRET@"), "?key=a/b&sig=SECRET"
        archive, picture = f"{url}/a.zip{query}", f"{url}/photos/a.png{query}"
        fit = ("fit", archive, picture, "--skip-errors")
        outcomes = [
            cli(*fit),
            cli(*fit, "--json", "-o", "n.json", "--plot", "p.svg"),
            cli(*fit, "--json", "-o", "groups.json", "--by", "^(.*)/"),
            cli(*fit, "--json", "-o", "sample.joblib", "--sample", 3),
            cli("apply", "n.json", archive, picture, "-o", "out", "--exclude", "y"),
            cli("fit", archive),
            cli("apply", "n.json", archive, "-o", "other"),
            cli("show", picture),
            cli("show", "clip", picture),
        ]
    assert [outcome.status for outcome in outcomes] == [0] * 5 + [1] * 3 + [2]
    assert "SECRET" not in str(outcomes)
    assert files_in("out") == ["a.zip/x/a.tif", "photos/a.tif"]
    assert not any(b"SECRET" in Path(name).read_bytes() for name in files_in("."))


def test_a_sampled_image_may_have_no_valid_pixel(cli):
    for number, values in enumerate([(7, 7), (1, 3), (5, 7), (7, 7)]):
        write_tree("d", {f"{number}.png": np.uint8([[values]])})
    record = cli("fit", "d", "--sample", 4, "--nodata", 7, "--json").json
    assert (record["images"], record["mean"], record["mean_error"]) == (4, [3], [0])


def test_fit_takes_an_array_of_many_bands_as_one_picture(cli, rng):
    cube = rng.normal(size=(30, 40, 50))
    np.save("cube.npy", cube)
    assert_allclose(cli("fit", "cube.npy", "--json").json["mean"], cube.mean((1, 2)))

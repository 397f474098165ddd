"""The programs in examples/ that need no network, and what they print."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def printed_by(name):
        with torch.random.fork_rng(devices=[]):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return printed_by


def number_after(words, output):
    found = re.search(rf"{words} (-?\d+(\.\d+)?(e[-+]\d+)?)", output)
    assert found, output
    return float(found[1])


def test_demo(run):
    output = run("demo.py")
    assert number_after("within", output) < 1e-9
    assert "float32 with mean [0. 0. 0.] and std [1. 1. 1.]" in output
    assert " 0 of 38,535,168 bytes differ" in output
    assert number_after("differ by at most", output) < 1e-5
    assert number_after("accuracy", output) > 88
    with Image.open("before-and-after.png") as picture:
        assert picture.width > picture.height > 400


def test_the_grid_search_finds_that_uneven_lighting_needs_per_image_statistics(run):
    output = run("grid_search.py")
    assert len(re.findall(r"^\d+\.\d%  \w+Normalizer", output, re.MULTILINE)) == 5
    assert "Best: PerImageNormalizer" in output
    assert number_after("Test accuracy:", output) > 97


def test_each_shift_between_sites_is_cured_by_the_method_that_is_meant_for_it(run):
    _, *lines = run("harmonize_sites.py").splitlines()
    accuracies = {line[:12].strip(): list(map(int, re.findall(r"(\d+)%", line))) for line in lines}
    best = accuracies["no shift"][0]
    assert best > 70
    for column, shift in enumerate(["colour cast", "gamma", "channel mix"], 1):
        assert accuracies[shift][0] < best - 15
        assert accuracies[shift][column] > best - 5
    assert max(accuracies["channel mix"][:3]) < best - 10


def test_training_learns_and_its_checkpoint_has_the_statistics(run):
    output = run("train_torch.py")
    assert number_after("Fitted", output) == 1438
    assert number_after("mean", output) == pytest.approx(0.305, abs=0.005)
    assert number_after("Epoch 4: loss", output) < number_after("Epoch 1: loss", output) / 2
    assert number_after("From the checkpoint:", output) == number_after("accuracy:", output) > 93


def test_the_scene_is_measured_without_its_nodata(run):
    output = run("multiband_scene.py")
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines()[1:7]}
    n_valid, mean, std, _ = map(float, rows["nir"])
    assert n_valid == 512**2 - 256 * 257 / 2 > float(rows["swir2"][0])
    assert (mean, std) == pytest.approx((3200, 800), rel=0.01)
    n_missing = sum(512**2 - int(row[0]) for row in rows.values())
    assert f"\n{n_missing} values are NaN, for {n_missing} that are nodata" in output
    assert "\n0 values differ after the round trip" in output
    assert "With fill_value=0, 0 values are NaN" in output
    assert "uint8 (512, 512, 3), 0 to 255" in output

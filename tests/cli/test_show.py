from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import imgnorm
from imgnorm._core.presets import PRESETS
from tests.cli.files import write_tiff


@pytest.mark.parametrize("name", ["n.json", "n.joblib"])
@pytest.mark.parametrize("flags", [(), ("--max-value", "auto")])
def test_it_repeats_what_fit_printed(cli, photos, name, flags):
    _, _, statistics = cli("fit", "photos", "-o", name, *flags).text.partition("\n\n")
    assert cli("show", name, "--trust-pickle").text.endswith(statistics)


def test_sixteen_bits_are_not_taken_for_unsigned(cli):
    write_tiff("a.tif", np.array([[[1, 3]]], np.int16))
    cli("fit", "a.tif", "-o", "n.json")
    assert "mean 0..1" not in cli("show", "n.json").table


@pytest.mark.parametrize("name", PRESETS)
def test_presets(cli, name):
    outcome, preset = cli("show", name), PRESETS[name]
    assert_allclose(outcome.table["mean"], preset["mean"], rtol=1e-5)
    assert f"0..{preset['model_max_value']}, in {preset['model_order']} order" in outcome.text


@pytest.mark.parametrize(
    ("normalizer", "has_line"),
    [
        (imgnorm.ZNormalizer(with_mean=False), True),
        (imgnorm.ZNormalizer(clip_percentiles=(1, 99)), False),
        (imgnorm.MinMaxNormalizer(), True),
        (imgnorm.MeanImageSubtractor(), False),
        (imgnorm.PerImageNormalizer(), False),
        (imgnorm.PerImageNormalizer("robust"), False),
        (imgnorm.RobustNormalizer(), True),
        (imgnorm.VGG16MeanSubtractor(), True),
        (imgnorm.JitterNormalizer(imgnorm.ZNormalizer(), scale=2), False),
    ],
)
def test_every_class_has_a_line_only_if_it_is_the_whole_job(cli, photos, normalizer, has_line):
    imgnorm.save(normalizer, "blank.json")
    assert cli("show", "blank.json").text.startswith(type(normalizer).__name__)
    imgnorm.save(imgnorm.load("blank.json").fit(photos["a"][None]), "n.json")
    assert ("transforms.Normalize" in cli("show", "n.json").text) == has_line


def test_what_is_not_a_normaliser(cli):
    assert "imagenet" in cli("show", "imagent").error
    joblib.dump({}, "dict.joblib")
    assert "not a normaliser" in cli("show", "dict.joblib", "--trust-pickle").error
    Path("empty.joblib").touch()
    assert "Cannot load empty.joblib" in cli("show", "empty.joblib", "--trust-pickle").error


def test_a_pickle_under_another_name_is_not_loaded(cli):
    joblib.dump(imgnorm.ZNormalizer(), "n.json")
    assert "n.json" in cli("show", "n.json").error


@pytest.mark.parametrize("command", [("show",), ("apply", "-o", "out")])
def test_a_pickle_runs_only_if_it_is_trusted(cli, photos, command):
    class MakesAFolder:
        def __reduce__(self):
            return Path.mkdir, (Path("ran"),)

    joblib.dump(MakesAFolder(), "n.JOBLIB")
    arguments = (*command, "n.JOBLIB", *["photos"] * (command[0] == "apply"))
    assert cli(*arguments).error.endswith("pass --trust-pickle.")
    assert not Path("ran").exists()
    assert "not a normaliser" in cli(*arguments, "--trust-pickle").error
    assert Path("ran").exists()


def test_robust_statistics_are_in_rgb_order(cli, photos):
    image = photos["a"]
    imgnorm.save(imgnorm.RobustNormalizer(input_order="BGR").fit(image[None, ::-1]), "n.json")
    outcome = cli("show", "n.json")
    assert outcome.text.startswith("RobustNormalizer(input_order='BGR')")
    low, median, high = np.percentile(image, [25, 50, 75], axis=(1, 2))
    assert_allclose([outcome.table["center"], outcome.table["scale"]], [median, high - low])


class Subclass(imgnorm.ZNormalizer):
    pass


def test_a_subclass(cli, photos):
    joblib.dump(Subclass().fit(photos["a"][None]), "n.joblib")
    table = cli("show", "n.joblib", "--trust-pickle").table
    assert_allclose(table["mean"], photos["a"].mean((1, 2)), rtol=1e-5)

"""The commands with stretches, quantiles, histogram matching and whitening."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import imgnorm
from imgnorm import FixedNormalizer, QuantileNormalizer, WhiteningNormalizer
from imgnorm._core.stretch import STRETCH_NAMES
from tests import map_oracle
from tests.cli.files import pixels_of, read_tiff, write_png, write_tiff, z
from tests.oracle import assert_close
from tests.recipes import RECIPES
from tests.sources.cases import unlike_images

X = unlike_images(np.random.default_rng(0), (2, 3, 10, 12)) + np.uint8(1)
INVERTIBLE = ["z_log1p", "robust_stretches", "quantiles", "whitened"]
MAPS = [*INVERTIBLE, "per_image_asinh", "matched", "matched_nyul"]


@pytest.fixture
def scans(cli):
    for site, image in zip("ab", X, strict=True):
        write_png(f"scans/{site}/{site}.png", image)


def results_in(folder):
    return np.stack([read_tiff(f"{folder}/{site}/{site}.tif") for site in "ab"])


def columns_under(heading, text):
    """Return a table's numbers without the channels' own, with a row for each channel."""
    lines = text.partition(f"{heading}\n")[2].partition("\n\n")[0].splitlines()
    return np.loadtxt(lines[1:])[:, 1:]


@pytest.mark.parametrize("name", STRETCH_NAMES)
def test_fit_measures_and_saves_a_stretch(cli, scans, name):
    stretched = map_oracle.CURVES[name](X / 255)
    mean = stretched.mean((0, 2, 3))
    std = stretched.std((0, 2, 3))
    outcome = cli("fit", "scans", "--stretch", name, "--max-value", "auto", "-o", "n.json")
    assert list(outcome.table) == ["channel", "mean", "std", "min", "max", "valid pixels"]
    assert_allclose([outcome.table["mean"], outcome.table["std"]], [mean, std], rtol=1e-5)
    assert outcome.text.rstrip().endswith("These figures are of the stretched values.")
    assert cli("show", "n.json").text.endswith(outcome.text.partition("\n\n")[2])
    assert cli("apply", "n.json", "scans", "-o", "out").err == ""
    assert_close(results_in("out"), z(stretched, mean, std), 1e-5)


def test_a_stretch_goes_with_json_groups_percentiles_and_samples(cli, scans):
    logs = np.log(X / 1)
    record = cli("fit", "scans", "--stretch", "log", "--json", "--percentiles", 5, 95).json
    assert record["stretch"] == "log"
    assert_allclose(record["high"], np.percentile(logs, 95, (0, 2, 3)))
    record = cli("fit", "scans", "--stretch", "log", "--json", "--sample", 2).json
    assert_allclose(record["std"], logs.std((0, 2, 3)))
    record = cli("fit", "scans", "--stretch", "log", "--json", "--by", "folder").json
    assert_allclose([group["mean"] for group in record["groups"]], logs.mean((2, 3)))
    text = cli("fit", "scans", "--stretch", "log", "--by", "folder", "--plot", "p.png").text
    assert "stretched values" in text


def test_the_plot_shows_raw_values_before_and_stretched_ones_after(cli, scans, figures):
    assert cli("fit", "scans", "--stretch", "log", "--plot", "p.png").status == 0
    before, after = figures[0].subfigs[0].axes
    red = pixels_of(X)[0]
    scores = (np.log(red) - np.log(red).mean()) / np.log(red).std()
    assert before.patches[0].get_data().edges[0] == red.min() - 0.5
    assert_allclose(after.patches[0].get_data().edges[[0, -1]], [scores.min(), scores.max()])
    thumbnail = figures[0].subfigs[1].axes[0].images[0].get_array()
    assert_allclose(thumbnail, (X[0].transpose(1, 2, 0) - X.min()) / np.ptp(X), atol=1e-6)


def test_an_unknown_stretch_and_a_value_outside_its_domain_name_cures_that_work(cli):
    write_tiff("a.tif", np.uint16([[[0, 3, 5, 900]]]))
    outcome = cli("fit", "a.tif", "--stretch", "log10")
    assert outcome.status == 2
    assert "asinh" in outcome.error
    error = cli("fit", "a.tif", "--stretch", "log").error
    assert "a.tif has the value 0" in error
    assert "pass --nodata 0." in error
    assert error.endswith("pass --stretch asinh.")
    assert cli("fit", "a.tif", "--stretch", "log", "--nodata", 0).status == 0
    assert cli("fit", "a.tif", "--stretch", "asinh").status == 0


@pytest.mark.parametrize("name", MAPS)
def test_apply_writes_each_map_and_undoes_it_if_it_can(cli, scans, name):
    recipe = RECIPES[name]
    imgnorm.save(recipe.make(input_order="BGR").fit(X[:, ::-1]), "n.json")
    assert cli("apply", "n.json", "scans", "-o", "out").err == ""
    assert_close(results_in("out"), recipe.formula(X / 1, X / 1, 255), 2e-5)
    outcome = cli("apply", "n.json", "out", "-o", "back", "--inverse")
    if name in INVERTIBLE:
        assert outcome.err == ""
        assert_array_equal(results_in("back"), X, strict=True)
    else:
        assert "has no inverse" in outcome.error


@pytest.mark.parametrize("name", INVERTIBLE)
def test_each_group_has_its_own_map(cli, scans, name):
    recipe = RECIPES[name]
    imgnorm.save(imgnorm.GroupedNormalizer(recipe.make(), by="folder").fit("scans"), "n.json")
    assert "\nb  " in cli("show", "n.json").text
    assert cli("apply", "n.json", "scans", "-o", "out").err == ""
    assert_close(results_in("out")[1:], recipe.formula(X[1:] / 1, X[1:] / 1, 255), 2e-5)
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    assert_array_equal(results_in("back"), X, strict=True)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (FixedNormalizer(stretch="log"), FixedNormalizer()),
        (FixedNormalizer(stretch="log"), FixedNormalizer(stretch=imgnorm.Stretch("log", scale=2))),
        (QuantileNormalizer(), QuantileNormalizer("normal")),
        (QuantileNormalizer(), QuantileNormalizer(n_quantiles=5)),
        (WhiteningNormalizer(), WhiteningNormalizer("pca")),
    ],
)
def test_a_result_is_not_undone_by_another_map(cli, scans, first, second):
    imgnorm.save(first.fit(X), "first.json")
    imgnorm.save(second.fit(X), "second.json")
    assert cli("apply", "first.json", "scans", "-o", "out").err == ""
    error = cli("apply", "second.json", "out", "-o", "back", "--inverse").error
    assert "written with another normaliser" in error


def test_a_matchers_fill_value_is_in_the_references_levels(cli):
    write_tiff("a.tif", np.uint8([[[0, 3, 5]]]))
    norm = imgnorm.HistogramMatcher(dtype="uint8", nodata=0, fill_value=51)
    imgnorm.save(norm.fit(np.uint8([[[[100, 200]]]])), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert_array_equal(read_tiff("out/a.tif"), [[[51, 100, 200]]])


@pytest.mark.parametrize("name", MAPS)
def test_show_offers_no_torchvision_line_for_a_map(cli, name):
    norm = RECIPES[name].make()
    for _ in ("unfitted", "fitted"):
        imgnorm.save(norm, "n.json")
        text = cli("show", "n.json").text
        assert text.startswith(type(norm).__name__)
        assert "torchvision" not in text
        norm.fit(X)


def test_show_prints_what_a_map_has_learned(cli):
    def shown(norm):
        imgnorm.save(norm.fit(X), "n.json")
        return cli("show", "n.json").text

    quantiles = columns_under("quantiles:", shown(QuantileNormalizer(n_quantiles=5)))
    assert_allclose(quantiles, map_oracle.quantiles_of(X, 5).T, rtol=1e-5)
    landmarks = columns_under("landmarks:", shown(imgnorm.HistogramMatcher("nyul")))
    assert_allclose(landmarks, map_oracle.landmarks_of(X / 1), rtol=1e-5)
    matrix = columns_under("matrix:", shown(WhiteningNormalizer()))
    _, covariance = map_oracle.mean_and_covariance(X)
    assert_allclose(matrix @ covariance @ matrix.T, np.eye(3), atol=1e-4)
    assert "torchvision" not in shown(FixedNormalizer(1, 2, stretch="log"))

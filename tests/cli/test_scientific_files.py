"""Scans, scenes and stacks on the command line."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile

import imgnorm
from tests.cli.files import files_in, write_tiff
from tests.formats.images.samples import assert_same, noise
from tests.formats.images.scenes import POSITION, by_gdal, write_scene
from tests.formats.images.test_dicom import SHIPPED
from tests.formats.images.test_stacks import write_pages

AFFINE = np.array([[0, -0.5, 0, 9], [0.75, 0, 0, -7], [0, 0, 2.5, 3], [0, 0, 0, 1]])


def write_nifti(path, xyz):
    Path(path).parent.mkdir(exist_ok=True)
    image = nibabel.Nifti1Image(xyz, AFFINE)
    image.header["descrip"] = "Doe^Jane"
    image.to_filename(path)


def assert_in_position(path):
    with rasterio.open(path) as scene:
        assert (scene.crs, scene.transform) == (POSITION["crs"], POSITION["transform"])


def test_nnunet_tree_equals_numpy_on_the_foreground(cli, rng):
    foreground = []
    for case in (1, 2, 10):
        ct = rng.normal(40, 200, (20, 19, 8 + case)).astype("f4" if case == 2 else "i2")
        labels = rng.integers(0, 3, ct.shape, "u1")
        write_nifti(f"imagesTr/liver_{case}_0000.nii.gz", ct)
        write_nifti(f"labelsTr/liver_{case}.nii.gz", labels)
        foreground.append(ct[labels > 0])
    voxels = np.concatenate(foreground).astype(float)
    command = "fit imagesTr --mask labelsTr --percentiles 0.5 99.5 --json -o n.json --plot n.png"
    outcome = cli(*command.split())
    found = [outcome.json[name][0] for name in ("mean", "std", "low", "high")]
    assert found == pytest.approx(
        [voxels.mean(), voxels.std(), *np.percentile(voxels, [0.5, 99.5])]
    )
    assert outcome.err == "" and imgnorm.load("n.json").layout == "NCDHW"


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 4), (6, 5, 4, 2), (6, 5, 4, 1, 3)])
def test_nifti_gives_nifti_with_its_affine(cli, name, shape):
    xyz = noise(*shape, dtype="i2")
    write_nifti(f"in/{name}", xyz)
    assert cli("fit", "in", "-o", "n.json").text
    for _ in range(2):  # It knows its own file, and replaces it.
        assert cli("apply", "n.json", "in", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""

    result, restored = nibabel.load(f"out/{name}"), nibabel.load(f"back/{name}")
    pixel_axes = (0, 1, 2)[: len(shape)]
    expected = (xyz - xyz.mean(pixel_axes)) / xyz.std(pixel_axes)
    np.testing.assert_allclose(result.get_fdata(), expected, atol=1e-6)
    assert_same(np.asarray(restored.dataobj), xyz)
    np.testing.assert_array_equal([result.affine, restored.affine], [AFFINE, AFFINE])
    assert result.header["descrip"] == b""
    assert "normalised already" in cli("apply", "n.json", "out", "-o", "again").err
    assert "did not write it" in cli("apply", "n.json", "out", "-o", "in").error


def test_no_person_reaches_the_result_of_a_dicom(cli):
    shutil.copy(SHIPPED / "CT_small.dcm", "ct")
    assert b"CompressedSamples" in Path("ct").read_bytes()  # The patient's name.
    said = cli("fit", "ct", "-o", "n.json").text + cli("apply", "n.json", "ct", "-o", "out").text
    assert files_in("out") == ["ct.tif"]
    written = Path("out/ct.tif").read_bytes() + Path("n.json").read_bytes()
    assert b"CompressedSamples" not in written + said.encode()
    assert tifffile.imread("out/ct.tif").std() == pytest.approx(1)


@pytest.mark.parametrize(
    ("dtype", "marking"),
    [
        ("uint16", {"nodata": 0}),
        ("uint16", {"nodata": 9999}),
        ("uint16", {"valid": noise(20, 30) > 50}),
        ("float32", {"nodata": np.nan}),
    ],
)
def test_scene_keeps_its_position_and_its_missing_pixels(cli, dtype, marking):
    bands = (noise(4, 20, 30) % 9).astype(dtype)
    if dtype == "float32":
        bands[bands == 0] = np.nan
    scene = by_gdal(write_scene("a.tif", bands, **marking))
    assert cli("fit", "a.tif", "-o", "n.json").text
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""

    result = by_gdal("out/a.tif")
    np.testing.assert_array_equal(np.ma.getmaskarray(result), np.ma.getmaskarray(scene))
    assert result.std() == pytest.approx(1)
    assert_same(by_gdal("back/a.tif").round(), scene)
    with rasterio.open("back/a.tif") as restored:
        np.testing.assert_equal(restored.nodata, marking.get("nodata"))
    assert_in_position("out/a.tif")
    assert_in_position("back/a.tif")


def test_filled_pixels_of_a_scene_are_masked(cli):
    scene = by_gdal(write_scene("a.tif", noise(1, 20, 30) % 9, nodata=0))
    imgnorm.save(imgnorm.ZNormalizer(fill_value=7).fit("a.tif"), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").text
    result = by_gdal("out/a.tif")
    assert np.array_equal(result.mask, scene.mask) and (result.data[scene.mask] == 7).all()


@pytest.mark.parametrize(
    ("name", "options"), [("a.jp2", {"driver": "JP2OpenJPEG"}), ("a.png", {"driver": "PNG"})]
)
def test_position_outside_tiff_tags_needs_the_geo_extra(cli, monkeypatch, name, options):
    write_scene(name, noise(3, 20, 30), **options)
    assert cli("apply", "imagenet", name, "-o", "out").err == ""
    assert_in_position("out/a.tif")
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert "[geo]" in cli("apply", "imagenet", name, "-o", "out").err


def test_rescale(cli):
    stored = noise(1, 20, 30, dtype="u2") % 5000
    write_scene("a.tif", stored, scale=1e-4)
    write_scene("b.tif", stored + 1000, scale=1e-4, offset=-0.1)
    assert "pass --rescale." in cli("fit", ".").err
    outcome = cli("fit", ".", "--rescale", "--json")
    assert outcome.json["mean"] == pytest.approx([stored.mean() * 1e-4]) and outcome.err == ""


@pytest.mark.parametrize(("role", "shape"), [("channels", (5, 20, 30)), ("depth", (1, 5, 20, 30))])
def test_pages(cli, role, shape):
    write_pages("a.tif", noise(5, 20, 30))
    assert "pass --pages channels" in cli("fit", "a.tif").error
    assert cli("fit", "a.tif", "--pages", role, "-o", "n.json").text
    assert imgnorm.load("n.json").layout == ("NCDHW" if role == "depth" else "NCHW")
    assert cli("apply", "n.json", "a.tif", "--pages", role, "-o", "out").text
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").text
    assert_same(tifffile.imread("back/a.tif"), noise(*shape))


def test_line_for_16_bits_says_which_divisor_it_assumed(cli):
    write_tiff("a.tif", noise(1, 20, 30, dtype="u2") % 10000)
    code = cli("fit", "a.tif").text.split("\n\n")[-1]
    assert "divided by 65535" in code and "assumed" in code and "--max-value" in code
    assert "assumed" not in cli("fit", "a.tif", "--max-value", 10000).text

"""What each release's ``apply`` wrote, and the normalisers that it saved. They never change."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import imgnorm
from tests.cli.files import read_tiff

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = {"0.1": FIXTURES / "apply_v1", "0.2": FIXTURES / "apply", "0.3": FIXTURES / "apply_v3"}
PRESETS = {"vgg16": "vgg16", "grey": "imagenet"}

PIXELS = np.arange(60).reshape(3, 4, 5) * 37 % 251
ORIGINALS = {
    "photo": PIXELS.astype("u1"),
    "vgg16": PIXELS.astype("u1"),
    "mean": PIXELS.astype("u1"),  # A mirrored mean image in BGR.
    "deep": (PIXELS * 16).astype("u2"),  # A PPM of 12 bits, which "auto" took for 16 until 0.3.
    "scene": (PIXELS * 40).astype("u2"),
    "grey": PIXELS[:1].astype("u1"),
    "site": PIXELS.astype("u1"),  # With a GroupedNormalizer.
}
CASES = [
    *[(release, name) for release in FOLDERS for name in list(ORIGINALS)[:5]],
    ("0.1", "grey"),
    ("0.3", "grey"),
    ("0.3", "site"),
]


@pytest.mark.parametrize(("release", "name"), CASES)
def test_tiffs_still_invert(cli, release, name):
    source = PRESETS.get(name, FOLDERS[release] / f"{name}.json")
    result = FOLDERS[release] / f"{name}.tif"
    expected = ORIGINALS[name]
    assert cli("apply", source, result, "-o", "back", "--inverse").err == ""
    assert_array_equal(read_tiff(f"back/{name}.tif"), expected, strict=True)
    missing = np.ma.getmaskarray(imgnorm.read_image(f"back/{name}.tif"))
    assert_array_equal(missing, (expected == 0) & (name == "scene"))
    assert b"memory://" not in Path(f"back/{name}.tif").read_bytes()
    assert "normalised already" in cli("apply", source, result, "-o", "wrong").error
    if release != "0.1":  # Its results have no fingerprint.
        error = cli("apply", "clip", result, "-o", "wrong", "--inverse").error
        assert "another normaliser" in error


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_a_nifti_file_still_inverts(cli, release):
    nibabel = pytest.importorskip("nibabel")
    folder = FOLDERS[release]
    arguments = (folder / "scan.json", folder / "scan.nii.gz", "-o", "back", "--inverse")
    assert cli("apply", *arguments).err == ""
    scan = nibabel.load("back/scan.nii.gz")
    assert_array_equal(np.asarray(scan.dataobj), (PIXELS * 8 - 1000).astype("i2").T, strict=True)
    assert_array_equal(scan.affine, np.diag([1, 2, 3, 1]))

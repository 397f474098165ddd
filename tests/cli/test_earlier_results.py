"""What version 0.2's ``apply`` wrote, and the normalisers that it saved. They never change."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import imgnorm
from tests.cli.files import read_tiff

FOLDER = Path(__file__).parents[1] / "fixtures" / "apply"
PIXELS = np.arange(60).reshape(3, 4, 5) * 37 % 251


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("photo", PIXELS.astype("u1")),
        ("vgg16", PIXELS.astype("u1")),
        ("mean", PIXELS.astype("u1")),  # A mirrored mean image in BGR.
        ("deep", (PIXELS * 16).astype("u2")),  # A PPM of 12 bits, which "auto" took for 16.
        ("scene", (PIXELS * 40).astype("u2")),
    ],
)
def test_tiffs_still_invert(cli, name, expected):
    source, result = name if name == "vgg16" else FOLDER / f"{name}.json", FOLDER / f"{name}.tif"
    assert cli("apply", source, result, "-o", "back", "--inverse").err == ""
    assert_array_equal(read_tiff(f"back/{name}.tif"), expected, strict=True)
    missing = np.ma.getmaskarray(imgnorm.read_image(f"back/{name}.tif"))
    assert_array_equal(missing, (expected == 0) & (name == "scene"))
    assert b"memory://" not in Path(f"back/{name}.tif").read_bytes()
    assert "another normaliser" in cli("apply", "clip", result, "-o", "wrong", "--inverse").error
    assert "normalised already" in cli("apply", source, result, "-o", "wrong").error


def test_a_nifti_file_still_inverts(cli):
    arguments = (FOLDER / "scan.json", FOLDER / "scan.nii.gz", "-o", "back", "--inverse")
    assert cli("apply", *arguments).err == ""
    scan = nibabel.load("back/scan.nii.gz")
    assert_array_equal(np.asarray(scan.dataobj), (PIXELS * 8 - 1000).astype("i2").T, strict=True)
    assert_array_equal(scan.affine, np.diag([1, 2, 3, 1]))

"""Listing the formats that version 0.1.0 did not read, and those that need an extra."""

import gzip
import shutil
import subprocess
import sys

import imagecodecs
import pytest

from imgnorm import DataWarning, ImageFiles
from tests.io.samples import noise, write_flat
from tests.io.test_dicom import SHIPPED
from tests.io.test_nifti import save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WRITERS = {
    "b.AVIF": lambda path: path.write_bytes(imagecodecs.avif_encode(noise(8, 8, 3))),
    "b.j2c": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(noise(8, 8, 3))),
    "b.nii.gz": lambda path: save(path, noise(4, 4, 4)),
    "b.dcm": lambda path: shutil.copy(SHIPPED / "CT_small.dcm", path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_folder_that_the_release_fitted_gives_the_same_images(tmp_path, name):
    later = str(tmp_path / name)
    WRITERS[name](tmp_path / name)
    assert ImageFiles(tmp_path).paths == [later]

    png = str(write_flat(tmp_path / "a.png"))
    with pytest.warns(DataWarning, match=name) as caught:
        files = ImageFiles(tmp_path)
    assert (files.paths, files.left_out) == ([png], [later])

    pattern = str(caught[0].message).split("'")[1]
    both = ImageFiles([tmp_path, pattern])
    assert (both.paths, both.left_out) == ([png, later], [])
    assert both[1] is not None


def test_dicom_without_an_extension_is_found_and_files_without_pixels_are_not(tmp_path):
    for name, source in [("IM1", "MR_small.dcm"), ("plan.dcm", "rtplan.dcm")]:
        shutil.copy(SHIPPED / source, tmp_path / name)
    shutil.copy(SHIPPED / "dicomdirtests/DICOMDIR", tmp_path)
    assert ImageFiles(tmp_path).paths == [str(tmp_path / "IM1")]
    archive = shutil.make_archive(str(tmp_path / ".all"), "zip", tmp_path)
    assert [image.shape for image in ImageFiles(archive)] == [(1, 64, 64)]

    write_flat(tmp_path / "a.png")
    with pytest.warns(DataWarning, match="IM1.*exclude the others"):
        assert len(ImageFiles(tmp_path)) == 1
    assert len(ImageFiles(tmp_path, exclude="*.png")) == 1


def test_cut_scan_is_listed_so_that_it_is_reported(tmp_path):
    (tmp_path / "IM1").write_bytes((SHIPPED / "MR_small.dcm").read_bytes()[:701])
    with pytest.raises(OSError, match="IM1.*truncated"):
        ImageFiles(tmp_path)[0]


def test_other_gzipped_files_are_not_nifti(tmp_path):
    save(tmp_path / "a.nii.gz", noise(4, 4, 4))
    (tmp_path / "b.fits.gz").write_bytes(gzip.compress(bytes(999)))
    with pytest.warns(DataWarning, match="b.fits.gz"):
        assert len(ImageFiles(tmp_path)) == 1


@pytest.mark.parametrize(("name", "module"), [("b.dcm", "pydicom"), ("b.nii.gz", "nibabel")])
def test_listing_names_a_missing_extra(tmp_path, monkeypatch, name, module):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=rf"No images.*{name}.*\[medical\]"):
        ImageFiles(tmp_path)
    WRITERS["b.AVIF"](tmp_path / "a.avif")
    with pytest.warns(DataWarning, match=rf"{name}.*\[medical\]"):
        assert ImageFiles(tmp_path).left_out == [str(tmp_path / name)]


def test_importing_imgnorm_imports_no_library_of_a_format():
    code = "import sys, imgnorm._cli.apply, imgnorm._cli.fit; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "imgnorm" in modules
    assert not {"nibabel", "pydicom", "rasterio", "pi_heif"}.intersection(modules)

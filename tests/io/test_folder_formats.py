"""Which formats a folder holds, and what becomes of those that cannot be read."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import imagecodecs
import pydicom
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
def test_every_format_is_read_beside_any_other(tmp_path, name):
    WRITERS[name](tmp_path / name)
    paths = [str(write_flat(tmp_path / "a.png")), str(tmp_path / name)]
    for source in (tmp_path, [tmp_path, tmp_path / "**/b.*"]):
        files = ImageFiles(source)
        assert (files.paths, files.left_out, len(list(files))) == (paths, [], 2)


@pytest.mark.parametrize("name", ["b.exr", "b.fits", "b.psd", "b.CR2", "a.pfm", "b.hdr"])
def test_a_known_format_that_cannot_be_read_follows_on_error(tmp_path, name):
    png = str(write_flat(tmp_path / "a.png"))
    (tmp_path / name).write_bytes(b"#?RADIANCE")
    with pytest.raises(OSError, match=rf"{name}.*not supported.*exclude='\*{name[1:]}'"):
        ImageFiles(tmp_path)
    assert ImageFiles(tmp_path, exclude=f"*{name[1:]}").paths == [png]
    with pytest.warns(DataWarning, match=f"Skipped .*{name}"):
        files = ImageFiles(tmp_path, on_error="skip")
    assert (files.paths, files.skipped) == ([png], [str(tmp_path / name)])


def test_a_raw_file_beside_its_jpeg_is_passed_over(tmp_path):
    jpeg = str(write_flat(tmp_path / "IMG_1.JPG"))
    (tmp_path / "IMG_1.NEF").write_bytes(b"MM\0*")
    assert ImageFiles(tmp_path).paths == [jpeg]


@pytest.mark.parametrize("kind", ["LOCALIZER", "OVERVIEW", "LABEL", "THUMBNAIL"])
@pytest.mark.parametrize("syntax", ["1.2.840.10008.1.2", "1.2.840.10008.1.2.1.99"])
def test_a_series_leaves_out_its_localizer(tmp_path, kind, syntax):
    scout, axial = paths = [str(tmp_path / name) for name in ("scout/IM1", "axial/IM1")]
    for path, third in zip(paths, (kind, "AXIAL"), strict=True):
        dataset = pydicom.dcmread(SHIPPED / "CT_small.dcm")
        dataset.ImageType = ["ORIGINAL", "PRIMARY", third]
        dataset.file_meta.TransferSyntaxUID = syntax
        Path(path).parent.mkdir()
        dataset.save_as(path)
    files = ImageFiles(tmp_path)
    assert (files.paths, files.left_out) == ([axial], [scout])
    assert ImageFiles(tmp_path / "scout").paths == [scout]
    files = ImageFiles([tmp_path, scout])
    assert (files.paths, files.left_out) == ([axial, scout], [])


def test_dicom_without_an_extension_is_found_and_files_without_pixels_are_not(tmp_path):
    for name, source in [("IM1", "MR_small.dcm"), ("plan.dcm", "rtplan.dcm")]:
        shutil.copy(SHIPPED / source, tmp_path / name)
    shutil.copy(SHIPPED / "dicomdirtests/DICOMDIR", tmp_path)
    assert ImageFiles(tmp_path).paths == [str(tmp_path / "IM1")]
    archive = shutil.make_archive(str(tmp_path / ".all"), "zip", tmp_path)
    assert [image.shape for image in ImageFiles(archive)] == [(1, 64, 64)]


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
def test_a_missing_extra_is_named_and_follows_on_error(tmp_path, monkeypatch, name, module):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    write_flat(tmp_path / "a.png")
    with pytest.raises(ValueError, match=rf"{name}.*\[medical\]"):
        list(ImageFiles(tmp_path))
    with pytest.warns(DataWarning, match=rf"{name}.*\[medical\]"):
        assert len(list(ImageFiles(tmp_path, on_error="skip"))) == 1


def test_importing_imgnorm_imports_no_library_of_a_format():
    code = "import sys, imgnorm._cli.apply, imgnorm._cli.fit; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "imgnorm" in modules
    assert not {"nibabel", "pydicom", "rasterio", "pi_heif"}.intersection(modules)

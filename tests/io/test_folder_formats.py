"""Which formats a folder holds, and what becomes of those that cannot be read."""

import gzip
import re
import shutil
import subprocess
import sys
from pathlib import Path

import imagecodecs
import pydicom
import pytest
from pydicom import uid

from imgnorm import DataWarning, ImageFiles, ZNormalizer
from tests.io.samples import noise, write_flat
from tests.io.test_nifti import save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHIPPED = Path(pydicom.__file__).parent / "data/test_files"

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


def write_dicom(path, syntax=uid.ExplicitVRLittleEndian, **fields):
    """Save pydicom's CT slice with these fields changed."""
    dataset = pydicom.dcmread(SHIPPED / "CT_small.dcm")
    dataset.update(fields)
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return str(path)


CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
NOT_SCANS = {
    "screenshot": CAPTURE,
    "other capture": CAPTURE | {"Modality": "OT"},
    "declared screenshot": {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
    "segmentation": {"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG"},
    "dose": {"SOPClassUID": uid.RTDoseStorage, "Modality": "RTDOSE"},
}
SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
]


@pytest.mark.parametrize("kind", NOT_SCANS)
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_what_is_exported_beside_a_series_is_left_out(tmp_path, kind, syntax):
    scan = write_dicom(tmp_path / "series/IM1", syntax)
    other = write_dicom(tmp_path / "extra/IM1", syntax, RescaleIntercept=0, **NOT_SCANS[kind])
    files = ImageFiles(tmp_path)
    assert (files.paths, files.left_out) == ([scan], [other])
    expected = pydicom.dcmread(scan).pixel_array.mean() - 1024
    assert ZNormalizer().fit(tmp_path).mean_ == pytest.approx(expected)
    assert ImageFiles(tmp_path / "extra").paths == [other]
    assert ImageFiles([tmp_path, other]).paths == [scan, other]


@pytest.mark.parametrize("name", ["rtdose.dcm", "rtdose_expb.dcm", "liver_1frame.dcm"])
def test_real_doses_and_segmentations_are_left_out(tmp_path, name):
    scan = shutil.copy(SHIPPED / "MR_small_bigendian.dcm", tmp_path)
    shutil.copy(SHIPPED / name, tmp_path)
    assert ImageFiles(tmp_path).paths == [scan]


def test_a_segmentation_is_not_pooled_with_a_dose(tmp_path):
    dose = write_dicom(tmp_path / "1", **NOT_SCANS["dose"])
    write_dicom(tmp_path / "2", **NOT_SCANS["segmentation"])
    assert ImageFiles(tmp_path).paths == [dose]


def test_an_x_ray_may_be_a_secondary_capture(tmp_path):
    direct = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "Modality": "CR"}
    paths = [
        write_dicom(tmp_path / "1", **direct),
        write_dicom(tmp_path / "2", **CAPTURE, Modality="DX"),
        write_dicom(tmp_path / "3", **CAPTURE, Modality="OT"),
    ]
    assert ImageFiles(tmp_path).paths == paths
    ct = write_dicom(tmp_path / "4")
    assert ImageFiles(tmp_path).paths == [*paths[:2], ct]


def test_captures_that_outnumber_the_slices_are_not_dropped_in_silence(tmp_path):
    scan = write_dicom(tmp_path / "scanner/1")
    for name in ("converted/1", "converted/2"):
        write_dicom(tmp_path / name, **CAPTURE)
    with pytest.raises(ValueError, match="captures, such as .*converted.*outnumber.*exclude"):
        ImageFiles(tmp_path)
    assert ImageFiles(tmp_path, exclude="converted").paths == [scan]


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
    save(tmp_path / "c.nii.gz", noise(4, 4, 4))
    (tmp_path / "b.fits.gz").write_bytes(gzip.compress(bytes(999)))
    with pytest.warns(DataWarning, match=r"b.fits.gz.*exclude='\*.fits.gz'"):
        assert len(ImageFiles(tmp_path)) == 2


def write_binary_files(folder, names):
    for name in names:
        (folder / name).write_bytes(b"\0\1\2\3")


@pytest.mark.parametrize(
    ("extension", "count"), [(".fits.gz", 4), (".fits.gz", 1), (".mp4", 1), (".mat", 3)]
)
def test_unreadable_files_stop_a_call_if_they_are_probably_the_data(tmp_path, extension, count):
    write_binary_files(tmp_path, [f"{number}{extension}" for number in range(count)])
    with pytest.raises(ValueError, match=f"No images found.*0{extension}.*reader.*exclude"):
        ZNormalizer().fit(tmp_path)

    preview = str(write_flat(tmp_path / "preview.png"))
    with pytest.raises(ValueError, match=rf"0{extension}.*reader.*exclude='\*{extension}'"):
        ZNormalizer().fit(tmp_path)
    assert ImageFiles(tmp_path, exclude=f"*{extension}").paths == [preview]
    with_reader = ImageFiles(tmp_path, exclude="*.png", reader=lambda path: noise(1, 2, 2))
    assert len(list(with_reader)) == count
    with pytest.warns(DataWarning, match=f"Left out {count}"):
        assert ImageFiles(tmp_path, on_error="skip").paths == [preview]


def test_annotations_beside_each_image_raise_no_alarm(tmp_path):
    image = str(write_flat(tmp_path / "1.png"))
    write_binary_files(tmp_path, ["1.mat", "1.bin", "1.ply", "model.pth", "paper.pdf"])
    assert ImageFiles(tmp_path).paths == [image]


def test_the_suggested_exclude_is_complete_and_spares_the_images(tmp_path):
    image = write_flat(tmp_path / "a.png")
    write_binary_files(tmp_path, ["b.h5", "c.mp4", "d.avi"])
    with pytest.raises(ValueError, match=re.escape("exclude=['d.*', '*.h5', '*.mp4']")):
        ImageFiles(tmp_path, exclude="d.*")
    assert ImageFiles(tmp_path, exclude=["d.*", "*.h5", "*.mp4"]).paths == [str(image)]
    image.rename(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="pass exclude to"):
        ImageFiles(tmp_path)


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

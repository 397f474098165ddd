"""Scans, scenes and stacks on the command line."""

import shutil
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
import tifffile

import imgnorm
from tests.cli.files import files_in, write_tiff
from tests.io.datasets import serving
from tests.io.links import make_link
from tests.io.samples import assert_same, noise
from tests.io.scenes import POSITION, by_gdal, write_scene
from tests.io.test_dicom import SHIPPED
from tests.io.test_stacks import write_pages

AFFINE = np.array([[0, -0.5, 0, 9], [0.75, 0, 0, -7], [0, 0, 2.5, 3], [0, 0, 0, 1]])
WORLD = "10\n0\n0\n-10\n1005\n2005\n"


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
    assert cli("apply", "n.json", "in", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""

    result, restored = nibabel.load(f"out/{name}"), nibabel.load(f"back/{name}")
    pixel_axes = (0, 1, 2)[: len(shape)]
    expected = (xyz - xyz.mean(pixel_axes)) / xyz.std(pixel_axes)
    np.testing.assert_allclose(result.get_fdata(), expected, atol=1e-6)
    assert_same(np.asarray(restored.dataobj), xyz)
    np.testing.assert_array_equal([result.affine, restored.affine], [AFFINE, AFFINE])
    assert result.header["descrip"] == b""
    assert "normalised already" in cli("apply", "n.json", "out", "-o", "again").error
    assert "--overwrite" in cli("apply", "n.json", "out", "-o", "in", "--inverse").error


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


@pytest.mark.parametrize("fill_value", [None, 0])
def test_a_transparent_collar_is_masked_and_comes_back(cli, fill_value):
    rgba = noise(4, 20, 30)
    rgba[3] = 255
    rgba[3, :, :9] = 0
    collar = np.broadcast_to(rgba[3] == 0, (3, 20, 30))
    write_scene("a.tif", rgba, photometric="rgb", alpha="yes")
    imgnorm.save(imgnorm.ZNormalizer(fill_value=fill_value).fit("a.tif"), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    result = by_gdal("out/a.tif")
    np.testing.assert_array_equal(result.mask, collar)
    assert result.mean() == pytest.approx(0, abs=1e-6)
    assert cli("fit", "out", "--json").json["mean"] == pytest.approx([0] * 3, abs=1e-6)

    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    restored = by_gdal("back/a.tif")
    np.testing.assert_array_equal(restored.mask, collar)
    assert_same(restored.data, rgba[:3])


def test_a_collar_and_nodata_are_masked_together(cli):
    rgba = noise(4, 20, 30) % 9
    rgba[3] = 255
    rgba[3, :5] = 0
    write_scene("a.tif", rgba, photometric="rgb", alpha="yes")
    assert cli("fit", "a.tif", "--nodata", 7, "-o", "n.json").text
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    np.testing.assert_array_equal(by_gdal("out/a.tif").mask, (rgba[:3] == 7) | (rgba[3] == 0))
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    assert_same(by_gdal("back/a.tif").data, rgba[:3])


def test_filled_pixels_beside_a_collar_come_back_as_nodata(cli):
    rgba = noise(4, 20, 30) % 7
    rgba[0, 10:] = 7
    rgba[3] = 255
    rgba[3, :5] = 0
    write_scene("a.tif", rgba, photometric="rgb", alpha="yes")
    imgnorm.save(imgnorm.ZNormalizer(nodata=7, fill_value=0).fit("a.tif"), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    assert_same(by_gdal("back/a.tif").data, rgba[:3])


@pytest.mark.parametrize("mirror", [False, True])
def test_the_padding_of_a_dicom_is_masked_and_comes_back(cli, mirror):
    dataset = pydicom.dcmread(SHIPPED / "CT_small.dcm")
    stored = dataset.pixel_array.copy()
    stored[:, :9] = dataset.PixelPaddingValue
    dataset.PixelData = stored.tobytes()
    dataset.save_as("a.dcm")
    jitter = imgnorm.JitterNormalizer(imgnorm.FixedNormalizer(0, 500), mirror=mirror)
    imgnorm.save(jitter, "n.json")
    assert cli("apply", "n.json", "a.dcm", "-o", "out").err == ""
    padding = stored == dataset.PixelPaddingValue
    expected = padding[:, ::-1] if mirror else padding
    np.testing.assert_array_equal(tifffile.imread("out/a.tif", key=1), ~expected)
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    restored = imgnorm.read_image("back/a.tif")[0]
    np.testing.assert_array_equal(restored.mask, padding)
    # Hounsfield units are float32, which comes back to within its rounding.
    np.testing.assert_allclose(restored.data, stored + dataset.RescaleIntercept, rtol=1e-6)


@pytest.mark.parametrize("n_bands", [1, 3, 4])
@pytest.mark.parametrize(("dtype", "n_bits"), [("u2", 12), ("u2", 9), ("u2", 14)])
def test_a_scene_comes_back_with_its_bit_depth(cli, rng, n_bands, dtype, n_bits):
    bands = rng.integers(0, 2**n_bits, (n_bands, 70, 7), dtype)
    write_scene("a.tif", bands, nbits=n_bits)
    assert cli("fit", "a.tif", "--max-value", "auto", "-o", "n.json").text
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    with rasterio.open("back/a.tif") as restored:
        assert restored.tags(1, "IMAGE_STRUCTURE")["NBITS"] == str(n_bits)
        assert_same(restored.read(), bands)
    means = cli("fit", "back", "--max-value", "auto", "--json").json["mean"]
    assert means == pytest.approx(bands.mean((1, 2)) / (2**n_bits - 1))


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
    assert "[geo]" in cli("apply", "imagenet", name, "-o", "lost").error
    assert not Path("lost").exists()
    assert cli("apply", "imagenet", name, "-o", "lost", "--on-mismatch", "ignore").err == ""


@pytest.mark.parametrize("n_bands", [2, 3, 5])
def test_a_filled_pixel_takes_nothing_from_the_other_bands(cli, n_bands):
    scene = by_gdal(write_scene("a.tif", noise(n_bands, 20, 30, dtype="u2") % 9, nodata=0))
    imgnorm.save(imgnorm.ZNormalizer(fill_value=0).fit("a.tif"), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").text
    assert np.array_equal(by_gdal("out/a.tif").mask, scene.mask)
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").text
    restored = by_gdal("back/a.tif")
    assert np.array_equal(restored.data, scene.data) and np.array_equal(restored.mask, scene.mask)


def test_nodata_that_rescaling_moves_gets_a_warning_whose_cure_works(cli):
    write_scene("a.tif", np.uint16([[[0, 0, 1000, 3000]]]), scale=1e-4, offset=-0.1)
    assert "--nodata -0.1" in cli("fit", ".", "--rescale", "--nodata", "0").err
    outcome = cli("fit", ".", "--rescale", "--nodata", "-0.1", "--json")
    assert outcome.json["mean"] == pytest.approx([0.1]) and outcome.err == ""
    write_scene("a.tif", np.uint16([[[0, 0, 1000, 3000]]]), scale=1e-4)
    assert cli("fit", ".", "--rescale", "--nodata", "0").err == ""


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


def test_modalities_that_share_a_label_are_stacked_with_the_flag_that_is_named(cli, rng):
    scans, labels = rng.integers(0, 999, (2, 3, 6, 5, 4), "i2"), noise(3, 6, 5, 4) % 3
    for case in range(3):
        write_nifti(f"labelsTr/brain_{case}.nii.gz", labels[case])
        for modality in range(2):
            write_nifti(f"imagesTr/brain_{case}_000{modality}.nii.gz", scans[modality, case])
    command = ["fit", "imagesTr", "--mask", "labelsTr", "--json"]
    assert "pass --bands _0000,_0001." in cli(*command).error
    means = cli(*command, "--bands", "_0000,_0001").json["mean"]
    assert means == pytest.approx(scans[:, labels > 0].mean(axis=1))


def test_rgb_nifti_comes_back_from_bgr(cli):
    rgb = noise(6, 5, 4, 3)
    write_nifti("in/a.nii", rgb.view([(name, "u1") for name in "RGB"])[..., 0])
    assert cli("apply", "vgg16", "in", "-o", "out").text
    assert cli("apply", "vgg16", "out", "-o", "back", "--inverse").text
    assert_same(np.asarray(nibabel.load("back/a.nii").dataobj), rgb)


def test_masked_floats_come_back_missing(cli):
    scene = by_gdal(write_scene("a.tif", noise(2, 20, 30).astype("f4"), valid=noise(20, 30) > 50))
    assert cli("fit", "a.tif", "-o", "n.json").text
    assert cli("apply", "n.json", "a.tif", "-o", "out").text
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").text
    assert_same(by_gdal("back/a.tif").round(), scene)


def test_lowest_float_as_nodata_is_no_cause_for_complaint(cli, caplog):
    write_scene("a.tif", noise(1, 20, 30).astype("f4"), nodata=float(np.finfo("f4").min))
    assert cli("fit", "a.tif", "-o", "n.json").text
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert not caplog.messages


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    ("own", "sidecar", "text"),
    [
        ({}, "a.tfw", WORLD),
        ({"transform": None}, "a.tfw", WORLD),
        ({"transform": None, "crs": None}, "a.TFW", WORLD),
        ({"transform": None, "crs": None}, "a.tifw", WORLD),
        ({}, "a.tif.aux.xml", "<PAMDataset><GeoTransform>1,2,0,3,0,-2</GeoTransform></PAMDataset>"),
        ({"crs": None}, "a.tif.aux.xml", "<PAMDataset><SRS>EPSG:4326</SRS></PAMDataset>"),
    ],
)
def test_position_beside_a_tiff_is_that_of_gdal(cli, own, sidecar, text):
    write_scene("a.tif", noise(3, 20, 30), **own)
    Path(sidecar).write_text(text)
    assert cli("apply", "imagenet", "a.tif", "-o", "out").err == ""
    with rasterio.open("a.tif") as scene, rasterio.open("out/a.tif") as result:
        assert (result.crs, result.transform) == (scene.crs, scene.transform)


def test_world_file_that_gdal_would_not_use_needs_nothing(cli, monkeypatch):
    write_scene("a.tif", noise(3, 20, 30))
    np.save("b.npy", noise(3, 20, 30))
    for name in ("a.tfw", "b.wld"):
        Path(name).write_text(WORLD)
    assert cli("apply", "imagenet", "b.npy", "-o", "out").err == ""
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert cli("apply", "imagenet", "a.tif", "-o", "out").err == ""
    write_tiff("c.tif", noise(3, 20, 30))
    Path("c.tab").write_text("x\ty\n1\t2\n")
    assert cli("apply", "imagenet", "c.tif", "-o", "out").err == ""
    make_link(Path("c.tfw"), "unmounted")
    assert "the .tfw file beside it" in cli("apply", "imagenet", "c.tif", "-o", "new").error


def test_jpeg_2000_in_an_archive_keeps_its_position(cli):
    with zipfile.ZipFile("scene.zip", "w") as archive:
        archive.write(write_scene("a.jp2", noise(3, 20, 30), driver="JP2OpenJPEG"))
    assert cli("apply", "imagenet", "scene.zip", "-o", "out").err == ""
    assert_in_position("out/a.tif")


@pytest.mark.parametrize("name", ["t1.nii", "t1.tif"])
def test_no_path_reaches_a_result(cli, name):
    Path("anon").mkdir()
    (write_nifti if name == "t1.nii" else write_tiff)(f"DOE_JOHN/{name}", noise(1, 5, 4))
    make_link(Path(f"anon/sub-001{name[2:]}"), Path("DOE_JOHN", name).resolve())
    cli("fit", "anon", "-o", "n.json")
    assert cli("apply", "n.json", "anon", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    for folder in ("out", "back"):
        content = Path(folder, f"sub-001{name[2:]}").read_bytes()
        assert not any(word in content for word in (b"DOE", b"anon", b"sub-001", b"source"))


def test_a_scale_and_an_offset_come_back(cli):
    stored = noise(2, 20, 30, dtype="u2") % 5000
    write_scene("a.tif", stored, scale=2.75e-5, offset=-0.2)
    cli("fit", "a.tif", "-o", "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
    with rasterio.open("out/a.tif") as result, rasterio.open("back/a.tif") as restored:
        assert (result.scales, result.offsets) == ((1, 1), (0, 0))
        assert (restored.scales, restored.offsets) == ((2.75e-5,) * 2, (-0.2,) * 2)
        assert_same(restored.read(), stored)


@pytest.mark.parametrize(
    "source", ["d.zip", "{url}/d/a.png", "{url}/d/a.png?sig=1", "{url}/d.zip?sig=1"]
)
def test_a_sidecars_position_is_kept_from_an_archive_or_a_server(cli, source):
    Path("d").mkdir()
    write_scene("d/a.png", noise(3, 20, 30), driver="PNG")
    shutil.make_archive("d", "zip", "d")
    with serving(Path.cwd()) as url:
        assert cli("apply", "imagenet", source.format(url=url), "-o", "out").err == ""
    assert_in_position("out/a.tif")


def test_a_position_that_would_be_wrong_or_lost_stops(cli):
    write_scene("a.tif", noise(3, 20, 30))
    mirror = imgnorm.JitterNormalizer(imgnorm.ImageNetNormalizer(), mirror=True)
    imgnorm.save(mirror, "n.json")
    assert "does not mirror" in cli("apply", "n.json", "a.tif", "-o", "out").error
    write_nifti("b.nii", noise(6, 5, 4))
    shutil.move("b.nii", "b.img")
    assert "affine" in cli("apply", "inception", "b.img", "-o", "out").error
    assert not Path("out").exists()


def test_a_slice_is_not_normalised_alone_for_its_volume(cli):
    Path("ct").mkdir()
    for name in ("1.dcm", "2.dcm"):
        shutil.copy(SHIPPED / "CT_small.dcm", f"ct/{name}")
    imgnorm.save(imgnorm.PerImageNormalizer(layout="NCDHW"), "n.json")
    assert "fit --by folder" in cli("apply", "n.json", "ct", "-o", "out").error
    assert cli("fit", "ct", "--by", "folder", "-o", "n.json").err == ""
    assert cli("apply", "n.json", "ct", "-o", "out").err == ""
    assert tifffile.imread("out/1.tif").std() == pytest.approx(1)


def test_scenes_of_different_scales_stop_apply(cli):
    stored = noise(1, 20, 30, dtype="u2") % 5000
    write_scene("a.tif", stored, scale=1e-4)
    write_scene("b.tif", stored + 1000, scale=1e-4, offset=-0.1)
    imgnorm.save(imgnorm.FixedNormalizer(0, 1), "n.json")
    assert "pass --rescale." in cli("apply", "n.json", "*.tif", "-o", "out").error
    assert cli("apply", "n.json", "*.tif", "-o", "out", "--rescale").err == ""
    np.testing.assert_allclose(tifffile.imread("out/b.tif"), stored[0] * 1e-4, atol=1e-6)


def test_the_plot_leaves_out_what_the_fit_does(cli, figures):
    rgba = noise(4, 20, 30) | 128
    rgba[3], rgba[:, :9] = 255, 0
    write_scene("a.tif", rgba, photometric="rgb", alpha="yes")
    assert cli("fit", "a.tif", "--plot", "p.png").table["min"].min() >= 128
    assert figures[0].subfigs[0].axes[0].patches[0].get_data().edges[0] > 127

import os
from pathlib import Path

import joblib
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import imgnorm
from tests.cli.files import files_in, pixels_of, read_tiff, write_png, write_tiff, z
from tests.io.links import make_link

MEAN, STD = np.array([10.0, 50.0, 90.0]), np.array([2.0, 4.0, 8.0])
CAFFE_MEAN = np.array([103.939, 116.779, 123.68])


def round_trip(cli, normalizer, source, *flags):
    assert cli("apply", normalizer, source, "-o", "out", *flags).err == ""
    assert cli("apply", normalizer, "out", "-o", "back", "--inverse", *flags).err == ""


@pytest.mark.parametrize("flags", [(), ("--max-value", "auto")])
def test_a_folder_is_mirrored_and_brought_back(cli, photos, flags):
    cli("fit", "photos", "-o", "n.json", *flags)
    round_trip(cli, "n.json", "photos")
    assert files_in("out") == files_in("back") == sorted(f"{name}.tif" for name in photos)
    pixels = pixels_of(photos.values())
    for name, image in photos.items():
        result = tifffile.imread(f"out/{name}.tif")
        assert result.dtype == np.float32
        assert_allclose(result, z(image, pixels.mean(1), pixels.std(1)), atol=1e-5)
        with Image.open(f"back/{name}.tif") as restored:
            assert_array_equal(np.moveaxis(np.array(restored), -1, 0), image, strict=True)


@pytest.mark.parametrize(
    ("normalizer", "formula"),
    [
        (imgnorm.VGG16MeanSubtractor(), lambda x: z(x[::-1], CAFFE_MEAN)),
        (imgnorm.FixedNormalizer.from_preset("vgg16"), lambda x: z(x[::-1], CAFFE_MEAN)),
        (
            imgnorm.FixedNormalizer(MEAN, STD, input_order="BGR", layout="NHWC", dtype="float16"),
            lambda x: z(x, MEAN, STD),
        ),
        (
            imgnorm.FixedNormalizer(MEAN, STD, model_order="GBR", output_layout="NWHC"),
            lambda x: z(x[[1, 2, 0]], MEAN, STD),
        ),
        (
            imgnorm.FixedNormalizer(MEAN, STD, layout="NC", dtype="uint8", device="cuda"),
            lambda x: z(x, MEAN, STD),
        ),
        (
            imgnorm.JitterNormalizer(imgnorm.VGG16MeanSubtractor(), scale=2, mirror=True),
            lambda x: z(x[::-1, :, ::-1], CAFFE_MEAN) * 2,
        ),
        (
            imgnorm.MeanImageSubtractor(np.full((3, 9, 14), 99.0), model_order="BGR", layout="HWC"),
            lambda x: x[::-1] - 99.0,
        ),
    ],
)
def test_any_layout_and_channel_order(cli, photos, normalizer, formula):
    joblib.dump(normalizer, "n.joblib")
    round_trip(cli, "n.joblib", "photos/a.png", "--trust-pickle")
    assert_allclose(read_tiff("out/a.tif"), formula(photos["a"]), atol=1e-4)
    assert_array_equal(read_tiff("back/a.tif"), photos["a"], strict=True)


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4, 13])
@pytest.mark.parametrize(("dtype", "top"), [("uint16", 65535), ("int32", 2**31 - 1)])
def test_bands_depth_and_declared_nodata_come_back(cli, rng, n_channels, dtype, top):
    image = rng.integers(0, top, (n_channels, 5, 3)).astype(dtype)
    image[0, 1:3] = top
    write_tiff("a.tif", image, nodata=top)
    cli("fit", "a.tif", "-o", "n.json")
    round_trip(cli, "n.json", "a.tif")
    assert_array_equal(np.isnan(read_tiff("out/a.tif")), image == top)
    assert_array_equal(read_tiff("back/a.tif"), image, strict=True)
    assert_array_equal(imgnorm.read_image("back/a.tif").mask, image == top)


def test_the_normalisers_nodata_comes_back(cli):
    image = np.array([[[-9999, 3, 5]]], np.int16)
    write_tiff("a.tif", image)
    cli("fit", "a.tif", "-o", "n.json", "--nodata", -9999)
    round_trip(cli, "n.json", "a.tif")
    assert_array_equal(read_tiff("out/a.tif"), [[[np.nan, -1, 1]]])
    assert_array_equal(read_tiff("back/a.tif"), image, strict=True)


def test_a_mask_page_comes_back(cli, rng):
    image, valid = rng.integers(0, 255, (8, 8)).astype(np.uint8), rng.random((8, 8)) > 0.3
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(image, metadata=None)
        tiff.write(valid, photometric="mask", subfiletype=4, metadata=None)
    round_trip(cli, "imagenet", "a.tif")
    restored = imgnorm.read_image("back/a.tif")
    assert restored.shape == (1, 8, 8)
    assert_array_equal(restored.mask[0], ~valid)
    assert_array_equal(restored.compressed(), image[valid])


def test_floats_from_elsewhere_are_inverted_to_floats(cli, photos):
    np.save("y.npy", z(photos["a"] / 255, 0.5, 0.5))
    cli("apply", "inception", "y.npy", "-o", "back", "--inverse")
    assert_allclose(read_tiff("back/y.tif"), photos["a"] / 255, atol=1e-12)
    assert "floats" in cli("apply", "inception", "photos", "-o", "back", "--inverse").error


def test_inputs_with_one_stem_do_not_collide(cli, photos):
    for name in ("x/a.png", "x/A.bmp", "x/b.png", "y/b.png"):
        write_png(name, photos["a"])
    assert cli("apply", "clip", "x", "y/*.png", "x/b.png", "-o", "out").text == "Wrote 4 images\n"
    assert files_in("out") == ["x/A.bmp.tif", "x/a.png.tif", "x/b.tif", "y/b.tif"]
    write_png("x/a.png.bmp", photos["a"])
    assert "both be written" in cli("apply", "clip", "x", "-o", "other").error
    assert not Path("other").exists()


@pytest.mark.parametrize("link", [None, make_link, Path.hardlink_to])
def test_inputs_are_never_overwritten(cli, photos, link):
    cli("apply", "clip", "photos/a.png", "-o", "x")
    before = Path("x/a.tif").read_bytes()
    if link:
        Path("y").mkdir()
        link(Path("y/a.tif"), Path("x/a.tif").resolve())
    for flags in ((), ("--overwrite",), ("--overwrite", "--inverse", "--on-mismatch", "ignore")):
        error = cli("apply", "clip", "x", "-o", "y" if link else "x", *flags).error
        assert "overwrite the input" in error
    assert Path("x/a.tif").read_bytes() == before


def test_nothing_is_replaced_without_overwrite(cli, photos):
    write_png("train/b.png", photos["a"])
    for name in ("a", "b"):
        write_png(f"val/{name}.png", photos["cats/b"])
    cli("apply", "inception", "train", "-o", "out")
    error = cli("apply", "inception", "val", "-o", "out").error
    assert f"out{os.sep}b.tif exists" in error and "pass --overwrite" in error
    assert files_in("out") == ["b.tif"]
    assert_allclose(read_tiff("out/b.tif"), photos["a"] / 127.5 - 1, atol=1e-6)
    assert cli("apply", "inception", "val", "-o", "out", "--overwrite").err == ""
    assert_allclose(read_tiff("out/b.tif"), photos["cats/b"] / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize("obstacle", ["cut", "bands", "folder", "file"])
def test_an_error_at_the_last_file_leaves_the_output_as_it_was(cli, photos, obstacle):
    write_tiff("out/a.tif", photos["a"])
    if obstacle == "cut":
        Path("photos/z.png").write_bytes(Path("photos/a.png").read_bytes()[:200])
    elif obstacle == "bands":
        write_tiff("photos/z.tif", np.zeros((5, 4, 4), np.uint8))
    elif obstacle == "folder":
        Path("out/dogs/é.tif").mkdir(parents=True)
    else:
        Path("out/dogs").touch()
    before = sorted(Path().rglob("*"))
    assert cli("apply", "clip", "photos", "-o", "out", "--overwrite").error
    assert sorted(Path().rglob("*")) == before
    assert_array_equal(read_tiff("out/a.tif"), photos["a"], strict=True)


def test_errors_name_the_file_and_no_flag_that_apply_lacks(cli, photos):
    write_tiff("bands.tif", np.zeros((5, 4, 4), np.uint8))
    write_tiff("signed.tif", np.zeros((3, 4, 4), np.int16))
    Path("cut.png").write_bytes(Path("photos/a.png").read_bytes()[:200])
    for name in ("bands.tif", "signed.tif", "cut.png"):
        error = cli("apply", "imagenet", name, "-o", "out").error
        assert name in error
        assert not any(word in error for word in (" --", "layout", "ImageFiles"))
    assert "is a file" in cli("apply", "imagenet", "photos", "-o", "cut.png").error


def test_a_normaliser_without_an_inverse(cli, photos):
    imgnorm.save(imgnorm.PerImageNormalizer(), "n.json")
    cli("apply", "n.json", "photos", "-o", "out")
    image = photos["a"]
    expected = z(image, image.mean((1, 2)), image.std((1, 2)))
    assert_allclose(read_tiff("out/a.tif"), expected, atol=1e-5)
    assert "no inverse" in cli("apply", "n.json", "out", "-o", "back", "--inverse").error


def test_an_interrupted_write_leaves_no_file(cli, photos, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(tifffile.TiffWriter, "write", interrupt)
    assert cli("apply", "clip", "photos", "-o", "out") == (130, "", "imgnorm: interrupted\n")
    assert files_in("out") == []


@pytest.mark.parametrize("kind", [imgnorm.RobustNormalizer, imgnorm.PerImageNormalizer])
def test_robust_normalisers_that_were_fitted_on_bgr_arrays(cli, photos, kind):
    image, has_inverse = photos["a"], kind is imgnorm.RobustNormalizer
    normalizer = kind(input_order="BGR") if has_inverse else kind("robust", input_order="BGR")
    imgnorm.save(normalizer.fit(image[None, ::-1]), "n.json")
    assert cli("apply", "n.json", "photos/a.png", "-o", "out").err == ""
    low, median, high = np.percentile(image, [25, 50, 75], axis=(1, 2))
    assert_allclose(read_tiff("out/a.tif"), z(image, median, high - low), atol=1e-5)
    if has_inverse:
        assert cli("apply", "n.json", "out", "-o", "back", "--inverse").err == ""
        assert_array_equal(read_tiff("back/a.tif"), image, strict=True)


def test_a_normaliser_that_expects_a_mask_stops(cli, photos):
    X = photos["a"][None]
    imgnorm.save(imgnorm.PerImageNormalizer().fit(X, mask=X > 9), "n.json")
    assert "with a mask" in cli("apply", "n.json", "photos", "-o", "out").error
    assert cli("apply", "n.json", "photos", "-o", "out", "--on-mismatch", "ignore").err == ""


@pytest.mark.parametrize(("top", "filled"), [(1, 0.2), (255, 51)])
def test_a_fill_value_keeps_its_place_in_the_range(cli, top, filled):
    write_tiff("a.tif", np.int16([[[-1, 10, 20]]]))
    settings = {"dtype": "uint8", "nodata": -1, "fill_value": 51}
    imgnorm.save(imgnorm.MinMaxNormalizer((0, top), **settings).fit("a.tif"), "n.json")
    assert cli("apply", "n.json", "a.tif", "-o", "out").err == ""
    assert_allclose(read_tiff("out/a.tif"), [[[filled, 0, top]]], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("full", [1023, 4095])
def test_a_declared_depth_comes_back(cli, rng, full):
    image = rng.integers(0, full + 1, (3, 4, 5), np.uint16)
    header = b"P6 5 4 %d\n" % full
    Path("a.ppm").write_bytes(header + np.moveaxis(image, 0, -1).astype(">u2").tobytes())
    round_trip(cli, "inception", "a.ppm")
    assert_allclose(read_tiff("out/a.tif"), z(image / full, 0.5, 0.5), atol=1e-6)
    assert_array_equal(read_tiff("back/a.tif"), image, strict=True)

    outcome = cli("fit", "a.ppm", "--max-value", "auto", "-o", "n.json")
    assert_allclose(outcome.table["mean 0..1"], image.mean((1, 2)) / full, rtol=1e-5)
    assert "mean" not in outcome.table and "divided by 65535" not in outcome.text
    round_trip(cli, "n.json", "a.ppm", "--overwrite")
    assert_array_equal(read_tiff("back/a.tif"), image, strict=True)
    again = cli("fit", "back", "--max-value", "auto", "--json").json
    assert_allclose(again["mean"], image.mean((1, 2)) / full)


def test_a_range_that_no_depth_expresses_is_declared_by_a_tag(cli, rng):
    image = rng.integers(0, 1001, (1, 4, 5), np.uint16)
    Path("a.pgm").write_bytes(b"P5 5 4 1000\n" + image.astype(">u2").tobytes())
    round_trip(cli, "inception", "a.pgm")
    assert_array_equal(read_tiff("back/a.tif"), image, strict=True)
    with tifffile.TiffFile("back/a.tif") as tiff:
        assert tiff.pages.first.tags["MaxSampleValue"].value == 1000
    again = cli("fit", "back", "--max-value", "auto", "--json").json
    assert_allclose(again["mean"], image.mean() / 1000)


@pytest.mark.parametrize("brightest", [4095, 4096])
def test_a_stack_gets_its_depth_back_only_if_that_holds_it(cli, rng, brightest):
    stack = rng.integers(0, 4096, (2, 3, 70, 5), np.uint16)
    stack[0, 0, 0, 0] = brightest
    tifffile.imwrite("a.ome.tif", stack, metadata={"axes": "CZYX", "SignificantBits": 12})
    cli("fit", "a.ome.tif", "--max-value", "auto", "-o", "n.json")
    round_trip(cli, "n.json", "a.ome.tif")
    with tifffile.TiffFile("back/a.ome.tif") as tiff:
        assert tiff.pages.first.bitspersample == (12 if brightest == 4095 else 16)
        assert_array_equal(tiff.asarray(), stack, strict=True)
    assert_array_equal(imgnorm.read_image("back/a.ome.tif"), stack, strict=True)


@pytest.mark.skipif(os.name != "nt", reason="needs drives")
def test_inputs_on_two_drives_get_a_folder_each(cli, photos):
    theirs = Path(__file__).parents[1] / "fixtures" / "apply" / "vgg16.tif"
    ours = Path("photos/a.png").absolute()
    if theirs.drive == ours.drive:
        pytest.skip("the tests and their temporary files are on one drive")
    assert cli("apply", "vgg16", theirs, "-o", "back", "--inverse").err == ""
    assert cli("apply", "vgg16", ours, theirs, "-o", "out", "--on-mismatch", "ignore").err == ""
    expected = [path.with_suffix(".tif").as_posix().replace(":", "") for path in (ours, theirs)]
    assert files_in("out") == sorted(expected)


def test_a_disk_that_fills_at_the_last_pixel_is_an_error(cli, disk_with_room_for):
    Image.new("RGB", (14, 12), (90, 120, 200)).save("a.png")
    cli("apply", "imagenet", "a.png", "-o", "out")
    before = Path("out/a.tif").read_bytes()
    with disk_with_room_for(len(before) - 1):
        result = cli("apply", "clip", "a.png", "-o", "out", "--overwrite")
    assert "Cannot write" in result.error
    assert Path("out/a.tif").read_bytes() == before

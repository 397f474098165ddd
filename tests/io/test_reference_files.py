"""Public conformance files, against GDAL's statistics and against Pillow where it is right."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from imgnorm._io import ImageFiles, read_image
from tests.io.samples import chw

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*is animated")

HAS_FAX_CODEC = hasattr(imagecodecs, "ccittfax4_decode")  # no release for Python 3.10 has it


@pytest.fixture(scope="module")
def images(reference_data):
    return reference_data / "images"


@pytest.fixture(scope="module")
def gdal(images):
    files = json.loads((images / "reference_gdal.json").read_text())["files"]
    return {name: entry for name, entry in files.items() if HAS_FAX_CODEC or "/g4_" not in name}


def test_statistics_agree_with_gdal(images, gdal, caplog):
    for name, expected in gdal.items():
        image = read_image(images / name, alpha="keep")
        n_channels, *size = expected["shape_chw"]
        assert sorted(image.shape[1:]) == sorted(size), name  # GDAL ignores the orientation.
        scale = 1
        if expected["values"] != "stored samples":
            image = read_image(images / name, mode="RGB")
        elif int(expected["nbits"] or 8) < 8:
            scale = 255 / (2 ** int(expected["nbits"]) - 1)
        if name.endswith(".png") and expected["nodata"] is not None:  # A transparent colour.
            image = read_image(images / name, alpha="mask")
        if name.startswith("pngsuite/t") and len(image) == n_channels + 1:
            image = image[:-1]
        assert (len(image), image.dtype) == (n_channels, expected["dtype"]), name

        pixels = np.ma.masked_invalid(image.reshape(n_channels, -1).astype(float)) / scale
        assert pixels.count(axis=1).tolist() == expected["count"], name
        if any(expected["count"]):
            np.testing.assert_allclose(pixels.mean(axis=1), expected["mean"], 1e-9, err_msg=name)
            np.testing.assert_allclose(pixels.std(axis=1), expected["std"], 1e-7, err_msg=name)
    assert not caplog.records


def test_other_files_agree_with_pillow(images, gdal):
    files = ImageFiles(images, mode="RGB")
    known = {str(images / name) for name in gdal}
    known.add(str(images / "libtiff-depth/flower-separated-planar-16.tif"))
    known |= {path for path in files.paths if "g4_" in path and not HAS_FAX_CODEC}
    others = [index for index, path in enumerate(files.paths) if path not in known]
    assert len(others) >= 28
    for index in others:
        with Image.open(files.paths[index]) as image:
            expected = chw(np.array(ImageOps.exif_transpose(image).convert("RGB")))
        assert np.abs(files[index].astype(int) - expected).max() <= 1, files.paths[index]


def test_16_bit_planar_cmyk(images):
    path = images / "libtiff-depth/flower-separated-planar-16.tif"
    light = 1 - tifffile.imread(path) / 65535
    np.testing.assert_allclose(read_image(path), 65535 * light[:3] * light[3], atol=0.501)


def test_16_bit_png_keeps_its_depth(images):
    grey, colour = (read_image(images / f"pngsuite/basn{kind}16.png") for kind in ("0g", "2c"))
    assert (grey.dtype, colour.dtype, len(colour)) == (np.uint16, np.uint16, 3)
    assert grey.mean() == pytest.approx(36969.8, abs=0.05)


@pytest.mark.parametrize("name", ["basn3p08", "tbbn3p08", "basn6a08", "tbrn2c08"])
def test_palettes_and_both_kinds_of_transparency(images, name):
    path = images / f"pngsuite/{name}.png"
    with Image.open(path) as image:
        rgba = chw(np.array(image.convert("RGBA")))
    np.testing.assert_array_equal(read_image(path), rgba[:3])
    mask = np.ma.getmaskarray(read_image(path, alpha="mask"))
    np.testing.assert_array_equal(mask, [rgba[3] == 0] * 3)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("pillow/pil_sample_cmyk.jpg", (3, 100, 100)),
        ("exif/Portrait_6.jpg", (3, 1800, 1200)),
        pytest.param(
            "pillow/g4_orientation_6.tif",
            (1, 88, 590),
            marks=pytest.mark.skipif(not HAS_FAX_CODEC, reason="needs a newer imagecodecs"),
        ),
        ("rasterio/RGBA.uint16.tif", (3, 411, 634)),
    ],
)
def test_shape_is_upright_without_inks_or_alpha(images, name, shape):
    assert read_image(images / name).shape == shape


def test_nodata_is_masked(images):
    floats = read_image(images / "rasterio/float_raster_with_nodata.tif").compressed()
    assert (floats.size, floats.mean(), floats.std()) == pytest.approx(
        (98, 0.007653, 0.043066), 1e-4
    )
    rgb = read_image(images / "rasterio/rgb-byte-tenth.tif")
    assert rgb.count(axis=(1, 2)).tolist() == [3784, 3785, 3786]

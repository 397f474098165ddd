"""TIFF's many ways to store one image."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from imgnorm._io import ImageReadError, read_image
from tests.io.samples import assert_same, chw, nodata_tag, noise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.tif"


@pytest.mark.parametrize(
    "storage",
    [
        {"rowsperstrip": 7, "byteorder": ">"},
        {"rowsperstrip": 7, "compression": "lzw", "predictor": True},
        {"tile": (16, 32)},
        {"tile": (16, 16), "compression": "zstd", "byteorder": ">"},
    ],
)
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(("n_bands", "dtype"), [(2, "u1"), (3, "i2"), (4, "f4"), (13, "u2")])
def test_bands_are_not_collapsed_or_scrambled(path, n_bands, dtype, planar, storage):
    bands = noise(n_bands, 20, 37, dtype=dtype)
    stored = bands if planar == "separate" else bands.transpose(1, 2, 0)
    tifffile.imwrite(path, stored, photometric="minisblack", planarconfig=planar, **storage)
    assert_same(read_image(path), bands)


def test_white_is_zero_is_inverted(path):
    stored = noise(5, 7, dtype=np.uint16)
    tifffile.imwrite(path, stored, photometric="miniswhite")
    assert_same(read_image(path), 65535 - stored[None])


def test_4_bit_grey_is_scaled(path):
    stored = noise(5, 8) % 16
    tifffile.imwrite(path, stored[:, ::2] << 4 | stored[:, 1::2], metadata=None)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(4)
        tiff.pages[0].tags["ImageWidth"].overwrite(8)
    assert_same(read_image(path), 17 * stored[None])


def test_uncompressed_ycbcr_gives_rgb(path):
    image = Image.fromarray(noise(5, 7, 3)).convert("YCbCr")
    image.save(path)
    assert_same(read_image(path), chw(np.array(image.convert("RGB"))))


def test_other_colour_spaces_are_not_passed_off_as_rgb(path):
    tifffile.imwrite(path, noise(5, 7, 3), photometric="cielab")
    with pytest.raises(ImageReadError, match="CIELAB"):
        read_image(path)


def test_orientation_turns_the_mask_too(path):
    stored = noise(5, 7) % 4
    tifffile.imwrite(path, stored, extratags=[(274, "H", 1, 6, True), *nodata_tag("0")])
    assert_same(read_image(path), np.ma.masked_equal(np.rot90(stored, -1), 0)[None])


@pytest.mark.parametrize(
    ("dtype", "text", "value", "is_masked"),
    [
        ("u1", "0", 0, True),
        ("i2", "-9999.0", -9999, True),
        ("u8", "18446744073709551615", 2**64 - 1, True),
        ("f4", "nan", np.nan, True),
        ("f4", "-inf", -np.inf, True),
        ("f4", "0.1", 0.1, True),
        ("f4", "-3.4e38", -3.4e38, True),
        ("f4", "-3.40282e+38", np.finfo("f4").min, True),
        ("f4", "-1.7976931348623157e308", -np.inf, False),
        ("u1", "-9999", 241, False),
        ("u1", "0.5", 0, False),
        ("u1", "nan", 0, False),
    ],
)
def test_nodata_is_compared_in_the_type_of_the_file(path, caplog, dtype, text, value, is_masked):
    tifffile.imwrite(path, np.array([[1, value]], dtype), extratags=nodata_tag(text))
    caplog.clear()
    assert read_image(path).mask.tolist() == [[[False, is_masked]]]
    assert not caplog.records


def test_nodata_is_masked_band_by_band(path):
    rgb = noise(5, 7, 3) % 4
    tifffile.imwrite(path, rgb, photometric="rgb", extratags=nodata_tag("0"))
    assert_same(read_image(path), np.ma.masked_equal(chw(rgb), 0))
    np.testing.assert_array_equal(read_image(path, mode="L").mask[0], (rgb == 0).any(axis=2))


def test_gaps_of_a_sparse_file_are_nodata(path):
    tiles = iter([np.ones((16, 16), "f4"), None])
    tifffile.imwrite(
        path, tiles, shape=(16, 32), dtype="f4", tile=(16, 16), extratags=nodata_tag("-3.4e38")
    )
    image = read_image(path)
    assert (image.count(), image.mean()) == (256, 1)


def test_overview_is_ignored_and_mask_page_is_applied(path):
    grey = noise(20, 24)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(grey, metadata=None)
        tiff.write(grey > 50, subfiletype=4, photometric="mask", metadata=None)
        tiff.write(grey[::2, ::2], subfiletype=1, metadata=None)
    assert_same(read_image(path), np.ma.masked_less_equal(grey[None], 50))


@pytest.mark.parametrize("settings", [{}, {"metadata": None}, {"truncate": True}])
def test_three_grey_pages_are_not_rgb(path, settings):
    tifffile.imwrite(path, noise(3, 5, 7), photometric="minisblack", **settings)
    with pytest.raises(ImageReadError, match="scene.tif.*3 pages.*tifffile.imread"):
        read_image(path)


def test_stack_cut_after_its_first_page_is_not_one_image(path):
    tifffile.imwrite(path, noise(3, 50, 70), photometric="minisblack", metadata=None)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ImageReadError, match="truncated"):
        read_image(path)


def test_nodata_tag_lost_to_truncation_is_noticed(path):
    tifffile.imwrite(path, noise(5, 7, dtype="i2"), extratags=nodata_tag("0"))
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags[42113].overwrite("-9999.000000")  # Moves the text to the end.
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(ImageReadError, match="truncated"):
        read_image(path)


def test_dropping_infrared_marked_as_alpha_stops(path):
    rgbn = noise(5, 7, 4)
    tifffile.imwrite(path, rgbn, photometric="rgb", extrasamples=["unassalpha"])
    with pytest.raises(ImageReadError, match=r"scene.tif.*alpha='keep'.*bands=\[0, 1, 2\]"):
        read_image(path)
    assert_same(read_image(path, bands=[0, 1, 2]), chw(rgbn)[:3])
    assert_same(read_image(path, alpha="keep"), chw(rgbn))


def test_band_not_marked_as_alpha_is_kept(path):
    stored = noise(5, 7, 5)
    stored[..., 3] = 255
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=["unassalpha", "unspecified"])
    assert_same(read_image(path), chw(stored)[[0, 1, 2, 4]])

"""GeoTIFFs that GDAL wrote, against what GDAL reads from them."""

import sys
import zipfile

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from imgnorm._io import ImageReadError, read_image
from tests.io.samples import assert_same, chw, nodata_tag, noise
from tests.io.scenes import by_gdal, write_scene

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.tif"


@pytest.fixture
def bands():
    """Some pixels are 0 in every band, and some in the first alone."""
    bands = noise(3, 40, 50) | 1
    bands[:, :5] = bands[0, 7] = 0
    return bands


@pytest.mark.parametrize("compress", ["lerc", "lerc_zstd", "lerc_deflate"])
@pytest.mark.parametrize(
    "storage", [{}, {"interleave": "band"}, {"tiled": True, "blockxsize": 16, "blockysize": 16}]
)
@pytest.mark.parametrize("nodata", [np.nan, None])
def test_nan_in_lerc_is_not_read_as_zero(path, bands, compress, storage, nodata):
    values = np.where(bands == 0, np.nan, bands).astype("f4")
    values[:, 16:32] = np.nan
    write_scene(path, values, compress=compress, nodata=nodata, **storage)
    assert_same(read_image(path), by_gdal(path))
    assert np.array_equal(np.isnan(np.ma.getdata(read_image(path))), np.isnan(values))


@pytest.mark.parametrize("n_bands", [2, 4])
@pytest.mark.parametrize("opaque_above", [-1, 99, 255])
def test_lerc_with_alpha(path, n_bands, opaque_above):
    bands = noise(n_bands, 40, 50)
    bands[-1] = 255 * (bands[-1].astype(int) > opaque_above)
    write_scene(path, bands, compress="lerc", alpha="yes")
    assert_same(read_image(path, alpha="mask"), by_gdal(path)[:-1])


@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_jpeg_bands_are_not_taken_for_ycbcr(path, bands, photometric, interleave):
    write_scene(path, bands, compress="jpeg", photometric=photometric, interleave=interleave)
    np.testing.assert_allclose(read_image(path).astype(int), by_gdal(path), atol=1)


@pytest.mark.parametrize("nodata", [None, 7])
def test_wholly_sparse_file_is_not_damaged(path, nodata):
    write_scene(path, np.full((2, 40, 50), nodata or 0, "i2"), sparse_ok=True, nodata=nodata)
    assert path.stat().st_size < 1000
    assert_same(read_image(path), by_gdal(path))


@pytest.mark.parametrize("is_internal", [True, False])
@pytest.mark.parametrize("nodata", [None, 0])
def test_mask_inside_or_beside_the_file(path, bands, is_internal, nodata):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal):
        write_scene(path, bands, valid=bands[1] > 50, nodata=nodata)
    assert path.with_suffix(".tif.msk").exists() != is_internal
    assert_same(read_image(path), by_gdal(path))


def test_mask_of_another_scene_is_refused(path, bands):
    write_scene(path, bands)
    write_scene(path.with_suffix(".tif.msk"), bands[:1, :9])
    with pytest.raises(ImageReadError, match="scene.tif.*msk"):
        read_image(path)


@pytest.mark.parametrize("nodata", [None, 0])
def test_nodata_values_mask_pixels_that_match_in_every_band(path, bands, nodata):
    write_scene(path, bands, tags={"NODATA_VALUES": "0 0 0"}, nodata=nodata)
    assert_same(read_image(path), by_gdal(path))


def test_nodata_in_an_auxiliary_file(path, bands):
    write_scene(path, bands, nodata=3)
    notes = "<PAMRasterBand band='1'><NoDataValue>0.0E+00</NoDataValue></PAMRasterBand>"
    path.with_suffix(".tif.aux.xml").write_text(f"<PAMDataset>{notes}</PAMDataset>")
    assert_same(read_image(path), by_gdal(path))


def test_premultiplied_alpha_is_undone_as_pillow_does(path):
    write_scene(path, noise(4, 40, 50), alpha="premultiplied", photometric="rgb")
    with Image.open(path) as image:
        assert_same(read_image(path, alpha="keep"), chw(np.array(image)))


def test_reading_needs_no_extra(path, bands, monkeypatch):
    write_scene(path, bands.astype("f4"), compress="lerc", nodata=0)
    expected = by_gdal(path)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert_same(read_image(path), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n_bands", [1, 3])
def test_big_endian_lerc(path, bands, dtype, n_bands):
    values = np.where(bands == 0, np.nan, bands).astype(dtype)[:n_bands]
    write_scene(path, values, compress="lerc", nodata=np.nan, endianness="big")
    assert_same(read_image(path), by_gdal(path))


@pytest.mark.parametrize(
    "tags", [{"scale": "1:25000"}, {"scale": "2", "offset": "3"}, {"nodatavalue": "0"}]
)
def test_own_tags_of_a_band_declare_nothing(path, bands, tags):
    with rasterio.open(write_scene(path, bands), "r+") as file:
        file.update_tags(1, **tags)
    with rasterio.open(path) as file:
        assert (file.scales[0], file.offsets[0], file.nodata) == (1, 0, None)
    assert_same(read_image(path, rescale=True), bands.astype("f4"))


def test_scale_in_an_auxiliary_file(path, bands):
    write_scene(path, bands, scale=2, offset=1)
    notes = "<PAMRasterBand band='1'><Scale>3</Scale></PAMRasterBand>"
    notes += "<PAMRasterBand band='2'><Offset>5</Offset></PAMRasterBand>"
    path.with_suffix(".tif.aux.xml").write_text(f"<PAMDataset>{notes}</PAMDataset>")
    with rasterio.open(path) as file:
        scales, offsets = np.reshape([file.scales, file.offsets], (2, 3, 1, 1))
    assert_same(read_image(path, rescale=True), (bands * scales + offsets).astype("f4"))


def test_negative_nodata_of_64_bits_is_exact(path):
    values = np.array([[-(2**63), 1 - 2**63, 5]])
    tifffile.imwrite(path, values, extratags=nodata_tag(str(1 - 2**63)))
    assert_same(read_image(path), np.ma.masked_equal(values[None], 1 - 2**63))


def test_mask_that_cannot_be_read_is_not_passed_over(tmp_path, path, bands):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_scene(path, bands, valid=bands[1] > 50)
    mask, archive = path.with_suffix(".tif.msk").read_bytes(), tmp_path / "scenes.zip"
    with zipfile.ZipFile(archive, "w") as file:
        file.write(path, "a.tif")
        file.writestr("a.tif.msk", mask)
    assert_same(read_image(archive / "a.tif"), by_gdal(path))
    archive.write_bytes(archive.read_bytes().replace(mask, mask[::-1]))
    with pytest.raises(ImageReadError, match="a.tif: the .msk file beside it.*damaged"):
        read_image(archive / "a.tif")

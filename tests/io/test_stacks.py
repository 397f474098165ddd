"""TIFFs of several pages, by the axes that they declare or by ``pages``."""

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._io import ImageReadError, read_image, streaming
from tests.io.samples import assert_same, nodata_tag, noise
from tests.io.scenes import by_gdal, write_scene

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLAVOURS = {
    "tifffile": {},
    "tifffile, behind one page": {"truncate": True},
    "ImageJ": {"imagej": True},
    "ImageJ, behind one page": {"imagej": True, "truncate": True, "byteorder": ">"},
    "OME": {"ome": True},
    "OME, in tiles": {"ome": True, "tile": (16, 16), "compression": "zlib"},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stack.tif"


def write(path, array, axes, **settings):
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite(path, array, photometric=photometric, metadata={"axes": axes}, **settings)


def write_pages(path, planes, **settings):
    with tifffile.TiffWriter(path) as tiff:
        for plane in planes:
            tiff.write(plane, **settings)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(
    ("axes", "shape", "expected"),
    [
        ("CYX", (3, 20, 30), lambda a: a),
        ("ZYX", (3, 20, 30), lambda a: a[None]),
        ("TYX", (5, 20, 30), lambda a: a[None]),
        ("ZCYX", (1, 2, 20, 30), lambda a: a[0]),
        ("ZCYX", (5, 2, 20, 30), lambda a: a.swapaxes(0, 1)),
        ("TZCYX", (2, 5, 3, 20, 30), lambda a: a.reshape(10, 3, 20, 30).swapaxes(0, 1)),
        ("ZYXS", (5, 20, 30, 3), lambda a: np.moveaxis(a, -1, 0)),
    ],
)
def test_declared_axes_are_followed(path, flavour, axes, shape, expected):
    array = noise(*shape, dtype="u1" if "S" in axes else "u2")
    write(path, array, axes, **FLAVOURS[flavour])
    assert_same(read_image(path), expected(array))
    assert_same(read_image(path, pages="channels"), expected(array))


@pytest.mark.parametrize("settings", [{}, {"metadata": None}, {"compression": "lzw"}])
def test_ten_bands_as_plain_pages(path, settings):
    bands = noise(10, 20, 30, dtype="i2")
    write_pages(path, bands, **settings)
    with pytest.raises(ImageReadError, match="10 pages.*pages='channels'.*pages='depth'"):
        read_image(path)
    assert_same(read_image(path, pages="channels"), bands)
    assert_same(ImageFiles(path, pages="depth")[0], bands[None])


def test_pages_keep_their_nodata_and_alpha(path):
    rgba = noise(2, 20, 30, 4) % 2 * 255
    write_pages(path, rgba, photometric="rgb", extratags=nodata_tag("0"))
    expected = np.ma.masked_equal(np.moveaxis(rgba, -1, 0), 0)[:3]
    assert_same(read_image(path, pages="depth"), expected)
    assert read_image(path, pages="depth", alpha="keep").shape == (4, 2, 20, 30)


def test_pages_of_different_sizes_are_refused(path):
    write_pages(path, [noise(20, 30), noise(10, 30)])
    with pytest.raises(ImageReadError, match="2 pages differ in size"):
        read_image(path, pages="depth")


def test_separate_images_in_one_ome_file_are_refused(path):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for image in noise(2, 2, 20, 30):
            tiff.write(image, metadata={"axes": "CYX"})
    with pytest.raises(ImageReadError, match="2 separate images"):
        read_image(path, pages="depth")


def test_pages_that_are_not_planes_are_refused(path):
    write(path, noise(20, 30, 5), "YXZ")
    with pytest.raises(ImageReadError, match="YXZ"):
        read_image(path, pages="depth")


def test_display_table_of_imagej_is_no_palette(path):
    grey, green = noise(20, 30), np.zeros((3, 256), np.uint16)
    green[1] = np.arange(256) * 256
    tifffile.imwrite(path, grey, imagej=True, colormap=green)
    assert Image.open(path).mode == "P"
    assert_same(read_image(path), grey[None])


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("share", [0.3, 0.6, 0.85])
def test_truncated_stack_is_refused_by_name(path, flavour, share):
    write(path, noise(10, 64, 64), "ZYX", **FLAVOURS[flavour])
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ImageReadError, match="stack.tif.*truncated"):
        read_image(path)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("axes", ["ZCYX", "CYX"])
def test_large_stack_is_fitted_in_tiles(path, monkeypatch, flavour, axes):
    array = noise(*(7, 2, 40, 50)[-len(axes) :], dtype="u2")
    write(path, array, axes, **FLAVOURS[flavour])
    monkeypatch.setattr(streaming, "PIECE_BYTES", 3000)
    files = ImageFiles(path, max_bytes=4000)
    with pytest.raises(ImageReadError, match="max_bytes"):
        files[0]
    norm = ZNormalizer(layout="NCDHW" if "Z" in axes else "NCHW").fit(files)
    channels = np.moveaxis(array, -3, 0).reshape(2, -1)
    assert norm.n_samples_seen_ == 1
    np.testing.assert_allclose([norm.mean_, norm.std_], [channels.mean(1), channels.std(1)])


@pytest.mark.parametrize("flavour", ["tifffile", "ImageJ", "OME"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_page_that_keeps_the_description_of_its_stack_is_one_image(path, flavour, compression):
    stack = noise(4, 40, 50)
    write(path, stack, "ZYX", **FLAVOURS[flavour])
    description = tifffile.tiffcomment(path)
    Image.fromarray(stack[1]).save(path, description=description, compression=compression)
    assert_same(read_image(path), stack[1:2])


def test_each_page_keeps_its_own_mask(path):
    bands = noise(2, 1, 20, 30)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        for band in bands:
            write_scene(path, band, valid=band[0] > 99, append_subdataset=path.exists())
    expected = np.ma.masked_less_equal(bands[:, 0], 99)
    assert_same(by_gdal(path), expected[:1])  # It opens the first page.
    assert_same(read_image(path, pages="channels"), expected)


def test_channels_of_separate_images_are_not_taken_for_depth(path):
    write_pages(path, noise(2, 5, 20, 30), metadata={"axes": "CYX"})
    with pytest.raises(ImageReadError, match="2 separate images"):
        read_image(path, pages="depth")


def test_error_gives_away_a_page_for_each_row(path):
    tifffile.imwrite(path, noise(20, 30, 6))
    with pytest.raises(ImageReadError, match=r"20 pages of shape \(30, 6\)"):
        read_image(path)


def test_stack_of_labels_with_a_palette_is_read_by_its_indices(tmp_path, path):
    volume, labels = noise(5, 20, 30), noise(5, 20, 30) % 3
    write(path, volume, "ZYX")
    colours = np.full((3, 256), 65535, np.uint16)  # The background is white.
    tifffile.imwrite(tmp_path / "labels.tif", labels, colormap=colours, metadata={"axes": "ZYX"})
    norm = ZNormalizer(layout="NCDHW").fit(path, mask=tmp_path / "labels.tif")
    np.testing.assert_allclose(norm.mean_, volume[labels > 0].mean())

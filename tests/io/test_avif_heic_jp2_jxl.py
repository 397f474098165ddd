"""AVIF, HEIC, JPEG 2000 and JPEG XL: like PNG, at their own depth and upright."""

import io
import sys

import imagecodecs
import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps

from imgnorm._io import ImageReadError, read_image
from imgnorm._io.decoders import jpegxl
from tests.io.samples import assert_same, chw, noise

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::rasterio.errors.NotGeoreferencedWarning"
)

LOSSLESS = {
    "avif": lambda pixels, **more: imagecodecs.avif_encode(pixels, level=100, **more),
    "jp2": lambda pixels, **more: imagecodecs.jpeg2k_encode(pixels, level=0, **more),
    "j2k": lambda pixels, **more: imagecodecs.jpeg2k_encode(pixels, 0, codecformat="j2k", **more),
    "jxl": lambda pixels, **more: imagecodecs.jpegxl_encode(pixels, lossless=True, **more),
    "boxed jxl": lambda pixels, **more: LOSSLESS["jxl"](pixels, usecontainer=True, **more),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "picture"


@pytest.mark.parametrize(
    ("name", "shape", "means"),
    [
        ("kodim03_yuv420_8bpc.avif", (3, 512, 768), (110.01, 103.06, 76.54)),
        ("abc_color_irot_alpha_irot.avif", (3, 512, 256), (240.27,) * 3),
        ("RGB_8__29x100.heif", (3, 100, 29), (127.57, 127.48, 127.57)),
        ("RGBA_10__29x100.heif", (3, 100, 29), (510.24, 510.66, 511.88)),
    ],
)
def test_public_files(reference_data, name, shape, means):
    image = read_image(reference_data / "modern" / name)
    assert image.shape == shape and image.flags.writeable
    np.testing.assert_allclose(image.mean((1, 2)), means, atol=1)


@pytest.mark.parametrize("name", LOSSLESS)
@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("u2", 10), ("u2", 12)])
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3)])
def test_depth_is_kept(path, name, dtype, bits, shape):
    pixels = noise(*shape, dtype=dtype) & (2**bits - 1)
    path.write_bytes(LOSSLESS[name](pixels, bitspersample=bits))
    assert_same(read_image(path), chw(pixels))


@pytest.mark.parametrize("name", LOSSLESS)
@pytest.mark.parametrize("n_channels", [2, 4])
def test_alpha_follows_the_option(path, name, n_channels):
    pixels = noise(20, 30, n_channels)
    pixels[..., -1] = 255 * (pixels[..., -1] > 99)
    if name == "jp2":
        Image.fromarray(pixels).save(path, "JPEG2000")
    else:
        path.write_bytes(LOSSLESS[name](pixels))
    assert_same(read_image(path), chw(pixels)[:-1])
    assert_same(read_image(path, alpha="keep"), chw(pixels))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["AVIF", "JPEG XL"])
def test_it_is_upright(path, name, orientation):
    exif, saved = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    picture = Image.fromarray(noise(2, 3, 3)[..., 0].repeat(16, 0).repeat(16, 1))
    picture.save(saved, "AVIF" if name == "AVIF" else "JPEG", exif=exif, quality=100)
    data = saved.getvalue()
    path.write_bytes(data if name == "AVIF" else imagecodecs.jpegxl_encode_jpeg(data))
    expected = np.array(ImageOps.exif_transpose(Image.open(saved)).convert("L"))
    np.testing.assert_allclose(read_image(path, mode="L")[0], expected, atol=2)


@pytest.mark.parametrize("name", ["avif", "jxl"])
def test_animation_gives_its_first_frame(path, name):
    frames = noise(3, 20, 30, 3)
    path.write_bytes(LOSSLESS[name](frames))
    with pytest.warns(UserWarning, match="animated"):
        assert_same(read_image(path), chw(frames[0]))


@pytest.mark.parametrize("n_bands", [2, 4, 6])
def test_bands_of_a_scene_in_jpeg_2000_are_not_alpha(tmp_path, n_bands):
    bands, path = noise(n_bands, 20, 30, dtype="u2"), tmp_path / "scene.jp2"
    lossless = {"quality": 100, "reversible": True, "dtype": "uint16"}
    with rasterio.open(path, "w", "JP2OpenJPEG", 30, 20, n_bands, **lossless) as file:
        file.write(bands)
    assert_same(read_image(path), bands)


def test_jpeg_2000_inks_signs_and_shallow_grey(path):
    inks = Image.fromarray(noise(20, 30, 3)).convert("CMYK")
    inks.save(path, "JPEG2000")
    assert_same(read_image(path), chw(np.array(inks.convert("RGB"))))
    path.write_bytes(LOSSLESS["jp2"](noise(20, 30, dtype="i2")))
    assert_same(read_image(path), noise(1, 20, 30, dtype="i2"))
    path.write_bytes(LOSSLESS["jp2"](noise(20, 30) % 16, bitspersample=4))
    assert_same(read_image(path), noise(1, 20, 30) % 16 * 17)


def test_jpeg_xl_floats_and_bands(path):
    bands = np.abs(noise(6, 20, 30, dtype="f4"))
    path.write_bytes(LOSSLESS["jxl"](bands, planar=True))
    assert_same(read_image(path), bands)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3), (2, 20, 30, 4)])
def test_imagecodecs_still_names_the_shape_of_a_jpeg_xl(shape, dtype):
    """The shape is read from the wording of an error, which a new imagecodecs may change."""
    data = LOSSLESS["jxl"](np.ones(shape, dtype))
    assert jpegxl.read_header(data, index=None) == (shape, np.dtype(dtype).itemsize)


@pytest.fixture(params=[*LOSSLESS, "heic"])
def encoded(request):
    if request.param == "heic":
        return (
            request.getfixturevalue("reference_data") / "modern/RGB_8__29x100.heif"
        ).read_bytes()
    return LOSSLESS[request.param](noise(100, 29, 3))


def test_truncated_file_is_refused_by_name(path, encoded):
    for length in [*range(20, len(encoded), 397), len(encoded) - 3]:
        path.write_bytes(encoded[:length])
        with pytest.raises(ImageReadError, match="picture.*truncated"):
            read_image(path)


def test_max_bytes_is_the_decoded_size(path, encoded):
    path.write_bytes(encoded)
    assert read_image(path, max_bytes=8700).nbytes == 8700
    with pytest.raises(ImageReadError, match="picture.*8,700 bytes.*max_bytes"):
        read_image(path, max_bytes=8699)


def test_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    path.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(ImageReadError, match=r"picture.*\[heif\]"):
        read_image(path)


def test_valid_file_that_cannot_be_decoded_is_not_called_damaged(tmp_path):
    options = {"dtype": "uint8", "alpha": "yes", "1bit_alpha": "yes"}
    with rasterio.open(tmp_path / "a.jp2", "w", "JP2OpenJPEG", 30, 20, 4, **options) as file:
        file.write(noise(4, 20, 30))
    with pytest.raises(ImageReadError, match="a.jp2: it uses a feature that cannot be decoded"):
        read_image(tmp_path / "a.jp2")

"""Whole files give the pixels that were written."""

import io
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps

from imgnorm._io import pil_to_array, read_image
from imgnorm._io.decoders import open_image
from imgnorm._io.read import ReadOptions, whole_raster
from tests.io.samples import (
    LOSSLESS_WRITERS,
    LOSSY_WRITERS,
    WRITERS,
    assert_same,
    chw,
    noise,
    write_png,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.jpg"  # The wrong extension for nearly every test.


@pytest.mark.parametrize("name", LOSSLESS_WRITERS)
def test_format_comes_from_content(path, name):
    rgb = noise(20, 35, 3)
    WRITERS[name](path, rgb)
    image = read_image(path)
    assert_same(image, chw(rgb))
    assert type(image) is np.ndarray
    assert image.flags.writeable


@pytest.mark.parametrize("name", LOSSY_WRITERS)
def test_lossy_formats_agree_with_pillow(path, name):
    WRITERS[name](path, noise(32, 48, 3))
    with Image.open(path) as image:
        np.testing.assert_allclose(read_image(path), chw(np.array(image.convert("RGB"))), atol=2)


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4])
def test_16_bit_png_is_not_cut_to_bytes(path, n_channels):
    pixels = noise(5, 7, n_channels, dtype=np.uint16)
    assert_same(read_image(write_png(path, pixels), alpha="keep"), chw(pixels))


@pytest.mark.parametrize("name", ["PNG", "GIF", "BMP", "TIFF"])
def test_palette_gives_colours_not_indices(path, name):
    indices, colours = noise(5, 7), noise(256, 3)
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    image.save(path, name)
    assert_same(read_image(path), chw(colours[indices]))


@pytest.mark.parametrize("name", ["PNG", "BMP", "TIFF", "PPM"])
def test_bilevel_is_0_or_255(path, name):
    white = noise(5, 11) > 127
    Image.fromarray(white).save(path, name)
    assert_same(read_image(path), chw(white * np.uint8(255)))


@pytest.mark.parametrize("name", ["JPEG", "TIFF"])
def test_cmyk_is_rgb_and_not_inverted(path, name):
    Image.frombytes("CMYK", (16, 8), noise(8, 16, 4).tobytes()).save(path, name)
    with Image.open(path) as image:
        np.testing.assert_allclose(read_image(path), chw(np.array(image.convert("RGB"))), atol=1)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_undone(path, name, orientation):
    exif = Image.Exif()
    exif[271], exif[274] = "maker", orientation
    exif.endian = "<>"[orientation % 2]
    Image.fromarray(noise(8, 16, 3)).save(path, name, exif=exif)
    with Image.open(path) as image:
        expected = chw(np.array(ImageOps.exif_transpose(image)))
    np.testing.assert_allclose(read_image(path), expected, atol=1)
    assert min(read_image(path).strides) > 0


@pytest.mark.parametrize("name", WRITERS)
def test_any_seekable_file_is_decoded_and_left_open(tmp_path, path, name):
    pixels = noise(24, 32, 3)
    WRITERS[name](path, pixels)
    expected = chw(pixels) if name in LOSSLESS_WRITERS else read_image(path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.write(path, "a")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(path, "a")
    options = ReadOptions(None, "drop", 2**32)
    with zipfile.ZipFile(tmp_path / "a.zip") as zipped, tarfile.open(tmp_path / "a.tgz") as tar:
        for file in (io.BytesIO(path.read_bytes()), zipped.open("a"), tar.extractfile("a")):
            with file:
                opened = open_image(file, options.check_size, None, lambda suffix: None, None)
                raster = whole_raster(opened, options.check_size)
                assert_same(options.render(raster).pixels, expected)
                assert not file.closed


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_does_not_lose_the_image(path):
    Image.new("RGB", (6, 4)).save(path, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    assert read_image(path).shape == (3, 4, 6)


@pytest.mark.parametrize("name", ["PNG", "WEBP", "TIFF"])
def test_alpha_is_dropped_kept_or_masked(path, name):
    rgba = noise(5, 7, 4)
    rgba[..., 3] = np.where(rgba[..., 3] > 100, 255, 0)
    Image.fromarray(rgba).save(path, name, lossless=True, exact=True)
    rgba = chw(rgba)
    assert_same(read_image(path), rgba[:3])
    assert_same(read_image(path, alpha="keep"), rgba)
    assert_same(read_image(path, alpha="mask"), np.ma.array(rgba[:3], mask=[rgba[3] == 0] * 3))


@pytest.mark.parametrize(("name", "mode"), [("PNG", "L"), ("PNG", "P"), ("GIF", "P")])
def test_transparent_colour_counts_as_alpha(path, name, mode):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    if mode == "P":
        image.putpalette(noise(3, 3).tobytes())
    image.save(path, name, transparency=1)
    assert read_image(path, alpha="keep")[-1].tolist() == [[255, 0, 255]]
    assert read_image(path, alpha="mask").mask[0].tolist() == [[False, True, False]]


def test_mode_keeps_the_depth(path):
    grey = noise(5, 7, dtype=np.uint16)
    assert_same(read_image(write_png(path, grey), mode="RGB"), np.stack([grey] * 3))
    assert_same(read_image(write_png(path, np.dstack([grey] * 3)), mode="L"), grey[None])


def test_grey_mode_equals_pillow(path):
    rgb = noise(60, 70, 3)
    expected = np.array(Image.fromarray(rgb).convert("L"))
    assert_same(read_image(write_png(path, rgb), mode="L"), expected[None])


@pytest.mark.parametrize("name", ["GIF", "PNG", "WEBP"])
def test_animation_warns_and_gives_its_first_frame(path, name):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    first.save(path, name, save_all=True, append_images=[second], lossless=True)
    with pytest.warns(UserWarning, match="image.jpg is animated"):
        assert read_image(path)[:, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("data", "expected", "dtype"),
    [
        (b"P1\n# note\n3 1\n01 0\n", [[[255, 0, 255]]], np.uint8),
        (b"P2 3 1 15\n0 1 # note\n15", [[[0, 17, 255]]], np.uint8),
        (b"P3 1 1 65535\n1 300 65535\n", [[[1]], [[300]], [[65535]]], np.uint16),
        (b"P5 2 1 255\n\n ", [[[10, 32]]], np.uint8),
        (b"P5\n2 1\n# note\n1023\n\x03\xff\x01\x00", [[[1023, 256]]], np.uint16),
        (b"P6 1 1 65535\n\x00\x01\x01\x00\xff\xfe", [[[1]], [[256]], [[65534]]], np.uint16),
    ],
)
def test_pnm_keeps_its_own_values(path, data, expected, dtype):
    path.write_bytes(data)
    assert_same(read_image(path), np.array(expected, dtype))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(5, 7), (3, 2, 2), (13, 20, 30)])
def test_npy_comes_in_native_byte_order(tmp_path, shape, order):
    pixels = noise(*shape, dtype=np.float32)
    np.save(tmp_path / "a.npy", pixels.astype(">f4", order=order))
    assert_same(read_image(tmp_path / "a.npy"), pixels.reshape(-1, *shape[-2:]))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "RGBX", "P", "PA", "CMYK", "YCbCr", "HSV"])
def test_pil_colour_modes_give_rgb(mode):
    image = Image.fromarray(noise(5, 7, 3)).convert(mode)
    assert_same(pil_to_array(image), chw(np.array(image.convert("RGB"))))


@pytest.mark.parametrize("mode", ["1", "L", "LA"])
def test_pil_grey_modes_give_one_channel(mode):
    grey = (noise(5, 7) > 127) * np.uint8(255)
    assert_same(pil_to_array(Image.fromarray(grey).convert(mode)), grey[None])


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4", "f4"])
def test_deep_pil_images_are_not_clipped(dtype):
    pixels = noise(5, 7, dtype=np.dtype(dtype).newbyteorder("="))
    assert_same(pil_to_array(Image.fromarray(pixels.astype(dtype))), pixels[None])


def test_decoders_are_not_imported_until_needed():
    code = (
        "import sys, imgnorm._io;"
        "assert not {'PIL', 'tifffile', 'imagecodecs', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

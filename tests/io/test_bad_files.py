"""A file that cannot be read right is an error that names it, and never wrong pixels."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile

from imgnorm._io import ImageReadError, read_image
from tests.io.samples import WRITERS, assert_same, noise


@pytest.fixture
def path(tmp_path):
    return tmp_path / "suspect.img"


def jpeg_bytes(pixels, **settings):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", **settings)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_is_never_filled_in(path, name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # As many training scripts do.
    WRITERS[name](path, noise(24, 32, 3))
    data, whole = path.read_bytes(), read_image(path)
    for length in [*range(0, len(data), 37), *range(len(data) - 20, len(data))]:
        path.write_bytes(data[:length])
        try:
            image = read_image(path)
        except ImageReadError as error:
            assert "suspect.img" in str(error)
        else:
            assert length > 0.9 * len(data)
            assert_same(image, whole)


def test_end_marker_of_a_thumbnail_does_not_hide_truncation(path):
    data = jpeg_bytes(noise(64, 64, 3), exif=b"Exif\0\0" + jpeg_bytes(noise(8, 8, 3)))
    path.write_bytes(data[:-500])
    with pytest.raises(ImageReadError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize("shape", [(64, 64), (65, 49, 3)])
def test_truncated_jpeg_with_an_end_marker_added(path, shape):
    path.write_bytes(jpeg_bytes(noise(*shape))[:-700] + b"\xff\xd9")
    with pytest.raises(ImageReadError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize("settings", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
@pytest.mark.parametrize("trailer", [b"", b"\0" * 99, b"a video \xff\xd8\xff"])
def test_grey_corner_or_trailer_is_not_truncation(path, settings, trailer):
    pixels = noise(64, 64, 3)
    pixels[32:] = 128
    path.write_bytes(jpeg_bytes(pixels, **settings) + trailer)
    assert read_image(path)[:, -1, -1].tolist() == [128, 128, 128]


@pytest.mark.parametrize("name", WRITERS)
def test_max_bytes_is_the_decoded_size(path, name):
    WRITERS[name](path, noise(32, 48, 3))
    assert read_image(path, max_bytes=32 * 48 * 3).nbytes == 32 * 48 * 3
    with pytest.raises(ImageReadError, match=r"suspect.img.*4,608 bytes.*max_bytes"):
        read_image(path, max_bytes=32 * 48 * 3 - 1)


@pytest.mark.parametrize(
    "header",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\x10\0\0\0\x10\0\0\x08\x02\0\0\0",
        b"P6 100000 100000 255\n",
        b"GIF89a\xff\xff\xff\xff\0\0\0",
    ],
)
def test_huge_image_is_refused_from_its_header_alone(path, header):
    path.write_bytes(header)
    with pytest.raises(ImageReadError, match="max_bytes"):
        read_image(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["bmp", "gif", "webp"])
def test_pixel_limit_of_pillow_does_not_apply(path, name, monkeypatch):
    WRITERS[name](path, noise(32, 48, 3))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(path).shape == (3, 32, 48)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG.*<html>"),
        (b"P5 1 1 255\naP5 1 1 255\nb", "several images"),
        (b"P5 2 1 255\r\nab", "more bytes"),
        (b"P2 2 1 15\n1 16", "outside 0..15"),
    ],
)
def test_error_names_the_cause(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ImageReadError, match=f"suspect.img.*{message}"):
        read_image(path)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((8, 9, 3)), "channels-last.*moveaxis"),
        (np.zeros((32, 32, 13)), "channels-last"),
        (np.zeros((2, 3, 8, 8)), r"\(C, H, W\).*batch"),
        (np.zeros((0, 8)), r"\(0, 8\)"),
        (np.zeros((2, 2), complex), "real numbers"),
        (np.array([[None]]), "pickles"),
    ],
)
def test_npy_that_is_not_an_image(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ImageReadError, match=f"a.npy.*{message}"):
        read_image(tmp_path / "a.npy")


def test_mode_does_not_guess_which_bands_are_rgb(tmp_path):
    np.save(tmp_path / "a.npy", noise(5, 8, 8))
    with pytest.raises(ImageReadError, match="5 bands"):
        read_image(tmp_path / "a.npy", mode="RGB")


def test_missing_file(path):
    with pytest.raises(FileNotFoundError, match="suspect.img"):
        read_image(path)


@pytest.mark.parametrize("bad", [{"mode": "rgb"}, {"alpha": True}, {"max_bytes": None}])
def test_bad_parameter_is_named(path, bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        read_image(path, **bad)


def test_flipped_bit_in_a_png_is_caught_before_the_decoder(path):
    WRITERS["png"](path, noise(24, 32, 3))
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)
    with pytest.raises(ImageReadError, match="checksum"):
        read_image(path)

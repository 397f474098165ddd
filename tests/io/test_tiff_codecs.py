"""A tile or strip that decodes to far more than a TIFF's tags say is refused, in little memory."""

import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from imgnorm._io import ImageReadError, read_image
from tests.io.samples import assert_same, noise
from tests.io.scenes import by_gdal, write_scene

MAX_BYTES = 10**6
LERC = 34887
PNG = 34933
WEBP = 50001

# The encoder for each value of the Compression tag.
ENCODERS = {
    5: imagecodecs.lzw_encode,
    6: imagecodecs.jpeg8_encode,
    7: imagecodecs.jpeg8_encode,
    8: imagecodecs.zlib_encode,
    22610: imagecodecs.jpegxr_encode,
    32773: lambda pixels: imagecodecs.packbits_encode(pixels.tobytes()),
    32946: imagecodecs.zlib_encode,
    33003: imagecodecs.jpeg2k_encode,
    33004: imagecodecs.jpeg2k_encode,
    33005: imagecodecs.jpeg2k_encode,
    33007: imagecodecs.jpeg8_encode,
    34712: imagecodecs.jpeg2k_encode,
    LERC: imagecodecs.lerc_encode,
    34892: imagecodecs.jpeg8_encode,
    34925: imagecodecs.lzma_encode,
    34926: imagecodecs.zstd_encode,
    34927: imagecodecs.webp_encode,
    PNG: imagecodecs.png_encode,
    34934: imagecodecs.jpegxr_encode,
    50000: imagecodecs.zstd_encode,
    WEBP: imagecodecs.webp_encode,
    50002: lambda pixels: imagecodecs.jpegxl_encode(pixels, effort=1),
    50013: imagecodecs.zlib_encode,
    52546: lambda pixels: imagecodecs.jpegxl_encode(pixels, effort=1),
}
# Fax, Jetraw and EER streams hold no size. Their decoders are given the one in the tags.
SIZED_BY_THE_TAGS = {1, 2, 3, 4, 48124, 65000, 65001, 65002}
# These stop when the tile is full, and never look at the rest of the stream.
STOP_WHEN_FULL = {5, 34925}


def write_tile(path, stream, compression, shape=(16, 16, 3), dtype="u1"):
    """Write a TIFF of one 16×16 tile, whose bytes are ``stream``."""
    photometric = "rgb" if len(shape) == 3 else "minisblack"
    options = {"shape": shape, "dtype": dtype, "photometric": photometric, "metadata": None}
    tifffile.imwrite(path, iter([bytes(stream)]), tile=(16, 16), compression="zlib", **options)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(compression)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tile.tif"


def read_in_little_memory(path, max_peak=MAX_BYTES, **options):
    """Return the image, or the error that refuses it."""
    tracemalloc.start()
    try:
        try:
            outcome = read_image(path, max_bytes=MAX_BYTES, **options)
        except ImageReadError as error:
            outcome = error
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < max_peak
    return outcome


def assert_refused(path):
    outcome = read_in_little_memory(path)
    assert isinstance(outcome, ImageReadError)
    assert "tile.tif" in str(outcome)


def test_every_codec_of_tifffile_is_accounted_for():
    supported = {code for code in tifffile.COMPRESSION if code in tifffile.TIFF.DECOMPRESSORS}
    assert supported <= ENCODERS.keys() | SIZED_BY_THE_TAGS


@pytest.mark.parametrize("compression", ENCODERS)
def test_tile_is_held_to_the_size_in_the_tags(path, compression):
    encode = ENCODERS[compression]
    sound = np.full((16, 16, 3), 100, np.uint8)
    image = read_image(write_tile(path, encode(sound), compression))
    assert image.shape == (3, 16, 16)
    assert np.ptp(image, axis=(1, 2)).max() <= 2  # Some of the codecs are lossy.

    write_tile(path, encode(np.full((1024, 1024, 3), 100, np.uint8)), compression)
    if compression in STOP_WHEN_FULL:
        assert_same(read_in_little_memory(path), image)
    else:
        assert_refused(path)


@pytest.mark.parametrize("wrap", [bytes, zlib.compress, imagecodecs.zstd_encode])
@pytest.mark.parametrize("version", [2, 3, 4, 6])
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_lerc_of_any_version_and_wrapping(path, dtype, version, wrap):
    sound = noise(16, 16, dtype=dtype)
    stream = wrap(imagecodecs.lerc_encode(sound, version=version))
    assert_same(read_image(write_tile(path, stream, LERC, (16, 16), dtype)), sound[None])

    stream = wrap(imagecodecs.lerc_encode(np.ones((1100, 1100), dtype), version=version))
    assert_refused(write_tile(path, stream, LERC, (16, 16), dtype))


def test_lerc_of_only_twice_the_size(path):
    assert_refused(write_tile(path, imagecodecs.lerc_encode(noise(16, 32)), LERC, (16, 16)))


def test_lerc_of_many_small_bands(path):
    band = imagecodecs.lerc_encode(np.ones((16, 16)), version=4)
    assert_refused(write_tile(path, band * 1000, LERC, (16, 16), "f8"))


@pytest.mark.parametrize("wrap", [zlib.compress, imagecodecs.zstd_encode])
def test_lerc_whose_wrapping_unpacks_to_too_much(path, wrap):
    band = imagecodecs.lerc_encode(np.ones((16, 16)), version=4)
    assert_refused(write_tile(path, wrap(band + bytes(4 * MAX_BYTES)), LERC, (16, 16), "f8"))


@pytest.mark.parametrize("compress", ["lerc", "lerc_deflate", "lerc_zstd"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 20, 2), (3, 70, 90)])
def test_lerc_that_gdal_wrote_is_within_the_limits(path, compress, shape):
    bands = noise(*shape, dtype="f8")
    bands[:, 0, 0] = np.nan
    write_scene(path, bands, compress=compress)
    assert_same(read_image(path), by_gdal(path).data)


def test_compressed_text_in_a_png_tile_is_not_unpacked(path, caplog):
    pixels = noise(16, 16, 3)
    png = bytes(imagecodecs.png_encode(pixels))
    # libpng would refuse this much, and log that, if the chunk reached it.
    chunk = b"zTXt" + b"note\0\0" + zlib.compress(bytes(9 * 10**6))
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    end_of_header = 33
    write_tile(path, png[:end_of_header] + chunk + png[end_of_header:], PNG)
    assert_same(read_image(path), pixels.transpose(2, 0, 1))
    assert not caplog.records


def test_all_frames_of_an_animated_webp_tile_count(path, tmp_path):
    frames = [Image.fromarray(frame) for frame in noise(20, 16, 16, 3)]
    frames[0].save(tmp_path / "a.webp", save_all=True, append_images=frames[1:])
    write_tile(path, (tmp_path / "a.webp").read_bytes(), WEBP)
    with pytest.raises(ImageReadError, match="larger than the TIFF declares"):
        read_image(path)


@pytest.mark.parametrize("large_page", ["mask", "sidecar", "first of a stack"])
def test_huge_tile_of_another_page_counts_against_the_limit(path, large_page):
    pixels = noise(16, 16)
    huge_tiles = {"tile": (4096, 4096), "compression": "zlib", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        if large_page == "first of a stack":
            tiff.write(pixels, **huge_tiles)
        tiff.write(pixels, metadata=None)
        if large_page == "mask":
            tiff.write(pixels > 0, subfiletype=4, photometric="mask", **huge_tiles)
    if large_page == "sidecar":
        tifffile.imwrite(f"{path}.msk", pixels, **huge_tiles)

    # Reading a sidecar file takes a buffer of up to max_bytes.
    error = read_in_little_memory(path, max_peak=2 * MAX_BYTES, pages="depth")
    assert "max_bytes=16777216" in str(error)
    image = read_image(path, pages="depth", max_bytes=4096 * 4096)
    assert (image == pixels).all()

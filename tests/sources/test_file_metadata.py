"""What a file says of itself is used: its padding, its transparency and its depth."""

import struct
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose
from PIL import Image
from pydicom import uid

from imgnorm import (
    DataWarning,
    FixedNormalizer,
    GroupedNormalizer,
    ImageFiles,
    ImageNetNormalizer,
    PerImageNormalizer,
    ZNormalizer,
    pad_images,
    read_image,
)
from imgnorm._io import streaming
from tests.io.samples import chw, noise, write_png
from tests.io.scenes import write_scene
from tests.io.test_dicom import scan
from tests.oracle import assert_close, assert_exact_statistics, imagenet

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write_slice(path, stored, padding=(), syntax=uid.ExplicitVRLittleEndian):
    dataset = scan(stored, bits=16, RescaleSlope=2, RescaleIntercept=-1024)
    for name, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=False):
        dataset.add_new(name, "SS" if value < 0 else "US", value)
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.fixture
def stored():
    """A slice whose first rows are padding."""
    stored = noise(10, 12, dtype="i2") % 1000
    stored[0], stored[1] = -2000, -1990
    return stored


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("padding", "n_rows"),
    [((), 0), ((-2000,), 1), ((63536,), 1), ((-2000, -1500), 2), ((-1500, -2000), 2)],
)
def test_dicom_padding_is_left_out_of_fit_and_mapped(tmp_path, stored, padding, n_rows, syntax):
    path, units = write_slice(tmp_path / "a.dcm", stored, padding, syntax), 2.0 * stored - 1024
    tissue = units[n_rows:]
    for norm in (ZNormalizer(), PerImageNormalizer()):
        assert_close(norm.fit_transform(path)[0][0], (units - tissue.mean()) / tissue.std(), 1e-5)


def test_padding_joins_a_mask(tmp_path, stored):
    path, mask = write_slice(tmp_path / "a.dcm", stored, [-2000]), noise(10, 12) > 99
    expected = (2.0 * stored - 1024)[1:][mask[1:]].mean()
    for given in ([mask], write_png(tmp_path / "a.png", mask.astype("u1"))):
        assert_allclose(ZNormalizer(layout="NHWC").fit(path, mask=given).mean_, expected)
    assert_allclose(ZNormalizer().fit(iter([path]), mask=[mask]).mean_, expected)


@pytest.mark.parametrize("bands", [["low", "high"], ["high", "low"]])
def test_each_band_keeps_its_own_padding(tmp_path, stored, bands):
    write_slice(tmp_path / "a_low.dcm", stored, [-2000])
    write_slice(tmp_path / "a_high.dcm", stored)
    means = {"low": (2.0 * stored[1:] - 1024).mean(), "high": (2.0 * stored - 1024).mean()}
    norm = ZNormalizer().fit(ImageFiles(tmp_path, bands=bands))
    assert_allclose(norm.mean_, [means[band] for band in bands])


def test_slices_are_not_taken_for_volumes(tmp_path, stored):
    volume = np.stack([stored, stored + 500])
    paths = [write_slice(tmp_path / f"ct/{z}.dcm", plane) for z, plane in enumerate(volume)]
    norm = PerImageNormalizer(layout="NCDHW")
    for call in (norm.fit_transform, norm.statistics):
        with pytest.raises(ValueError, match="0.dcm.*GroupedNormalizer"):
            call(tmp_path)
    with pytest.raises(ValueError, match="0.dcm.*GroupedNormalizer"):
        norm.transform([{"image": path} for path in paths])
    result = GroupedNormalizer(ZNormalizer(), by="folder").fit_transform(tmp_path)
    assert_close(np.concatenate(result), (volume - volume.mean()) / volume.std(), 1e-5)
    assert len(PerImageNormalizer().fit_transform(paths)) == 2
    assert len(norm.fit_transform(paths[0])) == 1


@pytest.fixture
def orthophoto():
    """With a feathered edge."""
    rgba = noise(4, 96, 80)
    rgba[3], rgba[3, 40], rgba[:, :40] = 255, 99, 0
    return rgba


@pytest.mark.parametrize("in_pieces", [False, True])
def test_an_orthophotos_transparent_border_is_left_out(
    tmp_path, orthophoto, monkeypatch, in_pieces
):
    if in_pieces:
        monkeypatch.setattr(streaming, "LARGE_BYTES", 1000)
        monkeypatch.setattr(streaming, "PIECE_BYTES", 8000)
    path = write_scene(tmp_path / "a.tif", orthophoto, photometric="RGB", alpha="YES")
    norm, inside = ZNormalizer().fit(path), orthophoto[None, :3, 40:]
    assert_exact_statistics(norm, inside)
    mean, std = inside.mean((0, 2, 3))[:, None, None], inside.std((0, 2, 3))[:, None, None]
    assert_close(norm.transform(path)[0], (orthophoto[:3] - mean) / std)


def test_a_georeferenced_jpeg_2000s_border_is_left_out(tmp_path, orthophoto):
    options = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100, "alpha": "YES"}
    path = write_scene(tmp_path / "a.jp2", orthophoto, **options)
    assert_exact_statistics(ZNormalizer().fit(path), orthophoto[None, :3, 40:])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_pictures_own_transparency_changes_nothing(tmp_path, name):
    Image.fromarray(rgba := noise(20, 30, 4)).save(tmp_path / name)
    assert_exact_statistics(ZNormalizer().fit(tmp_path), chw(rgba)[None, :3])


@pytest.mark.parametrize("name", ["infrared.tif", "ink.png", "ink.webp", "red.png"])
def test_data_in_alpha_stops_until_it_is_kept_or_dropped(tmp_path, name):
    bands, path = noise(4, 20, 30) | 1, tmp_path / name
    if name == "infrared.tif":
        write_scene(path, bands)
    else:
        bands[:3], bands[0] = 0, 255 * (name == "red.png")
        Image.fromarray(bands.transpose(1, 2, 0)).save(path, lossless=True)
    for call in (ZNormalizer().fit, ImageNetNormalizer().transform):
        with pytest.raises(ValueError, match=f"{name} .*alpha='keep'.*bands=.*on_mismatch"):
            call(path)
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(path, alpha="keep")), bands[None])
    assert_exact_statistics(ZNormalizer().fit(ImageFiles(path, bands=[0, 1, 2])), bands[None, :3])
    for files in (path, iter([path])):
        assert_exact_statistics(ZNormalizer(on_mismatch="ignore").fit(files), bands[None, :3])


def test_an_animation_is_a_mismatch(tmp_path):
    first, second = map(Image.fromarray, frames := noise(2, 5, 7))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match="a.png is animated.*on_mismatch"):
        ZNormalizer().fit(tmp_path)
    with pytest.warns(DataWarning, match="a.png is animated"):
        assert_exact_statistics(ZNormalizer(on_mismatch="warn").fit(tmp_path), frames[None, :1])


def test_nodata_that_rescaling_moves_stops_only_where_it_occurs(tmp_path):
    values = noise(1, 20, 30, dtype="u2") % 5000 + 1
    files = ImageFiles(write_scene(tmp_path / "a.tif", values, scale=0.5, offset=-7), rescale=True)
    assert_allclose(ZNormalizer(nodata=9999).fit(files).mean_, values.mean() / 2 - 7)
    values[0, 0] = 9999
    write_scene(tmp_path / "a.tif", values, scale=0.5, offset=-7)
    with pytest.raises(ValueError, match=r"a.tif.*stored 9999, pass nodata=4992.5\."):
        ZNormalizer(nodata=9999).fit(files)
    assert_allclose(ZNormalizer(nodata=4992.5).fit(files).mean_, values[0, 1:].mean() / 2 - 7)


def _as_ppm(rgb, bits):
    return b"P6 %d %d %d " % (*rgb.shape[1::-1], 2**bits - 1) + rgb.astype(">u2").tobytes()


def _as_ome(rgb, bits, path):
    tifffile.imwrite(path, rgb, ome=True, photometric="rgb", metadata={"SignificantBits": bits})
    return path.read_bytes()


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("kind", ["jpeg2k", "jpegxl", "avif", "jpeg8", "ppm", "tiff", "ome"])
def test_auto_goes_by_the_declared_depth(tmp_path, kind, bits):
    rgb, path = noise(20, 30, 3, dtype="u2") >> (16 - bits), tmp_path / "a"
    if (kind == "jpegxl" or (kind, bits) == ("jpeg8", 10)) and imagecodecs.__version__ < "2025":
        pytest.skip("this imagecodecs does not write the depth")
    if kind == "tiff":
        write_scene(path, chw(rgb), nbits=bits, photometric="RGB")
    elif kind in ("ppm", "ome"):
        path.write_bytes(_as_ppm(rgb, bits) if kind == "ppm" else _as_ome(rgb, bits, path))
    else:
        lossless = {"jpeg2k": {"level": 0}, "avif": {"level": 100}}.get(kind, {"lossless": True})
        path.write_bytes(
            getattr(imagecodecs, f"{kind}_encode")(rgb, bitspersample=bits, **lossless)
        )
    expected = chw(rgb)[None] / (2**bits - 1)
    assert_allclose(ZNormalizer(max_value="auto").fit([path]).mean_, expected.mean((0, 2, 3)))
    assert_close(np.stack(ImageNetNormalizer().transform([path])), imagenet(255 * expected), 1e-5)
    assert_exact_statistics(ZNormalizer().fit([path]), chw(rgb)[None])


@pytest.mark.parametrize(("shape", "bits"), [((16, 16), 14), ((600, 9), 16), ((2, 9, 9, 3), 12)])
@pytest.mark.skipif(imagecodecs.__version__ < "2025", reason="it does not write the depth")
def test_the_depth_of_jpeg_xl_is_found_behind_any_header(shape, bits):
    frames = noise(*shape, dtype="u2") >> (16 - bits)
    data = imagecodecs.jpegxl_encode(frames, lossless=True, bitspersample=bits)
    norm = ZNormalizer(max_value="auto", on_mismatch="ignore").fit([data])
    first = frames[0] if len(shape) == 4 else frames
    assert_allclose(norm.mean_, first.mean((0, 1)) / (2**bits - 1))


def test_the_depth_of_heic(reference_data):
    path = reference_data / "modern/RGBA_10__29x100.heif"
    expected = read_image(path).mean((1, 2)) / 1023
    assert_allclose(ZNormalizer(max_value="auto").fit(path).mean_, expected)


def test_a_pngs_compressed_notes_are_not_unpacked(monkeypatch):
    data, note = imagecodecs.png_encode(grey := noise(5, 7)), b"zTXtkey\0\0" + zlib.compress(b"a")
    chunk = struct.pack(">I", len(note) - 4) + note + struct.pack(">I", zlib.crc32(note))
    given, decode = [], imagecodecs.png_decode
    monkeypatch.setattr(imagecodecs, "png_decode", lambda png: given.append(png) or decode(png))
    assert_allclose(read_image(data[:33] + chunk + data[33:])[0], grey)
    assert given == [data]


@pytest.mark.parametrize("codec", ["jpeg", "jpeg2000", "png", "webp", "jpegxl"])
def test_a_tile_may_not_be_larger_than_its_tiff_declares(tmp_path, codec):
    encode, path = getattr(imagecodecs, f"{codec.replace('000', 'k')}_encode"), tmp_path / "a.tif"
    form = {"shape": (16, 16, 3), "dtype": "u1", "tile": (16, 16), "compression": codec}
    tifffile.imwrite(path, np.zeros((16, 16, 3), "u1"), **form)
    assert read_image(path).shape == (3, 16, 16)
    tifffile.imwrite(path, iter([encode(np.zeros((512, 512, 3), "u1"))]), **form)
    with pytest.raises(ValueError, match="a.tif.*larger than the TIFF declares"):
        read_image(path)


@pytest.mark.parametrize("holder", [lambda path: [{"image": path}], lambda path: [None, path]])
def test_paths_among_other_things_are_read_as_files_are(tmp_path, stored, holder):
    path, units = write_slice(tmp_path / "a.dcm", stored, [-2000]), 2.0 * stored - 1024
    expected = (units - units[1:].mean()) / units[1:].std()
    norm = PerImageNormalizer()
    norm.fit_transform(holder(write_slice(tmp_path / "unpadded.dcm", stored)))
    assert_close(norm.transform(holder(path))[-1][0], expected, 1e-5)
    assert_close(pad_images(holder(path), normalizer=norm).images[-1, 0], expected, 1e-5)

    first, second = map(Image.fromarray, frames := noise(2, 5, 7, 3))
    first.save(path := tmp_path / "a.png", save_all=True, append_images=[second])
    for call in (ImageNetNormalizer().transform, partial(pad_images, normalizer=norm)):
        with pytest.raises(ValueError, match="a.png is animated.*on_mismatch"):
            call(holder(path))
    result = ImageNetNormalizer(on_mismatch="ignore").transform(holder(path))
    assert_close(result[-1], imagenet(chw(frames[0])[None])[0])


def test_given_constants_are_not_applied_to_files_of_different_scales(tmp_path):
    values = noise(1, 20, 30, dtype="u2") % 5000
    paths = [write_scene(tmp_path / f"{b}.tif", values, scale=0.5, offset=b) for b in (0, -70)]
    norm = FixedNormalizer(1000, 500)
    for call in (norm.transform, partial(pad_images, normalizer=norm)):
        with pytest.raises(ValueError, match="different scales.*rescale=True"):
            call(paths)
    _, second = norm.transform(ImageFiles(paths, rescale=True))
    assert_close(second, (0.5 * values - 70 - 1000) / 500)


def test_transform_holds_files_to_the_fitted_scales(tmp_path):
    values = noise(1, 20, 30, dtype="u2") % 5000
    old, new = [write_scene(tmp_path / f"{b}.tif", values, scale=0.5, offset=b) for b in (0, -70)]
    rescaled = partial(ImageFiles, rescale=True)
    for fitted, given in (
        (old, new),
        (old, [{"image": new}]),
        (rescaled(old), old),
        (old, rescaled(old)),
    ):
        with pytest.raises(
            ValueError, match=r"0.tif declares the units.*rescale=True.*on_mismatch"
        ):
            ZNormalizer().fit(fitted).transform(given)
    expected = (values - values.mean()) / values.std()
    assert_close(ZNormalizer().fit(old).transform(old)[0], expected)
    result = ZNormalizer().fit(rescaled(old)).transform(rescaled(new))
    assert_close(result[0], expected - 140 / values.std())

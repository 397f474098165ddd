"""Fitting and transforming folders of files. Decoding has its own tests, under io/."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from imgnorm import ImageFiles, ImageNetNormalizer, MinMaxNormalizer, ZNormalizer
from imgnorm._io import streaming
from tests.oracle import assert_close, assert_exact_statistics, imagenet


@pytest.fixture
def X(rng):
    X = rng.integers(0, 256, (6, 3, 8, 9), "uint8")
    X[0] = X[0, :1]
    return X


@pytest.fixture
def folder(tmp_path, X):
    """Five colour files after a grey one."""
    Image.fromarray(X[0, 0]).save(tmp_path / "0.png")
    for number, image in enumerate(X[1:], 1):
        Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize(
    "source",
    [
        str,
        lambda f: f / "*.png",
        lambda f: sorted(f.iterdir()),
        ImageFiles,
        lambda f: iter(sorted(f.iterdir())),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_folder_a_glob_and_paths(folder, X, source, layout):
    norm = ZNormalizer(layout=layout).fit(source(folder))
    assert_exact_statistics(norm, X)
    assert norm.n_samples_seen_ == 6


def test_transform_gives_a_list_in_the_models_order(folder, X):
    assert_close(np.stack(ImageNetNormalizer(input_order="BGR").transform(folder)), imagenet(X))


def test_threads_change_no_bit(folder, X):
    one, four = (ZNormalizer(n_threads=n).fit(folder) for n in (1, 4))
    assert_exact_statistics(four, X)
    assert_array_equal([one.mean_, one.var_], [four.mean_, four.var_])


def test_a_bad_file_is_named_or_skipped_with_its_weight(folder, X):
    (folder / "2.png").write_bytes((folder / "2.png").read_bytes()[:120])
    with pytest.raises(ValueError, match="2.png"):
        ZNormalizer().fit(folder)
    files, weights = ImageFiles(folder, on_error="skip"), [1, 2, 9, 1, 0, 1]
    with pytest.warns(UserWarning, match="Skipped"):
        norm = ZNormalizer().fit(files, sample_weight=weights)
    assert_exact_statistics(norm, X[[0, 1, 1, 3, 5]])
    assert (norm.n_samples_seen_, files.skipped) == (5, [str(folder / "2.png")])


def test_mixed_depths_name_the_files_and_the_cure(folder, X):
    tifffile.imwrite(folder / "deep.tif", X[1].astype("uint16") * 257, photometric="rgb")
    with pytest.raises(ValueError, match=r"0\.png is 8-bit and .*deep\.tif is 16-bit.*'auto'"):
        ZNormalizer().fit(folder)
    assert_exact_statistics(ZNormalizer(max_value="auto").fit(folder), X[[*range(6), 1]] / 255)


def test_mixed_band_counts_name_the_files(folder):
    bands = {"photometric": "minisblack", "planarconfig": "separate"}
    tifffile.imwrite(folder / "bands.tif", np.zeros((5, 8, 8), "uint8"), **bands)
    with pytest.raises(ValueError, match=r"bands\.tif has 5, but .*1\.png has 3"):
        ZNormalizer().fit(folder)


@pytest.fixture
def scene(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(streaming, "LARGE_BYTES", 1000)
    monkeypatch.setattr(streaming, "PIECE_BYTES", 4000)
    X = rng.integers(0, 50, (1, 3, 96, 80), "uint16") * np.arange(96, dtype="uint16")[:, None]
    nodata = [(42113, "s", 0, "0", True)]
    options = {"photometric": "rgb", "tile": (16, 16), "compression": "zlib", "extratags": nodata}
    tifffile.imwrite(tmp_path / "scene.tif", X[0].transpose(1, 2, 0), **options)
    return np.where(X == 0, np.nan, X)


def test_a_large_tiff_is_fitted_piece_by_piece(tmp_path, scene):
    files = ImageFiles(tmp_path, max_bytes=10_000)  # far less than the whole
    assert_exact_statistics(ZNormalizer(std_method="mean_of_stds").fit(files), scene)
    norm = MinMaxNormalizer(percentiles=(2, 98)).fit(files)
    assert_array_equal(norm.low_, np.nanpercentile(scene, 2, axis=(0, 2, 3)))
    assert norm.n_samples_seen_ == 1


def test_a_tiff_that_fails_halfway_adds_no_part_of_itself(tmp_path, scene):
    content = bytearray((tmp_path / "scene.tif").read_bytes())
    content[-3000:-2000] = bytes(1000)
    (tmp_path / "damaged.tif").write_bytes(content)
    with pytest.warns(UserWarning, match="damaged.tif"):
        norm = ZNormalizer().fit(ImageFiles(tmp_path, on_error="skip"))
    assert_array_equal(norm.n_pixels_seen_, np.isfinite(scene).sum((0, 2, 3)))
    assert norm.n_samples_seen_ == 1


def test_real_files(reference_data):
    images = reference_data / "images"
    assert_allclose(ZNormalizer().fit(images / "pngsuite/basn0g16.png").mean_, 36969.8, atol=0.05)
    assert ZNormalizer().fit(images / "pillow/pil_sample_*.jpg").n_features_in_ == 3
    norm = ZNormalizer().fit(images / "rasterio/float_raster_with_nodata.tif")
    assert_allclose(
        [norm.n_pixels_seen_, norm.mean_, norm.std_], [[98], [0.007653], [0.043066]], atol=1e-6
    )
    norm = ZNormalizer().fit(images / "rasterio/rgb-byte-tenth.tif")
    assert_array_equal(norm.n_pixels_seen_, [3784, 3785, 3786])

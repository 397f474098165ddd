"""Volumes and scenes through ``fit`` and ``transform``."""

import pickle
import shutil

import numpy as np
import pytest
import rasterio

from imgnorm import ImageFiles, ZNormalizer, read_image
from tests.io.samples import assert_same, noise
from tests.io.scenes import by_gdal, write_scene
from tests.io.test_nifti import save
from tests.io.test_stacks import write_pages

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_volume_needs_three_pixel_axes(tmp_path):
    xyz = noise(6, 5, 4, 2, dtype="i2")
    save(tmp_path / "a.nii", xyz)
    with pytest.raises(ValueError, match="a.nii is a volume.*layout='NCDHW'"):
        ZNormalizer().fit(tmp_path)
    expected = (xyz - xyz.mean((0, 1, 2))) / xyz.std((0, 1, 2))
    for layout, axes in [("NCDHW", (3, 2, 1, 0)), ("NDHWC", (2, 1, 0, 3)), ("NXYZC", (0, 1, 2, 3))]:
        (result,) = ZNormalizer(layout=layout).fit_transform(tmp_path)
        np.testing.assert_allclose(result, expected.transpose(axes), atol=1e-6)


def test_stored_types_of_scans_may_differ(tmp_path):
    volumes = [noise(9, 9, 9), noise(9, 9, 9, dtype="i2"), 900 * noise(9, 9, 9, dtype="f4")] * 3
    for number, volume in enumerate(volumes):
        save(tmp_path / f"case{number}.nii.gz", volume)
    norm = ZNormalizer(layout="NCDHW").fit(tmp_path)
    voxels = np.array(volumes, float)
    np.testing.assert_allclose([norm.mean_[0], norm.std_[0]], [voxels.mean(), voxels.std()])


def test_modalities_stack_and_pair_with_their_labels(tmp_path):
    ct, pet, labels = (
        noise(2, 9, 8, 7, dtype="i2"),
        noise(2, 9, 8, 7, dtype="f4"),
        noise(2, 9, 8, 7),
    )
    labels %= 3
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for case in range(2):
        save(tmp_path / f"images/c_{case}_0000.nii.gz", ct[case])
        save(tmp_path / f"images/c_{case}_0001.nii.gz", pet[case])
        save(tmp_path / f"labels/c_{case}.nii.gz", labels[case])
    files = ImageFiles(tmp_path / "images", bands=["_0000", "_0001"])
    norm = ZNormalizer(layout="NCDHW").fit(files, mask=tmp_path / "labels")
    np.testing.assert_allclose(norm.mean_, [x[labels > 0].mean(dtype=float) for x in (ct, pet)])


def test_masks_of_plain_pages_take_the_images_pages(tmp_path):
    stack = noise(5, 20, 30)
    write_pages(tmp_path / "1.tif", stack)
    write_pages(tmp_path / "1_mask.tif", (stack > 99).astype("u1"))
    files = ImageFiles(tmp_path / "1.tif", pages="depth")
    norm = ZNormalizer(layout="NCDHW").fit(files, mask=tmp_path / "1_mask.tif")
    np.testing.assert_allclose(norm.mean_, stack[stack > 99].mean())


def test_scenes_with_different_offsets_stop_until_they_are_rescaled(tmp_path):
    stored = noise(2, 20, 30, dtype="u2") % 5000 + 1
    write_scene(tmp_path / "old.tif", stored, scale=1e-4, nodata=0)
    ZNormalizer().fit([tmp_path / "old.tif"] * 2)
    write_scene(tmp_path / "new.tif", stored + 1000, scale=1e-4, offset=-0.1, nodata=0)
    with pytest.raises(ValueError, match="(?=.*new.tif)(?=.*old.tif).*rescale=True"):
        ZNormalizer().fit(tmp_path)
    with pytest.raises(ValueError, match="rescale=True"):
        ZNormalizer().fit(tmp_path / "old.tif").partial_fit(tmp_path / "new.tif")
    plain = write_scene(tmp_path / ".plain.tif", stored)
    with pytest.raises(ValueError, match="rescale=True"):
        ZNormalizer().fit(plain).merge(ZNormalizer().fit(tmp_path / "old.tif"))

    files = pickle.loads(pickle.dumps(ImageFiles(tmp_path, rescale=True)))
    for image in files:
        assert image.dtype == np.float32
        np.testing.assert_allclose(image, stored * 1e-4, rtol=1e-6)
    np.testing.assert_allclose(ZNormalizer().fit(files).mean_, stored.mean((1, 2)) * 1e-4, 1e-6)


def test_rescale_follows_each_band_and_keeps_nodata(tmp_path):
    stored, path = noise(3, 20, 30) % 9, tmp_path / "a.tif"
    write_scene(path, stored, nodata=0)
    assert_same(read_image(path, rescale=True), by_gdal(path).astype("f4"))
    with rasterio.open(path, "r+") as scene:
        scene.scales, scene.offsets = (1, 2, 4), (0, 0, -8)
    expected = by_gdal(path) * [[[1]], [[2]], [[4]]] - [[[0]], [[0]], [[8]]]
    assert_same(read_image(path, rescale=True, bands=[2, 1]), expected[[2, 1]].astype("f4"))


def test_mask_beside_a_scene_in_an_archive(tmp_path):
    bands = noise(2, 20, 30)
    (tmp_path / "in").mkdir()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        path = write_scene(tmp_path / "in/a.tif", bands, valid=bands[0] > 99)
    (image,) = ImageFiles(shutil.make_archive(str(tmp_path / "all"), "zip", path.parent))
    assert_same(image, by_gdal(path))

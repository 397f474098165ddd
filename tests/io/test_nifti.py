"""NIfTI, against nibabel."""

import gzip
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

from imgnorm._io import ImageReadError, read_image
from tests.io.samples import assert_same, noise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHIPPED = Path(nibabel.__file__).parent / "tests/data"


def save(path, xyz, kind=nibabel.Nifti1Image):
    kind(xyz, np.eye(4), dtype=xyz.dtype).to_filename(path)
    return path


def test_no_flipped_bit_changes_a_gzipped_volume(tmp_path):
    xyz = noise(9, 9, 9, dtype="i2") % 8
    data, n_refused = save(tmp_path / "a.nii.gz", xyz).read_bytes(), 0
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        try:
            assert_same(read_image(bytes(flipped)), xyz.T[None])
        except ImageReadError:
            n_refused += 1
    assert n_refused > 0.9 * len(data)


@pytest.mark.parametrize(
    ("name", "shape", "mean", "std"),
    [
        ("anatomical.nii", (1, 25, 41, 33), 8401.0667, 2526.6561),
        ("functional.nii", (20, 3, 21, 17), 3637.4085, 530.4124),
    ],
)
def test_recorded_figures(name, shape, mean, std):
    volume = read_image(SHIPPED / name)
    assert volume.shape == shape and volume.dtype.isnative
    assert (volume.mean(dtype=float), volume.std(dtype=float)) == pytest.approx((mean, std))


def test_every_file_of_nibabel_agrees_with_it():
    paths = [path for path in SHIPPED.glob("*.nii*") if "dconn" not in path.name]
    assert len(paths) >= 6
    for path in paths:
        volume, expected = read_image(path), nibabel.load(path).get_fdata().T
        np.testing.assert_allclose(volume, expected.reshape(-1, *expected.shape[-3:]), rtol=1e-7)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(
    ("stored", "shape"),
    [
        ((5, 4), (1, 4, 5)),
        ((5, 4, 1), (1, 1, 4, 5)),
        ((5, 4, 3, 2), (2, 3, 4, 5)),
        ((5, 4, 3, 1, 2), (2, 3, 4, 5)),
    ],
)
def test_axes_are_reversed(tmp_path, kind, name, stored, shape):
    xyz = noise(*stored, dtype="i2")
    assert_same(read_image(save(tmp_path / name, xyz, kind)), xyz.T.reshape(shape))


def test_rgb_voxels_are_channels(tmp_path):
    rgb = noise(5, 4, 2, 3)
    path = save(tmp_path / "a.nii", rgb.view([(name, "u1") for name in "RGB"])[..., 0])
    assert_same(read_image(path), rgb.T)


@pytest.mark.parametrize(
    ("xyz", "cause"),
    [(np.zeros((2, 2, 2), "c8"), "complex"), (np.zeros((2, 2, 2, 2, 2)), "more than one axis")],
)
def test_what_is_no_image_is_refused_with_its_cause(tmp_path, xyz, cause):
    with pytest.raises(ImageReadError, match=f"a.nii.*{cause}"):
        read_image(save(tmp_path / "a.nii", xyz))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("n_lost", [1, 9, 2000])
def test_truncated_file_is_refused_by_name(tmp_path, name, n_lost):
    path = save(tmp_path / name, noise(20, 20, 20))
    path.write_bytes(path.read_bytes()[:-n_lost])
    with pytest.raises(ImageReadError, match="a.nii.*truncated"):
        read_image(path)


def test_flipped_bit_is_caught_by_the_checksum(tmp_path):
    path = save(tmp_path / "a.nii.gz", noise(20, 20, 20))
    data = bytearray(path.read_bytes())
    data[4000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ImageReadError, match="damaged"):
        read_image(path)


def test_gzip_of_several_members_is_read_whole(tmp_path):
    plain = save(tmp_path / "a.nii", noise(20, 20, 20)).read_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(plain[:999]) + gzip.compress(plain[999:]))
    assert_same(read_image(tmp_path / "a.nii.gz"), noise(20, 20, 20).T[None])


def test_huge_volume_is_refused_from_its_header_alone(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    with pytest.raises(ImageReadError, match="a.nii.gz.*max_bytes"):
        read_image(tmp_path / "a.nii.gz")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ImageReadError, match=r"anatomical.nii.*\[medical\]"):
        read_image(SHIPPED / "anatomical.nii")

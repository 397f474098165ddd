"""The calls that docs/coming-from.md gives for TorchIO equal its own transforms."""

import nibabel
import numpy as np
import pytest
import torch
import torchio

from imgnorm import HistogramMatcher, PerImageNormalizer


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("has_mask", [False, True])
def test_landmarks_and_results_equal_torchios(rng, tmp_path, has_mask, dtype):
    # Each scan has its own gain and gamma. The black background makes some landmarks tie.
    gains = rng.uniform(0.3, 1, (4, 1, 1, 1, 1)) * (255 if dtype == "uint8" else 4000)
    gammas = rng.uniform(0.5, 2, (4, 1, 1, 1, 1))
    scans = (gains * rng.random((4, 1, 12, 14, 10)) ** gammas).astype(dtype)
    scans[:, :, :3] = 0
    paths = [tmp_path / f"{number}.nii" for number in range(len(scans))]
    for scan, path in zip(scans, paths, strict=True):
        nibabel.save(nibabel.Nifti1Image(scan[0], np.eye(4)), path)

    def is_tissue(scan):
        return scan > 0

    masking = is_tissue if has_mask else None
    landmarks = torchio.HistogramStandardization.train(paths, masking_function=masking)
    standardise = torchio.HistogramStandardization({"t1": landmarks}, masking_method=masking)
    expected = []
    for scan in scans:
        subject = torchio.Subject(t1=torchio.ScalarImage(tensor=torch.from_numpy(scan)))
        expected.append(standardise(subject)["t1"].numpy())

    mask = is_tissue(scans) if has_mask else None
    norm = HistogramMatcher("nyul", layout="NCDHW").fit(scans, mask=mask)
    np.testing.assert_allclose(norm.landmarks_[0], landmarks, rtol=0, atol=1e-4)
    np.testing.assert_allclose(norm.transform(scans, mask=mask), expected, rtol=0, atol=1e-4)


def test_z_normalization_differs_only_in_its_degrees_of_freedom(rng):
    scan = torch.from_numpy(rng.uniform(0, 900, (2, 12, 14, 10)).astype(np.float32))
    n_voxels = scan.numel()
    expected = torchio.ZNormalization()(scan) * np.sqrt(n_voxels / (n_voxels - 1))

    norm = PerImageNormalizer(per_channel=False, layout="NCDHW")
    np.testing.assert_allclose(norm.transform(scan), expected, rtol=0, atol=1e-5)


def test_rescale_intensity_in_a_subject(rng):
    scan = torch.from_numpy(rng.uniform(0, 900, (2, 12, 14, 10)).astype(np.float32))
    subject = torchio.Subject(t1=torchio.ScalarImage(tensor=scan))
    expected = torchio.RescaleIntensity(percentiles=(2, 98))(subject)

    norm = PerImageNormalizer(
        "minmax", percentiles=(2, 98), per_channel=False, clip=True, layout="NCDHW"
    )
    result = torchio.Lambda(norm.transform, types_to_apply=[torchio.INTENSITY])(subject)
    np.testing.assert_allclose(result["t1"].data, expected["t1"].data, rtol=0, atol=1e-5)

"""The medical and microscopy files of ``large_data``."""

import os
from pathlib import Path

import nibabel
import numpy as np
import tifffile

from benchmarks.timing import at_most, on_threads, print_table, race
from imgnorm import ZNormalizer

rng = np.random.default_rng(0)

_SHAPE = (256, 256, 96)


def write_cases(root: Path, n_cases: int) -> Path:
    """An nnU-Net tree of one int16 CT, linked many times. A tenth of its voxels are labelled."""
    x, y, z = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in _SHAPE)]
    body = np.broadcast_to(x**2 + y**2 < 0.7, _SHAPE)
    ct = np.where(body, rng.normal(40, 60, _SHAPE), -1000).astype("int16")
    organ = (x**2 + y**2 + z**2 < 0.33).astype("uint8")
    for folder, ending, volume in [("imagesTr", "_0000", ct), ("labelsTr", "", organ)]:
        (root / folder).mkdir(parents=True)
        first, *others = (root / folder / f"case_{n:03}{ending}.nii.gz" for n in range(n_cases))
        nibabel.Nifti1Image(volume, np.eye(4)).to_filename(first)
        for other in others:
            os.link(first, other)
    return root


def write_stack(path: Path, gigabytes: float) -> Path:
    page = rng.integers(0, 4096, (1024, 1024), "uint16")
    shape = (round(gigabytes * 1e9 / page.nbytes), *page.shape)
    options = {"shape": shape, "dtype": "uint16", "ome": True, "metadata": {"axes": "ZYX"}}
    tifffile.imwrite(path, (page for _ in range(shape[0])), bigtiff=True, **options)
    return path


def nifti_speed(root: Path) -> None:
    cases = list(zip(*(sorted(each.iterdir()) for each in sorted(root.iterdir())), strict=True))

    def load(path: Path) -> np.ndarray:
        return np.asanyarray(nibabel.load(path).dataobj)

    def fit() -> ZNormalizer:
        norm = ZNormalizer(layout="NCDHW", clip_percentiles=(0.5, 99.5))
        return norm.fit(root / "imagesTr", mask=root / "labelsTr")

    def load_all() -> list[int]:
        return on_threads(lambda s: sum(load(p).size for c in cases[s] for p in c), len(cases))

    ct, organ = map(load, cases[0])
    np.testing.assert_allclose(fit().mean_, ct[organ > 0].mean())
    ours, theirs = race({1: fit, 2: load_all}, rounds=3).values()
    print_table(
        f"{len(cases)} gzipped CTs of {'×'.join(map(str, _SHAPE))}, with their labels",
        ["`fit` with a mask and percentiles, ms", "Loading alone, with nibabel, ms", "Time"],
        [[ours, theirs, at_most(ours.median / theirs.median, 1.3)]],
    )

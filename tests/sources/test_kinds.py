"""Every kind of X against every operation: it gives NumPy's result, or is refused."""

import io
import shutil
from pathlib import Path

import dask.array
import dask.bag
import numpy as np
import pandas as pd
import pytest
import torch
import xarray
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from imgnorm import (
    FixedNormalizer,
    Flatten,
    GroupedNormalizer,
    HistogramMatcher,
    ImageFiles,
    ImagePadder,
    JitterNormalizer,
    Padded,
    PerImageNormalizer,
    WhiteningNormalizer,
    ZNormalizer,
    pad_images,
)
from tests.map_oracle import coloured, matched, mean_and_covariance, whitened
from tests.oracle import assert_close, standardised

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), dtype=np.uint8)
NORMALISED = (PIXELS - 100.0) / 50


def pictures():
    return [Image.fromarray(image.transpose(1, 2, 0)) for image in PIXELS]


def folder():
    Path("pictures").mkdir()
    for n, picture in enumerate(pictures()):
        picture.save(f"pictures/{n}.png")
    return "pictures"


def paths():
    return sorted(Path(folder()).iterdir())


def encoded():
    return [path.read_bytes() for path in paths()]


def dataset():
    return TensorDataset(torch.from_numpy(PIXELS), torch.arange(4))


KINDS = {
    "array": lambda put: PIXELS,
    "tensor": lambda put: torch.from_numpy(PIXELS),
    "masked array": lambda put: np.ma.MaskedArray(PIXELS),
    "nested lists": lambda put: PIXELS.tolist(),
    "memory map": lambda put: put("map", PIXELS),
    "h5py": lambda put: put("h5py", PIXELS),
    "zarr": lambda put: put("zarr", PIXELS),
    "dask array": lambda put: dask.array.from_array(PIXELS, (2, 3, 5, 6)),
    "dask bag": lambda put: dask.bag.from_sequence(PIXELS, npartitions=2),
    "xarray": lambda put: xarray.DataArray(PIXELS),
    "padded": lambda put: Padded(PIXELS, np.array([[5, 6]] * 4)),
    "folder": lambda put: folder(),
    "glob": lambda put: folder() + "/*.png",
    "ImageFiles": lambda put: ImageFiles(folder()),
    "paths": lambda put: paths(),
    "zip": lambda put: shutil.make_archive("all", "zip", folder()),
    "tar": lambda put: shutil.make_archive("all", "tar", folder()),
    "URL": lambda put: Path(folder()).resolve().as_uri(),
    "sample": lambda put: ImageFiles(folder()).sample(9),
    "bytes": lambda put: encoded(),
    "file objects": lambda put: list(map(io.BytesIO, encoded())),
    "bytes with paths": lambda put: [{"bytes": data, "path": None} for data in encoded()],
    "column of paths": lambda put: pd.Series(paths()),
    "frame of paths": lambda put: pd.DataFrame({"path": list(map(str, paths()))}),
    "array of paths": lambda put: np.array(list(map(str, paths()))),
    "list of a folder": lambda put: [folder()],
    "list of ImageFiles": lambda put: [ImageFiles(folder())],
    "list of arrays": lambda put: list(PIXELS),
    "list of tensors": lambda put: list(torch.from_numpy(PIXELS)),
    "list of PIL images": lambda put: pictures(),
    "list of stores": lambda put: [put("h5py", image) for image in PIXELS],
    "list of dask arrays": lambda put: list(dask.array.from_array(PIXELS)),
    "list of batches": lambda put: np.split(PIXELS, 2),
    "list of pairs": lambda put: [(image, 7) for image in PIXELS],
    "list of dicts": lambda put: [{"image": image, "label": 7} for image in PIXELS],
    "generator": lambda put: iter(PIXELS),
    "dataset": lambda put: dataset(),
    "loader": lambda put: DataLoader(dataset(), batch_size=3),
    "mapping": lambda put: {"image": PIXELS},
}
STREAMS = {"dask bag", "generator", "dataset", "loader"}


def stacked(result):
    if isinstance(result, Padded):
        result = result.images
    if isinstance(result, list):
        return np.concatenate([stacked(entry) for entry in result])
    return np.asarray(result).reshape(-1, *PIXELS.shape[1:])


def fit(X):
    norm = ZNormalizer().fit(X)
    assert norm.n_samples_seen_ == 4
    return np.stack([norm.mean_, norm.std_]), np.stack(
        [PIXELS.mean((0, 2, 3)), PIXELS.std((0, 2, 3))]
    )


def fit_without_learning(X):
    return stacked(FixedNormalizer(100, 50).fit(X).transform(PIXELS)), NORMALISED


def transform(X):
    return stacked(FixedNormalizer(100, 50).transform(X)), NORMALISED


def inverse(X):
    return stacked(FixedNormalizer(100, 50).inverse_transform(X)), PIXELS * 50.0 + 100


def augment(X):
    jitter = JitterNormalizer(FixedNormalizer(100, 50), max_contrast=0.5, random_state=0)
    Y, drawn = jitter.augment(X, return_params=True)
    return stacked(Y), NORMALISED * drawn["contrast"].reshape(4, 1, 1, 1)


def own_statistics(X):
    return np.array(PerImageNormalizer().statistics(X)), [PIXELS.mean((2, 3)), PIXELS.std((2, 3))]


def transform_inside_a_mask(X):
    mask = np.tri(5, 6, dtype=bool)
    inside = PIXELS[..., mask][..., None]
    expected = (PIXELS - inside.mean(2, keepdims=True)) / inside.std(2, keepdims=True)
    return stacked(PerImageNormalizer().transform(X, mask=mask)), expected


def fit_groups(X):
    norm = GroupedNormalizer(ZNormalizer()).fit(X, groups=[0, 1, 1, 0])
    return norm.normalizers_[1].std_, PIXELS[1:3].std((0, 2, 3))


def transform_groups(X):
    norm, expected = (
        GroupedNormalizer(ZNormalizer()).fit(PIXELS, groups=[0, 1, 1, 0]),
        np.empty(PIXELS.shape),
    )
    expected[1:3], expected[::3] = standardised(PIXELS[1:3]), standardised(PIXELS[::3])
    return stacked(norm.transform(X, groups=[0, 1, 1, 0])), expected


def harmonize(X):
    norm = GroupedNormalizer(WhiteningNormalizer()).fit(PIXELS, groups=[0, 1, 1, 0])
    Y = stacked(norm.harmonize(X, to=0, groups=[0, 1, 1, 0]))
    assert Y.dtype.kind in "iu"
    expected = PIXELS.astype(np.float64)
    expected[1:3] = coloured(whitened(PIXELS[1:3], PIXELS[1:3]), PIXELS[::3])
    return Y.clip(0, 255), expected.clip(0, 255).round()  # nested lists are wider than bytes


def match_histograms(X):
    norm = HistogramMatcher().fit(PIXELS[0])
    return stacked(norm.transform(X)), matched(PIXELS, PIXELS[:1] / 1)


def fit_a_stretched_covariance(X):
    norm = WhiteningNormalizer(stretch="sqrt").fit(X)
    return norm.covariance_, mean_and_covariance(np.sqrt(PIXELS / 1))[1]


def pad(X):
    return stacked(pad_images(X)), PIXELS


def normalise_and_pad(X):
    return stacked(pad_images(X, normalizer=FixedNormalizer(100, 50))), NORMALISED


def padder(X):
    return stacked(ImagePadder(size=(5, 6)).transform(X)), PIXELS


def flatten(X):
    # PIL images are flattened as NumPy sees them, with their channels last.
    is_pil = isinstance(X, list) and isinstance(X[0], Image.Image)
    expected = PIXELS.transpose(0, 2, 3, 1) if is_pil else PIXELS
    return np.asarray(Flatten().transform(X)).reshape(expected.shape), expected


NOT_PADDED = {"mapping", "list of batches", "loader"}
REFUSED = {
    fit: {"mapping"},
    fit_without_learning: {"mapping"},
    transform: {"mapping", *STREAMS},
    inverse: {"mapping", *STREAMS},
    augment: {"mapping", *STREAMS},
    own_statistics: {"mapping", "dask bag"},
    transform_inside_a_mask: {"mapping", *STREAMS},
    pad: {"padded", "masked array", *NOT_PADDED},
    normalise_and_pad: {"padded", *NOT_PADDED},
    padder: {"masked array", *NOT_PADDED},
    flatten: {"mapping", *STREAMS},
    fit_groups: {"mapping", "dask bag"},
    transform_groups: {"mapping", *STREAMS},
    harmonize: {"mapping", *STREAMS},
    match_histograms: {"mapping", *STREAMS},
    fit_a_stretched_covariance: {"mapping"},
}
STREAM_REASON = (TypeError, "can be fitted but not transformed")
REASONS = {
    "mapping": (TypeError, "is a mapping.*Name its images with key"),
    "padded": (TypeError, "got a Padded. unpad_images"),
    "masked array": (ValueError, "is masked, and a batch is not"),
    "list of batches": (ValueError, "Expected 3 axes for layout='CHW', but got 4"),
}


@pytest.mark.parametrize("operation", REFUSED, ids=lambda operation: operation.__name__)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_works_or_is_refused(kind, operation, put, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = KINDS[kind](put)
    with dask.config.set(scheduler="synchronous"):
        if kind in REFUSED[operation]:
            error, reason = REASONS.get(kind, STREAM_REASON)
            if kind == "dask bag" and operation in (own_statistics, fit_groups):
                error, reason = ValueError, "come in no order"
            if kind == "loader" and operation in (pad, normalise_and_pad, padder):
                error, reason = REASONS["list of batches"]
            with pytest.raises(error, match=reason):
                operation(X)
        else:
            assert_close(*operation(X))


def test_an_array_that_has_only_dlpack_comes_back_as_numpys(X):
    class Bare:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    assert_close(ZNormalizer().fit_transform(Bare()), standardised(X))

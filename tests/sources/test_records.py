"""key, masks that are named or that broadcast, endless loaders, and doubtful layouts."""

import itertools

import dask.array
import dask.bag
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from PIL import Image
from torch.utils.data import DataLoader

import imgnorm
from imgnorm import FixedNormalizer, JitterNormalizer, ZNormalizer
from imgnorm.nn import PadCollate
from tests.oracle import assert_close, assert_exact_statistics, standardised

X = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), dtype=np.uint8)
LABELS = np.random.default_rng(1).integers(0, 3, (4, 5, 6), dtype=np.uint8)
RECORDS = [
    {"image": 255 - x, "png": x, "pixel_values": x // 2, "label": label}
    for x, label in zip(X, LABELS, strict=True)
]


def assert_fitted_inside(norm, mask):
    assert_exact_statistics(norm, np.where(mask, X, np.nan))


def npz(folder):
    np.savez(folder / "data.npz", png=X, label=LABELS)
    return folder / "data.npz"


@pytest.mark.parametrize(
    "make",
    [
        lambda _: RECORDS,
        lambda _: iter(RECORDS),
        lambda _: DataLoader(RECORDS, batch_size=3),
        lambda _: dask.bag.from_sequence(RECORDS, npartitions=2),
        lambda _: [(record, {"name": "a"}) for record in RECORDS],
        lambda _: [RECORDS[:2], RECORDS[2:]],
        lambda _: {"png": X, "label": LABELS},
        lambda _: pd.DataFrame(RECORDS),
        npz,
        lambda folder: np.load(npz(folder)),
    ],
)
def test_key_and_mask_name_entries(make, tmp_path):
    assert_exact_statistics(ZNormalizer(key="png").fit(make(tmp_path)), X)
    assert_fitted_inside(ZNormalizer(key="png").fit(make(tmp_path), mask="label"), LABELS[:, None])


def test_transform_gives_the_images_or_a_dict_of_them():
    assert_close(np.stack(ZNormalizer(key="png").fit_transform(RECORDS)), standardised(X))
    frame = pd.DataFrame(RECORDS)
    assert_close(np.stack(ZNormalizer(key="png").fit_transform(frame)), standardised(X))
    both = ZNormalizer(key=["png", "image"]).fit(RECORDS)
    expected = standardised(np.concatenate([X, 255 - X]))
    results = both.transform(RECORDS)
    assert [list(each) for each in results] == [["png", "image"]] * 4
    assert_close(np.stack([each[key] for key in both.key for each in results]), expected)
    assert_close(both.transform({"png": X, "image": 255 - X})["image"], expected[4:])
    assert_close(both.inverse_transform(results)[1]["png"], X[1], 1e-4)
    np.testing.assert_array_equal(both.to_display(results)[1]["png"], X[1].transpose(1, 2, 0))


def test_an_index_settles_a_pair_and_is_ignored_for_an_array(tmp_path):
    norm = ZNormalizer(key=1).fit([(255 - x, x) for x in X[:2]]).partial_fit(X[2:3])
    imgnorm.save(norm.set_params(key=[1, "a"]), tmp_path / "norm.json")
    loaded = imgnorm.load(tmp_path / "norm.json")
    assert loaded.key == [1, "a"]
    assert_exact_statistics(loaded.merge(ZNormalizer().fit(X[3:])), X)
    jitter = JitterNormalizer(ZNormalizer(), key="png").fit(RECORDS)
    assert_close(np.stack(jitter.augment(RECORDS)), standardised(X))


def test_a_records_mask_keeps_its_names_and_its_gaps_select_nothing():
    image = xr.DataArray(X[0, :, :, :5], dims=("c", "y", "x"))
    labels = np.tri(5)
    gaps = np.ma.masked_equal(labels + 1, 1), np.where(labels, 2, np.nan)
    for mask in (xr.DataArray(labels.T, dims=("x", "y")), *gaps):
        norm = ZNormalizer().fit([{"image": image, "m": mask}], mask="m")
        assert_exact_statistics(norm, np.where(labels, image.values, np.nan)[None])


def test_a_list_of_records_with_gaps_and_a_dataset_of_variables():
    batch = [RECORDS[0], None, *RECORDS[1:]]
    assert_exact_statistics(ZNormalizer(key="png").fit(iter([batch])), X)
    assert_exact_statistics(ZNormalizer(key="a").fit(xr.Dataset({"a": (list("nchw"), X)})), X)


def test_a_palette_mask_selects_by_index_without_a_key():
    def palette(label):
        image = Image.fromarray(label).convert("P")
        image.putpalette([255, 255, 255, 128, 0, 0, 0, 0, 0])
        return image

    records = [{"image": x, "mask": palette(label)} for x, label in zip(X, LABELS, strict=True)]
    assert_fitted_inside(ZNormalizer().fit(records, mask="mask"), LABELS[:, None])


@pytest.mark.parametrize(
    ("norm", "given", "mask", "message"),
    [
        (ZNormalizer(key="jpg"), RECORDS, None, r"X\[0\] has no 'jpg'.*'png'"),
        (ZNormalizer(key="png"), RECORDS, "seg", r"X\[0\] has no 'seg'.*'label'"),
        (ZNormalizer(key="png"), pd.DataFrame(RECORDS), "seg", "no 'seg'.*'label'"),
        (ZNormalizer(), X, "labels", "names files or a record"),
        (ZNormalizer(key=2), [(X, X)], None, "no index 2"),
        (ZNormalizer(key=1.5), RECORDS, None, "key must be"),
        (ZNormalizer(), list(X), "label", r"names an entry.*X\[0\]"),
        (ZNormalizer(), RECORDS, None, "key="),
    ],
)
def test_a_name_that_is_not_there_is_an_error(norm, given, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        norm.fit(given, mask=mask)
    assert not hasattr(norm, "mean_")


def test_collating_dicts_and_tuples_by_key():
    samples = [{"png": x[:, : 2 + n], "label": n} for n, x in enumerate(X[:2])]
    batch = PadCollate(key="png", normalizer=FixedNormalizer(0, 2))(samples)
    assert batch["label"] == [0, 1] and batch["png"].sizes.tolist() == [[2, 6], [3, 6]]
    assert_close(batch["png"].images[1].numpy(), X[1, :, :3] / 2)
    names, padded = PadCollate(key=-1)([("a", X[0]), ("b", X[1])])
    assert names == ["a", "b"] and torch.equal(padded.images, torch.from_numpy(X[:2]))


@pytest.mark.parametrize("shape", [(5, 6), (1, 5, 6), (4, 1, 5, 6), (1, 3, 1, 6), (4, 5, 1)])
def test_masks_broadcast_over_every_kind_of_array(rng, put, small_tiles, shape):
    mask = np.arange(np.prod(shape)).reshape(shape) % 4 > 0
    full = mask[:, None] if len(shape) == 3 else mask
    padded = imgnorm.Padded(X, np.array([[5, 6]] * 4))
    lazy = dask.array.from_array(X, (2, 3, 3, 4))
    for given in (X, torch.from_numpy(X), put("h5py", X), lazy, padded):
        assert_fitted_inside(ZNormalizer().fit(given, mask=mask), full)


def test_one_mask_of_the_pixels_serves_a_whole_list():
    assert_fitted_inside(ZNormalizer().fit(list(X), mask=LABELS[0] > 0), LABELS[0])


class Endless:
    def __init__(self):
        self.batches = itertools.cycle(np.split(X, 2))

    def __len__(self):
        return 2

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.batches)


class KerasFlow(Endless):
    def __getitem__(self, index):
        return np.split(X, 2)[index]


class Tiles:
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(X)


def test_a_loader_that_never_ends_gives_one_epoch():
    assert_exact_statistics(ZNormalizer().fit(KerasFlow()), X)
    with pytest.raises(ValueError, match=r"100 times its length of 2.*islice\(X, len\(X\)\)"):
        ZNormalizer().fit(Endless())
    assert ZNormalizer().fit(itertools.islice(Endless(), 2)).n_samples_seen_ == 4


def test_a_dataset_that_is_longer_than_it_says_is_read_whole():
    assert_exact_statistics(ZNormalizer().fit(Tiles()), X)


def test_an_iterator_that_is_longer_than_it_says_is_read_whole():
    class Batches:
        images = iter(X)

        def __len__(self):
            return 2

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.images)

    assert_exact_statistics(ZNormalizer().fit(Batches()), X)


def test_a_dataset_of_clips_stops_but_a_list_of_small_multispectral_batches_does_not(rng):
    clips = torch.from_numpy(rng.random((2, 3, 16, 9, 9)))
    dataset = torch.utils.data.TensorDataset(clips, torch.arange(2))
    with pytest.raises(ValueError, match="16 channels.*layout='NCDHW'"):
        ZNormalizer().fit(dataset)
    assert_exact_statistics(ZNormalizer(layout="NCDHW").fit(dataset), clips.numpy())
    assert_exact_statistics(ZNormalizer().fit(list(clips)), clips.flatten(0, 1).numpy())


def test_a_stack_of_many_grey_images_is_not_one_image(tmp_path, rng):
    stack = rng.integers(0, 256, (600, 28, 28), np.uint8)
    np.save(tmp_path / "digits.npy", stack)
    for given in ([stack], tmp_path / "digits.npy"):
        with pytest.raises(ValueError, match="600 channels.*layout='NHW'"):
            ZNormalizer().fit(given)
    assert_exact_statistics(ZNormalizer(layout="NHW").fit([stack]), stack[:, None])


def test_a_frames_groups_serve_each_of_its_keys(X):
    sites = np.arange(len(X)) % 2
    frame = {"left": X, "right": X // 2, "site": sites}
    norm = imgnorm.GroupedNormalizer(ZNormalizer(key=["left", "right"]), by="site").fit(frame)
    assert_exact_statistics(norm.normalizers_[1], np.concatenate([X[1::2], X[1::2] // 2]))

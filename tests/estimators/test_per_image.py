"""PerImageNormalizer's mask, statistics and restore; and a pair of bounds for each channel."""

import numpy as np
import pytest
import sklearn
import torch
from sklearn.pipeline import make_pipeline

import imgnorm
from imgnorm import FixedNormalizer, MinMaxNormalizer, PerImageNormalizer, ZNormalizer
from tests.oracle import assert_close

X = np.random.default_rng(0).integers(0, 4000, (4, 2, 6, 7)).astype(np.int16)
MASK = np.random.default_rng(1).random((4, 6, 7)) < 0.6
INSIDE = np.where(MASK[:, None], X, np.nan)
MEAN, STD = np.nanmean(INSIDE, (2, 3)), np.nanstd(INSIDE, (2, 3))
Z = (X - MEAN[..., None, None]) / STD[..., None, None]
PAIRS = [(5, 80), (0, 99)]


def test_statistics_come_from_the_mask_and_apply_to_all(backend):
    norm, x = PerImageNormalizer(**backend.params), backend.put(X)
    y, statistics = norm.transform(x, mask=MASK), norm.statistics(x, MASK)
    assert_close(backend.get(y), Z)
    assert_close(np.array([statistics.offset, statistics.scale]), [MEAN, STD], 1e-10)
    np.testing.assert_array_equal(backend.get(norm.restore(y, statistics, dtype="int16")), X)


def test_percentiles_of_the_mask_for_channels_together(backend):
    norm = PerImageNormalizer("minmax", percentiles=(10, 90), per_channel=False, **backend.params)
    low, high = np.nanpercentile(INSIDE, (10, 90), (1, 2, 3), keepdims=True)
    assert_close(backend.get(norm.transform(backend.put(X), mask=MASK)), (X - low) / (high - low))
    offset, _ = norm.statistics(backend.put(X), MASK)
    assert_close(offset, low[..., 0, 0].repeat(2, 1), 1e-10)


def test_a_mask_with_every_kind_of_input():
    import dask.array
    import zarr

    norm = PerImageNormalizer()
    assert_close(norm.transform(X[0], mask=MASK[0]), Z[0])
    listed = norm.transform([X[0], None, X[1:]], mask=[MASK[0], None, MASK[1:]])
    assert_close(np.concatenate([listed[0][None], listed[2]]), Z)
    for lazy in (dask.array.from_array(X, (3, 1, 4, 4)), zarr.array(X, chunks=(3, 1, 4, 4))):
        assert_close(np.asarray(norm.transform(lazy, mask=MASK)), Z)
    records = [{"image": x, "label": 3 * mask} for x, mask in zip(X, MASK, strict=True)]
    assert_close(np.stack(norm.transform(records, mask="label")), Z)
    padded = imgnorm.pad_images(X, snap_size_to=8)
    result = norm.transform(padded, mask=imgnorm.pad_images(MASK, snap_size_to=8).images)
    assert_close(result.images[..., :6, :7], Z)


def test_gradients_flow_through_the_masked_statistics():
    x = torch.from_numpy(X[:1, :1] / 1000).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: PerImageNormalizer().transform(x, mask=MASK[:1]), x)


def test_a_mask_is_expected_again_even_after_saving(tmp_path):
    norm = PerImageNormalizer()
    assert_close(norm.fit_transform(X, mask=MASK), Z)
    imgnorm.save(norm, tmp_path / "norm.json")
    with pytest.raises(ValueError, match="fitted with a mask"):
        imgnorm.load(tmp_path / "norm.json").transform(X)
    for use in (norm.partial_fit(X).statistics, lambda _: norm.to_torch()):
        with pytest.raises(ValueError, match="fitted with a mask"):
            use(X)
    assert abs(norm.fit(X).transform(X).mean()) < 1e-6
    with pytest.raises(ValueError, match="selects no pixel"):
        norm.transform(X, mask=MASK & (np.arange(4) > 0)[:, None, None])


def test_routing_gives_it_the_mask_only_if_it_asks():
    with sklearn.config_context(enable_metadata_routing=True):
        asks = PerImageNormalizer().set_transform_request(mask=True)
        pipe = make_pipeline(asks, imgnorm.Flatten())
        assert_close(pipe.fit(X, mask=MASK).transform(X, mask=MASK), Z.reshape(4, -1))
        pipe = make_pipeline(PerImageNormalizer(), ZNormalizer().set_fit_request(mask=True))
        assert pipe.fit(X, mask=MASK)[1].n_pixels_seen_.tolist() == [MASK.sum()] * 2


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        ((MEAN[:3], STD[:3]), "has 3 .*at least 4 images"),
        ((MEAN.repeat(2, 0), STD.repeat(2, 0)), "has 8 .*has 4 images"),
        ((MEAN[:, :1], STD[:, :1]), "2 channel"),
        ((MEAN, -STD), "positive scale"),
    ],
)
def test_restore_refuses_the_statistics_of_other_images(statistics, message):
    with pytest.raises(ValueError, match=message):
        PerImageNormalizer().restore(Z, statistics)


def test_a_pair_for_each_channel(backend, tmp_path):
    def run(norm):
        imgnorm.save(norm.set_params(**backend.params).fit(backend.put(X)), tmp_path / "norm.json")
        blank = imgnorm.nn.Normalize()
        blank.load_state_dict(norm.to_torch().state_dict())
        y = backend.get(imgnorm.load(tmp_path / "norm.json").transform(backend.put(X)))
        assert_close(blank(torch.from_numpy(X)).numpy(), y)
        return y

    def bounds(axes):
        each = [np.percentile(X[:, [c]], PAIRS[c], axes, keepdims=True) for c in (0, 1)]
        return np.concatenate(each, 2)

    low, high = bounds((0, 2, 3))
    assert_close(run(MinMaxNormalizer(percentiles=PAIRS)), (X - low) / (high - low))
    mean, std = X.mean((0, 2, 3), keepdims=True), X.std((0, 2, 3), keepdims=True)
    assert_close(run(ZNormalizer(clip_percentiles=PAIRS)), (X.clip(low, high) - mean) / std)
    low, high = bounds((2, 3))
    assert_close(run(PerImageNormalizer("minmax", percentiles=PAIRS)), (X - low) / (high - low))
    windowed = X.clip([[[5]], [[0]]], [[[80]], [[99]]]) / 50
    assert_close(run(FixedNormalizer(0, 50, clip_range=PAIRS)), windowed)


@pytest.mark.parametrize(
    "norm",
    [
        MinMaxNormalizer(percentiles=PAIRS * 2),
        ZNormalizer(clip_percentiles=PAIRS[:1]),
        FixedNormalizer([0, 0], 1, clip_range=PAIRS * 2),
        PerImageNormalizer(percentiles=PAIRS, per_channel=False),
    ],
    ids=repr,
)
def test_pairs_that_do_not_match_the_channels_are_refused(norm):
    with pytest.raises(ValueError, match="pair"):
        norm.fit(X)


def test_a_merge_still_expects_a_mask_if_any_part_did():
    X = np.arange(24.0).reshape(2, 1, 3, 4)
    merged = PerImageNormalizer().fit(X).merge(PerImageNormalizer().fit(X, mask=X > 3))
    with pytest.raises(ValueError, match="fitted with a mask"):
        merged.transform(X)

"""Dask arrays and bags, on the schedulers that need no cluster."""

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
import torch
from PIL import Image

from imgnorm import (
    JitterNormalizer,
    MeanImageSubtractor,
    PerImageNormalizer,
    VGG16MeanSubtractor,
    ZNormalizer,
)
from tests.oracle import (
    VGG16_MEAN,
    assert_close,
    assert_exact_statistics,
    from_nchw,
    standardised,
)
from tests.sources.cases import (
    LEARNERS,
    assert_learned,
    expected_jitter,
    expected_result,
    random_jitter,
    whole_weights,
)

RAGGED = ((1, 4, 2), (2, 1), (3, 7), (5, 7))


def cut(X, layout="NCHW", chunks=RAGGED):
    """In blocks that cut through images and channels."""
    return da.from_array(from_nchw(X, layout), tuple(chunks["NCHW".index(a)] for a in layout))


def never_computed(X):
    return cut(X).map_blocks(lambda block: pytest.fail("X was read"), meta=X[:0, :0, :0, :0])


@pytest.mark.parametrize("layout", ["NCHW", "HWCN"])
def test_blocks_that_cut_through_images_give_the_whole_array_statistics(X, name, layout):
    assert_learned(LEARNERS[name](layout=layout).fit(cut(X, layout)), name, X)


def test_a_deep_tree_keeps_a_small_spread_on_a_large_mean(rng):
    X = (1e4 + rng.standard_normal((40, 2, 4, 4))).astype(np.float32)
    assert_exact_statistics(ZNormalizer().fit(da.from_array(X, (1, 2, 2, 4))), X)


def test_partial_fit_adds_to_what_arrays_gave(X, name):
    assert_learned(LEARNERS[name]().fit(X[:2]).partial_fit(cut(X)[2:]), name, X)


@pytest.mark.parametrize("mask_channels", [1, 3])
def test_weights_and_masks_stay_with_their_blocks(X, rng, name, mask_channels):
    valid, weights = rng.random((7, mask_channels, 10, 12)) < 0.7, whole_weights(7)
    mask = da.from_array(valid.squeeze(), 6)
    norm = LEARNERS[name]().fit(cut(X), sample_weight=weights, mask=mask)
    assert_learned(norm, name, X, weights, valid)


@pytest.mark.parametrize("kind", ["array", "tensor", "h5py", "zarr"])
def test_a_mask_need_not_be_a_dask_array(X, rng, put, kind):
    valid = rng.random((7, 10, 12)) < 0.7
    mask = {"array": valid, "tensor": torch.from_numpy(valid)}.get(kind)
    mask = put(kind, valid) if mask is None else mask
    norm = ZNormalizer(layout="NHWC").fit(cut(X, "NHWC"), mask=mask)
    assert_learned(norm, "pooled", X, valid=valid[:, None])


def test_masked_blocks_keep_their_masks(X, rng, name):
    hidden = rng.random(X.shape) < 0.3
    norm = LEARNERS[name]().fit(da.ma.masked_array(cut(X), cut(hidden)))
    assert_learned(norm, name, X, valid=~hidden)


def test_masked_pixels_are_filled_lazily(X, rng):
    hidden = rng.random(X.shape) < 0.3
    Y = ZNormalizer(fill_value=-9).fit(X).transform(da.ma.masked_array(cut(X), cut(hidden)))
    assert_close(Y.compute(), np.where(hidden, -9, standardised(X)))


def test_empty_blocks_change_nothing(X, name):
    blocks, weights = cut(X, chunks=((0, 3, 0, 4), (3,), (0, 10), (12, 0))), whole_weights(7)
    valid = X > 20
    norm = LEARNERS[name]().fit(blocks, sample_weight=weights, mask=valid)
    assert_learned(norm, name, X, weights, valid)
    assert_close(LEARNERS[name]().fit_transform(blocks).compute(), expected_result(name, X), 2e-5)


def test_a_block_with_no_valid_pixel_is_not_an_error(X):
    X = X.astype(np.float32)
    X[:1, :, :3] = np.nan
    assert_learned(ZNormalizer().fit(cut(X)), "pooled", X)


def test_one_image_in_many_blocks_counts_once(X):
    norm = ZNormalizer(layout="CHW").fit(cut(X)[1], sample_weight=[3])
    assert_learned(norm, "pooled", X[1:2], [3])


def test_each_block_is_read_once(X):
    seen = []
    counted = cut(X).map_blocks(lambda block: seen.append(block.size) or block, meta=X[:0])
    assert_learned(LEARNERS["clipped"]().fit(counted), "clipped", X)
    assert sum(seen) == X.size


def test_joining_images_does_not_multiply_the_size_of_a_block(X):
    blocks = da.from_array(X, (7, 1, 5, 6))
    with dask.config.set({"array.chunk-size": 2 * X[0].nbytes}):
        Y = MeanImageSubtractor().fit_transform(blocks)
    assert Y.chunksize[0] <= 2
    assert_close(Y.compute(), expected_result("mean image", X), 2e-5)


def test_the_progress_bar_changes_no_result(X, capsys):
    assert_learned(ZNormalizer(verbose=True).fit(cut(X)), "pooled", X)
    assert "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda norm, X: norm.fit(X, sample_weight=[1, 2]), "sample_weight has 2 values"),
        (lambda norm, X: norm.fit(X, mask=np.ones((7, 10), bool)), "mask of X has shape"),
        (lambda norm, X: norm.partial_fit(X[:, :2]), "2 channel"),
        (lambda norm, X: norm.transform(X[:, :2]), "2 channel"),
        (lambda norm, X: norm.transform(X, out=np.empty(X.shape)), "dask.array.store"),
        (lambda norm, X: norm.set_params(dtype="uint8").transform(X), "uint8 cannot hold"),
        (
            lambda norm, X: norm.set_params(
                dtype="uint8", nodata=0, on_mismatch="ignore"
            ).transform(X),
            "fill_value",
        ),
        (lambda norm, X: norm.fit(X[X[:, 0, 0, 0] > 0]), "compute_chunk_sizes"),
        (lambda norm, X: norm.transform(X[X[:, 0, 0, 0] > 0]), "compute_chunk_sizes"),
    ],
)
def test_mistakes_are_reported_before_anything_is_read(X, call, message):
    with pytest.raises(ValueError, match=message):
        call(ZNormalizer().fit(X), never_computed(X))


def test_an_array_of_no_images_is_no_data(X):
    with pytest.raises(ValueError, match="0 sample"):
        ZNormalizer().fit(cut(X)[:0], sample_weight=[])


def test_transform_and_its_inverse_read_nothing(X):
    norm = ZNormalizer(output_layout="NHWC", dtype="float16").fit(X)
    Y = norm.transform(never_computed(X))
    back = norm.inverse_transform(Y, dtype="uint8")
    assert (Y.shape, Y.dtype) == ((7, 10, 12, 3), np.float16)
    assert (back.shape, back.dtype) == (X.shape, np.uint8)


def test_blocks_land_in_their_places_in_another_layout(X, name):
    Y = LEARNERS[name](output_layout="NWHC").fit(X).transform(cut(X))
    assert_close(Y.compute(), from_nchw(expected_result(name, X), "NWHC"), 2e-5)


@pytest.mark.parametrize("name", ["pooled", "extremes", "mean image"])
def test_the_inverse_restores_bytes_and_layout(X, name):
    Y = cut(expected_result(name, X).astype(np.float32), "NHWC")
    back = LEARNERS[name](output_layout="NHWC").fit(X).inverse_transform(Y, dtype="uint8")
    np.testing.assert_array_equal(back.compute(), X, strict=True)


def test_an_added_channel_axis_is_dropped_again(X):
    norm = ZNormalizer(layout="NHW", output_layout="NCHW")
    Y = norm.fit_transform(cut(X)[:, 0])
    assert_close(Y.compute(), standardised(X[:, :1]))
    np.testing.assert_array_equal(norm.inverse_transform(Y, dtype="uint8").compute(), X[:, 0])


def test_channels_are_reordered_across_blocks(X):
    Y = VGG16MeanSubtractor(input_order="RGB").transform(cut(X))
    assert_close(Y.compute(), X[:, ::-1] - VGG16_MEAN, 2e-5)


def test_own_statistics_are_those_of_the_image_and_not_of_a_block(X):
    expected = (X - X.mean((2, 3), keepdims=True)) / X.std((2, 3), keepdims=True)
    assert_close(PerImageNormalizer().transform(cut(X)).compute(), expected)


def test_the_mirror_reverses_images_and_not_blocks(X):
    Y = JitterNormalizer(ZNormalizer(), mirror=True).fit(X).transform(cut(X))
    assert_close(Y.compute(), standardised(X)[..., ::-1])


def test_two_jitters_in_one_graph_keep_their_own_draws(X):
    jitter = random_jitter().fit(X)
    results, draws = zip(*[jitter.augment(cut(X), True) for _ in range(2)], strict=True)
    for Y, drawn in zip(dask.compute(*results), draws, strict=True):
        assert_close(Y, expected_jitter(X, drawn))


def test_one_image_without_its_batch_axis_is_jittered(X):
    Y, drawn = random_jitter().fit(X[:1]).augment(cut(X)[0], return_params=True)
    assert_close(Y.compute(), expected_jitter(X[:1], drawn)[0])


@pytest.mark.parametrize("name", ["pooled", "mean image"])
def test_refitting_does_not_reach_a_lazy_result(X, name):
    norm, blocks = LEARNERS[name](), cut(X)
    before = norm.fit(X).transform(blocks)
    after = norm.fit(X[::2]).partial_fit(X[1::2]).partial_fit(X + 9.0).transform(blocks)
    norm.set_params(dtype="float16").fit(X[:1])
    before, after = dask.compute(before, after)
    assert_close(before, expected_result(name, X), 2e-5)
    assert_close(after, expected_result(name, np.concatenate([X, X + 9.0]))[:7], 2e-5)


def test_copy_false_leaves_persisted_blocks_alone(X):
    blocks = da.from_array(X.astype(np.float32), (2, 3, 10, 12)).persist()
    Y = ZNormalizer(copy=False).fit(X).transform(blocks)
    for _ in range(2):
        assert_close(Y.compute(), standardised(X))


def test_a_bag_with_empty_partitions_counts_every_image(X, name):
    bag = db.from_sequence(range(20), npartitions=20).filter(lambda i: 3 <= i < 10)
    assert_learned(LEARNERS[name]().fit(bag.map(lambda i: X[i - 3])), name, X)


def test_a_bag_of_records_gives_up_its_images(X):
    bag = db.from_sequence([(image, 0) for image in X], npartitions=2)
    assert_learned(ZNormalizer().fit(bag), "pooled", X)


def test_a_partition_of_grey_files_joins_the_coloured_ones(X, tmp_path):
    X[0] = X[0, 0]
    paths = [str(tmp_path / f"{number}.png") for number in range(len(X))]
    for number, image in enumerate(from_nchw(X, "NHWC")):
        Image.fromarray(image if number else image[..., 0]).save(paths[number])
    assert_learned(ZNormalizer().fit(db.from_sequence(paths, partition_size=1)), "pooled", X)


def test_bit_depths_cannot_hide_in_separate_partitions(X):
    bag = db.from_sequence([X[0], X[1].astype(np.uint16)], npartitions=2)
    with pytest.raises(ValueError, match="Bit depths differ"):
        ZNormalizer().fit(bag)


@pytest.mark.parametrize("npartitions", [1, 3])
def test_an_empty_bag_is_no_data(npartitions):
    with pytest.raises(ValueError, match="0 sample"):
        ZNormalizer().fit(db.range(3, npartitions).filter(lambda _: False))


def test_a_bag_does_not_ignore_weights(X):
    with pytest.raises(ValueError, match="Dask bag takes no sample_weight"):
        ZNormalizer().fit(db.from_sequence(list(X)), sample_weight=np.ones(7))

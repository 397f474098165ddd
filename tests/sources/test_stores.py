"""Memory maps, h5py datasets and zarr arrays."""

import h5py
import numpy as np
import pytest
import torch
import zarr

from imgnorm import MeanImageSubtractor, PerImageNormalizer, VGG16MeanSubtractor, ZNormalizer
from imgnorm._sources import open_source, tiles
from tests.oracle import VGG16_MEAN, assert_close, assert_exact_statistics, from_nchw, standardised
from tests.sources.cases import (
    LEARNERS,
    assert_learned,
    expected_jitter,
    expected_result,
    random_jitter,
    unlike_images,
    whole_weights,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.fixture(params=["map", "F-ordered map", "h5py", "zarr"])
def kind(request):
    return request.param


@pytest.fixture
def reads(monkeypatch):
    """The index of every read from an h5py dataset."""
    indices, read = [], h5py.Dataset.__getitem__

    def recording(dataset, index):
        indices.append(index)
        return read(dataset, index)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", recording)
    return indices


def size_of(index):
    return np.prod([part.stop - part.start for part in index])


def test_tiles_that_cut_through_images_give_the_whole_array_statistics(X, put, kind, name):
    assert_learned(LEARNERS[name]().fit(put(kind, X)), name, X)


@pytest.mark.parametrize("params", [{}, {"device": "cpu"}])
def test_a_corner_chunk_of_one_pixel(rng, put, params):
    X = rng.integers(0, 256, (4, 3, 5, 5), "uint8")
    assert_exact_statistics(ZNormalizer(**params).fit(put("h5py", X, (4, 3, 4, 4))), X)


@pytest.mark.parametrize("name", ["pooled", "stds", "percentiles", "mean image"])
@pytest.mark.parametrize("mask_channels", [1, 3])
def test_weights_and_stored_masks_stay_with_their_pixels(X, rng, put, kind, name, mask_channels):
    valid, weights = rng.random((7, mask_channels, 10, 12)) < 0.7, whole_weights(7)
    mask = put(kind, valid.squeeze())
    norm = LEARNERS[name]().fit(put(kind, X), sample_weight=weights, mask=mask)
    assert_learned(norm, name, X, weights, valid)


def test_a_masked_array_over_a_map_keeps_its_mask(X, rng, put):
    hidden = rng.random(X.shape) < 0.3
    masked = np.ma.MaskedArray(put("map", X), hidden)
    assert_close(ZNormalizer().fit_transform(masked), standardised(np.where(hidden, np.nan, X)))


@pytest.mark.parametrize("name", ["pooled", "mean image"])
def test_transform_fills_all_of_another_store(X, put, kind, name):
    out = put(kind, np.full(X.shape, np.nan, np.float32))
    assert LEARNERS[name]().fit(X).transform(put(kind, X), out=out) is out
    assert_close(out[...], expected_result(name, X), 2e-5)


def test_a_store_gives_an_array_and_comes_back(X, put, kind):
    norm = ZNormalizer(output_layout="NHWC").fit(X)
    Y = norm.transform(put(kind, X))
    assert type(Y) is np.ndarray
    assert_close(Y, from_nchw(standardised(X), "NHWC"))
    np.testing.assert_array_equal(norm.inverse_transform(put(kind, Y), dtype="uint8"), X)


def test_channels_and_axes_are_reordered_into_unlike_chunks(X, put):
    norm = VGG16MeanSubtractor(input_order="RGB", output_layout="NHWC")
    out = put("zarr", np.zeros((7, 10, 12, 3), np.float32), (3, 7, 12, 1))
    norm.transform(put("h5py", X, (2, 1, 4, 5)), out=out)
    assert_close(out[...], from_nchw(X[:, ::-1] - VGG16_MEAN, "NHWC"), 2e-5)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_float64_store_is_not_filled_through_float32(X, put, convert):
    out = put("h5py", np.zeros(X.shape))
    ZNormalizer().fit(X).transform(convert(X), out=out)
    assert_close(out[...], standardised(X), 1e-13)


def test_a_big_endian_dataset_is_not_misread(X, put):
    X = X.astype(np.uint16) * 100
    stored, out = put("h5py", X.astype(">u2")), put("h5py", np.zeros(X.shape, ">f4"))
    ZNormalizer().fit(stored).transform(stored, out=out)
    assert_close(out[...], standardised(X))


def test_own_statistics_are_those_of_the_image_and_not_of_a_tile(X, put, kind):
    expected = (X - X.mean((2, 3), keepdims=True)) / X.std((2, 3), keepdims=True)
    assert_close(PerImageNormalizer().transform(put(kind, X)), expected)


def test_each_image_keeps_its_jitter_across_tiles(X, put, kind):
    Y, drawn = random_jitter().fit(X).augment(put(kind, X), return_params=True)
    assert 0 < drawn["mirror"].sum() < len(X)
    assert_close(Y, expected_jitter(X, drawn))


@pytest.mark.parametrize("layout", ["CHW", "HWC", "NCHW"])
def test_one_huge_image_is_never_read_whole(rng, put, reads, layout):
    X = unlike_images(rng, (1, 3, 40, 48))
    chunks = tuple(4 if letter in "HW" else 1 for letter in layout)
    stored = put("h5py", from_nchw(X, layout), chunks)
    norm = ZNormalizer(layout=layout, std_method="mean_of_stds").fit(stored)
    assert_learned(norm, "stds", X)
    assert_close(norm.transform(stored), from_nchw(standardised(X), layout))
    assert max(map(size_of, reads)) <= tiles.TILE_BYTES


def test_a_volume_without_channels_is_sliced_too(X, put, kind):
    norm = ZNormalizer(layout="DHW", output_layout="CDHW")
    assert_close(norm.fit_transform(put(kind, X[:, 0])), standardised(X[:, :1]).swapaxes(0, 1))
    assert norm.n_samples_seen_ == 1


@pytest.mark.parametrize("chunks", [(1, 3, 10, 12), (2, 1, 4, 5), (7, 3, 3, 3), (3, 2, 1, 12)])
def test_no_chunk_is_decoded_twice(X, put, reads, chunks):
    stored = put("h5py", X, chunks)
    assert_learned(ZNormalizer().fit(stored), "pooled", X)
    assert len(reads) > 1
    assert sum(map(size_of, reads)) == X.size
    assert not (np.array([[part.start for part in index] for index in reads]) % chunks).any()


def test_chunks_across_all_images_do_not_bring_in_the_whole_store(X, put, reads):
    assert_learned(MeanImageSubtractor().fit(put("h5py", X, (7, 1, 2, 2))), "mean image", X)
    assert max(map(size_of, reads)) < X.size / 2


def test_chunks_across_those_of_out_do_not_bring_in_the_whole_store(X, put, reads):
    out = put("h5py", np.zeros(X.shape, np.float32), (7, 3, 1, 1))
    ZNormalizer().fit(X).transform(put("h5py", X, (1, 3, 10, 12)), out=out)
    assert max(map(size_of, reads)) <= X[0].size
    assert_close(out[...], standardised(X))


@pytest.mark.skipif(not hasattr(zarr, "create_array"), reason="shards need zarr 3")
def test_a_shard_is_written_once(X, put, reads):
    out = zarr.create_array({}, shape=X.shape, dtype="f4", chunks=(1, 3, 5, 6), shards=(4, 3, 5, 6))
    ZNormalizer().fit(X).transform(put("h5py", X, (1, 1, 1, 1)), out=out)
    assert len(reads) == 2 * 2 * 2
    assert_close(out[...], standardised(X))


def test_an_f_ordered_map_is_cut_along_its_slowest_axis(X, put):
    regions = list(
        tiles.regions(open_source(put("F-ordered map", X), "NCHW").batch(), whole_images=False)
    )
    assert [tile["W"] for tile in regions] == [slice(w, w + 1) for w in range(12)]


def test_a_tile_never_holds_the_moments_of_every_image(X, put, kind, monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_IMAGE_CHANNELS", 9)
    stored, weights = put(kind, X), whole_weights(7)
    regions = tiles.regions(open_source(stored, "NCHW").batch(), whole_images=False)
    assert max(tile["N"].stop - tile["N"].start for tile in regions) <= 3
    assert_learned(LEARNERS["stds"]().fit(stored, sample_weight=weights), "stds", X, weights)


def test_a_reversed_and_strided_view_of_a_map_is_read_as_the_view(X, put):
    view = np.s_[::-1, :, 1:, ::2]
    assert_close(ZNormalizer().fit_transform(put("map", X)[view]), standardised(X[view]))


def test_changes_to_a_copy_on_write_map_are_not_thrown_away(X, tmp_path):
    np.save(tmp_path / "X.npy", np.zeros_like(X))
    np.save(tmp_path / "Y.npy", np.zeros(X.shape, np.float32))
    mapped, out = (np.load(tmp_path / file, mmap_mode="c") for file in ("X.npy", "Y.npy"))
    mapped[...] = X
    ZNormalizer().fit(mapped).transform(mapped, out=out)
    np.testing.assert_array_equal(mapped, X)
    assert_close(out, standardised(X))


def test_released_pages_of_out_reach_the_file(X, put):
    out = put("map", np.zeros(X.shape, np.float32))
    ZNormalizer().fit(X).transform(X, out=out)
    out.flush()
    assert_close(np.fromfile(out.filename, np.float32).reshape(X.shape), standardised(X))


def test_copy_false_writes_into_a_map_but_not_into_a_dataset(X, put):
    norm = ZNormalizer(copy=False).fit(X)
    mapped, dataset = put("map", X.astype(np.float32)), put("h5py", X.astype(np.float32))
    assert np.shares_memory(norm.transform(mapped), mapped)
    assert_close(mapped, standardised(X))
    assert_close(norm.transform(dataset), standardised(X))
    np.testing.assert_array_equal(dataset[...], X)


def test_a_store_is_refused_as_its_own_out(X, put, kind):
    stored = put(kind, X.astype(np.float32))
    with pytest.raises(ValueError, match="out overlaps X"):
        ZNormalizer().fit(X).transform(stored, out=stored)


def test_an_empty_store_is_no_data(X):
    empty = zarr.zeros(shape=(0, 3, 4, 4), chunks=(1, 3, 4, 4), dtype="uint8")
    with pytest.raises(ValueError, match="0 sample"):
        ZNormalizer().fit(empty)
    assert ZNormalizer().fit(X).transform(empty).shape == empty.shape


def test_a_second_map_of_the_same_file_is_refused_as_out(X, put):
    """Two maps of one file have different addresses, but the same pixels."""
    mapped = put("map", X.astype(np.float32))
    out = np.memmap(mapped.filename, np.float32, "r+", shape=(7, 10, 12, 3))
    with pytest.raises(ValueError, match="out overlaps X"):
        ZNormalizer(output_layout="NHWC").fit(X).transform(mapped, out=out)

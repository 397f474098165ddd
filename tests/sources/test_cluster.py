"""A real Dask cluster: two processes on loopback."""

import os

import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from distributed import Client, LocalCluster
from PIL import Image

from imgnorm import ZNormalizer
from tests.oracle import assert_close, assert_exact_statistics, from_nchw
from tests.sources.cases import LEARNERS, assert_learned, expected_result, whole_weights

UNEVEN = ((1, 4, 2), (2, 1), (3, 7), (12,))


@pytest.fixture(scope="module", autouse=True)
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
    # Even with no dashboard there is an HTTP server, by default on every interface.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=http, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
def test_summaries_survive_the_journey_between_processes(X, rng, name):
    valid, weights = rng.random((7, 10, 12)) < 0.7, whole_weights(7)
    norm = LEARNERS[name]().fit(da.from_array(X, UNEVEN), sample_weight=weights, mask=valid)
    assert_learned(norm, name, X, weights, valid[:, None])


def test_blocks_held_by_different_workers_merge_exactly(rng, client):
    X = (1e4 + rng.standard_normal((7, 2, 8, 8))).astype(np.float32)
    shards = [
        da.from_delayed(client.scatter(shard, workers=[worker]), shard.shape, shard.dtype)
        for shard, worker in zip((X[:1], X[1:]), client.nthreads(), strict=True)
    ]
    assert_exact_statistics(ZNormalizer().fit(da.concatenate(shards)), X)


@pytest.mark.parametrize("name", ["clipped", "mean image"])
def test_a_lazy_result_is_computed_on_the_workers(X, name):
    norm = LEARNERS[name](output_layout="NHWC").fit(X)
    Y = norm.transform(da.from_array(X, UNEVEN))
    assert_close(Y.compute(), from_nchw(expected_result(name, X), "NHWC"), 2e-5)


def test_workers_read_the_files_in_a_bag(X, tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(len(X))]
    for image, path in zip(from_nchw(X, "NHWC"), paths, strict=True):
        Image.fromarray(image).save(path)
    assert_learned(ZNormalizer().fit(db.from_sequence(paths, npartitions=3)), "pooled", X)


def test_an_error_on_a_worker_arrives_in_its_own_words_and_changes_nothing(X):
    norm, broken = ZNormalizer().fit(X), X.astype(np.float32)
    broken[-1, 0, 0, 0] = np.inf
    with pytest.raises(ValueError, match="contains infinity"):
        norm.partial_fit(da.from_array(broken, UNEVEN))
    assert_learned(norm, "pooled", X)


def test_a_killed_worker_loses_no_block_and_counts_none_twice(X, tmp_path):
    test_process = os.getpid()

    def die_once(block):
        assert os.getpid() != test_process
        visits = tmp_path / f"visits of {os.getpid()}"
        with visits.open("a") as file:
            file.write(".")
        if visits.stat().st_size == 4:  # by now it holds summaries that nobody else has
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                return block
            os._exit(1)
        return block

    blocks = da.from_array(X, (1, 3, 4, 12)).map_blocks(die_once, meta=X[:0])
    assert_learned(LEARNERS["clipped"]().fit(blocks), "clipped", X)
    assert (tmp_path / "died").exists()
    assert sum(file.stat().st_size for file in tmp_path.glob("visits*")) > blocks.npartitions

"""Real ranks of torch.distributed, on loopback. They start once, and run tests/ranks.py."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.exceptions import NotFittedError

import imgnorm
from imgnorm.distributed import merge_across_ranks
from tests.oracle import assert_close, assert_exact_statistics, from_nchw, imagenet, standardised
from tests.processes import LOOPBACK
from tests.ranks import IMAGES, OFFSET, SITES
from tests.sources.cases import LEARNERS, assert_learned

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}


def run_together(*commands):
    processes = [
        subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=ENVIRONMENT)
        for command in commands
    ]
    try:
        assert not any(process.wait(timeout=300) for process in processes)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def run_ranks(backend, size, folder):
    run_together(*[["-m", "tests.ranks", backend, n, size, folder] for n in range(size)])
    outcomes = [pickle.loads((folder / f"{n}.pickle").read_bytes()) for n in range(size)]
    return {case: [each[case] for each in outcomes] for case in outcomes[0]}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case, what each rank returned or raised."""
    return run_ranks("gloo", 2, tmp_path_factory.mktemp("ranks"))


def test_ranks_count_by_their_pixels_and_not_equally(outcomes):
    for norm in outcomes["pitfall"]:
        assert (norm.mean_, norm.var_, norm.n_samples_seen_) == (1, 3, 4)


@pytest.mark.parametrize("case", ["uneven", "rank 0 unfitted", "rank 1 empty"])
@pytest.mark.parametrize("name", LEARNERS)
def test_every_rank_gets_the_whole_array_statistics(outcomes, case, name):
    for norm in outcomes[case, name]:
        assert_learned(norm, name, IMAGES)


def test_every_rank_gets_the_whole_arrays_median(outcomes):
    low, median, high = np.percentile(IMAGES, (25, 50, 75), (0, 2, 3))
    for norm in outcomes["median"]:
        np.testing.assert_array_equal([norm.center_, norm.scale_], [median, high - low])


@pytest.mark.parametrize("case", ["groups", "rank 0 has no group"])
def test_every_rank_gets_every_group(outcomes, case):
    for rank, norm in enumerate(outcomes[case]):
        assert norm.groups_ == ["a", "b"]
        Y = norm.transform(IMAGES, groups=SITES)
        for site, member in norm.normalizers_.items():
            assert_close(Y[site == SITES], standardised(IMAGES[site == SITES]))
            assert member.n_threads == rank + 1


def test_ranks_agree_to_the_last_bit(outcomes):
    first, second = outcomes["offset"]
    assert_exact_statistics(first, OFFSET)
    np.testing.assert_array_equal([first.mean_, first.std_], [second.mean_, second.std_])


def test_each_rank_keeps_its_own_way_of_computing(outcomes):
    assert [norm.n_threads for norm in outcomes["offset"]] == [1, 2]


def test_the_original_is_not_changed(outcomes):
    assert [norm.mean_ for norm in outcomes["original"]] == [0, 4]


def test_a_normaliser_that_learns_nothing_comes_through(outcomes):
    for norm in outcomes["nothing to learn"]:
        assert_close(norm.transform(IMAGES), imagenet(IMAGES))


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        ("classes", TypeError, "Ranks 0 and 1 differ. Cannot merge a MinMaxNormalizer"),
        ("parameters", ValueError, "ddof is 0 in one and 1 in another"),
        ("channels", ValueError, "ranks cannot be merged. Channel counts differ"),
        ("no normaliser", TypeError, "Rank 1 has nothing to merge"),
        ("unpicklable", TypeError, "Rank 1 has nothing to merge"),
        ("no data", NotFittedError, "has seen any data"),
    ],
)
def test_every_rank_raises_the_same_error_and_none_hangs(outcomes, case, error, words):
    first, second = outcomes[case]
    assert type(first) is type(second) is error
    assert str(first) == str(second)
    assert words in str(first)


def test_a_subgroup_leaves_out_the_other_ranks(outcomes):
    outsider, member = outcomes["subgroup"]
    assert "not in the group" in str(outsider)
    assert (member.mean_, member.n_samples_seen_) == (4, 1)


def test_a_missing_process_group_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        merge_across_ranks(imgnorm.ZNormalizer())


@pytest.mark.cuda
def test_nccl_merges_what_was_fitted_on_gpus(tmp_path):
    # NCCL refuses two ranks on one device.
    outcomes = run_ranks("nccl", min(torch.cuda.device_count(), 2), tmp_path)
    for norm in outcomes["offset"]:
        assert_exact_statistics(norm, OFFSET)
    for name in ("stds", "percentiles", "mean image"):
        for norm in outcomes["uneven", name]:
            assert_learned(norm, name, IMAGES)


@pytest.mark.slow
def test_the_example_counts_an_odd_number_of_files_once_each(tmp_path):
    for number, image in enumerate(from_nchw(IMAGES, "NHWC")):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    torchrun = ["-m", "torch.distributed.run", *address]
    example = ["examples/distributed_fit.py", tmp_path, "--output", tmp_path / "norm.json"]
    run_together([*torchrun, "--nproc-per-node", 2, *example])
    assert_learned(imgnorm.load(tmp_path / "norm.json"), "pooled", IMAGES / 255)

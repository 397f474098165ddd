"""What each rank does for test_distributed.py: python -m tests.ranks BACKEND RANK SIZE FOLDER."""

import pickle
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sklearn.base import clone

from imgnorm import (
    GroupedNormalizer,
    ImageNetNormalizer,
    MinMaxNormalizer,
    RobustNormalizer,
    ZNormalizer,
)
from imgnorm.distributed import merge_across_ranks
from tests.sources.cases import LEARNERS, unlike_images

IMAGES = unlike_images(np.random.default_rng(0))
OFFSET = (1e4 + np.random.default_rng(0).standard_normal((7, 2, 8, 8))).astype(np.float32)
SITES = np.array(["a", *"ab" * len(IMAGES)])[: len(IMAGES)]  # rank 0 sees only the first


def normalizers(rank, size, device):
    """For each case, what this rank brings."""

    def shard(X):
        return torch.from_numpy(np.split(X, range(1, size))[rank]).to(device)

    sites = np.split(SITES, range(1, size))[rank]
    grouped = GroupedNormalizer(ZNormalizer(n_threads=rank + 1))
    pitfall = np.array([4.0] if rank else [0.0, 0.0, 0.0]).reshape(-1, 1, 1, 1)
    # The errors come first, so that the other cases show that the group is still in step.
    cases = {
        "classes": (MinMaxNormalizer if rank else ZNormalizer)().fit(IMAGES),
        "parameters": ZNormalizer(ddof=rank).fit(IMAGES),
        "channels": ZNormalizer().fit(IMAGES[:, rank:]),
        "no normaliser": None if rank else ZNormalizer().fit(IMAGES),
        "unpicklable": ZNormalizer(nodata=(lambda: 0) if rank else None),
        "no data": ZNormalizer(),
        "pitfall": ZNormalizer().fit(pitfall),
        "offset": ZNormalizer(n_threads=rank + 1).fit(shard(OFFSET)),
        "nothing to learn": ImageNetNormalizer(),
        "median": RobustNormalizer().fit(shard(IMAGES)),
        "groups": clone(grouped).fit(shard(IMAGES), groups=sites),
        "rank 0 has no group": grouped.fit(IMAGES, groups=SITES) if rank else grouped,
    }
    for name, make in LEARNERS.items():
        cases["uneven", name] = make().fit(shard(IMAGES))
        cases["rank 0 unfitted", name] = make().fit(IMAGES) if rank else make()
        cases["rank 1 empty", name] = make().partial_fit(IMAGES[:0] if rank else IMAGES)
    return cases


def outcome(normalizer, group=None):
    try:
        return merge_across_ranks(normalizer, group)
    except (TypeError, ValueError) as error:
        return error


def main(backend, rank, size, folder):
    device = "cpu"
    if backend == "nccl":
        torch.cuda.set_device(rank)
        device = "cuda"
    meeting = (folder / "meeting").as_uri()
    dist.init_process_group(backend, meeting, timedelta(minutes=2), size, rank)
    cases = normalizers(rank, size, device)
    outcomes = {case: outcome(normalizer) for case, normalizer in cases.items()}
    outcomes["original"] = cases["pitfall"]
    outcomes["subgroup"] = outcome(cases["pitfall"], dist.new_group([size - 1]))
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))

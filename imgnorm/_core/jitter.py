"""Random changes of contrast, illumination and mirroring, and the generator that draws them."""

import os
import sys
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.formula import JitterDraws


class Jitter(NamedTuple):
    """The limits of the random changes. ``mirror`` is False, True or "random"."""

    max_contrast: float
    max_illumination: float
    mirror: bool | str

    def from_uniform(self, uniform: Array) -> JitterDraws:
        """Turn ``(3, N)`` numbers that are uniform in 0..1 into the draws for N images."""
        contrast = 1 + (1 - 2 * uniform[0]) * self.max_contrast
        illumination = (1 - 2 * uniform[1]) * self.max_illumination
        mirror = None
        if self.mirror == "random":
            mirror = uniform[2] < 0.5
        elif self.mirror:
            mirror = uniform[2] < 2  # all True, as an array or a tensor on the same device
        return JitterDraws(contrast, illumination, mirror)


def generator_for_call(seed: int, call: int) -> np.random.Generator:
    """Return a generator that differs for each call, distributed process and DataLoader worker.

    Workers start each epoch from the same copy of a normaliser. Without their own seed, they would
    all repeat the same draws in every epoch.
    """
    return np.random.default_rng([seed, call, _distributed_rank(), _worker_seed()])


def _worker_seed() -> int:
    """Return a positive seed inside a DataLoader's worker, and 0 anywhere else."""
    data: Any = sys.modules.get("torch.utils.data")
    if not hasattr(data, "get_worker_info"):
        return 0
    worker = data.get_worker_info()
    if worker is None:
        return 0
    return worker.seed + 1


def _distributed_rank() -> int:
    """Return this process's rank in distributed training, or 0 if there is none."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank()
    # A spawned worker has no process group, but it inherits the launcher's environment.
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0

"""Drawing jitter that differs between calls, workers, epochs and ranks, yet repeats by seed."""

import os
import sys
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.formula import Draws


class Jitter(NamedTuple):
    max_contrast: float
    max_illumination: float
    mirror: bool | str

    def from_uniform(self, uniform: Array) -> Draws:
        """From ``(3, N)`` numbers that are uniform in 0..1."""
        mirror = None
        if self.mirror:
            mirror = uniform[2] < (0.5 if self.mirror == "random" else 2)
        return Draws(
            1 + (1 - 2 * uniform[0]) * self.max_contrast,
            (1 - 2 * uniform[1]) * self.max_illumination,
            mirror,
        )


def generator_for_call(seed: int, call: int) -> np.random.Generator:
    """Workers start each epoch from the same copy of a normaliser, so their own seed joins in."""
    data: Any = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if hasattr(data, "get_worker_info") else None
    return np.random.default_rng([seed, call, _rank(), 0 if worker is None else worker.seed + 1])


def _rank() -> int:
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank()
    rank = os.environ.get("RANK", "")  # all that a spawned worker knows of it
    return int(rank) if rank.isdecimal() else 0

"""Combining what the ranks of ``torch.distributed`` have learned."""

import pickle
from typing import Any, TypeVar

import torch.distributed

from imgnorm._estimators.base import Transformer, merge_in_order

__all__ = ["merge_across_ranks"]

Normalizer = TypeVar("Normalizer", bound=Transformer)


def merge_across_ranks(normalizer: Normalizer, group: Any = None) -> Normalizer:
    """Merge every rank's normaliser. Each rank of the group must call this.

    ``DistributedSampler`` repeats samples to even out the ranks, which would count them twice.
    Give each rank ``Subset(dataset, range(rank, len(dataset), world_size))`` instead.
    To merge again later, go on fitting the rank's own normaliser and not the result, which holds
    every rank's data already.

    Parameters
    ----------
    normalizer : normaliser
        This rank's. It may be unfitted, if the rank had no data. It is not changed.
    group : ProcessGroup, default=None
        By default, all ranks. With NCCL, call ``torch.cuda.set_device`` first.

    Returns
    -------
    normaliser
        With the same statistics on every rank, and this rank's own ``device`` and the like.
        If the normalisers are unlike, every rank raises the same error.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise RuntimeError(
            "torch.distributed is not initialised. Call init_process_group first, or in one "
            "process use normalizer.merge(*others)."
        )
    if torch.distributed.get_rank(group) < 0:
        raise ValueError("This rank is not in the group. Call it only on the ranks that are.")

    # A rank that raised before the exchange would leave the others waiting, so it sends its error.
    message: bytes | str
    try:
        if not isinstance(normalizer, Transformer):
            raise TypeError(f"expected one of imgnorm's normalisers, but got {normalizer!r:.80}")
        message = pickle.dumps(normalizer)
    except Exception as error:
        message = str(error)
    messages: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(messages, message, group)
    for rank, received in enumerate(messages):
        if isinstance(received, str):
            raise TypeError(f"Rank {rank} has nothing to merge: {received}.")

    return merge_in_order(normalizer, list(map(pickle.loads, messages)))

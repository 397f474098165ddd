"""Counting a tensor's values on its device, so that only the tables travel to the host."""

import numpy as np
import torch

from imgnorm._backends.host import view_as_array
from imgnorm._backends.torch import devices, plain
from imgnorm._core.dtypes import NARROW_TYPES, type_name
from imgnorm._core.histogram import MAX_KEYS, Counts, Histogram
from imgnorm._core.pixels import Pixels, split


@torch.no_grad()
def histogram(pixels: Pixels, nodata: float | None, weights: np.ndarray | None) -> Histogram:
    values = pixels.values
    factors = None if weights is None else values.new_tensor(weights, dtype=torch.float64)
    tables = []
    for c in range(values.shape[1]):
        channel = pixels.select((slice(None), slice(c, c + 1)))
        table = Counts.of_values(np.empty(0))
        for index in split(channel.values.shape, devices.block_size(values.device)):
            own = None if factors is None else factors[index[0]]
            table = table.merge(_count(channel.select(index), nodata, own, table.shift))
        tables.append(table)
    return Histogram(tuple(tables))


def _count(block: Pixels, nodata: float | None, factors: torch.Tensor | None, shift: int) -> Counts:
    """With at least ``shift`` bits dropped, as the table that this one will join has."""
    x = block.values
    if x.dtype == torch.uint8 and factors is block.missing is block.valid is None:
        tally = view_as_array(torch.bincount(x.flatten())).astype(np.float64)
        seen = np.flatnonzero((tally > 0) & (np.arange(len(tally)) != nodata))
        return Counts.of_values(seen, tally[seen])

    floats = x.float() if type_name(x) in NARROW_TYPES else x.double()
    valid = plain.valid_pixels(block, floats, nodata)
    if factors is not None:
        factors = factors.reshape(-1, *[1] * (x.ndim - 1)).expand(x.shape)
        valid &= factors > 0
    bits = (floats[valid].float() + 0.0).view(torch.int32)  # -0 becomes 0
    keys, order = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).sort()  # those of Counts.of_values
    while True:
        distinct, repeats = torch.unique_consecutive(keys >> shift, return_counts=True)
        if len(distinct) <= MAX_KEYS:
            break
        shift += 1
    if factors is not None and len(distinct):
        repeats = torch.segment_reduce(factors[valid][order], "sum", lengths=repeats)
    return Counts(view_as_array(distinct), view_as_array(repeats).astype(np.float64), shift)

# mypy: disable-error-code="no-untyped-def"
"""Tables of moments on the device: ``(groups, parts, C, 6)``, with the fields of ``Moments``."""

import torch
import triton
import triton.language as tl

from imgnorm._backends.torch.kernels.launch import keep_launch

ENOUGH_PROGRAMS = 4096  # to fill a large GPU


@triton.jit
def store_moments(entry, inside, weight, mean, residual, squares, low, high):
    fields = (weight, mean, residual, squares, low, high)
    for field in tl.static_range(6):
        tl.store(entry + field, fields[field].to(tl.float64), inside)


@triton.jit(do_not_specialize=["n_parts", "n_channels"])
def pool_kernel(table, pooled, n_parts, n_channels, BLOCK: tl.constexpr):
    """As ``Moments.pool``. Each program pools the parts of one channel of one group."""
    program = tl.program_id(0).to(tl.int64)
    own = table + (program // n_channels * n_parts * n_channels + program % n_channels) * 6
    zeros = tl.zeros((BLOCK,), tl.float64)

    weights, totals, low, high = zeros, zeros, zeros + float("inf"), zeros - float("inf")
    done = 0
    while done < n_parts:
        part = done + tl.arange(0, BLOCK)
        entry, inside = own + part.to(tl.int64) * n_channels * 6, part < n_parts
        weight = tl.load(entry, inside, 0)
        weights += weight
        totals += weight * (tl.load(entry + 1, inside, 0) + tl.load(entry + 2, inside, 0))
        low = tl.minimum(low, tl.load(entry + 4, inside, float("inf")))
        high = tl.maximum(high, tl.load(entry + 5, inside, float("-inf")))
        done += BLOCK
    count = tl.sum(weights)
    mean = tl.sum(totals) / tl.maximum(count, 1.0)

    totals, squares = zeros, zeros
    done = 0
    while done < n_parts:
        part = done + tl.arange(0, BLOCK)
        entry, inside = own + part.to(tl.int64) * n_channels * 6, part < n_parts
        weight = tl.load(entry, inside, 0)
        offset = (tl.load(entry + 1, inside, 0) - mean) + tl.load(entry + 2, inside, 0)
        totals += weight * offset
        squares += tl.load(entry + 3, inside, 0) + weight * offset * offset
        done += BLOCK
    residual = tl.sum(totals) / tl.maximum(count, 1.0)
    spread = tl.sum(squares) - count * residual * residual
    spread = tl.where(spread < 0, 0.0, spread)
    store_moments(
        pooled + program * 6, None, count, mean, residual, spread, tl.min(low), tl.max(high)
    )


def pool(table: torch.Tensor) -> torch.Tensor:
    """From a contiguous table to ``(groups, C, 6)``."""
    n_groups, n_parts, n_channels, _ = table.shape
    pooled = table.new_empty((n_groups, n_channels, 6))
    num_warps, block = (1, 32) if n_parts <= 128 else (8, 256)
    keep_launch(
        pool_kernel,
        n_groups * n_channels,
        num_warps,
        n_parts=n_parts,
        n_channels=n_channels,
        BLOCK=block,
    )(table, pooled)
    return pooled


def cut_into_parts(n_steps: int, n_runs: int, longest: int) -> tuple[int, int]:
    """How many parts a run has, and how many steps each."""
    wanted = max(triton.cdiv(ENOUGH_PROGRAMS, n_runs), triton.cdiv(n_steps, longest))
    each = triton.cdiv(n_steps, wanted)
    return triton.cdiv(n_steps, each), each

"""Plain torch operations, which run on any device, carry gradients and can be exported."""

import math
from typing import Any

import numpy as np
import torch

from imgnorm._backends.host import view_as_array
from imgnorm._backends.torch import devices
from imgnorm._backends.torch.devices import Terms, widest_float
from imgnorm._core import arrays
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import INTEGER_RANGES, type_name
from imgnorm._core.formula import Formula, PerImageMethod, PerImageScaling
from imgnorm._core.histogram import CUT_BITS, MAGNITUDE, MAX_KEYS, Counts, Histogram, flip_negatives
from imgnorm._core.pixels import Pixels, split


def apply(pixels: Pixels, affine: Affine, terms: Terms, target: str) -> torch.Tensor:
    x = pixels.values.to(terms.table.dtype)
    valid = None
    # NaN would come through the arithmetic by itself, but would spoil the terms' gradients.
    if affine.fills or pixels.missing is not None or terms.table.requires_grad:
        valid = valid_pixels(pixels, x, affine.nodata)
        x = torch.where(valid, x, 0.0)
    if affine.order is not None:
        x = _reorder(x, affine.order)
        valid = None if valid is None else _reorder(valid, affine.order)

    pixel_axes = (1,) * (x.ndim - 2)
    centre, gain, bias, low, high = terms.table.reshape(*terms.table.shape, *pixel_axes).unbind()
    y = x - centre
    image = affine.cropped(terms.image, x.shape[2:])
    upper, lower = (0.0, 0.0) if image is None else image.unbind()
    if affine.centre_image is not None:
        y = (y - upper) - lower
    y = y * gain + bias
    if affine.bias_image is not None:
        y = (y + lower) + upper
    if affine.clip is not None:
        y = torch.where(y < low, low, torch.where(y > high, high, y))
    if valid is not None:
        y = torch.where(valid, y, y.new_full((), affine.fill))
    if terms.mirror is not None:
        y = torch.where(terms.mirror.reshape(-1, 1, *pixel_axes), y.flip(-1), y)

    if target in INTEGER_RANGES:
        y = torch.where(y.isnan(), 0.0, y).clamp(*arrays.saturation_limits(target)).round()
    return y.to(getattr(torch, target))


def _reorder(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """Without an index tensor, which would have to be sent, and in the same memory format."""
    if order == tuple(range(len(order)))[::-1]:
        return x.flip(1)
    return torch.empty_like(x).copy_(torch.stack([x[:, channel] for channel in order], 1))


def valid_pixels(pixels: Pixels, floats: torch.Tensor, nodata: float | None) -> torch.Tensor:
    valid = floats == floats
    if nodata is not None:
        # Unsigned tensors lack most comparisons, and the largest integers are no floats.
        exact = pixels.values.dtype in (torch.int32, torch.int64)
        valid = valid & ((pixels.values != nodata) if exact else (floats != float(nodata)))
    if pixels.missing is not None:
        valid = valid & ~pixels.missing
    if pixels.valid is not None:
        valid = valid & pixels.valid
    return valid


def _widened(pixels: Pixels, nodata: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The pixels in the widest float, with 0 for the missing ones, and which are valid."""
    x = pixels.values.to(widest_float(pixels.values.device))
    valid = valid_pixels(pixels, x, nodata)
    return torch.where(valid, x, 0.0), valid


def moments(pixels: Pixels, nodata: float | None) -> torch.Tensor:
    """The fields of ``Moments``, as ``(6, N, C)``."""
    x, valid = _widened(pixels, nodata)
    return torch.stack(_moments(x[..., None].flatten(2), valid[..., None].flatten(2)))


def _moments(x: torch.Tensor, valid: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Along the last axis, in two passes. The second also finds what the first lost."""
    count = valid.sum(-1).to(x.dtype)
    divisor = count.clamp(min=1)
    mean = x.sum(-1) / divisor
    deviations = torch.where(valid, x - mean[..., None], 0.0)
    residual = deviations.sum(-1) / divisor
    squares = ((deviations * deviations).sum(-1) - count * residual * residual).clamp(min=0)
    minimum = torch.where(valid, x, math.inf).amin(-1)
    maximum = torch.where(valid, x, -math.inf).amax(-1)
    return count, mean, residual, squares, minimum, maximum


def pixel_sums(pixels: Pixels, nodata: float | None, weights: torch.Tensor) -> torch.Tensor:
    """The fields of ``PixelSums``, as ``(2, C, ...)``."""
    x, valid = _widened(pixels, nodata)
    weights = weights.reshape(-1, *(1,) * (x.ndim - 1))
    return torch.stack([(valid * weights).sum(0), (x * weights).sum(0)])


def per_image_scaling(
    pixels: Pixels, nodata: float | None, method: PerImageMethod
) -> PerImageScaling:
    x, valid = [part[..., None].flatten(2) for part in _widened(pixels, nodata)]
    if not method.per_channel:
        x, valid = x.flatten(1)[:, None], valid.flatten(1)[:, None]
    fields = _moments(x, valid)
    own, count = measured(*fields), fields[0]
    if not (method.needs_percentiles or method.method == "robust"):
        return own
    ordered = torch.where(valid, x, math.inf).sort(-1).values

    def percentile(percent: float | tuple[float, ...]) -> torch.Tensor:
        return torch.where(count > 0, _percentile(ordered, count, percent), 0.0)

    mean, residual, std, low, high = own
    if method.method == "robust":
        # An infinite mean stays, since that is how infinite pixels are found.
        mean = torch.where(mean.isfinite(), percentile(50), mean)
        residual, std = torch.zeros_like(std), percentile(75) - percentile(25)
    if method.needs_percentiles:
        below, above = [percentile(percent) for percent in method.percentiles]
        low, high = torch.where(below < above, below, low), torch.where(below < above, above, high)
    return PerImageScaling(mean, residual, std, low, high)


def measured(*fields: torch.Tensor) -> PerImageScaling:
    """From the fields of ``Moments``."""
    count, mean, residual, squares, low, high = fields
    varies = (low < high) & (squares > 0)
    mean, residual = torch.where(low == high, low, mean), torch.where(varies, residual, 0.0)
    # The square root has no gradient at 0, so a constant image must not reach it.
    std = torch.where(varies, torch.where(varies, squares / count.clamp(min=1), 1.0).sqrt(), 0.0)
    low, high = torch.where(count > 0, low, 0.0), torch.where(count > 0, high, 0.0)
    return PerImageScaling(mean, residual, std, low, high)


def _fraction(percent: Any, like: torch.Tensor) -> Any:
    """One for each channel is filled in on the device, since sending it would mean waiting."""
    if not isinstance(percent, tuple):
        return percent / 100
    return torch.stack([like.new_full((), each / 100) for each in percent])


def _percentile(ordered: torch.Tensor, count: torch.Tensor, percent: Any) -> torch.Tensor:
    position = ((count - 1).clamp(min=0) * _fraction(percent, count))[..., None]
    below, above = [ordered.gather(-1, rank.long()) for rank in (position.floor(), position.ceil())]
    return (below + (above - below) * (position - position.floor()))[..., 0]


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

    floats = x.float() if type_name(x) in arrays.NARROW_TYPES else x.double()
    valid = valid_pixels(block, floats, nodata)
    if factors is not None:
        factors = factors.reshape(-1, *[1] * (x.ndim - 1)).expand(x.shape)
        valid &= factors > 0
    bits = (floats[valid].double() + 0.0).view(torch.int64)  # -0 becomes 0
    keys, order = flip_negatives(bits >> CUT_BITS).sort()
    changed_bits = (keys[1:] ^ keys[:-1]) & (2 * MAGNITUDE + 1)
    if len(changed_bits) >= MAX_KEYS:  # as in Counts.of_sorted_keys
        shift = max(shift, int(changed_bits.topk(MAX_KEYS).values[-1]).bit_length())
    distinct, repeats = torch.unique_consecutive(keys >> shift, return_counts=True)
    if factors is not None and len(distinct):
        repeats = torch.segment_reduce(factors[valid][order], "sum", lengths=repeats)
    return Counts(view_as_array(distinct), view_as_array(repeats).astype(np.float64), shift)


def refusing_other_types(x: torch.Tensor, formula: Formula) -> torch.Tensor:
    """``x``, behind a check: ``torch.jit.trace`` would use one type's constants for any other."""
    if not torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():  # ONNX inputs have a type
        return x

    def constants(name: str) -> tuple[object, ...]:
        is_auto = formula.units.max_value == "auto" and name in INTEGER_RANGES
        full = {"int32": "uint8", "int64": "uint8"}.get(name, name) if is_auto else None
        return full, formula.options.nodata_in(name) is None

    wrong = [name for name in arrays.INVERSE_TYPES if constants(name) != constants(type_name(x))]
    examples = [torch.empty(0, dtype=getattr(torch, name)) for name in wrong]
    return _refuse(x, examples) if examples else x


@torch.jit.script_if_tracing
def _refuse(x: torch.Tensor, examples: list[torch.Tensor]) -> torch.Tensor:
    for example in examples:
        if x.dtype == example.dtype:
            raise TypeError("This normaliser was traced on another type. Trace it on this one.")
    return x

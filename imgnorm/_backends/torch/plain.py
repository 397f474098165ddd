"""Plain torch operations, which run on any device, carry gradients and can be exported."""

import math
from typing import Any

import numpy as np
import torch

from imgnorm._backends.host import is_exporting, view_as_array
from imgnorm._backends.torch import devices
from imgnorm._backends.torch.devices import Terms, widest_float
from imgnorm._core import arrays
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import INTEGER_RANGES, type_name
from imgnorm._core.formula import Formula, PerImageMethod, PerImageScaling
from imgnorm._core.histogram import CUT_BITS, MAGNITUDE, MAX_KEYS, Counts, Histogram, flip_negatives
from imgnorm._core.pixels import Pixels, split


def apply(pixels: Pixels, affine: Affine, terms: Terms, target: str) -> torch.Tensor:
    """Return ``(x - centre) * gain + bias`` as a new tensor. ``Affine`` lists the steps."""
    x = pixels.values.to(terms.table.dtype)
    valid = None
    # NaN would come through the arithmetic by itself, but would spoil the terms' gradients.
    if affine.fills or pixels.missing is not None or terms.table.requires_grad:
        valid = valid_pixels(pixels, x, affine.nodata)
        x = torch.where(valid, x, 0.0)
    if affine.order is not None:
        x = _reorder(x, affine.order)
        if valid is not None:
            valid = _reorder(valid, affine.order)

    pixel_axes = (1,) * (x.ndim - 2)
    table = terms.table.reshape(*terms.table.shape, *pixel_axes)
    # ONNX Runtime's quantisation would round the whole table to 8 bits for unbind, and both factors
    # of a product. It leaves an index and a quotient alone.
    centre, gain, bias, low, high = [table[row] for row in range(5)]
    y = x - centre
    image = affine.cropped(terms.image, x.shape[2:])
    if image is not None:
        image_rounded = image[0]
        image_remainder = image[1]
    if affine.centre_image is not None:
        y = (y - image_rounded) - image_remainder
    y = y / torch.div(1.0, gain) if is_exporting() else y * gain
    y = y + bias
    if affine.bias_image is not None:
        y = (y + image_remainder) + image_rounded
    if affine.clip is not None:
        y = torch.where(y < low, low, torch.where(y > high, high, y))
    if valid is not None:
        y = torch.where(valid, y, y.new_full((), affine.fill))
    if terms.mirror is not None:
        y = torch.where(terms.mirror.reshape(-1, 1, *pixel_axes), y.flip(-1), y)

    if target in INTEGER_RANGES:
        y = torch.where(y.isnan(), affine.integer_for_nan, y)
        y = y.clamp(*arrays.saturation_limits(target)).round()
    return y.to(getattr(torch, target))


def _reorder(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """Return the channels in the given order, in the same memory format.

    Indexing would be shorter, but its index would have to be sent to the device.
    """
    if order == tuple(range(len(order)))[::-1]:
        return x.flip(1)
    reordered = torch.stack([x[:, channel] for channel in order], 1)
    if is_exporting():  # ONNX has no memory format, and no operator for this copy
        return reordered
    return torch.empty_like(x).copy_(reordered)


def valid_pixels(pixels: Pixels, floats: torch.Tensor, nodata: float | None) -> torch.Tensor:
    """Return where pixels are neither NaN, nodata nor masked. ``floats`` is their float copy."""
    valid = floats == floats
    if nodata is not None:
        if pixels.values.dtype in (torch.int32, torch.int64):  # floats would round large values
            valid = valid & (pixels.values != nodata)
        else:  # compare the floats, since unsigned tensors lack most comparisons
            valid = valid & (floats != float(nodata))
    if pixels.missing is not None:
        valid = valid & ~pixels.missing
    if pixels.valid is not None:
        valid = valid & pixels.valid
    return valid


def _widened(pixels: Pixels, nodata: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pixels in the widest float, with 0 for missing ones, and where they are valid."""
    x = pixels.values.to(widest_float(pixels.values.device))
    valid = valid_pixels(pixels, x, nodata)
    return torch.where(valid, x, 0.0), valid


def _flatten_pixels(tensor: torch.Tensor) -> torch.Tensor:
    """Reshape ``(N, C, ...)`` to ``(N, C, pixels)``, even if it has no pixel axes."""
    return tensor[..., None].flatten(2)


def moments(pixels: Pixels, nodata: float | None) -> torch.Tensor:
    """Return the fields of ``Moments``, as ``(6, N, C)``."""
    x, valid = _widened(pixels, nodata)
    return torch.stack(_moments(_flatten_pixels(x), _flatten_pixels(valid)))


def _moments(x: torch.Tensor, valid: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the fields of ``Moments`` along the last axis. ``x`` is 0 where it is not valid.

    The first pass finds the mean. The second sums the squares about it, and also finds the
    residual, which is what rounding took from that mean.
    """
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
    """Return the fields of ``PixelSums``, as ``(2, C, ...)``."""
    x, valid = _widened(pixels, nodata)
    weights = weights.reshape(-1, *(1,) * (x.ndim - 1))
    return torch.stack([(valid * weights).sum(0), (x * weights).sum(0)])


def per_image_scaling(
    pixels: Pixels, nodata: float | None, method: PerImageMethod
) -> PerImageScaling:
    """Measure what the method needs of each image. An image without valid pixels gets zeros."""
    x, valid = _widened(pixels, nodata)
    x = _flatten_pixels(x)
    valid = _flatten_pixels(valid)
    if not method.per_channel:
        x = x.flatten(1)[:, None]
        valid = valid.flatten(1)[:, None]
    fields = _moments(x, valid)
    scaling = scaling_from_moments(*fields)
    if not (method.needs_percentiles or method.method == "robust"):
        return scaling

    count = fields[0]
    ordered = torch.where(valid, x, math.inf).sort(-1).values  # missing pixels come last

    def percentile(percent: float | tuple[float, ...]) -> torch.Tensor:
        return torch.where(count > 0, _percentile(ordered, count, percent), 0.0)

    centre, residual, spread, low, high = scaling
    if method.method == "robust":
        # An infinite mean stays, since that is how infinite pixels are found.
        centre = torch.where(centre.isfinite(), percentile(50), centre)
        residual = torch.zeros_like(spread)
        spread = percentile(75) - percentile(25)
    if method.needs_percentiles:
        lower = percentile(method.percentiles[0])
        upper = percentile(method.percentiles[1])
        # Equal percentiles would flatten the image, so then its extremes stand in.
        differ = lower < upper
        low = torch.where(differ, lower, low)
        high = torch.where(differ, upper, high)
    return PerImageScaling(centre, residual, spread, low, high)


def scaling_from_moments(*fields: torch.Tensor) -> PerImageScaling:
    """Turn the fields of ``Moments`` into each image's mean, std and extremes."""
    count, mean, residual, squares, low, high = fields
    varies = (low < high) & (squares > 0)
    mean = torch.where(low == high, low, mean)  # a constant image must become exactly 0
    residual = torch.where(varies, residual, 0.0)
    # The square root has no gradient at 0, so a constant image must not reach it.
    variance = torch.where(varies, squares / count.clamp(min=1), 1.0)
    std = torch.where(varies, variance.sqrt(), 0.0)
    low = torch.where(count > 0, low, 0.0)
    high = torch.where(count > 0, high, 0.0)
    return PerImageScaling(mean, residual, std, low, high)


def _as_fraction(percent: Any, like: torch.Tensor) -> Any:
    """Divide a percentage by 100. A tuple, with one for each channel, becomes a tensor."""
    if not isinstance(percent, tuple):
        return percent / 100
    # The tensor is filled on the device, because sending it there would mean waiting.
    return torch.stack([like.new_full((), each / 100) for each in percent])


def _percentile(ordered: torch.Tensor, count: torch.Tensor, percent: Any) -> torch.Tensor:
    """Interpolate a percentile of the first ``count`` values of each sorted row, as NumPy does."""
    last_rank = (count - 1).clamp(min=0)
    position = (last_rank * _as_fraction(percent, count))[..., None]
    below = ordered.gather(-1, position.floor().long())
    above = ordered.gather(-1, position.ceil().long())
    return (below + (above - below) * (position - position.floor()))[..., 0]


@torch.no_grad()
def histogram(pixels: Pixels, nodata: float | None, weights: np.ndarray | None) -> Histogram:
    """Count the valid pixels of each channel on their device, each with its image's weight."""
    values = pixels.values
    factors = None if weights is None else values.new_tensor(weights, dtype=torch.float64)
    tables = []
    for c in range(values.shape[1]):
        channel = pixels.select((slice(None), slice(c, c + 1)))
        table = Counts.of_values(np.empty(0))
        for index in split(channel.values.shape, devices.block_size(values.device)):
            block_weights = None if factors is None else factors[index[0]]
            table = table.merge(_count(channel.select(index), nodata, block_weights, table.shift))
        tables.append(table)
    return Histogram(tuple(tables))


def _count(block: Pixels, nodata: float | None, weights: torch.Tensor | None, shift: int) -> Counts:
    """Count one block by sorting it, so that only the table has to travel to the host.

    The keys lose at least ``shift`` bits, as those of the table that this one will join have.
    ``_core/histogram.py`` explains keys.
    """
    x = block.values
    has_extras = any(extra is not None for extra in (weights, block.missing, block.valid))
    if x.dtype == torch.uint8 and not has_extras:  # bytes can be counted without sorting
        tally = view_as_array(torch.bincount(x.flatten())).astype(np.float64)
        seen = np.flatnonzero((tally > 0) & (np.arange(len(tally)) != nodata))
        return Counts.of_values(seen, tally[seen])

    floats = x.float() if type_name(x) in arrays.NARROW_TYPES else x.double()
    valid = valid_pixels(block, floats, nodata)
    if weights is not None:
        weights = weights.reshape(-1, *[1] * (x.ndim - 1)).expand(x.shape)
        valid &= weights > 0
    bits = (floats[valid].double() + 0.0).view(torch.int64)  # -0 becomes 0
    keys, order = flip_negatives(bits >> CUT_BITS).sort()
    # Two neighbouring keys stay distinct until their highest differing bit is dropped. So the
    # MAX_KEYS-th largest difference says how many bits must go, as in Counts.of_sorted_keys.
    changed_bits = (keys[1:] ^ keys[:-1]) & (2 * MAGNITUDE + 1)
    if len(changed_bits) >= MAX_KEYS:
        largest_to_merge = int(changed_bits.topk(MAX_KEYS).values[-1])
        shift = max(shift, largest_to_merge.bit_length())
    distinct, repeats = torch.unique_consecutive(keys >> shift, return_counts=True)
    if weights is not None and len(distinct):
        repeats = torch.segment_reduce(weights[valid][order], "sum", lengths=repeats)
    return Counts(view_as_array(distinct), view_as_array(repeats).astype(np.float64), shift)


def refusing_other_types(x: torch.Tensor, formula: Formula) -> torch.Tensor:
    """Return ``x``, and under ``torch.jit.trace`` record a check of its type in the graph.

    A trace holds the constants for one type, and would silently apply them to any other.
    """
    if not torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():  # ONNX inputs have a type
        return x

    def constants(name: str) -> tuple[object, ...]:
        """Return all that the constants owe to the input's type. Types that agree may mix."""
        scaled_as = None
        if formula.units.max_value == "auto" and name in INTEGER_RANGES:
            scaled_as = "uint8" if name in ("int32", "int64") else name
        return scaled_as, formula.options.nodata_in(name) is None

    wrong = [name for name in arrays.INVERSE_TYPES if constants(name) != constants(type_name(x))]
    if not wrong:
        return x
    return _refuse_types_of(x, [torch.empty(0, dtype=getattr(torch, name)) for name in wrong])


@torch.jit.script_if_tracing
def _refuse_types_of(x: torch.Tensor, examples: list[torch.Tensor]) -> torch.Tensor:
    """Raise if ``x`` has the type of any example. This is scripted, so a trace keeps its test."""
    for example in examples:
        if x.dtype == example.dtype:
            raise TypeError("This normaliser was traced on another type. Trace it on this one.")
    return x

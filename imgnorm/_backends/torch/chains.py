"""Applying a ``Chain`` to tensors, and measuring a covariance, in plain torch operations.

The steps are computed in the device's widest float. That keeps them exact without reading any
constant, which would wait for the device, and is out of the reach of TF32 and autocast.
"""

from collections.abc import Callable

import numpy as np
import torch

from imgnorm._backends.host import is_exporting, is_tracked, view_as_array
from imgnorm._backends.torch import curves, devices, plain
from imgnorm._backends.torch.operations import apply_tracked
from imgnorm._core.arrays import Array, type_name
from imgnorm._core.chain import Chain
from imgnorm._core.covariance import Covariance
from imgnorm._core.distributions import FLOAT64_TOLERANCE
from imgnorm._core.pixels import Pixels, split
from imgnorm._core.stretch import PerChannel, Stretch


def write(pixels: Pixels, chain: Chain, out: Array, device: torch.device) -> None:
    """Compute on ``device`` a few images at a time, and write to an array or a tensor."""
    if 0 in out.shape:
        return
    uncut_axes = [1] if chain.treats_pixels_alike else range(1, out.ndim)
    for index in split(out.shape, devices.block_size(device), uncut_axes):
        block, _ = devices.send_block(pixels.select(index), chain.first.nodata, device)
        result = apply(block, chain.select(index[0]), type_name(out))
        out[index] = view_as_array(result) if isinstance(out, np.ndarray) else result


def apply(pixels: Pixels, chain: Chain, target: str) -> torch.Tensor:
    """Return the result as a new tensor, by operations that autograd and tracers can follow."""
    source = type_name(pixels.values)
    real = "float64" if devices.has_float64(pixels.values.device) else "float32"
    x = apply_tracked(pixels, chain.first, source, real)
    if chain.is_inverse:
        x = _undo_steps(x, chain)
    else:
        x = _apply_steps(x, chain, FLOAT64_TOLERANCE if source == "float64" else 0.0)
    return apply_tracked(Pixels(x), chain.last, real, target)


def _apply_steps(x: torch.Tensor, chain: Chain, tolerance: float) -> torch.Tensor:
    if chain.stretches is not None:
        x = _by_stretch(x, chain.stretches, _stretch)
    if chain.quantiles is not None:
        levels = _constant(chain, "levels", chain.quantiles.levels, x)
        shares = _constant(chain, "shares", chain.quantiles.shares, x)
        if chain.matches_each_image:
            x = _match(x, chain, chain.quantiles.method, levels, shares)
        else:
            rows = curves.to_shares(_as_rows(x), levels, shares, tolerance)
            if chain.quantiles.method == "normal":
                rows = curves.to_normal(rows, curves.NDTRI_POLYNOMIAL)
            x = _as_images(rows, x)
    if chain.mixing is not None:
        centre = _constant(chain, "centre", chain.mixing.centre, x)
        matrix = _constant(chain, "matrix", chain.mixing.matrix, x)
        x = _as_images(matrix @ (_as_rows(x) - centre[:, None]), x)
    return x


def _undo_steps(y: torch.Tensor, chain: Chain) -> torch.Tensor:
    if chain.mixing is not None:
        centre = _constant(chain, "centre", chain.mixing.centre, y)
        matrix = _constant(chain, "matrix", chain.mixing.matrix, y)
        # inv_ex does not check its result, which would wait for the device.
        unmixing = torch.linalg.inv_ex(matrix).inverse
        y = _as_images(unmixing @ _as_rows(y) + centre[:, None], y)
    if chain.quantiles is not None:
        levels = _constant(chain, "levels", chain.quantiles.levels, y)
        shares = _constant(chain, "shares", chain.quantiles.shares, y)
        rows = _as_rows(y)
        if chain.quantiles.method == "normal":
            rows = curves.from_normal(rows)
        y = _as_images(curves.interpolate(rows, shares, levels), y)
    if chain.stretches is not None:
        y = _by_stretch(y, chain.stretches, _unstretch)
    return y


def _stretch(x: torch.Tensor, stretch: Stretch) -> torch.Tensor:
    """Apply a stretch's curve, in the form of call that ``_by_stretch`` makes."""
    return curves.stretch(x, stretch.name, stretch.scale, stretch.floor)


def _unstretch(y: torch.Tensor, stretch: Stretch) -> torch.Tensor:
    """Undo a stretch's curve, in the form of call that ``_by_stretch`` makes."""
    return curves.unstretch(y, stretch.name, stretch.scale)


def _by_stretch(
    x: torch.Tensor,
    stretches: PerChannel,
    function: Callable[[torch.Tensor, Stretch], torch.Tensor],
) -> torch.Tensor:
    """Call the function on each channel with its stretch, or once if all channels share one."""
    shared = stretches[0]
    if shared is not None and all([stretch is shared for stretch in stretches]):  # noqa: C419
        return function(x, shared)
    channels = []
    for channel, stretch in zip(x.unbind(1), stretches, strict=True):
        channels.append(channel if stretch is None else function(channel, stretch))
    return torch.stack(channels, 1)


def _match(
    x: torch.Tensor, chain: Chain, method: str, levels: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """Match one channel at a time, so that all the images share its row of the table."""
    if 0 in x.shape:
        return x
    mask = chain.valid
    if isinstance(mask, np.ndarray):
        mask = torch.from_numpy(mask.copy())
    order = chain.first.order or range(x.shape[1])

    channels = []
    for channel, input_channel in enumerate(order):
        rows = x[:, channel, ..., None].flatten(1)
        valid = rows == rows
        if mask is not None:
            valid = valid & mask[:, input_channel].to(x.device).reshape(rows.shape)
        table = [each[channel].expand(rows.shape[0], -1) for each in (levels, shares)]
        channels.append(curves.match(rows, valid, method, *table))
    return torch.stack(channels, 1).reshape(x.shape)


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    """Return the pixels of all the images with a row for each channel."""
    return x.transpose(0, 1).flatten(1)


def _as_images(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undo ``_as_rows``, to the shape and the memory order of ``like``."""
    images = rows.reshape(like.transpose(0, 1).shape).transpose(0, 1)
    if is_exporting():  # ONNX has no memory order, and no operator for this copy
        return images
    return torch.empty_like(like).copy_(images)


def _constant(chain: Chain, name: str, array: Array, like: torch.Tensor) -> torch.Tensor:
    """Return one of the chain's arrays on the device of ``like``. It is sent only once."""
    if not isinstance(array, np.ndarray):
        return devices.send_constant(array.to(like.dtype), like.device)
    if is_tracked():  # a constant that is made under a tracer belongs to its graph
        return torch.tensor(array, dtype=like.dtype, device=like.device)
    by_stream = chain.prepared.setdefault((name, like.device), {})
    return devices.cached_array(array, by_stream, like.device)


@torch.no_grad()
def covariance(
    pixels: Pixels,
    nodata: float | None,
    weights: np.ndarray | None,
    shift: np.ndarray,
    device: torch.device,
) -> Covariance:
    """Measure the pixels that are valid in every channel. ``shift`` must be near their mean."""
    n_images, n_channels = pixels.values.shape[:2]
    real = devices.widest_float(device)
    centre = torch.tensor(shift, dtype=real, device=device)
    image_weights = torch.ones(n_images, dtype=real, device=device)
    if weights is not None:
        image_weights = torch.tensor(weights, dtype=real, device=device)

    totals = centre.new_zeros(2)  # of the pixels, and of their weights
    sums = centre.new_zeros(n_channels)
    products = centre.new_zeros((n_channels, n_channels))
    for index in split(pixels.values.shape, devices.block_size(device)):
        block, nodata_left = devices.send_block(pixels.select(index), nodata, device)
        x = block.values.to(real)
        is_valid = _as_rows(plain.valid_pixels(block, x, nodata_left)).all(0)
        factors = (is_valid.reshape(len(x), -1) * image_weights[index[0], None]).flatten()
        rows = torch.where(factors > 0, _as_rows(x) - centre[:, None], 0.0)
        totals += torch.stack([(factors > 0).sum().to(real), factors.sum()])
        sums += rows @ factors
        products += (rows * factors) @ rows.T

    n_pixels, weight = totals.tolist()
    arrays = [view_as_array(tensor).astype(np.float64) for tensor in (centre, sums, products)]
    return Covariance.of_sums(int(n_pixels), weight, *arrays)

"""The steps of a plain module that look at a tensor's type or shape.

torch.fx cannot follow such a branch, so each function is wrapped, and fx records a call to it.
TorchScript compiles them, and reads no global variables. Axes count from the right, so that one
image is taken as a batch is. They become positive before a permutation, since the ONNX exporter
that traces would write negative ones into the graph.
"""

import torch

from imgnorm._backends.torch import curves

# Up to this many channels are mixed one at a time, which takes a pass over the pixels for each.
_MAX_CHANNELS_MIXED_IN_TURN = 8


@torch.fx.wrap
def for_type_of(x: torch.Tensor, constants: torch.Tensor) -> torch.Tensor:
    """Pick the constants for floats, for 8 bits or for 16 bits, as ``max_value="auto"`` does."""
    if x.is_floating_point() or x.dtype == torch.bool:
        return constants[0]
    if x.dtype == torch.uint8 or x.dtype == torch.int32 or x.dtype == torch.int64:
        return constants[1]
    if x.element_size() == 2 and not x.is_signed():  # TorchScript has no name for uint16.
        return constants[2]
    raise ValueError("max_value='auto' cannot tell full brightness in this type. Give a number.")


@torch.fx.wrap
def for_groups(positions: torch.Tensor, constants: torch.Tensor) -> torch.Tensor:
    """Pick each image's constants by the position of its group."""
    if positions.dim() == 0:  # Torch would read a scalar index, and so wait for its device.
        return constants[positions.unsqueeze(0)][0]
    return constants[positions]


@torch.fx.wrap
def is_missing(x: torch.Tensor, nodata: list[float]) -> torch.Tensor:
    """Find the values that are NaN or one of ``nodata``."""
    if not x.is_floating_point():
        x = x.float()  # Otherwise a value that the type cannot hold would wrap around.
    missing = x.isnan()
    for value in nodata:
        missing = missing | (x == value)
    return missing


@torch.fx.wrap
def stretched(
    x: torch.Tensor, names: list[str], scales: list[float], floors: list[float], channel_axis: int
) -> torch.Tensor:
    """Apply one stretch to all the channels, or one to each."""
    if len(names) == 1:
        return _stretched(x, names[0], scales[0], floors[0])
    channels = []
    for channel, name in enumerate(names):
        values = x.select(channel_axis, channel)
        channels.append(_stretched(values, name, scales[channel], floors[channel]))
    return torch.stack(channels, channel_axis)


def _stretched(x: torch.Tensor, name: str, scale: float, floor: float) -> torch.Tensor:
    """Apply a stretch. An empty name stands for no stretch, and a NaN for no floor."""
    if name == "":
        return x
    if floor != floor:
        return curves.stretch(x, name, scale, None)
    return curves.stretch(x, name, scale, floor)


@torch.fx.wrap
def to_shares(
    x: torch.Tensor, levels: torch.Tensor, shares: torch.Tensor, channel_axis: int, n_axes: int
) -> torch.Tensor:
    """Return each value's share in its channel's distribution. An image has ``n_axes`` axes.

    The tables are ``(C, K)``, or ``(N, C, K)`` if each image has its own.
    """
    first_axis = x.dim() - n_axes
    # float64 is rounded as the levels were, so that a value still ties with its own level.
    planes = x.float().transpose(x.dim() + channel_axis, first_axis)
    pixels = planes.unsqueeze(-1).flatten(first_axis + 1)

    # Give each channel of each image a row of pixels, and a row of the tables.
    zeros = torch.zeros_like(pixels.narrow(first_axis + 1, 0, 1))
    rows = curves.to_shares(
        pixels.flatten(0, first_axis),
        (levels + zeros).flatten(0, first_axis),
        (shares + zeros).flatten(0, first_axis),
    )
    return rows.reshape_as(planes).transpose(x.dim() + channel_axis, first_axis)


@torch.fx.wrap
def mixed(
    x: torch.Tensor,
    matrix: torch.Tensor,
    channel_axis: int,
    n_axes: int,
    max_in_turn: int = _MAX_CHANNELS_MIXED_IN_TURN,
) -> torch.Tensor:
    """Multiply each pixel's channels by a matrix, ``(C, C)`` or ``(N, C, C)``.

    Autocast and TF32 would round a product of float32 matrices to three digits, and whitening
    magnifies such errors. Neither touches elementwise operations, or float64.
    """
    first_axis = x.dim() - n_axes
    planes = x.transpose(x.dim() + channel_axis, first_axis)
    pixels = planes.unsqueeze(-1).flatten(first_axis + 1)

    n_channels = int(matrix.shape[-1])
    if n_channels > max_in_turn and not x.is_mps:  # MPS has no float64.
        y = (matrix.double() @ pixels.double()).to(x.dtype)
    else:
        y = matrix.narrow(-1, 0, 1) * pixels.narrow(-2, 0, 1)
        for channel in range(1, n_channels):
            y = y + matrix.narrow(-1, channel, 1) * pixels.narrow(-2, channel, 1)
    return y.reshape_as(planes).transpose(x.dim() + channel_axis, first_axis)


@torch.fx.wrap
def permuted(y: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """Put each image's axes in the given order, in contiguous memory."""
    leading = list(range(y.dim() - len(axes)))
    return y.permute(leading + [y.dim() + axis for axis in axes]).contiguous()


@torch.fx.wrap
def in_result_type(y: torch.Tensor, x: torch.Tensor, float_type: torch.dtype) -> torch.Tensor:
    """Give the result the input's type if that is a float, and else ``float_type``."""
    dtype = x.dtype if x.is_floating_point() else float_type
    return y if y.dtype == dtype else y.to(dtype)

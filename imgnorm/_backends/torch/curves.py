"""The steps of a ``Chain`` that are not affine, in plain torch operations.

``cpu/curves.py`` has the same steps in NumPy, and explains them. These carry gradients, never wait
for a device, and can be compiled, scripted and exported to ONNX. NaN stands for a missing pixel.

The functions of distributions take *rows*: pixels as ``(R, pixels)``, with a table ``(R, K)``.
TorchScript reads no global variables, so constants arrive as the defaults of parameters.
"""

import math

import numpy as np
import torch
from scipy.special import ndtri

from imgnorm._core.distributions import EXTREME_SHARE, LANDMARK_TOLERANCE, SMALLEST_SHARE
from imgnorm._core.stretch import DECIBELS

# With this degree, the polynomial that stands in for ndtri is right to 1e-8.
_NDTRI_DEGREE = 20


def stretch(
    x: torch.Tensor, name: str, scale: float, floor: float | None, decibels: float = DECIBELS
) -> torch.Tensor:
    """Apply a stretch. A value outside its domain gives NaN."""
    if floor is not None:
        x = torch.where(x < floor, torch.full_like(x, floor), x)
    if scale != 1:
        x = x / scale

    if name == "asinh":
        is_defined = x == x
    elif name == "sqrt":
        is_defined = x >= 0
    elif name == "log1p":
        is_defined = x > -1
    else:
        is_defined = x > 0
    # The curve must not even see the other values, or their gradients would be NaN.
    x = torch.where(is_defined, x, torch.ones_like(x))

    if name == "asinh":
        y = _asinh(x)
    elif name == "sqrt":
        # The slope at 0 is infinite, and one black pixel would spoil every gradient before it.
        is_zero = x == 0
        y = torch.where(is_zero, torch.zeros_like(x), (x + is_zero.to(x.dtype)).sqrt())
    elif name == "log1p":
        y = x.log1p()
    elif name == "db":
        y = x.log() * decibels
    else:
        y = x.log()
    return torch.where(is_defined, y, torch.full_like(y, math.nan))


def _asinh(x: torch.Tensor) -> torch.Tensor:
    """Return the inverse hyperbolic sine, by operations that ONNX has if it may be needed."""
    if not _may_be_exported():
        return x.asinh()
    # The sign is taken out, since the sum would cancel for large negative values.
    sign = torch.where(x < 0, -torch.ones_like(x), torch.ones_like(x))
    return sign * (sign * x + (x * x + 1).sqrt()).log()


def unstretch(y: torch.Tensor, name: str, scale: float) -> torch.Tensor:
    """Undo a stretch, but for its floor."""
    if name == "asinh":
        return y.sinh() * scale
    if name == "sqrt":
        return y.clamp(min=0).square() * scale
    if name == "log1p":
        return y.expm1() * scale
    if name == "db":
        return (y / DECIBELS).exp() * scale
    return y.exp() * scale


def to_shares(
    x: torch.Tensor, levels: torch.Tensor, shares: torch.Tensor, tolerance: float = 0.0
) -> torch.Tensor:
    """Return each value's share in a distribution. Tied levels give the middle of their shares."""
    above = x
    below = x
    if tolerance != 0:
        above = torch.maximum(x * (1 + tolerance), x * (1 - tolerance))
        below = torch.minimum(x * (1 + tolerance), x * (1 - tolerance))
    last = interpolate(above, levels, shares, takes_last=True)
    first = interpolate(below, levels, shares, takes_last=False)
    y = (first + last) / 2
    y = torch.where(above >= levels[:, -1:], torch.ones_like(y), y)
    return torch.where(below <= levels[:, :1], torch.zeros_like(y), y)


def interpolate(
    x: torch.Tensor, xs: torch.Tensor, ys: torch.Tensor, takes_last: bool = True
) -> torch.Tensor:
    """Do as ``np.interp`` does in each row. Among tied points, take the last or the first."""
    upper = _search(xs, x, takes_last).clamp(1, int(xs.shape[1]) - 1)
    x0 = xs.gather(1, upper - 1)
    y0 = ys.gather(1, upper - 1)
    width = xs.gather(1, upper) - x0
    height = ys.gather(1, upper) - y0

    # Only the first and the last segment can be found and have no width.
    is_past = x >= x0 if takes_last else x > x0
    fraction = (x - x0) / torch.where(width > 0, width, torch.ones_like(width))
    fraction = torch.where(width > 0, fraction.clamp(0, 1), is_past.to(x.dtype))
    return torch.where(x == x, y0 + fraction * height, x)


def _search(ordered: torch.Tensor, x: torch.Tensor, counts_ties: bool) -> torch.Tensor:
    """Count the entries of a sorted row that are below each value, or also equal to it."""
    if not _may_be_exported():
        return torch.searchsorted(ordered.contiguous(), x.contiguous(), right=counts_ties)

    # ONNX has no such operator, so this is a binary search, which finds one bit of the count at a
    # time. The entries that it would read beyond the row's end are too high.
    length = int(ordered.shape[1])  # Under torch.jit.trace a length is a tensor.
    count = torch.zeros_like(x, dtype=torch.int64)
    step = 1
    while 2 * step <= length:
        step *= 2
    while step > 0:
        tried = count + step
        entry = ordered.gather(1, tried.clamp(max=length) - 1)
        is_below = entry <= x if counts_ties else entry < x
        count = torch.where(is_below & (tried <= length), tried, count)
        step = step // 2  # TorchScript has no //=.
    return count


def _may_be_exported() -> bool:
    """Tell whether a graph is being recorded, which could end up in ONNX."""
    if torch.jit.is_scripting():
        return True
    else:  # noqa: RET505 (TorchScript leaves out only a branch that it cannot take)
        return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _fit_ndtri() -> tuple[float, float, list[float]]:
    """Fit a polynomial to the normal quantile of p, as a function of ``t = sqrt(-2 log p)``.

    That function is nearly straight. Returns the offset and the factor that take t into -1..1,
    and the coefficients from the highest down.
    """
    domain = np.sqrt(-2 * np.log([0.5, SMALLEST_SHARE]))
    series = np.polynomial.Chebyshev.interpolate(
        lambda t: ndtri(np.exp(-t * t / 2)), _NDTRI_DEGREE, domain
    )
    offset, factor = series.mapparms()
    return (
        float(offset),
        float(factor),
        np.polynomial.chebyshev.cheb2poly(series.coef)[::-1].tolist(),
    )


NDTRI_POLYNOMIAL = _fit_ndtri()


def to_normal(
    shares: torch.Tensor,
    polynomial: tuple[float, float, list[float]],
    smallest_share: float = SMALLEST_SHARE,
) -> torch.Tensor:
    """Return the normal distribution's quantiles. ``polynomial`` is ``NDTRI_POLYNOMIAL``."""
    is_low = shares < 0.5
    tail = torch.where(is_low, shares, 1 - shares).clamp(min=smallest_share)
    # ONNX has no ndtri, and one way of computing it gives one result everywhere.
    offset, factor, coefficients = polynomial
    t = offset + factor * (-2 * tail.log()).sqrt()
    z = torch.zeros_like(t)
    for coefficient in coefficients:
        z = z * t + coefficient
    return torch.where(shares == shares, torch.where(is_low, z, -z), shares)


def from_normal(z: torch.Tensor) -> torch.Tensor:
    """Return the shares that have these normal quantiles."""
    shares = torch.special.ndtr(z)
    shares = torch.where(shares < EXTREME_SHARE, 0.0, shares)
    return torch.where(shares > 1 - EXTREME_SHARE, 1.0, shares)


def match(
    x: torch.Tensor,
    valid: torch.Tensor,
    method: str,
    levels: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    """Give each row of x the distribution in its row of the table. Valid pixels give its own."""
    own = torch.where(valid, x, math.inf).sort(1).values
    n_valid = valid.sum(1, keepdim=True)
    if method == "nyul":
        # A missing pixel must not meet the slopes, or it would make their gradients NaN.
        present = torch.where(x == x, x, 0.0)
        y = _between_landmarks(present, _percentiles(own, n_valid, shares), levels)
    else:
        n_below = torch.searchsorted(own, x.contiguous(), right=True).minimum(n_valid)
        y = interpolate(n_below.to(x.dtype) / n_valid.clamp(min=1), shares, levels)
    # The CPU refuses these rows. Finding them here would mean waiting for the device.
    n_infinite = (x.abs() == math.inf).sum(1, keepdim=True)
    y = torch.where((n_valid > 0) & (n_infinite == 0), y, math.nan)
    return torch.where(x == x, y, x)


def _percentiles(own: torch.Tensor, n_valid: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Return the values at these shares of each sorted row, whose first ``n_valid`` count."""
    position = (n_valid - 1).clamp(min=0) * shares
    below = own.gather(1, position.floor().long())
    above = own.gather(1, position.ceil().long())
    return below + (above - below) * (position - position.floor())


def _between_landmarks(x: torch.Tensor, own: torch.Tensor, standard: torch.Tensor) -> torch.Tensor:
    """Map each row's own landmarks to the standard ones, with straight lines between and beyond."""
    widths = own[:, 1:] - own[:, :-1]
    are_apart = widths > LANDMARK_TOLERANCE * (own[:, -1:] - own[:, :1])
    slopes = (standard[:, 1:] - standard[:, :-1]) / torch.where(are_apart, widths, math.inf)
    line = _search(own[:, 1:-1], x, counts_ties=True)
    return standard.gather(1, line) + slopes.gather(1, line) * (x - own.gather(1, line))

"""Stretches: the fixed curves, such as a logarithm, that tame a long tail before the statistics."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.messages import Cure, ForPython, Message

STRETCH_NAMES = ("log", "log1p", "db", "sqrt", "asinh")

# Ten times log10 is this many times the natural logarithm.
DECIBELS = 10 / math.log(10)

# Where each curve's domain starts. Only the square root includes that value.
_DOMAIN_STARTS = {"log": 0.0, "log1p": -1.0, "db": 0.0, "sqrt": 0.0, "asinh": -math.inf}


@dataclass(frozen=True)
class Stretch:
    """A curve that is applied before the statistics: ``curve(maximum(x, floor) / scale)``.

    Parameters
    ----------
    name : {"log", "log1p", "db", "sqrt", "asinh"}
        The curve. ``"db"`` is ten times log10. Only ``"asinh"`` takes every value.
    scale : float, default=1.0
        What the values are divided by first. ``"log1p"`` and ``"asinh"`` are nearly straight
        below it, and logarithmic above it.
    floor : float, default=None
        Lower values are raised to this, which keeps them in the curve's domain. Like ``scale``,
        it is in the units that the pixels have after any ``max_value``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import FixedNormalizer, Stretch
    >>> power = np.array([[[0.0, 0.1, 100.0]]])
    >>> FixedNormalizer(stretch=Stretch("db", floor=1e-5), layout="NHW").transform(power)
    array([[[-50., -10.,  20.]]])
    """

    name: str
    _: KW_ONLY
    scale: float = 1.0
    floor: float | None = None

    def __post_init__(self) -> None:
        parameters.check_choice("A stretch's name", self.name, STRETCH_NAMES)
        # Plain floats, so that equal stretches are also saved alike. The class is frozen.
        object.__setattr__(self, "scale", parameters.check_positive("scale", self.scale))
        if self.floor is None:
            return
        floor = float(parameters.check_number("floor", self.floor))
        object.__setattr__(self, "floor", floor)
        if not (math.isfinite(floor) and _is_in_domain(self, floor)):
            raise ValueError(
                f"The floor of a {self.name!r} stretch must be finite and {_domain_as_text(self)}; "
                f"got {floor!r}."
            )


# What a user may pass as ``stretch``, and the form that ``check_stretch`` gives it.
StretchLike: TypeAlias = (
    str | Stretch | list[str | Stretch | None] | tuple[str | Stretch | None, ...] | None
)
PerChannel: TypeAlias = tuple[Stretch | None, ...]
Stretches: TypeAlias = Stretch | PerChannel | None


def check_stretch(value: object) -> Stretches:
    """Check the parameter, and return one stretch for all channels, or a tuple of them."""
    if isinstance(value, list | tuple) and value:
        return tuple(map(_check_one, value))
    return _check_one(value)


def _check_one(value: object) -> Stretch | None:
    """Check the stretch of one channel, and turn a name into a ``Stretch``."""
    if value is None or isinstance(value, Stretch):
        return value
    if isinstance(value, str):
        return Stretch(str(value))
    raise ValueError(
        f"stretch must be one of {', '.join(map(repr, STRETCH_NAMES))}, a Stretch, or a list with "
        f"one of these or None for each channel; got {value!r:.80}."
    )


def count_stretches(stretch: Stretches, n_channels: int | None) -> int | None:
    """Return the number of channels, which a list of stretches sets and must agree with."""
    if not isinstance(stretch, tuple):
        return n_channels
    if n_channels not in (None, len(stretch)):
        raise ValueError(
            f"There are {n_channels} channel(s), but stretch has {len(stretch)} entries. "
            "Give one stretch for all, or a list with a stretch or None for each channel."
        )
    return len(stretch)


def for_each_channel(stretch: Stretches, n_channels: int) -> PerChannel:
    """Return a stretch, or None, for each channel."""
    count_stretches(stretch, n_channels)
    if isinstance(stretch, tuple):
        return stretch
    return (stretch,) * n_channels


def in_input_order(stretches: PerChannel, order: tuple[int, ...] | None) -> PerChannel:
    """Reorder stretches, which are listed in the model's channel order, as the input has them."""
    if order is None:
        return stretches
    return tuple([stretches[order.index(channel)] for channel in range(len(order))])


def stretch_to_plain(stretch: Stretches) -> Any:
    """Return the saved form: the name alone if that says it all, and otherwise a dict."""
    if stretch is None:
        return None
    if isinstance(stretch, tuple):
        return [stretch_to_plain(each) for each in stretch]
    if stretch.scale == 1 and stretch.floor is None:
        return stretch.name
    return {"name": stretch.name, "scale": stretch.scale, "floor": stretch.floor}


def stretch_from_plain(plain: Any) -> Any:
    """Return the parameter that has this saved form. ``check_stretch`` checks the rest."""
    if isinstance(plain, list | tuple):
        return [stretch_from_plain(each) for each in plain]
    if not isinstance(plain, dict):
        return plain
    if "name" not in plain or not plain.keys() <= {"name", "scale", "floor"}:
        raise ValueError(f"A stretch has a name, and may have a scale and a floor; got {plain}.")
    return Stretch(**plain)


def accepts_all_from(stretch: Stretch | None, lowest: float) -> bool:
    """Tell whether a stretch is defined for every value from ``lowest`` up."""
    if stretch is None or stretch.floor is not None or stretch.name == "asinh":
        return True
    return _is_in_domain(stretch, lowest)


def check_domain(stretches: PerChannel, minima: np.ndarray, divisor: float, name: str) -> None:
    """Check each channel's lowest value, which is yet to be divided, against its stretch."""
    for channel, lowest in enumerate(minima.tolist()):
        stretch = stretches[channel]
        if stretch is None or accepts_all_from(stretch, lowest / divisor):
            continue
        raise ValueError(
            Message(
                f"{name} has the value {lowest:g} in channel {channel}, but the {stretch.name!r} "
                f"stretch takes only values {_domain_as_text(stretch)}. ",
                ForPython(f"To raise such values, pass Stretch({stretch.name!r}, floor=...). "),
                "If they mark missing pixels, ",
                Cure("nodata", int(lowest) if lowest.is_integer() else lowest),
                ". For a curve that takes every value, ",
                Cure("stretch", "asinh"),
                ".",
            )
        )


def _is_in_domain(stretch: Stretch, value: float) -> bool:
    """Tell whether the stretch has a finite result for this value."""
    start = _DOMAIN_STARTS[stretch.name]
    if stretch.name == "sqrt":
        return value >= start
    return value / stretch.scale > start


def _domain_as_text(stretch: Stretch) -> str:
    """Word the values that the stretch accepts, for an error."""
    if stretch.name == "sqrt":
        return "of at least 0"
    return f"above {_DOMAIN_STARTS[stretch.name] * stretch.scale:g}"

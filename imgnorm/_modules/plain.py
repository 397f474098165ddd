"""A normaliser as an ordinary module, for tools that take nothing else."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from imgnorm._core.affine import Affine
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES
from imgnorm._core.formula import Formula
from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._modules.buffers import ExactModule

_AUTO_TYPES = ("float32", "uint8", "uint16")  # each has its own terms under max_value="auto"
_FAR_FROM_ZERO = 16  # standard deviations, beyond which rounding the centre would cost over 1e-6


class PlainNormalize(ExactModule):
    """What ``to_torch(plain=True)`` returns: float32 buffers and torch's own operations.

    It takes tensors, and does not check them. That of a ``GroupedNormalizer`` is called as
    ``module(x, index)``, with each image's position in ``groups_``.
    """

    __module__ = "imgnorm.nn"  # pickles name the public path
    __constants__ = ("_is_auto", "_is_grouped", "_mirrors", "_top")
    _buffer_type = torch.float32

    centre: torch.Tensor
    gain: torch.Tensor
    if TYPE_CHECKING:  # a script must find for itself which of these are None
        _buffers: dict[str, torch.Tensor]  # type: ignore[assignment]
        bias: torch.Tensor | None
        low: torch.Tensor | None
        high: torch.Tensor | None

    def __init__(self, formulas: Sequence[Formula], *, n_groups: int = 0) -> None:
        """One formula, or one for each group and perhaps a last for any other."""
        super().__init__()
        formula, options = formulas[0], formulas[0].options
        _check_expressible(formula)
        self._is_auto = formula.units.max_value == "auto"
        self._is_grouped, self._n_groups = n_groups > 0, n_groups
        self._dtype = options.dtype and getattr(torch, options.dtype)
        self._top = INTEGER_RANGES[options.dtype][1] if options.dtype in IMAGE_TYPES else 0

        # Axes count from the right, so that one image is taken as a batch is.
        axes = options.layout.replace("N", "")
        result_axes = (options.output_layout or axes).replace("N", "")
        self._adds_channels = len(result_axes) > len(axes)
        axes += "C" * self._adds_channels
        self._axes = [axes.index(letter) - len(axes) for letter in result_axes]
        self._places, self._moves = sorted(self._axes), options.output_layout is not None
        self._channel_axis, self._width_axis = (axes.find(letter) - len(axes) for letter in "CW")

        order = formula.units.model_order or ""
        n_channels, target = formula.n_channels or len(order), options.dtype or "float32"
        affines = [
            [each.affine(source, target, n_channels) for each in formulas]
            for source in (_AUTO_TYPES if self._is_auto else _AUTO_TYPES[:1])
        ]
        self._register_terms(affines, axes, canonical_axes(options.layout))
        first = affines[0][0]
        self._order = None if first.order is None else list(first.order)
        self._mirrors, self._fill = formula.mirror, first.fill
        has_missing = first.fills or options.nodata is not None
        self._nodata = _markers(options.nodata) if has_missing else None
        self.to(torch.empty(0).device)  # the default one

    def _register_terms(self, affines: list[list[Affine]], axes: str, canonical: str) -> None:
        """Each has an axis for the input's type and one for the group, where those matter."""
        every = [affine for row in affines for affine in row]
        if any(affine.arithmetic_type("float32", "float32") != "float32" for affine in every):
            raise ValueError("float32 cannot hold these statistics. Use to_torch() without plain.")
        tables = np.stack([_terms(affine, canonical, axes) for affine in every], 1)
        leading = [len(affines)] * self._is_auto + [len(affines[0])] * self._is_grouped
        centre, gain, bias, low, high = tables.reshape(5, *leading, *tables.shape[2:])
        needs_bias = np.nanmax(abs(centre * gain)) > _FAR_FROM_ZERO
        terms = {"centre": centre, "gain": gain, "bias": bias if needs_bias else None}
        terms |= {"low": low, "high": high} if every[0].clip else {"low": None, "high": None}
        for name, term in terms.items():
            self._register(name, None if term is None else torch.from_numpy(np.array(term)))

    def forward(self, x: torch.Tensor, index: torch.Tensor | None = None) -> torch.Tensor:
        """Normalise a batch or one image."""
        if torch.jit.is_scripting():
            centre, gain = self.centre, self.gain
        else:
            if self._buffers["gain"].dtype != torch.float32:
                self._undo_cast()
            centre, gain = self._buffers["centre"], self._buffers["gain"]  # quicker than by name
        if self._is_grouped:
            if index is None:
                raise TypeError("Call it as module(x, index), with positions in groups_.")
            # -1 must not count from the end.
            index = torch.where(index < 0, self._n_groups, index.long())

        y = x.unsqueeze(-1) if self._adds_channels else x
        if self._order is not None:
            channels = [y.select(self._channel_axis, c) for c in self._order]
            y = torch.stack(channels, self._channel_axis)
        pixels = y
        if self._is_auto or self._is_grouped:
            centre, gain = self._pick(centre, x, index), self._pick(gain, x, index)
        y = (y - centre).mul_(gain)
        if self.bias is not None:
            y = y.add_(self._pick(self.bias, x, index))
        if self.low is not None and self.high is not None:
            y = y.clamp(self._pick(self.low, x, index), self._pick(self.high, x, index))
        if self._nodata is not None:
            y = y.masked_fill(_is_missing(pixels, self._nodata), self._fill)
        if self._mirrors:
            y = y.flip(self._width_axis)
        if self._moves:
            y = y.movedim(self._axes, self._places).contiguous()
        if self._top:
            y = y.nan_to_num().clamp(0, self._top).round()
        return _as_result(y, x, self._float_type) if self._dtype is None else y.to(self._dtype)

    def _pick(
        self, term: torch.Tensor, x: torch.Tensor, index: torch.Tensor | None
    ) -> torch.Tensor:
        if self._is_auto:
            term = _for_type_of(x, term)
        if self._is_grouped:
            assert index is not None
            term = term[index]
        return term


# torch.fx records a call to each of these, since it cannot branch on a tensor's type.


@torch.fx.wrap
def _for_type_of(x: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point() or x.dtype == torch.bool:
        return term[0]
    if x.dtype == torch.uint8 or x.dtype == torch.int32 or x.dtype == torch.int64:
        return term[1]
    if x.element_size() == 2 and not x.is_signed():
        return term[2]
    raise ValueError("max_value='auto' cannot tell full brightness in this type. Give a number.")


@torch.fx.wrap
def _is_missing(x: torch.Tensor, nodata: list[float]) -> torch.Tensor:
    x = x if x.is_floating_point() else x.float()
    missing = x.isnan()
    for value in nodata:
        missing = missing | (x == value)
    return missing


@torch.fx.wrap
def _as_result(y: torch.Tensor, x: torch.Tensor, float_type: torch.dtype) -> torch.Tensor:
    dtype = x.dtype if x.is_floating_point() else float_type
    return y if y.dtype == dtype else y.to(dtype)


def _terms(affine: Affine, canonical: str, axes: str) -> np.ndarray:
    """Centre, gain, bias, low and high, to broadcast against one image with these axes."""
    table, image = affine.rounded(np.dtype("float32"))
    table = table.reshape(5, -1, *[1] * (len(canonical) - 2))
    if image is not None:  # it takes the place of the centre, which is 0
        table = table + np.zeros_like(image[0])
        table[0], table[2] = image[0], -image[1] * table[1]
    return rearrange(table, canonical, "N" + axes)


def _markers(nodata: float | tuple[float, ...] | None) -> list[float]:
    """One infinity stands for both. NaN is listed since a script cannot type an empty list."""
    values = [math.nan] if nodata is None else np.ravel(nodata).astype(float).tolist()
    return values + [-value for value in values if math.isinf(value)]


def _check_expressible(formula: Formula) -> None:
    layouts = formula.options.layout, formula.options.output_layout or ""
    obstacles = {
        "use each image's own statistics": formula.measures_each_image,
        "apply a curve or a matrix": not formula.is_affine,
        "crop its mean image": formula.crop,
        "take a layout in which N is not first": any("N" in layout[1:] for layout in layouts),
    }
    if found := [what for what, applies in obstacles.items() if applies]:
        raise ValueError(f"A plain module cannot {found[0]}. Use to_torch() without plain.")

"""A normaliser as an ordinary module, for tools that take nothing else."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from imgnorm._backends.host import is_exporting
from imgnorm._backends.torch import curves
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, to_numpy
from imgnorm._core.chain import Chain
from imgnorm._core.formula import Formula
from imgnorm._core.options import Options
from imgnorm._core.serialization import Plain
from imgnorm._core.stretch import Stretches
from imgnorm._engine.groups import Label, as_labels
from imgnorm._modules import compatibility
from imgnorm._modules import plain_steps as steps
from imgnorm._modules.checkpoint import SavedModule, Tensors
from imgnorm._modules.labels import index_of_labels, positions_of
from imgnorm._modules.plain_constants import constants_of, find_obstacle, map_of
from imgnorm._modules.settings import Settings, check_groups

if TYPE_CHECKING:
    Groups: TypeAlias = torch.Tensor | ArrayLike | None
else:
    Groups = torch.Tensor | None  # TorchScript reads this, and a scripted module takes no labels.


class PlainNormalize(SavedModule):
    """What ``to_torch(plain=True)`` returns: float32 buffers and torch's own operations.

    It takes tensors, and does not check them. A value outside a stretch's domain gives NaN.

    That of a ``GroupedNormalizer`` is called with the images' groups: ``module(x, "north")``,
    ``module(x, ["north", "east"])``, or a tensor of positions in ``groups``.
    """

    __module__ = "imgnorm.nn"  # pickles name the public path
    _buffer_type = torch.float32
    _array_names = (
        "centre",
        "gain",
        "bias",
        "low",
        "high",
        "divisor",
        "matrix",
        "levels",
        "shares",
    )

    # TorchScript leaves out the branches that these, or an attribute that is None, rule out.
    # Pickles hold the attributes by name, so renaming one takes a migration.
    __constants__ = ("_is_auto", "_is_grouped", "_is_normal", "_mirrors", "_top", "_polynomial")
    __jit_ignored_attributes__ = ("_settings", "_originals", "_positions")
    __jit_unused_properties__ = ["groups"]  # noqa: RUF012 (TorchScript reads a list)
    _polynomial = curves.NDTRI_POLYNOMIAL

    centre: torch.Tensor
    gain: torch.Tensor
    if TYPE_CHECKING:  # A script must find for itself which of these are None.
        _buffers: dict[str, torch.Tensor]  # type: ignore[assignment]
        bias: torch.Tensor | None
        low: torch.Tensor | None
        high: torch.Tensor | None
        divisor: torch.Tensor | None
        matrix: torch.Tensor | None
        levels: torch.Tensor | None
        shares: torch.Tensor | None

    def __init__(self, formulas: Sequence[Formula], *, groups: Sequence[Label] = ()) -> None:
        """Take one formula, or one for each group and perhaps a last one for any other group."""
        super().__init__()
        for formula in formulas:
            obstacle = find_obstacle(formula)
            if obstacle is not None:
                _refuse(obstacle, is_grouped=bool(groups))
        formula = formulas[0]
        self._settings = replace(Settings.of_formula(formula), groups=tuple(groups) or None)
        self._is_auto = formula.units.max_value == "auto"
        self._is_grouped = len(groups) > 0
        self._n_groups = len(groups)
        self._is_normal = self._settings.quantile_method == "normal"
        self._stretches = _scriptable_stretches(formula.stretch)
        self._mirrors = formula.mirror
        self._set_result_type(formula.options.dtype)
        self._set_order_and_missing(formula)
        axes = self._set_axes(formula)

        constants = constants_of(formulas, axes, self._is_grouped)
        self._set_arrays({name: torch.from_numpy(array) for name, array in constants.items()})
        self._refresh()
        self.to(torch.empty(0).device)  # the default one

    def _set_result_type(self, dtype: str | None) -> None:
        """Note the result's type, and its largest value if it is an integer type."""
        self._dtype = None if dtype is None else getattr(torch, dtype)
        self._top = INTEGER_RANGES[dtype][1] if dtype in IMAGE_TYPES else 0

    def _set_order_and_missing(self, formula: Formula) -> None:
        """Note the order that the channels are put in, and how missing pixels are treated."""
        first = last = map_of(formula)
        if isinstance(first, Chain):
            last = first.last
            first = first.first
        assert not isinstance(last, Chain)
        self._order = None if first.order is None else list(first.order)
        self._fill = last.fill
        self._nodata = None
        if last.fills or formula.options.nodata is not None:
            self._nodata = _nodata_values(formula.options)

    def _set_axes(self, formula: Formula) -> str:
        """Note where an image's axes are, counted from the right, and return their letters."""
        options = formula.options
        axes = options.layout.replace("N", "")
        result_axes = (options.output_layout or axes).replace("N", "")
        # A table and a matrix need an axis of channels, even if the input and result have none.
        needs_channels = formula.quantiles is not None or formula.matrix is not None
        self._adds_channels = "C" not in axes and ("C" in result_axes or needs_channels)
        self._drops_channels = self._adds_channels and "C" not in result_axes
        if self._adds_channels:
            axes += "C"
        if self._drops_channels:
            result_axes += "C"
        self._axes = [axes.index(letter) - len(axes) for letter in result_axes]
        self._moves = options.output_layout is not None
        self._channel_axis = axes.find("C") - len(axes)
        self._width_axis = axes.find("W") - len(axes)
        return axes

    @property
    def groups(self) -> list[Label] | None:
        """The groups' labels, in the order of their positions, or None if there are none.

        A checkpoint of release 0.3 has no labels, so loading one leaves None. Assign them then.
        """
        labels = self._settings.groups
        return None if labels is None else list(labels)

    @groups.setter
    def groups(self, labels: ArrayLike) -> None:
        checked = check_groups(as_labels(labels))
        self._check_number_of_groups(checked)
        self._settings = replace(self._settings, groups=checked)
        self._refresh()

    def _check_number_of_groups(self, labels: Sequence[Label]) -> None:
        if len(labels) != self._n_groups:
            raise ValueError(
                f"This module has the statistics of {self._n_groups} group(s), so it cannot have "
                f"the groups {list(labels)!r:.200}. Make it from a normaliser that has those."
            )

    def forward(self, x: torch.Tensor, index: Groups = None) -> torch.Tensor:
        """Normalise a batch or one image. ``index`` gives the groups, for a grouped module."""
        divides = False
        if torch.jit.is_scripting():
            centre = self.centre
            gain = self.gain
        else:
            if self._buffers["gain"].dtype != torch.float32:
                self._undo_cast()
            centre = self._buffers["centre"]  # This is quicker than the attribute.
            gain = self._buffers["gain"]
            if is_exporting():
                # ONNX Runtime's quantisation rounds both factors of a product to 8 bits, with one
                # step for all channels. It leaves a quotient alone.
                divides = True
                gain = torch.div(1.0, gain)
            if self._is_grouped:
                index = self._positions_for(index, x)

        positions = self._rows_of(index) if self._is_grouped else None  # type: ignore[arg-type]
        if self._is_auto or self._is_grouped:
            centre = self._pick(centre, x, positions)
            gain = self._pick(gain, x, positions)

        pixels = self._in_model_order(x)
        y = pixels
        if self.divisor is not None or self.levels is not None:
            y = self._through_curves(y, x, positions)
        y = y - centre
        if self.matrix is not None:
            matrix = self._of_groups(self.matrix, positions)
            y = steps.mixed(y, matrix, self._channel_axis, len(self._axes))
        y = y / gain if divides else y.mul_(gain)
        if self.bias is not None:
            y = y.add_(self._pick(self.bias, x, positions))
        if self.low is not None and self.high is not None:
            y = y.clamp(self._pick(self.low, x, positions), self._pick(self.high, x, positions))
        if self._nodata is not None:
            missing = steps.is_missing(pixels, self._nodata)
            if self.matrix is not None:
                missing = missing.any(self._channel_axis, keepdim=True)
            y = y.masked_fill(missing, self._fill)
        return self._as_result(y, x)

    def _positions_for(self, groups: object, x: torch.Tensor) -> torch.Tensor | None:
        """Return the positions of labels. A tensor holds positions already."""
        if groups is None or isinstance(groups, (torch.Tensor, torch.fx.Proxy)):
            return groups  # type: ignore[return-value]
        if not self._positions:
            raise ValueError(
                "This module's statistics were saved without the groups' labels. Pass a tensor of "
                "positions, or first set module.groups to the groups_ that they were fitted with."
            )
        n_rows = self.gain.shape[1 if self._is_auto else 0]
        pooled_position = self._n_groups if n_rows > self._n_groups else None
        positions = positions_of(groups, self._positions, pooled_position)

        if isinstance(positions, list) and isinstance(x, torch.Tensor):
            # Broadcasting would hide a list of the wrong length.
            is_one_image = x.dim() + self._adds_channels == len(self._axes)
            n_images = 1 if is_one_image else x.shape[0]
            if len(positions) != n_images:
                raise ValueError(
                    f"Got {len(positions)} label(s) for {n_images} image(s). "
                    "Give one group for each image, or one for all."
                )
            if is_one_image:
                positions = positions[0]
        device = self.gain.device
        on_host = torch.tensor(positions, dtype=torch.int64, device="cpu")
        return on_host.to(device, non_blocking=device.type == "cuda")

    def _rows_of(self, index: torch.Tensor | None) -> torch.Tensor:
        """Return the rows of the buffers for these positions. A negative one is the pooled row."""
        if index is None:
            raise TypeError(
                "Call it as module(x, index), with the images' groups as labels, or as a tensor of "
                "positions."
            )
        # Without a pooled row this is out of range, where -1 itself would be the last group.
        return torch.where(index < 0, self._n_groups, index.long())

    def _in_model_order(self, x: torch.Tensor) -> torch.Tensor:
        """Return the input with any axis of channels that it lacks, in the model's order."""
        if self._adds_channels:
            x = x.unsqueeze(-1)
        if self._order is not None:
            channels = [x.select(self._channel_axis, channel) for channel in self._order]
            x = torch.stack(channels, self._channel_axis)
        return x

    def _through_curves(
        self, y: torch.Tensor, x: torch.Tensor, positions: torch.Tensor | None
    ) -> torch.Tensor:
        """Apply any stretch or quantile map to y. The input x gives the type."""
        if self._stretches is not None and self.divisor is not None:
            names, scales, floors = self._stretches
            y = y / self._of_type(self.divisor, x)
            y = steps.stretched(y, names, scales, floors, self._channel_axis)
        if self.levels is not None and self.shares is not None:
            levels = self._of_groups(self.levels, positions)
            shares = self._of_groups(self.shares, positions)
            y = steps.to_shares(y, levels, shares, self._channel_axis, len(self._axes))
            if self._is_normal:
                y = curves.to_normal(y, self._polynomial)
        return y

    def _as_result(self, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Mirror y, and give it the result's layout and type."""
        if self._mirrors:
            y = y.flip(self._width_axis)
        if self._moves:
            y = steps.permuted(y, self._axes)
        if self._drops_channels:
            y = y.squeeze(-1)
        if self._top:
            y = y.nan_to_num().clamp(0, self._top).round()
        if self._dtype is None:
            return steps.in_result_type(y, x, self._float_type)
        else:  # noqa: RET505 (TorchScript leaves out only a branch that it cannot take)
            return y.to(self._dtype)

    def _pick(
        self, term: torch.Tensor, x: torch.Tensor, positions: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the part of an affine term that is for x's type and for each image's group."""
        if self._is_auto:
            term = steps.for_type_of(x, term)
        if positions is not None:
            term = steps.for_groups(positions, term)
        return term

    def _of_type(self, constants: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Return the constants for x's type, which matters only under ``max_value="auto"``."""
        return steps.for_type_of(x, constants) if self._is_auto else constants

    def _of_groups(self, constants: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
        """Return the constants of each image's group, or all of them if there are no groups."""
        return constants if positions is None else steps.for_groups(positions, constants)

    def _refresh(self) -> None:
        """Bring the labels' positions and the encoded settings up to date."""
        self._index_groups()
        super()._refresh()

    def _index_groups(self) -> None:
        """Note each label's position, so that a call need not search for it."""
        self._positions = index_of_labels(self._settings.groups or ())

    def _adopt_checkpoint(self, arrays: Tensors, saved: Settings | None, n_draws: int) -> None:
        """Take a checkpoint's constants and its labels, which it may lack."""
        if not arrays:
            return
        saved = saved or Settings()
        self._check_settings(saved)
        compatibility.check_constants(self._arrays(), arrays)
        groups = saved.groups
        if groups is None and self._is_grouped and self._has_same_values(arrays):
            groups = self._settings.groups  # Otherwise the rows could be those of any groups.
        self._settings = replace(self._settings, groups=groups)
        self._make_room(arrays)

    def _adopt_assigned_settings(self, saved: Settings) -> None:
        """Check assigned settings, and take their labels."""
        self._check_settings(saved)
        self._settings = replace(self._settings, groups=saved.groups)
        self._index_groups()

    def _check_settings(self, saved: Settings) -> None:
        """Check that a checkpoint with these settings means what the module's own do."""
        compatibility.check_fits_plain_module(self._settings, saved)
        if saved.groups is not None:
            self._check_number_of_groups(saved.groups)

    def _has_same_values(self, arrays: Tensors) -> bool:
        """Tell whether loading these arrays would change nothing."""
        own = self._arrays()
        if own.keys() != arrays.keys() or any(a.is_meta for a in [*own.values(), *arrays.values()]):
            return False
        return all(
            np.array_equal(to_numpy(own[name]), to_numpy(arrays[name]), equal_nan=True)
            for name in own
        )

    def __getstate__(self) -> Plain:
        state = super().__getstate__()
        del state["_positions"]
        return state

    def __setstate__(self, state: Plain) -> None:
        super().__setstate__(state)
        self._index_groups()


def _refuse(obstacle: str, is_grouped: bool) -> None:
    """Raise the error for a normaliser that a plain module cannot express."""
    cure = "Use to_torch() without plain."
    if is_grouped:
        cure = "Call to_torch() on each of normalizers_, without plain."
    raise ValueError(f"A plain module cannot {obstacle}. {cure}")


def _scriptable_stretches(
    stretch: Stretches,
) -> tuple[list[str], list[float], list[float]] | None:
    """Return the names, scales and floors of the stretches, as ``steps.stretched`` takes them."""
    if stretch is None:
        return None
    names = []
    scales = []
    floors = []
    for each in stretch if isinstance(stretch, tuple) else [stretch]:
        names.append("" if each is None else each.name)
        scales.append(1.0 if each is None else each.scale)
        floors.append(math.nan if each is None or each.floor is None else each.floor)
    return names, scales, floors


def _nodata_values(options: Options) -> list[float]:
    """List the values that mark a missing pixel. One infinity stands for both."""
    if options.nodata is None:
        return [math.nan]  # TorchScript cannot tell the type of an empty list.
    values = np.ravel(options.nodata).astype(float).tolist()
    return values + [-value for value in values if math.isinf(value)]

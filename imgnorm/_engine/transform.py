"""Transforming one batch: from a ``Formula`` to a call of the back end."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend, Write
from imgnorm._backends.host import (
    is_capturing,
    is_plain_subclass,
    is_tracked,
    like_subclass,
    mark_as_written,
    on_host_as_array,
    view_as_array,
    view_as_tensor,
    without_subclass,
)
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import (
    Array,
    as_held_by,
    default_output_type,
    form_of,
    is_tensor,
    keep,
    type_name,
)
from imgnorm._core.formula import Formula, PerImageScaling, PerImageTerms
from imgnorm._core.layout import (
    canonical_axes,
    matching_axes,
    rearrange,
    rearranged_shape,
    to_canonical,
)
from imgnorm._core.parameters import Key
from imgnorm._core.pixels import Pixels
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch
from imgnorm._engine.mismatch import RangeCheck

_MAX_AFFINES = 64
_MAX_AFFINE_BYTES = 128 << 20  # each may hold a rounded copy of a mean image


class Result(NamedTuple):
    """What the result for a batch will be."""

    axes: str
    shape: tuple[int, ...]
    dtype: str


@dataclass
class _Launch:
    """What was checked and decided for the first batch of a form, and holds for all the others."""

    source: str
    result: Result
    view_input: Callable[[Array], Array]
    view_result: Callable[[Array], Array]
    range_check: RangeCheck | None
    in_place: bool
    keeps_memory_order: bool
    fuses_z_score: bool
    write: Write | None = None  # bound on first use


@dataclass(eq=False)
class Plan:
    """One direction of one normaliser.

    It keeps an ``Affine`` for each type of input, and a launch for each shape and strides. Jitter
    and per-image scaling use a kept launch with a new affine.
    """

    formula: Formula
    backend: Backend
    _: KW_ONLY
    copy: bool = True
    inverse: bool = False
    inverse_type: str | None = None
    keeps_affines: bool = True  # not under a tracer, whose constants belong to one graph
    _affines: dict[Any, Affine] = field(default_factory=dict, init=False, repr=False)
    _launches: dict[Any, _Launch] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_affines": {}, "_launches": {}}

    def __post_init__(self) -> None:
        options = self.formula.options
        layouts = (options.layout, options.output_layout or options.layout)
        self.source_layout, self.target_layout = layouts[::-1] if self.inverse else layouts

    @property
    def key(self) -> Key:
        """Where the images of its input's records are. Results are records only for several."""
        key = self.formula.options.key
        return key if isinstance(key, tuple) or not self.inverse else None

    def __call__(self, batch: Batch, out: Any = None, draws: PerImageTerms | None = None) -> Array:
        return self.prepare(batch, out, draws)()

    def prepare(
        self,
        batch: Batch,
        out: Any = None,
        draws: PerImageTerms | None = None,
        *,
        copy: bool = False,
    ) -> Callable[[], Array]:
        """Do all that can fail on bad input, and return the function that does the writing."""
        formula = self.formula
        if batch.colour == "L" and formula.n_channels == 3:
            batch = batch.in_colour()
        x = values = batch.values
        if not isinstance(x, np.ndarray):
            if is_plain_subclass(x):
                return self._prepare_subclass(batch, out, draws, copy)
            if is_tracked(x):
                return self._prepare_tracked(batch, out, draws)
            values = on_host_as_array(x) if isinstance(out, np.ndarray) else self.backend.view(x)
        may_overwrite = not (self.copy or copy) and out is None and outputs.is_writable(x)
        given = out
        if out is not None and type(out) is not np.ndarray:
            outputs.check_out_kind(out)
            if isinstance(values, np.ndarray):
                out = on_host_as_array(out)

        mirrors = formula.mirror if draws is None else draws.mirror is not None
        key = (batch.axes, batch.colour, values is x, may_overwrite, draws is None, mirrors)
        forms = (
            form_of(values),
            batch.missing is None or form_of(batch.missing),
            out is None or (form_of(out), out is given),
        )
        launch = self._launches.get((key, forms))
        if launch is None:
            launch = self._decide(
                batch, values, given, may_overwrite and not mirrors, draws is None
            )
            keep(self._launches, (key, forms), launch)
        if given is not None:
            outputs.check_out_memory(given, x)
        if formula.own_statistics is not None and formula.n_channels is None:  # no fit has looked
            batch.warn_if_other_layout(self.source_layout)

        view = launch.view_input
        pixels = Pixels(view(values), None if batch.missing is None else view(batch.missing))
        if formula.options.nodata is not None:
            pixels = pixels.without_infinities(formula.options.nodata)
        target_type, fused = launch.result.dtype, launch.fuses_z_score
        affine = self.affine(pixels, launch.source, target_type, batch.colour, draws, fused)
        if launch.range_check is not None:
            launch.range_check(pixels, batch.name)
        if launch.in_place:
            given, out = x, values
        elif out is None:
            shape = None if launch.keeps_memory_order else launch.result.shape
            out = outputs.allocate(values, launch.result.dtype, shape)

        def write() -> Array:
            target = launch.view_result(np.asarray(out) if isinstance(out, np.ndarray) else out)
            if launch.write is None:
                launch.write = (
                    self.backend.bind_z_score(pixels, affine, target)
                    if fused
                    else self.backend.bind(pixels, affine, target, launch.in_place)
                )
            launch.write(pixels, affine, target)
            if given is None:
                return out if values is x else view_as_tensor(out)
            if not isinstance(given, np.ndarray):
                mark_as_written(given)
            return given

        return write

    def _decide(
        self, batch: Batch, values: Array, out: Any, may_overwrite: bool, measures: bool
    ) -> _Launch:
        x, layout, result = batch.values, self.source_layout, self.describe(batch, out)
        source, keeps_layout = type_name(x), self.formula.options.output_layout is None
        in_place = (
            may_overwrite
            and (source, batch.axes) == (result.dtype, result.axes)
            and batch.colour is None
            and batch.missing is None
            and (keeps_layout or _is_contiguous(x))
        )
        own, pixels = self.formula.own_statistics, batch._replace(values=values).pixels(layout)
        is_new = self.copy and out is None
        fused = own is not None and own.is_plain_z_score and measures and is_new
        return _Launch(
            source,
            result,
            to_canonical(batch.axes, layout),
            to_canonical(result.axes, layout),
            self._range_check(source),
            in_place,
            keeps_memory_order=keeps_layout and batch.colour is None,
            fuses_z_score=fused and self.backend.fuses_z_score(pixels, result.dtype),
        )

    def describe(self, batch: Batch, out: Any = None) -> Result:
        """Check the batch's form, and that of any ``out``."""
        formula, layout = self.formula, self.source_layout
        n_channels = formula.n_channels if "C" in self.target_layout else formula.n_channels or 1
        batch.check_channels(layout, n_channels, formula.owner)
        if formula.mean_image is not None:
            formula.check_size(tuple(map(batch.length, canonical_axes(layout)[2:])), batch.name)
        axes, shape = batch.axes, tuple(batch.values.shape)
        if formula.options.output_layout is not None:
            axes = matching_axes(axes, layout, self.target_layout)
            shape = rearranged_shape(shape, batch.axes, axes)

        chosen = self.inverse_type if self.inverse else formula.options.dtype
        if out is not None:
            chosen = outputs.check_out_form(out, batch.values, shape, chosen)
        dtype = chosen or default_output_type(type_name(batch.values))
        if dtype == "bfloat16" and not is_tensor(batch.values if out is None else out):
            raise ValueError(
                "NumPy has no bfloat16. Pass a torch tensor, or choose dtype='float16'."
            )
        return Result(axes, shape, dtype)

    def affine(
        self,
        pixels: Pixels,
        source: str,
        target: str,
        colour: str | None,
        draws: PerImageTerms | None,
        fused: bool = False,
    ) -> Affine:
        """If it is ``fused``, the back end measures each image's own statistics as it writes."""
        formula, masked = self.formula, pixels.missing is not None
        n_channels = pixels.values.shape[1]
        if isinstance(draws, PerImageScaling):
            formula, draws = formula.measured(draws), None
        elif formula.own_statistics is not None and not fused and 0 not in pixels.values.shape:
            nodata = as_held_by(source, formula.options.nodata)
            own = self.backend.own_statistics(pixels, nodata, formula.own_statistics)
            formula = formula.measured(own)

        key = (source, target, n_channels, colour, masked)
        is_constant = self.keeps_affines and draws is None and formula is self.formula
        if is_constant and (affine := self._affines.get(key)) is not None:
            return affine
        if self.inverse:
            affine = formula.inverse_affine(source, target, n_channels)
        else:
            affine = formula.affine(
                source, target, n_channels, colour=colour, masked=masked, draws=draws
            )
        if is_constant and not (is_tensor(formula.std) and is_capturing()):
            nbytes = 1 if formula.mean_image is None else 2 * formula.mean_image.nbytes
            keep(self._affines, key, affine, min(_MAX_AFFINE_BYTES // nbytes, _MAX_AFFINES))
        return affine

    def write_into(
        self, batch: Batch, out: Any, index: tuple[Any, ...], draws: PerImageTerms | None = None
    ) -> None:
        """Put the result in ``out[index]``: straight there, unless out is a store or tracked."""
        tensors = [array for array in (batch.values, out) if is_tensor(array)]
        in_memory = isinstance(out, np.ndarray) or is_tensor(out)
        if in_memory and not self.inverse and not (tensors and is_tracked(*tensors)):
            self(batch, out[index], draws)
            return
        result = self.prepare(batch, None, draws, copy=True)()
        out[index] = view_as_array(result) if is_tensor(result) and not is_tensor(out) else result

    def _range_check(self, source: str) -> RangeCheck | None:
        formula = self.formula
        brightest = None if self.inverse else formula.brightest
        return RangeCheck.of(
            source, formula.options.nodata, formula.units, brightest, formula.has_max_value
        )

    def _prepare_subclass(
        self, batch: Batch, out: Any, draws: PerImageTerms | None, copy: bool
    ) -> Callable[[], Array]:
        x, plain = batch.values, without_subclass(batch.values)
        write = self.prepare(batch._replace(values=plain), out, draws, copy=copy)

        def write_as_subclass() -> Array:
            result = write()
            return out if out is not None else x if result is plain else like_subclass(result, x)

        return write_as_subclass

    def _prepare_tracked(
        self, batch: Batch, out: Any, draws: PerImageTerms | None
    ) -> Callable[[], Array]:
        if out is not None:
            raise ValueError("Gradients cannot flow into out. Leave it out, or detach X.")
        values = batch.values.detach()
        # Under autograd alone, the values can still be looked at.
        if not is_tracked(values) and (check := self._range_check(type_name(values))):
            check(Pixels(values), batch.name)
        return lambda: self.tracked(batch, draws)

    def tracked(self, batch: Batch, draws: PerImageTerms | None = None) -> Array:
        """The result for a tensor, by operations that autograd and torch.compile can follow."""
        from imgnorm._backends.torch import operations
        from imgnorm._backends.torch.plain import refusing_other_types

        axes, _, target = self.describe(batch)
        x, canonical = batch.values, canonical_axes(self.source_layout)
        if not self.inverse:
            x = refusing_other_types(x, self.formula)
        device = x.device if self.backend.device is None else self.backend.torch_device(x)
        pixels = Pixels(rearrange(x.to(device), batch.axes, canonical))
        pixels = pixels.without_infinities(self.formula.options.nodata)
        affine = self.affine(pixels, type_name(x), target, None, draws)
        y = operations.apply_tracked(pixels, affine, type_name(x), target)
        y = rearrange(y, canonical, axes).to(x.device)
        return y if self.formula.options.output_layout is None else y.contiguous()


def _is_contiguous(x: Array) -> bool:
    return x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()

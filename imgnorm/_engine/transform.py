"""Transforming one batch: from a ``Formula`` to a call of the back end."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend, Write
from imgnorm._backends.host import (
    bind_views,
    is_capturing,
    is_plain_subclass,
    is_plain_tensor,
    is_tracked,
    like_subclass,
    mark_as_written,
    on_host_as_array,
    view_as_array,
    view_as_tensor,
    without_subclass,
)
from imgnorm._core import mismatch
from imgnorm._core.affine import Affine, replace
from imgnorm._core.arrays import Array, default_output_type, form_of, is_tensor, keep, type_name
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.layout import (
    canonical_axes,
    matching_axes,
    rearrange,
    rearranged_shape,
    to_canonical,
)
from imgnorm._core.messages import RangeWarning, report
from imgnorm._core.parameters import Key
from imgnorm._core.pixels import Pixels
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, PixelCheck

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
    check: PixelCheck | None
    looks_right: Callable[[Array], bool] | None
    in_place: bool
    keeps_memory_order: bool
    fuses_z_score: bool
    write: Write | None = None  # bound on first use


@dataclass(eq=False)
class Plan:
    """One direction of one normaliser.

    ``prepare`` decides once for each form of input: its shape, strides and type. Where the same
    form would only take the same steps again, it leaves them as one function for ``repeat``.
    """

    formula: Formula
    backend: Backend
    _: KW_ONLY
    copy: bool = True
    inverse: bool = False
    inverse_type: str | None = None
    keeps_affines: bool = True  # not under a tracer, whose constants belong to one graph

    def __post_init__(self) -> None:
        options = self.formula.options
        layouts = (options.layout, options.output_layout or options.layout)
        self.source_layout, self.target_layout = layouts[::-1] if self.inverse else layouts
        self._affines: dict[Hashable, Affine] = {}
        self._checks: dict[str, PixelCheck | None] = {}
        self._launches: dict[Hashable, _Launch] = {}
        self._functions: dict[Hashable, Callable[[Array], Array | None]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_affines": {}, "_checks": {}, "_launches": {}, "_functions": {}}

    def repeat(self, x: object) -> Array | None:
        """The result for a plain array or tensor of a known form, or None if it needs a source."""
        if not self._functions:
            return None
        if type(x) is not np.ndarray and not is_plain_tensor(x):
            return None
        function = self._functions.get(form_of(x))
        return None if function is None else function(x)

    @property
    def key(self) -> Key:
        """Where the images of its input's records are. Results are records only for several."""
        key = self.formula.options.key
        return key if isinstance(key, tuple) or not self.inverse else None

    def with_options(self, **options: Any) -> "Plan":
        formula = replace(self.formula, options=self.formula.options._replace(**options))
        return dataclasses.replace(self, formula=formula)

    def __call__(
        self, batch: Batch, out: object = None, terms: PerImageTerms | None = None
    ) -> Array:
        return self.prepare(batch, out, terms)()

    def prepare(
        self,
        batch: Batch,
        out: Any = None,
        terms: PerImageTerms | None = None,
        *,
        copy: bool = False,
        repeatable: bool = False,
    ) -> Callable[[], Array]:
        """Do all that can fail on bad input, and return the function that does the writing.

        It is ``repeatable`` if any X of the same form would have given a batch like this.
        """
        formula = self.formula
        if (units := formula.units.declaring(batch.max_value)) is not formula.units:
            plan = dataclasses.replace(self, formula=replace(formula, units=units))
            return plan.prepare(batch, out, terms, copy=copy)
        if batch.scales and not self.inverse:
            own = formula if terms is None or not formula.scales else terms.applied_to(formula)
            report(
                formula.options.on_mismatch, mismatch.wrong_scales(own, batch.scales, batch.name)
            )
        if batch.colour == "L" and formula.n_channels == 3:
            batch = batch.in_colour()
        x = values = batch.values
        repeatable &= self.copy and out is terms is batch.missing is batch.max_value is None
        repeatable &= batch.valid is None
        function = repeatable and batch.colour and self._functions.get((form_of(x), batch.colour))
        if function and (result := function(x)) is not None:
            return lambda: result
        if not isinstance(x, np.ndarray):
            if is_plain_subclass(x):
                return self._prepare_subclass(batch, out, terms, copy)
            if is_tracked(x):
                return self._prepare_tracked(batch, out, terms)
            values = on_host_as_array(x) if isinstance(out, np.ndarray) else self.backend.view(x)
        may_overwrite = not (self.copy or copy) and out is None and outputs.is_writable(x)
        given = out
        if out is not None and type(out) is not np.ndarray:
            outputs.check_out_kind(out)
            if isinstance(values, np.ndarray):
                out = on_host_as_array(out)

        mirrors = formula.mirror if terms is None else terms.mirror is not None
        key = (batch.axes, batch.colour, values is x, may_overwrite, terms is None, mirrors)
        forms = (
            form_of(values),
            batch.missing is None or form_of(batch.missing),
            batch.valid is None,
            out is None or (form_of(out), out is given),
        )
        launch = self._launches.get((key, forms))
        if launch is None:
            launch = self._decide(
                batch, values, given, may_overwrite and not mirrors, terms is None
            )
            keep(self._launches, (key, forms), launch)
        if given is not None:
            outputs.check_out_memory(given, x)

        view = launch.view_input
        pixels = Pixels(view(values), None if batch.missing is None else view(batch.missing))
        pixels = pixels.marking(formula.options.nodata)
        target_type, fused = launch.result.dtype, launch.fuses_z_score
        counted = pixels  # A file's padding is mapped like any pixel, but says nothing of the rest.
        if batch.valid is not None and batch.valid.any():
            counted = pixels._replace(valid=np.broadcast_to(view(batch.valid), pixels.values.shape))
        affine = self.affine(counted, launch.source, target_type, batch.colour, terms, fused)
        if launch.check and launch.looks_right and not launch.looks_right(pixels.values):
            launch.check(counted, affine, batch.name)
        repeatable = repeatable and pixels.missing is None and affine in self._affines.values()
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
            if repeatable and not outputs.is_large(out):
                form = (form_of(x), batch.colour) if batch.colour else form_of(x)
                keep(self._functions, form, self._function(launch, affine, values, x, out))
            if given is None:
                return out if values is x else view_as_tensor(out)
            if not isinstance(given, np.ndarray):
                mark_as_written(given)
            return given

        return write

    def _function(
        self, launch: _Launch, affine: Affine, values: Array, x: Array, out: Array
    ) -> Callable[[Array], Array | None]:
        """What ``prepare`` has just done, with every decision made. It holds on to no pixels."""
        assert launch.write is not None
        write, looks_right = self.backend.with_affine(launch.write, affine), launch.looks_right
        view_input, view_result = launch.view_input, launch.view_result
        allocate = outputs.allocator(out)

        def function(values: Array) -> Array | None:
            pixels = view_input(values)
            if looks_right is not None and not looks_right(pixels):
                return None
            out = allocate(values)
            write(pixels, view_result(out))
            return out

        if values is x:
            return function
        as_array, as_tensor = bind_views(x, out)

        def by_way_of_numpy(tensor: Array) -> Array | None:
            out = function(as_array(tensor))
            return None if out is None else as_tensor(out)

        return by_way_of_numpy

    def _decide(
        self, batch: Batch, values: Array, out: object, may_overwrite: bool, measures: bool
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
        own, pixels = self.formula.per_image, batch._replace(values=values).pixels(layout)
        pixels = pixels.marking(self.formula.options.nodata)
        is_new = self.copy and out is batch.valid is None and self.formula.units.input_order is None
        fused = own is not None and own.is_plain_z_score and measures and is_new
        # A mask may have left out the very pixels that would be found.
        check = self._check(source) if measures or own is None else None
        return _Launch(
            source,
            result,
            to_canonical(batch.axes, layout),
            to_canonical(result.axes, layout),
            check,
            None if check is None else check.bind(pixels),
            in_place,
            keeps_memory_order=keeps_layout and batch.colour is None,
            fuses_z_score=fused and self.backend.fuses_z_score(pixels, result.dtype),
        )

    def describe(self, batch: Batch, out: object = None) -> Result:
        """Check the batch's form, and that of any ``out``."""
        formula, layout = self.formula, self.source_layout
        n_channels = formula.n_channels if "C" in self.target_layout else formula.n_channels or 1
        batch.check_channels(layout, n_channels, formula.owner)
        if not self.inverse and formula.options.on_mismatch != "ignore":
            if formula.per_image is not None and (n_channels is None or batch.axes == "NC"):
                batch.check_shape(formula.options, per_image=formula.per_image.per_channel)
            if not (batch.max_value and formula.units.max_value == "auto"):
                found = mismatch.wrong_type(formula, type_name(batch.values), batch.name)
                report(formula.options.on_mismatch, found, RangeWarning)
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
        terms: PerImageTerms | None,
        fused: bool = False,
    ) -> Affine:
        """If it is ``fused``, the back end measures each image's own statistics as it writes."""
        formula, masked = self.formula, pixels.missing is not None
        n_channels = pixels.values.shape[1]
        if terms is None and formula.per_image and not fused and 0 not in pixels.values.shape:
            nodata = formula.options.nodata_in(source)
            ordered = pixels.in_order(formula.units.channel_order(n_channels, colour))
            terms = self.backend.per_image_scaling(ordered, nodata, formula.per_image)
        if terms is not None:
            formula = terms.applied_to(formula)

        key = (source, target, n_channels, colour, masked)
        is_constant = self.keeps_affines and terms is None
        if is_constant and (affine := self._affines.get(key)) is not None:
            return affine
        if self.inverse:
            affine = formula.inverse_affine(source, target, n_channels)
        else:
            affine = formula.affine(source, target, n_channels, colour=colour, masked=masked)
        if is_constant and not (is_tensor(formula.std) and is_capturing()):
            nbytes = 1 if formula.mean_image is None else 2 * formula.mean_image.nbytes
            keep(self._affines, key, affine, min(_MAX_AFFINE_BYTES // nbytes, _MAX_AFFINES))
        return affine

    def write_into(
        self, batch: Batch, out: Any, index: tuple[Any, ...], terms: PerImageTerms | None = None
    ) -> None:
        """Put the result in ``out[index]``: straight there, unless out is a store or tracked."""
        tensors = [array for array in (batch.values, out) if is_tensor(array)]
        in_memory = isinstance(out, np.ndarray) or is_tensor(out)
        if in_memory and not self.inverse and not (tensors and is_tracked(*tensors)):
            self(batch, out[index], terms)
            return
        result = self.prepare(batch, None, terms, copy=True)()
        out[index] = view_as_array(result) if is_tensor(result) and not is_tensor(out) else result

    def _check(self, source: str) -> PixelCheck | None:
        if source not in self._checks:
            formula = self.formula
            is_off = self.inverse or formula.options.on_mismatch == "ignore"
            is_decided = is_off or mismatch.wrong_type(formula, source, "X") is not None
            limits = None if is_decided else mismatch.limits_for(formula, source)
            self._checks[source] = limits and PixelCheck(formula, source, limits)
        return self._checks[source]

    def _prepare_subclass(
        self, batch: Batch, out: object, terms: PerImageTerms | None, copy: bool
    ) -> Callable[[], Array]:
        x, plain = batch.values, without_subclass(batch.values)
        write = self.prepare(batch._replace(values=plain), out, terms, copy=copy)

        def write_as_subclass() -> Array:
            result = write()
            return out if out is not None else x if result is plain else like_subclass(result, x)

        return write_as_subclass

    def _prepare_tracked(
        self, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Callable[[], Array]:
        if out is not None:
            raise ValueError("Gradients cannot flow into out. Leave it out, or detach X.")
        plain, source = batch._replace(values=batch.values.detach()), type_name(batch.values)
        # Under autograd alone, the values can still be looked at.
        if not is_tracked(plain.values) and terms is None and (check := self._check(source)):
            target = self.describe(plain).dtype
            pixels = plain.pixels(self.source_layout).map(on_host_as_array)
            pixels = pixels.marking(self.formula.options.nodata)
            if not check.bind(pixels)(pixels.values):
                affine = self.formula.affine(source, target, plain.length("C"))
                check(pixels, affine, batch.name)
        return lambda: self.tracked(batch, terms)

    def tracked(self, batch: Batch, terms: PerImageTerms | None = None) -> Array:
        """The result for a tensor, by operations that autograd and torch.compile can follow."""
        from imgnorm._backends.torch import operations
        from imgnorm._backends.torch.plain import refusing_other_types

        axes, _, target = self.describe(batch)
        x, canonical = batch.values, canonical_axes(self.source_layout)
        if not self.inverse:
            x = refusing_other_types(x, self.formula)
        device = x.device if self.backend.device is None else self.backend.torch_device(x)
        pixels = Pixels(rearrange(x.to(device), batch.axes, canonical))
        pixels = pixels.marking(self.formula.options.nodata)
        affine = self.affine(pixels, type_name(x), target, None, terms)
        y = operations.apply_tracked(pixels, affine, type_name(x), target)
        y = rearrange(y, canonical, axes).to(x.device)
        return y if self.formula.options.output_layout is None else y.contiguous()


def _is_contiguous(x: Array) -> bool:
    return x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()

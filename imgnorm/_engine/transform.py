"""Transforming one batch: from a ``Formula`` to a call of the back end."""

import dataclasses
import sys
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends import host
from imgnorm._backends.backend import Backend, Write
from imgnorm._backends.host import is_tracked
from imgnorm._core import layout, mismatch
from imgnorm._core.affine import Affine, replace
from imgnorm._core.arrays import Array, default_output_type, form_of, is_tensor, keep, type_name
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.messages import RangeWarning, report
from imgnorm._core.parameters import Key
from imgnorm._core.pixels import Pixels
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, PixelCheck

_MAX_AFFINES = 64
_MAX_AFFINE_BYTES = 128 << 20  # each may hold a rounded copy of a mean image

Repeat = Callable[[Array], Array | None]  # None if the pixels need a closer look


class Result(NamedTuple):
    """What the result for a batch will be."""

    axes: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(eq=False)
class Plan:
    """One direction of one normaliser.

    It decides once for each form of input (its shape, strides and type), in a ``_Launch``. Where
    that form would only take the same steps again, they are kept as one function for ``repeat``.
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
        # These two serve every shape, so that a new one sends no constants to a device, and does
        # not wait for it.
        self._affines: dict[Hashable, Affine] = {}
        self._checks: dict[str, PixelCheck | None] = {}
        self._launches: dict[Hashable, _Launch] = {}
        self._functions: dict[Hashable, Repeat] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_affines": {}, "_checks": {}, "_launches": {}, "_functions": {}}

    def repeat(self, x: object) -> Array | None:
        """The result for a plain array or tensor of a known form, or None if it needs a source."""
        if type(x) is not np.ndarray:
            is_plain = type(x) is getattr(sys.modules.get("torch"), "Tensor", None)
            if not is_plain or is_tracked(x):
                return None
        try:
            function = self._functions.get(form_of(x))
        except RuntimeError:  # a sparse or nested tensor has no form, and its source says so
            return None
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
            found = mismatch.wrong_scales(own, batch.scales, batch.name)
            report(formula.options.on_mismatch, found)
        if batch.colour == "L" and formula.n_channels == 3:
            batch = batch.in_colour()
        x = batch.values
        if not isinstance(x, np.ndarray):
            if host.is_plain_subclass(x):
                return self._prepare_subclass(batch, out, terms, copy)
            if is_tracked(x):
                return self._prepare_tracked(batch, out, terms)

        form = None
        extras_are_absent = out is terms is batch.missing is batch.valid is batch.max_value is None
        if repeatable and self.copy and extras_are_absent:
            form = (form_of(x), batch.colour) if batch.colour else form_of(x)
            # A picture has no form until it is a batch, so ``repeat`` has not tried it.
            function = self._functions.get(form) if batch.colour else None
            if function is not None and (result := function(x)) is not None:
                return lambda: result
        may_overwrite = not (self.copy or copy) and out is None and outputs.is_writable(x)
        return self._prepare_kernel(batch, out, terms, may_overwrite, form)

    def _prepare_kernel(
        self, batch: Batch, out: Any, terms: PerImageTerms | None, may_overwrite: bool, form: object
    ) -> Callable[[], Array]:
        """If there is a ``form``, writing leaves a function under it."""
        # The kernels read ``values`` and write ``target``, which share memory with X and out.
        x, target = batch.values, out
        values = host.on_host_as_array(x) if isinstance(out, np.ndarray) else self.backend.view(x)
        if out is not None and type(out) is not np.ndarray:
            outputs.check_out_kind(out)
            target = host.on_host_as_array(out) if isinstance(values, np.ndarray) else out

        mirrors = self.formula.mirror if terms is None else terms.mirror is not None
        key = (
            (batch.axes, batch.colour, form_of(values), values is x, may_overwrite),
            (batch.missing is None or form_of(batch.missing), batch.valid is None),
            (terms is None, mirrors),
            out is None or (form_of(target), target is out),
        )
        if (launch := self._launches.get(key)) is None:
            launch = _Launch(self, batch, values, out, may_overwrite and not mirrors, terms)
            keep(self._launches, key, launch)
        if out is not None:
            outputs.check_out_memory(out, x)

        pixels = counted = launch.pixels(values, batch.missing)
        # A file's padding is mapped like any pixel, but says nothing of the rest.
        if batch.valid is not None and batch.valid.any():
            valid = np.broadcast_to(launch.view_input(batch.valid), pixels.values.shape)
            counted = pixels._replace(valid=valid)
        affine = self.affine(counted, launch.source, launch.result.dtype, batch.colour, terms)
        if launch.check is not None and not launch.looks_right(pixels.values):
            launch.check(counted, affine, batch.name)
        if launch.in_place:
            out, target = x, values
        elif out is None:
            target = outputs.allocate(values, launch.result.dtype, launch.contiguous_shape)

        def write() -> Array:
            launch.write(pixels, affine, target)
            is_constant = form and pixels.missing is None and affine in self._affines.values()
            if is_constant and not outputs.is_large(target):
                keep(self._functions, form, launch.function(affine, x, values, target))
            if out is None:
                return target if values is x else host.view_as_tensor(target)
            if not isinstance(out, np.ndarray):
                host.mark_as_written(out)
            return out

        return write

    def describe(self, batch: Batch, out: object = None) -> Result:
        """Check the batch's form, and that of any ``out``."""
        formula, given = self.formula, self.source_layout
        n_channels = formula.n_channels if "C" in self.target_layout else formula.n_channels or 1
        batch.check_channels(given, n_channels, formula.owner)
        if not self.inverse and formula.options.on_mismatch != "ignore":
            if formula.per_image is not None and (n_channels is None or batch.axes == "NC"):
                batch.check_shape(formula.options, per_image=formula.per_image.per_channel)
            if not (batch.max_value and formula.units.max_value == "auto"):
                found = mismatch.wrong_type(formula, type_name(batch.values), batch.name)
                report(formula.options.on_mismatch, found, RangeWarning)
        if formula.mean_image is not None:
            size = tuple(map(batch.length, layout.canonical_axes(given)[2:]))
            formula.check_size(size, batch.name)
        axes, shape = batch.axes, tuple(batch.values.shape)
        if formula.options.output_layout is not None:
            axes = layout.matching_axes(axes, given, self.target_layout)
            shape = layout.rearranged_shape(shape, batch.axes, axes)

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
    ) -> Affine:
        formula, masked = self.formula, pixels.missing is not None
        n_channels = pixels.values.shape[1]
        if terms is None and formula.per_image and 0 not in pixels.values.shape:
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
        if is_constant and not (is_tensor(formula.std) and host.is_capturing()):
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
        needs_array = is_tensor(result) and not is_tensor(out)
        out[index] = host.view_as_array(result) if needs_array else result

    def pixel_check(self, source: str) -> PixelCheck | None:
        if source not in self._checks:
            limits = None if self.inverse else mismatch.limits_for(self.formula, source)
            self._checks[source] = limits and PixelCheck(self.formula, source, limits)
        return self._checks[source]

    def _prepare_subclass(
        self, batch: Batch, out: object, terms: PerImageTerms | None, copy: bool
    ) -> Callable[[], Array]:
        x, plain = batch.values, host.without_subclass(batch.values)
        write = self.prepare(batch._replace(values=plain), out, terms, copy=copy)

        def write_as_subclass() -> Array:
            result = write()
            if out is not None:
                return out
            return x if result is plain else host.like_subclass(result, x)

        return write_as_subclass

    def _prepare_tracked(
        self, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Callable[[], Array]:
        if out is not None:
            raise ValueError("Gradients cannot flow into out. Leave it out, or detach X.")
        plain, source = batch._replace(values=batch.values.detach()), type_name(batch.values)
        # Under autograd alone, the values can still be looked at.
        if not is_tracked(plain.values) and terms is None and (check := self.pixel_check(source)):
            target = self.describe(plain).dtype
            pixels = plain.pixels(self.source_layout).map(host.on_host_as_array)
            pixels = pixels.marking(self.formula.options.nodata)
            if not check.bind(pixels)(pixels.values):
                affine = self.formula.affine(source, target, plain.length("C"))
                check(pixels, affine, batch.name)
        return lambda: self.tracked(batch, terms)

    def tracked(self, batch: Batch, terms: PerImageTerms | None = None) -> Array:
        """The result for a tensor, by operations that autograd and torch.compile can follow."""
        from imgnorm._backends.torch import operations, plain

        axes, _, target = self.describe(batch)
        x, canonical = batch.values, layout.canonical_axes(self.source_layout)
        if not self.inverse:
            x = plain.refusing_other_types(x, self.formula)
        device = x.device if self.backend.device is None else self.backend.torch_device(x)
        pixels = Pixels(layout.rearrange(x.to(device), batch.axes, canonical))
        pixels = pixels.marking(self.formula.options.nodata)
        affine = self.affine(pixels, type_name(x), target, None, terms)
        y = operations.apply_tracked(pixels, affine, type_name(x), target)
        y = layout.rearrange(y, canonical, axes).to(x.device)
        return y if self.formula.options.output_layout is None else y.contiguous()


class _Launch:
    """What is checked and decided for the first batch of a form, and holds for all the others."""

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        values: Array,
        out: object,
        may_overwrite: bool,
        terms: PerImageTerms | None,
    ) -> None:
        formula, x = plan.formula, batch.values
        self._backend, self._nodata = plan.backend, formula.options.nodata
        self.source, self.result = type_name(x), plan.describe(batch, out)
        self.view_input = layout.to_canonical(batch.axes, plan.source_layout)
        self._view_result = layout.to_canonical(self.result.axes, plan.source_layout)
        self._write: Write | None = None  # bound on first use

        keeps_order = formula.options.output_layout is None and batch.colour is None
        self.contiguous_shape = None if keeps_order else self.result.shape
        self.in_place = (
            may_overwrite
            and (self.source, batch.axes) == (self.result.dtype, self.result.axes)
            and batch.colour is batch.missing is None
            and (keeps_order or (x.is_contiguous() if is_tensor(x) else x.flags.c_contiguous))
        )

        own, pixels = formula.per_image, self.pixels(values, batch.missing)
        # Given statistics may have had a mask, which left out the very pixels that would be found.
        self.check = None if own and terms is not None else plan.pixel_check(self.source)
        self.looks_right = self.check.bind(pixels) if self.check else lambda values: True

    def pixels(self, values: Array, missing: Array | None) -> Pixels:
        missing = None if missing is None else self.view_input(missing)
        return Pixels(self.view_input(values), missing).marking(self._nodata)

    def write(self, pixels: Pixels, affine: Affine, out: Array) -> None:
        out = self._view_result(np.asarray(out) if isinstance(out, np.ndarray) else out)
        if self._write is None:
            self._write = self._backend.bind(pixels, affine, out, self.in_place)
        self._write(pixels, affine, out)

    def function(self, affine: Affine, x: Array, values: Array, out: Array) -> Repeat:
        """The call that has just been made, with every decision made. It holds on to no pixels."""
        assert self._write is not None
        write, allocate = self._backend.with_affine(self._write, affine), outputs.allocator(out)
        view_input, view_result, looks_right = self.view_input, self._view_result, self.looks_right
        as_array, as_tensor = (None, None) if values is x else host.bind_views(x, out)

        def function(x: Array) -> Array | None:
            values = x if as_array is None else as_array(x)
            pixels = view_input(values)
            if not looks_right(pixels):
                return None
            out = allocate(values)
            write(pixels, view_result(out))
            return out if as_tensor is None else as_tensor(out)

        return function

"""Transforming one batch: from a ``Formula`` to a call of the back end."""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from imgnorm._backends import host
from imgnorm._backends.backend import Backend, Write
from imgnorm._backends.host import is_tracked
from imgnorm._core import fit_rules, layout, mismatch
from imgnorm._core.affine import Affine, replace
from imgnorm._core.arrays import (
    INTEGER_RANGES,
    Array,
    cache_put,
    default_output_type,
    form_of,
    is_tensor,
    type_name,
)
from imgnorm._core.chain import Chain
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.messages import RangeWarning, report
from imgnorm._core.parameters import Key
from imgnorm._core.pixels import Pixels
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch
from imgnorm._engine.checks import History, ValueCheck
from imgnorm._engine.domain import DomainCheck, lacks_missing_value
from imgnorm._engine.each_image import ImageMasks, check_finite_on_device, measure_each_image

_MAX_MAPS = 64
_MAX_MAP_BYTES = 128 << 20  # each may hold a rounded copy of a mean image

# Gives the result for an array, or None if its values need the full check.
Shortcut = Callable[[Array], Array | None]


class Result(NamedTuple):
    """What the result for a batch will be."""

    axes: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(eq=False)
class Plan:
    """One direction of one normaliser, ready to be applied to batches.

    It makes its decisions once for each shape, strides and type of input, in a ``_Launch``. For
    plain arrays it also keeps the whole call as one function, which ``repeat`` uses.
    """

    formula: Formula
    backend: Backend
    _: KW_ONLY
    copy: bool = True
    inverse: bool = False
    inverse_type: str | None = None
    type_is_implied: bool = False  # whether inverse_type comes from the fit, and not from the call
    keeps_maps: bool = True  # False under a tracer, whose constants belong to one graph
    history: History = field(default_factory=History)

    keeps_units: ClassVar[bool] = False  # whether a result is in its input's units

    def __post_init__(self) -> None:
        options = self.formula.options
        self.source_layout = options.layout
        self.target_layout = options.output_layout or options.layout
        if self.inverse:
            self.source_layout = self.target_layout
            self.target_layout = options.layout
        self._clear_caches()

    def _clear_caches(self) -> None:
        # The maps serve every shape, so that a new shape sends no constants to a device.
        self._maps: dict[Hashable, Affine | Chain] = {}
        self._checks: dict[str, ValueCheck | None] = {}
        self._launches: dict[Hashable, _Launch] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._plans_by_max_value: dict[float, Plan] = {}

    def __getstate__(self) -> dict[str, object]:
        """Leave the caches out, since they hold compiled kernels."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._clear_caches()

    def repeat(self, x: object) -> Array | None:
        """Return the result for a plain array or tensor like an earlier one, or else None.

        On one small image, this is 12 times as fast as opening it as a source.
        """
        if type(x) is not np.ndarray:
            is_plain_tensor = type(x) is getattr(sys.modules.get("torch"), "Tensor", None)
            if not is_plain_tensor or is_tracked(x):
                return None
        try:
            shortcut = self._shortcuts.get(form_of(x))
        except RuntimeError:  # a sparse or nested tensor has no strides, and its source says so
            return None
        return None if shortcut is None else shortcut(x)

    @property
    def key(self) -> Key:
        """Where the images are in the input's records. Results are records only for several."""
        key = self.formula.options.key
        if self.inverse and not isinstance(key, tuple):
            return None
        return key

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

        It is ``repeatable`` if any X of this shape, strides and type would give such a batch.
        """
        plan = self._for_declared_depth(batch)
        if plan is not self:
            return plan.prepare(batch, out, terms, copy=copy)
        self._check_scales(batch, terms)
        if batch.colour == "L" and self.formula.n_channels == 3:
            batch = batch.in_colour()
        x = batch.values
        if not isinstance(x, np.ndarray):
            if host.is_plain_subclass(x):
                return self._prepare_subclass(batch, out, terms, copy)
            if is_tracked(x):
                return self._prepare_tracked(batch, out, terms)

        shortcut_key: Hashable = None
        extras = (out, terms, batch.missing, batch.valid, batch.max_value, batch.scales)
        if repeatable and self.copy and all(extra is None for extra in extras):
            shortcut_key = form_of(x)
            if batch.colour:
                # A PIL image is no array until it is a batch, so ``repeat`` has not tried it.
                shortcut_key = (shortcut_key, batch.colour)
                shortcut = self._shortcuts.get(shortcut_key)
                result = None if shortcut is None else shortcut(x)
                if result is not None:
                    return lambda: result
        may_overwrite = not (self.copy or copy) and out is None and outputs.is_writable(x)
        return self._prepare_kernel(batch, out, terms, may_overwrite, shortcut_key)

    def _for_declared_depth(self, batch: Batch) -> "Plan":
        """Return the plan for a file that declares its full brightness, and else this one."""
        units = self.formula.units.declaring(batch.max_value)
        if batch.max_value is None or units is self.formula.units:
            return self
        if batch.max_value not in self._plans_by_max_value:
            plan = dataclasses.replace(self, formula=replace(self.formula, units=units))
            self._plans_by_max_value[batch.max_value] = plan
        return self._plans_by_max_value[batch.max_value]

    def _check_scales(self, batch: Batch, terms: PerImageTerms | None) -> None:
        """Report a batch that declares another scale and offset than the fitted files did."""
        formula = self.formula
        if self.inverse or not batch.scales or not formula.scales:
            return
        if terms is not None:  # each group has its own
            formula = terms.applied_to(formula)
        finding = mismatch.wrong_scales(formula, batch.scales, batch.name)
        report(formula.options.on_mismatch, finding)

    def _prepare_kernel(
        self,
        batch: Batch,
        out: Any,
        terms: PerImageTerms | None,
        may_overwrite: bool,
        shortcut_key: Hashable,
    ) -> Callable[[], Array]:
        """Prepare a kernel's call. Writing leaves a shortcut under the key, if there is one."""
        # The kernels read ``values`` and write ``target``, which share memory with X and out.
        x = batch.values
        values = host.on_host_as_array(x) if isinstance(out, np.ndarray) else self.backend.view(x)
        target = out
        if out is not None and type(out) is not np.ndarray:
            outputs.check_out_kind(out)
            if isinstance(values, np.ndarray):
                target = host.on_host_as_array(out)

        launch = self._launch_for(batch, values, out, target, terms, may_overwrite)
        if out is not None:
            outputs.check_out_memory(out, x)
        pixels = launch.pixels(values, batch.missing)
        counted = pixels
        # A file's padding is mapped like any pixel, but counts in no check or statistic.
        if batch.valid is not None and batch.valid.any():
            valid = np.broadcast_to(launch.view_input(batch.valid), pixels.values.shape)
            counted = pixels._replace(valid=valid)
        if launch.check_domain is not None:
            launch.check_domain(pixels, batch.colour, batch.name)
        mapping = self.map_for(counted, launch.source, launch.result.dtype, batch.colour, terms)
        if launch.check is not None and not launch.is_cleared(pixels.values):
            launch.check(counted, lambda: mapping, batch.name)

        if launch.in_place:
            out = x
            target = values
        elif out is None:
            target = outputs.allocate(values, launch.result.dtype, launch.contiguous_shape)

        def write() -> Array:
            launch.write(pixels, mapping, target)
            is_constant = pixels.missing is None and mapping in self._maps.values()
            if shortcut_key is not None and is_constant and not outputs.is_large(target):
                cache_put(
                    self._shortcuts, shortcut_key, launch.shortcut(mapping, x, values, target)
                )
            if out is None:
                return target if values is x else host.view_as_tensor(target)
            if not isinstance(out, np.ndarray):
                host.mark_as_written(out)
            return out

        return write

    def _launch_for(
        self,
        batch: Batch,
        values: Array,
        out: Any,
        target: Any,
        terms: PerImageTerms | None,
        may_overwrite: bool,
    ) -> "_Launch":
        """Return the cached decisions for such a call, making them if it is the first."""
        mirrors = self.formula.mirror if terms is None else terms.mirror is not None
        input_key = (batch.axes, batch.colour, form_of(values), values is batch.values)
        mask_key = (batch.missing is None or form_of(batch.missing), batch.valid is None)
        output_key = out is None or (form_of(target), target is out)
        key = (input_key, mask_key, output_key, may_overwrite, terms is None, mirrors)
        launch = self._launches.get(key)
        if launch is None:
            # A mirror in place would read pixels that it has already written.
            launch = _Launch(self, batch, values, out, may_overwrite and not mirrors, terms)
            cache_put(self._launches, key, launch)
        return launch

    def describe(self, batch: Batch, out: object = None) -> Result:
        """Check the shape and the type of the batch and of any ``out``, and describe the result."""
        formula = self.formula
        n_channels = formula.n_channels
        if n_channels is None and "C" not in self.target_layout:
            n_channels = 1
        batch.check_channels(self.source_layout, n_channels, formula.owner)
        if not self.inverse and formula.options.on_mismatch != "ignore":
            self._check_shape_and_type(batch, n_channels)
        if formula.mean_image is not None:
            pixel_axes = layout.canonical_axes(self.source_layout)[2:]
            formula.check_size(tuple(map(batch.length, pixel_axes)), batch.name)

        axes = batch.axes
        shape = tuple(batch.values.shape)
        if formula.options.output_layout is not None:
            axes = layout.matching_axes(axes, self.source_layout, self.target_layout)
            shape = layout.rearranged_shape(shape, batch.axes, axes)

        dtype = self.inverse_type if self.inverse else formula.options.dtype
        if out is not None:
            dtype = outputs.check_out_form(out, batch.values, shape, dtype)
        if dtype is None:
            dtype = default_output_type(type_name(batch.values))
        if dtype == "bfloat16" and not is_tensor(batch.values if out is None else out):
            raise ValueError(
                "NumPy has no bfloat16. Pass a torch tensor, or choose dtype='float16'."
            )
        return Result(axes, shape, dtype)

    def _check_shape_and_type(self, batch: Batch, n_channels: int | None) -> None:
        """Run the rules that need no values, and so also hold on devices and under tracers."""
        formula = self.formula
        on_mismatch = formula.options.on_mismatch
        report(on_mismatch, mismatch.wrong_result_type(formula), RangeWarning)
        if formula.per_image is not None and (n_channels is None or batch.axes == "NC"):
            batch.check_shape(formula.options, per_image=formula.per_image.per_channel)
        follows_declared_depth = batch.max_value and formula.units.max_value == "auto"
        if not follows_declared_depth:
            finding = mismatch.wrong_type(formula, type_name(batch.values), batch.name)
            report(on_mismatch, finding, RangeWarning)

    def map_for(
        self,
        pixels: Pixels,
        source: str,
        target: str,
        colour: str | None,
        terms: PerImageTerms | None,
    ) -> Affine | Chain:
        """Return the map for these pixels, measuring each image first if the formula says so."""
        formula = self.formula
        shape = pixels.values.shape
        if terms is None and formula.per_image and 0 not in shape:
            terms = measure_each_image(pixels, formula, self.backend, colour)
            if source not in INTEGER_RANGES and lacks_missing_value(formula.options, target):
                check_finite_on_device(terms, "X")

        key = (source, target, shape[1], colour, pixels.missing is not None)
        if formula.matches_each_image:
            valid = terms.stacked(shape) if isinstance(terms, ImageMasks) else pixels.valid
            chain = self._constant_map(key)
            return chain if valid is None else replace(chain, valid=valid)
        if terms is None:
            return self._constant_map(key)
        return self._make_map(terms.applied_to(formula), *key)

    def _constant_map(self, key: tuple[str, str, int, str | None, bool]) -> Affine | Chain:
        """Return the map for the arguments of ``_make_map``, from the cache where that is safe."""
        formula = self.formula
        if not self.keeps_maps:
            return self._make_map(formula, *key)
        mapping = self._maps.get(key)
        if mapping is None:
            mapping = self._make_map(formula, *key)
            # While a CUDA graph is captured, tensors are not really computed, so none is kept.
            if not (is_tensor(formula.std) and host.is_capturing()):
                nbytes = 1 if formula.mean_image is None else 2 * formula.mean_image.nbytes
                cache_put(self._maps, key, mapping, min(_MAX_MAP_BYTES // nbytes, _MAX_MAPS))
        return mapping

    def _make_map(
        self,
        formula: Formula,
        source: str,
        target: str,
        n_channels: int,
        colour: str | None,
        masked: bool,
    ) -> Affine | Chain:
        """Build the formula's map from type ``source`` to ``target``, in this plan's direction."""
        if self.inverse:
            return formula.inverse_map(source, target, n_channels)
        return formula.forward_map(source, target, n_channels, colour=colour, masked=masked)

    def write_into(
        self, batch: Batch, out: Any, index: tuple[Any, ...], terms: PerImageTerms | None = None
    ) -> None:
        """Put the result in ``out[index]``: straight there, unless out is a store or tracked."""
        tensors = [array for array in (batch.values, out) if is_tensor(array)]
        is_in_memory = isinstance(out, np.ndarray) or is_tensor(out)
        if is_in_memory and not self.inverse and not (tensors and is_tracked(*tensors)):
            self(batch, out[index], terms)
            return
        result = self.prepare(batch, None, terms, copy=True)()
        if is_tensor(result) and not is_tensor(out):
            result = host.view_as_array(result)
        out[index] = result

    def value_check(self, source: str) -> ValueCheck | None:
        """Return the check for input of this type, or None if its values need none."""
        if source not in self._checks:
            limits = None if self.inverse else mismatch.limits_for(self.formula, source)
            check = None
            if limits is not None:
                check = ValueCheck(self.formula, source, limits, self.history)
            self._checks[source] = check
        return self._checks[source]

    def reads_values_of(self, batch: Batch) -> bool:
        """Tell whether a check would read this batch's values. Under a tracer there are none."""
        x = batch.values
        if is_tensor(x) and is_tracked(x.detach()):
            return False
        check = self.value_check(type_name(x))
        return check is not None and check.can_read(x)

    def check_values(self, batch: Batch, terms: PerImageTerms | None = None) -> None:
        """Check a batch's values as ``prepare`` does, without preparing to write anything."""
        source = type_name(batch.values)
        check = self.value_check(source)
        if check is None:
            return
        pixels = self.pixels_to_check(batch)
        if not check.bind(pixels)(pixels.values):
            target = self.describe(batch).dtype
            check(pixels, lambda: self.map_for(pixels, source, target, None, terms), batch.name)

    def shows_range(self, batch: Batch) -> bool:
        """Tell whether checking this part of X would say enough about the range of all of it."""
        check = self.value_check(type_name(batch.values))
        return check is None or check.shows_range(self.pixels_to_check(batch))

    def preview(self, batches: Iterable[Batch]) -> None:
        """Record whether any batch of a list is in range, so that a dark one may come first."""
        for batch in batches:
            check = self._for_declared_depth(batch).value_check(type_name(batch.values))
            if check is not None and check.heeds_suspicions and self.reads_values_of(batch):
                check.shows_range(self.pixels_to_check(batch))

    def check_same_scales(self, batches: Iterable[Batch]) -> None:
        """Report batches that declare different scales, since one set of constants cannot suit all.

        Where the fit saw declared scales, each batch is compared with those instead.
        """
        formula = self.formula
        if self.inverse or formula.scales or formula.measures_each_image:
            return
        first_names: dict[str, str] = {}
        for batch in batches:
            if batch.scales and batch.scales not in first_names:
                finding = fit_rules.different_scales(first_names, {batch.scales: batch.name})
                report(formula.options.on_mismatch, finding)
                first_names[batch.scales] = batch.name

    def domain_check(self, source: str, target: str) -> DomainCheck | None:
        """Return the check for values that have no result, or None if the type has none."""
        check = DomainCheck(self.formula, source, target, self.inverse, self.backend.n_threads)
        return check if check.is_needed else None

    def pixels_to_check(self, batch: Batch) -> Pixels:
        """Return a batch's pixels with the missing ones marked, as arrays if on the host."""
        pixels = batch.pixels(self.source_layout)
        if is_tensor(batch.values):
            pixels = pixels.map(lambda tensor: host.on_host_as_array(tensor.detach()))
        return pixels.marking(self.formula.options.nodata)

    def _prepare_subclass(
        self, batch: Batch, out: object, terms: PerImageTerms | None, copy: bool
    ) -> Callable[[], Array]:
        """Prepare for a tensor with metadata, such as MONAI's, whose class the result keeps."""
        x = batch.values
        plain = host.without_subclass(x)
        write = self.prepare(batch._replace(values=plain), out, terms, copy=copy)

        def write_as_subclass() -> Array:
            result = write()
            if out is not None:
                return out
            if result is plain:  # written in place
                return x
            return host.like_subclass(result, x)

        return write_as_subclass

    def _prepare_tracked(
        self, batch: Batch, out: object, terms: PerImageTerms | None
    ) -> Callable[[], Array]:
        """Prepare for a tensor that autograd or a tracer follows."""
        if out is not None:
            raise ValueError("Gradients cannot flow into out. Leave it out, or detach X.")
        if self.type_is_implied and self.inverse_type is not None and batch.values.requires_grad:
            raise ValueError(
                f"This {self.formula.owner} was fitted on {self.inverse_type}, so its inverse "
                "gives that type, which cannot carry gradients. Pass dtype='float32' for floats in "
                f"the model's range, or dtype={self.inverse_type!r} to give the gradients up."
            )
        if not is_tracked(batch.values.detach()):  # under a tracer there are no values
            check_domain = self.domain_check(type_name(batch.values), self.describe(batch).dtype)
            if check_domain is not None:
                check_domain(self.pixels_to_check(batch), batch.colour, batch.name)
            if terms is None and self.reads_values_of(batch):
                self.check_values(batch)
        return lambda: self.tracked(batch, terms)

    def tracked(self, batch: Batch, terms: PerImageTerms | None = None) -> Array:
        """Return the result for a tensor, by operations that autograd and tracers can follow."""
        from imgnorm._backends.torch import chains, operations, plain

        result = self.describe(batch)
        canonical = layout.canonical_axes(self.source_layout)
        x = batch.values
        if not self.inverse:
            x = plain.refusing_other_types(x, self.formula)
        source = type_name(x)
        device = x.device if self.backend.device is None else self.backend.torch_device(x)

        pixels = Pixels(layout.rearrange(x.to(device), batch.axes, canonical))
        pixels = pixels.marking(self.formula.options.nodata)
        mapping = self.map_for(pixels, source, result.dtype, None, terms)
        if isinstance(mapping, Chain):
            y = chains.apply(pixels, mapping, result.dtype)
        else:
            y = operations.apply_tracked(pixels, mapping, source, result.dtype)
        y = layout.rearrange(y, canonical, result.axes).to(x.device)
        return y if self.formula.options.output_layout is None else y.contiguous()


class _Launch:
    """What is checked and decided for one batch, and holds for all others of its shape and type."""

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        values: Array,
        out: object,
        may_overwrite: bool,
        terms: PerImageTerms | None,
    ) -> None:
        formula = plan.formula
        self._backend = plan.backend
        self._nodata = formula.options.nodata
        self._colour = batch.colour
        self._write: Write | None = None  # bound on first use
        self.source = type_name(batch.values)
        self.result = plan.describe(batch, out)
        self.view_input = layout.to_canonical(batch.axes, plan.source_layout)
        self._view_result = layout.to_canonical(self.result.axes, plan.source_layout)

        # A result has its input's memory order, unless a layout was asked for or X is a picture.
        keeps_memory_order = formula.options.output_layout is None and batch.colour is None
        self.contiguous_shape = None if keeps_memory_order else self.result.shape
        self.in_place = may_overwrite and self._result_fits_in(batch, keeps_memory_order)

        self.check_domain = plan.domain_check(self.source, self.result.dtype)
        self.check = plan.value_check(self.source)
        # Statistics that are given may have had a mask, which hid what the check would find.
        if formula.measures_each_image and terms is not None:
            self.check = None
        self.is_cleared: Callable[[Array], bool] = lambda values: True
        if self.check is not None:
            self.is_cleared = self.check.bind(self.pixels(values, batch.missing))

    def _result_fits_in(self, batch: Batch, keeps_memory_order: bool) -> bool:
        """Tell whether the result has the type, the axes and the memory order of the batch."""
        if self.source != self.result.dtype or batch.axes != self.result.axes:
            return False
        if batch.colour is not None or batch.missing is not None:
            return False
        if keeps_memory_order:
            return True
        x = batch.values
        return x.is_contiguous() if is_tensor(x) else x.flags.c_contiguous

    def pixels(self, values: Array, missing: Array | None) -> Pixels:
        """Return the values in canonical order, with every missing pixel marked."""
        if missing is not None:
            missing = self.view_input(missing)
        return Pixels(self.view_input(values), missing).marking(self._nodata)

    def write(self, pixels: Pixels, mapping: Affine | Chain, out: Array) -> None:
        if isinstance(out, np.ndarray):
            out = np.asarray(out)  # the kernels take no subclass, such as a memory map
        out = self._view_result(out)
        if self._write is None:
            self._write = self._backend.bind(pixels, mapping, out, self.in_place)
        self._write(pixels, mapping, out)

    def shortcut(self, mapping: Affine | Chain, x: Array, values: Array, out: Array) -> Shortcut:
        """Return the call that has just been made as one function, which keeps no pixels alive."""
        assert self._write is not None
        write = self._backend.with_map(self._write, mapping)
        allocate = outputs.allocator(out)
        # Local names are quicker than attributes, which shows in a call of two microseconds.
        view_input = self.view_input
        view_result = self._view_result
        is_cleared = self.is_cleared
        check_domain = self.check_domain
        colour = self._colour
        as_array = as_tensor = None
        if values is not x:
            as_array, as_tensor = host.bind_views(x, out)

        def shortcut(x: Array) -> Array | None:
            values = x if as_array is None else as_array(x)
            pixels = view_input(values)
            if not is_cleared(pixels):
                return None
            if check_domain is not None:
                check_domain(Pixels(pixels), colour, "X")
            out = allocate(values)
            write(pixels, view_result(out))
            return out if as_tensor is None else as_tensor(out)

        return shortcut

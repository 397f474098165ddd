"""Transforming one array: from a ``Formula`` to a call of the back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import is_capturing, is_tracked, mark_as_written, view_as_tensor
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.dtypes import as_held_by, default_output_type, type_name
from imgnorm._core.formula import Draws, Formula
from imgnorm._core.layout import (
    canonical_axes,
    check_channels,
    matching_axes,
    rearrange,
    rearranged_shape,
)
from imgnorm._core.pixels import Pixels
from imgnorm._inputs import outputs, ranges
from imgnorm._inputs.images import (
    Images,
    check_has_channels,
    on_host_as_array,
    warn_of_other_layout,
)

_MAX_KEPT = 64


@dataclass(frozen=True, eq=False)
class Plan:
    """One direction of one normaliser. It keeps each ``Affine``, so constants are prepared once."""

    formula: Formula
    backend: Backend
    copy: bool = True
    inverse: bool = False
    inverse_type: str | None = None
    keeps_affines: bool = True  # not under a tracer, whose constants belong to one graph
    _affines: dict[Any, Affine] = field(default_factory=dict, init=False, repr=False)
    shortcuts: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.formula, self.backend, self.copy, self.inverse, self.inverse_type)

    @property
    def source_layout(self) -> str:
        options = self.formula.options
        return (options.output_layout or options.layout) if self.inverse else options.layout

    @property
    def target_layout(self) -> str:
        options = self.formula.options
        return options.layout if self.inverse else (options.output_layout or options.layout)

    @property
    def brightest(self) -> float | None:
        """About the largest input to expect, or None if its range is not to be checked."""
        return None if self.inverse else self.formula.brightest

    def with_expected_colour(self, images: Images) -> Images:
        return images.in_colour() if self.formula.n_channels == 3 else images

    def describe(self, images: Images, out: Any = None) -> tuple[str, tuple[int, ...], str]:
        """Check the images, and say what axes, shape and type their result has."""
        formula, shape, layout = self.formula, tuple(images.values.shape), self.source_layout
        n_channels = formula.n_channels if "C" in self.target_layout else formula.n_channels or 1
        check_channels(shape, images.axes, layout, n_channels, formula.owner, images.name)
        check_has_channels(images)
        if formula.mean_image is not None:
            formula.check_size(tuple(map(images.length, canonical_axes(layout)[2:])), images.name)
        axes = images.axes
        if formula.options.output_layout is not None:
            axes = matching_axes(axes, layout, self.target_layout)
            shape = rearranged_shape(shape, images.axes, axes)

        chosen = self.inverse_type if self.inverse else formula.options.dtype
        if out is not None:
            outputs.check_out(out, images.values, shape)
            chosen = outputs.check_out_type(out, chosen)
        target = chosen or default_output_type(type_name(images.values))
        if target == "bfloat16" and not is_tensor(images.values if out is None else out):
            raise ValueError(
                "NumPy has no bfloat16. Pass a torch tensor, or choose dtype='float16'."
            )
        return axes, shape, target

    def __call__(self, images: Images, out: Any = None, draws: Draws | None = None) -> Array:
        return self.prepare(images, out, draws)()

    def prepare(
        self, images: Images, out: Any = None, draws: Draws | None = None, *, copy: bool = False
    ) -> Callable[[], Array]:
        """Do all that can fail on bad input, and return the function that does the writing."""
        images = self.with_expected_colour(images)
        x, formula, layout = images.values, self.formula, self.source_layout
        if not isinstance(x, np.ndarray) and is_tracked(x):
            if out is not None:
                raise ValueError("Gradients cannot flow into out. Leave it out, or detach X.")
            if not is_tracked(x.detach()):  # only autograd, so the values can be looked at
                self.check_range(Pixels(x.detach()), images.name)
            return lambda: self.tracked(images, draws)

        axes, shape, target = self.describe(images, out)
        if formula.own_statistics is not None and formula.n_channels is None:  # no fit has looked
            warn_of_other_layout(images, layout)
        view = on_host_as_array if isinstance(out, np.ndarray) else self.backend.view
        source = view(x)
        pixels = (images if source is x else images._replace(values=source)).pixels(layout)
        affine = self.affine(pixels, target, images.picture, draws)
        self.check_range(pixels, images.name)

        in_place = (
            not (self.copy or copy) and out is None and self._fits(images, axes, target, affine)
        )
        given = x if in_place else out
        if given is None:
            keep_order = formula.options.output_layout is None and not images.picture
            destination = outputs.allocate(source, target, None if keep_order else shape)
        elif isinstance(source, np.ndarray):
            destination = np.asarray(on_host_as_array(given))
        else:
            destination = given

        def write() -> Array:
            canonical = rearrange(destination, axes, canonical_axes(layout))
            self.backend.apply(pixels, affine, canonical, in_place)
            if given is None:
                return destination if source is x else view_as_tensor(destination)
            if is_tensor(given):
                mark_as_written(given)
            return given

        return write

    def check_range(self, pixels: Pixels, name: str = "X") -> None:
        formula, brightest = self.formula, self.brightest
        if brightest is not None:
            nodata = formula.options.nodata
            ranges.check_range(
                pixels, nodata, formula.units, brightest, formula.has_max_value, name
            )

    def _fits(self, images: Images, axes: str, target: str, affine: Affine) -> bool:
        """Whether the result can take the place of the input."""
        x = images.values
        return (
            (type_name(x), images.axes) == (target, axes)
            and not images.picture
            and images.missing is None
            and affine.mirror is None
            and outputs.is_writable(x)
            and (self.formula.options.output_layout is None or _is_contiguous(x))
        )

    def tracked(self, images: Images, draws: Draws | None = None) -> Array:
        """The result for a tensor, by operations that autograd and torch.compile can follow."""
        from imgnorm._backends.torch import operations

        axes, _, target = self.describe(images)
        x, canonical = images.values, canonical_axes(self.source_layout)
        device = x.device if self.backend.device is None else self.backend.torch_device(x)
        pixels = Pixels(rearrange(x.to(device), images.axes, canonical))
        affine = self.affine(pixels, target, False, draws)
        y = operations.apply_tracked(pixels, affine, type_name(x), target)
        y = rearrange(y, canonical, axes).to(x.device)
        return y if self.formula.options.output_layout is None else y.contiguous()

    def affine(self, pixels: Pixels, target: str, picture: bool, draws: Draws | None) -> Affine:
        formula, source, masked = self.formula, type_name(pixels.values), pixels.missing is not None
        shape = pixels.values.shape[1]
        if formula.own_statistics is not None and 0 not in pixels.values.shape:
            nodata = as_held_by(source, formula.options.nodata)
            formula = formula.measured(
                self.backend.own_statistics(pixels, nodata, formula.own_statistics)
            )

        def build() -> Affine:
            if self.inverse:
                return formula.inverse_affine(source, target, shape)
            return formula.affine(
                source, target, shape, picture=picture, masked=masked, draws=draws
            )

        if draws is not None or formula is not self.formula or not self.keeps_affines:
            return build()
        key = (source, target, shape, picture, masked)
        affine = self._affines.get(key)
        if affine is None:
            affine = build()
            if not (is_tensor(formula.std) and is_capturing()):
                keep(self._affines, key, affine)
        return affine


def keep(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MAX_KEPT:  # images may come in ever new sizes
        cache.clear()
    cache[key] = value
    return value


def _is_contiguous(x: Array) -> bool:
    return x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()

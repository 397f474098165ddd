"""Transforming one array: from a ``Scheme`` to a call of the back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._backends.host import is_tracked, mark_as_written, view_as_tensor
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.dtypes import as_held_by, default_output_type, type_name
from imgnorm._core.layout import (
    canonical_axes,
    check_channels,
    matching_axes,
    rearrange,
    rearranged_shape,
)
from imgnorm._core.pixels import Pixels
from imgnorm._core.scheme import Draws, Scheme
from imgnorm._inputs import outputs
from imgnorm._inputs.images import Images, check_has_channels, on_host_as_array
from imgnorm._inputs.ranges import check_range

_MAX_AFFINES = 64


@dataclass(frozen=True, eq=False)
class Plan:
    """One direction of one normaliser. It keeps each ``Affine``, so constants are prepared once."""

    scheme: Scheme
    backend: Backend = Backend()  # noqa: RUF009
    copy: bool = True
    inverse: bool = False
    inverse_type: str | None = None
    keeps_affines: bool = True  # not under a tracer, whose constants belong to one graph
    _affines: dict[Any, Affine] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.scheme, self.backend, self.copy, self.inverse, self.inverse_type)

    @property
    def source_layout(self) -> str:
        form = self.scheme.form
        return (form.output_layout or form.layout) if self.inverse else form.layout

    @property
    def target_layout(self) -> str:
        form = self.scheme.form
        return form.layout if self.inverse else (form.output_layout or form.layout)

    def describe(self, images: Images, out: Any = None) -> tuple[str, tuple[int, ...], str]:
        """Check the images, and say what axes, shape and type their result has."""
        scheme, shape, layout = self.scheme, tuple(images.values.shape), self.source_layout
        n_channels = scheme.n_channels if "C" in self.target_layout else scheme.n_channels or 1
        check_channels(shape, images.axes, layout, n_channels, scheme.owner, images.name)
        check_has_channels(images)
        axes = images.axes
        if scheme.form.output_layout is not None:
            axes = matching_axes(axes, layout, self.target_layout)
            shape = rearranged_shape(shape, images.axes, axes)

        chosen = self.inverse_type if self.inverse else scheme.form.dtype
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
        if images.picture and self.scheme.n_channels == 3:
            images = images.in_colour()
        x, layout = images.values, self.source_layout
        tensor = not isinstance(x, np.ndarray)
        if tensor and is_tracked(x):
            if out is not None:
                raise ValueError("Gradients cannot flow into out. Leave it out, or detach X.")
            return lambda: self.tracked(images, draws)

        axes, shape, target = self.describe(images, out)
        backend = self.backend.for_cpu_tensors() if tensor else self.backend
        pixels = images.pixels(layout)
        affine = self._affine(pixels, target, images.picture, draws, backend)
        scheme = self.scheme
        if scheme.brightest is not None and not self.inverse:
            check_range(
                pixels, scheme.form.nodata, scheme.units, scheme.brightest, scheme.has_max_value
            )

        in_place = (
            not (self.copy or copy or images.picture)
            and out is None
            and type_name(x) == target
            and axes == images.axes
            and affine.mirror is None
            and images.hidden is None
            and outputs.is_writable(x)
            and (self.scheme.form.output_layout is None or _is_contiguous(x))
        )
        result = x if in_place else out
        if result is None:
            keep_order = self.scheme.form.output_layout is None and not images.picture
            like = on_host_as_array(x)
            destination = outputs.allocate(like, target, None if keep_order else shape)
            result = view_as_tensor(destination) if tensor and like is not x else destination
        else:
            destination = on_host_as_array(result)
            destination = np.asarray(destination) if isinstance(result, np.ndarray) else destination

        def write() -> Array:
            canonical = rearrange(destination, axes, canonical_axes(layout))
            backend.apply(pixels, affine, canonical, in_place)
            if (in_place or out is not None) and is_tensor(result):
                mark_as_written(result)
            return result

        return write

    def tracked(self, images: Images, draws: Draws | None = None) -> Array:
        """The result for a tensor, by operations that autograd and torch.compile can follow."""
        from imgnorm._backends.torch import operations

        axes, _, target = self.describe(images)
        x, canonical = images.values, canonical_axes(self.source_layout)
        device = x.device if self.backend.device is None else self.backend.torch_device(x)
        pixels = Pixels(rearrange(x.to(device), images.axes, canonical))
        affine = self._affine(pixels, target, False, draws, self.backend)
        y = operations.apply_tracked(pixels, affine, type_name(x), target)
        y = rearrange(y, canonical, axes).to(x.device)
        return y if self.scheme.form.output_layout is None else y.contiguous()

    def _affine(
        self, pixels: Pixels, target: str, picture: bool, draws: Draws | None, backend: Backend
    ) -> Affine:
        scheme, source, masked = self.scheme, type_name(pixels.values), pixels.hidden is not None
        shape = tuple(pixels.values.shape[1 : 2 if scheme.mean_image is None else None])
        if scheme.own_statistics is not None and 0 not in pixels.values.shape:
            nodata = as_held_by(source, scheme.form.nodata)
            scheme = scheme.measured(*backend.own_statistics(pixels, nodata, scheme.own_statistics))

        def build() -> Affine:
            if self.inverse:
                return scheme.inverse_affine(source, target, shape)
            return scheme.affine(source, target, shape, picture=picture, masked=masked, draws=draws)

        if draws is not None or scheme is not self.scheme or not self.keeps_affines:
            return build()
        key = (source, target, shape, picture, masked)
        affine = self._affines.get(key)
        if affine is None:
            if len(self._affines) >= _MAX_AFFINES:  # a mean image cropped to ever new sizes
                self._affines.clear()
            affine = self._affines[key] = build()
        return affine


def _is_contiguous(x: Array) -> bool:
    return x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()

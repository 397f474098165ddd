"""Collecting each image's own statistics or mask, from any source and under any kind of mask.

An empty mask, or a marker of missing pixels under a mask, stops the call. On a device, finding
them means waiting, so only the first call is checked. In later ones such an image becomes NaN.
"""

import math
from collections.abc import Iterable

import numpy as np

from imgnorm._backends.host import is_tracked
from imgnorm._core import mismatch
from imgnorm._core.arrays import Array, is_tensor, namespace, to_numpy, type_name
from imgnorm._core.formula import PerImageMethod, PerImageScaling
from imgnorm._core.messages import report
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels
from imgnorm._engine.batch import Batch
from imgnorm._engine.checks import can_wait_for, is_on_device
from imgnorm._engine.domain import lacks_missing_value
from imgnorm._engine.each_image import check_finite_on_device, measure_each_image
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.measurements import FitSpec
from imgnorm._engine.transform import Plan

_EXTREMES = PerImageMethod("minmax", (0, 100), per_channel=True, clip=False)


class _Collector(Accumulator):
    """Takes an accumulator's place, so that any source can feed it, but pools nothing.

    ``out`` is that of the call. ``may_wait`` says that the call waits for a device in any case.
    """

    takes_one_image = True
    needs_order = True

    def __init__(self, plan: Plan, out: object = None, *, may_wait: bool = False) -> None:
        formula = plan.formula
        super().__init__(FitSpec(formula.units), formula.options, plan.backend, formula.owner)
        self._plan = plan
        self._n_channels = formula.n_channels
        self._may_wait = may_wait
        target = type_name(out) if is_tensor(out) else self.options.dtype or "float32"
        self._always_checks = may_wait or lacks_missing_value(self.options, target)

    def _should_check(self, x: Array) -> bool:
        """Tell whether to read the values of a batch now, even if that waits for a device."""
        if not is_on_device(x):
            return True
        is_first_call = self._plan.history.checks_on_device(_history_key(x))
        return (self._always_checks or is_first_call) and can_wait_for(x)

    def _record_check(self, x: Array) -> None:
        if is_on_device(x):
            self._plan.history.record_check_on_device(_history_key(x), is_in_range=True)

    def _check_domain(self, batch: Batch) -> None:
        """Check that the pixels that are measured have a value under any stretch."""
        x = batch.values
        check = self._plan.domain_check(type_name(x), "float64")
        if check is not None and not (is_tensor(x) and is_tracked(x.detach())):
            pixels = self._plan.pixels_to_check(batch)
            check(pixels, batch.colour, batch.name, may_wait=self._may_wait)


class PerImageCollector(_Collector):
    """Keeps a row of statistics for each image."""

    def __init__(self, plan: Plan, out: object = None, *, may_wait: bool = False) -> None:
        super().__init__(plan, out, may_wait=may_wait)
        assert plan.formula.per_image is not None
        self._method = plan.formula.per_image
        self._parts: list[PerImageScaling | None] = []  # None for an image that is absent or empty
        self._names: dict[int, str] = {}  # of the first batch with each number of channels

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        (batch,) = tiles  # since it needs order, every source gives it whole images
        if batch.axes == "NC":
            batch.check_shape(self.options, per_image=self._method.per_channel)
        if self._plan.formula.n_channels == 3:
            batch = batch.in_colour()
        if batch.colour != "L":  # a grey picture counts as RGB beside colour ones
            self._names.setdefault(batch.length("C"), batch.name)
        if 0 in batch.values.shape:
            self._parts += [None] * n_images
            return

        pixels = batch.pixels(self.options.layout)
        # Tracked tensors stay tensors, so that gradients flow.
        if not (is_tensor(batch.values) and is_tracked(batch.values)):
            pixels = pixels.map(self.backend.view)
        pixels = pixels.marking(self.options.nodata)
        self._check_domain(batch)
        measured = measure_each_image(pixels, self._plan.formula, self.backend, batch.colour)

        if self._should_check(batch.values):
            check_finite_on_device(measured, batch.name)
            if self.options.on_mismatch != "ignore":
                extremes = self._input_extremes(pixels, measured)
                report(self.options.on_mismatch, _find_mismatch(pixels, extremes, batch.name))
            self._record_check(batch.values)
        elif self.options.on_mismatch == "raise":
            extremes = self._input_extremes(pixels, measured)
            measured = _with_nan_for_mismatches(pixels, extremes, measured)
        self._parts.append(measured)

    def _input_extremes(self, pixels: Pixels, measured: PerImageScaling) -> PerImageScaling:
        """Return statistics from before any stretch, in which a marker still has its own value."""
        if self._plan.formula.stretch is None:
            return measured
        nodata = self.options.nodata_in(type_name(pixels.values))
        return self.backend.per_image_scaling(pixels, nodata, _EXTREMES)

    def skip(self) -> None:
        self._parts.append(None)

    def collected(self) -> PerImageScaling:
        """Return the statistics of all the images as ``(N, C)``, with zeros for an absent one."""
        if len(self._names) > 1:
            found = " and ".join(f"{name} has {n}" for n, name in self._names.items())
            raise ValueError(f"Channel counts differ: {found}. Pass them separately.")
        n_channels = next(iter(self._names), 1)
        parts = _on_one_device(self._parts)
        first = next(filter(None, parts), None)
        if first is None:
            return PerImageScaling(*np.zeros((5, len(parts), n_channels)))

        xp = namespace(first.std)
        zeros = PerImageScaling(*[xp.zeros_like(field[:1]) for field in first])
        fields = []
        for rows in zip(*[part or zeros for part in parts], strict=True):
            widened = [xp.broadcast_to(each, (len(each), n_channels)) for each in rows]
            fields.append(xp.concatenate(widened))
        return PerImageScaling(*fields)


class MaskCollector(_Collector):
    """Keeps each image's mask, as ``(C, ...)``, for a map that measures the image as it goes."""

    def __init__(self, plan: Plan, out: object = None) -> None:
        super().__init__(plan, out)
        self.masks: list[Array | None] = []

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        (batch,) = tiles
        pixels = batch.pixels(self.options.layout)
        if pixels.valid is None:
            self.masks += [None] * n_images
            return
        valid = pixels.valid
        if self.options.on_mismatch != "ignore" and self._should_check(batch.values):
            report(self.options.on_mismatch, self._find_mismatch(batch))
            self._record_check(batch.values)
        elif self.options.on_mismatch == "raise" and 0 not in valid.shape:
            valid = self._emptied_at_markers(batch)
        self.masks += list(valid)

    def skip(self) -> None:
        self.masks.append(None)

    def _find_mismatch(self, batch: Batch) -> str | None:
        """Detect an empty mask, and a marker of missing pixels among those that it selects."""
        if 0 in batch.values.shape:
            return None
        pixels = self._plan.pixels_to_check(batch)
        for image, mask in enumerate(pixels.valid):  # type: ignore[arg-type]
            if not mask.any():
                return _empty_mask(image, batch.name)
        moments = Moments.concatenate(list(self._moments(pixels, False, [batch.name])))
        return mismatch.unmarked_nodata(moments.minimum.min(), moments.maximum.max(), batch.name)

    def _emptied_at_markers(self, batch: Batch) -> Array:
        """Return the masks, but empty for images with a marker under theirs. Those become NaN."""
        pixels = self._plan.pixels_to_check(batch)
        nodata = self.options.nodata_in(type_name(batch.values))
        extremes = self.backend.per_image_scaling(pixels, nodata, _EXTREMES)
        has_marker = mismatch.show_unmarked_nodata(extremes.low, extremes.high).any(1)
        other_axes = [1] * (pixels.values.ndim - 1)
        return pixels.valid & ~has_marker.reshape(-1, *other_axes)


def _history_key(x: Array) -> tuple[str, str]:
    """Return the key under which a history notes that input like this has been checked."""
    return "with a mask", type_name(x)


def _with_nan_for_mismatches(
    pixels: Pixels, extremes: PerImageScaling, measured: PerImageScaling
) -> PerImageScaling:
    """Give NaN to the images that ``_find_mismatch`` would report, without waiting for them."""
    is_spoiled = mismatch.show_unmarked_nodata(extremes.low, extremes.high).any(1, keepdim=True)
    if pixels.valid is not None:
        other_axes = tuple(range(1, pixels.valid.ndim))
        is_spoiled |= ~pixels.valid.any(other_axes)[:, None]
    # Every method subtracts one of these two.
    mean = measured.mean.masked_fill(is_spoiled, math.nan)
    low = measured.low.masked_fill(is_spoiled, math.nan)
    return measured._replace(mean=mean, low=low)


def _on_one_device(parts: list[PerImageScaling | None]) -> list[PerImageScaling | None]:
    """Return the parts as they are if they are all in one place, and otherwise as arrays."""
    places = {part.std.device if is_tensor(part.std) else None for part in parts if part}
    if len(places) <= 1:
        return parts
    return [part and PerImageScaling(*map(to_numpy, part)) for part in parts]


def _find_mismatch(pixels: Pixels, measured: PerImageScaling, name: str) -> str | None:
    """Detect an image whose mask is empty, and a marker of missing pixels in the extremes."""
    if pixels.valid is not None:
        # Only an image without any spread can have an empty mask, so the others are not read.
        for image in np.flatnonzero(to_numpy((measured.std == 0).all(1))):
            if not pixels.valid[image].any():
                return _empty_mask(int(image), name)
    low = to_numpy(measured.low).min()
    high = to_numpy(measured.high).max()
    return mismatch.unmarked_nodata(low, high, name)


def _empty_mask(image: int, name: str) -> str:
    """Return the message for an image whose mask selects nothing."""
    return (
        f"The mask selects no pixel of image {image} in {name}, so it has no statistics. "
        "Leave that image out, or give it a mask that covers all of it."
    )

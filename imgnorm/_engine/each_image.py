"""What a map needs to know of each image, if it depends on that image's own pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._core.arrays import Array, namespace, type_name
from imgnorm._core.chain import Chain, dividing
from imgnorm._core.formula import Formula, PerImageScaling
from imgnorm._core.moments import infinity_error
from imgnorm._core.pixels import Pixels, split
from imgnorm._core.stretch import for_each_channel
from imgnorm._engine.checks import can_wait_for, is_on_device

# Elements of an array that are stretched at a time, in float64, unless one image has more.
_STRETCHED_SIZE = 1 << 22


def measure_each_image(
    pixels: Pixels, formula: Formula, backend: Backend, colour: str | None
) -> PerImageScaling:
    """Measure each image as ``formula.per_image`` asks, after any stretch, in the model's order."""
    method = formula.per_image
    assert method is not None
    shape = pixels.values.shape
    nodata = formula.options.nodata_in(type_name(pixels.values))
    pixels = pixels.in_order(formula.units.channel_order(shape[1], colour))
    if formula.stretch is None:
        return backend.per_image_scaling(pixels, nodata, method)

    like = formula.std.reshape(1, 1)
    stretches = for_each_channel(formula.stretch, shape[1])
    chain = Chain(dividing(1, like, nodata=nodata), dividing(1, like), stretches)
    if not isinstance(pixels.values, np.ndarray):
        return backend.per_image_scaling(backend.stretched(pixels, chain), None, method)
    parts = []
    for index in split(shape, _STRETCHED_SIZE, whole=range(1, len(shape))):
        stretched = backend.stretched(pixels.select(index), chain)
        parts.append(backend.per_image_scaling(stretched, None, method))
    return PerImageScaling(*map(np.concatenate, zip(*parts, strict=True)))


def check_finite_on_device(measured: PerImageScaling, name: str) -> None:
    """Wait for a device, and raise if it has measured an infinity. The CPU raises by itself."""
    mean = measured.mean
    if is_on_device(mean) and can_wait_for(mean) and not mean.isfinite().all():
        raise infinity_error(name)


class ImageMasks(NamedTuple):
    """For histogram matching: each image's mask, as ``(C, ...)``, or None if it has none."""

    masks: Sequence[Array | None]

    @property
    def mirror(self) -> None:
        return None

    def select(self, images: slice | np.ndarray) -> "ImageMasks":
        if isinstance(images, slice):
            return ImageMasks(self.masks[images])
        return ImageMasks([self.masks[image] for image in images])

    def applied_to(self, formula: Formula) -> Formula:
        """Return the formula as it is, since a mask changes none of its constants."""
        return formula

    def stacked(self, shape: tuple[int, ...]) -> Array | None:
        """Return one mask for a batch of this shape. Its images all have one, or none has."""
        if len(self.masks) == 0 or self.masks[0] is None:
            return None
        xp = namespace(self.masks[0])
        return xp.broadcast_to(xp.stack(self.masks), shape)  # grey may have become RGB

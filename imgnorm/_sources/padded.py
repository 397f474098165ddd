"""A ``Padded``: each image is read and normalised in its slot, and the padding is left alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm import _sources
from imgnorm._core.arrays import Array, is_tensor, namespace, to_numpy
from imgnorm._core.dtypes import INTEGER_RANGES, saturation_limits, type_name
from imgnorm._core.layout import rearrange
from imgnorm._core.padded import Padded, batch_axes, margins, slot, slots
from imgnorm._engine import outputs
from imgnorm._engine.accumulator import Accumulator
from imgnorm._engine.batch import Batch
from imgnorm._engine.plan import Plan
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource
from imgnorm._sources.several import refuse_out
from imgnorm._sources.source import Draw, Source


class PaddedSource(Source):
    @staticmethod
    def accepts(X: Any) -> bool:
        return isinstance(X, Padded)

    def _whole(self) -> Batch:
        """The padding included."""
        axes = slots(self.X, self.layout)[0]
        return _sources.open_source(self.X.images, axes, self.name, is_entry=True).load().batch()

    def _slots(self, whole: Batch) -> Iterator[tuple[dict[str, Any], Batch | None]]:
        """Each image, or None, after its index by letter."""
        for index in slots(self.X, self.layout)[1]:
            if index is None:
                yield {}, None
            else:
                region = dict(zip(whole.axes, index, strict=True))
                yield region, whole.tile(region)._replace(axes=whole.axes.replace("N", ""))

    def measure(self, accumulator: Accumulator, mask: Any) -> None:
        whole = self._whole()
        if isinstance(mask, list | tuple):
            raise TypeError(
                "The mask of a padded batch is one array. Use pad_images(masks).images."
            )
        mask = None if mask is None else masks.checked(mask, whole)
        for region, image in self._slots(whole):
            if image is None:
                accumulator.skip()
            else:
                accumulator.add(masks.applied(masks.part_of(mask, region, whole.axes), image))

    def apply(self, plan: Plan, out: Any = None, draw: Draw | None = None) -> Padded:
        refuse_out(out)
        whole = self._whole()
        images = [image for _, image in self._slots(whole)]
        if not any(images):
            raise ValueError("The padded batch holds no image, only padding.")
        result = plan.describe(next(filter(None, images)))
        axes = batch_axes(result.axes, plan.target_layout)
        x = rearrange(whole.values, whole.axes, axes)
        keeps_layout = plan.formula.options.output_layout is None
        out = outputs.allocate(x, result.dtype, None if keeps_layout else tuple(x.shape))
        for n, (height, width) in enumerate(to_numpy(self.X.sizes).tolist()):
            for margin in margins(axes, n, height, width):
                out[margin] = _saturated(x[margin], result.dtype)
            draws = None if draw is None else draw(1)
            if (image := images[n]) is not None:
                plan.write_into(image, out, slot(axes, n, height, width), draws)
        return Padded(out, self.X.sizes)

    def images(self) -> Iterator[ArraySource | None]:
        for n, index in enumerate(slots(self.X, self.layout)[1]):
            name = f"{self.name}[{n}]"
            yield (
                None
                if index is None
                else ArraySource(self.X.images[index], self.layout, name, True)
            )

    def stacked(self) -> Array:
        return self.X.images

    def peek(self) -> Iterator[Batch | None]:
        return (image for _, image in self._slots(self._whole()) if image is not None)

    def count(self) -> int:
        return len(self.X.sizes)


def _saturated(padding: Array, target: str) -> Array:
    padding = padding.detach() if is_tensor(padding) else padding
    if target not in INTEGER_RANGES or type_name(padding) == target:
        return padding
    floats = padding.float() if is_tensor(padding) else padding.astype(np.float64)
    return namespace(floats).nan_to_num(floats).clip(*saturation_limits(target)).round()

"""A padded batch as a source: its images are measured and transformed without their padding."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from imgnorm._core import arrays
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.layout import rearrange
from imgnorm._core.padded import Padded, batch_axes, margins, slot, slots
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan
from imgnorm._sources import masks
from imgnorm._sources.array import ArraySource, without_metadata
from imgnorm._sources.base import NextTerms, Source, take_terms
from imgnorm._sources.composite import refuse_out


class PaddedSource(Source):
    @staticmethod
    def accepts(X: object) -> bool:
        return isinstance(X, Padded)

    def _whole(self) -> Batch:
        """Return the whole batch in memory, with its padding."""
        axes, _ = slots(self.X, self.layout)
        return self.open_part(self.X.images, axes, self.name, is_entry=True).load().batch()

    def _slots(self, whole: Batch) -> Iterator[tuple[dict[str, Any], Batch | None]]:
        """Yield where each image lies in the batch, and the image. An empty slot gives None."""
        _, indices = slots(self.X, self.layout)
        image_axes = whole.axes.replace("N", "")
        for index in indices:
            if index is None:
                yield {}, None
            else:
                region = dict(zip(whole.axes, index, strict=True))
                yield region, whole.tile(region)._replace(axes=image_axes)

    def measure(self, accumulator: Accumulator, mask: object) -> None:
        whole = without_metadata(self._whole())
        if isinstance(mask, list | tuple):
            raise TypeError(
                "The mask of a padded batch is one array. Use pad_images(masks).images."
            )
        if mask is not None:
            mask = masks.check(mask, whole)
        for region, image in self._slots(whole):
            if image is None:
                accumulator.skip()
            else:
                image_mask = masks.crop(mask, region, whole.axes)
                accumulator.add(masks.attach(image_mask, image))

    def apply(self, plan: Plan, out: object = None, next_terms: NextTerms | None = None) -> Padded:
        """Transform each image into its slot of a new batch, and copy the padding across."""
        refuse_out(out)
        whole = self._whole()
        images = [image for _, image in self._slots(whole)]
        present = [image for image in images if image is not None]
        if not present:
            raise ValueError("The padded batch holds no image, only padding.")

        result = plan.describe(present[0])
        axes = batch_axes(result.axes, plan.target_layout)
        x = rearrange(whole.values, whole.axes, axes)
        if plan.formula.options.output_layout is None:
            batch = outputs.allocate(x, result.dtype, None)  # in the input's memory order
        else:
            batch = outputs.allocate(x, result.dtype, tuple(x.shape))

        sizes = arrays.to_numpy(self.X.sizes).tolist()
        for n, (image, (height, width)) in enumerate(zip(images, sizes, strict=True)):
            for margin in margins(axes, n, height, width):
                batch[margin] = _castable_padding(x[margin], result.dtype)
            terms = take_terms(next_terms, 1)  # an empty slot has terms too
            if image is not None:
                plan.write_into(image, batch, slot(axes, n, height, width), terms)
        return Padded(batch, self.X.sizes)

    def images(self, plan: Plan | None = None) -> Iterator[ArraySource | None]:
        _, indices = slots(self.X, self.layout)
        for n, index in enumerate(indices):
            if index is None:
                yield None
            else:
                name = f"{self.name}[{n}]"
                yield ArraySource(self.X.images[index], self.layout, name, is_entry=True)

    def stacked(self) -> Array:
        return self.X.images

    def peek(self) -> Iterator[Batch | None]:
        return (image for _, image in self._slots(self._whole()) if image is not None)

    def count(self) -> int:
        return len(self.X.sizes)


def _castable_padding(padding: Array, target: str) -> Array:
    """Clip and round padding for an integer type, which would wrap around. NaN becomes 0."""
    if is_tensor(padding):
        padding = padding.detach()
    if target not in arrays.INTEGER_RANGES or arrays.type_name(padding) == target:
        return padding
    floats = padding.float() if is_tensor(padding) else padding.astype(np.float64)
    low, high = arrays.saturation_limits(target)
    return arrays.namespace(floats).nan_to_num(floats).clip(low, high).round()

"""Each image's own statistics, for any source and any kind of mask."""

from collections.abc import Iterable

import numpy as np

from imgnorm._backends.host import is_tracked
from imgnorm._core import mismatch
from imgnorm._core.arrays import is_tensor, namespace, to_numpy, type_name
from imgnorm._core.formula import PerImageScaling
from imgnorm._core.messages import report
from imgnorm._core.pixels import Pixels
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.measurements import FitSpec
from imgnorm._engine.transform import Plan


class PerImageCollector(Accumulator):
    """It takes an accumulator's place, but keeps a row for each image and pools nothing."""

    takes_one_image = needs_order = True

    def __init__(self, plan: Plan) -> None:
        formula = plan.formula
        assert formula.per_image is not None
        super().__init__(FitSpec(formula.units), formula.options, plan.backend, formula.owner)
        self._method = formula.per_image
        self._n_channels = formula.n_channels
        self._parts: list[PerImageScaling | None] = []
        self._names: dict[int, str] = {}  # of a batch with each number of channels

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        (batch,) = tiles
        if batch.axes == "NC":
            batch.check_shape(self.options, per_image=self._method.per_channel)
        pixels = batch.pixels(self.options.layout)
        # Tracked tensors stay tensors, so that gradients flow.
        if not (is_tensor(batch.values) and is_tracked(batch.values)):
            pixels = pixels.map(self.backend.view)
        if batch.colour != "L":  # which counts as RGB beside colour
            self._names.setdefault(batch.length("C"), batch.name)
        if 0 in pixels.values.shape:
            self._parts += [None] * n_images
            return
        nodata = self.options.nodata_in(type_name(pixels.values))
        pixels = pixels.marking(self.options.nodata)
        pixels = pixels.in_order(self.spec.units.channel_order(batch.length("C"), batch.colour))
        own = self.backend.per_image_scaling(pixels, nodata, self._method)
        # On a device, looking would mean waiting.
        if self.options.on_mismatch != "ignore" and (not is_tensor(own.std) or own.std.is_cpu):
            report(self.options.on_mismatch, _find_mismatch(pixels, own, batch.name))
        self._parts.append(own)

    def skip(self) -> None:
        self._parts.append(None)

    def collected(self) -> PerImageScaling:
        """``(N, C)`` each, with zeros for an absent image."""
        if len(self._names) > 1:
            found = " and ".join(f"{name} has {n}" for n, name in self._names.items())
            raise ValueError(f"Channel counts differ: {found}. Pass them separately.")
        parts, width = self._parts, next(iter(self._names), 1)
        places = {str(part.std.device) if is_tensor(part.std) else "" for part in parts if part}
        if not places:
            return PerImageScaling(*np.zeros((5, len(parts), width)))
        if len(places) > 1:
            parts = [part and PerImageScaling(*map(to_numpy, part)) for part in parts]
        first = next(filter(None, parts))
        xp = namespace(first.std)
        zeros = PerImageScaling(*[xp.zeros_like(field[:1]) for field in first])
        by_field = zip(*[part or zeros for part in parts], strict=True)
        widened = [[xp.broadcast_to(x, (len(x), width)) for x in each] for each in by_field]
        return PerImageScaling(*map(xp.concatenate, widened))


def _find_mismatch(pixels: Pixels, own: PerImageScaling, name: str) -> str | None:
    for n in np.flatnonzero(to_numpy((own.std == 0).all(1))):
        if pixels.valid is not None and not pixels.valid[n].any():
            return (
                f"The mask selects no pixel of image {n} in {name}, so it has no statistics. "
                "Leave that image out, or give it a mask that covers all of it."
            )
    return mismatch.unmarked_nodata(to_numpy(own.low).min(), to_numpy(own.high).max(), name)

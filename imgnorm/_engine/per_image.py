"""Each image's own statistics, for any source and any kind of mask."""

from collections.abc import Iterable

import numpy as np

from imgnorm._backends.host import is_tracked
from imgnorm._core.arrays import as_held_by, is_tensor, namespace, to_numpy, type_name
from imgnorm._core.fit_spec import FitSpec
from imgnorm._core.formula import PerImageScaling
from imgnorm._core.messages import DataWarning, warn
from imgnorm._engine.batch import Batch
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.transform import Plan


class PerImageCollector(Accumulator):
    """It takes an accumulator's place, but keeps a row for each image and pools nothing."""

    takes_one_image = True

    def __init__(self, plan: Plan) -> None:
        formula = plan.formula
        spec = FitSpec(own_statistics=formula.own_statistics)
        super().__init__(spec, formula.options, plan.backend, formula.owner)
        self._n_channels = formula.n_channels
        self._parts: list[PerImageScaling | None] = []
        self._names: dict[int, str] = {}  # of a batch with each number of channels
        self._has_warned = False

    def add(self, batch: Batch) -> None:
        self.check(batch)
        self.add_tiles([batch], batch.length("N"))

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        (batch,), method = tiles, self.spec.own_statistics
        assert method is not None
        pixels = batch.pixels(self.options.layout)
        if not (is_tensor(batch.values) and is_tracked(batch.values)):  # or gradients must flow
            pixels = pixels.map(self.backend.view)
        if batch.colour != "L":  # which counts as RGB beside colour
            self._names.setdefault(batch.length("C"), batch.name)
        if 0 in pixels.values.shape:
            self._parts += [None] * n_images
            return
        nodata = as_held_by(type_name(pixels.values), self.options.nodata)
        pixels = pixels.without_infinities(nodata)
        own = self.backend.own_statistics(pixels, nodata, method)
        on_host = not is_tensor(own.std) or own.std.is_cpu  # or looking would mean waiting
        if pixels.valid is not None and on_host and ((own.std == 0) & (own.mean == 0)).all(1).any():
            self._warn_of_empty_mask(batch.name)
        self._parts.append(own)

    def _warn_of_empty_mask(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The mask selects nothing, or only zeros, of an image in {name}, which is left as "
                "it is. Leave that image out, or give it a mask that covers all of it.",
                DataWarning,
            )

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

"""What a normaliser wants measured."""

from collections.abc import Iterable, Sized
from functools import reduce
from typing import Any, NamedTuple

from imgnorm._core.formula import PerImageMethod
from imgnorm._core.messages import Cure, Message
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.units import Units


class FitSpec(NamedTuple):
    """Each channel's moments are always measured. This says in which units, and what else."""

    units: Units = Units()
    spread: str | None = None  # of each image, to be averaged: "variance" or "std"
    ddof: float = 0
    histogram: bool = False
    pixel_sums: bool = False
    has_max_value: bool = False  # whether messages can offer it as a cure
    own_statistics: PerImageMethod | None = None  # of each image, to be kept apart

    @property
    def whole_images(self) -> bool:
        return self.pixel_sums or self.own_statistics is not None

    @property
    def recipe(self) -> dict[str, Any]:
        """What must stay the same for statistics to add up. Pickles hold it as it is."""
        return {
            "spread": self.spread or "pooled",
            "ddof": self.ddof if self.spread else None,
            "percentiles": self.histogram,
            "order": self.units.model_order or self.units.input_order,
        }

    def mixes_units(self, depths: Sized) -> bool:
        return len(depths) > 1 and self.units.max_value != "auto"

    def merged(self, parts: Iterable[Statistics]) -> Statistics:
        """The parts as one, unless their bit depths put them in different units."""
        total = reduce(Statistics.merge, parts, NOTHING)
        if self.mixes_units(total.depths):
            found = " and ".join(f"{name} is {depth}" for depth, name in total.depths.items())
            cause = f"Bit depths differ, and so do the units: {found}. Convert them to one type"
            cure = Message(", or ", Cure("max_value", "auto"), " to bring each to 0..1")
            raise ValueError(Message(cause, cure if self.has_max_value else "", "."))
        return total

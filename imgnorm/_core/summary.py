"""All that a normaliser has learned, as one value that merges."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from imgnorm._core.histogram import Histogram
from imgnorm._core.messages import ForPython, Message

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Summary:
    """Statistics in the model's units and channel order.

    ``statistics`` maps ``"pixels"``, ``"image_means"`` and ``"image_spreads"`` to ``Moments``,
    ``"histogram"`` to a ``Histogram`` and ``"pixel_sums"`` to ``PixelSums``: those that the
    normaliser needs.
    """

    n_images: int = 0
    n_channels: int = 0  # 0 until the first image
    statistics: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)  # how they were gathered
    grey: bool = False  # only grey files so far, which count as RGB once colour joins them
    # For messages: what set the channel count, and the first input of each bit depth.
    source: str = "the earlier data"
    depths: dict[str, str] = field(default_factory=dict)

    def merge(self, other: "Summary") -> "Summary":
        if not self.n_channels or not other.n_channels:
            return self if self.n_channels else other
        if self.recipe != other.recipe:
            raise ValueError(
                f"Statistics gathered with {self.recipe} cannot be combined with ones gathered "
                f"with {other.recipe}. Set the parameters back, or start again with fit."
            )
        if self.grey and other.n_channels == 3:
            return replace(self.take((0, 0, 0)), source=other.source).merge(other)
        if other.grey and self.n_channels == 3:
            return self.merge(other.take((0, 0, 0)))
        if other.n_channels != self.n_channels:
            raise ValueError(
                Message(
                    f"Channel counts differ: {other.source} has {other.n_channels}, but "
                    f"{self.source} has {self.n_channels}. Fit them separately, or give them the "
                    "same channels",
                    ForPython(": for files, ImageFiles(..., mode='RGB') does"),
                    ".",
                )
            )
        ours, theirs = (each.statistics.get("pixel_sums") for each in (self, other))
        if ours and theirs and ours.total.shape != theirs.total.shape:
            raise ValueError(
                f"A mean image needs images of one size, but {other.source} is "
                f"{theirs.total.shape[1:]} and {self.source} is {ours.total.shape[1:]}. "
                "Resize or crop them first."
            )
        statistics = other.statistics | self.statistics
        for name in self.statistics.keys() & other.statistics.keys():
            statistics[name] = self.statistics[name].merge(other.statistics[name])
        return Summary(
            self.n_images + other.n_images,
            self.n_channels,
            statistics,
            self.recipe,
            self.grey and other.grey,
            self.source,
            self.depths | other.depths | self.depths,
        )

    def take(self, channels: tuple[int, ...]) -> "Summary":
        statistics = {name: part.take(channels) for name, part in self.statistics.items()}
        return replace(self, n_channels=len(channels), statistics=statistics, grey=False)

    @property
    def is_blank(self) -> bool:
        """Whether no pixel at all has counted."""
        return not self.statistics["pixels"].weight.any()

    def percentile(self, percent: float) -> np.ndarray:
        minimum, maximum = self.statistics["pixels"].extremes()
        if percent in (0, 100):
            return maximum if percent else minimum
        if "histogram" not in self.statistics:
            raise ValueError("Percentiles were not asked for when fitting began. Fit again.")
        if np.fmax(-minimum, maximum).max(initial=0, where=minimum == minimum) > _LARGEST_FLOAT32:
            raise ValueError("Percentiles need values within float32's range. Rescale X.")
        histogram: Histogram = self.statistics["histogram"]
        return np.clip(histogram.percentile(percent), minimum, maximum)

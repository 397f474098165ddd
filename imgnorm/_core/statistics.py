"""All that a normaliser has learned, as one value that merges."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from imgnorm._core import parameters
from imgnorm._core.census import Census
from imgnorm._core.covariance import Covariance
from imgnorm._core.histogram import Histogram
from imgnorm._core.messages import ForPython, Message, distinct_names
from imgnorm._core.moments import Moments, PixelSums

# The fields of ``Statistics`` that hold measurements. Each has the methods ``merge`` and ``take``.
PARTS = (
    "pixels",
    "image_means",
    "image_spreads",
    "histogram",
    "pixel_sums",
    "covariance",
    "landmarks",
    "unstretched",
)

_GREY_AS_RGB = (0, 0, 0)  # its one channel, three times
_MAX_COLOURS = 4  # as in RGBA


class Statistics(NamedTuple):
    """Measurements of images, in the model's units and channel order, and after any stretch.

    Parts that the normaliser does not need are None.
    """

    pixels: Moments
    image_means: Moments | None = None
    image_spreads: Moments | None = None
    histogram: Histogram | None = None
    pixel_sums: PixelSums | None = None
    covariance: Covariance | None = None
    landmarks: Moments | None = None  # of the images' own landmarks, as (landmarks, C)
    unstretched: Moments | None = None  # of the pixels before their stretch, for the checks
    n_images: int = 0
    recipe: Mapping[str, Any] = {}  # how they were gathered
    grey: bool = False  # only grey files so far, which count as RGB once colour joins them
    # For messages: what set the channel count, and the first input of each bit depth and scale.
    source: str = "the earlier data"
    depths: Mapping[str, str] = {}
    scales: Mapping[str, str] = {}
    # The integer type that the inverse gives, if every image was an array of it under "auto".
    input_type: str | None = None
    # Of the images of the present call, until that call has judged them.
    census: Census = Census()

    @property
    def n_channels(self) -> int:
        """The number of channels, which is 0 until the first image."""
        return len(self.pixels.weight)

    @property
    def input_moments(self) -> Moments:
        """The moments of the pixels before any stretch, which say what range the input has."""
        return self.pixels if self.unstretched is None else self.unstretched

    def merge(self, other: "Statistics") -> "Statistics":
        """Return the statistics of both sets of images. Grey ones count as RGB beside colour."""
        ours = self.n_channels
        theirs = other.n_channels
        if ours == 0:
            return other
        if theirs == 0:
            return self
        if self.recipe != other.recipe:
            raise ValueError(
                f"Statistics gathered with {self.recipe} cannot be combined with ones gathered "
                f"with {other.recipe}. Set the parameters back, or start again with fit."
            )
        if self.grey and theirs == 3:
            return self.take(_GREY_AS_RGB)._replace(source=other.source).merge(other)
        if other.grey and ours == 3:
            return self.merge(other.take(_GREY_AS_RGB))
        if ours != theirs:
            raise _different_channels_error(self, other)
        if self.pixel_sums and other.pixel_sums and self.pixel_sums.size != other.pixel_sums.size:
            our_name, their_name = distinct_names(self.source, other.source)
            raise ValueError(
                f"A mean image needs images of one size, but {their_name} is "
                f"{other.pixel_sums.size} and {our_name} is {self.pixel_sums.size}. "
                "Resize or crop them first."
            )
        parts = {name: merged_parts(getattr(self, name), getattr(other, name)) for name in PARTS}
        return Statistics(
            **parts,
            n_images=self.n_images + other.n_images,
            recipe=self.recipe,
            grey=self.grey and other.grey,
            source=self.source,
            depths=_with_new_keys(self.depths, other.depths),
            scales=_with_new_keys(self.scales, other.scales),
            input_type=self.input_type if self.input_type == other.input_type else None,
            census=self.census.merge(other.census),
        )

    def take(self, channels: tuple[int, ...]) -> "Statistics":
        """Return the statistics of these channels, in this order."""
        parts = {name: getattr(self, name) for name in PARTS}
        taken = {name: part.take(channels) for name, part in parts.items() if part is not None}
        return self._replace(**taken, grey=False)

    def percentiles(self, name: str, value: object) -> np.ndarray:
        """Return the low and the high percentiles that a parameter asks for, as ``(2, C)``."""
        interval = parameters.check_percentiles(name, value)
        parameters.count_pairs(name, interval, self.n_channels)
        extremes = self.pixels.extremes()
        percents = np.broadcast_to(np.reshape(interval, (2, -1)), extremes.shape)
        # 0 and 100 are the extremes, which are exact and need no histogram.
        is_extreme = percents == [[0], [100]]
        if is_extreme.all():
            return extremes
        if self.histogram is None:
            raise ValueError("Percentiles were not asked for when fitting began. Fit again.")
        found = np.array([self.histogram.percentile(each) for each in percents])
        found = found.clip(*extremes)  # the middle of a bin may lie beyond them
        return np.where(is_extreme, extremes, found)


def _with_new_keys(earlier: Mapping[str, str], later: Mapping[str, str]) -> dict[str, str]:
    """Join two mappings. For a key that both have, the earlier value stays."""
    joined = dict(earlier)
    for key, value in later.items():
        joined.setdefault(key, value)
    return joined


def merged_parts(ours: Any, theirs: Any) -> Any:
    """Merge two parts. One may be None, as a large batch gives its tables only once."""
    if ours is None:
        return theirs
    if theirs is None:
        return ours
    return ours.merge(theirs)


NOTHING = Statistics(Moments.empty((0,)))


def _different_channels_error(earlier: Statistics, later: Statistics) -> ValueError:
    """Return the error for two sets of images that differ in their number of channels."""
    earlier_name, later_name = distinct_names(earlier.source, later.source)
    cause = (
        f"Channel counts differ: {later_name} has {later.n_channels}, but {earlier_name} has "
        f"{earlier.n_channels}. Fit them separately, or give them the same channels"
    )
    if max(earlier.n_channels, later.n_channels) <= _MAX_COLOURS:
        hint = ": for picture files, ImageFiles(..., mode='RGB') does"
    else:
        hint = ". If that axis is not the channels, move C in layout, as from 'NCT' to 'NTC'"
    return ValueError(Message(cause, ForPython(hint), "."))

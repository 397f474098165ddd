"""What ``imgnorm fit`` read, and how far the figures of a sample can be trusted."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._cli.messages import counted
from imgnorm._core.arrays import type_name
from imgnorm._core.moments import Moments
from imgnorm._core.statistics import Statistics
from imgnorm._engine.fit import Kind
from imgnorm._io import Declared
from imgnorm._sources.files import Observer, measure_files


class Form(NamedTuple):
    size: int  # The longest side, rounded up to a power of two.
    channels: int
    dtype: str


class Account:
    """Counts the images of each form and, with ``each_image``, keeps the moments of every one."""

    def __init__(self, each_image: bool) -> None:
        self.each_image = each_image
        self.forms = Counter[Form]()
        self.has_volumes = False
        self._moments: list[Moments] = []

    def measure(
        self,
        normalizer: ZNormalizer,
        files: ImageFiles,
        masks: ImageFiles | None,
        on_progress: Callable[[int], object] | None = None,
        observe: Observer | None = None,
    ) -> Statistics:
        accumulator = normalizer._accumulator()

        def count(path: str, image: Any, declared: Declared) -> None:
            self.has_volumes |= len(image.shape) > 3
            size = 1 << (max(image.shape[1:]) - 1).bit_length()
            self.forms[Form(size, image.shape[0], type_name(image))] += 1
            if observe is not None:
                observe(path, image, declared)

        def keep(moments: Moments, kind: Kind) -> None:
            self._moments.append(moments.divided(accumulator.spec.units.divisor(kind.source)))

        accumulator.on_progress = on_progress
        accumulator.on_moments = keep if self.each_image else None
        measure_files(files, masks, normalizer.layout, accumulator, count)
        return accumulator.total()

    def add(self, other: "Account") -> None:
        self.forms += other.forms
        self.has_volumes |= other.has_volumes
        self._moments += other._moments

    @property
    def pixel_type(self) -> str | None:
        """The files' type, unless they have several."""
        first, *others = {form.dtype for form in self.forms}
        return None if others else first

    def lines(self) -> list[str]:
        return [
            f"  {count:,} of up to {form.size:,} pixels a side, "
            f"{counted(form.channels, 'channel')}, {form.dtype}"
            for form, count in self.forms.most_common()
        ]

    def standard_errors(self, normalizer: ZNormalizer, n_listed: int) -> dict[str, np.ndarray]:
        """Of the mean and the std, for images that were drawn from so many without replacement.

        Both rest on a ratio of two sums over images, whose error is that of its linearisation.
        """
        n_channels = normalizer.n_features_in_
        each = Moments.concatenate(
            [
                part if part.mean.shape[1] == n_channels else part.take([0] * n_channels)  # Grey.
                for part in self._moments
            ]
        )
        n_images, gaps = len(each.weight), each.mean - normalizer.mean_
        unseen = 1 - n_images / n_listed
        factor = np.sqrt(unseen * n_images / (n_images - 1)) if n_images > 1 else np.nan
        if not unseen:
            factor = 0.0

        def error(residuals: np.ndarray) -> np.ndarray:
            return factor * np.linalg.norm(residuals, axis=0) / each.weight.sum(0)

        with np.errstate(invalid="ignore"):  # A channel may have no valid pixel.
            of_variance = error(each.squares + each.weight * (gaps**2 - normalizer.var_))
            return {"mean": error(each.weight * gaps), "std": of_variance / (2 * normalizer.scale_)}

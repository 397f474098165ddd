"""Fitting: from batches of pixels to a ``Summary``."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.backend import Backend
from imgnorm._core.dtypes import INTEGER_RANGES, as_held_by, type_name
from imgnorm._core.formula import Options, Units
from imgnorm._core.messages import Cure, Message, message_of
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels
from imgnorm._core.summary import Summary
from imgnorm._formats.images import SkippedFile
from imgnorm._inputs.batches import Batch
from imgnorm._inputs.ranges import check_range, expected_brightest

# Pooling costs about the same for one image as for thousands, so their moments wait for company.
_MAX_WAITING_BATCHES = 256
_MAX_WAITING_ROWS = 8192
_DEPTHS = {"uint8": "8-bit", "int8": "8-bit", "uint16": "16-bit", "int16": "16-bit"}


@dataclass(frozen=True)
class Survey:
    """What a normaliser wants measured. It holds no estimator, so it can travel to a worker."""

    options: Options
    backend: Backend
    units: Units = Units()  # noqa: RUF009
    spread: str | None = None  # of each image, to be averaged: "variance" or "std"
    ddof: float = 0
    histogram: bool = False
    pixel_sums: bool = False
    has_max_value: bool = False
    owner: str = "the normaliser"

    @property
    def recipe(self) -> dict[str, Any]:
        """What must stay the same for statistics to add up. Pickles hold it as it is."""
        return {
            "spread": self.spread or "pooled",
            "ddof": self.ddof if self.spread else None,
            "percentiles": self.histogram,
            "order": self.units.model_order or self.units.input_order,
        }

    def summarise(self, batches: Iterable[Batch], earlier: Summary | None = None) -> Summary:
        tally = _Tally(self, earlier or Summary())
        for batch in batches:
            try:
                tally.add(batch)
            except SkippedFile:
                continue
        return tally.total()

    def mixes_units(self, depths: Sized) -> bool:
        return len(depths) > 1 and self.units.max_value != "auto"

    def merge(self, first: Summary, *others: Summary) -> Summary:
        for other in others:
            first = first.merge(other)
        if self.mixes_units(first.depths):
            found = " and ".join(f"{name} is {depth}" for depth, name in first.depths.items())
            cause = f"Bit depths differ, and so do the units: {found}. Convert them to one type"
            cure = Message(", or ", Cure("max_value", "auto"), " to bring each to 0..1")
            raise ValueError(Message(cause, cure if self.has_max_value else "", "."))
        return first


class _Kind(NamedTuple):
    """Batches of one kind are brought to the model's units and order in one way."""

    source: str
    n_channels: int
    picture: bool

    @property
    def depth(self) -> str | None:
        # Wider arrays often hold the same values as bytes do. Files of another type seldom do.
        return _DEPTHS.get(self.source, self.source if self.picture else None)


class _Tally:
    """The state of one call to fit."""

    def __init__(self, survey: Survey, earlier: Summary) -> None:
        self.survey, self.summary = survey, earlier
        self.waiting: dict[_Kind, list[tuple[Moments, np.ndarray | None]]] = {}
        self.n_waiting_batches = self.n_waiting_rows = self.n_images = 0

    def add(self, batch: Batch) -> None:
        """Nothing is kept until the last tile has been read."""
        groups: Iterable[Moments] = ()
        extras: dict[str, Any] = {}
        kind, each_image = None, batch.weights is not None or self.survey.spread is not None
        for tile in batch.tiles:
            if len(tile.values) == 0:
                return
            first = kind is None
            kind = _Kind(type_name(tile.values), tile.values.shape[1], batch.picture)
            # Floats of one kind may still differ in their units.
            if first and (kind not in self.waiting or kind.source not in INTEGER_RANGES):
                self._check_range(tile, kind, batch.name)
            more, more_extras = self._measure(tile, batch, kind, each_image)
            if first:
                groups, extras = more, more_extras
            else:
                groups = [_merged([*groups], [*more], each_image)]
                extras = {name: part.merge(more_extras[name]) for name, part in extras.items()}
        if kind is None:
            return

        if extras or kind not in self.waiting:  # now, so that a mismatch names this batch
            self._merge(kind, extras, batch.name)
            self.waiting.setdefault(kind, [])
        self.n_images += batch.n_images
        start = 0
        for moments in groups:
            stop = start + len(moments.weight)
            weights = None if batch.weights is None else batch.weights[start:stop]
            self.waiting[kind].append((moments, weights))
            self.n_waiting_batches += 1
            self.n_waiting_rows += moments.weight.size
            if (
                self.n_waiting_batches >= _MAX_WAITING_BATCHES
                or self.n_waiting_rows >= _MAX_WAITING_ROWS
            ):
                self._pool()
            start = stop

    def total(self) -> Summary:
        self._pool()
        if "pixels" in self.summary.statistics:
            self.summary.statistics["pixels"].check_finite("X")
        return replace(self.summary, n_images=self.summary.n_images + self.n_images)

    def _check_range(self, tile: Pixels, kind: _Kind, name: str) -> None:
        survey = self.survey
        try:
            survey.units.divisor(kind.source)
        except ValueError as error:
            raise ValueError(Message(f"Cannot fit {name}: ", message_of(error))) from None
        if survey.mixes_units({*self.summary.depths, kind.depth} - {None}):
            return  # merging will refuse it, with a better message
        if "pixels" not in self.summary.statistics:  # nothing has been pooled to compare with
            self._pool()
        brightest = expected_brightest(self.summary, survey.units)
        if brightest is not None:
            adaptable = survey.has_max_value and (survey.units.max_value is not None)
            check_range(tile, survey.options.nodata, survey.units, brightest, adaptable, name)

    def _measure(
        self, tile: Pixels, batch: Batch, kind: _Kind, each_image: bool
    ) -> tuple[Iterable[Moments], dict[str, Any]]:
        survey = self.survey
        backend = survey.backend
        tile = tile.map(backend.view)
        nodata = as_held_by(kind.source, survey.options.nodata)
        extras: dict[str, Any] = {}
        if survey.pixel_sums:
            extras["pixel_sums"] = backend.pixel_sums(tile, nodata, batch.weights)
        if survey.histogram:
            extras["histogram"] = backend.histogram(tile, nodata, batch.weights)
        groups = backend.moments(tile, nodata, each_image)
        return groups if kind.source in INTEGER_RANGES else _finite(groups, batch.name), extras

    def _pool(self) -> None:
        survey = self.survey
        for kind, waiting in self.waiting.items():
            if not waiting:
                continue
            groups, weights = zip(*waiting, strict=True)
            each = Moments.concatenate(groups)
            factor = None if weights[0] is None else np.concatenate(weights)[:, None]
            statistics = {"pixels": (each if factor is None else each.weighted(factor)).pool()}
            if survey.spread is not None:
                factor = np.ones((1, 1)) if factor is None else factor
                spreads = each.variance(survey.ddof) / survey.units.divisor(kind.source) ** 2
                if survey.spread == "std":
                    spreads = np.sqrt(spreads)
                statistics["image_means"] = Moments.of_values(each.average(), factor).pool()
                statistics["image_spreads"] = Moments.of_values(spreads, factor).pool()
            self._merge(kind, statistics)
            waiting.clear()
        self.n_waiting_batches = self.n_waiting_rows = 0

    def _merge(self, kind: _Kind, statistics: dict[str, Any], name: str = "X") -> None:
        units = self.survey.units
        divisor = units.divisor(kind.source)
        if divisor != 1:
            statistics = {
                key: part if key == "image_spreads" else part.divided(divisor)
                for key, part in statistics.items()
            }
        summary = Summary(
            n_channels=kind.n_channels,
            statistics=statistics,
            recipe=self.survey.recipe,
            grey=kind.picture and kind.n_channels == 1 and "C" in self.survey.options.layout,
            source=name,
            depths={} if kind.depth is None else {kind.depth: name},
        )
        order = units.channel_order(kind.n_channels, kind.picture)
        self.summary = self.survey.merge(self.summary, summary.take(order) if order else summary)


def _merged(earlier: list[Moments], later: list[Moments], each_image: bool) -> Moments:
    """Two tiles of the same images."""
    if each_image:
        return Moments.concatenate(earlier).merge(Moments.concatenate(later))
    return Moments(*[field[None] for field in Moments.concatenate(earlier + later).pool()])


def _finite(groups: Iterable[Moments], name: str) -> Iterator[Moments]:
    for moments in groups:
        moments.check_finite(name)
        yield moments

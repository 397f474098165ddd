"""Sharing out images among groups, which have a formula each."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import NamedTuple, TypeVar

import numpy as np

from imgnorm._backends.cpu.moments import pooled
from imgnorm._core import mismatch
from imgnorm._core.affine import replace
from imgnorm._core.arrays import Array, is_tensor, to_numpy, type_name
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.messages import RangeWarning, report
from imgnorm._core.moments import Moments
from imgnorm._core.statistics import Statistics
from imgnorm._core.units import Expected
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, index_of
from imgnorm._engine.fit import Accumulator, Kind, Measurement
from imgnorm._engine.transform import Plan, Result

Label = str | int
AnyPlan = TypeVar("AnyPlan", bound=Plan)


def as_labels(groups: object) -> Label | list[Label]:
    """One for all the images, or one for each."""
    values = to_numpy(groups) if is_tensor(groups) else np.asanyarray(groups, dtype=object)
    if values.ndim > 1:
        raise ValueError(f"groups must be a flat list; got shape {values.shape}.")
    labels = values.ravel().tolist()
    for kind in dict.fromkeys(map(type, labels)):
        if kind is bool or not issubclass(kind, str | Integral):
            position = list(map(type, labels)).index(kind)
            raise ValueError(
                f"A group must be a string or an integer, but that of image {position} is "
                f"{labels[position]!r:.80}. Convert it, or leave out an image that has no group."
            )
    labels = [str(label) if isinstance(label, str) else int(label) for label in labels]
    return labels if values.ndim else labels[0]


def sorted_labels(labels: Iterable[Label]) -> list[Label]:
    distinct = set(labels)
    examples = {type(label): label for label in distinct}
    if len(examples) > 1:
        raise ValueError(
            f"The groups mix strings and integers, such as {examples[str]!r} and {examples[int]}. "
            "Convert them to one type."
        )
    return sorted(distinct)


class Labels:
    """Hands each batch the groups of its images."""

    def __init__(self, labels: Label | list[Label]) -> None:
        self.labels, self._n_taken = labels, 0  # a stream's list grows as the stream is read

    def distinct(self) -> list[Label]:
        labels = self.labels if isinstance(self.labels, list) else [self.labels]
        return sorted_labels(label for label in labels if label is not None)

    def take(self, n_images: int) -> list[Label]:
        self._n_taken += n_images
        if not isinstance(self.labels, list):
            return [self.labels] * n_images
        if self._n_taken > len(self.labels):
            self.check_count(self._n_taken, "at least ")
        return self.labels[self._n_taken - n_images : self._n_taken]

    def check_count(self, n_images: int | None = None, qualifier: str = "") -> None:
        """Against so many images, or else against those that have been given theirs."""
        n_images = self._n_taken if n_images is None else n_images
        if isinstance(self.labels, list) and len(self.labels) != n_images:
            raise ValueError(
                f"groups has {len(self.labels)} values, but X has {qualifier}{n_images} images. "
                "Give one group for each image, or one for all."
            )


def _rows_by_label(labels: Sequence[Label]) -> dict[Label, np.ndarray]:
    rows: dict[Label, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: np.array(each) for label, each in rows.items()}


class GroupedAccumulator(Accumulator):
    """Measures each batch once, and gives every group's accumulator the rows of its images."""

    needs_order = True

    def __init__(
        self, like: Accumulator, earlier: Callable[[Label], Statistics], sample_weight: object
    ) -> None:
        self._settings = like.spec, like.options, like.backend, like.owner
        super().__init__(*self._settings, like.total(), sample_weight)
        self.labels = Labels([])
        self._earlier = earlier
        self._groups: dict[Label, Accumulator] = {}

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        (batch,), labels = tiles, self.labels.take(n_images)
        weights = None if self.weights is None else self.weights.take(n_images)
        if n_images == 0:
            return
        pixels = self._pixels(batch)
        kind = Kind.of(batch, pixels)
        self._n_channels = self._n_channels if batch.colour else kind.n_channels
        # As one array, (6, N, C), from which a group's rows are quick to take.
        table = np.concatenate(list(self._moments(pixels, True, [batch.name])), axis=1)
        for label, rows in _rows_by_label(labels).items():
            if label not in self._groups:
                self._groups[label] = Accumulator(*self._settings, self._earlier(label))
            own_weights = None if weights is None else weights[rows]
            own_moments = Moments(*table.take(rows, axis=1))
            if weights is None and self.spec.spread is None:
                own_moments = pooled(own_moments)
            measured = Measurement([own_moments], own_weights, None, None)
            if self.spec.histogram or self.spec.pixel_sums:
                own = pixels if len(rows) == n_images else pixels.select((rows,))
                measured = self._with_tables(measured.moments, own, own_weights)
            self._groups[label].keep(measured, kind, [batch.name], len(rows))
        if self.on_progress is not None:
            self.on_progress(n_images)

    def skip(self) -> None:
        super().skip()
        self.labels.take(1)

    def totals(self) -> dict[Label, Statistics]:
        """Of the groups that had an image."""
        self.labels.check_count()
        self.total()
        return {label: group.total() for label, group in self._groups.items()}


class GroupFormulas(NamedTuple):
    """The formulas of some groups, and which of them each image has."""

    formulas: Sequence[Formula]
    positions: np.ndarray

    @property
    def mirror(self) -> None:
        return None

    def select(self, images: slice | np.ndarray) -> "GroupFormulas":
        return GroupFormulas(self.formulas, self.positions[images])

    def applied_to(self, formula: Formula) -> Formula:
        used, rows = np.unique(self.positions, return_inverse=True)
        if len(used) == 0:
            return formula
        if len(used) == 1:
            # What the input has declared of itself, such as its depth or nodata, must stay.
            own = self.formulas[used[0]]
            units = own.units._replace(max_value=formula.units.max_value)
            return replace(own, options=formula.options, units=units)
        table = np.empty((4, len(used), formula.n_channels or 1))
        for column, position in enumerate(used):
            each = self.formulas[position]
            for row, term in enumerate((each.mean, each.std, *(each.clip or ()))):
                table[row, column] = term
        mean, std, low, high = table[:, rows]
        return replace(formula, mean=mean, std=std, clip=formula.clip and (low, high))


class GroupsPlan(Plan):
    """For batches that come with ``GroupFormulas``. Its own formula has what the groups share."""

    @classmethod
    def of(cls, plans: Sequence[Plan]) -> "GroupsPlan":
        # Sites may differ in their range. Where they agree, the least certain one speaks for all.
        each = [plan.formula.expected for plan in plans]
        expected = min(each) if len({one.full_scale for one in each}) == 1 else Expected()
        return _with_formula(cls, plans[0], replace(plans[0].formula, expected=expected))

    def describe(self, batch: Batch, out: object = None) -> Result:
        """An image's size is left for its own group's mean image to judge."""
        formula = replace(self.formula, mean_image=None)
        return _with_formula(Plan, self, formula).describe(batch, out)

    def prepare(
        self,
        batch: Batch,
        out: Array | None = None,
        terms: PerImageTerms | None = None,
        **options: bool,
    ) -> Callable[[], Array]:
        if not isinstance(terms, GroupFormulas):
            return super().prepare(batch, out, terms, **options)
        formula = self.formula
        if formula.mean_image is not None and len(terms.positions):
            return self._prepare_each(batch, out, terms)
        if formula.expected.full_scale is None and not self.inverse and not batch.max_value:
            for position in np.unique(terms.positions):
                own, source = terms.formulas[position], type_name(batch.values)
                found = mismatch.wrong_type(own, source, batch.name)
                report(formula.options.on_mismatch, found, RangeWarning)
        return super().prepare(batch, out, terms, **options)

    def _prepare_each(
        self, batch: Batch, out: Array | None, terms: GroupFormulas
    ) -> Callable[[], Array]:
        """An affine has one mean image, so groups that have their own go an image at a time."""
        rows = [{"N": slice(n, n + 1)} for n in range(len(terms.positions))]
        formulas = [terms.select(row["N"]).applied_to(self.formula) for row in rows]
        plans = [_with_formula(Plan, self, formula) for formula in formulas]
        if len(plans) == 1:
            return plans[0].prepare(batch, out, copy=True)
        result = self.describe(batch, out)
        if out is not None:
            outputs.check_out_memory(out, batch.values)
        jobs = [p.prepare(batch.tile(row), copy=True) for p, row in zip(plans, rows, strict=True)]

        def write() -> Array:
            target = out
            if target is None:
                target = outputs.allocate(batch.values, result.dtype, result.shape)
            for row, job in zip(rows, jobs, strict=True):
                target[index_of(row, result.axes)] = job()
            return target

        return write


def _with_formula(kind: type[AnyPlan], plan: Plan, formula: Formula) -> AnyPlan:
    return kind(
        formula, plan.backend, copy=plan.copy, inverse=plan.inverse, inverse_type=plan.inverse_type
    )

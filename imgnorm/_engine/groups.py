"""Sharing out images among groups, which each have their own statistics and formula."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple

import numpy as np

from imgnorm._backends.cpu.moments import pooled
from imgnorm._core import mismatch
from imgnorm._core.affine import replace
from imgnorm._core.arrays import Array, is_tensor, namespace, to_numpy, type_name
from imgnorm._core.dlpack import convert_if_foreign
from imgnorm._core.formula import Formula, PerImageTerms
from imgnorm._core.messages import RangeWarning, report
from imgnorm._core.moments import Moments
from imgnorm._core.pixels import Pixels
from imgnorm._core.ranges import Expected
from imgnorm._core.spellings import Spellings
from imgnorm._core.statistics import Statistics
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch, index_of
from imgnorm._engine.fit import Accumulator
from imgnorm._engine.measurements import Kind, Measurement
from imgnorm._engine.rows import RowCursor
from imgnorm._engine.transform import Plan, Result

Label = str | int


def as_labels(groups: object) -> Label | list[Label]:
    """Check ``groups``, and return one label for all the images, or a list with one for each."""
    groups = convert_if_foreign(groups)
    values = to_numpy(groups) if is_tensor(groups) else np.asanyarray(groups, dtype=object)
    if values.ndim > 1:
        raise ValueError(f"groups must be a flat list; got shape {values.shape}.")
    labels = values.ravel().tolist()
    # Most lists hold plain strings or integers, which one pass over their types shows.
    if not set(map(type, labels)) <= {str, int}:
        labels = [_as_label(label, position) for position, label in enumerate(labels)]
    return labels if values.ndim else labels[0]


def _as_label(label: object, position: int) -> Label:
    """Convert a member of an Enum, or NumPy's string or integer, to a plain string or integer."""
    if isinstance(label, Enum):
        label = label.value
    if isinstance(label, str):
        return str(label)
    if isinstance(label, Integral) and not isinstance(label, bool):
        return int(label)
    raise ValueError(
        f"A group must be a string or an integer, but that of image {position} is "
        f"{label!r:.80}. Convert it, or leave out an image that has no group."
    )


def sorted_labels(labels: Iterable[Label]) -> list[Label]:
    """Return the distinct labels in order, if they are all of one type."""
    distinct = set(labels)
    examples = {type(label): label for label in distinct}
    if len(examples) > 1:
        raise ValueError(
            f"The groups mix strings and integers, such as {examples[str]!r} and {examples[int]}. "
            "Convert them to one type."
        )
    return sorted(distinct)


def label_cursor(labels: Label | list[Label]) -> RowCursor:
    """Return a cursor over one label for each image, or over one for all."""
    rows = labels if isinstance(labels, list) else np.array(labels, dtype=object)
    return RowCursor(rows, "groups", "Give one group for each image, or one for all.")


def distinct_labels(cursor: RowCursor) -> list[Label]:
    """Return the sorted labels of a cursor, without the None of absent images."""
    if cursor.is_shared:
        return [cursor.rows.item()]
    return sorted_labels(label for label in cursor.rows if label is not None)


def _rows_by_label(labels: Sequence[Label]) -> dict[Label, np.ndarray]:
    rows: dict[Label, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: np.array(each) for label, each in rows.items()}


def _take_images(array: Array, rows: np.ndarray, axis: int = 0) -> Array:
    """Copy some images. CUDA cannot index uint16 by a list, and would wait for the list too."""
    if isinstance(array, np.ndarray):
        return array.take(rows, axis)
    return namespace(array).cat([array.narrow(axis, row, 1) for row in rows.tolist()], axis)


class GroupedAccumulator(Accumulator):
    """Measures each batch once, and gives every group's accumulator the rows of its images."""

    needs_order = True

    def __init__(
        self,
        like: Accumulator,
        earlier: Callable[[Label], Statistics],
        spellings: Spellings,
        sample_weight: object,
    ) -> None:
        self._settings = (like.spec, like.options, like.backend, like.owner)
        super().__init__(*self._settings, like.total(), sample_weight)
        self.labels = label_cursor([])
        self._earlier_of_group = earlier
        self._spellings = spellings
        self._groups: dict[Label, Accumulator] = {}

    def add_tiles(self, tiles: Iterable[Batch], n_images: int) -> None:
        (batch,) = tiles  # since it needs order, every source gives it whole images
        labels = self.labels.take(n_images)
        weights = None if self.weights is None else self.weights.take(n_images)
        if n_images == 0:
            return
        batch = self._in_colour_if_needed(batch)
        pixels = self._pixels(batch)
        kind = Kind.of(batch, pixels, self.needs_each_image(batch))
        if batch.colour is None:
            self._n_channels = kind.n_channels
        # As one array, (6, N, C), from which a group's rows are quick to take.
        table = np.concatenate(list(self._moments(pixels, True, [batch.name])), axis=1)

        are_bytes = self._find_bytes_over_255(pixels, kind, weights)

        for label, rows in _rows_by_label(labels).items():
            moments = Moments(*table.take(rows, axis=1))
            if not kind.each_image:
                moments = pooled(moments)
            group_weights = None if weights is None else weights[rows]
            were_bytes = kind.each_image and bool(are_bytes[rows].any())
            measured = Measurement(kind, len(rows), [moments], group_weights, were_bytes=were_bytes)
            if self.spec.needs_tables:
                measured = self._with_tables(measured, _images_of(pixels, rows), [batch.name])
            self._accumulator_of(label).add_measurement(measured, [batch.name])
        if self.on_progress is not None:
            self.on_progress(n_images)

    def _accumulator_of(self, label: Label) -> Accumulator:
        """Return a group's accumulator, which starts from what that group has learned before."""
        label = self._spellings.match(label)
        if label not in self._groups:
            self._groups[label] = Accumulator(*self._settings, self._earlier_of_group(label))
        return self._groups[label]

    def skip(self) -> None:
        super().skip()
        self.labels.take(1)

    def finish_groups(self) -> dict[Label, Statistics]:
        """Return the statistics of each group that had an image, as ``finish`` does."""
        self.labels.check_count()
        if self.weights is not None:
            self.weights.check_count()
        return {label: group.finish() for label, group in self._groups.items()}


def _images_of(pixels: Pixels, rows: np.ndarray) -> Pixels:
    """Return the images at these rows, as a copy unless they are all of them."""
    if len(rows) == len(pixels.values):
        return pixels
    return pixels.map(lambda array: _take_images(array, rows))


class GroupFormulas(NamedTuple):
    """The formulas of some groups, and the position among them of each image's group."""

    formulas: Sequence[Formula]
    positions: np.ndarray

    @property
    def mirror(self) -> None:
        return None

    def select(self, images: slice | np.ndarray) -> "GroupFormulas":
        return GroupFormulas(self.formulas, self.positions[images])

    def applied_to(self, formula: Formula) -> Formula:
        """Return the formula with each image's own constants, as ``(N, C)``."""
        used, rows = np.unique(self.positions, return_inverse=True)
        if len(used) == 0:
            return formula
        if len(used) == 1:
            # What the input has declared about itself, such as its depth or nodata, must stay.
            member = self.formulas[used[0]]
            units = member.units._replace(max_value=formula.units.max_value)
            return replace(member, options=formula.options, units=units)

        table = np.empty((4, len(used), formula.n_channels or 1))
        for column, position in enumerate(used):
            member = self.formulas[position]
            table[0, column] = member.mean
            table[1, column] = member.std
            if member.clip is not None:
                table[2, column], table[3, column] = member.clip
        mean, std, low, high = table[:, rows]
        clip = None if formula.clip is None else (low, high)
        return replace(formula, mean=mean, std=std, clip=clip)


@dataclass(eq=False)
class GroupsPlan(Plan):
    """A plan for batches that come with ``GroupFormulas``. Its formula has what groups share."""

    _: KW_ONLY
    members: Sequence[Plan] = ()  # each group's own plan
    # Whether the groups expect different ranges, and so need their own checks.
    ranges_differ: bool = False

    @classmethod
    def of(cls, plans: Sequence[Plan]) -> "GroupsPlan":
        first = plans[0]
        formula = first.formula
        ranges_differ = len({plan.formula.expected for plan in plans}) > 1
        if ranges_differ:
            formula = replace(formula, expected=Expected())
        return cls(
            formula,
            first.backend,
            copy=first.copy,
            inverse=first.inverse,
            inverse_type=first.inverse_type,
            type_is_implied=first.type_is_implied,
            history=first.history,
            members=plans,
            ranges_differ=ranges_differ,
        )

    def _clear_caches(self) -> None:
        super()._clear_caches()
        self._plans_by_position: dict[int, Plan] = {}

    def describe(self, batch: Batch, out: object = None) -> Result:
        """Describe the result, leaving an image's size for its own group's mean image to judge."""
        return self._ordinary_plan(replace(self.formula, mean_image=None)).describe(batch, out)

    def prepare(
        self,
        batch: Batch,
        out: Array | None = None,
        terms: PerImageTerms | None = None,
        **options: bool,
    ) -> Callable[[], Array]:
        if isinstance(terms, GroupFormulas) and len(terms.positions):
            if self.formula.mean_image is not None or not self.formula.is_affine:
                return self._prepare_each_run(batch, out, terms)
            self.describe(batch, out)
            self._check_each_range(batch, terms)
        return super().prepare(batch, out, terms, **options)

    def check_same_scales(self, batches: Iterable[Batch]) -> None:
        """Accept any scales, since each group has constants of its own."""

    def _check_each_range(self, batch: Batch, terms: GroupFormulas) -> None:
        """Check the images of groups that expect the same range together."""
        on_mismatch = self.formula.options.on_mismatch
        if not self.ranges_differ or self.inverse or on_mismatch == "ignore" or batch.max_value:
            return
        rows_by_range: dict[Expected, list[int]] = {}
        for row, position in enumerate(terms.positions.tolist()):
            rows_by_range.setdefault(terms.formulas[position].expected, []).append(row)

        source = type_name(batch.values)
        for rows in map(np.array, rows_by_range.values()):
            plan = self.members[terms.positions[rows[0]]]
            report(on_mismatch, mismatch.wrong_type(plan.formula, source, batch.name), RangeWarning)
            if plan.reads_values_of(batch):
                plan.check_values(_rows_of(batch, rows), terms.select(rows))

    def _prepare_each_run(
        self, batch: Batch, out: Array | None, terms: GroupFormulas
    ) -> Callable[[], Array]:
        """Split the batch wherever the group changes, and prepare each part with its group's plan.

        A kernel takes a mean and a std for each image, but only one mean image, curve or matrix.
        """
        starts = np.flatnonzero(np.diff(terms.positions, prepend=-1)).tolist()
        bounds = pairwise([*starts, len(terms.positions)])
        regions = [{"N": slice(start, stop)} for start, stop in bounds]
        plans = [self._plan_of_image(terms, start) for start in starts]
        if len(plans) == 1:
            return plans[0].prepare(batch, out, copy=True)

        result = self.describe(batch, out)
        if out is not None:
            outputs.check_out_memory(out, batch.values)
        indices = [index_of(region, result.axes) for region in regions]
        jobs = []
        for plan, region, index in zip(plans, regions, indices, strict=True):
            part_of_out = None if out is None else out[index]
            jobs.append(plan.prepare(batch.tile(region), part_of_out, copy=True))

        def write_to_out() -> Array:
            for job in jobs:
                job()
            return out

        def write_to_new_array() -> Array:
            # Copying each run's result, and not writing straight here, lets gradients flow.
            keeps_memory_order = self.formula.options.output_layout is None
            shape = None if keeps_memory_order else result.shape
            target = outputs.allocate(batch.values, result.dtype, shape)
            for index, job in zip(indices, jobs, strict=True):
                target[index] = job()
            return target

        return write_to_new_array if out is None else write_to_out

    def _plan_of_image(self, terms: GroupFormulas, row: int) -> Plan:
        """Return the plan for the group of the image at ``row``.

        The group's own plan has its tables ready, so it is used unless this one's settings differ.
        """
        position = int(terms.positions[row])
        member = self.members[position]
        is_unchanged = self.formula.options is self.members[0].formula.options
        if is_unchanged and self.backend == member.backend and self.history is member.history:
            return member
        if position not in self._plans_by_position:
            formula = terms.select(slice(row, row + 1)).applied_to(self.formula)
            self._plans_by_position[position] = self._ordinary_plan(formula)
        return self._plans_by_position[position]

    def _ordinary_plan(self, formula: Formula) -> Plan:
        """Return a plan with this one's settings, but for a single formula."""
        return Plan(
            formula,
            self.backend,
            copy=self.copy,
            inverse=self.inverse,
            inverse_type=self.inverse_type,
            type_is_implied=self.type_is_implied,
            history=self.history,
        )


def _rows_of(batch: Batch, rows: np.ndarray) -> Batch:
    """Return some images of a batch, as a copy unless they are all of it."""
    if len(rows) == batch.length("N"):
        return batch
    axis = batch.axes.index("N")
    missing = None if batch.missing is None else _take_images(batch.missing, rows, axis)
    return batch._replace(values=_take_images(batch.values, rows, axis), missing=missing)

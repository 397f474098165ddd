"""``GroupedNormalizer``: a normaliser for each site, plate, camera or scan.

A *member* is the fitted copy of ``normalizer`` that serves one group.
"""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from imgnorm._core import parameters
from imgnorm._core.messages import Cure, Message, message_of
from imgnorm._core.serialization import check_keys
from imgnorm._core.spellings import Spellings
from imgnorm._core.statistics import NOTHING, Statistics
from imgnorm._core.typing import Batched, DType, Images
from imgnorm._engine.groups import (
    GroupedAccumulator,
    GroupFormulas,
    GroupsPlan,
    Label,
    as_labels,
    distinct_labels,
    sorted_labels,
)
from imgnorm._engine.harmonize import HarmonizingPlan, Target
from imgnorm._engine.transform import Plan
from imgnorm._estimators.base import CHANNELS, Transformer, check_result_type, plan_of
from imgnorm._estimators.caches import (
    cached_merge,
    cached_plan,
    have_same_params,
    history_of,
    lock_of,
)
from imgnorm._estimators.learner import Learner
from imgnorm._estimators.step import State, no_data
from imgnorm._sources import refuse_stream
from imgnorm._sources.detect import is_array_like
from imgnorm._sources.groups import find_groups

if TYPE_CHECKING:
    from imgnorm._modules.plain import PlainNormalize


class _DefaultRequests:
    """Shows a fitted normaliser's request for ``groups`` to a ``FrozenEstimator`` around it.

    That wrapper sees only the attribute ``_metadata_request``, which scikit-learn sets in
    ``set_fit_request`` and the like. Until then, this stands in for it. It is no property, because
    it must give way to what scikit-learn sets.
    """

    def __get__(self, grouped: "GroupedNormalizer | None", owner: type) -> Any:
        if grouped is None:
            return self
        # With ``by``, any groups are a splitter's, and no fit is left to catch them overruling it.
        if not grouped._members or grouped.by is not None:
            raise AttributeError("_metadata_request")
        return grouped._unfitted().get_metadata_routing()


@dataclass(eq=False, repr=False)
class GroupedNormalizer(Transformer, saved_as="GroupedNormalizer"):
    """Fit a copy of a normaliser to each group of images, in one pass.

    Parameters
    ----------
    normalizer : normaliser
        One that learns, such as ``ZNormalizer``. It supplies the layout, the type, ``on_mismatch``
        and the rest. It is never changed.
    by : str or int, default=None
        Finds the groups in X, in the place of ``groups``. For records it is a key or an
        index. For files it is ``"folder"``, the name of the one that holds the file, or a regular
        expression whose first group is taken from the path.
    unknown : {"raise", "pooled"}, default="raise"
        For a group that was not fitted: an error, or the statistics of all groups together.

    Attributes
    ----------
    groups_ : list of str or of int
        The labels, sorted. Composed and decomposed Unicode are one label, in its first spelling.
    normalizers_ : dict
        Each group's fitted normaliser. Set parameters on ``normalizer``, not on these.
    pooled_ : normaliser
        Their merge. Asking for it is an error if their units differ.
    n_features_in_ : int
        The number of channels.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import GroupedNormalizer, ZNormalizer
    >>> X = np.array([[[0, 2]], [[100, 200]]], dtype=np.uint8)
    >>> norm = GroupedNormalizer(ZNormalizer(layout="NHW")).fit(X, groups=["a", "b"])
    >>> norm.normalizers_["b"].mean_
    array([150.])
    >>> norm.transform(X, groups=["a", "b"]).ravel()
    array([-1.,  1., -1.,  1.], dtype=float32)
    """

    normalizer: Learner
    _: KW_ONLY
    by: str | int | None = None
    unknown: str = "raise"

    if TYPE_CHECKING:
        groups_: list[Label] = field(init=False)
        normalizers_: dict[Label, Learner] = field(init=False)

    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__partial_fit: ClassVar = {"groups": True}
    __metadata_request__transform: ClassVar = {"groups": True}
    __metadata_request__inverse_transform: ClassVar = {"groups": True}
    _metadata_request = _DefaultRequests()
    _for_transform_too = ("groups",)

    def fit(
        self,
        X: Images,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        mask: Images | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> "GroupedNormalizer":
        """Learn afresh. A call that raises changes nothing.

        Parameters
        ----------
        X, y, sample_weight, mask
            As for ``normalizer``.
        groups : str, int or array-like of shape (n_images,), default=None
            A string or an integer for each image, or one for all of X.

        Returns
        -------
        self
        """
        members = self._unfitted()._learn(X, sample_weight, mask, groups)
        if not members:
            raise no_data()
        for label, member in members.items():
            member._check_enough_pixels(member._statistics, f"Group {label!r}")
        return self._set_members(members)

    def partial_fit(
        self,
        X: Images,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        mask: Images | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> "GroupedNormalizer":
        """Learn from more data, which may bring new groups. The arguments are those of ``fit``."""
        with lock_of(self):
            learned = self._learn(X, sample_weight, mask, groups)
            return self._set_members(self._members | learned)

    @overload
    def transform(
        self, X: Batched, *, out: None = None, groups: ArrayLike | None = None
    ) -> Batched: ...
    @overload
    def transform(self, X: Images, *, out: Any = None, groups: ArrayLike | None = None) -> Any: ...
    def transform(self, X: Images, *, out: Any = None, groups: ArrayLike | None = None) -> Any:
        """Normalise each image as its group's normaliser does. ``groups`` is as for ``fit``."""
        return self._apply(X, groups, self._plan_of_member, out)

    @overload
    def inverse_transform(
        self, Y: Batched, *, dtype: DType = None, groups: ArrayLike | None = None
    ) -> Batched: ...
    @overload
    def inverse_transform(
        self, Y: Images, *, dtype: DType = None, groups: ArrayLike | None = None
    ) -> Any: ...
    def inverse_transform(
        self, Y: Images, *, dtype: DType = None, groups: ArrayLike | None = None
    ) -> Any:
        """Find the input of type ``dtype`` that would give Y. ``groups`` is as for ``fit``."""
        # All the groups give one type, so that it does not depend on which of them are in Y.
        types = {member._fitted_type() for member in self._members.values()}
        if dtype is None and len(types) > 1:
            return self._apply(Y, groups, lambda member: replace(member._plan(), inverse=True))
        return self._apply(Y, groups, lambda member: member._inverse_plan(dtype))

    @overload
    def harmonize(self, X: Batched, *, to: Label, groups: ArrayLike | None = None) -> Batched: ...
    @overload
    def harmonize(self, X: Images, *, to: Label, groups: ArrayLike | None = None) -> Any: ...
    def harmonize(self, X: Images, *, to: Label, groups: ArrayLike | None = None) -> Any:
        """Give images as another group would have shown them.

        Each image is normalised as its own group is, and then taken back by the inverse of ``to``.
        So ``ZNormalizer`` matches means and standard deviations, ``QuantileNormalizer`` matches
        histograms, and ``WhiteningNormalizer`` matches colours.

        Parameters
        ----------
        X : images
            As for ``transform``.
        to : str or int
            One of ``groups_``.
        groups : str, int or array-like of shape (n_images,), default=None
            The groups that the images come from, as for ``fit``.

        Returns
        -------
        images
            In X's own type, layout, channel order and range. Integers are rounded and clipped.
            Missing pixels keep their values, and no valid integer becomes ``nodata``.
        """
        self._check_fitted()
        label = None
        if isinstance(to, str | Integral | Enum):
            label = Spellings(self._members).match(cast(Label, as_labels(to)))
        if label is None or label not in self._members:
            raise ValueError(
                f"to must be one of the groups, {self.groups_!r:.200}; got {to!r:.80}."
            )

        def get_plan(member: Learner) -> Plan:
            return self._plan_of_member(member._for_harmonizing())

        (plan,) = self._plans([label], get_plan)
        target = Target.of(plan.formula, self._members[label]._statistics)
        return self._apply(X, groups, get_plan, like=target)

    def _plan_of_member(self, member: Learner) -> Plan:
        """Return a group's plan with the history of all groups, since they share a pipeline."""
        history = history_of(self, getattr(member, "max_value", None))
        return cached_plan(member, history, lambda: replace(member._plan(), history=history))

    def merge(self, *others: "GroupedNormalizer") -> "GroupedNormalizer":
        """Make a new normaliser with every group of these, each fitted on all of its data."""
        self._check_alike(others)
        parts: dict[Label, list[Learner]] = {}
        spellings = Spellings(self._members)
        for each in (self, *others):
            each._learner()._check_alike((self._learner(),))
            for label in each._members:
                parts.setdefault(spellings.match(label), []).append(each._member(label))
        if not parts:
            raise NotFittedError("None of these normalisers has seen any data. Fit one first.")
        blank = self._learner()._unfitted()
        merged = {label: blank.merge(*members) for label, members in parts.items()}
        blank._check_names(list(merged.values()))
        return self._detached()._set_members(merged)

    @property
    def pooled_(self) -> Learner:
        """The merge of all groups. It is a copy, so an edit of it changes nothing here."""
        return self._pooled().merge()

    def _pooled(self) -> Learner:
        """Return the merge of all groups, which is kept until they or the parameters change."""
        self._check_fitted()
        statistics = [member._statistics for member in self._members.values()]
        return cached_merge(self, self.normalizer, statistics, self._merge_members)

    def _merge_members(self) -> Learner:
        """Merge the groups. They share their parameters, so those need no comparing."""
        members = [self._member(label) for label in self._members]
        try:
            return members[0]._merge_of(members)
        except ValueError as error:
            # A NotFittedError is also an AttributeError, which dir() and hasattr() expect.
            cause = Message("The groups cannot be pooled. ", message_of(error))
            raise NotFittedError(cause) from None

    def to_torch(self, *, plain: bool = True) -> "PlainNormalize":  # type: ignore[override]
        """Make a plain module, called as ``module(x, "north")`` or with a label for each image.

        A tensor holds positions in ``groups_``. With ``unknown="pooled"``, any other label, or a
        position of -1, gives the pooled statistics.
        """
        from imgnorm._modules.plain import PlainNormalize

        if not parameters.check_flag("plain", plain):
            raise ValueError("The module of a GroupedNormalizer is always plain. Leave plain out.")
        self._check_fitted()
        plans = self._plans(list(self._members), plan_of)
        check_result_type(plans[0])
        pooled = [self.pooled_._plan()] if self.unknown == "pooled" else []
        return PlainNormalize([plan.formula for plan in plans + pooled], groups=self.groups_)

    @property
    def _members(self) -> dict[Label, Learner]:
        """Each group's fitted normaliser, in the order of ``groups_``. It is empty before a fit."""
        return vars(self).get("normalizers_", {})

    def _check_fitted(self) -> None:
        """Check that there is at least one group."""
        if not self._members:
            raise NotFittedError("This GroupedNormalizer has no groups yet. Call fit first.")

    def _requires_fit(self) -> bool:
        """Say that ``transform`` needs a fit, since that is where the groups come from."""
        return True

    def _learner(self) -> Learner:
        """Check this wrapper's parameters, and return ``normalizer``."""
        if not (isinstance(self.normalizer, Learner) and self.normalizer._requires_fit()):
            raise TypeError(
                "normalizer must be one that learns, such as ZNormalizer() or RobustNormalizer(); "
                f"got {self.normalizer!r:.80}."
            )
        if not hasattr(self.normalizer, "inverse_transform"):
            raise TypeError(
                f"A {type(self.normalizer).__name__} maps each image by itself, so groups would "
                "change nothing. To match each group's histogram, use QuantileNormalizer() here."
            )
        if isinstance(self.by, bool) or not isinstance(self.by, str | int | None):
            raise ValueError(f"by must be a key, an index, 'folder' or a pattern; got {self.by!r}.")
        parameters.check_choice("unknown", self.unknown, ("raise", "pooled"))
        return self.normalizer

    def _member(self, label: Label) -> Learner:
        """Return a group's normaliser, with the parameters that ``normalizer`` has now."""
        member = self._members[label]
        if type(member) is not type(self.normalizer):
            raise NotFittedError("normalizer has been replaced by another kind. Fit again.")
        if have_same_params(member, self.normalizer):
            return member
        return self.normalizer._with_state_of(member)

    def _learn(
        self, X: Images, sample_weight: object, mask: object, groups: object
    ) -> dict[Label, Learner]:
        """Return the members of X's groups as they are after X, without changing this wrapper."""
        blank = self._learner()._unfitted()
        if groups is not None and self.by is not None and not is_array_like(X):
            raise ValueError(
                f"Both by={self.by!r} and groups say what the groups are. Leave one out. If groups "
                "is meant for a splitter, call set_fit_request(groups=False) and "
                "set_transform_request(groups=False)."
            )

        def earlier(label: Label) -> Statistics:
            if label not in self._members:
                return NOTHING
            return self._member(label)._current_statistics()

        # The groups share their channels and their names, so any one of them can check X.
        was_fitted = bool(self._members)
        reference = self._member(next(iter(self._members))) if was_fitted else blank
        like = reference._accumulator(reference._current_statistics())
        accumulator = GroupedAccumulator(like, earlier, Spellings(self._members), sample_weight)
        X, accumulator.labels = find_groups(X, groups, self.by, accumulator.options)
        names = reference._measure(X, accumulator, mask, resume=was_fitted)

        learned: dict[Label, Learner] = {}
        for label, statistics in accumulator.finish_groups().items():
            # Deriving the first group's attributes shows whether the parameters suit the data.
            # The others can wait, which makes a fit of many small groups about 1.5 times as fast.
            is_first = not learned
            state = reference._state_for(statistics, lazily=not is_first)
            learned[label] = copy.copy(blank)._replace_fitted(state | names)
        return learned

    def _set_members(self, members: dict[Label, Learner]) -> "GroupedNormalizer":
        """Become fitted with these members, if they agree in their channels. Return the wrapper."""
        if not members:
            return self
        labels = sorted_labels(members)
        if any(member._statistics.n_channels == 3 for member in members.values()):
            members = {label: member._in_colour() for label, member in members.items()}
        label_by_count = {member._statistics.n_channels: label for label, member in members.items()}
        if len(label_by_count) > 1:
            found = [f"group {label!r} has {count}" for count, label in label_by_count.items()]
            raise ValueError(f"Channel counts differ: {' and '.join(found)}. Fit them separately.")

        state = {"groups_": labels, "normalizers_": {label: members[label] for label in labels}}
        return self._replace_fitted(state | members[labels[0]]._picked(CHANNELS))

    def _apply(
        self,
        X: Images,
        groups: object,
        get_plan: Callable[[Learner], Plan],
        out: object = None,
        like: Target | None = None,
    ) -> Any:
        """Apply each group's plan to its images, and then any inverse of the group ``like``."""
        refuse_stream(X)
        self._check_fitted()
        first_label = next(iter(self._members))
        first = self._member(first_label)
        X, labels = find_groups(X, groups, self.by, self._learner()._options())
        distinct = distinct_labels(labels) or [first_label]  # an empty X needs some plan too
        plans = self._plans(distinct, get_plan)
        source = first._open(X, plans[0])
        labels.check_count(source.count())
        plan = plans[0] if len(plans) == 1 else GroupsPlan.of(plans)
        if like is not None:
            plan = HarmonizingPlan.of(plan, like)
        if len(plans) == 1:
            return source.apply(plan, out)
        formulas = [each.formula for each in plans]
        positions = {label: position for position, label in enumerate(distinct)}

        def next_terms(n_images: int) -> GroupFormulas:
            # An absent image has no label, and any position will do for it.
            taken = [positions.get(label, 0) for label in labels.take(n_images)]
            return GroupFormulas(formulas, np.array(taken, int))

        return source.apply(plan, out, next_terms)

    def _plans(self, labels: list[Label], get_plan: Callable[[Learner], Plan]) -> list[Plan]:
        """Return each label's plan: that of its group, or the pooled one for an unknown label."""
        spellings = Spellings(self._members)
        labels = [spellings.match(label) for label in labels]
        unknown = [label for label in labels if label not in self._members]
        stand_ins = {}
        if unknown:
            self._check_may_pool(unknown[0])
            stand_ins = dict.fromkeys(unknown, self._pooled())

        plans = []
        for label in labels:
            try:
                member = stand_ins[label] if label in stand_ins else self._member(label)
                plans.append(get_plan(member))
            except ValueError as error:
                raise ValueError(Message(f"Group {label!r}: ", message_of(error))) from None
        return plans

    def _check_may_pool(self, label: Label) -> None:
        """Check that the pooled statistics may stand in for a group that was not fitted."""
        # Otherwise "1" would pass for a new group, where the group 1 is meant.
        fitted_type = type(self.groups_[0])
        has_right_type = type(label) is fitted_type
        if has_right_type and self.unknown == "pooled":
            return
        cause = f"Group {label!r} was not fitted: the groups are {self.groups_!r:.200}. "
        if not has_right_type:
            raise ValueError(
                f"{cause}Convert the labels to {fitted_type.__name__}, as they were in fit."
            )
        cure = Cure("unknown", "pooled")
        raise ValueError(Message(cause, "Fit on some of its images, or ", cure, "."))

    def _build_plan(self) -> Plan:
        """Refuse what needs one plan for all images, such as ``mean_std`` and ``to_display``."""
        raise TypeError(
            "A GroupedNormalizer has no single mean and std. Use its normalizers_ or pooled_."
        )

    def _onnx_conversion(self) -> NoReturn:
        """Refuse skl2onnx, and say what to do instead."""
        raise ValueError(
            "skl2onnx cannot convert a GroupedNormalizer, because it gives a step no groups. "
            "Export its to_torch() with torch.onnx.export, or put one of its normalizers_ in "
            "the Pipeline."
        )

    def __sklearn_clone__(self) -> "GroupedNormalizer":
        """Clone an unfitted copy, so that the default requests are not taken for the user's."""
        return super(GroupedNormalizer, self._unfitted()).__sklearn_clone__()

    def _with_state_of(self, other: "GroupedNormalizer") -> "GroupedNormalizer":
        """Return a copy with these parameters, and with what ``other``'s groups have learned."""
        members = {
            label: self.normalizer._with_state_of(member)
            for label, member in other._members.items()
        }
        return self._detached()._set_members(members)

    def _saved_params(self) -> State:
        """Save ``normalizer`` without anything that it has learned, which the groups never use."""
        return {"normalizer": self._learner()._unfitted()}

    def _saved_state(self) -> tuple[State, State]:
        """Save the members in lists beside the labels, since JSON's keys cannot be integers."""
        if not self._members:
            return {}, {}
        fitted: State = {"groups_": list(self._members), "normalizers_": []}
        internal: State = {"normalizers": []}
        for label in self._members:
            member_fitted, member_internal = self._member(label)._saved_state()
            fitted["normalizers_"].append(member_fitted)
            internal["normalizers"].append(member_internal)
        return fitted, internal

    def _part_to_verify(self) -> "GroupedNormalizer":
        """Keep the first group, and any that were edited. The rest load just as the first does.

        Reading every group back would take most of the time that saving takes.
        """
        members = {
            label: member
            for position, (label, member) in enumerate(self._members.items())
            if position == 0 or member._is_edited()
        }
        return self._unfitted()._set_members(members)

    def _restore(self, fitted: State, internal: State) -> "GroupedNormalizer":
        """Make each group's member from its entries in the saved lists."""
        learner = self._learner()
        if not (fitted or internal):
            return self
        check_keys("fitted", fitted, ["groups_", "normalizers_"])
        check_keys("internal", internal, ["normalizers"])
        labels = as_labels(fitted["groups_"])
        lengths = {len(fitted["normalizers_"]), len(internal["normalizers"])}
        if (
            not isinstance(labels, list)
            or len(set(labels)) < len(labels)
            or lengths != {len(labels)}
        ):
            raise ValueError("groups_ must be a list with a different label for each normaliser.")

        members = {}
        entries = zip(labels, fitted["normalizers_"], internal["normalizers"], strict=True)
        for label, member_fitted, member_internal in entries:
            members[label] = copy.copy(learner)._restore(member_fitted, member_internal)
        return self._set_members(members)

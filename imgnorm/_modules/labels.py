"""Turning the labels that a grouped module is called with into positions."""

from collections.abc import Mapping, Sequence

from imgnorm._core.spellings import composed, decomposed
from imgnorm._engine.groups import Label, as_labels


def index_of_labels(labels: Sequence[Label]) -> dict[Label, int]:
    """Map each label to its position, and after those, its other spellings in Unicode.

    They are worked out now, because torch.compile could not follow that in a call.
    """
    positions = {label: position for position, label in enumerate(labels)}
    for position, label in enumerate(labels):
        if isinstance(label, str):
            positions.setdefault(composed(label), position)
            positions.setdefault(decomposed(label), position)
    return positions


def positions_of(
    groups: object, positions: Mapping[Label, int], pooled_position: int | None
) -> int | list[int]:
    """Return the position of one label, or of each in a list.

    A label that is not in ``positions`` gets ``pooled_position``, or is an error without one.
    """
    labels = _plain_labels(groups)
    if isinstance(labels, list):
        return [_position_of(label, positions, pooled_position) for label in labels]
    return _position_of(labels, positions, pooled_position)


def _plain_labels(groups: object) -> Label | list[Label]:
    """Check labels as ``as_labels`` does, which torch.compile could not follow for plain ones."""
    if type(groups) is str or type(groups) is int:
        return groups
    if isinstance(groups, (list, tuple)) and all([type(each) in (str, int) for each in groups]):  # noqa: C419
        return list(groups)
    return as_labels(groups)


def _position_of(label: Label, positions: Mapping[Label, int], pooled_position: int | None) -> int:
    """Return one label's position, or that of the pooled statistics for an unknown label."""
    if label in positions:
        return positions[label]
    n_groups = max(positions.values()) + 1
    known = list(positions)[:n_groups]  # without the other spellings
    if type(label) is not type(known[0]):  # Otherwise "1" would pass for a group that is not 1.
        raise ValueError(
            f"Got the label {label!r:.80}, but this module's groups are {known!r:.200}. Convert "
            f"the labels to {type(known[0]).__name__}, or pass positions as a tensor."
        )
    if pooled_position is None:
        raise ValueError(
            f"Group {label!r:.80} was not fitted: the groups are {known!r:.200}. Make the module "
            "from a GroupedNormalizer that has seen it, or that has unknown='pooled'."
        )
    return pooled_position

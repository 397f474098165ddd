"""``imgnorm show``: describing a saved normaliser or a preset."""

from argparse import Namespace

from sklearn.exceptions import NotFittedError

from imgnorm import GroupedNormalizer, JitterNormalizer
from imgnorm._cli import tables
from imgnorm._cli.inputs import open_normalizer
from imgnorm._cli.messages import counted
from imgnorm._core.arrays import INTEGER_RANGES
from imgnorm._estimators.base import Transformer, plan_of
from imgnorm._estimators.persistence import describe


def run(options: Namespace) -> str:
    """Return the text that describes the normaliser."""
    normalizer = open_normalizer(options)
    if isinstance(normalizer, JitterNormalizer):
        inner = vars(normalizer).get("normalizer_", normalizer.normalizer)
        # The inner one's torchvision code would leave out the jitter, the scale and the mirror.
        paragraphs = [
            text for text in _paragraphs(inner) if not text.startswith(tables.TORCHVISION_HEADING)
        ]
    else:
        paragraphs = _paragraphs(normalizer)
    return "\n\n".join([repr(normalizer), *paragraphs])


def _paragraphs(normalizer: Transformer) -> list[str]:
    """Describe what a normaliser has learned, or else the constants that it was given."""
    paragraphs = []
    if hasattr(normalizer, "n_samples_seen_"):
        paragraphs.append(f"Fitted on {counted(normalizer.n_samples_seen_, 'image')}")

    if isinstance(normalizer, GroupedNormalizer):
        is_fitted = hasattr(normalizer, "groups_")
        paragraphs.append(tables.groups_table(normalizer) if is_fitted else "Not fitted")
    elif hasattr(normalizer, "data_min_"):
        paragraphs += tables.statistics_paragraphs(normalizer, _fitted_pixel_type(normalizer), {})
    else:
        try:
            paragraphs += tables.constants_paragraphs(plan_of(normalizer).formula)
        except NotFittedError:
            paragraphs.append("Not fitted")
    return paragraphs


def _fitted_pixel_type(normalizer: Transformer) -> str | None:
    """Return "uint8" or "uint16" if the normaliser was evidently fitted on that, or else None.

    It remembers only the bit depths that it saw, so its range has to rule out the signed types.
    """
    figures = tables.figures_of(normalizer)
    if (figures["min"] < 0).any():
        return None
    try:
        depths = list(describe(normalizer)["internal"]["depths"])
    except TypeError:  # A user's subclass has no JSON form to look in.
        return None

    if depths == ["8-bit"]:
        return "uint8"
    _, largest_signed = INTEGER_RANGES["int16"]
    if depths == ["16-bit"] and (figures["max"] > largest_signed).any():
        return "uint16"
    return None

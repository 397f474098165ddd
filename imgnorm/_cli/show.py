"""``imgnorm show``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from imgnorm import JitterNormalizer
from imgnorm._cli import report
from imgnorm._cli.files import open_normalizer
from imgnorm._cli.messages import counted
from imgnorm._cli.report import evident_pixel_type, scales_of
from imgnorm._core.formula import Formula


def run(*, source: str) -> str:
    normalizer = open_normalizer(source)
    if not isinstance(normalizer, JitterNormalizer):
        return report.paragraphs(_call(normalizer), *_describe(normalizer))
    # The line for the normaliser inside would leave out the jitter, the scale and the mirror.
    inner = [text for text in _describe(normalizer._inner()) if not report.is_code(text)]
    return report.paragraphs(_call(normalizer), *inner)


def _describe(normalizer: Any) -> Iterator[str | None]:
    if hasattr(normalizer, "n_samples_seen_"):
        yield f"Fitted on {counted(normalizer.n_samples_seen_, 'image')}"
    if hasattr(normalizer, "data_min_"):
        yield from report.statistics(
            normalizer, scales_of(normalizer, evident_pixel_type(normalizer))
        )
        return
    try:
        formula = normalizer._plan().formula
    except NotFittedError:
        yield "Not fitted"
    else:
        yield from _constants(formula)


def _constants(formula: Formula) -> Iterator[str | None]:
    if formula.per_image is not None:
        yield "Each image is normalised by its own statistics."
        return
    mean = np.atleast_1d(formula.mean)
    if formula.mean_image is not None:
        yield f"The mean image has shape {formula.mean_image.shape}. Its averages are:"
        mean = formula.mean_image.reshape(len(formula.mean_image), -1).mean(axis=1)
    mean, std = np.broadcast_arrays(mean, formula.std)
    yield report.table({"mean": report.numbers(mean, std), "std": report.numbers(std)})
    units = formula.units
    own_units = units.max_value is None
    pixels = "their own units, not rescaled" if own_units else f"0..{units.model_max_value:g}"
    yield report.torchvision_line(formula, 1, f"pixels in {pixels}")


def _call(normalizer: Any) -> str:
    """The class and the parameters that are not its defaults, which repr might abridge."""
    defaults = type(normalizer)(*[None] * isinstance(normalizer, JitterNormalizer)).get_params()
    arguments = [
        f"{name}={_brief(value)}"
        for name, value in normalizer.get_params(deep=False).items()
        if _brief(value) != _brief(defaults[name])
    ]
    return f"{type(normalizer).__name__}({', '.join(arguments)})"


def _brief(value: Any) -> str:
    if hasattr(value, "get_params"):
        return _call(value)
    if isinstance(value, np.ndarray):
        return f"<array of shape {value.shape}>" if value.ndim > 1 else repr(value.tolist())
    return repr(value)

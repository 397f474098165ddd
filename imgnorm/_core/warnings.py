"""The warnings that imgnorm gives."""

import sys
import warnings
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]


class RangeWarning(UserWarning):
    """The pixels seem to be in other units than expected, such as 0..255 for 0..1."""


class LayoutWarning(UserWarning):
    """The axes seem to be in another order than ``layout`` says."""


class DataWarning(UserWarning):
    """Something that the data says about itself is left out, pooled or overruled."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

"""The caller's choices, and how they turn a decoded raster into an array."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from imgnorm._core.messages import Cure, ForPython, Message
from imgnorm._core.parameters import check_choice
from imgnorm._formats.images.colour import rescaled, rgb_to_grey
from imgnorm._formats.images.errors import Refusal
from imgnorm._formats.images.orientation import turn_upright
from imgnorm._formats.images.raster import Decoded, Raster, in_any_channel

Reader = Callable[[Any], Any]

_ALPHA_MAY_BE_DATA = Message(
    "has a band marked as alpha that is not plain opacity, so it may be data such as infrared. "
    "It was dropped. To use it, ",
    Cure("alpha", "keep"),
    ForPython(", or alpha='mask' if it is transparency"),
    ".",
)


@dataclass(frozen=True)
class ReadOptions:
    """The parameters of ``read_image``, checked."""

    mode: str | None
    alpha: str
    max_bytes: int
    channels: tuple[int, ...] | None = None
    reader: Reader | None = None
    pages: str | None = None
    rescale: bool = False

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, (None, "RGB", "L"))
        check_choice("alpha", self.alpha, ("drop", "keep", "mask"))
        check_choice("pages", self.pages, (None, "channels", "depth"))
        if not isinstance(self.rescale, bool | np.bool_):
            raise ValueError(f"rescale must be True or False; got {self.rescale!r}.")
        if not (isinstance(self.max_bytes, Real) and self.max_bytes > 0):
            raise ValueError(f"max_bytes must be a positive number; got {self.max_bytes!r}.")
        if not (self.reader is None or callable(self.reader)):
            raise TypeError(f"reader must be a function of a path; got {self.reader!r}.")

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.max_bytes:
            cause = f"its header declares {nbytes:,} bytes of pixels, over the limit of "
            cause += f"{int(self.max_bytes):,}. If you trust the file, "
            raise Refusal(Message(cause, Cure("max_bytes", int(nbytes)), "."))

    def render(self, raster: Raster) -> Decoded:
        """Return the upright image, masked if the file can mark pixels as missing."""
        image, missing, declared = raster.colour, raster.missing, raster.declared
        if self.rescale and declared.scales:
            scale, offset = np.transpose(declared.scales).reshape(2, -1, *[1] * (image.ndim - 3))
            image = rescaled(image, scale, offset)
            declared = declared._replace(scales=None, nodata=None, applied_scales=declared.scales)
        if self.mode is not None:
            image, missing = self._convert(image, missing)

        if raster.alpha is not None and self.alpha == "mask":
            transparent = in_any_channel(raster.alpha == 0)
            missing = transparent if missing is None else missing | transparent
        elif raster.alpha is not None and self.alpha == "keep":
            if missing is not None:  # Opacity is missing where the whole pixel is.
                no_alpha = np.broadcast_to(missing.all(axis=0), raster.alpha.shape)
                missing = np.concatenate([np.broadcast_to(missing, image.shape), no_alpha])
            image = np.concatenate([image, raster.alpha])

        image = turn_upright(image, raster.orientation)
        if missing is not None:
            mask = np.empty_like(image, dtype=bool)
            mask[...] = turn_upright(missing, raster.orientation)
            image = np.ma.MaskedArray(image, mask)
        if self.channels is not None:
            image, scales = _pick(image, self.channels), declared.scales or ()
            scales = tuple(scales[channel] for channel in self.channels if channel < len(scales))
            declared = declared._replace(scales=scales)
        return Decoded(image, declared, self._caveat(raster))

    def _caveat(self, raster: Raster) -> str | None:
        """Return what the caller should be warned of, worded to follow the file's name."""
        if self.alpha == "drop" and raster.alpha_may_be_data:
            return _ALPHA_MAY_BE_DATA
        return raster.caveat

    def _convert(
        self, image: np.ndarray, missing: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if len(image) not in (1, 3):
            raise Refusal(
                f"mode={self.mode!r} needs a grey or RGB image, but it has {len(image)} bands. "
                "Use mode=None, and pick those that you want with bands."
            )
        if self.mode == "RGB" and len(image) == 1:
            return image.repeat(3, axis=0), missing
        if self.mode == "L" and len(image) == 3:
            return rgb_to_grey(image), None if missing is None else in_any_channel(missing)
        return image, missing


def _pick(image: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    if max(channels) >= len(image):
        cause = f"it has no band {max(channels)}, as its {len(image)} are counted from 0. "
        raise Refusal(Message(cause, "Leave it out, or ", Cure("bands"), " that it has."))
    return image[list(channels)]

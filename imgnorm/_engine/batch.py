"""Some images, with all that they say about themselves, and the look at their values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.cpu.blocks import as_floats
from imgnorm._backends.cpu.look import bind_look
from imgnorm._backends.host import is_capturing, view_as_array
from imgnorm._core import mismatch
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array, is_tensor, to_numpy
from imgnorm._core.formula import Formula, Options
from imgnorm._core.layout import check_channels, to_canonical, unchanged
from imgnorm._core.messages import LayoutWarning, RangeWarning, report
from imgnorm._core.pixels import Pixels, split

_SAMPLE_SIZE = 512  # pixels, each with all its channels


class Batch(NamedTuple):
    """An array or a tensor, and the letters of its axes. The masks have its shape.

    A store or a Dask array is described in the same way, but only its parts are computed on.
    """

    values: Array
    axes: str
    missing: Array | None = None  # True where the data has no value, as in a masked array
    valid: Array | None = None  # False where fit's mask leaves a pixel out
    # Of a file or a PIL image: "L", "RGB", "RGBA" or "bands". None for the user's own arrays.
    colour: str | None = None
    name: str = "X"
    is_physical: bool = False  # in a scanner's units, whatever its type
    max_value: float | None = None  # full brightness, if its file declares less than its type's
    scales: str | None = None  # of a file that can declare some, as text to compare

    def length(self, letter: str) -> int:
        return self.values.shape[self.axes.index(letter)] if letter in self.axes else 1

    def pixels(self, layout: str) -> Pixels:
        pixels = Pixels(self.values, self.missing, self.valid)
        view = to_canonical(self.axes, layout)
        return pixels if view is unchanged else pixels.map(view)

    def tile(self, region: dict[str, slice]) -> "Batch":
        """The part at these slices, by letter. That of a store is read."""
        index = index_of(region, self.axes)
        missing = None if self.missing is None else self.missing[index]
        return self._replace(values=self.values[index], missing=missing)

    def in_colour(self) -> "Batch":
        """A grey picture as RGB, and anything else as it is."""
        if self.colour != "L" or "C" not in self.axes:
            return self
        axis = self.axes.index("C")
        missing = None if self.missing is None else self.missing.repeat(3, axis)
        return self._replace(values=self.values.repeat(3, axis), missing=missing, colour="RGB")

    def check_channels(self, layout: str, expected: int | None, owner: str) -> None:
        shape = tuple(self.values.shape)
        if "C" in self.axes and shape[self.axes.index("C")] == 0:
            raise ValueError(
                f"Found {self.name} with 0 feature(s) (shape={shape}) while a minimum of 1 is "
                "required: images need a channel."
            )
        if expected is not None:
            check_channels(shape, self.axes, layout, expected, owner, self.name)

    def check_shape(self, options: Options, *, per_image: bool = False) -> None:
        """For a normaliser that has no number of channels to hold it to."""
        shape, layout, found = tuple(self.values.shape), options.layout, None
        if self.colour is None:
            found = mismatch.wrong_shape(shape, self.axes, layout, self.name, per_image=per_image)
        is_array = self.colour is None or self.name.endswith(".npy")
        if found is None and is_array and layout == "NCHW":
            found = mismatch.wrong_stack(shape, self.axes, self.name)
        report(options.on_mismatch, found, LayoutWarning)


class PixelCheck:
    """Judges a sample of the input of one type. On a device that means waiting, so only once."""

    def __init__(self, formula: Formula, source: str, limits: mismatch.Limits) -> None:
        self._formula, self._source, self._limits = formula, source, limits
        self._nodata, self._has_seen_device = formula.options.nodata_in(source), False

    def bind(self, pixels: Pixels) -> Callable[[Array], bool]:
        """A quick function that passes most values of this form, which then need no call."""
        if is_tensor(pixels.values) and not pixels.values.is_cpu:
            return lambda values: self._has_seen_device
        look = None
        if isinstance(pixels.values, np.ndarray) and pixels.missing is None:
            look = bind_look(pixels.values, self._nodata, self._limits)
        return look or (lambda values: False)

    def __call__(self, pixels: Pixels, affine: Affine, name: str) -> None:
        formula, source, shape = self._formula, self._source, pixels.values.shape
        on_device = is_tensor(pixels.values) and not pixels.values.is_cpu
        if 0 in shape or (on_device and (self._has_seen_device or is_capturing())):
            return
        index = _sparse_index(shape)
        sample = self._as_floats(pixels.select(index))
        is_valid = np.isfinite(sample)
        undone = sample if formula.per_image else _undone(sample, affine, index, shape[2:])
        found = mismatch.wrong_values(formula, source, sample[is_valid], undone[is_valid], name)
        is_dim = sample[is_valid].max(initial=0) <= mismatch.TWELVE_BITS
        if found is None and is_dim and mismatch.may_lack_bits(formula, source):
            parts = (self._as_floats(pixels.select(part)) for part in split(shape, 1 << 20))
            peak = max(np.fmax.reduce(part, None, initial=0) for part in parts)
            found = mismatch.too_few_bits(peak, name)
        report(formula.options.on_mismatch, found, RangeWarning)
        self._has_seen_device |= on_device

    def _as_floats(self, pixels: Pixels) -> np.ndarray:
        pixels = pixels.map(view_as_array) if is_tensor(pixels.values) else pixels
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return as_floats(pixels, self._nodata).astype(np.float64)


def _sparse_index(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Every channel of some pixels from all over. Short axes leave their share to the long."""
    index, budget = [slice(None)] * len(shape), float(_SAMPLE_SIZE)
    axes = sorted({*range(len(shape))} - {1}, key=shape.__getitem__)
    for number, axis in enumerate(axes):
        count = min(shape[axis], round(budget ** (1 / (len(axes) - number))))
        step, budget = shape[axis] // count, budget / count
        index[axis] = slice(step // 2, None, step)
    return tuple(index)


def _undone(
    sample: np.ndarray, affine: Affine, index: tuple[slice, ...], size: tuple[int, ...]
) -> np.ndarray:
    """The input that would give the sample as its result."""
    own = affine.select(index[0])
    terms = [to_numpy(term) for term in (own.centre, own.gain, own.bias)]
    centre, gain, bias = [term.reshape(*term.shape, *[1] * len(size)) for term in terms]
    if (image := affine.centre_image) is not None:
        window: Array = affine.cropped(image[None], size)
        centre = centre + to_numpy(window[(0, *index[1:])])
    with np.errstate(all="ignore"):
        return (sample - bias) / gain + centre


def index_of(region: dict[str, Any], axes: str) -> tuple[slice, ...]:
    return tuple([region.get(letter, slice(None)) for letter in axes])

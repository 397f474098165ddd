"""Running the rules of ``_core/mismatch.py`` on the batches that ``transform`` is given.

There are three steps, each slower and rarer than the last. A kernel clears most batches from a
few of their values. The rules then judge a sample. Last, whatever they find is confirmed on the
whole batch, since a sample may clear a batch but never condemns one.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache

import numpy as np

from imgnorm._backends.cpu.blocks import as_floats
from imgnorm._backends.cpu.screen import bind_screen
from imgnorm._backends.host import is_capturing, is_tracked, view_as_array
from imgnorm._core import mismatch
from imgnorm._core.affine import Affine
from imgnorm._core.arrays import Array, is_tensor, to_numpy
from imgnorm._core.chain import Chain
from imgnorm._core.formula import Formula
from imgnorm._core.messages import Message, RangeWarning, report
from imgnorm._core.mismatch import Case, Rule
from imgnorm._core.pixels import Pixels, split
from imgnorm._core.values import Part, Values

# Pixels in a sample, each with all its channels. That finds what one image in a hundred shows.
_SAMPLE_SIZE = 512
# Values that are converted to float64 at once, when a whole batch is read.
_PART_SIZE = 1 << 20
# Reading values on a device waits for it. A mistake shows within this many calls, warm-up included.
_MAX_CHECKS_ON_DEVICE = 16

Index = tuple[slice, ...]


class History:
    """What one normaliser or module has been given so far. It is never saved.

    It is kept for each type of input, because a new type means a new pipeline.
    """

    def __init__(self, *, trusts_everything: bool = False) -> None:
        self._trusts_everything = trusts_everything
        self._in_range: set[Hashable] = set()
        self._checks_left_on_device: dict[Hashable, int] = {}

    def has_been_in_range(self, key: Hashable) -> bool:
        return key in self._in_range or self._trusts_everything

    def record_in_range(self, key: Hashable) -> None:
        self._in_range.add(key)

    def checks_on_device(self, key: Hashable) -> bool:
        """Tell whether input on a device is still worth waiting for."""
        return self._checks_left_on_device.get(key) != 0

    def record_check_on_device(self, key: Hashable, is_in_range: bool) -> None:
        n_left = self._checks_left_on_device.get(key, _MAX_CHECKS_ON_DEVICE)
        self._checks_left_on_device[key] = 0 if is_in_range else max(n_left - 1, 0)


class ValueCheck:
    """The check of one formula's input of one type."""

    def __init__(
        self, formula: Formula, source: str, limits: mismatch.Limits, history: History
    ) -> None:
        self._formula = formula
        self._source = source
        self._limits = limits
        self._history = history
        self._nodata = formula.options.nodata_in(source)
        self._can_suspect = mismatch.can_suspect(formula, source)
        # A new fit may expect another range, about which earlier input says nothing.
        self._key = (source, formula.expected.full_scale)

    @property
    def heeds_suspicions(self) -> bool:
        return self._can_suspect and not self._history.has_been_in_range(self._key)

    def bind(self, pixels: Pixels) -> Callable[[Array], bool]:
        """Return a fast function that clears most values of this shape and type."""
        if is_on_device(pixels.values):
            return lambda values: not self._history.checks_on_device(self._key)
        screen = None
        if isinstance(pixels.values, np.ndarray) and pixels.missing is None:
            screen = bind_screen(pixels.values, self._nodata, self._limits)
        if screen is None:
            return lambda values: False
        if not self.heeds_suspicions:
            return screen
        # Calls take the long way until one of them has been recorded as plainly in range.
        return lambda values: not self.heeds_suspicions and screen(values)

    def shows_range(self, pixels: Pixels) -> bool:
        """Tell whether these pixels say what range their source is in, and record it if so."""
        if not self.can_read(pixels.values):
            return False
        if not self.heeds_suspicions:
            sample = self._sample(pixels)
            return sample.low < sample.peak
        is_in_range = self._is_in_range(self._sample(pixels))
        return is_in_range or self._is_in_range(self._whole(pixels))

    def __call__(self, pixels: Pixels, get_map: Callable[[], Affine | Chain], name: str) -> None:
        """Report the first rule that a sample of the pixels breaks, and that all of them do."""
        if not self.can_read(pixels.values):
            return
        shape = tuple(pixels.values.shape)
        sample = self._sample(pixels)
        whole = self._whole(pixels)
        undone_sample = self._undone(pixels, get_map, lambda: [_sparse_index(shape)])
        undone_whole = self._undone(pixels, get_map, lambda: split(shape, _PART_SIZE))
        on_sample = Case(self._formula, self._source, name, sample, undone_sample, whole)
        on_whole = on_sample._replace(values=whole, undone=undone_whole)

        finding = _first_finding(mismatch.PROOFS, on_sample, on_whole)
        is_in_range = finding is None and self._is_in_range(sample)
        if finding is None and self.heeds_suspicions:
            finding = _first_finding(mismatch.SUSPICIONS, on_sample, on_whole)
            # What shows the range, such as a lamp or a highlight, may be too small for a sample.
            is_in_range = finding is None and self._is_in_range(whole)
        report(self._formula.options.on_mismatch, finding, RangeWarning)
        if is_on_device(pixels.values):
            self._history.record_check_on_device(self._key, is_in_range)

    def can_read(self, values: Array) -> bool:
        """Tell whether there are values, and whether waiting for their device is still allowed."""
        if 0 in values.shape:
            return False
        if is_on_device(values):
            return self._history.checks_on_device(self._key) and not is_capturing()
        return True

    def _is_in_range(self, values: Values) -> bool:
        """Tell whether the values are plainly in range, and record it if they are."""
        is_in_range = mismatch.is_plainly_in_range(self._formula, self._source, values)
        if is_in_range:
            self._history.record_in_range(self._key)
        return is_in_range

    def _sample(self, pixels: Pixels) -> Values:
        """Return a sparse sample of the pixels, which is quick to judge."""
        index = _sparse_index(tuple(pixels.values.shape))
        parts = [(index[0], self._read(pixels, index))]
        return Values(lambda: parts, len(pixels.values))

    def _whole(self, pixels: Pixels) -> Values:
        """Return all the pixels, to be read a part at a time if a rule asks for them."""

        def read() -> Iterator[Part]:
            for index in split(pixels.values.shape, _PART_SIZE):
                yield index[0], self._read(pixels, index)

        return Values(read, len(pixels.values))

    def _undone(
        self,
        pixels: Pixels,
        get_map: Callable[[], Affine | Chain],
        get_indices: Callable[[], Iterable[Index]],
    ) -> Values:
        """Return the input that would give these parts of the pixels as its result."""
        size = tuple(pixels.values.shape[2:])
        get_map = cache(get_map)

        def read() -> Iterator[Part]:
            affine = get_map()
            assert isinstance(affine, Affine)  # no rule undoes a chain
            for index in get_indices():
                yield index[0], _undo(self._read(pixels, index), affine, index, size)

        return Values(read, len(pixels.values))

    def _read(self, pixels: Pixels, index: Index) -> np.ndarray:
        """Return a part of the pixels on the host, in float64, with NaN where they are missing."""
        part = pixels.select(index)
        if is_tensor(part.values):
            part = part.map(view_as_array)
        with np.errstate(invalid="ignore"):  # converting a signalling NaN would warn
            return as_floats(part, self._nodata).astype(np.float64)


def _first_finding(rules: Iterable[Rule], on_sample: Case, on_whole: Case) -> Message | None:
    """Return the first rule's message that the sample suggests and all the pixels confirm."""
    if on_sample.values.size == 0:
        return None
    for rule in rules:
        if rule(on_sample) is not None:
            finding = rule(on_whole)
            if finding is not None:
                return finding
    return None


def is_on_device(values: Array) -> bool:
    return is_tensor(values) and not values.is_cpu


def can_wait_for(values: Array) -> bool:
    """Tell whether a tensor has values to wait for. In a tracer or a CUDA graph it has none."""
    return not (is_tracked(values.detach()) or is_capturing())


def _sparse_index(shape: tuple[int, ...]) -> Index:
    """Return slices that pick every channel of about ``_SAMPLE_SIZE`` pixels from all over."""
    index = [slice(None)] * len(shape)
    # Short axes go first, so that they leave the rest of their share to the long ones.
    axes = sorted((axis for axis in range(len(shape)) if axis != 1), key=shape.__getitem__)
    n_wanted = float(_SAMPLE_SIZE)
    for n_done, axis in enumerate(axes):
        even_share = round(n_wanted ** (1 / (len(axes) - n_done)))
        count = min(shape[axis], even_share)
        step = shape[axis] // count
        index[axis] = slice(step // 2, None, step)
        n_wanted /= count
    return tuple(index)


def _undo(part: np.ndarray, affine: Affine, index: Index, size: tuple[int, ...]) -> np.ndarray:
    """Return the input that the affine maps to ``part``, the ``index`` of images of this size."""

    def broadcastable(term: Array) -> np.ndarray:
        return to_numpy(term).reshape(*term.shape, *[1] * len(size))

    for_images = affine.select(index[0])
    centre = broadcastable(for_images.centre)
    if affine.centre_image is not None:
        window: Array = affine.cropped(affine.centre_image[None], size)
        centre = centre + to_numpy(window[(0, *index[1:])])
    with np.errstate(all="ignore"):
        return (part - broadcastable(for_images.bias)) / broadcastable(for_images.gain) + centre

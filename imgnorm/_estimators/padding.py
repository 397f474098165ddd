"""Padding images of different sizes into one batch, and taking them out again.

Each image lies in the top left of its *slot*, which is its place along the batch's N axis.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from imgnorm._backends.cpu.blocks import thread_count
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._backends.host import is_tracked, on_host_as_array, view_as_tensor
from imgnorm._core import parameters
from imgnorm._core.arrays import Array, as_held_by, is_instance, is_tensor, to_numpy, type_name
from imgnorm._core.layout import check_layouts, unchanged
from imgnorm._core.padded import Padded, batch_axes, margins, slot, slots
from imgnorm._core.typing import Images
from imgnorm._engine import outputs
from imgnorm._engine.batch import Batch
from imgnorm._engine.transform import Plan
from imgnorm._estimators.base import Transformer, plan_of
from imgnorm._estimators.caches import lock_of
from imgnorm._estimators.step import Step
from imgnorm._sources import open_source
from imgnorm._sources.array import ArraySource
from imgnorm._sources.detect import is_array_like, is_column_of_files, is_numbers

if TYPE_CHECKING:
    from imgnorm._modules.normalize import Normalize


def pad_images(
    images: Images,
    pad_value: float = 0,
    snap_size_to: int | None = None,
    *,
    size: tuple[int, int] | None = None,
    layout: str = "NCHW",
    normalizer: "Transformer | Normalize | None" = None,
) -> Padded:
    """Put images of different sizes in one batch, each in the top left of its slot.

    Parameters
    ----------
    images : list of arrays or tensors
        With channels, or without, as label maps are. None gives a slot of padding alone.
    pad_value : float, default=0
        The value of the padding, which the batch's type must be able to hold.
    snap_size_to : int, default=None
        Round the height and width up to a multiple of this, unless ``size`` fixes them.
    size : (int, int), default=None
        The batch's height and width. By default, the images' largest.
    layout : str, default="NCHW"
        The batch's axes; the images have them without N. A normaliser brings its own.
    normalizer : normaliser or imgnorm.nn.Normalize, default=None
        Normalise each image straight into its slot. The padding stays ``pad_value``.

    Returns
    -------
    Padded
        The batch, in the images' type or the normaliser's, and each image's height and width.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import pad_images
    >>> batch, sizes = pad_images([np.ones((3, 2, 5)), None, np.ones((3, 4, 3))], snap_size_to=4)
    >>> batch.shape, sizes.tolist()
    ((3, 3, 4, 8), [[2, 5], [0, 0], [4, 3]])
    """
    if isinstance(images, Padded):
        raise TypeError(
            "Expected a list of images, but got a Padded. unpad_images gives its images as a list."
        )
    plan = None
    result_layout = layout
    if normalizer is not None:
        plan = _plan_of(normalizer, layout)
        layout = plan.source_layout
        result_layout = plan.target_layout

    entries = _read_entries(images, layout, plan, normalizer)
    common = _common_slot(entries, plan)
    if plan is not None:
        present = [entry for entry in entries if entry is not None]
        plan.check_same_scales(present)
        plan.preview(present)
    pad_value = check_pad_value(pad_value, common.dtype)
    sizes = _sizes_of(entries)
    height, width = batch_size(sizes, size, snap_size_to, entries)

    axes = batch_axes(common.axes, result_layout)
    lengths = dict(zip(common.axes, common.shape, strict=True))
    lengths |= {"N": len(entries), "H": height, "W": width}
    shape = tuple(lengths[letter] for letter in axes)
    batch = outputs.allocate(on_host_as_array(common.example), common.dtype, shape)

    tensors = [entry.values for entry in entries if entry and is_tensor(entry.values)]
    if plan is not None and _runs_on_kernels(plan, batch, tensors):
        _fill_on_threads(batch, axes, entries, plan, pad_value)
    else:
        if tensors and not is_tensor(batch):
            batch = view_as_tensor(batch)  # so that gradients can flow into it
        for position, entry in enumerate(entries):
            _fill_slot(batch, axes, position, entry, plan, pad_value)

    if not tensors:
        return Padded(batch, sizes)
    if not is_tensor(batch):
        batch = view_as_tensor(batch)
    return Padded(batch, view_as_tensor(sizes))


def _fill_slot(
    batch: Array, axes: str, position: int, entry: Batch | None, plan: Plan | None, pad_value: float
) -> None:
    """Write one image into its slot, normalised by any plan, and pad the rest of the slot."""
    height, width = _size_of(entry)
    if entry is not None:
        index = slot(axes, position, height, width)
        if plan is None:
            batch[index] = entry.values
        else:
            plan.write_into(entry, batch, index)
    for margin in margins(axes, position, height, width):
        batch[margin] = pad_value


def _fill_on_threads(
    batch: np.ndarray, axes: str, entries: list[Batch | None], plan: Plan, pad_value: float
) -> None:
    """Fill all the slots, giving each thread whole images where there are enough.

    Threads that shared an image would wait on the same page faults.
    """
    n_threads = thread_count(plan.backend.n_threads, batch.size)
    threads_per_image = max(n_threads // len(entries), 1)
    if n_threads > 1:
        plan = replace(plan, backend=plan.backend._replace(n_threads=threads_per_image))

    def fill(position: int) -> None:
        entry = entries[position]
        if entry is not None:
            entry = entry._replace(values=on_host_as_array(entry.values))
        _fill_slot(batch, axes, position, entry, plan, pad_value)

    run_tasks(fill, range(len(entries)), n_threads // threads_per_image)


def _runs_on_kernels(plan: Plan, batch: Array, tensors: list[Array]) -> bool:
    """Tell whether the CPU kernels will write the batch, and torch need not follow it."""
    is_on_host = isinstance(batch, np.ndarray) and type_name(batch) != "bfloat16"
    return is_on_host and plan.backend.name != "torch" and not any(map(is_tracked, tensors))


def _plan_of(normalizer: Any, layout: str) -> Plan:
    """Return the plan of an estimator or a module, whose layout must agree with any given."""
    if is_instance(normalizer, "imgnorm._modules.normalize", "Normalize"):
        from imgnorm._modules.normalize import plan_of_module

        plan = plan_of_module(normalizer)
    else:
        plan = plan_of(normalizer)
    if layout not in ("NCHW", plan.source_layout):
        raise ValueError(
            f"layout={layout!r}, but the normaliser has layout={plan.source_layout!r}. "
            "Set the layout on the normaliser."
        )
    return plan


def unpad_images(images: Array, sizes: ArrayLike, *, layout: str = "NCHW") -> list[Array | None]:
    """Take the images out of a padded batch again, as views.

    Parameters
    ----------
    images : array or tensor
        The batch, with channels or without.
    sizes : array-like of shape (n_images, 2)
        Each image's height and width.
    layout : str, default="NCHW"
        The batch's axes.

    Returns
    -------
    list
        With None for each size of ``(0, 0)``.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import pad_images, unpad_images
    >>> unpad_images(*pad_images([np.array([[1, 2]]), None, np.array([[3]])]))
    [array([[1, 2]]), None, array([[3]])]
    """
    check_layouts(layout)
    _, indices = slots(Padded(images, sizes), layout)
    return [None if index is None else images[index] for index in indices]


def valid_mask(sizes: Any, shape: tuple[int, int]) -> Array:
    """Mark the real pixels of a padded batch, as Hugging Face's ``pixel_mask`` does.

    Parameters
    ----------
    sizes : array-like or tensor of shape (n_images, 2)
        Each image's height and width.
    shape : (int, int)
        The batch's height and width.

    Returns
    -------
    bool array of shape (n_images, height, width)
        True on real pixels. A tensor on the same device, if ``sizes`` is one.

    Examples
    --------
    >>> from imgnorm import valid_mask
    >>> valid_mask([(1, 2)], (2, 3))
    array([[[ True,  True, False],
            [False, False, False]]])
    """
    mask = np.zeros((len(sizes), *_check_size("shape", shape)), bool)
    _, indices = slots(Padded(mask, sizes), "NHW")
    for index in indices:
        if index is not None:
            mask[index] = True
    if is_tensor(sizes):
        return view_as_tensor(mask).to(sizes.device)
    return mask


@dataclass(eq=False, repr=False)
class ImagePadder(Step):
    """A Pipeline step that pads images to one size, so that they can be flattened.

    Parameters
    ----------
    pad_value : float, default=0
        The value of the padding.
    snap_size_to : int, default=None
        Round the height and width up to a multiple of this, unless ``size`` fixes them.
    size : (int, int), default=None
        The height and width. By default, the largest that ``fit`` saw.
    layout : str, default="NCHW"
        The batch's axes.

    Attributes
    ----------
    size_ : (int, int)
        The height and width of every result.

    Examples
    --------
    >>> import numpy as np
    >>> from imgnorm import ImagePadder
    >>> ImagePadder().fit_transform([np.ones((3, 2, 5)), np.ones((3, 4, 3))]).shape
    (2, 3, 4, 5)
    """

    pad_value: float = 0
    snap_size_to: int | None = None
    _: KW_ONLY
    size: tuple[int, int] | None = None
    layout: str = "NCHW"

    if TYPE_CHECKING:
        size_: tuple[int, int] = field(init=False)

    def fit(self, X: Images, y: object = None) -> "ImagePadder":
        """Find the size to pad to. X is anything that ``pad_images`` takes, or a ``Padded``."""
        return self._replace_fitted({"size_": self._size_for(X, (0, 0))})

    def partial_fit(self, X: Images, y: object = None) -> "ImagePadder":
        """Do as ``fit`` does, but never let the size shrink."""
        with lock_of(self):
            size = self._size_for(X, getattr(self, "size_", (0, 0)))
            return self._replace_fitted({"size_": size})

    def transform(self, X: Images) -> Array:
        """Pad the images into one array or tensor. One that is too large is an error."""
        size = self.size
        if size is None:
            if not hasattr(self, "size_"):
                raise NotFittedError("This ImagePadder has no size yet. Call fit, or pass size.")
            size = self.size_
        if isinstance(X, Padded):
            X = unpad_images(X.images, X.sizes, layout=self.layout)
        return pad_images(
            X, self.pad_value, self.snap_size_to, size=size, layout=self.layout
        ).images

    def _size_for(self, X: Images, least: tuple[int, int]) -> tuple[int, int]:
        """Return the size that holds X's images, and is no smaller than ``least`` unless fixed."""
        entries = _read_entries(X, self.layout, None)
        check_pad_value(self.pad_value, _common_slot(entries, None).dtype)
        height, width = batch_size(_sizes_of(entries), self.size, self.snap_size_to, entries)
        if self.size is not None:
            return height, width
        return max(height, least[0]), max(width, least[1])

    def _onnx_conversion(self) -> NoReturn:
        """Refuse skl2onnx, and say what to do instead."""
        raise ValueError(
            "skl2onnx cannot convert an ImagePadder, because a graph takes images of one size, as "
            "an exported to_torch() module does. Pad them first, and convert the later steps."
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self.size is None
        tags.input_tags.two_d_array = False
        return tags


def _read_entries(
    images: Any, layout: str, plan: Plan | None, normalizer: object = None
) -> list[Batch | None]:
    """Read the images, each as a ``Batch`` without N, and with None for an absent one."""
    check_layouts(layout)
    if "H" not in layout or "W" not in layout:
        raise ValueError(f"Padding needs a layout with H and W; got {layout!r}.")

    align: Callable[[Any], Any] = unchanged
    if plan is not None and isinstance(normalizer, Transformer):
        align = normalizer._aligner(plan)
    images = align(images)
    is_array = is_array_like(images) and not is_column_of_files(images)
    if is_array or is_numbers(images):
        # A batch is taken apart along its first axis, which must therefore be N.
        if "N" in layout[1:] and not isinstance(images, list | tuple):
            raise ValueError(f"Pass a list of images: a batch in layout={layout!r} is not one.")
        images = iter(images)

    key = None if plan is None else plan.key
    source = open_source(images, layout, "images", key=key, align=align)
    entries: list[Batch | None] = []
    for image in source.images(plan):
        if image is None:
            entries.append(None)
        else:
            entries.append(_as_one_image(image, layout, may_lack_channels=plan is None))
    present = [entry for entry in entries if entry is not None]
    if not present:
        raise ValueError("There is no image to take the type and channels from: pass at least one.")

    # Grey pictures become RGB beside colour ones, and for a normaliser of three channels.
    has_colour = any(entry.length("C") == 3 for entry in present)
    if has_colour or (plan is not None and plan.formula.n_channels == 3):
        return [None if entry is None else entry.in_colour() for entry in entries]
    return entries


def _as_one_image(image: ArraySource, layout: str, may_lack_channels: bool) -> Batch:
    """Read one image. An array that is one axis short may be a label map, which has no C."""
    image.layout = layout.replace("N", "")
    is_plain = may_lack_channels and type(image) is ArraySource
    if is_plain and np.ndim(image.X) == len(image.layout) - 1:
        image.layout = image.layout.replace("C", "")
    return image.batch()


class _Slot(NamedTuple):
    """What an image is like in the batch, after any normalising and before padding."""

    axes: str
    shape: tuple[int, ...]
    dtype: str
    example: Array  # the image as it was given, for its kind and its device


def _common_slot(entries: list[Batch | None], plan: Plan | None) -> _Slot:
    """Describe the first image's slot, after checking that the others differ only in size."""
    first, *others = [entry for entry in entries if entry is not None]
    common = _slot_of(first, plan)
    expected = _traits_of(first, common)
    for entry in others:
        for trait, value in _traits_of(entry, _slot_of(entry, plan)).items():
            if value != expected[trait]:
                raise ValueError(
                    f"The {trait} of {entry.name} is {value}, but that of {first.name} is "
                    f"{expected[trait]}. All the images in a batch need the same."
                )
    return common


def _slot_of(entry: Batch, plan: Plan | None) -> _Slot:
    """Describe an image as it will be written: as it is, or as the plan's result."""
    x = entry.values
    if plan is not None:
        result = plan.describe(entry)
        return _Slot(result.axes, result.shape, result.dtype, x)
    if entry.missing is not None:
        raise ValueError(
            f"{entry.name} is masked, and a batch is not. Fill its masked pixels, "
            "or pass a normalizer, which does that."
        )
    return _Slot(entry.axes, tuple(x.shape), type_name(x), x)


def _traits_of(entry: Batch, described: _Slot) -> dict[str, object]:
    """Return what must be the same in all images, under the names that an error uses."""
    x = entry.values
    lengths = zip(described.axes, described.shape, strict=True)
    return {
        "rank": len(described.axes),
        "channel count": entry.length("C"),
        "size beside H and W": [length for axis, length in lengths if axis not in "HW"],
        "type": described.dtype,
        "device": str(x.device) if is_tensor(x) else "none, as a NumPy array",
    }


def check_pad_value(pad_value: object, dtype: str = "float64", name: str = "pad_value") -> float:
    """Return the value as a batch of type ``dtype`` holds it, or refuse one that it cannot."""
    # True and False count as numbers here, since masks are padded too.
    number = int(pad_value) if isinstance(pad_value, bool | np.bool_) else pad_value
    held = as_held_by(dtype, parameters.check_number(name, number))
    if held is None:
        raise ValueError(
            f"The batch is {dtype}, which cannot hold {name}={pad_value}. "
            f"Choose another {name}, or convert the images."
        )
    return held


def _size_of(entry: Batch | None) -> tuple[int, int]:
    """Return an image's height and width, which are 0 for an absent one."""
    if entry is None:
        return 0, 0
    return entry.length("H"), entry.length("W")


def _sizes_of(entries: list[Batch | None]) -> np.ndarray:
    """Return the images' heights and widths, as ``(N, 2)``."""
    return np.array([_size_of(entry) for entry in entries], dtype=np.int64)


def batch_size(
    sizes: np.ndarray, size: object, snap_size_to: object, entries: list[Batch | None]
) -> tuple[int, int]:
    """Return the batch's height and width: ``size`` if all images fit in it, or their largest."""
    step = 1
    if snap_size_to is not None:
        step = parameters.check_count("snap_size_to", snap_size_to)
    if size is None:
        height, width = sizes.max(axis=0).tolist()
        return math.ceil(height / step) * step, math.ceil(width / step) * step

    height, width = _check_size("size", size)
    for entry, (image_height, image_width) in zip(entries, sizes.tolist(), strict=True):
        if entry is not None and (image_height > height or image_width > width):
            raise ValueError(
                f"{entry.name} is {(image_height, image_width)}, which does not fit in "
                f"size={(height, width)}. Pass a larger size, or crop the image."
            )
    return height, width


def _check_size(name: str, size: Any) -> tuple[int, int]:
    """Check that a parameter is a height and a width, and return them as integers."""
    if np.shape(size) != (2,):
        raise ValueError(f"{name} must be (height, width); got {size!r}.")
    height, width = (parameters.check_count(name, n) for n in to_numpy(size).tolist())
    return height, width

"""Images of different sizes in one batch."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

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
    plan = None if normalizer is None else _plan_of(normalizer, layout)
    layout = layout if plan is None else plan.source_layout
    entries = _read_entries(images, layout, plan, normalizer)
    axes, shape, dtype, like = _common_slot(entries, plan)
    pad_value = check_pad_value(pad_value, dtype)
    sizes = _sizes_of(entries)
    height, width = batch_size(sizes, size, snap_size_to, entries)

    target = layout if plan is None else plan.target_layout
    letters = batch_axes(axes, target)
    lengths = dict(zip(axes, shape, strict=True)) | {"N": len(entries), "H": height, "W": width}
    batch = outputs.allocate(on_host_as_array(like), dtype, tuple(lengths[a] for a in letters))

    def fill(n: int, batch: Array, plan: Plan | None) -> None:
        entry, (h, w) = entries[n], sizes[n].tolist()
        if entry is not None and plan is not None:
            plan.write_into(entry, batch, slot(letters, n, h, w))
        elif entry is not None:
            batch[slot(letters, n, h, w)] = entry.values
        for margin in margins(letters, n, h, w):
            batch[margin] = pad_value

    tensors = [entry.values for entry in entries if entry and is_tensor(entry.values)]
    if plan is not None and _runs_on_kernels(plan, batch, tensors):
        # A thread for each image: threads that shared one would wait on the same page faults.
        entries = [e and e._replace(values=on_host_as_array(e.values)) for e in entries]
        n_threads = thread_count(plan.backend.n_threads, batch.size)
        share = max(n_threads // len(entries), 1)
        backend = plan.backend._replace(n_threads=share)
        each = plan if n_threads == 1 else replace(plan, backend=backend)
        run_tasks(lambda n: fill(n, batch, each), range(len(entries)), n_threads // share)
        batch = view_as_tensor(batch) if tensors else batch
    else:
        batch = view_as_tensor(batch) if tensors and not is_tensor(batch) else batch
        for n in range(len(entries)):
            fill(n, batch, plan)
    return Padded(batch, view_as_tensor(sizes) if is_tensor(batch) else sizes)


def _runs_on_kernels(plan: Plan, batch: Array, tensors: list[Array]) -> bool:
    on_host = isinstance(batch, np.ndarray) and type_name(batch) != "bfloat16"
    return on_host and plan.backend.name != "torch" and not any(map(is_tracked, tensors))


def _plan_of(normalizer: Any, layout: str) -> Plan:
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
    for index in filter(None, slots(Padded(mask, sizes), "NHW")[1]):
        mask[index] = True
    return view_as_tensor(mask).to(sizes.device) if is_tensor(sizes) else mask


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

    def fit(self, X: Images, y: object = None) -> "ImagePadder":
        """Find the size to pad to. X is anything that ``pad_images`` takes, or a ``Padded``."""
        return self._replace_fitted({"size_": self._size_for(X, (0, 0))})

    def partial_fit(self, X: Images, y: object = None) -> "ImagePadder":
        """As ``fit``, but the size never shrinks."""
        with lock_of(self):
            size = self._size_for(X, getattr(self, "size_", (0, 0)))
            return self._replace_fitted({"size_": size})

    def transform(self, X: Images) -> Array:
        """Pad the images into one array or tensor. One that is too large is an error."""
        size = getattr(self, "size_", None) if self.size is None else self.size
        if size is None:
            raise NotFittedError("This ImagePadder has no size yet. Call fit, or pass size.")
        images = unpad_images(X.images, X.sizes, layout=self.layout) if isinstance(X, Padded) else X
        batch = pad_images(images, self.pad_value, self.snap_size_to, size=size, layout=self.layout)
        return batch.images

    def _size_for(self, X: Images, least: tuple[int, int]) -> tuple[int, int]:
        entries = _read_entries(X, self.layout, None)
        _, _, dtype, _ = _common_slot(entries, None)
        check_pad_value(self.pad_value, dtype)
        height, width = batch_size(_sizes_of(entries), self.size, self.snap_size_to, entries)
        if self.size is not None:
            return height, width
        return max(height, least[0]), max(width, least[1])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = self.size is None
        tags.input_tags.two_d_array = False
        return tags


def _read_entries(
    images: Any, layout: str, plan: Plan | None, normalizer: object = None
) -> list[Batch | None]:
    check_layouts(layout)
    if "H" not in layout or "W" not in layout:
        raise ValueError(f"Padding needs a layout with H and W; got {layout!r}.")
    align = normalizer._aligner(plan) if plan and isinstance(normalizer, Transformer) else unchanged
    images = align(images)
    is_array = is_array_like(images) and not is_column_of_files(images)
    if is_array or is_numbers(images):
        if "N" in layout[1:] and not isinstance(images, list | tuple):
            raise ValueError(f"Pass a list of images: a batch in layout={layout!r} is not one.")
        images = iter(images)
    key = None if plan is None else plan.key
    found = open_source(images, layout, "images", key=key, align=align).images(plan)
    entries = [
        None if each is None else _as_one_image(each, layout, plan is None) for each in found
    ]
    present = [entry for entry in entries if entry is not None]
    if not present:
        raise ValueError("There is no image to take the type and channels from: pass at least one.")
    colour = any(entry.length("C") == 3 for entry in present)
    if colour or (plan is not None and plan.formula.n_channels == 3):
        return [None if entry is None else entry.in_colour() for entry in entries]
    return entries


def _as_one_image(image: ArraySource, layout: str, may_lack_channels: bool) -> Batch:
    """Label maps are padded too."""
    image.layout = layout.replace("N", "")
    is_plain = may_lack_channels and type(image) is ArraySource
    if is_plain and np.ndim(image.X) == len(image.layout) - 1:
        image.layout = image.layout.replace("C", "")
    return image.batch()


def _common_slot(
    entries: list[Batch | None], plan: Plan | None
) -> tuple[str, tuple[int, ...], str, Array]:
    """The axes, shape and type that every entry has in its slot, and one of their arrays."""
    first = None
    for entry in filter(None, entries):
        x = entry.values
        if plan is None and entry.missing is not None:
            raise ValueError(
                f"{entry.name} is masked, and a batch is not. Fill it, or normalise it."
            )
        axes, shape, dtype = plan.describe(entry) if plan else (entry.axes, x.shape, type_name(x))
        traits = {
            "rank": len(axes),
            "channel count": entry.length("C"),
            "size beside H and W": [n for a, n in zip(axes, shape, strict=True) if a not in "HW"],
            "type": dtype,
            "device": f"{x.device}" if is_tensor(x) else "none, as a NumPy array",
        }
        first = first or (entry, traits, (axes, tuple(shape), dtype, x))
        for trait, value in traits.items():
            if value != first[1][trait]:
                raise ValueError(
                    f"The {trait} of {entry.name} is {value}, but that of {first[0].name} is "
                    f"{first[1][trait]}. All the images in a batch need the same."
                )
    assert first is not None
    return first[2]


def check_pad_value(pad_value: object, dtype: str = "float64", name: str = "pad_value") -> float:
    """The value as the batch holds it. True and False count, since masks are padded too."""
    number = int(pad_value) if isinstance(pad_value, bool | np.bool_) else pad_value
    held = as_held_by(dtype, parameters.check_number(name, number))
    if held is None:
        raise ValueError(
            f"The batch is {dtype}, which cannot hold {name}={pad_value}. "
            f"Choose another {name}, or convert the images."
        )
    return held


def _sizes_of(entries: list[Batch | None]) -> np.ndarray:
    pairs = [(0, 0) if e is None else (e.length("H"), e.length("W")) for e in entries]
    return np.array(pairs, dtype=np.int64)


def batch_size(
    sizes: np.ndarray, size: object, snap_size_to: object, entries: list[Batch | None]
) -> tuple[int, int]:
    step = 1 if snap_size_to is None else parameters.check_count("snap_size_to", snap_size_to)
    snapped = -(-sizes.max(0) // step) * step
    height, width = snapped.tolist() if size is None else _check_size("size", size)
    for entry, (h, w) in zip(entries, sizes.tolist(), strict=True):
        if entry is not None and (h > height or w > width):
            raise ValueError(
                f"{entry.name} is {(h, w)}, which does not fit in size={(height, width)}. "
                "Pass a larger size, or crop the image."
            )
    return height, width


def _check_size(name: str, size: Any) -> tuple[int, int]:
    if np.shape(size) != (2,):
        raise ValueError(f"{name} must be (height, width); got {size!r}.")
    height, width = (parameters.check_count(name, n) for n in to_numpy(size).tolist())
    return height, width

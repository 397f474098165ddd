"""Padding, and undoing it."""

from dataclasses import replace
from typing import Any

import numpy as np

from imgnorm._backends.cpu.blocks import thread_count
from imgnorm._backends.cpu.threads import run_tasks
from imgnorm._backends.host import is_tracked, on_host_as_array, view_as_tensor
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.dtypes import type_name
from imgnorm._core.layout import check_layouts
from imgnorm._core.padded import Padded, batch_axes, margins, slot, slots
from imgnorm._engine import outputs
from imgnorm._engine.plan import Plan
from imgnorm._padding.entries import (
    batch_size,
    check_pad_value,
    check_size,
    common_slot,
    read_entries,
    sizes_of,
)


def pad_images(
    images: Any,
    pad_value: float = 0,
    snap_size_to: int | None = None,
    *,
    size: tuple[int, int] | None = None,
    layout: str = "NCHW",
    normalizer: Any = None,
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
    entries = read_entries(images, layout, plan)
    axes, shape, dtype, like = common_slot(entries, plan)
    pad_value = check_pad_value(pad_value, dtype)
    sizes = sizes_of(entries)
    height, width = batch_size(sizes, size, snap_size_to, entries)

    target = layout if plan is None else plan.target_layout
    letters = batch_axes(axes, target)
    lengths = dict(zip(axes, shape, strict=True)) | {"N": len(entries), "H": height, "W": width}
    batch = outputs.allocate(on_host_as_array(like), dtype, tuple(lengths[a] for a in letters))

    def fill(n: int, batch: Array, plan: Plan | None) -> None:
        entry, (h, w) = entries[n], sizes[n].tolist()
        if entry is not None and plan is None:
            batch[slot(letters, n, h, w)] = entry.values
        elif entry is not None and plan is not None:
            plan.write_into(entry, batch, slot(letters, n, h, w))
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
    if not hasattr(normalizer, "_plan"):
        raise TypeError(f"normalizer must be one of imgnorm's normalisers; got {normalizer!r:.80}.")
    plan: Plan = normalizer._plan()
    if layout not in ("NCHW", plan.source_layout):
        raise ValueError(
            f"layout={layout!r}, but the normaliser has layout={plan.source_layout!r}. "
            "Set the layout on the normaliser."
        )
    return plan


def unpad_images(images: Array, sizes: Any, *, layout: str = "NCHW") -> list[Array | None]:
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
    mask = np.zeros((len(sizes), *check_size("shape", shape)), bool)
    for index in filter(None, slots(Padded(mask, sizes), "NHW")[1]):
        mask[index] = True
    return view_as_tensor(mask).to(sizes.device) if is_tensor(sizes) else mask

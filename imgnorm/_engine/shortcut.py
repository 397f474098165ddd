"""Contiguous host arrays, transformed by the decisions that were made for the last of their form.

For one image, checking and deciding take twice as long as the kernel does, and for 32 a fifth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from imgnorm._backends.host import is_tracked, view_as_tensor
from imgnorm._core.arrays import Array, is_tensor
from imgnorm._core.dtypes import numpy_type, type_name
from imgnorm._core.layout import canonical_axes, rearrange
from imgnorm._core.pixels import Pixels
from imgnorm._engine.plan import Plan, keep
from imgnorm._inputs.images import as_images
from imgnorm._inputs.ranges import levels_to_check
from imgnorm._inputs.stores import is_sliced


class _Shortcut(NamedTuple):
    run: Callable[[np.ndarray, np.ndarray], None]
    shape: tuple[int, ...]
    dtype: np.dtype
    checks_range: bool


def take_shortcut(plan: Plan, X: Any) -> Array | None:
    """The result, or None where X has to go the usual way."""
    x = X if type(X) is np.ndarray else _as_array(X)
    if x is None or not (x.size and x.flags.c_contiguous and x.flags.aligned) or is_sliced(x):
        return None
    key = (x.shape, x.dtype, x is X)
    try:
        shortcut = plan.shortcuts[key]
    except KeyError:
        shortcut = keep(plan.shortcuts, key, _find(plan, X, x))
    if shortcut is None:
        return None
    if shortcut.checks_range:
        plan.check_range(Pixels(x))
    result = np.empty(shortcut.shape, shortcut.dtype)
    shortcut.run(x, result)
    return result if x is X else view_as_tensor(result)


def _as_array(X: Any) -> np.ndarray | None:
    if not is_tensor(X) or not X.is_cpu or is_tracked(X):
        return None
    try:
        return X.numpy()
    except (RuntimeError, TypeError):  # sparse, bfloat16 and the like
        return None


def _find(plan: Plan, X: Array, x: np.ndarray) -> _Shortcut | None:
    """Bad input raises here just as it would on the usual way."""
    layout = plan.source_layout
    images = as_images(X, layout, table=True)
    if not plan.copy or plan.formula.own_statistics is not None or images.axes == "NC":
        return None
    axes, shape, target = plan.describe(images)
    pixels, out = images._replace(values=x).pixels(layout), np.empty(shape, numpy_type(target))
    affine = plan.affine(pixels, target, False, None)
    run = plan.backend.bind(pixels, affine, rearrange(out, axes, canonical_axes(layout)))
    units, brightest = plan.formula.units, plan.brightest
    checks_range = brightest is not None and bool(levels_to_check(type_name(x), units, brightest))
    return None if run is None else _Shortcut(run, shape, out.dtype, checks_range)

"""Giving a result the labels of the ``DataArray`` that it came from."""

from typing import Any

import numpy as np

from imgnorm._core.arrays import Array
from imgnorm._core.formula import Draws
from imgnorm._engine.plan import Plan
from imgnorm._inputs.images import Images

_NEW_DIMENSION = "channel"


def labelled_like(X: Any, result: Array, plan: Plan, images: Images, draws: Draws | None) -> Any:
    """Coordinates follow their pixels. Attributes such as units no longer hold, so they go."""
    axes = plan.describe(images)[0]
    names = dict(zip(images.axes, X.dims, strict=True))
    labels = X.coords.to_dataset()

    moved: dict[Any, Any] = {}
    order = plan.formula.units.channel_order(images.length("C"))
    if order is not None:
        moved[names["C"]] = np.argsort(order) if plan.inverse else list(order)
    if "C" in names and "C" not in axes:
        moved[names["C"]] = 0
    if "W" in names and plan.formula.mirror:
        moved[names["W"]] = slice(None, None, -1)
    elif "W" in names and draws is not None and draws.mirror is not None:
        # Only some images are mirrored, so no coordinate along W is true of them all.
        labels = labels.drop_dims(names["W"], errors="ignore")
    labels = labels.isel(moved, missing_dims="ignore")

    if "C" in axes and "C" not in names and _NEW_DIMENSION in labels.coords:
        labels = labels.expand_dims(_NEW_DIMENSION)  # as left by X.sel(channel=...)
    dims = [names.get(letter, _NEW_DIMENSION) for letter in axes]
    return type(X)(result, coords=labels.coords, dims=dims, name=X.name)

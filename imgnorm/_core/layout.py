"""Layouts: strings with one letter an axis, and views from one to another.

Everything below the sources sees images in the *canonical* order: N, C, the other axes, H, W.
torch.compile traces this file, so it builds lists where generators would do.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from imgnorm._core.arrays import Array, permute
from imgnorm._core.messages import ForPython, Message


def check_layouts(layout: object, output_layout: object = None) -> None:
    """Check the parameters of these names."""
    if not _is_layout(layout):
        raise ValueError(
            "layout must name each axis with a different capital letter, "
            f"such as 'NCHW', 'NHWC' or 'HW'; got {layout!r}."
        )
    if output_layout is None:
        return
    letters = set(str(layout))
    allowed = (letters, letters | {"C"})
    if not _is_layout(output_layout) or set(str(output_layout)) not in allowed:
        raise ValueError(
            f"output_layout must have the letters of layout={layout!r} in any order, "
            f"and may add C; got {output_layout!r}."
        )


def _is_layout(layout: object) -> bool:
    """Tell whether a value is a string of different capital letters."""
    if not isinstance(layout, str):
        return False
    is_capitals = layout.isascii() and layout.isalpha() and layout.isupper()
    return is_capitals and len(set(layout)) == len(layout)


def canonical_axes(layout: str) -> str:
    """Return the layout's letters in canonical order. N and C are there even if it lacks them."""
    others = [letter for letter in layout if letter not in "NCHW"]
    plane = [letter for letter in "HW" if letter in layout]
    return "NC" + "".join(others + plane)


def axes_of(shape: tuple[int, ...], layout: str, table: bool, single: bool, name: str = "X") -> str:
    """Return the letters of the axes of an array of this shape.

    Beside the layout itself, ``table`` accepts ``(N, C)``, and ``single`` an image without N.
    """
    rank = len(shape)
    if rank == len(layout):
        return layout
    if table and rank == 2 and "N" in layout and "C" in layout:
        return "NC"
    if single and rank == len(layout) - 1 and "N" in layout and rank > 0:
        return layout.replace("N", "")
    message = (
        f"Expected {len(layout)} axes for layout={layout!r}, but got {rank}, in shape "
        f"{tuple(shape)}. {_cure_for_rank(rank, layout)}"
    )
    if name != "X":
        message = f"{name}: {message}"
    raise ValueError(message)


def _cure_for_rank(rank: int, layout: str) -> str:
    """Suggest layouts for an array whose number of axes is not the layout's."""
    lacks_one_axis = rank == len(layout) - 1
    if not (lacks_one_axis and rank > 1 and "N" in layout):
        return "Reshape your data, or pass a layout with one letter for each axis."
    one_image = f"layout={layout.replace('N', '')!r} for one image"
    if "C" not in layout:
        return f"Pass {one_image}."
    return f"Pass layout={layout.replace('C', '')!r} for grey images, or {one_image}."


def matching_axes(axes: str, layout: str, other_layout: str) -> str:
    """Return ``other_layout`` without the letters of ``layout`` that ``axes`` lacks."""
    return "".join([letter for letter in other_layout if letter in axes or letter not in layout])


def rearrange(array: Array, source: str, target: str) -> Array:
    """Return a view with the axes ``target``, adding or dropping axes of length one as needed."""
    if source == target:
        return array
    return _view_function(source, target)(array)


@lru_cache(maxsize=256)
def to_canonical(axes: str, layout: str) -> Callable[[Array], Array]:
    """Return a function that views arrays with these axes in the layout's canonical order."""
    canonical = canonical_axes(layout)
    if axes == canonical:
        return unchanged
    return _view_function(axes, canonical)


def unchanged(array: Array) -> Array:
    return array


def _view_function(source: str, target: str) -> Callable[[Array], Array]:
    """Return a function that drops, permutes and adds axes, to turn one order into the other."""
    shared = [letter for letter in source if letter in target]
    drop_index = tuple([slice(None) if letter in shared else 0 for letter in source])
    order = [shared.index(letter) for letter in target if letter in shared]
    add_index = tuple([slice(None) if letter in shared else None for letter in target])
    drops = len(shared) < len(source)
    permutes = order != sorted(order)
    adds = len(shared) < len(target)

    if adds and not (drops or permutes):  # as for one image, where a call in Python would show
        return itemgetter(add_index)

    def view(array: Array) -> Array:
        if drops:
            array = array[drop_index]
        if permutes:
            array = permute(array, order)
        if adds:
            array = array[add_index]
        return array

    return view


def rearranged_shape(shape: tuple[int, ...], source: str, target: str) -> tuple[int, ...]:
    """Return the shape that ``rearrange`` would give."""
    return tuple([shape[source.index(letter)] if letter in source else 1 for letter in target])


def check_channels(
    shape: tuple[int, ...], axes: str, layout: str, expected: int, owner: str, name: str = "X"
) -> None:
    """Check that an array has the number of channels that the normaliser ``owner`` expects."""
    found = shape[axes.index("C")] if "C" in axes else 1
    if found == expected:
        return
    if axes == "NC":  # in scikit-learn's words, which its checks look for
        raise ValueError(
            f"X has {found} features, but {owner} is expecting {expected} features as input, "
            "one for each channel."
        )
    cure = ""
    other_layout = _layout_with_channels(shape, axes, layout, expected)
    if other_layout is not None:
        cure = f" That shape would fit layout={other_layout!r}."
    elif expected == 3 and found in (1, 4):  # grey or RGBA, where RGB is expected
        cure = " If it was read from a file, pass mode='RGB' to read_image or ImageFiles."
    raise ValueError(
        Message(
            f"{name} has {found} channel(s), but {owner} expects {expected}: "
            f"its shape is {tuple(shape)}",
            ForPython(f" and layout={layout!r}"),
            ".",
            ForPython(cure),
        )
    )


def _layout_with_channels(
    shape: tuple[int, ...], axes: str, layout: str, n_channels: int
) -> str | None:
    """Return the layout with C last or first, if the array would then have ``n_channels``."""
    channels_first, channels_last = with_channels_moved(layout)
    for other_layout in (channels_last, channels_first):
        other_axes = matching_axes(axes, layout, other_layout)
        if len(other_axes) == len(shape) and shape[other_axes.index("C")] == n_channels:
            return other_layout
    return None


def with_channels_moved(layout: str) -> tuple[str, str]:
    """Return the channels-first and the channels-last form of a layout."""
    rest = layout.replace("C", "")
    if rest.startswith("N"):
        return "NC" + rest[1:], rest + "C"
    return "C" + rest, rest + "C"


class Names(NamedTuple):
    """What a ``DataArray`` calls its axes, by their letters, and its channels."""

    dimensions: Mapping[str, str] = {}
    labels: Sequence[str] = ()

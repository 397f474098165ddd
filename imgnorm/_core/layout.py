"""Layouts: strings with one letter an axis, and views from one to another.

Everything below the sources sees images in the *canonical* order: N, C, the other axes, H, W.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from imgnorm._core.arrays import Array, permute
from imgnorm._core.messages import ForPython, Message


def check_layouts(layout: object, output_layout: object = None) -> None:
    if not _is_layout(layout):
        raise ValueError(
            "layout must name each axis with a different capital letter, "
            f"such as 'NCHW', 'NHWC' or 'HW'; got {layout!r}."
        )
    if output_layout is None:
        return
    letters = set(str(layout))
    if not _is_layout(output_layout) or set(str(output_layout)) not in (letters, letters | {"C"}):
        raise ValueError(
            f"output_layout must have the letters of layout={layout!r} in any order, "
            f"and may add C; got {output_layout!r}."
        )


def _is_layout(layout: object) -> bool:
    capitals = (
        isinstance(layout, str) and layout.isascii() and layout.isalpha() and layout.isupper()
    )
    return capitals and len(set(str(layout))) == len(str(layout))


def canonical_axes(layout: str) -> str:
    others = "".join([letter for letter in layout if letter not in "NCHW"])
    return "NC" + others + "".join([letter for letter in "HW" if letter in layout])


def axes_of(shape: tuple[int, ...], layout: str, table: bool, single: bool, name: str = "X") -> str:
    """The letters of an array's axes.

    Beside the layout itself, ``table`` accepts ``(N, C)``, and ``single`` an image without N.
    """
    rank = len(shape)
    if rank == len(layout):
        return layout
    if table and rank == 2 and "N" in layout and "C" in layout:
        return "NC"
    if single and rank == len(layout) - 1 and "N" in layout and rank > 0:
        return layout.replace("N", "")
    raise ValueError(
        ("" if name == "X" else f"{name}: ")
        + f"Expected {len(layout)} axes for layout={layout!r}, but got {rank}, in shape "
        f"{tuple(shape)}. {_cure_for_rank(rank, layout)}"
    )


def _cure_for_rank(rank: int, layout: str) -> str:
    if rank == len(layout) - 1 and rank > 1 and "N" in layout:
        one_image = f"layout={layout.replace('N', '')!r} for one image"
        if "C" not in layout:
            return f"Pass {one_image}."
        return f"Pass layout={layout.replace('C', '')!r} for grey images, or {one_image}."
    return "Reshape your data, or pass a layout with one letter for each axis."


def matching_axes(axes: str, layout: str, other_layout: str) -> str:
    """The counterpart in ``other_layout`` of ``axes``, which lack the same letters."""
    return "".join([letter for letter in other_layout if letter in axes or letter not in layout])


def rearrange(array: Array, source: str, target: str) -> Array:
    """A view with the axes ``target``. Axes of length one are added or dropped to get there."""
    return array if source == target else _rearranging(source, target)(array)


@lru_cache(maxsize=256)
def to_canonical(axes: str, layout: str) -> Callable[[Array], Array]:
    """``rearrange`` to the layout's canonical order, with the letters worked out once."""
    canonical = canonical_axes(layout)
    return unchanged if axes == canonical else _rearranging(axes, canonical)


def unchanged(array: Array) -> Array:
    return array


def _rearranging(source: str, target: str) -> Callable[[Array], Array]:
    kept = [letter for letter in source if letter in target]
    dropping = tuple([slice(None) if letter in target else 0 for letter in source])
    order = [kept.index(letter) for letter in target if letter in kept]
    adding = tuple([slice(None) if letter in kept else None for letter in target])
    drops, permutes, adds = len(kept) < len(source), order != sorted(order), len(kept) < len(target)

    if adds and not (drops or permutes):
        return itemgetter(adding)

    def view(array: Array) -> Array:
        if drops:
            array = array[dropping]
        if permutes:
            array = permute(array, order)
        return array[adding] if adds else array

    return view


def rearranged_shape(shape: tuple[int, ...], source: str, target: str) -> tuple[int, ...]:
    return tuple([shape[source.index(letter)] if letter in source else 1 for letter in target])


def check_channels(
    shape: tuple[int, ...], axes: str, layout: str, expected: int, owner: str, name: str = "X"
) -> None:
    found = shape[axes.index("C")] if "C" in axes else 1
    if found == expected:
        return
    if axes == "NC":  # in scikit-learn's words, which its checks look for
        raise ValueError(
            f"X has {found} features, but {owner} is expecting {expected} features as input, "
            "one for each channel."
        )
    cure = ""
    for other in with_channels_moved(layout):
        other_axes = matching_axes(axes, layout, other)
        if len(other_axes) == len(shape) and shape[other_axes.index("C")] == expected:
            cure = f" That shape would fit layout={other!r}."
    if not cure and expected == 3 and found in (1, 4):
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


def with_channels_moved(layout: str) -> tuple[str, str]:
    """The channels-first and the channels-last form of a layout."""
    rest = layout.replace("C", "")
    return ("NC" + rest[1:] if rest.startswith("N") else "C" + rest), rest + "C"


class Names(NamedTuple):
    """What a ``DataArray`` calls its axes, by their letters, and its channels."""

    dimensions: Mapping[str, str] = {}
    labels: Sequence[str] = ()

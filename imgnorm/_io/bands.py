"""The ``bands`` parameter, and images that have a file for each band."""

import re
from collections.abc import Callable
from numbers import Integral

import numpy as np

from imgnorm._core.messages import Cure, Message
from imgnorm._io.errors import read_error
from imgnorm._io.listing import OnError, image_extension
from imgnorm._io.names import common_folder, without_query
from imgnorm._io.raster import Admit, Decoded


def parse_bands(bands: object) -> tuple[tuple[int, ...] | None, tuple[str, ...] | None]:
    """The channels to pick, and the names to stack. At most one of them is given."""
    if bands is None:
        return None, None
    items = tuple(bands) if isinstance(bands, list | tuple | range | np.ndarray) else ()
    if items and all(isinstance(item, str) and item for item in items):
        return None, tuple(map(str, items))
    are_integers = all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)
    if items and are_integers and min(items) >= 0:
        return tuple(map(int, items)), None
    raise ValueError(
        "bands must be a list of channel numbers from 0, or of the names that tell the files of "
        f"an image apart, such as ['B04', 'B03']; got {bands!r}."
    )


def group_bands(
    paths: list[str], bands: tuple[str, ...], on_error: OnError
) -> dict[str, list[str]]:
    """The files of each image in the order of ``bands``, by the first of them."""
    longest_first = sorted(bands, key=len, reverse=True)
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, longest_first))})(?![^\W_])")
    start = len(common_folder(paths))
    images: dict[tuple[str, str], dict[str, str]] = {}
    for path in paths:
        dot = len(without_query(path)) - len(image_extension(path))  # "g" is not that of ".png"
        if matches := [each for each in pattern.finditer(path, start) if each.start() <= dot]:
            last = matches[-1]
            images.setdefault((path[: last.start()], path[last.end() :]), {})[last[0]] = path

    stacks = {}
    for (before, after), files in images.items():
        if absent := [band for band in bands if band not in files]:
            present = next(iter(files.values()))
            reason = f"its band {absent[0]} is missing: there is no {before}{absent[0]}{after}."
            advice = Message(" Add that file, or ", Cure("exclude"), " to leave out the others.")
            on_error(present, read_error(present, reason, advice))
        else:
            stacks[files[bands[0]]] = [files[band] for band in bands]
    if paths and not stacks:
        cause = f"No image has the bands {list(bands)}: the files have names such as {paths[0]}. "
        raise ValueError(Message(cause, "Look at those, and ", Cure("bands"), " as they spell it."))
    return stacks


def stack_bands(paths: list[str], decode: Callable[[str, Admit], Decoded], admit: Admit) -> Decoded:
    """Decode the files of one image, and join their channels."""
    decoded = [decode(path, lambda nbytes: admit(nbytes * len(paths))) for path in paths]
    forms = [
        f"{'a scan' if declared.is_physical else image.dtype} of size {image.shape[1:]}"
        for image, declared, _ in decoded
    ]
    for path, form in zip(paths, forms, strict=True):
        if form != forms[0]:
            reason = f"it is {form}, but {paths[0]} is {forms[0]}."
            advice = " Choose bands of one size and type, or resample them first."
            raise read_error(path, reason, advice)
    images, each, caveats = zip(*decoded, strict=True)
    join = np.ma.concatenate if any(map(np.ma.isMaskedArray, images)) else np.concatenate
    scales = [declared.scales for declared in each]
    declared = each[0]._replace(scales=sum(scales, ()) if all(scales) else None)
    return Decoded(join(images), declared, next(filter(None, caveats), None))

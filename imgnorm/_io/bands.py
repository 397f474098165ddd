"""The ``bands`` parameter, and images that have a file for each band."""

import itertools
import re
from collections.abc import Callable, Sequence
from numbers import Integral

import numpy as np

from imgnorm._core.messages import Cure, Message
from imgnorm._io.discovery import OnError, image_extension
from imgnorm._io.errors import read_error
from imgnorm._io.names import common_folder, without_query
from imgnorm._io.pairing import UUID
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


def images_of_bands(paths: list[str], bands: Sequence[str]) -> dict[str, dict[str, str]]:
    """The file of each band, by the name that an image's files share, with a NUL for the band.

    Names are taken as they stand if that makes up an image. Otherwise their UUIDs are ignored, or
    a band is wherever it occurs, as in ``red/red_1.tif``.
    """
    plain = list(map(without_query, paths))
    start, images = len(common_folder(plain)), dict[str, dict[str, str]]()
    for everywhere, has_uuids in itertools.product((False, True), (True, False)):
        names = [path[start:] if has_uuids else UUID.sub("", path[start:]) for path in plain]
        pattern, images = _pattern(bands, "\n".join(names)), {}
        for path, name in zip(paths, names, strict=True):
            dot = len(name) - len(image_extension(name))  # "g" is not that of ".png"
            if matches := [each for each in pattern.finditer(name) if each.start() <= dot]:
                band, (left, right) = matches[-1][0], matches[-1].span()
                before = name[:left].replace(band, "\0") if everywhere else name[:left]
                shared = f"{plain[0][:start]}{before}\0{name[right:]}"
                # A second exposure differs in its UUID alone, and must not replace the first.
                is_taken = images.get(shared, {}).get(band, path) != path
                images.setdefault(path if is_taken else shared, {})[band] = path
        if any(len(files) == len(set(bands)) for files in images.values()):
            break
    return images


def _pattern(bands: Sequence[str], names: str) -> re.Pattern[str]:
    """A band that is nowhere a whole word may run on into a letter, as in ``ch1sk1``."""
    forms = []
    for band in map(re.escape, sorted(bands, key=len, reverse=True)):
        whole = rf"{band}(?![^\W_])"
        forms.append(whole if re.search(whole, names) else rf"{band}(?!\d)")
    return re.compile("|".join(forms))


def group_bands(
    paths: list[str], bands: tuple[str, ...], on_error: OnError
) -> dict[str, list[str]]:
    """The files of each image in the order of ``bands``, by the first of them."""
    stacks = {}
    for shared, files in images_of_bands(paths, bands).items():
        if absent := [band for band in bands if band not in files]:
            present, wanted = next(iter(files.values())), shared.replace("\0", absent[0])
            reason = f"its band {absent[0]} is missing: there is no {wanted}."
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
    if any(band.valid is not None for band in each):
        valid = [
            np.broadcast_to(True if band.valid is None else band.valid, image.shape)
            for image, band in zip(images, each, strict=True)
        ]
        declared = declared._replace(valid=np.concatenate(valid))
    return Decoded(join(images), declared, next(filter(None, caveats), None))

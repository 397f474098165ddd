"""The ``bands`` parameter, and the stacking of images that have a file for each band."""

import re
from collections.abc import Callable, Sequence
from numbers import Integral

import numpy as np

from imgnorm._core.messages import Cure, Message
from imgnorm._io.errors import read_error
from imgnorm._io.grids import on_grid_of
from imgnorm._io.names import common_folder, without_query
from imgnorm._io.pairing import UUID
from imgnorm._io.raster import Admit, Declared, Decoded
from imgnorm._io.roles import image_extension
from imgnorm._io.walking import OnError

# What a microscope writes differently in each file of one image, apart from the band: a UUID, or
# the number of Yokogawa's "action", which is the A02 in "L01A02Z01C02".
FILE_ID = re.compile(rf"{UUID.pattern}|(?<=L\d\d)A\d\d(?=Z\d+C\d\d)")

# It stands for the band in the name that an image's files share. No file's name can hold it.
_PLACEHOLDER = "\0"


def parse_bands(bands: object) -> tuple[tuple[int, ...] | None, tuple[str, ...] | None]:
    """Return the channels to pick, and the names to stack. At least one of the two is None."""
    if bands is None:
        return None, None
    if isinstance(bands, list | tuple | range | np.ndarray) and len(bands) > 0:
        if all(isinstance(band, str) and band for band in bands):
            return None, tuple(map(str, bands))
        if all(map(_is_channel_number, bands)):
            return tuple(map(int, bands)), None
    raise ValueError(
        "bands must be a list of channel numbers from 0, or of the names that tell the files of "
        f"an image apart, such as ['B04', 'B03']; got {bands!r}."
    )


def _is_channel_number(band: object) -> bool:
    return isinstance(band, Integral) and not isinstance(band, bool) and int(band) >= 0


def images_of_bands(paths: list[str], bands: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the file of each band, by the name that the files of one image share.

    Names are taken as they stand if that makes up a whole image. Otherwise the files' own IDs are
    ignored, or the band is looked for wherever it occurs, as in ``red/red_1.tif``, or both.
    """
    for is_repeated in (False, True):
        for ignore_ids in (False, True):
            images = _group_by_shared_name(paths, bands, ignore_ids, is_repeated)
            if any(len(files) == len(set(bands)) for files in images.values()):
                return images
    return images


def _group_by_shared_name(
    paths: list[str], bands: Sequence[str], ignore_ids: bool, is_repeated: bool
) -> dict[str, dict[str, str]]:
    """Group files whose names are equal once a placeholder stands for their band.

    The band is the last one in a name. With ``is_repeated``, its earlier mentions are replaced too.
    """
    plain_paths = [without_query(path) for path in paths]
    folder = common_folder(plain_paths)
    names = [path[len(folder) :] for path in plain_paths]
    if ignore_ids:
        names = [FILE_ID.sub("", name) for name in names]
    regex = _regex_for(bands, "\n".join(names))

    images: dict[str, dict[str, str]] = {}
    for path, name in zip(paths, names, strict=True):
        # The band "g" must not be found in ".png".
        end_of_stem = len(name) - len(image_extension(name))
        matches = [match for match in regex.finditer(name) if match.start() <= end_of_stem]
        if not matches:
            continue
        band = matches[-1][0]
        before = name[: matches[-1].start()]
        after = name[matches[-1].end() :]
        if is_repeated:
            before = before.replace(band, _PLACEHOLDER)
        shared_name = folder + before + _PLACEHOLDER + after
        # A second exposure differs in its ID alone, and must not replace the first.
        if images.get(shared_name, {}).get(band, path) != path:
            shared_name = path
        images.setdefault(shared_name, {})[band] = path
    return images


def _regex_for(bands: Sequence[str], all_names: str) -> re.Pattern[str]:
    """Compile a search for any of the bands, which does not find ``B1`` in ``B10``.

    A band has to end a word. If it does so in no name, a letter may follow it, as in ``ch1sk1``.
    """
    alternatives = []
    for band in sorted(bands, key=len, reverse=True):
        at_end_of_word = re.escape(band) + r"(?![^\W_])"
        if re.search(at_end_of_word, all_names):
            alternatives.append(at_end_of_word)
        else:
            alternatives.append(re.escape(band) + r"(?!\d)")
    return re.compile("|".join(alternatives))


def group_bands(
    paths: list[str], bands: tuple[str, ...], on_error: OnError
) -> dict[str, list[str]]:
    """Return the files of each image in the order of ``bands``, by the first of those files."""
    stacks = {}
    for shared_name, files in images_of_bands(paths, bands).items():
        absent = [band for band in bands if band not in files]
        if not absent:
            stacks[files[bands[0]]] = [files[band] for band in bands]
            continue
        present = next(iter(files.values()))
        expected = shared_name.replace(_PLACEHOLDER, absent[0])
        reason = f"its band {absent[0]} is missing: there is no {expected}."
        advice = Message(" Add that file, or ", Cure("exclude"), " to leave out the others.")
        on_error(present, read_error(present, reason, advice))
    if paths and not stacks:
        cause = f"No image has the bands {list(bands)}: the files have names such as {paths[0]}. "
        raise ValueError(
            Message(cause, "To stack them, ", Cure("bands"), " as they are spelt there.")
        )
    return stacks


def stack_bands(paths: list[str], decode: Callable[[str, Admit], Decoded], admit: Admit) -> Decoded:
    """Decode the files of one image, and join their channels."""

    def admit_whole_stack(nbytes: int) -> None:
        admit(nbytes * len(paths))

    first = decode(paths[0], admit_whole_stack)
    bands = [first]
    for path in paths[1:]:
        band = decode(path, admit_whole_stack)
        bands.append(_aligned(band, path, first, paths[0]))

    arrays = [band.pixels for band in bands]
    if any(map(np.ma.isMaskedArray, arrays)):
        pixels = np.ma.concatenate(arrays)
    else:
        pixels = np.concatenate(arrays)
    caveat = next((band.caveat for band in bands if band.caveat), None)
    return Decoded(pixels, _declared_of_stack(bands), caveat)


def _aligned(band: Decoded, path: str, first: Decoded, first_path: str) -> Decoded:
    """Turn a band to lie as the image's first band does. Refuse one that cannot be stacked."""
    pixels = on_grid_of(band.pixels, band.declared, first.declared)
    if pixels is not None:
        band = band._replace(pixels=pixels)
    if _size_and_type(band) != _size_and_type(first):
        reason = f"it is {_size_and_type(band)}, but {first_path} is {_size_and_type(first)}."
        raise read_error(
            path, reason, " Choose bands of one size and type, or resample them first."
        )
    if pixels is None:
        reason = f"its header places it on another grid than {first_path}."
        raise read_error(path, reason, " Resample the bands to one grid.")
    return band


def _size_and_type(band: Decoded) -> str:
    """Describe what the bands of one image must have in common."""
    # Scans are in the scanner's units, so they can be joined whatever types store them.
    kind = "a scan" if band.declared.is_physical else band.pixels.dtype
    return f"{kind} of size {band.pixels.shape[1:]}"


def _declared_of_stack(bands: list[Decoded]) -> Declared:
    """Return what the first file declares, with the scales and the padding of every band."""
    scales = None
    if all(band.declared.scales for band in bands):
        scales = sum((band.declared.scales or () for band in bands), ())
    declared = bands[0].declared._replace(scales=scales)
    if all(band.declared.valid is None for band in bands):
        return declared

    valid = []
    for band in bands:
        if band.declared.valid is None:
            valid.append(np.ones(band.pixels.shape, bool))
        else:
            valid.append(np.broadcast_to(band.declared.valid, band.pixels.shape))
    return declared._replace(valid=np.concatenate(valid))

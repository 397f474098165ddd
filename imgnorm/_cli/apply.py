"""``imgnorm apply``."""

import copy
import hashlib
import math
import os
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Container
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from imgnorm import GroupedNormalizer, ImageFiles, JitterNormalizer
from imgnorm._backends.cpu.threads import default_thread_count
from imgnorm._cli.messages import READING_FLAGS, counted, progress_bar
from imgnorm._cli.show import open_normalizer
from imgnorm._core.arrays import IMAGE_TYPES, INTEGER_RANGES, arithmetic_type
from imgnorm._core.formula import Formula
from imgnorm._core.layout import canonical_axes
from imgnorm._core.messages import Cure, Message, message_of, report
from imgnorm._engine.groups import Label
from imgnorm._estimators.base import Transformer, plan_of
from imgnorm._io import Declared, check_files, decode_files, every_file, subset, writers
from imgnorm._io.names import is_archive, is_url, shown
from imgnorm._io.streaming import stored_order
from imgnorm._io.writers import Note, Origin, is_nifti_name
from imgnorm._sources.groups import groups_in_paths
from imgnorm._sources.pictures import PictureSource, colour_of

Result = tuple[np.ndarray, Note, Declared]  # What is written to a file.


class Converter:
    """Images are (C, H, W) or (C, D, H, W), and RGB. Results are floats in the model's order."""

    def __init__(self, normalizer: Transformer, on_mismatch: str | None) -> None:
        overruled = {"on_mismatch": on_mismatch} if on_mismatch else {}
        normalizer = _described(normalizer, backend="numpy", device=None, key=None, **overruled)
        self.formula = plan_of(normalizer).formula
        bare = _described(normalizer, output_layout=None, dtype=None, fill_value=None, copy=True)
        bare.transform([])  # It may insist on a mask, which apply does not have.
        self._variant = cache(partial(_described, bare))
        for_files = plan_of(self._variant(input_order=None)).formula  # Files are always RGB.
        self.fingerprint = _fingerprint(for_files, normalizer)
        self._scales: dict[str, str] = {}  # The first file of each.

        # A fill_value in the levels of an integer result has to be brought to 0..1, as pixels are.
        self._fill_value, dtype = self.formula.options.fill_value, self.formula.options.dtype
        in_own_levels = not np.array_equal(for_files.std, self.formula.std)
        if self._fill_value and dtype in IMAGE_TYPES and not in_own_levels:
            self._fill_value /= INTEGER_RANGES[dtype][1]

    def normalise(self, image: np.ndarray, declared: Declared, path: str) -> Result:
        narrowest = "float64" if self.formula.options.dtype == "float64" else "float32"
        layout, dtype = _layout_of(image), arithmetic_type(image.dtype.name, narrowest)
        # transform would take an array, but not what its file declares.
        picture = PictureSource.of_file(image, declared, layout, path)
        values = picture.apply(plan_of(self._variant(layout=layout, dtype=dtype)))
        self._compare_scales(picture.batch().scales, path)
        missing, nodata = np.isnan(values), None
        if self._fill_value is not None:
            values[missing] = self._fill_value
            values = np.ma.MaskedArray(values, missing & bool(declared.geotags))
        elif np.ma.isMaskedArray(image) or (declared.geotags and missing.any()):
            nodata = math.nan  # GDAL counts a scene's NaN unless it is declared.
        note = Note(Origin.of(image, declared), self.fingerprint)
        return values, note, declared._replace(nodata=nodata, scales=None)

    def _compare_scales(self, scales: str | None, path: str) -> None:
        if scales and not self.formula.per_image and scales not in self._scales:
            self._scales[scales] = path
            if len(self._scales) == 2:
                names = " and ".join(self._scales.values())
                cause = f"{names} declare different scales or offsets. To apply those, "
                message = Message(cause, Cure("rescale", True), ".")
                report(self.formula.options.on_mismatch, message)

    def restore(self, stored: np.ndarray, declared: Declared, origin: Origin) -> Result:
        """The image is masked where no value of its own can say what is missing."""
        if stored.dtype.kind != "f":
            raise ValueError(f"--inverse takes the floats that apply wrote, not {stored.dtype}.")
        formula, values = self.formula, np.ma.filled(stored, np.nan)
        max_value = formula.units.declaring(origin.max_value).max_value
        inverse = self._variant(layout=_layout_of(values), input_order=None, max_value=max_value)
        image = inverse.inverse_transform(values, dtype=origin.dtype)
        holds_nodata = formula.options.nodata_in(image.dtype.name) is not None
        if origin.nodata is not None or not (holds_nodata or image.dtype.kind == "f"):
            missing = np.isnan(values[..., ::-1] if formula.mirror else values)
            image = np.ma.MaskedArray(image, missing)
        is_physical = declared.is_physical if origin.physical is None else origin.physical
        if order := formula.units.channel_order(len(image), colour_of(image.shape, is_physical)):
            image = image[np.argsort(order)]
        had_mask = origin.nodata is None and np.ma.isMaskedArray(stored) and np.isnan(image).any()
        nodata = math.nan if had_mask else origin.nodata
        declared = declared._replace(nodata=nodata, scales=origin.scales)
        return image[:1] if origin.grey else image, Note(None, self.fingerprint), declared


def _described(normalizer: Transformer, **settings: object) -> Transformer:
    """A copy that has learned the same, with those of the settings that it has."""
    twin, own = copy.copy(normalizer), normalizer.get_params(deep=False)
    if isinstance(twin, JitterNormalizer):
        twin.normalizer = _described(twin.normalizer, **settings)
    return twin.set_params(**{name: value for name, value in settings.items() if name in own})


def _layout_of(image: np.ndarray) -> str:
    return "NCHW" if image.ndim == 3 else "NCDHW"


def _fingerprint(formula: Formula, normalizer: Transformer) -> str:
    """The same for normalisers that give the same numbers. Results hold it, so it never changes."""
    units, own = formula.units, formula.per_image
    inner = normalizer.normalizer if isinstance(normalizer, JitterNormalizer) else normalizer
    order = getattr(inner, "model_order", units.model_order)
    words = (units.max_value == "auto", order, own and own.method, formula.mirror)
    numbers = [formula.mean, formula.std, formula.mean_image, formula.offset, formula.scale]
    numbers += [*(formula.clip or ()), units.model_max_value, *(own.percentiles if own else ())]
    numbers.append(None if units.max_value == "auto" else units.max_value)
    digest = hashlib.sha256(repr(words).encode())
    for each in numbers:
        digest.update(b"-" if each is None else np.asarray(each, "<f8").tobytes())
    return digest.hexdigest()[:16]


def run(options: Namespace) -> str:
    normalizer, output = open_normalizer(options), Path(options.output).expanduser()
    if options.inverse and not hasattr(normalizer, "inverse_transform"):
        raise ValueError(f"A {type(normalizer).__name__} has no inverse. Leave out --inverse.")
    of_groups = _converters(normalizer, options)
    known = {each.fingerprint: each for each in of_groups.values()}
    settings = next(iter(known.values())).formula.options
    files, on_mismatch = list_files(options), settings.on_mismatch
    names = _result_names(options.paths, files)
    writers.check_spares_inputs((output / name for name in names.values()), every_file(files))
    files = subset(files, list(names))
    notes = writers.notes_in(files)
    report(on_mismatch, _mistake(notes, known.keys(), inverse=options.inverse))
    # A result knows its group by the fingerprint, wherever it has been put.
    results = notes.items() if options.inverse else ()
    chosen = {path: known[mark] for path, (_, mark) in results if mark in known}
    if others := [path for path in files.paths if path not in chosen]:
        chosen |= _by_group(of_groups, others, options.by or getattr(normalizer, "by", None))
    check_files(files, on_mismatch)
    positions, order = writers.positions_outside_tags(files, on_mismatch), stored_order(files)

    n_threads = default_thread_count()
    images = decode_files(files, n_threads, piecewise=False, order=order, options=settings)
    with (
        writers.all_or_none(output, list(names.values()), overwrite=options.overwrite) as write,
        closing(images),
        progress_bar("Writing", len(files)) as bar,
    ):
        for path, image, declared in images:
            assert isinstance(image, np.ndarray)  # Nothing is skipped, or read in pieces.
            converter, origin = chosen[path], notes.get(path, Note()).origin or Origin()
            declared = declared._replace(geotags=positions.get(path) or declared.geotags)
            try:
                report(on_mismatch, _misfit(converter.formula, image, declared, names[path], path))
                if options.inverse:
                    write(names[path], *converter.restore(image, declared, origin))
                else:
                    write(names[path], *converter.normalise(image, declared, path))
            except ValueError as error:
                subject = "" if shown(path) in str(error) else f"{path}: "
                raise ValueError(Message(subject, message_of(error))) from error
            bar.update()
    return f"Wrote {counted(len(files), 'image')}"


def list_files(options: Namespace, **more: Any) -> ImageFiles:
    flags = {name: getattr(options, name) for name in READING_FLAGS}
    return ImageFiles(options.paths, **flags, **more)


def _converters(normalizer: Transformer, options: Namespace) -> dict[Label | None, Converter]:
    """By group. That of None is for every other file."""
    members: dict[Label | None, Transformer] = {None: normalizer}
    if isinstance(normalizer, GroupedNormalizer):
        check_is_fitted(normalizer)
        now = normalizer.normalizer.get_params()
        members = {str(k): _described(own, **now) for k, own in normalizer.normalizers_.items()}
        members |= {None: normalizer.pooled_} if normalizer.unknown == "pooled" else {}
    elif options.by:
        raise ValueError(f"{options.source} has no groups. Leave out --by, or give it to fit.")
    return {label: Converter(member, options.on_mismatch) for label, member in members.items()}


def _by_group(
    converters: dict[Label | None, Converter], paths: list[str], by: object
) -> dict[str, Converter]:
    if list(converters) == [None]:
        return dict.fromkeys(paths, converters[None])
    if not isinstance(by, str):
        cause = f"The normaliser does not say how to find the group of {paths[0]}. To say so, "
        raise ValueError(Message(cause, Cure("by", "folder"), ", or --by with a pattern."))
    chosen = {}
    for path, label in zip(paths, groups_in_paths(paths, by), strict=True):
        if label not in converters and None not in converters:
            cause = f"{path} is in group {label!r}, but the groups are {list(converters)!r:.200}. "
            raise ValueError(Message(cause, "Fit on it too, or ", Cure("unknown", "pooled"), "."))
        chosen[path] = converters.get(label) or converters[None]
    return chosen


def _mistake(notes: dict[str, Note], fingerprints: Container[str], *, inverse: bool) -> str | None:
    """What is wrong with converting the files that ``apply`` wrote."""
    for path, (origin, fingerprint) in notes.items():
        if origin and not inverse:
            return f"{path} is normalised already. To undo that instead, pass --inverse."
        if inverse and not origin:
            return f"{path} is restored already. Give --inverse the normalised files."
        if inverse and fingerprint and fingerprint not in fingerprints:
            return f"{path} was written with another normaliser. Give the one that wrote it."
    return None


def _misfit(
    formula: Formula, image: np.ndarray, declared: Declared, result: Path, path: str
) -> str | None:
    """What only the decoded file can show to be wrong."""
    is_scan = declared.nifti_header is not None
    if formula.mirror and (is_scan or declared.geotags):
        return f"{path} would no longer fit its position. Use a normaliser that does not mirror."
    if is_scan and not is_nifti_name(result.name):
        return f"{path} would lose its affine. Give it a name of its own, ending in .nii(.gz)."
    if formula.per_image and image.ndim == 3 and len(canonical_axes(formula.options.layout)) > 4:
        return (
            f"{path} is one slice, and would be normalised alone. For each series as a whole, use "
            "the GroupedNormalizer that 'imgnorm fit --by folder' saves."
        )
    return None


def _result_names(sources: list[str], files: ImageFiles) -> dict[str, Path]:
    """A name of its own, within the output folder, for each of the ``files`` in ``sources``."""
    places: dict[Path, str] = {}  # One that is listed twice is written once.
    for path in files.paths:
        if (other := places.setdefault(_place(path), path)) != path and is_url(path):
            raise ValueError(f"Two URLs differ only in their query: {other}. Apply one at a time.")
    parents = {place.parent for place in places}
    folders = {folder for parent in parents for folder in (parent, *parent.parents)}
    root = os.path.commonpath([_folder_of(source, folders) for source in sources])
    names = {path: Path(os.path.relpath(place, root)) for place, path in places.items()}
    for path, name in names.items():
        if os.pardir in name.parts or name.anchor or not name.name:
            raise ValueError(
                f"{path} leads outside {root}, so its result would be outside the folder of -o. "
                "Write the glob without '..', or leave the file out with --exclude."
            )

    # a.jpg gives a.tif, but beside a.png it gives a.jpg.tif.
    short = {p: n if is_nifti_name(n.name) else n.with_suffix(".tif") for p, n in names.items()}
    claims = Counter(map(_folded, short.values()))
    owners: dict[str, str] = {}
    for path, name in short.items():
        names[path] = name if claims[_folded(name)] == 1 else Path(f"{names[path]}.tif")
        if (owner := owners.setdefault(_folded(names[path]), path)) != path:
            raise ValueError(
                f"{owner} and {path} would both be written to {names[path]}. Rename one."
            )
    return names


def _place(path: str) -> Path:
    """An absolute path. A URL counts as one that starts with its host."""
    if is_url(path):
        path = "/" + shown(path).partition("://")[2].lstrip("/")
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links keep their names)


def _folder_of(source: str, folders: set[Path]) -> Path:
    """A folder or an archive itself, a file's folder, or a glob up to its wildcards."""
    place, is_local = _place(source), not is_url(source)
    return next(
        folder
        for folder in (place, *place.parents)
        if folder in folders
        or (is_local and (folder.is_dir() or (is_archive(folder.name) and folder.is_file())))
    )


def _folded(path: Path) -> str:
    """Names that some file systems take for one."""
    return unicodedata.normalize("NFC", str(path)).casefold()

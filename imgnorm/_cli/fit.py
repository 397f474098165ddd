"""``imgnorm fit``."""

import importlib
import json
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from sklearn.base import clone

from imgnorm import GroupedNormalizer, ImageFiles, ZNormalizer, save
from imgnorm._cli import show
from imgnorm._cli.apply import list_files
from imgnorm._cli.messages import counted, printable, progress_bar
from imgnorm._core.messages import Message, message_of
from imgnorm._engine.groups import Label
from imgnorm._estimators.base import plan_of
from imgnorm._formats.atomic import atomic_write, check_writable
from imgnorm._io import every_file, masks_of, stored_order, subset
from imgnorm._io.names import common_folder, shown, within
from imgnorm._io.writers import check_spares_inputs
from imgnorm._sources.groups import groups_in_paths

Fitted = ZNormalizer | GroupedNormalizer

_MAX_SUBFOLDERS = 8  # More are classes, and not splits.


class Form(NamedTuple):
    """Of an image that was read."""

    size: int  # The longest side, rounded up to a power of two.
    channels: int
    dtype: str
    is_volume: bool


def run(options: Namespace) -> str:
    saved = _output(options.output, "-o", (".json", ".joblib"))
    picture = _output(options.plot, "--plot", (".png", ".pdf", ".svg"))
    if picture:
        _require_extra("plot", "matplotlib", "--plot")
    if options.scheduler:
        _require_extra("dask", "distributed", "--scheduler")
    on_error = "skip" if options.skip_errors else "raise"
    listed = list_files(options, max_bytes=options.max_bytes, on_error=on_error)
    files = listed.sample(options.sample, options.seed or 0) if options.sample else listed
    if order := stored_order(files):  # Groups are read in the order given.
        files = subset(files, [files.paths[index] for index in order])
    masks = options.mask and masks_of(files, options.mask)
    inputs = [*every_file(listed), *(masks.paths if masks else ())]
    check_spares_inputs(filter(None, (saved, picture)), inputs)

    normalizer, each_image, forms = _fit(options, files, masks)
    members = normalizer.normalizers_ if options.by else {None: normalizer}
    for label, member in members.items():
        _check_usable(member, label, options)
    # --on-mismatch speaks of these files, and not of those that the normaliser will meet.
    layout = "NCDHW" if any(form.is_volume for form in forms) else "NCHW"
    for member in (*members.values(), *([normalizer.normalizer] if options.by else [])):
        member.set_params(layout=layout, on_mismatch="raise")

    if picture:
        from imgnorm._cli.plot import draw

        draw(normalizer, files, masks, picture)
    if saved and saved.suffix.lower() == ".joblib":
        with atomic_write(saved) as file:
            joblib.dump(normalizer, file)
    elif saved:
        save(normalizer, saved)

    errors = _standard_errors(normalizer, each_image, len(listed)) if each_image else {}
    if options.json:
        return json.dumps(_record(options, normalizer, errors, files, forms), allow_nan=False)
    first, *others = {form.dtype for form in forms}
    pixel_type = None if others else first
    heading = (
        counted(forms.total(), "image")
        + (f" sampled from {len(listed):,}" if options.sample else "")
        + (f" in {counted(len(members), 'group')}" if options.by else "")
        + f", {counted(normalizer.n_features_in_, 'channel')}, {pixel_type or 'mixed types'}"
        + (f"; {len(files.skipped):,} skipped" if options.skip_errors else "")
    )
    account = "\n  ".join([heading, *map(printable, _account(files, forms))])
    if options.by:
        return f"{account}\n\n{show.groups_table(normalizer)}"
    return "\n\n".join([account, *show.statistics(normalizer, pixel_type, errors)])


def _output(name: str | None, flag: str, suffixes: tuple[str, ...]) -> Path | None:
    """Checked before the work that would be lost."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} takes a name that ends in {' or '.join(suffixes)}; got {path}.")
    check_writable(path)
    return path


def _require_extra(extra: str, module: str, flag: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{flag} needs {module}, from the {extra} extra. In a clone of imgnorm, run: "
            f'pip install ".[{extra}]"'
        ) from error


def _fit(
    options: Namespace, files: ImageFiles, masks: ImageFiles | None
) -> tuple[Fitted, list[ZNormalizer], Counter[Form]]:
    """The normaliser; for a sample, one for each image too; and the forms that were read."""
    nodata = options.nodata or [None]
    blank = ZNormalizer(
        layout="NCDHW",  # A picture is a volume of one slice, so this takes either.
        max_value=options.max_value,
        nodata=nodata if len(nodata) > 1 else nodata[0],
        clip_percentiles=options.percentiles and tuple(options.percentiles),
        on_mismatch=options.on_mismatch or "raise",
    )
    groups = groups_in_paths(files.paths, options.by) if options.by else None
    if options.sample:  # Standard errors need each image's own statistics.
        groups = [*files.paths]
    with progress_bar("Fitting", len(files)) as bar:
        if options.scheduler:
            from imgnorm._cli import cluster

            shares = cluster.fit(options.scheduler, _learn, blank, files, masks, groups, bar.update)
        else:
            shares = {"": _learn(blank, files, masks, groups, bar.update)}
    forms = Counter(form for _, read in shares.values() for form in read)
    if not forms:
        raise ValueError(f"No image could be read: {len(files.skipped):,} skipped.")
    parts = {name: part for name, (part, read) in shares.items() if read}
    if options.by:
        first, *others = parts.values()
        return first.merge(*others).set_params(by=options.by), [], forms
    if options.sample:
        parts = {path: own for part in parts.values() for path, own in part.normalizers_.items()}
    return _pooled(parts), list(parts.values()) if options.sample else [], forms


def _learn(
    blank: ZNormalizer,
    files: ImageFiles,
    masks: ImageFiles | None,
    groups: list[Label] | None,
    on_read: Callable[[], object] = lambda: None,
) -> tuple[Fitted, list[Form]]:
    """By ``partial_fit``, since a share or a sampled image may well have no valid pixel."""
    forms = []

    def note(path: str, shape: tuple[int, ...], dtype: str) -> None:
        forms.append(Form(1 << (max(shape[1:]) - 1).bit_length(), shape[0], dtype, len(shape) > 3))
        on_read()

    files.on_read = note
    if groups is None:
        return clone(blank).partial_fit(files, mask=masks), forms
    return GroupedNormalizer(blank).partial_fit(files, mask=masks, groups=groups), forms


def _pooled(parts: dict[str, ZNormalizer]) -> ZNormalizer:
    """The merge of parts that go by their first files."""
    (first, total), *others = parts.items()
    for path, part in others:
        try:
            total = total.merge(part)
        except ValueError as error:
            cause = f"The files from {first} (normaliser 1) and from {path} (normaliser 2) differ. "
            raise ValueError(Message(cause, message_of(error))) from None
    return total


def _check_usable(normalizer: ZNormalizer, label: Label | None, options: Namespace) -> None:
    where = "" if label is None else f"Group {label!r}: "
    if not normalizer.n_pixels_seen_.any():
        flags = "--mask, --nodata" if options.mask else "--nodata"
        raise ValueError(
            f"{where}There is no valid pixel. Check {flags} and the files' own nodata."
        )
    if options.output:
        try:
            plan_of(normalizer)
        except ValueError as error:
            raise ValueError(Message("Nothing is saved. ", where, message_of(error))) from None


def _standard_errors(total: ZNormalizer, each: list[ZNormalizer], n_listed: int) -> show.Figures:
    """Of the mean and the std, for images that were drawn from so many without replacement.

    Both rest on a ratio of two sums over images, whose error is that of its linearisation.
    """
    n_images, unseen = len(each), 1 - len(each) / n_listed
    factor = np.sqrt(unseen * n_images / (n_images - 1)) if n_images > 1 else np.nan

    def stacked(name: str) -> np.ndarray:
        rows = [np.broadcast_to(getattr(image, name), total.mean_.shape) for image in each]
        return np.nan_to_num(rows)

    def error(residuals: np.ndarray) -> np.ndarray:
        norm = np.linalg.norm(stacked("n_pixels_seen_") * residuals, axis=0)
        return (factor if unseen else 0) * norm / total.n_pixels_seen_

    gaps = stacked("mean_") - total.mean_
    of_variance = error(stacked("var_") + gaps**2 - total.var_)
    return {"mean": error(gaps), "std": of_variance / (2 * total.scale_)}


def _by_count(forms: Counter[Form]) -> list[tuple[Form, int]]:
    """Threads may read in any order, so ties go by the form."""
    return sorted(forms.items(), key=lambda item: (-item[1], item[0]))


def _subfolders(files: ImageFiles) -> dict[str, int]:
    """How many images each gave, if there are a few."""
    skipped = set(files.skipped)
    paths = [shown(path) for path in files.paths if path not in skipped]
    root = common_folder(paths)
    names = (within(root, path).partition("/") for path in paths)
    counts = Counter(root + name for name, slash, _ in names if slash)
    return dict(sorted(counts.items())) if len(counts) <= _MAX_SUBFOLDERS else {}


def _account(files: ImageFiles, forms: Counter[Form]) -> Iterator[str]:
    for (size, channels, dtype, _), count in _by_count(forms):
        yield f"{count:,} of up to {size:,} pixels a side, {counted(channels, 'channel')}, {dtype}"
    for folder, count in _subfolders(files).items():
        yield f"{count:,} in {folder}"
    if others := files.left_out:
        yield f"{counted(len(others), 'other file')} left out, such as {shown(others[0])}"


def _record(
    options: Namespace,
    normalizer: Fitted,
    errors: show.Figures,
    files: ImageFiles,
    forms: Counter[Form],
) -> dict[str, object]:
    def numbers(values: Iterable[float]) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in np.asarray(values).tolist()]

    def figures(fitted: ZNormalizer) -> dict[str, list[float | None]]:
        found = {**show.figures_of(fitted), "valid_pixels": fitted.n_pixels_seen_}
        found |= {f"{name}_error": values for name, values in errors.items()}
        return {name: numbers(values) for name, values in found.items()}

    groups = [
        {"group": label, "images": member.n_samples_seen_, **figures(member)}
        for label, member in getattr(normalizer, "normalizers_", {}).items()
    ]
    return {
        "images": forms.total(),
        "skipped": len(files.skipped),
        "max_value": options.max_value,
        **({"groups": groups} if groups else figures(normalizer)),
        "skipped_paths": list(map(shown, files.skipped)),
        "read": [
            {"files": count, "size": form.size, "channels": form.channels, "dtype": form.dtype}
            for form, count in _by_count(forms)
        ],
        "subfolders": _subfolders(files),
        "left_out": list(map(shown, files.left_out)),
    }

"""``imgnorm fit``: measuring the files, and saving and drawing the result."""

import importlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.base import clone

from imgnorm import GroupedNormalizer, ImageFiles, ZNormalizer, save
from imgnorm._cli.fit_report import FitReport, Fitted, ImageKind
from imgnorm._cli.inputs import list_files
from imgnorm._cli.messages import progress_bar
from imgnorm._cli.output_folder import check_spares_inputs
from imgnorm._cli.tables import Figures
from imgnorm._core.messages import Message, message_of
from imgnorm._engine.groups import Label
from imgnorm._estimators.base import plan_of
from imgnorm._formats.atomic import atomic_write, check_writable, local_path
from imgnorm._io import every_file, masks_of, stored_order, subset
from imgnorm._sources.groups import groups_in_paths


def run(options: Namespace) -> str:
    """Fit the files, write what the flags ask for, and return the text to print."""
    # The flags are checked first, so that a long fit is not lost to one of them.
    save_path = _checked_output(options.output, "-o", (".json", ".joblib"))
    plot_path = _checked_output(options.plot, "--plot", (".png", ".pdf", ".svg"))
    if plot_path:
        _require_extra("plot", "matplotlib", "--plot")
    if options.scheduler:
        _require_extra("dask", "distributed", "--scheduler")

    on_error = "skip" if options.skip_errors else "raise"
    listed = list_files(options, max_bytes=options.max_bytes, on_error=on_error)
    files = _files_to_read(listed, options)
    masks = masks_of(files, options.mask) if options.mask else None
    inputs = every_file(listed) + (masks.paths if masks else [])
    check_spares_inputs([path for path in (save_path, plot_path) if path], inputs)

    parts, kinds = _fit_in_parts(options, files, masks)
    errors: Figures = {}
    normalizer: Fitted
    if options.by:
        first, *others = parts.values()
        normalizer = first.merge(*others).set_params(by=options.by)
    elif options.sample:
        images: dict[Any, Any] = {}  # each file's own ZNormalizer, by its path
        for part in parts.values():
            images |= part.normalizers_
        normalizer = _merged(images)
    else:
        normalizer = _merged(parts)
    _check_usable(normalizer, options)
    _prepare_for_use(normalizer, has_volumes=any(kind.is_volume for kind in kinds))
    if options.sample:
        errors = _standard_errors(normalizer, list(images.values()), len(listed))

    if plot_path:
        from imgnorm._cli.plot import draw

        draw(normalizer, files, masks, plot_path)
    if save_path:
        _save(normalizer, save_path)
    report = FitReport(options, normalizer, errors, files, len(listed), kinds)
    return report.as_json() if options.json else report.as_text()


def _checked_output(name: str | None, flag: str, suffixes: tuple[str, ...]) -> Path | None:
    """Return the path that a flag was given, if any, having checked that it can be written."""
    if name is None:
        return None
    path = local_path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} takes a name that ends in {' or '.join(suffixes)}; got {path}.")
    check_writable(path)
    return path


def _require_extra(extra: str, module: str, flag: str) -> None:
    """Raise an error that says what to install, if the module that a flag needs is missing."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{flag} needs {module}, from the {extra} extra. In a clone of imgnorm, run: "
            f'pip install ".[{extra}]"'
        ) from error


def _files_to_read(listed: ImageFiles, options: Namespace) -> ImageFiles:
    """Return all the files or a sample of them, in the order that is quickest to read."""
    files = listed
    if options.sample:
        files = files.sample(options.sample, options.seed or 0)
    # A grouped fit reads in the order that it is given, and a compressed tar is slow out of order.
    order = stored_order(files)
    if order:
        files = subset(files, [files.paths[index] for index in order])
    return files


def _fit_in_parts(
    options: Namespace, files: ImageFiles, masks: ImageFiles | None
) -> tuple[dict[str, Fitted], Counter[ImageKind]]:
    """Fit the files here as one part, or on a cluster as many.

    Return each part's normaliser by the part's first file, and a count of the images read.
    """
    nodata = None
    if options.nodata:
        nodata = options.nodata if len(options.nodata) > 1 else options.nodata[0]
    unfitted = ZNormalizer(
        layout="NCDHW",  # A picture is a volume of one slice, so this takes either.
        max_value=options.max_value,
        nodata=nodata,
        stretch=options.stretch,
        clip_percentiles=tuple(options.percentiles) if options.percentiles else None,
        on_mismatch=options.on_mismatch or "raise",
    )
    groups: list[Label] | None = None
    if options.by:
        groups = groups_in_paths(files.paths, options.by)
    elif options.sample:
        groups = list(files.paths)  # Standard errors need the statistics of each image.

    with progress_bar("Fitting", len(files)) as bar:
        if options.scheduler:
            from imgnorm._cli import cluster

            address = options.scheduler
            results = cluster.fit(address, _fit_part, unfitted, files, masks, groups, bar.update)
        else:
            results = {"": _fit_part(unfitted, files, masks, groups, bar.update)}

    parts = {}
    kinds: Counter[ImageKind] = Counter()
    for first_path, (normalizer, kinds_read) in results.items():
        if kinds_read:
            parts[first_path] = normalizer
            kinds.update(kinds_read)
    if not parts:
        raise ValueError(f"No image could be read: {len(files.skipped):,} skipped.")
    return parts, kinds


def _fit_part(
    unfitted: ZNormalizer,
    files: ImageFiles,
    masks: ImageFiles | None,
    groups: list[Label] | None,
    on_read: Callable[[], object] = lambda: None,
) -> tuple[Fitted, list[ImageKind]]:
    """Fit a copy of the normaliser, and return it with the kind of each image that was read."""
    kinds = []

    def record(path: str, shape: tuple[int, ...], dtype: str) -> None:
        kinds.append(ImageKind.of(shape, dtype))
        on_read()

    files.on_read = record
    # fit would refuse a part, or a sampled image, that happens to have no valid pixel.
    if groups is None:
        return clone(unfitted).partial_fit(files, mask=masks), kinds
    return GroupedNormalizer(unfitted).partial_fit(files, mask=masks, groups=groups), kinds


def _merged(parts: dict[str, ZNormalizer]) -> ZNormalizer:
    """Merge normalisers, which are given by their first files so that an error can name those."""
    (first_path, total), *others = parts.items()
    for path, part in others:
        try:
            total = total.merge(part)
        except ValueError as error:
            sources = f"from {first_path} (normaliser 1) and from {path} (normaliser 2)"
            raise ValueError(Message(f"The files {sources} differ. ", message_of(error))) from None
    return total


def _check_usable(normalizer: Fitted, options: Namespace) -> None:
    """Raise if any group has no valid pixel, or if the normaliser to save could not be applied."""
    if isinstance(normalizer, GroupedNormalizer):
        members = {f"Group {label!r}: ": one for label, one in normalizer.normalizers_.items()}
    else:
        members = {"": normalizer}

    for prefix, member in members.items():
        if not member.n_pixels_seen_.any():
            flags = "--mask, --nodata" if options.mask else "--nodata"
            raise ValueError(
                f"{prefix}There is no valid pixel. Check {flags} and the files' own nodata."
            )
        if options.output:
            try:
                plan_of(member)
            except ValueError as error:
                raise ValueError(Message("Nothing is saved. ", prefix, message_of(error))) from None


def _prepare_for_use(normalizer: Fitted, has_volumes: bool) -> None:
    """Replace the two parameters that were set only for this fit."""
    members = [normalizer]
    if isinstance(normalizer, GroupedNormalizer):
        members = [normalizer.normalizer, *normalizer.normalizers_.values()]
    # --on-mismatch speaks of these files, and not of those that the normaliser will meet.
    for member in members:
        member.set_params(layout="NCDHW" if has_volumes else "NCHW", on_mismatch="raise")


def _save(normalizer: Fitted, path: Path) -> None:
    """Save a normaliser with joblib or as JSON, as the path's suffix says."""
    if path.suffix.lower() == ".joblib":
        with atomic_write(path) as file:
            joblib.dump(normalizer, file)
    else:
        save(normalizer, path)


def _standard_errors(total: ZNormalizer, images: list[ZNormalizer], n_listed: int) -> Figures:
    """Estimate the standard errors of the mean and the std of a sample of ``n_listed`` files.

    ``images`` has a normaliser for each sampled image, and ``total`` is their merge. The mean and
    the variance are each a ratio of two sums over images, so this is the usual error of a ratio
    estimator, for sampling without replacement.
    """
    n_images = len(images)
    if n_images == n_listed:
        correction = 0.0  # Every file was measured.
    elif n_images == 1:
        correction = np.nan  # One image says nothing of how images vary.
    else:
        correction = np.sqrt((1 - n_images / n_listed) * n_images / (n_images - 1))

    def of_each_image(attribute: str) -> np.ndarray:
        """Return (images, channels). Grey counts for each channel, and no valid pixel as 0."""
        rows = [np.broadcast_to(getattr(image, attribute), total.mean_.shape) for image in images]
        return np.nan_to_num(rows)

    shares = of_each_image("n_pixels_seen_") / total.n_pixels_seen_
    mean_residuals = of_each_image("mean_") - total.mean_
    variance_residuals = of_each_image("var_") + mean_residuals**2 - total.var_
    mean_error = correction * np.linalg.norm(shares * mean_residuals, axis=0)
    variance_error = correction * np.linalg.norm(shares * variance_residuals, axis=0)
    # A small change in the variance changes its square root by 1 / (2 * std) as much.
    return {"mean": mean_error, "std": variance_error / (2 * total.scale_)}

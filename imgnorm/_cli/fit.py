"""``imgnorm fit``."""

import json
import math
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._cli import cluster, report
from imgnorm._cli.files import (
    SUFFIXES,
    check_spares_inputs,
    check_suffix,
    check_writable,
    require_extra,
    save_normalizer,
)
from imgnorm._cli.messages import counted, printable, progress_bar
from imgnorm._cli.report import scales_of
from imgnorm._cli.summary import Account
from imgnorm._core.messages import warn
from imgnorm._io import Inspection, masks_of


def run(
    *,
    paths: list[str],
    output: str | None,
    max_value: float | str | None,
    nodata: float | None,
    skip_errors: bool,
    max_bytes: int,
    as_json: bool,
    plot: str | None,
    scheduler: str | None,
    mask: str | None,
    sample: int | None,
    seed: int | None,
    percentiles: list[float] | None,
    **reading: Any,
) -> str:
    saved, picture = (Path(path).expanduser() if path else None for path in (output, plot))
    if saved:
        check_suffix(saved, "-o", SUFFIXES)
        check_writable(saved)
    if picture:
        require_extra("plot", "matplotlib", "--plot")
        check_suffix(picture, "--plot", (".png", ".pdf", ".svg"))
        check_writable(picture)
    if scheduler:
        require_extra("dask", "distributed", "--scheduler")
    on_error: Any = "skip" if skip_errors else "raise"
    listed = ImageFiles(paths, max_bytes=max_bytes, on_error=on_error, **reading)
    files = listed if sample is None else listed.sample(sample, seed or 0)
    masks = None if mask is None else masks_of(files, mask)
    inputs = chain(listed._every_file(), masks.paths if masks else ())
    check_spares_inputs(filter(None, (saved, picture)), inputs)

    clip = None if percentiles is None else (percentiles[0], percentiles[1])
    # A picture is a volume of one slice, so this layout takes whatever the files turn out to be.
    normalizer = ZNormalizer(
        layout="NCDHW", max_value=max_value, nodata=nodata, clip_percentiles=clip
    )
    account, inspection = Account(each_image=sample is not None), Inspection(files)
    with progress_bar("Fitting", len(files)) as bar:
        if scheduler:
            statistics = cluster.measure(normalizer, files, masks, account, bar.update, scheduler)
            cluster.show_probes(inspection, files)
        else:
            statistics = account.measure(normalizer, files, masks, bar.update, inspection.see)
    inspection.finish()
    if not statistics.n_images:
        raise ValueError(f"No image could be read: {len(files.skipped):,} skipped.")
    if not account.has_volumes:
        normalizer.set_params(layout="NCHW")
    normalizer._replace_fitted(normalizer._state_for(statistics))
    _check_found_pixels(normalizer, masks is not None)

    errors = {} if sample is None else account.standard_errors(normalizer, len(listed))
    scales = scales_of(normalizer, account.pixel_type)
    if saved:
        save_normalizer(normalizer, saved)
    if picture:
        from imgnorm._cli.plot import draw

        draw(normalizer, files, masks, scales, picture)
    if as_json:
        return json.dumps(_as_record(normalizer, files, account, errors), allow_nan=False)
    heading = (
        counted(normalizer.n_samples_seen_, "image")
        + ("" if sample is None else f" sampled from {len(listed):,}")
        + f", {counted(normalizer.n_features_in_, 'channel')}, "
        + (account.pixel_type or "mixed types")
        + (f"; {len(files.skipped):,} skipped" if skip_errors else "")
    )
    read = "\n".join([heading, *account.lines(), *_left_out(files)])
    return report.paragraphs(read, *report.statistics(normalizer, scales, errors))


def _check_found_pixels(normalizer: ZNormalizer, has_masks: bool) -> None:
    empty = np.flatnonzero(normalizer.n_pixels_seen_ == 0).tolist()
    if len(empty) == normalizer.n_features_in_:
        flags = "--mask, --nodata" if has_masks else "--nodata"
        raise ValueError(f"There is no valid pixel. Check {flags}, and the files' own nodata.")
    if empty:
        warn(f"Channel(s) {empty} had no valid pixel, so this normaliser cannot be applied.")


def _left_out(files: ImageFiles) -> list[str]:
    if not files.left_out:
        return []
    example = printable(files.left_out[0])
    return [f"  {counted(len(files.left_out), 'other file')} left out, such as {example}"]


def _as_record(
    normalizer: ZNormalizer, files: ImageFiles, account: Account, errors: dict[str, np.ndarray]
) -> dict[str, Any]:
    def numbers(values: np.ndarray) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in values.tolist()]

    bounds = ("low", "high") if normalizer.clip_percentiles else ()
    return {
        "images": normalizer.n_samples_seen_,
        "skipped": len(files.skipped),
        "max_value": normalizer.max_value,
        "mean": numbers(normalizer.mean_),
        "std": numbers(normalizer.std_),
        **{f"{name}_error": numbers(values) for name, values in errors.items()},
        **{name: numbers(getattr(normalizer, f"{name}_")) for name in bounds},
        "min": numbers(normalizer.data_min_),
        "max": numbers(normalizer.data_max_),
        "valid_pixels": numbers(normalizer.n_pixels_seen_),
        "skipped_paths": files.skipped,
        "read": [{"files": count, **form._asdict()} for form, count in account.forms.most_common()],
        "left_out": files.left_out,
    }

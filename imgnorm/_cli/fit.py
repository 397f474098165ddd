"""``imgnorm fit``."""

import json
import math
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from imgnorm import ImageFiles, ZNormalizer
from imgnorm._cli import checks, cluster, normalizers, report
from imgnorm._cli.messages import counted, wants_progress
from imgnorm._cli.scales import scales_of
from imgnorm._core.warnings import warn
from imgnorm._formats.images import decode_files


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
) -> str:
    saved, picture = (Path(path).expanduser() if path else None for path in (output, plot))
    if saved:
        checks.check_suffix(saved, "-o", normalizers.SUFFIXES)
        checks.check_writable(saved)
    if picture:
        checks.require_extra("plot", "matplotlib", "--plot")
        checks.check_suffix(picture, "--plot", (".png", ".pdf", ".svg"))
        checks.check_writable(picture)
    if scheduler:
        checks.require_extra("dask", "distributed", "--scheduler")
    files = ImageFiles(paths, max_bytes=max_bytes, on_error="skip" if skip_errors else "raise")
    checks.check_spares_inputs(filter(None, (saved, picture)), files.paths)

    normalizer = ZNormalizer(max_value=max_value, nodata=nodata)
    if scheduler:
        cluster.fit(normalizer, files, scheduler)
    else:
        # Not fit, whose complaints of having found nothing are about arrays and weights.
        normalizer.set_params(verbose=wants_progress()).partial_fit(files).set_params(verbose=False)
    _check_found_pixels(normalizer, files)

    pixel_type = _pixel_type(normalizer, files)
    scales = scales_of(normalizer, pixel_type)
    if saved:
        normalizers.save_normalizer(normalizer, saved)
    if picture:
        from imgnorm._cli.plot import draw

        draw(normalizer, files, scales, picture)
    if as_json:
        return json.dumps(_as_record(normalizer, files), allow_nan=False)
    heading = (
        f"{counted(normalizer.n_samples_seen_, 'image')}, "
        f"{counted(normalizer.n_features_in_, 'channel')}, {pixel_type or 'mixed types'}"
        + (f"; {len(files.skipped):,} skipped" if skip_errors else "")
    )
    return report.paragraphs(heading, *report.statistics(normalizer, scales))


def _check_found_pixels(normalizer: ZNormalizer, files: ImageFiles) -> None:
    if not hasattr(normalizer, "mean_"):
        raise ValueError(f"No image could be read: {len(files.skipped):,} skipped.")
    empty = np.flatnonzero(normalizer.n_pixels_seen_ == 0).tolist()
    if len(empty) == normalizer.n_features_in_:
        raise ValueError("There is no valid pixel. Check --nodata, and the files' own nodata.")
    if empty:
        warn(f"Channel(s) {empty} had no valid pixel, so this normaliser cannot be applied.")


def _pixel_type(normalizer: ZNormalizer, files: ImageFiles) -> str | None:
    """The files' type, unless they have several. A normaliser keeps the depth but not the sign."""
    if len(normalizer._statistics.depths) > 1:
        return None
    skipped = set(files.skipped)
    first = next(path for path in files.paths if path not in skipped)
    with closing(decode_files(files._subset([first]), 1, piecewise=True)) as decoded:
        _, image = next(decoded)
    if image is None or (image.dtype.kind == "u" and (normalizer.data_min_ < 0).any()):
        return None
    return image.dtype.name


def _as_record(normalizer: ZNormalizer, files: ImageFiles) -> dict[str, Any]:
    def numbers(values: np.ndarray) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in values.tolist()]

    return {
        "images": normalizer.n_samples_seen_,
        "skipped": len(files.skipped),
        "max_value": normalizer.max_value,
        "mean": numbers(normalizer.mean_),
        "std": numbers(normalizer.std_),
        "min": numbers(normalizer.data_min_),
        "max": numbers(normalizer.data_max_),
        "valid_pixels": numbers(normalizer.n_pixels_seen_),
        "skipped_paths": files.skipped,
    }

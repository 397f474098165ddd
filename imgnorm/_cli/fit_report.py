"""What ``imgnorm fit`` prints: an account of the files and their statistics, as text or JSON."""

import json
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from imgnorm import GroupedNormalizer, ImageFiles, ZNormalizer
from imgnorm._cli.messages import counted, printable
from imgnorm._cli.tables import Figures, figures_of, groups_table, statistics_paragraphs
from imgnorm._io.names import common_folder, shown, within

Fitted = ZNormalizer | GroupedNormalizer

# A few subfolders may be splits, such as train and test, which the user may not have meant to
# pool. More than this are classes, and would only fill the screen.
_MAX_SUBFOLDERS = 8


class ImageKind(NamedTuple):
    """What the account says of an image. Images that agree in this share a line."""

    size: int  # The longest side, rounded up to a power of two.
    channels: int
    dtype: str
    is_volume: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: str) -> "ImageKind":
        channels, *sides = shape
        size = 2 ** (max(sides) - 1).bit_length()
        return cls(size, channels, dtype, is_volume=len(sides) > 2)


@dataclass
class FitReport:
    """The outcome of a fit."""

    options: Namespace
    normalizer: Fitted
    errors: Figures  # Standard errors, with --sample.
    files: ImageFiles
    n_listed: int  # How many files there were before any sampling.
    kinds: Counter[ImageKind]

    def as_text(self) -> str:
        dtypes = {kind.dtype for kind in self.kinds}
        pixel_type = dtypes.pop() if len(dtypes) == 1 else None
        details = [f"  {printable(line)}" for line in self._details()]
        paragraphs = ["\n".join([self._heading(pixel_type), *details])]
        if isinstance(self.normalizer, GroupedNormalizer):
            paragraphs.append(groups_table(self.normalizer))
        else:
            paragraphs += statistics_paragraphs(self.normalizer, pixel_type, self.errors)
        return "\n\n".join(paragraphs)

    def as_json(self) -> str:
        record: dict[str, object] = {
            "images": self.kinds.total(),
            "skipped": len(self.files.skipped),
            "max_value": self.options.max_value,
        }
        if self.options.stretch:
            record["stretch"] = self.options.stretch
        if isinstance(self.normalizer, GroupedNormalizer):
            record["groups"] = [
                {"group": label, "images": member.n_samples_seen_, **self._json_figures(member)}
                for label, member in self.normalizer.normalizers_.items()
            ]
        else:
            record |= self._json_figures(self.normalizer)
        record["skipped_paths"] = [shown(path) for path in self.files.skipped]
        record["read"] = [
            {"files": count, "size": kind.size, "channels": kind.channels, "dtype": kind.dtype}
            for kind, count in self._commonest_kinds_first()
        ]
        record["subfolders"] = self._count_subfolders()
        record["left_out"] = [shown(path) for path in self.files.left_out]
        return json.dumps(record, allow_nan=False)

    def _heading(self, pixel_type: str | None) -> str:
        """Return the first line, such as "12 images in 6 groups, 3 channels, uint8"."""
        heading = counted(self.kinds.total(), "image")
        if self.options.sample:
            heading += f" sampled from {self.n_listed:,}"
        if isinstance(self.normalizer, GroupedNormalizer):
            heading += f" in {counted(len(self.normalizer.groups_), 'group')}"
        heading += f", {counted(self.normalizer.n_features_in_, 'channel')}"
        heading += f", {pixel_type or 'mixed types'}"
        if self.options.skip_errors:
            heading += f"; {len(self.files.skipped):,} skipped"
        return heading

    def _details(self) -> Iterator[str]:
        """Yield a line for each kind of image, for each subfolder, and for the files left out."""
        for kind, count in self._commonest_kinds_first():
            channels = counted(kind.channels, "channel")
            yield f"{count:,} of up to {kind.size:,} pixels a side, {channels}, {kind.dtype}"
        for folder, count in self._count_subfolders().items():
            yield f"{count:,} in {folder}"
        left_out = self.files.left_out
        if left_out:
            yield f"{counted(len(left_out), 'other file')} left out, such as {shown(left_out[0])}"

    def _commonest_kinds_first(self) -> list[tuple[ImageKind, int]]:
        """Return each kind with its count. Ties are sorted, since threads read in any order."""
        by_kind = sorted(self.kinds.items())
        return sorted(by_kind, key=lambda item: item[1], reverse=True)

    def _count_subfolders(self) -> dict[str, int]:
        """Count the images that were read in each top subfolder, unless there are too many."""
        skipped = set(self.files.skipped)
        paths = [shown(path) for path in self.files.paths if path not in skipped]
        root = common_folder(paths)
        counts: Counter[str] = Counter()
        for path in paths:
            subfolder, slash, _ = within(root, path).partition("/")
            if slash:
                counts[root + subfolder] += 1
        if len(counts) > _MAX_SUBFOLDERS:
            return {}
        return dict(sorted(counts.items()))

    def _json_figures(self, normalizer: ZNormalizer) -> dict[str, list[float | None]]:
        """Return a normaliser's figures as lists, with None for NaN, which JSON lacks."""
        figures = {**figures_of(normalizer), "valid_pixels": normalizer.n_pixels_seen_}
        for name, values in self.errors.items():
            figures[f"{name}_error"] = values

        lists = {}
        for name, values in figures.items():
            numbers = np.asarray(values).tolist()
            lists[name] = [number if math.isfinite(number) else None for number in numbers]
        return lists

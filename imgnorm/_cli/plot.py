"""The picture that ``fit --plot`` draws. Importing this needs matplotlib."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from imgnorm import GroupedNormalizer, ImageFiles, ZNormalizer
from imgnorm._cli.messages import counted, printable
from imgnorm._core.arrays import as_held_by
from imgnorm._core.formula import Options
from imgnorm._core.units import Units
from imgnorm._formats.atomic import atomic_write
from imgnorm._io import Declared, Decoded, decode_files, oriented_like
from imgnorm._io.names import shown

Fitted = ZNormalizer | GroupedNormalizer
Item = TypeVar("Item")

_N_THUMBNAILS = 6
_N_BINS = 128
_MAX_LEGEND_ENTRIES = 10
_SHOWN_STDS = 2.5
_MAX_PANELS, _MAX_LABELS = 8, 60
_UNITS = {False: "in the files' units", True: "in 0..1"}

_MAX_IMAGES = 48
_VALUES_PER_IMAGE = 200_000


class Sample(NamedTuple):
    """Evenly spaced pixels of one file, in the normaliser's units. NaN is missing."""

    path: str
    pieces: list[np.ndarray]  # Several, for a volume or a file that is too large to decode whole.
    weight: int  # How many of the file's pixels each stands for.
    divisor: float  # What its values have been divided by.


def draw(normalizer: Fitted, files: ImageFiles, masks: ImageFiles | None, path: Path) -> None:
    figure = Figure(figsize=(12, 8.5), layout="constrained")  # pyplot would look for a display.
    if isinstance(normalizer, GroupedNormalizer):
        _draw_groups(figure, normalizer)
    else:
        _draw_pixels(figure, normalizer, list(_samples(normalizer, files, masks)))
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def _draw_groups(figure: Figure, normalizer: GroupedNormalizer) -> None:
    members, n_channels = normalizer.normalizers_.values(), normalizer.n_features_in_
    rows, n_shown = np.arange(len(members)), min(n_channels, _MAX_PANELS)
    means, stds, lowest, highest = (
        np.transpose([getattr(member, name) for member in members])
        for name in ("mean_", "std_", "data_min_", "data_max_")
    )
    panels = figure.subplots(1, n_shown, sharey=True, squeeze=False)[0]
    for c, (axes, colour) in enumerate(zip(panels, _colours(n_shown), strict=True)):
        axes.hlines(rows, lowest[c], highest[c], "0.7", linewidth=0.8)
        axes.errorbar(means[c], rows, xerr=stds[c], fmt="o", color=colour, markersize=4)
        axes.set_title(f"channel {c}")
    named = _spread_out(range(len(members)), _MAX_LABELS)
    labels = [_drawable(str(normalizer.groups_[row])) for row in named]
    panels[0].set_yticks(named, labels, parse_math=False)
    panels[0].set_ylim(len(members) - 0.5, -0.5)
    figure.set_figheight(2 + 0.25 * len(named))
    some = f", in {n_shown} of {n_channels} channels" if n_shown < n_channels else ""
    figure.suptitle(f"Mean ± std, and min to max, of {counted(len(members), 'group')}{some}")
    is_divided = normalizer.normalizer.max_value is not None
    figure.supxlabel(f"value, {_UNITS[is_divided]}", fontsize="medium")


def _drawable(text: str) -> str:
    """The ends of it, with escapes for the letters that the font lacks."""
    font = get_font(findfont(FontProperties()))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in printable(text))
    return text if len(text) <= 25 else f"{text[:12]}…{text[-12:]}"


def _draw_pixels(figure: Figure, normalizer: ZNormalizer, samples: list[Sample]) -> None:
    images = counted(normalizer.n_samples_seen_, "image")
    figure.suptitle(f"Pixels sampled from {len(samples)} of {images}")
    halves = figure.add_gridspec(2, 1)
    top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    _draw_histograms(top.add_subplot(121), top.add_subplot(122), normalizer, samples)

    chosen = _spread_out(samples, _N_THUMBNAILS)
    grid = bottom.subplots(2, len(chosen), squeeze=False)
    for (before, after), sample in zip(grid.T, chosen, strict=True):
        _draw_thumbnails(before, after, normalizer, sample)
    grid[0, 0].set_ylabel("Before\n(min to max)")
    grid[1, 0].set_ylabel(f"After\n(-{_SHOWN_STDS} to {_SHOWN_STDS})")
    n_channels = normalizer.n_features_in_
    bands = "" if n_channels in (1, 3) else "Channels 0, 1 and 2 as RGB. "
    bands = "Channel 0. " if n_channels == 2 else bands
    bottom.supxlabel(f"{bands}Any missing pixels are magenta.", fontsize="small")


def _draw_histograms(
    before: Axes, after: Axes, normalizer: ZNormalizer, samples: list[Sample]
) -> None:
    divisor, *others = {sample.divisor for sample in samples}
    n_channels, factor = normalizer.n_features_in_, 1 if others else divisor
    for channel, colour in enumerate(_colours(n_channels)):
        counts, edges = _histogram(samples, channel, factor)
        if not counts.any():
            continue
        normalised = (edges - normalizer.mean_[channel]) / normalizer.scale_[channel]
        for axes, bins in ((before, edges * factor), (after, normalised)):
            density = counts / counts.sum() / np.diff(bins)
            axes.stairs(density, bins, color=colour, label=f"channel {channel}")
    before.set(title="Before", xlabel=f"value, {_UNITS[bool(others)]}", ylabel="density")
    after.set(title="After", xlabel="(value - mean) / std")
    if n_channels > _MAX_LEGEND_ENTRIES:
        key = ScalarMappable(Normalize(0, n_channels - 1), "viridis")
        after.figure.colorbar(key, ax=after, label="channel")
    elif after.has_data():
        after.legend(frameon=False, fontsize="small")


def _histogram(samples: list[Sample], channel: int, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Each sampled pixel counts for those that it stands for."""
    pieces = [(piece[channel].ravel(), each.weight) for each in samples for piece in each.pieces]
    values = np.concatenate([piece for piece, _ in pieces])
    weights = np.concatenate([np.full(len(piece), weight) for piece, weight in pieces])
    valid = ~np.isnan(values)
    values, weights = values[valid] * factor, weights[valid]
    if len(values) == 0:
        return values, values
    low, high = values.min(), values.max()
    edges = np.histogram_bin_edges(values, _N_BINS)
    if np.allclose(values, np.rint(values), rtol=0):
        # Bins that held unequal numbers of integers would draw a comb.
        width = np.ceil((high - low + 1) / _N_BINS)
        edges = low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1)
    return np.histogram(values, edges, weights=weights)[0], edges / factor


def _colours(n_channels: int) -> list:
    if n_channels == 3:
        return ["tab:red", "tab:green", "tab:blue"]
    if n_channels <= _MAX_LEGEND_ENTRIES:
        return [f"C{channel}" for channel in range(n_channels)]
    return list(colormaps["viridis"](np.linspace(0, 1, n_channels)))


def _draw_thumbnails(before: Axes, after: Axes, normalizer: ZNormalizer, sample: Sample) -> None:
    bands = [0, 1, 2] if normalizer.n_features_in_ >= 3 else [0, 0, 0]
    fullest = max(sample.pieces, key=lambda piece: np.isfinite(piece).sum())
    image = np.moveaxis(fullest[bands], 0, -1)
    # One range for all the channels, so that the colours are the file's own.
    low = np.fmin.reduce(normalizer.data_min_[bands])
    span = np.fmax.reduce(normalizer.data_max_[bands]) - low
    _show(before, (image - low) / (span or 1))
    normalised = (image - normalizer.mean_[bands]) / normalizer.scale_[bands]
    _show(after, 0.5 + normalised / (2 * _SHOWN_STDS))
    name = _drawable(Path(shown(sample.path)).name)
    part = " (part)" if len(sample.pieces) > 1 else ""
    before.set_title(name + part, fontsize="small", parse_math=False)


def _show(axes: Axes, rgb: np.ndarray) -> None:
    missing = np.isnan(rgb).any(axis=-1, keepdims=True)
    axes.imshow(np.where(missing, (1, 0, 1), rgb.clip(0, 1)))
    axes.set(xticks=[], yticks=[])


def _samples(
    normalizer: ZNormalizer, files: ImageFiles, masks: ImageFiles | None
) -> Iterator[Sample]:
    """From files that are spread evenly through the list."""
    skipped = set(files.skipped)
    readable = [index for index, path in enumerate(files.paths) if path not in skipped]
    chosen = _spread_out(readable, _MAX_IMAGES)
    quiet = Options(on_mismatch="ignore")  # The fit has said it all.
    read = partial(decode_files, n_threads=1, piecewise=masks is None, order=chosen, options=quiet)
    own_masks = read(masks) if masks else [("", np.array(True), Declared())] * len(chosen)
    for (path, image, declared), (name, mask, own) in zip(read(files), own_masks, strict=True):
        if image is None or not isinstance(mask, np.ndarray):
            continue
        valid = oriented_like(mask, own, declared, name)
        n_axes, planes = len(image.shape) - 1, []
        step = math.ceil((math.prod(image.shape) / _VALUES_PER_IMAGE) ** (1 / n_axes))
        units = Units(normalizer.max_value).declaring(declared.max_value)
        divisor = units.divisor(image.dtype.name)
        if isinstance(image, np.ndarray):
            pieces: Iterable[Decoded] = [Decoded(image, declared)]
        else:
            pieces = image.decoded(lambda action: None)
        for pixels, said, _ in pieces:
            unused = ~valid if said.valid is None else ~(valid & said.valid)
            pixels = np.ma.masked_where(np.broadcast_to(unused, pixels.shape), pixels, copy=False)
            planes += [_as_floats(normalizer, each) / divisor for each in _planes(pixels, step)]
        yield Sample(path, planes, step**n_axes, divisor)


def _planes(image: np.ndarray, step: int) -> list[np.ndarray]:
    """A volume's slices start from the middle, which makes the best thumbnail."""
    volume = image if image.ndim == 4 else image[:, None]
    depth = volume.shape[1]
    return [volume[:, (depth // 2 + n) % depth, ::step, ::step] for n in range(0, depth, step)]


def _spread_out(items: Sequence[Item], limit: int) -> list[Item]:
    positions = np.linspace(0, len(items) - 1, min(limit, len(items)))
    return [items[round(position)] for position in positions]


def _as_floats(normalizer: ZNormalizer, piece: np.ndarray) -> np.ndarray:
    values, nodata = np.ma.filled(piece.astype(np.float64), np.nan), normalizer.nodata
    for marker in nodata if isinstance(nodata, Sequence) else [nodata]:
        values[np.ma.getdata(piece) == as_held_by(piece.dtype.name, marker)] = np.nan
    # A grey file among colour ones counts as RGB.
    return np.broadcast_to(values, (normalizer.n_features_in_, *values.shape[1:]))

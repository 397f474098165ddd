"""Drawing the picture of ``fit --plot``. Importing this needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from imgnorm import FixedNormalizer, GroupedNormalizer, ImageFiles, ZNormalizer
from imgnorm._cli.fit_report import Fitted
from imgnorm._cli.messages import counted, escaped, printable
from imgnorm._cli.plot_samples import Sample, evenly_spaced, read_samples
from imgnorm._formats.atomic import atomic_write
from imgnorm._io.names import shown

# As many of each thing as stay readable on one page.
_N_THUMBNAILS = 6
_N_BINS = 128
_MAX_PANELS = 8
_MAX_GROUP_LABELS = 60
_MAX_LABEL_LENGTH = 25

_MAX_LEGEND_ENTRIES = 10  # matplotlib's cycle has ten colours.
_SHOWN_STDS = 2.5  # A thumbnail spans this much each way, which holds 99% of normal values.
_MAGENTA = (1, 0, 1)  # For missing pixels, since it is rare in real images.


def draw(normalizer: Fitted, files: ImageFiles, masks: ImageFiles | None, path: Path) -> None:
    """Draw what was fitted, and save it in the format that the path's suffix names."""
    figure = Figure(figsize=(12, 8.5), layout="constrained")  # pyplot would look for a display.
    if isinstance(normalizer, GroupedNormalizer):
        _draw_groups(figure, normalizer)
    else:
        _draw_pixels(figure, normalizer, read_samples(normalizer, files, masks))
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def _draw_groups(figure: Figure, normalizer: GroupedNormalizer) -> None:
    """Draw a panel for each channel, with a row for each group's mean, std and range."""
    members = list(normalizer.normalizers_.values())
    rows = range(len(members))
    n_channels = normalizer.n_features_in_
    n_panels = min(n_channels, _MAX_PANELS)

    panels = figure.subplots(1, n_panels, sharey=True, squeeze=False)[0]
    for channel, colour in enumerate(_channel_colours(n_panels)):
        means = [member.mean_[channel] for member in members]
        stds = [member.std_[channel] for member in members]
        lowest = [member.data_min_[channel] for member in members]
        highest = [member.data_max_[channel] for member in members]
        axes = panels[channel]
        axes.hlines(rows, lowest, highest, colors="0.7", linewidth=0.8)
        axes.errorbar(means, rows, xerr=stds, fmt="o", color=colour, markersize=4)
        axes.set_title(f"channel {channel}")

    labelled_rows = evenly_spaced(rows, _MAX_GROUP_LABELS)
    labels = [_as_label(str(normalizer.groups_[row])) for row in labelled_rows]
    panels[0].set_yticks(labelled_rows, labels, parse_math=False)
    panels[0].set_ylim(len(members) - 0.5, -0.5)  # The first group is at the top.
    figure.set_figheight(2 + 0.25 * len(labels))

    title = f"Mean ± std, and min to max, of {counted(len(members), 'group')}"
    if n_panels < n_channels:
        title += f", in {n_panels} of {n_channels} channels"
    figure.suptitle(title)
    is_divided = normalizer.normalizer.max_value is not None
    label = _value_axis_label(is_divided)
    if normalizer.normalizer.stretch is not None:
        label = f"{normalizer.normalizer.stretch} of the {label}"
    figure.supxlabel(label, fontsize="medium")


def _draw_pixels(figure: Figure, normalizer: ZNormalizer, samples: list[Sample]) -> None:
    """Draw histograms above and thumbnails below, each before and after normalising."""
    images = counted(normalizer.n_samples_seen_, "image")
    figure.suptitle(f"Pixels sampled from {len(samples)} of {images}")
    halves = figure.add_gridspec(2, 1)
    top = figure.add_subfigure(halves[0])
    bottom = figure.add_subfigure(halves[1])
    _draw_histograms(top.add_subplot(121), top.add_subplot(122), normalizer, samples)

    chosen = evenly_spaced(samples, _N_THUMBNAILS)
    grid = bottom.subplots(2, len(chosen), squeeze=False)
    for (before, after), sample in zip(grid.T, chosen, strict=True):
        _draw_thumbnails(before, after, normalizer, sample)
    grid[0, 0].set_ylabel("Before\n(min to max)")
    grid[1, 0].set_ylabel(f"After\n(-{_SHOWN_STDS} to {_SHOWN_STDS})")

    caption = "Any missing pixels are magenta."
    if normalizer.n_features_in_ == 2:
        caption = f"Channel 0. {caption}"
    elif normalizer.n_features_in_ > 3:
        caption = f"Channels 0, 1 and 2 as RGB. {caption}"
    bottom.supxlabel(caption, fontsize="small")


def _draw_histograms(
    before: Axes, after: Axes, normalizer: ZNormalizer, samples: list[Sample]
) -> None:
    """Draw each channel's histogram twice: over the pixels' values, and over their z-scores."""
    # Files that were divided by different numbers have no common units but 0..1.
    divisors = {sample.divisor for sample in samples}
    has_mixed_units = len(divisors) > 1
    factor = 1 if has_mixed_units else divisors.pop()

    n_channels = normalizer.n_features_in_
    for channel, colour in enumerate(_channel_colours(n_channels)):
        values, weights = _valid_values(samples, channel)
        if len(values) == 0:
            continue
        counts, edges = np.histogram(values * factor, _bin_edges(values * factor), weights=weights)
        _draw_histogram(before, counts, edges, channel, colour)
        edges = edges / factor
        if normalizer.stretch is not None:  # A curve needs bins of its own.
            counts, edges = np.histogram(_stretched(values, normalizer), _N_BINS, weights=weights)
        z_scores = (edges - normalizer.mean_[channel]) / normalizer.scale_[channel]
        _draw_histogram(after, counts, z_scores, channel, colour)

    before.set(title="Before", xlabel=_value_axis_label(has_mixed_units), ylabel="density")
    value = "value" if normalizer.stretch is None else f"{normalizer.stretch}(value)"
    after.set(title="After", xlabel=f"({value} - mean) / std")
    if n_channels > _MAX_LEGEND_ENTRIES:
        key = ScalarMappable(Normalize(0, n_channels - 1), "viridis")
        after.figure.colorbar(key, ax=after, label="channel")
    elif after.has_data():
        after.legend(frameon=False, fontsize="small")


def _draw_histogram(
    axes: Axes, counts: np.ndarray, edges: np.ndarray, channel: int, colour: object
) -> None:
    density = counts / counts.sum() / np.diff(edges)
    axes.stairs(density, edges, color=colour, label=f"channel {channel}")


def _stretched(values: np.ndarray, normalizer: ZNormalizer, *, inverse: bool = False) -> np.ndarray:
    """Apply or undo any stretch, which on the command line is the same for every channel."""
    if normalizer.stretch is None:
        return values
    curve = FixedNormalizer(stretch=normalizer.stretch, layout="NC", on_mismatch="ignore")
    function = curve.inverse_transform if inverse else curve.transform
    return function(values.reshape(-1, 1)).reshape(values.shape)


def _valid_values(samples: list[Sample], channel: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a channel's sampled values without NaN, and how many pixels each stands for."""
    values = []
    weights = []
    for sample in samples:
        for plane in sample.planes:
            valid = plane[channel][~np.isnan(plane[channel])]
            values.append(valid)
            weights.append(np.full(len(valid), sample.weight))
    return np.concatenate(values), np.concatenate(weights)


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Choose the edges of a histogram's bins.

    For whole numbers, every bin gets equally many of them, or the histogram would look like a comb.
    """
    if not np.allclose(values, np.rint(values), rtol=0):
        return np.histogram_bin_edges(values, _N_BINS)
    n_levels = values.max() - values.min() + 1
    width = np.ceil(n_levels / _N_BINS)
    n_bins = np.ceil(n_levels / width)
    return values.min() - 0.5 + width * np.arange(n_bins + 1)


def _draw_thumbnails(before: Axes, after: Axes, normalizer: ZNormalizer, sample: Sample) -> None:
    """Draw the plane of a sample that has the most valid pixels, as it is and as normalised."""
    channels = [0, 1, 2] if normalizer.n_features_in_ >= 3 else [0, 0, 0]
    plane = max(sample.planes, key=lambda plane: np.isfinite(plane).sum())
    image = np.moveaxis(plane[channels], 0, -1)

    # All the channels share one range, so that the colours stay those of the file.
    low = np.fmin.reduce(_stretched(normalizer.data_min_[channels], normalizer, inverse=True))
    high = np.fmax.reduce(_stretched(normalizer.data_max_[channels], normalizer, inverse=True))
    span = high - low if high > low else 1
    _draw_image(before, (image - low) / span)
    centred = _stretched(image, normalizer) - normalizer.mean_[channels]
    z_scores = centred / normalizer.scale_[channels]
    _draw_image(after, 0.5 + z_scores / (2 * _SHOWN_STDS))

    title = _as_label(Path(shown(sample.path)).name)
    if len(sample.planes) > 1:
        title += " (part)"
    before.set_title(title, fontsize="small", parse_math=False)


def _draw_image(axes: Axes, rgb: np.ndarray) -> None:
    """Draw (H, W, 3) values clipped to 0..1, with magenta where any channel is NaN."""
    missing = np.isnan(rgb).any(axis=-1, keepdims=True)
    axes.imshow(np.where(missing, _MAGENTA, rgb.clip(0, 1)))
    axes.set(xticks=[], yticks=[])


def _channel_colours(n_channels: int) -> list:
    """Return a colour for each channel: RGB for three, distinct ones for a few, else a gradient."""
    if n_channels == 3:
        return ["tab:red", "tab:green", "tab:blue"]
    if n_channels <= _MAX_LEGEND_ENTRIES:
        return [f"C{channel}" for channel in range(n_channels)]
    return list(colormaps["viridis"](np.linspace(0, 1, n_channels)))


def _value_axis_label(is_in_unit_range: bool) -> str:
    return "value, in 0..1" if is_in_unit_range else "value, in the files' units"


def _as_label(name: str) -> str:
    """Fit a name into a label: escape the letters that the font lacks, and cut out the middle."""
    font = get_font(findfont(FontProperties()))
    label = ""
    for letter in printable(name):
        label += letter if font.get_char_index(ord(letter)) else escaped(letter)
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    half = _MAX_LABEL_LENGTH // 2
    return f"{label[:half]}…{label[-half:]}"

"""The chart in the README."""

from matplotlib.figure import Figure

from benchmarks.contests import Work

COLOURS = {"imgnorm": "#1565c0", "limit": "#d7dde3", "copy": "#d7dde3"}


def draw(works: list[Work], path: str) -> None:
    chosen = [work for work in works if "uint8" in work.name and "256" in work.name]
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(chosen)), chosen, strict=True):
        names = sorted(work.timings, key=work.timings.__getitem__, reverse=True)
        rates = [256 / work.timings[name].median / 1000 for name in names]
        limit = "a plain read" if "fit" in work.name else "a streaming copy"
        labels = [{"limit": limit, "copy": "a plain copy"}.get(name, name) for name in names]
        bars = axes.barh(labels, rates, color=[COLOURS.get(name, "#8a949e") for name in names])
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(work.name.replace("`", "").rpartition(",")[0], loc="left", fontsize=11)
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Thousands of 3×224×224 images a second, in batches of 256", fontsize=10)
    figure.savefig(path, dpi=130)

"""``make bench``: prints Markdown tables, with each missed target in bold."""

import argparse

from benchmarks import (
    accuracy,
    chart,
    contests,
    curves,
    folders,
    groups,
    percentiles,
    small_calls,
    startup,
)
from benchmarks.timing import describe_machine

PARTS = {
    "headline": contests.headline,
    "gain": contests.sources_of_the_gain,
    "percentiles": percentiles.percentiles,
    "curves": curves.curves,
    "cliffs": contests.cliffs,
    "features": contests.features,
    "small": small_calls.small_calls,
    "folders": folders.folders,
    "groups": groups.groups,
    "startup": startup.startup,
    "accuracy": accuracy.accuracy,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--chart", metavar="PNG", help="draw the headline results")
arguments = parser.parse_args()

print(
    describe_machine(
        "torch", "torchvision", "albumentations", "kornia", "opencv-python-headless", "scikit-learn"
    )
)
for name in arguments.only:
    results = PARTS[name]()
    if name == "headline" and arguments.chart:
        chart.draw(results, arguments.chart)

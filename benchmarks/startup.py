"""Importing, and the first call, in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.timing import print_table

TARGETS = {"cold": 3, "cached": 1}
SCRIPT = """
import time
import numpy, sklearn.base
X = numpy.zeros((2, 3, 224, 224), "uint8")
start = time.perf_counter()
import imgnorm
imgnorm.ZNormalizer  # the first use imports the rest
imported = time.perf_counter()
imgnorm.{call}(X)
print(imported - start, time.perf_counter() - imported)
"""


def measure(call: str, cache: str) -> list[float]:
    command = [sys.executable, "-c", SCRIPT.format(call=call)]
    output = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    return [float(seconds) for seconds in output.split()]


def startup() -> None:
    rows = []
    for name, call in [
        ("transform", "ImageNetNormalizer().transform"),
        ("fit", "ZNormalizer().fit"),
    ]:
        runs: dict[str, list[list[float]]] = {"cold": [], "cached": []}
        for _ in range(5):
            with tempfile.TemporaryDirectory() as cache:
                for seconds in runs.values():
                    seconds.append(measure(call, cache))
        for state, seconds in runs.items():
            importing, calling = map(statistics.median, zip(*seconds, strict=True))
            figures = [f"{value:.2f}" for value in (importing, calling, importing + calling)]
            if importing + calling >= TARGETS[state]:
                figures[-1] += f" **(target {TARGETS[state]})**"
            rows.append([f"`{name}`, {state}", *figures])
    print_table(
        "Start-up, in seconds beyond importing scikit-learn",
        ["", "Import", "First call", "Both"],
        rows,
    )

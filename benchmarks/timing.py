"""Timing contenders fairly, and printing tables."""

import math
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import joblib

N_THREADS = joblib.cpu_count()
_pool = ThreadPoolExecutor(N_THREADS)


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # the interquartile range, as a share of the median

    def __str__(self) -> str:
        return f"{self.median * 1e3:.{3 if self.median < 1 else 4}g} ±{self.spread / 2:.0%}"


def race(contenders: dict[Any, Callable[[], object]], rounds: int = 9) -> dict[Any, Timing]:
    """Take turns, so that a slow spell of the machine falls on everyone."""
    samples: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            run = _holding_its_result(call)
            seconds, fastest = (
                samples[name],
                min(min(s, default=math.inf) for s in samples.values()),
            )
            if len(seconds) >= 2 and min(seconds) > max(0.15, 10 * fastest):
                continue  # two rounds say enough of one that is so far behind
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            if min(seconds, default=0) < 0.15:
                run(), run()  # not timed: memory that was given back is slow to get again
            turn = [_seconds(run)]
            while sum(turn) < 0.1:
                turn.append(_seconds(run))
            samples[name].append(statistics.median(turn))
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        timings[name] = Timing(median, (high - low) / median)
    return timings


def _holding_its_result(call: Callable[[], object]) -> Callable[[], None]:
    """As a training loop does: the last result is alive while the next is made."""
    held = [None]

    def run() -> None:
        held[0] = call()

    return run


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def on_threads(work: Callable[[slice], Any], length: int) -> list[Any]:
    """Give single-threaded code the same cores: one share of ``length`` for each."""
    n_shares = min(N_THREADS, length)
    shares = [slice(length * i // n_shares, length * (i + 1) // n_shares) for i in range(n_shares)]
    others = [_pool.submit(work, share) for share in shares[1:]]
    return [work(shares[0]), *[other.result() for other in others]]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def at_least(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f}×" + (f" **(target {target:g}×)**" if target and ratio < target else "")


def at_most(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f}×" + (f" **(target {target:g}×)**" if target and ratio > target else "")


def describe_machine(*packages: str) -> str:
    cpuinfo, processor = Path("/proc/cpuinfo"), platform.processor()
    if cpuinfo.exists():
        names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
        processor = names[0].partition(": ")[2] if names else processor
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", *packages))
    return f"{processor}, {N_THREADS} cores, Python {platform.python_version()}, {versions}"

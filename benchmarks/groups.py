"""What groups, robust statistics and the checks for mismatches cost."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from sklearn.preprocessing import RobustScaler

from benchmarks.contests import contest, pixels, rng
from benchmarks.rivals import Rival, channels_last
from benchmarks.timing import at_least, at_most, print_table, race
from imgnorm import GroupedNormalizer, ImageNetNormalizer, RobustNormalizer, ZNormalizer


def time_against(name: str, ours: Callable, other: Callable, target: float) -> list[object]:
    timings = race({"ours": ours, "other": other}, rounds=31)
    return [
        name,
        timings["ours"],
        at_most(timings["ours"].median / timings["other"].median, target),
    ]


def peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def rows() -> Iterator[list[object]]:
    X, groups = pixels(256), rng.permutation(256) % 16
    grouped, plain = GroupedNormalizer(ZNormalizer()), ZNormalizer()
    fit, transform = (partial(call, X, groups=groups) for call in (grouped.fit, grouped.transform))
    yield time_against("`fit` of 16 groups: time against none", fit, partial(plain.fit, X), 1.5)
    np.testing.assert_allclose(transform()[groups == 3].std((0, 2, 3), np.float64), 1, 1e-5)
    name = "`transform` of 16 groups: time against none"
    yield time_against(name, transform, partial(plain.transform, X), 1.5)

    def with_groups(n_groups: int) -> Callable[[], object]:
        small = pixels(4 * n_groups, shape=(3, 32, 32))
        return partial(grouped.fit_transform, small, groups=rng.permutation(len(small)) % n_groups)

    many, few = with_groups(1000), with_groups(100)
    yield time_against("1,000 groups of 4 small images: time against 100", many, few, 12)
    yield ["The same: memory against 100", "", at_most(peak_bytes(many) / peak_bytes(few), 12)]

    def robust() -> np.ndarray:
        norm = RobustNormalizer().fit(X)
        return np.stack([norm.center_, norm.scale_])

    table = channels_last(X).reshape(-1, 3)
    scaler = Rival(
        "scaler", lambda: RobustScaler().fit(table), lambda s: np.stack([s.center_, s.scale_])
    )
    timings = contest(robust, [scaler])
    speed = at_least(timings["scaler"].median / timings["imgnorm"].median, 5)
    yield ["A robust fit: speed against `RobustScaler`", timings["imgnorm"], speed]

    floats = pixels(32, "float32")
    calls = [ImageNetNormalizer(on_mismatch=choice).transform for choice in ("raise", "ignore")]
    name = "`transform` of 32 float32 images: time against no checks"
    yield time_against(name, *[partial(call, floats) for call in calls], 1.02)
    calls = [ZNormalizer(on_mismatch=choice).fit for choice in ("raise", "ignore")]
    name = "`fit` of 32 float32 images: time against no checks"
    yield time_against(name, *[partial(call, floats) for call in calls], 1.02)


def groups() -> None:
    print_table("Groups, medians and checks", ["Work", "Milliseconds", "Ratio"], rows())

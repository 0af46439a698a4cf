"""Rows of ratios. Each cell is the equivalent's time over ours, for later calls.

In some rows, the ratio of first calls from empty caches follows in brackets. Columns in lower
case are JAX and Flax, which set the target, and the others are further libraries.
"""

import collections
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from benchmarks.harness import seconds

KEY, PHILOX = jax.random.key(0), jax.random.key(0, impl="philox2x32")
KEYS = jax.random.split(KEY, 5)
MATRICES = {"tiny": (8, 32), "odd": (211, 389), "large": (1531, 2053)}
CASES = [*((size, "float32") for size in MATRICES), ("large", "bfloat16")]

Call = Callable[[], Any]
Row = tuple[str, Mapping[str, tuple[Call, Call]]]

_LEVEL = 0.95  # two copies of one program differ by about this much
_CLOSE = 0.6, 1.4  # ratios between these take more rounds


def _first_ratio(pair: tuple[Call, Call]) -> float:
    def first(call: Call) -> float:
        jax.clear_caches()
        return seconds(call)

    ratios = [first(pair[1]) / first(pair[0])]
    if ratios[0] < _CLOSE[1]:
        ratios += [first(pair[1]) / first(pair[0]) for _ in range(2)]
    return statistics.median(ratios)


def _later_ratio(pair: tuple[Call, Call]) -> float:
    for call in pair:
        seconds(call)
        seconds(call)
    # Short calls are timed in runs, as a loop would make them.
    runs = max(min(int(2e-3 / max(seconds(call) for call in pair)), 30), 1)
    ratios: list[float] = []
    end = time.perf_counter() + 1.5

    def is_close() -> bool:
        return _CLOSE[0] < statistics.median(ratios) < _CLOSE[1] and time.perf_counter() < end

    while len(ratios) < 5 or (len(ratios) < 41 and is_close()):
        times = {
            side: statistics.median(seconds(pair[side]) for _ in range(runs))
            for side in random.sample((0, 1), 2)
        }
        ratios.append(times[1] / times[0])
    return statistics.median(ratios)


def table(title: str, rows: Iterable[Row], firsts: str = "odd") -> None:
    """First calls are timed for the rows whose names contain `firsts`."""
    print(f"\n{title}: their time over ours, later (first) calls")
    found = collections.defaultdict(list)
    for name, cells in rows:
        shown = []
        for column, pair in cells.items():
            note, is_target = "", column[0].islower()
            if is_target and firsts in name:
                found["JAX or Flax, first calls"].append(
                    (first := _first_ratio(pair), name, column)
                )
                note = f" ({first:.1f})"
            ratio = _later_ratio(pair)
            found["JAX or Flax" if is_target else column].append((ratio, name, column))
            shown.append(f"{column} {ratio:.2f}{note}")
        print(f"  {name:<36}" + "".join(f"{cell:<18} " for cell in shown), flush=True)
    for peer, cells in found.items():
        slower = sorted(cell for cell in cells if cell[0] < _LEVEL)
        worst = "".join(f"; {name}, {column} {r:.2f}" for r, name, column in slower[:4])
        median = statistics.median(cell[0] for cell in cells)
        print(f"  {peer}: median {median:.2f}, {len(slower)} of {len(cells)} below {_LEVEL}{worst}")

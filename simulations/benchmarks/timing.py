"""Stopwatches. Every figure is the median of its repeats."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from simulations.common import Numbers

T = TypeVar("T")


def median(
    work: Callable[[], object], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return statistics.median(times)


def compared(ours: Callable[[], Numbers], peer: Callable[[], Numbers], repeats: int) -> Numbers:
    """Take turns, so that both sides meet the same changes in the machine's speed.

    Each side returns what it used. The ratios are the peer's use over ours, turn by turn.
    """
    turns = [(ours(), peer()) for _ in range(repeats)]
    return {
        measure: {
            "ours": _spread([a[measure] for a, _ in turns]),
            "peer": _spread([b[measure] for _, b in turns]),
            "ratio": _spread([b[measure] / a[measure] for a, b in turns]),
        }
        for measure in turns[0][0]
    }


def _spread(values: list[float]) -> Numbers:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def peak_megabytes() -> float:
    """Return this process's peak resident memory. Linux only."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Run where no earlier work counts towards the peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()

"""Stopwatches. Every figure is the median of its repeats."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from simulations.common import Numbers

T = TypeVar("T")

# Does some work, and returns what that used: seconds, bytes and so on, by name.
TimedWork = Callable[[], Numbers]


class Turn(NamedTuple):
    """What the two sides used for the same work, one straight after the other."""

    ours: Numbers
    peer: Numbers


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the median time that `work` takes, by the wall clock."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def take_turn(ours: TimedWork, peer: TimedWork, number: int) -> Turn:
    """Run both sides once. Ours goes first in the even turns, and the peer in the odd ones."""
    if number % 2 == 0:
        return Turn(ours(), peer())
    peer_used = peer()
    return Turn(ours(), peer_used)


def compared(ours: TimedWork, peer: TimedWork, repeats: int) -> Numbers:
    """Take turns, so that both sides meet the same changes in the machine's speed."""
    return summary([take_turn(ours, peer, number) for number in range(repeats)])


def summary(turns: Sequence[Turn]) -> Numbers:
    """Return, for each measure, the median and the range of either side and of their ratio.

    The ratios are the peer's use over ours, turn by turn. Above 1, ours uses less.
    """
    return {
        measure: {
            "ours": _spread([turn.ours[measure] for turn in turns]),
            "peer": _spread([turn.peer[measure] for turn in turns]),
            "ratio": _spread([turn.peer[measure] / turn.ours[measure] for turn in turns]),
        }
        for measure in turns[0].ours
    }


def _spread(values: list[float]) -> Numbers:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def peak_megabytes() -> float:
    """Return this process's peak resident memory. Linux only."""
    status = Path("/proc/self/status").read_text()
    kibibytes = int(status.split("VmHWM:")[1].split()[0])
    return kibibytes * 1024 / 1e6


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Run where no earlier work counts towards the peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()

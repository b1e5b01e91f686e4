"""Counting a 10-million-row CSV, against Polars' own group-by on the same file.

The public API counts only as part of a whole secure test. The same test on a tiny file gives the
share of the time that is not counting.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from fedchi2_flwr import run_study
from simulations.benchmarks.timing import in_fresh_process, median, peak_megabytes
from simulations.common import Numbers, Options

LEVELS = {"ward": [f"ward {n}" for n in range(20)], "outcome": ["home", "transfer", "died"]}
TINY = 1000


def run(options: Options) -> Numbers:
    rows, rng = options.size(10**7, 2 * 10**5), np.random.default_rng(0)
    columns = {
        name: pl.Series(x).gather(rng.integers(0, len(x), rows)) for name, x in LEVELS.items()
    }
    others = {"age": rng.integers(0, 99, rows), "days": rng.integers(0, 40, rows)}
    frame = pl.DataFrame({"id": np.arange(rows), **columns, **others})
    with tempfile.TemporaryDirectory() as folder:
        large, tiny = Path(folder, "large.csv"), Path(folder, "tiny.csv")
        frame.write_csv(large)
        frame.head(TINY).write_csv(tiny)
        sizes = {"rows": rows, "file MB": large.stat().st_size / 1e6}
        return sizes | in_fresh_process(_measure, large, tiny, rows)


def _measure(large: Path, tiny: Path, rows: int) -> Numbers:
    def group() -> None:
        pl.scan_csv(large).group_by(*LEVELS).len().collect(engine="streaming")

    _test(large, rows)
    memory = peak_megabytes()
    # Taking turns exposes all three to the same changes in the machine's speed.
    jobs = lambda: _test(large, rows), lambda: _test(tiny, TINY), group
    whole, fixed, peer = np.median([[median(job, 1) for job in jobs] for _ in range(21)], axis=0)
    return {
        "whole test s": whole,
        "counting s": whole - fixed,
        "polars s": peer,
        "ratio": (whole - fixed) / peer,
        "ratio of the whole test": whole / peer,
        "peak MB": memory,
    }


def _test(path: Path, rows: int) -> None:
    """The other two sites have no records."""
    empty: dict[str, list[str]] = {name: [] for name in LEVELS}
    sites = [path, empty, empty]
    if run_study(sites, x="ward", y="outcome", variables=LEVELS, pvalue="asymptotic").n != rows:
        raise RuntimeError("rows were lost")

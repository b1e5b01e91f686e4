"""Counting a 10-million-row CSV, against Polars' own group-by on the same file."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from fedchi2_flwr import run_study
from simulations.benchmarks.timing import best, in_fresh_process, peak_megabytes
from simulations.common import Numbers, Options

LEVELS = {"ward": [f"ward {n}" for n in range(20)], "outcome": ["home", "transfer", "died"]}


def run(options: Options) -> Numbers:
    rows, rng = options.size(10**7, 2 * 10**5), np.random.default_rng(0)
    columns = {
        name: pl.Series(x).gather(rng.integers(0, len(x), rows)) for name, x in LEVELS.items()
    }
    others = {"age": rng.integers(0, 99, rows), "days": rng.integers(0, 40, rows)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "records.csv")
        pl.DataFrame({"id": np.arange(rows), **columns, **others}).write_csv(path)
        ours, peer, memory = in_fresh_process(_measure, path, rows)
        size = path.stat().st_size / 1e6
    return {
        "rows": rows,
        "file MB": size,
        "ours s": ours,
        "polars s": peer,
        "ratio": ours / peer,
        "peak MB": memory,
    }


def _measure(path: Path, rows: int) -> tuple[float, float, float]:
    """Time a whole secure test, in which the other two sites have no records."""
    empty: dict[str, list[str]] = {name: [] for name in LEVELS}

    def count() -> None:
        if run_study([path, empty, empty], x="ward", y="outcome", variables=LEVELS).n != rows:
            raise RuntimeError("rows were lost")

    def group() -> None:
        pl.scan_csv(path).group_by(*LEVELS).len().collect(engine="streaming")

    count()
    memory = peak_megabytes()
    # Taking turns exposes both to the same changes in the machine's speed.
    ours, peer = np.min([(best(count, 1), best(group, 1)) for _ in range(9)], axis=0)
    return ours, peer, memory

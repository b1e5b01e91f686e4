"""Work that this code and an earlier commit can both do, through the public API.

Most of it is what the other benchmarks publish, without their peers. `baseline.py` starts this
module as a worker, with one version of the package first on the path. The worker reads a request
from each line of its input, and answers with a line that says what the work used.
"""

import gc
import json
import logging
import runpy
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

import fedchi2_flwr as fedchi2
from fedchi2_flwr.research import PaillierKey
from simulations import selection
from simulations.benchmarks import reading, secure_sum, training
from simulations.common import Numbers, Options, data_folder

ADULT = "adult.csv.gz"


@dataclass(frozen=True)
class Workload:
    """`run` returns what it used. `prepare` writes its files first, once for both versions."""

    run: Callable[[Path, Options], Numbers]
    prepare: Callable[[Path, Options], None] | None = None


def _used_by(study: Callable[[], Any]) -> Numbers:
    return _used_by_all([study])


def _used_by_all(studies: Sequence[Callable[[], Any]]) -> Numbers:
    start = time.process_time()
    results = [study() for study in studies]
    seconds = time.process_time() - start
    traffic = sum((each.bytes_up + each.bytes_down) / each.clients_started for each in results)
    return {"CPU s": seconds, "kB a client": traffic / 1e3}


def _random_tables(clients: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).poisson(5, (clients, side, side))


def _small_studies(folder: Path, options: Options) -> Numbers:
    """One study of each everyday kind, on four sites of 500 records. Fixed costs decide here."""
    rng = np.random.default_rng(0)
    sites = [
        {
            "arm": rng.choice(["A", "B"], 500).tolist(),
            "sex": rng.choice(["f", "m"], 500).tolist(),
            "stage": rng.integers(1, 5, 500).tolist(),
            "age": rng.integers(20, 90, 500).tolist(),
        }
        for _ in range(4)
    ]
    histograms = rng.poisson(50, (4, 6))
    studies: list[Callable[[], Any]] = [
        lambda: fedchi2.run_study(sites, x="stage", y="arm"),
        lambda: fedchi2.run_study(sites, x="stage", y="arm", method="table", min_cell=5),
        lambda: fedchi2.run_study(sites, x="stage", y="arm", trend=True),
        lambda: fedchi2.run_study(sites, x="sex", y="arm", stratify_by_site=True),
        lambda: fedchi2.table1(sites, y="arm", columns=["sex", "stage", "age"], numeric=["age"]),
        lambda: fedchi2.chisquare(histograms, np.full(6, 1 / 6)),
        lambda: fedchi2.compare_sites(histograms),
    ]
    return _used_by_all(studies * options.size(3, 1))


def _exact(folder: Path, options: Options) -> Numbers:
    """`exact` on a 200×200 table over ten clients."""
    tables = _random_tables(10, options.size(200, 20))
    return _used_by(lambda: fedchi2.chi2_contingency(tables, "exact"))


def _min_cell(folder: Path, options: Options) -> Numbers:
    """`exact` on a 100×100 table over ten clients, with the keepers' check for small counts."""
    tables = _random_tables(10, options.size(100, 10))
    return _used_by(lambda: fedchi2.chi2_contingency(tables, "exact", min_cell=5))


def _cells(folder: Path, options: Options) -> Numbers:
    """A 2,000×2,000 `sketch` over three clients."""
    tables = _random_tables(3, options.size(2000, 50))
    return _used_by(lambda: fedchi2.chi2_contingency(tables, "sketch", pvalue="asymptotic"))


def _sketch_with_dropouts(clients: int) -> Numbers:
    """A 20×20 `sketch` that loses a fifth of its clients. The keepers stay, so no round repeats."""
    tables = _random_tables(clients, 20)
    keepers = range(5)
    dropped = range(len(keepers), len(keepers) + clients // 5)
    return _used_by(
        lambda: fedchi2.chi2_contingency(
            tables, "sketch", pvalue="asymptotic", dropped=dropped, keepers=keepers
        )
    )


def _clients(folder: Path, options: Options) -> Numbers:
    return _sketch_with_dropouts(options.size(100, 20))


def _many_clients(folder: Path, options: Options) -> Numbers:
    return _sketch_with_dropouts(options.size(10_000, 20))


def _write_wide_files(folder: Path, options: Options) -> None:
    """Three files of 100 records, with 300 binary columns whose levels are discovered."""
    rng = np.random.default_rng(0)
    columns = [f"c{number}" for number in range(options.size(300, 5))] + ["y"]
    for site in range(3):
        values = rng.integers(0, 2, (100, len(columns)))
        pl.DataFrame(values, columns, orient="row").write_csv(folder / f"site{site}.csv")


def _wide_screen(folder: Path, options: Options) -> Numbers:
    files = sorted(folder.glob("site*.csv"))
    return _used_by(lambda: fedchi2.run_study(files, analysis="screen", y="y"))


def _write_adult(folder: Path, options: Options) -> None:
    source = data_folder() / ADULT
    if options.quick:
        pl.read_csv(source, columns=["race", "sex", "income"]).write_csv(folder / "adult.csv")
    else:
        shutil.copy(source, folder)


def _adult_screen(folder: Path, options: Options) -> Numbers:
    """All pairs of Adult's columns. Only the command line deals one file out to several sites."""
    (data,) = folder.glob("adult.csv*")
    output = folder / "result.json"

    def screen() -> Any:
        sys.argv = ["fedchi2", "screen", str(data), "--clients", "5", "--seed", "1"]
        sys.argv += ["--output", str(output)]
        with suppress(SystemExit):
            runpy.run_module("fedchi2_flwr", run_name="__main__")
        text = output.read_text("utf-8")
        output.unlink()
        return fedchi2.result_from_json(text)

    return _used_by(screen)


def _write_reuters(folder: Path, options: Options) -> None:
    _, X, y = selection.corpus(options.quick)
    sparse.save_npz(folder / "X.npz", X)
    np.save(folder / "y.npy", y)


def _reuters(folder: Path, options: Options) -> Numbers:
    """Select a quarter of Reuters' terms, over 100 clients."""
    X = sparse.load_npz(folder / "X.npz")
    y = np.load(folder / "y.npy")
    sites = np.arange(len(y)) % options.size(100, 10)
    return _used_by(lambda: fedchi2.FedChi2Selector(k=X.shape[1] // 4).fit(X, y, sites).result_)


def _write_large_file(folder: Path, options: Options) -> None:
    reading.records(reading.rows(options)).write_csv(folder / "large.csv")


def _reading(folder: Path, options: Options) -> Numbers:
    """A whole test on a CSV of ten million rows. Polars counts it on several threads."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    reading.count_securely(folder / "large.csv", reading.rows(options))
    return {"CPU s": time.process_time() - cpu_start, "wall s": time.perf_counter() - wall_start}


def _secure_sum(folder: Path, options: Options) -> Numbers:
    return secure_sum.used_by_ours(secure_sum.client_count(options))


def _training(folder: Path, options: Options) -> Numbers:
    return training.ours(*training.clients_and_size(options))


def _training_in_four_bytes(folder: Path, options: Options) -> Numbers:
    return training.ours(*training.clients_and_size(options), rounds=2, weight_bytes=4)


def _paillier(folder: Path, options: Options) -> Numbers:
    """Encrypt and decrypt 2,000 weights. Finding the key's primes takes a random time."""
    key = PaillierKey.generate(2048)
    weights = np.arange(options.size(2000, 31))
    start = time.process_time()
    key.decrypt(key.encrypt(weights), len(weights))
    return {"CPU s": time.process_time() - start}


WORKLOADS = {
    "small-studies": Workload(_small_studies),
    "exact": Workload(_exact),
    "min-cell": Workload(_min_cell),
    "cells": Workload(_cells),
    "clients": Workload(_clients),
    "wide-screen": Workload(_wide_screen, _write_wide_files),
    "adult-screen": Workload(_adult_screen, _write_adult),
    "reading": Workload(_reading, _write_large_file),
    "secure-sum": Workload(_secure_sum),
    "training": Workload(_training),
    "training-4-bytes": Workload(_training_in_four_bytes),
    "paillier": Workload(_paillier),
    "reuters": Workload(_reuters, _write_reuters),
    "many-clients": Workload(_many_clients),
}


def _serve() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    # The first line says which version this is, since an installed one could shadow it.
    print(json.dumps({"package": fedchi2.__file__}), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        workload = WORKLOADS[request["name"]]
        # Otherwise a full collection of earlier garbage falls into one version's turn by chance.
        gc.collect()
        with redirect_stdout(sys.stderr):
            used = workload.run(Path(request["folder"]), Options(quick=request["quick"]))
        print(json.dumps(used), flush=True)


if __name__ == "__main__":
    _serve()

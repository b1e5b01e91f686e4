"""This code against the first release, for work that has no peer. It needs the git history."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from simulations.benchmarks.timing import compared
from simulations.common import Numbers, Options, data_folder
from simulations.selection import corpus

FIRST_RELEASE = "0fb717d"
ROOT = Path(__file__).resolve().parents[2]


def _measured(tree: Path, work: str, folder: Path) -> Numbers:
    script = Path(__file__).with_name("workloads.py")
    command = [sys.executable, "-P", str(script), work, str(folder)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return dict(json.loads(subprocess.check_output(command, env=environment, timeout=3600)))


def _against_release(work: str, repeats: int, prepare: Callable[[Path], object]) -> Numbers:
    with tempfile.TemporaryDirectory() as name:
        folder, old = Path(name), Path(name, "release")
        archive = ["git", "archive", "-o", f"{old}.zip", FIRST_RELEASE, "fedchi2_flwr"]
        subprocess.run(archive, cwd=ROOT, check=True)
        shutil.unpack_archive(f"{old}.zip", old)
        prepare(folder)
        ours, theirs = (partial(_measured, tree, work, folder) for tree in (ROOT, old))
        return compared(ours, theirs, repeats)


def wide(options: Options) -> Numbers:
    """Three files of 100 records, with 300 binary columns whose levels are discovered."""

    def prepare(folder: Path) -> None:
        rng, count = np.random.default_rng(0), options.size(300, 5)
        header = ",".join([*(f"c{column}" for column in range(count)), "y"])
        for site in range(3):
            values = rng.integers(0, 2, (100, count + 1))
            np.savetxt(folder / f"site{site}.csv", values, "%d", ",", header=header, comments="")

    return _against_release("wide", options.size(5, 1), prepare)


def adult(options: Options) -> Numbers:
    if not (path := data_folder() / "adult.csv.gz").exists():
        return {"skipped": "adult.csv.gz is absent"}
    return _against_release("adult", options.size(5, 1), lambda folder: shutil.copy(path, folder))


def reuters(options: Options) -> Numbers:
    name, X, y = corpus(options.quick)

    def prepare(folder: Path) -> None:
        sparse.save_npz(folder / "X.npz", X)
        np.save(folder / "y.npy", y)

    return {"data": name} | _against_release("reuters", 1, prepare)


def clients(options: Options) -> Numbers:
    tables = np.random.default_rng(0).poisson(5, (options.size(10_000, 20), 20, 20))
    return _against_release("clients", 1, lambda folder: np.save(folder / "tables.npy", tables))

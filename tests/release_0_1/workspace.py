"""The inputs of every case, and the ways to run the product on them."""

import csv
import io
import json
import shutil
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
from flwr.clientapp import ClientApp

from fedchi2_flwr import FedChi2Client, LocalGrid, with_fedchi2
from fedchi2_flwr.cli.main import main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RECORDED = HERE / "recorded"

SITES = [f"sites/{name}.csv" for name in ("east", "north", "south", "west")]
# Arithmetic, since a seeded generator's numbers may change with NumPy.
TABLES = (np.arange(72) ** 3 % 37 + 5).reshape(6, 3, 4)
SPARSE = TABLES % 5 // 4 + np.eye(3, 4, dtype=int) * (TABLES % 2)
SQUARES = TABLES[:, :2, :2]
HISTOGRAMS = TABLES[:, 0]
STACKS = np.stack([TABLES, TABLES + 9 * np.eye(3, 4, dtype=int), TABLES[:, ::-1] // 2], axis=1)
MARGINALS = TABLES.sum(axis=(0, 2)).tolist(), TABLES.sum(axis=(0, 1)).tolist()


def notes(site):
    """One site's columns of text, labels and weights."""
    rows = range(60 * site, 60 * site + 60)
    terms = {"Fever": 2, "rash": 3, "pain": 7}
    return {
        "site": [f"site {site}" for _ in rows],
        "note": [", ".join(["seen", *(t for t, k in terms.items() if i % k == 0)]) for i in rows],
        "ward": ["=acute" if i % 4 == 0 or i % 9 == 0 else "day" for i in rows],
        "shift": [("early", "late", "night", "?")[i * i % 11 % 4] for i in rows],
        "times": [1 + i % 3 for i in rows],
    }


NOTES = [notes(site) for site in range(3)]


def fill():
    """Put the inputs into the working directory, so that cases name them by relative paths."""
    shutil.copytree(ROOT / "examples" / "sites", "sites")
    shutil.copytree(HERE / "samples", ".", dirs_exist_ok=True)
    with open("notes.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(NOTES[0])
        for columns in NOTES:
            writer.writerows(zip(*columns.values(), strict=True))


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_bytes())


def fedchi2(command):
    """Run a command line in this process. SITES stands for the example sites' files."""
    arguments = command.replace("SITES", " ".join(SITES)).split()
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch("sys.argv", ["fedchi2", *arguments]),
        mock.patch("signal.signal"),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stopped:
            code = stopped.code or 0
    printed = out.getvalue().replace(f"{Path.cwd()}/", "")
    return subprocess.CompletedProcess(arguments, code, printed, err.getvalue())


def output_of(command):
    finished = fedchi2(command)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def grid_of(tables):
    """Nodes of an app of one's own, each with a table."""
    app = with_fedchi2(ClientApp(), lambda context: FedChi2Client(tables[context.node_id].copy))
    return LocalGrid(app, len(tables))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]

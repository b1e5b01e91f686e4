"""The two stored federations, their studies, and the ways to open and serve them.

The sites of `default` keep the policy that `fedchi2 site init` wrote. Those of `open` allow every
method. Each folder has the coordinator's `hub`, a folder for each site, and the study files.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.release_0_1.workspace import lines_of, output_of
from tests.second_release.analyses import AGE_CLASSES, LEVELS, NOISY, declared
from tests.second_release.workspace import NAMES, RECORDED

SITES = {"default": NAMES, "open": NAMES[:3]}

PAIR = {"x": "smoking", "y": "cough", **declared("smoking", "cough")}
SQUARE = {"x": "sex", "y": "cough", **declared("sex", "cough")}
RARE = {"x": "blood", "y": "cough", **declared("blood", "cough")}
WIDE = {"x": "blood", "y": "smoking", "pvalue": "asymptotic", **declared("blood", "smoking")}
FIT = {"analysis": "fit", "x": "blood", **declared("blood")}
LARGE = {"x": "age", "y": "smoking", "min_cell": 5, **AGE_CLASSES}
TABLE1 = {"analysis": "table1", "y": "cough", "columns": ["age", "sex"], "numeric": ["age"]}
TABLE1 |= declared("sex", "cough")
SHARES = [44, 42, 10, 4]
# No one variable can have every field, so this study spreads them over several.
EVERY_FIELD = {
    "analyses": [
        {"analysis": "table1", "y": "cough", "columns": ["stage", "blood"], "numeric": ["stage"]},
        {"x": "age", "y": "insured", "trend": True},
        {"analysis": "select", "y": "sex", "text": "note", "vocabulary": ["fever", "rash"], "k": 1},
    ],
    "min_cell": 0,
    "variables": {
        "stage": {"missing": ["?", -99, 9.5]},
        "blood": {"levels": ["O", "A"], "other": "übrige", "verbatim": True},
        "cough": {"levels": [0, 1], "aliases": {"yes": 1, "no": 0}},
        "age": {"edges": [40, 62.5], "labels": ["young", "middle", "old"], "scores": [0, 1, 2.5]},
        "insured": [False, True],
        "sex": LEVELS["sex"],
    },
}

# Approved and answered, in this order. Together they hold every kind of release.
ANSWERED = {
    "default": {
        "statistic": RARE | {"min_cell": 5},
        "table": RARE | {"min_cell": 5, "method": "table"},
        "large-statistic": LARGE,
        "fit": FIT | {"min_cell": 5, "expected": SHARES},
        "strata": PAIR | {"min_cell": 5, "strata": ["sex"], **declared("smoking", "cough", "sex")},
        "table1": TABLE1,
    },
    "open": {
        "exact": PAIR,
        "discovery": {"x": "sex", "y": "cough"},
        "table": PAIR | {"method": "table", "checks": False},
        "sketch": WIDE | {"method": "sketch", "encoding_size": 4},
        "paper": WIDE | {"method": "paper", "encoding_size": 4, "seed": 7},
        "trend": PAIR | {"trend": True},
        "strata": PAIR | {"strata": ["sex"], **declared("smoking", "cough", "sex")},
        "by-site": PAIR | {"stratify_by_site": True},
        "by-site-odds": SQUARE | {"stratify_by_site": True},
        "compare": {"analysis": "heterogeneity", "x": "smoking", "resolution": 0.01},
        "fit": FIT | {"expected": SHARES},
        "uniform-fit": FIT,
        "where": PAIR | {"where": ["age >= 40", "blood in A,B", "sex != F"]},
        "left-out": {
            "x": "stage",
            "y": "blood",
            "missing": ["?"],
            "drop_undeclared": True,
            "variables": {"stage": [1, 2, 2.5], "blood": ["O", "A"]},
        },
        "every-field": EVERY_FIELD,
        "epsilon": PAIR | {"epsilon": 2, "simulations": 99},
        "epsilon-paper": PAIR | {"epsilon": 1, "method": "paper", "encoding_size": 4, "clip": 50},
    },
}
# This study now opens other things: an odds ratio, and no stratum's marginals. So it has another
# plan, which its stored approval does not cover.
ASKS_AGAIN = ("default", "strata")
# The private studies above spent 3. That leaves 3 for repeating them, and too little for more.
TOTAL_EPSILON = 6

# Approved while the logs were empty, and never run, since the answers above rule them out. Each
# comes with the words of its refusal.
RULED_OUT = {
    "default": {
        "fewer-sites": (
            RARE | {"min_cell": 5, "participants": list(NAMES[:3])},
            "refuses a set of sites",
        ),
        "other-min-cell": (RARE | {"min_cell": 7}, "has used min_cell 5"),
        "large-table": (LARGE | {"method": "table"}, "statistic or its cells, but not both"),
    },
    "open": {
        "over-budget": (PAIR | {"epsilon": 3.5, "simulations": 99}, "privacy budget"),
    },
}
# Studies of the default federation, named after the state of their approval.
NOT_APPROVED = {
    "waiting": SQUARE | {"min_cell": 5},
    "revoked": SQUARE | {"min_cell": 5, "method": "table"},
    "expired": PAIR | {"min_cell": 5},
}

# The sites add noise to these, which they derive from the keys beside their logs.
LASTING_NOISE = ("by-site",)
# So they do to these, but with other draws than the release, which used one draw at several sizes.
REDRAWN_NOISE = "by-site-odds", "compare"
# The results of local runs pin these texts and settings, and they are long.
_NOT_KEPT = "disclosure", "summary", "wording", "study", "warnings"
_STARTUP_SECONDS = 120


def random_fields(name):
    """Name what differs from run to run. Without a seed, Fisher's simulated p-value does."""
    return NOISY if name.startswith("epsilon") else ("fisher_pvalue",)


def restore(federation):
    """Copy a stored federation beside the data. Git keeps no file's mode, so set the modes."""
    shutil.copytree(RECORDED / "federations" / federation, federation)
    for path in Path(federation).glob("*/*"):
        path.chmod(0o600)
    # Nor does it keep dates. The records and their settings were there before any approval.
    for path in [*Path("data").iterdir(), *Path(federation).glob("*/*.toml")]:
        os.utime(path, (0, 0))


def site_folders(federation):
    return [Path(federation, name) for name in SITES[federation]]


def log_of(folder):
    path = folder / "fedchi2-log.jsonl"
    return lines_of(path) if path.exists() else []


def study_file(federation, name):
    return f"{federation}/studies/{name}.toml"


def run_line(federation, name):
    return f"run --study {study_file(federation, name)} --federation {federation}/hub --json"


def numbers(federation, name):
    """Run a study from the command line, and return its result without the long texts."""
    return _shortened(json.loads(output_of(run_line(federation, name))))


def _shortened(result):
    kept = {key: value for key, value in result.items() if key not in _NOT_KEPT}
    if "results" in kept:
        kept["results"] = list(map(_shortened, kept["results"]))
    return kept


def states(folder):
    """Return the state of each study by its id, as `fedchi2 site studies` lists them."""
    lines = output_of(f"site studies {folder}").splitlines()
    return dict(line.split()[:2] for line in lines)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def join(federation):
    for folder in site_folders(federation):
        output_of(f"site join {folder} {federation}/hub/federation.toml --yes")


@contextmanager
def serving(federation):
    """Run the real `federation serve` and each `site serve` for the length of the block."""
    with ExitStack() as stack:
        stack.enter_context(_server("federation", Path(federation, "hub"), "Serving"))
        for folder in site_folders(federation):
            stack.enter_context(_server("site", folder, "is online"))
        yield


@contextmanager
def _server(command, folder, ready):
    output = Path(f"{folder.name}.out")
    offline = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    with (
        output.open("wb") as file,
        subprocess.Popen(
            [sys.executable, "-m", "fedchi2_flwr", command, "serve", folder],
            env=os.environ | offline,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _STARTUP_SECONDS
            while ready not in output.read_text():
                assert process.poll() is None, output.read_text()
                assert time.monotonic() < deadline, output.read_text()
                time.sleep(0.2)
            yield
        finally:
            # On this signal the command ends whatever it has started.
            process.terminate()

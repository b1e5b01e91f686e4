"""A real SuperLink and four real SuperNodes on loopback, with TLS and node authentication."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pandas as pd
import pytest

from fedchi2_flwr.flower import processes
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.commands import fedchi2, json_of
from tests.support.tables import random_tables, scipy_test, write_records

pytestmark = [pytest.mark.flower, pytest.mark.slow]
STUDY = ("test", "--superlink", "hospitals", "-x", "cp", "-y", "exang", "--missing", "?", "--json")


def deploy(files):
    return flower_tools.deployment(
        f'data-path="{path}" log-path="{Path.cwd() / path.stem}.log" partition-id=0'
        for path in files
    )


def centralized(files):
    records = pd.concat(pd.read_csv(path, na_values="?") for path in files)
    table = pd.crosstab(records["cp"], records["exang"]).to_numpy()
    return scipy_test(table).statistic, table.sum()


def run_whole_and_with_a_node_killed(flower, files):
    whole = json_of(fedchi2(*STUDY, "--clients", 4, environment=flower.environment))
    assert (whole["statistic"], whole["n"]) == pytest.approx(centralized(files), abs=1e-4)
    assert (whole["method"], whole["exchanges"], whole["clients_finished"]) == ("exact", 9, 4)

    command = [
        Path(sys.executable).with_name("fedchi2"),
        *STUDY,
        "--clients",
        "4",
        "--timeout",
        "45",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=flower.environment, **pipes) as process:
        assert any("Exchange 3" in line for line in process.stderr)
        processes.end_tree(flower.nodes[3].pid)
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    partial = json.loads(output)
    assert (partial["statistic"], partial["n"]) == pytest.approx(centralized(files[:3]), abs=1e-4)
    assert partial["clients_finished"] == 3


def test_four_hospitals(public_data):
    files = sorted((public_data / "heart_disease").glob("*.csv"))
    with deploy(files) as flower:
        result = json_of(fedchi2(*STUDY, "--clients", 4, environment=flower.environment))
    assert (result["statistic"], result["dof"], result["n"]) == pytest.approx(
        (174.5643, 3, 865), abs=1e-4
    )


def test_four_generated_sites(tmp_path):
    tables = random_tables(4, (4, 2), mean=20)
    files = [
        Path(write_records(tmp_path / f"{i}.csv", t, "cp", "exang")) for i, t in enumerate(tables)
    ]
    with files[0].open("a") as file:
        file.write("r1,?\n")
    with deploy(files) as flower:
        options = "--clients", 4, "--method", "table"
        refused = fedchi2(*STUDY, *options, environment=flower.environment)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "4 nodes refused: the site's policy does not allow method 'table'" in refused.stderr
        run_whole_and_with_a_node_killed(flower, files)
    events = [json.loads(line)["event"] for line in Path("0.log").read_text().splitlines()]
    assert events[:5] == ["asked", "refused", "asked", "asked", "released"]


def four_free_ports():
    """Return the first of four in a row, below the range that outgoing connections draw from."""
    for first in range(20_000, 30_000, 4):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + 4):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise RuntimeError("no free ports")


def test_the_recipe_in_the_docs_runs_as_typed():
    blocks = re.findall(
        r"```bash\n(.*?)```", (ROOT / "docs" / "stock-flower.md").read_text(), re.DOTALL
    )
    script = "\n".join(blocks[:-1]).replace("8000", str(processes.free_port()))
    script = script.replace("9094", str(four_free_ports()))
    with processes.private_home() as (home, environment), (home / "log").open("wb") as log:
        with processes.running(["bash", "-c", script], environment, ROOT, log) as shell:
            assert shell.wait(timeout=400) == 0, (home / "log").read_text()
        result = json.loads((home / "federation" / "result.json").read_text())
    files = (ROOT / "examples" / "sites").glob("*.csv")
    records = pd.concat(
        [pd.read_csv(path, sep="[,;]", engine="python") for path in files], ignore_index=True
    )
    table = pd.crosstab(records["smoking"], records["cough"].str.lower())
    assert result["statistic"] == pytest.approx(scipy_test(table).statistic, abs=1e-4)

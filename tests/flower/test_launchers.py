import json
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from fedchi2_flwr.flower import launchers, run_config
from fedchi2_flwr.flower.prepared_study import PreparedStudy
from fedchi2_flwr.flower.processes import quiet_environment
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.commands import fedchi2, json_of
from tests.support.tables import random_tables, scipy_test, site_files

DEFAULTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
TABLES = random_tables(4, (3, 4))
COLUMNS = ("-x", "colour", "-y", "size")


@pytest.fixture(scope="module")
def flower():
    with flower_tools.simulation() as running:
        yield running


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem
)
def test_every_config_is_accepted_and_runs(path):
    config = tomllib.loads(path.read_text())
    assert config.keys() <= DEFAULTS.keys()
    origin, given = run_config.settings_of(DEFAULTS | config | {"simulations": 99}, run_id=1)
    result = PreparedStudy.of(given, origin).run(
        partial(launchers.run_in_process, progress=None), 10
    )
    lost = round(10 * (config.get("dropout", 0) + config.get("flaky", 0)))
    if result.fleet:
        lost = 10 - len(result.fleet.finishers)
    assert 10 - lost <= result.clients_finished <= 10 - round(10 * config.get("dropout", 0))
    if "method" in config:
        assert result.method == config["method"]


@pytest.mark.flower
@pytest.mark.xdist_group("simulation")
class TestPlainFlwrRun:
    def test_a_run_gives_scipys_number(self, flower, tmp_path):
        output = tmp_path / "result.json"
        log = flower.run(ROOT, 10, f'method="exact" output="{output}"')
        assert output.exists(), log
        result = json.loads(output.read_text())
        assert result["statistic"] == pytest.approx(2328.2635, abs=2e-4)
        assert (result["dof"], result["n"], result["clients_finished"]) == (520, 30162, 10)

    def test_without_a_config_it_runs_the_demo(self, flower):
        log = flower.run(ROOT, 10)
        assert "9 of 10 finished" in log
        assert "Centralized answer" in log

    def test_two_nodes_get_the_flag_to_pass(self, flower):
        assert 'pass --federation-config "num-supernodes=10"' in flower.run(ROOT)
        assert flower.last_status() == "finished:failed"


def start_on_flower(*options):
    command = [Path(sys.executable).with_name("fedchi2"), "test", *site_files(TABLES), *COLUMNS]
    Path("home").mkdir()
    return subprocess.Popen(
        [*command, "--engine", "flower", "--json", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=quiet_environment() | {"HOME": str(Path("home").resolve())},
    )


def watch(process, until):
    children, deadline = set(), time.monotonic() + 300
    while process.poll() is None and not until(children) and time.monotonic() < deadline:
        with suppress(psutil.Error):
            children |= set(psutil.Process(process.pid).children(recursive=True))
        time.sleep(0.2)
    return children


@pytest.mark.flower
def test_the_flower_engine_returns_the_result_and_leaves_nothing_behind():
    with start_on_flower() as process:
        children = watch(process, until=lambda _: False)
        output, progress = process.communicate(timeout=10)
    assert process.returncode == 0, progress
    expected = scipy_test(TABLES.sum(axis=0)).statistic
    assert json.loads(output)["statistic"] == pytest.approx(expected, abs=1e-4)
    assert "Exchange 7" in progress
    assert len(children) > 5
    assert not flower_tools.still_running(children)
    assert not list(Path("home").iterdir())


@pytest.mark.flower
def test_terminating_the_command_ends_flower_and_ray():
    with start_on_flower() as process:
        children = watch(process, until=lambda children: len(children) > 6)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert process.returncode == 143
    assert not flower_tools.still_running(children)


@pytest.mark.flower
@pytest.mark.slow
def test_a_failed_run_gives_exit_code_1():
    keepers = ("--keepers", 11, "--keepers", 12, "--keepers", 13)
    finished = fedchi2("test", *site_files(TABLES), *COLUMNS, "--engine", "flower", *keepers)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert finished.stderr.splitlines()[-1].startswith("Error: only 0 of the named keepers")


@pytest.mark.flower
def test_the_demo_runs_from_a_built_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    wheel = next(Path("dist").glob("*.whl"))
    install = ["pip", "install", "--no-deps", "--no-index", "--target", "site", wheel]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    assert Path("site/fedchi2_flwr/py.typed").exists()
    environment = quiet_environment() | {"PYTHONPATH": str(tmp_path / "site")}
    result = json_of(fedchi2("demo", "--json", environment=environment))
    assert (result["clients_started"], result["clients_finished"]) == (100, 90)
    assert result["n"] == result["centralized"]["finishers"]["n"]
    assert result["pvalue"] < 0.01

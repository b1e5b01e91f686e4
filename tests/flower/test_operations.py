"""A federation of real processes behind a real proxy, with wrong clocks, and killed outright.

Its address is a name that only the proxy can resolve, so no member can go round that.
"""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
import pytest
from scipy import stats

from fedchi2_flwr.cli import site_commands
from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower import processes
from tests.support import ROOT
from tests.support.stand_ins import HOST, issuing_days_ago

pytestmark = [pytest.mark.flower, pytest.mark.slow]
SECONDS_FAST = {"north": 8, "south": -600, "east": 7200}
FILES = [ROOT / "examples" / "sites" / f"{name}.csv" for name in SECONDS_FAST]
STUDY = ROOT / "examples" / "federation-study.toml"
PASSWORD = "s3cret/word"
MACHINE = sys.executable, str(Path(__file__).with_name("hospital_machine.py"))


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Hospitals:
    def __init__(self, stack, root):
        self._stack = stack
        self.root = root
        self.running = {}
        self.port = processes.free_port()
        self.proxy_port = processes.free_port()
        _, environment = stack.enter_context(processes.private_home())
        self.environment = environment | {"PYTHONPATH": str(ROOT)} | self.proxy_with(PASSWORD)

    def proxy_with(self, password):
        return {"https_proxy": f"http://ward:{password}@127.0.0.1:{self.proxy_port}"}

    def launch(self, name, *command):
        log = self._stack.enter_context((self.root / f"{name}.log").open("ab"))
        process = processes.running(list(map(str, command)), self.environment, self.root, log)
        self.running[name] = self._stack.enter_context(process)

    def start(self, name):
        if name == "hub":
            listen = f"127.0.0.1:{self.port}"
            self.launch(name, *MACHINE, 0, "federation", "serve", name, "--listen", listen)
        else:
            self.launch(name, *MACHINE, SECONDS_FAST[name], "site", "serve", name)

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def do(self, *arguments, seconds_fast=0, password=PASSWORD):
        return subprocess.run(
            [*MACHINE, str(seconds_fast), *map(str, arguments)],
            env=self.environment | self.proxy_with(password),
            cwd=self.root,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def assert_answers(self, seconds_fast=0):
        question = "run", "--study", STUDY, "--federation", "hub", "--json"
        finished = self.do(*question, seconds_fast=seconds_fast)
        assert finished.returncode == 0, finished.stderr
        pooled = pd.concat(pd.read_csv(path, sep="[,;]", engine="python") for path in FILES)
        table = pd.crosstab(pooled["smoking"].to_numpy(), pooled["cough"].str.lower().to_numpy())
        expected = stats.chi2_contingency(table).statistic
        assert json.loads(finished.stdout)["statistic"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    root = tmp_path_factory.mktemp("hospitals")
    with ExitStack() as stack:
        hospitals = Hospitals(stack, root)
        sites = [Site.set_up(root / f.stem, f.stem, f, ["smoking", "cough"], {}) for f in FILES]
        cards = [site.card for site in sites]
        with issuing_days_ago(350):
            hub = Coordinator.create(root / "hub", f"{HOST}:{hospitals.port}", cards, "Ada", ())
        for site in sites:
            site.join(hub.roster())
            site_commands.approve(site.folder, str(STUDY), yes=True)
        hospitals.launch(
            *("proxy", sys.executable, "-m", "proxy", "--hostname", "127.0.0.1"),
            *("--port", hospitals.proxy_port, "--basic-auth", f"ward:{PASSWORD}"),
            *("--num-workers", 1, "--num-acceptors", 1),
            *("--plugins", "tests.support.proxy_plugin.OnlyTheSuperLink"),
        )
        for name in ("hub", *SECONDS_FAST):
            hospitals.start(name)
        wait_until(lambda: all("is online" in hospitals.log(name) for name in SECONDS_FAST))
        yield hospitals


def test_a_study_runs_through_a_proxy_with_a_password(hospitals):
    def bytes_carried():
        tunnels = re.findall(rf"CONNECT {HOST}:{hospitals.port} - (\d+) b", hospitals.log("proxy"))
        return sum(map(int, tunnels))

    before = bytes_carried()
    hospitals.assert_answers()
    wait_until(lambda: bytes_carried() > before)
    for name in (*SECONDS_FAST, "hub", "hub/superlink"):
        assert PASSWORD not in hospitals.log(name)


def test_a_wrong_password_is_named(hospitals):
    finished = hospitals.do("site", "diagnose", "north", password="mistyped")
    assert finished.returncode == 1
    assert "refused the user name or password (407" in finished.stdout
    assert "mistyped" not in finished.stdout + finished.stderr


@pytest.mark.parametrize("seconds_fast", [8, -600])
def test_an_analyst_with_a_wrong_clock_asks_sites_with_wrong_clocks(hospitals, seconds_fast):
    hospitals.assert_answers(seconds_fast)


def test_a_diagnosis_leaves_a_running_node_alone(hospitals):
    logs = [hospitals.root / "south.log", hospitals.root / "south" / "fedchi2-log.jsonl"]
    before = [path.read_text() for path in logs]
    finished = hospitals.do("site", "diagnose", "south", seconds_fast=-600)
    assert finished.returncode == 0, finished.stdout
    assert "10 minutes slow" in finished.stdout
    assert "whose node is online" in finished.stdout
    assert "admits Ada" in hospitals.do("analyst", "diagnose", "hub", seconds_fast=8).stdout
    assert [path.read_text() for path in logs] == before


def test_a_node_opens_no_port(hospitals):
    connections = psutil.Process(hospitals.running["north"].pid).net_connections()
    assert {connection.raddr.port for connection in connections} == {hospitals.proxy_port}


def test_status_and_the_coordinator_warn_of_the_certificates_end(hospitals):
    finished = hospitals.do("federation", "status", "hub", "--json")
    states = [(site["online"], site["busy"]) for site in json.loads(finished.stdout)]
    assert states == [(True, False)] * 3
    for printed in (finished.stderr, hospitals.log("hub")):
        assert "Warning: the certificate expires on" in printed


def test_after_kill_9_the_coordinator_and_a_node_start_again(hospitals):
    (superlink,) = psutil.Process(hospitals.running["hub"].pid).children()
    log_before = hospitals.log("hub/superlink")
    for name in ("hub", "north"):
        hospitals.running[name].send_signal(signal.SIGKILL)
        hospitals.running[name].wait()
        hospitals.start(name)
    wait_until(lambda: hospitals.log("hub").count("Serving") == 2)
    assert not superlink.is_running() or superlink.status() == psutil.STATUS_ZOMBIE
    assert log_before
    assert hospitals.log("hub/superlink").startswith(log_before)
    hospitals.assert_answers()

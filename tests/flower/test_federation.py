"""A federation of real processes, over TLS on loopback."""

import json
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pandas as pd
import psutil
import pytest
from scipy import stats

from fedchi2_flwr import Federation, ProtocolError
from fedchi2_flwr.federation.asking import TURNED_AWAY
from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower import envelope, internals, processes
from fedchi2_flwr.flower.link import packets, superlink_client
from fedchi2_flwr.flower.link.link_transport import LinkTransport
from fedchi2_flwr.journal import Journal
from tests.support import ROOT
from tests.support.commands import fedchi2, json_of
from tests.support.flower import Flower
from tests.support.patients import as_files, patients

pytestmark = [pytest.mark.flower, pytest.mark.slow]
FILES = sorted((ROOT / "examples" / "sites").glob("*.csv"))
VARIABLES = {"smoking": ["never", "former", "current"], "cough": ["no", "yes"]}
STUDY = {"x": "smoking", "y": "cough", "variables": VARIABLES}
HEART_STUDY = """
x = "cp"
y = "exang"
missing = ["?"]
min-cell = 5
variables = { cp = [1, 2, 3, 4], exang = [0, 1] }
"""
ARMS_STUDY = """
x = "ward"
y = "arm"
min-cell = 5
variables = { ward = ["east", "north", "west"], arm = ["A", "B"] }
"""
FOREIGN_APP = """
[project]
name = "foreign"
version = "1.0.0"
description = ""
license = "MIT"
[tool.flwr.app]
publisher = "stranger"
[tool.flwr.app.components]
serverapp = "foreign:server"
clientapp = "foreign:client"
"""


class Servers:
    def __init__(self, stack, root):
        self._stack, self.root, self.running = stack, root, {}
        self.home, self.environment = stack.enter_context(processes.private_home())

    def start(self, name, *command):
        kind = "federation" if name == "hub" else "site"
        command = command or ("fedchi2", kind, "serve", name)
        log = self._stack.enter_context((self.root / f"{name}.log").open("ab"))
        process = processes.running(command, self.environment, self.root, log)
        self.running[name] = self._stack.enter_context(process)

    def kill(self, name):
        """Whatever it has started dies with it, as in a power cut."""
        children = psutil.Process(self.running[name].pid).children(recursive=True)
        processes.end_tree(self.running[name].pid)
        psutil.wait_procs(children, timeout=10)


@contextmanager
def serving(root, names):
    with ExitStack() as stack:
        servers = Servers(stack, root)
        for name in ("hub", *names):
            servers.start(name)
        wait_until(lambda: "Serving" in (root / "hub.log").read_text())
        yield servers


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def scipy_statistic(files, x, y, **reading):
    pooled = pd.concat(pd.read_csv(path, sep="[,;]", engine="python", **reading) for path in files)
    pooled = pooled.replace({"No": "no", "Yes": "yes"})
    return stats.chi2_contingency(pd.crosstab(pooled[x].to_numpy(), pooled[y].to_numpy()))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    root = tmp_path_factory.mktemp("federation")
    sites = [Site.set_up(root / f.stem, f.stem, f, list(VARIABLES), {}) for f in FILES]
    address = f"127.0.0.1:{processes.free_port()}"
    hub = Coordinator.create(root / "hub", address, [site.card for site in sites], "Ada", ())
    pins = "".join(f"{name} = {levels}\n" for name, levels in VARIABLES.items())
    for site in sites:
        site.join(hub.roster())
        policy = f"format = 2\ncolumns = {list(VARIABLES)}\n[variables]\n{pins}"
        (site.folder / "policy.toml").write_text(policy)
    with serving(root, [site.name for site in sites]) as running:
        yield running


@pytest.fixture(scope="module")
def federation(servers):
    with Federation(servers.root / "hub") as connection:
        yield connection


def assert_answers(federation):
    result = federation.run(**STUDY)
    assert result.statistic == pytest.approx(scipy_statistic(FILES, *VARIABLES)[0], abs=1e-4)
    assert (result.exchanges, result.sites) == (5, tuple(path.stem for path in FILES))


def test_four_hospitals_go_from_nothing_to_an_approved_result(public_data, tmp_path, cli):
    files = sorted((public_data / "heart_disease").glob("*.csv"))
    names, address = [path.stem for path in files], f"127.0.0.1:{processes.free_port()}"
    Path("study.toml").write_text(HEART_STUDY)

    def do(*arguments):
        finished = cli(*arguments)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    for name, path in zip(names, files, strict=True):
        do("site", "init", name, "--name", name, "--data", path, "--columns", "cp,exang")
    do("federation", "init", "hub", "--address", address, *(f"{n}/card.toml" for n in names))
    for name in names:
        do("site", "join", name, "hub/federation.toml", "--yes")
    with serving(tmp_path, names):
        question = "test", "--study", "study.toml", "--federation", "hub"
        refused = cli(*question)
        assert refused.returncode == 1
        assert "cleveland, hungarian, switzerland, and va_long_beach refused" in refused.stderr
        for name in names:
            do("site", "approve", name, "study.toml", "--yes")
        assert do("federation", "status", "hub", "--study", "study.toml").count("would accept") == 4
        result = json_of(fedchi2(*question, "--json"))
    expected = scipy_statistic(files, "cp", "exang", na_values="?")
    assert result["statistic"] == pytest.approx(expected.statistic, abs=1e-4)
    assert result["pvalue"] == pytest.approx(expected.pvalue, rel=1e-3)
    assert (result["n"], result["sites"]) == (865, names)


def test_a_fifth_site_joins_a_federation_that_has_answered(tmp_path, cli):
    cohort = patients(size=600, sites=5)
    names = ["north", "south", "east", "west", "late"]
    Path("study.toml").write_text(ARMS_STUDY)

    def do(*arguments):
        finished = cli(*arguments)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def join_and_approve(members):
        for name in members:
            do("site", "join", name, "hub/federation.toml", "--yes")
            do("site", "approve", name, "study.toml", "--yes")

    def assert_scipys_result(members):
        status = "federation", "status", "hub", "--study", "study.toml"
        wait_until(lambda: cli(*status).stdout.count("would accept") == len(members))
        result = json.loads(do("run", "--study", "study.toml", "--federation", "hub", "--json"))
        expected = scipy_statistic([f"{name}.csv" for name in members], "ward", "arm")
        assert result["statistic"] == pytest.approx(expected.statistic, abs=1e-4)
        assert result["pvalue"] == pytest.approx(expected.pvalue, rel=1e-3)
        assert result["sites"] == sorted(members)

    for name, text in zip(names, as_files(cohort), strict=True):
        Path(f"{name}.csv").write_text(text)
        do("site", "init", name, "--name", name, "--data", f"{name}.csv", "--columns", "ward,arm")
    policies = [Path(name, "policy.toml").read_text() for name in names]
    founders = names[:4]
    address = f"127.0.0.1:{processes.free_port()}"
    do("federation", "init", "hub", "--address", address, *(f"{n}/card.toml" for n in founders))
    join_and_approve(founders)
    with serving(tmp_path, founders) as running:
        assert_scipys_result(founders)
        do("federation", "add", "hub", "late/card.toml")
        join_and_approve(names)
        running.start("late")
        assert_scipys_result(names)
    assert [Path(name, "policy.toml").read_text() for name in names] == policies


def test_a_notebook_asks_several_questions_on_one_connection(federation):
    assert_answers(federation)
    connection = federation._connection
    fit = federation.run(analysis="fit", x="smoking", variables=VARIABLES)
    assert (fit.dof, federation._connection) == (2, connection)
    assert [site.accepts for site in federation.status(**STUDY)] == [True] * 4


def test_a_submitted_app_runs_nowhere(servers, federation, tmp_path):
    app, mark, hub = tmp_path / "foreign", tmp_path / "ran", servers.root / "hub"
    app.mkdir()
    (app / "pyproject.toml").write_text(FOREIGN_APP)
    (app / "foreign.py").write_text(f"open({str(mark)!r}, 'w').close()\nserver = client = None")
    roster = Coordinator(hub).roster()
    (servers.home / ".flwr" / "config.toml").write_text(
        f'[superlink.hub]\naddress = "{roster.address}"\n'
        f'root-certificates = "{hub / "authority.pem"}"\n'
    )
    flower = Flower(servers.home, servers.environment)
    assert_answers(federation)
    flower.cli("run", app, "hub")

    def status():
        runs = json.loads(flower.cli("ls", "hub", "--format", "json"))["runs"]
        return [run["status"] for run in runs if "foreign" in run["fab-id"]]

    assert_answers(federation)
    assert status() == ["pending"]
    federation.close()
    assert_answers(federation)
    assert status() == ["finished:failed"]
    started = [
        child.cmdline()[2]
        for process in servers.running.values()
        for child in psutil.Process(process.pid).children(recursive=True)
    ]
    assert ([Path(program).name for program in started], mark.exists()) == (
        ["tether.py"],
        False,
    )


def test_a_node_logs_a_foreign_message_and_turns_it_away(servers, federation, monkeypatch):
    assert_answers(federation)
    hub = Coordinator(servers.root / "hub")
    monkeypatch.setattr(packets, "MESSAGE_TYPE", "train")
    with closing(
        LinkTransport(hub.roster(), (hub.folder / "superlink.secret").read_bytes())
    ) as courier:
        courier.online()
        assert list(courier.deliver({"west": b"run this"}, 60)) == [("west", TURNED_AWAY)]
    entry = Journal(servers.root / "west" / "fedchi2-log.jsonl").entries()[-1]
    assert (entry["event"], entry["type"]) == ("foreign", "train")


def test_a_site_on_another_version_is_named_and_not_called_offline(federation, monkeypatch):
    assert_answers(federation)
    monkeypatch.setattr(envelope, "PROTOCOL_VERSION", envelope.PROTOCOL_VERSION + 1)
    for site in federation.status():
        assert site.online
        assert "another version" in site.reason
    with pytest.raises(ProtocolError, match=r"west refused: .* another version"):
        federation.run(**STUDY)


def test_a_node_follows_no_redirect(servers):
    with superlink_client.client(
        internals.FleetHttpClient, Coordinator(servers.root / "hub").roster()
    ) as client:
        assert not client._client.follow_redirects


@pytest.mark.parametrize("exchange", ["1", "2", "3"])
def test_a_killed_node_is_named_and_the_next_question_works(servers, federation, exchange):
    def restart(*command):
        log = servers.root / "north.log"
        before = log.read_text().count("is online")
        servers.start("north", *command)
        wait_until(lambda: log.read_text().count("is online") > before)

    servers.kill("north")
    restart(sys.executable, str(Path(__file__).with_name("dying_node.py")), "north", exchange)
    stages = []
    with pytest.raises(ProtocolError, match=r"^north did not reply within 4 s"):
        federation.run(**STUDY, timeout=4, progress=stages.append)
    assert (stages[-1].exchange, servers.running["north"].wait(10)) == (int(exchange), -9)
    restart()
    assert_answers(federation)


def test_after_a_restart_of_the_superlink_the_next_question_works(servers, federation):
    assert_answers(federation)
    servers.kill("hub")
    with pytest.raises(ProtocolError, match="cannot reach the SuperLink"):
        federation.run(**STUDY, timeout=1)
    servers.start("hub")
    wait_until(lambda: (servers.root / "hub.log").read_text().count("Serving") == 2)
    assert_answers(federation)


def test_a_renewed_certificate_is_served_without_a_restart_by_hand(servers, federation, cli):
    before = (servers.root / "hub.log").read_text().count("Serving")
    assert cli("federation", "renew", servers.root / "hub").returncode == 0
    wait_until(lambda: (servers.root / "hub.log").read_text().count("Serving") > before)
    assert_answers(federation)


def test_a_folder_is_served_only_once(servers, federation):
    assert_answers(federation)
    for kind, name in (("site", "west"), ("federation", "hub")):
        assert "already serves" in fedchi2(kind, "serve", servers.root / name).stderr


def test_one_command_rehearses_it_all():
    study = ROOT / "examples" / "federation-study.toml"
    finished = fedchi2("federation", "rehearse", *FILES, "--study", study)
    assert finished.returncode == 0, finished.stderr
    assert "sites          east, north, south, west" in finished.stdout


def test_a_message_of_many_megabytes_reaches_a_node(servers, federation):
    assert_answers(federation)
    hub = Coordinator(servers.root / "hub")
    with closing(
        LinkTransport(hub.roster(), (hub.folder / "superlink.secret").read_bytes())
    ) as courier:
        courier.online()
        ((_, reply),) = courier.deliver({"west": bytes(40 * 2**20)}, 60)
    assert b"a message is malformed" in reply

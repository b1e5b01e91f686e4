"""Modelled devices on a simulated clock. CPU comes from a clock that the test winds itself."""

import builtins
import gc
import json
import re
import runpy
import shlex
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    Fleet,
    InputError,
    LocalGrid,
    ProtocolError,
    SecureAggregation,
    chi2_contingency,
    result_from_json,
    run_study,
    with_averaging,
    with_fedchi2,
)
from fedchi2_flwr.flower import run_config
from fedchi2_flwr.simulation import virtual_sites
from fedchi2_flwr.simulation.metering import metered
from fedchi2_flwr.stats import stable
from fedchi2_flwr.study.origin import Origin
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from tests.support import ROOT
from tests.support import flower as flower_tools
from tests.support.tables import random_tables, scipy_test, site_files

TABLES = random_tables(12, (3, 4))
COLUMNS = ("-x", "colour", "-y", "size")
SLOW = {"slow": {"like": "server", "slowdown": 10}}


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(autouse=True)
def nothing_sleeps(request, monkeypatch):
    if not request.node.get_closest_marker("flower"):
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("slept"))


def kinds(report):
    return {each.kind: each for each in report.kinds}


def counting_app(clock, seconds=1.0):
    """Counting takes each client `seconds`, and no other step takes any time."""

    def counts(node):
        clock.seconds += seconds
        return TABLES[node]

    return with_fedchi2(ClientApp(), lambda context: FedChi2Client(lambda: counts(context.node_id)))


def chi2_on(fleet, app, **settings):
    grid = fleet.grid(LocalGrid(fleet.client_app(app), len(TABLES)))
    result = FedChi2Strategy(shape=(3, 4), clients=len(TABLES), **settings).start(grid)
    return result, grid.report()


def training_app(work=lambda context: None, app=None):
    """Client i returns the model i."""
    app = app or ClientApp()

    @app.train()
    def train(message, context):
        work(context)
        arrays = ArrayRecord([np.full(1000, float(context.node_id))])
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    return app


def averaged_on(fleet, app, wrap=lambda strategy: strategy):
    grid = fleet.grid(LocalGrid(fleet.client_app(app), 12))
    result = wrap(FedAvg(fraction_evaluate=0)).start(grid, ArrayRecord([np.zeros(1000)]), 1)
    return result.arrays.to_numpy_ndarrays()[0][0], grid.report()


def test_a_reply_takes_its_latency_its_bytes_and_its_scaled_cpu(clock):
    app = ClientApp()
    replies = []

    @app.query()
    def query(message, context):
        clock.seconds += 0.5
        content = RecordDict({"arrays": ArrayRecord([np.zeros(10_000, np.uint8)])})
        replies.append(Message(content, reply_to=message))
        return replies[0]

    figures = "pi: slowdown=3, down-mbps=0.8, up-mbps=0.08, latency-ms=250, memory-mb=900"
    fleet = Fleet("pi", devices=figures, cpu_clock=clock)
    grid = fleet.grid(LocalGrid(fleet.client_app(app), 1))
    message = Message(RecordDict({"arrays": ArrayRecord([np.zeros(50_000, np.uint8)])}), 0, "query")
    (reply,) = grid.send_and_receive([message])
    clock.seconds += 2
    report = grid.report()

    down, up = (len(message_to_proto(each).SerializeToString()) for each in (message, replies[0]))
    assert list(reply.content) == ["arrays"]
    (pi,) = report.kinds
    assert (pi.bytes_down, pi.bytes_up, pi.cpu_seconds) == (down, up, 1.5)
    assert report.server_seconds == 2
    # 0.8 Mbit/s is 100,000 bytes a second.
    assert report.seconds == pytest.approx(0.25 + down / 100_000 + 1.5 + up / 10_000 + 2)


@pytest.mark.parametrize("method", ["exact", "table"])
def test_slow_devices_miss_the_deadline_and_the_answer_is_scipys_on_the_rest(clock, method):
    fleet = Fleet({"server": 10, "slow": 2}, devices=SLOW, deadline=9, cpu_clock=clock)
    result, report = chi2_on(fleet, counting_app(clock), method=method)
    pooled = TABLES[list(report.finishers)].sum(axis=0)
    assert (result.n, result.clients_finished) == (pooled.sum(), 10)
    assert result.statistic == pytest.approx(scipy_test(pooled).statistic, abs=2e-4)
    assert (kinds(report)["slow"].late, kinds(report)["server"].finished) == (2, 10)
    assert report.exchange_seconds.count(9) == 1


def test_with_a_longer_deadline_the_server_waits_for_the_slowest(clock):
    fleet = Fleet({"server": 10, "slow": 2}, devices=SLOW, deadline=11, cpu_clock=clock)
    result, report = chi2_on(fleet, counting_app(clock), method="table")
    assert result.n == TABLES.sum()
    # The rest is four round trips of 4 ms, and a few kilobytes.
    assert 10 < report.seconds < 10.1


@pytest.mark.parametrize("method", ["exact", "table"])
@pytest.mark.parametrize("seed", range(6))
def test_the_finishers_are_those_in_the_answer_whenever_the_others_leave(clock, method, seed):
    devices = {"restless": {"like": "server", "leaving": 1}}
    fleet = Fleet({"server": 10, "restless": 2}, devices=devices, seed=seed, cpu_clock=clock)
    result, report = chi2_on(fleet, counting_app(clock), method=method)
    pooled = TABLES[list(report.finishers)].sum(axis=0)
    assert result.n == pooled.sum()
    assert result.statistic == pytest.approx(scipy_test(pooled).statistic, abs=2e-4)
    restless = kinds(report)["restless"]
    assert restless.left + restless.finished == 2
    assert report.exchange_seconds.count(120) >= bool(restless.left)


@pytest.mark.parametrize("masked", [False, True])
def test_fedavg_averages_those_that_were_in_time(clock, masked):
    def work(context):
        clock.seconds += 1

    fleet = Fleet({"server": 10, "slow": 2}, devices=SLOW, deadline=9, cpu_clock=clock)
    if masked:
        app = training_app(work, with_averaging(ClientApp()))
        mean, report = averaged_on(fleet, app, SecureAggregation)
    else:
        mean, report = averaged_on(fleet, training_app(work))
    assert len(report.finishers) == 10
    assert mean == pytest.approx(np.mean(report.finishers), abs=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the peak")
def test_a_device_that_needs_more_memory_than_it_has_fails(clock):
    devices = {"small": {"like": "server", "memory_mb": 110}}
    fleet = Fleet({"server": 9, "small": 3}, devices=devices, cpu_clock=clock)

    def made_up_data(context):
        with Fleet.uncharged():
            np.ones(80_000_000, np.uint8)

    mean, report = averaged_on(fleet, training_app(lambda _: np.ones(80_000_000, np.uint8)))
    assert kinds(report)["small"].out_of_memory == 3
    assert mean == pytest.approx(np.mean(report.finishers))
    _, report = averaged_on(fleet, training_app(made_up_data))
    assert len(report.finishers) == 12


def test_weak_phones_decline_to_be_keepers_unless_their_profile_is_changed(clock):
    mix = {"weak-phone": 9, "server": 3}
    fleet = Fleet(mix, devices="weak-phone: leaving=0", cpu_clock=clock)
    result, report = chi2_on(fleet, counting_app(clock), method="exact")
    assert (kinds(report)["weak-phone"].keepers, kinds(report)["server"].keepers) == (0, 3)
    assert result.statistic == pytest.approx(scipy_test(TABLES.sum(axis=0)).statistic, abs=2e-4)

    fleet = Fleet("weak-phone", devices="weak-phone: leaving=0", cpu_clock=clock)
    with pytest.raises(ProtocolError, match="keeper"):
        chi2_on(fleet, counting_app(clock), method="exact")
    fleet = Fleet("weak-phone", devices="weak-phone: leaving=0, keeper=true", cpu_clock=clock)
    assert chi2_on(fleet, counting_app(clock), method="exact")[1].kinds[0].keepers == 5


def test_an_exception_reaches_the_server_and_is_counted(clock):
    app = training_app(lambda context: 1 / context.node_id)
    mean, report = averaged_on(Fleet("server", cpu_clock=clock), app)
    assert (mean, report.kinds[0].failed) == (pytest.approx(6), 1)


def test_kinds_keep_to_their_shares_and_the_seed_fixes_who_is_which(clock):
    def report_for(seed):
        fleet = Fleet(
            "weak-phone=1, mid-phone=2, server=2", deadline=0.1, seed=seed, cpu_clock=clock
        )
        return averaged_on(fleet, training_app())[1]

    counts = {each.kind: each.devices for each in report_for(0).kinds}
    assert counts == {"weak-phone": 2, "mid-phone": 5, "server": 5}
    assert report_for(0).finishers == report_for(0).finishers != report_for(1).finishers


def test_imports_and_dealing_the_data_are_not_charged(clock, monkeypatch):
    Path("slow_to_load.py").write_text("import builtins\nbuiltins.fleet_clock.seconds += 100\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(builtins, "fleet_clock", clock, raising=False)
    records = virtual_sites.records

    def slow_records(*arguments):
        clock.seconds += 100
        return records(*arguments)

    monkeypatch.setattr(virtual_sites, "records", slow_records)
    question = Question(variables=(Variable("sex", levels=("Female", "Male")),))
    plain_import = builtins.__import__
    with metered(clock) as meter:
        import slow_to_load  # noqa: F401

        virtual_sites.source(Origin(), 0, 3).tables(question, [(0,)])
        clock.seconds += 1
    del sys.modules["slow_to_load"]
    assert (meter.cpu_seconds, clock.seconds) == (1, 201)
    assert builtins.__import__ is plain_import
    assert gc.isenabled()


def test_every_client_pays_for_drawing_the_papers_matrix(clock, monkeypatch):
    normals = stable.randomness.normals

    def slow_normals(*arguments):
        clock.seconds += 1
        return normals(*arguments)

    monkeypatch.setattr(stable.randomness, "normals", slow_normals)
    _, report = chi2_on(Fleet("server", cpu_clock=clock), counting_app(clock, 0), method="paper")
    assert report.kinds[0].cpu_seconds == 1


def test_a_real_site_sends_no_measurement():
    app = Fleet("weak-phone").client_app(training_app())
    LocalGrid(app, 1)
    context = Context(1, 0, {"partition-id": 0, "num-partitions": 3}, RecordDict(), {})
    reply = app(Message(RecordDict(), 0, "train"), context)
    assert list(reply.content) == ["arrays", "metrics"]


def test_real_sites_cannot_be_given_a_fleet():
    with pytest.raises(InputError, match="fleet applies only to simulations"):
        run_config.settings_of({"data": "sites", "fleet": "server"}, run_id=1)


def test_nodes_that_are_not_measured_are_refused(clock):
    grid = Fleet("server").grid(LocalGrid(counting_app(clock), 12))
    with pytest.raises(InputError, match=r"fleet\.client_app\(app\)"):
        FedChi2Strategy(shape=(3, 4), clients=12).start(grid)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fleet", "watch=1"], "no kind of device 'watch'; choose from weak-phone"),
        (["--fleet", "server:1"], "cannot read 'server:1'"),
        (["--fleet", "server=1,server=2"], "server is given twice"),
        (["--fleet", "server=0"], "a share above 0"),
        (["--fleet", ""], "a share above 0"),
        (["--fleet", "server=-1"], "fleet: server must be a share of 0 or more"),
        (["--fleet", "server=nan"], "such as 20; got nan"),
        (["--fleet", "server", "--deadline", "0"], "deadline: expected float > 0"),
        (["--deadline", "5"], "set fleet too"),
        (["--fleet", "pi", "--devices", "pi slowdown=2"], "cannot read 'pi slowdown=2'"),
        (["--fleet", "pi", "--devices", "pi: slowdown=2"], "give down-mbps, up-mbps"),
        (["--fleet", "pi", "--devices", "pi: like=cake"], "no kind of device 'cake'"),
        (["--fleet", "server", "--devices", "server: slowdwn=2"], "slowdown"),
        (["--fleet", "server", "--devices", "server: leaving=2"], "0.1 for 10%; got 2"),
        (["--fleet", "server", "--devices", "server: keeper=no"], "true or false; got 'no'"),
        (["--fleet", "server", "--devices", "server: up_mbps=0"], "up-mbps must be megabits"),
    ],
)
def test_bad_input_is_named(cli, options, message):
    finished = cli("test", *site_files(TABLES[:3]), *COLUMNS, *options)
    assert finished.returncode == 2
    assert message in finished.stderr


def test_the_command_reports_the_fleet_in_text_and_json(cli):
    files = site_files(TABLES)
    options = ["--fleet", "server=10, far=2", "--devices", "far: like=server, latency-ms=900000"]
    finished = cli("test", *files, *COLUMNS, *options, "--output", "result.json")
    text = " ".join(finished.stdout.split())
    assert "The devices are modelled" in text
    assert "far: 0 of 2 finished, 2 late." in text
    stored = Path("result.json").read_text()
    pooled = TABLES[json.loads(stored)["fleet"]["finishers"]].sum(axis=0)
    result = result_from_json(stored)
    assert result.statistic == pytest.approx(scipy_test(pooled).statistic, abs=2e-4)
    assert "far: 0 of 2 finished" in result.to_html()


@pytest.mark.parametrize("on_records", [False, True])
def test_the_functions_take_a_fleet(clock, on_records):
    devices = {"far": {"like": "server", "latency_ms": 20_000}}
    fleet = Fleet({"server": 10, "far": 2}, devices=devices, deadline=10, cpu_clock=clock)
    if on_records:
        result = run_study(site_files(TABLES), x="colour", y="size", fleet=fleet)
    else:
        result = chi2_contingency(TABLES, fleet=fleet)
    pooled = TABLES[list(result.fleet.finishers)].sum(axis=0)
    assert result.clients_finished == 10
    assert result.statistic == pytest.approx(scipy_test(pooled).statistic, abs=2e-4)
    with pytest.raises(InputError, match="must be a Fleet"):
        chi2_contingency(TABLES, fleet="server")


def test_too_many_late_devices_get_advice_that_works(cli):
    command = ["test", *site_files(TABLES[:4]), *COLUMNS, "--fleet", "server"]
    command += ["--devices", "server: latency-ms=900000"]
    failed = cli(*command)
    assert failed.returncode == 1
    assert "4 missed the deadline. Raise deadline, which is 120 s" in failed.stderr
    assert cli(*command, "--deadline", "2000").returncode == 0


def test_a_fleet_without_keepers_gets_advice_that_works(cli):
    command = ["test", *site_files(TABLES[:4]), *COLUMNS, "--fleet", "weak-phone", "--devices"]
    failed = cli(*command, "weak-phone: leaving=0")
    assert "as in 'weak-phone: keeper=true'" in failed.stderr
    assert cli(*command, "weak-phone: leaving=0, keeper=true").returncode == 0


def test_a_ledger_and_several_analyses_keep_the_report(cli):
    Path("study.toml").write_text(
        'x = "colour"\ny = "size"\nfleet = "server"\nledger = "ledger.jsonl"\n'
        '[[analyses]]\nmethod = "exact"\n[[analyses]]\nmethod = "table"\n'
    )
    finished = cli("run", *site_files(TABLES[:3]), "--study", "study.toml", "--json")
    assert result_from_json(finished.stdout).fleet.finishers == (0, 1, 2)


def test_the_page_runs_as_typed(cli, capsys):
    page = (ROOT / "docs" / "reference" / "fleets.md").read_text("utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
        assert "mid-phone: " in capsys.readouterr().out
    assert names["grid"].report().kinds[0].updates_counted
    own = tomllib.loads(blocks["toml"])
    Fleet(own["fleet"], devices=own["devices"])
    _, *words = shlex.split(blocks["sh"])
    assert "weak-phone: " in cli(*words, "--pvalue", "asymptotic", "--seed", "1").stdout


@pytest.mark.flower
@pytest.mark.slow
def test_500_mixed_clients_through_flwr_run_give_scipys_answer_on_those_that_finished(tmp_path):
    """Each client has a file's rows with its own number, so the test knows whose records count."""
    tables = random_tables(500, (4, 5), mean=3)
    lines = ["device,colour,size"]
    for (client, row, column), count in np.ndenumerate(tables):
        lines += [f"d{client:03},r{row},c{column}"] * count
    data = tmp_path / "records.csv"
    data.write_text("\n".join(lines) + "\n")
    output = tmp_path / "result.json"
    config = tomllib.loads((ROOT / "configs" / "fleet.toml").read_text())
    # Discovering the levels would take a larger upload than any phone can make by the deadline.
    study = tmp_path / "study.toml"
    study.write_text(
        'x = "colour"\ny = "size"\n'
        '[variables.colour]\nlevels = ["r0", "r1", "r2", "r3"]\n'
        '[variables.size]\nlevels = ["c0", "c1", "c2", "c3", "c4"]\n'
    )
    config |= {"data": str(data), "site-column": "device", "study": str(study)}
    config |= {"clients": 500, "output": str(output)}
    pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())

    with flower_tools.simulation() as flower:
        log = flower.run(ROOT, 500, pairs)
    assert output.exists(), log
    result = result_from_json(output.read_text())
    by_kind = kinds(result.fleet)
    assert [by_kind[kind].devices for kind in ("weak-phone", "mid-phone", "server")] == [
        100,
        350,
        50,
    ]
    assert by_kind["weak-phone"].late > 0
    assert by_kind["weak-phone"].finished > 0
    assert by_kind["weak-phone"].keepers == 0

    pooled = tables[list(result.fleet.finishers)].sum(axis=0)
    expected = scipy_test(pooled)
    assert len(result.fleet.finishers) == result.clients_finished < 500
    assert (result.n, result.dof) == (pooled.sum(), expected.dof)
    assert result.statistic == pytest.approx(expected.statistic, abs=2e-4)
    assert result.pvalue == pytest.approx(expected.pvalue, abs=1e-4)
    assert "The devices are modelled" in log


@pytest.mark.flower
@pytest.mark.slow
def test_the_example_compares_the_tests_with_fedavg_through_flwr_run():
    folder = ROOT / "examples" / "fleet-app"
    with flower_tools.simulation() as flower:
        log = flower.run(folder, 50)
        assert flower.last_status() == "finished:completed", log
    for name in (*runpy.run_path(str(folder / "fleet_app.py"))["TESTS"], "FedAvg"):
        assert f"\n{name}\nThe devices are modelled" in log

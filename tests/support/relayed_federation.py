"""Four sites under the default policy and their SuperLink, as real processes behind a relay."""

import time
from contextlib import ExitStack, closing

import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower import internals, processes
from fedchi2_flwr.flower.link import superlink_client
from fedchi2_flwr.flower.link.link_transport import LinkTransport
from tests.support import ROOT
from tests.support.commands import fedchi2
from tests.support.relay import Relay

FILES = sorted((ROOT / "examples" / "sites").glob("*.csv"))
NAMES = [path.stem for path in FILES]
_STUDY = """
x = "smoking"
y = "cough"
min-cell = 5
variables = { smoking = ["never", "former", "current"], cough = ["no", "yes"] }
"""


class RelayedFederation(ExitStack):
    """All traffic but the coordinator's own passes through `relay`."""

    def __init__(self, root, read_requests=False):
        super().__init__()
        self.root = root
        self.hub = root / "hub"
        self.study = root / "study.toml"
        self._read_requests = read_requests
        self._running = {}

    def __enter__(self):
        try:
            self._set_up()
            self.enter_context(self.relay)
            _, self._environment = self.enter_context(processes.private_home())
            for name in ("hub", *NAMES):
                self.start(name)
            for name in NAMES:
                approved = fedchi2("site", "approve", self.root / name, self.study, "--yes")
                assert approved.returncode == 0, approved.stderr
            wait_until(lambda: all("is online" in self.output(name) for name in NAMES))
        except BaseException:
            self.close()
            raise
        return self

    def _set_up(self):
        port = processes.free_port()
        self._listen = f"127.0.0.1:{port}"
        self.relay = Relay(port)
        self.study.write_text(_STUDY)
        columns = ["smoking", "cough"]
        sites = [Site.set_up(self.root / f.stem, f.stem, f, columns, {}) for f in FILES]
        cards = [site.card for site in sites]
        self.roster = Coordinator.create(self.hub, self.relay.address, cards, "Ada", ()).roster()
        for site in sites:
            site.join(self.roster)
        if self._read_requests:
            self.relay.read_requests(self.hub)

    def start(self, name, program=("fedchi2", "site", "serve")):
        command = [*program, name]
        if name == "hub":
            command = ["fedchi2", "federation", "serve", "hub", "--listen", self._listen]
        log = self.enter_context((self.root / f"{name}.log").open("ab"))
        process = processes.running(command, self._environment, self.root, log)
        self._running[name] = self.enter_context(process)

    def pid(self, name):
        return self._running[name].pid

    def kill(self, name):
        processes.end_tree(self.pid(name))

    def output(self, name):
        return (self.root / f"{name}.log").read_text()

    def transport(self):
        return closing(LinkTransport(self.roster, (self.hub / "superlink.secret").read_bytes()))

    def control(self):
        """Return a client of the SuperLink's Control API, which does not pass the relay."""
        return superlink_client.client(internals.ControlHttpClient, self.roster, bound=self._listen)

    def times_offline(self):
        """Return, for each node, its state and when the SuperLink last counted it as gone."""
        with self.control() as control:
            nodes = control.ListNodes(internals.control_pb2.ListNodesRequest()).nodes_info
        return sorted((node.node_id, node.status, node.last_deactivated_at) for node in nodes)


def assert_right(result):
    pooled = pd.concat(pd.read_csv(path, sep="[,;]", engine="python") for path in FILES)
    pooled = pooled.replace({"No": "no", "Yes": "yes"})
    table = pd.crosstab(pooled["smoking"].to_numpy(), pooled["cough"].to_numpy())
    expected = stats.chi2_contingency(table, correction=False)
    # The statistic is summed in fixed point.
    assert result.statistic == pytest.approx(expected.statistic, abs=1e-4)
    assert result.pvalue == pytest.approx(expected.pvalue, rel=1e-3)
    assert result.sites == tuple(NAMES)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)

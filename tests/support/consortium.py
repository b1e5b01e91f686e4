"""A federation's real folders and protocol, in this process, with a server that tests can bend."""

from pathlib import Path

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.asking import Analyst, Inquiry
from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.federation import levels, records

NAMES = "Aarau", "Basel", "Chur", "Davos"
OPEN_POLICY = """
format = 2
require-approval = true
columns = ["x", "y"]
methods = ["exact", "table", "sketch", "paper", "stratified", "heterogeneity", "private"]
total-epsilon = 10
"""


class Consortium:
    """A site for each table, with the columns x and y, and the analyst Ada, who coordinates.

    Without a `policy`, the sites keep the one that `site init` writes. The consortium is its own
    transport: `relay` sees every message on its way to a site, and `traffic` keeps the site, the
    message and the reply. For a test that is to run on both protocols, use the `deploy` fixture.
    """

    def __init__(self, tables, policy=None, names=NAMES, folder=Path()):
        self.sites = {}
        self.shape = tables[0].shape
        self.folder = folder
        for name, table in zip(names, tables, strict=False):
            data = folder / f"{name}.csv"
            data.write_text(records(table))
            self.sites[name] = Site.set_up(folder / name, name, data, ["x", "y"], {})
            if policy:
                (folder / name / "policy.toml").write_text(policy)
        cards = [site.card for site in self.sites.values()]
        self.coordinator = Coordinator.create(folder / "hub", "127.0.0.1:9", cards, "Ada", ())
        self.join()
        self.responders = {name: Responder(site) for name, site in self.sites.items()}
        self.traffic = []

    def join(self):
        """Have every listed site adopt the coordinator's latest federation file."""
        for name in self.coordinator.roster().sites:
            self.sites[name].join(self.coordinator.roster())

    def analyst(self, folder="hub"):
        member = Member(self.folder / folder, "analyst")
        return Analyst(member.name, member.keys(member.roster()), member.roster())

    def study(self, study=None, **settings):
        """Read a study file, or else declare the tables' levels and test x against y."""
        if study:
            return study_from(RawSettings(study, settings))
        pair = {} if "analysis" in settings else {"x": "x", "y": "y"}
        return study_from(RawSettings(None, {"variables": levels(self.shape), **pair, **settings}))

    def approve(self, days=1, **settings):
        terms = self.analyst().terms(self.study(**settings))
        for site in self.sites.values():
            is_new = site.name in terms.newcomers
            exposed = ApprovalGate(site, terms).exposed_release if is_new else None
            site.approvals.approve(terms, days, exposed_release=exposed)
        return terms

    def inquiry(self, kind=Inquiry, **settings):
        return kind(self.analyst(), self, self.study(**settings))

    def run(self, kind=Inquiry, **settings):
        """Approve the study at every site, and run it."""
        self.approve(**settings)
        return self.inquiry(kind, **settings).run()

    def online(self):
        return set(self.responders)

    def relay(self, site, data):
        return self.responders[site].answer(data, 1)

    def deliver(self, messages, timeout):
        for site, data in messages.items():
            reply = self.relay(site, data)
            self.traffic.append((site, data, reply))
            yield site, reply

    def log(self, name):
        return Journal(self.folder / name / "fedchi2-log.jsonl").entries()

    def released(self):
        """Return what the logs of all sites say has left them."""
        entries = [entry for name in self.sites for entry in self.log(name)]
        return [entry["what"] for entry in entries if entry["event"] == "released"]

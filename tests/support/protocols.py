"""Sites with given records and policies, on either protocol, in this process and really masked.

A test that takes the `deploy` fixture runs twice: on the secure sum under stock Flower, and in a
federation. `deploy(files, rules)` sets the sites up, each time in a new folder::

    def test_a_column_must_be_allowed(deploy):
        sites = deploy(FILES, "columns = ['x']")
        assert "does not allow column 'y'" in sites.outcome()

`rules` is the body of a policy: one for all sites, or a list with one for each. The line that gives
the format is added, and so are the first file's columns, unless the rules name some.
"""

import tomllib
from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import ProtocolError
from fedchi2_flwr.engine.runner import Runner
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.federation.asking import Inquiry
from fedchi2_flwr.flower.envelope import unpack
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.wire import messages as m
from tests.support.consortium import Consortium
from tests.support.federation import Federation
from tests.support.grids import RecordingGrid, received_bytes

RESULT = "a result"


def screen_text(sections):
    """Return an approval screen with its details, and each item on one line."""
    return "\n".join(approval_screen.lines(sections, details=True, width=10**6))


class Deployment:
    """What a test can do with the sites on either protocol. They are numbered from 0.

    With `approving`, a federation's operators approve each study before it runs. Under stock
    Flower there are no approvals.
    """

    format = 2

    def __init__(self, folder, files, rules=None, approving=True):
        folder.mkdir()
        self.folder = folder
        self.numbers = range(len(files))
        self.approving = approving
        self._columns = files[0].splitlines()[0].split(",")
        if not isinstance(rules, list):
            rules = [rules] * len(files)
        self._set_up(files, [self._policy(own) for own in rules])

    def run(self, absent=(), **settings):
        """Run a study without the `absent` sites. Unless it names columns, it tests x against y."""
        if not {"x", "y", "columns", "analyses"} & settings.keys():
            settings = {"x": "x", "y": "y", **settings}
        return self._run(absent, settings)

    def outcome(self, **settings):
        """Return all that the analyst is told of a run that fails, or else RESULT."""
        try:
            self.run(**settings)
        except ProtocolError as error:
            return str(error)
        return RESULT

    def log(self, site=0, event=None):
        entries = Journal(self.log_path(site)).entries()
        return [entry for entry in entries if event in (None, entry["event"])]

    def key_path(self, site):
        """Return the file of the secret from which the site derives its lasting noise."""
        return Path(f"{self.log_path(site)}.key")

    def _policy(self, rules):
        rules = rules or ""
        columns = "" if "columns" in tomllib.loads(rules) else f"columns = {self._columns}\n"
        return f"format = 2\n{columns}{rules}"


class Stock(Deployment):
    """The secure sum under stock Flower. `grid` has the messages of the last run."""

    name = "stock"
    has_approvals = False

    @property
    def grid(self):
        return self._nodes.last

    def data_path(self, site):
        return Path(self._nodes.configs[site]["data-path"])

    def policy_path(self, site):
        return Path(self._nodes.configs[site]["policy-path"])

    def log_path(self, site):
        return Path(self._nodes.configs[site]["log-path"])

    def label(self, site):
        """Return what the analyst's messages call the site."""
        return f"node {site}"

    def unless_approved(self, reason):
        """Return what the analyst hears of a study that only an approval could allow."""
        return reason

    def uploaders(self):
        """Return the sites that sent masked values in the last run."""
        return {node for node, _ in self.grid.steps(m.Masked)}

    def replies(self):
        """Return the site and the length of every reply in the last run."""
        replies = self.grid.received
        return [(reply.metadata.src_node_id, len(unpack(reply.content))) for reply in replies]

    def received(self):
        """Return all bytes that the sites sent in the last run."""
        return received_bytes(self.grid)

    def keeping_secrets(self):
        """Return the sites that still hold the state of a run."""
        return {node for node, context in self.grid._contexts.items() if context.state}

    def _set_up(self, files, policies):
        self._nodes = Federation(files, policies, folder=self.folder)

    def _run(self, absent, settings):
        return self._nodes.run(absent, **{"kind": RecordingGrid, **settings})


class StockFormat1(Stock):
    """Rules are the whole of a policy in format 1. None stands for a node without a policy."""

    name = "stock-format-1"
    format = 1

    def _policy(self, rules):
        return rules


class Federated(Deployment):
    """A federation with one analyst. Its methods mean what those of `Stock` do."""

    name = "federation"
    has_approvals = True

    def data_path(self, site):
        return self.folder / f"{self.label(site)}.csv"

    def policy_path(self, site):
        return self.folder / self.label(site) / "policy.toml"

    def log_path(self, site):
        return self.folder / self.label(site) / "fedchi2-log.jsonl"

    def label(self, site):
        return f"Site{site}"

    def unless_approved(self, reason):
        return "waits for the site's approval"

    def approval_screen(self, site=0, **settings):
        """Return all that the site's operator can read before approving the study."""
        return screen_text(self.screen_sections(site, **settings))

    def screen_sections(self, site=0, **settings):
        terms = self.consortium.analyst().terms(study_from(RawSettings(None, settings)))
        return approval_screen.sections(self.consortium.sites[self.label(site)], terms)

    def uploaders(self):
        # Uploads are encrypted to the analyst, so only the logs tell them from other replies.
        return {site for site in self.numbers if self._uploads(site) > self._uploads_before[site]}

    def replies(self):
        numbers = {self.label(site): site for site in self.numbers}
        return [(numbers[name], len(reply)) for name, _, reply in self.consortium.traffic]

    def received(self):
        return b"".join(reply for _, _, reply in self.consortium.traffic)

    def keeping_secrets(self):
        responders = self.consortium.responders
        return {site for site in self.numbers if responders[self.label(site)]._runs}

    def _set_up(self, files, policies):
        # `site init` checks the file, so the real records and policies are put in afterwards.
        placeholders = np.ones((len(files), 2, 2), int)
        names = [self.label(site) for site in self.numbers]
        self.consortium = Consortium(placeholders, names=names, folder=self.folder)
        for site in self.numbers:
            self.data_path(site).write_text(files[site])
            self.policy_path(site).write_text(policies[site])

    def _run(self, absent, settings):
        present = [self.label(site) for site in self.numbers if site not in absent]
        study = study_from(RawSettings(None, {"participants": present, **settings}))
        inquiry = Inquiry(self.consortium.analyst(), self.consortium, study)
        if self.approving:
            for name in present:
                self.consortium.sites[name].approvals.approve(inquiry.terms, days=1)
        self.consortium.traffic.clear()
        self._uploads_before = [self._uploads(site) for site in self.numbers]
        return inquiry.run()

    def _uploads(self, site):
        if not self.log_path(site).is_file():
            return 0
        return [entry["what"] for entry in self.log(site, "released")].count("masked values")


BOTH_PROTOCOLS = Stock, Federated


def only_on(*kinds, because):
    """Mark a test whose case cannot arise on one protocol. `because` tells the reader why."""
    return _running_on(kinds)


def _running_on(kinds):
    return pytest.mark.parametrize("deploy", kinds, indirect=True, ids=lambda kind: kind.name)


# For a rule that format 1 has too. A federation takes only format 2.
in_both_formats = _running_on([StockFormat1, *BOTH_PROTOCOLS])
only_in_format_1 = only_on(StockFormat1, because="a federation refuses a policy in format 1")


def totals_seen(monkeypatch):
    """Return a list that gets the total of every round, as the analyst's process sees it."""
    seen = []
    accept = Runner.accept

    def record(runner, total):
        seen.append(total)
        accept(runner, total)

    monkeypatch.setattr(Runner, "accept", record)
    return seen

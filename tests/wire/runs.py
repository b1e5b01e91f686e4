"""Whole runs of both protocols by the real code, in the form that `wire-format.md` describes."""

import hashlib
import tomllib
from dataclasses import dataclass
from datetime import datetime
from unittest import mock

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from flwr.app import ConfigRecord, RecordDict

from fedchi2_flwr.engine.runner import Runner
from fedchi2_flwr.engine.session import Session
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import MessageError, RefusalError, SiteError
from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.asking import Analyst, Inquiry
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.federation.roster import NODE_CURVE, ROSTER, Roster, site_id
from fedchi2_flwr.federation.site_folder import POLICY, Site
from fedchi2_flwr.flower.envelope import RECORD, pack, unpack
from fedchi2_flwr.reading.reader import read_at_site
from fedchi2_flwr.site import data_log, run_stamps
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.site.data_file import DataFile
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.site.participant import Participant
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import PROTOCOL_VERSION, Envelope
from tests.wire.recording import Recorder

# Flower's ids are random 64-bit numbers. These differ in length, and two are past 2^63.
RUN_ID = 17_402_998_113_645_120_771
NODES = 7, 301, 70_001, 5_000_000_029, 9_300_000_000_000_000_011, 18_000_000_000_000_000_003
# The order of these names is not that of their ids.
NAMES = "Aarau", "Basel", "Genève", "Zürich"
ANALYST = "Ada"

STAGES = "one", "two", "three", "four"
OUTCOMES = "no", "yes"
PAIR = {"x": "stage", "y": "outcome", "variables": {"stage": STAGES, "outcome": OUTCOMES}}
COMPARISON = {
    "analysis": "heterogeneity",
    "x": "stage",
    "variables": {"stage": STAGES},
    "resolution": 0.01,
}

AMPLE = [
    [[9, 4], [6, 7], [3, 8], [5, 5]],
    [[7, 2], [5, 5], [4, 9], [2, 6]],
    [[8, 5], [7, 4], [2, 6], [3, 7]],
    [[6, 3], [4, 8], [5, 7], [0, 4]],
    [[9, 1], [8, 6], [1, 5], [4, 3]],
    [[5, 6], [3, 3], [6, 9], [1, 8]],
]
# Pooled, stage two has 2 records with "yes". It is withheld, and stage four with it.
SPARSE = [
    [[9, 4], [6, 1], [3, 8], [5, 5]],
    [[7, 2], [5, 0], [4, 9], [2, 6]],
    [[8, 5], [7, 1], [2, 6], [3, 7]],
    [[6, 3], [4, 0], [5, 7], [0, 4]],
]

_STOCK_POLICY = """
format = 2
require-approval = false
columns = ["stage", "outcome"]
methods = ["exact", "table"]
min-cell = 5
min-clients = 4
[variables]
stage = ["one", "two", "three", "four"]
outcome = ["no", "yes"]
"""
_STAMP = 1_772_323_200_000_000
_FEDERATION_POLICY = """
format = 2
require-approval = true
columns = ["stage", "outcome"]
methods = ["exact", "table", "heterogeneity"]
"""


@dataclass(frozen=True)
class Run:
    """A study and its sites. `drops_out` and `has_stray_record` are places among the tables."""

    about: str
    settings: dict
    tables: list
    policy: str | None = None
    drops_out: int | None = None
    has_stray_record: int | None = None
    keepers: tuple = NAMES[:3]

    def records(self, place):
        """Return a site's data, as a stage, an outcome, and how many records have both."""
        cells = np.ndenumerate(self.tables[place])
        records = [[STAGES[row], OUTCOMES[column], int(count)] for (row, column), count in cells]
        if place == self.has_stray_record:
            records.append(["one", "perhaps", 1])
        return records

    def write_data(self, place, folder):
        lines = ["stage,outcome"]
        for stage, outcome, count in self.records(place):
            lines += [f"{stage},{outcome}"] * count
        path = folder / f"data{place}.csv"
        path.write_text("\n".join(lines), "utf-8")
        return path

    def study(self):
        return study_from(RawSettings(None, self.settings))


STOCK_RUNS = {
    "stock-table": Run(
        "The pooled table, with the checks on the data.", {**PAIR, "method": "table"}, AMPLE[:3]
    ),
    "stock-fault": Run(
        "One site has an undeclared value. It raises flags, and the server closes the run.",
        {**PAIR, "method": "table", "checks": False},
        AMPLE[:3],
        has_stray_record=1,
    ),
    "stock-exact-dropout": Run(
        "The statistic, from six sites with five keepers. One keeper drops out before its upload.",
        {**PAIR, "method": "exact", "checks": False, "keepers": NODES[1:]},
        AMPLE,
        drops_out=2,
    ),
    "stock-table-min-cell": Run(
        "The table under min_cell, with two rows withheld.",
        {**PAIR, "method": "table", "min_cell": 5, "checks": False},
        SPARSE[:3],
    ),
    "stock-exact-min-cell": Run(
        "The statistic under min_cell, with two rows withheld and a spare keeper. The sites have "
        "a policy, so they want the roster and set conditions.",
        {**PAIR, "method": "exact", "min_cell": 5, "checks": False},
        SPARSE,
        policy=_STOCK_POLICY,
    ),
    "stock-two-rounds": Run(
        "A comparison of the sites: the class totals, and then each site's deviations.",
        {**COMPARISON, "checks": False},
        AMPLE[:3],
    ),
}
FEDERATION_RUNS = {
    "federation-exact": Run(
        "The statistic, from three sites that are all keepers.",
        {**PAIR, "method": "exact", "checks": False},
        AMPLE[:3],
    ),
    "federation-exact-min-cell": Run(
        "The statistic under min_cell, with two rows withheld and a site that is no keeper.",
        {**PAIR, "method": "exact", "min_cell": 5, "checks": False},
        SPARSE,
        keepers=("Zürich", "Aarau", "Genève"),
    ),
    "federation-two-rounds": Run(
        "A comparison of the sites: the class totals, and then each site's deviations.",
        {**COMPARISON, "checks": False},
        AMPLE[:3],
    ),
}
RUNS = STOCK_RUNS | FEDERATION_RUNS


def as_record(envelope):
    """Return the fields of the Flower record that carries an envelope."""
    record = pack(envelope)[RECORD]
    return {
        "version": record["version"],
        "step": record["step"].hex(),
        "request": record["request"].hex(),
    }


def as_envelope(record):
    fields = {name: bytes.fromhex(record[name]) for name in ("step", "request")}
    return unpack(RecordDict({RECORD: ConfigRecord({"version": record["version"], **fields})}))


class StockSites:
    """The sites of a run under stock Flower, and the transport to them."""

    run_id = RUN_ID

    def __init__(self, name, folder, recorder):
        self.exchanges = []
        self._run = RUNS[name]
        self._folder = folder
        self._recorder = recorder
        self._saved = {}

    def nodes(self):
        return NODES[: len(self._run.tables)]

    def answer(self, site, record):
        """Return a site's reply to a record, with what it drew and derived."""
        node = int(site)
        # A release is named by its day, and the name is part of an upload.
        on_a_fixed_day = mock.patch.object(data_log, "today", return_value="2026-03-01")
        with on_a_fixed_day, self._recorder.turn_of(site) as (drawn, trace):
            try:
                saved = self._saved.pop(node, None)
                self._saved[node], reply = self._site(node).answer(as_envelope(record), saved)
            except (SiteError, MessageError) as error:
                reply = m.Refused(str(error))
        if isinstance(reply, m.Keys):
            drawn["wants_roster"] = reply.wants_roster
        if isinstance(reply, m.Boxes):
            drawn["conditions"] = [reply.conditions.minimum, reply.conditions.gap]
        return {"reply": as_record(Envelope(codec.encode(reply))), "drawn": drawn, "trace": trace}

    def deliver(self, stage, envelopes, timeout):
        for node, envelope in sorted(envelopes.items()):
            exchange = {"site": str(node), "stage": stage, "sent": as_record(envelope)}
            self.exchanges.append(exchange)
            if stage == "collect" and NODES.index(node) == self._run.drops_out:
                exchange["reply"] = None
                yield node, None
            else:
                exchange |= self.answer(str(node), exchange["sent"])
                yield node, as_envelope(exchange["reply"])

    def _site(self, node):
        config = {}
        if self._run.policy:
            policy = self._folder / POLICY
            policy.write_text(self._run.policy, "utf-8")
            config = {"policy-path": policy, "log-path": self._folder / f"{node}.jsonl"}
        site = Node(config, RUN_ID, virtual=not config)

        def count(permit, _terms):
            data = self._run.write_data(NODES.index(node), self._folder)

            def load(wanted):
                if permit.data:
                    return permit.data.from_file(DataFile(str(data), site.reading()), wanted)
                return read_at_site(str(data), site.reading(), wanted, permit.own_columns)

            return permit.count_records(RecordSource(load))

        return Participant(site, node, count)


class FederationSites:
    """The sites of a federation, which have approved the run's study, and the transport to them."""

    def __init__(self, name, folder, recorder):
        run = RUNS[name]
        names = NAMES[: len(run.tables)]
        self.exchanges = []
        self.stage = "setup"
        self.folder = folder
        self.analyst = Analyst(ANALYST, keys_of(ANALYST), _roster(names, run.keepers))
        self._recorder = recorder
        self._responders = {}
        terms = self.analyst.terms(run.study())
        for place, member in enumerate(names):
            data = run.write_data(place, folder)
            with mock.patch.object(MemberKeys, "fresh", return_value=keys_of(member)):
                site = Site.set_up(folder / str(place), member, data, ["stage", "outcome"], {})
            (site.folder / POLICY).write_text(_FEDERATION_POLICY, "utf-8")
            site.join(self.analyst.roster)
            site.approvals.approve(terms, 1)
            self._responders[member] = Responder(site)

    def answer(self, site, message):
        """Return a site's reply to a message, with what it drew and derived."""
        at_a_fixed_time = mock.patch.object(run_stamps, "now", return_value=_STAMP)
        with at_a_fixed_time, self._recorder.turn_of(site) as (drawn, trace):
            reply = self._responders[site].answer(bytes.fromhex(message), RUN_ID)
        return {"reply": reply.hex(), "drawn": drawn, "trace": trace}

    def deliver(self, messages, timeout):
        for site, data in messages.items():
            exchange = {"site": site, "stage": self.stage, "sent": data.hex()}
            exchange |= self.answer(site, data.hex())
            self.exchanges.append(exchange)
            yield site, bytes.fromhex(exchange["reply"])

    def note_stage(self, progress):
        self.stage = progress.stage


def keys_of(member):
    signing = Ed25519PrivateKey.from_private_bytes(_fixed_bytes(f"signing/{member}"))
    link = _fixed_bytes(f"link/{member}")
    if member == ANALYST:
        return MemberKeys(signing, X25519PrivateKey.from_private_bytes(link))
    return MemberKeys(signing, ec.derive_private_key(int.from_bytes(link), NODE_CURVE))


def _fixed_bytes(label):
    return hashlib.sha256(label.encode()).digest()


def _roster(sites, keepers):
    return Roster(
        address="127.0.0.1:9443",
        authority=_certificate(),
        keepers=keepers,
        members=tuple(keys_of(member).card(member) for member in (*sites, ANALYST)),
        access={ANALYST: _fixed_bytes("access")},
    )


def _certificate():
    """A real authority signs with ECDSA, which is random. Ed25519 always gives the same bytes."""
    key = Ed25519PrivateKey.from_private_bytes(_fixed_bytes("authority"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(2026, 1, 1),
        not_valid_after=datetime(2036, 1, 1),
    )
    return builder.sign(key, None).public_bytes(Encoding.PEM).decode()


def recorded(name, folder):
    """Run a study, and return its vector."""
    record = _stock_run if name in STOCK_RUNS else _federation_run
    return {"about": RUNS[name].about, "version": PROTOCOL_VERSION, **record(name, folder)}


def _stock_run(name, folder):
    run = RUNS[name]
    study = run.study()
    rounds = []
    with Recorder(name).installed() as recorder:
        sites = StockSites(name, folder, recorder)
        session = Session(sites, sites.nodes(), study.common.participation)
        try:
            with session.closing_on_failure():
                result = Runner(study, session.quorum).run(_noting(rounds, session.add_up))
        except RefusalError:
            if run.has_stray_record is None:
                raise
            result = None
    data = {str(node): {"records": run.records(place)} for place, node in enumerate(sites.nodes())}
    return {"run_id": str(RUN_ID), "sites": data, **_outcome(sites, rounds, result)}


def _federation_run(name, folder):
    run = RUNS[name]
    rounds = []
    recorder = Recorder(name)
    sites = FederationSites(name, folder, recorder)
    with recorder.installed():
        inquiry = Inquiry(sites.analyst, sites, run.study(), sites.note_stage)
        inquiry._add_up = _noting(rounds, inquiry._add_up)
        result = inquiry.run()
    members = {
        member: {
            "id": str(site_id(member)),
            "ed25519": keys_of(member).signing.private_bytes_raw().hex(),
            "records": run.records(place),
        }
        for place, member in enumerate(inquiry.terms.sites)
    }
    return {
        # As parsed, since the digest is of the file's values and not of its layout.
        "federation_file": tomllib.loads((folder / "0" / ROSTER).read_text("utf-8")),
        "federation_digest": sites.analyst.roster.digest.hex(),
        "terms_digest": inquiry.terms.digest,
        "analyst": {
            "ed25519": sites.analyst.keys.signing.private_bytes_raw().hex(),
            "x25519": recorder.drawn["x25519"],
        },
        "sites": members,
        **_outcome(sites, rounds, result),
    }


def _noting(rounds, add_up):
    def noted(current):
        total = add_up(current)
        rounds.append(
            {
                "layout": [current.layout.plain, current.layout.sealed],
                "plain": total.plain.astype("<i8").tobytes().hex(),
                "checked": total.checked.tolist(),
                "outputs": [str(output) for form in total.squares for output in form],
            }
        )
        return total

    return noted


def _outcome(sites, rounds, result):
    _shorten_traces(sites.exchanges)
    statistic = None if result is None else round(result.statistic, 6)
    return {"exchanges": sites.exchanges, "rounds": rounds, "statistic": statistic}


def _shorten_traces(exchanges):
    """Keep keys and forms only for the first site of each stage, and drop what is empty."""
    stage_before = None
    for exchange in exchanges:
        if exchange["stage"] == stage_before and "trace" in exchange:
            exchange["trace"].pop("keys", None)
            exchange["trace"].pop("forms", None)
        stage_before = exchange["stage"]
        for name in ("drawn", "trace"):
            if exchange.get(name) == {}:
                del exchange[name]

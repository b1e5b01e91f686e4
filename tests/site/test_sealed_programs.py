"""What the server and the keepers see of a program, and what a server cannot make it do."""

from collections import defaultdict

import pytest
from msgspec import structs

from fedchi2_flwr.engine.session import Session
from fedchi2_flwr.federation.asking import Inquiry
from fedchi2_flwr.flower.envelope import pack, unpack
from fedchi2_flwr.releases.rounds import REQUESTS
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.calculator import lookup, ring, workings
from fedchi2_flwr.secagg.calculator.calculation import Calculation
from fedchi2_flwr.secagg.sum_server import Server
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope
from fedchi2_flwr.wire.federation_messages import STATEMENTS
from tests.support.grids import RecordingGrid
from tests.support.models import dealt, patients
from tests.support.protocols import Federated, Stock, only_on, totals_seen

RULES = 'min-cell = 5\nsubgroups = true\nmethods = ["exact", "stratified"]'
LEVELS = {"died": [0, 1], "sex": [0, 1], "ward": [0, 1, 2]}
MODEL = {
    "analysis": "regression",
    "y": "died",
    "columns": ["sex", "age"],
    "numeric": ["age"],
    "variables": LEVELS,
    "min_cell": 5,
}
RING = 2**ring.BITS


def files(frame):
    return [site.to_csv(index=False) for site in dealt(frame)]


class Views:
    """The true totals of every sum, and every number that each keeper is sent or works out."""

    def __init__(self, monkeypatch):
        self.limbs = {}
        self.seen = defaultdict(set)
        self.trio = ()
        self._keeper = None
        self._watch_uploads(monkeypatch)
        self._watch_turns(monkeypatch)
        for module, name in [(ring, "from_bytes"), (ring, "reduced"), (lookup, "resolve")]:
            monkeypatch.setattr(module, name, self._noting(getattr(module, name)))

    def totals(self, wanted):
        """Return the entries of the totals whose names are `wanted`, as elements of the ring."""
        entries = set()
        for calculation, limbs in self.limbs.values():
            for register, total in calculation.totals(limbs).items():
                if wanted(register):
                    entries.update(int(entry) % RING for entry in total.flat if entry)
        return entries

    def _watch_uploads(self, monkeypatch):
        upload = Calculation.upload

        def summed(calculation, site):
            values = upload(calculation, site)
            _, so_far = self.limbs.get(calculation.earlier, (None, 0))
            self.limbs[calculation.earlier] = calculation, so_far + wide.to_integers(values)
            return values

        monkeypatch.setattr(Calculation, "upload", summed)

    def _watch_turns(self, monkeypatch):
        check_trio = workings._check_trio

        def begun(seal, trio, asked):
            self._keeper = seal.me
            self.trio = trio
            check_trio(seal, trio, asked)

        monkeypatch.setattr(workings, "_check_trio", begun)

    def _noting(self, function):
        def noted(*arguments):
            values = function(*arguments)
            self.seen[self._keeper].update(int(value) % RING for value in values.flat)
            return values

        return noted


def recoverable(secrets, seen):
    """Return the secrets that are among the numbers seen, or the sum or difference of two."""
    signed = seen | {-value % RING for value in seen} | {0}
    return {secret for secret in secrets if any((secret - x) % RING in signed for x in signed)}


TEST = {"x": "sex", "y": "died", "variables": LEVELS, "min_cell": 5}
# For each study, words in the names of the totals that must stay sealed.
SECRETS = {
    "model": (MODEL, ["sum:score", "sum:information"]),
    "strata": (TEST | {"strata": ["ward"], "effects": False}, ["cells"]),
    "by site": (
        TEST | {"stratify_by_site": True, "effects": False},
        ["crude", "deviations", "covariance"],
    ),
}


@pytest.mark.parametrize(("study", "names"), SECRETS.values(), ids=SECRETS)
def test_the_server_with_any_one_keeper_sees_no_sum_of_a_program(deploy, monkeypatch, study, names):
    sites = deploy(files(patients()), RULES)
    views = Views(monkeypatch)
    rounds = totals_seen(monkeypatch)
    sites.run(**study)

    secrets = views.totals(lambda register: any(name in register for name in names))
    assert len(secrets) > 5
    by_server = set()
    for total, (calculation, limbs) in zip(rounds, views.limbs.values(), strict=True):
        z = wide.to_integers(total.sealed[:, -calculation.length :])
        assert min(abs(z - limbs)) > 2**90
        by_server.update(int(x) % RING for own in calculation.totals(z).values() for x in own.flat)
        for limb in limbs[abs(limbs) > 2**48]:
            spelt = (int(limb) % 2**64).to_bytes(8, "little")
            assert spelt not in sites.received() + b"".join(total.openings)
    for keeper in views.trio:
        assert not recoverable(secrets, by_server | views.seen[keeper])
    # The search does find them where they are to be found.
    a, b, _ = views.trio
    assert recoverable(secrets, views.seen[a] | views.seen[b]) == secrets


def with_other_step(openings):
    """Change one coefficient of the latest step, whose multiples are followed by one more value."""
    *earlier, latest = openings
    place = len(latest) - 2 * 16 - 2
    return (*earlier, latest[:place] + bytes([latest[place] ^ 1]) + latest[place + 1 :])


class AlteringGrid(RecordingGrid):
    """Sends the nodes for which `is_victim` holds other coefficients in the second step."""

    is_victim = staticmethod(lambda node: True)

    def push_messages(self, messages):
        for message in messages:
            envelope = unpack(message.content)
            if isinstance(codec.decode(m.INSTRUCTIONS, envelope.step), m.Collect):
                request = codec.decode(REQUESTS, envelope.request)
                if request.number == 2 and self.is_victim(message.metadata.dst_node_id):
                    request = structs.replace(request, openings=with_other_step(request.openings))
                    message.content.update(pack(Envelope(envelope.step, codec.encode(request))))
        return super().push_messages(messages)


@only_on(Stock, because="only there does the server itself send a round's request")
def test_a_keeper_refuses_coefficients_that_the_server_has_altered(deploy):
    sites = deploy(files(patients()), RULES)
    assert "altered what the keepers opened" in sites.outcome(kind=AlteringGrid, **MODEL)
    assert {step.index for _, step in sites.grid.steps(m.Unmask)} == {0, 1}


@only_on(Stock, because="only there does the server itself send a round's request")
def test_the_masks_of_a_site_that_was_sent_other_coefficients_do_not_cancel(deploy, monkeypatch):
    on_masked = Server._on_masked

    def heedless(server, client, reply):
        on_masked(server, client, reply)
        server._digests = {reply.digest}

    monkeypatch.setattr(Server, "_on_masked", heedless)
    monkeypatch.setattr(AlteringGrid, "is_victim", staticmethod(lambda node: node == 3))
    sites = deploy(files(patients()), RULES)
    outcome = sites.outcome(kind=AlteringGrid, keepers=[0, 1, 2], **MODEL)
    assert "the masks do not cancel" in outcome


@only_on(Stock, because="a federation's masks cancel only if every site is in the sum")
def test_no_site_helps_to_unmask_a_step_without_one_of_them(deploy, monkeypatch):
    def without_a_site(session, server, current):
        collect = server.collect(current.layout, binds=True)
        session._exchange(collect, codec.encode(current.request))
        collect.answered.remove(3)
        session._exchange(server.unmask(), final=True)

    monkeypatch.setattr(Session, "_follow_up", without_a_site)
    sites = deploy(files(patients()), f"{RULES}\nmin-difference = 0")
    outcome = sites.outcome(keepers=[0, 1, 2], colluding=0.05, **MODEL)
    assert "must cover the same sites" in outcome


@only_on(Federated, because="only there are the keepers' replies signed")
@pytest.mark.parametrize("forgery", ["altered", "stale"])
def test_a_site_takes_coefficients_only_as_keeper_c_signed_them(deploy, monkeypatch, forgery):
    step = Inquiry._step
    genuine = []

    def forging(inquiry, name, evidence):
        if name == "collect":
            genuine.append(evidence["Site0"][-1])
        if name == "collect" and len(genuine) == 3:
            reply = codec.decode(STATEMENTS, genuine[-1].body)
            body = codec.encode(structs.replace(reply, openings=with_other_step(reply.openings)))
            forged = structs.replace(genuine[-1], body=body) if forgery == "altered" else genuine[1]
            evidence = {site: [forged] for site in evidence}
        return step(inquiry, name, evidence)

    monkeypatch.setattr(Inquiry, "_step", forging)
    sites = deploy(files(patients()), RULES)
    assert "Site2, and Site3 refused: a message lacks the signature" in sites.outcome(**MODEL)
    released = [entry["what"] for entry in sites.log(3, "released")]
    assert released == ["masked values"] * 2


def test_no_site_keeps_a_secret_after_a_model(deploy):
    sites = deploy(files(patients()), RULES)
    sites.run(**MODEL)
    assert not sites.keeping_secrets()


def test_a_repeat_deals_the_same_lots(deploy, monkeypatch):
    sites = deploy(files(patients()), RULES)
    lots = []
    for _ in range(2):
        with monkeypatch.context() as patched:
            views = Views(patched)
            sites.run(**MODEL)
        lots.append(views.totals(lambda register: "lots" in register))
    assert len(lots[0]) > 32
    assert lots[0] == lots[1]


def test_a_policy_without_min_cell_must_list_stratified_for_a_model_within_sites(deploy):
    model = MODEL | {"stratify_by_site": True, "min_cell": None}
    refusing = deploy(files(patients()), 'subgroups = true\nmethods = ["exact"]')
    assert "lists method 'stratified'" in refusing.outcome(**model)
    allowing = deploy(files(patients()), 'subgroups = true\nmethods = ["exact", "stratified"]')
    assert allowing.run(**model).n == 400

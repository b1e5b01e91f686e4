"""A server that cheats, with a real analyst's key. It gets a refusal, and nothing is released."""

import hashlib
from itertools import combinations
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec import structs

from fedchi2_flwr import ProtocolError
from fedchi2_flwr.federation import signing
from fedchi2_flwr.federation.asking import Analyst, Inquiry
from fedchi2_flwr.federation.channel import Channel
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.member_keys import MemberKeys
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.federation_messages import SIGNED, STEPS, Hello, Step, Upload
from tests.support.consortium import OPEN_POLICY, Consortium

TABLES = np.random.default_rng(0).poisson(9, (4, 4, 3))
STRANGER = MemberKeys.fresh("site")
OTHER_KEY = p.public_key(p.private_key(bytes(range(32))))
UPLOADS = ["masked values"] * 4


@pytest.fixture
def sites():
    return Consortium(TABLES, OPEN_POLICY)


def cheat(exchange, alter):
    """Return an analyst who alters the evidence that it forwards in one exchange."""

    class Cheat(Inquiry):
        def _step(self, name, evidence):
            if self._exchanges + 1 == exchange:
                evidence = {site: alter(list(own), self) for site, own in evidence.items()}
            return super()._step(name, evidence)

    return Cheat


def with_body(signed, content):
    return structs.replace(signed, body=codec.encode(content))


def forged(name, inquiry, content):
    return signing.sign(name, STRANGER.signing, inquiry._run_hash, content)


def shifted(evidence, _):
    upload = msgspec.msgpack.decode(evidence[3].body, type=Upload)
    values = np.frombuffer(upload.values, "<u8").copy()
    values[-1] += 1
    return [*evidence[:3], with_body(evidence[3], Upload(values.tobytes(), upload.seeds))]


def refusal(sites, data, name="Aarau"):
    return sites.analyst().refusal(name, data, codec.decode(SIGNED, sites.relay(name, data)))


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda e, _: [*e[:3], with_body(e[3], Hello(OTHER_KEY))], "lacks the signature of Davos"),
        (lambda e, i: [*e[:3], forged("Davos", i, Hello(OTHER_KEY))], "signature of Davos"),
        (lambda e, i: [*e, forged("Zug", i, Hello(OTHER_KEY))], "invented, left out"),
        (lambda e, _: e[:3], "invented, left out"),
        (lambda e, _: [*e[:3], e[2]], "invented, left out"),
    ],
    ids=["swaps a key", "signs a key itself", "invents a site", "omits a site", "doubles a site"],
)
def test_no_site_uploads_unless_every_key_is_authentic(sites, alter, reason):
    with pytest.raises(ProtocolError, match=f"Aarau, Basel, Chur, and Davos refused: .*{reason}"):
        sites.run(cheat(2, alter))
    assert sites.released() == []


@pytest.mark.parametrize("settings", [{}, {"min_cell": 5}, {"method": "sketch"}, {"variables": {}}])
@pytest.mark.parametrize("alter", [shifted, lambda e, _: e[:3], lambda e, _: []])
def test_nobody_works_on_a_false_sum(sites, settings, alter):
    """The third exchange goes to the keepers, or begins a second round."""
    with pytest.raises(ProtocolError, match=r"Aarau.* refused: .*(signature|left out)"):
        sites.run(cheat(3, alter), **settings)
    assert sites.released() == UPLOADS


@pytest.mark.parametrize("exchange", [4, 5, 6, 7, 8])
def test_the_check_for_small_counts_takes_only_what_keepers_signed(sites, exchange):
    def flipped(evidence, _):
        body = evidence[-1].body
        return [
            *evidence[:-1],
            structs.replace(evidence[-1], body=body[:-1] + bytes([body[-1] ^ 1])),
        ]

    with pytest.raises(ProtocolError, match="lacks the signature"):
        sites.run(cheat(exchange, flipped), min_cell=5)
    assert "keeper's square" not in sites.released()


def test_the_check_cannot_be_skipped(sites):
    class Hasty(Inquiry):
        def _step(self, name, evidence):
            return super()._step("square" if name == "tag" else name, evidence)

    with pytest.raises(ProtocolError, match="'square' is out of order"):
        sites.run(Hasty, min_cell=5)
    assert sites.released() == UPLOADS


@pytest.mark.parametrize("exchange", [2, 3])
def test_keys_and_uploads_of_an_earlier_run_are_refused(sites, exchange):
    earlier = []
    sites.run(cheat(exchange, lambda evidence, _: earlier.append(evidence) or evidence))
    before = len(sites.released())
    with pytest.raises(ProtocolError, match="lacks the signature of Davos"):
        sites.run(cheat(exchange, lambda evidence, _: [*evidence[:3], earlier[0][3]]))
    assert len(sites.released()) - before == 4 * (exchange - 2)


def test_no_message_can_be_replayed_even_after_a_restart(sites):
    sites.run()
    before, sent = sites.released(), [data for site, data, _ in sites.traffic if site == "Aarau"]
    sites.responders["Aarau"] = type(sites.responders["Aarau"])(sites.sites["Aarau"])
    assert "refuses a replay" in refusal(sites, sent[0])
    assert all("no such study in progress" in refusal(sites, data) for data in sent[1:])
    assert sites.released() == before


def test_sites_that_were_sent_different_studies_do_not_upload(sites):
    sites.approve(), sites.approve(method="table")
    first, second = sites.inquiry(), sites.inquiry(method="table")
    first._invite(), second._invite()
    with pytest.raises(ProtocolError, match="lacks the signature of Davos"):
        first._step("collect", {"Aarau": [*first._evidence[:3], second._evidence[3]]})
    assert sites.released() == []


def test_a_study_needs_a_listed_analysts_signature(sites):
    terms, roster = sites.approve(), sites.coordinator.roster()
    for name, reason in (("Ada", "lacks the signature of Ada"), ("Eve", "has no analyst 'Eve'")):
        data, _ = Analyst(name, MemberKeys.fresh("analyst"), roster).request("run", terms, 5)
        assert reason in refusal(sites, data)
    assert [entry["event"] for entry in sites.log("Aarau")] == ["refused"] * 2


def test_one_analyst_cannot_run_the_terms_that_were_approved_for_another(sites):
    other = Member.create(Path("bo"), MemberKeys.fresh("analyst"), "Bo")
    sites.coordinator.add([other.card], replace=False)
    sites.join()
    other.join(sites.coordinator.roster())
    data, _ = sites.analyst("bo").request("run", sites.approve(), 5)
    assert "names another analyst" in refusal(sites, data)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"keepers": ("Basel", "Chur", "Davos")}, "keepers are not those"),
        ({"sites": ("Aarau", "Basel", "Chur")}, "waits for the site's approval"),
        ({"sites": ("Aarau", "Aarau", "Basel", "Chur")}, "malformed"),
        ({"sites": ("Aarau", "Basel", "Chur", "Zug")}, "no site 'Zug'"),
        ({"sites": ("Aarau", "Basel"), "keepers": ("Aarau", "Basel")}, "contradict"),
        ({"colluders": 0}, "colluding below"),
    ],
)
def test_an_approval_covers_its_own_terms_only(sites, change, reason):
    data, _ = sites.analyst().request("run", structs.replace(sites.approve(), **change), 5)
    assert reason in refusal(sites, data)


def test_a_federation_file_with_an_invented_site_is_refused(sites):
    sites.coordinator.add([STRANGER.card("Zug")], replace=False)
    data, _ = sites.analyst().request("run", sites.approve(), 5)
    assert "another federation file" in refusal(sites, data)


def test_the_analyst_refuses_a_reply_that_the_superlink_altered(sites):
    relay = sites.relay

    def altered(site, data):
        reply = relay(site, data)
        return reply[:-1] + bytes([reply[-1] ^ 1]) if len(sites.traffic) == 5 else reply

    sites.relay = altered
    with pytest.raises(ProtocolError, match="in the reply from Basel"):
        sites.run()


def test_uploads_without_one_site_are_random(sites):
    uploads = []
    sites.run(cheat(3, lambda evidence, _: uploads.append(evidence) or evidence))
    bodies = [msgspec.msgpack.decode(signed.body, type=Upload).values for signed in uploads[0]]
    words = np.array([np.frombuffer(body, "<u8") for body in bodies])
    for size in range(1, len(words)):
        # A uniform word is this small once in 2^40 times.
        assert all((sum(some) > 2**24).all() for some in combinations(words, size))
    assert TABLES.sum(axis=(0, 2))[0] in words.sum(axis=0)


def test_random_bytes_get_a_signed_refusal_and_a_log_line(sites):
    for seed in range(20):
        assert refusal(sites, hashlib.sha512(bytes([seed])).digest()) == "a message is malformed"
    assert len(sites.log("Aarau")) == 20


def test_terms_in_any_other_encoding_are_refused(sites):
    class Respelled:
        # The same terms, with the fields in another order.
        encoded = msgspec.msgpack.encode(sites.approve(), order="sorted")

    data, _ = sites.analyst().request("run", Respelled, 5)
    assert "canonical encoding" in refusal(sites, data)


def test_a_site_never_uses_a_mask_twice(sites):
    """Every upload begins with the fault flags, which are zero. So there it is the bare mask."""
    uploads = []

    class Watching(Inquiry):
        def _step(self, name, evidence):
            replies = super()._step(name, evidence)
            if name == "collect":
                uploads.extend(msgspec.msgpack.decode(r.body, type=Upload) for r in replies)
            return replies

    sites.run(Watching, variables={}, method="sketch")
    masks = [upload.values[:32] for upload in uploads]
    assert len(masks) == 3 * 4
    assert len(set(masks)) == len(masks)


def test_no_key_encrypts_two_messages_when_a_reply_is_damaged(sites, monkeypatch):
    keys, encrypt, deliver = [], p.encrypt, sites.deliver
    monkeypatch.setattr(p, "encrypt", lambda key, text: keys.append(key) or encrypt(key, text))

    def damaging_the_first_upload(messages, timeout):
        # All sites answer, and the analyst stops reading at the first.
        replies = list(deliver(messages, timeout))
        if len(sites.traffic) == 8:
            replies[0] = (replies[0][0], b"damaged")
        yield from replies

    sites.deliver = damaging_the_first_upload
    with pytest.raises(ProtocolError, match="Aarau"):
        sites.run()
    assert [entry["event"] for entry in sites.log("Basel")][-1] == "closed"
    assert len(set(keys)) == len(keys) >= 4 + 4 + 3


def test_a_step_cannot_be_sent_back_as_a_reply():
    analyst = Channel.at_analyst(bytes(32), bytes(32), "Aarau")
    with pytest.raises(ProtocolError, match="replayed, altered"):
        analyst.receive(analyst.send(Step("close")), STEPS)

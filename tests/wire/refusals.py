"""Messages that a site must refuse. Each is one message of a recorded run, with one thing wrong."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from fedchi2_flwr.federation import signing
from fedchi2_flwr.federation.roster import site_id
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope
from fedchi2_flwr.wire.federation_messages import ON_THE_WIRE, STATEMENTS, STEPS, Step
from tests.wire.runs import ANALYST, NODES, as_envelope, as_record, keys_of

STRANGER = 99


@dataclass(frozen=True)
class Refusal:
    """`alter` spoils the run's first message of this `stage`. Our site's reason has `words`."""

    why: str
    run: str
    stage: str
    alter: Callable
    words: str

    def vector(self, runs):
        run = runs[self.run]
        exchanges = run["exchanges"]
        place = [exchange["stage"] for exchange in exchanges].index(self.stage)
        return {
            "why": self.why,
            "run": self.run,
            "site": exchanges[place]["site"],
            "instead_of": place,
            "sent": self.alter(exchanges[place], run),
        }


def _flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def _record(edit):
    return lambda exchange, _: edit(exchange["sent"])


def _instruction(edit):
    def alter(exchange, _):
        envelope = as_envelope(exchange["sent"])
        step = edit(m.INSTRUCTIONS.decode(envelope.step))
        return as_record(Envelope(codec.encode(step), envelope.request))

    return alter


def _fields(**changes):
    return _instruction(lambda step: replace(step, **changes))


def _request(edit):
    """Alter the offer or the round's request, as a plain map."""

    def alter(exchange, _):
        envelope = as_envelope(exchange["sent"])
        request = msgspec.msgpack.decode(envelope.request)
        edit(request)
        return as_record(Envelope(envelope.step, codec.encode(request)))

    return alter


def _message_of(stage):
    """Send the site its message of another stage."""

    def alter(exchange, run):
        own = [other for other in run["exchanges"] if other["site"] == exchange["site"]]
        return next(other["sent"] for other in own if other["stage"] == stage)

    return alter


def _release(**changes):
    return _request(lambda offer: offer["plan"]["releases"][0].update(changes))


def _with_channel(peer, key):
    return _instruction(lambda step: replace(step, channels=step.channels | {peer: key}))


def _with_damaged_share(step):
    shares = {peer: _flipped(box) for peer, box in step.boxes.shares.items()}
    return replace(step, boxes=replace(step.boxes, shares=shares))


def _with_damaged_checksum(record):
    return record | {"request": _flipped(bytes.fromhex(record["request"])).hex()}


def _study_request(edit, signer=ANALYST):
    """Alter the analyst's request, and sign it again."""

    def alter(exchange, _):
        signed = ON_THE_WIRE.decode(bytes.fromhex(exchange["sent"]))
        request = edit(STATEMENTS.decode(signed.body))
        key = keys_of(signer).signing
        return codec.encode(signing.sign(ANALYST, key, signing.NO_CONTEXT, request)).hex()

    return alter


def _terms(edit):
    def edit_request(request):
        return replace(request, terms=codec.encode(edit(msgspec.msgpack.decode(request.terms))))

    return _study_request(edit_request)


def _step(edit):
    """Alter a step inside the channel, as only the analyst can."""

    def alter(exchange, run):
        message = ON_THE_WIRE.decode(bytes.fromhex(exchange["sent"]))
        own = [other for other in run["exchanges"] if other["site"] == exchange["site"]]
        site_key = p.private_key(bytes.fromhex(own[0]["drawn"]["x25519"]))
        analyst_key = p.private_key(bytes.fromhex(run["analyst"]["x25519"]))
        secret = p.agree(analyst_key, p.public_key(site_key))
        numbers = site_id(exchange["site"]), own.index(exchange)
        key = p.derive(secret, message.run, p.Use.TO_SITE, *numbers)
        step = edit(STEPS.decode(p.decrypt(key, message.box)))
        return codec.encode(replace(message, box=p.encrypt(key, codec.encode(step)))).hex()

    return alter


def _evidence(edit):
    return _step(lambda step: replace(step, evidence=edit(step.evidence)))


def _with_last_altered(evidence):
    *others, last = evidence
    return *others, replace(last, body=_flipped(last.body))


def _encrypted(edit):
    def alter(exchange, _):
        return codec.encode(edit(ON_THE_WIRE.decode(bytes.fromhex(exchange["sent"])))).hex()

    return alter


_TABLE = "stock-table"
_DROPOUT = "stock-exact-dropout"
_CHECKED = "stock-table-min-cell"
_POLICY = "stock-exact-min-cell"
_FEDERATION = "federation-exact"
_FEDERATION_CHECKED = "federation-exact-min-cell"
_MALFORMED = "malformed"
_OUT_OF_ORDER = "out of order"
_WRONG_SITES = "invented, left out or repeated"
_OTHER_HASH = hashlib.sha256(b"another").digest()

REFUSALS = [
    Refusal("another version", _TABLE, "setup", _record(lambda r: r | {"version": 2}), "version 2"),
    Refusal("a wrong checksum", _TABLE, "setup", _record(_with_damaged_checksum), "damaged"),
    Refusal("a short nonce", _TABLE, "setup", _fields(nonce=bytes(15)), _MALFORMED),
    Refusal(
        "a field too many",
        _TABLE,
        "setup",
        _instruction(lambda step: ["setup", step.nonce, step.sums, step.clients, 0]),
        _MALFORMED,
    ),
    Refusal("more sums than the plan has", _TABLE, "setup", _fields(sums=2), "number of sums"),
    Refusal("two clients", _TABLE, "setup", _fields(clients=2), "at least 3"),
    Refusal("an unknown release", _TABLE, "setup", _release(type="Records"), _MALFORMED),
    Refusal("an unknown field in a release", _TABLE, "setup", _release(noise=0), _MALFORMED),
    Refusal("one table twice", _TABLE, "setup", _release(tables=[[0, 1], [0, 1]]), _MALFORMED),
    Refusal("no session", _TABLE, "setup", _message_of("collect"), _OUT_OF_ORDER),
    Refusal("a threshold of 1", _TABLE, "share", _fields(threshold=1), "unsafe"),
    Refusal("a threshold of half", _DROPOUT, "share", _fields(threshold=3), "unsafe"),
    Refusal("a key of low order", _TABLE, "share", _with_channel(NODES[1], bytes(32)), "invalid"),
    Refusal("a roster that is too short", _POLICY, "share", _fields(roster=NODES[:3]), "sites"),
    Refusal("a damaged box", _TABLE, "collect", _instruction(_with_damaged_share), "authentic"),
    Refusal("no boxes", _TABLE, "collect", _fields(boxes=None), "shares are missing"),
    Refusal("one neighbour", _TABLE, "collect", _fields(neighbours=NODES[1:2]), "too few"),
    Refusal(
        "a neighbour who sent no shares",
        _TABLE,
        "collect",
        _fields(neighbours=(*NODES[1:3], STRANGER)),
        "shared no secrets",
    ),
    Refusal(
        "a round out of turn",
        _TABLE,
        "collect",
        _request(lambda request: request.update(number=1)),
        "does not match the plan",
    ),
    Refusal("unmasking before the upload", _TABLE, "collect", _message_of("unmask"), _OUT_OF_ORDER),
    Refusal("both shares of one client", _TABLE, "unmask", _fields(dropped=NODES[1:2]), "once"),
    Refusal(
        "the site itself as dropped",
        _DROPOUT,
        "unmask",
        _fields(included=NODES[1:], dropped=NODES[:1]),
        "listed this client as dropped",
    ),
    Refusal(
        "fewer clients than the conditions allow",
        _POLICY,
        "unmask",
        _fields(included=NODES[:3], dropped=NODES[3:4], clients=3, roster=NODES[:3]),
        "at least 4",
    ),
    Refusal("a seal of two keepers", _CHECKED, "unmask", _fields(dealers=NODES[:2]), "too few"),
    Refusal("a square before the check", _POLICY, "tag", _message_of("square"), _OUT_OF_ORDER),
    Refusal("unsealing before the tags", _CHECKED, "tag", _message_of("unseal"), _OUT_OF_ORDER),
    Refusal(
        "tags in each other's place",
        _CHECKED,
        "judge",
        _instruction(lambda step: replace(step, tags=step.tags[::-1])),
        "authentic",
    ),
    Refusal(
        "other roles than before",
        _CHECKED,
        "unseal",
        _instruction(lambda step: replace(step, keepers=step.keepers[::-1])),
        "keepers changed",
    ),
    Refusal(
        "a keeper who is not in the sum",
        _DROPOUT,
        "square",
        _fields(keepers=NODES[1:]),
        "not in the sum",
    ),
    Refusal(
        "a request that the analyst did not sign",
        _FEDERATION,
        "setup",
        _study_request(lambda request: request, signer="Basel"),
        "lacks the signature",
    ),
    Refusal(
        "another federation file",
        _FEDERATION,
        "setup",
        _study_request(lambda request: replace(request, federation=_OTHER_HASH)),
        "another federation file",
    ),
    Refusal(
        "terms with their fields in another order",
        _FEDERATION,
        "setup",
        _terms(lambda terms: dict(sorted(terms.items()))),
        "canonical",
    ),
    Refusal(
        "keepers of the analyst's choice",
        _FEDERATION_CHECKED,
        "setup",
        _terms(lambda terms: terms | {"keepers": terms["sites"][:3]}),
        "keepers are not those",
    ),
    Refusal(
        "an unknown run",
        _FEDERATION,
        "collect",
        _encrypted(lambda message: replace(message, run=_OTHER_HASH)),
        "no such study",
    ),
    Refusal("a site left out", _FEDERATION, "collect", _evidence(lambda e: e[:-1]), _WRONG_SITES),
    Refusal("an altered key", _FEDERATION, "collect", _evidence(_with_last_altered), "signature"),
    Refusal("an altered upload", _FEDERATION, "square", _evidence(_with_last_altered), "signature"),
    Refusal(
        "a step out of order", _FEDERATION, "square", _step(lambda _: Step("tag")), _OUT_OF_ORDER
    ),
]

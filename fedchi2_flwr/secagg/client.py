"""A client's side of the secure sum: each step maps a state and a message to a state and a reply.

A step that raises leaves no usable state: the caller must discard the old one.
"""

import os
from collections.abc import Callable, Sequence
from enum import Enum

import msgspec
import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace
from numpy.typing import NDArray

from fedchi2_flwr.errors import MessageError, SiteError
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.secagg import messages as m
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.secagg import sealing, shamir, wide
from fedchi2_flwr.secagg.graph import MIN_SPARSE_DEGREE
from fedchi2_flwr.secagg.primitives import Use
from fedchi2_flwr.secagg.shamir import SECRET_BYTES
from fedchi2_flwr.secagg.vectors import Layout, Vectors, apply_masks


class Stage(Enum):
    KEYS_SENT = 1
    SHARED = 2
    MASKED = 3
    UNMASKED = 4
    SQUARED = 5


LEGAL_MOVES: dict[Stage, tuple[type, ...]] = {
    Stage.KEYS_SENT: (m.Peers,),
    Stage.SHARED: (m.Collect,),
    Stage.MASKED: (m.Unmask,),
    Stage.UNMASKED: (m.Collect, m.Square),
    Stage.SQUARED: (m.Collect,),
}


class State(m.Opaque, frozen=True):
    """All that a client keeps between messages."""

    stage: Stage
    me: int
    salt: bytes
    channel_secret: bytes
    # For each sum, the self-mask's seed and then the mask key's. Shares have the same order.
    secrets: bytes
    threshold: int = 0
    channels: dict[int, bytes] = {}
    mask_keys: dict[int, tuple[bytes, ...]] = {}
    shares: dict[int, bytes] = {}
    keeper: sealing.Keeper | None = None
    index: int = -1
    layout: Layout = Layout(0)
    neighbours: m.Ids = ()
    dealers: m.Ids = ()
    fewest: int = 0

    @property
    def sums(self) -> int:
        return len(self.secrets) // (2 * SECRET_BYTES)


STATES = msgspec.msgpack.Decoder(State)


def setup(message: m.Setup, me: int, run_id: int, minimum: int) -> tuple[State, m.Keys]:
    """Draw fresh secrets from the operating system, and publish the keys."""
    _check_size(message.clients, minimum)
    salt = p.session_salt(run_id, message.nonce)
    secrets = b"".join(shamir.random_secret() for _ in range(2 * message.sums))
    state = State(Stage.KEYS_SENT, me, salt, os.urandom(p.KEY_BYTES), secrets)
    sums = range(message.sums)
    return state, m.Keys(
        p.public_key(p.private_key(state.channel_secret)),
        tuple(p.public_key(mask_key(_key_part(secrets, i), salt, i, me)) for i in sums),
        tuple(p.derive(_self_part(secrets, i), salt, Use.COMMITMENT, i, me) for i in sums),
    )


def share(state: State, message: m.Peers) -> tuple[State, m.Boxes]:
    """Share every sum's secrets among the neighbours. A keeper also deals its seeds."""
    _check_move(state, message)
    _check_peers(state, message)
    me, key = state.me, p.private_key(state.channel_secret)

    def channel(peer: int, public: bytes) -> bytes:
        return p.derive(p.agree(key, public), state.salt, Use.CHANNEL, *sorted((me, peer)))

    channels = {peer: channel(peer, public) for peer, public in message.channels.items()}
    holders = sorted([me, *channels])
    parts = shamir.split(state.secrets, len(holders), message.threshold)
    shares = dict(zip(holders, parts, strict=True))
    boxes = {
        peer: p.encrypt(p.derive(secret, state.salt, Use.SHARE_BOX, me, peer), shares[peer])
        for peer, secret in channels.items()
    }
    keeper, seeds = None, dict[int, bytes]()
    if message.keepers:
        fellows = {k: channel(k, public) for k, public in message.keepers.items() if k != me}
        keeper, seeds = sealing.deal(me, state.salt, fellows)
    state = replace(
        state,
        stage=Stage.SHARED,
        channel_secret=b"",
        threshold=message.threshold,
        channels=channels,
        mask_keys=message.masks,
        shares={me: shares[me]},
        keeper=keeper,
    )
    return state, m.Boxes(boxes, seeds)


def mask(
    state: State, message: m.Collect, vectors: Vectors, fewest: int = 0
) -> tuple[State, m.Masked]:
    """Mask `vectors` in place, under keys that serve this sum alone.

    The client will not help to unmask the sum over fewer than `fewest` clients.
    """
    _check_move(state, message)
    if message.index != state.index + 1 or message.index >= state.sums:
        raise MessageError("the server asked for a sum that has no unused keys")
    if state.stage is Stage.SHARED:
        state = _open_boxes(state, message.boxes)
    me, index, neighbours = state.me, message.index, message.neighbours
    if len(set(neighbours)) != len(neighbours) or not set(neighbours) <= set(state.shares) - {me}:
        raise MessageError("the server named neighbours who have shared no secrets")
    _check_neighbourhood(state, len(neighbours))
    if state.keeper and vectors.layout.sealed:
        wide.add_to(vectors.sealed, sealing.own_parts(state.keeper, index, vectors.layout.sealed))
    key = mask_key(_key_part(state.secrets, index), state.salt, index, me)
    pairs = {
        j: pair_mask(key, state.mask_keys[j][index], state.salt, index, me, j) for j in neighbours
    }
    own = p.derive(_self_part(state.secrets, index), state.salt, Use.SELF_MASK, index, me)
    apply_masks(
        vectors,
        add=[own, *(seed for peer, seed in pairs.items() if peer > me)],
        subtract=[seed for peer, seed in pairs.items() if peer < me],
    )
    state = replace(
        state,
        stage=Stage.MASKED,
        index=index,
        layout=vectors.layout,
        neighbours=neighbours,
        fewest=fewest,
    )
    return state, m.Masked(vectors.to_bytes())


def unmask(state: State, message: m.Unmask, minimum: int) -> tuple[State, m.Revealed]:
    """Release exactly one kind of share for each neighbour, once."""
    _check_move(state, message)
    listed = sorted([*message.included, *message.dropped])
    if message.index != state.index or listed != sorted([state.me, *state.neighbours]):
        raise MessageError("each neighbour must be listed once, as included or as dropped")
    if state.me not in message.included:
        raise MessageError("the server listed this client as dropped")
    _check_neighbourhood(state, len(message.included) - 1)
    # With few neighbours the graph is complete, so the client can count the sum for itself.
    sparse = len(state.mask_keys) >= MIN_SPARSE_DEGREE
    clients = message.clients if sparse else min(message.clients, len(message.included))
    _check_size(clients, max(minimum, state.fewest))
    if state.layout.sealed and len(set(message.dealers)) < sealing.MIN_KEEPERS:
        raise MessageError("too few keepers are in the sum for it to stay sealed")
    shares = [_self_part(state.shares[owner], state.index) for owner in message.included]
    shares += [_key_part(state.shares[owner], state.index) for owner in message.dropped]
    dealers = tuple(sorted(set(message.dealers)))
    return replace(state, stage=Stage.UNMASKED, dealers=dealers), m.Revealed(b"".join(shares))


def square(
    state: State,
    message: m.Square,
    forms_of: Callable[[NDArray[np.int64]], Sequence[sealing.Form]],
) -> tuple[State, m.Terms]:
    """Answer for one z, with weights that the keeper derives itself from the opened values."""
    _check_move(state, message)
    if state.keeper is None or not state.layout.sealed or message.index != state.index:
        raise MessageError("this client keeps no seal on that sum")
    if len(set(message.keepers)) != len(message.keepers) or len(message.keepers) < 3:
        raise MessageError("opening a seal takes three different keepers")
    total = Vectors.from_bytes(message.total, state.layout)
    forms = forms_of(total.plain.view(np.int64))
    values = sealing.terms(state.keeper, state.dealers, message, total.sealed, forms)
    return replace(state, stage=Stage.SQUARED), m.Terms(values)


def mask_key(seed: bytes, salt: bytes, index: int, owner: int) -> X25519PrivateKey:
    return p.private_key(p.derive(seed, salt, Use.MASK_KEY, index, owner))


def pair_mask(
    key: X25519PrivateKey, public: bytes, salt: bytes, index: int, owner: int, peer: int
) -> bytes:
    """Return the key of the mask that the lower id adds and the higher id subtracts."""
    return p.derive(p.agree(key, public), salt, Use.PAIR_MASK, index, *sorted((owner, peer)))


def _self_part(data: bytes, index: int) -> bytes:
    return data[2 * index * SECRET_BYTES : (2 * index + 1) * SECRET_BYTES]


def _key_part(data: bytes, index: int) -> bytes:
    return data[(2 * index + 1) * SECRET_BYTES : (2 * index + 2) * SECRET_BYTES]


def _open_boxes(state: State, boxes: m.Boxes | None) -> State:
    if boxes is None or not boxes.shares.keys() <= state.channels.keys():
        raise MessageError("the neighbours' shares are missing or come from strangers")
    shares = dict(state.shares)
    for peer, box in boxes.shares.items():
        key = p.derive(state.channels[peer], state.salt, Use.SHARE_BOX, peer, state.me)
        shares[peer] = p.decrypt(key, box)
        if len(shares[peer]) != len(state.secrets):
            raise MessageError("a neighbour's shares have the wrong length")
    keeper = state.keeper and sealing.accept(state.keeper, boxes.seeds)
    return replace(state, shares=shares, keeper=keeper, channels={})


def _check_move(state: State, message: m.Instruction) -> None:
    if not isinstance(message, LEGAL_MOVES[state.stage]):
        raise MessageError(f"{type(message).__name__} is out of order")


def _check_peers(state: State, message: m.Peers) -> None:
    holders = len(message.channels) + 1
    if state.me in message.channels or message.channels.keys() != message.masks.keys():
        raise MessageError("the list of neighbours is inconsistent")
    if any(len(keys) != state.sums for keys in message.masks.values()):
        raise MessageError("a neighbour has keys for another number of sums")
    if not (MIN_CLIENTS <= holders <= shamir.MAX_SHARES and 2 <= message.threshold <= holders):
        raise MessageError("the number of neighbours or the threshold is unsafe")
    keepers = message.keepers
    if keepers and not (
        state.me in keepers and sealing.MIN_KEEPERS <= len(keepers) <= sealing.MAX_KEEPERS
    ):
        raise MessageError("the list of keepers is unsafe")


def _check_neighbourhood(state: State, neighbours: int) -> None:
    if neighbours + 1 < max(state.threshold, MIN_CLIENTS):
        raise MessageError("too few neighbours are left to hide this client's values")


def _check_size(clients: int, minimum: int) -> None:
    needed = max(minimum, MIN_CLIENTS)
    if clients < needed:
        raise SiteError(f"the site takes part only in sums of at least {needed} clients")

"""A client's side of the secure sum, for clients that can drop out.

Theory of operation
-------------------
The protocol is that of Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic
Overhead". A client uploads its values under two kinds of mask:

- A *pair mask* with each neighbour. One of the two adds it and the other subtracts it, so these
  cancel in the total.
- A *self-mask* of its own, which does not cancel.

Beforehand it gives each neighbour a Shamir share of two secrets: the seed of its self-mask, and
the seed of the key to its *escrow*, a box with its pair keys that the server holds. When the
uploads are in, the server says who is included and who dropped out. For each neighbour, a client
then reveals its share of exactly one of the two:

    the neighbour     the server recovers    and takes off the total
    is included       its self-mask          that mask
    dropped out       its pair keys          the pair masks that now have no partner

So the server never has both masks of one client, not even if an upload that it gave up on arrives
late. It is trusted to tell all clients the same story; `docs/internals/security.md` has the
argument. Keys for all sums of a session are set up at once, because an exchange takes seconds in
a real deployment.

Each function here maps a state and an instruction to a new state and a reply. One that raises
leaves no usable state: the caller must discard the old one too.
"""

import os
import struct
from enum import Enum
from typing import TYPE_CHECKING, cast

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace

from fedchi2_flwr.errors import MessageError, SiteError
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.secagg import common_key, keeper, sealing, shamir, wide
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.secagg.calculator.keeper_memory import Workings
from fedchi2_flwr.secagg.graph import MIN_SPARSE_DEGREE
from fedchi2_flwr.secagg.keeper import KeeperProgress
from fedchi2_flwr.secagg.primitives import Use
from fedchi2_flwr.secagg.sealing import KeeperSecrets, Seal
from fedchi2_flwr.secagg.shamir import SECRET_BYTES
from fedchi2_flwr.secagg.vectors import Vectors, apply_masks
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids, Opaque

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.calculator.calculation import Calculation
    from fedchi2_flwr.secagg.sequel import WorkWithSequel

# A client's conditions, as they stand at the head of each box of shares.
CONDITIONS = struct.Struct("<II")


class ClientStage(Enum):
    """The last thing that a client did."""

    KEYS_SENT = 1
    SHARED = 2
    MASKED = 3
    UNMASKED = 4
    # A keeper has begun its steps, or has finished them. `keeper` knows their order.
    KEEPING = 5
    KEPT = 6


_KEEPER_MOVES = (m.Tag, m.Judge, m.Unseal, m.Square, m.Cut, m.Resolve)
LEGAL_MOVES: dict[ClientStage, tuple[type, ...]] = {
    ClientStage.KEYS_SENT: (m.Peers,),
    ClientStage.SHARED: (m.Collect,),
    ClientStage.MASKED: (m.Unmask,),
    ClientStage.UNMASKED: (m.Collect, *_KEEPER_MOVES, m.Calculate),
    ClientStage.KEEPING: (*_KEEPER_MOVES, m.Calculate),
    ClientStage.KEPT: (m.Collect, m.Calculate),
}


class State(Opaque, frozen=True):
    """All that a client keeps between messages."""

    stage: ClientStage
    me: int
    salt: bytes
    # Its X25519 key, until it has agreed on secrets with its neighbours.
    channel_secret: bytes
    # For each sum, the seed of the self-mask and then that of the escrow's key.
    secrets: bytes

    # What it set up with its neighbours.
    threshold: int = 0
    # The keys to the boxes that it expects from them, until it has opened those.
    box_keys: dict[int, bytes] = {}
    # For each sum, the key of its pair mask with each neighbour.
    pair_keys: tuple[dict[int, bytes], ...] = ()
    # By owner, its share of that client's secrets, which are in the order of `secrets`.
    shares: dict[int, bytes] = {}
    # Its own, and those of neighbours who demand more than every client does.
    conditions: dict[int, m.Conditions] = {}

    # The sum in hand.
    index: int = -1
    is_sealed: bool = False
    neighbours: Ids = ()
    # How many clients were in the last sum that it helped to unmask.
    clients_before: int = 0

    # If it is a keeper: its secrets, the keepers who are in the sum, and how far it has got.
    keeper: KeeperSecrets | None = None
    dealers: Ids = ()
    progress: KeeperProgress | None = None
    # If it is one of the three who calculate. This outlasts the sum.
    workings: Workings | None = None

    # In training: the keys to the dealers' boxes, and then the key that all clients have.
    dealer_keys: dict[int, bytes] = {}
    common: bytes = b""

    @property
    def sums(self) -> int:
        """How many sums the session has keys for."""
        return len(self.secrets) // (2 * SECRET_BYTES)


def setup(message: m.Setup, me: int, run_id: int, subject: bytes) -> tuple[State, m.Keys]:
    """Draw fresh secrets from the operating system, and publish a key and the commitments.

    Every key depends on `subject`, so clients who were told different things cannot work together.
    """
    salt = p.session_salt(run_id, message.nonce + subject)
    secrets = b"".join(shamir.random_secret() for _ in range(2 * message.sums))
    channel_secret = os.urandom(p.KEY_BYTES)
    commitments = tuple(
        commitment(_self_mask_part(secrets, index), salt, index, me)
        for index in range(message.sums)
    )
    keys = m.Keys(p.public_key(p.private_key(channel_secret)), commitments)
    return State(ClientStage.KEYS_SENT, me, salt, channel_secret, secrets), keys


def share(state: State, message: m.Peers, conditions: m.Conditions) -> tuple[State, m.Boxes]:
    """Share every sum's secrets among the neighbours. A keeper also deals its seeds.

    The shares travel with the `conditions` under which their holders may reveal them.
    """
    check_move(state, message)
    _check_peers(state, message)
    degree = len(message.channels)
    check_size(_size_of_sum(degree, message.clients, degree + 1), conditions.minimum)
    me = state.me
    own_key = p.private_key(state.channel_secret)

    sending_keys, receiving_keys, pair_keys = _agree_with_neighbours(state, own_key, message)
    holders = sorted([me, *message.channels])
    pieces = shamir.split(state.secrets, len(holders), message.threshold)
    shares = dict(zip(holders, pieces, strict=True))
    heading = CONDITIONS.pack(conditions.minimum, conditions.gap)
    boxes = {peer: p.encrypt(key, heading + shares[peer]) for peer, key in sending_keys.items()}
    escrows = tuple(_escrow(state, index, keys) for index, keys in enumerate(pair_keys))
    keeper_secrets, seeds = _deal_seeds(state, own_key, message)
    common = common_key.deal(me, own_key, state.salt, message.everyone)

    state = replace(
        state,
        stage=ClientStage.SHARED,
        channel_secret=b"",
        threshold=message.threshold,
        box_keys=receiving_keys,
        pair_keys=pair_keys,
        shares={me: shares[me]},
        conditions={me: conditions},
        keeper=keeper_secrets,
        dealer_keys=common_key.box_keys(me, own_key, state.salt, message.dealers),
    )
    return state, m.Boxes(boxes, seeds, conditions, escrows, common)


def key_in_common(state: State, message: m.Collect) -> bytes:
    """Return a key for this sum that all clients have and the server lacks, if one was dealt."""
    common = state.common
    if state.dealer_keys:
        boxes = message.boxes.common if message.boxes else {}
        common = common_key.accept(state.dealer_keys, boxes)
    if not common:
        return b""
    return p.derive(common, state.salt, Use.COMMON_KEY, message.index)


def mask(
    state: State, message: m.Collect, vectors: Vectors, digest: bytes = b""
) -> tuple[State, m.Masked]:
    """Mask `vectors` in place, under keys that serve this sum alone.

    With a `digest`, a pair mask cancels only if the neighbour has the same one.
    """
    check_move(state, message)
    me = state.me
    index = message.index
    if index != state.index + 1 or index >= state.sums:
        raise MessageError("the server asked for a sum that has no unused keys")
    if state.stage is ClientStage.SHARED:
        state = _open_boxes(state, message.boxes)
    neighbours = set(message.neighbours)
    if len(neighbours) != len(message.neighbours) or not neighbours <= state.shares.keys() - {me}:
        raise MessageError("the server named neighbours who have shared no secrets")
    _check_neighbourhood(state, len(neighbours))

    sealed_values = vectors.layout.sealed
    if state.keeper and sealed_values:
        wide.add_to(vectors.sealed, sealing.own_parts(state.keeper, index, sealed_values))
    self_mask = self_mask_key(_self_mask_part(state.secrets, index), state.salt, index, me)
    pair_keys = bound_keys(state.pair_keys[index], state.salt, digest)
    apply_masks(
        vectors,
        add=[self_mask, *(pair_keys[peer] for peer in neighbours if peer > me)],
        subtract=[pair_keys[peer] for peer in neighbours if peer < me],
    )

    state = replace(
        state,
        stage=ClientStage.MASKED,
        index=index,
        is_sealed=sealed_values > 0,
        neighbours=message.neighbours,
        progress=None,
    )
    if sealed_values:
        return state, m.Masked(vectors.to_bytes(), digest)
    # The encoder takes any buffer, and a model is too large to copy once more.
    buffer = np.ascontiguousarray(vectors.plain, "<u8").data.cast("B")
    return state, m.Masked(cast(bytes, buffer), digest)


def unmask(state: State, message: m.Unmask) -> tuple[State, m.Revealed]:
    """Reveal exactly one kind of share for each neighbour, once."""
    check_move(state, message)
    index = state.index
    listed = sorted([*message.included, *message.dropped])
    if message.index != index or listed != sorted([state.me, *state.neighbours]):
        raise MessageError("each neighbour must be listed once, as included or as dropped")
    if state.me not in message.included:
        raise MessageError("the server listed this client as dropped")
    _check_neighbourhood(state, len(message.included) - 1)
    degree = len(state.pair_keys[index])
    clients = _size_of_sum(degree, message.clients, len(message.included))
    _check_conditions(state, message.included, clients)
    dealers = tuple(sorted(set(message.dealers)))
    if state.is_sealed and len(dealers) < sealing.MIN_KEEPERS:
        raise MessageError("too few keepers are in the sum for it to stay sealed")

    shares = [_self_mask_part(state.shares[owner], index) for owner in message.included]
    shares += [_escrow_part(state.shares[owner], index) for owner in message.dropped]
    state = replace(
        state,
        stage=ClientStage.UNMASKED,
        neighbours=tuple(peer for peer in message.included if peer != state.me),
        dealers=dealers,
        clients_before=clients,
    )
    return state, m.Revealed(b"".join(shares))


def keep(
    state: State, message: m.KeeperInstruction | m.Calculate, work: "WorkWithSequel"
) -> tuple[State, m.KeeperReply | m.Calculated]:
    """Take one of a keeper's steps on the sum that was just unmasked, or those of its sequel."""
    check_move(state, message)
    if state.keeper is None or not state.is_sealed:
        raise MessageError("this client keeps no seal on that sum")
    seal = Seal(state.keeper, state.index, state.dealers)
    progress = state.progress or keeper.begin(state.me, message.keepers)
    reply: m.KeeperReply | m.Calculated
    if isinstance(message, m.Calculate):
        from fedchi2_flwr.secagg import sequel

        progress, reply = sequel.take(seal, progress, work, message)
    else:
        progress, reply = keeper.take(seal, progress, work, message)
    if progress.steps_left(work) or _has_sequel_left(progress, work):
        return replace(state, stage=ClientStage.KEEPING, progress=progress), reply
    return replace(state, stage=ClientStage.KEPT, progress=None), reply


def _has_sequel_left(progress: KeeperProgress, work: "WorkWithSequel") -> bool:
    if not work.may_have_sequel:
        return False
    # A stock SuperNode imports this module for every message, and few rounds can have a sequel.
    from fedchi2_flwr.secagg import sequel

    return sequel.due(progress, work) is not None


def calculate(
    state: State, message: m.Calculate, calculation: "Calculation", sealed_length: int
) -> tuple[State, m.Calculated]:
    """Take one exchange of the calculation on the sum that was just unmasked."""
    from fedchi2_flwr.secagg.calculator.workings import take_exchange

    check_move(state, message)
    if state.stage is ClientStage.KEEPING:
        raise MessageError("Calculate is out of order")
    if state.keeper is None:
        raise MessageError("this client keeps no seal on that sum")
    seal = Seal(state.keeper, state.index, state.dealers)
    workings, reply = take_exchange(seal, state.workings, calculation, sealed_length, message)
    return replace(state, stage=ClientStage.KEPT, workings=workings), reply


def without_masks(state: State) -> State:
    """Forget what only a further sum would need. A keeper keeps its seeds for this one."""
    return replace(state, secrets=b"", shares={}, pair_keys=())


def check_move(state: State, message: m.Instruction) -> None:
    """Refuse an instruction that may not follow the client's last one."""
    if not isinstance(message, LEGAL_MOVES[state.stage]):
        raise MessageError(f"{type(message).__name__} is out of order")


def check_size(clients: int, minimum: int) -> None:
    """Refuse a sum of fewer clients than the `minimum`, or than any secure sum needs."""
    needed = max(minimum, MIN_CLIENTS)
    if clients < needed:
        raise SiteError(f"a site takes part only in sums of at least {needed} clients")


def self_mask_key(seed: bytes, salt: bytes, index: int, owner: int) -> bytes:
    """Return the key of a client's self-mask, which the server gets if the client is included."""
    return p.derive(seed, salt, Use.SELF_MASK, index, owner)


def digest_to_bind(state: State, message: m.Collect, received: bytes) -> bytes:
    """Return what a client's pair masks depend on, given the hash of what it has `received`.

    The key in common goes in too. A client that had another would scale its values by another
    secret factor, and so stand out from a mean of the same clients.
    """
    return p.derive(key_in_common(state, message) + received, state.salt, Use.BOUND_DIGEST)


def bound_keys(pair_keys: dict[int, bytes], salt: bytes, digest: bytes) -> dict[int, bytes]:
    """Return the keys of a client's pair masks, made to depend on `digest` if there is one."""
    if not digest:
        return pair_keys
    return {peer: p.derive(key + digest, salt, Use.BOUND_PAIR) for peer, key in pair_keys.items()}


def commitment(seed: bytes, salt: bytes, index: int, owner: int) -> bytes:
    """Return the value by which the server knows that it recovered a self-mask's seed rightly."""
    return p.derive(seed, salt, Use.COMMITMENT, index, owner)


def escrow_key(seed: bytes, salt: bytes, index: int, owner: int) -> bytes:
    """Return the key to a client's escrow, which the server gets only if the client drops out."""
    return p.derive(seed, salt, Use.ESCROW, index, owner)


def _self_mask_part(secrets_or_shares: bytes, index: int) -> bytes:
    start = 2 * index * SECRET_BYTES
    return secrets_or_shares[start : start + SECRET_BYTES]


def _escrow_part(secrets_or_shares: bytes, index: int) -> bytes:
    start = (2 * index + 1) * SECRET_BYTES
    return secrets_or_shares[start : start + SECRET_BYTES]


_KeysByPeer = dict[int, bytes]


def _agree_with_neighbours(
    state: State, own_key: X25519PrivateKey, message: m.Peers
) -> tuple[_KeysByPeer, _KeysByPeer, tuple[_KeysByPeer, ...]]:
    """Return the keys of the boxes to them, of the boxes from them, and of each sum's masks."""
    sending: _KeysByPeer = {}
    receiving: _KeysByPeer = {}
    pair_keys: tuple[_KeysByPeer, ...] = tuple({} for _ in range(state.sums))
    for peer, public in sorted(message.channels.items()):
        pair = sorted((state.me, peer))
        from_lower, from_higher, *for_sums = p.derive_several(
            2 + state.sums, p.agree(own_key, public), state.salt, Use.NEIGHBOURS, *pair
        )
        sending[peer] = from_lower if state.me < peer else from_higher
        receiving[peer] = from_higher if state.me < peer else from_lower
        for keys, key in zip(pair_keys, for_sums, strict=True):
            keys[peer] = key
    return sending, receiving, pair_keys


def _escrow(state: State, index: int, pair_keys: _KeysByPeer) -> bytes:
    key = escrow_key(_escrow_part(state.secrets, index), state.salt, index, state.me)
    return p.encrypt(key, b"".join(pair_keys.values()))


def _deal_seeds(
    state: State, own_key: X25519PrivateKey, message: m.Peers
) -> tuple[KeeperSecrets | None, dict[int, bytes]]:
    if not message.keepers:
        return None, {}
    channels = {}
    for peer, public in message.keepers.items():
        if peer != state.me:
            pair = sorted((state.me, peer))
            channels[peer] = p.derive(p.agree(own_key, public), state.salt, Use.CHANNEL, *pair)
    return sealing.deal(state.me, state.salt, channels)


def _open_boxes(state: State, boxes: m.Boxes | None) -> State:
    """Take in what the other clients sent at setup, and forget the keys to their boxes."""
    if boxes is None or not boxes.shares.keys() <= state.box_keys.keys():
        raise MessageError("the neighbours' shares are missing or come from strangers")
    shares = dict(state.shares)
    conditions = dict(state.conditions)
    for peer, box in boxes.shares.items():
        content = p.decrypt(state.box_keys[peer], box)
        if len(content) != CONDITIONS.size + len(state.secrets):
            raise MessageError("a neighbour's shares have the wrong length")
        shares[peer] = content[CONDITIONS.size :]
        minimum, gap = CONDITIONS.unpack_from(content)
        if minimum > MIN_CLIENTS or gap:
            conditions[peer] = m.Conditions(minimum, gap)

    state = replace(state, shares=shares, conditions=conditions, box_keys={})
    if state.keeper:
        state = replace(state, keeper=sealing.accept(state.keeper, boxes.seeds))
    if state.dealer_keys:
        common = common_key.accept(state.dealer_keys, boxes.common)
        state = replace(state, common=common, dealer_keys={})
    return state


def _check_peers(state: State, message: m.Peers) -> None:
    if state.me in message.channels:
        raise MessageError("the list of neighbours is inconsistent")
    holders = len(message.channels) + 1
    if not (MIN_CLIENTS <= holders <= shamir.MAX_SHARES and 2 <= message.threshold <= holders):
        raise MessageError("the number of neighbours or the threshold is unsafe")
    keepers = message.keepers
    enough = sealing.MIN_KEEPERS <= len(keepers) <= sealing.MAX_KEEPERS
    if keepers and not (enough and state.me in keepers):
        raise MessageError("the list of keepers is unsafe")


def _check_neighbourhood(state: State, neighbours: int) -> None:
    if neighbours + 1 < max(state.threshold, MIN_CLIENTS):
        raise MessageError("too few neighbours are left to hide this client's values")


def _size_of_sum(degree: int, claimed: int, seen: int) -> int:
    """Return how many clients are in a sum, as far as this client can tell.

    With few neighbours the graph is complete, so it has `seen` them all and need not believe the
    number that the server `claimed`.
    """
    return claimed if degree >= MIN_SPARSE_DEGREE else min(claimed, seen)


def _check_conditions(state: State, included: Ids, clients: int) -> None:
    """Enforce the neighbours' conditions along with the client's own.

    A client that objected alone would be unmasked by the others, so all object for it.
    """
    conditions = state.conditions
    minimums = [conditions[client].minimum for client in included if client in conditions]
    check_size(clients, max(minimums))
    # The gap protects those who left, so their conditions count too.
    gap = max(demanded.gap for demanded in conditions.values())
    if 0 < state.clients_before - clients < gap:
        raise SiteError(
            "too few clients left since the last sum, so the difference would show them"
        )

"""The server's side of the secure sum, for clients that can drop out.

Theory of operation
-------------------
`sum_client` explains the masks. The server draws the graph of neighbours, passes the clients'
boxes on, adds up their uploads, and takes off the masks that do not cancel:

    setup, share              once, to set up the keys for all sums
    collect, unmask, total    for each sum
    ask_keepers, ask_trio     for each step on the sum's sealed part

Every step but `total` returns an `Exchange`: the messages to send, and a sink for the replies.
Whoever has not replied when the next step begins has dropped out, and is not asked again. A step
that raises ends the session for good.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedchi2_flwr.errors import DropoutError, MessageError, ProtocolError, RefusalError
from fedchi2_flwr.secagg import duties, sealing, shamir, sum_client
from fedchi2_flwr.secagg import primitives as p
from fedchi2_flwr.secagg.graph import Quorum, Sharing, choose_sharing, neighbourhoods
from fedchi2_flwr.secagg.keeper_steps import KeeperRole, KeeperStep, StepInput
from fedchi2_flwr.secagg.shamir import SECRET_BYTES
from fedchi2_flwr.secagg.vectors import Layout, Vectors, apply_masks
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Ids

# Each step, and the steps that it may follow. After a failure no step is legal.
_FOLLOWS = {
    "setup": {"new"},
    "share": {"setup"},
    "collect": {"share", "total", "keepers"},
    "unmask": {"collect"},
    "total": {"unmask"},
    "keepers": {"total", "keepers"},
}


class TooFewKeepersError(DropoutError):
    """Raised before anything is unmasked, so the sum may be repeated in a fresh session."""


@dataclass
class Exchange:
    """One message to each of some clients, and who has answered."""

    name: str
    messages: Mapping[int, m.Instruction] = field(repr=False)
    _reply_type: type
    _accept: Callable[[int, Any], None] = field(repr=False)
    answered: set[int] = field(default_factory=set)

    @property
    def unanswered(self) -> set[int]:
        """The clients that were asked and have not replied."""
        return self.messages.keys() - self.answered

    def receive(self, client: int, reply: m.Reply) -> None:
        """Take in one reply, or raise MessageError if it is not the one that is due."""
        is_due = client in self.messages and client not in self.answered
        if not is_due or not isinstance(reply, self._reply_type):
            raise MessageError(f"client {client} sent an unexpected {type(reply).__name__}")
        self._accept(client, reply)
        self.answered.add(client)


class Server:
    """One session of secure sums among a set of clients.

    Parameters
    ----------
    clients
        Their ids.
    quorum
        How many must stay, and how many may collude with the server.
    sums
        How many sums to set up keys for.
    run_id, subject
        What every key is bound to: Flower's run, and the hash of what the clients are offered.
    keepers
        Who may keep a seal. Empty for a draw among the willing, and None if nothing is sealed.
    sharing
        Overrides the safe degree and threshold, for comparisons with other implementations.
    common
        Whether the clients need a key in common that the server lacks.

    Attributes
    ----------
    live
        The clients that had not dropped out when the latest step began.
    included
        The clients whose values are in the latest sum.
    keeper_draw
        Who the keepers are and among whom they were chosen, once that is done.
    conditions
        What each client demands of the sums that it is in.
    is_bound
        Whether the latest sum's masks are bound to what each client was sent.
    """

    def __init__(
        self,
        clients: Iterable[int],
        quorum: Quorum,
        *,
        sums: int,
        run_id: int,
        keepers: Sequence[int] | None = None,
        sharing: Sharing | None = None,
        subject: bytes = b"",
        common: bool = False,
    ) -> None:
        self.live = set(clients)
        self.included: set[int] = set()
        self.keeper_draw: duties.KeeperDraw | None = None
        self.conditions: dict[int, m.Conditions] = {}
        self.is_bound = False

        self._quorum = quorum
        self._named_keepers = keepers
        self._sharing = sharing
        self._setup = m.Setup(os.urandom(m.NONCE_BYTES), sums, len(self.live))
        self._salt = p.session_salt(run_id, self._setup.nonce + subject)
        self._step = "new"
        self._exchange: Exchange | None = None

        # What the two exchanges of keys set up. A client's group is itself and its neighbours.
        self._keys: dict[int, m.Keys] = {}
        self._groups: dict[int, Ids] = {}
        self._threshold = 0
        self._inboxes: dict[int, m.Boxes] = {}
        self._escrows: dict[int, tuple[bytes, ...]] = {}
        self._awaits_common_key = common
        self._common_key_dealers: list[int] = []

        # The sum in hand. Shares are kept by their owner, and then by their Shamir point.
        self._index = -1
        self._invited: set[int] = set()
        self._sum = Vectors.zeros(Layout(0))
        self._digests: set[bytes] = set()
        self._shares: dict[int, dict[int, bytes]] = {}

    @property
    def keepers(self) -> Ids:
        """The session's keepers, whether or not they are still there."""
        return self.keeper_draw.keepers if self.keeper_draw else ()

    @property
    def sums_left(self) -> int:
        """For how many more sums the clients have keys."""
        return self._setup.sums - self._index - 1

    @property
    def present(self) -> set[int]:
        """The clients that have answered everything so far."""
        if self._exchange is None:
            return set(self.live)
        return self.live - self._exchange.unanswered

    def setup(self) -> Exchange:
        """Ask every client for a fresh public key."""
        self._begin("setup")
        return self._ask("setup", dict.fromkeys(self.live, self._setup), m.Keys, self._on_keys)

    def share(self) -> Exchange:
        """Draw the graph and the keepers among those who sent keys, and ask for their boxes."""
        self._begin("share")
        roster = tuple(sorted(self.live))
        dropouts = len(roster) - self._quorum.fewest
        sharing = self._sharing or choose_sharing(len(roster), dropouts, self._quorum.colluders)
        self._threshold = sharing.threshold
        self._groups = neighbourhoods(self.live, sharing.degree)
        self._inboxes = {client: m.Boxes({}, {}) for client in self.live}
        self._assign_duties()
        messages = {client: self._peers_of(client, roster) for client in self._groups}
        return self._ask("share", messages, m.Boxes, self._on_boxes)

    def collect(self, layout: Layout, binds: bool = False) -> Exchange:
        """Start the next sum. Uploads are added as they come, so only one is in memory.

        With `binds`, the masks cancel only among clients who were asked the same.
        """
        self._begin("collect")
        if not self.sums_left:
            raise ProtocolError("the session has no keys left for another sum")
        if self._awaits_common_key:
            raise DropoutError("every client that was to deal the common key dropped out")
        self._index += 1
        self._invited = set(self.live)
        self._sum = Vectors.zeros(layout)
        self._digests = set()
        self._check_neighbourhoods()
        # Both ends of a mask must derive it alike, so one client's wish binds them all.
        self.is_bound = binds or any(self._keys[client].wants_binding for client in self.live)

        messages = {}
        for client in self.live:
            neighbours = tuple(peer for peer in self._neighbours(client) if peer in self.live)
            boxes = self._inboxes.get(client)
            messages[client] = m.Collect(self._index, neighbours, boxes, self.is_bound)
        self._inboxes = {}
        return self._ask("collect", messages, m.Masked, self._on_masked)

    def unmask(self) -> Exchange:
        """Say whose uploads arrived, and ask for the shares that take their masks off."""
        self._begin("unmask")
        if len(self._digests) > 1:
            # This check protects nobody, as the masks would not cancel. It gives the reason.
            if not any(self._keys[client].wants_binding for client in self._invited):
                raise MessageError("the clients were asked different things, so there is no sum")
            raise RefusalError(
                "a client has set same_message, and the clients were sent different models or "
                "configs, so their masks do not cancel; send all of them the same"
            )
        self.included = set(self.live)
        dealers: Ids = ()
        if self._sum.layout.sealed:
            dealers = self._live_keepers()
            if len(dealers) < sealing.MIN_KEEPERS:
                raise TooFewKeepersError(f"only {len(dealers)} keepers are in the sum")
        self._check_neighbourhoods()
        self._shares = {owner: {} for owner in self._invited}

        roster = tuple(sorted(self.included))
        messages = {}
        for client in self.live:
            included, dropped = self._included_and_dropped(client)
            wanted = roster if self._keys[client].wants_roster else ()
            messages[client] = m.Unmask(
                self._index, included, dropped, len(roster), dealers, wanted
            )
        return self._ask("unmask", messages, m.Revealed, self._on_revealed)

    def total(self) -> Vectors:
        """Return the sum over `included`. Its sealed part is z, under the keepers' masks."""
        self._begin("total")
        self_masks = [self._self_mask(owner) for owner in self.included]
        apply_masks(self._sum, add=[], subtract=self_masks)
        for owner in self._invited - self.included:
            self._cancel_pair_masks(owner)
        self._step = "total"
        return self._sum

    def keepers_in_random_order(self) -> Ids:
        """Draw the roles of the keepers who are still there: a, b, c and the spares."""
        keepers = self._live_keepers()
        return tuple(duties.draw(keepers, len(keepers)))

    def ask_keepers(
        self, step: KeeperStep, given: StepInput, replies: dict[int, m.KeeperReply]
    ) -> Exchange:
        """Put one step to the keepers who take it. Their answers go into `replies`."""
        self._begin("keepers")
        messages = {
            keeper: step.build(given, KeeperRole.of(keeper, given.keepers))
            for keeper in step.asked(given.keepers)
        }
        self._step = "keepers"
        self._exchange = Exchange(step.name, messages, step.reply, replies.__setitem__)
        return self._exchange

    def ask_trio(
        self, messages: Mapping[int, m.Calculate], replies: dict[int, m.Calculated]
    ) -> Exchange:
        """Put one exchange of a calculation to its keepers. Their answers go into `replies`."""
        self._begin("keepers")
        self._step = "keepers"
        self._exchange = Exchange("calculate", messages, m.Calculated, replies.__setitem__)
        return self._exchange

    def _begin(self, step: str) -> None:
        """Count the silent clients as gone. The session stays failed unless the step succeeds."""
        previous = self._step
        self._step = "failed"
        if previous not in _FOLLOWS[step]:
            raise ProtocolError(f"step {step!r} cannot follow {previous!r}")
        self.live = self.present
        self._exchange = None
        # Once a sum is unmasked, its sealed part needs only the keepers.
        quorum = self._quorum
        if step != "keepers" and len(self.live) < quorum.fewest:
            when = "" if previous == "new" else f" after the {previous} stage"
            raise DropoutError(
                f"too many clients dropped out: {len(self.live)} of {quorum.started} are left"
                f"{when}, and {quorum.fewest} are needed"
            )

    def _ask(
        self,
        step: str,
        messages: Mapping[int, m.Instruction],
        reply_type: type,
        accept: Callable[[int, Any], None],
    ) -> Exchange:
        self._step = step
        self._exchange = Exchange(step, messages, reply_type, accept)
        return self._exchange

    def _peers_of(self, client: int, roster: Ids) -> m.Peers:
        is_keeper = client in self.keepers
        deals_common_key = client in self._common_key_dealers
        return m.Peers(
            threshold=self._threshold,
            channels=self._public_keys(self._neighbours(client)),
            keepers=self._public_keys(self.keepers) if is_keeper else {},
            clients=len(roster),
            roster=roster if self._keys[client].wants_roster else (),
            dealers=self._public_keys(self._common_key_dealers),
            everyone=self._public_keys(roster) if deals_common_key else {},
        )

    def _public_keys(self, clients: Iterable[int]) -> dict[int, bytes]:
        return {client: self._keys[client].channel for client in clients}

    def _neighbours(self, client: int) -> list[int]:
        return [peer for peer in self._groups[client] if peer != client]

    def _included_and_dropped(self, client: int) -> tuple[Ids, Ids]:
        """Split those of a client's group who were asked for this sum by whether they are in it."""
        invited = [peer for peer in self._groups[client] if peer in self._invited]
        included = tuple(peer for peer in invited if peer in self.included)
        dropped = tuple(peer for peer in invited if peer not in self.included)
        return included, dropped

    def _on_keys(self, client: int, reply: m.Keys) -> None:
        if len(reply.commitments) != self._setup.sums:
            raise MessageError(f"client {client} sent the wrong number of keys")
        self._keys[client] = reply

    def _on_boxes(self, client: int, reply: m.Boxes) -> None:
        self._check_boxes(client, reply)
        self.conditions[client] = reply.conditions
        self._escrows[client] = reply.escrows
        for peer, box in reply.shares.items():
            self._inboxes[peer].shares[client] = box
        for peer, box in reply.seeds.items():
            self._inboxes[peer].seeds[client] = box

        # The common key is that of the first dealer who answers.
        if self._awaits_common_key and client in self._common_key_dealers:
            if reply.common.keys() != self._inboxes.keys():
                raise MessageError(f"client {client} dealt the common key to the wrong clients")
            self._awaits_common_key = False
            for peer, box in reply.common.items():
                self._inboxes[peer].common[client] = box

    def _check_boxes(self, client: int, reply: m.Boxes) -> None:
        sums = self._setup.sums
        neighbours = set(self._neighbours(client))
        fellows = set(self.keepers) - {client} if client in self.keepers else set()
        well_addressed = reply.shares.keys() == neighbours and reply.seeds.keys() == fellows
        box_size = sum_client.CONDITIONS.size + 2 * SECRET_BYTES * sums + p.BOX_OVERHEAD
        if not well_addressed or any(len(box) != box_size for box in reply.shares.values()):
            raise MessageError(f"client {client} sent the wrong set of shares")
        escrow_size = p.KEY_BYTES * len(neighbours) + p.BOX_OVERHEAD
        if len(reply.escrows) != sums or any(len(box) != escrow_size for box in reply.escrows):
            raise MessageError(f"client {client} sent the wrong number of pair keys")

    def _on_masked(self, client: int, reply: m.Masked) -> None:
        if bool(reply.digest) != self.is_bound:
            raise MessageError(f"client {client} did not bind its masks as it was asked to")
        self._digests.add(reply.digest)
        self._sum.add(Vectors.from_bytes(reply.values, self._sum.layout))

    def _on_revealed(self, client: int, reply: m.Revealed) -> None:
        included, dropped = self._included_and_dropped(client)
        owners = included + dropped
        if len(reply.shares) != SECRET_BYTES * len(owners):
            raise MessageError(f"client {client} revealed the wrong number of shares")
        for place, owner in enumerate(owners):
            shares = self._shares[owner]
            if len(shares) < self._threshold:
                # A holder's point is its rank in the owner's group, counted from 1.
                point = bisect_left(self._groups[owner], client) + 1
                shares[point] = reply.shares[place * SECRET_BYTES : (place + 1) * SECRET_BYTES]

    def _assign_duties(self) -> None:
        willing = {client for client in self.live if not self._keys[client].declines_keeping}
        if self._named_keepers is not None:
            self.keeper_draw = duties.choose_keepers(
                self.live, willing, self._named_keepers, self._quorum.started
            )
        if self._awaits_common_key:
            self._common_key_dealers = duties.choose_dealers(self.live, willing)

    def _live_keepers(self) -> Ids:
        return tuple(keeper for keeper in self.keepers if keeper in self.live)

    def _check_neighbourhoods(self) -> None:
        for client in self.live:
            holders_left = self.live.intersection(self._groups[client])
            if len(holders_left) < self._threshold:
                raise DropoutError("too many of one client's neighbours dropped out")

    def _recover(self, owner: int) -> bytes:
        """Return whichever of a client's two seeds its neighbours revealed the shares of."""
        shares = self._shares[owner]
        if len(shares) < self._threshold:
            raise DropoutError("too many of one client's neighbours dropped out to unmask the sum")
        points = sorted(shares)
        return shamir.combine(points, [shares[point] for point in points])

    def _self_mask(self, owner: int) -> bytes:
        seed = self._recover(owner)
        promised = self._keys[owner].commitments[self._index]
        if sum_client.commitment(seed, self._salt, self._index, owner) != promised:
            raise MessageError(f"the shares of client {owner}'s mask are corrupt")
        return sum_client.self_mask_key(seed, self._salt, self._index, owner)

    def _cancel_pair_masks(self, owner: int) -> None:
        """Add the pair masks that a client who dropped out would have added."""
        key = sum_client.escrow_key(self._recover(owner), self._salt, self._index, owner)
        try:
            escrow = p.decrypt(key, self._escrows[owner][self._index])
        except MessageError:
            raise MessageError(f"the shares of client {owner}'s key are corrupt") from None
        escrowed_keys = dict(zip(self._neighbours(owner), p.split_keys(escrow), strict=True))
        (digest,) = self._digests
        pair_keys = sum_client.bound_keys(escrowed_keys, self._salt, digest)
        partners = [peer for peer in pair_keys if peer in self.included]
        apply_masks(
            self._sum,
            add=[pair_keys[peer] for peer in partners if peer > owner],
            subtract=[pair_keys[peer] for peer in partners if peer < owner],
        )

"""A site's side of a study under stock Flower: its answer to one message of the secure sum.

Theory of operation
-------------------
Flower starts a client afresh for every message, so all that a site carries from one to the next
is a `Saved`: its secrets, and the bytes of what it was asked. For each instruction, the site
first asks its `Gate`, then takes the step of `secagg.sum_client`, and logs what it sends.

    instruction    the gate's part
    Setup          logs the plan and judges it
    Peers          compares the sites with those of earlier studies
    Collect        judges again, and gives the values
    Unmask         remembers the sum
    keepers' steps none: they work on the round that `Collect` was allowed for

A round is derived from the plan that came with `Setup`, so the server cannot ask for anything
later that the site did not see at the start.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec import structs

from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.releases.rounds import OFFERS, REQUESTS, Offer, Round
from fedchi2_flwr.secagg import sum_client
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.site.node import Node
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope, Ids, Opaque

if TYPE_CHECKING:
    from fedchi2_flwr.site.gate import Gate, Permit

# What the log calls each of a keeper's replies.
_RELEASED = {
    m.Tags: "keeper's tags",
    m.Verdict: "keeper's verdict",
    m.Unsealed: "keeper's share of what passed",
    m.SquareShares: "keeper's terms",
    m.Lookup: "keeper's lookup",
    m.Rounded: "keeper's rounding",
    m.Calculated: "keeper's calculation",
}


class Saved(Opaque, frozen=True):
    """All that a site keeps between messages.

    Attributes
    ----------
    state
        Its secrets.
    offer, request
        The study and its latest round, as the bytes that the site received.
    repeat_gap
        The gate's `repeat_gap` at setup, when the site had to say whether it wants the roster.
    declines_keeping
        What the site said at setup. That holds for the session, even if its reasons change.
    data_release
        The gate's `data_release`, once a round has been answered.
    """

    state: sum_client.State
    offer: bytes
    repeat_gap: int
    request: bytes = b""
    declines_keeping: bool = False
    data_release: str | None = None


SAVED = msgspec.msgpack.Decoder(Saved)
# What to keep, which is nothing once the site's part is over, and the reply.
Outcome = tuple[Saved | None, m.Reply]


class Binding(NamedTuple):
    """How a training client binds its masks to the model and config that it is sent.

    It does so whenever the server asks, and one that `insists` takes part in no other sum.
    """

    digest: Callable[[], bytes]
    insists: bool


class SumTerms(Opaque, frozen=True):
    """What a sum gives the app besides its question. Only training has either.

    `common` is a key that all the sum's clients have and the server lacks. `is_bound` says whether
    their masks are bound to what they were sent.
    """

    common: bytes
    is_bound: bool


class Participant:
    """A site, for the length of one message.

    `count` gives the site's values for a round that the gate has allowed. `app_may_keep` says
    whether the app lets this device be a keeper. Either it or the node config can decline. `tell`
    gets a line for the operator about the site's data release.
    """

    def __init__(
        self,
        node: Node,
        me: int,
        count: Callable[["Permit", SumTerms], Vectors],
        binding: Binding | None = None,
        app_may_keep: Callable[[], bool] = lambda: True,
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._tell = tell
        self._node = node
        self._me = me
        self._count = count
        self._binding = binding
        self._app_may_keep = app_may_keep
        self._insists = binding is not None and binding.insists

    def answer(self, envelope: Envelope, saved: Saved | None) -> Outcome:
        """Return what to keep until the next message, and the reply to this one.

        After an exception the old state must be discarded too, so that the site stays out.
        """
        step = codec.decode(m.INSTRUCTIONS, envelope.step)
        if isinstance(step, m.Setup):
            return self._set_up(step, envelope.request)
        if isinstance(step, m.Close):
            self._node.log("closed")
            return None, step
        if saved is None:
            raise MessageError(f"{type(step).__name__} is out of order")
        sum_client.check_move(saved.state, step)
        if isinstance(step, m.Peers):
            return self._share(saved, step)
        if isinstance(step, m.Collect):
            return self._collect(saved, step, envelope.request)
        if isinstance(step, m.Unmask):
            return self._unmask(saved, step)
        # Before a keeper has finished its steps, a calculation can only be their sequel.
        is_keeping = saved.state.stage is sum_client.ClientStage.KEEPING
        if isinstance(step, m.Calculate) and not is_keeping:
            return self._calculate(saved, step)
        return self._keep(saved, step)

    def _gate(self, encoded_offer: bytes) -> "Gate":
        # A keeper's steps pass no gate, so they need not import the rules of a policy.
        from fedchi2_flwr.site.gate import Gate

        return Gate(self._node, _offer(encoded_offer), self._me)

    def _set_up(self, step: m.Setup, encoded_offer: bytes) -> Outcome:
        offer = _offer(encoded_offer)
        gate = self._gate(encoded_offer)
        gate.log_plan()
        gate.judge()
        gate.check_data_release()
        sum_client.check_size(step.clients, gate.conditions.minimum)
        if step.sums != offer.plan.most_rounds - offer.first_round:
            raise MessageError("the number of sums does not match the plan")

        subject = hashlib.sha256(encoded_offer).digest()
        state, keys = sum_client.setup(step, self._me, self._node.run_id, subject)
        gap = gate.repeat_gap
        declines = not (self._node.may_keep and self._app_may_keep())
        keys = structs.replace(
            keys, wants_roster=gap > 0, wants_binding=self._insists, declines_keeping=declines
        )
        return Saved(state, encoded_offer, gap, declines_keeping=declines), keys

    def _share(self, saved: Saved, step: m.Peers) -> Outcome:
        if step.keepers and saved.declines_keeping:
            raise MessageError("this client has declined to be a keeper")
        gate = self._gate(saved.offer)
        if saved.repeat_gap:
            sites = self._checked_roster(step.roster, step.clients)
            conditions = gate.conditions_among(sites, saved.repeat_gap)
        else:
            conditions = gate.conditions
        _check_threshold(step, _offer(saved.offer))
        state, boxes = sum_client.share(saved.state, step, conditions)
        return structs.replace(saved, state=state), boxes

    def _collect(self, saved: Saved, step: m.Collect, request: bytes) -> Outcome:
        current = round_of(saved.offer, request)
        _check_turn(saved, step, current)
        if current.is_follow_up:
            digest = _digest_of_follow_up(saved.state, step, current, request)
        else:
            digest = self._digest(saved.state, step)

        def count(permit: "Permit") -> Vectors:
            common = sum_client.key_in_common(saved.state, step)
            return self._count(permit, SumTerms(common, step.is_bound))

        gate = self._gate(saved.offer)
        gate.follow(saved.data_release, self._tell)
        values = gate.contribute(current, count)
        state, masked = sum_client.mask(saved.state, step, values, digest)
        self._node.log("released", what="masked values", bytes=len(masked.values))
        kept = structs.replace(saved, state=state, request=request, data_release=gate.data_release)
        return kept, structs.replace(masked, data_release=gate.data_release or None)

    def _digest(self, state: sum_client.State, step: m.Collect) -> bytes:
        """Return what the site's pair masks are to be bound to, which is nothing in most sums."""
        if not step.is_bound:
            if self._insists:
                raise MessageError("this client has set same_message, and the sum is not bound")
            return b""
        if self._binding is None:
            raise MessageError("only a sum of training can be bound")
        return sum_client.digest_to_bind(state, step, self._binding.digest())

    def _unmask(self, saved: Saved, step: m.Unmask) -> Outcome:
        """The policy is not asked again: the upload is out, and the others could unmask it."""
        current = round_of(saved.offer, saved.request)
        state, revealed = sum_client.unmask(saved.state, step)
        has_same_sites = not step.dropped and state.clients_before == saved.state.clients_before
        if current.is_follow_up and not has_same_sites:
            raise MessageError("every sum of a calculation must cover the same sites")
        sites = self._sites_in_sum(saved, step)
        self._gate(saved.offer).remember(current, sites, saved.repeat_gap)
        dropped = len(step.dropped)
        self._node.log("released", what="shares", clients=step.clients, dropped_neighbours=dropped)

        if not current.is_last:
            return structs.replace(saved, state=state), revealed
        if state.keeper and current.layout.sealed:
            return structs.replace(saved, state=sum_client.without_masks(state)), revealed
        return None, revealed

    def _keep(self, saved: Saved, step: m.KeeperInstruction | m.Calculate) -> Outcome:
        """A keeper derives its work from the request that it answered, not from a new one."""
        current = round_of(saved.offer, saved.request)
        state, reply = sum_client.keep(saved.state, step, current)
        sent = reply.values if isinstance(reply, m.SquareShares) else codec.encode(reply)
        self._node.log("released", what=_RELEASED[type(reply)], bytes=len(sent))
        if current.is_last and state.stage is sum_client.ClientStage.KEPT:
            return None, reply
        return structs.replace(saved, state=state), reply

    def _calculate(self, saved: Saved, step: m.Calculate) -> Outcome:
        current = round_of(saved.offer, saved.request)
        if current.calculation is None:
            raise MessageError("Calculate is out of order")
        length = current.layout.sealed
        state, reply = sum_client.calculate(saved.state, step, current.calculation, length)
        self._node.log("released", what="keeper's calculation", bytes=len(codec.encode(reply)))
        return structs.replace(saved, state=state), reply

    def _sites_in_sum(self, saved: Saved, step: m.Unmask) -> Ids:
        """Return their ids, or none if the site knows only its own neighbours among them."""
        if saved.repeat_gap:
            return self._checked_roster(step.roster, step.clients)
        return step.included if len(step.included) == step.clients else ()

    def _checked_roster(self, roster: Ids, clients: int) -> Ids:
        if not len(roster) == len(set(roster)) == clients or self._me not in roster:
            raise MessageError("the list of sites in the sum is inconsistent")
        return roster


def _check_threshold(step: m.Peers, offer: Offer) -> None:
    """Where all clients are neighbours, a site can work out the safe threshold for itself."""
    holders = len(step.channels) + 1
    safe_threshold = max(holders // 2, offer.quorum.colluders) + 1
    if holders >= step.clients and step.threshold < safe_threshold and not offer.unsafe_sharing:
        raise MessageError("the number of neighbours or the threshold is unsafe")


def _digest_of_follow_up(
    state: sum_client.State, step: m.Collect, current: Round, request: bytes
) -> bytes:
    """Bind the masks to what the keepers are said to have opened, such as a model's coefficients.

    Keeper c knows the truth, and uploads for nothing else. So the masks of a site that was told
    anything else do not cancel.
    """
    if not step.is_bound:
        raise MessageError("a further sum of a calculation must be bound")
    if set(step.neighbours) != set(state.neighbours):
        raise MessageError("every sum of a calculation must cover the same sites")
    if state.workings:
        state.workings.check_openings(current.request.openings)
    return sum_client.digest_to_bind(state, step, hashlib.sha256(request).digest())


def _check_turn(saved: Saved, step: m.Collect, current: Round) -> None:
    """Refuse a round that is out of turn, or that changes the levels of the round before."""
    is_in_turn = current.request.number == _offer(saved.offer).first_round + step.index
    levels = codec.decode(REQUESTS, saved.request).levels if saved.request else ()
    if not is_in_turn or (levels and levels != current.request.levels):
        raise MessageError("the request does not match the plan")


@lru_cache(maxsize=2)
def _offer(encoded: bytes) -> Offer:
    return codec.decode(OFFERS, encoded)


@lru_cache(maxsize=2)
def round_of(encoded_offer: bytes, request: bytes) -> Round:
    """Return the round that a request stands for.

    It follows from public bytes alone, so sites in one process share it. The gate's verdicts are
    never kept, since a policy or a log can change between two messages.
    """
    offer = _offer(encoded_offer)
    try:
        return Round(offer.plan, offer.quorum, codec.decode(REQUESTS, request))
    except InputError as error:
        raise SiteError(str(error)) from None

"""A site's answer to one message: it checks the plan, follows the secure sum, and logs."""

from collections.abc import Callable

import msgspec
from msgspec import structs

from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.releases.rounds import OFFERS, REQUESTS, Offer, Round
from fedchi2_flwr.secagg import client
from fedchi2_flwr.secagg import messages as m
from fedchi2_flwr.secagg.vectors import Vectors
from fedchi2_flwr.site.node import Node


class Saved(m.Opaque, frozen=True):
    """All that a site keeps between messages: its secrets, and what it was asked."""

    state: client.State
    offer: bytes
    request: bytes = b""


SAVED = msgspec.msgpack.Decoder(Saved)


class Participant:
    """`contribute` gives the site's values for a round that the policy allows."""

    def __init__(self, node: Node, me: int, contribute: Callable[[Round], Vectors]) -> None:
        self._node, self._me, self._contribute = node, me, contribute

    def answer(self, envelope: m.Envelope, saved: Saved | None) -> tuple[Saved, m.Reply]:
        """After an exception the old state must be discarded, so the site stays out."""
        step = m.decode(m.INSTRUCTIONS, envelope.step)
        if isinstance(step, m.Setup):
            return self._set_up(step, envelope.request)
        if saved is None:
            raise MessageError(f"{type(step).__name__} is out of order")
        reply: m.Reply
        if isinstance(step, m.Collect):
            return self._collect(saved, step, envelope.request)
        if isinstance(step, m.Peers):
            state, reply = client.share(saved.state, step)
        elif isinstance(step, m.Unmask):
            state, reply = client.unmask(saved.state, step, self._node.policy().min_clients)
            dropped = len(step.dropped)
            self._node.log(
                "released", what="shares", clients=step.clients, dropped_neighbours=dropped
            )
        else:
            # A keeper derives its weights from the request that it answered, not from a new one.
            state, reply = client.square(saved.state, step, lambda x: _round_of(saved).forms(x))
            self._node.log("released", what="keeper's terms", bytes=len(reply.values))
        return structs.replace(saved, state=state), reply

    def _set_up(self, step: m.Setup, encoded: bytes) -> tuple[Saved, m.Reply]:
        offer, policy = m.decode(OFFERS, encoded), self._node.policy()
        self._node.log_plan(offer.plan)
        policy.check(offer.plan)
        if step.sums != offer.plan.most_rounds - offer.first_round:
            raise MessageError("the number of sums does not match the plan")
        state, keys = client.setup(step, self._me, self._node.run_id, policy.min_clients)
        return Saved(state, encoded), keys

    def _collect(self, saved: Saved, step: m.Collect, encoded: bytes) -> tuple[Saved, m.Reply]:
        earlier, saved = saved.request, structs.replace(saved, request=encoded)
        offer = m.decode(OFFERS, saved.offer)
        current = _round_of(saved, offer)
        levels = m.decode(REQUESTS, earlier).levels if earlier else ()
        in_turn = current.request.number == offer.first_round + step.index
        if not in_turn or (levels and levels != current.request.levels):
            raise MessageError("the request does not match the plan")
        self._node.log_round(current)
        # The policy may have changed since setup, and the levels are known now.
        self._node.policy().check(current.plan_ahead)
        values, budgets = self._contribute(current), current.budgets
        if values.layout != current.layout:
            raise SiteError("the ClientApp gave no values of the requested size")
        # The noise is sized for this many finishers, so the client unmasks for no fewer.
        state, masked = client.mask(saved.state, step, values, offer.quorum.fewest * bool(budgets))
        for budget in budgets:
            self._node.spend(budget)
        self._node.log("released", what="masked values", bytes=len(masked.values))
        return structs.replace(saved, state=state), masked


def _round_of(saved: Saved, offer: Offer | None = None) -> Round:
    offer = offer or m.decode(OFFERS, saved.offer)
    try:
        return Round(offer.plan, offer.quorum, m.decode(REQUESTS, saved.request))
    except InputError as error:
        raise SiteError(str(error)) from None

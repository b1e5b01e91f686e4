"""The server's side of a study under stock Flower, where clients can drop out or refuse.

Theory of operation
-------------------
A `Session` takes a plan's rounds through `secagg.sum_server`, over any transport. What it adds is
the judgement of when a round may be run again, and the explanation when it may not.

Two sums over different clients can be subtracted, and the difference is the sum of those who are
in only one. So whether a round can be repeated depends on what has been opened:

    what went wrong                      opened so far       the session
    too few keepers uploaded             nothing             repeats under fresh keys
    a site demands more clients          nothing             repeats without it, if allowed
    keepers dropped out after unmasking  the plain values    repeats, if so many clients are gone
                                                             that they make a sum of their own
    keepers dropped out from `Unseal` on perhaps the counts  stops
    any site left during a calculation   some of its stages  stops

A site whose policy compares sums (`min-difference`) also refuses an unsafe repeat by itself. Any
other site relies on the server to keep to this table.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from fedchi2_flwr.errors import DropoutError, FedChi2Error, MessageError, RefusalError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases import slots
from fedchi2_flwr.releases.rounds import Offer, Round, Total
from fedchi2_flwr.secagg.calculator.workings import calculate
from fedchi2_flwr.secagg.duties import KeeperDraw
from fedchi2_flwr.secagg.graph import Sharing
from fedchi2_flwr.secagg.keeper_steps import UNSEAL, KeeperStep, StepInput, open_sealed
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS, KeepersLostError
from fedchi2_flwr.secagg.sum_server import Exchange, Server, TooFewKeepersError
from fedchi2_flwr.study.study_wide import Participation
from fedchi2_flwr.text import printable
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope

CLOSE_SECONDS = 20
_ATTEMPTS = 5
_MOST_REASONS_SHOWN = 3

_UNSAFE_SHARING = Template(
    "unsafe-sharing",
    "With unsafe_sharing set, a few colluders may have learned a client's values.",
    exposure=True,
)
_REPEATED = Template(
    "sum-repeated",
    "Keepers left after a sum was unmasked, so it was repeated. By subtraction, the server also "
    "has the joint totals of the clients that left.",
    exposure=True,
    brief="A sum was repeated, which shows the joint totals of those who left.",
)
_LEFT_OUT = Template("refusals", "Left out because {refusals}.")
_LATECOMERS = Template(
    "latecomers",
    "{count} node(s) connected after the start and were left out. Set `clients` to the number of "
    "nodes to wait for.",
)


@dataclass(frozen=True)
class Progress:
    """How far a study has got: in this exchange, so many of those asked have replied.

    In a federation, `awaited` names the sites that have yet to reply.
    """

    exchange: int
    stage: str
    replies: int
    asked: int
    awaited: tuple[str, ...] = ()


Reporter = Callable[[Progress], None]


class Transport(Protocol):
    """A way to send each of some nodes a message, and to get their replies."""

    @property
    def run_id(self) -> int:
        """The id of Flower's run, to which all keys are bound."""

    @property
    def hint(self) -> str:
        """What to ask the user if nodes have failed and none has answered. It may be empty."""

    def nodes(self) -> Iterable[int]:
        """Return the nodes that are connected now."""

    def deliver(
        self, stage: str, envelopes: Mapping[int, Envelope], timeout: float
    ) -> Iterator[tuple[int, Envelope | None]]:
        """Yield each reply, or None for a node that failed. A silent node yields nothing."""


class Session:
    """The rounds of one plan over one set of nodes."""

    def __init__(
        self,
        transport: Transport,
        nodes: Iterable[int],
        participation: Participation,
        progress: Reporter | None = None,
    ) -> None:
        participation.refuse_named_sites()
        self.nodes = frozenset(nodes)
        self.quorum = participation.quorum(len(self.nodes))
        self.exchanges = 0
        self.bytes_up = 0
        self.bytes_down = 0
        self.repeats = 0
        # Counted before the clients are asked, since a sum may be out even if no reply arrives.
        self.unmaskings = 0
        # Every set of keepers that sealed a sum which was unmasked, in order.
        self.keeper_draws: list[KeeperDraw] = []

        self._transport = transport
        self._data_releases: dict[int, str] = {}
        self._participation = participation
        self._progress = progress
        self._server: Server | None = None
        # How often discovery had to start again, each time under fresh keys.
        self._growth = 0
        self._holding_secrets: set[int] = set()

        # What has been opened, and so what a further sum could be compared with.
        self._has_counts = False
        self._has_checked_counts = False
        self._clients_before = 0
        # The fewest clients by which a further sum may differ from the last, if it differs.
        self._gap = 0

        # What an error can say about its cause.
        self._refusals: dict[int, str] = {}
        self._errors = 0
        self._silent = 0
        self._keepers_lost: KeepersLostError | None = None

        # The keepers a, b and c of a calculation, once it has begun.
        self._trio: tuple[int, ...] = ()

    @property
    def included(self) -> set[int]:
        """The nodes whose values are in the latest sum."""
        return self._server.included if self._server else set()

    @property
    def data_releases(self) -> dict[str, str]:
        """The data release of each node in the latest sum that answers from one."""
        nodes = sorted(self.included & self._data_releases.keys())
        return {f"node {node}": self._data_releases[node] for node in nodes}

    @property
    def present(self) -> frozenset[int]:
        """The nodes that have answered everything so far."""
        return frozenset(self._server.present) if self._server else self.nodes

    @property
    def is_bound(self) -> bool:
        """Whether the clients bind their masks to the message that they were sent."""
        return bool(self._server and self._server.is_bound)

    def can_go_on_with(self, nodes: Iterable[int]) -> bool:
        """Whether exactly these nodes have all stayed, and have keys for another sum."""
        server = self._server
        return bool(server and server.sums_left and server.present == self.nodes == set(nodes))

    def notices(self) -> list[Notice]:
        """Return what a result should say about who took part."""
        notices = []
        if self._participation.unsafe_sharing:
            notices.append(_UNSAFE_SHARING())
        if self._refusals:
            notices.append(_LEFT_OUT(refusals=self._describe_refusals()))
        if self.repeats:
            notices.append(_REPEATED())
        if latecomers := set(self._transport.nodes()) - self.nodes:
            notices.append(_LATECOMERS(count=len(latecomers)))
        return notices

    def add_up(self, current: Round, needs_all: bool = False) -> Total:
        """Run one round, and repeat it under fresh keys if that shows nothing about any site.

        With `needs_all`, the round fails before anything is unmasked if any node is missing.
        """
        self._keepers_lost = None
        try:
            return self._attempt_round(current, needs_all)
        except DropoutError as error:
            reason = str(error)
            if self._keepers_lost:
                # Whatever stopped the repeat, it is the keepers' leaving that cost the answer.
                reason = f"{self._keepers_lost}. The sum is not repeated: {reason}"
            error.args = (f"{reason}{self._causes()}",)
            raise

    @contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        """After a failure, tell the nodes to forget their secrets. Success ends that by itself."""
        try:
            yield
        except FedChi2Error:
            # The first error is the one to report.
            with suppress(FedChi2Error):
                self._close()
            raise

    def _close(self) -> None:
        envelopes = dict.fromkeys(self._holding_secrets, Envelope(codec.encode(m.Close())))
        self._holding_secrets = set()
        if envelopes:
            timeout = min(self._participation.timeout, CLOSE_SECONDS)
            list(self._transport.deliver("close", envelopes, timeout))

    def _attempt_round(self, current: Round, needs_all: bool) -> Total:
        server = self._server
        if server is None:
            server = self._set_up(self.nodes, current)
        elif current.is_follow_up:
            return self._follow_up(server, current)
        elif current.request.growth > self._growth:
            server = self._set_up(server.present, current)
        self._growth = current.request.growth

        for _ in range(_ATTEMPTS):
            try:
                if self._collect(server, current, needs_all):
                    return self._open(server, current)
            except KeepersLostError as error:
                self._allow_repeat(server, error)
            server = self._set_up(server.present - self._refusals.keys(), current)
        raise DropoutError(f"too few keepers or sites stayed in each of {_ATTEMPTS} attempts")

    def _follow_up(self, server: Server, current: Round) -> Total:
        """Run a further sum of a calculation. The sites unmask it only if none is missing."""
        before = set(server.included)
        self._exchange(server.collect(current.layout, binds=True), codec.encode(current.request))
        if gone := before - server.present:
            raise DropoutError(
                f"{len(gone)} site(s) left before the answer was found, and every step towards it "
                "must cover the same sites; run the study again"
            )
        unmask = server.unmask()
        self.unmaskings += 1
        self._exchange(unmask, final=True)
        return self._open(server, current)

    def _allow_repeat(self, server: Server, error: KeepersLostError) -> None:
        """The difference of the two sums is itself a sum, so it must be as large as any other."""
        if self._has_checked_counts:
            raise DropoutError(f"{error}; a repeat could show small counts by subtraction")
        minimums = [conditions.minimum for conditions in server.conditions.values()]
        # The colluders know their own values, so two clients besides them must be in a sum.
        beyond_colluders = self.quorum.colluders + 2
        self._gap = max(self._gap, self._participation.min_clients, beyond_colluders, *minimums)
        self._keepers_lost = error
        self.repeats += 1

    def _set_up(self, nodes: Iterable[int], first: Round) -> Server:
        """Offer the nodes the plan, and set up keys for the `first` round and all after it."""
        plan = first.plan
        participation = self._participation
        unsafe_sharing = participation.unsafe_sharing
        offer = Offer(
            plan=plan,
            quorum=self.quorum,
            first_round=first.request.number,
            allow_refusals=participation.allow_refusals,
            unsafe_sharing=bool(unsafe_sharing),
        )
        encoded_offer = codec.encode(offer)
        server = Server(
            nodes,
            self.quorum,
            sums=plan.most_rounds - offer.first_round,
            run_id=self._transport.run_id,
            keepers=participation.keepers if plan.needs_keepers else None,
            sharing=Sharing(*unsafe_sharing) if unsafe_sharing else None,
            subject=hashlib.sha256(encoded_offer).digest(),
            common=bool(plan.series),
        )
        self._server = server
        self._exchange(server.setup(), encoded_offer)
        self._exchange(server.share())
        gaps = [conditions.gap for conditions in server.conditions.values()]
        self._gap = max([self._gap, *gaps])
        return server

    def _collect(self, server: Server, current: Round, needs_all: bool) -> bool:
        """Collect and unmask a sum. Return False if it needs fresh keys, with nothing unmasked."""
        self._exchange(server.collect(current.layout), codec.encode(current.request))
        present = server.present
        if needs_all and present != self.nodes:
            raise DropoutError(f"{len(self.nodes - present)} client(s) left a sum that needs all")
        # With fewer than that, `unmask` raises, and its error is the one to give.
        if len(present) >= self.quorum.fewest:
            self._check_gap(len(present))
            if unmet := _unmet_minimums(server):
                self._refuse(unmet)
                return False
        try:
            unmask = server.unmask()
        except TooFewKeepersError:
            return False
        self.unmaskings += 1
        if current.layout.sealed:
            self._note_keepers(server.keeper_draw)
        self._exchange(unmask, final=True)
        self._clients_before = len(server.included)
        if current.plan_ahead.discovery is None:
            self._has_counts = True
        return True

    def _note_keepers(self, draw: KeeperDraw | None) -> None:
        """Keepers of a sum that stayed masked could learn nothing, so only these are named."""
        if draw and not any(draw is noted for noted in self.keeper_draws):
            self.keeper_draws.append(draw)

    def _check_gap(self, clients: int) -> None:
        left = self._clients_before - clients
        if not 0 < left < self._gap:
            return
        raise DropoutError(
            f"{left} site(s) left between two sums, and the difference of the sums would show so "
            "few"
        )

    def _open(self, server: Server, current: Round) -> Total:
        """Take the masks off the sum, and have the keepers do their work on its sealed part."""
        total = server.total()
        plain = total.plain.view(np.int64)
        # No sites have every fault at once, but a mask that fails to cancel raises every flag.
        if plain[: len(slots.FAULTS)].all():
            raise MessageError("the masks do not cancel, so a reply belongs to another sum")
        current.raise_if_flagged(plain)
        ask = partial(self._ask_keepers, server)
        in_order = self._trio or server.keepers_in_random_order()
        checked, squares = open_sealed(current, total, in_order, ask)
        keepers = len(server.keepers) if current.layout.sealed else 0
        opened = Total(plain, total.sealed, checked, squares, len(server.included), keepers)
        if sequel := current.sequel(checked):
            # Only those who took the check know what it calls for.
            checkers = tuple(in_order[:MIN_KEEPERS])
            openings = calculate(sequel, total, checkers, partial(self._ask_trio, server))
            opened = replace(opened, sequel=openings)
        if current.calculation is None:
            return opened
        self._trio = self._trio or self._choose_trio(server, in_order)
        openings = calculate(
            current.calculation, total, self._trio, partial(self._ask_trio, server)
        )
        opened = replace(opened, openings=openings)
        if current.ends_with(opened):
            # Only now can the sites know that no further sum will come.
            self.exchanges += 1
            self._close()
        return opened

    def _choose_trio(self, server: Server, in_order: Sequence[int]) -> tuple[int, ...]:
        present = [keeper for keeper in in_order if keeper in server.present]
        if len(present) < MIN_KEEPERS:
            raise KeepersLostError.leaving(len(present))
        return tuple(present[:MIN_KEEPERS])

    def _ask_trio(
        self, server: Server, messages: Mapping[int, m.Calculate]
    ) -> dict[int, m.Calculated]:
        replies: dict[int, m.Calculated] = {}
        self._exchange(server.ask_trio(messages, replies), final=True)
        if len(replies) < len(messages):
            raise DropoutError("a keeper left before the answer was found; run the study again")
        return replies

    def _ask_keepers(
        self, server: Server, step: KeeperStep, given: StepInput
    ) -> dict[int, m.KeeperReply]:
        if step is UNSEAL:
            # From here on the counts may be out, even if a reply never arrives.
            self._has_checked_counts = True
        replies: dict[int, m.KeeperReply] = {}
        self._exchange(server.ask_keepers(step, given, replies), final=True)
        return replies

    def _exchange(self, exchange: Exchange, request: bytes = b"", final: bool = False) -> None:
        """Send the messages, and hand each reply to the exchange as it comes.

        A refusal in a `final` exchange comes from a site that is already in the sum.
        """
        self.exchanges += 1
        envelopes = {
            node: Envelope(codec.encode(instruction), request)
            for node, instruction in exchange.messages.items()
        }
        self.bytes_down += sum(map(len, envelopes.values()))
        self._report(exchange.name, 0, len(envelopes))

        replies = 0
        refusals: dict[int, str] = {}
        timeout = self._participation.timeout
        for node, envelope in self._transport.deliver(exchange.name, envelopes, timeout):
            replies += 1
            if envelope is None:
                self._errors += 1
            else:
                self._receive(exchange, node, envelope, refusals)
            self._report(exchange.name, replies, len(envelopes))

        self._silent += len(envelopes) - replies
        # Waiting for a silent node again, to close it, would only delay the error.
        self._holding_secrets -= exchange.unanswered
        self._refuse(refusals, final)

    def _receive(
        self, exchange: Exchange, node: int, envelope: Envelope, refusals: dict[int, str]
    ) -> None:
        self.bytes_up += len(envelope)
        reply = codec.decode(m.REPLIES, envelope.step)
        if isinstance(reply, m.Refused):
            refusals[node] = printable(reply.reason)
        else:
            self._holding_secrets.add(node)
            exchange.receive(node, reply)
        if isinstance(reply, m.Masked) and reply.data_release:
            self._data_releases[node] = reply.data_release

    def _refuse(self, refusals: Mapping[int, str], final: bool = False) -> None:
        """Stop the study, or go on without these sites where that is allowed and safe.

        A site that is in an opened sum cannot be left out: the difference would be its own values.
        """
        self._refusals |= refusals
        can_leave_out = self._participation.allow_refusals and not final and not self._has_counts
        if refusals and not can_leave_out:
            raise RefusalError(self._describe_refusals())

    def _describe_refusals(self) -> str:
        nodes_by_reason: dict[str, list[int]] = {}
        for node, reason in sorted(self._refusals.items()):
            nodes_by_reason.setdefault(reason, []).append(node)
        descriptions = []
        for reason, nodes in list(nodes_by_reason.items())[:_MOST_REASONS_SHOWN]:
            who = f"node {nodes[0]}" if len(nodes) == 1 else f"{len(nodes)} nodes"
            descriptions.append(f"{who} refused: {reason}")
        return "; ".join(descriptions)

    def _causes(self) -> str:
        """Say in brackets why clients are missing, as far as the server knows."""
        causes = []
        if self._refusals:
            causes.append(self._describe_refusals())
        if self._silent:
            causes.append(f"{self._silent} did not reply within {self._participation.timeout:g} s")
        if self._errors:
            causes.append(f"{self._errors} failed or went offline")
            if not self.bytes_up and self._transport.hint:
                causes.append(self._transport.hint)
        return f" ({'; '.join(causes)})" if causes else ""

    def _report(self, stage: str, replies: int, asked: int) -> None:
        if self._progress:
            self._progress(Progress(self.exchanges, stage, replies, asked))


def _unmet_minimums(server: Server) -> dict[int, str]:
    """Return the refusal that each site would give, whose policy wants more clients in the sum."""
    present = server.present
    return {
        node: f"the site takes part only in sums of at least {minimum} clients"
        for node in present
        if (minimum := server.conditions[node].minimum) > len(present)
    }

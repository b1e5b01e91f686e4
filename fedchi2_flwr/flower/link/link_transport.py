"""Getting each site's reply to a message, over a network that loses things.

Theory of operation
-------------------
The analyst takes turns: it sends the calls that are due, and fetches the answers that have come.
A turn that fails is simply taken again, since every loss shows in a later one:

    what was lost                        how that shows                       so the analyst
    its own push, or a fetched answer    the SuperLink has no such message    calls again at once
    a node, for a while                  the SuperLink says that it is gone   calls when it is back
    the SuperLink, or the run            the run's token is refused           calls in a new run
    a call as the node fetched it        no answer comes                      calls after a wait

In the last case the site may only be busy, or its link slow. So the waits grow, and a repeated call
carries only the smallest piece. Its answer says how far the site has got.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.federation.asking import TURNED_AWAY
from fedchi2_flwr.federation.roster import Roster
from fedchi2_flwr.flower.link import pacing, packets
from fedchi2_flwr.flower.link.empty_run import EmptyRun
from fedchi2_flwr.flower.link.pacing import PieceSize, Polling
from fedchi2_flwr.flower.link.packets import Packet
from fedchi2_flwr.flower.link.pieces import ANSWERS, SMALLEST_PIECE, Call, CallAnswer, Transfer
from fedchi2_flwr.flower.link.superlink_client import LinkError

# Long enough for a SuperLink that is restarting.
CONNECT_SECONDS = 15
_CLOSE_SECONDS = 2
# The SuperLink keeps a small record of each message until its run ends.
_MOST_CALLS_IN_A_RUN = 5000


class _Delivery:
    """One message's way to one site and back: which call is due, and when."""

    def __init__(self, site: str, message: bytes, piece_size: PieceSize) -> None:
        self.site = site
        self.piece_size = piece_size
        self.due_at = 0.0
        # The calls made since the last answer. They all ask the same, so one answer is enough.
        self.calls: list[Call] = []
        self._first_called_at = 0.0
        self._transfer = Transfer(message)

    def next_call(self) -> Call:
        if self.calls:
            call = self._transfer.call(SMALLEST_PIECE)
        else:
            call = self._transfer.call(self.piece_size.bytes)
            self._first_called_at = time.monotonic()
        self.calls.append(call)
        return call

    def await_answer(self) -> None:
        self.due_at = time.monotonic() + pacing.resend_seconds(len(self.calls))

    def awaits(self, call: Call) -> bool:
        return any(call is own for own in self.calls)

    def take(self, call: Call, answer: CallAnswer) -> bytes | None:
        """Move on by the answer to one of `calls`. Return the reply once it is whole."""
        first = self.calls[0]
        reply_left = answer.piece.size - first.reply_offset if answer.piece else 0
        carried = max(len(first.piece.data), min(reply_left, first.reply_bytes))
        if call is first:
            self.piece_size.note_answer(carried, time.monotonic() - self._first_called_at)
        else:
            # A node answers in order, so the first call or its answer was lost.
            self.piece_size.note_loss(carried)
        self.calls = []
        self.due_at = 0.0
        return self._transfer.take(answer)


@dataclass(frozen=True)
class _Posted:
    """A call that the SuperLink may hold."""

    delivery: _Delivery
    call: Call


class LinkTransport:
    """Carries messages to sites by name, for any number of studies. It connects when first used."""

    def __init__(self, roster: Roster, secret: bytes) -> None:
        self._run = EmptyRun(roster, secret)
        self._piece_sizes = {site: PieceSize() for site in roster.sites}
        # The rest is about the current run. Only the nodes that are thought to be online are here.
        self._node_ids: dict[str, int] = {}
        # By message id, in the order of sending. Spare calls stay until their answers are fetched.
        self._posted: dict[str, _Posted] = {}
        self._calls_in_run = 0

    def online(self, seconds: float = CONNECT_SECONDS) -> set[str]:
        """Return the sites that are connected, busy or not. Try the SuperLink for `seconds`."""
        pacing.retrying(seconds)(self._look_for_nodes)
        return set(self._node_ids)

    def deliver(
        self, messages: Mapping[str, bytes], timeout: float
    ) -> Iterator[tuple[str, bytes | None]]:
        """Yield each site's reply once, or None for one that failed. A silent site yields nothing.

        A site that is offline is waited for, and has failed if it still is at the end.
        """
        deadline = time.monotonic() + timeout
        awaited = {
            site: _Delivery(site, message, self._piece_sizes[site])
            for site, message in messages.items()
        }
        polling = Polling()
        while awaited and (seconds_left := deadline - time.monotonic()) > 0:
            heads = pacing.retrying(seconds_left)(self._take_turn, awaited, timeout, polling)
            for message_id in [own for own in self._posted if own in heads]:
                posted = self._posted.pop(message_id)
                site = posted.delivery.site
                if awaited.get(site) is not posted.delivery:
                    continue
                is_settled, reply = self._read(posted, heads[message_id])
                if is_settled:
                    del awaited[site]
                    yield site, reply
        for site in awaited:
            if site not in self._node_ids:
                yield site, None

    def close(self) -> None:
        """End the run. If the SuperLink is out of reach, it does so itself within a minute."""
        with closing(self._run), suppress(LinkError):
            pacing.retrying(_CLOSE_SECONDS)(self._run.stop)

    def _look_for_nodes(self) -> None:
        # No question is under way, so this is the time to have the SuperLink free what is left.
        if self._posted or self._calls_in_run > _MOST_CALLS_IN_A_RUN:
            self._run.stop()
        if not self._run.is_open:
            self._open_run()
        self._node_ids = self._run.connected_nodes()

    def _open_run(self) -> None:
        self._node_ids = {}
        self._posted = {}
        self._calls_in_run = 0
        self._run.open()

    def _take_turn(
        self, awaited: Mapping[str, _Delivery], timeout: float, polling: Polling
    ) -> dict[str, Any]:
        """Send the calls that are due, and return the replies that have come."""
        if not self._run.is_open:
            self._open_run()
            for delivery in awaited.values():
                delivery.due_at = 0.0
        if awaited.keys() - self._node_ids.keys():
            self._node_ids = self._run.connected_nodes()
        now = time.monotonic()
        due = [own for own in awaited.values() if own.due_at <= now and own.site in self._node_ids]
        if any(not delivery.calls for delivery in due):
            polling.note_event()
        while due:
            self._push_some(due, timeout)
        polling.wait()
        return self._run.pull(list(self._posted)) if self._posted else {}

    def _push_some(self, due: list[_Delivery], timeout: float) -> None:
        """Take calls off `due`, and send them in one request of about one piece's size."""
        room = due[0].piece_size.bytes
        batch: list[Packet] = []
        deliveries = []
        while due and room > 0:
            delivery = due.pop(0)
            call = delivery.next_call()
            packet = self._run.packet(call, self._node_ids[delivery.site], timeout)
            # Noted first: the push may take effect even if it seems to fail.
            self._posted[packet.id] = _Posted(delivery, call)
            self._calls_in_run += 1
            batch.append(packet)
            deliveries.append(delivery)
            room -= len(call.piece.data)
        try:
            self._run.push(batch)
        finally:
            for delivery in deliveries:
                delivery.await_answer()

    def _read(self, posted: _Posted, head: Any) -> tuple[bool, bytes | None]:
        """Return whether a reply settles its delivery, and if so what to yield for the site."""
        delivery = posted.delivery
        if not delivery.awaits(posted.call):
            return False, None
        if head.metadata.src_node_id == packets.SUPERLINK_NODE:
            # The message or the node is gone. The next turn finds out which.
            self._node_ids.pop(delivery.site, None)
            delivery.due_at = 0.0
            return False, None
        if head.HasField("error"):
            return True, TURNED_AWAY if head.error.code == packets.TURNED_AWAY_CODE else None
        try:
            reply = delivery.take(posted.call, packets.content_of(head, ANSWERS))
        except MessageError:
            return True, None
        return reply is not None, reply

"""Sending one message to each of some nodes and handing back the replies as they come."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedchi2_flwr.flower.envelope import MESSAGE_TYPE, pack, unpack
from fedchi2_flwr.flower.fleet_grid import fleet_behind
from fedchi2_flwr.wire.codec import Envelope, encode
from fedchi2_flwr.wire.messages import Refused

# Replies are polled for at once, and then ever less often.
_FIRST_POLL_SECONDS = 0.01
_SLOWEST_POLL_SECONDS = 0.5
_POLL_GROWTH = 1.25
# If a node announces a reply and never uploads it, Flower 1.42's `pull_messages` blocks for 180 s.
# The other nodes' messages must not expire in that time.
_LONGEST_PULL_SECONDS = 200
# Flower's `ErrorCode.INVALID_FAB`: the node will not run the app's bundle.
_INVALID_FAB = 7
_UNTRUSTED = "the node runs only apps signed by its --trusted-entities, and this one is not"


@dataclass(frozen=True)
class GridTransport:
    """A session's `Transport` over a Flower grid.

    `contents` holds, by node, the records for the node's own handler. They travel with each request
    for its masked values. `setup_hint` asks about the likely fault of an app that never answers.
    """

    grid: Grid
    message_type: str = MESSAGE_TYPE
    contents: Mapping[int, RecordDict] | None = None
    setup_hint: str = "does the ClientApp have secure_sum_mod?"

    @property
    def run_id(self) -> int:
        """The id of Flower's run, to which all keys are bound."""
        return self.grid.run.run_id

    @property
    def hint(self) -> str:
        """What to ask the user if nodes have failed and none has answered."""
        return "" if is_fleets_doing(self.grid) else self.setup_hint

    def nodes(self) -> Iterable[int]:
        """Return the nodes that are connected now."""
        return self.grid.get_node_ids()

    def deliver(
        self, stage: str, envelopes: Mapping[int, Envelope], timeout: float
    ) -> Iterator[tuple[int, Envelope | None]]:
        """Yield each reply, or None for a node that failed. A silent node yields nothing."""
        contents = {node: pack(envelope) for node, envelope in envelopes.items()}
        if self.contents and stage == "collect":
            for node, packed in contents.items():
                packed.update(self.contents[node])
        for node, reply in deliver(self.grid, contents, self.message_type, timeout):
            yield node, _envelope_of(reply)


def is_fleets_doing(grid: Grid) -> bool:
    """Return whether a modelled fleet, and not the app, caused every loss of this round."""
    fleet = fleet_behind(grid)
    return fleet is not None and fleet.caused_all_losses()


def _envelope_of(reply: Message) -> Envelope | None:
    if not reply.has_error():
        return unpack(reply.content)
    if reply.error.code == _INVALID_FAB:
        # This is the operator's choice, so it is reported as a refusal and not as a dropout.
        return Envelope(encode(Refused(_UNTRUSTED)))
    return None


def deliver(
    grid: Grid, contents: Mapping[int, RecordDict], message_type: str, timeout: float
) -> Iterator[tuple[int, Message]]:
    """Yield each node's reply or error. A node that is silent past the timeout yields nothing.

    Unlike `Grid.send_and_receive`, this hands over each reply as it arrives, so the caller need not
    hold them all.
    """
    deadline = time.monotonic() + timeout
    ttl = 2 * timeout + _LONGEST_PULL_SECONDS
    messages = [Message(content, node, message_type, ttl=ttl) for node, content in contents.items()]
    pushed = set(grid.push_messages(messages))
    # When a node is gone or a message expires, Flower 1.42's error reply bears the SuperLink's id
    # and not the node's. So a reply is matched by the message that it answers.
    awaited = {
        message.metadata.message_id: message.metadata.dst_node_id
        for message in messages
        if message.metadata.message_id in pushed
    }
    # They can be large, and the wait can be long.
    del messages, contents
    pause = _FIRST_POLL_SECONDS
    while awaited:
        # One pull can outlast the deadline, so the last is one that began after it.
        is_last_pull = time.monotonic() >= deadline
        for reply in grid.pull_messages(list(awaited)):
            node = awaited.pop(reply.metadata.reply_to_message_id, None)
            if node is not None:
                yield node, reply
        if is_last_pull or not awaited:
            return
        seconds_left = max(deadline - time.monotonic(), 0)
        time.sleep(min(pause, seconds_left))
        pause = min(_POLL_GROWTH * pause, _SLOWEST_POLL_SECONDS)

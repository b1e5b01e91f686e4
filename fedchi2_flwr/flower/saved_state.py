"""What a node keeps between messages: its secrets, and its last reply in case it is asked again.

Flower starts a ClientApp afresh for each message, so both go into the context's state, which stays
on the node. A message can be delivered twice, and must then get the very same reply.
"""

import hashlib
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Context

from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import Envelope

if TYPE_CHECKING:
    from fedchi2_flwr.site.participant import Saved

STATE_RECORD = "fedchi2.state"
# Stands for a reply that was too large to keep. Otherwise a simulation would hold every client's
# upload at once.
NOT_KEPT = b""
_LARGEST_REPLY = 2**20

# A node's state ends with its last reply, so only this process can send that one again. By run and
# node, these are the fingerprint of the last instruction and the reply to it.
_last_replies: dict[tuple[int, int], tuple[bytes, bytes]] = {}
_MOST_LAST_REPLIES = 64


def saved_in(context: Context) -> "Saved | None":
    """Return the node's secrets, if it is in the middle of a session."""
    # `forget_other_runs` sees every message, and one that is not ours needs no code of the site.
    from fedchi2_flwr.site.participant import SAVED

    record = context.state.get(STATE_RECORD)
    data = None if record is None else record.get("saved")
    return codec.decode(SAVED, data) if isinstance(data, bytes) else None


def forget_other_runs(context: Context) -> None:
    """Drop secrets that an earlier run left behind.

    Flower hands a node's state on to later runs, and a node that was cut off got no `Close`.
    """
    record = context.state.get(STATE_RECORD)
    if record is not None and record.get("run") != str(context.run_id):
        forget(context)


def forget(context: Context) -> None:
    """Drop the node's secrets and its last reply."""
    context.state.pop(STATE_RECORD, None)
    _last_replies.pop((context.run_id, context.node_id), None)


def fingerprint(envelope: Envelope) -> bytes:
    """Return a hash by which the node knows an instruction when it comes again."""
    digest = hashlib.sha256(len(envelope.step).to_bytes(8) + envelope.request)
    digest.update(envelope.step)
    return digest.digest()


def earlier_reply(context: Context, asked: bytes) -> bytes | None:
    """Return the last reply, or `NOT_KEPT`, if `asked` is the last instruction's fingerprint."""
    if record := context.state.get(STATE_RECORD):
        last_asked = record.get("asked")
        reply = record.get("reply")
    else:
        last_asked, reply = _last_replies.get((context.run_id, context.node_id), (None, None))
    return reply if last_asked == asked and isinstance(reply, bytes) else None


def keep(context: Context, saved: "Saved | None", asked: bytes, reply: bytes) -> None:
    """Store the node's secrets, if it still has any, and its reply to the instruction `asked`."""
    if len(reply) > _LARGEST_REPLY:
        reply = NOT_KEPT
    if saved:
        # A run's id can be too large for a record's integers.
        run = str(context.run_id)
        record = ConfigRecord(
            {"saved": codec.encode(saved), "run": run, "asked": asked, "reply": reply}
        )
        context.state[STATE_RECORD] = record
        return
    _last_replies[context.run_id, context.node_id] = (asked, reply)
    if len(_last_replies) > _MOST_LAST_REPLIES:
        oldest = next(iter(_last_replies))
        del _last_replies[oldest]

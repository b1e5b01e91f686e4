"""Dropouts and slowness for virtual clients."""

import time
from collections.abc import Mapping

from flwr.app import Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable, Mod

from fedchi2_flwr.flower.envelope import is_ours, unpack
from fedchi2_flwr.flower.saved_state import saved_in
from fedchi2_flwr.simulation.virtual_sites import LAST_UPLOAD
from fedchi2_flwr.site.participant import round_of
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m

# Flower's `ErrorCode.NODE_UNAVAILABLE`, with which a SuperLink answers for a node that is gone.
_NODE_UNAVAILABLE = 5


def failures_mod(leaving: Mapping[int, str], delay: float = 0.0) -> Mod:
    """Return a mod that makes some clients drop out, and delays every reply by `delay` seconds.

    `leaving` gives a stage by partition id: `LAST_UPLOAD`, or the class name of an instruction in
    `wire.messages`. With {3: "Unmask"}, client 3 uploads its values and then helps to unmask none.
    """

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if delay:
            time.sleep(delay)
        stage = leaving.get(int(context.node_config["partition-id"]))
        if stage and is_ours(message.content) and _has_reached(stage, message, context):
            return Message(Error(_NODE_UNAVAILABLE, "simulated dropout"), reply_to=message)
        return call_next(message, context)

    return mod


def _has_reached(stage: str, message: Message, context: Context) -> bool:
    envelope = unpack(message.content)
    step = codec.decode(m.INSTRUCTIONS, envelope.step)
    if stage != LAST_UPLOAD:
        return type(step).__name__ == stage
    if not isinstance(step, m.Collect):
        return False
    saved = saved_in(context)
    return saved is not None and round_of(saved.offer, envelope.request).is_past_preludes

"""The client mod, which stands between a ClientApp and the server during a secure sum.

It answers the protocol's messages itself, through `site.participant`. The app is called only when
the gate has allowed a round, and hands its values over in memory (`handover`). So nothing that the
app returns or raises can reach the server.

A stock SuperNode imports this module anew for every message, and most of an app's messages may not
be ours. So the site's code is imported only to answer one that is.
"""

import logging
import traceback
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TYPE_CHECKING

from flwr.app import Context, Error, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common import FitIns, Parameters

from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.flower import handover, saved_state
from fedchi2_flwr.flower.envelope import is_ours, pack, unpack, without_envelope
from fedchi2_flwr.flower.internals import fitins_to_recorddict, make_message
from fedchi2_flwr.flower.nodes import device_may_keep, node_of
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope

if TYPE_CHECKING:
    from fedchi2_flwr.secagg.vectors import Vectors
    from fedchi2_flwr.site.gate import Permit
    from fedchi2_flwr.site.node import Node
    from fedchi2_flwr.site.participant import Binding, SumTerms

CLIENT_FAILED = 2  # Flower's code for a ClientApp that raised
_logger = logging.getLogger("fedchi2")

# Whether an app lets a node be a keeper, or a function that decides it for each node.
KeeperChoice = bool | Callable[[Context], bool]


def secure_sum_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer the messages of a secure sum, and pass all others on.

    The server gets public keys, encrypted shares, masked values or a refusal. The inner app's
    reply, metrics, `num_examples` and exceptions never leave the client.

    Parameters
    ----------
    message, context, call_next
        As Flower passes them to any mod.

    Returns
    -------
    Message
        The reply to the server.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedchi2_flwr import FedChi2Client
    >>> def client_fn(context):
    ...     return FedChi2Client(lambda: [[12, 5], [7, 9]]).to_client()
    >>> app = ClientApp(client_fn=client_fn, mods=[secure_sum_mod])
    """
    return _intercept(message, context, call_next, keeper=True)


def secure_sum_mod_with(*, keeper: KeeperChoice) -> Mod:
    """Return `secure_sum_mod` for an app that decides which of its nodes may be keepers.

    For example, `secure_sum_mod_with(keeper=lambda context: not is_weak(context))`. The function
    is asked whenever keys are set up. Changing the node config from a mod would not do instead,
    since `nodes.is_virtual` knows a simulated node by the keys of its config.
    """
    if not (isinstance(keeper, bool) or callable(keeper)):
        raise InputError("keeper must be True, False or a function of the node's Context")
    return partial(_intercept, keeper=keeper)


def _intercept(
    message: Message, context: Context, call_next: ClientAppCallable, keeper: KeeperChoice
) -> Message:
    if is_ours(message.content):
        return answer_step(message, context, call_next, keeper=keeper)
    saved_state.forget_other_runs(context)
    return call_next(message, context)


def answer_step(
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    binding: "Binding | None" = None,
    keeper: KeeperChoice = True,
) -> Message:
    """Return the reply to a message of the secure sum. `call_next` supplies the client's input."""
    saved_state.forget_other_runs(context)
    node = node_of(context)
    try:
        reply = _answer_once(message, context, call_next, node, binding, keeper)
    except (SiteError, MessageError) as error:
        saved_state.forget(context)
        reply = codec.encode(_refusal(error, node))
    except Exception as error:
        return failure(error, message)
    if reply == saved_state.NOT_KEPT:
        return Message(Error(CLIENT_FAILED, "the client has answered that"), reply_to=message)
    return Message(pack(Envelope(reply)), reply_to=message)


def failure(error: Exception, message: Message) -> Message:
    """Return the reply for an app that raised.

    An exception's text can quote data, so even the local log gets only its type and place.
    """
    place = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("fedchi2 client failed with %s at\n%s", type(error).__name__, place)
    return Message(Error(CLIENT_FAILED, "the client failed; see its log"), reply_to=message)


def _answer_once(
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    node: "Node",
    binding: "Binding | None",
    keeper: KeeperChoice,
) -> bytes:
    """Return the encoded reply. An instruction that comes twice is never worked out again.

    A second computation could put other values under the same mask.
    """
    from fedchi2_flwr.site.participant import Participant

    envelope = unpack(message.content)
    fingerprint = saved_state.fingerprint(envelope)
    earlier_reply = saved_state.earlier_reply(context, fingerprint)
    if earlier_reply is not None:
        return earlier_reply

    # The state is put back only on success, so a client that failed stays out.
    saved = saved_state.saved_in(context)
    saved_state.forget(context)
    count = partial(_count, message, context, call_next)
    may_keep = partial(_app_may_keep, keeper, context)
    tell = partial(_logger.warning, "fedchi2: %s")
    participant = Participant(node, message.metadata.dst_node_id, count, binding, may_keep, tell)
    saved, reply = participant.answer(envelope, saved)
    encoded = codec.encode(reply)
    saved_state.keep(context, saved, fingerprint, encoded)
    return encoded


def _app_may_keep(keeper: KeeperChoice, context: Context) -> bool:
    answer = keeper(context) if callable(keeper) else keeper
    # Tested by equality, so that NumPy's booleans pass, and None or "false" do not.
    if answer not in (True, False):
        raise SiteError("the ClientApp's `keeper` function must return True or False")
    return bool(answer) and device_may_keep()


def _refusal(error: SiteError | MessageError, node: "Node") -> m.Refused:
    reason = error.reason if isinstance(error, SiteError) else str(error)
    try:
        node.log("refused", reason=reason, detail=str(error))
    except SiteError as failure:
        # This may be the very reason for the refusal, and the operator has nowhere else to read it.
        _logger.warning("fedchi2 cannot write its log: %s", failure)
    if not node.virtual:
        _logger.warning("fedchi2 refused a request: %s", reason)
    return m.Refused(reason[: m.MAX_REASON_LENGTH])


def _count(
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    permit: "Permit",
    terms: "SumTerms",
) -> "Vectors":
    """Run the inner app, which hands its values over in memory. Its own reply is dropped."""
    metadata = message.metadata
    content = without_envelope(message.content)
    if not permit.round.plan.is_custom:
        # To a `FedChi2Client`, a round looks like an ordinary call of `fit`.
        metadata = copy(metadata)
        metadata.message_type = MessageType.TRAIN
        content = fitins_to_recorddict(FitIns(Parameters([], ""), {}), keep_input=True)
    with handover.opened(permit, terms) as handed:
        call_next(make_message(metadata, content), context)
    if handed.vectors is None:
        raise SiteError("the ClientApp gave no values of the requested size")
    return handed.vectors

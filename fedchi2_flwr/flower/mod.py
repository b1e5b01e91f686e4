"""The client mod: runs the client's side of the secure sum, and lets nothing else out."""

import logging
import traceback
from contextlib import suppress
from copy import copy

from flwr.app import ConfigRecord, Context, Error, Message, MessageType
from flwr.app.message import make_message
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import FitIns, Parameters
from flwr.compat.common.recorddict_compat import fitins_to_recorddict

from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.flower import handover
from fedchi2_flwr.flower.envelope import Envelope, is_ours, without_envelope
from fedchi2_flwr.flower.site import Site
from fedchi2_flwr.protocol.rounds import REQUESTS
from fedchi2_flwr.protocol.rounds.base import Request
from fedchi2_flwr.secagg import client
from fedchi2_flwr.secagg import messages as m
from fedchi2_flwr.secagg.vectors import Vectors

STATE_RECORD = "fedchi2.state"
CLIENT_FAILED = 2  # Flower's code for a ClientApp that raised
_logger = logging.getLogger("fedchi2")


def secure_sum_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer the messages of a secure sum, and pass all others on.

    The server gets public keys, encrypted shares, masked values or a refusal. The inner app's
    reply, metrics, `num_examples` and exceptions never leave the client.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedchi2_flwr import FedChi2Client
    >>> def client_fn(context):
    ...     return FedChi2Client(lambda: [[12, 5], [7, 9]]).to_client()
    >>> app = ClientApp(client_fn=client_fn, mods=[secure_sum_mod])
    """
    if not is_ours(message.content):
        return call_next(message, context)
    turn = _Turn(message, context, call_next)
    try:
        reply = turn.take()
    except (SiteError, MessageError) as error:
        reason = error.reason if isinstance(error, SiteError) else str(error)
        with suppress(SiteError):
            turn.site.log("refused", reason=reason, detail=str(error))
        if not turn.site.virtual:
            _logger.warning("fedchi2 refused a request: %s", reason)
        reply = m.Refused(reason[:600])
    except Exception as error:
        return failure(error, message)
    return Message(Envelope(m.encode(reply)).pack(), reply_to=message)


def failure(error: Exception, message: Message) -> Message:
    """An exception's text can quote data, so even the local log gets only its type and place."""
    place = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("fedchi2 client failed with %s at\n%s", type(error).__name__, place)
    return Message(Error(CLIENT_FAILED, "the client failed; see its log"), reply_to=message)


class _Turn:
    """One message to one client."""

    def __init__(self, message: Message, context: Context, call_next: ClientAppCallable) -> None:
        self._message, self._context, self._call_next = message, context, call_next
        self.site = Site(context)

    def take(self) -> m.Reply:
        # The state is put back only on success, so a client that failed stays out of the session.
        saved = self._context.state.pop(STATE_RECORD, None)
        envelope = Envelope.unpack(self._message.content)
        step = m.decode(m.INSTRUCTIONS, envelope.step)
        reply: m.Reply
        sealed_request = b""
        if isinstance(step, m.Setup):
            self._approved(envelope.request)
            me, minimum = self._message.metadata.dst_node_id, self.site.policy().min_clients
            state, reply = client.setup(step, me, self._context.run_id, minimum)
        elif isinstance(saved, ConfigRecord):
            state = client.STATES.decode(_bytes(saved["state"]))
            collecting = isinstance(step, m.Collect)
            request = envelope.request if collecting else _bytes(saved["request"])
            state, reply = self._advance(state, step, request)
            # A keeper derives its weights from the request that it answered, not from a new one.
            sealed_request = request if state.keeper else b""
        else:
            raise MessageError(f"{type(step).__name__} is out of order")
        record = ConfigRecord({"state": m.encode(state), "request": sealed_request})
        self._context.state[STATE_RECORD] = record
        return reply

    def _advance(
        self, state: client.State, step: m.Peers | m.Collect | m.Unmask | m.Square, encoded: bytes
    ) -> tuple[client.State, m.Reply]:
        if isinstance(step, m.Peers):
            return client.share(state, step)
        if isinstance(step, m.Collect):
            request = self._approved(encoded)
            self.site.log_request(request)
            values, budget = self._values(request), request.budget
            # The noise is sized for this many finishers, so the client unmasks for no fewer.
            masked = client.mask(state, step, values, budget.fewest if budget else 0)
            if budget:
                self.site.spend(budget)
            self.site.log("released", what="masked values", bytes=len(masked[1].values))
            return masked
        if isinstance(step, m.Unmask):
            revealed = client.unmask(state, step, self.site.policy().min_clients)
            self.site.log(
                "released",
                what="shares",
                clients=step.clients,
                dropped_neighbours=len(step.dropped),
            )
            return revealed
        terms = client.square(state, step, lambda plain: m.decode(REQUESTS, encoded).form(plain))
        self.site.log("released", what="keeper's terms", bytes=len(terms[1].values))
        return terms

    def _approved(self, encoded: bytes) -> Request:
        request = m.decode(REQUESTS, encoded)
        try:
            self.site.policy().check(request)
            request.checked_layout()
        except InputError as error:
            self.site.log_request(request)
            raise error if isinstance(error, SiteError) else SiteError(str(error)) from None
        return request

    def _values(self, request: Request) -> Vectors:
        """Run the inner app, which hands its values over in memory."""
        metadata, content = self._message.metadata, without_envelope(self._message.content)
        if request.is_fit_round:
            metadata = copy(metadata)
            metadata.message_type = MessageType.TRAIN
            content = fitins_to_recorddict(FitIns(Parameters([], ""), {}), keep_input=True)
        with handover.opened(request) as slot:
            self._call_next(make_message(metadata, content), self._context)
        if slot.vectors is None or slot.vectors.layout != request.layout():
            raise SiteError("the ClientApp gave no values of the requested size")
        return slot.vectors


def _bytes(value: object) -> bytes:
    if not isinstance(value, bytes):
        raise MessageError("the client's saved state is damaged")
    return value
